"""The compiled equivalent of `eager.conditioning.draw_points`, for at most one observed feature.

Only a step's measured columns are sampled. With s the observed feature, an antithetic pair of draws of component k is

    mean_k + scaled_residual × Σ_k[:, s] ± (deviation − scaled_deviation × Σ_k[:, s]) + mean_correction

where "scaled" is the value at s divided by Σ_k[s, s]. The covariance column Σ_k[:, s] is a weighted sum of the factor's
rows, plus one diagonal entry. So every draw is a short sum of vectors that the entries of a step share, and
`ConditionalSamples` holds those. `materialize_samples` computes the draws, and `factored_loop` steps a layer without
them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import boolean, float32, float64, int64
from torch import Tensor

from fitlight.attribution.backends.numba.compiler import Loop, allocate_aligned, call_loop, compile_loop, compile_once
from fitlight.nn.gaussians import Gaussians


class ConditionalSamples(NamedTuple):
    """Samples in factored form. A row is one step of one series, and its entries share the first four fields."""

    x: np.ndarray
    """[row, feature]: the observed values."""
    columns: np.ndarray
    """[row, column]: the indices of the measured features, in order, then padding."""
    counts: np.ndarray
    """[row, 2]: the numbers of valid `columns` and `vectors`."""
    vectors: np.ndarray
    """[row, vector, column]: each component's mean, then each component's factor rows, then the deviations in use."""
    rows: np.ndarray
    """[entry]: the entry's row."""
    members: np.ndarray
    """[entry]: the index of the observed feature into `columns`, or -1 for the empty subset."""
    terms: np.ndarray
    """[entry, component, term]: the scalars at `SCALED_RESIDUAL`, `WEIGHT_ERROR`, `DIAGONAL` and `FIRST_LOADING`."""
    pairs: np.ndarray
    """[entry, pair, 2]: the pair's component, and the index of its deviation into `vectors`."""
    scaled_deviations: np.ndarray
    """[entry, pair]: the pair's deviation at s, divided by Σ_k[s, s]."""

    def select_entries(self, entries: slice) -> "ConditionalSamples":
        return ConditionalSamples(*self[:4], *(field[entries] for field in self[4:]))


SAMPLE_FIELD_TYPES = (
    float32[:, ::1],  # x
    int64[:, ::1],  # columns
    int64[:, ::1],  # counts
    float32[:, :, ::1],  # vectors
    int64[::1],  # rows
    int64[::1],  # members
    float32[:, :, ::1],  # terms
    int64[:, :, ::1],  # pairs
    float32[:, ::1],  # scaled_deviations
)
SCALED_RESIDUAL, WEIGHT_ERROR, DIAGONAL, FIRST_LOADING = range(4)
"""The indices into the last axis of `terms`. In order, it holds (x_s − mean_k[s]) / Σ_k[s, s]; the component's
posterior weight minus its fraction of the draws; scale_k[s]²; and the `rank` loadings factor_k[:, s]."""


def condition_on_feature(
    gaussians: Gaussians,
    x: Tensor,
    measured: Tensor,
    rows: Tensor,
    members: Tensor,
    noise: Tensor,
    noise_index: Tensor,
    quantiles: Tensor,
) -> tuple[ConditionalSamples, Tensor]:
    """Condition each entry's mixture on one feature, or on none.

    Args:
        gaussians: One mixture per row.
        x: The observed values, shaped [row, feature].
        measured: The features to sample, as [row, feature] booleans.
        rows: Each entry's row. The entries of a row are consecutive.
        members: Each entry's observed feature, or -1.
        noise: Standard normal noise, shaped [unique step, draw, feature].
        noise_index: Each row's index into `noise`.
        quantiles: The cumulative weight that selects each pair's component. If empty, the components get equally many.

    Returns:
        The samples, and the posterior weights, shaped [entry, component].
    """
    row_count, component_count, rank, feature_count = gaussians.factor.shape
    pair_count = (noise.shape[1] + 1) // 2 if noise.shape[1] > 1 else 0
    max_deviations = pair_count * component_count if len(quantiles) else pair_count
    samples = ConditionalSamples(
        x=x.contiguous().numpy(),
        columns=np.empty((row_count, feature_count), np.int64),
        counts=np.empty((row_count, 2), np.int64),
        vectors=np.empty((row_count, component_count * (1 + rank) + max_deviations, feature_count), np.float32),
        rows=rows.contiguous().numpy(),
        members=members.numpy().copy(),
        terms=np.empty((len(rows), component_count, FIRST_LOADING + rank), np.float32),
        pairs=np.empty((len(rows), pair_count, 2), np.int64),
        scaled_deviations=np.empty((len(rows), pair_count), np.float32),
    )
    weights = torch.empty(len(rows), component_count, dtype=torch.float64)
    assert gaussians.log_weights.shape == (row_count, component_count)
    assert gaussians.mean.shape == gaussians.scale.shape == (row_count, component_count, feature_count)
    assert x.shape == measured.shape == (row_count, feature_count)
    assert noise.shape[2] == feature_count
    call_loop(
        _compile_conditioning_loop(),
        *(parameter.double().contiguous() for parameter in vars(gaussians).values()),
        measured.contiguous(),
        noise,
        noise_index,
        quantiles,
        weights,
        *samples,
    )
    return samples, weights


