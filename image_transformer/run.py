"""A trained model as users hold it: NumPy arrays in and out, in any number."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from image_transformer import devices
from image_transformer.config import Config
from image_transformer.config_file import read_config
from image_transformer.errors import UserError, require
from image_transformer.layers.sampling import Sampling, sample
from image_transformer.model.image_model import ImageModel
from image_transformer.training import checkpoints
from image_transformer.training.folder import RunFolder
from image_transformer.training.step import Weights, scored_item, split


def load(path: str | Path) -> "Run":
    """The run in a folder, at its latest checkpoint. Nothing in the folder is executed."""
    devices.use_cores()
    folder = RunFolder(path)
    image_shape = tuple(folder.record["data"]["image_shape"])
    step = checkpoints.latest_step(folder.checkpoints)
    if step is None:
        raise UserError(f"{path} has no checkpoint yet. Let it train for longer.")
    config = read_config(folder.config_file)
    graph, shapes = split(nnx.eval_shape(lambda: ImageModel(config.model, image_shape, nnx.Rngs(0))))
    weights = checkpoints.restore(folder.checkpoints, step, scored_item(config.optimizer), shapes)
    return Run(nnx.merge(graph, weights), config, folder, step)


class Run:
    """Images are uint8 arrays, [N, H, W, C]."""

    def __init__(self, model: ImageModel, config: Config, folder: RunFolder, step: int) -> None:
        self.model, self.config, self.folder, self.step = model, config, folder, step
        self.image_shape = model.order.image_shape
        graph, self._weights = split(model)

        def draw(weights: Weights, numbers: jax.Array, seed: jax.Array, sampling: Sampling) -> jax.Array:
            tokens = sample(nnx.merge(graph, weights), seed, numbers, sampling)
            return model.order.to_images(tokens).astype(np.uint8)

        self._draw = jax.jit(draw)
        self._bits = jax.jit(lambda weights, images: nnx.merge(graph, weights).bits(images))
        self._log_probs = jax.jit(lambda weights, images: nnx.merge(graph, weights).log_probs(images))

    def __repr__(self) -> str:
        return f"Run({str(self.folder.path)!r}, step={self.step}, image_shape={self.image_shape})"

    @property
    def order(self) -> np.ndarray:
        """int [H, W, C]: a value's distribution depends only on lower-numbered values."""
        return self.model.order.ranks()

    def bits(self, images: np.ndarray, batch_size: int | None = None) -> np.ndarray:
        """float32 [N, H, W, C]: the bits spent on each value."""
        images = self._checked(images)
        return joined(self.bits_in_batches(images.__getitem__, len(images), batch_size), images.shape, np.float32)

    def log_probs(self, images: np.ndarray) -> np.ndarray:
        """float32 [N, H, W, C, 256]: each value's whole distribution, in natural logarithms."""
        images = self._checked(images)
        largest = batch_that_fits(self._scoring_bytes() + math.prod(self.image_shape) * self._distribution_bytes())
        batches = devices.in_batches(
            lambda indices: self._log_probs(self._weights, devices.shard(images[indices])),
            len(images),
            largest,
        )
        return joined(batches, (*images.shape, 256), np.float32)

    def sample(
        self,
        count: int = 16,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> np.ndarray:
        """uint8 [count, H, W, C]. Temperature 1 draws from the model's own distribution, and 0 is greedy."""
        batches = self.sample_in_batches(count, Sampling(float(temperature), top_k, top_p), seed)
        return joined(batches, (count, *self.image_shape), np.uint8)

    def bits_in_batches(
        self, fetch: Callable[[np.ndarray], np.ndarray], count: int, batch_size: int | None = None
    ) -> Iterator[np.ndarray]:
        """`bits` of more images than memory holds. `fetch` gives the images at some indices."""
        require(batch_size is None or batch_size >= 1, f"The batch size must be at least 1, not {batch_size}.")
        largest = batch_size or batch_that_fits(self._scoring_bytes())
        return devices.in_batches(
            lambda indices: self._bits(self._weights, devices.shard(fetch(indices))), count, largest
        )

    def sample_in_batches(self, count: int, sampling: Sampling, seed: int) -> Iterator[np.ndarray]:
        """`sample` of more images than memory holds."""
        sampling.check()
        require(count >= 0, f"The number of samples cannot be {count}.")
        require(0 <= seed < 2**32, f"The seed must be from 0 to 2^32 - 1, not {seed}.")
        cache = jax.tree.leaves(jax.eval_shape(lambda: self.model.empty_cache(1)))
        image_bytes = 2 * sum(ring.size * ring.dtype.itemsize for ring in cache)
        image_bytes += self.model.passes.shape[1] * self._distribution_bytes()
        return devices.in_batches(
            lambda numbers: self._draw(self._weights, devices.shard(numbers), np.uint32(seed), sampling),
            count,
            batch_that_fits(image_bytes),
        )

    def _checked(self, images: np.ndarray) -> np.ndarray:
        images = np.asarray(images)
        require(
            images.dtype == np.uint8 and images.shape[1:] == self.image_shape,
            f"This run takes uint8 images of shape [N, {str(self.image_shape)[1:-1]}], "
            f"not {images.dtype} of shape {list(images.shape)}.",
        )
        return images

    def _scoring_bytes(self) -> int:
        """Roughly what is alive at once for one image: a layer's activations and attention scores."""
        config, reach = self.config.model, max(pattern.lookback for pattern in self.model.layout.patterns)
        return 4 * len(self.model.order) * (8 * config.width + 2 * config.feed_forward + 3 * config.heads * reach)

    def _distribution_bytes(self) -> int:
        return 4 * 256 * 3 * (1 if self.config.model.distribution == "categorical" else self.config.model.components)


def batch_that_fits(image_bytes: int) -> int:
    """A power of two for each device, at least one."""
    return jax.local_device_count() << max((devices.spare_bytes() // image_bytes).bit_length() - 1, 0)


def joined(batches: Iterator[np.ndarray], shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Like np.concatenate, without holding everything twice."""
    whole: np.ndarray = np.empty(shape, dtype)
    start = 0
    for batch in batches:
        whole[start : start + len(batch)] = batch
        start += len(batch)
    return whole
