"""YAIB's four published models, explained on its eICU cohorts, with one config column.

python benchmarks/yaib.py DIRECTORY
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from common import check_target, create_parser, exit_with_status, open_work_directory, resolve_path, run_command

import fitlight
from fitlight.cli.report import compute_blackbox_metrics

STATIC_FEATURES = ["age", "sex", "height", "weight"]
NETWORK_CONFIG = {"adapter": "yaib_models.call_network", "task": "binary", "output": "logits"}
TREES_CONFIG = {
    "adapter": "yaib_models.call_trees",
    "task": "binary",
    "output": "probabilities",
    "numpy": True,
    "window": 1,
}
MODELS = {
    "sepsis_GRU": ("GRUNet", 0.714),
    "sepsis_TCN": ("TemporalConvNet", 0.700),
    "sepsis_Transformer": ("Transformer", 0.666),
    "mortality24_LightGBM": ("LightGBM", 0.812),
}
"""Each model's class, and its AUROC on the cohort when it is run without fitlight."""


def create_data_config(directory):
    """Return a cohort's data config. YAIB publishes no scalers, so they are fitted to the cohort."""
    dynamic, static = (pd.read_parquet(directory / f"{name}.parquet") for name in ("dyn", "sta"))
    columns = {**dynamic.drop(columns=["stay_id", "time"]), **static[STATIC_FEATURES]}
    moments = [(0, 1) if name == "sex" else (column.mean(), column.std()) for name, column in columns.items()]
    mean, scale = np.nan_to_num(np.array(moments, float)).T
    features = ["sex=Male" if name == "sex" else name for name in columns]
    preparation = {"features": features, "mean": mean.tolist(), "scale": np.where(scale, scale, 1).tolist()}
    return {
        "class_path": "YAIB",
        "init_args": {"root": str(directory), "preparation": preparation | {"fill": "forward"}},
    }


def benchmark_models(work_directory, root, names):
    shutil.copy(Path(__file__).with_name("yaib_models.py"), work_directory)
    for name in names:
        class_name, expected = MODELS[name]
        cohort = name.partition("_")[0]
        config = {"data": create_data_config(root / "cohorts" / cohort)}
        if class_name == "LightGBM":
            config["own"] = {**TREES_CONFIG, "arguments": {"model_file": str(root / f"models/miiv_{name}.txt")}}
        else:
            config |= {"own": dict(NETWORK_CONFIG), "blackbox": str(root / f"models/miiv_{name}.torch")}
        config["own"]["class_path"] = f"yaib_models.{class_name}"
        (work_directory / f"{name}.yaml").write_text(yaml.safe_dump(config, default_flow_style=None))
        run = run_command(
            work_directory, "predict", "--config", f"{name}.yaml", "--train", "--output", f"{name}.h5", "--overwrite"
        )
        print(name, *run.find_matches(r"^(?:path|explained|warning) .*"), sep="\n")
        with fitlight.open_scores(work_directory / f"{name}.h5") as result:
            auroc = float(compute_blackbox_metrics(result)["auroc"])
        yield check_target(
            f"AUROC {auroc:.3f}, in {run.seconds:.0f} s; its distance from {expected}",
            abs(auroc - expected),
            maximum=0.0015,
        )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("root", type=resolve_path, help="The directory with YAIB's `cohorts` and `models`.")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--keep", type=resolve_path, help="Run in this directory, and keep it.")
    args = parser.parse_args()
    with open_work_directory(args.keep) as directory:
        exit_with_status(benchmark_models(directory, args.root, args.models))
