"""A trained image model as users hold it: NumPy arrays in and out, in any number."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from tabulate import tabulate

from image_transformer import devices
from image_transformer.config import Config
from image_transformer.constants import UPSCALING_TEMPERATURE
from image_transformer.data.source import ImageShape
from image_transformer.layers.attention import Trace
from image_transformer.layers.decoding import Sampling, checked_seed
from image_transformer.layers.functional import rms_norm
from image_transformer.messages import counted, require
from image_transformer.model.image_model import Batch, ImageModel, sample_images, sampling_arguments
from image_transformer.training.batches import Arrays, in_batches, joined, picker, power_of_two
from image_transformer.training.folder import RunFolder
from image_transformer.training.runs import TrainedModel, open_run, restore
from image_transformer.training.weights import abstract_model, count_parameters

PRETRAINED = Path(__file__).parent / "pretrained"
MOST_IMAGES = 10**7  # in one call
Labels = int | str | Sequence[int | str] | np.ndarray | None
Sources = np.ndarray | None
Fetch = Callable[[np.ndarray], Arrays]


def load(path: str | Path, model: type[ImageModel] = ImageModel, checkpoint: str | int = "best") -> "Run":
    """Open the run in a folder, or "pretrained". Nothing in the folder is executed, so import your own kinds first.

    `checkpoint` is "best" on validation, "latest" or a step. `model` is any subclass that the run was trained with.
    """
    folder, config = open_run(folder_of(path).path, "model_class", Config(), "an image model")
    name, data = folder.record["model_class"], folder.record["data"]
    cure = "In Python, pass that class as `model`."
    require(name == model.__name__, f"{path} was trained with the model {name}, not {model.__name__}. {cure}")
    shape = tuple(data["image_shape"])
    return Run(*restore(folder, config, lambda rngs: model(config.model, shape, rngs, data["classes"]), checkpoint))


def folder_of(path: str | Path) -> RunFolder:
    """The folder of a run that exists. A folder of your own named pretrained is "./pretrained"."""
    return RunFolder.existing(PRETRAINED if path == "pretrained" else path)


class Run(TrainedModel[Config]):
    """A run scores and samples images, which are uint8 arrays of [N, H, W, C].

    Each conditioner takes its input by a keyword. `labels` is one class's name or number for all the images, or one
    for each. `sources` are the low-resolution images; where there are whole images, it can shrink those.
    """

    model: ImageModel

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name = "pretrained" if self.folder.path == PRETRAINED else str(self.folder.path)
        self.image_shape, self.augmented = self.model.order.image_shape, self.model.augmentation is not None
        self.conditioners: dict[str, Any] = dict(self.model.conditioners.items())
        self.classes: tuple[str, ...] = getattr(self.conditioners.get("labels"), "classes", ())
        self.label_names: tuple[str, ...] = getattr(self.conditioners.get("labels"), "names", ())  # with any "any"
        self._bits, self._log_probs = self.compiled(type(self.model).bits), self.compiled(type(self.model).log_probs)
        self._sample = self.compiled(sample_images)
        self._attention, self._features = self.compiled(attention_weights), self.compiled(mean_states)

    def __repr__(self) -> str:
        return f"Run({self.name!r}, step={self.step}, image_shape={self.image_shape})"

    def _repr_html_(self) -> str:
        config, (height, width, channels) = self.config.model, self.image_shape
        score, labels = self.folder.checkpoints.scores().get(self.step), self.label_names
        rows = {
            "Run": self.name,
            "Data": f"{self.config.data.source}, {width} x {height}, {'RGB' if channels == 3 else 'grey'}",
            "Model": f"{count_parameters(self.model):,} parameters in {counted(config.layers, 'layer')} of width "
            f"{config.width}",
            "Parts": ", ".join((config.order, config.embedding, config.attention, config.distribution)),
            "Given": " and ".join(f"the {part.noun}" for part in self.conditioners.values()),
            "Labels": ", ".join(labels[:12]) + ", ..." * (len(labels) > 12),
            "Sampling": counted(len(self.model.order.passes), "pass", "passes"),
            "Checkpoint": f"step {self.step:,}, the {self.checkpoint}" + ", trained with augmentation" * self.augmented,
            "Validation": score and f"{score:.4f} bits/dim",
        }
        return str(tabulate([row for row in rows.items() if row[1]], tablefmt="html", disable_numparse=True))

    @property
    def order(self) -> np.ndarray:
        """Each value has a rank, int [H, W, C], and its distribution depends only on values of lower rank."""
        return self.model.order.ranks()

    def bits(self, images: np.ndarray, labels: Labels = None, sources: Sources = None, **given: Any) -> np.ndarray:
        """The model spends these bits on each value, float32 [N, H, W, C]."""
        arrays = self.inputs(images, labels=labels, sources=sources, **given)
        return joined(self.bits_in_batches(picker(arrays), len(images)), len(images), self.image_shape)

    def log_probs(self, images: np.ndarray, labels: Labels = None, sources: Sources = None, **given: Any) -> np.ndarray:
        """Each value has this distribution, float32 [N, H, W, C, 256], in natural logarithms."""
        arrays = self.inputs(images, labels=labels, sources=sources, **given)
        size = batch_size(layer_bytes(self.model) + math.prod(self.image_shape) * distribution_bytes(self.model))
        batches = mapped(self._log_probs, picker(arrays), len(images), size)
        return joined(batches, len(images), (*self.image_shape, 256))

    def attention(
        self,
        image: np.ndarray,
        row: int,
        column: int,
        channel: int = 0,
        labels: Labels = None,
        sources: Sources = None,
        **given: Any,
    ) -> np.ndarray:
        """Self-attention has these weights, float32 [layers, heads, H, W], when one value of one image is predicted.

        Each map sums to one. A token's weight lies on the pixel that the token predicts.
        """
        sources = None if sources is None else np.reshape(sources, (-1, *np.shape(sources)[-3:]))
        arrays = self.inputs(np.asarray(image)[None], labels=labels, sources=sources, **given)
        (weights,) = mapped(self._attention, picker(arrays), 1, 1, self.model.order.token_at(row, column, channel))
        return self.model.order.on_image(weights[0]).sum(-1)

    def features(
        self, images: np.ndarray, layer: int | None = None, labels: Labels = None, sources: Sources = None, **given: Any
    ) -> np.ndarray:
        """An image's features are its mean token vector after a layer, float32 [N, width]. Layer 0 is the embedding.

        With no layer, this gives all of them: [N, layers + 1, width].
        """
        config, arrays = self.config.model, self.inputs(images, labels=labels, sources=sources, **given)
        require(layer in (None, *range(config.layers + 1)), f"The layer is from 0 to {config.layers}, not {layer}.")
        batches = mapped(self._features, picker(arrays), len(images), batch_size(layer_bytes(self.model)))
        if layer is None:
            return joined(batches, len(images), (config.layers + 1, config.width))
        return joined((batch[:, layer] for batch in batches), len(images), (config.width,))

    def sample(
        self,
        count: int = 16,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        labels: Labels = None,
        sources: Sources = None,
        guidance: float = 1.0,
        **given: Any,
    ) -> np.ndarray:
        """The model samples images, uint8 [count, H, W, C]. Temperature 1 is its own distribution, and 0 is greedy."""
        return self.complete(self.blank(count), 0, temperature, top_k, top_p, seed, labels, sources, guidance, **given)

    def upscale(
        self,
        sources: np.ndarray,
        temperature: float = UPSCALING_TEMPERATURE,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        **given: Any,
    ) -> np.ndarray:
        """Super-resolution samples one image, uint8 [N, H, W, C], for each low-resolution one."""
        return self.sample(len(sources), temperature, top_k, top_p, seed, sources=sources, **given)

    def complete(
        self,
        images: np.ndarray,
        keep_rows: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        labels: Labels = None,
        sources: Sources = None,
        guidance: float = 1.0,
        **given: Any,
    ) -> np.ndarray:
        """Completion keeps each image's top rows and samples the rest. Repeat an image to get several."""
        sampling, given = Sampling(float(temperature), top_k, top_p), given | {"labels": labels, "sources": sources}
        batches = self.sample_in_batches(images, keep_rows, sampling, seed, guidance, **given)
        return joined(batches, len(images), self.image_shape, np.uint8)

    def resized(self, height: int, width: int) -> "Run":
        """The same weights make a model of pictures of another size."""
        config, shape = self.config.model, (height, width, self.image_shape[2])
        require(
            config.positions == "none",
            f"This run has {config.positions} positions, which tie it to one size. To sample at others, "
            'train with model.positions = "none" and rotary or relative positions.',
        )
        require(min(height, width) >= 1, f"A picture cannot be {width} x {height}.")
        graph, shapes = abstract_model(lambda rngs: type(self.model)(config, shape, rngs, self.classes))
        fits = jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, self.weights)
        require(fits, "A part of this run has weights that tie it to one size.")
        return Run(nnx.merge(graph, self.weights), self.config, self.folder, self.step, self.checkpoint)

    # The same, a batch at a time, for more images than memory holds.

    def blank(self, count: int) -> np.ndarray:
        """These images are to be sampled over, and take no memory."""
        require(0 <= count <= MOST_IMAGES, f"One call samples from 0 to {MOST_IMAGES:,} images, not {count:,}.")
        return np.broadcast_to(np.uint8(0), (count, *self.image_shape))

    def bits_in_batches(self, fetch: Fetch, count: int, size: int | None = None) -> Iterator[np.ndarray]:
        require(size is None or size >= 1, f"The batch size must be at least 1, not {size}.")
        return mapped(self._bits, fetch, count, size or batch_size(layer_bytes(self.model)))

    def sample_in_batches(
        self, images: np.ndarray, keep_rows: int, sampling: Sampling, seed: int, guidance: float = 1.0, **given: Any
    ) -> Iterator[np.ndarray]:
        sampling.check()
        height, count, parts = self.image_shape[0], len(images), self.conditioners
        require(0 <= keep_rows <= height, f"The rows to keep must be from 0 to {height}, not {keep_rows}.")
        require(0 <= guidance < math.inf, f"The guidance must be 0 or more, not {guidance}.")
        guides = any(part.guides for part in parts.values())
        require(guidance == 1 or guides, "Guidance needs a run with model.label_dropout.")
        arrays = self.inputs(images, True, **given) | {"numbers": np.arange(count)}
        for keyword, part in parts.items():
            cure = f"Use {part.command}." if part.command else f"Pass `{keyword}`."
            require(keep_rows or keyword in arrays, f"This run samples only when it is given the {part.noun}. {cure}")
        settings = keep_rows, checked_seed(seed), *sampling_arguments(self.model, sampling, guidance)
        return mapped(self._sample, picker(arrays), count, self.sampling_batch_size, *settings)

    @cached_property
    def sampling_batch_size(self) -> int:
        return sampling_batch_size(self.model)

    def inputs(self, images: np.ndarray, sampling: bool = False, /, **given: Any) -> Arrays:
        """A user's arrays, checked, become a batch for the model."""
        arrays, count = {"images": checked_images(images, self.image_shape)}, len(images)
        told = " and ".join(f"the {part.noun}" for part in self.conditioners.values()) or "nothing"
        for keyword in given.keys() - self.conditioners.keys():
            require(given[keyword] is None, f"This run takes no {keyword}: it is conditioned on {told}.")
        for keyword, part in self.conditioners.items():
            own = given.get(keyword)
            array = part.default(count, sampling) if own is None else part.checked(own, count, self.image_shape)
            arrays |= {} if array is None else {keyword: array}
        return arrays

    def given(self, examples: Arrays) -> Arrays:
        """These are the conditioners' inputs that belong to some of a data set's examples, by keyword."""
        given = {keyword: np.asarray(array) for keyword, array in self.model.given(examples).items()}  # type: ignore[arg-type]
        return given | ({"labels": given["labels"] % len(self.label_names)} if "labels" in given else {})  # -1 is "any"


