"""Whether a model's likelihood is honest: causal, normalised, and the same with the KV cache."""

from dataclasses import asdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.cascade import Cascade
from image_transformer.config import CascadeConfig, Config
from image_transformer.data.source import DataConfig, ImageShape, image_shape_of
from image_transformer.layers.decoding import decode
from image_transformer.messages import require
from image_transformer.model.image_model import Batch, ImageModel, ModelConfig
from image_transformer.model.sampling import ImageDecoder
from image_transformer.run import Run
from image_transformer.training.weights import abstract_model

MOST_VALUES = 2**18  # of the images that test causality, which is enough for every rank of an 8 x 8 image
TOLERANCE = 5e-3  # a sharp mixture magnifies float32's rounding to a fifth of this


class Checked(NamedTuple):
    """These are the largest errors that were found, in nats. They are relative for log-probabilities below -1."""

    normalisation: float  # of the logarithm of a distribution's sum
    likelihood: float  # of a value's bits, against its entry in its distribution
    decoding: float  # of a distribution with the KV cache, against the forward pass


def check(model: Config | Run | ImageModel, image_shape: ImageShape | None = None, seed: int = 0) -> Checked:
    """Check that a model is causal, that its distributions sum to one, and that cached decoding gives the same ones.

    A run or a model is checked with its own weights. A config gets random ones, none of them zero, at `image_shape`
    or else at its data's size, 32 x 32 unless set. A failure raises UserError, which says what is wrong and where.
    """
    require(not isinstance(model, Cascade | CascadeConfig), "Check the stages of a cascade one at a time.")
    random = np.random.default_rng(seed)
    run = in_float32(model, image_shape, random)
    levels, dtype = run.alphabet.levels, run.alphabet.dtype
    image, ranks = random.integers(0, levels, (1, *run.image_shape), dtype), run.order
    given = run.given({"images": image, "labels": np.zeros(1, np.int32)})
    log_probs = run.log_probs(image, **given)

    def largest(errors: np.ndarray, tolerance: float, fault: str) -> float:
        row, column, channel = np.unravel_index(errors.argmax(), errors.shape)[1:4]  # NaN counts as the largest
        where = f"by {errors.max():.2g} nats at row {row}, column {column}, channel {channel}"
        require(errors.max() <= tolerance, f"The model {fault}: {where}.")
        return float(errors.max())

    normalisation = largest(np.abs(jax.nn.logsumexp(log_probs, -1)), 1e-4, "has an output that does not sum to one")

    # Each image is changed from one rank on. Only later distributions may move, and they must not move by a bit.
    cuts = random.permutation(np.unique(ranks))[
        : max(MOST_VALUES * 256 // max(levels, 256) // ranks.size, 8 if levels <= 256 else 2), None, None, None
    ]
    same = image.repeat(len(cuts), 0)
    changed = np.where(ranks < cuts, same, (same + random.integers(1, levels, same.shape)) % levels).astype(dtype)
    repeated = {keyword: array.repeat(len(cuts), 0) for keyword, array in given.items()}
    moved = difference(run.log_probs(changed, **repeated), run.log_probs(same, **repeated)).max(-1)
    largest(moved * (ranks <= cuts), 0, "is not causal. A value moves its own distribution or an earlier one")

    own = np.take_along_axis(log_probs, image[..., None], -1)[..., 0]
    claimed = -np.log(2) * run.bits(image, **given)
    likelihood = largest(difference(claimed, own), TOLERANCE, "has a log_likelihood that differs from its log_probs")
    decoded = np.asarray(run.on_one_device(decoded_log_probs)({"images": image, **given}))
    decoding = largest(difference(decoded, log_probs), TOLERANCE, "decodes with its KV cache unlike its forward pass")
    losses = run.on_one_device(type(run.model).loss_and_metrics)({"images": image, **given})
    require(np.isfinite(losses["loss"]).all(), "The model's loss is not finite.")
    return Checked(normalisation, likelihood, decoding)


def in_float32(model: Config | Run | ImageModel, shape: ImageShape | None, random: np.random.Generator) -> Run:
    """The model as a run whose rounding is fine enough for the checks."""
    devices.use_cores()
    run = Run(model, Config(data_of(model.config), model.config)) if isinstance(model, ImageModel) else model
    if isinstance(run, Run):
        config, kind, shape, classes = run.config, type(run.model), run.image_shape, run.classes
    else:
        config, kind, shape, classes = run, ImageModel, shape or image_shape_of(run.data), ("a", "b")
    graph, shapes = abstract_model(lambda rngs: kind(config.model.replace(precision="float32"), shape, rngs, classes))

    def noise(like: Array) -> Array:
        return jnp.asarray(random.normal(0, config.model.width**-0.5, like.shape), like.dtype)

    return Run(nnx.merge(graph, run.weights if isinstance(run, Run) else jax.tree.map(noise, shapes)), config)


def data_of(model: ModelConfig) -> DataConfig:
    return DataConfig(**asdict(model.alphabet), fit="patches" if model.of_patches else "resize")


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = first.clip(-1e4), second.clip(-1e4)  # a value may be impossible under both
    return np.abs(first - second) / np.abs(second).clip(1)


def decoded_log_probs(model: ImageModel, batch: Batch) -> Array:
    """The distributions that the decoding loop has, when it is made to choose the images' own values."""
    tokens = model.order.to_tokens(batch["images"]).astype(jnp.int32)

    def keep(seen: Array, log_probs: Array, positions: Array, channel: int) -> tuple[Array, Array]:
        return seen.at[:, positions, channel].set(log_probs), tokens[:, positions, channel]

    # Unused lanes land in the spare row.
    seen = jnp.zeros((len(tokens), tokens.shape[1] + 1, tokens.shape[2], model.config.alphabet.levels))
    return model.order.to_images(decode(ImageDecoder(model, batch), len(tokens), keep, seen)[0][:, :-1])
