"""Inference with a trained meta-learner, which is adapted to each few-shot relation on first use."""

from collections import OrderedDict
from collections.abc import Callable
from copy import copy, deepcopy
from functools import cache

import numpy as np
import torch

from kgrl.fewshot.meta_learner import MetaLearner
from kgrl.fewshot.reptile import InnerLoop
from kgrl.nn.tensor_utils import ArrayDict, to_index_tensor
from kgrl.nn.text_features import TextFeatures
from kgrl.recipe import ResolvedRecipe

TARGET_CACHE_SIZE = 4


class FewShotTextModel:
    def __init__(
        self,
        recipe: ResolvedRecipe,
        text_features: TextFeatures,
        weights: ArrayDict,
        entity_count: int,
        device: str = "cpu",
    ) -> None:
        self.device = device
        self.text_features = text_features
        self.inner_loop = InnerLoop(recipe, text_features, entity_count)
        self.meta_learner = MetaLearner.build(recipe, text_features, weights).to(device)
        self._targets_by_model: OrderedDict[MetaLearner, torch.Tensor] = OrderedDict()

    def to(self, device: str) -> FewShotTextModel:
        """Return a model that adapts and scores on `device`. This one is unchanged."""
        if device == self.device:
            return self
        model = copy(self)
        model.device = device
        model.meta_learner = deepcopy(self.meta_learner).to(device)
        model._targets_by_model = OrderedDict()
        return model

    def build_scoring_function(self, support_edges: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from sources to the logits of all entities. Its first call adapts to `support_edges`."""
        get_adapted_model = cache(lambda: self.inner_loop.adapt_model(self.meta_learner, support_edges))
        relation = int(support_edges[0, 1])

        @torch.no_grad()
        def compute_logits(source_Q: np.ndarray) -> np.ndarray:
            model = get_adapted_model()
            texts = self.text_features.get_inputs(next(model.parameters()).device)
            if (target_NE := self._targets_by_model.get(model)) is None:
                target_NE = self._targets_by_model[model] = model.encode_targets(texts, relation)
                if len(self._targets_by_model) > TARGET_CACHE_SIZE:
                    self._targets_by_model.popitem(last=False)
            query_QE = model.encode_queries(texts, to_index_tensor(source_Q, target_NE), relation)
            return model.score_pairs(query_QE, target_NE).numpy(force=True)

        return compute_logits
