"""The public explainers on users' models and generators, from Python."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fitlight
from fitlight import FitlightError, Window
from tests.support import model_zoo
from tests.support.helpers import (
    assert_close,
    make_binary_fit,
    make_explainer,
    make_random_generator,
    make_recurrent_model,
    make_sparse_series,
    run_python,
)
from tests.support.oracle import run_algorithm_1
from tests.support.user_models import BINARY_TASK, REGRESSION_TASK, SERIES_LENGTHS, SINGLETON_SUBSETS

MODEL_AGNOSTIC_METHODS = [name for name in fitlight.METHODS if name != "retain"]
GRADIENT_METHODS = [name for name in MODEL_AGNOSTIC_METHODS if fitlight.METHODS[name].needs_gradients]
GRADIENT_FREE_METHODS = [name for name in MODEL_AGNOSTIC_METHODS if name not in GRADIENT_METHODS]


@pytest.fixture
def x():
    return torch.randn(8, 10, 4)


def uses_generator(method):
    """Return whether `method` takes a generator, and not a background."""
    return "generator" in method.__dataclass_fields__


def test_why_attributes_to_a_derived_context_column():
    sources = torch.randn(50, 12, 2)
    x = torch.cat([sources, sources[..., :1] - sources[..., 1:]], -1)
    why = fitlight.Why(lambda x: x[..., 2], fitlight.Background(x, measured="all", context=[2]), **BINARY_TASK)
    parts = why.explain(x, measured="all", start=3, end=9)
    assert_close(parts.value[:, :, 2].sum(1), parts.after - parts.before)


@pytest.mark.parametrize("method_name", MODEL_AGNOSTIC_METHODS)
def test_regression_scores_are_the_sum_of_per_target_scores(method_name, x):
    method = fitlight.METHODS[method_name]
    distribution = make_random_generator() if uses_generator(method) else fitlight.Background(x, measured="all")
    explainer = method(make_recurrent_model(output_count=3), distribution, **REGRESSION_TASK)
    explanation = explainer.explain(x[:2], measured="all")
    assert explanation.output_scores.shape == (2, 10, 4, 3)
    assert_close(explanation.output_scores.sum(-1), explanation.scores)


@pytest.fixture(scope="module")
def categorical_case():
    """Return inputs whose last feature is one of 24 even codes, and a model that asserts that its codes are even."""
    torch.manual_seed(0)
    x = torch.cat([torch.randn(30, 8, 2), 2.0 * torch.randint(24, (30, 8, 1))], -1)
    embedding = nn.Embedding(47, 1)

    def run_model(x):
        assert (x[..., 2] % 2 == 0).all()
        return x[:, -1, :1] + embedding(x[:, -2:, 2].long()).mean(1)

    metadata = {"measured": "all", "categorical": ["hour"], "feature_names": ["a", "b", "hour"]}
    return SimpleNamespace(x=x, model=run_model, metadata=metadata, background=fitlight.Background(x, **metadata))


@pytest.fixture(scope="module")
def categorical_generator(categorical_case, tmp_path_factory):
    torch.manual_seed(0)
    with contextlib.chdir(tmp_path_factory.mktemp("generator")):
        return fitlight.fit_generator(categorical_case.x, max_epochs=1, **categorical_case.metadata)


@pytest.fixture
def categorical_explainer(method_name, categorical_case, categorical_generator):
    method = fitlight.METHODS[method_name]
    distribution = categorical_generator if uses_generator(method) else categorical_case.background
    return method(categorical_case.model, distribution, **BINARY_TASK)


@pytest.mark.parametrize("method_name", GRADIENT_FREE_METHODS)
def test_gradient_free_method_passes_only_valid_codes(categorical_explainer, categorical_case):
    assert categorical_explainer.attribute(categorical_case.x[:3], measured="all")[..., 2].any()


@pytest.mark.parametrize("method_name", GRADIENT_METHODS)
def test_gradient_method_refuses_a_categorical_feature(categorical_explainer, categorical_case):
    with pytest.raises(FitlightError, match="between the codes of hour"):
        categorical_explainer.attribute(categorical_case.x[:3], measured="all")


@pytest.mark.parametrize("method_name", GRADIENT_METHODS)
def test_gradient_method_accepts_a_categorical_context_feature(categorical_explainer, categorical_case):
    assert categorical_explainer.attribute(categorical_case.x[:3], measured="all", context=["hour"])[..., 0].any()


def test_why_passes_only_valid_codes(categorical_case):
    background = fitlight.Background(categorical_case.x, measured="all", categorical=[2])
    why = fitlight.Why(categorical_case.model, background, **BINARY_TASK)
    assert why.explain(categorical_case.x, measured="all").value[:, :, 2].any()


def test_reloaded_generator_draws_only_valid_codes(categorical_case):
    fitlight.fit_generator(categorical_case.x, measured="all", categorical=[2], max_epochs=1).save("generator.ckpt")
    explainer = make_binary_fit(categorical_case.model, fitlight.load_generator("generator.ckpt"))
    assert explainer.attribute(categorical_case.x[:3], measured="all").any()


@pytest.mark.parametrize("method_name", ["ig", "deeplift", "gradshap", "dynamask"])
def test_gradient_method_refuses_a_feature_without_a_gradient(method_name, x):
    x[..., 2] = torch.randint(5, (8, 10))
    embedding = nn.Embedding(5, 1)
    with pytest.raises(FitlightError, match="x2 moves the prediction but has no gradient"):
        explainer = make_explainer(method_name, lambda x: x[:, -1, :1] + embedding(x[:, -1, 2].long()), x)
        explainer.attribute(x[:1], measured="all")


def make_mlp(activation, output_count=1, output_activation=lambda x: x):
    """Return an MLP with two hidden layers. `activation(module, hidden)` may use the shared in-place `module.relu`."""

    def run_model(module, x):
        hidden = activation(module, module.first(x[:, -1] + x.mean(1)))
        hidden = activation(module, module.second(hidden))
        return output_activation(6 * module.head(hidden))

    return model_zoo.FunctionalModule(
        run_model,
        first=nn.Linear(4, 8),
        second=nn.Linear(8, 8),
        head=nn.Linear(8, output_count),
        relu=nn.ReLU(inplace=True),
    )


def apply_shared_relu(module, hidden):
    return module.relu(hidden)


@pytest.mark.parametrize("by_prefix", [False, True])
@pytest.mark.parametrize(
    ("create_model", "options"),
    [
        (lambda: make_mlp(lambda _, hidden: torch.relu(hidden)), BINARY_TASK),
        (lambda: make_mlp(apply_shared_relu), BINARY_TASK),
        (lambda: make_mlp(lambda _, hidden: F.gelu(hidden).tanh_()).forward, BINARY_TASK),
        (lambda: make_mlp(lambda _, hidden: F.silu(F.max_pool1d(F.pad(hidden, (1, 1)), 3, 1))), BINARY_TASK),
        (lambda: make_mlp(apply_shared_relu, 3), {"task": "multiclass", "output": "logits"}),
        (lambda: make_mlp(apply_shared_relu, 3, nn.Softmax(1)), {"task": "multiclass", "output": "probabilities"}),
        (lambda: make_mlp(apply_shared_relu, 1, torch.sigmoid), {"task": "binary", "output": "probabilities"}),
    ],
)
def test_deeplift_satisfies_completeness(create_model, options, by_prefix, x):
    explainer = fitlight.DeepLift(
        create_model(), fitlight.Background(x, measured="all"), **options, by_prefix=by_prefix
    )
    baseline = x.clone()
    baseline[:, -1] = x.mean((0, 1))
    explanation = explainer.explain(x, measured="all")
    change = (explanation.prediction - explainer.explain(baseline, measured="all").prediction)[:, -1]
    target = explanation.prediction[:, -1].argmax(1, keepdim=True)
    assert_close(explanation.scores[:, -1].sum(1), change.gather(1, target)[:, 0])


def test_deeplift_refuses_a_model_that_violates_completeness(x):
    with pytest.raises(FitlightError, match=r"deeplift's scores miss the change .* Use ig"):
        make_explainer("deeplift", model_zoo.Encoder(), x).attribute(x[:1], measured="all")


@pytest.fixture(scope="module")
def dynamask_masks():
    """Return the masks of one model at a small and a large output scale. Feature 1 shifts at step 15."""
    torch.manual_seed(0)
    x = 0.05 * torch.randn(4, 30, 3)
    x[:, 15:, 1] += 3

    def compute_mask(scale):
        background = fitlight.Background(x, measured="all")
        explainer = fitlight.Dynamask(lambda x: scale * x.square().mean(-1), background, **REGRESSION_TASK)
        return explainer.attribute(x, measured="all")

    return SimpleNamespace(small_scale=compute_mask(2**-10), large_scale=compute_mask(2**10))


def test_dynamask_is_invariant_to_the_output_scale(dynamask_masks):
    assert_close(dynamask_masks.small_scale, dynamask_masks.large_scale, 1e-3)


def test_dynamask_selects_a_sparse_mask_that_includes_the_shift(dynamask_masks):
    is_selected = dynamask_masks.large_scale > 0.5
    assert is_selected[:, 15, 1].all()
    assert is_selected.float().mean() < 0.1


def test_features_that_a_tree_ignores_score_near_0_with_many_samples():
    x = torch.randn(300, 24, 4)
    tree = Window(lambda x: torch.where(x[:, -1, :1] > 1.5, 0.6, 0.01), 1)
    generator = fitlight.fit_generator(x, measured="all", max_epochs=10)
    explainer = fitlight.FIT(tree, generator, task="binary", output="probabilities", n_samples=1000)
    scores = explainer.attribute(x[:20], measured="all")[x[:20, :, 0] > 1.5]
    assert scores[:, 1:].abs().mean() < 0.03 * scores[:, 0].mean()


class LaggedForecaster(fitlight.Forecaster):
    """A user-defined generator that forecasts half of the value `lag` steps earlier."""

    lag = 1

    def encode(self, x, measured):
        return F.pad(x, (0, 0, self.lag, 0))[:, : x.shape[1]]

    def forward(self, hidden):
        return fitlight.Gaussians.independent(0.5 * hidden, torch.ones_like(hidden))


@pytest.fixture
def sparse_series():
    return make_sparse_series(3, 7)


@pytest.fixture
def forecaster(sparse_series):
    x, measured = sparse_series
    return LaggedForecaster(fitlight.Background(x, measured=measured).statistics)


def test_custom_generator_matches_algorithm_1(sparse_series, forecaster):
    x, measured = sparse_series
    model = make_recurrent_model()
    generator = SimpleNamespace(forecaster=forecaster)
    expected, _ = run_algorithm_1(model, generator, x, measured, SERIES_LENGTHS, SINGLETON_SUBSETS)
    explainer = make_binary_fit(model, forecaster, n_samples=10)
    assert_close(explainer.attribute(x, measured=measured, lengths=SERIES_LENGTHS), expected)


def test_fit_forecast_refuses_a_generator_without_advance(sparse_series, forecaster):
    x, measured = sparse_series
    with pytest.raises(FitlightError, match="LaggedForecaster needs an `advance`"):
        fitlight.FITForecast(make_recurrent_model(), forecaster, **BINARY_TASK).attribute(x, measured=measured)


def test_generator_with_wrong_component_count_is_refused(forecaster):
    with pytest.raises(FitlightError, match=r"factor must be shaped .* got \(3, 1, 0, 4\)"):
        make_binary_fit(make_recurrent_model(), LaggedForecaster(forecaster.statistics, components=2))


def test_non_causal_generator_is_refused(forecaster):
    forecaster.lag = 0
    with pytest.raises(FitlightError, match="the generator looks ahead"):
        make_binary_fit(make_recurrent_model(), forecaster)


UNIFIED_LIGHTNING_SCRIPT = """
import pickle
import lightning, pytorch_lightning, torch, fitlight

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.GRU(3, 1, batch_first=True)

    def forward(self, x):
        return self.rnn(x.to(self.device))[0]

