import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from tiny import TINY, call, launch, noise, set_flags

import image_transformer as it
from image_transformer.commands.command_line import carry_out
from image_transformer.commands.main import parser
from image_transformer.pictures import GAP, contact_sheet


@pytest.mark.parametrize(("batch_size", "limit"), [(None, None), (1, None), (5, None), (64, None), (4, 7)])
def test_every_image_counts_once(run, data, batch_size, limit):
    each = run.bits(np.load(data / "test.npz")["image"][:limit]).mean((1, 2, 3))
    score = it.evaluate(run, limit=limit, batch_size=batch_size)
    assert score.images == len(each) == (limit or 11)
    assert score.bits_per_dim == pytest.approx(each.mean(), rel=1e-6)
    assert score.standard_error == pytest.approx(each.std(ddof=1) / np.sqrt(len(each)), rel=1e-3)


@pytest.mark.slow
def test_evaluate_prints_only_json_and_the_same_on_three_devices(run):
    printed = json.loads(launch("evaluate", run.folder.path, "--json", "--batch-size", 4, devices=3).stdout)
    expected = it.evaluate(run)
    for name in ("bits_per_dim", "standard_error", "images"):
        assert printed[name] == pytest.approx(getattr(expected, name), rel=1e-4)


def test_sample_writes_an_array_a_folder_or_a_sheet(run, tmp_path):
    expected = np.concatenate([run.sample(3, temperature, seed=2) for temperature in (0.5, 1)])
    for out in ("new/array.npy", "folder", "sheet.png"):
        call("sample", run.folder.path, "--out", tmp_path / out, "-n", 3, "--temperature", 0.5, 1, "--seed", 2)
    np.testing.assert_array_equal(np.load(tmp_path / "new/array.npy"), expected)
    np.testing.assert_array_equal([Image.open(path) for path in sorted(tmp_path.glob("folder/*"))], expected)
    labelled = contact_sheet(expected, ["temperature 0.5", "temperature 1"])
    np.testing.assert_array_equal(Image.open(tmp_path / "sheet.png"), labelled)


def test_samples_are_not_mixed_with_earlier_ones(run, tmp_path):
    for count in (2, 3):
        call("sample", run.folder.path, "--out", tmp_path, "-n", count)
    with pytest.raises(SystemExit, match="holds other samples"):
        call("sample", run.folder.path, "--out", tmp_path, "-n", 2)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_sheet_enlarges_without_smoothing(channels):
    images = noise(2, (32, 32, channels))
    second = np.asarray(contact_sheet(images))[GAP:-GAP, 2 * GAP + 128 : -GAP, :channels]
    np.testing.assert_array_equal(second, np.kron(images[1], np.ones((4, 4, 1))))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train missing.toml", "no experiment file at missing.toml"),
        ("train --data nowhere", "no data at"),
        ("train --steps 0", "train.steps must be at least 1"),
        ("evaluate nowhere", "not a run folder"),
        ("evaluate RUN --split tset", "not 'tset'"),
        ("evaluate RUN --limit 0", "at least 1"),
        ("evaluate RUN --batch-size 0", "at least 1"),
        ("evaluate RUN --split all", "has splits"),
        ("sample RUN --out a.png --label cat", "not class-conditional"),
        ("sample RUN --out a.png --guidance 2", "label_dropout"),
        ("upscale RUN a.png --out b.png", "not a super-resolution model"),
        ("sample RUN --out a.png -n 0", "at least 1"),
        ("sample RUN --out a.png --temperature 1 -1", "temperature"),
    ],
)
def test_a_mistake_gets_its_cause_and_leaves_no_files(run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=cause) as stop:
        call(*[run.folder.path if word == "RUN" else word for word in arguments.split()])
    assert len(stop.value.code.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_misspelt_setting_is_refused_before_any_data_is_read():
    arguments = ["-X", "importtime", "-m", "image_transformer", "train", "--set", "model.layer=2"]
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    assert "Did you mean model.layers?" in result.stderr
    assert "image_transformer.data.loading" not in result.stderr
    assert "Traceback" not in result.stderr


def test_python_calls_refuse_other_arrays(run):
    for images in (noise(2) / 255, noise(2)[0], noise(2, (4, 4, 3))):
        with pytest.raises(it.UserError, match=r"uint8 images of shape \[N, 4, 6, 3\]"):
            run.bits(images)


@pytest.mark.slow
def test_the_quickstart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    call("train", "--steps", 2, "--set", "train.validation_images=4", "--set", "data.size=8", *set_flags(TINY))
    printed = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert "bits/dim on 4 images (photos, split validation)" in printed["Model"]
    assert 2 < float(printed["PNG"].split()[0]) < 10  # a file's header weighs much on 64 pixels
    assert all((tmp_path / printed[name].strip()).is_file() for name in ("Curve", "Samples"))


@pytest.mark.parametrize(
    ("arguments", "own", "quick"),
    [("evaluate RUN", "--a", True), ("train", "--a", False), ("evaluate RUN", "--xla_backend_extra_options=a", False)],
)
def test_brief_commands_compile_quickly_and_keep_the_users_flags(arguments, own, quick, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", own)
    args = parser().parse_args(arguments.split())
    args.command = lambda _: None
    carry_out(args)
    first, *added = os.environ["XLA_FLAGS"].split()
    assert (first, len(added)) == (own, quick)


@pytest.mark.slow
def test_an_export_opens_without_orbax():
    code = "import sys, image_transformer as it; it.load('pretrained:fashion'); assert 'orbax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
