"""Helpers that compare a traced model with the same model rerun on whole prefixes."""

import fitlight
from fitlight.attribution.engine.cached_pass import CachedPass
from fitlight.attribution.scoring import ScoringMethod
from fitlight.core.series import Series
from tests.support import model_zoo
from tests.support.helpers import make_sparse_series

TRACEABLE_MODELS = model_zoo.RECURRENT_MODELS | model_zoo.CAUSAL_MODELS
BINARY_LOGITS = {"task": "binary", "output": "logits"}


def make_ragged_batch():
    """Return five sparse series of up to 12 steps, and their `measured` and `lengths` keyword arguments."""
    x, measured = make_sparse_series(5, 12)
    return x, {"measured": measured, "lengths": [12, 9, 12, 1, 10]}


def make_explainer_pair(explainer_class, model, source, **settings):
    """Return an explainer that may trace `model`, and a reference that reruns whole prefixes."""
    settings = BINARY_LOGITS | settings
    return explainer_class(model, source, **settings), explainer_class(model, source, by_prefix=True, **settings)


def make_occlusion_pair(model, x, **batch_options):
    """Return `make_explainer_pair` of `Occlusion`, with `x` as the background."""
    return make_explainer_pair(fitlight.Occlusion, model, fitlight.Background(x, **batch_options))


def create_cached_pass(explainer: ScoringMethod, x) -> CachedPass:
    """Return the cached pass of the first chunk of the fully measured `x`."""
    _, forward_pass = next(explainer.iterate_forward_passes(Series.from_arrays(x, "all")))
    return forward_pass.cached_pass
