"""Any experiment's model at its own size, with made-up examples: what is needed to compile or run its programs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer.config import Config
from image_transformer.data.source import ImageShape, image_shape_of
from image_transformer.evaluation.benchmark import CLASSES
from image_transformer.layers.decoding import Sampling, sample
from image_transformer.model.image_model import ImageModel
from image_transformer.model.sampling import sample_images, sampling_arguments
from image_transformer.run import sampling_batch_size
from image_transformer.settings import Settings
from image_transformer.training.batches import Arrays
from image_transformer.training.configs import EXPERIMENTS, layered, owned_keys
from image_transformer.training.weights import Weights, abstract_model

random = np.random.default_rng(0)


class Workload(NamedTuple):
    config: Any
    make_model: Callable[[nnx.Rngs], Any]
    examples: Callable[[int], Arrays]  # this many
    decode: Callable[..., Array]  # (model, batch, *settings): samples, translations or predictions
    decoding_batch: Callable[[Any], int]  # that the commands would use for this model
    settings: tuple[Any, ...] = ()


def workload(experiment: str, settings: Settings) -> Workload:
    """The workload of a file, a file's name under experiments/, "quickstart", or another experiment's defaults."""
    others = {"quickstart": images, "music": music, "translation": translation, "molecules": molecules}
    if experiment in others:
        return others[experiment](None, settings)
    path = next((path for path in EXPERIMENTS.rglob("*.toml") if path.stem == experiment), Path(experiment))
    return others.get(path.parent.name, images)(path, settings)


def images(path: Path | None, settings: Settings) -> Workload:
    config = layered(Config(), path, settings)
    shape = image_shape_of(config.data)

    def examples(count: int) -> Arrays:
        numbers = np.arange(count, dtype=np.int32)
        pixels = random.integers(0, 256, (count, *shape), np.uint8)
        return {"images": pixels, "labels": numbers % len(CLASSES), "numbers": numbers, "holes": pixels[..., 0] >= 0}

    make_model = partial(ImageModel, config.model, shape, classes=CLASSES)
    sampling = np.uint32(0), *sampling_arguments(nnx.merge(*abstract_model(make_model)), Sampling(), 1)
    return Workload(config, make_model, examples, sample_images, sampling_batch_size, sampling)


def music(path: Path | None, settings: Settings) -> Workload:
    from experiments.music import chorales
    from experiments.music.config import Config
    from experiments.music.model import MusicDecoder, MusicModel

    config = layered(Config(), path, settings)
    length = config.data.length

    def examples(count: int) -> Arrays:
        tokens = random.integers(36, 82, (count, length), np.int32)
        return {"tokens": tokens, "weights": np.full(tokens.shape, 1 / length, np.float32)}

    def generate(model: MusicModel, batch: dict[str, Array]) -> Array:
        unknown = jnp.full_like(batch["tokens"], -1)[..., None]
        return sample(MusicDecoder(model, length), unknown, 0, jnp.arange(len(unknown)), Sampling())

    return Workload(config, partial(MusicModel, config.model, chorales), examples, generate, lambda _: 1)


def translation(path: Path | None, settings: Settings) -> Workload:
    from experiments.translation import OTHER_BEAMS, Search
    from experiments.translation.config import Config
    from experiments.translation.model import Translator, beam_search

    config = layered(Config(), path, settings)
    data, length = config.data, min(config.data.length, 32)

    def examples(count: int) -> Arrays:
        sources, targets = random.integers(3, data.vocabulary, (2, count, data.length // length, length), np.int32)
        return {"sources": sources, "targets": targets, "weights": np.full(count, 1 / data.length, np.float32)}

    def translate(model: Translator, batch: dict[str, Array]) -> Array:
        sources, longest = batch["sources"][:, 0], min(2 * length + 10, data.length)
        return beam_search(model, sources, jnp.full(len(sources), longest), longest, Search())

    make_model = partial(Translator, config.model, data.vocabulary, data.length)
    return Workload(config, make_model, examples, translate, lambda _: OTHER_BEAMS // Search().beams)


def molecules(path: Path | None, settings: Settings) -> Workload:
    from experiments.molecules.config import Config
    from experiments.molecules.graphs import parse
    from experiments.molecules.model import MoleculeModel, padded
    from experiments.molecules.run import BATCH

    def examples(count: int) -> Arrays:
        carbons = random.integers(1, 32, count)
        return padded([parse("C" * n + "O") for n in carbons], 32) | {"targets": (carbons / 8 - 2).astype(np.float32)}

    config = layered(Config(), path, settings)
    return Workload(config, partial(MoleculeModel, config.model), examples, MoleculeModel.__call__, lambda _: BATCH)


def abstract_image_model(config: Config, shape: ImageShape, classes: Sequence[str]) -> tuple[nnx.GraphDef, Weights]:
    return abstract_model(partial(ImageModel, config.model, shape, classes=classes))


def owned(settings: Settings, experiment: str | Path | None = None) -> Settings:
    """Of settings for many kinds, those that the experiment's kinds own."""
    keys = set(owned_keys(Config(), experiment, settings))
    return {key: value for key, value in settings.items() if key in keys}


def abstract(arrays: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
