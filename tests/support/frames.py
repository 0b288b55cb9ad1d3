"""A small data frame of ICU stays, a model of it, and its result. Cached objects are shared: do not modify them."""

from functools import cache

import numpy as np
import pandas as pd
import torch

import fitlight

BINARY_LOGITS = {"task": "binary", "output": "logits"}
COLUMN_ROLES = {"id": "stay", "time": "hour", "label": "died"}


def make_stays_frame(stay_count=120):
    """Return hours −2 to 5, or to 4 in odd stays. In even stays lactate rises from 2 to 6 at hour 2, and most die."""
    rng = np.random.default_rng(0)
    rows = [
        (
            100 + stay,
            hour,
            rng.normal(80, 8),
            (6 if hour >= 2 and stay % 2 == 0 else 2) + rng.normal(0, 0.01) if hour % 2 == 0 else np.nan,
            40 + stay % 37,
            int((stay % 2 == 0) != (stay % 7 == 6)),
        )
        for stay in range(stay_count)
        for hour in range(-2, 6 - stay % 2)
    ]
    return pd.DataFrame(rows, columns=["stay", "hour", "hr", "lactate", "age", "died"])


def predict_from_lactate(x):
    """Return a logit that is positive if the latest unscaled lactate exceeds 4."""
    return x[:, -1, 1] - 4


@cache
def get_unscaled_data():
    preparation = {"features": ["hr", "lactate", "age"], "mean": 0, "scale": 1, "fill": "forward_zero"}
    return fitlight.read_table(make_stays_frame(), **COLUMN_ROLES, preparation=preparation)


@cache
def get_fit_explainer():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        generator = fitlight.fit_generator(get_unscaled_data(), kind="carry_forward")
        return fitlight.FIT(predict_from_lactate, generator, **BINARY_LOGITS)


@cache
def get_fit_result():
    return get_fit_explainer().explain(get_unscaled_data())


def get_figure_text(figure):
    """Return the figure's title and paragraphs as one line."""
    return " ".join(text.get_text() for text in figure.texts).replace("\n", " ")
