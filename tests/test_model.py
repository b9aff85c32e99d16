"""Properties that every model has, whatever its parts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import FAMILIES, family_settings, noise, random_run

import image_transformer as it
from image_transformer.config import ModelConfig
from image_transformer.layers.decoding import decode
from image_transformer.model.image_model import ImageModel, pattern
from image_transformer.model.order import Order
from image_transformer.training.step import initial_state, make_step, split

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_a_value_alters_only_later_distributions(family):
    run = random_run(family)
    order, size = run.order.ravel(), run.order.size
    images = np.repeat(noise(1, run.image_shape).reshape(1, size), size + 1, 0)
    images[np.arange(size), np.arange(size)] ^= 128
    log_probs = run.log_probs(images.reshape(-1, *run.image_shape)).reshape(size + 1, size, 256)
    moved = np.abs(log_probs[:-1] - log_probs[-1]).max(-1)  # [changed value, distribution]

    later = order[None] > order[:, None]
    assert moved[~later].max() == 0
    assert (moved.max(1) > 0)[later.any(1)].all(), "a value that nothing depends on is a blind spot"


@every_family
def test_bits_are_the_entries_of_distributions_that_sum_to_one(family):
    run = random_run(family)
    images = noise(3, run.image_shape)
    images[0, 1], images[0, 2] = 0, 255
    log_probs, bits = run.log_probs(images), run.bits(images)
    assert log_probs.dtype == bits.dtype == np.float32
    np.testing.assert_allclose(np.exp(log_probs).sum(-1), 1, atol=1e-5)
    own = np.take_along_axis(log_probs, images[..., None], -1)[..., 0]
    np.testing.assert_allclose(bits, -own / np.log(2), rtol=1e-4, atol=1e-4)


@every_family
def test_cached_decoding_gives_the_full_pass_distributions(family):
    run = random_run(family)
    model, images = run.model, noise(2, run.image_shape)
    tokens = jnp.asarray(model.order.to_tokens(images), jnp.int32)

    def keep_and_record(seen, log_probs, positions, channel):
        return seen.at[:, positions, channel].set(log_probs), tokens[:, positions, channel]

    spare_row = jnp.zeros((2, len(model.order) + 1, model.token_channels, 256))  # unused lanes, at -1, land there
    seen, decoded = jax.jit(lambda: decode(model, 2, keep_and_record, spare_row))()
    np.testing.assert_array_equal(decoded, tokens)
    np.testing.assert_allclose(model.order.to_images(seen[:, :-1]), run.log_probs(images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["paper", "wavefront"])
def test_samples_follow_the_probabilities(family):
    run = random_run(family)
    images = run.sample(256, seed=1)
    probabilities = np.exp(run.log_probs(images))
    # If each value is drawn from its distribution, a random point of its step in the CDF is uniform.
    own, upto = (np.take_along_axis(p, images[..., None], -1) for p in (probabilities, probabilities.cumsum(-1)))
    points = (upto - own * np.random.default_rng(0).random(own.shape)).reshape(256, -1)
    counts = np.histogram(points, 16, (0, 1))[0]
    assert np.square(counts - counts.mean()).sum() / counts.mean() < 45  # chi-squared with 15 degrees of freedom
    correlations = np.corrcoef(points.T) - np.eye(points.shape[1])
    assert np.abs(correlations).max() < 0.35, "two values share their noise"


@every_family
def test_a_tiny_set_is_learned_by_heart_and_drawn_back(family):
    settings = {
        "model.width": 32,
        "model.mixture_width": 32,
        "model.feed_forward": 64,
        "model.positions": "learned",
    }
    settings |= {"train.batch_size": 2, "optimizer.muon_learning_rate": 0.01, "optimizer.learning_rate": 0.01}
    config = it.read_config(overrides=family_settings(family) | settings | {"model.layers": 1, "model.components": 6})
    shape = (3, 4, FAMILIES[family][1][2])
    images = 120 + noise(2, shape) // 16
    graph, weights = split(ImageModel(config.model, shape, nnx.Rngs(0)))
    state, step = initial_state(weights, config.optimizer), make_step(graph, config.train, config.optimizer)
    for number in range(600):
        state, loss = jax.block_until_ready(step(state, {"images": images}, number, 600))

    assert 0.99 < loss * images[0].size < 2  # one bit says which of the two it is, and no model needs less
    drawn = it.Run(nnx.merge(graph, state["weights"]), config, None, 600).sample(32, top_p=0.9)
    assert {image.tobytes() for image in drawn} == {image.tobytes() for image in images}


def test_a_uniform_model_spends_eight_bits():
    run = random_run("paper")
    graph, weights = split(run.model)
    uniform = it.Run(nnx.merge(graph, jax.tree.map(jnp.zeros_like, weights)), run.config, None, 0)
    np.testing.assert_allclose(uniform.bits(noise(2)), 8, rtol=1e-6)


def test_a_wavefront_takes_156_passes_and_loses_no_neighbour():
    config = ModelConfig(radius=3)
    wavefront, raster = (Order(replace(config, order=name), (32, 32, 3)) for name in ("wavefront", "raster"))
    assert wavefront.passes.shape == (156, 8)
    row, column = np.indices((32, 32))
    np.testing.assert_array_equal(wavefront.ranks()[..., 0] // 3, column + 4 * row)
    earlier = [(r, c) for r in range(-3, 1) for c in range(-3, 4) if (r, c) < (0, 0)]
    assert (wavefront.neighbours(earlier) >= 0).sum() == (raster.neighbours(earlier) >= 0).sum()
    assert (wavefront.neighbours([(-1, 4), (0, 1)]) == -1).all()  # the same step, and a later one


@pytest.mark.parametrize("name", ["raster", "wavefront"])
@pytest.mark.parametrize("shape", [(8, 200, 3), (200, 8, 3), (40, 40, 1), (6, 2, 3)])
def test_the_window_reaches_its_rows_at_any_width(name, shape):
    config = ModelConfig(order=name, window_rows=2)
    order = Order(config, shape)
    assert pattern(config, order, 0).visible(order.tokens[2:], order.tokens[:-2]).all()
