"""Starting from another run's weights, on data that may have other classes or none."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from image_transformer.config import Config, ImageShape, OptimizerConfig
from image_transformer.errors import require
from image_transformer.model.image_model import ImageModel
from image_transformer.trained.run import Run, load
from image_transformer.training.folder import RunFolder
from image_transformer.training.weights import split


def defaults_after(parent: Config) -> Config:
    """The parent's model, with a tenth of its learning rates: its own would undo what it has learned."""
    rates = parent.optimizer
    gentle = OptimizerConfig(learning_rate=rates.learning_rate / 10, muon_learning_rate=rates.muon_learning_rate / 10)
    return Config(model=parent.model, optimizer=replace(gentle, kind=rates.kind))


class Start(NamedTuple):
    """What a run takes over from its parent, if it has one."""

    parent: Run | None = None
    image_shape: ImageShape | None = None
    classes: Sequence[str] | None = None  # once they are settled
    hashes: np.ndarray = np.empty(0, np.uint64)  # of the images that the weights have been trained on

    def classes_for(self, found: Sequence[str]) -> Sequence[str]:
        """A parent with the label "any" can learn new classes, or do without. Any other keeps its own."""
        if self.parent and (own := self.parent.classes):
            known = found and set(found) <= set(own)
            return own if known or not self.parent.config.model.label_dropout else found
        return found if self.classes is None else self.classes


def starting_point(folder: RunFolder, init_from: str | Path | None, kind: type[ImageModel]) -> Start:
    """A run that resumes has all of it in its own folder, and no longer needs its parent."""
    if folder.checkpoints.steps() and "init_from" in folder.record:
        data = folder.record["data"]
        return Start(None, tuple(data["image_shape"]), data["classes"], folder.training_hashes())
    if init_from:
        parent = load(init_from, kind)
        return Start(parent, parent.image_shape, hashes=parent.folder.training_hashes())
    return Start()


def take_weights(model: ImageModel, classes: Sequence[str], parent: Run) -> None:
    own, theirs = split(model)[1], jax.device_get(split(parent.model)[1])
    if parent.config.model.label_dropout and "labels" in own:  # new classes start as "any", which is the last row
        places = {name: number for number, name in enumerate(parent.classes)}
        rows = [places.get(name, -1) for name in classes] + [-1] * (model.config.label_dropout > 0)
        theirs["labels"]["table"] = theirs["labels"]["table"][rows]
    require(
        jax.tree.map(np.shape, own) == jax.tree.map(np.shape, theirs),
        f"The weights of {parent.name} do not fit this model and its {model.order.image_shape} images. "
        f"Keep the sizes in {parent.folder.config_file}, and images of shape {parent.image_shape}.",
    )
    nnx.update(model, theirs)
