""".npy and .npz files, and the CIFAR-10 binary release."""

import tarfile
from contextlib import nullcontext

import numpy as np
import pytest
from tiny import class_names, noise, opened, pixels

from image_transformer import UserError
from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig

IMAGES = noise(6, (5, 7, 3))


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [
        IMAGES,
        np.asfortranarray(IMAGES),
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES.astype(">i8"),
        IMAGES.astype(np.uint16) * 257,
        IMAGES.astype(np.float32),
        (IMAGES / 255).astype(np.float16),
        IMAGES / 127.5 - 1,
        np.pad(IMAGES, ((0, 0),) * 3 + ((0, 1),), constant_values=255),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_every_layout_and_plain_range_gives_the_same_images(tmp_path, save, stored):
    save(tmp_path / "images", stored)
    np.testing.assert_array_equal(pixels(opened(next(tmp_path.iterdir())).given["all"]), IMAGES)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_grey_arrays_are_mapped_where_they_lie(tmp_path, save):
    save(tmp_path / "images", IMAGES[..., 0])
    path = next(tmp_path.iterdir())
    images = opened(path).given["all"].images
    np.testing.assert_array_equal(images, IMAGES[..., :1])
    while not isinstance(images, np.memmap):
        images = images.base
    assert images.filename == path


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ({"label": [1, 0, 1], "label_names": ["ant", "bee"]}, ["bee", "ant", "bee"]),
        ({"labels": ["bee", "ant", "bee"]}, ["bee", "ant", "bee"]),
        ({"labels": ["é".encode(), b"a", b"a"]}, ["é", "a", "a"]),
        ({"labels": ["é".encode("latin-1"), b"a", b"a"]}, ["é", "a", "a"]),
        ({"y": [[10], [2], [-1]]}, ["10", "2", None]),
        ({"Y": np.eye(3)[[2, 0, 1]]}, ["2", "0", "1"]),
        ({"target": [0.5, 1.2, 3]}, [None] * 3),
    ],
)
def test_labels_in_their_usual_forms(tmp_path, labels, names):
    np.savez(tmp_path / "a.npz", X=IMAGES[:3], **labels)
    assert class_names(opened(tmp_path / "a.npz").given["all"]) == names


@pytest.mark.parametrize("in_one_file", [True, False])
@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train val_images val_labels",
        "trainX trainY valX valY",
        "xtrain ytrain xvalid yvalid",
        "train_set_x train_set_y dev_set_x dev_set_y",
        "train2017 train2017_labels val2017 val2017_labels",
    ],
)
def test_keys_and_files_may_name_splits(tmp_path, keys, in_one_file):
    images = IMAGES[..., :1]  # three grey images of a split are not one picture's channels
    arrays = dict(zip(keys.split(), [images[:3, ..., 0], [0, 1, 3], images[3:, ..., 0], [3, 1, 0]], strict=True))
    np.savez(tmp_path / "a.npz", **arrays)
    (tmp_path / "apart").mkdir()
    for key, array in arrays.items():
        np.save(tmp_path / "apart" / key, array)
    given = opened(tmp_path / ("a.npz" if in_one_file else "apart")).given
    np.testing.assert_array_equal(pixels(given["train"]), images[:3])
    assert class_names(given["validation"]) == ["3", "1", "0"]


