"""What the training loop watches without holding the devices up: its losses, its clock, and signals."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jax import Array

from image_transformer.errors import Diverged
from image_transformer.training.metrics import Row


def require_finite(finite: object, what: str, step: int) -> None:
    if not finite:
        raise Diverged(
            f"{what} is not finite at step {step:,}. Lower the learning rates; earlier checkpoints are untouched."
        )


class Tally:
    """The running means since the last row of metrics. Checkpoints hold it, so a resumed run writes the same rows."""

    def __init__(
        self, step: int = 0, total: float = 0.0, count: int = 0, seconds: float = 0.0, extra_loss: float = 0.0
    ) -> None:
        """`total` sums the metric, and `extra_loss` what the loss has beyond it."""
        self.step, self.total, self.extra_loss, self.count = step, total, extra_loss, count
        self.earlier_seconds = seconds
        self.unread: Array | None = None

    def start_clock(self) -> None:
        self.started = time.perf_counter() - self.earlier_seconds
        self.restart_rate()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def restart_rate(self) -> None:
        self.since = self.step, self.seconds

    def add(self, loss_and_metric: Array) -> None:
        """Reading them one step late keeps the devices busy. Never reading deadlocks XLA's CPU devices."""
        self.read()
        self.step, self.unread = self.step + 1, loss_and_metric

    def read(self) -> None:
        if self.unread is not None:
            (loss, metric), self.unread = self.unread.tolist(), None
            require_finite(math.isfinite(loss + metric), "The loss", self.step)
            self.total, self.count = self.total + metric, self.count + 1
            self.extra_loss += loss - metric

    def take_row(self, metric: str, batch_size: int) -> Row:
        """The means and the rate, after which they start afresh."""
        self.read()
        rate = (self.step - self.since[0]) * batch_size / (self.seconds - self.since[1])
        row = {f"train_{metric}": self.total / self.count, "examples_per_s": rate, "seconds": self.seconds}
        if self.extra_loss:
            row["train_loss"] = (self.total + self.extra_loss) / self.count
        self.total, self.extra_loss, self.count = 0.0, 0.0, 0
        self.restart_rate()
        return row

    def stored(self) -> dict[str, float]:
        self.read()
        sums = {"total": self.total, "extra_loss": self.extra_loss, "count": self.count}
        return {"step": self.step, **sums, "seconds": self.seconds}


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
