"""The arrays of a result, and their axes."""

FORMAT_VERSION = 2
STEP_AXES = {
    "scores": ("feature",),
    "direction": ("feature", "output"),
    "prediction": ("output",),
    "expected_prediction": ("output",),
    "shift": (),
    "error": (),
    "values": ("feature",),
    "label": ("output",),
    "truth": ("feature",),
    "truth_active": ("feature",),
    "output_scores": ("feature", "output"),
    "signed_scores": ("feature", "output"),
    "lag_scores": ("feature", "lag"),
    "smallest_set": ("feature",),
    "subset_scores": ("subset",),
    "why_value": ("feature", "output"),
    "why_measuring": ("feature", "output"),
}
"""The axes after [series, time] of each per-step array."""
SUMMARY_AXES = {
    **dict.fromkeys(("episode_start", "episode_end", "episode_rest", "episode_held"), ("episode", "output")),
    "episode_named": ("episode", "feature", "output"),
    **dict.fromkeys(("level_step", "level_typical", "level_held"), ("output",)),
    **dict.fromkeys(("level_value", "level_measuring", "level_named"), ("feature", "output")),
}
"""The axes after [series] of each summary array, which has no time axis."""
TEXT_ARRAYS = ("series", "start_time")
SERIES_ARRAYS = (*TEXT_ARRAYS, "length", "patient")
LAYOUT = {
    **{name: ("series", "time", *axes) for name, axes in STEP_AXES.items()},
    **{name: ("series", *axes) for name, axes in SUMMARY_AXES.items()},
    **dict.fromkeys(SERIES_ARRAYS, ("series",)),
}
"""All axes of every array whose first axis is the series."""