def checked_images(images: np.ndarray, shape: ImageShape) -> np.ndarray:
    images = np.asarray(images)
    require(
        images.dtype == np.uint8 and images.shape[1:] == shape,
        f"This run takes uint8 images of shape [N, {str(shape)[1:-1]}], "
        f"not {images.dtype} of shape {list(images.shape)}. read_images brings files to any size.",
    )
    return images


def mapped(function: Callable[..., Array], fetch: Fetch, count: int, size: int, *rest: object) -> Iterator[np.ndarray]:
    with devices.if_memory_runs_out("Pass fewer images at a time, or give evaluate a lower --batch-size."):
        yield from in_batches(lambda batch: function(batch, *rest), fetch, count, size)


def attention_weights(model: ImageModel, batch: Batch, token: Array) -> Array:
    """One token's weight on every token, [batch, layers, heads, tokens]."""
    model.forward(batch, trace=(trace := Trace()))
    return trace.weights(token[None])[:, :, :, 0]


def mean_states(model: ImageModel, batch: Batch) -> Array:
    """The normalised token vectors before the first layer and after each, averaged: [batch, layers + 1, width]."""
    model.forward(batch, trace=(trace := Trace()))
    return jnp.stack([rms_norm(x.astype(jnp.float32)).mean(1) for x in trace.states], 1)


