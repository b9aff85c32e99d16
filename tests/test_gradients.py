"""Each gradient that is written by hand, against autodiff of the plain formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from image_transformer.layers.functional import layer_norm, project, relu, rms_norm
from image_transformer.layers.transformer import add_neighbours, token_shift
from image_transformer.model.embeddings import differences

DISTINCT, SHARED = (np.stack([own, np.arange(6) - 1], 1) for own in ([-1, 0, -1, 1, 4, 2], [-1, 0, 0, 1, 0, 1]))


def plain_shift(x, weights, neighbours):
    return add_neighbours(x, weights, x, jnp.asarray(neighbours))


def plain_layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6) * scale + bias


CASES = {
    "RMSNorm": (rms_norm, lambda x: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), [(2, 3, 2, 8)]),
    "LayerNorm": (layer_norm, plain_layer_norm, [(5, 8), (8,), (8,)]),
    "widening": (project, lambda x, kernel, bias: x @ kernel + bias, [(2, 3, 4), (4, 7), (7,)]),
    "narrowing": (partial(project, dtype=jnp.float32), jnp.matmul, [(2, 3, 7), (7, 4)]),
    "ReLU": (relu, jax.nn.relu, [(40,)]),
    **{
        name: (partial(token_shift, neighbours=table), partial(plain_shift, neighbours=table), [(2, 6, 3), (2, 3)])
        for name, table in {"token shift": DISTINCT, "token shift with shared neighbours": SHARED}.items()
    },
}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("ours", "formula", "shapes"), CASES.values(), ids=CASES)
def test_a_gradient_equals_autodiff(ours, formula, shapes, platform, monkeypatch):
    monkeypatch.setattr("image_transformer.devices.platform", lambda: platform)
    random = np.random.default_rng(0)
    inputs = [jnp.asarray(random.normal(1, 2, shape), jnp.float32) for shape in shapes]
    (found, backward), (expected, plain_backward) = jax.vjp(ours, *inputs), jax.vjp(formula, *inputs)
    gradient = jnp.asarray(random.normal(size=expected.shape), jnp.float32)
    close = partial(np.testing.assert_allclose, atol=2e-5)
    jax.tree.map(close, (found, backward(gradient)), (expected, plain_backward(gradient)))


@pytest.mark.parametrize(("ours", "formula", "shapes"), CASES.values(), ids=CASES)
def test_a_gradient_has_the_formulas_own_derivative(ours, formula, shapes):
    inputs, direction = ([jax.random.normal(jax.random.key(seed), shape) for shape in shapes] for seed in (0, 1))

    def hessian_product(function):
        return jax.jit(partial(jax.jvp, jax.grad(lambda x: jnp.sin(function(*x)).sum())))((inputs,), (direction,))[1]

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), hessian_product(ours), hessian_product(formula))


@pytest.mark.parametrize(("ours", "formula", "shapes"), CASES.values(), ids=CASES)
def test_bfloat16_activations_meet_float32_weights(ours, formula, shapes, as_if_on_a_gpu):
    x, *weights = (jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes))
    rounded = x.astype(jnp.bfloat16)
    (found, backward), exact = jax.vjp(ours, rounded, *weights), jax.vjp(formula, rounded.astype("f"), *weights)
    gradient = jax.random.normal(jax.random.key(9), found.shape, found.dtype)
    gradients = backward(gradient)
    assert [one.dtype for one in gradients] == [jnp.bfloat16] + [jnp.float32] * len(weights)
    for one, expected in zip(gradients, exact[1](gradient.astype("f")), strict=True):
        assert np.linalg.norm(one - expected) < 0.02 * np.linalg.norm(expected)


def test_magnified_differences_are_an_arcsinh_with_its_slope_at_zero_too():
    levels = jnp.array([-2000, -3, -0.01, 0, 0.5, 255])
    found = jax.vmap(jax.value_and_grad(lambda level: differences(level)[0]))(levels)
    expected = jax.vmap(jax.value_and_grad(lambda level: jnp.arcsinh(level / 4) / 2))(levels)
    np.testing.assert_allclose(found, expected, atol=1e-6)
