"""Which checkpoint a run ends with, and what its metrics mean."""

import shutil

import numpy as np
import pytest
from tiny import scores, weights

import image_transformer as it
from image_transformer.model.image_model import ImageModel
from image_transformer.settings import replace
from image_transformer.training.monitoring import EarlyStop, by_epochs


class Penalised(ImageModel):
    def loss(self, batch, key=None):
        return super().loss(batch, key) + 1


@pytest.mark.slow
def test_a_penalty_is_in_the_loss_and_not_in_bits_per_dim(run, config, tmp_path):
    penalised = it.train(config, tmp_path, model=Penalised)
    for split in ("train", "validation"):
        assert scores(tmp_path, split) == pytest.approx(scores(run.folder.path, split), abs=1e-4)
    assert all(row["train_loss"] == pytest.approx(row["train_bits_per_dim"] + 1) for row in penalised.metrics)
    assert not any("train_loss" in row for row in run.metrics)


@pytest.mark.slow
def test_fine_tuning_that_only_does_harm_ends_with_the_starting_weights(run, config, tmp_path, capsys):
    harmful = replace(config, {"optimizer.learning_rate": 3, "optimizer.muon_learning_rate": 3})
    tuned = it.train(harmful, tmp_path, run.folder.path)
    assert "No step improved" in capsys.readouterr().err
    assert tuned.step == 0
    np.testing.assert_array_equal(weights(tuned), weights(run))
    assert scores(tmp_path, "validation")[0] == pytest.approx(it.evaluate(run, split="validation").bits_per_dim)


@pytest.mark.slow
def test_a_small_set_stops_early_at_the_same_step_when_resumed(run, config, data, tmp_path, capsys):
    few = {name: np.load(data / f"{name}.npz")["image"][:6] for name in ("train", "validation", "test")}
    np.savez(tmp_path / "few.npz", **few)
    config = replace(config, {"data.source": tmp_path / "few.npz", "train.steps": 100_000})
    tuned = it.train(config, tmp_path / "whole", run.folder.path)
    assert "overfitting" in capsys.readouterr().err
    validation = {step: score for step, score in scores(tmp_path / "whole", "validation").items() if score}
    assert list(validation)[:3] == [0, 6, 12]
    assert tuned.step == min(validation, key=validation.get) < max(validation) < 2000
    assert tuned.folder.finished

    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(resumed / f"checkpoints/{max(validation)}")
    it.train(config, resumed, run.folder.path)
    assert scores(resumed, "validation") == scores(tmp_path / "whole", "validation")


@pytest.mark.parametrize("epoch", [0.3, 10.5, 1498])
def test_checks_by_epochs_start_early_and_stay_few(epoch):
    steps = sorted(by_epochs(epoch, interval=50_000, last=500_000))
    assert steps[0] <= max(epoch, 6)
    assert len(steps) < 70
    assert not by_epochs(epoch, interval=epoch, last=500_000)


@pytest.mark.parametrize(("fourth", "training", "due"), [(3.3, 2, True), (3.3, 3.4, False), (3.01, 2, False)])
def test_only_steady_overfitting_stops_a_run(fourth, training, due):
    validation = [3, 3.1, 3.2, fourth, 3.4]
    early = EarlyStop()
    for step, score in enumerate(validation):
        early.add(step, score, training)
    assert early.is_due(step) == due
