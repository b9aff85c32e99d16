"""An export's weights: one safetensors file, which stands in for a run's checkpoints."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from image_transformer.files import write_whole
from image_transformer.messages import UserError, require
from image_transformer.training.checkpoints import Checkpoints, Notes, sum_of_words

WEIGHTS = "model.safetensors"


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves under dotted names, such as transformer.layers.0.attention.query.kernel."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def write_weights(folder: Path, weights: Any, dtype: type, notes: Notes) -> None:
    arrays = {name: np.asarray(x) for name, x in by_name(weights).items()}
    largest = max(float(np.abs(x).max(initial=0)) for x in arrays.values())
    require(largest <= float(np.finfo(dtype).max), f"A weight of {largest:.3g} does not fit half precision.")
    arrays = {name: x.astype(dtype, order="C") for name, x in arrays.items()}
    metadata = {"notes": json.dumps(notes | {"checksum": int(sum_of_words(arrays, np))})}
    write_whole(folder / WEIGHTS, safetensors.numpy.save(arrays, metadata))


class ExportedWeights(Checkpoints):
    """It has one checkpoint, whose only item is the weights that the run scored with."""

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Notes]]:
        try:
            with safetensors.safe_open(self.directory / WEIGHTS, "numpy") as file:
                yield file, json.loads(file.metadata()["notes"])
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.directory / WEIGHTS} is damaged, or does not fit the config: {error}.") from error

    def steps(self) -> list[int]:
        with self.opened() as (_, notes):
            return [int(notes["step"])]

    def notes(self, step: int) -> Notes:
        with self.opened() as (_, notes):
            return notes

    def restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        ((item, shapes),) = like.items()
        with self.opened() as (file, notes):
            arrays, wanted = {name: file.get_tensor(name) for name in file.keys()}, by_name(shapes)  # noqa: SIM118
            odd = {(name, x.shape) for name, x in arrays.items()} ^ {(name, x.shape) for name, x in wanted.items()}
            require(not odd, f"they differ in {min(odd, default=[''])[0]}")
            require(sum_of_words(arrays, np) == notes["checksum"], "its checksum is wrong")
        leaves = [jax.device_put(arrays[name].astype(x.dtype), x.sharding) for name, x in wanted.items()]
        return {item: jax.tree.unflatten(jax.tree.structure(shapes), leaves)}
