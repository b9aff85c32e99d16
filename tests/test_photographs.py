"""Photographs as users meet them: fresh patches in training, and the commands at each picture's own size."""

import json

import numpy as np
import pytest
from PIL import Image
from skimage import data
from tiny import TINY, call, noise, opened, write_pictures

import image_transformer as it
from image_transformer.data.dataset import shrink
from image_transformer.data.patches import FreshPatches
from image_transformer.evaluation.scores import bicubic
from image_transformer.pictures import file_bits_per_dim
from image_transformer.training.batches import Batches

SIZES = {"tall.png": (21, 9), "wide.png": (9, 14)}


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    folder = tmp_path_factory.mktemp("album")
    for seed, name in enumerate(("train", "validation", "test")):
        write_pictures(folder / name, SIZES, [100 + noise(1, (*size, 3), seed)[0] // 8 for size in SIZES.values()])
    return folder


@pytest.fixture(scope="module")
def patch_run(album, tmp_path_factory):
    settings = {"data.source": str(album), "data.fit": "patches", "data.size": 4, "train.steps": 2}
    return it.train(it.read_config(None, TINY | settings), tmp_path_factory.mktemp("run"))


def coordinates(height, width):
    """Each pixel of this picture says where it is."""
    row, column = np.indices((height, width))
    return np.stack([row, column % 256, column // 256], -1).astype(np.uint8)


@pytest.mark.parametrize("limit", [256, 4], ids=["whole", "in_windows"])
def test_each_epoch_has_new_patches_and_none_touches_a_held_out_band(limit, tmp_path):
    write_pictures(tmp_path, ["one.png"], [picture := coordinates(40, 320)])
    splits = opened(tmp_path, fit="patches", size=8, patches_per_image=limit).splits()
    batches = Batches(FreshPatches(splits["train"], 0), count := 2 * len(splits["train"]), 0)
    patches = np.concatenate([np.asarray(batches(step)["images"]) for step in range(3)])
    tops, lefts = patches[:, 0, 0, 0], patches[:, 0, 0, 1] + 256 * patches[:, 0, 0, 2].astype(int)
    assert np.array_equal(
        patches, [picture[top : top + 8, left : left + 8] for top, left in zip(tops, lefts, strict=True)]
    )
    assert len({*zip(tops, lefts, strict=True)}) > 2 * count
    assert not np.isin((lefts[:, None] + np.arange(8)) // 40, (2, 5)).any()
    assert np.array_equal(Batches(FreshPatches(splits["train"], 0), count, 0)(2)["images"], patches[2 * count :])
    assert not np.array_equal(
        FreshPatches(splits["train"], 1)[np.arange(4)]["images"], batches.examples[np.arange(4)]["images"]
    )


def test_only_patches_do_without_absolute_positions_and_only_by_default():
    patches = it.read_config(None, {"data.fit": "patches"})
    assert (patches.model.positions, patches.model.replace(width=8).positions) == ("none", "none")
    assert it.read_config(None, {"data.fit": "resize"}, patches).model.positions == "learned"
    assert it.read_config(None, {"model.positions": "learned"}, patches).model.positions == "learned"


@pytest.mark.slow
def test_native_scores_are_the_mean_over_whole_pictures(patch_run, album, tmp_path, capsys):
    call("evaluate", patch_run.folder.path, "--native", "--maps", tmp_path / "maps", "--json")
    printed, pictures = (
        json.loads(capsys.readouterr().out),
        [it.read_images(album / "test" / name, None) for name in SIZES],
    )
    assert (printed["images"], printed["split"]) == (2, "test")
    assert printed["bits_per_dim"] == pytest.approx(np.mean([patch_run.bits(x).mean() for x in pictures]))
    assert printed["webp_bits_per_dim"] == pytest.approx(np.mean([file_bits_per_dim(x, "webp") for x in pictures]))
    drawn = np.asarray(Image.open(tmp_path / "maps/00001-wide.png"))
    np.testing.assert_allclose(drawn * (8 / 255), patch_run.bits(pictures[1])[0].mean(-1).clip(max=8), atol=0.02)
    with pytest.raises(SystemExit, match="new or empty folder"):
        call("evaluate", patch_run.folder.path, "--native", "--maps", tmp_path / "maps")


@pytest.mark.slow
def test_native_scores_leave_out_pictures_that_were_trained_on(patch_run, album, tmp_path):
    new = it.read_images(album / "test/wide.png", None)
    write_pictures(tmp_path, ["a.png", "b.png"], [it.read_images(album / "train/tall.png", None)[0], new[0]])
    score = it.evaluate(patch_run, tmp_path, native=True)
    assert (score.images, score.bits_per_dim) == (1, pytest.approx(patch_run.bits(new).mean()))


@pytest.mark.slow
def test_native_scores_are_refused_where_only_bands_were_held_out(patch_run, album):
    run = it.load(patch_run.folder.path)
    run.config = it.read_config(None, {"data.source": str(album / "train")}, run.config)
    with pytest.raises(it.UserError, match="only bands"):
        it.evaluate(run, album / "test/../train", native=True)


@pytest.mark.slow
def test_the_shipped_models_enlarge_and_repair_a_photograph(tmp_path):
    truth, mask = data.chelsea()[None, 80:128, 140:180], np.eye(48, 40, dtype=bool) | np.eye(48, 40, 1, dtype=bool)
    pictures = shrink(truth, 4)[0], np.where(mask[..., None], 255, truth[0]), np.uint8(255) * mask[..., None]
    write_pictures(tmp_path, ["small.png", "scratched.png", "mask.png"], pictures)
    call("upscale", "pretrained:upscale", tmp_path / "small.png", "--average", 8, "--out", tmp_path / "a.png")
    call(
        "complete",
        "pretrained:inpaint",
        tmp_path / "scratched.png",
        "--mask",
        tmp_path / "mask.png",
        "--out",
        tmp_path / "b.png",
    )
    enlarged, repaired = it.read_images([tmp_path / "a.png", tmp_path / "b.png"], None) - truth.astype(float)
    assert np.square(enlarged).mean() < np.square(bicubic(shrink(truth, 4), 4) - truth.astype(float)).mean()
    assert not repaired[~mask].any()
    assert np.abs(repaired[mask]).mean() < 8


@pytest.mark.slow
def test_complete_keeps_each_pictures_size(patch_run, album, tmp_path):
    call(
        "complete",
        patch_run.folder.path,
        wide := album / "test/wide.png",
        "--keep-rows",
        5,
        "--out",
        tmp_path / "a.png",
    )
    assert np.array_equal(it.read_images(tmp_path / "a.png", None), patch_run.complete(it.read_images(wide, None), 5))
    call("complete", patch_run.folder.path, album / "test", "--keep-rows", 5, "-n", 2, "--out", tmp_path / "all")
    assert [Image.open(path).size for path in sorted((tmp_path / "all").iterdir())] == [(9, 21)] * 2 + [(14, 9)] * 2


@pytest.mark.slow
def test_fine_tuning_a_model_of_photographs_takes_patches(patch_run, album, tmp_path):
    call("train", "--init-from", patch_run.folder.path, "--data", album, "--steps", 1, "--out", tmp_path)
    assert ((tuned := it.load(tmp_path)).config.data.fit, tuned.image_shape, tuned.tie) == ("patches", (4, 4, 3), "")


@pytest.mark.slow
def test_mistakes_are_named_and_nothing_is_written(patch_run, album, tmp_path):
    masks = {"black.png": 0, "white.png": 255, "dots.png": 255 * (np.arange(14) % 2)[:, None]}
    write_pictures(tmp_path, masks, [np.full((9, 14, 1), value, np.uint8) for value in masks.values()])
    own, wide = patch_run.folder.path, album / "test/wide.png"
    for arguments, message in [
        (("complete", own, album / "test", "--keep-rows", 1), "several sizes need a folder"),
        (("complete", own, wide, "--keep-rows", 10), "only 9 rows"),
        (("complete", own, wide, "--mask", tmp_path / "black.png"), "has no white"),
        (("complete", own, wide, "--mask", tmp_path / "white.png"), "all white"),
        (("complete", own, wide, "--mask", tmp_path / "dots.png"), "cannot complete this mask exactly"),
        (("complete", own, album / "test", "--mask", tmp_path / "dots.png"), "must have one size"),
        (("complete", "pretrained", wide, "--mask", tmp_path / "dots.png"), "tied to 32 x 32.*pretrained:inpaint"),
        (("sample", own, "--size", 30000), "over the limit"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call(*arguments, "--out", tmp_path / "out.png")
    with pytest.raises(SystemExit, match="would overwrite"):
        call("complete", own, wide, "--mask", tmp_path / "dots.png", "--out", tmp_path / "dots.png")
    with pytest.raises(SystemExit, match=r"tied to 32 x 32.*pretrained:photos"):
        call("evaluate", "pretrained", "--native", "--data", wide)
    assert {path.name for path in tmp_path.iterdir()} == masks.keys()
