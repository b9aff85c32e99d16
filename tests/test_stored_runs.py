"""Runs that earlier releases stored must open, give their scores, and resume. Add one for each format version."""

import json
import shutil
import zlib

import numpy as np
import pytest
from legacy_data import GREYS, IMAGES, save_as, write_all
from tiny import ROOT, call, pixels, scores

import image_transformer as it
from image_transformer.evaluation.held_out import held_out, pick_images
from image_transformer.run import PRETRAINED
from image_transformer.settings import replace
from image_transformer.training.folder import RunFolder
from image_transformer.training.migrations import FORMAT_VERSION
from image_transformer.workflows.experiment import set_up
from image_transformer.workflows.fine_tuning import Start

READINGS = json.loads((ROOT / "tests/stored_runs/1/readings.json").read_bytes())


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


def legacy_run(name, tmp_path):
    """The stored run, with the metadata and hashes that its release recorded for some other data."""
    settings = write_all(tmp_path / "data")[name] | {"source": str(tmp_path / "data" / name)}
    folder = RunFolder(shutil.copytree(ROOT / "tests/stored_runs/1/run", tmp_path / "run"))
    run = it.load(folder.path)
    run.config = replace(run.config, {f"data.{key}": value for key, value in settings.items()})
    folder.write_record(folder.record | {"data": READINGS[name]["data"]})
    np.save(folder.path / "training_hashes.npy", np.array(READINGS[name]["hashes"], np.uint64))
    return run


@pytest.mark.parametrize("name", READINGS)
def test_a_legacy_run_reads_its_data_as_it_did_and_its_child_only_where_that_was_right(name, tmp_path):
    run, expected = legacy_run(name, tmp_path), READINGS[name]
    source = tmp_path / "data" / name
    moved = (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / name)
    for data in (None, moved):
        splits = {split: pick_images(run, data, split).images for split in expected["pixels"]}
        assert {split: zlib.crc32(pixels(own).tobytes()) for split, own in splits.items()} == expected["pixels"]
    config = replace(run.config, {"model.conditioning": "none", "model.label_dropout": 0})
    assert set_up(config, run.folder, None, type(run.model))[0].metadata["data"] == expected["data"]
    misread = name in ("twelve_bits", "split_names", "with_heic", "ones.npz", "keys.npz", "planes.npy")
    childs = Start(run, run.image_shape).open(run.config.data)
    assert (childs.fingerprint == expected["data"]["fingerprint"], childs.legacy) == (not misread, not misread)


@pytest.mark.parametrize(
    ("name", "mode"), [("RGB", "RGBA"), ("RGBA", "RGB"), ("L", "RGB"), ("LA", "L"), ("twelve_bits", None)]
)
def test_a_legacy_run_and_its_child_know_its_pictures_in_any_storage(name, mode, tmp_path):
    run, copies = legacy_run(name, tmp_path), tmp_path / "copies"
    if mode:
        save_as(copies, mode, IMAGES if "RGB" in name else GREYS)
    else:
        shutil.copytree(tmp_path / "data" / name, copies)
    shutil.copy(copies / "00.png", copies / "again.png")  # so that this is not the run's own data
    unseen = set(held_out(run, copies, None).images.hashes)
    assert len(unseen) == 30 - len(READINGS[name]["hashes"])

    record = run.folder.record
    run.folder.write_record(record | {"init_from": "a legacy run", "data": record["data"] | {"rules": 2}})
    assert set(held_out(run, copies, None).images.hashes) == unseen
