"""The output of every forecaster: Gaussian mixtures over the next step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gaussians:
    """One Gaussian mixture per row, with covariances `Σ = factorᵀ factor + diag(scale²)`.

    A full-rank factor represents any covariance above the floor that `scale` sets. With a lower rank, marginalising a
    step's unmeasured values needs only a factorisation of that smaller size.

    Args:
        log_weights: [row, component].
        mean: [row, component, feature].
        factor: [row, component, rank, feature]. The rank may be 0.
        scale: [row, component, feature].

    Example:
        >>> import torch, fitlight
        >>> gaussians = fitlight.Gaussians.independent(mean=torch.zeros(1, 2), scale=torch.tensor([[1.0, 3.0]]))
        >>> gaussians.variance()
        tensor([[[1., 9.]]])
    """

    log_weights: Tensor
    mean: Tensor
    factor: Tensor
    scale: Tensor

    @classmethod
    def independent(cls, mean: Tensor, scale: Tensor) -> "Gaussians":
        """Return one diagonal Gaussian per row, from [row, feature] means and standard deviations."""
        empty_factor = mean.new_zeros(len(mean), 1, 0, mean.shape[1])
        return cls(mean.new_zeros(len(mean), 1), mean[:, None], empty_factor, scale[:, None])

    def compute_covariance(self, dtype: torch.dtype) -> Tensor:
        """Return the covariance matrices in `dtype`, shaped [row, component, feature, feature]."""
        factor = self.factor.to(dtype)
        scale = self.scale.to(dtype)
        covariance = factor.mT @ factor
        covariance.diagonal(dim1=-2, dim2=-1).addcmul_(scale, scale)
        return covariance

    def variance(self) -> Tensor:
        """Return the diagonals of the covariance matrices, shaped [row, component, feature]."""
        return self.factor.square().sum(2).addcmul_(self.scale, self.scale)

    def transform_normals(self, noise: Tensor) -> Tensor:
        """Transform standard normal [row, draw, feature] `noise` into samples shaped [row, component, draw, feature].

        With U = factor / scale and CCᵀ = I + UUᵀ, the matrix (I + Uᵀ (I + C)⁻ᵀ U) diag(scale) is a square root of Σ.
        """
        dtype = noise.dtype
        whitened = self.factor / self.scale[:, :, None]
        identity = torch.eye(whitened.shape[2], dtype=whitened.dtype, device=noise.device)
        cholesky = torch.linalg.cholesky_ex(identity + whitened @ whitened.mT).L
        projection = (torch.linalg.solve_triangular(identity + cholesky, identity, upper=False) @ whitened).to(dtype)
        samples = (projection.flatten(1, 2) @ noise.mT).unflatten(1, projection.shape[1:3]).mT @ self.factor.to(dtype)
        return samples.addcmul_(noise[:, None], self.scale.to(dtype)[:, :, None]).add_(self.mean.to(dtype)[:, :, None])

    def transform_uniforms(self, uniforms: Tensor) -> Tensor:
        """Transform [row, 1 + rank + feature] uniform variates into one sample per row, shaped [row, feature].

        The first variate selects the component, the next `rank` drive the factor, and the rest drive the diagonal.
        """
        index = torch.arange(len(uniforms)), (self.log_weights[:, :-1].exp().cumsum(-1) < uniforms[:, :1]).sum(-1)
        shared, diagonal = torch.special.ndtri(uniforms[:, 1:].clamp(min=1e-9)).tensor_split([self.factor.shape[2]], 1)
        return self.mean[index] + (shared[:, None] @ self.factor[index])[:, 0] + diagonal * self.scale[index]

    def log_prob(self, x: Tensor, measured: Tensor) -> Tensor:
        """Return the log density of the measured values of `x`, shaped [row]. The other values are marginalised.

        With U = factor / scale and r = (x − mean) / scale on the measured values, the diagonal of the Cholesky factor
        of I + [U; r][U; r]ᵀ gives the determinant of I + UUᵀ, and its last entry is √(1 + Mahalanobis distance²).

        Args:
            x: [row, feature].
            measured: The observation mask, shaped like `x`.
        """
        mask = measured[:, None].to(x.dtype)
        stacked = torch.cat([self.factor, (x[:, None] - self.mean)[:, :, None]], 2) * (mask / self.scale)[:, :, None]
        # The Gram matrix is symmetric, so the gradient through one operand is the transpose of that through the other.
        gram = stacked @ stacked.detach().mT
        pivots = _compute_pivots(gram + (gram - gram.detach()).mT)
        log_det = pivots[..., :-1].log().sum(-1) + ((2 * self.scale.log() + math.log(2 * math.pi)) * mask).sum(-1)
        return (self.log_weights - 0.5 * (log_det + pivots[..., -1] - 1)).logsumexp(-1)


def _compute_pivots(gram: Tensor) -> Tensor:
    """Return the squared diagonal of the Cholesky factor of I + `gram`, shaped [..., n] for a [..., n, n] input.

    The elimination is vectorised over the batch, because LAPACK would process the small matrices sequentially. Every
    exact pivot is at least 1, and clamping to that keeps rounding error from making one negative at an extreme outlier.
    """
    pivots = []
    for _ in range(gram.shape[-1]):
        pivots.append(1 + gram[..., 0, 0].clamp(min=0))
        row = gram[..., :1, 1:]
        gram = gram[..., 1:, 1:] - row.mT * (row / pivots[-1][..., None, None])
    return torch.stack(pivots, -1)
