"""The cost of padding on Challenge 2019: ragged batches against the same steps in stays of equal length.

python benchmarks/padding.py --root DIRECTORY [--series N]
"""

from dataclasses import replace

import numpy as np
from common import BINARY, check_target, create_parser, exit_with_status, measure_best_seconds

import fitlight
from fitlight.data import PhysioNet2019
from fitlight.data.module import InMemoryDataModule


def measure_tasks(cohort):
    """Return the seconds for training each model and for explaining, by task."""
    data = InMemoryDataModule(cohort)
    blackbox, generator = fitlight.BlackBox.for_data(data), fitlight.Generator.for_data(data)

    def train_epoch(model):
        model.log = lambda *args, **kwargs: None
        for batch in data.batches("all"):
            model.training_step(batch).backward()

    def explain_batches(explainer):
        for batch in data.batches("all"):
            explainer.attribute(batch.values, measured=batch.measured, lengths=batch.lengths)

    return {
        "training the black box": measure_best_seconds(train_epoch, blackbox),
        "training the generator": measure_best_seconds(train_epoch, generator),
        "explaining": measure_best_seconds(explain_batches, fitlight.FIT(blackbox, generator, **BINARY), repeats=2),
    }


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--root", default="data/physionet2019")
    parser.add_argument("--series", type=int, default=1000, help="A multiple of the batch size, which is 100.")
    args = parser.parse_args()
    cohort = PhysioNet2019(args.root, cache=None).cohort
    lengths = cohort.lengths[: args.series]
    step_count = lengths.sum()
    ragged = replace(
        cohort,
        ids=cohort.ids[: args.series],
        lengths=lengths,
        values=cohort.values[:step_count],
        labels=cohort.labels[:step_count],
    )
    even = replace(ragged, lengths=np.array([len(part) for part in np.array_split(np.arange(step_count), args.series)]))
    print(f"padded batches hold {lengths.reshape(-1, 100).max(1).sum() * 100 / step_count:.1f} times the real steps")
    even_seconds = measure_tasks(even)
    exit_with_status(
        check_target(f"{task}, ragged over even", seconds / even_seconds[task], maximum=2)
        for task, seconds in measure_tasks(ragged).items()
    )
