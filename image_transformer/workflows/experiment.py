"""An image experiment from start to end: data, model, training, and a first look at the result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from image_transformer import devices, hosts
from image_transformer.config import Config
from image_transformer.data.dataset import RULES, Dataset, Split
from image_transformer.data.names import SPLITS, listed
from image_transformer.errors import require
from image_transformer.measuring.choosing import HeldOut, split_title, unseen
from image_transformer.messages import say
from image_transformer.model.image_model import ImageModel
from image_transformer.trained.run import Run, load
from image_transformer.training.folder import RunFolder
from image_transformer.training.trainer import Trainer, check_libraries
from image_transformer.training.weights import build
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

    `model` may be a subclass with parts of your own.
    """
    if (folder := RunFolder(out)).finished:
        say(f"To train {out} for longer, use --init-from {out} with a new --out.")
    validation = fit(config, folder, init_from, profile, model)
    run = load(Path(out) if out == "pretrained" else out, model)
    report(run, validation)
    return run


class Setup(NamedTuple):
    """All that training needs. Making it leaves the run's folder as it is."""

    config: Config  # with the data's full name
    model: ImageModel
    training: Split
    validation: HeldOut
    facts: dict[str, Any]  # for the run's record
    hashes: np.ndarray  # of every image that the weights will have been trained on

    def trainer(self) -> Trainer:
        examples, config = (self.training, self.validation.images), self.config
        return Trainer(self.model, *examples, config.train, config.optimizer, "bits_per_dim", check_epochs=True)


def fit(
    config: Config,
    folder: RunFolder,
    init_from: str | Path | None = None,
    profile: bool = False,
    kind: type[ImageModel] = ImageModel,
) -> HeldOut:
    """Gives the images that were validated on."""
    setup = set_up(config, folder, init_from, kind)
    with folder.claim(setup.config, setup.facts, setup.hashes):
        trainer = setup.trainer()
        if profile:
            trainer.trace(folder.path / "tensorboard")
        trainer.fit(folder)
    return setup.validation


def set_up(config: Config, folder: RunFolder, init_from: str | Path | None, kind: type[ImageModel]) -> Setup:
    check_libraries()
    devices.use_cores()
    start = starting_point(folder, init_from, kind)
    with hosts.together():
        dataset = start.open(config.data)
    require(
        config.data.channels in (None, dataset.image_shape[2]), "data.channels must be that of the --init-from run."
    )
    config = replace(config, data=replace(config.data, source=dataset.source))
    classes, splits = start.classes_for(dataset.classes, config.model), dataset.splits()
    if config.model.conditioning == "class":
        optional = config.model.label_dropout > 0  # an image with no label then has the label "any"
        splits = {
            name: part.numbered(classes, f"the {name} split of {dataset.source}", optional)
            for name, part in splits.items()
        }
    title, validation = unseen(start.hashes, split_title(config.data, dataset, "validation"), splits["validation"])
    held_out = HeldOut(dataset.source, title, validation.spread(config.train.validation_images))
    sizes = [splits[name].counted(kind=name.replace("train", "training")) for name in SPLITS]
    say(f"{sizes[0]} from {dataset.source}, with {sizes[1]} and {sizes[2]}.")
    unused = "" if config.model.conditioning == "class" else ", which this model is not given"
    say(f"Classes{unused}: {listed(dataset.classes)}." if dataset.classes else "Classes: none.")

    model = build(lambda rngs: kind(config.model, dataset.image_shape, rngs, len(classes)), config.train.seed)
    if start.parent:
        take_weights(model, classes, start.parent)
    facts = {"model_class": kind.__name__, "data": facts_of(dataset, splits, classes)}
    if init_from:
        facts["init_from"] = "pretrained" if init_from == "pretrained" else str(RunFolder(init_from).absolute_path)
    return Setup(config, model, splits["train"], held_out, facts, np.union1d(splits["train"].marks, start.hashes))


def facts_of(dataset: Dataset, splits: dict[str, Split], classes: Sequence[str]) -> dict[str, Any]:
    return {
        "fingerprint": dataset.fingerprint,
        "image_shape": list(dataset.image_shape),
        "classes": list(classes),
        "images": {name: len(images) for name, images in splits.items()},
    } | ({} if dataset.legacy else {"rules": RULES})
