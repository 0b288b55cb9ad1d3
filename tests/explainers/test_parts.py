"""The story, the table and the plot of `Parts`."""

import pytest
import torch

import fitlight
from tests.support.why import REGRESSION, make_why


@pytest.fixture(scope="module")
def parts():
    torch.manual_seed(0)
    x = torch.tensor([[[2.1, 78, 1], [3.0, 70, 1], [5.4, 55, 1]]])
    background = fitlight.Background(
        x.repeat(9, 1, 1) + torch.randn(9, 3, 3), measured="all", feature_names=["lactate", "MAP", "K"]
    )
    why = fitlight.Why(lambda x: x[:, -1, 0] / 10 - x[:, -1, 1] / 100, background, **REGRESSION)
    return why.explain(x, measured="all", start=0)


def test_story_reports_the_main_causes(parts):
    assert parts.story() == (
        "steps 0 to 2: prediction -0.57 → -0.01. lactate 2.1 → 5.4 added 0.33, and MAP 78 → 55 added 0.23. "
        "Had both stayed, the prediction would be -0.57."
    )


def test_table_lists_attributions_and_their_total(parts):
    attributions = [line.split("|")[3].strip() for line in parts.table().splitlines()[2:]]
    assert attributions == ["+0.33", "+0.23", "+0.00", "+0.56"]


def test_waterfall_bars_accumulate_attributions(parts):
    bars = [(bar.get_x(), bar.get_width()) for bar in parts.plot().axes[0].patches[:2]]
    assert bars == [pytest.approx((-0.57, 0.33)), pytest.approx((-0.24, 0.23))]


def test_story_reports_when_rest_is_the_largest_part():
    x = torch.randn(30, 4, 2)
    x[0] = torch.tensor([[0, 0], [4, 0], [4, 0], [4, 0.1]])
    model = fitlight.Window(lambda window: window[:, 0, 0] + window[:, -1, 1], 3)
    story = make_why(model, x).explain(x, measured="all", start=2).story()
    assert story.endswith(
        "0.50 → 0.98. The largest part is from earlier values and the passing of time: "
        "with nothing new, the risk would be 0.98."
    )


@pytest.mark.parametrize(
    ("mask", "weights", "expected"),
    [
        ([1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1], "K measured 6 times (usually 3) added 3.0"),
        ([1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 2, 2], "K not measured after step 4 took off 2.0"),
        ([0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 2], "K measured at step 6 added 1.0"),
        ([1, 0, 1, 0, 1, 0], [1, 0, 1, 0, 1, 0], "The timing of K's measurements added 1.5"),
        ([0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1], "K not measured (usually 3) took off 3.0"),
    ],
)
def test_story_reports_the_measurement_count_or_timing_that_changed_the_prediction(mask, weights, expected):
    measured = torch.tensor([1, *mask]).bool().view(1, 7, 1)
    background = fitlight.Background(torch.randn(9, 7, 1), measured="all", feature_names=["K"], usual_rate=[0.5])
    weights = torch.tensor([0.0, *weights])

    def model(x):
        return (x[..., 1] - 0.5) @ weights[: x.shape[1]]

    why = fitlight.Why(model, background, reads_mask=True, **REGRESSION)
    assert expected in why.explain(torch.zeros(1, 7, 1), measured=measured, start=0).story()
