"""Runs that earlier releases stored must open, give their scores, and resume. Add one for each format version."""

import json
import shutil

import numpy as np
import pytest
from tiny import ROOT, call, scores

import image_transformer as it
from image_transformer.config_file import replace
from image_transformer.trained.run import PRETRAINED
from image_transformer.training.folder import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_gives_its_scores_and_resumes(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/stored_runs/{version}", tmp_path / "copy"))
    expected = json.loads((tmp_path / "copy/scores.json").read_bytes())
    run = it.load("run", checkpoint="latest")
    assert (run.folder.record["format_version"], run.step) == (version, expected["step"])
    assert it.evaluate(run).bits_per_dim == pytest.approx(expected["test_bits_per_dim"], abs=1e-4)
    call("train", "run/config.toml", "--out", "run")
    assert list(scores(run.folder.path).values()) == pytest.approx(expected["train_bits_per_dim"], abs=1e-3)
    assert it.evaluate(it.load("run")).bits_per_dim == pytest.approx(expected["final_test_bits_per_dim"], abs=1e-3)


def test_pretrained_is_small_and_gives_its_score_offline(capsys):
    assert sum(path.stat().st_size for path in PRETRAINED.rglob("*")) < 16e6
    call("evaluate", "pretrained", "--data", "photos", "--limit", 8, "--json")
    printed = json.loads(capsys.readouterr().out)
    assert printed["given"] is None
    assert printed["bits_per_dim"] == pytest.approx(2.9661, abs=1e-3)
    assert it.load("pretrained").label_names[3::7] == ("cat", "any")


def test_fine_tuning_refuses_other_channels(run, config, tmp_path):
    with pytest.raises(it.UserError, match="channels must be that of the --init-from run"):
        it.train(replace(config, {"data.channels": 1}), tmp_path, run.folder.path)


def test_fine_tuning_takes_the_parents_model_and_gentler_rates(run, tmp_path):
    np.save(tmp_path / "mine.npy", it.examples(run, 11)["images"])
    call(
        "train", "--init-from", run.folder.path, "--data", tmp_path / "mine.npy", "--steps", 1, "--out", tmp_path / "a"
    )
    tuned = it.load(tmp_path / "a")
    assert tuned.config.model == run.config.model
    assert tuned.config.optimizer.muon_learning_rate < run.config.optimizer.muon_learning_rate
