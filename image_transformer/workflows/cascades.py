"""Training a cascade: each stage is an experiment of its own, in a subfolder of the cascade's."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast, overload

import jax
import numpy as np

from image_transformer import devices, hosts
from image_transformer.cascade import (
    Cascade,
    attempts,
    folder_in_use,
    load,
    read_settings,
    stage_folder,
    stage_folders,
    write_config,
)
from image_transformer.config import CascadeConfig, Config, read_config
from image_transformer.messages import require, say
from image_transformer.model.image_model import ImageModel
from image_transformer.run import Run, folder_of
from image_transformer.training.folder import RunFolder, new_record
from image_transformer.training.monitoring import Callback, Row
from image_transformer.training.trainer import Job
from image_transformer.workflows.experiment import Forecast, forecast, portable_name, set_up, train_run
from image_transformer.workflows.report import report

Parent = str | Path | None
FIRST_PREVIEW_SECONDS = 240  # a stage's own sampler is compiled for nothing else


def train_cascade(
    config: CascadeConfig,
    out: str | Path,
    init_from: Parent,
    profile: bool,
    kind: type[ImageModel],
    only: int | None,
    callback: Callback | None,
) -> Cascade | Run:
    root = RunFolder(out)
    due = due_stages(config, root, init_from, only)
    if has_begun(root) and read_settings(root) != [stage.settings for stage in config.stages]:
        say(f"{out} keeps the temperatures and the guidance in {root.config_file}.")
    for number, folder, parent in due:
        say(f"\nStage {number} of {len(config.stages)}, in {folder.path}")
        job, validation = set_up(config.stages[number - 1].config, folder, parent, kind)
        require_fit(job, config, root)
        folder.require_usable(job.config, dict(job.metadata))
        with hosts.together():
            if hosts.is_first():
                enrol(job, config, root, replan=only is None and bool(folder.longer_length(job.config)))
        job = job._replace(preview=job.preview and job.preview._replace(wait=FIRST_PREVIEW_SECONDS))
        job.fit(folder, profile, callback and partial(with_stage, callback, number))
        jax.clear_caches()  # or every stage's compiled programs would stay in memory
    if waiting := [str(n) for n, own in enumerate(stage_folders(root), 1) if not own.checkpoints.steps()]:
        say(f"Before {out} can sample, train stage {' and '.join(waiting)}.")
        return load(folder.path, kind)
    run = load(root.path, kind)
    if due:
        report(run, validation.reshrunk(()))
    return run


def with_stage(callback: Callback, stage: int, row: Row) -> None:
    callback(row | {"stage": stage})


def has_begun(root: RunFolder) -> bool:
    return root.is_cascade and any(folder.begun for folder in stage_folders(root))


def due_stages(
    config: CascadeConfig, root: RunFolder, init_from: Parent, only: int | None
) -> list[tuple[int, RunFolder, Parent]]:
    """Each stage's number, its folder, and the run that it starts from."""
    count = len(config.stages)
    require(only in (None, *range(1, count + 1)), f"The stage is from 1 to {count}, not {only}.")
    if root.is_cascade:
        require("exported" not in root.record, f"{root.path} is an export. Use it as --init-from, with a new --out.")
        same = not has_begun(root) or root.record["factors"] == config.factors
        require(same, f"{root.path} holds a cascade of other sizes. Use a new --out.")
    else:
        require(not root.record_file.exists(), f"{root.path} holds a run that is no cascade. Use a new --out.")
        root.require_safe_to_write()
    parents: list[Any] = [None] * count
    if init_from:
        fits = folder_of(init_from).record.get("factors") == config.factors
        require(fits, f"{init_from} is no cascade of the same sizes, so this one cannot start from it.")
        parents = [stage.path for stage in stage_folders(folder_of(init_from))]
    if only is None:
        due = [(n, stage_folder(root, n), parents[n - 1]) for n in range(1, count + 1)]
        # A stage whose first attempt has been replaced has nothing left to do.
        return [stage for stage in due if stage[1].path == folder_in_use(root, stage[0]).path]

    first, last = stage_folder(root, only), stage_folder(root, only, attempt := attempts(root, only)[-1])
    parent: Any = parents[only - 1] or (first.record.get("init_from") if first.begun else None)
    if not last.begun:
        return [(only, last, parent)]
    # Once an attempt from the cascade's own weights has finished, it is itself the parent that the command names.
    own = last.record.get("init_from")
    same_start = not init_from or (own and portable_name(parent) in (own, portable_name(last.path)))
    if last.differences(config.stages[only - 1].config, {}) or not same_start:
        return [(only, stage_folder(root, only, attempt + 1), parent)]
    if last.finished:
        say(f"To train stage {only} once more, change a setting, such as --seed.")
    return [(only, last, own)]


