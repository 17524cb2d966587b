"""The text scorer, which predicts a target's text embedding from the source's, for a relation of the graph.

It trains on all facts jointly, whereas the meta-learner is weak until it is adapted to one relation.
"""

import torch
from torch import Tensor, nn

from kgrl.graph.csr import Graph
from kgrl.graph.targets import UNIFORM_EDGES, EdgeMixture
from kgrl.nn.edge_sampler import EdgeBatch, EdgeSampler
from kgrl.nn.tensor_utils import ArrayDict, fork_rng, load_weights
from kgrl.nn.text_features import NAME_SPAN, TextFeatures
from kgrl.nn.training_loop import TrainingLoop, seed_by_step

BATCH_SIZE = 512
NUM_NEGATIVES = 512
UNIFORM_FRACTION = 0.5
HIDDEN_DIM = 256
SIMILARITY_SCALE = 10.0
LEARNING_RATE = 0.004


class TextScorer(nn.Module):
    """Embeds an entity as its full-text and name vectors, concatenated. Untrained, it scores by text similarity."""

    text_NT: Tensor

    def __init__(self, text_NT: Tensor, num_relations: int) -> None:
        super().__init__()
        self.register_buffer("text_NT", text_NT, persistent=False)
        text_dim = text_NT.shape[1]
        self.split_sizes = [HIDDEN_DIM, HIDDEN_DIM, text_dim, text_dim]
        self.input_scale = text_dim**0.5
        self.relations = nn.Parameter(torch.zeros(num_relations, sum(self.split_sizes)))
        self.input_projection = nn.Linear(text_dim, HIDDEN_DIM)
        self.output_projection = nn.Linear(HIDDEN_DIM, text_dim)

    @classmethod
    def from_features(
        cls, text_features: TextFeatures, num_relations: int, seed: int = 0, weights: ArrayDict | None = None
    ) -> TextScorer:
        text_NT = text_features.entity_inputs[:, : NAME_SPAN + 1].flatten(1)
        with fork_rng(seed):
            return load_weights(cls(text_NT, num_relations), weights)

    def embed_entities(self, entity_B: Tensor) -> Tensor:
        return self.text_NT.index_select(0, entity_B)

    def forward(self, source_B: Tensor, relation_B: Tensor) -> Tensor:
        """Return query vectors, whose dot product with an entity's embedding is its logit."""
        source_BT = self.embed_entities(source_B)
        relation_parameters = 4 * self.relations.index_select(0, relation_B)
        bias_BH, gate_BH, scale_BT, shift_BT = relation_parameters.split(self.split_sizes, dim=1)
        hidden_BH = (self.input_projection(self.input_scale * source_BT) + bias_BH).relu() * (1 + gate_BH)
        return SIMILARITY_SCALE * source_BT * (0.5 + scale_BT) + 2 * shift_BT + self.output_projection(hidden_BH)

    def compute_loss(self, batch: EdgeBatch) -> Tensor:
        query_BT = self(batch.source_B, batch.relation_B)
        target_BT = self.embed_entities(batch.target_B)
        return -batch.softmax.compute_log_prob(query_BT, self.embed_entities, batch.target_B, target_BT).mean()


def build_text_scorer_trainer(
    text_features: TextFeatures, graph: Graph, seed: int, device: str = "cpu", target_edges: EdgeMixture = UNIFORM_EDGES
) -> TrainingLoop:
    model = TextScorer.from_features(text_features, graph.num_directed_relations, seed).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)
    sampler = EdgeSampler(graph, BATCH_SIZE, NUM_NEGATIVES, UNIFORM_FRACTION).with_targets(target_edges)
    return TrainingLoop(model, {"shared": optimizer}, seed_by_step(sampler.sample_batch, seed), model.compute_loss)
