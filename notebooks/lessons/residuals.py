"""Two tiny transformers, with and without residual connections, on a task that needs positions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.layers.attention import Trace
from image_transformer.layers.patterns import Layout
from image_transformer.layers.primitives import Norm, TransformerConfig, sinusoids
from image_transformer.layers.transformer import Layer, Transformer
from image_transformer.training.configs import TrainConfig
from image_transformer.training.optimizers import OptimizerConfig
from image_transformer.training.step import initial_state, make_step
from image_transformer.training.weights import split

LENGTH, SYMBOLS, LAYERS = 16, 8, 4
CONFIG = TransformerConfig(
    width=32, head_size=16, feed_forward=32, style="paper", rotary=False, token_shift=False, macaron=False
)


class LayerWithoutResiduals(Layer):
    def residual(self, x: Array, branch: Array, norm: Norm, key: Array | None) -> Array:
        return branch


class Shifter(nnx.Module):
    """Must name the symbol to the left of each place. Positions are added to the input, and nowhere else."""

    def __init__(self, residuals: bool, rngs: nnx.Rngs) -> None:
        self.layout = Layout((None,) * LAYERS, np.arange(LENGTH)[:, None], np.empty((LENGTH, 0), int))
        self.symbols = nnx.Embed(SYMBOLS, CONFIG.width, rngs=rngs)
        self.transformer = Transformer(CONFIG, self.layout, rngs, layer=Layer if residuals else LayerWithoutResiduals)
        self.output = nnx.Linear(CONFIG.width, SYMBOLS, rngs=rngs)

    def __call__(self, symbols: Array, trace: Trace | None = None) -> Array:
        x = self.symbols(symbols) + sinusoids(self.layout.coordinates, CONFIG.width)
        return self.output(self.transformer(x, self.layout, trace=trace)[0])

    def loss(self, batch: dict[str, Array], key: Array | None = None) -> Array:
        symbols = batch["symbols"]
        return optax.softmax_cross_entropy_with_integer_labels(self(symbols)[:, 1:], symbols[:, :-1]).mean(1)


class Findings(NamedTuple):
    accuracy: float  # on the task, where chance is 1 / SYMBOLS
    position_accuracy: np.ndarray  # [layers + 1]: how often a linear map can tell a token's place from its vector
    attention: np.ndarray  # [layers, queries, keys], averaged over sequences


def train_shifter(residuals: bool, steps: int = 400, seed: int = 0) -> Findings:
    train, optimizer = TrainConfig(batch_size=24), OptimizerConfig(kind="adam", learning_rate=5e-3, warmup_steps=20)
    graph, weights = split(nnx.jit(lambda rngs: Shifter(residuals, rngs))(nnx.Rngs(seed)))
    state, step = initial_state(weights, train, optimizer), make_step(graph, weights, train, optimizer)
    random = np.random.default_rng(seed)
    for number in range(steps):
        batch = devices.from_hosts(
            {"symbols": random.integers(SYMBOLS, size=(devices.divisible(train.batch_size), LENGTH))}
        )
        state, _ = jax.block_until_ready(step(state, batch, number, steps))

    @jax.jit
    def look(symbols: Array) -> tuple[Array, list[Array], Array]:
        logits = nnx.merge(graph, state["weights"])(symbols, trace := Trace())
        return logits, trace.states, trace.weights(jnp.arange(LENGTH)).mean((0, 2))

    symbols = random.integers(SYMBOLS, size=(256, LENGTH))
    logits, states, maps = jax.device_get(look(jnp.asarray(symbols)))
    accuracy = float((logits.argmax(-1)[:, 1:] == symbols[:, :-1]).mean())
    return Findings(accuracy, np.array([position_accuracy(x) for x in states]), maps)


def position_accuracy(states: np.ndarray) -> float:
    """A linear map is fitted on half of the sequences, [sequences, tokens, width], and tried on the rest."""
    fitting, trying = np.split(np.c_[states.reshape(-1, states.shape[2]), np.ones(states[..., 0].size)], 2)
    places = np.resize(np.arange(states.shape[1]), len(fitting))
    linear_map = np.linalg.lstsq(fitting, np.eye(states.shape[1])[places], rcond=1e-4)[0]
    return float(((trying @ linear_map).argmax(1) == places).mean())
