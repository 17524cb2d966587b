"""Knowledge graph embedding (KGE) models, which score a fact as `query(source, relation) · embedding(target)`."""

import numpy as np
import torch
from torch import Tensor, nn

from kgrl.data.dataset import NO_FACTS
from kgrl.graph.csr import Graph
from kgrl.graph.targets import UNIFORM_EDGES, EdgeMixture
from kgrl.nn.edge_sampler import EdgeBatch, EdgeSampler
from kgrl.nn.n3_penalty import compute_n3
from kgrl.nn.reindexing import ENTITY_EMBEDDING_KEY
from kgrl.nn.sparse_embedding import ADAGRAD_EPSILON, RowAdagrad, SparseEmbedding
from kgrl.nn.tensor_utils import ArrayDict, fork_rng, to_index_tensor
from kgrl.nn.training_loop import OptimizerDict, TrainingLoop, seed_by_step
from kgrl.recipe import NUM_INTERVALS, ResolvedRecipe

UNIFORM_FRACTION = 0.4
ADAM_LR_FACTOR = 0.01
"""ConvE's Adam uses this fraction of `kge_learning_rate`, which is a rate for Adagrad."""
FOLD_IN_EPOCHS = 15
MIN_FOLD_IN_STEPS = 40
N3_DEGREE_EXPONENT = 0.55
"""The N3 coefficient is `kge_penalty_weight / mean_degree ** N3_DEGREE_EXPONENT`: a sparse graph needs more."""


