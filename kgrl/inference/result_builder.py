"""Builds the results of `ask`, `why` and `suggest` from the predictor's rankings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kgrl.data import Dataset
from kgrl.graph.csr import STOP, decode_relation, edges_to_facts
from kgrl.graph.equivalent_relations import replace_relations
from kgrl.graph.packed_keys import pack_keys
from kgrl.graph.rule_counts import BULK_EFFORT, FULL_EFFORT
from kgrl.graph.segment_ops import segment_smallest_k
from kgrl.inference.decoding import IndexDecoder
from kgrl.inference.discovery import DiscoveryResult
from kgrl.inference.explanation import FactRank, classify_fact
from kgrl.inference.filters import KnownFactFilter
from kgrl.inference.path_selection import SelectedPaths, select_paths
from kgrl.inference.predictor import LinkPredictor, RankingResult
from kgrl.inference.restriction import CANDIDATE_COUNTS, find_more_answers
from kgrl.inference.results import Answer, EvidencePath, Explanation, Suggestion, Suggestions, SupportType
from kgrl.inference.text_evidence import collect_text_evidence

MAX_DISPLAYED_COMPETITORS = 3


@dataclass(frozen=True)
class ResultBuilder:
    decoder: IndexDecoder
    fact_filter: KnownFactFilter

    @property
    def predictor(self) -> LinkPredictor:
        return self.decoder.predictor

    def answer_queries(
        self, source_Q: np.ndarray, relation_Q: np.ndarray, top: int, include_known: bool, effort: int
    ) -> list[list[Answer]]:
        """Return each query's `top` answers. `include_known` adds graph facts first, and held-out facts by score.

        The candidates of a ranking never depend on `top`. Where they are too few, a larger ranking adds its new ones
        after them, so a larger `top` only appends answers. An answer's confidence is that of the first ranking of
        `CANDIDATE_COUNTS` that proposes it, whatever `top` and the restriction are.
        """
        answers_Q: list[list[Answer]] = [[] for _ in source_Q]
        pending = np.arange(len(source_Q))
        required_count = min(top, len(self.predictor.candidate_mask_N))
        is_restricted = self.fact_filter.allowed_N is not None
        for num_candidates in CANDIDATE_COUNTS if len(pending) else ():
            for batch, result in self.predictor.rank_queries(
                source_Q[pending], relation_Q[pending], None, num_candidates
            ):
                for query, answers in zip(
                    pending[batch], self.build_answers(result, top, include_known, effort), strict=True
                ):
                    answers_Q[query] = _append_new_answers(answers_Q[query], answers)[:top]
            pending = np.flatnonzero([len(answers) < top for answers in answers_Q])
            if is_restricted or num_candidates >= required_count or not len(pending):
                break
        if is_restricted or required_count > CANDIDATE_COUNTS[-1]:
            answers_Q = self._add_allowed_answers(source_Q, relation_Q, answers_Q, top, effort)
        if not include_known:
            return answers_Q
        queries = zip(source_Q, relation_Q, answers_Q, strict=True)
        return [self._add_known_answers(source, relation, answers, top) for source, relation, answers in queries]

    def build_answers(self, result: RankingResult, top: int, include_known: bool, effort: int) -> list[list[Answer]]:
        """Return the `top` candidates of each query that are not edges and, unless `include_known`, not held out."""
        features = result.features
        edges_C3 = features.edges_C3
        is_omitted_C = self.fact_filter.graph.has_edges(edges_C3) | self.fact_filter.is_excluded(edges_C3)
        if not include_known:
            is_omitted_C |= self.fact_filter.held_out_graph.has_edges(edges_C3)
        eligible = np.flatnonzero(~is_omitted_C)
        selected = eligible[segment_smallest_k(-result.scores.score_C[eligible], features.query_C[eligible], top)]
        answers_by_query: list[list[Answer]] = [[] for _ in features.source_Q]
        answers = self._decode_answers(result, selected, effort)
        for query, answer in zip(features.query_C[selected], answers, strict=True):
            answers_by_query[query].append(answer)
        return answers_by_query

    def build_explanation(self, edge: np.ndarray) -> Explanation:
        """Explain `edge` as an answer to its query, which is a head query if its relation is inverse."""
        predictor = self.predictor
        source, relation, target = edge
        edges = edge[None]
        facts = edges_to_facts(edges)
        explanation = Explanation(
            **self.decoder.decode_fact(*facts[0]),
            status="known",
            confidence=1.0,
            max_hops=predictor.max_hops,
            calibrated=predictor.is_calibrated(relation, source, target),
            heads=bool(decode_relation(relation)[1]),
            path_constraint=predictor.path_filter.constraint,
        )
        if self.fact_filter.is_true(edges)[0]:
            return replace(explanation, sources=self.decoder.dataset.provenance.find_origins(facts)[0])
        ranked = FactRank.from_edge(predictor, self.fact_filter, edge)
        supporting, unsupported = select_paths(predictor, ranked.result, np.array([ranked.candidate]))
        (paths,) = self.decoder.decode_paths(edges, supporting, FULL_EFFORT)
        unsupported_paths = [] if paths else self.decoder.decode_paths(edges, unsupported, BULK_EFFORT)[0]
        is_rejected = self.fact_filter.rejected_graph.has_edges(edges)[0]
        ablated = (
            FactRank.from_ablation(predictor, self.fact_filter, edge, supporting.to_edges(edges)) if paths else None
        )
        competitors = ranked.higher_ranked[:MAX_DISPLAYED_COMPETITORS]
        return replace(
            explanation,
            status=classify_fact(is_rejected, bool(paths or unsupported_paths), ranked.rank),
            confidence=ranked.confidence,
            completeness=None if predictor.is_few_shot(relation) else predictor.completeness,
            rank=ranked.rank,
            shortlisted=ranked.is_proposed,
            paths=paths,
            unsupported_path=unsupported_paths[0] if unsupported_paths else None,
            walked=bool(supporting.is_walked_P.any()) if paths else None,
            rank_without=ablated.rank if ablated else None,
            shortlisted_without=ablated.is_proposed if ablated else None,
            confidence_without=ablated.confidence if ablated else None,
            text=collect_text_evidence(self.decoder.dataset, predictor, edges)[0],
            outranked_by=self._decode_answers(ranked.result, competitors, FULL_EFFORT),
        )

    def build_suggestions(self, discovery: DiscoveryResult, on_progress: Callable[[int], None]) -> Suggestions:
        """Return the discovered edges with their evidence."""
        edges = discovery.edges
        paths: list[list[EvidencePath]] = []
        for _, chunk_paths in self.predictor.map_chunks("paths", partial(_find_paths, self.decoder.dataset), edges):
            paths += chunk_paths
            on_progress(len(paths))
        index_by_fact = {tuple(fact): index for index, fact in enumerate(edges_to_facts(edges).tolist())}
        equivalent_facts = edges_to_facts(replace_relations(edges, self.fact_filter.strict_equivalent_relation))
        text_evidence = collect_text_evidence(self.decoder.dataset, self.predictor, edges)
        descriptions = self.decoder.dataset.entities.descriptions
        suggestions = []
        for index, (head, relation, tail) in enumerate(edges_to_facts(edges).tolist()):
            equivalent_index = index_by_fact.get(tuple(equivalent_facts[index].tolist()))
            suggestion = Suggestion(
                **self.decoder.decode_fact(head, relation, tail),
                confidence=float(discovery.confidence[index]),
                support=self._get_support_type(edges[index], paths[index]),
                paths=paths[index],
                text=text_evidence[index],
                head_description=descriptions[head],
                tail_description=descriptions[tail],
                twin=equivalent_index if equivalent_index != index else None,
            )
            suggestions.append(suggestion)
        is_calibrated = all(
            self.predictor.is_calibrated(relation, source, target) for source, relation, target in edges.tolist()
        )
        counts = discovery.query_count, discovery.eligible_query_count
        constraint = self.predictor.path_filter.constraint
        return Suggestions(suggestions, *counts, is_calibrated, self.predictor.completeness, constraint)

    def _decode_answers(self, result: RankingResult, candidates: np.ndarray, effort: int) -> list[Answer]:
        edges = result.features.edges_C3[candidates]
        entities = self.decoder.dataset.entities
        confidence_E = result.confidence_C[candidates]
        if len(edges) and self.predictor.is_few_shot(edges[0, 1]) and decode_relation(edges[0, 1])[1]:
            confidence_E = self.predictor.compute_fact_confidence(edges)  # Only the tail query defines it.
        rows = zip(
            edges.tolist(),
            result.scores.score_C[candidates].tolist(),
            confidence_E.tolist(),
            self.fact_filter.held_out_graph.has_edges(edges).tolist(),
            self.decoder.decode_paths(edges, select_paths(self.predictor, result, candidates).supporting, effort),
            collect_text_evidence(self.decoder.dataset, self.predictor, edges),
            strict=True,
        )
        answers = []
        for edge, score, confidence, is_known, paths, text in rows:
            entity = edge[2]
            if is_known:
                answers.append(self._build_known_answer(entity, score, paths))
            else:
                name = entities.display_names[entity]
                support = self._get_support_type(edge, paths)
                types = entities.types[entity]
                answers.append(
                    Answer(entities.ids[entity], name, score, confidence, False, support, paths, text, types)
                )
        return answers

    def _add_allowed_answers(
        self, source_Q: np.ndarray, relation_Q: np.ndarray, answers_Q: list[list[Answer]], top: int, effort: int
    ) -> list[list[Answer]]:
        """Extend each of `answers_Q` to `top` with the allowed entities that it lacks."""
        get_index = self.decoder.dataset.entities.index
        extended_Q = []
        for source, relation, answers in zip(source_Q, relation_Q, answers_Q, strict=True):
            targets = [get_index(answer.entity) for answer in answers]
            edges = find_more_answers(self.predictor, self.fact_filter, source, relation, targets, top)
            extended_Q.append(_append_new_answers(answers, self._build_unproposed_answers(edges, effort)))
        return extended_Q

    def _build_unproposed_answers(self, edges: np.ndarray, effort: int) -> list[Answer]:
        """Return an answer for each of one query's `edges`, none of which the first of `CANDIDATE_COUNTS` proposes.

        Each is from the first larger ranking that proposes it, as in an unrestricted list, or else is scored alone.
        """
        answer_by_row: dict[int, Answer] = {}
        pending = np.arange(len(edges))
        for num_candidates in CANDIDATE_COUNTS[1:]:
            if not len(pending):
                break
            for _, result in self.predictor.rank_queries(edges[:1, 0], edges[:1, 1], None, num_candidates):
                candidates = result.scores.find_indices(pack_keys(np.zeros_like(pending), edges[pending, 2]))
                is_proposed = candidates >= 0
                answers = self._decode_answers(result, candidates[is_proposed], effort)
                answer_by_row |= zip(pending[is_proposed].tolist(), answers, strict=True)
                pending = pending[~is_proposed]
        for rows, result, candidates, _ in self.predictor.score_edges(edges[pending], force_targets=True):
            answer_by_row |= zip(pending[rows].tolist(), self._decode_answers(result, candidates, effort), strict=True)
        return [answer_by_row[row] for row in sorted(answer_by_row)]

    def _add_known_answers(self, source: int, relation: int, ranked_answers: list[Answer], top: int) -> list[Answer]:
        """Put the graph's answers before `ranked_answers`, and the held-out answers that it lacks after it."""
        query = np.array([source]), np.array([relation])
        known_targets = (
            graph.get_targets(*query)[1] for graph in (self.fact_filter.graph, self.fact_filter.held_out_graph)
        )
        graph_targets, held_out_targets = (
            targets[self.fact_filter.is_allowed_target(targets)][:top].tolist() for targets in known_targets
        )
        edges = np.array([(source, relation, entity) for entity in graph_targets], np.int32).reshape(-1, 3)
        steps_PH2 = edges[:, None, 1:].repeat(self.predictor.max_hops, axis=1)
        steps_PH2[:, 1:, 0] = STOP
        own_edges = SelectedPaths(np.arange(len(edges)), steps_PH2, np.zeros(len(edges), bool))
        paths = self.decoder.decode_paths(edges, own_edges, FULL_EFFORT)
        answers = [self._build_known_answer(entity, 0.0, paths[index]) for index, entity in enumerate(graph_targets)]
        answers += ranked_answers
        last_score = answers[-1].score if answers else 0.0
        ranked_ids = {answer.entity for answer in ranked_answers}
        for entity in held_out_targets:
            if self.decoder.dataset.entities.ids[entity] not in ranked_ids:
                answers.append(self._build_known_answer(entity, last_score, []))
        return answers[:top]

    def _build_known_answer(self, entity: int, score: float, paths: list[EvidencePath]) -> Answer:
        entities = self.decoder.dataset.entities
        support: SupportType = "paths" if paths else "none"
        name = entities.display_names[entity]
        return Answer(entities.ids[entity], name, score, 1.0, True, support, paths, types=entities.types[entity])

    def _get_support_type(self, edge: Any, paths: list[EvidencePath]) -> SupportType:
        source, relation, target = edge
        if paths:
            return "paths"
        if self.predictor.path_filter.constraint:
            return "no matching path"
        if self.predictor.is_few_shot(relation):
            return "likeness"
        if self.predictor.has_only_text(source, target):
            return "text"
        return "embedding" if self.predictor.candidate_generator.kge else "none"


def _append_new_answers(answers: list[Answer], more_answers: list[Answer]) -> list[Answer]:
    """Return `answers` and then the others of `more_answers`, whose scores are clamped to be non-increasing."""
    entities = {answer.entity for answer in answers}
    merged = answers.copy()
    for answer in more_answers:
        if answer.entity not in entities:
            is_ordered = not merged or answer.score <= merged[-1].score
            merged.append(answer if is_ordered else replace(answer, score=merged[-1].score))
    return merged


def _find_paths(dataset: Dataset, predictor: LinkPredictor, edges: np.ndarray) -> list[list[EvidencePath]]:
    """Return the supporting paths of each of `edges`. Their queries are rerun, since discovery keeps no walks."""
    decoder = IndexDecoder(dataset, predictor)
    paths: dict[int, list[EvidencePath]] = {}
    for rows, result, candidates, _ in predictor.score_edges(edges):
        selected = select_paths(predictor, result, candidates).supporting
        paths |= zip(rows.tolist(), decoder.decode_paths(edges[rows], selected, FULL_EFFORT), strict=True)
    return [paths[row] for row in range(len(edges))]
