"""Check the package on this machine's accelerator, and measure what the docs owe to one, the most valuable first.

    python -m benchmarks.accelerator --data CIFAR --out DIR [--minutes M]

The same command goes on where DIR/report.json ends. On a CPU it rehearses every check at a tiny size.
This process leaves the device alone: each check has one of its own, so that a crash loses no other.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import IO, NamedTuple

from benchmarks.report import Row, doc_rows
from image_transformer.commands.command_line import Parser, carry_out
from image_transformer.files import write_whole
from image_transformer.messages import UserError, require, say, show

CHECKOUT = Path(__file__).parent.parent
GRACE_SECONDS = 15  # for a stopped run to save
PATIENCE = 10  # a check that takes this many times its seconds has hung, or five times more without bfloat16


class Check(NamedTuple):
    name: str  # a function of checks.py, and after a colon any argument
    seconds: int  # a guess for an H100; for a resumable check, the least that is worth starting with
    needs: str = ""  # a library that the package does not require

    @property
    def file_name(self) -> str:
        return self.name.replace(":", "-")

    @property
    def resumable(self) -> bool:
        return self.name.startswith(("record", "cascade", "ingredients"))


FAMILIES = ["paper", "paper_2d", "paper_upscale_1d", "paper_upscale_2d", "paper_dmol", "paper_classes"]
FAMILIES += ["fast_classes", "fast_upscale", "fast+float32", "fast+relative"]
RECORDS = ["small_classes", "fast+8min", "fast_classes", "fast_upscale"]
LATER_RECORDS = [
    Check("cascade:cifar10_cascade_gpu", 120),
    *(Check(f"record:cifar10_{name}", 120) for name in RECORDS),
    Check("ingredients:cifar10_fast", 120),
    *(Check(f"record:cifar10_{name}", 120) for name in ("paper", "augmented")),
]
DEVICE = Check("device", 30)
CHECKS = [
    Check("kernels", 60),
    Check("causality", 60),
    Check("prove", 60),
    Check("record:cifar10_fast", 400),
    Check("peer", 200, "torch"),
    Check("speed:cifar10_paper", 150),
    Check("speed:cifar10_fast", 150),
    Check("family:quickstart", 60),
    *(Check(f"family:cifar10_{name}", 120) for name in FAMILIES),
    Check("other:music", 40, "mido"),
    Check("other:translation", 40, "sentencepiece"),
    Check("other:molecules", 30, "rdkit"),
    *LATER_RECORDS,
]


class Report:
    """The rows of report.json, which is written again after each check."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path, self.writing = folder, folder / "report.json", Lock()
        try:
            stored = json.loads(self.path.read_bytes()) if self.path.exists() else []
            self.rows: dict[str, Row] = {row["check"]: row for row in stored}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} is not a report of this command. Name another --out.") from error

    def write(self) -> None:
        with self.writing:
            known = self.rows.copy()
            rows = [known[check.name] for check in (DEVICE, *CHECKS) if check.name in known]
            write_whole(self.path, json.dumps(rows, indent=2) + "\n")
            write_whole(self.folder / "report.md", doc_rows(rows))

    def add(self, row: Row) -> None:
        self.rows[row["check"]] = row
        self.write()
        outcome = "ok" if row["ok"] else f"FAILED: {row.get('error', 'its figures are in the report')}"
        say(f"{row['check']:36} {row['check_seconds']:5.0f} s  {outcome}")


def run(check: Check, args: argparse.Namespace, deadline: float, device: Row) -> Row | None:
    """The check's row, or nothing if the deadline came first."""
    start, log = time.monotonic(), args.out / "logs" / f"{check.file_name}.log"
    command = [sys.executable, "-m", "benchmarks.checks", check.name, "--data", args.data]
    command += ["--out", args.out / "runs" / check.file_name, "--peer-python", args.peer_python or sys.executable]
    command += ["--rehearsal"] * device.get("rehearsal", False)
    patience = PATIENCE * check.seconds * (5 if device.get("precision") == "float32" else 1)
    left, hung = deadline - start - GRACE_SECONDS, math.inf if check.resumable else patience
    with TemporaryDirectory() as empty, log.open("w") as errors:
        # Checks share their compiled programs, except where that would flatter a compilation's time.
        timed = check.name.startswith(("record", "cascade", "speed")) and not device["rehearsal"]
        settings = {"JAX_COMPILATION_CACHE_DIR": empty if timed else str(args.out / "compiled")}
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, (str(CHECKOUT), os.environ.get("PYTHONPATH"))))
        with started(command, errors, os.environ | settings) as process:
            try:
                printed = process.communicate(timeout=min(left, hung))[0]
            except subprocess.TimeoutExpired:
                printed = None
    if printed is None:
        if left < hung:
            return None
        figures = {"ok": False, "error": f"it was stopped after {hung:.0f} s. See {log}."}
    elif process.returncode:
        last_words = (log.read_text(errors="replace").strip() or "nothing").splitlines()[-1][:300]
        figures = {"ok": False, "error": f"exit status {process.returncode}: {last_words} See {log}."}
    else:
        unfit: list[str] = []  # JSON has no NaN, so each becomes null
        figures = json.loads(printed.splitlines()[-1], parse_constant=unfit.append)
        figures |= {"ok": False, "error": f"a figure is {unfit[0]}."} if unfit else {}
    return {"check": check.name, **figures, "check_seconds": round(time.monotonic() - start, 1)}