def whole_data(job: Job) -> dict[str, Any]:
    """A stage's record of its data, as it is before shrinking."""
    data, factor = job.metadata["data"], int(np.prod(job.config.data.shrink or 1))
    height, width, channels = data["image_shape"]
    return data | {"image_shape": [factor * height, factor * width, channels]}


def require_fit(job: Job, config: CascadeConfig, root: RunFolder) -> None:
    if has_begun(root):
        ours, theirs = whole_data(job), root.record["data"]
        same = all(ours[key] == theirs[key] for key in ("fingerprint", "image_shape", "classes"))
        require(same, f"{root.path} holds a cascade of other data, or of another image size. Use a new --out.")

        def labels(own: Config) -> tuple[bool, bool]:
            return hasattr(own.model, "label_dropout"), getattr(own.model, "label_dropout", 0) > 0

        others = (labels(own.read_config(Config())) for own in stage_folders(root) if own.begun)
        require(
            {*others} <= {labels(job.config)},
            f"The stages of {root.path} differ from this in model.conditioning or in having model.label_dropout.",
        )


def enrol(job: Job, config: CascadeConfig, root: RunFolder, replan: bool) -> None:
    """The cascade's own folder has what its stages share. It keeps its temperatures, which may have been tuned."""
    located = cast(CascadeConfig, read_config(None, {"data.source": job.config.data.source}, config))
    if has_begun(root):
        root.write_hashes(np.union1d(root.training_hashes(), job.trained_on))
        if replan:  # or the stored file would ask for fewer steps than the stages have
            write_config(root, located, read_settings(root))
        return
    root.path.mkdir(parents=True, exist_ok=True)
    root.write_record(new_record() | {"factors": config.factors, "data": whole_data(job)})
    root.write_hashes(job.trained_on)
    write_config(root, located, [stage.settings for stage in config.stages])


@dataclass(frozen=True)
class CascadeForecast:
    parameters: int
    steps: int
    seconds: float
    peak_memory_mb: float
    stages: list[Forecast]

    def __str__(self) -> str:
        whole = f"In all: {self.parameters:,} parameters, and {timedelta(seconds=round(self.seconds))} after compiling"
        return "\n\n".join([*map(str, self.stages), whole])


@overload
def train(config: Config, out: str | Path, *more: Any, **options: Any) -> Run: ...
@overload
def train(config: Any, out: Any, *more: Any, **options: Any) -> Any: ...
def train(
    config: Config | CascadeConfig,
    out: str | Path,
    init_from: Parent = None,
    profile: bool = False,
    model: type[ImageModel] = ImageModel,
    stage: int | None = None,
    callback: Callback | None = None,
) -> Run | Cascade:
    """Train in the folder `out`, or resume there, starting from another run's weights if one is named.

    A config with more steps continues the run. `callback` is given each row of its metrics, as a dictionary of numbers.
    `model` may be a subclass of ImageModel. Of a cascade, one `stage` can be trained alone, or again.
    """
    require(callback is None or callable(callback), f"The callback must be a function of one row, not {callback!r}.")
    if isinstance(config, CascadeConfig):
        return train_cascade(config, out, init_from, profile, model, stage, callback)
    require(stage is None, "--stage is for a cascade, and this experiment has no stages.")
    return train_run(config, out, init_from, profile, model, callback)


def dry_run(
    config: Config | CascadeConfig,
    out: str | Path,
    init_from: Parent = None,
    model: type[ImageModel] = ImageModel,
    stage: int | None = None,
) -> Forecast | CascadeForecast:
    """Forecast the size, memory and time of `train` from a few steps. It makes the same checks, and writes no run."""
    if not isinstance(config, CascadeConfig):
        require(stage is None, "--stage is for a cascade, and this experiment has no stages.")
        return forecast(set_up(config, folder := RunFolder(out), init_from, model)[0], folder)
    each, root = [], RunFolder(out)
    for number, folder, parent in due_stages(config, root, init_from, stage):
        require_fit(job := set_up(config.stages[number - 1].config, folder, parent, model)[0], config, root)
        each.append(forecast(job, folder))
    parameters, steps, seconds = (sum(getattr(own, key) for own in each) for key in ("parameters", "steps", "seconds"))
    return CascadeForecast(parameters, steps, seconds, devices.peak_bytes() / 1e6, each)
