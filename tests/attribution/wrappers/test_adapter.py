"""Models that are called through an `Adapter`."""

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn

import fitlight
from fitlight import Adapter, Window
from tests.support import model_zoo
from tests.support.helpers import assert_close, make_sparse_series
from tests.support.user_models import BINARY_TASK, explain_with_occlusion


def test_derived_column_is_attributed_to_its_source_features():
    x = torch.randn(50, 12, 3)
    net = nn.Linear(1, 1)
    net.weight.data.fill_(2)
    model = Adapter(net, lambda net, x, measured: net(x[..., :1] - x[..., 1:2]))
    generator = fitlight.fit_generator(x, measured="all", max_epochs=10)
    mean_scores = fitlight.FIT(model, generator, **BINARY_TASK).attribute(x, measured="all").mean((0, 1))
    assert mean_scores[:2].min() > 0.1
    assert mean_scores[2].abs() < 0.01


def test_time_since_measurement_is_attributed_to_the_mask():
    def score_elapsed_steps(net, x, measured):
        steps = torch.arange(x.shape[1])
        return 0.5 * (steps - steps.where(measured[..., 1], 0).cummax(1).values) - 2

    x, measured = make_sparse_series(40, 12, measured_fraction=0.7)
    measured[0, 4:, 1] = False
    x[0, 4:, 1] = x[0, 3, 1]
    why = fitlight.Why(Adapter(None, score_elapsed_steps), fitlight.Background(x, measured=measured), **BINARY_TASK)
    parts = why.explain(x[:1], measured=measured[:1], start=3)
    mask_attribution = parts.measuring[0].sum(0)[:, 0]
    assert mask_attribution[1] > 0.5
    assert not mask_attribution[[0, 2, 3]].any()
    assert not parts.value.any()
    assert why.path.startswith("linear")


def test_net_runs_in_eval_mode_and_its_dtype_and_is_left_unchanged():
    x = torch.randn(8, 10, 4)
    net = model_zoo.PlainGRU().double().train()
    prediction = explain_with_occlusion(Adapter(net, lambda net, x, measured: net(x)), x).prediction[:, -1]
    assert net.training
    assert net.head[0].num_batches_tracked == 0
    assert_close(prediction, net.eval()(x.double()).sigmoid())


@pytest.mark.parametrize("is_windowed", [False, True])
def test_numpy_adapter_can_restore_nan_and_receives_unpadded_prefixes(is_windowed):
    def build_features(x, measured):
        return np.concatenate([np.where(measured, x, np.nan)[:, -1], x[:, -3:].mean(1)], 1)

    x, measured = make_sparse_series(60, 6)
    trees = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=3)
    trees.fit(build_features(x, measured), measured[:, -1, 0])
    adapter = Adapter(trees, lambda trees, x, measured: trees.predict_proba(build_features(x, measured)), numpy=True)
    model = Window(adapter, 3, pad=None) if is_windowed else adapter
    prediction = explain_with_occlusion(model, x, measured, output="probabilities").prediction
    for step in (1, 5):
        expected = trees.predict_proba(build_features(x[:, : step + 1].numpy(), measured[:, : step + 1].numpy()))
        assert_close(prediction[:, step], torch.tensor(expected[:, 1:]))
