"""What the training loop watches without holding the devices up: its losses, its clock, and signals."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jax import Array

from image_transformer.errors import Diverged


def require_finite(finite: object, what: str, step: int) -> None:
    if not finite:
        raise Diverged(
            f"{what} is not finite at step {step:,}. Lower the learning rates; earlier checkpoints are untouched."
        )


class Tally:
    """The losses since the last row of metrics. Checkpoints hold it, so a resumed run writes the same rows."""

    def __init__(self, step: int = 0, total: float = 0.0, count: int = 0, seconds: float = 0.0) -> None:
        self.step, self.total, self.count, self.earlier_seconds = step, total, count, seconds
        self.unread: Array | None = None

    def start_clock(self) -> None:
        self.started = time.perf_counter() - self.earlier_seconds
        self.restart_rate()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def restart_rate(self) -> None:
        self.since = self.step, self.seconds

    def add(self, loss: Array) -> None:
        """Reading a loss one step late keeps the devices busy. Never reading deadlocks XLA's CPU devices."""
        self.read()
        self.step, self.unread = self.step + 1, loss

    def read(self) -> None:
        if self.unread is not None:
            loss, self.unread = float(self.unread), None
            require_finite(math.isfinite(loss), "The loss", self.step)
            self.total, self.count = self.total + loss, self.count + 1

    def take_mean(self) -> tuple[float, float]:
        """The mean loss and the steps per second, after which both start afresh."""
        self.read()
        result = self.total / self.count, (self.step - self.since[0]) / (self.seconds - self.since[1])
        self.total, self.count = 0.0, 0
        self.restart_rate()
        return result

    def stored(self) -> dict[str, float]:
        self.read()
        return {"step": self.step, "total": self.total, "count": self.count, "seconds": self.seconds}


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
