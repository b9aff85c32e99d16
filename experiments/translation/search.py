"""Beam search, as a rule for the package's decoding loop.

The value that a beam chooses is `parent * vocabulary + subword`, so that the next pass knows whose cache it takes over.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from experiments.translation import Search
from experiments.translation.model import Translator
from experiments.translation.subwords import END, PAD
from image_transformer.layers import LayerCache, SequenceDecoder, decode


class Beams(NamedTuple):
    tokens: Array  # [batch, beams, length]
    log_probs: Array  # [batch, beams]; -inf for a beam that has ended
    best: Array  # [batch, length], of the translations that have ended
    best_score: Array  # [batch]


class BeamDecoder(SequenceDecoder):
    def __init__(self, model: Translator, sources: Array, length: int) -> None:
        super().__init__(length)
        self.model, self.memory = model, model.encode(sources)

    def empty_cache(self, batch: int) -> list[LayerCache]:
        return self.model.decoder.empty_cache(batch, self.model.target_layout(len(self.passes)), lanes=1)

    def context(self, values: Array, positions: Array, cache: list[LayerCache]) -> tuple[Array, list[LayerCache]]:
        parents, subwords = jnp.divmod(values[..., 0], len(self.model.subwords))
        parent, count = parents[:, jnp.maximum(positions[0] - 1, 0)], len(values)
        cache = jax.tree.map(lambda x: x.reshape(count, x.size // count)[parent].reshape(x.shape), cache)
        logits, cache = self.model.decode(subwords, self.memory, positions, cache)
        return jax.nn.log_softmax(logits), cache


def beam_search(model: Translator, sources: Array, limits: Array, length: int, search: Search) -> Array:
    """Each source's best translation, [batch, length], of at most its limit of subwords, END included.

    A score is the log-probability over ((5 + subwords) / 6) ** length_penalty, as in Wu et al. 2016. The search stops
    only when no beam can beat the best, so no sentence's result depends on the others.
    """
    batch, vocabulary, each = len(sources), len(model.subwords), jnp.arange(len(sources))

    def score(log_probs: Array, subwords: Array) -> Array:
        return log_probs / ((5 + subwords) / 6) ** search.length_penalty

    def choose(beams: Beams, log_probs: Array, positions: Array, channel: int) -> tuple[Beams, Array]:
        place, choices = positions[0], jnp.arange(vocabulary)
        allowed = jnp.where(place + 1 < limits[:, None, None], choices != PAD, choices == END)
        extended = jnp.where(allowed, beams.log_probs[..., None] + log_probs.reshape(batch, -1, vocabulary), -jnp.inf)
        totals, chosen = jax.lax.top_k(extended.reshape(batch, -1), search.beams)
        parents, subwords = jnp.divmod(chosen, vocabulary)
        tokens = beams.tokens[each[:, None], parents].at[..., place].set(subwords)

        ended = jnp.where(subwords == END, score(totals, place + 1), -jnp.inf)
        best = jnp.where((ended.max(1) > beams.best_score)[:, None], tokens[each, ended.argmax(1)], beams.best)
        beams = Beams(tokens, jnp.where(subwords == END, -jnp.inf, totals), best, ended.max(1).clip(beams.best_score))
        return beams, (each[:, None] * search.beams * vocabulary + chosen).reshape(-1, 1)

    def finished(beams: Beams) -> Array:
        return (score(beams.log_probs.max(1), limits) <= beams.best_score).all()

    tokens, none = jnp.full((batch, search.beams, length), PAD), jnp.full((batch, search.beams), -jnp.inf, jnp.float32)
    start = Beams(tokens, none.at[:, 0].set(0), tokens[:, 0], none[:, 0])
    return decode(BeamDecoder(model, sources, length), batch * search.beams, choose, start, finished)[0].best
