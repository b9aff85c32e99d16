"""Each fast kernel against attention written out under the pattern's dense mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from image_transformer.config import ModelConfig
from image_transformer.layers.cache import read
from image_transformer.layers.feed_forward import shifted
from image_transformer.layers.kernels.blocked import blocked_attention
from image_transformer.layers.kernels.cudnn import fused_attention
from image_transformer.layers.kernels.dense import attend
from image_transformer.layers.kernels.relative import folded_in, related_attention, skewed_attention
from image_transformer.layers.kernels.splash import splash_attention
from image_transformer.layers.patterns import Blocks1D, Blocks2D, Window
from image_transformer.layers.trace import Scoring
from image_transformer.model.order import Order


def blocks_2d(height, width, block, flange):
    config = ModelConfig(order="blocks", attention="blocks_2d", block_height=block[0], block_width=block[1])
    return Blocks2D(Order(config, (height, width, 1)).coordinates, block, flange), height * width


CASES = {
    "window of one": (Window(1), 5),
    "window": (Window(20), 75),
    "full": (Window(75), 75),
    "1D": (Blocks1D(8), 64),
    "1D ragged": (Blocks1D(7), 37),
    "1D short": (Blocks1D(8), 5),
    "2D": blocks_2d(8, 12, (2, 4), (3, 2)),
    "2D ragged": blocks_2d(7, 11, (3, 3), (1, 4)),
    "unmasked": (None, 12),
}
PAPER_SIZES = {"1D paper": (Blocks1D(256), 3072), "2D paper": blocks_2d(32, 96, (8, 32), (8, 16))}


def dense_attention(queries, keys, values, pattern):
    _, length, heads, depth = queries.shape
    keys, values = (jnp.repeat(x, heads // x.shape[2], 2) for x in (keys, values))
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) / np.sqrt(depth)
    visible = pattern.visible(np.arange(length)[:, None], np.arange(length)) if pattern else True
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


@pytest.mark.parametrize(("pattern", "length"), CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    "kernel", [blocked_attention, partial(fused_attention, implementation="xla")], ids=["blocked", "fused"]
)
def test_fast_attention_equals_dense(kernel, pattern, length):
    assert_equals_dense(kernel, pattern, length, jnp.float32, 2e-5)


@pytest.mark.parametrize("name", ["window", "1D ragged", "2D ragged", "full"])
def test_a_tile_at_a_time_equals_dense(monkeypatch, name):
    monkeypatch.setattr("image_transformer.layers.kernels.blocked.CPU_SCORE_BYTES", 0)
    assert_equals_dense(blocked_attention, *CASES[name], jnp.float32, 2e-5)


SPLASH_CASES = {"window": (Window(100), 300), "1D": (Blocks1D(70), 260), "2D": blocks_2d(9, 30, (4, 8), (2, 4))}


@pytest.mark.parametrize(("pattern", "length"), SPLASH_CASES.values(), ids=SPLASH_CASES)
def test_splash_attention_equals_dense(pattern, length):
    assert_equals_dense(partial(splash_attention, interpret=True), pattern, length, jnp.float32, 2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("pattern", "length"), (CASES | PAPER_SIZES).values(), ids=CASES | PAPER_SIZES)
def test_cudnn_attention_equals_dense(pattern, length):
    assert_equals_dense(fused_attention, pattern, length, jnp.bfloat16, 0.1)


def test_the_patterns_are_the_documented_ones():
    query, key = np.arange(6)[:, None], np.arange(6)

    def picture(pattern):
        return ["".join(".#"[int(seen)] for seen in row) for row in pattern.visible(query, key)]

    assert picture(Blocks1D(2)) == ["#.....", "##....", "###...", "####..", "..###.", "..####"]
    assert picture(Window(3)) == ["#.....", "##....", "###...", ".###..", "..###.", "...###"]


def test_relative_terms_equal_a_look_up_by_offset():
    rng, coordinates = np.random.default_rng(0), np.indices((3, 6)).reshape(2, -1).T
    (queries, keys, values), tables = rng.standard_normal((3, 1, 18, 1, 4), "f"), rng.standard_normal((2, 5, 4), "f")
    row, column = np.moveaxis((coordinates - coordinates[:, None]).clip(-2, 2) + 2, -1, 0)
    scores = np.einsum("qd,qkd->qk", queries[0, :, 0], keys[0, :, 0] + tables[0, row] + tables[1, column]) / 2
    attended = attend(*folded_in(queries, keys, tables, coordinates, (3, 6)), values, None)
    np.testing.assert_allclose(attended[0, :, 0], jax.nn.softmax(scores) @ values[0, :, 0], atol=1e-5)


@pytest.mark.parametrize("farthest", [1, 9, 200])
@pytest.mark.parametrize("name", ["window of one", "window", "full", "1D ragged", "1D short"])
def test_skewing_equals_a_look_up_by_distance(name, farthest):
    (pattern, length), table = CASES[name], np.random.default_rng(1).standard_normal((2 * farthest + 1, 16), "f")

    def explicit(queries, keys, values, pattern):
        places = np.arange(length)
        vectors = table[(places - places[:, None]).clip(-farthest, farthest) + farthest]
        scores = jnp.einsum("bqhd,bqkhd->bhqk", queries, keys.repeat(2, 2)[:, None] + vectors[:, :, None]) / 4
        weights = jax.nn.softmax(scores, where=pattern.visible(places[:, None], places))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, values.repeat(2, 2))

    found = forward_and_backward(partial(skewed_attention, table=jnp.asarray(table)), pattern, length)
    for skewed, expected in zip(found, forward_and_backward(explicit, pattern, length), strict=True):
        np.testing.assert_allclose(skewed, expected, atol=5e-5)


def test_relation_terms_equal_message_passing():
    rng = np.random.default_rng(2)
    relations, tables = rng.integers(5, size=(2, 9, 9)), rng.standard_normal((2, 5, 16), "f")
    visible = (rng.random((2, 9, 9)) < 0.5) | np.eye(9, dtype=bool)

    def explicit(queries, keys, values, pattern):
        keys, messages = (x.repeat(2, 2)[:, None] + t[relations][:, :, :, None] for x, t in zip((keys, values), tables))  # noqa: B905
        weights = jax.nn.softmax(jnp.einsum("bqhd,bqkhd->bhqk", queries, keys) / 4, where=visible[:, None])
        return jnp.einsum("bhqk,bqkhd->bqhd", weights, messages)

    found = forward_and_backward(lambda *x, pattern: related_attention(*x, visible, relations, tables), None, 9)
    for fast, expected in zip(found, forward_and_backward(explicit, None, 9), strict=True):
        np.testing.assert_allclose(fast, expected, atol=5e-5)


def test_traced_weights_and_memory_of_skewed_attention():
    rng, pattern, length = np.random.default_rng(0), Window(512), 512
    (queries, keys), table = rng.standard_normal((2, 1, length, 1, 32), "f"), jnp.asarray(rng.standard_normal((41, 32)))
    kernel = jax.jit(partial(skewed_attention, pattern=pattern))
    weights = kernel(queries, keys, np.eye(length, dtype="f")[None, :, None], table=table)[0, :, 0]
    np.testing.assert_allclose(
        Scoring(queries, keys, pattern, table).weights(np.arange(length))[0, 0], weights, atol=1e-5
    )
    gradient = jax.jit(jax.grad(lambda table: jnp.square(kernel(queries, keys, keys, table=table)).sum()))
    assert gradient.lower(table).compile().memory_analysis().temp_size_in_bytes < 4 * length**2 * 32 / 8
    assert np.abs(gradient(table)[:21]).min() > 0


@pytest.mark.parametrize("kind", ["window", "1D", "2D"])
def test_local_attention_does_work_linear_in_the_length(kind):
    def operations(length):
        pattern = {"window": Window(20), "1D": Blocks1D(16), "2D": blocks_2d(8, length // 8, (4, 4), (4, 4))[0]}[kind]
        x = jax.ShapeDtypeStruct((1, length, 2, 8), jnp.float32)
        return jax.jit(partial(blocked_attention, pattern=pattern)).lower(x, x, x).compile().cost_analysis()

    short, long = operations(320), operations(3200)
    assert long["bytes accessed"] < 11 * short["bytes accessed"]


def test_the_token_shifts_gradient_equals_autodiff():
    x, gradient = jax.random.normal(jax.random.key(0), (2, 2, 6, 3))
    neighbours = jnp.array([-1, 0, -1, 1, 4, 2])
    found, expected = (jax.vjp(lambda x, read=read: read(x, neighbours), x)[1](gradient) for read in (shifted, read))
    np.testing.assert_array_equal(found, expected)
