"""How a command's process starts and ends."""

import argparse
import logging
import os
import sys
from textwrap import shorten

import image_transformer as it
from image_transformer.errors import UserError
from image_transformer.files import cache_root

ECHO_SECONDS = 10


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


def shorten_library_output() -> None:
    logging.basicConfig(handlers=[Brief()])
    sys.unraisablehook = lambda event: logging.getLogger("python").error(
        event.err_msg or "Exception ignored", exc_info=event.exc_value
    )


def carry_out(args: argparse.Namespace) -> None:
    """Run `args.command`, and turn a user's mistake into a line or two, unless asked for its traceback."""
    if "traceback" in args:
        return start(args)
    shorten_library_output()
    try:
        start(args)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: This needs the Python module {error.name}, which is not installed.")
    except MemoryError as error:
        sys.exit(f"error: This machine's memory ran out. {error}")
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        sys.exit(130)


def start(args: argparse.Namespace) -> None:
    if "cluster" in args and (args.cluster or (args.coordinator, args.hosts, args.host_index) != (None,) * 3):
        keep_output_for_results()
        it.join_hosts(args.coordinator, args.hosts, args.host_index)
    else:  # hosts that compile together need a cache that they share, which only the user can name
        keep_compiled_programs()
    args.command(args)
