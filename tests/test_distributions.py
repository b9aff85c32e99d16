import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import logistic
from tiny import noise, random_run

from image_transformer.model.distributions import Logistics

VALUES = np.arange(256)


def test_a_mixture_equals_differences_of_its_distribution_function():
    logits, means, log_scales = np.array([[0.3, -1, 2], [3, 140.2, 260], [0.5, 2, 3]])[..., None]
    edges = np.concatenate([[-np.inf], VALUES[1:] - 0.5, [np.inf]])
    masses = np.diff(logistic.cdf(edges, means, np.exp(log_scales)))
    expected = (masses * np.exp(logits) / np.exp(logits).sum()).sum(0)
    np.testing.assert_allclose(Logistics(logits, means, log_scales).log_mass(VALUES), np.log(expected), atol=1e-4)


@pytest.mark.parametrize("log_scale", [-1e4, -5, 0, 7, 1e4])
@pytest.mark.parametrize("mean", [-1e5, 0, 99.5, 100, 255, 1e5])
def test_probabilities_sum_to_one_with_finite_gradients_at_extremes(mean, log_scale):
    mixture = Logistics(*jnp.array([[80, -80], [mean, 128], [log_scale, 1]], jnp.float32)[..., None])
    log_probs, backward = jax.vjp(lambda mixture: mixture.log_mass(VALUES), mixture)
    assert np.isfinite(log_probs).all()
    assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-5)
    assert np.isfinite(backward(jnp.ones(256))).all()


def test_a_quantile_is_the_first_value_whose_cumulative_probability_reaches_the_share():
    random = np.random.default_rng(0)
    bounds = (-3, 3), (-40, 300), (-6, 5)  # of logits, means and log-scales
    mixture = Logistics(*(random.uniform(*each, (3, 2000)).astype("f") for each in bounds))
    shares = 1 - random.random(2000, "f")
    cumulative = np.exp(Logistics(*(x[..., None] for x in mixture)).log_mass(VALUES)).cumsum(-1, float)
    values = np.asarray(mixture.quantile(jnp.asarray(shares)))
    np.testing.assert_array_equal(values, (cumulative < shares[:, None]).sum(-1))
    assert {0, 255} < set(values)


def test_the_last_share_ends_where_the_mass_does():
    mixture = Logistics(*jnp.array([[0.3, -1, 2], [90, 100, 80], [-5, -5, -5]])[..., None])
    assert mixture.quantile(jnp.array([2**-24, 1])).tolist() == [80, 100]


def test_beta_nll_weighs_each_values_bits_by_its_predicted_deviation():
    model, batch = random_run("wavefront", loss_terms="beta_nll").model, {"images": jnp.asarray(noise(2, (4, 10, 3)))}
    context, tokens, bits = model.forward(batch)
    points, deviations = np.arange(-2000, 2000, 0.25), []
    for channel in range(3):
        mixture = jax.tree.map(
            lambda x: np.asarray(x, float)[..., None], model.distribution.logistics(context, tokens, channel)
        )
        cdf = logistic.cdf(points, mixture.means, np.exp(mixture.log_scales))
        masses, middles = np.diff((softmax(mixture.logits, 0) * cdf).sum(0)), points[1:] - 0.125
        deviations.append(np.sqrt(masses @ middles**2 - (masses @ middles) ** 2))
    weights = model.order.to_images(np.stack(deviations, 2)).clip(1, 48) / 8
    values = model.objective(batch)
    assert weights.std() > 0.5
    np.testing.assert_allclose(values["loss"], (weights * bits).mean((1, 2, 3)), rtol=1e-3)
    np.testing.assert_allclose(values["metric"], bits.mean((1, 2, 3)), rtol=1e-5)
