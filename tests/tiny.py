"""Tiny models and data for the tests."""

import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import image_transformer as it
from benchmarks.workloads import owned
from image_transformer.commands.main import main
from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig
from image_transformer.model.image_model import ImageModel
from image_transformer.pictures import to_picture
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import RunningMeans, read_metrics
from image_transformer.training.weights import abstract_model, split
from image_transformer.workflows.experiment import set_up

ROOT = Path(__file__).parent.parent
SHAPE = (4, 6, 3)

SIZES = {"layers": 1, "width": 16, "heads": 2, "head_size": 8, "feed_forward": 24, "precision": "float32"}
SIZES |= {"components": 2, "mixture_width": 8, "radius": 1, "window_rows": 1, "block_length": 4, "upscale_factor": 2}
SIZES |= {"block_height": 3, "block_width": 4, "flange_height": 1, "flange_width": 2}
ANY_TINY = {f"model.{name}": value for name, value in SIZES.items()}  # for every kind
ANY_TINY |= {"train.batch_size": 3, "train.validations": 2, "optimizer.warmup_steps": 2}
TINY = owned(ANY_TINY)  # for the default kinds
UPSCALING = {"model.conditioning": "small_image", "model.upscale_factor": 2}

PAPER = {"style": "paper", "positions": "sinusoidal", "rotary": False, "token_shift": False, "pre_norm": False}
PAPER |= {"macaron": False}
ONE_D, TWO_D = {"order": "raster", "attention": "blocks_1d"}, {"order": "blocks", "attention": "blocks_2d"}
CATEGORICAL = {"embedding": "previous_subpixel", "distribution": "categorical"}
DMOL = {"embedding": "previous_pixel", "distribution": "dmol"}

# Between them these hold every kind of every part, at sizes that do not divide into blocks.
FAMILIES = {
    "paper": (PAPER | ONE_D | CATEGORICAL, (4, 6, 3)),
    "paper_dmol": (PAPER | ONE_D | DMOL | {"positions": "learned", "pre_norm": True}, (4, 6, 3)),
    "paper_2d": (PAPER | TWO_D | CATEGORICAL, (4, 6, 3)),
    "paper_2d_dmol": (PAPER | TWO_D | DMOL | {"relative_distance": 2}, (8, 10, 1)),
    "raster": ({"order": "raster", "positions": "none"}, (4, 6, 1)),
    "wavefront": ({"layers": 2, "key_value_heads": 1, "full_attention_every": 2, "radius": 2}, (4, 10, 3)),
}
MIXES = {
    "paper_full_grey": (PAPER | CATEGORICAL | {"order": "raster", "attention": "full"}, (4, 5, 1)),
    "blocks_of_8": (PAPER | ONE_D | DMOL | {"block_length": 8, "layers": 2, "full_attention_every": 2}, (5, 7, 1)),
    "wide_2d": (PAPER | TWO_D | DMOL | {"layers": 2, "full_attention_every": 2}, (7, 50, 1)),
    "fast_2d": (TWO_D | {"radius": 2, "relative_distance": 3, "key_value_heads": 1}, (7, 9, 1)),
    "photos": ({"positions": "none", "attention": "window_2d"}, (6, 6, 3)),
    "raster_2d": ({"order": "raster", "attention": "window_2d", "key_value_heads": 1}, (4, 7, 1)),
    "window_of_rows": ({"attention": "window"}, (4, 7, 1)),
    "wavefront_1d_dmol": ({"attention": "blocks_1d", "distribution": "dmol"}, (5, 7, 3)),
}
CLASSES = ("ant", "bee", "café")


def tiny_config(family, conditioning="none", **changes):
    settings = (FAMILIES | MIXES)[family][0] | {"conditioning": conditioning}
    if "small_image" in conditioning and family != "raster":  # which shows the fast recipe without an encoder
        settings["encoder_layers"] = 1
    return it.read_config(
        overrides=owned(ANY_TINY | {f"model.{k}": value for k, value in (settings | changes).items()})
    )


def with_random_weights(make_model, seed=0):
    """No weight is zero, as some are at the start of training, so every path through the model counts."""
    (graph, shapes), rng = abstract_model(make_model), np.random.default_rng(seed)
    return nnx.merge(graph, jax.tree.map(lambda x: jax.numpy.asarray(rng.normal(0, 0.3, x.shape), "f"), shapes))


@cache
def random_run(family, conditioning="none", shape=None, **changes):
    config, shape = tiny_config(family, conditioning, **changes), shape or (FAMILIES | MIXES)[family][1]
    model = with_random_weights(lambda rngs: ImageModel(config.model, shape, rngs, CLASSES))
    return it.Run(model, config)


def fit(config, folder):
    """Training without the report."""
    set_up(config, folder, None)[0].fit(folder)


def conditions(run, count, seed=0):
    """Keywords that give `count` images the same label and low-resolution image."""
    given = run.given({"images": noise(1, run.image_shape, 9 + seed), "labels": np.array([1 + seed])})
    return {keyword: array.repeat(count, 0) for keyword, array in given.items()}


def noise(count, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def to_sample(count, shape):
    """A batch for `sample_images`, of which nothing is kept."""
    return {"images": noise(count, shape), "numbers": np.arange(count), "holes": np.ones((count, *shape[:2]), bool)}


def write_splits(folder, **counts):
    folder.mkdir(exist_ok=True)
    for seed, (name, count) in enumerate(counts.items()):
        np.savez(folder / f"{name}.npz", image=100 + noise(count, seed=seed) // 8, label=np.resize(CLASSES, count))
    return folder


def write_pictures(folder, names, images=None):
    images = noise(len(names)) if images is None else images
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        to_picture(image).save(folder / name)
    return images


def opened(source, **settings):
    return open_dataset(DataConfig(source=str(source), **settings))


def pixels(split):
    return split[:]["images"]


def class_names(split):
    return [split.classes[label] if label >= 0 else None for label in split.labels]


def weights(run):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(split(run.model)[1])])


def scores(folder, name="train"):
    return {row["step"]: row.get(f"{name}_bits_per_dim") for row in read_metrics(folder)}


def outcome(path):
    """All that a run ends with, timings apart. The checksums cover the weights, their average and the optimiser."""
    checkpoints = RunFolder(path).checkpoints
    rows = [
        {k: v for k, v in row.items() if k not in ("seconds", "examples_per_s", "utilisation")}
        for row in read_metrics(path)
    ]
    return rows, checkpoints.notes(checkpoints.steps()[-1])["checksums"], weights(it.load(path)).tobytes()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def interrupt_at(step, monkeypatch):
    add = RunningMeans.add

    def add_and_interrupt(self, loss):
        add(self, loss)
        if self.step == step - 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(RunningMeans, "add", add_and_interrupt)


def set_flags(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={str(value).lower()}")]


def call(*arguments):
    main([str(argument) for argument in arguments])


def command(*arguments):
    return [sys.executable, "-m", "image_transformer", *map(str, arguments)]


def launch(*arguments, devices=2):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.run(command(*arguments), capture_output=True, text=True, env=environment)
