"""A model as its structure and its weights, apart, which is how JAX compiles and Orbax stores it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import Array

from image_transformer import devices

Model = TypeVar("Model", bound=nnx.Module)
Weights = dict[str, Any]  # nested dictionaries of arrays


def split(model: nnx.Module) -> tuple[nnx.GraphDef, Weights]:
    graph, weights = nnx.split(model)
    return graph, nnx.to_pure_dict(weights)


def build(make: Callable[[nnx.Rngs], Model], seed: int) -> Model:
    """Compiled whole, since otherwise each weight's shape compiles a random generator of its own."""
    return nnx.jit(make)(nnx.Rngs(seed))


def outline(make: Callable[[nnx.Rngs], nnx.Module]) -> tuple[nnx.GraphDef, Weights]:
    """A model without its weights, and their shapes."""
    return split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))


def count_parameters(model: nnx.Module) -> int:
    return sum(x.size for x in jax.tree.leaves(split(model)[1]))


def on_devices(graph: nnx.GraphDef, function: Callable[..., Array]) -> Callable[..., Array]:
    """`function(model, batch, *settings)` for the devices to share. It takes the weights in place of the model."""
    return devices.per_device(lambda weights, *arguments: function(nnx.merge(graph, weights), *arguments))
