"""Faithfulness, completeness and cost of `Why` on the mortality GRU of Challenge 2012.

python benchmarks/why.py DIRECTORY [--series N] [--repeats N] [--keep DIRECTORY]
"""

import copy

import torch
from captum.attr import IntegratedGradients
from common import (
    BINARY,
    check_target,
    create_parser,
    exit_with_status,
    load_physionet2012,
    measure_best_seconds,
    open_work_directory,
    predict_physionet2012,
    resolve_path,
)
from torch import nn

import fitlight
from fitlight.core.background import BackgroundSample

INTERVAL_HOURS = 12


class RiskIncreases:
    """The `count` largest increases in risk over `INTERVAL_HOURS` in a batch, at most one for each stay."""

    def __init__(self, model, batch, count):
        with torch.no_grad():
            risk = model(batch.values, batch.measured)[..., 0].sigmoid()
        sizes, starts = (risk[:, INTERVAL_HOURS:] - risk[:, :-INTERVAL_HOURS]).max(1)
        self.sizes, rows = sizes.topk(count)
        self.model = model
        self.x = batch.values[rows]
        self.measured = batch.measured[rows]
        self.start = starts[rows]
        self.end = self.start + INTERVAL_HOURS
        steps = torch.arange(self.x.shape[1])
        self.in_interval = ((steps > self.start[:, None]) & (steps <= self.end[:, None]))[..., None]
        self.baseline = self.x[torch.arange(count), self.start, None].where(self.in_interval, self.x)

    def explain_with(self, why, rows=slice(None)):
        return why.explain(self.x[rows], measured=self.measured[rows], start=self.start[rows], end=self.end[rows])

    def compute_risk_drop(self, feature_mask):
        """Return each stay's risk drop if the features in `feature_mask`, [stay, feature], keep their start values."""
        ablated = compute_risk(self.model, self.baseline.where(feature_mask[:, None], self.x), self.measured, self.end)
        return compute_risk(self.model, self.x, self.measured, self.end) - ablated


@torch.no_grad()
def compute_risk(model, x, measured, steps):
    return model(x, measured)[torch.arange(len(x)), steps, 0].sigmoid()


def check_faithfulness(increases, generator, background):
    """Compare the share of each increase that the ablation of each method's top features removes."""
    model, x, measured = increases.model, increases.x, increases.measured
    fit = fitlight.FIT(model, generator, **BINARY, n_samples=10).explain(x, measured=measured)
    scores = {
        "FIT's scores": fit.scores,
        "FIT's directions": fit.direction[..., 0],
        "DeltaSHAP": fitlight.DeltaSHAP(model, background, **BINARY).explain(x, measured=measured).scores,
        "Why": increases.explain_with(fitlight.Why(model, background, **BINARY)).value[..., 0],
    }
    orders = {
        name: (score * increases.in_interval).sum(1).argsort(1, descending=True) for name, score in scores.items()
    }
    one_hot = torch.eye(x.shape[2], dtype=torch.bool)
    greedy = torch.zeros_like(measured[:, 0])
    for count in (1, 2, 3):
        greedy |= one_hot[torch.stack([increases.compute_risk_drop(greedy | mask) for mask in one_hot], 1).argmax(1)]
        masks = {name: one_hot[order[:, :count]].any(1) for name, order in orders.items()} | {"greedy search": greedy}
        shares = {
            name: float((increases.compute_risk_drop(mask) / increases.sizes).mean()) for name, mask in masks.items()
        }
        print(f"share removed by the top {count}:", ", ".join(f"{name} {share:.3f}" for name, share in shares.items()))
    yield check_target(
        "removed by Why's top three, over greedy search", shares["Why"] / shares["greedy search"], minimum=0.97
    )


def check_completeness(increases, background: BackgroundSample):
    """Check the attributions' sum with scaled input and head weights, and with the first feature disconnected."""
    is_dynamic = torch.tensor([not feature.context for feature in increases.model.schema.features])
    baseline_mask = background.usual_rate.where(increases.in_interval & is_dynamic, increases.measured)
    for scale in (1, 3, 10):
        model = copy.deepcopy(increases.model)
        with torch.no_grad():
            model.body.weight_ih_l0 *= scale
            model.head[-1].weight *= scale
            model.body.weight_ih_l0[:, :: increases.x.shape[2]] = 0
        start_risk = compute_risk(model, increases.x, increases.measured, increases.start)
        end_risk = compute_risk(model, increases.x, increases.measured, increases.end)
        baseline_risk = compute_risk(model, increases.baseline, baseline_mask, increases.end)
        parts = increases.explain_with(fitlight.Why(model, background, **BINARY))
        explained = (parts.value + parts.measuring).sum((1, 2, 3))
        errors = torch.cat([explained - (end_risk - baseline_risk), parts.rest[:, 0] - (baseline_risk - start_risk)])
        yield check_target(f"largest completeness error, weights × {scale}", float(errors.abs().max()), maximum=1e-5)
        disconnected = parts.value[:, :, 0].abs().max() + parts.measuring[:, :, 0].abs().max()
        yield check_target("largest attribution of the disconnected feature", float(disconnected), maximum=0)


