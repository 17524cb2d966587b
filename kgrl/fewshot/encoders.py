"""Description encoders: the paper's CNN over tokens, and a head on a frozen pretrained encoder.

Shapes: B texts, T token positions or text spans, M trait memories, E embedding dimension.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kgrl.nn.text_features import FULL_TEXT_SPAN, INVERSE_TOKEN, NUM_SPECIAL_TOKENS, PADDING_TOKEN

SOURCE, TARGET = 0, 1
NUM_BLOCKS = 3
NUM_HEADS = 5
LONG_TEXT_LENGTH = 64
"""Above this sequence length, the pooling stride and the hinge margin double."""


class TraitMemory(nn.Module):
    """A key-value memory of what the entities at each end of a relation have in common."""

    def __init__(self, num_memories: int, embedding_dim: int) -> None:
        super().__init__()
        self.keys_2ME = nn.Parameter(torch.randn(2, num_memories, embedding_dim) * embedding_dim**-0.5)
        self.values_2ME = nn.Parameter(torch.randn(2, num_memories, embedding_dim) * embedding_dim**-0.5)

    def forward(self, relation_E: Tensor, inverse_temperature: float = 1.0) -> Tensor:
        """Return the source and target traits: the values, weighted by a softmax of cosines with the keys."""
        cosine_2M = F.normalize(self.keys_2ME, dim=2) @ F.normalize(relation_E, dim=0)
        attention_2M = (inverse_temperature * cosine_2M).softmax(1)
        return (attention_2M[:, None] @ self.values_2ME)[:, 0]


class ConvBlock(nn.Module):
    """Two convolutions, instance normalization and tanh, with the padding masked in each."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.first_conv = nn.Conv1d(embedding_dim, embedding_dim, 3, padding=1)
        self.second_conv = nn.Conv1d(embedding_dim, embedding_dim, 3, padding=1)
        self.scale = nn.Parameter(torch.ones(embedding_dim, 1))
        self.shift = nn.Parameter(torch.randn(embedding_dim, 1) / 2)

    def forward(self, state_BET: Tensor, mask_B1T: Tensor) -> Tensor:
        state_BET = self.second_conv(self.first_conv(state_BET * mask_B1T) * mask_B1T)
        centered_BET = state_BET - _compute_masked_mean(state_BET, mask_B1T)
        variance_BE1 = _compute_masked_mean(centered_BET**2, mask_B1T)
        return (centered_BET * (variance_BE1 + 1e-5).rsqrt() * self.scale + self.shift).tanh()


def _compute_masked_mean(state_BET: Tensor, mask_B1T: Tensor) -> Tensor:
    return (state_BET * mask_B1T).sum(2, keepdim=True) / mask_B1T.sum(2, keepdim=True)


