"""Measures the time of the ranking head's shortest fits, by running a few of their steps on random features."""

from collections.abc import Callable

import numpy as np

from kgrl.base_models.candidates import NUM_CANDIDATES
from kgrl.budget import Stopwatch
from kgrl.ranking.calibration import MAX_ITERATIONS, CalibrationFeatures, Calibrator, fit_calibrator
from kgrl.ranking.features import FeatureSchema
from kgrl.ranking.mlp import BATCH_SIZE, MIN_STEPS, CrossValidatedMLP, RankingExamples, fit_mlp, select_answer_scores
from kgrl.ranking.sparse_scores import SparseScores

MEASURED_STEPS = 10
MLP_ROWS_PER_QUERY = 3 * NUM_CANDIDATES
CALIBRATOR_ROWS_PER_QUERY = 16
MLP_FIT_COUNT, CALIBRATOR_FIT_COUNT = 2, 3
"""The reranker and the plausibility model; and the calibrator, after its two folds."""
MARGIN_FACTOR = 1.5
"""Later L-BFGS iterations have a longer history, and a short measurement is noisy."""


def measure_fit_seconds(schema: FeatureSchema, calibration_query_count: int) -> float:
    """Return the time to reserve for fitting a head with `schema` to few examples, on this process's CPUs."""
    rng = np.random.default_rng(0)
    column_count = len(schema.columns)
    zero_B = np.zeros(BATCH_SIZE, np.int64)
    features_CF = rng.standard_normal((BATCH_SIZE * MLP_ROWS_PER_QUERY, column_count), np.float32)
    examples = RankingExamples(features_CF, np.arange(BATCH_SIZE + 1) * MLP_ROWS_PER_QUERY, zero_B, zero_B, zero_B)

    def run_mlp_steps(count: int) -> None:
        fit_mlp(CrossValidatedMLP(schema, 1), examples, select_answer_scores, 0, count, seed=0)

    relation_Q = np.zeros(max(calibration_query_count, 1), np.int64)
    query_C, entity_C = np.divmod(np.arange(len(relation_Q) * CALIBRATOR_ROWS_PER_QUERY), CALIBRATOR_ROWS_PER_QUERY)
    features_CF = rng.standard_normal((len(query_C), column_count), np.float32)
    scores = SparseScores(query_C, entity_C, features_CF[:, 0])
    features = CalibrationFeatures.from_scores(scores, features_CF, features_CF[:, 1], relation_Q)

    def run_calibrator_steps(count: int) -> None:
        fit_calibrator(Calibrator(column_count, 1), features, entity_C == 0, entity_C > 0, max_iterations=count)

    mlp_seconds = MLP_FIT_COUNT * MIN_STEPS * _measure_step_seconds(run_mlp_steps)
    calibrator_seconds = CALIBRATOR_FIT_COUNT * MAX_ITERATIONS * _measure_step_seconds(run_calibrator_steps)
    return MARGIN_FACTOR * (mlp_seconds + calibrator_seconds)


def _measure_step_seconds(run_steps: Callable[[int], None]) -> float:
    run_steps(1)  # The first optimizer of a process imports TorchDynamo.
    stopwatch = Stopwatch()
    run_steps(MEASURED_STEPS)
    return stopwatch.elapsed_seconds / MEASURED_STEPS
