"""Each notebook runs from top to bottom at a tiny size, on the built-in photos."""

import json

import matplotlib.pyplot as plt
import pytest
from tiny import ROOT, TINY, UPSCALING, call, set_flags

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
NETWORK = str(ROOT / "tests/dinov2")
SHORT = TINY | {"data.size": 8, "train.steps": 2, "train.validation_images": 4}


@pytest.fixture(scope="module")
def photos_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    call("train", "--out", folder, *set_flags(SHORT | {"model.conditioning": "class", "model.label_dropout": 0.5}))
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws_every_picture_that_it_shows(path, photos_run, tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    plt.switch_backend("agg")
    tiny = {
        "RUN": photos_run,
        "DATA": "photos",
        "GENERAL": photos_run,
        "COUNT": 16,
        "SIDE": 24,
        "STEPS": 2,
        "SHARED": SHORT,
    }
    tiny |= {"UPSCALER": SHORT | UPSCALING, "CHANGES": {"a": {}, "b": {"train.steps": 3}}}
    tiny |= {
        "CASCADE": "pretrained:fashion",
        "QUALITY": {"count": 10, "reference": 20, "features": NETWORK, "side": 28},
    }
    names = {}
    for cell in (cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        names |= tiny  # in place of the settings in the first cell
        shown = sum(output["output_type"] == "display_data" for output in cell["outputs"])
        assert len(plt.get_fignums()) == shown
        for number in plt.get_fignums():
            plt.figure(number).draw_without_rendering()
        plt.close("all")
    assert path.stat().st_size < 1e6
