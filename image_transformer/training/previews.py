"""Samples from fixed noise as training goes, for a small share of its time."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

from image_transformer import hosts
from image_transformer.files import write_whole
from image_transformer.messages import say
from image_transformer.training.monitoring import LOGGED_STEPS, MetricsWriter, RunningMeans
from image_transformer.training.weights import Weights

SHARE = 0.02  # of the time
LEAST_SECONDS = 10.0  # between two


class Preview(NamedTuple):
    sample: Callable[[Weights], bytes]  # a file's content, always from the same noise
    suffix: str
    batches: float  # about how many training steps it costs, until that has been measured
    wait: float = LEAST_SECONDS  # before the first, which compiles


class Previews:
    """Unless `every` is set, they come with rows of metrics, and no more than about a hundred in a run."""

    def __init__(self, preview: Preview, folder: Path, every: int | None, total: int, means: RunningMeans) -> None:
        self.preview, self.folder, self.every, self.total, self.means = preview, folder, every, total, means
        self.last_step, self.last_seconds, self.cost = 0, means.earlier_seconds, 0.0
        with hosts.together():
            for path in folder.iterdir() if hosts.is_first() and folder.exists() else ():
                if (found := re.fullmatch(r"step-(\d+)", path.stem)) and int(found[1]) > means.step:
                    path.unlink()  # like the rows after the checkpoint

    def is_due(self, has_row: bool) -> bool:
        step = self.means.step
        if self.every is not None:
            return self.every > 0 and step % self.every == 0
        if step == self.total and self.last_step:
            return True
        if not has_row or step < self.last_step + min(self.last_step, self.total // LOGGED_STEPS):
            return False
        cost = max(self.cost, self.preview.batches * self.means.seconds / step)
        wait = max(LEAST_SECONDS if self.last_step else self.preview.wait, cost / SHARE)
        return bool(hosts.largest(self.means.seconds >= self.last_seconds + wait))

    def take(self, weights: Weights, metrics: MetricsWriter) -> None:
        with self.means.paused():
            start, step = time.perf_counter(), self.means.step
            try:
                content = self.preview.sample(weights)
            except Exception as error:  # such as too little memory beside the optimiser's state
                say(f"Training goes on without samples, since they failed: {shorten(repr(error), 300)}")
                self.every = 0
            if hosts.largest(self.every == 0):
                self.every = 0
                return
            with hosts.together():
                if hosts.is_first():
                    self.folder.mkdir(exist_ok=True)
                    write_whole(self.folder / f"step-{step:08}{self.preview.suffix}", content)
                    if self.preview.suffix == ".png":
                        metrics.add_image(step, content)
            # Most of the first one's time is compilation.
            self.cost = (time.perf_counter() - start) / (1 if self.last_step else 10)
        self.last_step, self.last_seconds = step, self.means.seconds
