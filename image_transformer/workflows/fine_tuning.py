"""Starting from another run's weights, on data that may have other classes or none."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from image_transformer.config import Config, OptimizerConfig
from image_transformer.errors import require
from image_transformer.model.image_model import ImageModel
from image_transformer.trained.run import Run
from image_transformer.training.weights import split


def defaults_after(parent: Config) -> Config:
    """The parent's model, with a tenth of its learning rates: its own would undo what it has learned."""
    rates = parent.optimizer
    gentle = OptimizerConfig(learning_rate=rates.learning_rate / 10, muon_learning_rate=rates.muon_learning_rate / 10)
    return Config(model=parent.model, optimizer=replace(gentle, kind=rates.kind))


def classes_after(parent: Run, found: Sequence[str]) -> Sequence[str]:
    """A parent with the label "any" can learn new classes, or do without. Any other keeps its own."""
    known = found and set(found) <= set(parent.classes)
    return parent.classes if parent.classes and (known or not parent.config.model.label_dropout) else found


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
