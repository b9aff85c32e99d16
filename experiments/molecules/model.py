"""A number for a molecule: its atoms, padded to a few sizes, are the tokens of an encoder, and are then pooled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from experiments.molecules.config import ModelConfig
from experiments.molecules.graphs import AMOUNTS, BONDED, TRAITS, UNCONNECTED, Graph
from image_transformer import layers
from image_transformer.layers import Layer, Layout, TokenInfo, Transformer, linear


def padded(graphs: list[Graph], size: int) -> dict[str, np.ndarray]:
    batch: dict[str, np.ndarray] = {
        "traits": np.zeros((len(graphs), size, len(TRAITS)), np.int16),
        "amounts": np.zeros((len(graphs), size, AMOUNTS), np.float32),
        "relations": np.zeros((len(graphs), size, size), np.int16),
        "atoms": np.array([len(graph.traits) for graph in graphs], np.int32),
    }
    for n, (graph, atoms) in enumerate(zip(graphs, batch["atoms"], strict=True)):
        batch["traits"][n, :atoms], batch["amounts"][n, :atoms] = graph.traits, graph.amounts
        batch["relations"][n, :atoms, :atoms] = graph.relations
    return batch


class Molecules:
    """`sizes` holds the number of atoms that each is padded to."""

    def __init__(self, graphs: list[Graph], targets: np.ndarray, sizes: np.ndarray) -> None:
        order = np.argsort(sizes, kind="stable")
        self.graphs, self.targets, self.sizes = [graphs[n] for n in order], targets[order], sizes[order]
        self.buckets = np.unique(sizes, return_counts=True)[1]

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        batch = padded([self.graphs[n] for n in indices], self.sizes[indices[0]])
        return batch | {"targets": self.targets[indices].astype(np.float32)}


TYPICAL_ATOMS = 16


class GraphAttention(layers.SelfAttention):
    """Relative attention (Shaw et al. 2018) on a graph is message passing: a relation adds to a key and to a value."""

    def __init__(self, config: ModelConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(config, layout, rngs)
        shape = 2, BONDED + config.longest_path + 1, config.head_size
        self.related = nnx.Param(nnx.initializers.normal(config.head_size**-0.5)(rngs.params(), shape))

    def __call__(self, x: Array, pattern: Any, info: TokenInfo, cache: Any) -> tuple[Array, Any]:
        queries, (key_table, value_table) = self.queries(x), self.related[...].astype(x.dtype)
        keys, values = (y.repeat(queries.shape[2] // y.shape[2], 2).swapaxes(1, 2) for y in self.keys_and_values(x))
        queries *= queries.shape[-1] ** -0.5
        relations = jax.nn.one_hot(info.extras, len(key_table), dtype=x.dtype)
        bias = jnp.einsum("bqhr,bqkr->bhqk", queries @ key_table.T, relations).astype(jnp.float32)
        bias = bias if info.mask is None else jnp.where(info.mask[:, None], bias, -1e30)
        attended, weights = layers.attention_and_weights(queries.swapaxes(1, 2), keys, values, bias)
        messages = jnp.einsum("bhqk,bqkr->bqhr", weights, relations) @ value_table
        return self.merge_heads(attended.swapaxes(1, 2) + messages), cache


class GraphLayer(Layer):
    self_attention = GraphAttention


class MoleculeModel(nnx.Module):
    """The model predicts in standard deviations of the training targets, from their mean."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.input = linear(config, sum(TRAITS.values()) + AMOUNTS, config.width, rngs)
        self.transformer = Transformer(config, self.layout(1), rngs, layer=GraphLayer if config.relations else Layer)
        self.pooled = linear(config, 2 * config.width, config.width, rngs, bias=True)
        self.output = linear(config, config.width, 1, rngs, bias=True, last=True)

    def layout(self, atoms: int) -> Layout:
        """Every atom is in the same place: only the relations tell how they are joined."""
        return Layout((None,) * self.config.layers, np.zeros((atoms, 1), int), np.zeros((atoms, 0), int))

    def __call__(self, batch: dict[str, Array], key: Array | None = None) -> Array:
        config, relations = self.config, batch["relations"]
        real = jnp.arange(relations.shape[1]) < batch["atoms"][:, None]  # [batch, atoms]
        mask = real[:, None]
        if config.bonded_only:
            mask &= (relations != UNCONNECTED) & (relations <= BONDED + 1)
        relations = relations.clip(max=BONDED + config.longest_path)

        traits = [jax.nn.one_hot(batch["traits"][..., n], count) for n, count in enumerate(TRAITS.values())]
        x = 4 * self.input(jnp.concatenate([*traits, batch["amounts"]], -1))  # few inputs are not 0
        x, _ = self.transformer(x, self.layout(x.shape[1]), key=key, mask=mask, extras=relations)
        # Some properties grow with a molecule, and some do not.
        total = x.astype(jnp.float32).sum(1, where=real[..., None])
        pooled = jnp.concatenate([total / TYPICAL_ATOMS, total / batch["atoms"][:, None]], -1)
        return layers.in_float32(self.output, jax.nn.silu(self.pooled(pooled)))[:, 0]

    def loss(self, batch: dict[str, Array], key: Array | None = None) -> Array:
        return jnp.square(self(batch, key) - batch["targets"])
