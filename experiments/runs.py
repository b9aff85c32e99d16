"""What the runs of the music, translation and molecule experiments have in common."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from flax import nnx

from image_transformer import devices
from image_transformer.errors import require
from image_transformer.messages import say
from image_transformer.training.batches import Examples
from image_transformer.training.folder import RunFolder
from image_transformer.training.state import scored_item
from image_transformer.training.trainer import Trainer
from image_transformer.training.weights import build, describe, on_devices, outline, with_weights

Config = TypeVar("Config")


def digests(items: Iterable[bytes]) -> np.ndarray:
    """A number for each item, by which its copies are known."""
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), "<u8")


def fingerprint(*splits: np.ndarray) -> str:
    """Of the digests of each split."""
    return hashlib.sha256(digests(split.tobytes() for split in splits).tobytes()).hexdigest()[:16]


def fit(
    folder: RunFolder,
    config: Any,
    facts: dict[str, Any],
    make_model: Callable[[nnx.Rngs], nnx.Module],
    examples: tuple[Examples, Examples],  # for training and for validation
    metric: str,
    trained_on: np.ndarray,
    files: dict[str, bytes] | None = None,
) -> None:
    """Train, or resume. `facts` has one key, the experiment's name."""
    devices.use_cores()
    with folder.claim(config, facts, trained_on, files):
        model = build(make_model, config.train.seed)
        Trainer(model, *examples, config.train, config.optimizer, metric).fit(folder)


class StoredRun(Generic[Config]):
    """A run at its best checkpoint."""

    def __init__(self, path: str | Path, experiment: str, defaults: Config) -> None:
        devices.use_cores()
        self.folder = folder = RunFolder.existing(path)
        require(experiment in folder.record, f"{path} is not a run of the {experiment} experiment.")
        config: Any = folder.read_config(defaults)
        self.config: Config = config
        self.facts = folder.record[experiment]
        self.graph, shapes = outline(self.make_model)
        self.weights, self.step, self.checkpoint = folder.read_weights(shapes, scored_item(config.optimizer))
        if devices.platform() != "cpu":
            say(describe(nnx.merge(self.graph, shapes)))

    def make_model(self, rngs: nnx.Rngs) -> nnx.Module:
        raise NotImplementedError

    def compiled(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """`function(model, batch, *settings)`, which the devices share, with the model filled in."""
        return partial(on_devices(self.graph, function), self.weights)

    def on_one_device(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """The same for work that is no batch."""
        return partial(jax.jit(with_weights(self.graph, function)), jax.device_get(self.weights))

    def unseen(self, own: np.ndarray, noun: str) -> np.ndarray:
        """The places of the digests that the run has not seen."""
        seen = np.isin(own, self.folder.training_hashes())
        require(not seen.all(), f"The run has seen all these {noun}. To score them anyway, use --split train.")
        if seen.any():
            say(f"The run has seen {seen.sum():,} of these {noun}, which the score leaves out.")
        return np.flatnonzero(~seen)
