"""An image experiment from start to end: its starting point, data, model and training, and its dry run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from image_transformer import devices, hosts
from image_transformer.config import CascadeConfig, Config, read_config
from image_transformer.data.alphabet import USUAL
from image_transformer.data.dataset import RULES, Dataset, Split
from image_transformer.data.loading import open_dataset
from image_transformer.data.patches import FreshPatches
from image_transformer.data.source import DataConfig, ImageShape
from image_transformer.data.splits import SPLITS, listed
from image_transformer.evaluation.benchmark import forward_operations
from image_transformer.evaluation.held_out import HeldOut, open_for, split_title, unseen
from image_transformer.messages import counted, require, say
from image_transformer.model.image_model import ImageModel
from image_transformer.run import Run, is_shipped, load_run, name_of
from image_transformer.tiles import is_local
from image_transformer.training.folder import RunFolder
from image_transformer.training.migrations import FRESH_PATCHES_SINCE
from image_transformer.training.monitoring import Callback
from image_transformer.training.optimizers import OptimizerConfig
from image_transformer.training.previews import Preview
from image_transformer.training.runs import begin
from image_transformer.training.trainer import LESS_MEMORY, Job, Trainer
from image_transformer.training.weights import Weights, arithmetic, build, count_parameters, split
from image_transformer.workflows.report import fixed_samples, report, samples_suffix


def defaults_after(parent: Any) -> Any:
    """The parent's model, with a tenth of its learning rates: its own would undo what it has learned."""
    if isinstance(parent, CascadeConfig):
        stages = tuple(stage._replace(config=defaults_after(stage.config)) for stage in parent.stages)
        return read_config(None, {"train.minutes": Config().train.minutes}, CascadeConfig(stages))
    rates = {name: rate / 10 for name, rate in parent.optimizer.values.items() if name.endswith("learning_rate")}
    # A model of photographs at their own scale goes on learning from patches, and not from thumbnails.
    data = DataConfig(fit="patches") if parent.data.fit == "patches" and is_local(parent.model) else DataConfig()
    data = data if parent.data.alphabet == USUAL else data.replace(asdict(parent.data.alphabet))
    return Config(data, parent.model, OptimizerConfig(kind=parent.optimizer.kind, **rates))


class Start(NamedTuple):
    """What a run takes over from its parent, or from its own folder when it resumes."""

    parent: Run | None = None
    image_shape: ImageShape | None = None
    classes: Sequence[str] | None = None  # once they are settled
    hashes: np.ndarray = np.empty(0, np.uint64)  # of the images that the weights have been trained on
    begun: RunFolder | None = None  # its own folder, if training has begun there

    def open(self, config: DataConfig) -> Dataset:
        """The data, by the rules of the run that resumes, or as the parent's child must see it."""
        shape = None if config.size else self.image_shape
        if self.begun:
            if not config.size and not config.channels:  # the images chose it, by rules that may have changed
                shape = tuple(self.begun.record["data"]["image_shape"])
            return open_for(self.begun, config, shape, own=True)
        return open_for(self.parent.folder, config, shape, child=True) if self.parent else open_dataset(config, shape)

    def classes_for(self, found: Sequence[str], conditional: bool) -> Sequence[str]:
        """The data's classes. A parent keeps its own if they include those."""
        own = self.parent.classes if self.parent and conditional else ()
        if found and set(found) <= set(own):
            return own
        return found if self.classes is None else self.classes


def starting_point(folder: RunFolder, init_from: str | Path | None, kind: type[ImageModel]) -> Start:
    """A run that resumes has all of it in its own folder, and no longer needs its parent."""
    begun = folder if folder.begun and "model_class" in folder.record else None
    if folder.checkpoints.steps() and "init_from" in folder.record:
        data = folder.record["data"]
        return Start(None, tuple(data["image_shape"]), data["classes"], folder.training_hashes(), begun)
    if init_from:
        parent = load_run(init_from, kind)
        return Start(parent, parent.image_shape, None, parent.folder.training_hashes(), begun)
    return Start(begun=begun)


