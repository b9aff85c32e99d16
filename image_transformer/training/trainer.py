"""The training loop: steps, measurements and checkpoints."""

import math
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from image_transformer import devices, hosts
from image_transformer.messages import counted, progress, say
from image_transformer.training import monitoring
from image_transformer.training.batches import Batch, Batches, Examples, in_batches
from image_transformer.training.checkpoints import CheckpointWriter, Notes, checksum, prove_storage
from image_transformer.training.folder import PROGRESS, TRIAL, RunFolder
from image_transformer.training.monitoring import (
    Callback,
    EarlyStop,
    Row,
    RowSchedule,
    RunningMeans,
    named,
    require_finite,
)
from image_transformer.training.optimizers import decay_start, schedule
from image_transformer.training.previews import Preview, Previews
from image_transformer.training.step import abstract_state, initial_state, loss_and_metrics, scored_item, step_that_fits
from image_transformer.training.weights import (
    State,
    Weights,
    count_parameters,
    describe,
    on_devices,
    precision_of,
    split,
)

LEAST_SECONDS_SAVED = 30  # by an early stop
LESS_MEMORY = (
    "A higher train.accumulation, model.rematerialise = true and train.shard_state = true all save memory and leave "
    "the result as it is. Otherwise, make the model or its examples smaller."
)


class Plan(NamedTuple):
    steps: int
    step_seconds: float
    seconds: float  # of all the steps and validations


class Job(NamedTuple):
    """A job is all that training needs. Making one leaves the run's folder as it is."""

    config: Any  # with [train] and [optimizer] tables
    model: nnx.Module  # with a `loss(batch, key)` or a `loss_and_metrics`
    training: Examples
    validation: Examples
    metric: str  # the name under which the model's metric is logged
    metadata: Mapping[str, Any] = {}  # for run.json; a run resumes only with the same
    trained_on: np.ndarray = np.empty(0, np.uint64)  # the hash of every example that the weights will have seen
    files: Mapping[str, bytes] = {}  # to store in the folder
    check_epochs: bool = False  # a run of many epochs is validated at their ends too, so its best point is not missed
    operations: float = 0  # the FLOPs of training on one example, from which its utilisation follows
    preview: Preview | None = None

    def fit(self, folder: RunFolder, profile: bool = False, callback: Callback | None = None) -> None:
        """Train in the folder, or resume there. `callback` is given each row of metrics."""
        with folder.claim(self.config, dict(self.metadata), self.trained_on, self.files):
            trainer = Trainer(self)
            if profile:
                trainer.trace(folder.path / "tensorboard")
            trainer.fit(folder, callback)


