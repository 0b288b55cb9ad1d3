"""The public `Monitor`, which explains streaming series one step at a time."""

import hashlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fitlight.attribution.engine.forward_pass import ForwardPass
from fitlight.attribution.inference.caller import compute_max_difference
from fitlight.attribution.inference.inference_context import get_module, inference_context, move_to_model_device
from fitlight.attribution.input_checks import check_feature_count, check_units
from fitlight.attribution.methods.bases import GeneratorMethod
from fitlight.attribution.streaming import StepState, map_tensors, score_step
from fitlight.core.background import BackgroundSample
from fitlight.core.errors import FitlightError
from fitlight.core.schema import Schema
from fitlight.core.series import Array, Measured, Series, as_tensor
from fitlight.explainers.explanation import Explanation
from fitlight.explainers.parts import Parts
from fitlight.explainers.why import Why
from fitlight.io.files import check_format_version
from fitlight.io.tensor_files import load_tensors, save_tensors
from fitlight.workflows.provenance import build_attributes, resolve_schema

FORMAT_VERSION = 2
PatientId = str | int


class Monitor:
    """A streaming explainer. For each patient's newest step, it returns what `explain` would on the whole series.

    An update takes constant time if the model is recurrent, stateful or windowed. Any other model is rerun on the
    whole prefix. The model, the generator and their device must not change while a monitor uses them.

    Args:
        explainer: A `FIT`, `FITForecast` or `FITShapley`.
        background: The training series that `why` requires. With them, the monitor also stores each patient's inputs.

    Example:
        >>> import torch, fitlight
        >>> x = torch.randn(8, 6, 3)
        >>> model = fitlight.Recurrent(torch.nn.GRU(3, 4), torch.nn.Linear(4, 1))
        >>> generator = fitlight.fit_generator(x, measured="all", kind="mean")
        >>> explainer = fitlight.FIT(model, generator, task="binary", output="logits")
        >>> monitor = fitlight.Monitor(explainer)
        >>> step = monitor.update(x[:2, 0], measured="all", patient=["bed 1", "bed 2"])
        >>> step.scores.shape  # [patient, feature]
        torch.Size([2, 3])
    """

    def __init__(self, explainer: GeneratorMethod, background: BackgroundSample | None = None) -> None:
        if not isinstance(explainer, GeneratorMethod) or not explainer.causal:
            raise FitlightError(
                "explainer must be a FIT, FITForecast or FITShapley, whose scores depend on no later step, "
                f"got {type(explainer).__name__}"
            )
        self.explainer = explainer
        self.patients: dict[PatientId, StepState] = {}
        self.histories: dict[PatientId, list[Tensor]] = {}
        """Each patient's inputs, for `why`: a [3, feature] tensor per step, of `x`, `measured` and `raw`."""
        self._why_explainer = background and Why.for_same_model(explainer, background, compile=False)
        # Validating the model takes several steps, so it is done now, on synthetic series.
        probe = move_to_model_device(explainer.statistics.generate_probe(3, 8), explainer.model)
        self._executor = explainer.create_executor(probe, live=True)
        self._job = explainer.create_job(self._executor, probe, live=True)
        self._default_schema = Schema.from_columns(len(explainer.names), explainer.names)
        self._attributes: dict[str, Any] = {}

    def update(
        self,
        x: Array,
        *,
        measured: Measured,
        patient: PatientId | Sequence[PatientId] | None = None,
        raw: Array | None = None,
    ) -> Explanation:
        """Append one step to each patient's series, and explain it. If the call fails, no patient's state changes.

        Args:
            x: The model's imputed input at the new step, shaped [feature] or [patient, feature].
            measured: The observation mask, as booleans shaped like x, or `"all"`.
            patient: The id of each row, by default 0, 1, … A new id starts a series.
            raw: x in its original units, for the stories of `why`.

        Returns:
            The step's explanation. Its tensors have no time axis, and no series axis if x is shaped [feature].
        """
        values = as_tensor(x)
        if values.ndim not in (1, 2):
            raise FitlightError(f"x must be one step, [feature] or [patient, feature], got shape {list(values.shape)}")
        mask = torch.atleast_2d(as_tensor(measured))[:, None] if isinstance(measured, Array) else measured
        batch = Series.from_arrays(torch.atleast_2d(values)[:, None], mask)
        ids = _normalise_patient_ids(patient, len(batch.lengths))
        check_feature_count(batch, self.explainer.statistics, self.explainer.statistics_source)
        if ids[0] not in self.patients:
            check_units(batch, self.explainer.statistics, self.explainer.names, self.explainer.statistics_source)
        raw_values = values if raw is None else as_tensor(raw).to(values.device)
        if raw_values.shape != values.shape:
            raise FitlightError(f"raw must be shaped like x, {list(values.shape)}, got {list(raw_values.shape)}")

        is_recurrent = bool(self._executor.size.hidden_units)
        row_groups: dict[Hashable, list[int]] = {}
        for row, patient_id in enumerate(ids):
            step_count = int(self.patients[patient_id]["elapsed"]) if patient_id in self.patients else 0
            # A non-recurrent state may hold Python values or growing tensors, so only equal lengths are batched.
            row_groups.setdefault(step_count > 0 if is_recurrent else step_count, []).append(row)
        # Inference mode saves 10% of the time, but a non-recurrent model might retain tensors created in it.
        with torch.inference_mode(is_recurrent), inference_context(self.explainer.model):
            batch = move_to_model_device(batch, self.explainer.model)
            group_results = [
                score_step(
                    self.explainer,
                    self._job,
                    batch.select_rows(torch.tensor(rows)),
                    [self.patients[ids[row]] for row in rows if ids[row] in self.patients],
                )
                for rows in row_groups.values()
            ]

        for (_, state), rows in zip(group_results, row_groups.values(), strict=True):
            for index, row in enumerate(rows):
                self.patients[ids[row]] = map_tensors(lambda tensor, i=index: tensor[i : i + 1].clone(), state)
        if self._why_explainer:
            steps = torch.cat([batch.values, batch.measured, raw_values.to(batch.values).view_as(batch.values)], 1)
            for patient_id, step in zip(ids, steps.cpu(), strict=True):
                self.histories.setdefault(patient_id, []).append(step.clone())

        # The index restores the order of the rows, or drops the series axis if x has none.
        order = 0 if values.ndim == 1 else torch.tensor([row for rows in row_groups.values() for row in rows]).argsort()
        arrays = map_tensors(
            lambda *tensors: torch.cat(tensors)[order].to(values.device),
            *(group_arrays for group_arrays, _ in group_results),
        )
        arrays = {name: array if name == "length" else array.to(batch.values.dtype) for name, array in arrays.items()}
        if self.explainer.named_subsets:
            arrays["subset"] = list(self.explainer.named_subsets)
        if not self._attributes:
            schema = resolve_schema(self.explainer, arrays["prediction"].shape[-1], self._default_schema, has_raw=False)
            self._attributes = build_attributes(self.explainer, schema)
        return Explanation(arrays, self._attributes)

    def why(self, patient: PatientId = 0, last: int | None = 6, schema: Schema | None = None) -> Parts:
        """Attribute the recent change in a patient's prediction, as `Why.explain` does for that one series.

        Args:
            patient: The patient's id.
            last: The length of the interval in steps. It starts no earlier than the first step. With None, the
                baseline of the newest prediction is a typical patient.
            schema: The units and the step length, for the story.
        """
        if not self._why_explainer:
            raise FitlightError("`why` needs training series: create the monitor as Monitor(explainer, background)")
        if patient not in self.patients:
            raise FitlightError(f"the monitor has no patient {patient!r}")
        steps = self.histories.get(patient, [])
        if len(steps) != int(self.patients[patient]["elapsed"]):
            raise FitlightError(
                f"patient {patient!r} was restored from a monitor that had no background, and so kept no inputs"
            )
        if last is not None and min(last, len(steps) - 1) < 1:
            raise FitlightError(
                f"`why` needs last ≥ 1 and at least 2 steps, got last={last} and {len(steps)} of patient {patient!r}"
            )
        x, measured, raw = torch.stack(steps, 1)[:, None]
        start = None if last is None else max(len(steps) - 1 - last, 0)
        return self._why_explainer.explain(
            x, measured=measured > 0, start=start, raw=raw, schema=schema or self._default_schema
        )

    def forget(self, patient: PatientId) -> None:
        """Delete a patient's state. The id can then start a new series."""
        self.histories.pop(patient, None)
        if self.patients.pop(patient, None) is None:
            raise FitlightError(f"the monitor has no patient {patient!r}")

    def save(self, path: str | Path) -> None:
        """Write the states of all patients to `path`, atomically. The file contains patient data."""
        probe = self._job.statistics.generate_probe(32, 8, spread=2).values
        contents = {
            "format_version": FORMAT_VERSION,
            "monitor": self._hash_weights(),
            "probe": probe,
            "responses": self._compute_responses(probe),
            "patients": self.patients,
            "histories": {patient_id: torch.stack(steps) for patient_id, steps in self.histories.items()},
        }
        save_tensors(contents, path)

    def restore(self, path: str | Path) -> None:
        """Replace the states of all patients with those that `save` wrote to `path`.

        The model and the generator must have the same weights as then, and the same outputs on a stored probe.
        """
        saved = load_tensors(path, "monitor")
        if not isinstance(saved, dict) or "monitor" not in saved:
            raise FitlightError(f"{path} was not written by Monitor.save")
        check_format_version(path, saved["format_version"], FORMAT_VERSION)
        is_compatible = saved["monitor"] == self._hash_weights()
        if is_compatible and "probe" in saved:  # Format version 1 has no probe.
            is_compatible = saved["probe"].shape[2] == len(self.explainer.names) and not any(
                map(compute_max_difference, self._compute_responses(saved["probe"]), saved["responses"], strict=True)
            )
        if not is_compatible:
            raise FitlightError(f"{path} was saved with another model or generator")
        defaults = {"peak_shift": torch.zeros(1, dtype=torch.float64)}  # Format version 1 lacks this key.
        states = {patient_id: defaults | state for patient_id, state in saved["patients"].items()}
        self.patients = map_tensors(lambda tensor: tensor.to(self._job.scheduler.device), states)
        self.histories = {
            patient_id: list(steps) for patient_id, steps in saved.get("histories", {}).items() if self._why_explainer
        }

    def _hash_weights(self) -> str:
        """Return the SHA-256 of the model's and the generator's weights."""
        digest = hashlib.sha256()
        for module in filter(None, (get_module(self.explainer.model), self.explainer.forecaster)):
            for tensor in module.state_dict().values():
                digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def _compute_responses(self, probe: Tensor) -> list[Tensor]:
        """Return the model's distributions and the generator's hidden states on a [series, time, feature] `probe`.

        They distinguish models and generators that expose no weights.
        """
        with inference_context(self.explainer.model):
            forward = ForwardPass(
                self._job, move_to_model_device(Series.from_arrays(probe, "all"), self.explainer.model)
            )
            responses = (
                self._job.likelihood.to_distribution(forward.cached_pass.outputs.double()),
                forward.encode_history(),
            )
        return [response.nan_to_num(0, 0, 0).float().cpu() for response in responses]


def _normalise_patient_ids(patient: Any, row_count: int) -> list[PatientId]:
    """Return the argument `patient` as a list of `row_count` distinct Python strings or integers."""
    patient = range(row_count) if patient is None else patient
    patient = patient.tolist() if hasattr(patient, "tolist") else patient
    ids = [
        value.item() if hasattr(value, "item") else value
        for value in ([patient] if isinstance(patient, str | int) else patient)
    ]
    if len(ids) != row_count or not all(isinstance(value, str | int) for value in ids) or len(set(ids)) != row_count:
        raise FitlightError(
            f"patient must be one distinct string or integer for each of the {row_count} rows, got {ids!r:.60}"
        )
    return ids
