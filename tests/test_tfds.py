"""Real TFDS builders, fed from memory or from a loopback server, without TensorFlow."""

import io
import json
import socket
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorboardX.record_writer import RecordWriter
from tiny import class_names, noise, opened, pixels, write_pictures

import image_transformer as it
from image_transformer import UserError
from image_transformer.data import tfds as reader
from image_transformer.data.preparing import area_resize
from image_transformer.pictures import to_picture
from image_transformer.settings import replace

IMAGES = noise(10)


class LoopbackPets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="small"), tfds.core.BuilderConfig(name="other"))
    code_path = tfds.core.Path(__file__)
    pkg_dir_path = code_path.parent
    url = None

    def _info(self):
        features = {"photo": {"front": tfds.features.Image()}, "kind": tfds.features.ClassLabel(names=["dog", "cat"])}
        return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features), disable_shuffling=True)

    def _split_generators(self, manager):
        files = manager.download([f"{self.url}/{n}.png" for n in range(10)]) if self.url else map(encoded, IMAGES)
        files = [io.BytesIO(file.read_bytes()) if self.url else file for file in files]
        return {"train": self._generate_examples(files[:7]), "val": self._generate_examples(files[7:])}

    def _generate_examples(self, files):
        return ((n, {"photo": {"front": file}, "kind": n % 2}) for n, file in enumerate(files))


def encoded(image):
    file = io.BytesIO()
    to_picture(image).save(file, "png")
    file.seek(0)
    return file


def write_tfrecords(path, examples):
    writer = RecordWriter(str(path))
    for _, example in examples:
        writer.write(example)
    writer.close()


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))  # TFDS_DATA_DIR, read on import
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(reader, "can_prepare", lambda: False)
    monkeypatch.setattr(tfds.core.file_adapters.TfRecordFileAdapter, "write_examples", write_tfrecords)


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_prepared_data_is_used_as_it_is(tmp_path, file_format):
    builder = LoopbackPets(data_dir=tmp_path / "mine", config="other", file_format=file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=2))
    for source in ("tfds:loopback_pets/other", "tfds:loopback_pets/other:1.*.*", builder.data_dir):
        dataset = opened(source, data_dir=str(tmp_path / "mine"))
        np.testing.assert_array_equal([*pixels(dataset.given["train"]), *pixels(dataset.given["validation"])], IMAGES)
        assert class_names(dataset.given["validation"]) == ["dog", "cat", "dog"]
        assert dataset.source in ("tfds:loopback_pets/other:1.2.0", builder.data_dir)

    given = opened(builder.data_dir, train_split="train[2:6]+val[:1]", test_split="val").given
    assert list(given) == ["train", "test"]
    np.testing.assert_array_equal(pixels(given["train"]), IMAGES[[2, 3, 4, 5, 7]])

    shard = next(builder.data_path.glob("*train*00001-of*"))
    shard.write_bytes(shard.read_bytes()[:200])
    with pytest.raises(UserError, match=shard.name):
        opened(builder.data_dir)


def test_evaluate_takes_a_split_in_tfds_notation(run):
    (builder := LoopbackPets(file_format="array_record")).download_and_prepare()
    score = it.evaluate(run, "tfds:loopback_pets", "train[1:4]")
    assert (score.data, score.split) == ("tfds:loopback_pets/small:1.2.0", "train[1:4]")
    assert score.bits_per_dim == pytest.approx(run.bits(IMAGES[1:4]).mean())
    assert it.evaluate(run, builder.data_dir, "train[1:4]").bits_per_dim == score.bits_per_dim
    with pytest.raises(UserError, match="no split 'tset', only train, val"):
        it.evaluate(run, "tfds:loopback_pets", "tset")


@pytest.mark.parametrize(
    ("name", "shape", "classes"),
    [
        ("cifar10", (32, 32, 3), 10),
        ("cifar100", (32, 32, 3), 100),
        ("mnist", (28, 28, 1), 10),
        ("fashion_mnist", (28, 28, 1), 10),
        ("downsampled_imagenet/32x32", (32, 32, 3), 0),
        ("downsampled_imagenet/64x64", (64, 64, 3), 0),
        ("imagenet_resized/32x32", (32, 32, 3), 1000),
        ("imagenet_resized/64x64", (64, 64, 3), 1000),
        ("celeb_a", (218, 178, 3), 0),
    ],
)
def test_the_usual_sets_need_no_settings(monkeypatch, name, shape, classes):
    builder, image = tfds.builder(name, file_format="array_record"), noise(1, shape)[0]

    def blank(feature):
        if isinstance(feature, tfds.features.FeaturesDict):
            return {key: blank(part) for key, part in feature.items()}
        if isinstance(feature, tfds.features.Image):
            return encoded(image)
        return "" if isinstance(feature, tfds.features.Text) else np.zeros(feature.shape, feature.np_dtype)[()]

    example = blank(builder.info.features)
    monkeypatch.setattr(type(builder), "_split_generators", lambda *_: {"train": [(0, example)]})
    builder.download_and_prepare()
    dataset = opened(f"tfds:{name}")
    expected = area_resize(image[40:178, 20:158], 32, 32) if name == "celeb_a" else image
    np.testing.assert_array_equal(pixels(dataset.given["train"]), [expected])
    assert len(dataset.classes) == classes


