"""The arrays of `Why` that `predict` stores: each series' episodes, and its level relative to the baseline."""

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.why.decomposition import Decomposition
from fitlight.attribution.why.episodes import MAX_EPISODES, find_episodes
from fitlight.attribution.why.intervals import Intervals
from fitlight.attribution.why.method import WhyMethod
from fitlight.core.series import Series

MIN_RANGE_FRACTION = 0.25
"""The smallest change that is an episode, as a fraction of the widest range of any output in the series."""
MIN_PROBABILITY_CHANGE = 0.002
"""The smallest change of a probability that is an episode."""


def summarise_series(why: WhyMethod, batch: Series, prediction: Tensor, use_peak: bool) -> dict[str, Tensor]:
    """Return the `why_*`, `episode_*` and `level_*` arrays of the scores file. Each output has separate episodes.

    Args:
        why: The method.
        batch: The series.
        prediction: [series, time, output]: the model's predictions.
        use_peak: Whether the level is explained at the step with the highest prediction, instead of the last step.
    """

    def summarise_rows(rows: Tensor, forward: ForwardPass, decomposition: Decomposition) -> dict[str, Tensor]:
        chunk_prediction = prediction[rows].cpu()
        episodes = _attribute_episodes(decomposition, forward, chunk_prediction)
        return episodes | _attribute_levels(decomposition, forward, chunk_prediction, use_peak)

    return why.map_passes(batch, summarise_rows)


def _attribute_levels(
    decomposition: Decomposition, forward: ForwardPass, prediction: Tensor, use_peak: bool
) -> dict[str, Tensor]:
    """Return the `level_*` arrays, which decompose the difference between a prediction and that of the baseline."""
    series_count, _, output_count = prediction.shape
    last_steps = (forward.batch.lengths.cpu() - 1)[:, None].expand(-1, output_count)
    steps = prediction.nan_to_num(-torch.inf).argmax(1) if use_peak else last_steps
    # At the last step all outputs share one interval. At their peaks each needs a separate one.
    targets = torch.arange(output_count).repeat(series_count).view(-1, 1 if use_peak else output_count)
    series = torch.arange(series_count).repeat_interleave(len(targets) // series_count)
    ends = steps[series, targets[:, 0]]
    intervals = Intervals(forward, series, torch.full_like(ends, -1), ends, targets.to(forward.x.device))
    parts = decomposition.compute_parts(intervals, None)
    parts["typical"] = parts["before"]
    return {
        f"level_{name}": parts[name].unflatten(0, (series_count, -1)).movedim(1, -1).flatten(-2)
        for name in ("value", "measuring", "named", "typical", "held")
    } | {"level_step": steps}


def _attribute_episodes(decomposition: Decomposition, forward: ForwardPass, prediction: Tensor) -> dict[str, Tensor]:
    """Return the `episode_*` arrays, and the `why_*` arrays, which hold the attributions of all episodes by step."""
    series_count, step_count, output_count = prediction.shape
    feature_count = forward.batch.values.shape[2]
    arrays = {
        f"why_{name}": torch.zeros(series_count, step_count, feature_count, output_count)
        for name in ("value", "measuring")
    }
    arrays |= {
        f"episode_{name}": torch.full((series_count, MAX_EPISODES, output_count), torch.nan)
        for name in ("start", "end", "rest", "held")
    }
    arrays["episode_named"] = torch.zeros(series_count, MAX_EPISODES, feature_count, output_count)
    records = []
    for row, length in enumerate(forward.batch.lengths.tolist()):
        curves = prediction[row, :length].double().numpy()
        floor = 1e-4 * abs(curves).max() + 1e-30 if forward.likelihood.task == "regression" else MIN_PROBABILITY_CHANGE
        min_change = max(MIN_RANGE_FRACTION * (curves.max(0) - curves.min(0)).max(), floor)
        for output, curve in enumerate(curves.T):
            episodes = find_episodes(curve, min_change)
            for index, (start, end) in enumerate(episodes):
                records.append((row, output, index, start, end, episodes[index - 1][1] if index else 0))
    if not records:
        return arrays

    series, outputs, indices, starts, ends, previous_ends = torch.tensor(records).T
    intervals = Intervals(forward, series, starts, ends, outputs[:, None].to(forward.x.device))
    directions = (prediction[series, ends, outputs] - prediction[series, starts, outputs]).sign()
    intervals = decomposition.extend_interval_start(intervals, previous_ends, directions)
    parts = {
        name: array[..., 0].float().cpu() for name, array in decomposition.compute_parts(intervals, step_count).items()
    }
    parts |= {"start": intervals.start.float(), "end": ends.float()}
    for name in ("value", "measuring"):
        arrays[f"why_{name}"].permute(0, 3, 1, 2).index_put_((series, outputs), parts[name], accumulate=True)
    for name in ("start", "end", "rest", "held", "named"):
        arrays[f"episode_{name}"][series, indices, ..., outputs] = parts[name]
    return arrays
