"""The product's own layers against recordings from the authors' tensor2tensor 1.15.7.

Each file holds cases under keys `case<n>/<name>`. `--reference-dir` names another folder of such files.
"""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, log_softmax, logsumexp

from image_transformer.layers.kernels import blocked_attention
from image_transformer.layers.patterns import Blocks1D, Window
from image_transformer.layers.primitives import in_float32, sinusoids
from image_transformer.layers.relative import skewed_attention
from image_transformer.model.distributions import dmol_channel
from image_transformer.model.image_model import ImageModel, ModelConfig
from image_transformer.training.weights import split

FILES = {
    "test_positions": ["positions"],
    "test_local_1d": ["local_1d"],
    "test_masked_local_2d": ["local_2d"],
    "test_relative": ["relative"],
    "test_dmol": ["dmol"],
    "test_whole_model": ["model_1d", "model_2d", "model_dmol", "model_img2img"],
}
PAPER = {"style": "paper", "rotary": False, "token_shift": False, "macaron": False, "precision": "float32"}
SUBPIXELS = {"embedding": "previous_subpixel", "distribution": "categorical"}


def pytest_generate_tests(metafunc):
    parameters, folder = [], metafunc.config.getoption("reference_dir")
    if not any((folder / f"{name}.npz").exists() for names in FILES.values() for name in names):
        pytest.fail(f"--reference-dir {folder} holds no recordings.", pytrace=False)
    for name in FILES[metafunc.function.__name__]:
        path = folder / f"{name}.npz"
        if not path.exists():
            parameters.append(pytest.param(None, id=name, marks=pytest.mark.skip(reason=f"there is no {path}")))
            continue
        cases = defaultdict(dict)
        for key, array in np.load(path).items():
            number, _, field = key.partition("/")
            cases[number][field] = array
        # The paper's encoder sees everything, so the product has no use for unmasked local attention.
        parameters += [pytest.param(case, id=f"{name}-{n}") for n, case in cases.items() if case.get("masked", 1)]
    metafunc.parametrize("case", parameters)


def assert_close(actual, recorded, rtol=0):
    np.testing.assert_allclose(actual, recorded, atol=1e-4, rtol=rtol)


def attention_settings(case):
    if "block_length" in case:
        return {"order": "raster", "attention": "blocks_1d", "block_length": int(case["block_length"])}
    names = ("block_height", "block_width", "flange_height", "flange_width")
    sizes = dict(zip(names, [*case["query_shape"].tolist(), *case["memory_flange"].tolist()], strict=True))
    return {"order": "blocks", "attention": "blocks_2d", **sizes}


def recorded_shift(order, block):
    """The authors' 2D shift, as the product's table: it starts afresh in each block."""
    return np.where((order.coordinates % block == 0).all(1, keepdims=True), -1, order.previous())


def check_attention(case, pattern, cells):
    queries, keys, values, recorded = (
        x.reshape(*x.shape[:2], -1, x.shape[-1])[:, :, cells].swapaxes(1, 2)
        for x in (case["q"], case["k"], case["v"], case["out"])
    )
    tokens = np.arange(len(cells))
    np.testing.assert_array_equal(pattern.visible(tokens[:, None], tokens), case["visible"][cells][:, cells])
    unscaled = queries * queries.shape[-1] ** 0.5  # these recordings do not divide by the root of the head dimension
    assert_close(jax.jit(blocked_attention, static_argnums=3)(unscaled, keys, values, pattern), recorded)


def test_positions(case):
    (signal,) = case.values()
    *grid, width = signal.shape
    assert_close(sinusoids(np.indices(grid).reshape(len(grid), -1).T, width), signal.reshape(-1, width))


def test_local_1d(case):
    check_attention(case, Blocks1D(int(case["block_length"])), np.arange(len(case["visible"])))


def test_masked_local_2d(case):
    config = ModelConfig(**attention_settings(case))
    order = config.part("order")((*case["shift_source"].shape, 1))
    check_attention(
        case, nnx.eval_shape(lambda: ImageModel(config, order.image_shape, nnx.Rngs(0))).layout.patterns[0], order.cells
    )
    shift = recorded_shift(order, case["query_shape"])[:, 0]
    sources = np.where(shift < 0, -1, order.cells[shift])
    np.testing.assert_array_equal(sources, case["shift_source"].ravel()[order.cells])


def test_relative(case):
    queries, keys, values, recorded = (case[name].swapaxes(1, 2) for name in ("q", "k", "v", "out"))
    pattern = Blocks1D(int(case["block_length"])) if "block_length" in case else Window(queries.shape[1])
    # A farthest row of zeros stands for the distances beyond their table. Rows for later keys are never read.
    tables = [case[name] for name in ("rel_key", "rel_value") if name in case]
    tables = [np.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, x.shape[-2]), (0, 0)]) for x in tables]
    unscaled = queries * queries.shape[-1] ** 0.5
    assert_close(jax.jit(skewed_attention, static_argnums=3)(unscaled, keys, values, pattern, *tables), recorded)


