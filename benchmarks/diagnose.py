"""Evidence for the differences from the paper's results.

python benchmarks/diagnose.py [DIRECTORY of fitlight reproduce]

It uses the first seed's models and the validation split. docs/results.md quotes quantity it prints.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from common import BINARY, load_models
from sklearn.metrics import average_precision_score, roc_auc_score

import fitlight
from fitlight.data import State, Switch
from fitlight.data.sources.simulated import state


def format_areas(truth, scores):
    return " / ".join(
        f"{area(truth.flatten(), scores.flatten()):.3f}" for area in (roc_auc_score, average_precision_score)
    )


def load_validation(directory, data):
    """Return the first seed's black box and generator, the validation split and its ground truth."""
    batch = data.tensors("val")
    return *load_models(directory / data.name / "seed_0", data.name), batch, batch.truth == 1


def report_signs_and_generators(directory, data):
    blackbox, generator, batch, truth = load_validation(directory, data)
    mean = fitlight.fit_generator(next(data.batches("train")).values, measured="all", kind="mean")
    print(f"\n{data.name}: AUROC / AUPRC")
    for name, distribution in (("conditional", generator), ("mean", mean)):
        explainer = fitlight.FIT(blackbox, distribution, **BINARY, reference="previous")
        result = explainer.explain(batch.values, measured="all")
        scores, true_scores = result.scores, result.scores[:, 1:][truth[:, 1:]]
        print(f"  fit, {name} generator: {format_areas(truth, scores)}; absolute: {format_areas(truth, scores.abs())}")
        negative_share, first_share = (true_scores < 0).float().mean(), truth[:, 0].sum() / truth.sum()
        print(f"    true cells that score under 0: {negative_share:.0%}; at the first step: {first_share:.0%}")
        correlation = np.corrcoef(scores.amax(-1).flatten(), result.shift.flatten())[0, 1]
        print(f"    correlation of a step's top score with its shift: {correlation:.2f}")
        was_active = batch.truth_active[:, :-1][truth[:, 1:].any(-1)].argmax(-1)
        stale_share = (scores[:, 1:][truth[:, 1:].any(-1)].argmax(-1) == was_active).float().mean()
        print(f"    at a change, the feature that was active before ranks first: {stale_share:.0%}")


def report_authors_protocol(directory, data):
    """Print results under the authors' protocol: ablate the scored feature, and take gradients of the logit."""
    blackbox, _, batch, _ = load_validation(directory, data)
    x, truth = next(data.batches("train")).values, data.get_ground_truths(batch)["authors"]
    print(f"\n{data.name}, the authors' marking: AUROC / AUPRC")
    for kind in ("mean", "carry_forward"):
        distribution = fitlight.fit_generator(x, measured="all", kind=kind)
        explainer = fitlight.FIT(blackbox, distribution, **BINARY, reference="previous")
        swapped = explainer.attribute(batch.values, measured="all", subsets=[[1, 2], [0, 2], [0, 1]])
        print(f"  fit, {kind} for the scored feature: {format_areas(truth, swapped)}")
    background = fitlight.Background(x, measured="all")
    for quantity, task, output in (("probability", "binary", "logits"), ("logit", "regression", "values")):
        scores = fitlight.IntegratedGradients(blackbox, background, task=task, output=output).attribute(
            batch.values, measured="all"
        )
        print(
            f"  ig of the {quantity}: {format_areas(truth, scores.abs())}; with its sign: {format_areas(truth, scores)}"
        )


def report_forecast_ceiling():
    """Print the horizon score without `lasting`, with State's exact filter as the generator and the black box."""
    data, rng = State(fatigue=0), np.random.default_rng(0)
    x, truth = (a.reshape(*data.shape, 3) for a in (data.cohort.values, data.cohort.truth))
    evidence = ((x - state.MEANS[0]) ** 2 - (x - state.MEANS[1]) ** 2) / 1.6  # for state 1, by feature
    z = state.MEANS[[0, 1], state.ACTIVE_FEATURE] + 0.8**0.5 * rng.standard_normal((100_000, 1))
    risks, prior, scores = (1 / (1 + np.exp(-2 * z))).mean(0), np.full((len(x), 1), 0.5), []

    def update_belief(belief, evidence):
        """Return the probability of state 1 at the next step."""
        return 0.05 + 0.9 / (1 + (1 - belief) / belief * np.exp(-evidence))

    def compute_kl(*beliefs):
        p, q = (risks[0] + belief * (risks[1] - risks[0]) for belief in beliefs)
        return p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))

    for step_evidence in evidence.transpose(1, 0, 2):
        full = update_belief(prior, step_evidence.sum(1, keepdims=True))
        scores.append(compute_kl(full, update_belief(prior, 0)) - compute_kl(full, update_belief(prior, step_evidence)))
        prior = full
    scores = np.stack(scores, 1)
    top_accuracy = (scores.argmax(-1) == truth.argmax(-1))[truth.any(-1)].mean()
    print(
        f"\nstate without fatigue, its true filter's forecast: {format_areas(truth, scores)}, which {top_accuracy:.2f}"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    directory = Path(sys.argv[1] if sys.argv[1:] else "lightning_logs/reproduce")
    for data in (State(batch_size=650), Switch(batch_size=650)):
        report_signs_and_generators(directory, data)
    report_authors_protocol(directory, data)
    report_forecast_ceiling()
