import jax
import numpy as np
import pytest

from image_transformer.layers.dropout import dropout


def test_masks_keep_the_mean_and_are_independent():
    first, second = np.asarray(dropout(np.ones((2, 2**18)), 0.3, jax.random.split(jax.random.key(0))))
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.004)
    assert first.mean() == pytest.approx(1, abs=0.006)

    def correlations(a, b):  # at every shift, in standard deviations
        a, b = (np.fft.rfft((x - x.mean()) / x.std()) for x in (a, b))
        return np.abs(np.fft.irfft(a * b.conj())) / 2**9

    assert correlations(first, first)[1:].max() < 6
    assert correlations(first, second).max() < 6
