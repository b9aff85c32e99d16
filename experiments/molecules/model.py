"""A number for a molecule: its atoms are the tokens of an encoder, and are then pooled."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from experiments.molecules.config import ModelConfig
from experiments.molecules.graphs import AMOUNTS, BONDED, TRAITS, UNCONNECTED
from image_transformer.layers.layout import Layout
from image_transformer.layers.linear import in_float32, linear
from image_transformer.layers.transformer import Transformer

TYPICAL_ATOMS = 16


class MoleculeModel(nnx.Module):
    """It predicts in standard deviations of the training targets, from their mean."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.input = linear(config, sum(TRAITS.values()) + AMOUNTS, config.width, rngs)
        self.transformer = Transformer(config, self.layout(1), rngs)
        self.pooled = linear(config, 2 * config.width, config.width, rngs, bias=True)
        self.output = linear(config, config.width, 1, rngs, bias=True, last=True)

    def layout(self, atoms: int) -> Layout:
        """Every atom is in the same place: only the relations tell how they are joined."""
        kinds = BONDED + self.config.longest_path + 1 if self.config.relations else 0
        return Layout((None,) * self.config.layers, np.zeros((atoms, 1), int), np.zeros((atoms, 0), int), kinds)

    def __call__(self, batch: dict[str, Array], key: Array | None = None) -> Array:
        config, relations = self.config, batch["relations"]
        real = jnp.arange(relations.shape[1]) < batch["atoms"][:, None]  # [batch, atoms]
        visible = real[:, None]
        if config.bonded_only:
            visible &= (relations != UNCONNECTED) & (relations <= BONDED + 1)
        relations = relations.clip(max=BONDED + config.longest_path)

        traits = [jax.nn.one_hot(batch["traits"][..., n], count) for n, count in enumerate(TRAITS.values())]
        x = 4 * self.input(jnp.concatenate([*traits, batch["amounts"]], -1))  # few inputs are not 0
        x, _ = self.transformer(
            x, self.layout(x.shape[1]), key=key, visible=visible, relations=relations if config.relations else None
        )
        # Some properties grow with a molecule, and some do not.
        total = x.astype(jnp.float32).sum(1, where=real[..., None])
        pooled = jnp.concatenate([total / TYPICAL_ATOMS, total / batch["atoms"][:, None]], -1)
        return in_float32(self.output, jax.nn.silu(self.pooled(pooled)))[:, 0]

    def loss(self, batch: dict[str, Array], key: Array | None = None) -> Array:
        return jnp.square(self(batch, key) - batch["targets"])