def materialize_samples(samples: ConditionalSamples, draw_count: int, is_centred: bool) -> Tensor:
    """Return the draws, shaped [entry, draw, feature]. If `is_centred`, they are shifted to have the exact mean."""
    out = allocate_aligned(len(samples.rows), draw_count, samples.x.shape[1])
    call_loop(_compile_materializing_loop(), out, is_centred, *samples)
    return out


@compile_once
def _compile_conditioning_loop() -> Loop:
    """Return the loop that fills `weights` and the samples, and converts `members` to indices into `columns`."""

    def condition_mixtures(  # type: ignore[no-untyped-def]
        log_weights, mean, factor, scale, measured, noise, noise_index, quantiles, weights,
        x, columns, counts, vectors, rows, members, terms, pairs, scaled_deviations,
    ) -> None:  # fmt: skip
        _, component_count, rank, feature_count = factor.shape
        pair_count = pairs.shape[1]
        draw_count = noise.shape[1]
        whitened = np.empty((component_count, rank, feature_count))
        cholesky = np.empty((component_count, rank, rank))
        factor_noise = np.empty(rank)
        precision = np.empty(component_count)
        column_index = np.empty(feature_count, np.int64)
        deviation_index = np.empty((component_count, pair_count), np.int64)
        column_count = vector_count = 0
        for entry in range(len(rows)):
            row = rows[entry]
            if not entry or row != rows[entry - 1]:
                # At a row's first entry, list its measured columns, and copy its means and factors.
                column_count = 0
                for feature in range(feature_count):
                    column_index[feature] = column_count
                    columns[row, column_count] = feature
                    column_count += measured[row, feature]
                vector_count = component_count * (1 + rank)
                deviation_index[:] = -1
                for k in range(component_count):
                    for i in range(column_count):
                        vectors[row, k, i] = mean[row, k, columns[row, i]]
                        for r in range(rank):
                            vectors[row, component_count + k * rank + r, i] = factor[row, k, r, columns[row, i]]
                    # As in `Gaussians.transform_normals`: U = factor / scale, and the Cholesky factor C of I + UUᵀ.
                    for r in range(rank if pair_count else 0):
                        for feature in range(feature_count):
                            whitened[k, r, feature] = factor[row, k, r, feature] / scale[row, k, feature]
                        for q in range(r + 1):
                            total = 1.0 * (q == r)
                            for feature in range(feature_count):
                                total += whitened[k, r, feature] * whitened[k, q, feature]
                            for i in range(q):
                                total -= cholesky[k, r, i] * cholesky[k, q, i]
                            cholesky[k, r, q] = math.sqrt(total) if q == r else total / cholesky[k, q, q]

            # Compute the entry's terms and posterior weights.
            s = members[entry]
            max_log_weight = -math.inf
            for k in range(component_count):
                variance = 1.0 if s < 0 else scale[row, k, s] ** 2
                terms[entry, k, DIAGONAL] = 0 if s < 0 else variance
                for r in range(rank):
                    loading = 0.0 if s < 0 else factor[row, k, r, s]
                    terms[entry, k, FIRST_LOADING + r] = loading
                    variance += loading * loading
                residual = 0.0 if s < 0 else x[row, s] - mean[row, k, s]
                precision[k] = 1 / variance
                terms[entry, k, SCALED_RESIDUAL] = residual * precision[k]
                weights[entry, k] = log_weights[row, k] - 0.5 * residual * residual * precision[k]
                max_log_weight = max(max_log_weight, weights[entry, k])
            total = 0.0
            for k in range(component_count):
                weights[entry, k] = math.exp(weights[entry, k] - max_log_weight) * math.sqrt(precision[k])
                total += weights[entry, k]
            for k in range(component_count):
                weights[entry, k] /= total
                terms[entry, k, WEIGHT_ERROR] = weights[entry, k]
            members[entry] = -1 if s < 0 else column_index[s]

            # Assign each pair to a component. A deviation is computed when an entry of the row first needs it.
            k = 0
            cumulative_weight = weights[entry, 0]
            for pair in range(pair_count):
                if not len(quantiles):
                    k = pair * component_count // pair_count
                while len(quantiles) and cumulative_weight < quantiles[pair] and k < component_count - 1:
                    k += 1
                    cumulative_weight += weights[entry, k]
                if deviation_index[k, pair] < 0:
                    deviation_index[k, pair] = vector_count
                    noise_row = noise_index[row]
                    for r in range(rank):
                        total = 0.0
                        for feature in range(feature_count):
                            total += whitened[k, r, feature] * noise[noise_row, 2 * pair, feature]
                        for q in range(r):
                            total -= cholesky[k, r, q] * factor_noise[q]
                        factor_noise[r] = total / (1 + cholesky[k, r, r])
                    for i in range(column_count):
                        vectors[row, vector_count, i] = (
                            noise[noise_row, 2 * pair, columns[row, i]] * scale[row, k, columns[row, i]]
                        )
                    for r in range(rank):
                        coefficient = np.float32(factor_noise[r])
                        for i in range(column_count):
                            vectors[row, vector_count, i] += (
                                coefficient * vectors[row, component_count + k * rank + r, i]
                            )
                    vector_count += 1
                pairs[entry, pair, 0] = k
                pairs[entry, pair, 1] = deviation_index[k, pair]
                scaled_deviations[entry, pair] = (
                    0 if s < 0 else vectors[row, deviation_index[k, pair], column_index[s]] * precision[k]
                )
                terms[entry, k, WEIGHT_ERROR] -= min(2, draw_count - 2 * pair) / draw_count
            counts[row, 0] = column_count
            counts[row, 1] = vector_count

    return compile_loop(
        condition_mixtures,
        "condition_mixtures",
        float64[:, ::1],  # log_weights
        float64[:, :, ::1],  # mean
        float64[:, :, :, ::1],  # factor
        float64[:, :, ::1],  # scale
        boolean[:, ::1],  # measured
        float64[:, :, ::1],  # noise
        int64[::1],  # noise_index
        float64[::1],  # quantiles
        float64[:, ::1],  # weights
        *SAMPLE_FIELD_TYPES,
        reassociate=True,
    )


