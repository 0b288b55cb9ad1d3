"""The other methods against their peers, in one run.

python benchmarks/methods.py [PART ...] [--series N]

The parts are occlusion (against time_interpret), literal (WinIT and DeltaSHAP against their loops), linear and monitor.
"""

import warnings

import torch
from common import (
    ICU_MEASURED_SHARE,
    MULTICLASS,
    PAPER_SHAPES,
    check_target,
    create_generator,
    create_paper_model,
    create_parser,
    exit_with_status,
    measure_best_seconds,
    measure_seconds,
)

import fitlight


def check_speedup(name, model, distribution, x, peer_seconds, target):
    explainer = fitlight.METHODS[name](model, distribution, **MULTICLASS)
    seconds = measure_best_seconds(explainer.attribute, x, measured="all")
    return check_target(
        f"{name}, {list(x.shape)}: {peer_seconds:.1f} s over {seconds:.2f} s", peer_seconds / seconds, minimum=target
    )


def benchmark_occlusion(series_count):
    """Compare FO and AFO with time_interpret's. Its FO takes one baseline a call, so ten draws are ten calls."""
    from tint.attr import TemporalAugmentedOcclusion, TemporalOcclusion, TimeForwardTunnel

    settings = {"sliding_window_shapes": (1,), "task": "binary"}
    for step_count, feature_count, hidden_size in PAPER_SHAPES:
        x, model = torch.randn(series_count, step_count, feature_count), create_paper_model(feature_count, hidden_size)
        fo = TimeForwardTunnel(TemporalOcclusion(model))
        afo = TimeForwardTunnel(TemporalAugmentedOcclusion(model, x, n_sampling=10, is_temporal=True))
        with torch.no_grad():
            fo_seconds = sum(
                measure_seconds(fo.attribute, x, baselines=baseline, **settings)
                for baseline in torch.linspace(-3, 3, 10).tolist()
            )
            afo_seconds = measure_seconds(afo.attribute, x, **settings)
        for name, peer_seconds in (("fo", fo_seconds), ("afo", afo_seconds)):
            yield check_speedup(name, model, fitlight.Background(x, measured="all"), x, peer_seconds, 100)


@torch.no_grad()
def run_deltashap_loop(model, x):
    """Evaluate all coalitions of each step and permutation as one batch of prefixes."""
    feature_count = x.shape[2]
    for step in range(1, x.shape[1]):
        for _ in range(25):
            coalitions = torch.randperm(feature_count) < torch.arange(feature_count + 1)[:, None]
            prefixes = x[:, : step + 1].repeat(feature_count + 1, 1, 1, 1)
            prefixes[:, :, step] = x[:, step].where(coalitions[:, None], x[:, step - 1])
            model(prefixes.flatten(0, 1)).softmax(-1).unflatten(0, (feature_count + 1, -1)).diff(dim=0)


@torch.no_grad()
def run_winit_loop(model, x):
    """Evaluate one batch of prefixes for each step, window and feature. Counterfactuals are zeros, which are free."""
    for step in range(x.shape[1]):
        prediction = model(x[:, : step + 1]).softmax(-1)
        for start in range(max(step - 9, 0), step + 1):
            for feature in range(x.shape[2]):
                prefix = x[:, : step + 1].clone()
                prefix[:, start:, feature] = 0
                (model(prefix).softmax(-1) - prediction).abs()


def benchmark_literal(series_count):
    step_count, feature_count, hidden_size = PAPER_SHAPES[0]
    x, model = torch.randn(series_count, step_count, feature_count), create_paper_model(feature_count, hidden_size)
    generator, background = create_generator(x), fitlight.Background(x, measured="all")
    yield check_speedup("winit", model, generator, x, measure_seconds(run_winit_loop, model, x), 30)
    yield check_speedup("deltashap", model, background, x, measure_seconds(run_deltashap_loop, model, x), 30)


def benchmark_linearity(series_count):
    """Check that time is linear in steps and horizon. `compile` is fixed, so that both sizes use one backend."""
    x, model = torch.randn(series_count, 160, 8), create_paper_model(8, 64)
    background, generator = fitlight.Background(x, measured="all"), create_generator(x)
    for name in ("deeplift", "ig", "gradshap", "lime", "fit_delayed", "fit_forecast"):
        method = fitlight.METHODS[name]
        distribution, settings = (generator, {"n_samples": 10}) if "fit" in name else (background, {})
        explainer = method(model, distribution, **MULTICLASS, **settings, compile=name == "lime" or "fit" in name)
        seconds = [
            measure_best_seconds(explainer.attribute, x[:, :steps], measured="all", repeats=2) for steps in (40, 160)
        ]
        yield check_target(f"{name}: time at 4 T over time at T", seconds[1] / seconds[0], maximum=5)
        if "fit" in name:
            seconds = [measure_seconds(explainer.attribute, x[:, :40], measured="all", horizon=h) for h in (3, 12)]
            yield check_target(f"{name}: time at horizon 12 over 3", seconds[1] / seconds[0], maximum=5)


@torch.no_grad()
def benchmark_monitor(_):
    """Compare a monitor's step with a plain step: the black box's GRU and head, and the generator's network."""
    x, model = torch.randn(20, 400, 37), create_paper_model(37, 150)
    generator = create_generator(x)
    forecaster: fitlight.Forecaster = generator.forecaster
    all_measured = torch.ones(1, 37, dtype=torch.bool)

    @torch.inference_mode()
    def run_plain_steps():
        state, summary = None, forecaster.encode(x[:1, :1], all_measured[None])[:, 0]
        for step in x[0].split(1):
            hidden, state = model.rnn(step[None], state)
            model.head(hidden[0]).softmax(-1)
            forecaster(summary := forecaster.advance(summary, step, all_measured, step[:, :0]))

    def measure_updates(measured_share):
        monitor = fitlight.Monitor(fitlight.FIT(model, generator, **MULTICLASS))
        measured = torch.rand(400, 37) < measured_share
        return [measure_seconds(monitor.update, step, measured=mask) for step, mask in zip(x[0], measured, strict=True)]

    plain_ms = 1e3 * measure_best_seconds(run_plain_steps) / 400
    for share in (1, ICU_MEASURED_SHARE):
        update_ms = 1e3 * torch.tensor(min((measure_updates(share) for _ in range(3)), key=sum))
        label = f"monitor, {share:.0%} measured: {update_ms.mean():.2f} ms over a plain step's {plain_ms:.2f} ms"
        yield check_target(label, update_ms.mean() / plain_ms, maximum=5)
    yield check_target(
        "its last 100 steps over its first", update_ms[-100:].median() / update_ms[:100].median(), maximum=1.25
    )


if __name__ == "__main__":
    parts = {
        "occlusion": benchmark_occlusion,
        "literal": benchmark_literal,
        "linear": benchmark_linearity,
        "monitor": benchmark_monitor,
    }
    parser = create_parser(__doc__, parts)
    parser.add_argument("--series", type=int, default=200)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    exit_with_status(is_met for part in args.parts for is_met in parts[part](args.series))
