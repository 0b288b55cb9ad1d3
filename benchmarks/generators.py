"""The validation NLL of each kind of generator.

python benchmarks/generators.py --root DIRECTORY [--epochs N]
"""

from common import create_parser, open_work_directory, resolve_path, run_command

STATE_VARIANTS = {
    "mixture": [],
    "latent": ["--model.kind=latent", "--model.components=8"],
    "one Gaussian": ["--model.components=1"],
}
CHALLENGE_VARIANTS = {"mixture": [], "latent": ["--model.kind=latent"], "mixture of rank 12": ["--model.rank=12"]}
PLATEAU_OPTIONS = [
    "--model.optimizer=adamw",
    "--model.schedule=plateau",
    "--model.learning_rate=0.005",
    "--data.batch_size=50",
]
"""Options that train every kind to convergence, because the shipped schedule is tuned to the default kind."""

if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--root", type=resolve_path, default="data/physionet2012")
    parser.add_argument("--epochs", type=int, default=15, help="The number of epochs on Challenge 2012.")
    args = parser.parse_args()
    challenge = [
        "generator_physionet2012.yaml",
        "--data.root",
        args.root,
        *PLATEAU_OPTIONS,
        "--trainer.max_epochs",
        args.epochs,
    ]
    with open_work_directory() as directory:
        for config, variants in ((["generator.yaml"], STATE_VARIANTS), (challenge, CHALLENGE_VARIANTS)):
            for name, options in variants.items():
                run = run_command(directory, "fit", "--config", *config, *options)
                print(f"==> {config[0]}, {name}", *run.find_matches(".*NLL.*"), sep="\n", flush=True)
