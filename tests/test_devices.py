"""The same experiment on one device, on eight, and on two processes that talk over 127.0.0.1."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from tiny import ROOT, command, launch, noise, random_run, scores

import image_transformer as it
from image_transformer import devices
from image_transformer.data.dataset import Split
from image_transformer.settings import replace
from image_transformer.training.batches import Batches
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import read_metrics
from image_transformer.training.step import initial_state, make_step
from image_transformer.training.weights import split

KINDS = ("none", "class", "small_image")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def start():
    """Starts processes that cannot outlive the test."""
    with ExitStack() as stack:

        def start(arguments, devices):
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
            process = subprocess.Popen(
                arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def on_two_hosts(start, *arguments):
    options = ("--coordinator", free_address(), "--hosts", 2, "--host-index")
    return [start(command(*arguments, *options, index), 1) for index in (0, 1)]


@pytest.mark.slow
def test_devices_hosts_and_ways_to_save_memory_change_no_result(run, tmp_path, start):
    def train(name, devices, *options):
        script = ROOT / "tests/train_each_kind.py"
        return start([sys.executable, script, run.folder.config_file, tmp_path / name, *options], devices)

    address = free_address()
    processes = [train("one", 1, "plain"), train("eight", 8), *(train("hosts", 2, address, "2", i) for i in "01")]
    printed = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [0] * 4, printed
    assert "Model:" in printed[2][0]
    assert "Model:" not in printed[3][0]
    for kind in KINDS:
        for name in ("eight", "hosts"):
            for split_name in ("train", "validation"):
                found, single = (scores(tmp_path / folder / kind, split_name) for folder in (name, "one"))
                assert found == pytest.approx(single, abs=2e-3), (kind, name)
        assert len(list((tmp_path / "hosts" / kind / "tensorboard").iterdir())) == 1

    for name, (output, _) in zip(("eight", "hosts"), printed[1:], strict=False):
        assert float(output.split("Model:")[1].split()[0]) == pytest.approx(float(printed[0][0].split()[1]), abs=2e-3)
        found, single = (
            np.asarray(Image.open(tmp_path / folder / "none/samples.png"), int) for folder in (name, "one")
        )
        assert (found == single).mean() > 0.9  # rounding changes a few draws, and what follows them

    # The checkpoint before the last, which is sharded over 8 devices, goes on on 1 and 4. So does the reverse.
    resumed = {}
    for source, count, sharded in (("eight", 1, "false"), ("eight", 4, "true"), ("one", 8, "true")):
        folder = RunFolder(shutil.copytree(tmp_path / source / "none", tmp_path / f"{source}-to-{count}"))
        shutil.rmtree(folder.path / "checkpoints/12")
        again = ("train", folder.config_file, "--out", folder.path, "--set", f"train.shard_state={sharded}")
        resumed[folder.path] = start(command(*again), count)
    for path, process in resumed.items():
        assert "Resuming from step 6" in process.communicate()[1]
        assert process.returncode == 0
        assert scores(path) == pytest.approx(scores(tmp_path / "one/none"), abs=2e-3)


@pytest.mark.slow
def test_a_signal_to_one_host_saves_and_stops_both(run, tmp_path, start):
    arguments = ("train", run.folder.config_file, "--out", tmp_path, "--minutes", 0.2)
    first, second = on_two_hosts(start, *arguments)
    while first.poll() is None and not read_metrics(tmp_path):
        time.sleep(0.02)
    second.terminate()
    printed, errors = zip(*(host.communicate(timeout=60) for host in (first, second)), strict=True)
    assert printed == ("", "")
    said = [error.splitlines()[-1] for error in errors]
    step = it.load(tmp_path, checkpoint="latest").step
    assert said == [f"Stopped and saved at step {step:,}. The same command resumes."] * 2

    refused = [host.communicate(timeout=60)[1] for host in on_two_hosts(start, *arguments, "--seed", 1)]
    assert "train.seed was 0, now 1" in refused[0]
    assert "Another host has stopped" in refused[1]


@pytest.mark.slow
def test_hosts_that_disagree_are_refused(run, tmp_path, start):
    train = ("train", run.folder.config_file, "--out", tmp_path, "--coordinator", free_address(), "--hosts", 2)
    for host in [start(command(*train, "--host-index", index, "--seed", index), 1) for index in (0, 1)]:
        assert "different settings" in host.communicate(timeout=60)[1]


def test_each_host_reads_only_its_share(monkeypatch):
    batches = Batches(Split.of(noise(10)), 4, seed=0)
    whole = np.asarray(batches.read(0, 0)["images"])
    monkeypatch.setattr(devices, "from_hosts", lambda share: share)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    np.testing.assert_array_equal(batches.read(0, 0)["images"], whole[2:])


def compiled_step(settings):
    config = replace(random_run("wavefront").config, {"train.batch_size": 16} | settings)
    graph, weights = split(random_run("wavefront", rematerialise=config.model.rematerialise).model)
    state = initial_state(weights, config.train, config.optimizer)
    batch = devices.from_hosts({"images": noise(16, (4, 10, 3))})
    return make_step(graph, weights, config.train, config.optimizer).lower(state, batch, 0, 1).compile()


@pytest.mark.slow
def test_each_way_to_save_memory_saves_it_and_only_gradients_are_sent():
    plain = compiled_step({})
    assert "all-reduce" in plain.as_text()
    assert "all-gather" not in plain.as_text()
    before = plain.memory_analysis()
    sharded, in_rounds = (
        compiled_step(s).memory_analysis() for s in ({"train.shard_state": True}, {"train.accumulation": 4})
    )
    assert sharded.argument_size_in_bytes < 0.6 * before.argument_size_in_bytes
    assert in_rounds.temp_size_in_bytes < 0.6 * before.temp_size_in_bytes


def test_rematerialising_keeps_less_for_the_gradient():
    def kept(rematerialise):
        graph, weights = split(random_run("wavefront", rematerialise=rematerialise, layers=6).model)
        batch, keys = {"images": jax.numpy.asarray(noise(8, (4, 10, 3)))}, jax.random.split(jax.random.key(0), 8)
        backward = jax.eval_shape(lambda w: jax.vjp(lambda w: nnx.merge(graph, w).loss(batch, keys), w)[1], weights)
        return sum(x.size for x in jax.tree.leaves(backward))

    assert kept(True) < 0.5 * kept(False)


@pytest.mark.slow
def test_incomplete_host_options_are_refused_at_once():
    assert "--hosts N and a --host-index" in launch("train", "--coordinator", "127.0.0.1:1").stderr
