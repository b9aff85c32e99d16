"""What is chosen for a GPU, as far as a CPU can show it. tests/test_gpu.py runs on a real one."""

import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import noise, random_run, scores, tiny_config, to_sample

import image_transformer as it
from benchmarks.workloads import abstract_image_model
from image_transformer import devices, hosts
from image_transformer.layers.attention import attention
from image_transformer.layers.decoding import Sampling
from image_transformer.layers.patterns import Blocks1D, Window
from image_transformer.layers.relative import skewed_attention
from image_transformer.model.sampling import sample_images, sampling_arguments
from image_transformer.settings import replace
from image_transformer.training import step as steps
from image_transformer.training.step import abstract_state, initial_state, make_step, memory_needed, step_that_fits
from image_transformer.training.weights import describe, on_devices, split


@pytest.fixture
def as_if_on_a_t4(as_if_on_a_gpu, monkeypatch):
    """Its programs are in float32, so a CPU can also run them."""
    monkeypatch.setattr(jax, "local_devices", lambda: [T4])


class T4:
    compute_capability, device_kind = "7.5", "Tesla T4"
    memory_stats = staticmethod(lambda: None)


def lowered(config, shape):
    """A training step and sampling, as text for CUDA."""
    graph, weights = abstract_image_model(config, shape, ())
    batch = devices.from_hosts(to_sample(4, shape))
    state = abstract_state(weights, config.train, config.optimizer)
    step = make_step(graph, weights, config.train, config.optimizer).trace(state, batch, 0, 1)
    usual = sampling_arguments(nnx.merge(graph, weights), Sampling(), 1)
    draw = on_devices(graph, sample_images).trace(weights, batch, 0, *usual)
    return [traced.lower(lowering_platforms=("cuda",)).as_text() for traced in (step, draw)]


def test_a_t4_scores_pretrained_in_float32_and_says_so(as_if_on_a_t4, capsys):
    run = it.load("pretrained")
    assert "Tesla T4, in float32 with blocked attention, since this device has no fast" in capsys.readouterr().err
    assert run.bits(np.full((1, 32, 32, 3), 99, np.uint8)).mean() < 2


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [({"head_size": 12}, "cuDNN"), ({"relative_distance": 2}, "cuDNN"), ({"head_size": 160}, "blocked")],
)
def test_any_head_size_gets_a_kernel_and_it_is_the_one_named(as_if_on_a_gpu, changes, kernel):
    config = tiny_config("raster", precision="mixed", **changes)
    assert f"in bfloat16 with {kernel} attention" in describe(nnx.merge(*abstract_image_model(config, (4, 6, 1), ())))
    assert ("cudnn" in lowered(config, (4, 6, 1))[0]) == (kernel == "cuDNN")


@pytest.mark.parametrize(("head_size", "largest", "fused"), [(8, 4, True), (12, 4, False), (8, 3, False)])
def test_cudnn_decodes_where_it_can_take_the_kv_cache_as_it_is(as_if_on_a_gpu, monkeypatch, head_size, largest, fused):
    monkeypatch.setattr("image_transformer.layers.kernels.LARGEST_CUDNN_BATCH", largest)
    config = tiny_config("raster", precision="mixed", head_size=head_size, attention="window")
    assert ("cudnn" in lowered(config, (4, 6, 1))[1]) == fused


@pytest.mark.parametrize("pattern", [None, Window(4), Window(999), Blocks1D(3), Blocks1D(32)], ids=str)
@pytest.mark.parametrize("length", [15, 63, 64, 191, 192, 320])
def test_cudnn_gets_no_length_at_which_its_gradient_fails(as_if_on_a_gpu, key_counts, pattern, length):
    x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.bfloat16)
    assert jax.eval_shape(jax.grad(lambda x: attention(x, x, x, pattern).sum()), x).shape == x.shape
    assert key_counts
    assert all(count % 128 != 64 for count in key_counts)


