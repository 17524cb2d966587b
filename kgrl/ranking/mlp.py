"""The cross-validated MLP over candidate features, and its training examples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kgrl.graph.csr import Graph
from kgrl.nn.tensor_utils import TensorBatch, fork_rng, to_index_tensor
from kgrl.nn.training_loop import TrainingLoop, split_steps
from kgrl.ranking.features import CandidateFeatures, FeatureSchema

NUM_FOLDS = 4
BATCH_SIZE = 64
MIN_STEPS = 200
LEARNING_RATE = 0.01
WEIGHT_DECAY_SCALE = 250
"""Weight decay is this divided by `example_count ** 1.5`, which keeps the output small when examples are few."""
MIN_EXAMPLES = 30
QUERIES_PER_NEGATIVE = 4
PADDING_SCORE = np.float32(-1e4)

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps scores [B, NUM_FOLDS, C] and answer indices [B] to losses [B, NUM_FOLDS]."""


@dataclass(frozen=True)
class RankingBatch(TensorBatch):
    """B queries, each padded to C candidates."""

    features_BCF: Tensor
    padding_BC: Tensor
    """An additive mask: `PADDING_SCORE` at the padding, and 0 elsewhere."""
    relation_B: Tensor
    answer_B: Tensor
    fold_B: Tensor


class RankingExamples(NamedTuple):
    """Queries whose answer is among their candidates, with the other true answers filtered out."""

    features_CF: np.ndarray
    offsets: np.ndarray
    """Query `q` has the rows `offsets[q]:offsets[q + 1]`."""
    answer_Q: np.ndarray
    """The answer's row, relative to `offsets[q]`."""
    relation_Q: np.ndarray
    fold_key_Q: np.ndarray
    """Equal for queries about the same pair of entities, so that they fall in the same fold."""

    @classmethod
    def from_features(cls, features: CandidateFeatures, answer_Q: np.ndarray, filter_graph: Graph) -> RankingExamples:
        is_answer_C = features.entity_C == answer_Q[features.query_C]
        queries = features.query_C[is_answer_C]
        keep_mask_C = np.isin(features.query_C, queries) & (is_answer_C | ~filter_graph.has_edges(features.edges_C3))
        row_counts = np.bincount(features.query_C[keep_mask_C], minlength=len(answer_Q))[queries]
        offsets = np.append(0, np.cumsum(row_counts))
        answer_rows = np.flatnonzero(is_answer_C[keep_mask_C]) - offsets[:-1]
        fold_keys = (features.source_Q + answer_Q)[queries]
        return cls(features.features_CF[keep_mask_C], offsets, answer_rows, features.relation_Q[queries], fold_keys)

    @classmethod
    def concatenate(cls, batches: list[RankingExamples], schema: FeatureSchema) -> RankingExamples:
        empty = cls(schema.stack_features({}, 0), *np.zeros((4, 0), np.int64))
        with_row_counts = [batch._replace(offsets=np.diff(batch.offsets)) for batch in batches]
        features_CF, row_counts, *query_columns = map(np.concatenate, zip(empty, *with_row_counts, strict=True))
        return cls(features_CF, np.append(0, np.cumsum(row_counts)), *query_columns)

    def add_negatives(self, features_KF: np.ndarray, relation_K: np.ndarray, seed: int) -> RankingExamples:
        """Return examples in which each row of `features_KF` is a wrong candidate of some queries of its relation.

        The features are those of a known false fact in its own query, which need not have a held-out answer.
        """
        rng = np.random.default_rng(seed)
        query_indices = [
            rng.permutation(np.flatnonzero(self.relation_Q == relation))[:QUERIES_PER_NEGATIVE]
            for relation in relation_K
        ]
        if not query_indices:
            return self
        query_A = np.concatenate(query_indices)
        order = np.argsort(query_A, kind="stable")
        added_AF = np.repeat(features_KF, list(map(len, query_indices)), axis=0)[order]
        return self._replace(
            features_CF=np.insert(self.features_CF, self.offsets[query_A[order] + 1], added_AF, axis=0),
            offsets=self.offsets + np.searchsorted(query_A[order], np.arange(len(self.offsets))),
        )

    def build_batch(self, query_B: np.ndarray) -> RankingBatch:
        start_B1 = self.offsets[query_B, None]
        end_B1 = self.offsets[query_B + 1, None]
        row_BC = start_B1 + np.arange((end_B1 - start_B1).max())
        return RankingBatch(
            features_BCF=torch.from_numpy(self.features_CF[np.minimum(row_BC, end_B1 - 1)]),
            padding_BC=torch.from_numpy(np.where(row_BC < end_B1, np.float32(0), PADDING_SCORE)),
            relation_B=to_index_tensor(self.relation_Q[query_B]),
            answer_B=to_index_tensor(self.answer_Q[query_B]),
            fold_B=to_index_tensor(self.fold_key_Q[query_B] % NUM_FOLDS),
        )