@contextmanager
def started(command: list, errors: IO[str], environment: dict[str, str]) -> Iterator[subprocess.Popen]:
    """Afterwards, neither the process nor any child of it is left to hold the device."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment, process_group=0)
    try:
        yield process
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.communicate(timeout=GRACE_SECONDS)


def wanted(args: argparse.Namespace) -> list[Check]:
    def is_named(check: Check, name: str) -> bool:
        return name in (check.name, check.name.partition(":")[0])

    for name in args.only:
        known = any(is_named(check, name) for check in (DEVICE, *CHECKS))
        require(known, f"There is no check {name!r}. They are: {', '.join(check.name for check in CHECKS)}.")
    chosen = [check for check in CHECKS if not args.only or any(is_named(check, name) for name in args.only)]
    elsewhere = {"torch"} if args.peer_python else set()
    lacking = [check for check in chosen if check.needs and check.needs not in elsewhere and not find_spec(check.needs)]
    for check in lacking:
        say(f"{check.name} is left out, since it needs {check.needs}.")
    return [check for check in chosen if check not in lacking]


def check_all(args: argparse.Namespace) -> None:
    require(1 <= args.minutes < 10**6, f"--minutes must be from 1 to a million, not {args.minutes:g}.")
    deadline, checks, report = time.monotonic() + 60 * args.minutes, wanted(args), Report(args.out)
    (args.out / "logs").mkdir(parents=True, exist_ok=True)

    device = run(DEVICE, args, deadline, {}) or {"error": "the minutes ran out."}
    require("device" in device, f"No check can run: {device.get('error')}")
    before = report.rows.get(DEVICE.name, device)["device"]
    require(before == device["device"], f"{report.path} is of {before}, not {device['device']}. Name another --out.")
    rehearsal = device["rehearsal"]
    say(f"On {device['device']}." + " This is a rehearsal at a tiny size, whose figures mean nothing." * rehearsal)
    report.add(device)

    def attempt(check: Check) -> None:
        if deadline - time.monotonic() - GRACE_SECONDS > (1 if rehearsal else check.seconds):
            if report.rows.pop(check.name, None):  # what failed starts afresh, or it would score the same weights
                shutil.rmtree(args.out / "runs" / check.file_name, ignore_errors=True)
                report.write()
            if row := run(check, args, deadline, device):
                report.add(row)

    # What failed before waits for the other short checks, but not for the later records, which may take every minute.
    due = [check for check in checks if not report.rows.get(check.name, {"ok": False})["ok"]]
    due.sort(key=lambda check: 1 if check.name in report.rows else 2 * (check in LATER_RECORDS))
    if rehearsal:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            list(pool.map(attempt, due))
    else:
        for check in due:
            attempt(check)

    show((args.out / "report.md").read_text(encoding="utf-8"))
    if left := [check.name for check in checks if check.name not in report.rows]:
        say(f"Left for the same command to go on with: {', '.join(left)}.")
    failures = [name for name, row in report.rows.items() if not row["ok"]]
    require(not failures, f"These checks failed: {', '.join(failures)}. See {report.path}.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m benchmarks.accelerator", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", required=True, metavar="CIFAR", help="CIFAR-10, in any form that train takes")
    add("--out", type=Path, required=True, metavar="DIR", help="for the report, and the checks' logs and runs")
    add("--minutes", type=float, default=30, metavar="M", help="to stop within (default: 30)")
    add("--only", nargs="+", default=[], metavar="CHECK", help="such as kernels, family or record:cifar10_fast")
    add("--peer-python", metavar="PYTHON", help="one that has PyTorch, if this one does not")
    parser.set_defaults(command=check_all)
    carry_out(parser.parse_args(arguments))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running check is stopped too
    main()