@pytest.mark.parametrize("skewed", [False, True])
def test_only_a_cpu_takes_a_tile_at_a_time(monkeypatch, skewed):
    def loops():
        x, table = jnp.zeros((16, 1024, 2, 8)), [jnp.zeros((9, 8))] * skewed
        kernel = skewed_attention if skewed else attention
        return "scan[" in str(jax.make_jaxpr(jax.grad(lambda x: kernel(x, x, x, Window(100), *table).sum()))(x))

    assert loops()
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    assert not loops()


@pytest.mark.parametrize(("family", "shape"), [("paper_2d_dmol", (8, 10, 1)), ("fast_2d", (7, 9, 1))])
@pytest.mark.parametrize("head_size", [8, 160])
def test_no_gradient_is_scattered_in_bfloat16(as_if_on_a_gpu, family, shape, head_size):
    step, _ = lowered(tiny_config(family, precision="mixed", head_size=head_size), shape)
    scattered = re.findall(r'"stablehlo\.scatter".*?tensor<(\w+)>', step, re.S)
    assert "f32" in scattered
    assert "bf16" not in scattered


def test_2d_sampling_has_no_loop_of_unknown_length():
    run = random_run("wide_2d", "none")
    batch = to_sample(2, run.image_shape)
    program = str(run._sample.func.trace(run.weights, batch, 0, Sampling(), None).jaxpr)
    assert program.count("scan[") >= 2
    assert "while[" not in program


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_float32_means_exact_products_on_an_accelerator(as_if_on_a_gpu, precision):
    for program in lowered(tiny_config("wavefront", precision=precision), (4, 10, 3)):
        exact = {"HIGHEST" in line for line in program.splitlines() if "stablehlo.dot_general" in line}
        assert exact == {precision == "float32"}


def test_a_step_takes_the_microbatches_that_fit_and_gives_the_same_result(as_if_on_a_t4, monkeypatch, caplog):
    run = random_run("paper")
    (graph, weights), config = split(run.model), replace(run.config, {"train.batch_size": 32})
    batch, arguments = devices.from_hosts({"images": noise(32)}), (weights, config.train, config.optimizer)

    def fitted():
        step, count = step_that_fits(graph, *arguments, [batch])
        state = initial_state(*arguments)
        with jax.log_compiles():
            after, _ = step(state, batch, 0, 1)
        assert not [record for record in caplog.records if "XLA compilation" in record.message]
        return count, memory_needed(step.lower(abstract_state(*arguments), batch, 0, 1).compile()), after["optimizer"]

    count, whole, expected = fitted()
    assert count == 1
    monkeypatch.setattr(devices, "memory_limit", lambda: whole // 2)
    count, needed, found = fitted()
    assert 1 < count < 16
    assert needed <= steps.MEMORY_SHARE * devices.memory_limit()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


@pytest.mark.slow
def test_a_run_on_a_small_card_says_its_microbatches(run, config, as_if_on_a_t4, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(devices, "memory_limit", lambda: 1000)
    it.train(config, tmp_path)
    assert "in 2 microbatches" in capsys.readouterr().err
    assert scores(tmp_path) == pytest.approx(scores(run.folder.path), abs=1e-4)


@pytest.mark.parametrize(
    ("host", "resolved", "listens_there_only"),
    [
        ("node1", "127.0.1.1", False),
        ("node1", "::1", False),
        ("node1", "10.0.0.1", True),
        ("localhost", "127.0.0.1", True),
        ("127.0.0.1", "127.0.0.1", True),
        ("[::1]", "::1", True),
    ],
)
def test_a_coordinator_listens_where_the_others_can_reach_it(monkeypatch, host, resolved, listens_there_only):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved, 0))])
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: given.update(options))
    given = {}
    hosts.join_hosts(f"{host}:7000", 2, 0)
    assert given["coordinator_bind_address"] == (f"{host}:7000" if listens_there_only else None)
