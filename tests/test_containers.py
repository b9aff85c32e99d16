"""Data as it is handed out: IDX, zip and tar archives, WebDataset, StyleGAN's sets, Parquet, and arrays in parts."""

import gzip
import io
import json
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tiny import class_names, noise, opened, pixels, write_pictures

import image_transformer as it
from image_transformer.data import archives
from image_transformer.messages import UserError
from image_transformer.pictures import to_picture

IMAGES = noise(6)


def png(image):
    to_picture(image).save(file := io.BytesIO(), "png")
    return file.getvalue()


def pack(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" + ":gz" * (path.suffix == ".gz")) as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def write_parquet(path, images, labels, names=None):
    columns = {"img": [{"bytes": png(image), "path": None} for image in images], "fine_label": labels}
    features = {"img": {"_type": "Image"}, "fine_label": {"names": names, "_type": "ClassLabel"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    parquet.write_table(table, path, row_group_size=2)


def labelled(split):
    return {(name, image.tobytes()) for name, image in zip(class_names(split), pixels(split), strict=True)}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_read_as_its_folder_is(kind, tmp_path):
    names = ["train/café/a.png", "train/dog/b.png", "train/dog/deep/c.png", "val/images/d.png", "test/dog/e.png"]
    write_pictures(tmp_path / "folder/set", [*names, "__MACOSX/f.png"], IMAGES)
    expected = opened(tmp_path / "folder").given
    given = opened(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "folder")).given
    assert {name: labelled(own) for name, own in given.items()} == {
        name: labelled(own) for name, own in expected.items()
    }
    assert class_names(expected["train"]) == ["café", "dog", "dog"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_no_member_becomes_a_path(name, tmp_path):
    write_pictures(tmp_path, ["outside.png"], IMAGES[5:])
    files = {"../outside.png": png(IMAGES[0]), f"{tmp_path}/new.png": png(IMAGES[1])}
    before = {path: path.stat().st_mtime_ns for path in pack(tmp_path / "in" / name, files).parents[1].rglob("*")}
    assert {image.tobytes() for image in it.read_images(tmp_path / "in" / name, None)} == {
        x.tobytes() for x in IMAGES[:2]
    }
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_a_hard_link_is_its_file_and_a_symbolic_one_is_not_followed(tmp_path):
    write_pictures(tmp_path, ["outside.png"], IMAGES[5:])
    with tarfile.open(pack(tmp_path / "a.tar", {"a.png": png(IMAGES[0])}), "a") as archive:
        for name, kind, target in (("b.png", tarfile.LNKTYPE, "a.png"), ("c.png", tarfile.SYMTYPE, "outside.png")):
            (link := tarfile.TarInfo(name)).type, link.linkname = kind, target
            archive.addfile(link)
    np.testing.assert_array_equal(pixels(opened(tmp_path / "a.tar").first), IMAGES[[0, 0]])


def test_webdataset_shards_have_their_labels_and_splits(tmp_path):
    shards = {"set-train-000009.tar": {0: 10, 1: 2}, "set-train-000010.tar": {2: 2, 3: 7}, "set-val-000000.tar": {4: 7}}
    for name, labels in shards.items():
        files = {f"x/{n}.input.png": png(IMAGES[n]) for n in labels}
        pack(tmp_path / name, files | {f"x/{n}.cls": b"%d\n" % label for n, label in labels.items()})
    given = opened(tmp_path).given
    np.testing.assert_array_equal(pixels(given["train"]), IMAGES[:4])
    assert (class_names(given["train"]), given["train"].classes) == (["10", "2", "2", "7"], ("2", "7", "10"))
    assert class_names(given["validation"]) == ["7"]


@pytest.mark.parametrize("packed", [True, False])
def test_stylegans_labels_take_the_place_of_its_folders(packed, tmp_path):
    names = ["00000/img00000000.png", "00000/img00000001.png", "00001/img00001000.png"]
    for labels, expected in (([3, 1, 3], ["3", "1", "3"]), ([1, 3, 3], ["1", "3", "3"]), (None, [None] * 3)):
        table = json.dumps({"labels": labels and list(zip(names, labels, strict=True))}).encode()
        if not (tmp_path / "set").exists():
            write_pictures(tmp_path / "set", names, IMAGES[:3])
        (tmp_path / "set/dataset.json").write_bytes(table)
        source = shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set") if packed else tmp_path / "set"
        assert class_names(opened(source).first) == expected
    (tmp_path / "set/dataset.json").write_bytes(table[:-1])
    with pytest.raises(UserError, match=r"dataset\.json is not JSON"):
        opened(tmp_path / "set")


def test_idx_files_alone_or_in_a_folder(tmp_path):
    greys, folder = IMAGES[..., 0], tmp_path / "MNIST/raw"
    folder.mkdir(parents=True)
    arrays = {"train-images-idx3": greys[:4], "train-labels-idx1": np.array([5, 0, 5, 9])}
    for name, array in (arrays | {"t10k-images-idx3": greys[4:], "t10k-labels-idx1": np.array([9, 0])}).items():
        (folder / f"{name}-ubyte.gz").write_bytes(gzip.compress(idx(array)))
    (folder / "train-images-idx3-ubyte").write_bytes(idx(greys[:4]))
    given = opened(tmp_path).given
    np.testing.assert_array_equal([*pixels(given["train"]), *pixels(given["test"])], greys[..., None])
    assert (class_names(given["train"]), class_names(given["test"])) == (["5", "0", "5", "9"], ["9", "0"])
    assert labelled(opened(folder / "t10k-images-idx3-ubyte.gz").given["all"]) == labelled(given["test"])


def test_parquet_as_the_hub_lays_it_out(tmp_path):
    names = ["zebra", "ant"]
    write_parquet(tmp_path / "plain_text/train-00000-of-00002-0123456789abcdef.parquet", IMAGES[:3], [1, 0, 1], names)
    write_parquet(tmp_path / "plain_text/train-00001-of-00002-fedcba9876543210.parquet", IMAGES[3:5], [0, 0], names)
    write_parquet(tmp_path / "plain_text/test-00000-of-00001.parquet", IMAGES[5:], [-1], names)
    given = opened(tmp_path).given
    np.testing.assert_array_equal([*pixels(given["train"]), *pixels(given["test"])], IMAGES)
    assert (given["train"].classes, given["train"].labels.tolist()) == (("zebra", "ant"), [1, 0, 1, 0, 0])
    assert class_names(given["test"]) == [None]
    write_parquet(tmp_path / "other/train-00000-of-00001.parquet", IMAGES[:1], [0], names)
    with pytest.raises(UserError, match="may be of different data sets"):
        opened(tmp_path)


@pytest.mark.parametrize("folders", [("", ""), ("Imagenet32_train_npz", "Imagenet32_val_npz"), ("train_npz", "")])
def test_small_imagenet_in_parts_of_flat_planes(folders, tmp_path):
    images = noise(6, (4, 4, 3))
    rows = np.hstack([images[..., channel].reshape(6, -1) for channel in range(3)])
    parts = [(0, "train_data_batch_2", 0), (0, "train_data_batch_10", 2), (1, "val_data", 4)]
    for folder, name, start in parts:
        (tmp_path / folders[folder]).mkdir(exist_ok=True)
        np.savez(
            tmp_path / folders[folder] / name, data=rows[start : start + 2], labels=[1000, 1 + start], mean=rows[0]
        )
    given = opened(tmp_path).given
    np.testing.assert_array_equal([*pixels(given["train"]), *pixels(given["validation"])], images)
    assert class_names(given["train"]) == ["1000", "1", "1000", "3"]
    as_published = opened(tmp_path, test_split="validation").given
    assert (list(as_published), labelled(as_published["test"])) == (["train", "test"], labelled(given["validation"]))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.parquet", "a-images-idx3-ubyte", "a-idx3-ubyte.gz"])
def test_a_file_that_is_cut_short_is_named(name, tmp_path):
    path = tmp_path / name
    if "idx" in name:
        path.write_bytes((gzip.compress if name.endswith("gz") else bytes)(idx(IMAGES[..., 0])))
    elif name.endswith("parquet"):
        write_parquet(path, IMAGES, [0] * 6, ["ant"])
    else:
        pack(path, {f"{n}.png": png(image) for n, image in enumerate(IMAGES)})
    whole = path.read_bytes()
    assert len(opened(path).first) == 6
    for length in (0, 3, 2048 if name == "a.tar" else len(whole) - 5, len(whole) // 2):  # a tar also between two files
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=name):
            opened(path)


def test_a_damaged_member_is_named(tmp_path):
    with pytest.raises(UserError, match=r"a\.zip/cats/b\.png"):
        opened(pack(tmp_path / "a.zip", {"cats/a.png": png(IMAGES[0]), "cats/b.png": png(IMAGES[1])[:60]}))
    with pytest.raises(UserError, match=r"a\.tar/0\.cls must hold"):
        opened(pack(tmp_path / "a.tar", {"0.png": png(IMAGES[0]), "0.cls": b"cat"}))


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a-idx3-ubyte.gz"])
def test_what_expands_past_the_limit_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "LEAST_LIMIT", 2**20)
    if "idx" in name:
        (tmp_path / name).write_bytes(gzip.compress(idx(np.zeros((2, 1024, 1024)))))
    else:
        pack(tmp_path / name, {"a.png": png(IMAGES[0]), "zeros": bytes(2**21)})
    with pytest.raises(UserError, match="expands past"):
        opened(tmp_path / name)


def test_held_out_images_are_not_trained_on_wherever_their_split_is_named(tmp_path):
    pack(tmp_path / "a/images_1.zip", {"train/0.png": png(IMAGES[0])})
    pack(tmp_path / "a/images_2.zip", {"test/1.png": png(IMAGES[1])})
    given = opened(tmp_path / "a").given
    np.testing.assert_array_equal([pixels(given["train"]), pixels(given["test"])], IMAGES[:2, None])
    pack(tmp_path / "b/train.zip", {"test/1.png": png(IMAGES[1])})
    with pytest.raises(UserError, match="holds a test one"):
        opened(tmp_path / "b")
    write_pictures(tmp_path / "c", ["cat/train/0.png", "cat/test/1.png", "dog/train/2.png"])
    (tmp_path / "c/dataset.json").write_text('{"labels": null}')
    with pytest.raises(UserError, match="looks like held-out data"):
        opened(tmp_path / "c")


def test_a_preview_hides_no_shards_and_a_missing_shard_is_noticed(tmp_path):
    write_pictures(tmp_path, ["teaser.png"])
    for number in (0, 2):
        write_parquet(tmp_path / f"data/train-0000{number}-of-00003.parquet", IMAGES[number:][:1], [0], ["ant"])
    with pytest.raises(UserError, match="missing or doubled"):
        opened(tmp_path)
    write_parquet(tmp_path / "data/train-00001-of-00003.parquet", IMAGES[1:2], [0], ["ant"])
    np.testing.assert_array_equal(pixels(opened(tmp_path).given["train"]), IMAGES[:3])


def test_a_tar_is_decoded_once(tmp_path, monkeypatch):
    opened(path := pack(tmp_path / "a.tar", {"a/0.png": png(IMAGES[0]), "b/1.png": png(IMAGES[1])}))
    monkeypatch.delattr("image_transformer.data.image_files.decode")
    assert class_names(opened(path).first) == ["a", "b"]


def test_a_tars_header_is_judged_before_what_it_announces_is_read(tmp_path):
    (header := tarfile.TarInfo("notes")).size, header.type = 2**32, tarfile.XHDTYPE
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(header.tobuf(tarfile.USTAR_FORMAT)))
    with pytest.raises(UserError, match="expands past"):
        opened(tmp_path / "a.tar.gz")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_is_read_through_its_index_as_zipfile_reads_it(method, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", method) as archive:
        for number, name in enumerate(["b/é.png", "a\\1.png", "c/2.png"]):
            with archive.open(name, "w", force_zip64=bool(number)) as member:
                member.write(png(IMAGES[number]))
    path.write_bytes(b"#!/bin/sh\n" + path.read_bytes())  # as in one that unpacks itself
    assert labelled(opened(path).first) == {(name, x.tobytes()) for name, x in zip("bac", IMAGES, strict=False)}


def test_a_zips_checksums_are_checked(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.pgm", b"P5 2 2 255\nabcd")
    path.write_bytes(path.read_bytes().replace(b"abcd", b"abce"))
    with pytest.raises(UserError, match=r"a\.zip/a\.pgm is damaged.*CRC"):
        opened(path)


def test_a_shard_of_one_class_has_the_wrapper_of_the_others(tmp_path):
    pack(tmp_path / "flowers-001.zip", {"flowers/daisy/0.png": png(IMAGES[0]), "flowers/rose/1.png": png(IMAGES[1])})
    pack(tmp_path / "flowers-002.zip", {"flowers/rose/2.png": png(IMAGES[2])})
    assert class_names(opened(tmp_path).first) == ["daisy", "rose", "rose"]


def test_a_zips_symbolic_link_is_passed_over(tmp_path):
    with zipfile.ZipFile(pack(tmp_path / "a.zip", {"a.png": png(IMAGES[0])}), "a") as archive:
        (link := zipfile.ZipInfo("b.png")).external_attr = 0o120777 << 16
        archive.writestr(link, "a.png")
    assert len(opened(tmp_path / "a.zip").first) == 1


def test_an_archive_beside_a_train_folder_is_named_as_left_out(tmp_path, capsys):
    write_pictures(tmp_path, [f"train/{n}.png" for n in range(12)])
    pack(tmp_path / "test.zip", {"a.png": png(IMAGES[0])})
    opened(tmp_path)
    assert "left out: 'test.zip'" in capsys.readouterr().err
