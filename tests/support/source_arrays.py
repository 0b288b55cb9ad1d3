"""Per-series views of a data source's flat cohort arrays."""

import numpy as np

from fitlight.data.sources.simulated.simulator import Simulation


def get_hourly_readings(cohort, series_index, feature_name):
    """Return one feature's measured values by hour, rounded to two decimals, in a cohort of 48-hour series."""
    column = cohort.values.reshape(len(cohort.ids), 48, -1)[series_index, :, cohort.schema.names.index(feature_name)]
    return {hour: round(float(value), 2) for hour, value in enumerate(column) if not np.isnan(value)}


def read_simulation(simulator):
    """Return the simulator's cohort arrays, with `labels` [series, time] and the rest [series, time, feature]."""
    cohort = simulator.cohort
    return Simulation(
        values=cohort.values.reshape(*simulator.shape, -1),
        labels=cohort.labels.reshape(simulator.shape),
        truth=cohort.truth.reshape(*simulator.shape, -1),
        truth_active=cohort.truth_active.reshape(*simulator.shape, -1),
    )
