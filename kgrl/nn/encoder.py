"""CycDE's multimodal encoder (section 3.2), which encodes a walk's latest relation and entity as one token."""

import torch
from torch import Tensor, nn

from kgrl.nn.geometric import LazyGATConv, create_gat_conv
from kgrl.nn.policy_sampler import RuleBatch

TEXT_ATTENTION_DIM = 16


class RelationEncoder(nn.Module):
    """Encodes a relation sequence with attention between the relations' texts, followed by a GRU (Eq. 1-6)."""

    def __init__(self, embedding_dim: int, text_dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(text_dim, TEXT_ATTENTION_DIM, bias=False)
        self.key = nn.Linear(text_dim, TEXT_ATTENTION_DIM, bias=False)
        self.gru = nn.GRUCell(embedding_dim, embedding_dim)

    def apply_attention(self, raw_RE: Tensor, text_RT: Tensor, rules: RuleBatch) -> Tensor:
        """Average each rule's embeddings, weighted by the softmax of query(each text) · key(latest text) (Eq. 1-4)."""
        shape = rules.relation_UH.shape
        if shape[1] == 1:
            return raw_RE.index_select(0, rules.relation_UH.flatten())
        text_KT = text_RT.index_select(0, rules.unique_relation_K)
        query_UHT = self.query(text_KT).index_select(0, rules.unique_index_UH.flatten()).unflatten(0, shape)
        key_UT = self.key(text_KT).index_select(0, rules.unique_index_UH[:, -1])
        alpha_UH = (query_UHT * key_UT[:, None]).sum(2).softmax(1)
        return (alpha_UH[..., None] * raw_RE.index_select(0, rules.relation_UH.flatten()).unflatten(0, shape)).sum(1)

    def forward(self, raw_RE: Tensor, text_RT: Tensor, rules: RuleBatch, hidden_UE: Tensor | None) -> Tensor:
        return self.gru(self.apply_attention(raw_RE, text_RT, rules), hidden_UE)


class EntityEncoder(nn.Module):
    """Interpolates by λ (`raw_weight`) between an entity's embedding and a GAT over it and its neighbors (Eq. 7-8)."""

    def __init__(self, embedding_dim: int, raw_weight: float, lazy_gat: bool = False) -> None:
        super().__init__()
        self.gat = LazyGATConv(embedding_dim) if lazy_gat else create_gat_conv(embedding_dim)
        self.raw_weight = raw_weight

    def forward(self, raw_BE: Tensor, neighbor_NE: Tensor, edge_2M: Tensor) -> Tensor:
        """Encode `raw_BE`. The edges run from the rows of `raw_BE` followed by `neighbor_NE`, to those of `raw_BE`."""
        gat_BE = self.gat((torch.cat([raw_BE, neighbor_NE]), raw_BE), edge_2M)
        return torch.lerp(gat_BE, raw_BE, self.raw_weight)


class FusionGate(nn.Module):
    """Interpolates, per feature, between a (relation, entity) pair and a learned fusion of it (Eq. 9-11)."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.fusion = nn.Linear(2 * embedding_dim, 2 * embedding_dim, bias=False)
        self.gate = nn.Linear(2 * embedding_dim, 2 * embedding_dim, bias=False)

    def forward(self, relation_SE: Tensor, entity_SE: Tensor) -> Tensor:
        pair_SD = torch.cat([relation_SE, entity_SE], dim=1)
        return torch.lerp(pair_SD, self.fusion(pair_SD), self.gate(pair_SD).sigmoid())