def test_three_planes_are_one_picture_unless_each_has_a_label(tmp_path):
    planes = IMAGES[0].transpose(2, 0, 1)
    np.save(tmp_path / "rgb.npy", planes)
    np.save(tmp_path / "rgba.npy", np.pad(planes, ((0, 1), (0, 0), (0, 0)), constant_values=255))
    np.savez(tmp_path / "grey.npz", image=planes, label=[0, 1, 2])
    for name in ("rgb.npy", "rgba.npy"):
        np.testing.assert_array_equal(pixels(opened(tmp_path / name).given["all"]), IMAGES[:1])
    np.testing.assert_array_equal(pixels(opened(tmp_path / "grey.npz").given["all"]), planes[..., None])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": IMAGES / 64 - 2}, r"float64 from -2 to 1\.98"),
        ({"image": IMAGES / 255 - 0.5}, r"from -0\.5 to 0\.5"),
        ({"image": IMAGES.astype(int) // 16}, "from 0 to 15"),
        ({"image": IMAGES * np.nan}, "nan"),
        ({"image": IMAGES.astype(np.uint16) + 100}, "from 100 to 355"),
        ({"image": IMAGES, "test_idx": [0, 1]}, "tells its splits apart by 'test_idx'"),
        ({"image": IMAGES.astype(object)}, "never unpickled"),
        ({"image": IMAGES, "label": np.array([None] * 6)}, "not objects"),
        ({"image": IMAGES.reshape(6, -1)}, r"shape \[6, 105\]"),
        ({"image": IMAGES[:0]}, "no images"),
        ({"first": IMAGES, "second": IMAGES}, "'first', 'second'"),
        ({"image": IMAGES, "label": [0, 1]}, "6 images, but labels"),
        ({"image": IMAGES, "label": range(6), "classes": ["a", "b"]}, "label 5, but only 2"),
    ],
)
def test_unclear_arrays_are_refused_with_what_was_found(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_byte_in_an_archive_is_noticed(tmp_path, save):
    save(tmp_path / "a.npz", image=IMAGES)
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[500] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(UserError, match=r"Cannot read .*a\.npz"):
        opened(tmp_path / "a.npz")


def pack(folder, path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


def test_the_cifar_binary_release_packed_or_unpacked(tmp_path):
    folder, images = tmp_path / "cifar-10-batches-bin", noise(6, (32, 32, 3))
    folder.mkdir()
    (folder / "batches.meta.txt").write_bytes(b"cat\r\ndog\r\n\r\n")
    for n, name in enumerate([*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]):
        (folder / name).write_bytes(bytes([n % 2]) + images[n].transpose(2, 0, 1).tobytes())
    for path in (folder, tmp_path, pack(folder, tmp_path / "cifar-10-binary.tar.gz")):
        given = opened(path).given
        np.testing.assert_array_equal([*pixels(given["train"]), *pixels(given["test"])], images)
        assert class_names(given["train"]) == ["cat", "dog", "cat", "dog", "cat"]

    (folder / "data_batch_2.bin").write_bytes(b"short")
    with pytest.raises(UserError, match=r"data_batch_2\.bin .* cut short"):
        opened(folder)
    (folder / "data_batch_2.bin").unlink()
    with pytest.raises(UserError, match=r"lacks data_batch_2\.bin"):
        opened(folder)


def test_the_python_release_points_to_the_binary_one(tmp_path):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    (folder / "data_batch_1").write_bytes(b"never read")
    for path in (folder, tmp_path, folder / "data_batch_1", pack(folder, tmp_path / "renamed.tgz")):
        with pytest.raises(UserError, match=r"cifar-10-binary\.tar\.gz"):
            opened(path)


def test_the_key_that_names_images_wins(tmp_path):
    arrays = {"images": noise(4), "raw": noise(4, (8, 8, 3)), "files": np.array(list("abcd"))}
    np.savez(tmp_path / "a.npz", **{f"{split}_{key}": x for split in ("train", "test") for key, x in arrays.items()})
    np.testing.assert_array_equal(pixels(opened(tmp_path / "a.npz").given["test"]), noise(4))


@pytest.mark.parametrize(
    ("key", "array", "refused"),
    [
        ("role", np.array(["train", "train", "test", "test"]), True),
        ("is_test", np.arange(4) > 2, True),
        ("train_mean", np.ones(3), False),
        ("valid_mask", np.ones((4, 4, 6), bool), False),
    ],
)
def test_a_column_of_splits_is_known_by_its_content(tmp_path, key, array, refused):
    np.savez(tmp_path / "a.npz", images=noise(4), **{key: array})
    with pytest.raises(UserError, match="tells its splits apart") if refused else nullcontext():
        assert len(opened(tmp_path / "a.npz").first) == 4


def test_a_run_knows_its_deep_pictures_in_any_company(tmp_path):
    deep = np.random.default_rng(0).integers(0, 4096, (6, 4, 4, 1), np.uint16)
    deep[0] *= 16
    np.save(tmp_path / "all.npy", deep)
    np.save(tmp_path / "dark.npy", np.concatenate([deep[1:], deep[1:2, ::-1]]))
    dark = open_dataset(DataConfig(source=str(tmp_path / "dark.npy")), relit=True).first
    assert dark.among(opened(tmp_path / "all.npy").first.marks).tolist() == [True] * 5 + [False]


def test_splits_of_floats_keep_their_own_scales(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=noise(9) / 255, x_test=noise(9) / 127.5 - 1)
    for split in opened(tmp_path / "a.npz").given.values():
        np.testing.assert_array_equal(pixels(split), noise(9))
