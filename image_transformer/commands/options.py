"""Options that several commands share, those of the other experiments included."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from image_transformer.config_file import Settings
from image_transformer.errors import require
from image_transformer.files import in_a_bucket


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # With no default, it counts both before a command's name and after it.
        self.add_argument("--traceback", action="store_true", default=argparse.SUPPRESS, help="show all of an error")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def local_path(text: str) -> Path:
    if in_a_bucket(text):
        raise argparse.ArgumentTypeError("only a run's folder can be in a bucket")
    return Path(text)


def figure_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"a figure ends in .png, .pdf or .svg, not {text}")
    return local_path(text)


def add_training_options(parser: argparse.ArgumentParser, data: str, example: str) -> None:
    add, length = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("experiment", nargs="?", metavar="EXPERIMENT.toml")
    add("--data", help=data)
    length("--steps", type=int, metavar="N")
    length("--minutes", type=float, metavar="M", help="take as many steps as fit, compilation apart")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help=f"such as {example}")


def with_flags(settings: Settings, args: argparse.Namespace, own_flags: Settings) -> Settings:
    """The settings of --set, and those that have options of their own."""
    flags = {"data.source": args.data, "train.steps": args.steps, "train.minutes": args.minutes, **own_flags}
    given = {key: value for key, value in flags.items() if value is not None}
    twice = " and ".join(sorted(settings.keys() & given.keys()))
    require(not twice, f"{twice} is given both by --set and by an option of its own. Keep one.")
    return settings | given
