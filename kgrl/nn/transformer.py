"""The causal transformer (CycDE Eq. 12), run one hop at a time over a prefix tree of walks."""

import torch
from torch import Tensor, nn

KVCache = list[tuple[Tensor, Tensor]]
"""One layer's keys and values, for each hop so far."""


class TransformerLayer(nn.Module):
    head_DH: Tensor

    def __init__(self, hidden_dim: int, num_heads: int) -> None:
        super().__init__()
        # With so few tokens, a product with this 0/1 matrix sums each head faster than batched attention does.
        head_DH = torch.eye(num_heads).repeat_interleave(hidden_dim // num_heads, dim=0)
        self.register_buffer("head_DH", head_DH, persistent=False)
        self.attention_norm = nn.LayerNorm(hidden_dim)
        self.query = nn.Linear(hidden_dim, hidden_dim)
        self.key = nn.Linear(hidden_dim, hidden_dim)
        self.value = nn.Linear(hidden_dim, hidden_dim)
        self.out = nn.Linear(hidden_dim, hidden_dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden_dim),
            nn.Linear(hidden_dim, 2 * hidden_dim),
            nn.ReLU(inplace=True),
            nn.Linear(2 * hidden_dim, hidden_dim),
        )

    def forward(self, token_SD: Tensor, past_cache: KVCache) -> tuple[Tensor, KVCache]:
        normalized_SD = self.attention_norm(token_SD)
        key_SD = self.key(normalized_SD)
        value_SD = self.value(normalized_SD)
        cache = [*past_cache, (key_SD, value_SD)]
        attended_SD = self._apply_attention(self.query(normalized_SD), cache) if past_cache else value_SD
        token_SD = token_SD + self.out(attended_SD)
        return token_SD + self.feed_forward(token_SD), cache

    def _apply_attention(self, query_SD: Tensor, cache: KVCache) -> Tensor:
        head_DH = self.head_DH
        head_dim = len(head_DH) // head_DH.shape[1]
        weights = torch.stack([(query_SD * key_SD) @ head_DH for key_SD, _ in cache]).mul(head_dim**-0.5).softmax(0)
        values = [(weight_SH @ head_DH.T) * value_SD for weight_SH, (_, value_SD) in zip(weights, cache, strict=True)]
        return sum(values[1:], start=values[0])


class Transformer(nn.Module):
    def __init__(self, hidden_dim: int, num_layers: int, num_heads: int, max_hops: int) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.randn(max_hops, hidden_dim) * 0.1)
        self.layers = nn.ModuleList(TransformerLayer(hidden_dim, num_heads) for _ in range(num_layers))
        self.norm = nn.LayerNorm(hidden_dim)

    def forward(self, token_SD: Tensor, parent_S: Tensor, caches: list[KVCache] | None) -> tuple[Tensor, list[KVCache]]:
        """Return the outputs and the extended `caches`. Each token attends to itself and to its cached ancestors."""
        caches = caches or [[] for _ in self.layers]
        token_SD = token_SD + self.position[len(caches[0])]
        new_caches = []
        for layer, cache in zip(self.layers, caches, strict=True):
            ancestor_cache = [(key.index_select(0, parent_S), value.index_select(0, parent_S)) for key, value in cache]
            token_SD, new_cache = layer(token_SD, ancestor_cache)
            new_caches.append(new_cache)
        return self.norm(token_SD), new_caches
