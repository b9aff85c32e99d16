"""A model as its structure and its weights, apart, which is how JAX compiles and Orbax stores it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from image_transformer import devices

Model = TypeVar("Model", bound=nnx.Module)
Result = TypeVar("Result")
Weights = dict[str, Any]  # nested dictionaries of arrays
State = dict[str, Any]  # "weights", "optimizer" and any "average", which is the weights' EMA


def split(model: nnx.Module) -> tuple[nnx.GraphDef, Weights]:
    graph, weights = nnx.split(model)
    return graph, nnx.to_pure_dict(weights)


def build(make: Callable[[nnx.Rngs], Model], seed: int) -> Model:
    """The model is built by one compiled program, since otherwise each weight's shape compiles a random generator."""
    return nnx.jit(make)(nnx.Rngs(seed))


class OneKey(nnx.RngStream):
    """Shapes do not depend on the keys, and tracing a new one for each weight is half the time of opening a run."""

    def __call__(self) -> jax.Array:
        return self.key[...]


def abstract_model(make: Callable[[nnx.Rngs], nnx.Module]) -> tuple[nnx.GraphDef, Weights]:
    """The model without its weights, and their shapes."""

    def make_with_one_key() -> nnx.Module:
        rngs: Any = nnx.Rngs()
        rngs.default = OneKey(0, tag="default")
        return make(rngs)

    return split(nnx.eval_shape(make_with_one_key))


def count_parameters(model: nnx.Module) -> int:
    return sum(x.size for x in jax.tree.leaves(split(model)[1]))


def precision_of(model: nnx.Module) -> str:
    """A researcher's own model need not have a config."""
    return getattr(getattr(model, "config", None), "precision", "mixed")


def arithmetic(model: nnx.Module) -> tuple[str, str]:
    """The precision that was chosen for the device, and the kernel of the model's causal attention."""
    kernels = (getattr(node, "attention_kernel", None) for _, node in nnx.iter_graph(model))
    return devices.compute_dtype(precision_of(model)).name, next(filter(None, kernels), "")


def describe(model: nnx.Module) -> str:
    dtype, kernel = arithmetic(model)
    text = f"{count_parameters(model):,} parameters on {devices.describe()}, in {dtype}"
    text += f" with {kernel} attention" * bool(kernel)
    if devices.platform() != "cpu" and precision_of(model) == "mixed":
        if dtype == "float32":
            return f"{text}, since this device has no fast bfloat16."
        if kernel == "blocked":
            return f"{text}, since its heads, with any relative bias, are too long for the fused kernel."
    return f"{text}."


def with_weights(graph: nnx.GraphDef, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function(model, ...)` as a function of the model's weights, to be compiled."""

    def call(weights: Weights, *arguments: Any) -> Result:
        model = nnx.merge(graph, weights)
        with devices.matmul_precision(precision_of(model)):
            return function(model, *arguments)

    return call


def on_devices(graph: nnx.GraphDef, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(model, batch, *settings)` for the devices to share. It takes the weights in place of the model."""
    return devices.per_device(with_weights(graph, function))
