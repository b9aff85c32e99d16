"""Properties that every model has, whatever its parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import CLASSES, FAMILIES, MIXES, conditions, noise, random_run, tiny_config

import image_transformer as it
from image_transformer.data.dataset import shrink
from image_transformer.layers.primitives import Linear
from image_transformer.model.image_model import ImageModel, ModelConfig
from image_transformer.training.step import initial_state, make_step
from image_transformer.training.weights import split

MODELS = [(family, conditioning) for family in FAMILIES for conditioning in ("none", "class", "small_image")]
EACH_FAMILY_ONCE = list(zip(FAMILIES, ["none", "class", "small_image", "small_image", "class", "none"], strict=True))
MIXED = [(mix, "none") for mix in MIXES] + [(family, ("class", "small_image")) for family in ("paper_dmol", "raster")]


@pytest.mark.parametrize(("family", "conditioning"), MODELS + MIXED)
class TestEveryModel:
    def test_a_value_alters_only_later_distributions(self, family, conditioning):
        run = random_run(family, conditioning)
        order, size = run.order.ravel(), run.order.size
        images = np.repeat(noise(1, run.image_shape).reshape(1, size), size + 1, 0)
        images[np.arange(size), np.arange(size)] ^= 128
        log_probs = run.log_probs(images.reshape(-1, *run.image_shape), **conditions(run, size + 1))
        moved = np.abs(log_probs[:-1] - log_probs[-1]).max(-1).reshape(size, size)  # [changed value, distribution]

        later = order[None] > order[:, None]
        assert moved[~later].max() == 0
        assert (moved.max(1) > 0)[later.any(1)].all(), "a value that nothing depends on is a blind spot"

    def test_it_passes_the_public_check_by_a_wide_margin(self, family, conditioning):
        errors = it.check(run := random_run(family, conditioning))
        assert errors.normalisation < 1e-5
        assert errors.likelihood < 1e-4
        # A channel mixture's sharp peaks magnify rounding; the others respond so faintly that they need a fine test.
        assert errors.decoding < (2e-3 if run.config.model.distribution == "channel_mixture" else 4e-5)

    def test_each_conditioner_counts_and_the_darkest_and_brightest_values_have_their_bits(self, family, conditioning):
        run = random_run(family, conditioning)
        images, given = noise(2, run.image_shape), conditions(run, 2)
        images[0, 1], images[0, 2] = 0, 255
        log_probs, bits = run.log_probs(images, **given), run.bits(images, **given)
        assert log_probs.dtype == bits.dtype == np.float32
        own = np.take_along_axis(log_probs, images[..., None], -1)[..., 0]
        np.testing.assert_allclose(bits, -own / np.log(2), rtol=1e-4, atol=1e-4)
        for keyword, other in conditions(run, 2, seed=1).items():
            assert (run.bits(images, **given | {keyword: other}) != bits).any()


@pytest.mark.parametrize("family", ["paper", "paper_dmol", "wavefront"])
def test_samples_follow_the_probabilities(family):
    run = random_run(family, "none")
    images = run.sample(256, seed=1)
    probabilities = np.exp(run.log_probs(images))
    # If each value is drawn from its distribution, a random point of its step in the CDF is uniform.
    own, upto = (np.take_along_axis(p, images[..., None], -1) for p in (probabilities, probabilities.cumsum(-1)))
    points = (upto - own * np.random.default_rng(0).random(own.shape)).reshape(256, -1)
    counts = np.histogram(points, 16, (0, 1))[0]
    assert np.square(counts - counts.mean()).sum() / counts.mean() < 45  # chi-squared with 15 degrees of freedom
    correlations = np.corrcoef(points.T) - np.eye(points.shape[1])
    assert np.abs(correlations).max() < 0.35, "two values share their noise"


@pytest.mark.slow
@pytest.mark.parametrize(("family", "conditioning"), EACH_FAMILY_ONCE)
def test_a_tiny_set_is_learned_by_heart_and_drawn_back(family, conditioning):
    sizes = {"layers": 1, "width": 32, "mixture_width": 32, "feed_forward": 64, "components": 6, "block_width": 3}
    config = tiny_config(family, conditioning, **sizes, positions="learned", pre_norm=True)
    optimizer = config.optimizer.replace(learning_rate=0.004, muon_learning_rate=0.003, beta2=0.9, weight_decay=0)
    shape = (2, 4, FAMILIES[family][1][2])
    images, labels = 120 + noise(2, shape) // 16 + np.uint8([0, 8])[:, None, None, None], np.arange(2)
    graph, weights = split(ImageModel(config.model, shape, nnx.Rngs(0), CLASSES))
    train = config.train.replace(batch_size=2)
    state, step = initial_state(weights, train, optimizer), make_step(graph, weights, train, optimizer)
    steps = 2000 if config.model.distribution == "dmol" else 800  # its scales start a hundred times too wide
    for number in range(steps):
        state, means = jax.block_until_ready(step(state, {"images": images, "labels": labels}, number, steps))

    run = it.Run(nnx.merge(graph, state["weights"]), config)
    given = {"none": {}, "class": {"labels": labels}, "small_image": {"sources": shrink(images, 2)}}[conditioning]
    if given:
        np.testing.assert_array_equal(run.sample(2, temperature=0, **given), images)
    else:
        assert means["loss"] * images[0].size > 0.99  # one bit says which of the two it is, and no model needs less
        np.testing.assert_array_equal(run.complete(images, keep_rows=1, temperature=0), images)
    if not given and config.model.distribution != "dmol":  # which rarely splits its first pixel into two peaks
        assert {image.tobytes() for image in run.sample(32, top_p=0.8)} == {image.tobytes() for image in images}


def test_relative_or_rotary_positions_make_2d_attention_equivariant_to_translation():
    def moved_by_a_block(**changes):
        run = random_run("paper_2d_dmol", shape=(15, 24, 1), rotary=True, **changes)
        image = noise(1, run.image_shape)
        here, there = run.log_probs(np.concatenate([image, np.roll(image, (3, 4), (1, 2))]))
        return np.abs(here[6:12, 8:12] - there[9:15, 12:16]).max()

    assert moved_by_a_block(positions="none") < 1e-3
    assert moved_by_a_block(positions="none", relative_distance=0) < 1e-3
    assert moved_by_a_block(positions="sinusoidal") > 0.1


@pytest.mark.parametrize("family", ["raster", "paper_2d_dmol"])
def test_a_model_without_absolute_positions_draws_larger_pictures(family):
    run = random_run(family, positions="none")
    height, width, channels = run.image_shape
    taller = run.resized(3 * height // 2, width)
    image = noise(1, taller.image_shape)
    np.testing.assert_allclose(taller.bits(image)[:, :3], run.bits(image[:, :height])[:, :3], rtol=1e-3)
    assert run.resized(9, 13).sample(1).shape == (1, 9, 13, channels)
    with pytest.raises(it.UserError, match="learned positions"):
        random_run("wavefront", "none").resized(64, 64)


def test_a_uniform_model_spends_eight_bits():
    run = random_run("paper")
    graph, weights = split(run.model)
    uniform = it.Run(nnx.merge(graph, jax.tree.map(jnp.zeros_like, weights)), run.config)
    np.testing.assert_allclose(uniform.bits(noise(2)), 8, rtol=1e-6)


def test_a_wavefront_takes_156_passes_and_loses_no_neighbour():
    config = ModelConfig(radius=3)
    wavefront, raster = (config.replace(order=name).part("order")((32, 32, 3)) for name in ("wavefront", "raster"))
    assert wavefront.passes.shape == (156, 8)
    row, column = np.indices((32, 32))
    np.testing.assert_array_equal(wavefront.ranks()[..., 0] // 3, column + 4 * row)
    earlier = [(r, c) for r in range(-3, 1) for c in range(-3, 4) if (r, c) < (0, 0)]
    assert (wavefront.neighbours(earlier) >= 0).sum() == (raster.neighbours(earlier) >= 0).sum()
    assert (wavefront.neighbours([(-1, 4), (0, 1)]) == -1).all()  # the same step, and a later one


@pytest.mark.parametrize("attention", ["window", "window_above", "window_2d"])
@pytest.mark.parametrize("name", ["raster", "wavefront"])
@pytest.mark.parametrize("shape", [(8, 200, 3), (200, 8, 3), (40, 40, 1), (6, 2, 3)])
def test_the_window_reaches_its_rows_at_any_width(name, shape, attention):
    config = ModelConfig(order=name, attention=attention, window_rows=2)
    model = nnx.eval_shape(lambda: ImageModel(config, shape, nnx.Rngs(0)))
    assert model.layout.patterns[-1].visible(model.order.tokens[2:], model.order.tokens[:-2]).all()


def test_a_projection_of_ones_own_acts_in_the_forward_pass_as_in_decoding():
    class Doubled(Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = nnx.clone(random_run("raster", "none").model)
    model.transformer.layers[0].attention.value.__class__ = Doubled
    run, images = it.Run(model, tiny_config("raster")), noise(1, (4, 6, 1))
    assert (run.bits(images) != random_run("raster", "none").bits(images)).any()
