"""Each fast kernel against attention written out under the pattern's dense mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from image_transformer.layers.attention import blocked_attention, fused_attention
from image_transformer.layers.patterns import Blocks1D, Window

CASES = [
    (Window(1), 5),
    (Window(20), 75),
    (Window(75), 75),
    (Blocks1D(8), 64),
    (Blocks1D(8), 37),
    (Blocks1D(8), 5),
]


def dense_attention(queries, keys, values, pattern):
    _, length, heads, depth = queries.shape
    keys, values = (jnp.repeat(x, heads // x.shape[2], 2) for x in (keys, values))
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) / np.sqrt(depth)
    visible = pattern.visible(np.arange(length)[:, None], np.arange(length))
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), values)


def forward_and_backward(kernel, pattern, length, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    *inputs, cotangent = (rng.normal(size=(2, length, heads, 16)).astype(dtype) for heads in (4, 2, 2, 4))

    def both(*inputs):
        output, backward = jax.vjp(partial(kernel, pattern=pattern), *inputs)
        return output, *backward(cotangent)

    return [np.asarray(x, np.float32) for x in jax.jit(both)(*inputs)]


def assert_equals_dense(kernel, pattern, length, dtype, tolerance):
    expected = forward_and_backward(dense_attention, pattern, length)
    for fast, dense in zip(forward_and_backward(kernel, pattern, length, dtype), expected, strict=True):
        np.testing.assert_allclose(fast, dense, atol=tolerance)


@pytest.mark.parametrize(("pattern", "length"), CASES, ids=str)
@pytest.mark.parametrize(
    "kernel", [blocked_attention, partial(fused_attention, implementation="xla")], ids=["blocked", "fused"]
)
def test_fast_attention_equals_dense(kernel, pattern, length):
    assert_equals_dense(kernel, pattern, length, jnp.float32, 2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("pattern", "length"), [*CASES, (Blocks1D(256), 3072), (Window(104), 1024)], ids=str)
def test_cudnn_attention_equals_dense(pattern, length):
    assert_equals_dense(fused_attention, pattern, length, jnp.bfloat16, 0.1)


def test_the_patterns_are_the_documented_ones():
    query, key = np.arange(6)[:, None], np.arange(6)

    def picture(pattern):
        return ["".join(".#"[int(seen)] for seen in row) for row in pattern.visible(query, key)]

    assert picture(Blocks1D(2)) == ["#.....", "##....", "###...", "####..", "..###.", "..####"]
    assert picture(Window(3)) == ["#.....", "##....", "###...", ".###..", "..###.", "...###"]


@pytest.mark.parametrize("pattern", [Window(20), Blocks1D(16)], ids=str)
def test_local_attention_does_work_linear_in_the_length(pattern):
    def operations(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 8), jnp.float32)
        return jax.jit(partial(blocked_attention, pattern=pattern)).lower(x, x, x).compile().cost_analysis()

    short, long = operations(320), operations(3200)
    assert long["bytes accessed"] < 11 * short["bytes accessed"]