@compile_once
def _compile_materializing_loop() -> Loop:
    """Return the loop that writes the draws to [entry, draw, feature] `out`."""

    def write_draws(  # type: ignore[no-untyped-def]
        out, is_centred, x, columns, counts, vectors, rows, members, terms, pairs, scaled_deviations
    ) -> None:
        _, draw_count, feature_count = out.shape
        component_count = terms.shape[1]
        rank = terms.shape[2] - FIRST_LOADING
        covariance = np.empty((component_count, feature_count), np.float32)  # Σ_k[:, s] of each component k.
        correction = np.empty(feature_count, np.float32)
        for entry in range(len(rows)):
            row = rows[entry]
            column_count = counts[row, 0]
            s = members[entry]
            correction[:] = 0
            for k in range(component_count):
                scaled_residual = terms[entry, k, SCALED_RESIDUAL]
                weight_error = terms[entry, k, WEIGHT_ERROR] if is_centred else np.float32(0)
                for i in range(column_count):
                    covariance[k, i] = 0
                for r in range(rank if s >= 0 else 0):
                    loading = terms[entry, k, FIRST_LOADING + r]
                    for i in range(column_count):
                        covariance[k, i] += loading * vectors[row, component_count + k * rank + r, i]
                covariance[k, max(s, 0)] += terms[entry, k, DIAGONAL]
                for i in range(column_count):
                    correction[i] += weight_error * (vectors[row, k, i] + scaled_residual * covariance[k, i])
            if draw_count % 2 and draw_count > 1:  # The last draw has no antithetic partner to cancel its deviation.
                k, deviation_index = pairs[entry, -1, 0], pairs[entry, -1, 1]
                for i in range(column_count):
                    correction[i] -= (
                        vectors[row, deviation_index, i] - scaled_deviations[entry, -1] * covariance[k, i]
                    ) / draw_count
            for draw in range(draw_count):
                for feature in range(feature_count):
                    out[entry, draw, feature] = x[row, feature]
                if draw_count == 1:  # There are no pairs, so the correction is the conditional mean.
                    for i in range(column_count):
                        out[entry, 0, columns[row, i]] = correction[i]
                else:
                    k, deviation_index = pairs[entry, draw // 2, 0], pairs[entry, draw // 2, 1]
                    sign = np.float32(1 - 2 * (draw % 2))
                    coefficient = terms[entry, k, SCALED_RESIDUAL] - sign * scaled_deviations[entry, draw // 2]
                    for i in range(column_count):
                        displacement = sign * vectors[row, deviation_index, i] + coefficient * covariance[k, i]
                        out[entry, draw, columns[row, i]] = vectors[row, k, i] + correction[i] + displacement
                if s >= 0:
                    out[entry, draw, columns[row, s]] = x[row, columns[row, s]]

    return compile_loop(write_draws, "write_draws", float32[:, :, ::1], boolean, *SAMPLE_FIELD_TYPES, reassociate=True)
