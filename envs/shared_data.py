"""The graphs, splits, rules and KGE models that all environments on one dataset share within a process."""

import hashlib
from functools import cached_property
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np

from kgrl.data import Dataset
from kgrl.envs.reward import ShapedReward, build_shaped_reward
from kgrl.errors import KgrlError
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.graph.rules import RuleIndex
from kgrl.graph.splits import split_dataset
from kgrl.nn.kge import build_kge_trainer
from kgrl.nn.tensor_utils import to_arrays
from kgrl.recipe import ResolvedRecipe

Split = Literal["train", "valid", "test"]

_instances: WeakValueDictionary[bytes, SharedData] = WeakValueDictionary()


class SharedData:
    """A dataset, split as training splits it. It is freed with the last environment that uses it."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.data_split = split_dataset(dataset.train, dataset.valid, num_relations=dataset.graph_relation_count)
        self._rewards: dict[tuple[str, float, int], ShapedReward | None] = {}
        self._rules: dict[int, RuleIndex] = {}

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> SharedData:
        """Return the instance that is in use for the same index triples as those of `dataset`, or else a new one."""
        splits = (dataset.train, dataset.valid, dataset.test, dataset.few_shot)
        digest = hashlib.sha256(repr([len(dataset.entities), dataset.graph_relation_count, *map(len, splits)]).encode())
        for facts in splits:
            digest.update(facts.tobytes())
        key = digest.digest()
        return _instances.get(key) or _instances.setdefault(key, cls(dataset))

    def get_graph(self, split: Split) -> Graph:
        """Return the graph to walk on. For "test" it has every training fact, as the graph of a trained model does."""
        return self._test_graph if split == "test" else self.data_split.graph

    def get_held_out_facts(self, split: Split) -> np.ndarray:
        """Return the facts of the split "valid" or "test". None of them is an edge of that split's graph."""
        return self.dataset.test if split == "test" else self.data_split.held_out

    def get_held_out_edges(self, split: Split) -> np.ndarray:
        """Return the held-out facts in both directions, except those with an entity or relation outside the graph."""
        graph = self.get_graph(split)
        edges = to_bidirectional_edges(self.get_held_out_facts(split))
        edges = edges[(edges < [graph.num_entities, graph.num_directed_relations, graph.num_entities]).all(1)]
        if not len(edges):
            raise KgrlError(
                f'The split "{split}" has no fact whose entities and relation occur in training. '
                f"Pass a directory with a {split} file as `data`."
            )
        return edges

    def get_shaped_reward(self, recipe: ResolvedRecipe, kge_steps: int) -> ShapedReward | None:
        """Return the shaped reward. The first call for each set of arguments trains its KGE model."""
        if not recipe.miss_weight or not kge_steps:
            return None
        key = (recipe.scorer, recipe.miss_weight, kge_steps)
        if key not in self._rewards:
            graph = self.data_split.graph
            trainer = build_kge_trainer(recipe, graph)
            trainer.run_steps(kge_steps)
            self._rewards[key] = build_shaped_reward(graph, recipe, to_arrays(trainer.model.state_dict()))
        return self._rewards[key]

    def get_rules(self, max_hops: int) -> RuleIndex:
        """Return the rules of the training graph. The first call for each `max_hops` mines them."""
        if max_hops not in self._rules:
            split = self.data_split
            rng = np.random.default_rng(0)
            self._rules[max_hops] = RuleIndex.mine_rules(split.graph, split.edge_masking, max_hops, rng)
        return self._rules[max_hops]

    @cached_property
    def _test_graph(self) -> Graph:
        return self.data_split.graph.add_facts(self.data_split.held_out_from_train)
