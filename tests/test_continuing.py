"""A run that is given more steps goes on in its folder, and keeps its earlier result."""

import re
import shutil

import numpy as np
import pytest
from tiny import call, contents, fit, interrupt_at, outcome, scores, weights

import image_transformer as it
from image_transformer.settings import replace
from image_transformer.training.checkpoints import Checkpoints
from image_transformer.training.folder import RunFolder
from image_transformer.training.optimizers import OptimizerConfig, decay_start, schedule
from image_transformer.training.trainer import Trainer


@pytest.fixture(scope="module")
def wsd(config):
    return lambda steps: replace(config, {"optimizer.schedule": "wsd", "train.steps": steps})


@pytest.fixture(scope="module")
def finished(wsd, tmp_path_factory):
    return it.train(wsd(20), tmp_path_factory.mktemp("finished")).folder.path


@pytest.fixture(scope="module")
def long_from_the_start(wsd, tmp_path_factory):
    fit(wsd(40), folder := RunFolder(tmp_path_factory.mktemp("long")))
    return folder.path


@pytest.mark.parametrize("total", [1, 4, 5, 11, 100, 12_345])
def test_wsd_has_the_rates_of_any_longer_run_until_it_decays(total):
    config, counts = OptimizerConfig(schedule="wsd", warmup_steps=3), np.arange(total)
    own, longer = (np.asarray(schedule(config, counts, length)) for length in (total, total + 1))
    held = decay_start(config, total)
    assert 0.8 * total <= held <= total
    np.testing.assert_array_equal(own[:held], longer[:held])
    assert (own[2:held] == 1).all()
    assert 0 < own[-1] <= 9 / total


def test_a_default_length_does_not_lengthen_a_run(run, tmp_path):
    folder = RunFolder(shutil.copytree(run.folder.path, tmp_path / "run"))
    folder.config_file.write_text(
        re.sub(r"steps = 12\n(minutes = .*)?", "minutes = 0.5\n", folder.config_file.read_text())
    )
    folder.write_record(folder.record | {"stated": ["train.minutes"]})
    assert folder.longer_length(folder.resumed(it.Config())) is None
    assert folder.longer_length(folder.resumed(it.read_config(None, {"train.minutes": 1}))) == 24


@pytest.mark.slow
def test_under_inverse_sqrt_it_equals_a_run_that_was_that_long(config, tmp_path):
    config = replace(config, {"optimizer.schedule": "inverse_sqrt", "optimizer.average_decay": 0.9})
    fit(replace(config, {"train.steps": 20}), RunFolder(tmp_path / "whole"))
    fit(config, folder := RunFolder(tmp_path / "grown"))
    call("train", folder.config_file, "--out", folder.path, "--steps", 20)
    assert outcome(folder.path)[1] == outcome(tmp_path / "whole")[1]
    assert scores(folder.path) == scores(tmp_path / "whole")


@pytest.mark.slow
def test_under_wsd_it_goes_on_from_before_the_decay(finished, long_from_the_start, wsd, tmp_path, monkeypatch):
    grown = shutil.copytree(finished, tmp_path / "grown")
    assert it.dry_run(wsd(40), grown).steps == 40
    assert not (grown / "earlier").exists()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(18, patch)
        it.train(wsd(40), grown)
    np.testing.assert_array_equal(weights(it.load(grown)), weights(it.load(finished)))  # it is still the best
    assert it.load(grown, checkpoint="latest").step == 18

    call("train", grown / "config.toml", "--out", grown)
    assert outcome(grown)[1:] == outcome(long_from_the_start)[1:]
    assert scores(grown) == scores(long_from_the_start)
    assert outcome(grown / "earlier/20-steps") == outcome(finished)
    assert (grown / "earlier/20-steps/samples.png").read_bytes() == (finished / "samples.png").read_bytes()


@pytest.mark.slow
def test_a_crash_while_making_way_loses_nothing(finished, long_from_the_start, wsd, tmp_path, monkeypatch):
    folder, remove = RunFolder(shutil.copytree(finished, tmp_path / "grown")), Checkpoints.remove

    def remove_and_crash(self, step):
        remove(self, step)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Checkpoints, "remove", remove_and_crash)
        fit(wsd(40), folder)
    assert it.load(folder.path).step == 20
    fit(wsd(40), folder)
    assert outcome(folder.path)[1:] == outcome(long_from_the_start)[1:]
    assert outcome(folder.path / "earlier/20-steps") == outcome(finished)


@pytest.mark.slow
def test_under_linear_it_says_that_the_rate_goes_back_up(run, config, tmp_path, capsys, monkeypatch):
    grown = shutil.copytree(run.folder.path, tmp_path / "grown")
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"metric": 99.0})
    longer = it.train(replace(config, {"train.steps": 24}), grown)
    assert "had fallen to 0% of its peak, and now goes back up to 56%" in capsys.readouterr().err
    assert list(scores(grown)) == list(range(1, 25))
    assert longer.metrics[12]["learning_rate"] == pytest.approx(0.015 * 0.5 / 0.9)
    np.testing.assert_array_equal(weights(longer), weights(run))
    assert (longer.metrics[-1]["step"], longer.validation) == (24, run.validation)


@pytest.mark.slow
def test_a_run_that_stopped_early_keeps_its_length(run, config, tmp_path, capsys):
    copy = shutil.copytree(run.folder.path, tmp_path / "copy")
    notes = copy / "checkpoints/12/notes/metadata"
    notes.write_text(notes.read_text().replace("{", '{"stopped": "It overfits.", ', 1))
    fit(replace(config, {"train.steps": 24}), RunFolder(copy))
    assert "It overfits." in capsys.readouterr().err
    assert RunFolder(copy).record["steps"] == max(scores(copy)) == 12


@pytest.mark.slow
def test_more_minutes_add_steps_in_proportion(run, tmp_path):
    folder = RunFolder(shutil.copytree(run.folder.path, tmp_path / "timed"))
    folder.config_file.write_text(folder.config_file.read_text().replace("\nsteps = 12", "\nminutes = 2.0"))
    for _ in range(2):
        fit(it.read_config(folder.config_file, {"train.minutes": 3}), folder)
        assert folder.checkpoints.steps()[-1] == 18


@pytest.mark.slow
def test_what_cannot_go_on_is_refused_and_left_as_it_is(finished, wsd, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy")
    for step in range(17):
        shutil.rmtree(copy / f"checkpoints/{step}", ignore_errors=True)
    before = contents(copy)
    for config, message in [
        (wsd(19), "train.steps was 20, now 19"),
        (replace(wsd(40), {"train.seed": 1}), "holds another run: train.seed was 0, now 1. Use"),
        (wsd(40), "lost the checkpoint from before"),
    ]:
        with pytest.raises(it.UserError, match=message):
            it.train(config, copy)
    assert contents(copy) == before
