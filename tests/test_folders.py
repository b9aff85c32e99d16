"""Folders and the image files in them."""

import os
import struct
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin
from tiny import ROOT, class_names, noise, opened, pixels, write_pictures

from image_transformer import UserError, read_images
from image_transformer.data.preparing import area_resize

RGB = noise(1, (6, 6, 3))[0]


def png(path, size, depth, colour_type, rows, **chunks):
    """Pillow cannot write every kind of PNG."""
    header = struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    bodies = [name.encode() + content for name, content in chunks.items()]
    framed = (struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("name", ["a.png", "a b é.PNG", "a.webp", "a.bmp", "a.tiff", "a.gif"])
def test_lossless_formats_give_the_same_pixels(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name, lossless=True)
    np.testing.assert_array_equal(read_images(tmp_path / name, 6), [RGB])


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, np.rot90(RGB[:4], 2)), (6, np.rot90(RGB[:4]))])
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(pixels(opened(tmp_path).given["all"]), [RGB[:4]])


@pytest.mark.parametrize(
    ("picture", "name", "shown"),
    [
        (Image.new("1", (2, 2), 1), "a.png", 255),
        (Image.new("L", (2, 2), 90), "a.JPG", 90),
        (Image.new("I;16", (2, 2), 90 * 257), "a.png", 90),
        (Image.new("I;16B", (2, 2), 90 * 257), "a.tif", 90),
        (Image.new("F", (2, 2), 0.2), "a.tif", 51),
        (Image.new("LA", (2, 2), (0, 51)), "a.png", 204),
        (Image.new("RGBA", (2, 2), (255, 0, 100, 0)), "a.png", 255),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 0)), "a.gif", 255),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "a.jpg", (0, 255, 255)),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
def test_every_mode_gives_what_a_viewer_shows(tmp_path, picture, name, shown):
    picture.save(tmp_path / name)
    np.testing.assert_array_equal(read_images([tmp_path / name], 2), np.broadcast_to(shown, (1, 2, 2, 3)))


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [(4, 0, b"\x35", b"\0\3"), (16, 0, b"\1\2UU", b"\1\2"), (16, 2, b"\1\2" * 3 + b"UU" * 3, b"\1\2" * 3)],
)
def test_a_transparent_colour_is_white_at_any_depth(tmp_path, depth, colour_type, row, key):
    path = png(tmp_path / "a.png", (2, 1), depth, colour_type, [row], tRNS=key)
    assert read_images(path, (1, 2), channels=1).ravel().tolist() == [255, 85]


@pytest.mark.parametrize(("height", "width"), [(3, 4), (5, 5), (9, 14), (1, 1), (4, 301)])
def test_area_resize_is_the_mean_of_the_covered_area(height, width):
    image = noise(1, (6, 8, 3))[0]
    fine = image.repeat(height, 0).repeat(width, 1).reshape(height, 6, width, 8, 3)
    np.testing.assert_array_equal(area_resize(image, height, width), np.floor(fine.mean((1, 3)) + 0.5))


def test_mixed_sizes_are_cropped_in_the_centre(tmp_path):
    square = noise(1, (32, 32, 3))[0]
    wide = np.pad(square.repeat(2, 0).repeat(2, 1), ((0, 0), (9, 9), (0, 0)))
    write_pictures(tmp_path, ["a.png", "b.png", "c.png"], [wide, np.pad(square, ((5, 5), (0, 0), (0, 0))), square])
    np.testing.assert_array_equal(pixels(opened(tmp_path).given["all"]), [square] * 3)


def test_small_images_of_one_shape_keep_it(tmp_path):
    images = write_pictures(tmp_path, ["a.png", "b.png"], noise(2, (28, 20, 1)))
    np.testing.assert_array_equal(pixels(opened(tmp_path).given["all"]), images)


