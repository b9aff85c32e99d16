"""A trained image model as users hold it: NumPy arrays in and out, in any number."""

import math
from collections.abc import Callable, Iterator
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
from image_transformer.layers.attention import Trace
from image_transformer.layers.decoding import Sampling, checked_seed
from image_transformer.layers.functional import rms_norm
from image_transformer.messages import counted, require
from image_transformer.model.image_model import Batch, ImageModel, sample_images, sampling_arguments
from image_transformer.sampler import Labels, Level, Sampler, Sources
from image_transformer.training.batches import Arrays, in_batches, joined, picker, power_of_two
from image_transformer.training.folder import RunFolder
from image_transformer.training.runs import TrainedModel, open_run, restore
from image_transformer.training.weights import abstract_model, count_parameters

PRETRAINED = Path(__file__).resolve().parent / "pretrained"
SHIPPED = {"pretrained" + f":{path.name}" * (path.name != "default"): path for path in sorted(PRETRAINED.iterdir())}
Fetch = Callable[[np.ndarray], Arrays]


def load_run(path: str | Path, model: type[ImageModel] = ImageModel, checkpoint: str | int = "best") -> "Run":
    """This is `load` for a single model."""
    require(not folder_of(path).is_cascade, f"{path} is a cascade, and one model is needed. Name a stage.")
    folder, config = open_run(folder_of(path).path, "model_class", Config(), "an image model")
    name, data = folder.record["model_class"], folder.record["data"]
    cure = "In Python, pass that class as `model`."
    require(name == model.__name__, f"{path} was trained with the model {name}, not {model.__name__}. {cure}")
    shape = tuple(data["image_shape"])
    return Run(*restore(folder, config, lambda rngs: model(config.model, shape, rngs, data["classes"]), checkpoint))


def is_shipped(path: str | Path) -> bool:
    return isinstance(path, str) and path.partition(":")[0] == "pretrained"


def folder_of(path: str | Path) -> RunFolder:
    """The folder of a run that exists. A folder of your own named pretrained is "./pretrained"."""
    if is_shipped(path):
        name, _, stage = str(path).partition("/")
        require(name in SHIPPED, f"No model ships as {name}. There are {', '.join(sorted(SHIPPED))}.")
        return RunFolder.existing(SHIPPED[name] / stage)
    return RunFolder.existing(path)


def name_of(folder: RunFolder) -> str:
    for name, path in SHIPPED.items():
        if path in (folder.path, folder.path.parent):
            return name + f"/{folder.path.name}" * (path != folder.path)
    return str(folder.path)


class Run(Sampler, TrainedModel[Config]):
    """A run is one trained model, which scores images exactly and samples them."""

    model: ImageModel
    upscaling_temperature = UPSCALING_TEMPERATURE

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name, self.conditioners = name_of(self.folder), dict(self.model.conditioners.items())
        self.image_shape, self.augmented = self.model.order.image_shape, self.model.augmentation is not None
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

    def bits_in_batches(self, fetch: Fetch, count: int, size: int | None = None) -> Iterator[np.ndarray]:
        require(size is None or size >= 1, f"The batch size must be at least 1, not {size}.")
        return mapped(self._bits, fetch, count, size or batch_size(layer_bytes(self.model)))

    def sample_in_batches(
        self,
        images: np.ndarray,
        keep_rows: int,
        temperature: Level,
        top_k: int | None,
        top_p: float | None,
        seed: int,
        guidance: Level,
        **given: Any,
    ) -> Iterator[np.ndarray]:
        sampler = self.sampler(keep_rows, temperature, top_k, top_p, seed, guidance)
        arrays = self.inputs(images, True, **given) | {"numbers": np.arange(len(images))}
        for keyword, part in self.conditioners.items():
            cure = f"Use {part.command}." if part.command else f"Pass `{keyword}`."
            require(keep_rows or keyword in arrays, f"This run samples only when it is given the {part.noun}. {cure}")
        return sampler(arrays)

    def levels(self, temperature: Level, guidance: Level) -> tuple[float, float]:
        """The temperature and the guidance, each 1 unless it is given."""
        levels = [1 if level is None else level for level in (temperature, guidance)]
        require(not any(map(np.ndim, levels)), "Only a cascade takes a temperature or a guidance for each stage.")
        return tuple(np.array(levels, float).tolist())

    def sampler(
        self, keep_rows: int, temperature: Level, top_k: int | None, top_p: float | None, seed: int, guidance: Level
    ) -> Callable[[Arrays], Iterator[np.ndarray]]:
        """With these settings checked, this samples for any arrays, whose "numbers" pick each image's noise."""
        (temperature, guidance), height = self.levels(temperature, guidance), self.image_shape[0]
        (sampling := Sampling(temperature, top_k, top_p)).check()
        require(0 <= keep_rows <= height, f"The rows to keep must be from 0 to {height}, not {keep_rows}.")
        require(0 <= guidance < math.inf, f"The guidance must be 0 or more, not {guidance}.")
        guides = self.model.can_be_guided or self.label_names == ("any",)
        require(guidance == 1 or guides, "Guidance needs a run with model.label_dropout, or with autoguidance.")
        settings = keep_rows, checked_seed(seed), *sampling_arguments(self.model, sampling, guidance)
        return lambda own: mapped(self._sample, picker(own), len(own["numbers"]), self.sampling_batch_size, *settings)

    @cached_property
    def sampling_batch_size(self) -> int:
        return sampling_batch_size(self.model)

    def given(self, examples: Arrays) -> Arrays:
        given = {keyword: np.asarray(array) for keyword, array in self.model.given(examples).items()}  # type: ignore[arg-type]
        return given | ({"labels": given["labels"] % len(self.label_names)} if "labels" in given else {})  # -1 is "any"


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
