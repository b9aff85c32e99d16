"""What speed rests on, by counting and never by timing."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny import ROOT, TINY, launch, noise, random_run, set_flags, to_sample

import image_transformer as it
from benchmarks.communication import bytes_sent
from benchmarks.workloads import abstract_image_model
from image_transformer import devices
from image_transformer.evaluation.benchmark import forward_operations
from image_transformer.layers.decoding import Sampling
from image_transformer.training.step import abstract_state, make_step


def test_other_counts_temperatures_and_seeds_compile_nothing_new(caplog):
    run = random_run("paper_full_grey")
    run.bits(run.sample(8))
    with jax.log_compiles():
        run.bits(run.sample(5, temperature=0, seed=7))
        run.bits(run.complete(noise(7, run.image_shape), keep_rows=2, temperature=0.5))
        assert not caplog.records
        run.sample(8, top_k=3)
    assert caplog.records, "the log would have shown a compilation"


def test_scoring_and_drawing_need_no_communication_between_devices():
    run = random_run("wavefront", "small_image")
    batch = devices.from_hosts(to_sample(4, run.image_shape))
    for function, settings in ((run._bits, ()), (run._sample, (0, Sampling(), None))):
        program = function.func.lower(run.weights, batch, *settings).compile().as_text()
        assert not [word for word in ("all-gather", "all-reduce", "all-to-all") if word in program]


def test_a_sharded_state_gathers_each_matrix_once_for_muon():
    """Gathering weights and scattering gradients send what an all-reduce does, and Muon's gather half as much again."""

    def sent(sharded):
        config = it.read_config(overrides=TINY | {"train.shard_state": sharded, "train.batch_size": 2})
        graph, weights = abstract_image_model(config, (4, 6, 3), ())
        step = make_step(graph, weights, config.train, config.optimizer)
        state, batch = abstract_state(weights, config.train, config.optimizer), devices.from_hosts({"images": noise(2)})
        return bytes_sent(step.lower(state, batch, 0, 1).compile().as_text(), jax.device_count()).total()

    assert sent(True) < 1.6 * sent(False)


def test_2d_decoding_reads_no_more_of_a_wider_image():
    def read_at_each_step(width):
        model = random_run("paper_2d_dmol", shape=(9, width, 1)).model
        return model.transformer.empty_cache(1, model.layout, lanes=1)[0].kv.nearby[0].shape[1]

    assert read_at_each_step(400) == read_at_each_step(40)
    tested = random_run("wide_2d", "none").model  # the property tests must reach this path too
    assert tested.transformer.empty_cache(1, tested.layout, lanes=1)[0].kv.nearby


def test_1d_blocks_keep_one_copy_of_their_keys_with_the_hidden_slots_last():
    model = random_run("blocks_of_8", "none").model
    cache = model.transformer.empty_cache(1, model.layout, lanes=1)[0].kv
    assert cache.rings is None
    for position, visible in {3: 4, 11: 12, 19: 12, 34: 11}.items():
        assert cache.seen_from(jnp.int32(position))[1].tolist() == [True] * visible + [False] * (16 - visible)


def test_bfloat16_changes_a_score_little(run, data, monkeypatch):
    images = np.load(data / "test.npz")["image"]
    monkeypatch.setattr(devices, "compute_dtype", lambda _: jnp.dtype(jnp.bfloat16))
    rounded = it.load(run.folder.path).bits(images)
    assert rounded.dtype == np.float32
    assert 0 < abs(rounded.mean() - run.bits(images).mean()) < 0.01


def test_the_operations_of_the_papers_model():
    model = nnx.merge(*abstract_image_model(it.read_config(ROOT / "experiments/cifar10_paper.toml"), (32, 32, 3), ()))
    weights, pairs = 12 * (4 * 512**2 + 2 * 512 * 2048) + 512 * 256, 12 * 256 * 257 / 2 + 11 * 256**2
    assert forward_operations(model) == pytest.approx(2 * 3072 * weights + 12 * 4 * 512 * pairs)


@pytest.mark.slow
def test_benchmark_prints_a_json_row_for_each_job():
    options = ["--jobs", "train", "complete", "--batch-sizes", 3, "--seconds", 0, *set_flags(TINY | {"data.size": 4})]
    rows = [json.loads(line) for line in launch("benchmark", "--json", *options).stdout.splitlines()]
    assert [(row["job"], row["batch"]) for row in rows] == [("train", 3), ("complete", 3)]
    assert all(row["images_per_s"] * row["seconds"] == pytest.approx(3) and row["peak_memory_mb"] > 0 for row in rows)


@pytest.mark.slow
def test_profile_writes_a_trace_and_leaves_training_as_it_is(run, config, tmp_path):
    traced = it.train(config, tmp_path, profile=True)
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    np.testing.assert_array_equal(traced.bits(noise(2)), run.bits(noise(2)))
