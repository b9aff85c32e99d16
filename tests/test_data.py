import errno
import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tiny import SHAPE, noise, opened, pixels, scores, write_pictures, write_splits

import image_transformer as it
from image_transformer import UserError
from image_transformer.data.built_in import cut_photo
from image_transformer.data.dataset import Dataset, Split
from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig, cached
from image_transformer.settings import replace as with_settings


def carved(images):
    splits = Dataset("somewhere", {"all": Split.of(images)}).splits()
    return {name: {image.tobytes() for image in split[:]["images"]} for name, split in splits.items()}


def test_carved_splits_are_disjoint_and_stay_put_when_images_are_added():
    images = noise(1500, (2, 2, 3))
    before, after = carved(images[:1000]), carved(np.concatenate([images, images])[::-1])
    assert sum(map(len, after.values())) == 1500
    assert all(before[name] < after[name] for name in ("train", "validation", "test"))
    assert 40 < len(after["validation"]) < 80


def test_three_different_images_are_enough():
    assert [len(split) for split in carved(noise(3)).values()] == [1, 1, 1]
    with pytest.raises(UserError, match="too few different images"):
        carved(noise(2).repeat(5, 0))


def test_no_pixel_of_the_photos_is_in_two_splits():
    pixels = [np.unique(images) for images in cut_photo(np.arange(96 * 451).reshape(96, 451, 1).repeat(3, 2))]
    assert len(np.unique(np.concatenate(pixels))) == sum(map(len, pixels))


def test_copies_of_held_out_images_are_counted_and_not_trained_on(capsys):
    images = noise(12)
    given = {"train": images[:8], "validation": images[7:10], "test": images[[0, 1, 9, 11]]}
    splits = Dataset("somewhere", {name: Split.of(part) for name, part in given.items()}).splits()
    np.testing.assert_array_equal(splits["train"][:]["images"], images[2:7])
    assert len(splits["test"]) == 4
    said = capsys.readouterr().err
    assert "2 train images are exact duplicates of test images" in said
    assert "1 validation image is an exact duplicate of test images" in said


def test_labels_are_matched_by_name():
    split = replace(Split.of(noise(3)), labels=np.array([1, 0, 1]), classes=("dog", "cat", "unused"))
    assert list(split.numbered(["ant", "cat", "dog"], "here").labels) == [1, 2, 1]
    with pytest.raises(UserError, match="no class 'dog'"):
        split.numbered(["cat"], "here")
    with pytest.raises(UserError, match="3 of the 3 images in here have none"):
        Split.of(noise(3)).numbered(["cat"], "here")


def test_the_cache_follows_its_source_and_keeps_one_state(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGE_TRANSFORMER_CACHE", str(tmp_path / "cache"))
    config, file = DataConfig(source=str(tmp_path / "images")), tmp_path / "images/a.bmp"
    write_pictures(file.parent, ["a.bmp"])
    first, status = open_dataset(config), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr("image_transformer.data.image_files.reading")
        assert open_dataset(config).fingerprint == first.fingerprint

    other = write_pictures(file.parent, ["a.bmp"], noise(1, seed=1))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))  # the same size and date
    np.testing.assert_array_equal(open_dataset(config).given["all"][:]["images"], other)
    assert len(list(tmp_path.glob("cache/data/*/*"))) == 1


