"""What `train` finds out before any long work."""

import json
import subprocess
import sys

import pytest
from tiny import call, scores, weights

import image_transformer as it
from image_transformer.settings import replace

# Python refuses to import a module whose entry is None. A checkout that was never installed has no metadata.
WITHOUT = """
import importlib.metadata as metadata, sys
sys.modules |= dict.fromkeys(sys.argv.pop(1).split())
installed = metadata.version
metadata.version = lambda name: installed(name.replace("image-transformer", "not-installed"))
from image_transformer.commands.main import main
main()
"""


def without(modules, *arguments):
    return subprocess.run(
        [sys.executable, "-c", WITHOUT, modules, *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_dry_run_forecasts_the_run_and_writes_nothing(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    call("train", run.folder.config_file, "--steps", 400, "--dry-run", "--json")
    forecast = json.loads(capsys.readouterr().out)
    assert not list(tmp_path.iterdir())
    assert (forecast["parameters"], forecast["steps"], forecast["epochs"]) == (len(weights(run)), 400, 400 * 3 / 40)
    assert forecast["seconds"] > 400 * 3 / forecast["images_per_s"] > 0
    assert 0 < forecast["peak_memory_mb"] < forecast["device_memory_mb"]


def test_a_dry_run_is_refused_where_the_run_would_be(run, config):
    with pytest.raises(it.UserError, match=r"train\.seed was 0, now 1"):
        it.dry_run(replace(config, {"train.seed": 1}), run.folder.path)


@pytest.mark.slow
def test_training_needs_only_what_it_uses(run, tmp_path):
    unused = "constriction tensorboardX skimage tensorflow_datasets gcsfs google_crc32c"
    result = without(unused, "train", run.folder.config_file, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "no TensorBoard events" in result.stderr.splitlines()[0]
    assert scores(tmp_path) == scores(run.folder.path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "arguments", "cure"),
    [
        ("tomli_w", ["train", "--data", "nowhere"], "pip install tomli-w"),
        ("constriction", ["evaluate", "pretrained", "--data", "nowhere", "--prove", 1], "pip install constriction"),
        ("optax", ["train", "--data", "nowhere"], "optax"),
    ],
)
def test_a_missing_library_is_named_before_the_data_is_opened(module, arguments, cure):
    (line,) = without(module, *arguments).stderr.splitlines()
    assert line.startswith("error:")
    assert cure in line
