"""Argument parsing for `fit`, `predict` and `evaluate`: LightningCLI, the bundled configs and one-line errors."""

import logging
import re
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

import pytorch_lightning as pl
from jsonargparse import Namespace
from pytorch_lightning.cli import ArgsType, LightningArgumentParser, LightningCLI, SaveConfigCallback

from fitlight.core.errors import FitlightError, format_option
from fitlight.data import SeriesDataModule
from fitlight.runs.trainer import get_default_accelerator, is_rank_zero, silence_lightning

log = logging.getLogger("fitlight")
CONFIG_FLAGS = ("-c", "--config")


class Parser(LightningArgumentParser):
    """An argument parser that raises `FitlightError` instead of printing the usage and exiting."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise FitlightError(message) from ex

    def save(self, *args: Any, skip_none: bool = True, **kwargs: Any) -> None:
        """Save a config. Lightning's `SaveConfigCallback` passes `skip_none`, which jsonargparse calls `skip_unset`."""
        super().save(*args, **{"skip_unset": skip_none, **kwargs})


class Command(LightningCLI):
    """A command's arguments, parsed into `config` and instantiated as `config_init`. It creates no Trainer.

    Args:
        name: The command's name.
        description: The text for `--help`.
        add_arguments: A function that adds all of the command's options to a parser.
        args: The command-line arguments after the command's name.
    """

    def __init__(
        self, name: str, description: str | None, add_arguments: Callable[[Parser], None], args: list[str]
    ) -> None:
        silence_lightning()
        log.handlers = [logging.StreamHandler(sys.stdout)]
        log.propagate = False
        log.setLevel(logging.INFO if is_rank_zero() else logging.ERROR)
        args = [part for arg in args for part in (arg.split("=", 1) if re.match("(-c|--config)=", arg) else [arg])]
        preceding_args = ["", *args]
        self.args = [
            find_config(arg) if flag in CONFIG_FLAGS else arg for flag, arg in zip(preceding_args, args, strict=False)
        ]
        self.config_files = [arg for flag, arg in zip(preceding_args, self.args, strict=False) if flag in CONFIG_FLAGS]
        self.add_options = add_arguments
        super().__init__(
            parser_class=Parser,
            parser_kwargs={"prog": f"fitlight {name}", "description": description},
            args=self.args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add nothing: `add_shared_arguments` adds the seed option, so that standalone parsers get it too."""

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        assert isinstance(parser, Parser)
        self.add_options(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse the arguments, and set a missing seed to 0 for LightningCLI's call of `seed_everything`."""
        self.config = parser.parse_args(self.args)
        self.has_explicit_seed = self.config.seed_everything is not None
        self.config.seed_everything = self.config.seed_everything if self.has_explicit_seed else 0

    def instantiate_classes(self) -> None:
        """Reset a missing seed to None, and instantiate the config."""
        self.config.seed_everything = self.config.seed_everything if self.has_explicit_seed else None
        self.config_init = self.parser.instantiate(self.config)

    @cached_property
    def defaults(self) -> Namespace:
        """The options' default values."""
        return self.parser.get_defaults()

    def is_on_command_line(self, option: str) -> bool:
        """Return whether `option`, such as "data.split", is among the arguments, as opposed to in a config file."""
        return any(arg.replace(".init_args.", ".").partition("=")[0] == f"--{option}" for arg in self.args)

    def is_explicit(self, option: str) -> bool:
        """Return whether `option` is on the command line, or a config file gives it a value other than its default."""
        return self.is_on_command_line(option) or self.config[option] != self.defaults[option]

    def refuse_options(self, options: Iterable[str], reason: str) -> None:
        """Raise `FitlightError` for the first explicit one of `options`. `reason` completes "it has no effect"."""
        for option in filter(self.is_explicit, options):
            raise FitlightError(f"{format_option(option, self.config[option], prefix='')} has no effect {reason}")


def add_shared_arguments(parser: Parser) -> None:
    """Add the seed, `--trainer.*` and `--data.*` options to `parser`."""
    parser.add_argument(
        "--seed_everything",
        type=bool | int | None,
        help="The seed of any training, by default 0. If it is given, only runs with this seed are used or resumed.",
    )
    parser.add_lightning_class_args(pl.Trainer, "trainer")
    parser.set_defaults({"trainer.accelerator": get_default_accelerator(), "trainer.devices": 1})
    parser.add_lightning_class_args(SeriesDataModule, "data", subclass_mode=True)


def get_explicit_seed(config: Namespace) -> int | None:
    """Return the seed that the user specified, or None if there is none or seeding is disabled."""
    return None if config.seed_everything is False else config.seed_everything


def create_config_callbacks(parser: LightningArgumentParser, config: Namespace) -> list[pl.Callback]:
    """Return a list with the callback that writes `config.yaml`, or an empty list if the run has no directory."""
    has_run_directory = config.trainer.logger is not False and not config.trainer.fast_dev_run
    return [SaveConfigCallback(parser, config)] if has_run_directory else []


def find_config(name: str) -> str:
    """Return `name` if that path exists, and otherwise the path of the bundled config with that file name.

    `blackbox_state.yaml` and `generator_state.yaml` are aliases of `blackbox.yaml` and `generator.yaml`.
    """
    if Path(name).exists():
        return name
    bundled = {path.name: str(path) for path in files("fitlight.configs").iterdir() if path.name.endswith(".yaml")}
    bundled |= {f"{role}_state.yaml": bundled[f"{role}.yaml"] for role in ("blackbox", "generator")}
    if name not in bundled:
        raise FitlightError(
            f"the config {name} is neither an existing file nor a bundled config: {', '.join(sorted(bundled))}"
        )
    return bundled[name]