def test_an_interrupted_build_leaves_nothing_to_be_found():
    def interrupted(file):
        file.write(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("source", "stamp", "kind", interrupted)
    assert cached("source", "stamp", "kind", lambda file: file.write(b"whole")).read_bytes() == b"whole"


@pytest.mark.slow
def test_a_folder_smaller_than_a_batch_trains_moves_and_is_scored_without_a_leak(config, tmp_path):
    images = write_pictures(tmp_path / "mine", [f"{name}/{n}.png" for name in ("cat", "ant") for n in range(2)])
    config = with_settings(config, {"data.source": str(tmp_path / "mine")})
    run = it.train(config, tmp_path / "run")
    assert run.folder.record["data"]["classes"] == ["ant", "cat"]
    assert run.folder.record["data"]["images"] == {"train": 2, "validation": 1, "test": 1}
    own = it.evaluate(run)

    moved = (tmp_path / "mine").rename(tmp_path / "moved")
    again = it.evaluate(run, str(moved))
    assert (again.split, again.images, again.bits_per_dim) == ("test, carved out", 1, own.bits_per_dim)
    assert it.train(with_settings(config, {"data.source": str(moved)}), tmp_path / "run").step == run.step
    assert it.evaluate(run, str(moved), "all").bits_per_dim == pytest.approx(run.bits(images).mean())


@pytest.mark.slow
def test_only_images_that_a_run_or_its_parent_never_saw_are_scored(run, config, data, tmp_path):
    other = write_splits(tmp_path / "other", validation=2, test=2, train=4)
    child = it.train(with_settings(config, {"data.source": other}), tmp_path / "child", run.folder.path)
    np.save(tmp_path / "mixed.npy", np.concatenate([noise(30, seed=9), np.load(data / "train.npz")["image"][-1:]]))
    for scorer in (run, child):
        score = it.evaluate(scorer, tmp_path / "mixed.npy")
        assert (score.split, score.images) == ("all not trained on", 30)


@pytest.mark.slow
def test_held_out_splits_lose_the_images_that_the_weights_were_trained_on(run, config, data, tmp_path):
    seen, new, other = np.load(data / "train.npz")["image"], noise(4, seed=7), write_splits(tmp_path / "other", train=1)
    np.savez(other / "train.npz", image=noise(5, seed=8))
    np.savez(other / "validation.npz", image=np.concatenate([seen[:3], new]))
    np.savez(other / "test.npz", image=seen[3:5])
    child = it.train(with_settings(config, {"data.source": other}), tmp_path / "child", run.folder.path)
    assert scores(child.folder.path, "validation")[child.step] == pytest.approx(child.bits(new).mean())
    score = it.evaluate(run, other, "validation")
    assert (score.split, score.bits_per_dim) == ("validation not trained on", pytest.approx(run.bits(new).mean()))
    assert it.evaluate(child).split == "test, all trained on"


def test_copies_and_patches_do_not_shrink_the_standard_error(run, tmp_path):
    np.save(tmp_path / "once.npy", noise(5, seed=9))
    np.save(tmp_path / "often.npy", noise(5, seed=9).repeat(4, 0))
    once, often = (it.evaluate(run, tmp_path / name).standard_error for name in ("once.npy", "often.npy"))
    assert often == pytest.approx(once, rel=1e-4)


def test_an_array_may_move_while_in_use_but_not_change(tmp_path):
    np.save(tmp_path / "a.npy", noise(5))
    os.utime(tmp_path / "a.npy", (0, 0))  # or a coarse clock might give the second file the same time
    split = open_dataset(DataConfig(source=str(tmp_path / "a.npy"))).split("all")
    moved = (tmp_path / "a.npy").rename(tmp_path / "b.npy")
    np.testing.assert_array_equal(split[:]["images"], noise(5))
    np.save(moved, noise(5, seed=1))
    with pytest.raises(UserError, match=r"a\.npy was changed while in use"):
        split[:]


def test_a_carved_split_is_the_same_at_any_size(tmp_path):
    np.save(tmp_path / "images.npy", noise(100, (8, 8, 3)))
    native, small = (
        open_dataset(DataConfig(source=str(tmp_path / "images.npy"), size=size)).split("test") for size in (8, 4)
    )
    assert list(native.rows) == list(small.rows)


def test_new_images_are_scored_whole_at_the_runs_shape(run, tmp_path):
    images = noise(5, seed=9)
    np.save(tmp_path / "large.npy", images.repeat(2, 1).repeat(2, 2))
    score = it.evaluate(run, str(tmp_path / "large.npy"))
    assert (score.split, score.images, images.shape[1:]) == ("all", 5, SHAPE)
    assert score.bits_per_dim == pytest.approx(run.bits(images).mean())


@pytest.mark.parametrize("seed", range(20))
def test_a_small_set_holds_out_enough_to_tell(seed):
    sizes = {name: len(split) for name, split in carved(noise(50, seed=seed)).items()}
    assert min(sizes.values()) >= 5
    assert sizes["train"] >= 22


def test_what_is_held_out_stays_so_as_a_small_set_grows_and_a_large_set_takes_nothing_new():
    small, larger, large = (carved(noise(900)[:count]) for count in (100, 499, 900))
    assert all(small[name] < larger[name] for name in small)
    assert larger["train"] < large["train"]
    assert not larger["validation"] & large["test"]


def test_a_picture_is_the_same_however_it_is_stored(tmp_path):
    grey = noise(1, (5, 6, 1))[0]
    picture, rgb = Image.fromarray(grey[..., 0]), grey.repeat(3, 2)
    for mode in ("L", "LA", "RGB", "RGBA", "P"):
        picture.convert(mode).save(tmp_path / f"{mode}.png")
    Image.fromarray(grey[..., 0] * np.uint16(257)).save(tmp_path / "deep.png")
    opaque = np.asarray(picture.convert("RGBA"))
    for n, array in enumerate([grey[None], rgb / 255, rgb.transpose(2, 0, 1), opaque]):
        np.save(tmp_path / f"{n}.npy", array)
    hashes = [opened(path).split("all").hashes.item() for path in tmp_path.iterdir()]
    assert hashes == [Split.of(rgb[None]).hashes.item()] * 10


def places(count, height=40, width=64):
    """Pictures whose pixels hold their row, column and picture."""
    row, column = np.indices((height, width))
    return np.array([np.dstack([row, column, np.full_like(row, n)]) for n in range(count)], np.uint8)


@pytest.mark.parametrize(("count", "height", "width"), [(1, 40, 64), (11, 35, 8), (1, 200, 250)])
def test_few_pictures_each_give_regions_to_every_split(tmp_path, count, height, width):
    np.save(tmp_path / "a.npy", places(count, height, width))
    splits = opened(tmp_path / "a.npy", fit="patches", size=8).splits().values()
    covered = [np.unique(pixels(split).reshape(-1, 3), axis=0) for split in splits]
    assert [len(np.unique(own[:, 2])) for own in covered] == [count] * 3
    assert len(np.unique(np.concatenate(covered), axis=0)) == sum(map(len, covered))


@pytest.mark.slow
def test_one_picture_trains_and_only_its_unseen_regions_are_scored(config, tmp_path, capsys):
    write_pictures(tmp_path, ["one.png"], places(1))
    settings = {"data.source": tmp_path / "one.png", "data.fit": "patches", "data.size": 4, "data.width": 6}
    run = it.train(with_settings(config, settings), tmp_path / "run")
    assert "78 training patches from" in capsys.readouterr().err
    assert "on 13 patches of 1 picture (" in str(it.evaluate(run))
    write_pictures(tmp_path / "other", ["test/one.png"], places(1))
    assert it.evaluate(run, tmp_path / "other").split == "test, all trained on"
    whole, banded = (opened(tmp_path / name, fit="patches", size=4).first for name in ("other", "one.png"))
    assert banded.among(whole.marks).all()


@pytest.mark.slow
def test_classes_matter_only_where_labels_are_used(config, tmp_path, capsys):
    names = ["train/n01/images/1.png", "train/n02/images/1.png", "val/images/1.png", "test/images/1.png"]
    write_pictures(tmp_path / "tiny", names)
    config = with_settings(config, {"data.source": tmp_path / "tiny"})
    assert it.evaluate(it.train(config, tmp_path / "run")).images == 1
    said = capsys.readouterr().err
    assert "with 1 validation image and 1 test image.\nClasses, which this model is not given: 'n01', 'n02'." in said
    with pytest.raises(UserError, match=r"needs labels, .* validation split"):
        it.train(with_settings(config, {"model.conditioning": "class"}), tmp_path / "classes")


def test_a_folder_whose_name_is_not_utf8_is_scored_but_refused_for_training(run, config, tmp_path):
    write_pictures(folder := tmp_path / os.fsdecode(b"caf\xe9"), [f"{n}.png" for n in range(5)])
    assert it.evaluate(run, folder).data == str(tmp_path / "café")
    with pytest.raises(UserError, match=r"caf\\udce9.* is not UTF-8"):
        it.train(with_settings(config, {"data.source": folder}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_cache_that_cannot_be_locked_is_named_with_the_cure(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setenv("IMAGE_TRANSFORMER_CACHE", str(tmp_path))
    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.raises(UserError, match=f"{tmp_path}: .*No locks.*\nSet IMAGE_TRANSFORMER_CACHE"):
        cached("source", "stamp", "kind", print)


def test_the_built_in_digits_are_upright_and_labelled():
    digits = opened("builtin:digits").split("all")
    assert digits.classes == tuple("0123456789") and (np.bincount(digits.labels) == 500).all()
    ones = pixels(digits)[digits.labels == 1].mean(0)[..., 0]
    assert ones.shape == (28, 28) and ones[:, 14].mean() > 2 * ones[14].mean()
