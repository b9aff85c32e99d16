"""Starting from another run's weights, on data that may have other classes or none."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from image_transformer.config import Config
from image_transformer.data.dataset import Dataset
from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig, ImageShape
from image_transformer.evaluation.held_out import open_for
from image_transformer.messages import require
from image_transformer.model.image_model import ImageModel
from image_transformer.run import Run, load
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import read_metrics
from image_transformer.training.optimizers import OptimizerConfig
from image_transformer.training.weights import split


def defaults_after(parent: Config) -> Config:
    """The parent's model, with a tenth of its learning rates: its own would undo what it has learned."""
    rates = {name: rate / 10 for name, rate in parent.optimizer.values.items() if name.endswith("learning_rate")}
    return Config(model=parent.model, optimizer=OptimizerConfig(kind=parent.optimizer.kind, **rates))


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


def take_weights(model: ImageModel, parent: Run) -> None:
    """A new conditioner keeps its fresh weights. A new class starts from what the parent does when told no class."""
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
    theirs |= {"conditioners": new | old} if new | old else {}
    terms = theirs.pop("loss_terms", {})
    if "loss_terms" in own:
        theirs["loss_terms"] = {name: terms.get(name, fresh) for name, fresh in own["loss_terms"].items()}

    before, now = parent.config.model.values, model.config.values
    changes = [f"model.{key} was {before[key]}, now {now[key]}" for key in now if before.get(key, now[key]) != now[key]]
    if parent.image_shape != model.order.image_shape:
        changes.append(f"the image shape was {parent.image_shape}, now {model.order.image_shape}")
    require(
        jax.tree.map(np.shape, own) == jax.tree.map(np.shape, theirs),
        f"The weights of {parent.name} do not fit this model: {'; '.join(changes)}. "
        f"Keep the sizes in {parent.folder.config_file}.",
    )
    nnx.update(model, theirs)
