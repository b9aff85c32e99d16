"""Every experiment file works: tiny for real, and at full size as far as compiling for CUDA without a GPU goes."""

import jax
import numpy as np
import pytest
from flax import nnx
from tiny import ROOT, TINY

import image_transformer as it
from image_transformer import devices
from image_transformer.layers.attention import self_attention
from image_transformer.layers.patterns import Window
from image_transformer.layers.sampling import Sampling, sample
from image_transformer.model.image_model import ImageModel
from image_transformer.training.step import initial_state, make_step, split

EXPERIMENTS = sorted((ROOT / "experiments").glob("*.toml"))


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_it_trains_and_samples_at_a_tiny_size(path, data, tmp_path):
    run = it.train(it.read_config(path, TINY | {"data.source": str(data), "train.steps": 2}), tmp_path)
    assert np.isfinite(run.bits(run.sample(16))).all()


@pytest.mark.parametrize(("name", "millions", "calls"), [("cifar10_paper", 38.3, 24), ("cifar10_fast", 7.1, 12)])
def test_it_lowers_for_cuda_with_cudnn_and_bfloat16(as_if_on_a_gpu, name, millions, calls):
    config = it.read_config(ROOT / f"experiments/{name}.toml")
    graph, weights = split(nnx.eval_shape(lambda: ImageModel(config.model, (32, 32, 3), nnx.Rngs(0))))
    assert sum(x.size for x in jax.tree.leaves(weights)) / 1e6 == pytest.approx(millions, abs=0.1)

    state = jax.eval_shape(lambda weights: initial_state(weights, config.optimizer), weights)
    batch = {"images": jax.ShapeDtypeStruct((32, 32, 32, 3), np.uint8, sharding=devices.sharding("batch"))}
    step = make_step(graph, config.train, config.optimizer).trace(state, batch, 0, 1)
    program = str(step.jaxpr)
    assert program.count("= dot_product_attention_fwd_wrapper[") == calls
    assert program.count("= dot_product_attention_bwd_wrapper[") == calls

    draw = jax.jit(lambda weights: sample(nnx.merge(graph, weights), 0, np.arange(4), Sampling(0.9, 5, 0.9)))
    for traced in (step, draw.trace(weights)):
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        assert any("dot_general" in line and "bf16" in line for line in lines)
        assert not any("stablehlo.exponential" in line and "bf16" in line for line in lines)


def test_a_gpu_never_falls_back_to_a_slow_kernel(as_if_on_a_gpu):
    x = jax.numpy.zeros((1, 16, 1, 12), jax.numpy.bfloat16)
    with pytest.raises(it.UserError, match="multiple of 8"):
        self_attention(x, x, x, Window(4))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cifar10_paper", "cifar10_fast"])
def test_it_trains_and_samples_on_a_gpu(name, tmp_path):
    settings = {
        "data.source": "photos",
        "train.steps": 60,
        "train.validations": 2,
        "optimizer.warmup_steps": 200,
    }
    run = it.train(it.read_config(ROOT / f"experiments/{name}.toml", settings), tmp_path)
    assert it.evaluate(run).bits_per_dim < 8
