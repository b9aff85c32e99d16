"""Tiny models and data for the tests."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import image_transformer as it
from image_transformer.config import DataConfig
from image_transformer.data.loading import open_dataset
from image_transformer.model.image_model import ImageModel
from image_transformer.pictures import to_picture
from image_transformer.training.folder import RunFolder
from image_transformer.training.step import split

ROOT = Path(__file__).parent.parent
SHAPE = (5, 7, 3)

SIZES = {"layers": 2, "width": 16, "heads": 2, "head_size": 8, "feed_forward": 24, "precision": "float32"}
SIZES |= {"components": 2, "mixture_width": 8, "radius": 1, "window_rows": 1, "block_length": 4}
TINY = {f"model.{name}": value for name, value in SIZES.items()}
TINY |= {"model.layers": 1, "train.batch_size": 3, "train.validations": 2, "optimizer.warmup_steps": 2}

PAPER = {"order": "raster", "embedding": "previous_subpixel", "distribution": "categorical", "style": "paper"}
PAPER |= {"attention": "blocks_1d", "rotary": False, "token_shift": False}

# Between them these hold every kind of every part, at sizes that do not divide evenly.
FAMILIES = {
    "paper": (PAPER | {"positions": "sinusoidal", "pre_norm": False}, SHAPE),
    "paper_full_grey": (PAPER | {"positions": "learned", "attention": "full"}, (4, 5, 1)),
    "wavefront": ({"key_value_heads": 1, "full_attention_every": 2, "radius": 2}, (5, 10, 3)),
    "raster": ({"order": "raster", "positions": "none"}, SHAPE),
    "wavefront_blocks_grey": ({"attention": "blocks_1d", "style": "paper"}, (6, 9, 1)),
}


def family_settings(family):
    return TINY | {f"model.{name}": value for name, value in (SIZES | FAMILIES[family][0]).items()}


@cache
def random_run(family):
    """No weight is zero, as some are at the start of training, so every path through the model counts."""
    config = it.read_config(overrides=family_settings(family))
    graph, shapes = split(nnx.eval_shape(lambda: ImageModel(config.model, FAMILIES[family][1], nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda x: jax.numpy.asarray(rng.normal(0, 0.3, x.shape).astype("float32")), shapes)
    return it.Run(nnx.merge(graph, weights), config, RunFolder("nowhere"), 0)


def noise(count, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def write_splits(folder, **counts):
    folder.mkdir(exist_ok=True)
    for seed, (name, count) in enumerate(counts.items()):
        np.savez(folder / f"{name}.npz", image=100 + noise(count, seed=seed) // 8)
    return folder


def write_pictures(folder, names, images=None):
    images = noise(len(names)) if images is None else images
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        to_picture(image).save(folder / name)
    return images


def opened(source, **settings):
    return open_dataset(DataConfig(str(source), **settings))


def pixels(split):
    return split[:]["images"]


def class_names(split):
    return [split.classes[label] if label >= 0 else None for label in split.labels]


def set_flags(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={str(value).lower()}")]


def command(*arguments):
    return [sys.executable, "-m", "image_transformer", *map(str, arguments)]


def launch(*arguments, devices=2):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.run(command(*arguments), capture_output=True, text=True, env=environment)
