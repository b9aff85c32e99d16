import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import logistic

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
