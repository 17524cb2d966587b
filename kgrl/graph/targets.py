"""The target relations of a run, and the distribution of training edges that favors them."""

from typing import NamedTuple

import numpy as np

from kgrl.data import Dataset
from kgrl.errors import KgrlError
from kgrl.graph.csr import Graph, decode_relation, edges_to_facts, encode_relation
from kgrl.recipe import HoldOut, Recipe

TARGET_QUERY_FRACTION = 0.75
"""The fraction of the policy's and the GNN's training queries that have a target relation."""


def resolve_targets[R: Recipe](recipe: R, dataset: Dataset) -> R:
    """Return `recipe` with sorted ids in `target_relations`, or raise a KgrlError for one that cannot be trained."""
    if not recipe.target_relations:
        return recipe
    relations = TargetRelations.from_recipe(recipe, dataset).relations
    for relation in np.setdiff1d(relations, dataset.train[:, 1]):
        if dataset.training_dataset and relation < dataset.graph_relation_count:
            raise KgrlError(
                f'The target relation "{dataset.relations.ids[relation]}" has no facts in the inference graph. '
                "Add some to the inference file, or omit this --target."
            )
        raise KgrlError(
            f'The target relation "{dataset.relations.ids[relation]}" has no training facts. '
            "Add some to the graph or, if there are only a few, use `kgrl teach`."
        )
    return recipe.with_overrides({"target_relations": sorted(dataset.relations.ids[index] for index in relations)})


class TargetRelations(NamedTuple):
    """`Recipe.target_relations` as ascending indices, and `Recipe.hold_out`. No relation means all of them."""

    relations: tuple[int, ...] = ()
    hold_out: HoldOut = "facts"

    @classmethod
    def from_recipe(cls, recipe: Recipe, dataset: Dataset) -> TargetRelations:
        return cls(tuple(sorted(set(map(dataset.relations.index, recipe.target_relations)))), recipe.hold_out)

    def select_facts(self, facts: np.ndarray) -> np.ndarray:
        """Return those of `facts` that have a target relation."""
        return facts[np.isin(facts[:, 1], self.relations)] if self.relations else facts

    def count_edges(self, graph: Graph) -> int:
        """Return the number of edges of `graph` that have a target relation."""
        if not self.relations:
            return graph.num_edges
        return int(np.isin(decode_relation(graph.relation)[0], self.relations).sum())

    def is_in_calibration_scope(self, graph: Graph, edges: np.ndarray) -> np.ndarray:
        """Return whether each of `edges` has a target relation and, if entities were held out, one that is like them.

        That is a head or a tail, as `hold_out` says, which has no fact of that relation in `graph`.
        """
        head, relation, tail = edges_to_facts(edges).T
        is_target = np.isin(relation, self.relations) | (not self.relations)
        if self.hold_out == "facts":
            return is_target
        is_reverse = self.hold_out == "tails"
        return is_target & (
            graph.count_targets(tail if is_reverse else head, encode_relation(relation, is_reverse)) == 0
        )

    def covers_query(self, graph: Graph, relation: int, source: int, *answers: int) -> bool:
        """Return whether each edge (`source`, directed `relation`, one of `answers`) is in the calibration scope."""
        edges = np.array([(source, relation, answer) for answer in answers or [source]])
        return not self.relations or bool(self.is_in_calibration_scope(graph, edges).all())


NO_TARGETS = TargetRelations()


class EdgeMixture(NamedTuple):
    """Samples from each pool of edge indices with its probability, and otherwise from the whole graph."""

    pools: tuple[np.ndarray, ...] = ()
    probabilities: tuple[float, ...] = ()

    @classmethod
    def from_relations(cls, graph: Graph, relations: tuple[int, ...], probability: float) -> EdgeMixture:
        """Divide `probability` among `relations` by the square root of their sizes, so that a small one is trained."""
        if not relations:
            return cls()
        edge_relation = decode_relation(graph.relation)[0]
        pools = tuple(np.flatnonzero(edge_relation == relation) for relation in relations)
        weights = np.sqrt(list(map(len, pools)))
        return cls(pools, tuple(probability * weights / weights.sum()))

    def add_neighborhood(self, graph: Graph, probability: float) -> EdgeMixture:
        """Return the mixture with one more pool: all edges from and to the entities of the other pools."""
        if not self.pools:
            return self
        is_endpoint_N = np.isin(np.arange(graph.num_entities), self.list_entities(graph))
        pool = np.flatnonzero(np.repeat(is_endpoint_N, np.diff(graph.offsets)) | is_endpoint_N[graph.target])
        return EdgeMixture((*self.pools, pool), (*self.probabilities, probability))

    def list_entities(self, graph: Graph) -> np.ndarray:
        """Return the distinct endpoints of the pools' edges."""
        return np.unique(graph.target[np.concatenate([np.zeros(0, np.int64), *self.pools])])

    def scale_probabilities(self, total: float) -> EdgeMixture:
        """Return the mixture in which the pools have the probability `total` together."""
        return self._replace(
            probabilities=tuple(total * value / sum(self.probabilities) for value in self.probabilities)
        )

    def count_epoch_edges(self, graph: Graph) -> int:
        """Return the number of samples in which an edge of the pools, or without any of `graph`, occurs about once."""
        pool_size = sum(map(len, self.pools))
        return min(int(pool_size / sum(self.probabilities)), graph.num_edges) if self.pools else graph.num_edges

    def sample_edges(self, graph: Graph, count: int, rng: np.random.Generator) -> np.ndarray:
        pool_counts = rng.multinomial(count, [*self.probabilities, 0])[:-1] if self.pools else np.empty(0, int)
        indices = [rng.choice(pool, pool_count) for pool, pool_count in zip(self.pools, pool_counts, strict=True)]
        indices.append(rng.integers(graph.num_edges, size=count - sum(pool_counts)))
        return graph.get_edges(np.concatenate(indices))


UNIFORM_EDGES = EdgeMixture()
