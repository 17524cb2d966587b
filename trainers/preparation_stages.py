"""The stages that train no network: text encoding, rule mining and graph statistics."""

import numpy as np

from kgrl.base_models.protocol import ComponentStates
from kgrl.budget import Budget
from kgrl.graph.cardinality import CardinalityStatistics
from kgrl.graph.rules import RuleIndex
from kgrl.nn.text_encoder import encode_relation_texts
from kgrl.nn.text_features import TextFeatures
from kgrl.trainers.stage import INFERENCE_TEXT, History, SingleIntervalStage, StageOutput

TEXT_SETTINGS = ("text_model", "text_encoder", "text_width")


class RelationTextStage(SingleIntervalStage):
    """Encodes the relations' names and descriptions, which the policy stores with its weights."""

    def compute_components(self, budget: Budget) -> tuple[ComponentStates, History]:
        data = self.context.data
        if "policy" in data.initial_states:
            text_RT = data.initial_states["policy"]["text_RT"]
        else:
            relations = data.dataset.relations
            count = data.graph.num_directed_relations // 2
            names = relations.names[:count]
            text_RT = encode_relation_texts(
                self.context.text_source, names, relations.descriptions[:count], device=self.context.device
            )
        return {"relation_text": {"text_RT": text_RT}}, []

    def get_output(self) -> StageOutput:
        return StageOutput(self.components, history=self.history, is_saved=False)


class TextFeaturesStage(SingleIntervalStage):
    """Encodes the texts of all entities and relations, for the meta-learner and the text scorer."""

    def compute_components(self, budget: Budget) -> tuple[ComponentStates, History]:
        data = self.context.data
        if "text" in data.initial_states:
            return {"text": data.initial_states["text"]}, []
        local_recipe = self.context.recipe.with_overrides({"text_model": self.context.text_source})
        features = TextFeatures.from_dataset(local_recipe, data.dataset, self.context.device)
        components = {"text": features.arrays}
        if data.inference:
            inference_features = features.extend_features(local_recipe, data.dataset, data.inference.dataset)
            components[INFERENCE_TEXT] = inference_features.arrays
        return components, []


class RulesStage(SingleIntervalStage):
    def compute_components(self, budget: Budget) -> tuple[ComponentStates, History]:
        recipe = self.context.recipe
        data = self.context.data
        rng = np.random.default_rng(recipe.seed)
        return {"rules": RuleIndex.mine_rules(data.graph, data.edge_masking, recipe.max_hops, rng)._asdict()}, []


class StatisticsStage(SingleIntervalStage):
    """Records the graph's statistics, and the facts and relations that a later warm start may hold out."""

    def compute_components(self, budget: Budget) -> tuple[ComponentStates, History]:
        data = self.context.data
        components = {
            "edge_masking": data.edge_masking.to_component(),
            "cardinality": CardinalityStatistics.from_graph(data.graph)._asdict(),
            "untrained": {"facts": data.untrained_facts, "relations": data.meta_validation_D},
        }
        return components, []
