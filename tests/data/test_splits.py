"""The assignment of splits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitlight.data.splits import assign_splits
from tests.support.stays import make_cohort


@given(st.integers(3, 200), st.integers(0, 9))
def test_splits_are_grouped_by_patient_and_stratified_by_label(patient_count, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(patient_count), rng.integers(1, 4, patient_count)))
    death_count = patient_count // 8
    died = groups < death_count
    cohort = make_cohort(np.zeros((len(groups), 1)), [1] * len(groups), groups=groups.astype(str), labels=died[:, None])
    splits = assign_splits(cohort, 0.15, 0.2, seed)
    assert len(set(zip(groups, splits, strict=True))) == patient_count
    for name, share in (("train", 0.65), ("val", 0.15), ("test", 0.2)):
        assert 0 < len(set(groups[splits == name])) == pytest.approx(share * patient_count, abs=1.5)
        assert len(set(groups[(splits == name) & died])) == pytest.approx(share * death_count, abs=1.5)
