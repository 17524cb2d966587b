"""The constant inputs of policy training: the graph, the rules, the validation splits and the KGE model."""

from typing import Any, NamedTuple, Self

import numpy as np

from kgrl.envs.evidence_reward import EvidenceReward
from kgrl.envs.reward import DefaultReward, build_shaped_reward
from kgrl.envs.transition import TransitionModel
from kgrl.evaluation.metrics import Metrics, compute_metrics
from kgrl.evaluation.ranks import compute_policy_ranks
from kgrl.graph.csr import Graph, to_bidirectional_edges
from kgrl.graph.hub_sampling import HUB_DEGREE_THRESHOLD
from kgrl.graph.path_filter import PathFilter
from kgrl.graph.queries import EdgeMasking
from kgrl.graph.rules import RuleEvaluator, RuleIndex
from kgrl.graph.splits import ValidationSplits
from kgrl.nn.policy import ModelDimensions, PathPolicy
from kgrl.nn.tensor_utils import ArrayDict
from kgrl.ranking.beam_search import BeamSearch
from kgrl.recipe import ResolvedRecipe


class TrainingInputs(NamedTuple):
    """Holds only arrays and settings, so that the runners on a node share one copy in Ray's object store."""

    recipe: ResolvedRecipe
    graph: Graph
    edge_masking: EdgeMasking
    rules: RuleIndex
    relation_text_RT: np.ndarray
    kge_state: ArrayDict
    validation_splits: ValidationSplits
    filter_graph: Graph
    """The training and held-out facts, for filtered ranks."""
    policy_state: ArrayDict | None = None
    """The policy's initial weights in a warm start."""
    path_filter: PathFilter | None = None
    """Applies `path_types` and `path_max_degree`. None if the recipe sets neither."""

    def __deepcopy__(self, memo: Any) -> Self:
        """Return `self`, which is never modified. RLlib deep-copies a configuration many times."""
        return self

    @property
    def dimensions(self) -> ModelDimensions:
        text_dim = self.relation_text_RT.shape[1]
        return ModelDimensions(self.graph.num_entities, self.graph.num_directed_relations, text_dim)

    @property
    def model_config(self) -> dict[str, Any]:
        """The entries of an RL module's `model_config` that `CycDERLModule` builds its policy from."""
        return {"recipe": self.recipe, "dimensions": self.dimensions}

    @property
    def transition_model(self) -> TransitionModel:
        recipe = self.recipe
        return TransitionModel(self.graph, recipe.max_hops, recipe.negative_actions, HUB_DEGREE_THRESHOLD)

    def build_reward_function(self) -> DefaultReward:
        rule_evaluator = RuleEvaluator(self.graph, self.edge_masking)
        return DefaultReward(
            build_shaped_reward(self.graph, self.recipe, self.kge_state),
            EvidenceReward(self.recipe, rule_evaluator, self.rules, self.path_filter),
        )

    def evaluate_policy(self, policy: PathPolicy, facts: np.ndarray) -> Metrics | None:
        """Return the filtered metrics of `policy` alone on the tails and heads of `facts`, or None without facts."""
        return compute_metrics(self.compute_ranks(policy, to_bidirectional_edges(facts))) if len(facts) else None

    def compute_ranks(self, policy: PathPolicy, edges: np.ndarray) -> np.ndarray:
        return compute_policy_ranks(BeamSearch(policy, self.graph, self.recipe), edges, self.filter_graph)
