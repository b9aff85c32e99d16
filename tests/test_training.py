import json
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from tiny import TINY, command, launch, noise, random_run, set_flags, write_splits

import image_transformer as it
from image_transformer import devices
from image_transformer.config_file import replace as with_settings
from image_transformer.data.dataset import Split
from image_transformer.training.batches import Batches, indices_at
from image_transformer.training.folder import RunFolder
from image_transformer.training.metrics import read_metrics
from image_transformer.training.step import initial_state, make_step, split
from image_transformer.training.trainer import Trainer


def weights(run):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(split(run.model)[1])])


def scores(folder, name="train"):
    return {row["step"]: row.get(f"{name}_bits_per_dim") for row in read_metrics(folder)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_every_epoch_holds_each_example_once():
    seen = np.concatenate([indices_at(step, 4, 10, seed=0) for step in range(5)])
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert list(seen[:10]) != list(seen[10:])
    assert sorted(indices_at(0, 6, 2, seed=0)) == [0, 0, 0, 1, 1, 1]


def test_resident_data_gives_the_same_batches(monkeypatch):
    examples = Split.of(noise(10))
    streamed = Batches(examples, 3, seed=0)
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    resident = Batches(examples, 3, seed=0)
    assert resident.resident is not None
    for step in range(5):
        np.testing.assert_array_equal(resident(step)["images"], streamed(step)["images"])


def test_a_run_folder_stands_alone(run, tmp_path):
    moved = shutil.copytree(run.folder.path, tmp_path / "moved")
    np.testing.assert_array_equal(it.load(moved).bits(noise(2)), run.bits(noise(2)))
    assert {"curve.png", "samples.png", "config.toml"} <= {path.name for path in moved.iterdir()}
    assert b"validation_bits_per_dim" in next(moved.glob("tensorboard/events.*")).read_bytes()
    assert run.folder.record["versions"]["jax"] == jax.__version__
    assert scores(moved, "validation")[12] == pytest.approx(it.evaluate(run, split="validation").bits_per_dim)


def test_an_interrupted_run_ends_as_an_uninterrupted_one(run, config, tmp_path, monkeypatch):
    validate = Trainer.validate

    def interrupt(self, state, *limit):
        if not limit:
            signal.raise_signal(signal.SIGINT)
        return validate(self, state, *limit)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step"):
        patch.setattr(Trainer, "validate", interrupt)
        it.train(config, tmp_path)
    assert it.load(tmp_path).step < 12
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "seconds": 1}\n{"step": 1')  # as if killed some steps after the checkpoint

    np.testing.assert_array_equal(weights(it.train(config, tmp_path)), weights(run))
    assert scores(tmp_path) == scores(run.folder.path)
    assert len(read_metrics(tmp_path)) == 12


def test_minutes_are_turned_into_steps_once_and_sigterm_saves(data, tmp_path):
    arguments = ["train", "--data", data, "--out", tmp_path, "--minutes", 0.1, *set_flags(TINY)]
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not read_metrics(tmp_path):
            time.sleep(0.02)
        process.terminate()
        assert "The same command resumes" in process.stderr.read()
    planned = RunFolder(tmp_path).record["steps"]
    assert 0 < it.load(tmp_path).step < planned
    assert "Resuming" in launch(*arguments).stderr
    assert it.load(tmp_path).step == planned


def test_the_device_count_does_not_change_training(run, tmp_path):
    assert launch("train", run.folder.config_file, "--out", tmp_path, devices=1).returncode == 0
    assert scores(tmp_path) == pytest.approx(scores(run.folder.path), abs=1e-3)


def test_taking_a_batch_in_rounds_does_not_change_training(run, config, tmp_path, monkeypatch):
    monkeypatch.setattr("image_transformer.training.step.CPU_ROUND_VALUES", 1)
    it.train(config, tmp_path)
    assert scores(tmp_path) == pytest.approx(scores(run.folder.path), abs=1e-3)


def test_the_average_follows_the_weights():
    run = random_run("paper_full_grey")
    optimizer = replace(run.config.optimizer, average_decay=0.15, kind="adam")
    graph, start = split(run.model)
    state, step = initial_state(start, optimizer), make_step(graph, run.config.train, optimizer)
    expected = 0
    for number, decay in enumerate([0, 0.1, 0.15, 0.15]):
        state, _ = step(state, {"images": noise(3, run.image_shape)}, number, 10)
        expected = decay * expected + (1 - decay) * np.array(state["weights"]["embedding"]["values"]["table"])
    np.testing.assert_allclose(state["average"]["embedding"]["values"]["table"], expected, atol=1e-6)


def test_averaged_weights_are_the_ones_validated_and_loaded(run, config, tmp_path):
    averaged = it.train(with_settings(config, {"optimizer.average_decay": 0.9}), tmp_path)
    assert scores(tmp_path) == pytest.approx(scores(run.folder.path), abs=1e-5)
    assert np.abs(weights(averaged) - weights(run)).max() > 1e-4
    assert scores(tmp_path, "validation")[12] == pytest.approx(it.evaluate(averaged, split="validation").bits_per_dim)


def test_training_can_start_from_another_runs_weights(run, config, tmp_path):
    still = with_settings(config, {"optimizer.learning_rate": 0, "optimizer.muon_learning_rate": 0})
    np.testing.assert_array_equal(weights(it.train(still, tmp_path / "a", run.folder.path)), weights(run))
    with pytest.raises(it.UserError, match="do not fit"):
        it.train(with_settings(config, {"model.feed_forward": 8}), tmp_path / "b", run.folder.path)


def test_nothing_is_overwritten(run, config, tmp_path):
    before = contents(run.folder.path)
    with pytest.raises(it.UserError, match=r"train\.seed was 0, now 1"):
        it.train(with_settings(config, {"train.seed": 1}), run.folder.path)
    other = write_splits(tmp_path / "other", train=41, validation=6, test=11)
    with pytest.raises(it.UserError, match=r"data\.fingerprint was"):
        it.train(with_settings(config, {"data.source": str(other)}), run.folder.path)
    with pytest.raises(it.UserError, match="holds files but no run"):
        it.train(config, other)
    with RunFolder(tmp_path / "busy").claim(config, {}), pytest.raises(it.UserError, match="Another process"):
        it.train(config, tmp_path / "busy")
    assert contents(run.folder.path) == before


def test_a_loss_that_is_not_finite_stops_the_run_unsaved(config, tmp_path):
    class Diverging(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jax.numpy.array(0.005))

        def loss(self, batch, key=None):
            return jax.numpy.log(self.weight[...]) + 0 * batch["images"][:, 0, 0, 0]

    examples, folder = Split.of(noise(4)), RunFolder(tmp_path)
    with folder.claim(config, {}), pytest.raises(it.UserError, match=r"not finite at step \d"):
        Trainer(Diverging(), examples, examples, config.train, config.optimizer, "nats").fit(folder)
    assert not list(folder.checkpoints.iterdir())


def test_damaged_and_newer_folders_are_refused(run, tmp_path):
    copy = shutil.copytree(run.folder.path, tmp_path / "copy")
    for path in copy.glob("checkpoints/*/weights/**/d/*"):
        path.write_bytes(b"")
    with pytest.raises(it.UserError, match="damaged"):
        it.load(copy)
    (copy / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(it.UserError, match="format version 99"):
        it.load(copy)
