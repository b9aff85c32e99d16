"""What all command lines share, those of the other experiments included: options, and how a process starts and ends."""

import argparse
import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any, NoReturn

import image_transformer as it
from image_transformer.files import cache_root, in_a_bucket
from image_transformer.messages import UserError, require
from image_transformer.settings import AnyConfig, Settings, load_plugin, parse_override

Command = Callable[[argparse.Namespace], None]
AddOption = Callable[..., Any]
ECHO_SECONDS = 10
EXPERIMENT = "a TOML file, or the name of one in the package, such as cifar10_paper"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # With no default, it counts both before a command's name and after it.
        self.add_argument("--traceback", action="store_true", default=argparse.SUPPRESS, help="show all of an error")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help="import kinds of your own")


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
    add("experiment", nargs="?", metavar="EXPERIMENT", help=EXPERIMENT)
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


def keep_compiled_programs() -> None:
    """JAX reads these when it is imported. Only the commands set them: a library should leave its host's alone."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        directory = cache_root() / "compiled"
        # An entry that a kill or a full disk cut short has no access time, and would stop JAX from adding any more.
        for entry in directory.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")


def compile_quickly() -> None:
    """On a CPU, programs then compile in half the time and run up to 4% slower. Call this before JAX starts."""
    flags, off = os.environ.get("XLA_FLAGS", ""), ("new_fusion_emitters", "loop_unrolling", "slp_vectorizer")
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_extra_options=" + ",".join(
            f"xla_cpu_disable_{x}" for x in off
        )


def collect_garbage_rarely() -> None:
    """Importing and tracing make a million lasting objects. Searching them for cycles is a third of a short command."""
    gc.set_threshold(100_000, 100)
    atexit.register(gc.freeze)


def keep_output_for_results() -> None:
    """Hosts on CPUs announce their connections on standard output. This sends all but Python's to standard error."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)


class Brief(logging.StreamHandler):
    """A line for each thing that a library logs.

    When a checkpoint or a bucket fails, dozens of threads log pages about it, so an error's echoes are passed over.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shown: dict[tuple[str, object], float] = {}  # when each kind of message last was

    def format(self, record: logging.LogRecord) -> str:
        error = f": {record.exc_info[1]!r}" if record.exc_info else ""
        return shorten(f"{record.name}: {record.getMessage()}{error}", 300)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage() if record.levelno < logging.ERROR else str(record.msg)
        kind = record.name, record.exc_info[0] if record.exc_info else text
        if record.created > self.shown.get(kind, 0) + ECHO_SECONDS:
            self.shown[kind] = record.created
            super().emit(record)


def shorten_library_output() -> Brief:
    logging.basicConfig(handlers=[brief := Brief()])
    log = logging.getLogger("python").error
    sys.unraisablehook = lambda event: log(event.err_msg or "Exception ignored", exc_info=event.exc_value)
    return brief


def carry_out(args: argparse.Namespace) -> None:
    """Run `args.command`, and turn a user's mistake into a line or two, unless asked for its traceback."""
    if "traceback" in args:
        return start(args)
    brief = shorten_library_output()
    try:
        start(args)
    except (UserError, OSError) as error:
        brief.setLevel(logging.CRITICAL)  # threads that are still failing must not bury the error's own line
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: This needs the Python module {error.name}, which is not installed.")
    except MemoryError as error:
        sys.exit(f"error: This machine's memory ran out. {error}")
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        sys.exit(130)


def start(args: argparse.Namespace) -> None:
    collect_garbage_rarely()
    if getattr(args, "brief", False):
        compile_quickly()
    if "cluster" in args and (args.cluster or (args.coordinator, args.hosts, args.host_index) != (None,) * 3):
        keep_output_for_results()
        it.join_hosts(args.coordinator, args.hosts, args.host_index)
    else:  # hosts that compile together need a cache that they share, which only the user can name
        keep_compiled_programs()
    for plugin in getattr(args, "plugin", ()):
        from image_transformer.devices import use_cores  # slow to import

        use_cores()  # before the file can start JAX
        load_plugin(plugin)
    args.command(args)


class CommandLine:
    """This is an experiment's own command line. Each method adds a function as a command, and gives `add_argument`."""

    def __init__(self, experiment: str, summary: str, modules: Sequence[str]) -> None:
        self.experiment, self.modules = experiment, modules
        self.root = Parser(prog=f"python -m experiments.{experiment}", description=summary)
        self.commands = self.root.add_subparsers(required=True, metavar="COMMAND")

    def command(self, function: Command) -> argparse.ArgumentParser:
        parser = self.commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
        parser.set_defaults(command=function)
        add_plugin_option(parser)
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
    from image_transformer.training.configs import layered  # slow to import

    settings = with_flags(dict(map(parse_override, args.set)), args, {"train.seed": args.seed, **own_flags})
    return layered(defaults, args.experiment, settings)
