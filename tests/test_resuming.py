"""Nothing is lost: to signals, kills, divergence, full disks, damage, or another run."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from flax import nnx
from gcsfs.retry import HttpError
from tiny import call, command, contents, interrupt_at, noise, outcome, scores, weights, write_pictures, write_splits

import image_transformer as it
from image_transformer.data.dataset import Split
from image_transformer.model.image_model import ModelConfig
from image_transformer.settings import declared_by, replace
from image_transformer.training import locks
from image_transformer.training.checkpoints import Checkpoints
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import read_metrics
from image_transformer.training.optimizers import Muon
from image_transformer.training.trainer import Job, Trainer


@pytest.mark.slow
def test_a_run_stopped_between_two_rows_ends_as_an_uninterrupted_one(config, tmp_path, monkeypatch):
    config = replace(config, {"train.steps": 300, "optimizer.average_decay": 0.9})
    it.train(config, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 200"):
        interrupt_at(200, patch)
        it.train(config, tmp_path / "stopped")
    assert 200 not in scores(tmp_path / "whole")
    with (tmp_path / "stopped/metrics.jsonl").open("a") as file:
        file.write('{"step": 201, "seconds": 1}\n')  # as if killed some steps after the checkpoint
    it.train(config, tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_minutes_are_turned_into_steps_once_and_sigterm_saves(run, tmp_path):
    arguments = ["train", run.folder.config_file, "--out", tmp_path, "--minutes", 0.1]
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not read_metrics(tmp_path):
            time.sleep(0.02)
        process.terminate()
        assert "The same command resumes" in process.stderr.read()
    planned = RunFolder(tmp_path).record["steps"]
    assert 0 < it.load(tmp_path, checkpoint="latest").step < planned
    call(*arguments)
    assert it.load(tmp_path, checkpoint="latest").step == planned


@pytest.mark.slow
def test_kills_at_random_times_lose_nothing(run, tmp_path, request):
    kills, chance, amid_saves = request.config.getoption("kills"), random.Random(0), 0
    train = ["train", run.folder.config_file, "--steps", 40 * kills, "--set", "optimizer.average_decay=0.9", "--out"]
    call(*train, tmp_path / "whole")
    folder = RunFolder(tmp_path / "killed")
    for number in range(kills):
        before = folder.checkpoints.steps()
        # It saves at every step, so that most kills fall into a save. Every fifth falls into the start-up.
        with subprocess.Popen(command(*train, folder.path, "--set", "train.checkpoint_minutes=0")) as process:
            while number % 5 != 1 and process.poll() is None and folder.checkpoints.steps() == before:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 6 if number % 5 == 1 else 0.3))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        amid_saves += any(folder.path.glob("checkpoints/*tmp*"))
        assert it.load(folder.path, checkpoint="latest").step >= max(before, default=1)
    print(f"{amid_saves} of {kills} kills left a half-written checkpoint.")
    call(*train, folder.path)
    assert outcome(folder.path) == outcome(tmp_path / "whole")
    assert not list(folder.path.glob("checkpoints/*tmp*"))


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_and_used(config, tmp_path, monkeypatch, capsys):
    validations = iter([9, 5, 3, 4, 6, 7, 8])  # the first is the compilation's
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"metric": next(validations)})
    best = it.train(replace(config, {"train.validations": 6, "train.checkpoint_minutes": 0}), tmp_path / "run")
    assert best.folder.checkpoints.steps() == [4, 11, 12]
    latest = it.load(best.folder.path, checkpoint="latest")
    (best.folder.path / "metrics.jsonl").unlink()
    assert (it.load(best.folder.path).step, latest.step) == (4, 12)
    assert (weights(best) != weights(latest)).any()
    assert "at step 4, the best checkpoint" in str(it.evaluate(best))
    call("sample", best.folder.path, "--checkpoint", "latest", "--out", tmp_path / "a.png")
    assert "from step 12, the latest checkpoint" in capsys.readouterr().err
    with pytest.raises(it.UserError, match="one of best, latest, 4, 11, 12, not 5"):
        it.load(best.folder.path, checkpoint=5)


def test_a_reader_whose_checkpoint_is_replaced_takes_the_new_one(run, tmp_path, monkeypatch):
    copy, restore = shutil.copytree(run.folder.path, tmp_path / "copy"), Checkpoints.restore

    def replace_first(self, step, *item):
        if step == 12:
            (copy / "checkpoints/12").rename(copy / "checkpoints/13")
        return restore(self, step, *item)

    monkeypatch.setattr(Checkpoints, "restore", replace_first)
    assert it.load(copy, checkpoint="latest").step == 13


@pytest.mark.slow
def test_nothing_is_overwritten(run, config, tmp_path):
    before = contents(run.folder.path)
    with pytest.raises(it.UserError, match=r"train\.seed was 0, now 1"):
        it.train(replace(config, {"train.seed": 1}), run.folder.path)
    other = write_splits(tmp_path / "other", train=41, validation=6, test=11)
    with pytest.raises(it.UserError, match=r"data\.fingerprint was"):
        it.train(replace(config, {"data.source": str(other)}), run.folder.path)
    with pytest.raises(it.UserError, match="holds files but no run"):
        it.train(config, other)
    with (
        RunFolder(tmp_path / "busy").claim(config, {}, np.empty(0), {}),
        pytest.raises(it.UserError, match="Another process"),
    ):
        it.train(config, tmp_path / "busy")
    with pytest.raises(SystemExit, match="is part of the run"):
        call("sample", run.folder.path, "--out", run.folder.path / "training_hashes.npy")
    assert contents(run.folder.path) == before


def test_a_run_whose_checkpoints_were_deleted_keeps_its_metrics(run, config, tmp_path):
    copy = shutil.copytree(run.folder.path, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(it.UserError, match="holds another run"):
        it.train(replace(config, {"train.seed": 1}), copy)
    assert read_metrics(copy) == run.metrics


@pytest.mark.slow
def test_fine_tuning_resumes_without_its_parent_even_from_a_signal_in_the_last_step(run, config, tmp_path, monkeypatch):
    parent = shutil.copytree(run.folder.path, tmp_path / "parent")
    np.save(tmp_path / "grey.npy", noise(9, (8, 12, 1)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 12"):
        interrupt_at(13, patch)
        it.train(replace(config, {"data.source": tmp_path / "grey.npy"}), tmp_path / "tuned", parent)
    finished = outcome(tmp_path / "tuned")
    shutil.rmtree(parent)
    shutil.rmtree(tmp_path / "tuned/checkpoints/12")
    call("train", tmp_path / "tuned/config.toml", "--out", tmp_path / "tuned")
    assert outcome(tmp_path / "tuned") == finished
    shutil.rmtree(tmp_path / "tuned/checkpoints")
    with pytest.raises(SystemExit, match="tuned"):
        call("train", tmp_path / "tuned/config.toml", "--out", tmp_path / "tuned")


def test_a_bucket_holds_its_runs_checkpoints_too(monkeypatch):
    monkeypatch.setattr("etils.epath.gpath._GPath.exists", lambda path: False)
    assert str(RunFolder("gs://bucket/run").checkpoints.directory) == "gs://bucket/run/checkpoints"
    with pytest.raises(it.UserError, match="Mount its file system"):
        RunFolder("hdfs://host/run")


def test_a_bucket_that_refuses_the_credentials_is_named(monkeypatch):
    refusal = HttpError({"code": 401, "message": "Anonymous caller"})
    monkeypatch.setattr("etils.epath.gpath._GPath.exists", Mock(side_effect=refusal))
    with pytest.raises(SystemExit, match=r"gs://bucket/run: Anonymous caller, 401\nCheck your credentials"):
        call("evaluate", "gs://bucket/run")


@pytest.mark.slow
def test_a_run_among_its_own_data_does_not_change_that_data(config, tmp_path):
    write_pictures(tmp_path, [f"{number}.png" for number in range(9)])
    config = replace(config, {"data.source": tmp_path})
    assert it.train(config, tmp_path / "runs/mine").step == it.train(config, tmp_path / "runs/mine").step


def test_a_lease_is_refused_while_its_holder_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.2)
    (tmp_path / ".lease").write_text("left by a process that was killed")
    with locks.lease(tmp_path), pytest.raises(it.UserError, match="Another process"), locks.lease(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_a_lease_that_is_given_up_during_the_wait_is_free(tmp_path, monkeypatch):
    (path := tmp_path / ".lease").write_text("held")
    monkeypatch.setattr(locks.time, "sleep", lambda _: path.read_text() == "held" and path.unlink())
    with locks.lease(tmp_path):
        assert path.read_text() != "held"


class Logarithm(nnx.Module):
    """Its loss falls until the weight passes zero, after some steps."""

    def __init__(self, values=1):
        self.weight, self.values = nnx.Param(jax.numpy.array(0.05)), values

    def loss(self, batch, key=None):
        fixed = jax.lax.stop_gradient(self.weight[...])
        huge = jax.numpy.sort(fixed - jax.lax.broadcasted_iota(float, (self.values, self.values), 1))
        return jax.numpy.log(huge.max() + (self.weight[...] - fixed)) + 0 * batch["images"][:, 0, 0, 0]


def fit(model, config, path):
    examples, folder = Split.of(noise(4)), RunFolder(path)
    Job(config, model, examples, examples, "nats").fit(folder)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_names_its_step_and_replaces_no_checkpoint(config, tmp_path):
    with pytest.raises(it.UserError, match="The loss is not finite at step 6"):
        fit(Logarithm(), replace(config, {"train.checkpoint_minutes": 0, "train.validations": 1}), tmp_path)
    assert RunFolder(tmp_path).checkpoints.steps() == [4, 5]


@pytest.mark.slow
def test_running_out_of_memory_names_the_settings_that_help(config, tmp_path):
    with pytest.raises(it.UserError, match=r"out of memory.*train\.accumulation"):
        fit(Logarithm(values=2**24), config, tmp_path)  # a petabyte, more than can be addressed


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_leaves_the_older_ones(run, tmp_path):
    copy = RunFolder(shutil.copytree(run.folder.path, tmp_path / "copy"))
    shutil.rmtree(copy.path / "checkpoints/12")
    train = command("train", copy.config_file, "--out", copy.path)
    with subprocess.Popen(train, stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4000, 4000))  # as on a full disk, writes fail
        said = process.stderr.read()
    assert "could not be written" in said.splitlines()[-2]
    assert "Traceback" not in said
    assert it.load(copy.path).step == 6
    call("train", copy.config_file, "--out", copy.path)
    assert outcome(copy.path) == outcome(run.folder.path)


@pytest.mark.parametrize("damage", ["cut short", "other numbers"])
def test_a_damaged_checkpoint_is_named_and_the_others_work(run, tmp_path, damage):
    copy = shutil.copytree(run.folder.path, tmp_path / "copy")
    if damage == "cut short":
        for path in copy.glob("checkpoints/12/weights/**/d/*"):
            path.write_bytes(b"")
    else:
        shutil.rmtree(copy / "checkpoints/12/weights")
        shutil.copytree(copy / "checkpoints/6/weights", copy / "checkpoints/12/weights")
    with pytest.raises(it.UserError, match=r"12 cannot be read.*\n.*damaged.*the others: 6"):
        it.load(copy, checkpoint="latest")
    assert it.load(copy, checkpoint=6).step == 6


@pytest.mark.slow
def test_a_folder_from_a_newer_release_is_refused(config, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    for attempt in (lambda: it.load(tmp_path), lambda: it.train(config, tmp_path)):
        with pytest.raises(it.UserError, match="format version 99"):
            attempt()


@pytest.mark.slow
def test_the_command_that_began_a_run_resumes_it_after_defaults_have_changed(data, tmp_path, monkeypatch, capsys):
    arguments = ["train", "--data", data, "--steps", 4, "--set", "model.width=16", "--out"]
    call(*arguments, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        interrupt_at(2, patch)
        call(*arguments, tmp_path / "stopped")

    try:
        with monkeypatch.context() as patch:
            for owner, name, value in [
                (ModelConfig, "layers", 3),
                (ModelConfig, "attention", "full"),
                (Muon, "beta2", 0.5),
            ]:
                patch.setattr(owner, name, value)
            declared_by.cache_clear()
            with pytest.raises(SystemExit, match=r"model\.layers was 2, now 3"):
                call(*arguments, tmp_path / "stopped", "--set", "model.layers=3")
            with pytest.raises(SystemExit, match=r"model\.width was 16, now 64"):
                call(*arguments[:5], "--out", tmp_path / "stopped")
            call(*arguments, tmp_path / "stopped")
    finally:
        declared_by.cache_clear()
    assert "keeps the settings that it began with: model.layers = 2" in capsys.readouterr().err
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")
