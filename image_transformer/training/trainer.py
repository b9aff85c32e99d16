"""The training loop: steps, measurements and checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean

import jax
import numpy as np
from flax import nnx

from image_transformer import devices
from image_transformer.config import OptimizerConfig, TrainConfig
from image_transformer.errors import require
from image_transformer.messages import progress, say
from image_transformer.training import checkpoints
from image_transformer.training.batches import Batches, Examples
from image_transformer.training.folder import RunFolder
from image_transformer.training.metrics import MetricsWriter
from image_transformer.training.step import State, Weights, initial_state, make_step, scored_item, split

LOGGED_STEPS = 100  # about how many rows a run's metrics have
DIVERGED = "is not finite at step {}. Lower the learning rates; earlier checkpoints are untouched."


class Trainer:
    """Trains any model whose `loss(batch, key)` gives each example's `metric`."""

    def __init__(
        self,
        model: nnx.Module,
        training: Examples,
        validation: Examples,
        config: TrainConfig,
        optimizer: OptimizerConfig,
        metric: str,
    ) -> None:
        self.validation, self.config, self.optimizer, self.metric = validation, config, optimizer, metric
        graph, weights = split(model)
        self.initial_weights = devices.replicate(weights)
        self.batches = Batches(training, config.batch_size, config.seed)
        self.step = make_step(graph, config, optimizer)
        self.losses = jax.jit(lambda weights, batch: nnx.merge(graph, weights).loss(batch))

    def fit(self, folder: RunFolder) -> None:
        """Train to the end of the schedule, from the folder's last checkpoint if it has one."""
        done = checkpoints.latest_step(folder.checkpoints) or 0
        if done and done == folder.record["steps"]:
            say(f"{folder.path} has finished its {done:,} steps.")
            return
        self.compile()
        state = initial_state(self.initial_weights, self.optimizer)
        if done:
            say(f"Resuming from step {done:,}.")
            state = {name: checkpoints.restore(folder.checkpoints, done, name, state[name]) for name in state}
        else:
            folder.write_record(folder.record | {"steps": self.config.steps or self.steps_that_fit()})
        self.loop(folder, state, done, folder.record["steps"])

    def loop(self, folder: RunFolder, state: State, done: int, total: int) -> None:
        config = self.config
        validated = evenly_spaced(config.validations, total)
        logged = evenly_spaced(config.validations * math.ceil(LOGGED_STEPS / config.validations), total)
        with (
            stop_requests() as stop,
            checkpoints.writer(folder.checkpoints) as manager,
            closing(MetricsWriter(folder.path, done)) as metrics,
            progress("Training", total, "step", initial=done) as bar,
        ):
            last_save = last_row = time.perf_counter()
            started, losses = last_row - metrics.seconds, []
            for step in range(done + 1, total + 1):
                state, loss = self.step(state, self.batches(step - 1), step - 1, total)
                losses.append(loss)
                # Reading one step late keeps the devices busy. Never reading deadlocks XLA's CPU devices.
                if len(losses) > 1:
                    require(math.isfinite(losses[-2]), "The loss " + DIVERGED.format(step - 1))
                bar.update()

                stopping = stop.is_set()
                if step in logged:
                    require(math.isfinite(loss), "The loss " + DIVERGED.format(step))
                    mean, now = fmean(map(float, losses)), time.perf_counter()
                    rate = len(losses) * config.batch_size / (now - last_row)
                    row = {f"train_{self.metric}": mean, "images_per_s": rate, "seconds": now - started}
                    if step in validated:
                        row[f"validation_{self.metric}"] = self.validate(state[scored_item(self.optimizer)])
                    metrics.write(step, row)
                    bar.set_postfix_str(f"{rate:,.1f} images/s, {mean:.3f} {self.unit}", refresh=False)
                    last_row, losses = time.perf_counter(), []
                if stopping or step == total or time.perf_counter() - last_save > 60 * config.checkpoint_minutes:
                    finite = all(np.isfinite(x).all() for x in jax.tree.leaves(state["weights"]))
                    require(finite, "A weight " + DIVERGED.format(step))
                    checkpoints.save(manager, step, state)
                    last_save = time.perf_counter()
                if stopping:
                    raise KeyboardInterrupt(f"Stopped and saved at step {step:,}. The same command resumes.")

    @property
    def unit(self) -> str:
        return self.metric.replace("_per_", "/")

    def compile(self) -> None:
        """Take one step on a state that is thrown away, so that no later timing includes compilation."""
        start = time.perf_counter()
        self.seconds_per_step(0, at_least=1)
        self.validate(self.initial_weights, self.config.batch_size)
        say(f"Compiled in {time.perf_counter() - start:.0f} s.")

    def validate(self, weights: Weights, limit: float = math.inf) -> float:
        losses = devices.in_batches(
            lambda indices: self.losses(weights, devices.shard(self.validation[indices])),
            int(min(len(self.validation), limit)),
            self.config.batch_size,
        )
        return float(np.concatenate(list(losses)).mean(dtype=np.float64))

    def seconds_per_step(self, seconds: float, at_least: int = 3) -> float:
        """Take steps for about this long, as the loop does, on a state that is thrown away.

        The first third is not counted, since early steps are slowed by claiming memory.
        """
        state = jax.block_until_ready(initial_state(self.initial_weights, self.optimizer))
        state, waiting = self.step(state, self.batches(0), 0, 1)
        ends = [time.perf_counter()]
        while len(ends) < at_least or ends[-1] - ends[0] < seconds:
            state, started = self.step(state, self.batches(len(ends)), len(ends), len(ends) + 1)
            waiting.block_until_ready()
            waiting = started
            ends.append(time.perf_counter())
        waiting.block_until_ready()
        return float(np.diff([*ends, time.perf_counter()])[len(ends) // 3 :].mean())

    def trace(self, directory: Path) -> None:
        self.seconds_per_step(0, at_least=1)
        with jax.profiler.trace(directory, create_perfetto_trace=True):
            self.seconds_per_step(0, at_least=5)
        say(f"Traced five steps into {directory / 'plugins/profile'}.")

    def steps_that_fit(self) -> int:
        """However slow validation is, training gets half the time."""
        budget = 60 * self.config.minutes
        step_seconds = self.seconds_per_step(min(budget / 30, 10))
        start = time.perf_counter()
        self.validate(self.initial_weights)
        validating = self.config.validations * (time.perf_counter() - start)
        steps = max(1, int(max(budget - validating, budget / 2) / step_seconds))
        say(f"{steps:,} steps fit into {self.config.minutes:g} minutes.")
        return steps


def evenly_spaced(count: int, last: int) -> set[int]:
    return {-(-last * n // count) for n in range(1, count + 1)}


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