x, net = torch.randn(8, 6, 3), Net()
explainer = fitlight.Occlusion(net, fitlight.Background(x, measured="all"), task="binary", output="logits")
for package in (lightning, pytorch_lightning):
    writer = pickle.loads(pickle.dumps(fitlight.ScoresWriter(f"{package.__name__}.h5")))
    heatmap_logger = fitlight.HeatmapLogger(writer, count=1)
    trainer = package.Trainer(accelerator="cpu", callbacks=[writer, heatmap_logger], enable_progress_bar=False)
    module = pickle.loads(pickle.dumps(fitlight.ExplainModule(explainer)))
    batches = torch.utils.data.DataLoader(list(zip(x, x < 9)), batch_size=4)
    trainer.predict(module, batches, return_predictions=False)
    with fitlight.open_scores(writer.path) as scores:
        assert torch.allclose(torch.tensor(scores["scores"][:]), explainer.attribute(x, measured="all"), atol=1e-6)
    assert len(heatmap_logger.plotted_series) == 1
assert fitlight.ExplainModule(explainer).to("meta").model.device.type == "meta"
"""


def test_unified_lightning_modules_and_trainers_are_supported():
    process = run_python("-c", UNIFIED_LIGHTNING_SCRIPT)
    assert process.returncode == 0, process.stderr
