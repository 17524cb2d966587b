"""Decodes indices into the user's ids, names and provenance."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from kgrl.data import Dataset
from kgrl.data.fact_keys import pack_facts
from kgrl.graph.csr import STOP, decode_relation, edges_to_facts, encode_relation
from kgrl.graph.path_quality import count_hops, score_paths
from kgrl.inference.path_selection import SelectedPaths
from kgrl.inference.predictor import LinkPredictor
from kgrl.inference.results import EvidencePath, FewShotSummary, Step


class IndexDecoder(NamedTuple):
    dataset: Dataset
    predictor: LinkPredictor

    def decode_fact(self, head: int, relation: int, tail: int) -> dict[str, Any]:
        """Return the fields of a `Fact`, by name."""
        entities = self.dataset.entities
        relations = self.dataset.relations
        return {
            "head": entities.ids[head],
            "relation": relations.ids[relation],
            "tail": entities.ids[tail],
            "head_name": entities.display_names[head],
            "relation_name": relations.display_names[relation],
            "tail_name": entities.display_names[tail],
            "head_types": entities.types[head],
            "tail_types": entities.types[tail],
        }

    def decode_paths(self, edges: np.ndarray, selected: SelectedPaths, effort: int) -> list[list[EvidencePath]]:
        """Return the `selected` paths of each row (source, directed relation, target), by descending path score."""
        edge_index_P, steps_PH2, is_walked_P = selected
        relation_P = edges[edge_index_P, 1]
        statistics = self.predictor.get_rule_statistics(relation_P, steps_PH2)
        score_P = score_paths(statistics, self.predictor.rule_evaluator.base_rate[relation_P], steps_PH2)
        support_P, groundings_P, is_estimate_P = self.predictor.rule_counter.count_rules(relation_P, steps_PH2, effort)
        support_P = np.where(is_estimate_P, np.maximum(support_P, statistics.support), support_P)
        length_P = count_hops(steps_PH2)
        is_lookup_P = (length_P == 1) & (steps_PH2[:, 0, 0] == relation_P)
        origin_P = np.select([is_lookup_P, is_walked_P], ["lookup", "policy"], "search")
        is_good_P = (score_P > 1) & (support_P > 1)
        columns = length_P, support_P, np.maximum(support_P, groundings_P), is_good_P, is_estimate_P, origin_P
        steps = iter(self._decode_steps(selected.to_edges(edges)))
        rows = zip(*(column.tolist() for column in columns), strict=True)
        paths = [EvidencePath(list(islice(steps, length)), *fields) for length, *fields in rows]
        paths_by_edge: list[list[EvidencePath]] = [[] for _ in edges]
        for index in np.argsort(-score_P, kind="stable").tolist():
            paths_by_edge[edge_index_P[index]].append(paths[index])
        return paths_by_edge

    def summarize_few_shot_relation(self, relation: int) -> FewShotSummary:
        assert self.predictor.few_shot
        task = self.predictor.few_shot.predictor.get_task(encode_relation(relation))
        rules_RH, probability_RK = task.rules
        names = self.dataset.relations.display_names
        bodies = ([decode_relation(step) for step in rule if step != STOP] for rule in rules_RH.tolist())
        named_bodies = ([(names[base_relation], is_inverse) for base_relation, is_inverse in body] for body in bodies)
        rules = list(zip(named_bodies, (probability_RK > 0).sum(1).tolist(), strict=True))
        relation_id = self.dataset.relations.ids[relation]
        return FewShotSummary(relation_id, names[relation], len(task.support_edges), rules, probability_RK.shape[1])

    def _decode_steps(self, edges: np.ndarray) -> list[Step]:
        """Return a `Step` for each of `edges`, decoding each distinct edge once."""
        facts = edges_to_facts(edges)
        is_inverse = edges[:, 1] % 2 == 0
        keys = pack_facts(facts)
        _, first, step_indices = np.unique(np.where(is_inverse, ~keys, keys), return_index=True, return_inverse=True)
        origins = self.dataset.provenance.find_origins(facts[first])
        rows = zip(facts[first].tolist(), is_inverse[first].tolist(), origins, strict=True)
        steps = [
            Step(**self.decode_fact(*fact), reversed=is_reversed, sources=sources)
            for fact, is_reversed, sources in rows
        ]
        return [steps[index] for index in step_indices.tolist()]
