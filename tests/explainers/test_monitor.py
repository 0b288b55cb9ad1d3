"""`Monitor` reproduces the batch explanation, one step at a time."""

import pytest
import torch
from torch import nn

import fitlight
from fitlight import FitlightError
from fitlight.nn.stateful_network import StatefulNetwork
from fitlight.nn.tcn import TCN
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_explainer,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
)

FIELDS = ("scores", "direction", "prediction", "expected_prediction", "shift", "values", "lag_scores", "subset_scores")


def make_model(model_type):
    """Return a model, and the explainer arguments that it requires."""
    masked_model = make_recurrent_model(feature_count=8)
    return {
        "lstm": (make_recurrent_model(nn.LSTM, num_layers=2), {}),
        "stateful": (StatefulNetwork(TCN(4, 6, 2), nn.Linear(6, 1)), {}),
        "window": (fitlight.Window(nn.Linear(12, 1), 3, flatten=True), {}),
        "opaque": (lambda x: masked_model(x), {"reads_mask": True}),
    }[model_type]


@pytest.mark.parametrize(
    ("model_type", "method_name", "settings"),
    [
        *((model_type, "fit", {"reference": "previous"}) for model_type in ("lstm", "stateful", "window", "opaque")),
        ("lstm", "fit", {"subsets": [[0, 1]]}),
        ("lstm", "fit_forecast", {}),
        ("window", "fit_forecast", {}),
        ("lstm", "fit_shapley", {"permutations": 1}),
    ],
)
def test_interleaved_updates_match_batch_result_across_restore(model_type, method_name, settings):
    x, measured = make_sparse_series(3, 6, measured_fraction=0.8)
    model, model_arguments = make_model(model_type)
    explainer = make_explainer(method_name, model, x, context=[3], **model_arguments, **settings)
    expected = explainer.explain(x, measured=measured)
    monitor = fitlight.Monitor(explainer)
    step_counts = torch.zeros(3).long()
    for update_index, rows in enumerate([[0], [1, 0], [0], [2, 0, 1], [1, 2], [0, 1, 2], [2, 0]]):
        if update_index == 4:
            monitor.save("state.pt")
            monitor = fitlight.Monitor(explainer)
            monitor.restore("state.pt")
        index = rows, step_counts[rows]
        step = monitor.update(x[index], measured=measured[index], patient=[f"p{row}" for row in rows])
        step_counts[rows] += 1
        assert (step.length == step_counts[rows]).all()
        for field in FIELDS:
            if getattr(expected, field) is not None:
                assert_close(getattr(step, field), getattr(expected, field)[index])


@pytest.mark.parametrize("generator_kind", ["latent", "carry_forward", "mean"])
def test_single_patient_numpy_updates_match_batch_result_before_and_after_forget(generator_kind):
    x, measured = make_sparse_series(1, 6)
    explainer = make_binary_fit(make_recurrent_model(), make_random_generator(kind=generator_kind))
    expected = explainer.attribute(x, measured=measured)[0]
    monitor = fitlight.Monitor(explainer)
    for _ in range(2):
        scores = [monitor.update(x[0, step].numpy(), measured=measured[0, step].numpy()).scores for step in range(6)]
        assert_close(torch.stack(scores), expected)
        monitor.forget(0)


def test_rejected_updates_leave_state_unchanged():
    x = torch.randn(3, 3, 4)
    explainer = make_explainer("fit", make_recurrent_model(), x)
    monitor = fitlight.Monitor(explainer)
    monitor.update(x[:, 0], measured="all")
    for values, patient, message in [
        (x[:, 1] * torch.nan, None, "input is nan"),
        (x[:, 1, :3], None, "x has 3 features"),
        (x, None, "one step"),
        (x[:, 1], [0, 0, 1], r"patient must be one distinct .* got \[0, 0, 1\]"),
    ]:
        with pytest.raises(FitlightError, match=message):
            monitor.update(values, measured="all", patient=patient)
    assert_close(monitor.update(x[:, 1], measured="all").scores, explainer.attribute(x, measured="all")[:, 1])


def test_non_causal_explainer_is_rejected():
    explainer = make_explainer("fit_delayed", make_recurrent_model(), torch.randn(3, 3, 4))
    with pytest.raises(FitlightError, match="depend on no later step, got FITDelayed"):
        fitlight.Monitor(explainer)


def test_restore_rejects_different_weights():
    x = torch.randn(3, 3, 4)
    monitor = fitlight.Monitor(make_explainer("fit", make_recurrent_model(), x))
    monitor.update(x[:, 0], measured="all")
    monitor.save("state.pt")
    with pytest.raises(FitlightError, match="another model or generator"):
        fitlight.Monitor(make_explainer("fit", make_recurrent_model(), x)).restore("state.pt")


def test_restore_distinguishes_models_and_generators_without_weights():
    x = torch.randn(3, 3, 4)

    def make_monitor(feature, generator_kind):
        generator = fitlight.fit_generator(x, measured="all", kind=generator_kind)
        return fitlight.Monitor(make_binary_fit(lambda x: x[:, -1, feature], generator))

    monitor = make_monitor(0, "mean")
    monitor.update(x[:, 0], measured="all")
    monitor.save("state.pt")
    make_monitor(0, "mean").restore("state.pt")
    for other_monitor in (make_monitor(1, "mean"), make_monitor(0, "carry_forward")):
        with pytest.raises(FitlightError, match="another model or generator"):
            other_monitor.restore("state.pt")
