import jax
import numpy as np
import pytest
from tiny import noise, random_run

from image_transformer.layers.primitives import dropout
from image_transformer.training.step import initial_state, make_step
from image_transformer.training.weights import split


def test_masks_keep_the_mean_and_are_independent():
    first, second = np.asarray(dropout(jax.numpy.ones((2, 2**18)), 0.3, jax.random.split(jax.random.key(0))))
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.004)
    assert first.mean() == pytest.approx(1, abs=0.006)

    def correlations(a, b):  # at every shift, in standard deviations
        a, b = (np.fft.rfft((x - x.mean()) / x.std()) for x in (a, b))
        return np.abs(np.fft.irfft(a * b.conj())) / 2**9

    assert correlations(first, first)[1:].max() < 6
    assert correlations(first, second).max() < 6


def test_no_two_examples_steps_or_branches_share_a_mask(monkeypatch):
    keys = []

    def note_keys(x, rate, key):
        jax.debug.callback(lambda data: keys.extend(map(tuple, data.tolist())), jax.random.key_data(key))
        return x

    monkeypatch.setattr("image_transformer.layers.transformer.dropout", note_keys)
    run = random_run("paper_dmol", "small_image", layers=2)
    (graph, weights), train, optimizer = split(run.model), run.config.train.replace(batch_size=4), run.config.optimizer
    state, step = initial_state(weights, train, optimizer), make_step(graph, weights, train, optimizer)
    for number in range(2):
        state, _ = jax.block_until_ready(step(state, {"images": noise(4)}, number, 2))
    jax.effects_barrier()
    branches = (1 + 2) + (1 + 2 * 3)  # the input and the layers, of the encoder and of the decoder
    assert len(set(keys)) == len(keys) == 2 * 4 * branches
