"""Runs that earlier releases stored must open, give their scores, and resume. Add one for each format version."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from legacy_data import GREYS, IMAGES, save_as, write_all
from tiny import ROOT, call, pixels, scores

import image_transformer as it
from experiments.molecules.__main__ import main as molecules
from experiments.molecules.run import MoleculeRun
from experiments.music.__main__ import main as music
from experiments.music.run import MusicRun
from experiments.translation.__main__ import main as translation
from experiments.translation.run import TranslationRun
from image_transformer.commands.main import main as images
from image_transformer.evaluation.held_out import held_out, pick_images
from image_transformer.settings import replace
from image_transformer.training.folder import RunFolder
from image_transformer.training.migrations import FORMAT_VERSION
from image_transformer.training.monitoring import read_metrics
from image_transformer.workflows.experiment import Start, set_up

FAMILIES = dict.fromkeys(["paper_classes", "paper_2d_upscale", "wavefront_classes", "raster_upscale"], images)
FAMILIES |= {"music": music, "music_lstm": music, "translation": translation, "molecules": molecules}
READINGS = json.loads((ROOT / "tests/stored_runs/1/readings.json").read_bytes())


@pytest.mark.slow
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


def outputs(name):
    """Some numbers that depend on all of a run's weights."""
    if name.startswith("music"):
        return (run := MusicRun(name)).nats(run.pieces()[0][None, :32]).ravel()
    if name == "molecules":
        return MoleculeRun(name).predict(["CCO", "c1ccccc1N"])
    if name == "translation":
        return TranslationRun(name).cross_attention("red dog")[2].ravel()[:32]
    return (run := it.load(name)).bits(**it.examples(run, 2)).mean(-1).ravel()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_stopped_run_of_the_first_release_opens_and_ends_as_it_did_there(name, tmp_path, monkeypatch):
    """That release wrote the archive: each run, its command, and its outputs when stopped and when resumed."""
    shutil.unpack_archive(ROOT / "tests/stored_runs/1/families.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected, main = json.loads(Path("expected.json").read_bytes())[name], FAMILIES[name]
    np.testing.assert_allclose(outputs(name), expected["stopped"], rtol=1e-5, atol=1e-5)

    main(["train", f"{name}/config.toml", "--out", "again"])  # it lists every key, and is still an experiment file
    # One command set a key that its kinds never read, which is now refused, though its config.toml may hold it.
    main(["train", *expected["command"].replace("--set model.block_length=7", "").split(), "--out", name])
    for folder in (name, "again"):
        losses = [
            next(value for key, value in row.items() if key.startswith("train_")) for row in read_metrics(Path(folder))
        ]
        # That release logged translation's loss with label smoothing, which is now train_loss.
        np.testing.assert_allclose(losses, expected["training"], rtol=0.05 if name == "translation" else 2e-5)
    np.testing.assert_allclose(outputs(name), expected["finished"], rtol=1e-4, atol=1e-4)
    assert (RunFolder(name).record["format_version"], RunFolder(name).first_format_version) == (FORMAT_VERSION, 1)


def test_a_stored_cascade_and_its_export_give_their_score(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/stored_runs/4")
    expected = json.loads(Path("scores.json").read_bytes())["cascade_bits_per_dim"]
    for name in ("cascade", "export"):
        assert it.evaluate(it.load(name), "data").bits_per_dim == pytest.approx(expected, abs=2e-3)


def test_pretrained_gives_its_score_offline(capsys):
    call("evaluate", "pretrained", "--data", "photos", "--limit", 8, "--json")
    printed = json.loads(capsys.readouterr().out)
    assert printed["given"] is None
    assert printed["bits_per_dim"] == pytest.approx(2.9347, abs=1e-3)
    assert it.load("pretrained").label_names[3::7] == ("cat", "any")


def test_fine_tuning_refuses_other_channels(run, config, tmp_path):
    with pytest.raises(it.UserError, match="channels must be that of the --init-from run"):
        it.train(replace(config, {"data.channels": 1}), tmp_path, run.folder.path)


@pytest.mark.slow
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