def create_smooth_model(model, background: BackgroundSample):
    """Return the GRU with the baseline mask folded into its bias and a smooth head, where `Why` and Captum agree."""
    feature_count = len(background.usual_rate)
    weights = model.body.state_dict()
    value_weights, mask_weights = weights["weight_ih_l0"].split(feature_count, 1)
    weights |= {
        "weight_ih_l0": value_weights,
        "bias_ih_l0": weights["bias_ih_l0"] + mask_weights @ background.usual_rate,
    }
    gru = nn.GRU(feature_count, model.body.hidden_size, batch_first=True)
    gru.load_state_dict(weights)
    return fitlight.Recurrent(gru, nn.Sequential(model.head[0], nn.Softplus(), model.head[-1])).eval()


def compare_with_captum(name, model, compute_last_risk, increases, background: BackgroundSample, repeats):
    """Compare the value attributions with Captum's on each stay's prefix. Errors are against its 1,000 points.

    Intervals in which a discrete feature changes are excluded, because `Why` does not integrate over those.
    """
    is_discrete = torch.tensor([bool(levels) for levels in background.statistics.levels])
    smooth_rows = (increases.x == increases.baseline)[..., is_discrete].flatten(1).all(1).nonzero()[:, 0]

    def run_captum(rows, point_count):
        attributions = torch.zeros(len(rows), increases.x.shape[2])
        for end in increases.end[rows].unique().tolist():
            has_end = increases.end[rows] == end
            prefix = rows[has_end], slice(end + 1)
            parts = IntegratedGradients(compute_last_risk).attribute(
                increases.x[prefix],
                increases.baseline[prefix],
                additional_forward_args=increases.measured[prefix],
                n_steps=point_count,
                internal_batch_size=500,
            )
            attributions[has_end] = parts.sum(1).float()
        return attributions

    error_rows = smooth_rows[:40]
    reference = run_captum(error_rows, 1000)
    with torch.no_grad():
        prefixes = [(row, slice(int(increases.end[row]) + 1)) for row in error_rows]
        end_risk, baseline_risk = (
            torch.cat([compute_last_risk(x[prefix][None], increases.measured[prefix][None]) for prefix in prefixes])
            for x in (increases.x, increases.baseline)
        )

    def format_errors(attributions):
        feature_error = (attributions - reference).abs().sum() / reference.abs().sum()
        completeness_error = (attributions.sum(1) - end_risk + baseline_risk).abs().max()
        return f"completeness error up to {completeness_error:.1e}, feature error {feature_error:.3%}"

    jobs = {"one interval a call": smooth_rows[:20].split(1), f"{len(smooth_rows)} intervals a call": [smooth_rows]}
    peer_seconds = {
        label: measure_best_seconds(lambda job=job: [run_captum(rows, 50) for rows in job], repeats=repeats)
        for label, job in jobs.items()
    }
    print(f"{name}. Captum, 50 points: {format_errors(run_captum(error_rows, 50))}")
    for tolerance in (fitlight.Why.tolerance, 0.0002):
        why = fitlight.Why(model, background, tolerance=tolerance, **BINARY)
        print(
            f"Why, tolerance {tolerance}: {format_errors(increases.explain_with(why, error_rows).value.sum(1)[..., 0])}"
        )
        for label, job in jobs.items():
            seconds = measure_best_seconds(
                lambda job=job, why=why: [increases.explain_with(why, rows) for rows in job], repeats=repeats
            )
            yield check_target(f"speedup over Captum, {label}", peer_seconds[label] / seconds, minimum=10)


def benchmark_why(directory, args):
    model, generator, data = load_physionet2012(directory, args.root)
    for name, options in (("with Why", []), ("without Why", ["--why=false"])):
        seconds = min(predict_physionet2012(directory, args.root, *options).seconds for _ in range(args.repeats))
        print(f"predict with trained models, {name}: {seconds:.1f} s")
    background = data.get_background(model.trained_on)
    increases = RiskIncreases(model, data.tensors(args.split), args.series)
    yield from check_faithfulness(increases, generator, background)
    yield from check_completeness(increases, background)
    smooth = create_smooth_model(model, background)
    shared = increases, background, args.repeats
    yield from compare_with_captum("The smooth GRU", smooth, lambda x, _: smooth(x)[:, 0].sigmoid(), *shared)
    yield from compare_with_captum("The mortality GRU", model, lambda *x: model(*x)[:, -1, 0].sigmoid(), *shared)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("root", type=resolve_path, help="The directory of Challenge 2012.")
    parser.add_argument("--split", default="test")
    parser.add_argument("--series", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=2, help="Each time is the best of this many runs.")
    parser.add_argument("--keep", type=resolve_path, help="Work in this directory, and reuse its models.")
    args = parser.parse_args()
    with open_work_directory(args.keep) as directory:
        exit_with_status(benchmark_why(directory, args))
