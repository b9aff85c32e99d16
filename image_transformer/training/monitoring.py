"""What is watched as a run trains: running means, metrics files, validation steps, early stopping and signals."""

import io
import json
import math
import signal
import threading
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from jax import Array
from PIL import Image

from image_transformer import hosts
from image_transformer.files import naming, write_whole
from image_transformer.messages import Diverged, UserError, require

Row = dict[str, float]
Callback = Callable[[Row], object]
GRADIENT_NORM = "gradient_norm"  # before clipping


def read_metrics(folder: Path) -> list[Row]:
    path = folder / "metrics.jsonl"
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
        require(all(isinstance(row, dict) and "step" in row for row in rows), "a row has no step")
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Mend the line, or move the file away.") from error
    return rows


def has_tensorboard() -> bool:
    try:
        import_module("tensorboardX")  # slow to import, and only training uses it
    except ImportError:
        return False
    return True


class MetricsWriter:
    """Only the first host writes, and calls any callback."""

    def __init__(self, folder: Path, step: int, callback: Callback | None = None) -> None:
        """Rows after `step`, where training resumes, are dropped: they are about to be measured again."""
        self.path, self.events, self.callback = folder / "metrics.jsonl", None, callback
        self.failure: Exception | None = None  # of the callback, to be raised once the run is saved
        rows = read_metrics(folder) if hosts.is_first() else []
        self.lines = [json.dumps(row) + "\n" for row in rows if row["step"] <= step]
        self.flush()
        if hosts.is_first() and has_tensorboard():
            from tensorboardX.event_file_writer import EventsWriter

            (folder / "tensorboard").mkdir(exist_ok=True)
            # Unlike the usual writer, this one has no thread, in which a full disk's error would get lost.
            self.events = EventsWriter(str(folder / "tensorboard" / "events"))
            self.write_event(step=step + 1, session_log={"status": "START"})  # TensorBoard drops later rows too

    def add(self, step: int, row: Row) -> None:
        self.lines.append(json.dumps({"step": step, **row}) + "\n")
        if time.perf_counter() >= self.next_flush:
            self.flush()
        self.write_event(step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in row.items()]})
        if self.callback and hosts.is_first() and not self.failure:
            try:
                self.callback({"step": step, **row})
            except Exception as error:
                self.failure = error

    def add_image(self, step: int, png: bytes) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        image = {"encoded_image_string": png, "height": height, "width": width, "colorspace": 3}
        self.write_event(step=step, summary={"value": [{"tag": "samples", "image": image}]})

    def write_event(self, **fields: object) -> None:
        if self.events:
            from tensorboardX.proto.event_pb2 import Event

            with naming(self.path.parent / "tensorboard"):
                self.events.write_event(Event(wall_time=time.time(), **fields))
                self.events.flush()

    def flush(self) -> None:
        """Replacing the file leaves no half line, and works in buckets. Rows in a rush are written together."""
        start = time.perf_counter()
        if hosts.is_first():
            write_whole(self.path, "".join(self.lines))
        self.next_flush = start + 100 * (time.perf_counter() - start)

    def close(self) -> None:
        with suppress(OSError):  # each event was flushed, as were the rows of the last checkpoint
            if self.events:
                self.events.close()
            self.flush()


def require_finite(finite: object, what: str, step: int) -> None:
    if not finite:
        raise Diverged(
            f"{what} is not finite at step {step:,}. Lower the learning rates; earlier checkpoints are untouched."
        )


class RunningMeans:
    """The means since the last row of metrics. Checkpoints hold them, so a resumed run writes the same rows."""

    def __init__(self, step: int = 0, sums: Row | None = None, count: int = 0, seconds: float = 0.0) -> None:
        self.step, self.count, self.earlier_seconds = step, count, seconds
        self.sums: dict[str, float] = defaultdict(float, sums or {})
        self.unread: dict[str, Array] = {}

    def start_clock(self) -> None:
        self.started = time.perf_counter() - self.earlier_seconds
        self.restart_rate()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The block's time is not counted as training."""
        self.read()
        start = time.perf_counter()
        yield
        self.started += time.perf_counter() - start

    def restart_rate(self) -> None:
        self.since = self.step, self.seconds

    def add(self, values: dict[str, Array]) -> None:
        """Reading a step's values one step late keeps the devices busy. Never reading deadlocks XLA's CPU devices."""
        self.read()
        self.step, self.unread = self.step + 1, values

    def read(self) -> None:
        values, self.unread = {name: value.item() for name, value in self.unread.items()}, {}
        if values:
            require_finite(math.isfinite(values["loss"] + values["metric"]), "The loss", self.step)
            self.sums |= {name: self.sums[name] + value for name, value in values.items()}
            self.count += 1

    def take_row(self, metric: str, batch_size: int) -> Row:
        """The means and the rate, after which they start afresh."""
        self.read()
        means = {name: total / self.count for name, total in self.sums.items()}
        if means["loss"] == means["metric"]:
            del means["loss"]
        norm = means.pop(GRADIENT_NORM, math.nan)
        rate = (self.step - self.since[0]) * batch_size / (self.seconds - self.since[1])
        self.sums, self.count = defaultdict(float), 0
        self.restart_rate()
        row = named("train", metric, means) | ({GRADIENT_NORM: norm} if math.isfinite(norm) else {})
        return row | {"examples_per_s": rate, "seconds": self.seconds}

    def stored(self) -> dict[str, Any]:
        self.read()
        return {"step": self.step, "sums": dict(self.sums), "count": self.count, "seconds": self.seconds}


