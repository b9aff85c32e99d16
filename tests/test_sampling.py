import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import random_run, tiny_config

import image_transformer as it
from image_transformer import UserError
from image_transformer.layers.decoding import Sampling, sample_values
from image_transformer.model.distributions import Logistics

PROBABILITIES = np.array([0.1, 0.4, 0, 0.2, 0.1, 0.2])


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), PROBABILITIES),
        (Sampling(0.5), PROBABILITIES**2),
        (Sampling(2.0), PROBABILITIES**0.5),
        (Sampling(0.0), [0, 1, 0, 0, 0, 0]),
        (Sampling(1e-40), [0, 1, 0, 0, 0, 0]),
        (Sampling(top_k=2), [0, 2, 0, 1, 0, 0]),
        (Sampling(top_k=4), [1, 4, 0, 2, 0, 2]),
        (Sampling(top_k=999), PROBABILITIES),
        (Sampling(top_p=1e-9), [0, 1, 0, 0, 0, 0]),
        (Sampling(top_p=0.7), [0, 2, 0, 1, 0, 1]),
        (Sampling(top_p=1.0), PROBABILITIES),
        (Sampling(0.5, top_p=0.7), [0, 4, 0, 1, 0, 0]),
        (Sampling(top_k=3, top_p=0.7), [0, 2, 0, 1, 0, 0]),
    ],
    ids=str,
)
def test_frequencies_match_the_shaped_distribution(sampling, weights):
    uniform = np.append(np.arange(2000) / 2000, 1 - 2**-24)
    drawn = jax.jit(jax.vmap(sample_values, (None, 0, None)))(jax.numpy.log(PROBABILITIES), uniform, sampling)
    frequencies = np.bincount(drawn, minlength=6) / len(uniform)
    np.testing.assert_allclose(frequencies, weights / np.sum(weights), atol=2e-3)
    assert not frequencies[np.equal(weights, 0)].any()


def test_greedy_takes_each_values_mode():
    run = random_run("wavefront")
    images = run.sample(2, temperature=0)
    modes = run.log_probs(images)[..., 1:-1].argmax(-1) + 1
    assert np.array_equal(modes[inside := (images > 0) & (images < 255)], images[inside])
    assert inside.mean() > 0.9
    np.testing.assert_array_equal(run.sample(2, top_k=1, seed=5), images)


@pytest.mark.parametrize(("mean", "scale", "likeliest"), [(200, 30, 200), (40, 20, 40), (290, 20, 255), (0, 0.1, 0)])
def test_a_tail_makes_an_end_the_likeliest_value_only_if_most_of_the_mass_is_in_it(mean, scale, likeliest):
    mixture = Logistics(jnp.zeros((1, 1)), jnp.full((1, 1), float(mean)), jnp.log(jnp.full((1, 1), scale)))
    log_probs = mixture.log_mass(jnp.arange(256))
    assert log_probs.argmax() in (0, 255)
    assert (log_probs + mixture.ends_without_tails()[0]).argmax() == likeliest


def test_greedy_does_not_turn_an_unsure_model_black_or_white():
    model = nnx.clone(random_run("photos").model)
    nnx.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model)))
    for network in model.distribution.channels:  # every scale is then e^3 times as wide
        network.first.bias[...] = jnp.ones_like(network.first.bias[...])
        network.output.kernel[...] = network.output.kernel[...].at[:, 4:6].set(0.9)
    run = it.Run(model, tiny_config("photos"))
    grey = run.sample(1, temperature=0)
    assert np.isin(run.log_probs(grey).argmax(-1), (0, 255)).all()
    assert np.abs(grey - 127.5).max() < 2


def test_a_sample_depends_on_its_seed_and_number_alone(monkeypatch):
    run = random_run("paper_full_grey")
    many = run.sample(7, seed=3)
    assert len({image.tobytes() for image in [*many, *run.sample(7, seed=4)]}) == 14
    monkeypatch.setattr("image_transformer.devices.spare_bytes", lambda: 1)  # one image for each device
    np.testing.assert_array_equal(run.sample(5, seed=3), many[:5])
    assert run.sample(0).shape == (0, *run.image_shape)


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}, {"seed": -1}],
)
def test_impossible_sampling_is_refused(bad):
    with pytest.raises(UserError, match="must be"):
        random_run("paper").sample(1, **bad)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("choices", [256, 131])
@pytest.mark.parametrize(
    "sampling", [Sampling(0.8), Sampling(top_k=40), Sampling(1.2, 99, 0.6), Sampling(top_p=1e-60)], ids=str
)
def test_values_are_those_of_a_sort_and_one_cumulative_sum(sampling, choices, platform, monkeypatch):
    monkeypatch.setattr("image_transformer.devices.platform", lambda: platform)
    random = np.random.default_rng(0)
    log_probs, uniform = random.normal(0, 2, (500, choices)).round(1), random.random(500, "f")  # rounding makes ties
    log_probs[random.random(log_probs.shape) < 0.3] = -np.inf
    expected = []
    for weights, point in zip(np.exp(log_probs / sampling.temperature), uniform, strict=True):
        ranking = np.argsort(-weights, kind="stable")
        weights[ranking[sampling.top_k or choices :]] = 0
        weights[ranking[1:][weights[ranking].cumsum()[:-1] >= (sampling.top_p or 2) * weights.sum()]] = 0
        expected.append(weights.cumsum().searchsorted((1 - point) * weights.sum()))
    np.testing.assert_array_equal(jax.jit(sample_values)(log_probs, uniform, sampling), expected)


@pytest.mark.parametrize("family", ["wavefront", "paper_dmol"])
def test_a_mixtures_short_cut_gives_the_same_images(family, monkeypatch):
    run = random_run(family, "class")
    through_all_256 = run.sample(4, seed=2, top_k=256)
    monkeypatch.setattr("image_transformer.layers.decoding.sample_values", None)
    np.testing.assert_array_equal(it.Run(run.model, run.config).sample(4, seed=2), through_all_256)


def test_a_mixture_with_probabilities_of_its_own_takes_no_short_cut(monkeypatch):
    def only_sevens(self, context, values, channel):
        return jax.numpy.broadcast_to(np.where(np.arange(256) == 7, 0.0, -99), (*values.shape[:2], 256))

    run = random_run("raster")
    monkeypatch.setattr(type(run.model.distribution), "log_probs", only_sevens, raising=False)
    assert (it.Run(run.model, run.config).sample(1) == 7).all()
