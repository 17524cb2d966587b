"""Finds the names of entities in the names and descriptions of other entities."""

import re
from collections.abc import Sequence

import numpy as np

IN_DESCRIPTION = 1
IN_NAME = 2
MAX_MENTION_TOKENS = 6
MAX_ENTITIES_PER_NAME = 8
MAX_DESCRIPTION_TOKENS = 64
_TOKEN_PATTERN = re.compile(r"[^\W_]+")


def tokenize_text(text: str) -> list[str]:
    return _TOKEN_PATTERN.findall(text.casefold())


def find_mentions(texts: Sequence[tuple[str, str]]) -> np.ndarray:
    """Return rows of (entity, mentioned entity, location) for (name, description) pairs. Only whole tokens match."""
    names = [tuple(tokenize_text(name)) for name, _ in texts]
    entities_by_name: dict[tuple[str, ...], list[int]] = {}
    for entity, name in enumerate(names):
        entities_by_name.setdefault(name, []).append(entity)
    prefixes = {name[:length] for name in names for length in range(1, min(len(name), MAX_MENTION_TOKENS) + 1)}
    locations: dict[tuple[int, int], int] = {}
    for entity, (name, (_, description)) in enumerate(zip(names, texts, strict=True)):
        description_tokens = tuple(tokenize_text(description)[:MAX_DESCRIPTION_TOKENS])
        for location, tokens in ((IN_DESCRIPTION, description_tokens), (IN_NAME, name)):
            for start in range(len(tokens)):
                for end in range(start + 1, len(tokens) + 1):
                    if tokens[start:end] not in prefixes:
                        break
                    matches = entities_by_name.get(tokens[start:end], ())
                    if len(matches) <= MAX_ENTITIES_PER_NAME:
                        locations.update({(entity, match): location for match in matches if match != entity})
    return np.array([(*pair, location) for pair, location in locations.items()], np.int32).reshape(-1, 3)