def test_patches_are_native_and_a_picture_is_never_in_two_splits(tmp_path):
    row, column = np.indices((20, 30))
    pictures = [np.dstack([row, column, np.full_like(row, n)]).astype(np.uint8) for n in range(5)]
    write_pictures(tmp_path, [f"{n}.png" for n in range(5)], pictures)
    splits = [pixels(split) for split in opened(tmp_path, fit="patches", size=8).splits().values()]
    assert sum(map(len, splits)) == 5 * (20 * 30 // 64)
    assert sorted(number for split in splits for number in np.unique(split[..., 2])) == [0, 1, 2, 3, 4]
    for patch in np.concatenate(splits):
        top, left, number = patch[0, 0]
        np.testing.assert_array_equal(patch, pictures[number][top : top + 8, left : left + 8])
    with pytest.raises(UserError, match=r"0\.png is 30 x 20, smaller than a patch"):
        opened(tmp_path, fit="patches", size=21)


@pytest.mark.parametrize("validation", ["val", "Valid", "VALIDATION"])
def test_splits_and_classes_are_found_among_clutter(tmp_path, validation):
    names = [
        "Train/cafe\u0301/deep/1.png",
        "Train/train/1.png",
        f"{validation}/café/1.png",
        f"{validation}/train/1.png",
    ]
    images = write_pictures(tmp_path, names)
    for junk in (".DS_Store", "train/._1.png", "train/Thumbs.db", "__MACOSX/a.png", ".hidden/a.png", "notes/a.txt"):
        for folder in (tmp_path, tmp_path / "Train"):
            path = folder / junk if folder != tmp_path else folder / junk.removeprefix("train/")
            path.parent.mkdir(exist_ok=True)
            path.write_text("junk")
    np.savez(tmp_path / "test.npz", image=noise(3))
    given = opened(tmp_path).given
    assert class_names(given["train"]) == class_names(given["validation"]) == ["café", "train"]
    np.testing.assert_array_equal([*pixels(given["train"]), *pixels(given["validation"])], images)
    assert len(given["test"]) == 3


@pytest.mark.parametrize(
    "layout",
    [
        "training_set - test_set",
        "Train~Data Validation~Data Test~Data",
        "seg_train/seg_train - seg_test/seg_test",
        "train2017 val2014 test-images",
        "TrainSet valset testing2",
        "train dev eval",
        "train eval test",
        "train - hold-out",
        "DIV2K_train_HR DIV2K_valid_HR -",
        "unzipped/pets/train - unzipped/pets/test",
        "train/images - test_public",
    ],
)
def test_names_that_plainly_mean_splits_are_splits(tmp_path, layout):
    named = zip(("train", "validation", "test"), layout.split(), strict=True)
    folders = {split: name.replace("~", " ") for split, name in named if name != "-"}
    images = write_pictures(tmp_path, [f"{name}/{kind}/1.png" for name in folders.values() for kind in ("cat", "dog")])
    given = opened(tmp_path).given
    assert {split: class_names(part) for split, part in given.items()} == {split: ["cat", "dog"] for split in folders}
    np.testing.assert_array_equal(np.concatenate([pixels(part) for part in given.values()]), images)


@pytest.mark.parametrize("wrapper", ["", "unzipped/"])
@pytest.mark.parametrize(
    "folders",
    [
        "tractor train",
        "bullet_train lake test_tube",
        "bullet_train contest test_tube train trainer valley",
        "bus_photos train_photos",
        "road runway test_track train_track",
        "cat dev dog train",
        "bus/red cat/tabby train/steam",
        "bus/images train/images",
    ],
)
def test_real_classes_stay_classes(tmp_path, wrapper, folders):
    write_pictures(tmp_path, [f"{wrapper}{name}/1.png" for name in folders.split()])
    assert class_names(opened(tmp_path).given["all"]) == [name.split("/")[0] for name in folders.split()]


def test_a_class_name_may_hold_any_bytes(tmp_path):
    write_pictures(tmp_path, [os.fsdecode(b"caf\xe9/\xe9.png"), "two\nlines/1.png"])
    assert class_names(opened(tmp_path).given["all"]) == ["café", "two\nlines"]


def test_many_files_are_decoded_in_parallel_and_in_order(tmp_path):
    images = write_pictures(tmp_path, [f"{n:04}.png" for n in range(2001)], noise(2001, (2, 2, 3)))
    np.testing.assert_array_equal(pixels(opened(tmp_path).given["all"]), images)
    (tmp_path / "1500.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"1500\.png"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["bad.png", "bad.jpg", "bad.webp", "bad.gif"])
def test_a_damaged_image_is_named(tmp_path, name):
    write_pictures(tmp_path, ["good.png", name], noise(2, (64, 64, 3)))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-400])
    with pytest.raises(UserError, match=f"Cannot read the image .*{name}"):
        opened(tmp_path)


