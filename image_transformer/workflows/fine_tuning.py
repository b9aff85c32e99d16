"""Starting from another run's weights, on data that may have other classes or none."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from image_transformer.config import Config, DataConfig, ImageShape, ModelConfig, OptimizerConfig
from image_transformer.data.dataset import Dataset
from image_transformer.data.loading import open_dataset
from image_transformer.errors import require
from image_transformer.measuring.choosing import open_for
from image_transformer.model.image_model import ImageModel
from image_transformer.trained.run import Run, load
from image_transformer.training.folder import RunFolder
from image_transformer.training.metrics import read_metrics
from image_transformer.training.weights import split


def defaults_after(parent: Config) -> Config:
    """The parent's model, with a tenth of its learning rates: its own would undo what it has learned."""
    rates = parent.optimizer
    gentle = OptimizerConfig(learning_rate=rates.learning_rate / 10, muon_learning_rate=rates.muon_learning_rate / 10)
    return Config(model=parent.model, optimizer=replace(gentle, kind=rates.kind))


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

    def classes_for(self, found: Sequence[str], config: ModelConfig) -> Sequence[str]:
        """The data's classes. A parent keeps its own if they include those."""
        own = self.parent.classes if self.parent and config.conditioning == "class" else ()
        if found and set(found) <= set(own):
            return own
        return found if self.classes is None else self.classes


def starting_point(folder: RunFolder, init_from: str | Path | None, kind: type[ImageModel]) -> Start:
    """A run that resumes has all of it in its own folder, and no longer needs its parent."""
    resuming = folder.checkpoints.steps()
    recorded = folder.record_file.is_file() and (resuming or read_metrics(folder.path))
    begun = folder if recorded and "model_class" in folder.record else None
    if resuming and "init_from" in folder.record:
        data = folder.record["data"]
        return Start(None, tuple(data["image_shape"]), data["classes"], folder.training_hashes(), begun)
    if init_from:
        parent = load(init_from, kind)
        return Start(parent, parent.image_shape, None, parent.folder.training_hashes(), begun)
    return Start(begun=begun)


def take_weights(model: ImageModel, classes: Sequence[str], parent: Run) -> None:
    """A class that the parent lacks starts from what the parent does when it is told no class."""
    own, theirs = split(model)[1], jax.device_get(split(parent.model)[1])
    table = theirs.pop("labels")["table"] if "labels" in theirs else np.zeros((1, parent.config.model.width), "f")
    neutral = table[-1] if parent.config.model.label_dropout else table.mean(0)  # "any" is the last row
    if "labels" in own:
        rows = dict(zip(parent.classes, table, strict=False))
        vectors = [rows.get(name, neutral) for name in classes] + [neutral] * (model.config.label_dropout > 0)
        theirs["labels"] = {"table": np.array(vectors).reshape(-1, len(neutral))}
    elif parent.config.model.positions == "learned":  # these are added to every token too, so they can carry it
        theirs["positions"]["rows"]["table"] = theirs["positions"]["rows"]["table"] + neutral

    before, now = vars(parent.config.model), vars(model.config)
    changes = [f"model.{key} was {before[key]}, now {now[key]}" for key in now if before[key] != now[key]]
    if parent.image_shape != model.order.image_shape:
        changes.append(f"the image shape was {parent.image_shape}, now {model.order.image_shape}")
    require(
        jax.tree.map(np.shape, own) == jax.tree.map(np.shape, theirs),
        f"The weights of {parent.name} do not fit this model: {'; '.join(changes)}. "
        f"Keep the sizes in {parent.folder.config_file}.",
    )
    nnx.update(model, theirs)
