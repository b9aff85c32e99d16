"""An image experiment from start to end: data, model and training, or a forecast of what that would take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from image_transformer import devices, hosts
from image_transformer.config import Config
from image_transformer.data.dataset import RULES, Dataset, Split
from image_transformer.data.splits import SPLITS, listed
from image_transformer.evaluation.held_out import HeldOut, split_title, unseen
from image_transformer.messages import counted, require, say
from image_transformer.model.image_model import ImageModel
from image_transformer.run import Run, load
from image_transformer.training.folder import RunFolder
from image_transformer.training.runs import Job, begin
from image_transformer.training.trainer import LESS_MEMORY
from image_transformer.training.weights import arithmetic, build, count_parameters
from image_transformer.workflows.fine_tuning import starting_point, take_weights
from image_transformer.workflows.reports import report


def train(
    config: Config,
    out: str | Path,
    init_from: str | Path | None = None,
    profile: bool = False,
    model: type[ImageModel] = ImageModel,
) -> Run:
    """Train in the folder `out`, or resume there, starting from another run's weights if one is named.

    `model` may be a subclass of ImageModel.
    """
    if (folder := RunFolder(out)).finished:
        say(f"To train {out} for longer, use --init-from {out} with a new --out.")
    validation = fit(config, folder, init_from, profile, model)
    run = load(Path(out) if out == "pretrained" else out, model)
    report(run, validation)
    return run


def fit(
    config: Config,
    folder: RunFolder,
    init_from: str | Path | None = None,
    profile: bool = False,
    kind: type[ImageModel] = ImageModel,
) -> HeldOut:
    """Train, and give the images that were validated on."""
    job, validation = set_up(config, folder, init_from, kind)
    job.fit(folder, profile)
    return validation


def set_up(
    config: Config, folder: RunFolder, init_from: str | Path | None, kind: type[ImageModel]
) -> tuple[Job, HeldOut]:
    config = begin(folder, config)
    start = starting_point(folder, init_from, kind)
    with hosts.together():
        dataset = start.open(config.data)
    require(
        config.data.channels in (None, dataset.image_shape[2]), "data.channels must be that of the --init-from run."
    )
    config = replace(config, data=config.data.replace(source=dataset.source))
    labels = next((part for part in config.model.parts("conditioning") if part.keyword == "labels"), None)
    classes, splits = start.classes_for(dataset.classes, bool(labels)), dataset.splits()
    for name, part in splits.items() if labels else ():
        optional = getattr(labels, "label_dropout", 0) > 0  # an image with no label then has the label "any"
        splits[name] = part.numbered(classes, f"the {name} split of {dataset.source}", optional)
    title, validation = unseen(start.hashes, split_title(config.data, dataset, "validation"), splits["validation"])
    held_out = HeldOut(dataset.source, title, validation.spread(config.train.validation_images))
    sizes = [splits[name].counted(kind=name.replace("train", "training")) for name in SPLITS]
    say(f"{sizes[0]} from {dataset.source}, with {sizes[1]} and {sizes[2]}.")
    unused = "" if labels else ", which this model is not given"
    say(f"Classes{unused}: {listed(dataset.classes)}." if dataset.classes else "Classes: none.")

    model = build(lambda rngs: kind(config.model, dataset.image_shape, rngs, classes), config.train.seed)
    if start.parent:
        take_weights(model, start.parent)
    metadata = {"model_class": kind.__name__, "data": describe_data(dataset, splits, classes)}
    if init_from:
        metadata["init_from"] = "pretrained" if init_from == "pretrained" else str(RunFolder(init_from).absolute_path)
    hashes = np.union1d(splits["train"].marks, start.hashes)
    return Job(config, model, splits["train"], held_out.images, "bits_per_dim", metadata, hashes, {}, True), held_out


def describe_data(dataset: Dataset, splits: dict[str, Split], classes: Sequence[str]) -> dict[str, Any]:
    return {
        "fingerprint": dataset.fingerprint,
        "image_shape": list(dataset.image_shape),
        "classes": list(classes),
        "images": {name: len(images) for name, images in splits.items()},
    } | ({} if dataset.legacy else {"rules": RULES})


@dataclass(frozen=True)
class Forecast:
    parameters: int
    device: str
    precision: str
    attention: str  # the kernel
    peak_memory_mb: float  # of one accelerator, or on a CPU of the whole process
    device_memory_mb: float
    steps: int
    batch_size: int
    epochs: float
    images_per_s: float
    seconds: float  # of the whole run, with its validations
    compile_seconds: float

    def __str__(self) -> str:
        return (
            f"Parameters: {self.parameters:,}\n"
            f"Device:     {self.device}, in {self.precision} with {self.attention} attention\n"
            f"Memory:     {self.peak_memory_mb:,.0f} MB at the peak, of {self.device_memory_mb:,.0f} MB\n"
            f"Length:     {counted(self.steps, 'step')} at batch {self.batch_size:,}, or {self.epochs:,.2f} epochs\n"
            f"Time:       {timedelta(seconds=round(self.seconds))} at {self.images_per_s:,.1f} images/s, "
            f"after {self.compile_seconds:.0f} s of compiling"
        )


@devices.if_memory_runs_out(LESS_MEMORY)
def dry_run(
    config: Config, out: str | Path, init_from: str | Path | None = None, model: type[ImageModel] = ImageModel
) -> Forecast:
    """A dry run forecasts `train` by timing a few steps. It is refused where that would be, and writes no run."""
    job, _ = set_up(config, folder := RunFolder(out), init_from, model)
    folder.require_usable(config := job.config, job.metadata)
    trainer, batch_size = job.trainer(), config.train.batch_size
    compile_seconds = trainer.compile()
    plan = trainer.plan(folder.record["steps"] if folder.checkpoints.steps() else config.train.steps)
    precision, attention = arithmetic(job.model)
    return Forecast(
        parameters=count_parameters(job.model),
        device=devices.describe(),
        precision=precision,
        attention=attention,
        peak_memory_mb=devices.peak_bytes() / 1e6,
        device_memory_mb=devices.memory_limit() / 1e6,
        steps=plan.steps,
        batch_size=batch_size,
        epochs=plan.steps * batch_size / len(job.training),
        images_per_s=batch_size / plan.step_seconds,
        seconds=plan.seconds,
        compile_seconds=compile_seconds,
    )
