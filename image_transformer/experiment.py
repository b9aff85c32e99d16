"""An image experiment from start to end: data, model, training, and a first look at the result."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from PIL import Image

from image_transformer import devices
from image_transformer.config import Config
from image_transformer.data.dataset import Dataset, Split
from image_transformer.data.loading import open_dataset
from image_transformer.errors import require
from image_transformer.evaluation import TRAINED_ON, png_bits_per_dim, score, split_title, trained_on
from image_transformer.files import replacing
from image_transformer.layers.attention import uses_cudnn
from image_transformer.messages import say
from image_transformer.model.image_model import ImageModel
from image_transformer.model.small_image import shrink
from image_transformer.pictures import contact_sheet
from image_transformer.plots import plot_curves
from image_transformer.run import Run, load
from image_transformer.training.folder import RunFolder
from image_transformer.training.metrics import read_metrics
from image_transformer.training.step import split
from image_transformer.training.trainer import Trainer
from image_transformer.upscaling import beside_bicubic


def train(config: Config, out: str | Path, init_from: str | Path | None = None, profile: bool = False) -> Run:
    """Train in the folder `out`, or resume there, starting from another run's weights if one is named."""
    devices.use_cores()
    parent = load(init_from) if init_from else None
    dataset = open_dataset(config.data, parent.image_shape if parent and not config.data.size else None)
    config = replace(config, data=replace(config.data, source=dataset.source))
    splits = dataset.splits()
    classes = parent.classes if parent and parent.classes else dataset.classes
    if config.model.conditioning == "class":
        splits = {
            name: part.numbered(classes, f"the {name} split of {dataset.source}") for name, part in splits.items()
        }
    validation = splits["validation"].spread(config.train.validation_images)

    model = ImageModel(config.model, dataset.image_shape, nnx.Rngs(config.train.seed), len(classes))
    facts: dict[str, dict[str, object]] = {
        "data": {
            "fingerprint": dataset.fingerprint,
            "image_shape": list(dataset.image_shape),
            "classes": list(classes),
            "images": {name: len(images) for name, images in splits.items()},
        }
    }
    seen = splits["train"].hashes
    if parent:
        take_weights(model, parent)
        seen = np.union1d(seen, np.load(parent.folder.path / TRAINED_ON))
        if leaked := trained_on(parent, validation).sum():
            say(f"{init_from} was trained on {leaked:,} of the validation images, so their score will look too good.")
        facts["init_from"] = {"run": str(parent.folder.path.resolve()), "step": parent.step}

    folder = RunFolder(out)
    with folder.claim(config, facts):
        with replacing(folder.path / TRAINED_ON) as partial:
            np.save(partial, seen)
        say(f"{describe(model)}; {len(splits['train']):,} training images from {dataset.source}.")
        trainer = Trainer(model, splits["train"], validation, config.train, config.optimizer, "bits_per_dim")
        if profile:
            trainer.trace(folder.path / "tensorboard")
        trainer.fit(folder)
        run = load(out)
        report(run, dataset, validation)
    return run


def report(run: Run, dataset: Dataset, validation: Split) -> None:
    curve, samples = run.folder.path / "curve.png", run.folder.path / "samples.png"
    figure = Figure(figsize=(6.4, 4), dpi=130, layout="constrained")
    plot_curves(read_metrics(run.folder.path), figure.subplots())
    figure.savefig(curve)
    print(f"Model:   {score(run, dataset, split_title(run.config.data, dataset, 'validation'), validation)}")
    print(f"PNG:     {png_bits_per_dim(validation[:]['images']):.4f} bits/dim on the same images")
    print(f"Curve:   {curve}", flush=True)
    first_samples(run, validation).save(samples)
    print(f"Samples: {samples}")


def first_samples(run: Run, validation: Split) -> Image.Image:
    if run.config.model.conditioning == "small_image":
        truths, factor = validation.spread(4)[:]["images"], run.config.model.upscale_factor
        sources = shrink(truths, factor)
        return contact_sheet(
            run.upscale(sources.repeat(4, 0)), [""] * len(truths), beside_bicubic(sources, factor, truths)
        )
    if names := run.classes[:10]:
        return contact_sheet(run.sample(4 * len(names), labels=np.repeat(names, 4)), names)
    return contact_sheet(run.sample(16))


def take_weights(model: ImageModel, parent: Run) -> None:
    own, theirs = split(model)[1], split(parent.model)[1]
    require(
        jax.tree.map(np.shape, own) == jax.tree.map(np.shape, theirs),
        f"The weights of {parent.folder.path} do not fit this model and its {model.order.image_shape} images. "
        f"Keep the sizes in {parent.folder.config_file}, and images of shape {parent.image_shape}.",
    )
    nnx.update(model, theirs)


def describe(model: ImageModel) -> str:
    parameters, dtype = sum(x.size for x in jax.tree.leaves(split(model)[1])), model.transformer.dtype
    kernel = "cuDNN" if uses_cudnn(dtype, model.config.relative_distance > 0) else "blocked"
    return f"{parameters:,} parameters on {devices.describe()}, in {dtype} with {kernel} attention"
