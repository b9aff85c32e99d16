"""One training step: a pure function of the state, the batch and the step's number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.config import OptimizerConfig, TrainConfig
from image_transformer.training.batches import Batch
from image_transformer.training.optimizer import make_optimizer

Weights = dict[str, Any]  # nested dictionaries of arrays
State = dict[str, Any]  # "weights", "optimizer" and, where weights are averaged, "average"
Step = Callable[[State, Batch, int, int], tuple[State, Array]]  # also takes the step's number and the total


def split(model: nnx.Module) -> tuple[nnx.GraphDef, Weights]:
    graph, weights = nnx.split(model)
    return graph, nnx.to_pure_dict(weights)


def scored_item(config: OptimizerConfig) -> str:
    """The part of the state that is validated, scored and sampled."""
    return "average" if config.average_decay else "weights"


def initial_state(weights: Weights, config: OptimizerConfig) -> State:
    return jax.jit(state_from, static_argnums=1, out_shardings=devices.sharding())(weights, config)


def state_from(weights: Weights, config: OptimizerConfig) -> State:
    optimizer = make_optimizer(config, total_steps=1).init(weights)
    state = {"weights": weights, scored_item(config): weights, "optimizer": optimizer}
    return jax.tree.map(jnp.copy, state)  # the step overwrites its input


def make_step(graph: nnx.GraphDef, train: TrainConfig, config: OptimizerConfig) -> Step:
    """The model's `loss(batch, key)` gives one number for each example."""

    def step(state: State, batch: Batch, number: int, total_steps: int) -> tuple[State, Array]:
        key = jax.random.fold_in(jax.random.key(train.seed), number)

        def mean_loss(weights: Weights) -> Array:
            losses = nnx.merge(graph, weights).loss(batch, key)
            return losses.mean(where=jnp.arange(len(losses)) < train.batch_size)  # the rest is padding

        loss, gradients = jax.value_and_grad(mean_loss)(state["weights"])
        updates, optimizer = make_optimizer(config, total_steps).update(gradients, state["optimizer"], state["weights"])
        updated = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": optimizer}
        if config.average_decay:
            # A shorter memory early on lets the average forget the random start.
            decay = jnp.minimum(config.average_decay, number / (number + 9))
            updated["average"] = optax.incremental_update(updated["weights"], state["average"], 1 - decay)
        return updated, loss

    return jax.jit(step, donate_argnums=0, out_shardings=devices.sharding())
