"""The reranker: one base model's log-probability, plus a residual learned from all features."""

import numpy as np
import torch
from torch import Tensor, nn

from kgrl.ranking.features import FeatureSchema
from kgrl.ranking.mlp import (
    MIN_EXAMPLES,
    CrossValidatedMLP,
    RankingExamples,
    fit_mlp,
    fit_scaler,
    select_answer_scores,
)

NUM_EPOCHS = 6
MAX_STEPS = 2000
SIGNIFICANCE_SCALE = 120
"""The residual is kept if it gains at least `min(2, SIGNIFICANCE_SCALE / example_count)` standard errors."""
PATH_MODEL_WEIGHT = 0.1
"""The weight of base model 0 (the policy, or a few-shot support set), added if the reranker has no residual."""


class Reranker(CrossValidatedMLP):
    """Before fitting, it returns the log-probability of the first base model."""

    base_model_index: Tensor

    def __init__(self, schema: FeatureSchema, num_relations: int) -> None:
        super().__init__(schema, num_relations)
        self.register_buffer("base_model_index", torch.tensor(0))
        self.out_of_fold_mrr: float | None = None
        """The MRR on the examples of `fit_reranker`, whose answers are all among the candidates. It is not saved."""

    def forward(self, features_BCF: Tensor, relation_B: Tensor) -> Tensor:
        return features_BCF.index_select(2, self.base_model_index) + super().forward(features_BCF, relation_B)


def fit_reranker(
    examples: RankingExamples,
    schema: FeatureSchema,
    num_relations: int,
    seed: int,
    fit_residual: bool = True,
    device: str = "cpu",
) -> Reranker:
    """Select the best base model and fit a residual, which is kept only if it improves the out-of-fold ranks."""
    reranker = Reranker(schema, num_relations)
    example_count = len(examples.answer_Q)
    if not example_count:
        return reranker
    fit_scaler(reranker, examples)
    if not fit_residual:
        return reranker
    base_score_CM = examples.features_CF[:, : len(schema.base_models)]
    log_rank_MQ = np.array([_compute_log_ranks(examples, score_C) for score_C in base_score_CM.T])
    is_present_M = base_score_CM.any(0)
    best_index = int(np.where(is_present_M, log_rank_MQ.mean(1), np.inf).argmin())
    reranker.base_model_index.fill_(best_index)
    log_rank_Q = log_rank_MQ[best_index]
    if example_count >= MIN_EXAMPLES:
        fit_mlp(reranker, examples, _compute_cross_entropy, NUM_EPOCHS, MAX_STEPS, seed, device)
        gain_Q = log_rank_Q - _compute_log_ranks(examples, _predict_out_of_fold(reranker, examples))
        if _exceeds_standard_errors(gain_Q, min(2, SIGNIFICANCE_SCALE / example_count)):
            reranker.out_of_fold_mrr = float(np.exp(gain_Q - log_rank_Q).mean())
            return reranker
        nn.init.zeros_(reranker.output_weight)
        nn.init.zeros_(reranker.skip_weight)
    if best_index and reranker.std_F[0].isfinite():
        # Paths also hold for an entity unlike those of the held-out queries, where the selected model can fail.
        blended_C = base_score_CM[:, best_index] + PATH_MODEL_WEIGHT * base_score_CM[:, 0]
        gain_Q = log_rank_Q - _compute_log_ranks(examples, blended_C)
        if _exceeds_standard_errors(gain_Q, -2):
            nn.init.constant_(reranker.skip_weight[0], PATH_MODEL_WEIGHT * float(reranker.std_F[0]))
            log_rank_Q = log_rank_Q - gain_Q
    reranker.out_of_fold_mrr = float(np.exp(-log_rank_Q).mean())
    return reranker


def _exceeds_standard_errors(gain_Q: np.ndarray, error_count: float) -> bool:
    """Return whether the mean of `gain_Q` is at least `error_count` of its standard errors."""
    return bool(gain_Q.mean() >= error_count * gain_Q.std() / len(gain_Q) ** 0.5)


def _compute_cross_entropy(score_BKC: Tensor, answer_B: Tensor) -> Tensor:
    return -select_answer_scores(score_BKC.log_softmax(2), answer_B)


@torch.no_grad()
def _predict_out_of_fold(reranker: Reranker, examples: RankingExamples) -> np.ndarray:
    """Return each row's score from the MLP that was not trained on its query."""
    scores = []
    for query_B in np.array_split(np.arange(len(examples.answer_Q)), 1 + len(examples.answer_Q) // 256):
        batch = examples.build_batch(query_B)
        score_BC = reranker(batch.features_BCF, batch.relation_B)[torch.arange(len(query_B)), :, batch.fold_B]
        scores.append(score_BC[batch.padding_BC == 0].numpy())
    return np.concatenate(scores)


def _compute_log_ranks(examples: RankingExamples, score_C: np.ndarray) -> np.ndarray:
    """Return each answer's log rank, which is less noisy than the reciprocal rank, where rank 1 dominates."""
    start_Q = examples.offsets[:-1]
    answer_score_C = np.repeat(score_C[start_Q + examples.answer_Q], np.diff(examples.offsets))
    rank_increment_C = np.where(score_C == answer_score_C, 0.5, score_C > answer_score_C)
    return np.log(np.add.reduceat(rank_increment_C, start_Q) + 0.5)