def test_an_oversized_image_is_refused_by_its_header(tmp_path):
    png(tmp_path / "huge.png", (40_000, 30_000), 8, 2, [])
    with pytest.raises(UserError, match=r"huge\.png is 40,000 x 30,000, over the limit"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "holds no PNG"),
        (["train/a.png", "test/.a.png"], "test holds no PNG"),
        (["cat/training/a.png", "cat/Val/a.png", "dog/training/a.png"], "would be trained on"),
        (["cat/cat_train/a.png", "cat/cat_test/a.png", "dog/a.png"], "put the splits above the classes"),
        (["train/cat/a.png", "train/cat/test_set/a.png"], "would be trained on"),
        (["trainA/a.png", "trainB/a.png", "testA/a.png", "testB/a.png"], "are the .* split. Keep one"),
        (["train2014/a.png", "train2017/a.png"], "are the train split"),
        (["train/a.png", "val/a.png", "valid/a.png"], "are the validation split"),
    ],
)
def test_a_bad_layout_is_explained(tmp_path, names, message):
    write_pictures(tmp_path, names)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_read_images_keeps_the_order_given(tmp_path):
    images = write_pictures(tmp_path, ["b.png", "a.png", "more/c.png"], noise(3, (4, 4, 3)))
    np.save(tmp_path / "d.npy", images[:1])
    paths = [tmp_path / name for name in ("b.png", "a.png", "more", "d.npy")]
    np.testing.assert_array_equal(read_images(paths, size=4), images[[0, 1, 2, 0]])
    with pytest.raises(UserError, match=r"no data at .*missing\.png"):
        read_images([tmp_path / "missing.png"])


def test_read_images_says_once_what_it_resized(tmp_path, capsys):
    write_pictures(tmp_path, ["cat.png"], noise(1, (40, 60, 3)))
    read_images(tmp_path / "cat.png", (40, 60))
    assert not capsys.readouterr().err
    read_images(tmp_path / "cat.png")
    note = f"{tmp_path / 'cat.png'} is 60 x 40, so it is cropped in the centre and resized to 32 x 32.\n"
    assert capsys.readouterr().err == note


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("in_xmp", [False, True])
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation, in_xmp):
    exif = Image.Exif()
    exif[0x0112] = orientation
    note = {"xmp": b'tiff:Orientation="%d"' % orientation} if in_xmp else {"exif": exif}
    Image.fromarray(RGB[:4]).save(tmp_path / "a.webp", lossless=True, **note)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.webp"))
    np.testing.assert_array_equal(pixels(opened(tmp_path).given["all"]), [expected])