def batch_size(image_bytes: int) -> int:
    """How many images fit at once, by a rough count of one's memory: a power of two for each device, at least one."""
    return jax.device_count() << max((devices.spare_bytes() // image_bytes).bit_length() - 1, 0)


def layer_bytes(model: ImageModel) -> int:
    """The bytes of a layer's activations and attention scores."""
    config, reach = model.config, max(pattern.lookback for pattern in model.layout.patterns if pattern)
    return 4 * len(model.order) * (8 * config.width + 2 * config.feed_forward + 3 * config.heads * reach)


def distribution_bytes(model: ImageModel) -> int:
    return 4 * 256 * 3 * getattr(model.distribution, "components", 1)


def sampling_batch_size(model: ImageModel) -> int:
    lanes, config, parts = model.order.passes.shape[1], model.config, model.conditioners.values()
    cache = jax.eval_shape(partial(model.transformer.empty_cache, 1, model.layout, lanes))
    # Each value has its noise and a few copies.
    image_bytes = 16 * math.prod(model.order.image_shape) + 8 * sum(part.encoded_size for part in parts)
    if devices.platform() == "cpu":  # where only what is read at every step must fit
        cache, image_bytes = [layer.kv.nearby or layer for layer in cache], 0
    cache_bytes = sum(ring.size * ring.dtype.itemsize for ring in jax.tree.leaves(cache))
    cells = sum(part.memory_length for part in parts)
    memory_bytes = 4 * cells * (2 * config.layers * config.width + 3 * config.heads * cells)
    size = batch_size(2 * cache_bytes + image_bytes + memory_bytes + lanes * distribution_bytes(model))
    # A CPU gains nothing from more tokens in a pass than this, and a smaller batch needs less padding.
    return min(size, jax.device_count() * power_of_two(-(-64 // lanes))) if devices.platform() == "cpu" else size
