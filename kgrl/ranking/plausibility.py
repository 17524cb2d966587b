"""The plausibility model: a pointwise score of each candidate, independent of the other candidates.

The reranker is listwise, so it ranks some candidate first even when all of a query's answers are already known.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from kgrl.ranking.features import FeatureSchema
from kgrl.ranking.mlp import MIN_EXAMPLES, CrossValidatedMLP, RankingExamples, fit_mlp, fit_scaler, select_answer_scores

NUM_EPOCHS = 3
MAX_STEPS = 700


def fit_plausibility(
    examples: RankingExamples, schema: FeatureSchema, num_relations: int, seed: int, device: str = "cpu"
) -> CrossValidatedMLP:
    """Fit an MLP whose score is the log-likelihood ratio of the features, for answers against other candidates."""
    network = CrossValidatedMLP(schema, num_relations)
    example_count = len(examples.answer_Q)
    if example_count < MIN_EXAMPLES:
        return network
    fit_scaler(network, examples)
    network.std_F[: 2 * len(schema.base_models)] = torch.inf  # Disables the columns that depend on other candidates.
    prior_logit = math.log(example_count / max(len(examples.features_CF) - example_count, 1))

    def compute_pointwise_loss(score_BKC: Tensor, answer_B: Tensor) -> Tensor:
        return softplus(score_BKC + prior_logit).sum(2) - select_answer_scores(score_BKC, answer_B)

    fit_mlp(network, examples, compute_pointwise_loss, NUM_EPOCHS, MAX_STEPS, seed, device)
    return network