def take_weights(model: ImageModel, parent: Run) -> None:
    """A new conditioner or loss term starts fresh, and a new class from what the parent does when told no class."""
    own, theirs = split(model)[1], jax.device_get(split(parent.model)[1])
    old, new = theirs.pop("conditioners", {}), own.get("conditioners", {})
    table = old.pop("labels")["vectors"]["table"] if "labels" in old else np.zeros((1, parent.config.model.width), "f")
    neutral = table[-1] if parent.label_names != parent.classes else table.mean(0)  # "any" is the last row
    if "labels" in new:
        rows = dict(zip(parent.classes, table, strict=False))
        vectors = np.array([rows.get(name, neutral) for name in model.conditioners["labels"].names])
        old["labels"] = new["labels"] | {"vectors": {"table": vectors.reshape(-1, len(neutral))}}
    elif parent.config.model.positions == "learned":  # these are added to every token too, so they can carry it
        theirs["positions"]["rows"]["table"] = theirs["positions"]["rows"]["table"] + neutral
    for group, kept in (("conditioners", old), ("loss_terms", theirs.pop("loss_terms", {}))):
        if group in own:
            theirs[group] = {name: kept.get(name, fresh) for name, fresh in own[group].items()}

    before, now = parent.config.model.values, model.config.values
    changes = [f"model.{key} was {before[key]}, now {now[key]}" for key in now if before.get(key, now[key]) != now[key]]
    if parent.alphabet != model.config.alphabet:
        changes.append(f"the values were {parent.alphabet}, now {model.config.alphabet}")
    if parent.image_shape != model.order.image_shape:
        changes.append(f"the image shape was {parent.image_shape}, now {model.order.image_shape}")
    require(
        jax.tree.map(np.shape, own) == jax.tree.map(np.shape, theirs),
        f"The weights of {parent.name} do not fit this model: {'; '.join(changes)}. "
        f"Keep the kinds and sizes in {parent.folder.config_file}.",
    )
    nnx.update(model, theirs)


def train_run(
    config: Config,
    out: str | Path,
    init_from: str | Path | None,
    profile: bool,
    model: type[ImageModel],
    callback: Callback | None,
) -> Run:
    job, validation = set_up(config, folder := RunFolder(out), init_from, model)
    job.fit(folder, profile, callback)
    run = load_run(folder.path, model)
    report(run, validation, job.preview)
    return run


def set_up(
    config: Config, folder: RunFolder, init_from: str | Path | None, kind: type[ImageModel] = ImageModel
) -> tuple[Job, HeldOut]:
    config = begin(folder, config)
    start = starting_point(folder, init_from, kind)
    with hosts.together():
        dataset = start.open(config.data)
    fits = config.data.channels in (None, dataset.image_shape[2])
    require(fits, "data.channels must be that of the --init-from run.")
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
    data: Any = {"fingerprint": dataset.fingerprint, "image_shape": [*dataset.image_shape], "classes": [*classes]}
    data |= {"images": {name: len(splits[name]) for name in splits}, **({} if dataset.legacy else {"rules": RULES})}
    metadata = {"model_class": kind.__name__, "data": data}
    if init_from:
        metadata["init_from"] = portable_name(init_from)
    hashes = np.union1d(splits["train"].marks, start.hashes)
    fresh = splits["train"].patches and not (folder.begun and folder.first_format_version < FRESH_PATCHES_SINCE)
    with hosts.together():
        training = FreshPatches(splits["train"], config.train.seed) if fresh else splits["train"]
    job = Job(config, model, training, held_out.images, "bits_per_dim", metadata, hashes, check_epochs=True)
    watched = job._replace(operations=3 * forward_operations(model), preview=preview(model, config, held_out.images))
    return watched, held_out


def preview(model: ImageModel, config: Config, validation: Split) -> Preview:
    """One compiled sampler serves for all the weights of a run, its last ones included."""
    compiled = cache(lambda: Run(model, config))

    def sample(weights: Weights) -> bytes:
        return fixed_samples(compiled().with_weights(weights), validation)

    return Preview(sample, samples_suffix(config.data), 16 / config.train.batch_size)


def portable_name(run: str | Path) -> str:
    """A shipped model goes by its name, so that its children resume wherever the package is installed."""
    return run if is_shipped(run) else name_of(RunFolder(RunFolder(run).absolute_path))  # type: ignore[return-value]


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
def forecast(job: Job, folder: RunFolder) -> Forecast:
    folder.require_usable(config := job.config, dict(job.metadata))
    trainer, batch_size = Trainer(job), config.train.batch_size
    compile_seconds = trainer.compile()
    steps = folder.record["steps"] if folder.checkpoints.steps() else config.train.steps
    plan = trainer.plan(folder.longer_length(config) or steps)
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
