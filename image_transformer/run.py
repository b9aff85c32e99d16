"""A trained image model as users hold it: NumPy arrays in and out, in any number."""

import copy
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
from image_transformer.model.image_model import Batch, ImageModel
from image_transformer.model.sampling import sample_images, sampling_arguments
from image_transformer.sampler import Labels, Level, Sampler, Sources, holes_in
from image_transformer.tiles import (
    PIXELS_AT_ONCE,
    SCORING_SIDE,
    Tiles,
    require_drawable,
    sees_no_lower_row,
    tie_to_one_size,
)
from image_transformer.training.batches import Arrays, in_batches, joined, picker, power_of_two
from image_transformer.training.folder import RunFolder
from image_transformer.training.runs import TrainedModel, open_run, restore
from image_transformer.training.weights import Weights, abstract_model, count_parameters

PRETRAINED = Path(__file__).resolve().parent / "pretrained"
SHIPPED = {"pretrained" + f":{path.name}" * (path.name != "default"): path for path in sorted(PRETRAINED.iterdir())}
MOST_WHOLE_PIXELS = 2**22  # a pass over more would take over 50 GB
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
        self.tie, self.alphabet = tie_to_one_size(self.model), self.model.config.alphabet
        self._attention, self._features = self.compiled(attention_weights), self.compiled(mean_states)

    def __repr__(self) -> str:
        return f"Run({self.name!r}, step={self.step}, image_shape={self.image_shape})"

    def _repr_html_(self) -> str:
        config, (height, width, channels) = self.config.model, self.image_shape
        score, labels = self.validation, self.label_names
        rows = {
            "Run": self.name,
            "Data": f"{self.config.data.source}, {width} x {height}, {self.alphabet.title(channels)}",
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
        """The autoregressive order, as a rank for each value, int [H, W, C]. A value depends only on lower ranks."""
        return self.model.order.ranks()

    def bits(self, images: np.ndarray, labels: Labels = None, sources: Sources = None, **given: Any) -> np.ndarray:
        """Each value's negative log-likelihood in bits, float32 [N, H, W, C]. Their mean is bits/dim."""
        given |= {"labels": labels, "sources": sources}
        if not self.takes_tiles(shape := self.shape_of(images)):
            return joined(self.bits_in_batches(picker(self.inputs(images, **given)), len(images)), len(images), shape)
        arrays = self.inputs_at(self.tiles.padded(self.checked(images, shape)), False, given)
        return self.tiles.bits(arrays | self.given(arrays))[:, : shape[0], : shape[1]]

    def log_probs(self, images: np.ndarray, labels: Labels = None, sources: Sources = None, **given: Any) -> np.ndarray:
        """Each value's distribution given the earlier ones, float32 [N, H, W, C, levels], in natural logarithms."""
        arrays = self.inputs(images, labels=labels, sources=sources, **given)
        size = batch_size(layer_bytes(self.model) + math.prod(self.image_shape) * distribution_bytes(self.model))
        batches = mapped(self._log_probs, picker(arrays), len(images), size)
        return joined(batches, len(images), (*self.image_shape, self.alphabet.levels))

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
        """The self-attention weights, float32 [layers, heads, H, W], with which one value of one image is predicted.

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
        """A run with the same weights, for images of another size. The model must have no absolute positions."""
        config, shape = self.config.model, (height, width, self.image_shape[2])
        require(
            config.positions == "none",
            f"This run has {config.positions} positions, which tie it to one size. To sample at others, "
            'train with model.positions = "none" and rotary or relative positions.',
        )
        require_drawable(height, width)
        small = height * width <= MOST_WHOLE_PIXELS
        require(small, f"One whole pass takes up to {MOST_WHOLE_PIXELS:,} pixels, not {width:,} x {height:,}.")
        graph, shapes = abstract_model(lambda rngs: type(self.model)(config, shape, rngs, self.classes))
        fits = jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, self.weights)
        require(fits, "A part of this run has weights that tie it to one size.")
        return Run(
            nnx.merge(graph, self.weights), self.config, self.folder, self.step, self.checkpoint, self.validation
        )

    def with_weights(self, weights: Weights) -> "Run":
        """A copy scores and samples with other weights, through the programs that this run has compiled."""
        twin = copy.copy(self)
        twin.weights = devices.replicate(weights)
        twin.model = nnx.merge(self.graph, twin.weights)
        programs = {name: own.func for name, own in vars(self).items() if isinstance(own, partial)}
        vars(twin).update({name: partial(program, twin.weights) for name, program in programs.items()})
        vars(twin).pop("tiles", None)
        return twin

    @cached_property
    def tiles(self) -> Tiles:
        return Tiles(self.model, self.weights)

    def takes_tiles(self, shape: tuple[int, ...]) -> bool:
        return shape != self.image_shape or (not self.tie and shape[0] * shape[1] > SCORING_SIDE**2)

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
        mask, shape = given.pop("mask", None), self.shape_of(images)
        require_drawable(*shape[:2])
        images, sampler = self.checked(images, shape), self.sampler(temperature, top_k, top_p, seed, guidance)
        if (known := given.get("known")) is not None and "known" in self.conditioners and mask is None:
            require(not keep_rows, "`known` already says what is kept, so it takes no rows to keep.")
            known = self.conditioners["known"].checked(known, len(images), shape)
            images, mask = known.clip(0).astype(np.uint8), known[..., 0] < 0
        holes = holes_in(images, keep_rows, mask)
        if mask is not None and "known" not in self.conditioners:
            self.require_exact(holes)
        if self.takes_tiles(shape):
            images, holes = self.tiles.padded(images), self.tiles.padded(holes)
        if "known" in self.conditioners and (keep_rows or mask is not None):
            given["known"] = np.where(holes[..., None], np.int16(-1), images)
        arrays = self.inputs_at(images, True, given) | {"numbers": np.arange(len(images)), "holes": holes}
        for keyword, part in self.conditioners.items():
            cure = f"Use {part.command}." if part.command else f"Pass `{keyword}`."
            has_it = keep_rows or mask is not None or keyword in arrays
            require(has_it, f"This run samples only when it is given the {part.noun}. {cure}")
        return (batch[:, : shape[0], : shape[1]] for batch in sampler(arrays))

    def require_exact(self, holes: np.ndarray) -> None:
        """Keeping a pixel that comes after a hole would ignore what it says of that hole."""
        stride = max((part.input_stride for part in self.conditioners.values()), default=0)
        # A square of a low-resolution image that is wider than the wavefront leans shows a pixel its lower rows.
        by_rows = sees_no_lower_row(self.config.model) and stride <= getattr(self.config.model, "radius", 0) + 2
        flat = holes.reshape(len(holes), math.prod(holes.shape[1:]))
        exact = (flat[:, 1:] >= flat[:, :-1]).all(1) & by_rows
        if holes.shape[1:] == self.image_shape[:2]:
            first, last = (np.broadcast_to(rank, holes.shape) for rank in (self.order.min(2), self.order.max(2)))
            # Pixels of one step do not depend on each other.
            step = self.model.order.token_channels
            exact |= (
                last.max((1, 2), where=~holes, initial=-1) // step
                <= first.min((1, 2), where=holes, initial=last.size * step) // step
            )
        require(
            exact.all(),
            f"{self.name} cannot see the kept pixels that come after a hole, so it cannot complete this mask exactly.\n"
            'Use pretrained:inpaint, or train with model.conditioning = "mask".',
        )

    def levels(self, temperature: Level, guidance: Level) -> tuple[float, float]:
        """The temperature and the guidance, each 1 unless it is given. A repair is cooler, so as to pass unseen."""
        temperature = UPSCALING_TEMPERATURE if temperature is None and "known" in self.conditioners else temperature
        levels = [1 if level is None else level for level in (temperature, guidance)]
        require(not any(map(np.ndim, levels)), "Only a cascade takes a temperature or a guidance for each stage.")
        return tuple(np.array(levels, float).tolist())

    def sampler(
        self, temperature: Level, top_k: int | None, top_p: float | None, seed: int, guidance: Level
    ) -> Callable[[Arrays], Iterator[np.ndarray]]:
        """With these settings checked, this draws the "holes" of arrays whose "numbers" pick each image's noise."""
        temperature, guidance = self.levels(temperature, guidance)
        (sampling := Sampling(temperature, top_k, top_p)).check()
        require(0 <= guidance < math.inf, f"The guidance must be 0 or more, not {guidance}.")
        guides = self.model.can_be_guided or self.label_names == ("any",)
        require(guidance == 1 or guides, "Guidance needs a run with model.label_dropout, or with autoguidance.")
        settings = checked_seed(seed), *sampling_arguments(self.model, sampling, guidance)

        def sample(arrays: Arrays) -> Iterator[np.ndarray]:
            count, *shape = arrays["images"].shape
            if not self.takes_tiles(tuple(shape)):
                return mapped(self._sample, picker(arrays), count, self.sampling_batch_size, *settings)
            size = max(PIXELS_AT_ONCE // (shape[0] * shape[1]), 1)
            groups = ({name: x[start : start + size] for name, x in arrays.items()} for start in range(0, count, size))
            return (self.tiles.sample(group | self.given(group), *settings) for group in groups)

        return sample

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
    return 4 * model.config.alphabet.levels * 3 * getattr(model.distribution, "components", 1)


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
