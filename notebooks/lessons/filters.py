"""Classic image filters, each written as a call of the models' own attention function."""

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from image_transformer.layers.kernels import dense_attention

BANDWIDTH = 0.7  # of non-local means, in standard deviations of the noise


def weighted_average(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """One head on one sequence: each argument is [tokens, depth]."""
    return np.asarray(jax.jit(dense_attention)(queries[:, None], keys[:, None], values[:, None], mask))[:, 0]


def weights_of(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[queries, keys]. Where each key's value is a one-hot code of itself, the average is the weights."""
    return weighted_average(queries, keys, np.eye(len(keys)))


def by_distance(queries: np.ndarray, keys: np.ndarray, bandwidth: float) -> tuple[np.ndarray, np.ndarray]:
    """Queries and keys, one longer, whose weights fall as exp(-(distance / bandwidth)^2).

    -|q - k|^2 = 2 q.k - |k|^2 - |q|^2, and the softmax ignores the last term.
    """
    queries, keys = queries / bandwidth, keys / bandwidth
    undo_scaling = (queries.shape[1] + 1) ** 0.5
    return undo_scaling * np.c_[2 * queries, -np.ones(len(queries))], np.c_[keys, np.square(keys).sum(1)]


def non_local_layer(features: np.ndarray, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Each place of [height, width, channels] gains an average over all places. The rest are linear maps."""
    places = features.reshape(-1, features.shape[-1])
    return features + weighted_average(places @ query, places @ key, places @ value).reshape(features.shape)


def non_local_means(noisy: np.ndarray, noise: float, patch: int = 5, reach: int = 6) -> np.ndarray:
    """Denoise [height, width, channels], given the noise's standard deviation. Patches ask, and pixels answer."""
    (height, width, channels), margin = noisy.shape, patch // 2 + reach
    padded = np.pad(noisy, ((margin, margin), (margin, margin), (0, 0)), "reflect")
    patches = sliding_window_view(padded - padded.mean(), (patch, patch), (0, 1))
    patches = patches.reshape(*patches.shape[:2], -1) / (channels * patch**2) ** 0.5  # distances become RMS
    pixels = padded[patch // 2 :, patch // 2 :][: patches.shape[0], : patches.shape[1]]

    # A row of queries at a time sees a band of keys. A patch is kept from itself, which it would find too alike.
    down, across = np.indices((2 * reach + 1, width + 2 * reach)).reshape(2, -1) - reach
    offsets = across - np.arange(width)[:, None]
    mask = (np.abs(offsets) <= reach) & ((offsets != 0) | (down != 0))

    def denoise(row: int) -> np.ndarray:
        keys, values = (x[row : row + 2 * reach + 1].reshape(len(down), -1) for x in (patches, pixels))
        queries = patches[row + reach, reach : reach + width]
        return weighted_average(*by_distance(queries, keys, BANDWIDTH * noise), values, mask)

    return np.stack([denoise(row) for row in range(height)])


def convolve_by_heads(image: np.ndarray, kernel: np.ndarray, focus: float = 4) -> tuple[np.ndarray, np.ndarray]:
    """Correlate a grey image with a kernel, by a head for each of its entries that looks at that one offset.

    Also gives the heads' weights from the middle pixel, [*kernel.shape, *image.shape].
    """
    places = np.indices(image.shape).reshape(2, -1).T - np.array(image.shape) // 2
    offsets = np.indices(kernel.shape).reshape(2, -1).T - np.array(kernel.shape) // 2
    heads = [weighted_average(*by_distance(places + to, places, 1 / focus), image.reshape(-1, 1)) for to in offsets]
    weights = weights_of(*by_distance(offsets, places, 1 / focus))
    return (np.hstack(heads) @ kernel.ravel()).reshape(image.shape), weights.reshape(*kernel.shape, *image.shape)