def test_the_first_use_downloads_and_prepares(tmp_path, monkeypatch, capsys):
    write_pictures(tmp_path, [f"{n}.png" for n in range(10)], IMAGES)
    monkeypatch.setattr(reader, "can_prepare", lambda: True)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path), False) as server:
        server.request_queue_size = 32
        server.server_bind()
        server.server_activate()
        monkeypatch.setattr(LoopbackPets, "url", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        dataset = opened("tfds:loopback_pets", data_dir=str(tmp_path / "gift [old]"))
        server.shutdown()
    np.testing.assert_array_equal(pixels(dataset.given["train"]), IMAGES[:7])
    assert not capsys.readouterr().out
    assert [path.parent.name for path in tmp_path.glob("*/downloads")] == ["tfds"]


def test_offline_it_says_how_to_use_a_local_copy(monkeypatch):
    monkeypatch.setattr(reader, "can_prepare", lambda: True)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("waited to try again"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(LoopbackPets, "url", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(LoopbackPets, "url_infos", {f"{LoopbackPets.url}/0.png": None})
        with pytest.raises(UserError, match=r"could not download .*\n.*TFDS_DATA_DIR"):
            opened("tfds:loopback_pets")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar10", r'pip install "\.\[download\]"'),
        ("cifar_10", "Did you mean cifar10"),
        ("imagenet_resized/33x33", "32x32"),
        ("cifar10:0.0.9", "0.0.9"),
        ("ag_news_subset", "no image feature"),
        ("huggingface:someone", "Namespaces and arguments"),
        ("cifar10/data_dir=gift", "Namespaces and arguments"),
    ],
)
def test_mistakes_are_explained(name, message):
    with pytest.raises(UserError, match=message):
        opened(f"tfds:{name}")


PLANTED = {"type": "planted.Feature", "content": {}}
FEATURES_DICT = "tensorflow_datasets.core.features.features_dict.FeaturesDict"


@pytest.fixture
def gift(tmp_path, monkeypatch):
    """A prepared set, beside a module that leaves a file if it is imported."""
    (builder := LoopbackPets(data_dir=tmp_path / "gift", file_format="array_record")).download_and_prepare()
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    yield builder.data_path
    assert not (tmp_path / "imported").exists()


def change(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("features.json", {"pythonClassName": "planted.Feature"}),
        ("features.json", PLANTED),
        ("features.json", {"featuresDict": {"features": {"a": {"python_class_name": "planted.Feature"}}}}),
        ("dataset_info.json", {"features": {"pythonClassName": "planted.Feature"}}),
        (
            "dataset_info.json",
            {"features": {"pythonClassName": FEATURES_DICT, "jsonFeature": {"json": json.dumps({"a": PLANTED})}}},
        ),
    ],
)
def test_prepared_data_does_not_choose_what_is_imported(gift, tmp_path, file, keys):
    change(gift / file, **keys)
    (tmp_path / "gift/decoy/.config").mkdir(parents=True)
    (tmp_path / "gift/decoy/.config/metadata.json").write_text('{"default_config_name": "../loopback_pets/small"}')
    for source in (gift, "tfds:loopback_pets", "tfds:loopback_pets/small:1.2.0", "tfds:decoy"):
        with pytest.raises(UserError, match=r"names the feature 'planted\.Feature'"):
            opened(source, data_dir=str(tmp_path / "gift"))


def test_the_module_that_prepared_a_set_is_not_imported(gift):
    change(gift / "dataset_info.json", moduleName="planted.builder")
    np.testing.assert_array_equal(pixels(opened(gift).given["train"]), IMAGES[:7])


def test_a_run_alone_starts_no_download_of_its_choosing(run, monkeypatch):
    monkeypatch.setattr(run, "config", replace(run.config, {"data.source": "tfds:loopback_pets"}))
    monkeypatch.setattr(reader, "can_prepare", lambda: True)
    with pytest.raises(UserError, match="name it yourself: --data tfds:loopback_pets"):
        it.evaluate(run)
    assert it.evaluate(run, "tfds:loopback_pets", "val") == it.evaluate(run, split="val")
