"""The data report: what was read, inferred and dropped, and statistics of the resulting graph."""

import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NotRequired, TypedDict

import numpy as np

from kgrl.data import Dataset
from kgrl.data.inductive import summarize_training_graph
from kgrl.data.source import InputFile
from kgrl.graph.csr import Graph, decode_relation, encode_relation
from kgrl.graph.distances import MAX_DISTANCE, compute_distances
from kgrl.graph.equivalent_relations import compute_equivalence_rates
from kgrl.graph.splits import EQUIVALENCE_THRESHOLD, DataSplit

MIN_HUB_DEGREE = 50
MIN_HUB_DEGREE_RATIO = 10  # Relative to the mean degree. A hub meets both minimums.
REACHABILITY_SAMPLE_SIZE = 2000
MIN_REACHABLE_FRACTION = 0.5
_ID_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "case": str.casefold,
    "Unicode normalization": partial(unicodedata.normalize, "NFC"),
    'a final ".0"': lambda id_: id_.removesuffix(".0"),
}
_NULL_SPELLINGS = ("NULL", "null", "None", "NaN", "nan", "NA", "N/A", "#N/A", "<NA>")


class Reachability(TypedDict):
    facts: int
    unseen: float
    """The fraction of the facts with an entity or a relation that is in no edge."""
    within: dict[str, float]
    """For each distance, the fraction of the facts whose head and tail are at most that many edges apart."""


class DataReport(TypedDict):
    files: list[dict[str, Any]]
    facts: dict[str, int]
    entities: int
    named_entities: int
    typed_entities: int
    types: dict[str, int]
    """The number of the graph's entities that have each type, in descending order."""
    relations: int
    duplicates: int
    self_loops: int
    overlap: dict[str, int]
    hubs: list[dict[str, Any]]
    mirrored: list[dict[str, Any]]
    declared_symmetric: list[str]
    reach: dict[str, Reachability]
    warnings: list[str]
    training_graph: NotRequired[dict[str, int]]
    """The graph of `train`, if the other keys describe that of an `inference` file."""


def build_data_report(dataset: Dataset, split: DataSplit) -> DataReport:
    graph = Graph.from_facts(dataset.train)
    entities = dataset.entities
    graph_entities = entities.select_indices(range(graph.num_entities))
    degree_N = np.diff(graph.offsets)
    hubs = np.flatnonzero(degree_N >= max(MIN_HUB_DEGREE, MIN_HUB_DEGREE_RATIO * degree_N.mean()))
    reachability = {}
    if len(split.held_out):
        reachability["held-out"] = _compute_reachability(split.held_out, split.graph)
    if len(dataset.test):
        reachability["test"] = _compute_reachability(dataset.test, graph)
    report = DataReport(
        files=list(map(_serialize_input_file, dataset.sources)),
        facts={name: len(getattr(dataset, name)) for name in ("train", "valid", "test", "rejected")},
        entities=graph.num_entities,
        named_entities=sum(map(str.__ne__, graph_entities.ids, graph_entities.names)),
        typed_entities=sum(map(bool, graph_entities.types)),
        types=graph_entities.type_counts,
        relations=graph.num_directed_relations // 2,
        duplicates=dataset.duplicate_counts.within_splits,
        self_loops=int(np.count_nonzero(dataset.train[:, 0] == dataset.train[:, 2])),
        overlap={
            "removed_from_train": dataset.duplicate_counts.train_also_held_out,
            "removed_from_valid": dataset.duplicate_counts.valid_also_in_test,
        },
        hubs=[
            {
                "entity": entities.ids[hub],
                "name": entities.display_names[hub],
                "types": list(entities.types[hub]),
                "edges": int(degree_N[hub]),
            }
            for hub in hubs[np.argsort(-degree_N[hubs], kind="stable")]
        ],
        mirrored=list(_find_equivalent_pairs(dataset, graph, split.edge_masking.equivalent_relation)),
        declared_symmetric=sorted(dataset.symmetric),
        reach=reachability,
        warnings=[
            *_find_suspect_ids(dataset),
            *_find_suspect_types(entities.type_counts),
            *_check_reachability(reachability.get("held-out")),
        ],
    )
    if dataset.training_dataset:
        report["training_graph"] = summarize_training_graph(dataset, dataset.training_dataset)
    return report


