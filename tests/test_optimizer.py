import jax
import numpy as np
import optax
import pytest
from tiny import ROOT, random_run

import image_transformer as it
from image_transformer.training.optimizers import (
    OptimizerConfig,
    is_hidden_matrix,
    make_optimizer,
    schedule,
    stacked_muon,
)
from image_transformer.training.weights import split


@pytest.mark.parametrize("name", ["cifar10_paper", "peer_cpu"])
@pytest.mark.parametrize("t", [1, 100, 4000, 250_000])
def test_the_papers_schedule(name, t):
    config = it.read_config(ROOT / "experiments" / f"{name}.toml")
    expected = 10 * 0.5 * config.model.width**-0.5 * min(t * 4000**-1.5, t**-0.5)
    assert config.optimizer.learning_rate * schedule(config.optimizer, t - 1, 10**6) == pytest.approx(expected, 1e-4)


def test_the_linear_schedule_warms_holds_and_ends_at_zero():
    shares = schedule(OptimizerConfig(warmup_steps=10), np.array([0, 9, 100, 550, 1000]), 1000)
    np.testing.assert_allclose(shares, [0.1, 1, 1, 0.5, 0], atol=1e-6)


def updates(optimizer):
    rng = np.random.default_rng(0)
    shapes = {"a": (4, 6), "b": (6, 4), "c": (4, 6)}
    params, *gradients = (
        {name: {"kernel": rng.normal(size=shape).astype("float32")} for name, shape in shapes.items()} for _ in range(4)
    )
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradient in gradients:
        last, state = update(gradient, state, params)
    return np.concatenate([x.ravel() for x in jax.tree.leaves(last)])


def test_stacked_muon_equals_optax_on_each_matrix():
    expected = updates(optax.contrib.muon(1.0, consistent_rms=0.2))
    np.testing.assert_allclose(-updates(stacked_muon()), expected, atol=1e-5)


def test_muon_in_bfloat16_stays_near_float32(monkeypatch):
    exact = updates(stacked_muon())
    monkeypatch.setattr("image_transformer.devices.has_bfloat16", lambda: True)
    assert 1e-4 < np.linalg.norm(updates(stacked_muon()) - exact) / np.linalg.norm(exact) < 0.1


def test_the_papers_optimizer_is_plain_adam():
    config = it.read_config(ROOT / "experiments/cifar10_paper.toml").optimizer
    adam = optax.adam(lambda count: config.learning_rate * (count + 1) / 4000, 0.9, 0.98, 1e-9)
    np.testing.assert_allclose(updates(make_optimizer(config, 10)), updates(adam), rtol=1e-5)


def test_muon_takes_the_hidden_matrices_only():
    flags = jax.tree.leaves_with_path(is_hidden_matrix(split(random_run("wavefront").model)[1]))
    hidden = {path[-2].key for path, flag in flags if flag}
    assert hidden == {"query", "key", "value", "output_projection", "up", "down", "first", "second", "project"}


def test_gradients_are_clipped_as_a_whole():
    config = OptimizerConfig(kind="adam", learning_rate=1, warmup_steps=1, weight_decay=0, clip_norm=0.5)
    expected = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1, 0.9, config.beta2, 1e-9))
    np.testing.assert_allclose(updates(make_optimizer(config, 100)), updates(expected), atol=1e-6)
