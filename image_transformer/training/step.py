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

CPU_ROUND_VALUES = 4096  # for each device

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


def in_rounds(batch: Batch) -> tuple[Batch, Array]:
    """The batch and each example's place in it, as [rounds, examples, ...], with every device busy in every round.

    An accelerator takes one round. A CPU takes a little at a time, which is faster and bounds its memory.
    """
    size = len(jax.tree.leaves(batch)[0])
    share, example_values = size // jax.local_device_count(), sum(x.size for x in batch.values()) // size
    at_once = max(CPU_ROUND_VALUES // example_values, 1) if devices.platform() == "cpu" else share
    rounds = next((n for n in range(1, share) if share % n == 0 and share // n <= at_once), max(share, 1))
    return jax.tree.map(lambda x: x.reshape(-1, rounds, *x.shape[1:]).swapaxes(0, 1), (batch, jnp.arange(size)))


def make_step(graph: nnx.GraphDef, train: TrainConfig, config: OptimizerConfig) -> Step:
    """The model's `loss(batch, key)` takes a key for each example, and gives a number for each."""

    def share_of_loss(weights: Weights, batch: Batch, key: Array, places: Array) -> Array:
        losses = nnx.merge(graph, weights).loss(batch, jax.vmap(jax.random.fold_in, (None, 0))(key, places))
        return losses.sum(where=places < train.batch_size) / train.batch_size  # the rest is padding

    def step(state: State, batch: Batch, number: int, total_steps: int) -> tuple[State, Array]:
        key = jax.random.fold_in(jax.random.key(train.seed, impl="threefry2x32"), number)

        def add_round(sums: tuple[Array, Weights], part: tuple[Batch, Array]) -> tuple[tuple[Array, Weights], None]:
            shares = jax.value_and_grad(share_of_loss)(state["weights"], part[0], key, part[1])
            return jax.tree.map(jnp.add, sums, shares), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, state["weights"])
        (loss, gradients), _ = jax.lax.scan(add_round, zeros, in_rounds(batch))
        updates, optimizer = make_optimizer(config, total_steps).update(gradients, state["optimizer"], state["weights"])
        updated = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": optimizer}
        if config.average_decay:
            # A shorter memory early on lets the average forget the random start.
            decay = jnp.minimum(config.average_decay, number / (number + 9))
            updated["average"] = optax.incremental_update(updated["weights"], state["average"], 1 - decay)
        return updated, loss

    return jax.jit(step, donate_argnums=0, out_shardings=devices.sharding())
