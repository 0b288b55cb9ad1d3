"""Synthetic files in the layout of PhysioNet Challenge 2019."""

import numpy as np

from fitlight.data.sources.physionet2019 import COLUMNS


def write_stays(root):
    """Write 12 stays of 8 + 7 × index hours under `root`, and return `root`. Odd stays are septic from hour 6."""
    rng = np.random.default_rng(0)
    directory = root / "training" / "training_setA"
    directory.mkdir(parents=True)
    for index in range(12):
        hours = np.arange(8 + 7 * index)
        rows = np.full((len(hours), len(COLUMNS)), np.nan)
        rows[::2, :3] = rng.normal(80, 5, rows[::2, :3].shape)
        rows[:, COLUMNS.index("Age")] = 50 + index
        rows[:, COLUMNS.index("ICULOS")] = hours + 3
        rows[:, COLUMNS.index("SepsisLabel")] = (hours > 5) * (index % 2)
        np.savetxt(directory / f"p{index:06}.psv", rows, "%g", "|", header="|".join(COLUMNS), comments="")
    return root