def _serialize_input_file(source: InputFile) -> dict[str, Any]:
    """Return the fields of `source` under their public JSON keys."""
    return {
        "name": source.name,
        "file": source.file,
        "format": source.format,
        "sheet": source.sheet,
        "role": source.role,
        "rows": source.row_count,
        "false_rows": source.false_row_count,
        "guessed": source.inferred,
        "dropped": source.dropped,
        "unreviewed": source.is_unlabeled,
    }


def _compute_reachability(facts: np.ndarray, graph: Graph) -> Reachability:
    head_F, relation_F, tail_F = np.random.default_rng(0).permutation(facts)[:REACHABILITY_SAMPLE_SIZE].T
    degree_N = np.append(np.diff(graph.offsets), 0)  # The extra entry stands for every entity outside the graph.
    has_edges_F = (degree_N[np.minimum([head_F, tail_F], graph.num_entities)] > 0).all(0)
    is_seen_F = graph.is_in_vocabulary(head_F, encode_relation(relation_F)) & has_edges_F
    distance_F = compute_distances(graph, head_F, tail_F)
    within = {str(hops): float(np.mean(is_seen_F & (distance_F <= hops))) for hops in range(1, MAX_DISTANCE + 1)}
    return Reachability(facts=len(facts), unseen=float(1 - is_seen_F.mean()), within=within)


def _find_equivalent_pairs(dataset: Dataset, graph: Graph, equivalent_relation: np.ndarray) -> Iterator[dict[str, Any]]:
    rates = compute_equivalence_rates(graph, equivalent_relation)
    names = dataset.relations.display_names
    for relation in np.flatnonzero(rates[1::2] >= EQUIVALENCE_THRESHOLD).tolist():
        forward = encode_relation(relation)
        counterpart, _ = decode_relation(int(equivalent_relation[forward]))
        if counterpart >= relation:
            yield {"relation": names[relation], "mirror": names[counterpart], "share": float(rates[forward])}


def _find_suspect_ids(dataset: Dataset) -> Iterator[str]:
    """Yield a warning for ids that may be spellings of one id, and for those that may be missing values."""
    for vocabulary in (dataset.entities, dataset.relations):
        kind = vocabulary.kind.title()
        for difference, normalize in _ID_NORMALIZERS.items():
            last_id = {normalize(id_): id_ for id_ in vocabulary.ids}
            if len(last_id) < len(vocabulary):
                collisions = [id_ for id_ in vocabulary.ids if last_id[normalize(id_)] != id_]
                example = f'"{collisions[0]}" and "{last_id[normalize(collisions[0])]}" ({len(collisions):,} in all)'
                yield f"{kind} ids that differ only in {difference} stay apart: {example}."
        if nulls := [f'"{id_}"' for id_ in _NULL_SPELLINGS if id_ in vocabulary]:
            yield f"{kind} ids that look like missing values are read as ids: {', '.join(nulls)}."


def _find_suspect_types(type_counts: dict[str, int]) -> Iterator[str]:
    """Yield a warning for types that may be spellings of one type, and for those that may be missing values."""
    last_name = {name.casefold(): name for name in type_counts}
    if name := next((name for name in type_counts if last_name[name.casefold()] != name), None):
        yield f'Entity types that differ only in case stay apart: "{name}" and "{last_name[name.casefold()]}".'
    if nulls := [f'"{name}"' for name in _NULL_SPELLINGS if name in type_counts]:
        yield f"Entity types that look like missing values are read as types: {', '.join(nulls)}."


def _check_reachability(held_out: Reachability | None) -> Iterator[str]:
    if held_out is None:
        yield "No relation has ten facts, so none can be held out. It trains, but can do little more than guess."
    elif (fraction := held_out["within"][str(MAX_DISTANCE)]) < MIN_REACHABLE_FRACTION:
        yield (
            f"The graph is very sparse: a path of up to {MAX_DISTANCE} edges leads to only {fraction:.0%} of the "
            "held-out answers. It trains, but will find few facts. "
            "More relations among the same entities would help most."
        )
