"""The exception for user errors, and spelling suggestions for its messages."""

from collections.abc import Iterable


class KgrlError(Exception):
    """A user error. The message says what is wrong, where, and what to do next."""


def format_suggestion(word: str, options: Iterable[str], min_similarity: int = 60) -> str:
    """Return ' Did you mean "x"?' for the result of `find_most_similar`, or ''."""
    match = find_most_similar(word, options, min_similarity)
    return "" if match is None else f' Did you mean "{match}"?'


def find_most_similar(word: str, options: Iterable[str], min_similarity: int = 60) -> str | None:
    """Return the option most similar to `word`, or None if none reaches `min_similarity`.

    Similarity is a percentage and ignores case, so an option that differs only in case is preferred to any other.
    """
    from rapidfuzz import fuzz, process

    match = process.extractOne(
        word.strip(), iter(options), scorer=fuzz.ratio, processor=str.casefold, score_cutoff=min_similarity
    )
    return match[0] if match else None
