"""The commands' time from an empty directory, and the quality of their results.

python benchmarks/end_to_end.py state [--seeds N]
python benchmarks/end_to_end.py physionet2012 --root DIRECTORY [--keep DIRECTORY]
"""

import numpy as np
import torch
from common import (
    BINARY,
    check_target,
    create_parser,
    exit_with_status,
    load_models,
    load_physionet2012,
    open_work_directory,
    predict_physionet2012,
    resolve_path,
    run_command,
)
from draws import compute_error_ratios
from sklearn.metrics import average_precision_score, roc_auc_score

import fitlight
from fitlight.cli.report import compute_blackbox_metrics
from fitlight.data import State


def check_sampling_error(blackbox, generator, data, series_count, reference):
    """Check the error of ten draws on the first `series_count` test series."""
    torch.manual_seed(0)
    batch = data.tensors("test")
    explainer = fitlight.FIT(blackbox, generator, **BINARY, reference=reference)
    ratios = compute_error_ratios(
        explainer, batch.values[:series_count], batch.measured[:series_count], [1, 2, 4, 10, None]
    )
    return check_target("error ratio", ratios[10], maximum=0.5)


def benchmark_state(directory, args):
    """Run `fit` and `predict` for each seed, which has its own simulation, models and draws."""
    seconds, areas = [], []
    for seed in range(args.seeds):
        seed_directory, seed_options = directory / str(seed), ["--seed_everything", seed, "--data.seed", seed]
        fit = run_command(seed_directory, "fit", "--config=generator.yaml", *seed_options)
        options = ["--config=fit_state.yaml", "--model.seed", seed, "--output=scores.h5"]
        seconds.append(fit.seconds + run_command(seed_directory, "predict", *options, *seed_options).seconds)
        with fitlight.open_scores(seed_directory / "scores.h5") as result:
            scores, truth = (result[name][:].flatten() for name in ("scores", "truth"))
        areas.append([metric(truth, scores) for metric in (roc_auc_score, average_precision_score)])
    print("AUROC and AUPRC by seed:", np.round(areas, 3).tolist(), "seconds:", np.round(seconds).tolist())
    yield check_target("seconds for fit and predict, slowest seed", max(seconds), maximum=120)
    yield check_target("mean AUROC", np.mean(areas, 0)[0], minimum=0.80)
    yield check_target("mean AUPRC", np.mean(areas, 0)[1], minimum=0.18)
    yield check_sampling_error(*load_models(directory / "0", "state"), State(), 30, "previous")


def benchmark_physionet2012(directory, args):
    run = predict_physionet2012(directory, args.root)
    print(*run.find_matches(".*AUROC.*"), *run.find_matches(".*NLL.*"), sep="\n")
    yield check_target("seconds from raw files to figures", run.seconds, maximum=360)
    with fitlight.open_scores(directory / "scores.h5") as result:
        yield check_target(
            "test AUROC at the last hour", float(compute_blackbox_metrics(result)["auroc"]), minimum=0.83
        )
        nonzero_count = np.count_nonzero(result["scores"][:][np.isnan(result["values"])])
        yield check_target("unmeasured cells with a nonzero score", nonzero_count, maximum=0)
    yield check_sampling_error(*load_physionet2012(directory, args.root), 20, "expected")


if __name__ == "__main__":
    benchmarks = {"state": benchmark_state, "physionet2012": benchmark_physionet2012}
    parser = create_parser(__doc__)
    parser.add_argument("data", choices=benchmarks)
    parser.add_argument("--root", type=resolve_path, default="data/physionet2012")
    parser.add_argument("--seeds", type=int, default=3, help="The number of seeds for State.")
    parser.add_argument("--keep", type=resolve_path, help="Work in this empty directory, and keep it.")
    args = parser.parse_args()
    with open_work_directory(args.keep) as directory:
        if any(directory.iterdir()):
            parser.error(f"--keep must be empty, because the time includes training, got {directory}")
        exit_with_status(benchmarks[args.data](directory, args))
