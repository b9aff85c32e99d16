"""Optimisers, and their learning-rate schedules."""

from collections import defaultdict
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from optax.contrib import MuonDimensionNumbers, scale_by_muon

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
    schedule: Literal["inverse_sqrt", "linear"] = "linear"
    learning_rate: NonNegative = 1.5e-2  # at the peak of the schedule
    warmup_steps: Count = 100
    weight_decay: NonNegative = 0.02  # on the hidden matrices
    clip_norm: NonNegative = 1.0  # 0 for no clipping
    average_decay: Fraction = 0.0  # above 0, an exponential moving average (EMA) of the weights is scored and sampled


def schedule(config: OptimizerConfig, count: ArrayLike, total_steps: ArrayLike) -> Array:
    """The share of the peak learning rate for the update that follows `count` earlier ones."""
    warmth = (count + 1) / config.warmup_steps
    if config.schedule == "inverse_sqrt":
        return jnp.minimum(warmth, warmth**-0.5)
    return jnp.minimum(warmth, 1) * jnp.clip((1 - count / total_steps) / 0.9, 0, 1)


def is_hidden_matrix(params: Any) -> Any:
    """A hidden matrix is the kernel of a linear layer, not of a convolution, unless it is named `input` or `output`."""

    def decide(path: tuple[Any, ...], array: Array) -> bool:
        *owners, name = (entry.key for entry in path)
        return name == "kernel" and array.ndim == 2 and owners[-1:] not in (["input"], ["output"])

    return jax.tree.map_with_path(decide, params)


def stacked_muon() -> optax.GradientTransformation:
    """Matrices are stacked by shape, for a few large products in place of a thousand small ones."""
    inner = scale_by_muon(weight_dimension_numbers=lambda stacks: dict.fromkeys(stacks, MuonDimensionNumbers(1, 2)))

    def stack(matrices: Any) -> dict[str, Array]:
        groups = defaultdict(list)
        for matrix in jax.tree.leaves(matrices):
            groups[name(matrix)].append(matrix)
        return {shape: jnp.stack(group) for shape, group in groups.items()}

    def name(matrix: Array) -> str:
        return "x".join(map(str, matrix.shape))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        stacks, state = inner.update(stack(gradients), state)
        # This factor gives the update the size of Adam's, whatever the matrix's shape (Liu et al. 2025).
        remaining = {shape: iter(x * 0.2 * max(x.shape[1:]) ** 0.5) for shape, x in dict(stacks).items()}
        return jax.tree.map(lambda matrix: next(remaining[name(matrix)]), gradients), state

    return optax.GradientTransformation(lambda params: inner.init(stack(params)), update)


def make_optimizer(config: OptimizerConfig, total_steps: ArrayLike) -> optax.GradientTransformation:
    """`total_steps` may be traced, so that one compiled step serves a run of any length."""
    kind = config.part("kind")()
    direction, rate = kind.for_hidden_matrices(config.learning_rate)
    hidden = optax.chain(direction, optax.add_decayed_weights(config.weight_decay), optax.scale(rate))
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        optax.partition(
            {"hidden": hidden, "other": optax.chain(kind.direction(), optax.scale(config.learning_rate))},
            lambda params: jax.tree.map(lambda hidden: "hidden" if hidden else "other", is_hidden_matrix(params)),
        ),
        optax.scale_by_schedule(lambda count: -schedule(config, count, total_steps)),
    )
