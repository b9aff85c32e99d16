"""Each fast kernel against attention written out under the pattern's dense mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.kernels import SMALL_CASES, Case, blocks_2d, dense_attention, forward_and_backward, relative_error
from image_transformer.layers.cache import read
from image_transformer.layers.feed_forward import shifted
from image_transformer.layers.kernels.blocked import blocked_attention
from image_transformer.layers.kernels.cudnn import fused_attention
from image_transformer.layers.kernels.dense import attend
from image_transformer.layers.kernels.relative import folded_in, related_attention, skewed_attention
from image_transformer.layers.kernels.splash import splash_attention
from image_transformer.layers.patterns import Blocks1D, Window
from image_transformer.layers.trace import Scoring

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


def assert_equals_dense(kernel, case):
    expected = forward_and_backward(dense_attention, case)
    for fast, dense in zip(forward_and_backward(kernel, case), expected, strict=True):
        np.testing.assert_allclose(fast, dense, atol=2e-5)


@pytest.mark.parametrize(("pattern", "length"), CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    "kernel", [blocked_attention, partial(fused_attention, implementation="xla")], ids=["blocked", "fused"]
)
def test_fast_attention_equals_dense(kernel, pattern, length, monkeypatch):
    if kernel is not blocked_attention:  # where the tiles' gradient is a gather
        monkeypatch.setattr("image_transformer.devices.platform", lambda: "gpu")
    assert_equals_dense(kernel, Case(pattern, length))


@pytest.mark.parametrize("name", ["window", "1D ragged", "2D ragged", "full"])
def test_a_tile_at_a_time_equals_dense(monkeypatch, name):
    monkeypatch.setattr("image_transformer.layers.kernels.blocked.CPU_SCORE_BYTES", 0)
    assert_equals_dense(blocked_attention, Case(*CASES[name]))


SPLASH_CASES = {"window": (Window(100), 300), "1D": (Blocks1D(70), 260), "2D": blocks_2d(9, 30, (4, 8), (2, 4))}
SPLASH_CASES["large blocks"] = Window(300), 600


@pytest.mark.parametrize(("pattern", "length"), SPLASH_CASES.values(), ids=SPLASH_CASES)
def test_splash_attention_equals_dense(pattern, length):
    assert_equals_dense(partial(splash_attention, interpret=True), Case(pattern, length))


@pytest.mark.parametrize("case", SMALL_CASES.values(), ids=SMALL_CASES)
def test_padding_for_cudnn_changes_nothing(case):
    assert relative_error(partial(fused_attention, implementation="xla"), case, jnp.float32) < 1e-4


def test_the_comparison_notices_a_wrong_mask_and_a_gradient_that_is_not_finite():
    def leaky(*inputs, pattern):
        return blocked_attention(*inputs, Window(pattern.size + 1))

    def nan_in_one_feature(queries, *rest, pattern):
        return blocked_attention(queries.at[..., 0].add(jnp.sqrt(0 * queries[..., 0])), *rest, pattern)

    assert relative_error(leaky, SMALL_CASES["odd window"], jnp.float32) > 0.1
    assert np.isnan(relative_error(nan_in_one_feature, SMALL_CASES["head of 12"], jnp.float32))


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


@pytest.mark.parametrize(("farthest", "platform"), [(1, "cpu"), (9, "cpu"), (9, "gpu"), (200, "cpu")])
@pytest.mark.parametrize("name", ["window of one", "window", "full", "1D ragged", "1D short"])
def test_skewing_equals_a_look_up_by_distance(name, farthest, platform, monkeypatch):
    monkeypatch.setattr("image_transformer.devices.platform", lambda: platform)
    (pattern, length), table = CASES[name], np.random.default_rng(1).standard_normal((2 * farthest + 1, 16), "f")

    def explicit(queries, keys, values, pattern):
        places = np.arange(length)
        vectors = table[(places - places[:, None]).clip(-farthest, farthest) + farthest]
        scores = jnp.einsum("bqhd,bqkhd->bhqk", queries, keys.repeat(2, 2)[:, None] + vectors[:, :, None]) / 4
        weights = jax.nn.softmax(scores, where=pattern.visible(places[:, None], places))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, values.repeat(2, 2))

    found = forward_and_backward(partial(skewed_attention, table=jnp.asarray(table)), Case(pattern, length))
    for skewed, expected in zip(found, forward_and_backward(explicit, Case(pattern, length)), strict=True):
        np.testing.assert_allclose(skewed, expected, atol=5e-5)


def test_relation_terms_equal_message_passing():
    rng = np.random.default_rng(2)
    relations, tables = rng.integers(5, size=(2, 9, 9)), rng.standard_normal((2, 5, 16), "f")
    visible = (rng.random((2, 9, 9)) < 0.5) | np.eye(9, dtype=bool)

    def explicit(queries, keys, values, pattern):
        keys, messages = (x.repeat(2, 2)[:, None] + t[relations][:, :, :, None] for x, t in zip((keys, values), tables))  # noqa: B905
        weights = jax.nn.softmax(jnp.einsum("bqhd,bqkhd->bhqk", queries, keys) / 4, where=visible[:, None])
        return jnp.einsum("bhqk,bqkhd->bqhd", weights, messages)

    found = forward_and_backward(lambda *x, pattern: related_attention(*x, visible, relations, tables), Case(None, 9))
    for fast, expected in zip(found, forward_and_backward(explicit, Case(None, 9)), strict=True):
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
