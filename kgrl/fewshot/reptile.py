"""Reptile (Nichol et al. 2018): meta-trains an initialization that adapts to a relation in a few steps."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kgrl.fewshot.encoders import CNNTextEncoder
from kgrl.fewshot.meta_learner import MetaLearner
from kgrl.fewshot.task_sampler import MetaBatch, TaskBatch, TaskSampler
from kgrl.graph.csr import Graph, RelationIndex, encode_relation
from kgrl.graph.hashing import splitmix64
from kgrl.nn.text_features import TextFeatures, TextInputs
from kgrl.nn.training_loop import OptimizerDict, TrainingLoop, seed_by_step
from kgrl.recipe import ResolvedRecipe

TASKS_PER_STEP = 8
INNER_STEPS = 5
TOKEN_EMBEDDING_KEY = "encoder.token_embedding.weight"
MAX_COUNTED_SUPPORT = 8
"""Adaptation takes `adaptation_steps` for each support edge, up to this many edges."""
MIN_RARE_FACTS, MAX_RARE_FACTS = 6, 1000
"""The range of a rare relation's fact count. The upper bound is exclusive."""
MIN_RARE_RELATIONS = 12
META_VALIDATION_INTERVAL = 3


class InnerLoop(NamedTuple):
    """Runs Adam on the edges of one directed relation, with a new optimizer for each task."""

    recipe: ResolvedRecipe
    text_features: TextFeatures
    entity_count: int
    """The number of entities in the graph, which have the lowest indices. Negatives are uniform over them."""

    def build_loop(
        self, model: MetaLearner, texts: TextInputs, get_batch: Callable[[int], TaskBatch], is_meta_training: bool
    ) -> TrainingLoop:
        """Return a loop that updates `model` in place, at a constant learning rate."""
        parameters = dict(model.named_parameters())
        learning_rate = self.recipe.reader_rate
        optimizers: OptimizerDict = {}
        if isinstance(model.encoder, CNNTextEncoder) and texts.entities.is_cpu:
            optimizers["tokens"] = torch.optim.SparseAdam([parameters.pop(TOKEN_EMBEDDING_KEY)], learning_rate)
        optimizers["dense"] = torch.optim.Adam(parameters.values(), learning_rate, fused=True)
        compute_loss = partial(model.compute_loss, texts, is_meta_training=is_meta_training)
        return TrainingLoop(model, optimizers, get_batch, compute_loss, lr_schedule=lambda interval, step: 1.0)

    @torch.enable_grad()
    def adapt_model(self, meta_learner: MetaLearner, support_edges: np.ndarray) -> MetaLearner:
        """Return a copy of `meta_learner` adapted to `support_edges`, rows of (source, directed relation, target)."""
        adapted_model = deepcopy(meta_learner)
        rng = np.random.default_rng(self.recipe.seed)
        source_K, relation_K, target_K = support_edges.T
        # Batches are sampled from a graph of the support edges alone, in which their relation has index 0.
        filter_graph = Graph.from_facts(np.column_stack([source_K, np.zeros(len(source_K), int), target_K]))
        edges = np.column_stack([source_K, np.full(len(source_K), encode_relation(0)), target_K])
        sampler = TaskSampler(self.recipe, filter_graph, self.entity_count, self.recipe.generated_triples)

        def get_batch(step: int) -> TaskBatch:
            return sampler.sample_batch(edges, int(relation_K[0]), rng)

        if adapted_model.generator:  # Otherwise the TCVAE could lower the loss by changing the triples it generates.
            adapted_model.generator.requires_grad_(False)
        texts = self.text_features.get_inputs(next(meta_learner.parameters()).device)
        loop = self.build_loop(adapted_model, texts, get_batch, is_meta_training=False)
        loop.accumulate_loss(range(self.recipe.adaptation_steps * min(len(edges), MAX_COUNTED_SUPPORT)))
        return adapted_model


def select_meta_validation_relations(graph: Graph, equivalent_relation_D: np.ndarray) -> np.ndarray:
    """Return a mask of the directed relations that meta-training excludes, so that they can simulate new ones.

    These are a third of the rare relations and their equivalents, given at least `MIN_RARE_RELATIONS` rare ones.
    """
    fact_count_R = np.bincount(graph.relation, minlength=graph.num_directed_relations)[1::2]
    is_rare_R = (fact_count_R >= MIN_RARE_FACTS) & (fact_count_R < MAX_RARE_FACTS)
    is_sampled_R = [splitmix64(relation, 1) % META_VALIDATION_INTERVAL == 0 for relation in range(len(fact_count_R))]
    is_selected_R = is_rare_R & np.array(is_sampled_R)
    if is_rare_R.sum() < MIN_RARE_RELATIONS or is_selected_R.sum() == is_rare_R.sum():
        is_selected_R[:] = False
    is_selected_D = np.append(False, np.repeat(is_selected_R, 2))
    return is_selected_D | is_selected_D[equivalent_relation_D.clip(min=0)]


def build_meta_learner_trainer(
    inner_loop: InnerLoop, graph: Graph, is_meta_validation_D: np.ndarray, device: str = "cpu"
) -> TrainingLoop:
    """Return the outer loop, which steps toward the mean of the weights adapted to a few tasks (directed relations)."""
    recipe = inner_loop.recipe
    meta_learner = MetaLearner.build(recipe, inner_loop.text_features).to(device)
    adapted_model = deepcopy(meta_learner)
    texts = inner_loop.text_features.get_inputs(next(meta_learner.parameters()).device)
    sampler = TaskSampler(recipe, graph, inner_loop.entity_count, noise_count=recipe.facts_per_step)
    relation_index = RelationIndex.from_graph(graph)
    tasks = np.flatnonzero((relation_index.sizes > 0) & ~is_meta_validation_D)
    weights: list[Tensor] = list(meta_learner.parameters())
    adapted_weights: list[Tensor] = list(adapted_model.parameters())

    def sample_meta_batch(rng: np.random.Generator) -> MetaBatch:
        batches_by_task = []
        for task in rng.choice(tasks, TASKS_PER_STEP).tolist():
            edges = relation_index.edges[relation_index.offsets[task] : relation_index.offsets[task + 1]]
            batches_by_task.append([sampler.sample_batch(edges, task, rng) for _ in range(INNER_STEPS)])
        return MetaBatch(batches_by_task)

    def compute_loss(meta_batch: MetaBatch) -> Tensor:
        """Return the mean inner-loop loss, with `weights` minus the mean of the adapted weights as its gradient."""
        means = [torch.zeros_like(weight) for weight in weights]
        task_losses = []
        for batches in meta_batch.tasks:
            with torch.no_grad():
                torch._foreach_copy_(adapted_weights, weights)
            loop = inner_loop.build_loop(adapted_model, texts, batches.__getitem__, is_meta_training=True)
            task_losses.append(loop.accumulate_loss(batches, iter(batches)) / len(batches))
            with torch.no_grad():
                torch._foreach_add_(means, adapted_weights, alpha=1 / TASKS_PER_STEP)
        squared_distances = [(weight - mean).square().sum() for weight, mean in zip(weights, means, strict=True)]
        surrogate_loss = torch.stack(squared_distances).sum() / 2
        return surrogate_loss - surrogate_loss.detach() + torch.stack(task_losses).mean()

    optimizer = torch.optim.SGD(weights, recipe.reptile_rate)
    get_batch = seed_by_step(sample_meta_batch, recipe.seed)
    return TrainingLoop(meta_learner, {"outer": optimizer}, get_batch, compute_loss, steps_per_task=1)
