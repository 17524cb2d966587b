"""Byte-level mutations of a file's content, for fuzzing."""

from hypothesis import strategies as st

TOKENS = [*(bytes([byte]) for byte in b"\t\n\r ,;|\"'\\{}[]<>:.#~0\x00\xff"), b"null", b"-1", b"1e999", b"\xef\xbb\xbf"]


@st.composite
def mutate_bytes(draw, content):
    """Generate `content` with up to three spans deleted, duplicated or replaced. A span may extend to the end."""
    rng = draw(st.randoms(use_true_random=True))  # Hypothesis's own integers are biased towards the first bytes.
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(content))
        end = start + rng.choice([0, 1, 1, 1, 4, 20, len(content)])
        replacements = [b"", content[start:end] * 2, rng.choice(TOKENS), rng.choice(TOKENS), rng.randbytes(1)]
        content = content[:start] + rng.choice(replacements) + content[end:]
    return content
