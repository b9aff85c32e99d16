"""A trained model as users hold it: NumPy arrays in and out, in any number."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from image_transformer import devices
from image_transformer.batching import Arrays, in_batches, joined, picker
from image_transformer.config import UPSCALING_TEMPERATURE, Config, ImageShape
from image_transformer.errors import require
from image_transformer.layers.sampling import Sampling, checked_seed
from image_transformer.messages import counted, say
from image_transformer.model.drawing import draw_images
from image_transformer.model.image_model import ImageModel
from image_transformer.model.inspection import attention_weights, mean_states
from image_transformer.trained import batch_sizes
from image_transformer.trained.inputs import ANY, Labels, checked_images, label_numbers, require_count
from image_transformer.trained.summary import summary_html
from image_transformer.training.folder import RunFolder
from image_transformer.training.metrics import Row, read_metrics
from image_transformer.training.state import scored_item
from image_transformer.training.weights import Weights, describe, on_devices, outline, split

PRETRAINED = Path(__file__).parent.parent / "pretrained"


def load(path: str | Path, model: type[ImageModel] = ImageModel, checkpoint: str | int = "best") -> "Run":
    """The run in a folder, or "pretrained". Nothing in the folder is executed.

    `checkpoint` is "best" on validation, "latest" or a step. `model` is the subclass that the run was trained with.
    """
    devices.use_cores()
    folder = folder_of(path)
    record = folder.record
    require("model_class" in record, f"{path} is not the run of an image model.")
    require(
        record["model_class"] == model.__name__,
        f"{path} was trained with the model {record['model_class']}, not {model.__name__}. "
        "In Python, pass that class as `model`.",
    )
    config, data = folder.read_config(Config()), record["data"]
    graph, shapes = outline_for(config, tuple(data["image_shape"]), data["classes"], model)
    weights, step, title = folder.read_weights(shapes, scored_item(config.optimizer), checkpoint)
    run = Run(nnx.merge(graph, weights), config, folder, step, data["classes"], title)
    if devices.platform() != "cpu":  # where there is a choice of precision and kernel
        say(describe(run.model))
    return run


def folder_of(path: str | Path) -> RunFolder:
    """Of a run that exists. A folder of your own named pretrained is "./pretrained"."""
    return RunFolder.existing(PRETRAINED if path == "pretrained" else path)


def outline_for(
    config: Config, shape: ImageShape, classes: Sequence[str], model: type[ImageModel] = ImageModel
) -> tuple[nnx.GraphDef, Weights]:
    """The model without its weights, and their shapes."""
    return outline(lambda rngs: model(config.model, shape, rngs, len(classes)))


class Run:
    """Images are uint8 arrays, [N, H, W, C].

    A class-conditional run takes `labels`: one name or number for all the images, or one for each. A
    super-resolution run takes `sources`, the small images; where there are whole images it can shrink those.
    """

    def __init__(
        self,
        model: ImageModel,
        config: Config,
        folder: RunFolder,
        step: int,
        classes: Sequence[str] = (),
        checkpoint: str = "latest",  # or "best", or both
    ) -> None:
        self.model, self.config, self.folder, self.step, self.checkpoint = model, config, folder, step, checkpoint
        self.name = "pretrained" if folder.path == PRETRAINED else str(folder.path)
        self.image_shape = model.order.image_shape
        self.classes = tuple(classes) if config.model.conditioning == "class" else ()
        self.label_names = self.classes + (ANY,) * (config.model.label_dropout > 0)
        graph, weights = split(model)
        self._weights = devices.replicate(weights)
        compiled = partial(on_devices, graph)
        self._bits, self._log_probs = compiled(type(model).bits), compiled(type(model).log_probs)
        self._draw = compiled(draw_images)
        self._attention, self._features = compiled(attention_weights), compiled(mean_states)

    def __repr__(self) -> str:
        return f"Run({self.name!r}, step={self.step}, image_shape={self.image_shape})"

    def _repr_html_(self) -> str:
        score = self.folder.checkpoints.scores().get(self.step)
        checkpoint = f"step {self.step:,}, the {self.checkpoint}" + ", trained with augmentation" * self.augmented
        return summary_html(self.name, self.config.data.source, self.model, checkpoint, score, self.label_names)

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.jsonl."""
        return read_metrics(self.folder.path)

    @property
    def augmented(self) -> bool:
        return self.config.model.augmentation > 0

    @property
    def order(self) -> np.ndarray:
        """int [H, W, C]: a value's distribution depends only on lower-numbered values."""
        return self.model.order.ranks()

    def bits(self, images: np.ndarray, labels: Labels | None = None, sources: np.ndarray | None = None) -> np.ndarray:
        """float32 [N, H, W, C]: the bits spent on each value."""
        arrays = self.inputs(images, labels, sources)
        return joined(self.bits_in_batches(picker(arrays), len(images)), len(images), self.image_shape)

    def log_probs(
        self, images: np.ndarray, labels: Labels | None = None, sources: np.ndarray | None = None
    ) -> np.ndarray:
        """float32 [N, H, W, C, 256]: each value's whole distribution, in natural logarithms."""
        arrays = self.inputs(images, labels, sources)
        batches = self._map(self._log_probs, picker(arrays), len(images), batch_sizes.for_log_probs(self.model))
        return joined(batches, len(images), (*self.image_shape, 256))

    def attention(
        self,
        image: np.ndarray,
        row: int,
        column: int,
        channel: int = 0,
        labels: Labels | None = None,
        sources: np.ndarray | None = None,
    ) -> np.ndarray:
        """float32 [layers, heads, H, W]: where self-attention looks when one value of one image is predicted.

        Each map sums to one. A token's weight lies on the pixel that the token predicts.
        """
        sources = None if sources is None else np.reshape(sources, (-1, *np.shape(sources)[-3:]))
        arrays = self.inputs(np.asarray(image)[None], labels, sources)
        token = self.model.order.token_at(row, column, channel)
        (weights,) = self._map(self._attention, picker(arrays), 1, 1, token)
        return self.model.order.on_image(weights[0]).sum(-1)

    def features(
        self,
        images: np.ndarray,
        layer: int | None = None,
        labels: Labels | None = None,
        sources: np.ndarray | None = None,
    ) -> np.ndarray:
        """float32 [N, width]: the mean token vector after a layer, counted from 1; 0 is the embedding.

        With no layer, all of them: [N, layers + 1, width].
        """
        config, arrays = self.config.model, self.inputs(images, labels, sources)
        require(layer in (None, *range(config.layers + 1)), f"The layer is from 0 to {config.layers}, not {layer}.")
        batches = self._map(self._features, picker(arrays), len(images), batch_sizes.for_bits(self.model))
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
        labels: Labels | None = None,
        sources: np.ndarray | None = None,
        guidance: float = 1.0,
    ) -> np.ndarray:
        """uint8 [count, H, W, C]. Temperature 1 draws from the model's own distribution, and 0 is greedy."""
        return self.complete(self.blank(count), 0, temperature, top_k, top_p, seed, labels, sources, guidance)

    def upscale(
        self,
        sources: np.ndarray,
        temperature: float = UPSCALING_TEMPERATURE,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> np.ndarray:
        """uint8 [N, H, W, C]: one enlargement of each small image."""
        return self.sample(len(sources), temperature, top_k, top_p, seed, sources=sources)

    def complete(
        self,
        images: np.ndarray,
        keep_rows: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        labels: Labels | None = None,
        sources: np.ndarray | None = None,
        guidance: float = 1.0,
    ) -> np.ndarray:
        """uint8 [N, H, W, C]: each image with all but its top rows drawn anew. Repeat an image to get several."""
        sampling = Sampling(float(temperature), top_k, top_p)
        batches = self.draw_in_batches(images, keep_rows, sampling, seed, labels, sources, guidance)
        return joined(batches, len(images), self.image_shape, np.uint8)

    def resized(self, height: int, width: int) -> "Run":
        """The same weights as a model of pictures of another size."""
        require(
            self.config.model.positions == "none",
            f"This run has {self.config.model.positions} positions, which tie it to one size. To draw at others, "
            'train with model.positions = "none" and rotary or relative positions.',
        )
        require(min(height, width) >= 1, f"A picture cannot be {width} x {height}.")
        graph, _ = outline_for(self.config, (height, width, self.image_shape[2]), self.classes, type(self.model))
        return Run(nnx.merge(graph, self._weights), self.config, self.folder, self.step, self.classes, self.checkpoint)

    # The same, a batch at a time, for more images than memory holds.

    def blank(self, count: int) -> np.ndarray:
        """Images to draw over, which take no memory."""
        require_count(count)
        return np.broadcast_to(np.uint8(0), (count, *self.image_shape))

    def bits_in_batches(
        self, fetch: Callable[[np.ndarray], Arrays], count: int, batch_size: int | None = None
    ) -> Iterator[np.ndarray]:
        require(batch_size is None or batch_size >= 1, f"The batch size must be at least 1, not {batch_size}.")
        return self._map(self._bits, fetch, count, batch_size or batch_sizes.for_bits(self.model))

    def draw_in_batches(
        self,
        images: np.ndarray,
        keep_rows: int,
        sampling: Sampling,
        seed: int,
        labels: Labels | None = None,
        sources: np.ndarray | None = None,
        guidance: float = 1.0,
    ) -> Iterator[np.ndarray]:
        sampling.check()
        height, count = self.image_shape[0], len(images)
        require(0 <= keep_rows <= height, f"The rows to keep must be from 0 to {height}, not {keep_rows}.")
        require(0 <= guidance < math.inf, f"The guidance must be 0 or more, not {guidance}.")
        require(guidance == 1 or self.config.model.label_dropout, "Guidance needs a run with model.label_dropout.")
        require(
            keep_rows or sources is not None or self.config.model.conditioning != "small_image",
            "This run draws only from a small image. Use upscale.",
        )
        arrays = self.inputs(images, self.drawing_labels(labels, count), sources) | {"numbers": np.arange(count)}
        settings = (keep_rows, checked_seed(seed), sampling, None if guidance == 1 else float(guidance))
        return self._map(self._draw, picker(arrays), count, self._drawing_batch, *settings)

    def drawing_labels(self, labels: Labels | None, count: int) -> np.ndarray | None:
        """Each image's class as a number. Without labels that is "any", or else the classes in turn."""
        if labels is None and self.classes and not self.config.model.label_dropout:
            labels = np.arange(count) % len(self.classes)
        return self.inputs(self.blank(count), labels).get("labels")

    @cached_property
    def _drawing_batch(self) -> int:
        return batch_sizes.for_drawing(self.model)

    def _map(
        self,
        function: Callable[..., jax.Array],
        fetch: Callable[[np.ndarray], Arrays],
        count: int,
        largest: int,
        *rest: object,
    ) -> Iterator[np.ndarray]:
        with devices.if_memory_runs_out("Pass fewer images at a time, or give evaluate a lower --batch-size."):
            yield from in_batches(lambda batch: function(self._weights, batch, *rest), fetch, count, largest)

    def inputs(self, images: np.ndarray, labels: Labels | None = None, sources: np.ndarray | None = None) -> Arrays:
        """A user's arrays, checked, as a batch for the model."""
        config, arrays = self.config.model, {"images": checked_images(images, self.image_shape)}
        if self.label_names:
            require(labels is not None or config.label_dropout, "This run is class-conditional, so it needs labels.")
            given = len(self.classes) if labels is None else labels
            arrays["labels"] = label_numbers(given, self.label_names, len(images))
        else:
            require(labels is None, "This run is not class-conditional, so it takes no labels.")
        if sources is not None:
            require(config.conditioning == "small_image", "This run is not a super-resolution model.")
            arrays["sources"] = checked_images(sources, self.model.source_shape, "small images")
            require(len(sources) == len(images), f"Give {counted(len(images), 'small image')}, not {len(sources):,}.")
        return arrays
