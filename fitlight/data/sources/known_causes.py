"""Real ICU stays with rule-based labels, so that the cause of each onset is known."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fitlight.core.errors import FitlightError
from fitlight.core.imputation import forward_fill
from fitlight.core.label_rules import RULES, HourlyReadings
from fitlight.data.cohort import Cohort
from fitlight.data.sources.physionet2012 import SERIES_HOURS, PhysioNet2012
from fitlight.data.splits import assign_splits

ONSET_WINDOW_HOURS = 6
STATIC_ONSET_HOUR = 24


class KnownCauses(PhysioNet2012):
    """Challenge 2012, with its splits and scaling, and an hourly label that is 1 where a rule is satisfied.

    The ground truth marks the rule's features at a stay's first onset: a positive hour that follows
    `ONSET_WINDOW_HOURS` negative ones. A rule on static features has no onset, and is marked at `STATIC_ONSET_HOUR`.
    """

    name = "causes"
    cause_window = ONSET_WINDOW_HOURS

    def __init__(self, rule: str = "low_pressure", onsets: int = 200, **kwargs: Any) -> None:
        """Select the labelling rule.

        Args:
            rule: The name of one of the rules.
            onsets: The maximum number of stays that the ground truth marks in each split.
        """
        super().__init__(**kwargs)
        if rule not in RULES or onsets < 1:
            raise FitlightError(
                f"`rule` must be one of {', '.join(RULES)} and `onsets` at least 1, got {rule=} and {onsets=}"
            )
        self.rule = rule
        self.onsets = onsets

    def settings(self) -> dict[str, Any]:
        return {"rule": RULES[self.rule].description, "onsets": self.onsets, "splits": self.split_settings}

    def read(self) -> Cohort:
        cohort = super().read()
        rule = RULES[self.rule]
        names = cohort.schema.names
        values = torch.from_numpy(cohort.values).view(-1, SERIES_HOURS, len(names))
        filled = forward_fill(values, ~values.isnan()).numpy()
        is_positive = rule.predicate(HourlyReadings(names, filled, ~values.isnan().numpy()))
        cause_columns = [names.index(name) for name in rule.features]
        positive_counts = np.lib.stride_tricks.sliding_window_view(is_positive, ONSET_WINDOW_HOURS, 1).sum(2)[:, :-1]
        is_onset = np.pad(
            is_positive[:, ONSET_WINDOW_HOURS:] & (positive_counts == 0), [(0, 0), (ONSET_WINDOW_HOURS, 0)]
        )
        if set(cause_columns) <= set(cohort.schema.context):
            is_onset = is_positive & (np.arange(SERIES_HOURS) == STATIC_ONSET_HOUR)
        splits = assign_splits(cohort, *self.split_settings)
        truth = np.zeros(values.shape, bool)
        for split in np.unique(splits):
            rows = np.flatnonzero(is_onset.any(1) & (splits == split))[: self.onsets, None]
            truth[rows, is_onset.argmax(1)[rows], cause_columns] = True
        return replace(
            cohort,
            schema=replace(cohort.schema, outputs=(rule.description,), label_per="step"),
            labels=is_positive.reshape(-1, 1).astype(np.float32),
            splits=splits,
            truth=truth.reshape(cohort.values.shape),
        )