def long_text():
    (chunks := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 2**21, zip=True)
    return chunks


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "suffix", "extra"),
    [
        *(("RGB", suffix, {"exif": b"Exif\0\0made by an app"}) for suffix in ("png", "jpg", "webp")),
        ("RGB", "jpg", {"exif": b"Exif\0\0II*\0\x08\0\0\0\x09\0cut"}),
        ("RGB", "jpg", {"extra": b"\xff\xe2\0\x0eICC_PROFILE\0"}),
        ("RGB", "png", {"pnginfo": long_text()}),
        ("RGB", "png", {"icc_profile": bytes(2**21)}),
        ("CMYK", "jpg", {"icc_profile": b"no profile"}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else None,
)
def test_a_fault_in_a_part_that_is_not_needed_changes_nothing(tmp_path, mode, suffix, extra):
    for name, options in (("plain", {}), ("faulty", extra)):
        Image.fromarray(RGB).convert(mode).save(tmp_path / f"{name}.{suffix}", **options)
    np.testing.assert_array_equal(*pixels(opened(tmp_path).given["all"]))


def test_a_checksum_counts_only_where_it_is_of_the_pixels(tmp_path):
    sound = png(tmp_path / "a.png", (2, 1), 8, 0, [b"AB"], tEXt=b"by\0me").read_bytes()
    (tmp_path / "a.png").write_bytes(sound.replace(b"by\0me", b"by\0us"))
    assert read_images(tmp_path / "a.png", (1, 2), channels=1).tobytes() == b"AB"
    (tmp_path / "a.png").write_bytes(sound[:-16] + bytes(4) + sound[-12:])
    with pytest.raises(UserError, match="checksum"):
        read_images(tmp_path / "a.png")


def test_other_warnings_of_pillow_are_shown(tmp_path):
    png(tmp_path / "a.png", (2, 1), 8, 0, [b"AB"], acTL=bytes(8))
    with pytest.warns(UserWarning, match="Invalid APNG"):
        read_images(tmp_path / "a.png")


def test_heic_photos_are_read_upright_also_by_workers(tmp_path, monkeypatch):
    """The file stores 64 x 32 pixels, red on the left and blue on the right, to be turned clockwise."""
    photo = (ROOT / "tests/pictures/sideways.heic").read_bytes()
    (tmp_path / "IMG_1.HEIC").write_bytes(photo)
    padding = (2**23).to_bytes(4) + b"free" + bytes(2**23 - 8)  # which makes the folder large enough for workers
    (tmp_path / "renamed.jpg").write_bytes(photo + padding)
    images = pixels(opened(tmp_path).given["all"])
    assert images.shape == (2, 64, 32, 3)
    np.testing.assert_allclose(images[:, [0, -1], 0], [[[255, 0, 0], [0, 0, 255]]] * 2, atol=8)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        read_images(tmp_path / "IMG_1.HEIC")


def save_deep(folder, form, images):
    folder.parent.mkdir(exist_ok=True)
    if form == "npy":
        return np.save(folder, images)
    folder.mkdir()
    for n, image in enumerate(images):
        if form == "png":
            rows = [row.astype(">u2").tobytes() for row in image]
            png(folder / f"{n}.png", image.shape[1::-1], 16, image.shape[2] - 1, rows)
        else:
            tifffile.imwrite(folder / f"{n}.tif", image.squeeze(), compression="zlib" if form == "zipped tif" else None)


@pytest.mark.parametrize("form", ["npy", "png", "tif", "zipped tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
def test_black_and_white_are_judged_over_the_whole_set(tmp_path, form, channels, white):
    images = noise(4, (5, 6, channels)) // np.array([1, 20, 20, 20], np.uint8)[:, None, None, None]
    stored = (images * (white / 255)).round().astype(np.uint16)
    save_deep(tmp_path / "train", form, stored[:2])
    save_deep(tmp_path / "test", form, stored[2:])
    np.testing.assert_array_equal(np.concatenate([pixels(part) for part in opened(tmp_path).given.values()]), images)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, "files"])
def test_zeros_and_ones_are_black_and_white_whatever_the_type(tmp_path, dtype):
    ones = noise(3, (5, 6, 1)) // 128
    if dtype == "files":
        write_pictures(tmp_path / "train", ["1.png", "2.png", "3.png"], ones)
    else:
        np.savez(tmp_path / "train.npz", imgs=ones.astype(dtype))
    np.testing.assert_array_equal(pixels(opened(tmp_path).given["train"]), 255 * ones)


def test_one_very_dark_picture_among_others_stays_dark(tmp_path):
    images = write_pictures(tmp_path, ["train/1.png", "train/2.png", "test/1.png"], [RGB // 128, RGB, RGB // 128])
    np.testing.assert_array_equal(read_images(tmp_path, 6), images)


@pytest.mark.parametrize(
    "folders",
    [
        ["train_augmented/cats", "train_augmented/dogs", "test_clean/cats", "notes"],
        ["train", "test_real"],
        ["cars_train", "cars_test", "cars_extra", "previews"],
    ],
    ids=str,
)
def test_folders_that_may_be_splits_or_classes_are_refused(tmp_path, folders):
    write_pictures(tmp_path, [f"{folder}/a.png" for folder in folders])
    with pytest.raises(UserError, match="may be splits or classes"):
        opened(tmp_path)


def test_classes_named_like_a_split_or_a_filler_stay_classes(tmp_path):
    write_pictures(tmp_path, [f"{name}/a.png" for name in ("a/cat", "a/dog", "a/Test 1")])
    assert opened(tmp_path / "a").classes == ("Test 1", "cat", "dog")
    write_pictures(tmp_path, [f"{name}/a.png" for name in ("b/train/new", "b/train/old", "b/test/new")])
    assert class_names(opened(tmp_path / "b").given["test"]) == ["new"]