class ComplEx(nn.Module):
    """ComplEx (Trouillon et al. 2016) with inverse relations and the N3 penalty (Lacroix et al. 2018)."""

    def __init__(self, num_entities: int, num_relations: int, embedding_dim: int) -> None:
        super().__init__()
        self.entities = SparseEmbedding(num_entities, embedding_dim, std=0.01)
        self.relations = nn.Parameter(torch.randn(num_relations, embedding_dim) * 0.3)

    def forward(self, source_B: Tensor, relation_B: Tensor) -> Tensor:
        return _multiply_complex(self.entities(source_B), self.relations.index_select(0, relation_B))

    def embed_edges(
        self, batch: EdgeBatch, penalty_weight: float, relation_weight: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query vectors, the target embeddings and the summed regularization loss of `batch`.

        That is the N3 penalty, and the cross-entropy of each edge's relation given its entities (Chen et al. 2021).
        """
        source_BE = self.entities(batch.source_B)
        relation_BE = self.relations.index_select(0, batch.relation_B)
        target_BE = self.entities(batch.target_B)
        query_BE = _multiply_complex(source_BE, relation_BE)
        penalty_B = compute_n3(source_BE) + compute_n3(target_BE)
        penalty_B += compute_n3(self.relations).index_select(0, batch.relation_B)
        loss = penalty_weight * penalty_B.sum()
        if relation_weight:
            pair_BE = torch.view_as_real(_view_as_complex(source_BE).conj() * _view_as_complex(target_BE)).flatten(1)
            logit_BR = pair_BE @ self.relations.T
            loss = loss + relation_weight * nn.functional.cross_entropy(logit_BR, batch.relation_B, reduction="sum")
        return query_BE, target_BE, loss

    def build_optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adagrad([self.relations], lr=learning_rate)


def _view_as_complex(pairs_BE: Tensor) -> Tensor:
    return torch.view_as_complex(pairs_BE.unflatten(1, (-1, 2)))


def _multiply_complex(left_BE: Tensor, right_BE: Tensor) -> Tensor:
    return torch.view_as_real(_view_as_complex(left_BE) * _view_as_complex(right_BE)).flatten(1)


class ConvE(nn.Module):
    """ConvE (Dettmers et al. 2018): a convolution over the source and relation embeddings, stacked as an image."""

    def __init__(self, num_entities: int, num_relations: int, embedding_dim: int) -> None:
        super().__init__()
        self.entities = SparseEmbedding(num_entities, embedding_dim + 1, std=0.05)
        """The last column is the entity's bias as a target."""
        self.relations = nn.Parameter(torch.randn(num_relations, embedding_dim) * 0.3)
        self.network = nn.Sequential(
            nn.Unflatten(1, (1, 8, embedding_dim // 4)),
            nn.BatchNorm2d(1),
            nn.Dropout(0.2),
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Dropout2d(0.2),
            nn.Flatten(),
            nn.Linear(16 * 2 * embedding_dim, embedding_dim),
            nn.Dropout(0.3),
            nn.BatchNorm1d(embedding_dim),
            nn.ReLU(),
            nn.ConstantPad1d((0, 1), 1.0),
        )

    def forward(self, source_B: Tensor, relation_B: Tensor) -> Tensor:
        source_BE = self.entities(source_B)[:, :-1]
        return self.network(torch.cat([source_BE, self.relations.index_select(0, relation_B)], dim=1))

    def embed_edges(
        self, batch: EdgeBatch, penalty_weight: float, relation_weight: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query vectors, the target embeddings and a loss of 0: dropout regularizes this model."""
        return self(batch.source_B, batch.relation_B), self.entities(batch.target_B), self.relations.new_zeros(())

    def build_optimizer(self, learning_rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam([self.relations, *self.network.parameters()], lr=ADAM_LR_FACTOR * learning_rate)


KGEModel = ComplEx | ConvE
KGE_MODELS: dict[str, type[KGEModel]] = {"complex": ComplEx, "conve": ConvE}


def load_kge(model_name: str, embedding_dim: int, weights: ArrayDict) -> KGEModel:
    """Return a frozen model in evaluation mode, which shares the memory of those `weights` that are writable."""
    with fork_rng(0):
        kge = KGE_MODELS[model_name](0, len(weights["relations"]), embedding_dim)
    kge.entities.reallocate(len(weights[ENTITY_EMBEDDING_KEY]))
    tensors = {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in weights.items()}
    kge.load_state_dict(tensors, assign=True)
    return kge.eval().requires_grad_(False)


def compute_all_logits(kge: KGEModel, source_Q: np.ndarray, relation_Q: np.ndarray) -> Tensor:
    """Return the [Q, N] logits of every entity for each query. `kge` must be in evaluation mode."""
    entity_NE = kge.entities.weight
    query_QE = kge(to_index_tensor(source_Q, entity_NE), to_index_tensor(relation_Q, entity_NE))
    if len(query_QE) == 1 and query_QE.is_cpu:  # Torch's product with a single vector takes twice as long.
        return torch.from_numpy(np.vecdot(entity_NE.numpy(force=True), query_QE.numpy(force=True))[None])
    return query_QE @ entity_NE.T


def build_kge_trainer(
    recipe: ResolvedRecipe,
    graph: Graph,
    device: str = "cpu",
    target_edges: EdgeMixture = UNIFORM_EDGES,
    rejected_edges: np.ndarray = NO_FACTS,
) -> TrainingLoop:
    """Return a loop that trains a new model to predict each edge's target, with a sampled softmax over all entities."""
    with fork_rng(recipe.seed):
        kge = KGE_MODELS[recipe.scorer](graph.num_entities, graph.num_directed_relations, recipe.scorer_width)
    kge.to(device)
    learning_rate = recipe.kge_learning_rate
    optimizers = {"shared": kge.build_optimizer(learning_rate), "entities": RowAdagrad(kge.entities, learning_rate)}
    sampler = _build_sampler(recipe, graph).with_targets(target_edges)._replace(rejected_edges=rejected_edges)
    return _build_loop(recipe, kge, optimizers, sampler, recipe.seed)


def fit_new_entities(recipe: ResolvedRecipe, weights: ArrayDict, graph: Graph, new_entities: np.ndarray) -> ArrayDict:
    """Fit the embeddings of `new_entities` to their edges, in place, with all other `weights` frozen.

    Only those rows are parameters, so that nothing table-sized is allocated. The Adagrad step is spelled out, because
    the first `torch.optim` optimizer of a process imports TorchDynamo, which takes longer than this whole fit.
    """
    if not len(new_entities):
        return weights
    kge = load_kge(recipe.scorer, recipe.scorer_width, weights)
    fitted_KE = kge.entities.weight[new_entities].requires_grad_()
    index_N = torch.full((graph.num_entities,), -1)
    index_N[new_entities] = torch.arange(len(new_entities))

    def substitute_rows(_: nn.Module, inputs: tuple[Tensor], frozen_BE: Tensor) -> Tensor:
        index_B = index_N[inputs[0]]
        (position_M,) = torch.where(index_B >= 0)
        return frozen_BE.index_copy(0, position_M, fitted_KE.index_select(0, index_B[position_M]))

    kge.entities.register_forward_hook(substitute_rows)
    is_new_N = index_N.numpy() >= 0
    edge_indices = np.flatnonzero(np.repeat(is_new_N, np.diff(graph.offsets)) | is_new_N[graph.target])
    loop = _build_loop(recipe, kge, {}, _build_sampler(recipe, graph)._replace(edge_indices=edge_indices), seed=0)
    step_count = max(MIN_FOLD_IN_STEPS, FOLD_IN_EPOCHS * len(edge_indices) // recipe.kge_batch_size)
    squares_K1 = torch.full((len(new_entities), 1), ADAGRAD_EPSILON)
    for step in range(step_count):
        (gradient_KE,) = torch.autograd.grad(loop.compute_loss(loop.get_batch(step)), fitted_KE)
        squares_K1 += gradient_KE.square().mean(1, keepdim=True)
        learning_rate = recipe.kge_learning_rate * loop.lr_schedule(step * NUM_INTERVALS // step_count, step)
        fitted_KE.data.addcmul_(gradient_KE, squares_K1.rsqrt(), value=-learning_rate)
    weights[ENTITY_EMBEDDING_KEY][new_entities] = fitted_KE.numpy(force=True)
    return weights


def _build_sampler(recipe: ResolvedRecipe, graph: Graph) -> EdgeSampler:
    return EdgeSampler(graph, recipe.kge_batch_size, recipe.kge_negatives, UNIFORM_FRACTION, samples_dropout_seed=True)


def _build_loop(
    recipe: ResolvedRecipe, kge: KGEModel, optimizers: OptimizerDict, sampler: EdgeSampler, seed: int
) -> TrainingLoop:
    graph = sampler.graph
    penalty_weight = recipe.kge_penalty_weight * (graph.num_edges / graph.num_entities) ** -N3_DEGREE_EXPONENT

    def compute_loss(batch: EdgeBatch) -> Tensor:
        with fork_rng(batch.dropout_seed):
            query_BE, target_BE, regularization = kge.embed_edges(batch, penalty_weight, recipe.kge_relation_weight)
        log_prob_B = batch.softmax.compute_log_prob(query_BE, kge.entities, batch.target_B, target_BE)
        return (regularization + batch.compute_loss(log_prob_B)) / len(log_prob_B)

    return TrainingLoop(kge, optimizers, seed_by_step(sampler.sample_batch, seed), compute_loss)
