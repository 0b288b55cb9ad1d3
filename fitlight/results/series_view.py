"""A view of one series of a result, with its stored interval attributions."""

import numpy as np

from fitlight.results.data import ResultData
from fitlight.results.interval_attribution import IntervalAttribution


class SeriesView:
    """One series' arrays, for one `output`: by default, the output whose prediction has the widest range."""

    def __init__(self, result: ResultData, series_id: str | int, output: int | None = None) -> None:
        self.id = str(series_id)
        self.result = result
        self.schema = result.schema
        self.time_axis = result.get_time_axis(series_id)
        self.arrays = result.series(series_id)
        self.prediction = self.arrays["prediction"]
        self.coordinates = self.time_axis.get_coordinates(np.arange(len(self.prediction)))
        """[time]: each step's position on a time axis."""
        self.output = int(np.ptp(self.prediction, axis=0).argmax()) if output is None else output
        self.measured = ~np.isnan(self.arrays["values"])
        self.measured[:, self.schema.context] = False
        scores = (
            self.arrays[result.output_scores_name][..., self.output]
            if result.output_scores_name
            else self.arrays["scores"]
        )
        self.importance = np.abs(scores) if result.signed else scores
        self.scores = scores if result.has_directions else self.importance
        """[time, feature]: the scores of `output`, or the shared scores if the result has none per output."""

    def describe_statics(self) -> list[str]:
        """Return short texts for the series' per-series labels, and for its context features that are constant."""
        texts = []
        if "label" in self.arrays and self.schema.label_per == "series":
            texts += [
                f"{name}: {label:g}"
                for name, label in zip(self.schema.outputs, self.arrays["label"][-1].tolist(), strict=True)
                if label == 1 or (not np.isnan(label) and self.schema.task != "multiclass")
            ]
        for index in self.schema.context:
            feature = self.schema.features[index]
            column = self.arrays["values"][:, index]
            variable, separator, level = feature.name.partition("=")
            if not (column == column[0]).all():
                continue
            if not separator or column[0] not in (0, 1):
                texts.append(f"{feature.name} {column[0]:.4g} {feature.unit}".strip())
            elif column[0]:
                texts.append(feature.name)
            elif len(levels := self.schema.reading.get("kinds", {}).get(variable, {}).get("levels", ())) == 2:
                # A binary variable may have one indicator column, whose 0 implies the other level.
                texts += [
                    f"{variable}={other}"
                    for other in levels
                    if other != level and f"{variable}={other}" not in self.schema.names
                ]
        return texts

    def get_episodes(self) -> list[IntervalAttribution]:
        """Return the prediction's main rises and falls, in time order. A result without `Why` has none."""
        if "episode_start" not in self.arrays:
            return []
        is_stored = ~np.isnan(self.arrays["episode_start"][:, self.output])
        return [self._read_episode(index) for index in np.flatnonzero(is_stored).tolist()]

    def _read_episode(self, index: int) -> IntervalAttribution:
        start = int(self.arrays["episode_start"][index, self.output])
        end = int(self.arrays["episode_end"][index, self.output])
        value_by_step = self.arrays["why_value"][..., self.output]
        measuring_by_step = self.arrays["why_measuring"][..., self.output]
        return IntervalAttribution(
            self.schema,
            self.time_axis,
            self.output,
            start,
            end,
            before=float(self.prediction[start, self.output]),
            after=float(self.prediction[end, self.output]),
            rest=float(self.arrays["episode_rest"][index, self.output]),
            held=float(self.arrays["episode_held"][index, self.output]),
            value=value_by_step[start + 1 : end + 1].sum(0),
            measuring=measuring_by_step[start + 1 : end + 1].sum(0),
            named=self.arrays["episode_named"][index, :, self.output],
            values=self.arrays["values"],
            rate=self.result.attrs["usual_rate"],
            value_by_step=value_by_step,
            measuring_by_step=measuring_by_step,
        )

    def get_level(self) -> IntervalAttribution | None:
        """Return the attribution of the prediction against the baseline, a typical patient, or None without `Why`."""
        if "level_step" not in self.arrays:
            return None
        end = int(self.arrays["level_step"][self.output])
        return IntervalAttribution(
            self.schema,
            self.time_axis,
            self.output,
            start=None,
            end=end,
            before=float(self.arrays["level_typical"][self.output]),
            after=float(self.prediction[end, self.output]),
            rest=0.0,
            held=float(self.arrays["level_held"][self.output]),
            value=self.arrays["level_value"][:, self.output],
            measuring=self.arrays["level_measuring"][:, self.output],
            named=self.arrays["level_named"][:, self.output],
            values=self.arrays["values"],
            rate=self.result.attrs["usual_rate"],
        )
