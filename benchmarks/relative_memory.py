"""The working memory of one layer's global relative attention and its gradient, by the compiler's own count.

python -m benchmarks.relative_memory
"""

import jax
import jax.numpy as jnp

from image_transformer.layers.patterns import Window
from image_transformer.layers.relative import rows_for, skewed_attention

HEADS, HEAD_DIM = 8, 64


def explicit(queries, keys, values, pattern, table):
    """As Shaw et al. wrote it, with a vector for every pair of places."""
    places = jnp.arange(queries.shape[1])
    vectors = table[rows_for(places - places[:, None], table)]
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) + jnp.einsum("bqhd,qkd->bhqk", queries, vectors)
    weights = jax.nn.softmax(scores / HEAD_DIM**0.5, where=pattern.visible(places[:, None], places))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, values)


def megabytes(attention, length):
    x, table = (
        jax.ShapeDtypeStruct((1, length, HEADS, HEAD_DIM), "f"),
        jax.ShapeDtypeStruct((2 * length - 1, HEAD_DIM), "f"),
    )
    gradient = jax.grad(
        lambda q, k, v, table: jnp.square(attention(q, k, v, Window(length), table)).sum(), (0, 1, 2, 3)
    )
    return jax.jit(gradient).lower(x, x, x, table).compile().memory_analysis().temp_size_in_bytes / 1e6


def main() -> None:
    for length in (512, 2048, 3500):
        explicit_size, skewed_size = megabytes(explicit, length), megabytes(skewed_attention, length)
        print(f"length {length}: explicit {explicit_size:,.0f} MB, skewed {skewed_size:,.0f} MB")


if __name__ == "__main__":
    main()