class CNNTextEncoder(nn.Module):
    """The paper's encoder. Relations and entities share it, but only entities use the traits and self-attention."""

    def __init__(self, embedding_dim: int, num_memories: int, vocabulary_size: int, sequence_length: int) -> None:
        super().__init__()
        self.stride = 4 if sequence_length > LONG_TEXT_LENGTH else 2
        token_count = NUM_SPECIAL_TOKENS + vocabulary_size
        self.token_embedding = nn.Embedding(token_count, embedding_dim, padding_idx=PADDING_TOKEN)
        self.blocks = nn.ModuleList(ConvBlock(embedding_dim) for _ in range(NUM_BLOCKS))
        self.attention = nn.ModuleList(
            nn.MultiheadAttention(embedding_dim, NUM_HEADS, batch_first=True) for _ in range(NUM_BLOCKS - 1)
        )
        self.traits = TraitMemory(num_memories, embedding_dim) if num_memories else None

    def encode_relation(self, token_T: Tensor, reverse: bool) -> tuple[Tensor, Tensor | None]:
        """Return the relation's embedding and its two traits."""
        if reverse:
            token_T = F.pad(token_T, (1, 0), value=INVERSE_TOKEN)
        relation_E = self._encode_tokens(token_T[None], None, use_attention=False)[0]
        return relation_E, self.traits(relation_E) if self.traits else None

    def encode_entities(self, token_BT: Tensor, role: int, relation_E: Tensor, traits_2E: Tensor | None) -> Tensor:
        """Return the entities' embeddings in `role`, which is `SOURCE` or `TARGET`."""
        return self._encode_tokens(token_BT, None if traits_2E is None else traits_2E[role], use_attention=True)

    def _encode_tokens(self, token_BT: Tensor, trait_E: Tensor | None, use_attention: bool) -> Tensor:
        # Short texts get unmasked padding, because one or two normalized positions always have the same mean.
        min_length = 4 * self.stride ** (NUM_BLOCKS - 1)
        token_BT = F.pad(token_BT, (0, max(0, min_length - token_BT.shape[1])))
        position_T = torch.arange(token_BT.shape[1], device=token_BT.device)
        mask_B1T = ((token_BT != PADDING_TOKEN) | (position_T < min_length))[:, None]
        # On a GPU, a sparse gradient would synchronize with the host.
        state_BET = F.embedding(token_BT, self.token_embedding.weight, PADDING_TOKEN, sparse=token_BT.is_cpu).mT
        for depth, block in enumerate(self.blocks):
            state_BET = block(state_BET, mask_B1T)
            if depth == 0 and trait_E is not None:
                cosine_B1T = F.cosine_similarity(state_BET, trait_E[:, None], dim=1)[:, None]
                state_BET = state_BET * cosine_B1T.masked_fill(~mask_B1T, -torch.inf).softmax(2)
            if depth > 0 and use_attention:
                state_BTE = state_BET.mT
                attention = self.attention[depth - 1]
                attended_BTE, _ = attention(state_BTE, state_BTE, state_BTE, ~mask_B1T[:, 0], need_weights=False)
                state_BET = attended_BTE.mT
            if depth < NUM_BLOCKS - 1:
                state_BET = F.max_pool1d(state_BET.masked_fill(~mask_B1T, -1e4), self.stride, ceil_mode=True)
                mask_B1T = mask_B1T[:, :, :: self.stride]
        return _compute_masked_mean(state_BET, mask_B1T)[:, :, 0]


class PretrainedTextEncoder(nn.Module):
    """Pools four frozen span states per text. At initialization, a target scores by its similarity to the source.

    Every entity is a target and few are sources, so only sources pass through an MLP.
    """

    INVERSE_TEMPERATURE = 8.0

    def __init__(self, embedding_dim: int, num_memories: int, num_spans: int) -> None:
        super().__init__()
        self.relation_projections = nn.ModuleList(nn.Linear(embedding_dim, embedding_dim) for _ in range(2))
        self.traits = TraitMemory(num_memories, embedding_dim) if num_memories else None
        self.state_bias_2T = nn.Parameter(2 * torch.eye(num_spans)[FULL_TEXT_SPAN].repeat(2, 1))
        self.source_mlp = nn.Sequential(
            nn.Linear(2 * embedding_dim, 2 * embedding_dim), nn.GELU(), nn.Linear(2 * embedding_dim, embedding_dim)
        )
        self.sqrt_dim = embedding_dim**0.5

    def encode_relation(self, state_TE: Tensor, reverse: bool) -> tuple[Tensor, Tensor | None]:
        """Return the relation's embedding and its two traits."""
        relation_E = self.relation_projections[reverse](state_TE[FULL_TEXT_SPAN])
        return relation_E, self.traits(relation_E, self.INVERSE_TEMPERATURE) if self.traits else None

    def encode_entities(self, state_BTE: Tensor, role: int, relation_E: Tensor, traits_2E: Tensor | None) -> Tensor:
        """Pool the states by their cosines with the trait of `role`, as in the paper, and scale them by that trait."""
        trait_E = torch.zeros_like(relation_E) if traits_2E is None else traits_2E[role]
        logit_BT = self.state_bias_2T[role] + state_BTE @ (self.INVERSE_TEMPERATURE * F.normalize(trait_E, dim=0))
        pooled_BE = (logit_BT.softmax(1)[:, :, None] * state_BTE).sum(1)
        scaled_BE = pooled_BE * (1 + self.sqrt_dim * trait_E)
        if role == TARGET:
            return scaled_BE
        mlp_input_BD = torch.cat([pooled_BE, F.normalize(relation_E, dim=0).expand_as(pooled_BE)], dim=1)
        return scaled_BE + self.source_mlp(self.sqrt_dim * mlp_input_BD) / self.sqrt_dim
