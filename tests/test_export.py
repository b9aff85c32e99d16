"""An export opens like any run, without its author's files."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from tiny import ROOT, call, noise, weights

import image_transformer as it
from image_transformer.settings import replace
from image_transformer.workflows.export import plain


@pytest.fixture
def exported(run, tmp_path):
    call("export", run.folder.path, "--out", tmp_path / "export")
    return tmp_path / "export"


def test_it_holds_the_weights_and_gives_the_same_numbers(run, exported, data):
    names = {"README.md", "config.toml", "metrics.jsonl", "model.safetensors", "run.json", "training_hashes.npy"}
    assert {path.name for path in exported.iterdir()} == names
    stored, opened = safetensors.numpy.load_file(exported / "model.safetensors"), it.load(exported)
    assert sum(array.size for array in stored.values()) == weights(run).size
    np.testing.assert_array_equal(opened.bits(noise(2)), run.bits(noise(2)))
    assert it.evaluate(opened, data).bits_per_dim == it.evaluate(run).bits_per_dim
    assert (opened.step, opened.metrics) == (run.step, run.metrics) and "bits/dim" in opened._repr_html_()
    with pytest.raises(it.UserError, match="Give --data"):
        it.evaluate(opened)


def test_half_precision_only_rounds(run, tmp_path):
    half = it.load(it.export(run, tmp_path, half=True))
    np.testing.assert_array_equal(weights(half), weights(run).astype(np.float16))


@pytest.mark.slow
def test_it_can_be_fine_tuned_and_no_export_names_a_path(exported, data, tmp_path):
    call("train", "--init-from", exported, "--data", data, "--steps", 1, "--out", tmp_path / "tuned")
    for folder in (exported, it.export(it.load(tmp_path / "tuned"), tmp_path / "second")):
        for path in folder.iterdir():
            assert str(tmp_path.parent).encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_the_ema_is_exported_where_that_is_what_is_scored(config, tmp_path):
    averaged = it.train(replace(config, {"optimizer.average_decay": 0.9}), tmp_path / "run")
    np.testing.assert_array_equal(weights(it.load(it.export(averaged, tmp_path / "export"))), weights(averaged))


def test_a_run_of_the_first_release_keeps_its_score(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored_runs/1", tmp_path / "copy"))
    run = it.load("run")
    exported = it.load(it.export(run, "export"))
    assert it.evaluate(exported, run.config.data.source).bits_per_dim == it.evaluate(run).bits_per_dim


def test_nothing_is_overwritten_and_nothing_is_left_by_a_failure(run, exported, data, tmp_path, monkeypatch):
    for arguments, message in [
        (("export", run.folder.path, "--out", exported), "is in the way"),
        (("export", run.folder.path, "--out", data / "inside"), "add to the data"),
        (("train", "--data", data, "--out", exported), "holds an export"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call(*arguments)
    monkeypatch.setattr("image_transformer.workflows.export.model_card", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        it.export(run, tmp_path / "second")
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


@pytest.mark.parametrize("damage", ["cut", "bit", "config"])
def test_damage_is_named(exported, damage):
    content, config = (exported / "model.safetensors").read_bytes(), (exported / "config.toml").read_text()
    spoiled = {"cut": content[:-9], "bit": content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "config": content}
    (exported / "model.safetensors").write_bytes(spoiled[damage])
    (exported / "config.toml").write_text(config.replace("layers = 1", "layers = 2") if damage == "config" else config)
    with pytest.raises(it.UserError, match=r"model\.safetensors is damaged"):
        it.load(exported)


def test_a_class_name_stays_text_in_the_card():
    assert not set(plain("<b>[a](b) | `c` *d* _e_\n# f")) & set("<>[]()|`*_\n")


@pytest.mark.slow
def test_the_shipped_models_are_small_exports():
    from image_transformer.run import PRETRAINED, SHIPPED

    assert sum(path.stat().st_size for path in PRETRAINED.rglob("*") if path.is_file()) < 14e6
    for name in SHIPPED:
        assert json.loads((SHIPPED[name] / "run.json").read_bytes())["exported"] == "float16"
        if isinstance(run := it.load(name), it.Cascade):
            assert run.sample(10, 0.7).std((1, 2)).min() > 5, f"{name} draws a blank picture"
    with pytest.raises(it.UserError, match="There are pretrained, "):
        it.load("pretrained:cats")
