"""The options that the music, translation and molecule experiments have in common."""

import argparse
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from image_transformer.commands.options import Parser, add_training_options, with_flags
from image_transformer.commands.process import carry_out
from image_transformer.config_file import AnyConfig, Settings, layered, parse_override

Command = Callable[[argparse.Namespace], None]
AddOption = Callable[..., Any]


class CommandLine:
    """Each method adds a command, named and described as its function is, and gives a way to add options to it."""

    def __init__(self, experiment: str, summary: str, modules: Sequence[str]) -> None:
        self.experiment, self.modules = experiment, modules
        self.root = Parser(prog=f"python -m experiments.{experiment}", description=summary)
        self.commands = self.root.add_subparsers(required=True, metavar="COMMAND")

    def command(self, function: Command) -> argparse.ArgumentParser:
        parser = self.commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        parser.set_defaults(command=function)
        return parser

    def training(self, function: Command, data: str) -> AddOption:
        parser = self.command(function)
        add_training_options(parser, data, "model.layers=6")
        parser.add_argument("--out", required=True, metavar="FOLDER")
        parser.add_argument("--seed", type=int, metavar="N")
        return parser.add_argument

    def on_a_run(self, function: Command) -> AddOption:
        add = self.command(function).add_argument
        add("run", metavar="RUN")
        return add

    def evaluating(self, function: Command, split: str) -> AddOption:
        add = self.on_a_run(function)
        add("--data", help="(default: the run's own)")
        add("--split", default=split, help=f"(default: {split})")
        add("--json", action="store_true", help="print one JSON object")
        return add

    def run(self, arguments: Sequence[str] | None) -> None:
        args = self.root.parse_args(arguments)
        if not all(map(find_spec, self.modules)):
            self.root.exit(1, f'error: This experiment needs its extra: pip install ".[{self.experiment}]".\n')
        carry_out(args)


def config_from(args: argparse.Namespace, defaults: AnyConfig, own_flags: Settings) -> AnyConfig:
    settings = with_flags(dict(map(parse_override, args.set)), args, {"train.seed": args.seed, **own_flags})
    return layered(defaults, args.experiment, settings)