class Trainer:
    def __init__(self, job: Job) -> None:
        config, optimizer, model, training = job.config.train, job.config.optimizer, job.model, job.training
        self.validation, self.config, self.optimizer, self.metric = job.validation, config, optimizer, job.metric
        self.epoch, self.check_epochs = len(training) / config.batch_size, job.check_epochs or config.stop_early
        self.unit, (graph, weights) = job.metric.replace("_per_", "/"), split(model)
        self.initial_state = partial(initial_state, jax.device_get(weights), config, optimizer)
        self.abstract_state = abstract_state(weights, config, optimizer)
        self.batches = Batches(training, config.batch_size, config.seed)
        self.job, self.graph = job, graph
        self.scores = on_devices(graph, validation_metrics)

    @cached_property
    def fitted(self) -> tuple[Any, int]:
        """The step, and its number of microbatches. Finding them may compile, which a finished run is spared."""
        weights, batches = self.abstract_state["weights"], self.batches.of_each_shape()
        return step_that_fits(self.graph, weights, self.config, self.optimizer, batches)

    def step(self, state: State, batch: Batch, number: int, total: int) -> tuple[State, Any]:
        return self.fitted[0](state, batch, number, total)

    @property
    def microbatch_size(self) -> int:
        """The examples in a microbatch, over all devices together."""
        return -(-self.config.batch_size // self.fitted[1])

    @devices.if_memory_runs_out(LESS_MEMORY)
    def fit(self, folder: RunFolder, callback: Callback | None = None) -> None:
        """Train to the end of the schedule or an early stop, from the folder's last checkpoint if it has one."""
        done = hosts.from_first(max(folder.checkpoints.steps(), default=-1) + 1) - 1
        if hosts.from_first(folder.finished):
            notes = folder.checkpoints.notes(done)
            finished = f"{folder.path} has finished its {counted(done, 'step')}. A larger --steps continues it."
            say(notes.get("stopped", finished))
            return
        prove_storage(folder.absolute_path / TRIAL, self.initial_state())
        compile_seconds = self.compile()
        if done >= 0:
            say(f"Resuming from step {done:,}.")
            state = folder.checkpoints.restore(done, self.abstract_state)
            self.loop(folder, state, folder.checkpoints.notes(done), folder.record["steps"], callback)
            return
        total = self.config.steps or self.plan().steps
        with hosts.together():
            if hosts.is_first():
                planned = {"steps": total, "devices": devices.describe(), "compile_seconds": round(compile_seconds, 1)}
                size = {"parameters": count_parameters(self.job.model), "flops_per_example": 1.0 * self.job.operations}
                folder.write_record(folder.record | planned | {key: value for key, value in size.items() if value})
        self.loop(folder, self.initial_state(), {}, total, callback)

    def validation_steps(self, total: int) -> set[int]:
        even = monitoring.evenly_spaced(count := self.config.validations, total)
        return even | monitoring.by_epochs(self.epoch, total / count, total) if self.check_epochs else even

    def loop(self, folder: RunFolder, state: State, notes: Notes, total: int, callback: Callback | None) -> None:
        """`notes` are those of the checkpoint that it resumes from, if any."""
        config, validated, fine_tuning = self.config, self.validation_steps(total), "init_from" in folder.record
        logged = RowSchedule(validated, config.validations, total, config.log_every or notes.get("log_every"))
        means, early = RunningMeans(**notes.get("running_means", {})), EarlyStop(**notes.get("early_stop", {}))
        best, preview = folder.best_score, self.job.preview
        previews = preview and Previews(preview, folder.path / PROGRESS, config.sample_every, total, means)
        peak_rate = self.job.operations and devices.matmul_rate(precision_of(self.job.model))
        with (
            monitoring.stop_requests() as stop,
            closing(CheckpointWriter(folder.checkpoints.directory, state)) as checkpoints,
            closing(monitoring.MetricsWriter(folder.path, means.step if notes else -1, callback)) as metrics,
            progress("Training", total, "step", initial=means.step) as bar,
        ):

            def save(score: float | None, **more: Any) -> None:
                notes = {"running_means": means.stored(), "early_stop": asdict(early), "log_every": logged.every}
                require_finite(all_finite(state), "A weight or its optimiser's state", means.step)
                with hosts.together():
                    metrics.flush()
                kept = {"kept": True} if self.is_kept(means.step, total) else {}
                checkpoints.save(means.step, state, notes | kept | more, score)

            means.start_clock()
            if fine_tuning and not notes:  # the starting weights are a candidate for the best
                first = self.checked_scores(state, 0)
                early.add(0, best := first["metric"])
                with hosts.together():
                    metrics.add(0, named("validation", self.metric, first) | {"seconds": 0})
                save(best)
                means.restart_rate()
            logged.set_pace(means)
            last_save, reason = time.perf_counter(), ""
            for step in range(means.step + 1, total + 1):
                # Hosts differ in their signals and clocks, but must stop and save at the same step.
                overdue = time.perf_counter() - last_save > 60 * config.checkpoint_minutes
                asked = hosts.largest([stop.is_set() or metrics.failure is not None, overdue])
                state, values = self.step(state, self.batches(step - 1), step - 1, total)
                means.add(values)
                (stopping, saving), score = np.asarray(asked), None
                bar.update()

                if step in monitoring.ROUND_NUMBERS:
                    logged.set_pace(means)
                if has_row := step in logged:
                    row = self.take_row(means, total, peak_rate)
                    mean, rate = row[f"train_{self.metric}"], row["examples_per_s"]
                    if step in validated:
                        row |= named("validation", self.metric, scores := self.checked_scores(state, step))
                        early.add(step, score := scores["metric"], mean)
                        saving, best = saving or score <= best, min(score, best)
                        if early.is_due(step) and self.may_stop(step, total, fine_tuning):
                            reason = self.reason_to_stop(early, step, mean, score)
                        means.restart_rate()
                    with hosts.together():
                        metrics.add(step, row)
                    bar.set_postfix_str(f"{rate:,.1f}/s, {mean:.3f} {self.unit}", refresh=False)
                if reason:
                    save(score, stopped=reason)
                elif saving or stopping or step == total or self.is_kept(step, total):
                    save(score)
                    last_save = time.perf_counter()
                if stopping or reason:
                    break
                if previews and previews.is_due(has_row):
                    previews.take(state[scored_item(self.optimizer)], metrics)
        if reason:
            say(reason)
        with hosts.together():
            if metrics.failure:
                metrics.failure.add_note(f"The callback raised this. The run is saved at step {means.step:,}.")
                raise metrics.failure
        if hosts.largest(stop.is_set()):  # also a signal that came during the last step
            raise KeyboardInterrupt(f"Stopped and saved at step {means.step:,}. The same command resumes.")
        if fine_tuning and early.best_step == 0:
            say("No step improved on the starting weights, so those are the run's best checkpoint.")

    def take_row(self, means: RunningMeans, total: int, peak_rate: float) -> Row:
        row = means.take_row(self.metric, self.config.batch_size)
        row["learning_rate"] = self.optimizer.learning_rate * float(schedule(self.optimizer, means.step - 1, total, np))
        return row | ({"utilisation": row["examples_per_s"] * self.job.operations / peak_rate} if peak_rate else {})

    def is_kept(self, step: int, total: int) -> bool:
        """A longer run would go on from the start of the decay."""
        every = self.config.keep_every
        return step == decay_start(self.optimizer, total) or bool(every and step % every == 0)

    def may_stop(self, step: int, total: int, fine_tuning: bool) -> bool:
        """From scratch, steps that were asked for by number are all taken, and so is a short rest of the minutes."""
        config = self.config
        worthwhile = not config.steps and 60 * config.minutes * (1 - step / total) > LEAST_SECONDS_SAVED
        usual = self.check_epochs and (fine_tuning or worthwhile)
        return step < total and bool(usual if config.stop_early is None else config.stop_early)

    def reason_to_stop(self, early: EarlyStop, step: int, training: float, validation: float) -> str:
        return (
            f"Stopped early at step {step:,}, after {step / self.epoch:,.0f} epochs, since the model is overfitting: "
            f"training is at {training:.3f} {self.unit}, but validation has risen from {early.best:.3f} at step "
            f"{early.best_step:,}, whose checkpoint is the best, to {validation:.3f}.\n"
            "More data helps most. A run with train.stop_early = false goes on regardless."
        )

    def checked_scores(self, state: State, step: int) -> Row:
        scores = self.validate(state)
        require_finite(math.isfinite(scores["metric"]), "The validation loss", step)
        return scores

    def validate(self, state: State, limit: float = math.inf) -> Row:
        scores = partial(self.scores, state[scored_item(self.optimizer)])
        count = int(min(len(self.validation), limit))
        batches = in_batches(scores, self.validation.__getitem__, count, self.microbatch_size)
        return jax.tree.map(lambda *each: float(np.concatenate(each).mean(dtype=np.float64)), *batches)

    # What follows works on states that are thrown away.

    def compile(self) -> float:
        """Do once all that the loop does, so that no later timing includes compilation."""
        say(describe(self.job.model))
        start = time.perf_counter()
        if (microbatches := self.fitted[1]) > 1:
            say(f"Each device takes its share of a batch in {microbatches} microbatches, with the same result.")
        state = self.initial_state()
        for batch in self.batches.of_each_shape():
            state, _ = jax.block_until_ready(self.step(state, batch, 0, 1))
        self.validate(state, self.microbatch_size)
        jax.block_until_ready([all_finite(state), *map(checksum, state.values())])
        say(f"Compiled in {(seconds := time.perf_counter() - start):.0f} s.")
        return seconds

    def time_steps(self, count: int) -> float:
        """The seconds of each step. The first third is not counted, since early steps are slowed by claiming memory."""
        state, waiting = jax.block_until_ready(self.initial_state()), None
        for number in range(count):
            if number == count // 3:
                jax.block_until_ready(state)
                start = time.perf_counter()
            state, started = self.step(state, self.batches(number), number, count)
            jax.block_until_ready(waiting)
            waiting = started
        jax.block_until_ready(state)
        return float(hosts.largest((time.perf_counter() - start) / (count - count // 3)))

    def seconds_per_step(self, seconds: float) -> float:
        """Steps are timed for about this long, or one is if that is longer."""
        if (first := self.time_steps(1)) > seconds:
            return first
        rough = self.time_steps(3)
        return self.time_steps(int(seconds / rough)) if seconds > 3 * rough else rough

    def seconds_per_validation(self) -> float:
        state, count = jax.block_until_ready(self.initial_state()), min(len(self.validation), 16 * self.microbatch_size)
        start = time.perf_counter()
        self.validate(state, count)
        return float(hosts.largest(time.perf_counter() - start)) * len(self.validation) / count

    def plan(self, steps: int | None = None) -> Plan:
        """The plan for these steps, or for as many as fit the minutes. Steps get at least half of the time."""
        budget = 60 * self.config.minutes
        each, validation = self.seconds_per_step(min(budget / 30, 10)), self.seconds_per_validation()
        if not steps:
            validating = len(self.validation_steps(math.ceil(budget / each))) * validation
            steps = max(1, int(max(budget - validating, budget / 2) / each))
            say(f"{self.config.minutes:g} minutes hold {counted(steps, 'step')}.")
        return Plan(steps, each, steps * each + len(self.validation_steps(steps)) * validation)

    def trace(self, directory: Path) -> None:
        self.time_steps(1)
        with jax.profiler.trace(directory, create_perfetto_trace=True):
            self.time_steps(5)
        say(f"Traced five steps into {directory / 'plugins/profile'}.")


def validation_metrics(model: nnx.Module, batch: Batch) -> dict[str, jax.Array]:
    return {name: values for name, values in loss_and_metrics(model, batch).items() if name != "loss"}


@jax.jit
def all_finite(tree: Weights) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()
