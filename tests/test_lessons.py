import numpy as np
import pytest
from lessons import filters, residuals
from scipy.ndimage import correlate
from scipy.special import softmax
from skimage import data, metrics, restoration


def test_weights_by_distance_are_a_gaussian_kernel():
    queries, keys = np.random.default_rng(0).normal(size=(2, 5, 3))
    expected = softmax(-np.square(queries[:, None] - keys).sum(-1) / 2**2, 1)
    np.testing.assert_allclose(filters.weights_of(*filters.by_distance(queries, keys, 2)), expected, atol=1e-5)


def test_the_non_local_layer_equals_its_formula():
    rng = np.random.default_rng(0)
    places, (query, key, value) = rng.normal(size=(6, 4)), rng.normal(size=(3, 4, 4))
    expected = places + softmax(places @ query @ (places @ key).T / 2, 1) @ places @ value
    found = filters.non_local_layer(places.reshape(2, 3, 4), query, key, value)
    np.testing.assert_allclose(found.reshape(6, 4), expected, atol=1e-4)


def test_non_local_means_denoises_as_well_as_scikit_image():
    clean = data.coffee()[100:148, 200:256].astype(float)
    noisy = clean + np.random.default_rng(0).normal(0, 25, clean.shape)
    theirs = restoration.denoise_nl_means(noisy, 5, 6, h=15, sigma=25, channel_axis=-1, preserve_range=True)
    before, ours, theirs = (
        metrics.peak_signal_noise_ratio(clean, x, data_range=255)
        for x in (noisy, filters.non_local_means(noisy, 25), theirs)
    )
    assert ours > max(before + 6, theirs - 1)


def test_heads_act_as_a_convolution():
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(7, 9)), rng.normal(size=(3, 3))
    found, weights = filters.convolve_by_heads(image, kernel)
    np.testing.assert_allclose(found, correlate(image, kernel, mode="nearest"), atol=1e-4)
    np.testing.assert_allclose(weights[0, 2, 2, 5], 1, atol=1e-4)


@pytest.mark.slow
def test_only_the_model_with_residuals_keeps_track_of_position():
    kept, lost = residuals.train_shifter(True), residuals.train_shifter(False)
    assert kept.accuracy > 0.95 > 0.5 > lost.accuracy
    assert kept.position_accuracy[-1] > 0.7 > 0.3 > lost.position_accuracy[-1]
