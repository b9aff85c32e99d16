"""The embedding and the distribution for a tokeniser's codes, which have no order and no brightness."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.layers.decoding import Tokens
from image_transformer.layers.patterns import StepPositions, rows
from image_transformer.layers.primitives import Hidden, in_float32, linear
from image_transformer.model.distributions import Context, Distribution, LogLikelihood, LogProbs, PixelValues
from image_transformer.model.embeddings import Embedded, Embedding
from image_transformer.model.orders import Order
from image_transformer.settings import Count

CODE_WIDTH = 32
LOGITS_AT_ONCE = 2**22


def code_table(channels: int, levels: int, rngs: nnx.Rngs) -> nnx.Param:
    """Each channel has a codebook of its own."""
    return nnx.Param(nnx.initializers.normal(1)(rngs.params(), (channels, levels, CODE_WIDTH)))


def looked_up(table: nnx.Param, codes: Array) -> Array:
    """Codes, [..., channels], become their vectors side by side."""
    return table[jnp.arange(codes.shape[-1]), codes].reshape(*codes.shape[:-1], -1)


class NeighbouringCodes(Embedding, name="codes"):
    """A token's input is a linear map of the learned vectors of the known codes nearby."""

    radius: Count = 2

    def __init__(self, config: Any, order: Order, rngs: nnx.Rngs) -> None:
        self.order, self.offsets = order, order.within(self.radius)
        self.table = code_table(order.token_channels, config.alphabet.embedded, rngs)
        self.project = linear(config, len(self.offsets) * order.token_channels * CODE_WIDTH, config.width, rngs)

    def __call__(self, tokens: Tokens, positions: StepPositions) -> Embedded:
        neighbours = rows(self.order.neighbours(self.offsets), positions)
        vectors = jnp.where(neighbours[..., None] >= 0, looked_up(self.table, tokens[:, neighbours]), 0)
        inputs = self.project(vectors.reshape(*vectors.shape[:2], -1))
        return Embedded(inputs, jnp.zeros((*inputs.shape[:2], tokens.shape[2])))


class CodeHead(nnx.Module):
    """One channel's softmax. A later channel also reads the cell's earlier codes."""

    def __init__(self, config: Any, channel: int, rngs: nnx.Rngs) -> None:
        if channel:
            self.input = linear(config, config.width + channel * CODE_WIDTH, config.width, rngs, bias=True)
        self.output = linear(config, config.width, config.alphabet.levels, rngs, bias=True, last=True)


class CodeSoftmax(Distribution, name="codes"):
    """A categorical distribution over each of a cell's codes, given the ones before it."""

    reads_guess = False

    def __init__(self, config: Any, channels: int, rngs: nnx.Rngs) -> None:
        self.heads = nnx.List(CodeHead(config, channel, rngs) for channel in range(channels))
        if channels > 1:
            self.table = code_table(channels - 1, config.alphabet.levels, rngs)

    def hidden(self, context: Context, values: PixelValues, channel: int) -> Hidden:
        if not channel:
            return context.hidden
        earlier = looked_up(self.table, values[..., :channel]).astype(context.hidden.dtype)
        return context.hidden + jax.nn.gelu(self.heads[channel].input(jnp.concatenate([context.hidden, earlier], -1)))

    def log_probs(self, context: Context, values: PixelValues, channel: int) -> LogProbs:
        return jax.nn.log_softmax(in_float32(self.heads[channel].output, self.hidden(context, values, channel)))

    def log_likelihood(self, context: Context, values: PixelValues, channel: int) -> LogLikelihood:
        """A large alphabet's logits are worked out for a few tokens at a time, and again for the gradient."""

        def of_tokens(hidden: Array, codes: Array) -> Array:
            logits = in_float32(self.heads[channel].output, hidden)
            return jnp.take_along_axis(logits, codes[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)

        hidden, codes = self.hidden(context, values, channel), values[..., channel]
        if codes.size <= (size := max(LOGITS_AT_ONCE // self.alphabet.levels, 1)):
            return of_tokens(hidden, codes)
        padding = (0, -codes.size % size)
        chunks = jnp.pad(hidden.reshape(codes.size, -1), (padding, (0, 0))).reshape(-1, size, hidden.shape[-1])
        each = jax.lax.map(
            jax.checkpoint(lambda x: of_tokens(*x)), (chunks, jnp.pad(codes.ravel(), padding).reshape(-1, size))
        )
        return each.ravel()[: codes.size].reshape(codes.shape)
