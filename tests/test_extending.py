"""The manual's page on extending, as a researcher would follow it."""

import json
import re
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from tiny import ROOT, call, command, launch, noise, set_flags, write_pictures

import image_transformer as it
from image_transformer.settings import load_plugin, replace
from image_transformer.training.monitoring import read_metrics

PAGE = (ROOT / "docs/extending.md").read_text()
(PLUGIN, CHECKING, MORE_PARTS), (EXPERIMENT,), (COMMANDS,) = (
    re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) for language in ("python", "toml", "sh")
)


def succeed(*arguments):
    result = launch(*arguments)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_the_plugin_goes_through_every_command(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_parts.py").write_text(PLUGIN)
    (tmp_path / "mine.toml").write_text(EXPERIMENT)
    train, sweep, evaluate, sample = (shlex.split(line)[1:] for line in COMMANDS.splitlines())
    small = ["--data", data, *set_flags({"data.size": 4, "model.width": 16, "model.layers": 1, "model.radius": 1})]
    train += [*small, "--set", "train.checkpoint_minutes=0", "--set", "model.row_stride=3"]

    with subprocess.Popen(command(*train), stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not read_metrics(tmp_path / "runs/mine"):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert "Stopped and saved" in process.communicate()[1]
    assert "model.degrees was 3.0, now 5.0" in launch(*train, "--set", "model.degrees=5").stderr
    assert "Resuming from step" in succeed(*train, "--set", "train.checkpoint_minutes=1").stderr
    last = read_metrics(tmp_path / "runs/mine")[-1]
    assert last["step"] == 200
    assert last["train_loss"] == pytest.approx(last["train_bits_per_dim"] + 0.1 * last["train_worst_row_bits"])
    assert last["validation_bits_per_dim"] < last["validation_worst_row_bits"] < 7.5

    stored = (tmp_path / "runs/mine/config.toml").read_text()
    assert {'attention = "strided"', "stride = 4", "row_stride = 3", "row_weight = 0.1"} <= set(stored.splitlines())
    assert "window_rows" not in stored
    scores = dict(re.findall(r"^([\d.]+) .* (model.degrees=\d)$", succeed(*sweep, *small).stdout, re.M))
    assert sorted(scores.values()) == ["model.degrees=2", "model.degrees=8"]
    assert json.loads(succeed(*evaluate, "--json").stdout)["proof_holds"]
    succeed(*sample)
    assert (tmp_path / "samples.png").exists()
    timing = ["--jobs", "sample", "--batch-sizes", 2, "--seconds", 0, "--json", *small[2:]]
    assert json.loads(succeed("benchmark", "mine.toml", "--plugin", "my_parts.py", *timing).stdout)["images_per_s"] > 0

    said = launch("sample", "runs/mine", "--out", "other.png").stderr
    assert re.fullmatch(r"error: model.order is one of .*, not 'interlaced'.*--plugin FILE.py.\n", said)
    subprocess.run([sys.executable, "-c", CHECKING], check=True)


@pytest.mark.slow
def test_a_conditioner_and_an_optimiser_of_ones_own(config, tmp_path, capsys):
    (tmp_path / "more.py").write_text(MORE_PARTS)
    load_plugin(tmp_path / "more.py")
    settings = {"model.conditioning": ["mean_colour", "class"], "optimizer.kind": "lion", "optimizer.momentum": 0.9}
    run = it.train(replace(config, settings | {"optimizer.learning_rate": 1e-3}), tmp_path / "run")
    it.check(run)
    score = it.evaluate(run, prove_images=2)
    assert (score.given, score.proof.proof_holds) == ("class and the mean colour", True)

    images = noise(2)
    np.testing.assert_allclose(run.bits(images, "ant", mean_colour=images.mean((1, 2))), run.bits(images, "ant"), 1e-4)
    assert (run.sample(1, mean_colour=[[200, 120, 40]]) != run.sample(1, mean_colour=[[0, 0, 0]])).any()
    for given, message in [
        ({}, "Pass `mean_colour`"),
        ({"mean_colour": [1, 2, 3]}, r"of shape \[N, 3\]"),
        ({"mean_colour": [[1, 2, np.nan]]}, "finite"),
        ({"mean_color": [[1, 2, 3]]}, "takes no mean_color"),
    ]:
        with pytest.raises(it.UserError, match=message):
            run.sample(1, **given)

    write_pictures(tmp_path, ["mine.png"])
    call("sample", run.folder.path, "-n", 2, "--out", tmp_path / "samples.npy")
    call("complete", run.folder.path, tmp_path / "mine.png", "--keep-rows", 2, "--out", tmp_path / "completed.png")
    call("human-test", run.folder.path, "--pairs", 2, "--out", tmp_path / "test.html")
    assert np.load(tmp_path / "samples.npy").shape == (6, *run.image_shape)
    assert "mean colour of each column is that of a validation image" in capsys.readouterr().err
