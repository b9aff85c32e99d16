"""Each fast kernel against attention written out under the pattern's dense mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from benchmarks.kernels import (
    CACHE_CASES,
    SMALL_CASES,
    Case,
    blocks_2d,
    cache_error,
    forward_and_backward,
    plain_attention,
    relative_error,
)
from image_transformer.layers.attention import AttentionInputs
from image_transformer.layers.kernels import (
    blocked_attention,
    cudnn_attention,
    cudnn_cached_attention,
    dense_attention,
    heads_first_attention,
)
from image_transformer.layers.patterns import Blocks1D, Window
from image_transformer.layers.relative import fold_in_bias, skewed_attention
from image_transformer.layers.splash import splash_attention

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
    expected = forward_and_backward(plain_attention, case)
    for fast, dense in zip(forward_and_backward(kernel, case), expected, strict=True):
        np.testing.assert_allclose(fast, dense, atol=2e-5)


@pytest.mark.parametrize(("pattern", "length"), CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    "kernel", [blocked_attention, partial(cudnn_attention, implementation="xla")], ids=["blocked", "fused"]
)
def test_fast_attention_equals_dense(kernel, pattern, length, monkeypatch):
    if kernel is not blocked_attention:  # where the tiles' gradient is a gather
        monkeypatch.setattr("image_transformer.devices.platform", lambda: "gpu")
    assert_equals_dense(kernel, Case(pattern, length))


@pytest.mark.parametrize("name", ["window", "1D ragged", "2D ragged", "full"])
def test_a_tile_at_a_time_equals_dense(monkeypatch, name):
    monkeypatch.setattr("image_transformer.layers.kernels.CPU_SCORE_BYTES", 0)
    assert_equals_dense(blocked_attention, Case(*CASES[name]))


SPLASH_CASES = {"window": (Window(100), 300), "1D": (Blocks1D(70), 260), "2D": blocks_2d(9, 30, (4, 8), (2, 4))}
SPLASH_CASES["large blocks"] = Window(300), 600


@pytest.mark.parametrize(("pattern", "length"), SPLASH_CASES.values(), ids=SPLASH_CASES)
def test_splash_attention_equals_dense(pattern, length):
    assert_equals_dense(partial(splash_attention, interpret=True), Case(pattern, length))


@pytest.mark.parametrize("case", SMALL_CASES.values(), ids=SMALL_CASES)
def test_padding_for_cudnn_changes_nothing(case):
    assert relative_error(partial(cudnn_attention, implementation="xla"), case, jnp.float32) < 1e-4


@pytest.mark.parametrize("name", ["window", "2D ragged"])
def test_a_batch_too_large_for_cudnn_is_divided(name, monkeypatch):
    def noting(queries, *rest, fused=jax.nn.dot_product_attention, **options):
        sizes.append(len(queries))
        return fused(queries, *rest, **options)

    sizes = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", noting)
    monkeypatch.setattr("image_transformer.layers.kernels.LARGEST_CUDNN_BATCH", 1)
    assert_equals_dense(partial(cudnn_attention, implementation="xla"), Case(*CASES[name]))
    assert set(sizes) == {1}


@pytest.mark.parametrize("case", CACHE_CASES.values(), ids=CACHE_CASES)
def test_cudnn_reads_the_kv_cache_as_the_formula_does(case):
    assert cache_error(partial(cudnn_cached_attention, implementation="xla"), case, jnp.float32) < 1e-5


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
    attended = dense_attention(
        *fold_in_bias(*map(jnp.asarray, (queries, keys, tables, coordinates)), (3, 6)), jnp.asarray(values), None
    )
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


def test_traced_weights_and_memory_of_skewed_attention():
    rng, pattern, length = np.random.default_rng(0), Window(512), 512
    (queries, keys), table = rng.standard_normal((2, 1, length, 1, 32), "f"), jnp.asarray(rng.standard_normal((41, 32)))
    kernel = jax.jit(partial(skewed_attention, pattern=pattern))
    weights = kernel(queries, keys, np.eye(length, dtype="f")[None, :, None], table=table)[0, :, 0]
    np.testing.assert_allclose(
        AttentionInputs(jnp.asarray(queries), keys, pattern, table).weights(jnp.arange(length))[0, 0],
        weights,
        atol=1e-5,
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


def test_a_learned_bias_gets_the_gradient_of_the_formula():
    queries, keys, values = jax.random.normal(jax.random.key(0), (3, 2, 5, 2, 4))
    bias, mask = jax.random.normal(jax.random.key(1), (2, 2, 5, 5)), np.tri(5, dtype=bool)

    def ours(bias):
        return heads_first_attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), mask, bias)

    def formula(bias):
        weights = jax.nn.softmax((jnp.einsum("bqhd,bkhd->bhqk", queries, keys) + bias) / 2, where=mask)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, values)

    found, expected = (jax.vjp(function, bias)[1](queries)[0] for function in (ours, formula))
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_subclass_with_its_own_mask_does_not_take_its_parents_short_cut():
    class EveryOther(Window):
        def visible(self, query, key):
            return super().visible(query, key) & ((query - key) % 2 == 0)

    assert_equals_dense(partial(cudnn_attention, implementation="xla"), Case(EveryOther(20), 40))


def test_the_tests_check_annotated_shapes():
    x = jnp.zeros((1, 4, 2, 8))
    with pytest.raises(TypeCheckError):
        blocked_attention(x, x, x[:, :3], None)
