"""Encodes user-supplied evaluation facts as index triples."""

import logging
from collections.abc import Sequence

import numpy as np

from kgrl.data import Dataset, Vocabulary
from kgrl.data.entity_list import is_type_header
from kgrl.data.limits import check_size
from kgrl.errors import KgrlError
from kgrl.graph.csr import Graph, to_forward_edges
from kgrl.inference.filters import KnownFactFilter

log = logging.getLogger(__name__)

IdTriples = Sequence[tuple[str, str, str]]


def encode_facts(facts: IdTriples, dataset: Dataset, unknown_id_note: str) -> np.ndarray:
    """Return `facts` as index triples. Unknown ids get new indices, and a warning that ends with `unknown_id_note`."""
    entity_ids = [entity for head, _, tail in facts for entity in (head, tail)]
    entities = _encode_ids(entity_ids, dataset.entities, unknown_id_note)
    relations = _encode_ids([relation for _, relation, _ in facts], dataset.relations, unknown_id_note)
    return np.column_stack([entities[::2], relations, entities[1::2]])


def encode_positives(facts: IdTriples, dataset: Dataset, known_facts: KnownFactFilter) -> np.ndarray:
    """Return the distinct `facts` that are not in the model's graph, as index triples."""
    if facts and is_type_header(facts[0][::2], dataset.entities):
        raise KgrlError(f'The first row, "{facts[0][0]}" and "{facts[0][2]}", looks like a header. Add --header.')
    positives = np.unique(encode_facts(facts, dataset, "Their facts are scored, and rank as by chance."), axis=0)
    edges = to_forward_edges(positives)
    in_graph = known_facts.graph.has_edges(edges)
    if in_graph.all():
        raise KgrlError("All of these facts are in the model's graph. Score facts that it was not given.")
    if in_graph.any():
        log.warning(f"Not scoring {in_graph.sum():,} of {len(positives):,} facts: the model has them already.")
    if validation_count := known_facts.held_out_graph.has_edges(edges).sum():
        log.warning(
            f"{validation_count:,} of these are validation facts. The reranker was trained on validation facts, "
            "so their scores are too high."
        )
    return positives[~in_graph]


def encode_negatives(facts: IdTriples, dataset: Dataset, filter_graph: Graph) -> np.ndarray:
    """Return the distinct `facts` that are not in `filter_graph`, as index triples."""
    negatives = np.unique(encode_facts(facts, dataset, "Their false facts get no confidence."), axis=0)
    is_true = filter_graph.has_edges(to_forward_edges(negatives))
    if is_true.any():
        log.warning(f"Leaving out {is_true.sum():,} of {len(negatives):,} false facts: they are also given as true.")
    return negatives[~is_true]


def _encode_ids(ids: list[str], vocabulary: Vocabulary, unknown_id_note: str) -> np.ndarray:
    new_indices: dict[str, int] = {}
    indices = []
    for id_ in ids:
        if vocabulary.has_id_or_name(id_):
            indices.append(vocabulary.index(id_))
        else:
            indices.append(new_indices.setdefault(id_, len(vocabulary) + len(new_indices)))
    unit = "entities" if vocabulary.kind == "entity" else "relations"
    check_size("With these facts, the graph", unit, len(vocabulary) + len(new_indices))
    if new_indices:
        log.warning(
            f"The model does not know {len(new_indices):,} of the {vocabulary.kind} ids, "
            f'such as "{next(iter(new_indices))}". {unknown_id_note}'
        )
    return np.array(indices, np.int32)
