"""Background queries: a proxy for users' queries, most of which have no target missing from the graph."""

import numpy as np

from kgrl.graph.csr import Graph, RelationIndex, invert_relation

BACKGROUND_QUERIES_PER_QUERY = 2
UNIFORM_FRACTION = 0.25


def invert_edges(edges: np.ndarray) -> np.ndarray:
    """Return the same facts as answers to the queries from their other end."""
    return np.column_stack([edges[:, 2], invert_relation(edges[:, 1]), edges[:, 0]])


def sample_background_queries(
    graph: Graph, source: np.ndarray, relation: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return two rows of (source, directed relation) for each query, with its `relation` and a resampled source.

    One source already has `relation`, and the other is from `sample_similar_entities`. Both are sampled regardless of
    whether they have a missing target. A query whose `source` or `relation` has no edge is skipped.
    """
    sources = RelationIndex.from_graph(graph, unique_sources=True)
    has_edges = (graph.get_degrees(source) > 0) & (sources.sizes[relation] > 0)
    source, relation = source[has_edges], relation[has_edges]
    similar_sources = sample_similar_entities(graph, sources, source, rng)
    existing_sources = sources.sample_edges(relation, rng)[:, 0]
    return np.column_stack([np.concatenate([existing_sources, similar_sources]), np.tile(relation, 2)])


def sample_similar_entities(
    graph: Graph, sources: RelationIndex, entity: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample an entity that has a relation in common with each `entity`, which must have an edge.

    With probability `UNIFORM_FRACTION`, the sample is uniform over all entities instead.
    """
    common_relation = graph.relation[rng.integers(graph.offsets[entity], graph.offsets[entity + 1])]
    uniform_entity = rng.integers(graph.num_entities, size=len(entity))
    is_uniform = rng.random(len(entity)) < UNIFORM_FRACTION
    return np.where(is_uniform, uniform_entity, sources.sample_edges(common_relation, rng)[:, 0])
