"""Optimisers, and their learning-rate schedules."""

from collections import defaultdict
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float
from optax.contrib import MuonDimensionNumbers, scale_by_muon

from image_transformer import devices
from image_transformer.settings import Count, Fraction, NonNegative, Part, Table


class Optimizer(Part):
    """An optimiser turns gradients into an update's direction. Clipping, weight decay and the schedule are shared."""

    def direction(self) -> optax.GradientTransformation:
        """A transformation such as `optax.scale_by_lion()`. It points along the gradient, with no learning rate."""
        raise NotImplementedError

    def for_hidden_matrices(self, learning_rate: float) -> tuple[optax.GradientTransformation, float]:
        """The direction and the learning rate of the hidden layers' kernels."""
        return self.direction(), learning_rate


class Adam(Optimizer, name="adam"):
    beta2: Fraction = 0.99

    def direction(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(b1=0.9, b2=self.beta2, eps=1e-9)


class Muon(Adam, name="muon"):
    """Muon (Jordan et al. 2024) orthogonalises the momentum of hidden matrices, and leaves the rest to Adam."""

    muon_learning_rate: NonNegative = 1e-2

    def for_hidden_matrices(self, learning_rate: float) -> tuple[optax.GradientTransformation, float]:
        return stacked_muon(), self.muon_learning_rate


class OptimizerConfig(Table):
    section = "optimizer"
    kind: Annotated[str, Optimizer] = "muon"
    schedule: Literal["inverse_sqrt", "linear", "wsd"] = "linear"
    learning_rate: NonNegative = 1.5e-2  # at the peak of the schedule
    warmup_steps: Count = 100
    weight_decay: NonNegative = 0.02  # on the hidden matrices
    clip_norm: NonNegative = 1.0  # 0 for no clipping
    average_decay: Fraction = 0.0  # above 0, an exponential moving average (EMA) of the weights is scored and sampled


DECAY_PARTS = 5  # warmup-stable-decay (WSD) falls to zero over the last of this many parts of the run


def schedule(config: OptimizerConfig, count: Any, total_steps: Any, numpy: Any = jnp) -> Any:
    """The share of the peak learning rate for the update that follows `count` earlier ones."""
    warmth = (count + 1) / config.warmup_steps
    if config.schedule == "inverse_sqrt":
        return numpy.minimum(warmth, warmth**-0.5)
    if config.schedule == "wsd":  # in whole numbers, so that runs of any length have the same rates before the decay
        left = (total_steps - count) / numpy.maximum(total_steps // DECAY_PARTS, 1)
    else:
        left = (1 - count / total_steps) / 0.9
    return numpy.minimum(warmth, 1) * numpy.clip(left, 0, 1)


def decay_start(config: OptimizerConfig, total_steps: int) -> int | None:
    """Under WSD, the last step that a run shares with every longer one."""
    return total_steps - total_steps // DECAY_PARTS if config.schedule == "wsd" else None


def is_hidden_matrix(params: Any) -> Any:
    """A hidden matrix is the kernel of a linear layer, not of a convolution, unless it is named `input` or `output`."""

    def decide(path: tuple[Any, ...], array: Array) -> bool:
        *owners, name = (entry.key for entry in path)
        return name == "kernel" and array.ndim == 2 and owners[-1:] not in (["input"], ["output"])

    return jax.tree.map_with_path(decide, params)


def shape_name(array: Array) -> str:
    return "x".join(map(str, array.shape))


def stacks_of(tree: Any) -> dict[str, Array]:
    """Arrays are stacked by shape, for a few large kernels in place of hundreds of small ones."""
    groups = defaultdict(list)
    for array in jax.tree.leaves(tree):
        groups[shape_name(array)].append(array)
    return {shape: jnp.stack(group) for shape, group in groups.items()}


def newton_schulz(matrices: Float[Array, "count rows columns"], dtype: Any) -> Array:
    """Five iterations bring every singular value near 1, for matrices of norm 1 that are no taller than wide."""
    # Left to shard these products, XLA would gather the matrices of a sharded state again for each one.
    whole = partial(jax.lax.with_sharding_constraint, shardings=devices.sharding())
    x = whole(matrices.astype(dtype))
    for _ in range(5):
        gram = x @ x.mT
        x = (3.4445 * jnp.eye(len(gram[0]), dtype=dtype) - 4.775 * gram + 2.0315 * (gram @ gram)) @ x
    return whole(x).astype(jnp.float32)


def stacked_muon() -> optax.GradientTransformation:
    """Optax keeps the momentum and normalises it. Its own iterations would be in float32, and far slower on a GPU."""
    inner = scale_by_muon(ns_steps=0, weight_dimension_numbers=lambda x: dict.fromkeys(x, MuonDimensionNumbers(1, 2)))

    def orthogonalised(stack: Array) -> Array:
        if stack.shape[1] > stack.shape[2]:
            return orthogonalised(stack.mT).mT
        exact = jax.default_matmul_precision.value == "highest"  # as in the step of a model in float32
        dtype = devices.compute_dtype("float32" if exact else "mixed")
        # This factor gives the update the size of Adam's, whatever the matrix's shape (Liu et al. 2025).
        return newton_schulz(stack, dtype) * 0.2 * stack.shape[2] ** 0.5

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        stacks, state = inner.update(stacks_of(gradients), state)
        remaining = {shape: iter(orthogonalised(stack)) for shape, stack in dict(stacks).items()}
        return jax.tree.map(lambda matrix: next(remaining[shape_name(matrix)]), gradients), state

    return optax.GradientTransformation(lambda params: inner.init(stacks_of(params)), update)


def global_norm(tree: Any) -> Array:
    """This is Optax's, with one sum for each shape and not for each array."""
    return optax.tree.norm(stacks_of(tree))


def clip_by_global_norm(largest: float) -> optax.GradientTransformation:
    def clip(gradients: Any, _: Any) -> Any:
        scale = largest / jnp.maximum(global_norm(gradients), largest)
        return optax.tree.scale(scale, gradients)

    return optax.stateless(clip)


def make_optimizer(config: OptimizerConfig, total_steps: ArrayLike) -> optax.GradientTransformation:
    """`total_steps` may be traced, so that one compiled step serves a run of any length."""
    kind = config.part("kind")()
    direction, rate = kind.for_hidden_matrices(config.learning_rate)
    hidden = optax.chain(direction, optax.add_decayed_weights(config.weight_decay), optax.scale(rate))
    return optax.chain(
        clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        optax.partition(
            {"hidden": hidden, "other": optax.chain(kind.direction(), optax.scale(config.learning_rate))},
            lambda params: jax.tree.map(lambda hidden: "hidden" if hidden else "other", is_hidden_matrix(params)),
        ),
        optax.scale_by_schedule(lambda count: -schedule(config, count, total_steps)),
    )
