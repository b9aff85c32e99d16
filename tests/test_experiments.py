"""Every experiment file works: tiny for real, and at full width as far as compiling for CUDA without a GPU goes."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from tiny import ANY_TINY, ROOT, TINY, fit, noise, to_sample

import image_transformer as it
from benchmarks.workloads import abstract_image_model, owned
from image_transformer import devices
from image_transformer.layers.decoding import Sampling
from image_transformer.model.sampling import sample_images
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import read_metrics
from image_transformer.training.step import abstract_state, make_step

FILES = sorted((ROOT / "experiments").glob("*.toml"))
CASCADES = [path for path in FILES if isinstance(it.read_config(path), it.CascadeConfig)]
EXPERIMENTS = [path for path in FILES if path not in CASCADES]
STAGES = {f"stage{n}": stage.config for n, stage in enumerate(it.read_config("cifar10_cascade_gpu").stages, 1)}
CONFIGS = {path.stem: it.read_config(path) for path in EXPERIMENTS} | STAGES


@pytest.mark.slow
@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_it_trains_at_a_tiny_size(path, data, tmp_path):
    size = 4 if it.read_config(path).data.fit == "patches" else None
    settings = {"data.source": str(data), "data.size": size, "data.test_split": None, "train.steps": 1}
    # With these equal too, files that differ only in their numbers share their compiled programs.
    settings |= {f"optimizer.{name}": 0.01 for name in ("learning_rate", "muon_learning_rate", "weight_decay")}
    settings |= {"model.dropout": 0.1, "model.full_attention_every": 0, "optimizer.beta2": 0.99}
    settings["model.encoder_layers"] = min(getattr(it.read_config(path).model, "encoder_layers", 0), 1)
    fit(it.read_config(path, owned(ANY_TINY | settings, path)), RunFolder(tmp_path))
    assert np.isfinite(read_metrics(tmp_path)[-1]["validation_bits_per_dim"])


@pytest.mark.slow
@pytest.mark.parametrize("path", CASCADES, ids=lambda path: path.stem)
def test_a_cascades_last_stage_trains_at_a_tiny_size(path, data, tmp_path):
    settings = {"data.source": str(data), "data.size": 4, "train.steps": 1, "model.encoder_layers": 1}
    fit(it.read_config(path, TINY | settings).stages[-1].config, RunFolder(tmp_path))
    assert np.isfinite(read_metrics(tmp_path)[-1]["validation_bits_per_dim"])


@pytest.mark.parametrize("name", CONFIGS)
def test_it_lowers_for_cuda_at_full_width_with_cudnn_and_bfloat16(as_if_on_a_gpu, key_counts, name):
    """Every layer lowers alike, so two stand for all: one local, and one full where there are any."""
    own = CONFIGS[name].model
    fewer = {f"model.{name}": min(getattr(own, name), 2) for name in ("layers", "full_attention_every")}
    encoder_layers = min(getattr(own, "encoder_layers", 0), 1)
    fewer |= {"model.encoder_layers": encoder_layers, "train.batch_size": 2}
    config = it.read_config(None, fewer, CONFIGS[name])
    graph, weights = abstract_image_model(config, (32, 32, 3), "0123456789")
    state = abstract_state(weights, config.train, config.optimizer)
    batch = devices.from_hosts(to_sample(2, (32, 32, 3)) | {"labels": np.arange(2)})
    step = make_step(graph, weights, config.train, config.optimizer).trace(state, batch, 0, 1)
    draw = jax.jit(lambda w: sample_images(nnx.merge(graph, w), batch, 0, Sampling(0.9, 5, 0.9), None)).trace(weights)

    model, program = config.model, str(step.jaxpr)
    per_layer = 1 + (encoder_layers > 0 and model.cross_attention)
    for direction in ("fwd", "bwd"):
        calls = program.count(f"= dot_product_attention_{direction}_wrapper[")
        assert calls == model.layers * per_layer + encoder_layers + ("autoguidance" in model.loss_terms)
    assert all(count % 128 != 64 for count in key_counts)
    for traced in (step, draw):
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        assert any("dot_general" in line and "bf16" in line for line in lines)
        assert not any("stablehlo.exponential" in line and "bf16" in line for line in lines)


@pytest.mark.parametrize("name", ["cifar10_paper", "cifar10_fast", "cifar10_paper_upscale_2d"])
def test_it_lowers_for_a_tpu_with_splash_attention(monkeypatch, name):
    monkeypatch.setattr(devices, "platform", lambda: "tpu")
    settings = {"train.batch_size": 2, "train.shard_state": True, "model.layers": 2, "model.full_attention_every": 2}
    config = it.read_config(ROOT / f"experiments/{name}.toml", settings)
    graph, weights = abstract_image_model(config, (32, 32, 3), ())
    state = abstract_state(weights, config.train, config.optimizer)
    step, batch = make_step(graph, weights, config.train, config.optimizer), {"images": noise(2, (32, 32, 3))}
    program = jax.export.export(step, platforms=["tpu"])(state, batch, 0, 1).mlir_module()
    assert program.count("@tpu_custom_call") >= 2 * 3  # for each pattern, a kernel forward and two backward


@pytest.mark.parametrize(
    ("name", "millions"), [("cifar10_paper", 38.3), ("cifar10_fast", 7.1), ("cifar10_small_classes", 3.5)]
)
def test_the_headline_models_have_their_sizes(name, millions):
    _, weights = abstract_image_model(it.read_config(ROOT / f"experiments/{name}.toml"), (32, 32, 3), ())
    assert sum(x.size for x in jax.tree.leaves(weights)) / 1e6 == pytest.approx(millions, abs=0.1)


def test_the_index_lists_every_experiment():
    listed = re.findall(r"\]\((\w+\.toml)\)", (ROOT / "experiments/README.md").read_text())
    assert sorted(listed) == [path.name for path in FILES]
