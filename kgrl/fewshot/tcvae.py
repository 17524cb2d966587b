"""TCVAE, the conditional variational autoencoder that generates additional support triples for a relation.

A diagonal Gaussian is one tensor: its means, followed by its log standard deviations.
"""

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

LATENT_DIM = 50
HIDDEN_DIM = 100
PRIOR_MEAN_STD = 1e4
PRIOR_STD_WEIGHT = 1e-4


class PairConv(nn.Linear):
    """A convolution of kernel size 2, from [B, T, E] to [B, T - 1, E]. `nn.Conv1d` is several times slower here."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(torch.cat([input[:, :-1], input[:, 1:]], dim=2))


class PairConvTranspose(nn.Linear):
    """The transpose of `PairConv`, from [B, T, E] to [B, T + 1, E]."""

    def forward(self, input: Tensor) -> Tensor:
        first_BTE, second_BTE = super().forward(input).chunk(2, dim=2)
        return F.pad(first_BTE, (0, 0, 0, 1)) + F.pad(second_BTE, (0, 0, 1, 0))


class TCVAE(nn.Module):
    """Encodes triples of shape [B, 3, E] with two pairwise convolutions, and decodes them with two transposed ones."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.recognition = nn.Sequential(
            *(PairConv(2 * embedding_dim, HIDDEN_DIM), nn.Tanh()),
            *(PairConv(2 * HIDDEN_DIM, HIDDEN_DIM), nn.Tanh(), nn.Flatten()),
            *(nn.Linear(HIDDEN_DIM, HIDDEN_DIM), nn.Tanh(), nn.Linear(HIDDEN_DIM, 2 * LATENT_DIM)),
        )
        self.prior = nn.Sequential(
            nn.Linear(embedding_dim, HIDDEN_DIM), nn.Tanh(), nn.Linear(HIDDEN_DIM, 2 * LATENT_DIM)
        )
        self.likelihood = nn.Sequential(
            *(nn.Linear(LATENT_DIM + embedding_dim, HIDDEN_DIM), nn.Tanh(), nn.Unflatten(1, (1, HIDDEN_DIM))),
            *(PairConvTranspose(HIDDEN_DIM, 2 * HIDDEN_DIM), nn.Tanh()),
            PairConvTranspose(HIDDEN_DIM, 2 * embedding_dim),
        )

    def forward(self, relation_E: Tensor, noise_BZ: Tensor) -> Tensor:
        """Sample triples from the prior of `relation_E`."""
        return self._decode_triples(self.prior(relation_E), relation_E, noise_BZ)

    def compute_loss(self, triple_B3E: Tensor, noise_BZ: Tensor) -> Tensor:
        """Return the unweighted sum of the squared error, the KL and the prior penalty, on triples of one relation."""
        relation_E = triple_B3E[0, 1]
        posterior_BD = self.recognition(triple_B3E)
        prior_D = self.prior(relation_E)
        error_B = (self._decode_triples(posterior_BD, relation_E, noise_BZ) - triple_B3E).square().sum((1, 2))
        return (error_B + compute_gaussian_kl(posterior_BD, prior_D)).mean() + compute_prior_penalty(prior_D)

    def _decode_triples(self, gaussian: Tensor, relation_E: Tensor, noise_BZ: Tensor) -> Tensor:
        mean, log_std = gaussian.chunk(2, dim=-1)
        latent_BZ = mean + log_std.exp() * noise_BZ
        return self.likelihood(torch.cat([latent_BZ, relation_E.expand(len(latent_BZ), -1)], dim=1))


def compute_gaussian_kl(posterior: Tensor, prior: Tensor) -> Tensor:
    """Return KL(`posterior` || `prior`) of two diagonal Gaussians."""
    return kl_divergence(_build_normal(posterior), _build_normal(prior)).sum(-1)


def _build_normal(gaussian: Tensor) -> Normal:
    mean, log_std = gaussian.chunk(2, dim=-1)
    return Normal(mean, log_std.exp(), validate_args=False)  # Validation would synchronize with the host.


def compute_prior_penalty(prior: Tensor) -> Tensor:
    """Return the regularizer that bounds the means and standard deviations of `prior` (Ivanov et al. 2019)."""
    mean, log_std = prior.chunk(2, dim=-1)
    return (mean**2 / (2 * PRIOR_MEAN_STD**2) - PRIOR_STD_WEIGHT * (log_std - log_std.exp())).sum(-1)
