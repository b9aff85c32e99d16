"""Each image's score comes with its own name and class."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from tiny import call, noise, opened, write_pictures

import image_transformer as it
from image_transformer.data.preparing import identify
from image_transformer.pictures import to_picture
from image_transformer.settings import replace

NAMES = ["=SUM(1)/a,b.png", '=SUM(1)/say "hi".png', "café/two\nlines.png", "café/z.png"]


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("packed", [False, True])
def test_each_row_is_of_its_file_and_text_stays_text(run, tmp_path, capsys, packed):
    images = dict(zip(NAMES, write_pictures(data := tmp_path / "data", NAMES), strict=True))
    write_pictures(data, ["café/seen.png"], it.examples(run, 1, split="train")["images"])
    data = shutil.make_archive(data, "gztar", data) if packed else data
    call("evaluate", run.folder.path, "--data", data, "--per-image", tmp_path / "new/each.csv", "--json")
    rows = {
        row["name"].removeprefix("data.tar.gz/" if packed else "'"): row for row in rows_of(tmp_path / "new/each.csv")
    }
    assert rows.keys() == images.keys()
    for name, row in rows.items():
        assert row["class"] == ("café" if "café" in name else "'=SUM(1)")
        assert not row["name"].startswith("=")
        assert float(row["bits_per_dim"]) == pytest.approx(run.bits(images[name][None]).mean(), abs=1e-4)
        to_picture(images[name]).save(png := io.BytesIO(), "png", optimize=True)
        assert float(row["png_bits_per_dim"]) == pytest.approx(8 * png.tell() / images[name].size)
    mean = np.mean([float(row["bits_per_dim"]) for row in rows.values()])
    assert json.loads(capsys.readouterr().out)["bits_per_dim"] == pytest.approx(mean)


def test_an_arrays_images_are_named_by_their_places(run, data):
    table = it.evaluate(run, limit=4, per_image=True).per_image
    assert list(table["name"]) == [f"image {place} of test.npz[image]" for place in range(4)]
    assert list(table["class"]) == ["ant", "bee", "café", "ant"]
    assert it.compare({"one": run}, split="test", limit=4).names == list(table["name"])
    training = np.load(data / "train.npz")["image"]
    *_, names = it.nearest_training_images(run, training[[31, 2, 31]], count=2, names=True)
    assert list(names[:, 0]) == [f"image {place} of train.npz[image]" for place in (31, 2, 31)]


def test_a_patch_is_named_by_its_picture_also_among_copies(tmp_path):
    greys = {"a.png": (10, 8), "b.png": (10, 8), "c.png": (20, 4), "d.png": (30, 12)}
    write_pictures(
        tmp_path / "test", greys, [np.full((side, side, 3), grey, np.uint8) for grey, side in greys.values()]
    )
    patches = opened(tmp_path, fit="patches", size=4).split("test")
    names = [name[-5] for name, _ in identify(patches.subset(slice(1, None)))]
    assert "".join(names) == "aaabbbbcddddddddd"


@pytest.mark.slow
def test_whole_pictures_and_codes_have_rows_too(config, tmp_path):
    write_pictures(tmp_path / "own", ["wide.png"], noise(1, (8, 20, 3)))
    score = it.evaluate(it.load("pretrained:photos"), tmp_path / "own", native=True, per_image=True)
    row = [column[0] for column in score.per_image.values()]
    assert row == ["wide.png", None, score.bits_per_dim, score.native.png_bits_per_dim]

    np.save(tmp_path / "codes.npy", noise(30, (3, 3, 1)))
    codes = it.read_config(None, {"data.source": tmp_path / "codes.npy", "data.tokens": True, "train.steps": 1})
    it.train(replace(codes, {"model.layers": 1, "train.sample_every": 1}), tmp_path / "run")
    assert np.load(tmp_path / "run/progress/step-00000001.npy").shape[1:] == (3, 3, 1)
    call("evaluate", tmp_path / "run", "--split", "all", "--per-image", tmp_path / "each.csv")
    assert [(row["name"], row["png_bits_per_dim"]) for row in rows_of(tmp_path / "each.csv")][29:] == [
        ("image 29 of codes.npy", "")
    ]


def test_a_file_that_would_do_harm_is_refused(run, data, tmp_path):
    (tmp_path / "folder.csv").mkdir()
    for path, message in [
        (tmp_path / "each.xlsx", "takes a .csv file"),
        (tmp_path / "folder.csv", "takes a .csv file"),
        (data / "each.csv", "add to the data"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call("evaluate", run.folder.path, "--per-image", path)
