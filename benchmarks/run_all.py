"""Run the benchmarks of docs/performance.md in order of importance, with one log each.

python benchmarks/run_all.py DATA_DIRECTORY OUTPUT_DIRECTORY [NAME ...] [--reduced]

DATA_DIRECTORY holds physionet2012, physionet2019, mimic-iii-demo, mimic-iv-demo, meds-demo and yaib, unpacked.
A NAME also selects the benchmarks that start with it and an underscore, so `loading` selects four.
The run continues after a failure or a missed target, and then exits with status 1.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BENCHMARKS = {
    "speed": ("speed.py", "--series 50"),
    # This one must be the first to use {models}: it times the training, and the next two reuse its models.
    "physionet2012_pipeline": ("end_to_end.py physionet2012 --root {data}/physionet2012 --keep {models}", ""),
    "physionet2012_models": ("physionet2012.py --root {data}/physionet2012 --keep {models}", "--series 100"),
    "why": ("why.py {data}/physionet2012 --keep {models}", "--repeats 1"),
    "sampling_error": ("sampling_error.py", ""),
    "any_model": ("any_model.py", "--series 8"),
    "everything": ("everything.py --data {data}", ""),
    "methods": ("methods.py --series 50", "--series 20"),
    "state": ("end_to_end.py state", "--seeds 1"),
    "scale": ("scale.py", "--series 4000 --repeats 1"),
    "guards": ("guards.py {data}", ""),
    "memory": ("memory.py", ""),
    "padding": ("padding.py --root {data}/physionet2019", ""),
    "loading_table": ("loading.py table", ""),
    "loading_large": ("loading.py large", "--rows 200000"),
    "loading_meds": ("loading.py meds --root {data}/meds-demo", "--events 20000000"),
    "loading_mimic": ("loading.py mimic --root {data}/mimic-iii-demo", "--copies 20"),
    "yaib": ("yaib.py {data}/yaib", "--models sepsis_GRU sepsis_TCN sepsis_Transformer"),
    "generators": ("generators.py --root {data}/physionet2012", "--epochs 3"),
}
"""Each benchmark's command line, and the options that `--reduced` appends."""


def run_benchmark(script, arguments, log_path):
    """Run `script`, write its command line, output and duration to `log_path`, and return whether it succeeded."""
    with log_path.open("w") as log:
        print("$", shlex.join([script, *arguments]), file=log, flush=True)
        start = time.perf_counter()
        command = [sys.executable, "-u", Path(__file__).with_name(script), *arguments]
        status = subprocess.call(command, stdout=log, stderr=subprocess.STDOUT)
        summary = f"duration: {time.perf_counter() - start:.0f} s, exit status: {status}"
        print(summary, file=log)
    print(f"{log_path.stem}: {summary}, missed targets: {log_path.read_text().count(' MISSED')}", flush=True)
    return status == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("names", nargs="*", choices=[*BENCHMARKS, "physionet2012", "loading"])
    parser.add_argument("--reduced", action="store_true", help="Use smaller inputs, whose figures are not comparable.")
    args = parser.parse_intermixed_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    successes = []
    with tempfile.TemporaryDirectory() as model_directory:
        for name, (template, reduced_options) in BENCHMARKS.items():
            if not args.names or name in args.names or name.partition("_")[0] in args.names:
                words = template.split() + (reduced_options.split() if args.reduced else [])
                script, *arguments = (
                    word.format(data=args.data_directory.resolve(), models=model_directory) for word in words
                )
                successes.append(run_benchmark(script, arguments, args.output_directory / f"{name}.log"))
    sys.exit(not all(successes))