def named(split: str, metric: str, means: Row) -> Row:
    """The means under their keys in metrics.jsonl, with the main metric first."""
    return {f"{split}_{metric if name == 'metric' else name}": means[name] for name in ("metric", *sorted(means))}


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, so that the loop can save first. Only the main thread gets signals."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


LOGGED_STEPS = 100
LONGEST_GAP, SHORTEST_GAP, TIMED = 30, 10, 5  # seconds: between even rows, between those that replace them, and to tell
ROUND_NUMBERS = [digit * 10**power for power in range(10) for digit in (1, 2, 5)]
FEWEST_STEPS_APART = 5
GROWTH = 0.2  # checks by epochs lie at least this share of the steps so far apart, so a long run has few
MARGIN, PATIENCE = 0.005, 4  # a run stops after this many scores in a row that are this share worse than its best


def evenly_spaced(count: int, last: int) -> set[int]:
    return {-(-last * n // count) for n in range(1, count + 1)}


def by_epochs(epoch: float, interval: float, last: int) -> set[int]:
    """Steps at the ends of epochs, for as long as they lie closer than the even validations' `interval`."""
    steps, step = set[int](), 0.0
    while (gap := epoch * math.ceil(max(GROWTH * step, FEWEST_STEPS_APART) / epoch)) < interval and step + gap < last:
        steps.add(round(step := step + gap))
    return steps


class RowSchedule:
    """The steps that get a row: the validated ones, and about a hundred others, or one in `every` if that is set.

    Checkpoints hold `every`, so a resumed run writes the same rows. None is so near a validation that a mean is noise.
    """

    def __init__(self, validated: set[int], validations: int, last: int, every: int | None) -> None:
        count = validations * math.ceil(LOGGED_STEPS / validations)
        self.validated, self.every = validated, every
        self.even, self.gap = evenly_spaced(count, last), last / count
        self.all_checks, self.epoch_checks = sorted(validated), sorted(validated - self.even)

    def __contains__(self, step: int) -> bool:
        planned = step % self.every == 0 if self.every else step in self.even
        checks, reach = self.all_checks if self.every else self.epoch_checks, (self.every or self.gap) / 2
        place = bisect_right(checks, step - reach)
        return step in self.validated or (planned and all(check >= step + reach for check in checks[place : place + 1]))

    def set_pace(self, means: RunningMeans) -> None:
        """Where the even rows would be long in coming, a round number of steps takes their place."""
        if not self.every and means.step:
            means.read()
            each = (seconds := float(hosts.largest(means.seconds))) / means.step
            if seconds > TIMED and each * self.gap > LONGEST_GAP:
                self.every = next(count for count in ROUND_NUMBERS if count * each >= SHORTEST_GAP)


@dataclass
class EarlyStop:
    """Early stopping's state. Checkpoints hold it, so a resumed run stops at the same step."""

    best: float | None = None
    best_step: int = 0
    strikes: int = 0

    def add(self, step: int, validation: float, training: float = math.inf) -> None:
        """A score that is worse for another reason, such as a high learning rate, may yet recover."""
        if self.best is None or validation <= self.best:
            self.best, self.best_step = validation, step
        overfits = validation > (1 + MARGIN) * self.best and training < self.best
        self.strikes = self.strikes + 1 if overfits else 0

    def is_due(self, step: int) -> bool:
        """A stop also waits to give the run as long again as its best took."""
        return self.strikes >= PATIENCE and step >= 2 * self.best_step
