"""Folders and the image files in them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from tiny import class_names, noise, opened, pixels, write_pictures

from image_transformer import UserError, read_images
from image_transformer.data.fitting import area_resize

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


@pytest.mark.parametrize(("height", "width"), [(3, 4), (5, 5), (9, 14), (1, 1)])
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


def test_train_may_be_a_class(tmp_path):
    write_pictures(tmp_path, ["tractor/1.png", "train/1.png"])
    assert class_names(opened(tmp_path).given["all"]) == ["tractor", "train"]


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
        (["train/cat/a.png", "train/dog/a.png", "test/cat/a.png"], "only one has images of 'dog'"),
        (["unzipped/train/a.png", "unzipped/test/a.png"], "would be trained on"),
        (["cat/training/a.png", "cat/Val/a.png"], "would be trained on"),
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
