"""Restricts answers to a set of entities, and ranks the members of that set that no base model proposes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgrl.base_models.candidates import NUM_CANDIDATES
from kgrl.data import Vocabulary
from kgrl.data.entity_list import EntityList, read_entity_list
from kgrl.errors import KgrlError
from kgrl.graph.csr import decode_relation
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.predictor import LinkPredictor, RankingResult
from kgrl.names import Names, to_name_list

MAX_FORCED_ENTITIES = 2048
"""A set of up to this many entities is ranked whole. A larger one is ranked as far as base models propose it."""
FORCED_CANDIDATES_PER_CALL = 2**14
"""Bounds the memory of a batch whose queries all have extra candidates."""
CANDIDATE_GROWTH = 8
CANDIDATE_COUNTS = tuple(NUM_CANDIDATES * CANDIDATE_GROWTH**power for power in range(3))
"""The candidates per base model of the successive rankings that `ask` takes its confidences from."""


@dataclass(frozen=True)
class FactRestriction:
    """Restricts the tails of facts or, with `heads`, their heads."""

    allowed_N: np.ndarray | None = None
    """None allows every entity."""
    heads: bool = False

    def __post_init__(self) -> None:
        if self.heads and self.allowed_N is None:
            raise KgrlError("--heads applies --type or --candidates to the heads. Give one of them, or omit --heads.")

    @property
    def end(self) -> str:
        return "head" if self.heads else "tail"

    @property
    def other_end_hint(self) -> str:
        return "Omit --heads to restrict the tails." if self.heads else "Add --heads to restrict the heads."

    def is_allowed_entity(self, entity: np.ndarray) -> np.ndarray:
        """Return whether each `entity`, which may be out of vocabulary, is allowed at the restricted end."""
        if self.allowed_N is None:
            return np.ones(len(entity), bool)
        return (entity < len(self.allowed_N)) & self.allowed_N.take(entity, mode="clip")

    def is_allowed_fact(self, facts: np.ndarray) -> np.ndarray:
        return self.is_allowed_entity(facts[:, 0 if self.heads else 2])

    def restricts_answers[T: (int, np.ndarray)](self, relation: T) -> Any:
        """Return whether the answers to a query of the directed `relation` are at the restricted end."""
        _, is_inverse = decode_relation(relation)
        return (is_inverse == self.heads) & (self.allowed_N is not None)


NO_RESTRICTION = FactRestriction()


def build_allowed_mask(entities: Vocabulary, type_names: Names, candidates: EntityList) -> np.ndarray | None:
    """Return which `entities` have any of `type_names` and are in `candidates`, or None if neither is given."""
    types = to_name_list(type_names)
    if not types and candidates is None:
        return None
    allowed_N = entities.get_type_mask(types) if types else np.ones(len(entities), bool)
    if candidates is not None:
        allowed_N = allowed_N & np.isin(np.arange(len(entities)), read_entity_list(candidates, entities))
    if not allowed_N.any():
        raise KgrlError(f"No candidate has the type {' or '.join(types)}. Omit --type, or give other candidates.")
    return allowed_N


def rank_with_allowed_entities(
    predictor: LinkPredictor, allowed_N: np.ndarray, queries: np.ndarray, num_candidates: int
) -> Iterator[tuple[np.ndarray, RankingResult]]:
    """Rank `queries` with every allowed entity as a candidate or, if they are too many, with `num_candidates` each.

    The extra candidates change the softmax, so only the order of a result is valid, and not its confidences.
    """
    for relation in np.unique(queries[:, 1]).tolist():
        is_valid_N = predictor.get_valid_entity_mask(relation)
        entity_K = np.flatnonzero(is_valid_N & allowed_N[: len(is_valid_N)])
        is_forced = len(entity_K) <= MAX_FORCED_ENTITIES
        candidate_count = NUM_CANDIDATES + len(entity_K) if is_forced else num_candidates
        rows = np.flatnonzero(queries[:, 1] == relation)
        step = max(1, FORCED_CANDIDATES_PER_CALL // candidate_count)
        for start in range(0, len(rows), step):
            indices = rows[start : start + step]
            forced_QK = np.tile(entity_K, (len(indices), 1)) if is_forced else None
            for batch, result in predictor.rank_queries(
                queries[indices, 0], queries[indices, 1], forced_QK, NUM_CANDIDATES if is_forced else num_candidates
            ):
                yield indices[batch], result


def find_more_answers(
    predictor: LinkPredictor, fact_filter: KnownFactFilter, source: int, relation: int, found: Sequence[int], top: int
) -> np.ndarray:
    """Return the edges of the allowed novel answers that follow the entities `found`, up to `top` answers in all."""
    allowed_N = fact_filter.allowed_N
    if allowed_N is None:
        allowed_N = predictor.candidate_mask_N
    targets = dict.fromkeys(found)
    num_candidates = NUM_CANDIDATES
    while len(targets) < top:
        num_candidates *= CANDIDATE_GROWTH
        for _, result in rank_with_allowed_entities(
            predictor, allowed_N, np.array([[source, relation]]), num_candidates
        ):
            edges = result.features.edges_C3[np.argsort(-result.scores.score_C, kind="stable")]
            is_loop = (edges[:, 2] == source) & (not predictor.rule_evaluator.graph.has_self_loop[relation])
            targets |= dict.fromkeys(edges[fact_filter.is_novel(edges) & ~is_loop, 2].tolist())
        if allowed_N.sum() <= MAX_FORCED_ENTITIES or num_candidates >= len(allowed_N):
            break
    return np.array([(source, relation, target) for target in list(targets)[len(found) : top]], np.int32).reshape(-1, 3)
