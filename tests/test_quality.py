"""Sample quality: each figure against a slow twin or a known answer, and DINOv2 against recorded outputs."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import scipy.linalg
from PIL import Image
from tiny import ROOT, call, write_pictures

import image_transformer as it
from image_transformer.data.dataset import Split
from image_transformer.evaluation import held_out, sample_quality
from image_transformer.evaluation.dinov2 import Dinov2

# A DINOv2 of two narrow layers with random weights, and what the `transformers` library made of some images with it.
NETWORK = ROOT / "tests/dinov2"
OPTIONS = {"features": str(NETWORK), "side": 8}
FLAGS = ("--features", NETWORK, "--side", 8)


def pictures(count, seed):
    """Red noise, then blue noise, in turn."""
    labels = np.arange(count) % 2
    tints = np.array([[150, 0, 0], [0, 0, 150]])[labels, None, None]
    return (np.random.default_rng(seed).integers(0, 100, (count, 4, 6, 3)) + tints).astype(np.uint8), labels


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    for seed, (name, count) in enumerate({"train": 200, "validation": 60, "test": 4}.items()):
        images, labels = pictures(count, seed)
        np.savez(folder / f"{name}.npz", image=images, label=labels, label_names=["red", "blue"])
    return folder


@pytest.fixture
def sets(monkeypatch):
    monkeypatch.setattr(sample_quality, "CHUNK_PAIRS", 100)
    random = np.random.default_rng(0)
    return random.normal(size=(30, 5)) @ random.normal(size=(5, 5)), random.normal(0.5, 1.5, size=(41, 5))


@pytest.mark.parametrize("side", [8, 12, 20])
def test_the_features_are_those_of_the_transformers_library(side):
    recorded = np.load(NETWORK / "recorded.npz")
    np.testing.assert_allclose(Dinov2(str(NETWORK), side)(recorded["images"]), recorded[f"at_{side}"], atol=1e-4)


def test_the_frechet_distance_is_its_formula(sets):
    (a, b), (p, q) = sets, (np.cov(x.T) for x in sets)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(p + q - 2 * scipy.linalg.sqrtm(p @ q).real)
    assert sample_quality.frechet_distance(a, b) == pytest.approx(expected)
    assert sample_quality.frechet_distance(a[:4], a[:4] + 2) == pytest.approx(
        20, abs=1e-4
    )  # with a singular covariance


def test_the_kernel_distance_leaves_out_each_point_with_itself(sets):
    def mean(xs, ys):
        return np.mean(
            [(xs[i] @ ys[j] / 5 + 1) ** 3 for i, j in np.ndindex(len(xs), len(ys)) if xs is not ys or i != j]
        )

    a, b = sets
    assert sample_quality.kernel_distance(a, b) == pytest.approx(mean(a, a) + mean(b, b) - 2 * mean(a, b))


def test_precision_counts_the_points_inside_some_ball(sets):
    a, b = sets
    radii = [sorted(np.linalg.norm(b - centre, axis=1))[3] for centre in b]
    inside = [any(np.linalg.norm(b - point, axis=1) <= radii) for point in a]
    assert 0 < sample_quality.share_within(a, b) == np.mean(inside) < 1


def test_the_nearest_are_found_across_chunks(monkeypatch):
    monkeypatch.setattr(held_out, "CHUNK_VALUES", 3 * 72)
    (others, _), (images, _) = pictures(50, 0), pictures(7, 1)
    distances = np.sqrt(np.square(images[:, None].astype(float) - others).mean((2, 3, 4)))
    places, found = held_out.nearest_among(Split.of(others), images, 5)
    np.testing.assert_array_equal(places, distances.argsort(1)[:, :5])
    np.testing.assert_allclose(found, np.sort(distances)[:, :5])


def test_each_fault_of_a_model_shows_in_its_own_figure(real):
    def figures(images, labels):
        return it.quality(images, real, labels=labels, **OPTIONS).rows[0].figures

    (images, labels), training = pictures(60, 9), pictures(200, 0)[0]
    good = figures(images, labels)
    assert min(good.precision, good.recall) > 0.7 and (good.recognised, good.copies) == (1, 0)
    assert figures(images, 1 - labels).recognised == 0
    only_red = figures(images[::2], labels[::2])
    assert only_red.precision > 0.7 and only_red.recall <= 0.5 and only_red.frechet > 5 * good.frechet
    assert figures(images[..., [1, 0, 2]], labels).precision < 0.6
    copying = figures(np.concatenate([images[:50], training[:6] + 2, training[6:10, :, ::-1]]), labels)
    assert copying.copies == 10
    assert {own.tobytes() for own in copying.closest[:10, 1]} == {own.tobytes() for own in training[:10]}


def test_stored_samples_give_the_same_figures_in_any_form(real, tmp_path, capsys):
    images, labels = pictures(20, 9)
    np.savez(tmp_path / "samples.npz", images, labels)
    write_pictures(tmp_path / "folder", [f"{('red', 'blue')[label]}/{n}.png" for n, label in enumerate(labels)], images)
    expected = it.quality(images, real, labels=labels, **OPTIONS).records()[0]
    for name in ("samples.npz", "folder"):
        call("quality", tmp_path / name, "--data", real, *FLAGS, "--json", "--copies", tmp_path / "copies.png")
        printed = json.loads(capsys.readouterr().out)
        assert all(
            printed[key] == pytest.approx(expected[key], rel=1e-3) for key in ("frechet", "recall", "recognised")
        )
    assert printed["real"]["images"] == 20 and Image.open(tmp_path / "copies.png").height > 16 * 4


def test_a_run_has_a_row_for_each_setting_and_real_features_are_cached(run, real, capsys, monkeypatch):
    call("quality", run.folder.path, "--data", real, *FLAGS, "-n", 8, "--temperature", 0.5, 1, "--json")
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["temperature"], row["guidance"], "recognised" in row) for row in rows] == [
        (0.5, 1, False),
        (1, 1, False),
    ]
    assert rows[0]["frechet"] != rows[1]["frechet"] > rows[1]["real"]["frechet"]
    counts, features = [], Dinov2.__call__
    monkeypatch.setattr(Dinov2, "__call__", lambda self, images: counts.append(len(images)) or features(self, images))
    assert it.quality(run, real, 8, **OPTIONS).records() == rows[1:] and counts == [8]


@pytest.mark.slow
def test_a_cascade_stores_its_best_setting(config, real, tmp_path, capsys):
    settings = {"data.source": str(real), "model.conditioning": "class", "model.label_dropout": 0.1, "train.steps": 2}
    it.train(it.read_config(None, settings | {"stage1.share": 1, "stage2.share": 1}, config), tmp_path)
    capsys.readouterr()
    call("quality", tmp_path, *FLAGS, "-n", 8, "--temperature", 0.3, "2,3", "--guidance", 2, "3,4", "--store", "--json")
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["temperature"], row["guidance"]) for row in rows] == list(product([0.3, [2, 3]], [2, [3, 4]]))
    (stored,) = it.quality(it.load(tmp_path), count=8, **OPTIONS).records()
    assert stored["frechet"] == min(row["frechet"] for row in rows) and "recognised" in stored


def test_mistakes_are_named(run, real, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (shutil.copytree(NETWORK, tmp_path / "cut") / "model.safetensors").write_bytes(b"cut")
    np.save(samples := tmp_path / "samples.npy", pictures(8, 9)[0])
    for arguments, message in [
        ((run.folder.path,), "hf download facebook/dinov2-small"),
        ((run.folder.path, "--features", tmp_path), "must hold config.json"),
        ((run.folder.path, "--features", tmp_path / "cut"), "is damaged"),
        ((run.folder.path, "--features", NETWORK, "--side", 9), "multiple of 4"),
        ((run.folder.path, "-n", 3), "from 4 to 50,000"),
        ((run.folder.path, "--guidance", 2), "label_dropout"),
        ((run.folder.path, "--store"), "is for a cascade"),
        ((samples,), "by --data"),
        ((tmp_path / "typo",), "no run and there are no samples"),
        ((samples, "--data", real, "--temperature", 1), "no temperature"),
        ((samples, "--data", real, "--copies", real / "copies.png"), "add to the data"),
        ((real, "--data", real), "has splits"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call("quality", *arguments)
