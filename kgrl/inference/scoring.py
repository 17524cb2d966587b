"""Scores given facts in bulk as `why` scores one, and ranks the relations that could join a pair of entities."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch

from kgrl.data import Dataset, Vocabulary
from kgrl.data.pair_file import PairRow
from kgrl.errors import KgrlError
from kgrl.graph.csr import encode_relation, invert_relation, to_forward_edges
from kgrl.graph.query_sampling import invert_edges
from kgrl.graph.rule_counts import BULK_EFFORT
from kgrl.inference.answering import encode_query
from kgrl.inference.decoding import IndexDecoder
from kgrl.inference.explanation import classify_fact
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.path_selection import select_paths
from kgrl.inference.predictor import LinkPredictor, RankingResult
from kgrl.inference.result_builder import ResultBuilder
from kgrl.inference.results import Completeness, EvidencePath, Fact, Result
from kgrl.nn.tensor_utils import to_index_tensor
from kgrl.tabular import ResultList

MIN_SHORTLIST_SIZE = 3
"""For a pair without a relation, the full model scores this many trained relations, or `top` if that is larger."""
MIN_ROLE_PROBABILITY = 1e-3
"""A relation is shortlisted only if its head and its tail have their roles with this joint probability."""
MAX_SUGGESTED_SPELLINGS = 100
"""A spelling suggestion scans the whole vocabulary, so only this many unknown ids get one."""
IndexTriple = tuple[int, int, int]


@dataclass(frozen=True, kw_only=True)
class ScoredFact(Fact):
    """A fact with the fields of its `Explanation`."""

    status: Literal["known", "rejected", "first", "outranked", "no path", "error"]
    rank: int | None = None
    shortlisted: bool | None = None
    confidence: float | None = None
    calibrated: bool | None = None
    path: EvidencePath | None = None
    """The best supporting path."""


@dataclass(frozen=True, kw_only=True)
class ScoredPair(ScoredFact, Result):
    """The result for one input row. If the row has no relation, the fact is the first of `relations`."""

    relations: list[ScoredFact] | None = None
    """For a row without a relation: the best facts from its head to its tail, by descending confidence."""
    error: str | None = None
    line: int
    extra: dict[str, Any] = field(default_factory=dict)
    """The row's other columns."""

    def to_json(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        # The user's columns can hold dates, decimals and NaN, which JSON lacks.
        fields["extra"] = json.loads(json.dumps(self.extra, default=str), parse_constant=lambda _: None)
        return json.dumps(fields, default=vars)


class Scores(ResultList[ScoredPair]):
    """One `ScoredPair` for each input row, in order."""

    def __init__(self, rows: Iterable[ScoredPair] = (), completeness: Completeness | None = None) -> None:
        super().__init__(rows, ScoredPair)
        self.completeness = completeness


def score_pairs(
    builder: ResultBuilder, rows: Sequence[PairRow], heads: bool, top: int, on_progress: Callable[[float], None]
) -> Scores:
    """Score each of `rows`. A distinct fact is scored once, however often it occurs."""
    if top < 1:
        raise KgrlError(f"--top must be at least 1, not {top}.")
    encoder = _RowEncoder(builder, max(top, MIN_SHORTLIST_SIZE))
    facts_by_row: list[list[IndexTriple]] = []
    errors = {}
    for index, row in enumerate(rows):
        try:
            facts_by_row.append(encoder.list_facts(row))
        except KgrlError as error:
            facts_by_row.append([])
            errors[index] = " ".join(str(error).split())
    distinct_facts = list(dict.fromkeys(fact for facts in facts_by_row for fact in facts))
    scored_facts = _score_facts(builder, np.array(distinct_facts, np.int32).reshape(-1, 3), heads, on_progress)
    score_by_fact = dict(zip(distinct_facts, scored_facts, strict=True))
    scores = Scores(completeness=builder.predictor.completeness)
    for index, (row, facts) in enumerate(zip(rows, facts_by_row, strict=True)):
        ranked = sorted(map(score_by_fact.__getitem__, facts), key=_get_relation_order)[:top]
        ids = row.head, row.relation, row.tail
        best = ranked[0] if ranked else ScoredFact(*ids, *ids, status="error")
        relations = ranked if ranked and not row.relation else None
        scores.append(
            ScoredPair(**vars(best), relations=relations, error=errors.get(index), line=row.line, extra=row.extra)
        )
    return scores


class _RowEncoder:
    """Resolves rows to the facts that must be scored, and raises the errors that `why` would."""

    def __init__(self, builder: ResultBuilder, shortlist_size: int) -> None:
        self.builder = builder
        self.shortlist_size = shortlist_size
        self.errors: dict[tuple[str, str], str] = {}
        predictor = builder.predictor
        relation_count = len(builder.decoder.dataset.relations)
        forward_R = encode_relation(np.arange(relation_count))
        self.relations = np.arange(relation_count, dtype=np.int32)
        self.few_shot_relations = np.flatnonzero(list(map(predictor.is_few_shot, forward_R.tolist())))
        self.trained_relations = np.flatnonzero(predictor.rule_evaluator.sources.sizes[1::2])
        self.trained_relations = np.setdiff1d(self.trained_relations, self.few_shot_relations)
        self.check_query = cache(partial(encode_query, builder))
        self.get_role_probabilities = cache(self._compute_role_probabilities)

    def list_facts(self, row: PairRow) -> list[IndexTriple]:
        if row.error:
            raise KgrlError(row.error)
        dataset = self.builder.decoder.dataset
        head = self._find_index(dataset.entities, row.head)
        relations = self.relations[[self._find_index(dataset.relations, row.relation)] if row.relation else ...]
        tail = self._find_index(dataset.entities, row.tail)
        facts = np.column_stack([np.full_like(relations, head), relations, np.full_like(relations, tail)])
        accepted = relations[self.builder.fact_filter.is_true(to_forward_edges(facts))].tolist()
        first_error = None
        for relation in relations.tolist() if row.relation else self._shortlist_relations(head, tail, accepted):
            try:
                if relation not in accepted:
                    self.check_query(row.head, dataset.relations.ids[relation])
                    self.check_query(row.tail, dataset.relations.ids[relation])
                    accepted.append(relation)
            except KgrlError as error:
                first_error = first_error or error
        if first_error and not accepted:
            raise first_error
        return [(head, relation, tail) for relation in accepted]

    def _find_index(self, vocabulary: Vocabulary, text: str) -> int:
        key = vocabulary.kind, text
        if key not in self.errors:
            if len(self.errors) >= MAX_SUGGESTED_SPELLINGS and not vocabulary.has_id_or_name(text):
                raise KgrlError(f'No {vocabulary.kind} "{text}".')
            try:
                return vocabulary.index(text)
            except KgrlError as error:
                self.errors[key] = str(error)
        raise KgrlError(self.errors[key])

    @torch.inference_mode()
    def _shortlist_relations(self, head: int, tail: int, known_relations: list[int]) -> list[int]:
        """Return the few-shot relations, and the trained ones that best fit the entities' roles and the KGE model."""
        predictor = self.builder.predictor
        probability_R = self.get_role_probabilities(head)[0] * self.get_role_probabilities(tail)[1]
        is_plausible_R = probability_R >= min(MIN_ROLE_PROBABILITY, probability_R.max())
        is_plausible_R &= ~np.isin(self.trained_relations, known_relations)
        relation_K = self.trained_relations[is_plausible_R]
        priority_K = np.log(probability_R[is_plausible_R])
        kge = predictor.candidate_generator.kge
        if kge and len(relation_K) > self.shortlist_size and max(head, tail) < predictor.graph.num_entities:
            edges = to_forward_edges(np.column_stack(np.broadcast_arrays(head, relation_K, tail)))
            source, relation, target = to_index_tensor(np.vstack([edges, invert_edges(edges)]).T, kge.entities.weight)
            logit_2K = (kge(source, relation) * kge.entities(target)).sum(1).reshape(2, -1)
            priority_K += logit_2K.mean(0).numpy(force=True)
        shortlist = relation_K[np.argsort(-priority_K, kind="stable")[: self.shortlist_size]]
        return [*shortlist.tolist(), *self.few_shot_relations.tolist()]

    def _compute_role_probabilities(self, entity: int) -> np.ndarray:
        """Return [2, R] probabilities that `entity` is a head, and a tail, of each trained relation."""
        predictor = self.builder.predictor
        graph = predictor.rule_evaluator.graph
        forward_R = encode_relation(self.trained_relations)
        relation_D = np.append(forward_R, invert_relation(forward_R))
        entity_D = np.full(len(relation_D), entity)
        if entity >= graph.num_entities or not graph.get_degrees(entity_D[:1])[0]:
            return np.ones((2, len(forward_R)), np.float32)
        cardinality = predictor.candidate_generator.cardinality
        probability_D = cardinality.predict_probability(graph, entity_D, relation_D, np.zeros_like(entity_D))
        probability_D[graph.count_targets(entity_D, relation_D) > 0] = 1
        return probability_D.reshape(2, -1).astype(np.float32)


def _get_relation_order(fact: ScoredFact) -> tuple[bool, float]:
    return fact.status == "rejected", -(fact.confidence or 0)


def _score_facts(
    builder: ResultBuilder, facts: np.ndarray, heads: bool, on_progress: Callable[[float], None]
) -> list[ScoredFact]:
    """Score `facts` from one end and then from the other. Each pass is sorted by query, so that a chunk shares them."""
    predictor = builder.predictor
    edges = invert_edges(to_forward_edges(facts)) if heads else to_forward_edges(facts)
    is_known = builder.fact_filter.is_true(edges)
    unknown = np.flatnonzero(~is_known)
    unknown = unknown[np.lexsort((edges[unknown, 0], edges[unknown, 1]))]
    fields: list[dict[str, Any]] = [{"status": "known", "confidence": 1.0} if known else {} for known in is_known]
    done_count = 0

    def report_progress(chunk_size: int) -> None:
        nonlocal done_count
        done_count += chunk_size
        on_progress(done_count / (2 * len(unknown)))

    rank_edges = partial(_rank_edges, builder.decoder.dataset, builder.fact_filter)
    for indices, chunk_fields in predictor.map_chunks("score", rank_edges, edges[unknown]):
        for index, edge_fields in zip(unknown[indices].tolist(), chunk_fields, strict=True):
            fields[index] = edge_fields
        report_progress(len(indices))
    query_confidence = np.array([fields[index]["confidence"] for index in unknown.tolist()])
    confidence = predictor.score_other_ends(edges[unknown], query_confidence, report_progress)
    for index, value in zip(unknown.tolist(), confidence.tolist(), strict=True):
        fields[index]["confidence"] = value
    return [
        ScoredFact(
            **builder.decoder.decode_fact(*fact),
            calibrated=predictor.is_calibrated(relation, source, target),
            **fact_fields,
        )
        for fact, (source, relation, target), fact_fields in zip(facts.tolist(), edges.tolist(), fields, strict=True)
    ]


def _rank_edges(
    dataset: Dataset, fact_filter: KnownFactFilter, predictor: LinkPredictor, edges: np.ndarray
) -> list[dict[str, Any]]:
    """Return the `ScoredFact` fields of each of `edges`, with the confidence from its own query alone."""
    decoder = IndexDecoder(dataset, predictor)
    is_rejected = fact_filter.rejected_graph.has_edges(edges)
    fields: list[dict[str, Any]] = [{} for _ in edges]
    for rows, result, candidates, is_forced in predictor.score_edges(edges):
        if not len(rows):
            continue
        supporting, unsupported = select_paths(predictor, result, candidates)
        paths = decoder.decode_paths(edges[rows], supporting, BULK_EFFORT)
        ranks = _compute_novel_ranks(result, fact_filter)[candidates].tolist()
        for index, row in enumerate(rows.tolist()):
            has_path = bool(paths[index]) or index in unsupported.edge_index_P
            fields[row] = {
                "status": classify_fact(is_rejected[row], has_path, ranks[index]),
                "rank": ranks[index],
                "shortlisted": not is_forced,
                "confidence": float(result.confidence_C[candidates[index]]),
                "path": paths[index][0] if paths[index] else None,
            }
    return fields


def _compute_novel_ranks(result: RankingResult, fact_filter: KnownFactFilter) -> np.ndarray:
    """Return, for each candidate, 1 plus the number of novel candidates of its query that outrank it."""
    query_C = result.scores.query_C
    query_start_C = np.searchsorted(query_C, query_C)
    position_C = query_start_C + result.scores.compute_ranks()
    is_novel_C = fact_filter.is_novel(result.features.edges_C3)
    novel_count = np.append(0, np.cumsum(is_novel_C[np.argsort(position_C)]))
    return 1 + novel_count[position_C] - novel_count[query_start_C]
