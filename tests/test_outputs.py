"""An output has the format that its name says, and never overwrites or joins a run's data."""

import shutil

import numpy as np
import pytest
from PIL import Image
from tiny import call, noise, write_pictures

import image_transformer as it
from image_transformer.pictures import contact_sheet, save_images
from image_transformer.plots import literal


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def project(run, tmp_path, monkeypatch):
    """The run `mine` has a folder of pictures, and was fine-tuned from `parent`, which has an array."""
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path, ["pictures/cats/a.png", "album/dogs/b.png", "album/c.png"])
    (tmp_path / "pictures/dogs").symlink_to("../album/dogs")
    (tmp_path / "pictures/cats/c.png").symlink_to("../../album/c.png")
    (tmp_path / "shortcut").symlink_to("pictures")
    np.save("mine.npy", noise(9))
    for name, source in (("mine", "pictures"), ("parent", "mine.npy")):
        config = shutil.copytree(run.folder.path, tmp_path / name) / "config.toml"
        config.write_text(config.read_text().replace(run.config.data.source, str(tmp_path / source)))
    (folder := it.load("mine").folder).write_record(folder.record | {"init_from": str(tmp_path / "parent")})
    (tmp_path / "mine/away").symlink_to("../album")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sample parent --out mine.npy", "the data at"),
        ("sample mine --out mine.npy", "the data at"),
        ("sample mine --out pictures/cats/a.png", "the data at"),
        ("sample mine --out pictures/samples", "the data at"),
        ("sample mine --out pictures", "the data at"),
        ("sample mine --out shortcut/new.png", "the data at"),
        ("sample mine --out mine/../pictures/test.npz", "the data at"),
        ("sample mine --out album/dogs/new.png", "the data at"),
        ("sample mine --out album/c.png", "the data at"),
        ("complete parent album --keep-rows 1 --out album/new.png", "the data at"),
        ("complete parent album/c.png --keep-rows 1 --out album/c.png", "the data at"),
        ("plot parent mine --out pictures/curve.png", "the data at"),
        ("human-test mine --out pictures/test.html", "the data at"),
        ("sample mine --out parent/training_hashes.npy", "part of the run"),
        ("sample mine --out mine/checkpoints/13", "part of the run"),
        ("sample mine --out mine/away/new.png", "symbolic link"),
        ("sample mine --out s.mp4", "not written as .mp4"),
        ("sample mine --out s.pt", "not written as .pt"),
        ("sample mine --out s.npy -n 1000000000000", "10,000,000 images"),
        ("complete mine album/c.png --keep-rows 1 --out s.npy -n 1000000000000", "10,000,000 images"),
        ("sample mine --out s.webp -n 9000000", "too large for .webp"),
    ],
)
def test_it_is_refused_and_nothing_changes(project, arguments, cause):
    before = contents(project)
    with pytest.raises(SystemExit, match=cause):
        call(*arguments.split())
    assert contents(project) == before


def test_data_that_moved_with_its_run_is_still_its_data(project):
    (project / "elsewhere").mkdir()
    for name in ("mine.npy", "parent"):
        shutil.move(name, "elsewhere")
    with pytest.raises(SystemExit, match="the data at"):
        call("sample", "elsewhere/parent", "--out", "elsewhere/mine.npy")


def test_another_runs_data_is_kept_too(run, data):
    with pytest.raises(SystemExit, match="the data at"):
        call("sample", "pretrained", "--out", data / "train.npz")


def test_a_run_inside_its_data_takes_outputs_but_follows_no_link(project):
    shutil.move("mine", "pictures/mine")
    (project / "pictures/mine/drawn").mkdir()
    (project / "pictures/mine/drawn/sample-00000.png").symlink_to(project / "mine.npy")
    call("sample", "pictures/mine", "--out", "pictures/mine/drawn", "-n", 1)
    assert Image.open("pictures/mine/drawn/sample-00000.png").size == (6, 4)
    np.testing.assert_array_equal(np.load("mine.npy"), noise(9))


@pytest.mark.parametrize(("name", "kind"), [("s.JPG", "JPEG"), ("s.webp", "WEBP"), ("s.tif", "TIFF"), ("s.bmp", "BMP")])
def test_a_sheet_has_the_format_of_its_ending(tmp_path, name, kind):
    save_images(tmp_path / name, images := noise(2), images.shape)
    with Image.open(tmp_path / name) as sheet:
        assert sheet.format == kind
        assert np.abs(np.asarray(sheet, int) - contact_sheet(images)).mean() <= (2 if kind == "JPEG" else 0)


def test_a_dot_in_a_folders_name_is_no_ending(tmp_path):
    save_images(tmp_path / "t0.9", images := noise(2), images.shape, ["猫" * 99, "b"])
    assert len(list((tmp_path / "t0.9").iterdir())) == 2


def test_an_npz_holds_the_images_and_their_classes(run, tmp_path):
    call("sample", run.folder.path, "--out", tmp_path / "s.npz", "-n", 3)
    assert np.load(tmp_path / "s.npz").files == ["arr_0"]
    np.testing.assert_array_equal(np.load(tmp_path / "s.npz")["arr_0"], run.sample(3))
    call("sample", "pretrained", "--out", tmp_path / "s.npz", "-n", 1, "--label", "ship", 2, "--temperature", 1, 0.5)
    assert np.load(tmp_path / "s.npz")["arr_1"].tolist() == [8, 2, 8, 2]


def test_different_labels_look_different():
    labels = ["猫", "犬", "\U000f0000", "\U000f0001", "a\nb", "a\tb", "caf\udce9", "caf\udce8"]
    assert len({contact_sheet(noise(1), [label]).tobytes() for label in labels}) == len(labels)
    assert literal("é\U000f0000") == "é\\U000f0000"
