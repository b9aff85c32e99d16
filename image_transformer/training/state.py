"""What a step changes and a checkpoint holds, and how the devices share it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from image_transformer import devices
from image_transformer.config import OptimizerConfig, TrainConfig
from image_transformer.training.optimizer import make_optimizer
from image_transformer.training.weights import Weights

State = dict[str, Any]  # "weights", "optimizer" and, where weights are averaged, "average"


def scored_item(config: OptimizerConfig) -> str:
    """The part of the state that is validated, scored and sampled."""
    return "average" if config.average_decay else "weights"


def state_from(weights: Weights, config: OptimizerConfig) -> State:
    optimizer = make_optimizer(config, total_steps=1).init(weights)
    state = {"weights": weights, scored_item(config): weights, "optimizer": optimizer}
    return jax.tree.map(jnp.copy, state)  # the step overwrites its input


def split_axis(array: Array, train: TrainConfig) -> int | None:
    """A sharded state splits each array along the first axis that the devices can share equally."""
    axes = (axis for axis, size in enumerate(array.shape) if size % jax.device_count() == 0)
    return next(axes, None) if train.shard_state else None


def spec(array: Array, train: TrainConfig) -> PartitionSpec:
    axis = split_axis(array, train)
    return devices.COPIED if axis is None else PartitionSpec(*[None] * axis, devices.AXIS)


def outline_state(weights: Weights, train: TrainConfig, config: OptimizerConfig) -> State:
    """The shape and the sharding of each array of the state."""
    shapes = jax.eval_shape(partial(state_from, config=config), weights)
    return jax.tree.map(lambda x: x.update(sharding=devices.sharding(spec(x, train))), shapes)


def placement(weights: Weights, train: TrainConfig, config: OptimizerConfig) -> State:
    return jax.tree.map(lambda x: x.sharding, outline_state(weights, train, config))


def initial_state(weights: Weights, train: TrainConfig, config: OptimizerConfig) -> State:
    return jax.jit(state_from, static_argnums=1, out_shardings=placement(weights, train, config))(weights, config)
