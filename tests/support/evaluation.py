"""Running the evaluation suite on tensors, and the case that its tests compare with reference loops."""

from typing import NamedTuple

import torch

import fitlight
from fitlight.core.schema import Schema
from fitlight.core.series import Series
from fitlight.evaluation import suite
from fitlight.evaluation.metrics import draw_bootstrap_weights
from tests.support.helpers import make_binary_fit, make_random_generator, make_recurrent_model, make_sparse_series


class ScoredCase(NamedTuple):
    batch: Series
    model: fitlight.Recurrent
    explainer: fitlight.FIT
    scores: torch.Tensor


def make_scored_case():
    """Return 20 labelled series of 6 to 9 steps, with a model and its FIT scores."""
    x, measured = make_sparse_series(20, 9)
    batch = Series.from_arrays(x, measured, torch.randint(6, 10, [20]))
    batch.labels = torch.randint(2, (20, 1, 1)).float().repeat(1, 9, 1)
    model = make_recurrent_model()
    explainer = make_binary_fit(model, make_random_generator(), n_samples=10)
    return ScoredCase(batch, model, explainer, explainer.attribute(x, measured=measured, lengths=batch.lengths))


def predict_risk(model, prefix):
    """Return the probability at the last step of a [time, feature] `prefix`."""
    return model(prefix[None]).sigmoid().item()


def run_suite(explainer, batch, truths=None, label_per="series", **settings):
    """Return the metrics by name, without resamples. The suite is updated with 7 series at a time."""
    schema = Schema(Schema.from_columns(len(explainer.names)).features, ("y",), label_per=label_per)
    series_count = len(batch.lengths)
    truths = truths or {}
    weights = draw_bootstrap_weights(series_count, 0, 0)
    metrics = suite.EvaluationSuite(
        explainer, suite.SuiteSettings(**settings), schema, list(truths), weights, batch.labels is not None
    )
    metrics.to(batch.values.device)
    for rows in torch.arange(series_count).to(batch.values.device).split(7):
        chunk = batch.select_rows(rows)
        step_count = chunk.values.shape[1]
        chunk.labels = None if batch.labels is None else batch.labels[rows, :step_count]
        metrics.update(chunk, {name: truth[rows, :step_count] for name, truth in truths.items()}, rows)
    return {name: float(value) for name, value in metrics.compute().items()}
