"""The ranking head: the reranker, the plausibility model and the calibrator."""

from collections.abc import Mapping
from copy import deepcopy
from typing import NamedTuple

from kgrl.nn.tensor_utils import ArrayDict, load_weights, to_arrays
from kgrl.ranking.calibration import CalibrationFeatures, Calibrator
from kgrl.ranking.features import CandidateFeatures, FeatureSchema
from kgrl.ranking.mlp import CrossValidatedMLP, RankingExamples, predict_scores
from kgrl.ranking.plausibility import fit_plausibility
from kgrl.ranking.reranker import Reranker, fit_reranker
from kgrl.ranking.sparse_scores import SparseScores

HEAD_COMPONENTS = ("reranker", "plausibility", "calibration")
"""The component name of each field of `RankingHead` in a saved model."""


class RankingHead(NamedTuple):
    reranker: Reranker
    plausibility: CrossValidatedMLP
    calibrator: Calibrator

    @classmethod
    def from_components(
        cls, schema: FeatureSchema, num_relations: int, components: Mapping[str, ArrayDict], prefix: str = ""
    ) -> RankingHead:
        """Load a head. An absent reranker follows the first base model, and an absent calibrator uses its prior."""
        reranker = Reranker(schema, num_relations)
        calibrator = Calibrator(len(schema.columns), num_relations)
        head = cls(reranker, CrossValidatedMLP(schema, num_relations), calibrator)
        for name, module in zip(HEAD_COMPONENTS, head, strict=True):
            load_weights(module, components.get(prefix + name))
        return head

    @classmethod
    def from_examples(
        cls,
        examples: RankingExamples,
        schema: FeatureSchema,
        num_relations: int,
        seed: int,
        fit_residual: bool = True,
        device: str = "cpu",
    ) -> RankingHead:
        """Fit the reranker and the plausibility model to `examples`. The calibrator is left unfitted."""
        reranker = fit_reranker(examples, schema, num_relations, seed, fit_residual, device)
        plausibility = fit_plausibility(examples, schema, num_relations, seed, device)
        return cls(reranker, plausibility, Calibrator(len(schema.columns), num_relations))

    def to_components(self, prefix: str = "") -> dict[str, ArrayDict]:
        modules = zip(HEAD_COMPONENTS, self, strict=True)
        return {prefix + name: to_arrays(module.state_dict()) for name, module in modules}

    def to(self, device: str) -> RankingHead:
        """Return a copy with the two MLPs on `device`. The calibrator stays on the CPU."""
        reranker, plausibility = deepcopy((self.reranker, self.plausibility))
        return self._replace(reranker=reranker.to(device), plausibility=plausibility.to(device))

    def score_candidates(self, features: CandidateFeatures) -> tuple[SparseScores, CalibrationFeatures]:
        """Return the reranker's scores and the calibrator's input."""
        features_CF = features.features_CF
        relation_C = features.relation_Q[features.query_C]
        score_C = predict_scores(self.reranker, features_CF, relation_C)
        scores = SparseScores(features.query_C, features.entity_C, score_C)
        standardized_CF = (features_CF - self.reranker.mean_F.cpu().numpy()) / self.reranker.std_F.cpu().numpy()
        plausibility_C = predict_scores(self.plausibility, features_CF, relation_C)
        return scores, CalibrationFeatures.from_scores(scores, standardized_CF, plausibility_C, features.relation_Q)