def dmol_in_float64(parameters, image):
    """Each pixel's exact loss in nats, and its loss with the authors' approximation of small masses."""
    logits, rest = np.split(parameters.astype(float), [parameters.shape[-1] // 10], -1)
    means, log_scales, coefficients = np.moveaxis(rest.reshape(*image.shape[:-1], 3, -1, 3), -3, 0)
    values = image[..., None, :]
    x, t, s = values / 127.5 - 1, np.tanh(coefficients), np.maximum(log_scales, -7)
    means[..., 1] += t[..., 0] * x[..., 0]
    means[..., 2] += t[..., 1] * x[..., 0] + t[..., 2] * x[..., 1]
    z, half_bin = (x - means) * np.exp(-s), np.exp(-s) / 255

    def log_cdf(points):
        return -np.logaddexp(0, -points)

    near, far = log_cdf(half_bin - np.abs(z)), log_cdf(-half_bin - np.abs(z))  # mirrored into the lower tail
    exact = near + np.log(-np.expm1(far - near))
    density = z - s - 2 * np.logaddexp(0, z) - np.log(127.5)
    approximate = np.where(expit(z + half_bin) - expit(z - half_bin) > 1e-5, exact, density)
    ends = [values == 0, values == 255], [log_cdf(z + half_bin), log_cdf(half_bin - z)]
    return [-logsumexp(log_softmax(logits, -1) + np.select(*ends, m).sum(-1), -1) for m in (exact, approximate)]


def test_dmol(case):
    parameters, image = case["params"], case["image"]
    exact, approximate = dmol_in_float64(parameters, image)
    np.testing.assert_allclose(approximate, case["loss_double"], rtol=1e-6, atol=1e-6)  # the formula is theirs

    loss = jax.jit(lambda p: -sum(dmol_channel(p, image, c).log_mass(image[..., c]) for c in range(3)))
    with jax.enable_x64():
        in_double = np.asarray(loss(parameters.astype(float)))
    assert_close(in_double, exact)
    unaffected = np.abs(exact - approximate) < 1e-5
    assert_close(in_double[unaffected], case["loss_double"][unaffected], rtol=1e-7)  # stored in float32
    assert_close(loss(parameters), exact, rtol=1e-4)


def config_of(case, weights):
    width, attention_width = weights["decoder/layer0/self_attention/q"].shape
    settings = PAPER | attention_settings(case)
    if "embedding" in weights:
        settings |= SUBPIXELS
    else:
        components = weights["output/kernel"].shape[1] // 10
        settings |= {"embedding": "previous_pixel", "distribution": "dmol", "components": components}
    if "source" in case:
        settings |= {"conditioning": "small_image", "upscale_factor": case["image"].shape[1] // case["source"].shape[1]}

    def layers(stack):
        return sum(name.startswith(stack) and name.endswith("ff1/bias") for name in weights)

    return ModelConfig(
        **({"conditioning": "class" if "label" in case else "none"} | settings),
        layers=layers("decoder"),
        encoder_layers=layers("encoder"),
        width=width,
        heads=int(case["heads"]),
        head_size=attention_width // int(case["heads"]),
        feed_forward=len(weights["decoder/layer0/ff1/bias"]),
        pre_norm=bool(case["pre_norm"]),
        positions="learned" if "row_embedding" in weights else "sinusoidal",
    )


RENAMED = {
    "embedding/values/table": "embedding",
    "embedding/values/": "",
    "conditioners/sources/": "",
    "encoder/values/table": "source_embedding",
    "conditioners/labels/vectors/table": "class_embedding",
    "positions/rows/table": "row_embedding",
    "positions/columns/table": "column_embedding",
    "distribution/": "",
    "encoder/transformer": "encoder",
    "transformer": "decoder",
    "layers/": "layer",
    "/attention_norm": "/self_norm",
    "/cross_attention_norm": "/cross_norm",
    "/feed_forward_norm": "/ff_norm",
    "/attention/": "/self_attention/",
    "feed_forward/up": "ff1",
    "feed_forward/down": "ff2",
    "query/kernel": "q",
    "key/kernel": "k",
    "value/kernel": "v",
    "output_projection/kernel": "o",
}


def test_whole_model(case, monkeypatch):
    weights = {name.removeprefix("weights/"): x for name, x in case.items() if name.startswith("weights/")}
    config, image, classes = config_of(case, weights), case["image"], len(weights.get("class_embedding", ()))
    graph, shapes = split(nnx.eval_shape(lambda: ImageModel(config, image.shape[1:], nnx.Rngs(0), "?" * classes)))

    def recorded(path, shape):
        name = "/".join(str(entry.key) for entry in path)
        for ours, theirs in RENAMED.items():
            name = name.replace(ours, theirs)
        assert weights[name].shape == shape.shape
        return jnp.asarray(weights.pop(name))

    model = nnx.merge(graph, jax.tree.map_with_path(recorded, shapes))
    assert not weights, "every recorded weight is used"
    if "query_shape" in case:
        table = recorded_shift(model.order, case["query_shape"])
        monkeypatch.setattr(model.order, "previous", lambda: table)

    @jax.jit
    def run(batch):
        logits = in_float32(model.distribution.output, model.forward(batch)[0].hidden)
        return logits[:, model.order.tokens.ravel()], model.loss(batch).mean() * math.log(2)

    logits, loss = run({f"{name}s": case[name] for name in ("image", "label", "source") if name in case})
    assert_close(logits.reshape(case["logits"].shape), case["logits"])
    expected = case["loss"]
    if config.distribution == "dmol":  # their loss, corrected for their approximation
        exact, approximate = dmol_in_float64(case["logits"], image)
        expected = expected + (exact - approximate).mean() / 3
    assert_close(loss, expected)