class CrossValidatedMLP(nn.Module):
    """An ensemble of `NUM_FOLDS` MLPs, each trained with one fold held out. The output is 0 before training.

    Each directed relation has its own hidden bias. Relations from `num_relations` upward use the last one.
    """

    mean_F: Tensor
    std_F: Tensor

    def __init__(self, schema: FeatureSchema, num_relations: int) -> None:
        super().__init__()
        num_features = len(schema.columns)
        self.register_buffer("mean_F", torch.zeros(num_features))
        self.register_buffer("std_F", torch.ones(num_features))
        with fork_rng(0):
            self.hidden_weight = nn.Parameter(torch.randn(num_features, NUM_FOLDS * schema.hidden_dim) * 0.1)
        self.hidden_bias = nn.Parameter(torch.zeros(NUM_FOLDS * schema.hidden_dim))
        self.relation_bias = nn.Parameter(torch.zeros(num_relations, NUM_FOLDS * schema.hidden_dim))
        self.output_weight = nn.Parameter(torch.zeros(NUM_FOLDS, schema.hidden_dim))
        self.skip_weight = nn.Parameter(torch.zeros(num_features, NUM_FOLDS))
        self.interval_losses: list[float | None] = []
        """The mean loss of each interval of `fit_mlp`, for the metrics. It is not saved."""

    def standardize_features(self, features: Tensor) -> Tensor:
        return (features - self.mean_F) / self.std_F

    def forward(self, features_BCF: Tensor, relation_B: Tensor) -> Tensor:
        """Return each MLP's scores, with shape [B, C, NUM_FOLDS]."""
        input_BCF = self.standardize_features(features_BCF)
        relation_B = relation_B.clamp(max=len(self.relation_bias) - 1)
        hidden_BCH = input_BCF @ self.hidden_weight
        bias_BH = self.hidden_bias + self.relation_bias.index_select(0, relation_B)
        hidden_BCH.add_(bias_BH[:, None]).relu_()
        return hidden_BCH @ torch.block_diag(*self.output_weight).T + input_BCF @ self.skip_weight


@torch.inference_mode()
def predict_scores(network: CrossValidatedMLP, features_CF: np.ndarray, relation_C: np.ndarray) -> np.ndarray:
    """Return each candidate's score, averaged over the MLPs of `network`."""
    features_C1F = torch.as_tensor(features_CF[:, None], device=network.mean_F.device)
    return network(features_C1F, to_index_tensor(relation_C, features_C1F)).mean(2)[:, 0].numpy(force=True)


def fit_scaler(network: CrossValidatedMLP, examples: RankingExamples) -> None:
    """Set `mean_F` and `std_F` of `network` from `examples`. An infinite `std_F` disables a constant column."""
    std_F = torch.from_numpy(examples.features_CF.std(0, dtype=np.float64))
    network.mean_F[:] = torch.from_numpy(examples.features_CF.mean(0, dtype=np.float64))
    network.std_F[:] = torch.where(std_F > 1e-6, std_F.clamp(min=0.1), torch.inf)


def fit_mlp(
    network: CrossValidatedMLP,
    examples: RankingExamples,
    compute_loss: LossFunction,
    num_epochs: float,
    max_steps: int,
    seed: int,
    device: str = "cpu",
) -> None:
    """Train each MLP of `network` on `device`, on the `examples` outside its fold. It ends on the CPU."""
    example_count = len(examples.answer_Q)
    rng = np.random.default_rng(seed)
    step_count = min(max(int(num_epochs * example_count) // BATCH_SIZE, MIN_STEPS), max_steps)

    def get_batch(step: int) -> RankingBatch:
        return examples.build_batch(rng.choice(example_count, min(BATCH_SIZE, example_count), replace=False))

    def compute_batch_loss(batch: RankingBatch) -> Tensor:
        score_BKC = network(batch.features_BCF, batch.relation_B).mT + batch.padding_BC[:, None]
        train_mask_BK = batch.fold_B[:, None] != torch.arange(NUM_FOLDS, device=score_BKC.device)
        return (compute_loss(score_BKC, batch.answer_B) * train_mask_BK).sum() / len(score_BKC)

    network.to(device)
    weight_decay = WEIGHT_DECAY_SCALE / example_count**1.5
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, weight_decay=weight_decay, fused=True)
    loop = TrainingLoop(
        network, {"all": optimizer}, get_batch, compute_batch_loss, lr_schedule=lambda _, step: 1 - step / step_count
    )
    network.interval_losses = [loop.run_interval(range(count)) for count in split_steps(step_count)]
    network.cpu()


def select_answer_scores(score_BKC: Tensor, answer_B: Tensor) -> Tensor:
    """Return each MLP's score of each query's answer, with shape [B, NUM_FOLDS]."""
    return score_BKC[torch.arange(len(answer_B), device=answer_B.device), :, answer_B]
