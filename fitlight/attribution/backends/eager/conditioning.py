"""Gaussian mixtures conditioned on a subset of their features, and samples from them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fitlight.attribution.backends.protocol import Conditions
from fitlight.attribution.draws import Draws
from fitlight.nn.gaussians import Gaussians


class ConditionalMixture:
    """The distribution `p(x | x_S)` of each entry: conditioned components, reweighted by `p(x_S | component)`.

    A joint sample z of a component becomes a conditional one as `z + Σ_:,S Σ_S,S⁻¹ (x_S − z_S)`, so one set of joint
    samples serves every subset of a row.

    Args:
        gaussians: One mixture per row. The weights and the factorisation are computed in its precision.
        x: The observed values, shaped [row, feature].
        conditions: Each entry's row and subset S.
        dtype: The precision of the samples.
    """

    def __init__(self, gaussians: Gaussians, x: Tensor, conditions: Conditions, dtype: torch.dtype) -> None:
        self.gaussians = gaussians
        self.conditions = conditions
        self.dtype = dtype
        members = conditions.members[:, None]
        is_member = conditions.is_member[:, None]
        component_count, width = gaussians.mean.shape[1:]
        self.component_index = conditions.row[:, None] * component_count + torch.arange(
            component_count, device=x.device
        )
        """[entry, component]: the index into the flattened [row, component] axes."""
        self.member_index = index = self.component_index[..., None] * width + members
        """[entry, component, size]: the index of S into the flattened [row, component, feature] axes."""
        observed = _take_flat(x, conditions.row[:, None, None] * width + members)
        residual = (observed - _take_flat(gaussians.mean, index)) * is_member

        if index.shape[2] == 1:  # A single feature needs no factorisation, and only its variance in full precision.
            covariance = gaussians.compute_covariance(dtype)
            variance = _take_flat(gaussians.variance(), index)
            precision = (is_member / variance)[..., None]
            log_det = (variance.log() * is_member)[..., 0]
        else:
            covariance = gaussians.compute_covariance(x.dtype)
            precision, log_det = _invert_submatrices(
                _take_flat(covariance, index[..., None] * width + members[:, :, None]), is_member
            )
        scaled_residual = _multiply_matrices(residual[:, :, None], precision)[:, :, 0]
        log_likelihood = -0.5 * (log_det + (residual * scaled_residual).sum(-1))
        self.weights = (
            (_take_flat(gaussians.log_weights, self.component_index) + log_likelihood).T.contiguous().softmax(0).T
        )
        """[entry, component]: the posterior weights."""
        self.observed = observed.to(dtype)
        self.precision = precision.to(dtype)
        """[entry, component, size, size]: Σ_S,S⁻¹."""
        self.scaled_residual = scaled_residual.to(dtype)
        """[entry, component, size]: Σ_S,S⁻¹ (x_S − μ_S)."""
        self.covariance = covariance.to(dtype).flatten(0, 2)
        """The rows of all covariance matrices. Those at `member_index` are Σ_S,:."""

    def compute_mean(self) -> Tensor:
        """Return the mean of the conditional mixture, shaped [entry, feature]."""
        weights = self.weights.to(self.dtype)
        mean = _sum_weighted_rows(self.gaussians.mean.to(self.dtype).flatten(0, 1), self.component_index, weights)
        coefficients = (weights[..., None] * self.scaled_residual).flatten(1)
        return mean.add_(_sum_weighted_rows(self.covariance, self.member_index.flatten(1), coefficients))

    def transform_noise(self, noise: Tensor, components: Tensor) -> Tensor:
        """Convert standard normal [row, draw, feature] `noise` to samples of the [entry, draw] `components`.

        Returns:
            The samples, shaped [entry, draw, feature].
        """
        members = self.conditions.members
        entry_count, component_count = self.weights.shape
        _, draw_count, width = noise.shape
        joint_samples = self.gaussians.transform_normals(noise.to(self.dtype)).flatten(0, 2)
        # Draws are the outermost axis in memory, so that terms common to all draws are added in long contiguous runs.
        component_index = self.conditions.row * component_count + components.T
        sample_index = component_index * draw_count + torch.arange(draw_count, device=noise.device)[:, None]
        precision_index = torch.arange(entry_count, device=noise.device) * component_count + components.T
        residual = self.observed[:, 0] - _take_flat(
            joint_samples, torch.add(members, sample_index[..., None], alpha=width)
        )
        scaled_residual = _multiply_matrices(residual[:, :, None], _take_flat(self.precision, precision_index, 2))
        member_index = torch.add(members, component_index[..., None], alpha=width)
        updates = _sum_weighted_rows(self.covariance, member_index.flatten(0, 1), scaled_residual.flatten(0, 2))
        return (
            _take_flat(joint_samples, sample_index, 1)
            .add_(updates.view(draw_count, entry_count, width))
            .transpose(0, 1)
        )


def draw_points(mixture: ConditionalMixture, steps: Tensor, draws: Draws) -> Tensor:
    """Return samples of each entry's conditional distribution, shaped [entry, draw, feature].

    The noise comes in antithetic pairs, the pairs are stratified over the components, and the sample mean is exact. So
    the part of a model that is linear in x causes no sampling error. `steps` holds each row's step, on the CPU.
    """
    if draws.count == 1:
        return mixture.compute_mean()[:, None]
    weights = mixture.weights
    noise, noise_index = draws.generate_noise(steps, *mixture.gaussians.mean.shape[1:])
    noise = noise[noise_index].to(weights.device, non_blocking=True)
    if draws.stream:
        components = torch.arange(draws.count, device=weights.device) * weights.shape[1] // draws.count
        return mixture.transform_noise(noise, components.expand(len(weights), -1))
    cumulative_weights = weights.T[:-1].cumsum(0)
    quantiles = draws.get_pair_quantiles().to(weights.device, non_blocking=True)
    components = (cumulative_weights[:, None] < quantiles[:, None]).sum(0).repeat_interleave(2, 0)[: draws.count]
    points = mixture.transform_noise(noise, components.T)
    return points.add_(mixture.compute_mean().sub_(points.transpose(0, 1).sum(0), alpha=1 / draws.count)[:, None])


def _sum_weighted_rows(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sums of the rows of `table` at [n, term] `index`, shaped [n, width].

    A batched matrix product would compute these tiny products one by one.
    """
    return F.embedding_bag(index, table, per_sample_weights=weights, mode="sum")


def _take_flat(tensor: Tensor, index: Tensor, trailing_ndim: int = 0) -> Tensor:
    """Flatten all but the last `trailing_ndim` axes of `tensor`, and return its entries at `index`."""
    shape = tensor.shape[tensor.ndim - trailing_ndim :]
    # Selecting scalars is several times faster than selecting rows of length 1.
    return tensor.reshape(-1, shape.numel()).squeeze(1).index_select(0, index.flatten()).view(*index.shape, *shape)


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for square `right` matrices, as an elementwise product if they are 1 × 1."""
    return left * right if right.shape[-1] == 1 else left @ right


def _invert_submatrices(matrices: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the zero-padded inverses and the log determinants of the positive definite submatrices in `mask`."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    cholesky = torch.linalg.cholesky_ex(matrices.where(mask[..., None] & mask[:, :, None], identity)).L
    return torch.cholesky_inverse(cholesky) * mask[..., None], 2 * cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)
