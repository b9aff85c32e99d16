"""What every kind of run shares, whatever its data: how its training begins, and how it is opened again."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Generic

import jax
import numpy as np
from flax import nnx

from image_transformer import devices
from image_transformer.messages import require, require_library, say
from image_transformer.settings import AnyConfig
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import Row, has_tensorboard, read_metrics
from image_transformer.training.step import scored_item
from image_transformer.training.weights import abstract_model, describe, on_devices, split, with_weights


def begin(folder: RunFolder, config: AnyConfig) -> AnyConfig:
    """Call this before reading the data. For a run that resumes, it fills the config in from the stored one."""
    require_library("tomli_w", "tomli-w", "Training")
    if not has_tensorboard():
        say("This run will have no TensorBoard events. For those, run: pip install tensorboardX")
    devices.use_cores()
    return folder.resumed(config)


def restore(
    folder: RunFolder, config: Any, make_model: Callable[[nnx.Rngs], nnx.Module], checkpoint: str | int = "best"
) -> tuple[Any, Any, RunFolder, int, str, float | None]:
    """Read a checkpoint's weights into a model. The result is the arguments of `TrainedModel`, in order."""
    devices.use_cores()
    if (holder := folder.holding(checkpoint)) is not folder:
        say(f"That checkpoint of {folder.path} is from before it was made longer, in {holder.path}.")
    graph, shapes = abstract_model(make_model)
    weights, step, title = holder.read_weights(shapes, scored_item(config.optimizer), checkpoint)
    model = nnx.merge(graph, weights)
    if devices.platform() != "cpu":  # where there is a choice of precision and kernel
        say(describe(model))
    return model, config, folder, step, title, holder.checkpoints.scores().get(step)


def open_run(path: str | Path, key: str, defaults: AnyConfig, noun: str = "") -> tuple[RunFolder, AnyConfig]:
    """The folder and the config of a stored run whose metadata has this key."""
    folder = RunFolder.existing(path)
    require(key in folder.record, f"{path} is not the run of {noun or f'the {key} experiment'}.")
    return folder, folder.read_config(defaults)


class TrainedModel(Generic[AnyConfig]):
    """A model at one checkpoint of its run, which is the "best", the "latest", both, or "earlier"."""

    def __init__(
        self,
        model: Any,
        config: AnyConfig,
        folder: RunFolder | None = None,
        step: int = 0,
        checkpoint: str = "latest",
        validation: float | None = None,
    ) -> None:
        self.model, self.config, self.step, self.checkpoint = model, config, step, checkpoint
        self.folder, self.validation = folder or RunFolder("unsaved"), validation
        self.graph, weights = split(model)
        self.weights = devices.replicate(weights)

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.jsonl."""
        return read_metrics(self.folder.path)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(model, batch, *settings)`, compiled for the devices to share, with the model filled in."""
        return partial(on_devices(self.graph, function), self.weights)

    def on_one_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(model, ...)`, compiled for one device, with the model filled in."""
        return partial(jax.jit(with_weights(self.graph, function)), jax.device_get(self.weights))

    def unseen(self, hashes: np.ndarray, noun: str) -> np.ndarray:
        return leave_out(np.isin(hashes, self.folder.training_hashes()), noun)


def leave_out(seen: np.ndarray, noun: str, split: str = "train") -> np.ndarray:
    """The places of the examples that a held-out score may count."""
    require(not seen.all(), f"The run was trained on every one of these {noun}. To score them, use --split {split}.")
    if seen.any():
        say(f"The weights were trained on {seen.sum():,} of the {len(seen):,} {noun}, so only the rest count.")
    return np.flatnonzero(~seen)
