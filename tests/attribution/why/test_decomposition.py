"""The parts of `Why` against their definition, for each type of model and each task."""

from itertools import product

import pytest
import torch

from tests.support.helpers import assert_close, make_sparse_series
from tests.support.why import make_mask_reading_model, make_why, sum_parts

MODEL_TYPES = ["recurrent", "stateful", "prefix", "window", "numpy"]
TASKS = ["binary", "multiclass", "multilabel", "regression"]
STARTS = [0, 2, 6, 1]
ENDS = [8, 3, 8, 6]


class Case:
    """The parts of one interval in each of four series, with a reference implementation of their counterfactuals."""

    def __init__(self, model_type, task):
        torch.manual_seed(0)
        self.task = task
        x, measured = make_sparse_series(30, 9)
        self.model = make_mask_reading_model(model_type, 1 if task == "binary" else 3)
        output = "values" if task == "regression" else "logits"
        why = make_why(self.model, x, measured, task=task, output=output, reads_mask=True)
        self.x = x[:4]
        self.mask = measured[:4].float()
        with torch.no_grad():
            self.parts = why.explain(self.x, measured=measured[:4], start=STARTS, end=ENDS)
            self.level = why.explain(self.x, measured=measured[:4], end=5)
        self.held = self.x.clone()
        for row, start in enumerate(STARTS):
            self.held[row, start:] = self.x[row, start]
        rate_mask = measured.float().mean((0, 1)).expand(9, 4)
        self.baseline_masks = why.baseline.masks.float() if model_type == "numpy" else [rate_mask]

    @torch.no_grad()
    def predict_step(self, values, mask, step):
        outputs = self.model(torch.cat([values, mask], -1)[None, : step + 1])[0]
        return {"multiclass": outputs.softmax(-1), "regression": outputs}.get(self.task, outputs.sigmoid())

    def predict_with_baseline_mask(self, row, values, is_replaced):
        """Return the mean prediction at the interval's end, with baseline masks for the features in `is_replaced`."""
        is_replaced = is_replaced & (torch.arange(9)[:, None] > STARTS[row])
        masks = [mask.where(is_replaced, self.mask[row]) for mask in self.baseline_masks]
        return torch.stack([self.predict_step(values, mask, ENDS[row]) for mask in masks]).mean(0)


@pytest.fixture(scope="module", params=list(product(MODEL_TYPES, TASKS)), ids="-".join)
def case(request):
    return Case(*request.param)


def test_parts_match_their_definition(case):
    for row, (start, end) in enumerate(zip(STARTS, ENDS, strict=True)):
        before = case.predict_step(case.x[row], case.mask[row], start)
        after = case.predict_step(case.x[row], case.mask[row], end)
        with_held_values = case.predict_step(case.held[row], case.mask[row], end)
        with_baseline_mask = case.predict_with_baseline_mask(row, case.held[row], is_replaced=True)
        assert_close(case.parts.value[row].sum((0, 1)), after - with_held_values)
        assert_close(case.parts.measuring[row].sum((0, 1)), with_held_values - with_baseline_mask)
        assert_close(case.parts.rest[row], with_baseline_mask - before)


def test_attributions_are_zero_outside_the_interval(case):
    steps = torch.arange(9)
    is_outside = (steps <= torch.tensor(STARTS)[:, None]) | (steps > torch.tensor(ENDS)[:, None])
    assert not case.parts.value[is_outside].any()
    assert not case.parts.measuring[is_outside].any()


def test_value_is_zero_where_unmeasured(case):
    assert not case.parts.value[case.mask == 0].any()


def test_held_is_the_prediction_without_the_main_causes(case):
    assert case.parts.named.any()
    for row in range(4):
        for output, flags in enumerate(case.parts.named[row].T):
            values = case.held[row].where(flags > 0, case.x[row])
            assert_close(case.parts.held[row, output], case.predict_with_baseline_mask(row, values, flags > 1)[output])


def test_level_is_complete_without_rest(case):
    assert_close(sum_parts(case.level), case.level.after - case.level.before)
    assert case.level.rest.abs().max() < 1e-6


def test_level_has_the_same_baseline_for_all_series(case):
    assert_close(case.level.before, case.level.before[:1].expand_as(case.level.before))
