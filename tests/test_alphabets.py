"""Fewer levels, and a tokeniser's codes: exact distributions, known entropies, and data that is taken as it is."""

import json
import pickle

import jax
import numpy as np
import pytest
from PIL import Image
from tiny import CLASSES, TINY, call, fit, noise, opened, pixels, tiny_config, with_random_weights

import image_transformer as it
from image_transformer.data.alphabet import Alphabet
from image_transformer.evaluation.proof import prove
from image_transformer.layers.decoding import running_sum
from image_transformer.model import codes
from image_transformer.model.image_model import ImageModel
from image_transformer.training.folder import RunFolder

CODES = {"embedding": "codes", "distribution": "codes"}
MODELS = {
    "binary": (2, False, "photos", "mask", {}, 1),
    "five_bits": (32, False, "photos", "small_image", {"encoder_layers": 0, "residual": True}, 3),
    "paper": (5, False, "paper", "none", {}, 3),
    "dmol": (7, False, "paper_dmol", "none", {}, 3),
    "codes": (300, True, "photos", "class", CODES | {"label_dropout": 0.1}, 2),
    "paper_codes": (3, True, "paper", "none", {}, 4),
}


def run_of(levels, tokens, family, conditioning, changes, channels):
    config = it.read_config(
        None, {"data.levels": levels, "data.tokens": tokens}, tiny_config(family, conditioning, **changes)
    )
    return it.Run(with_random_weights(lambda rngs: ImageModel(config.model, (4, 4, channels), rngs, CLASSES)), config)


def grids(count, levels, shape=(4, 4, 1), seed=0):
    return np.random.default_rng(seed).integers(0, levels, (count, *shape))


@pytest.mark.parametrize("name", MODELS)
def test_every_alphabet_is_causal_normalised_and_decodes_as_it_scores(name):
    run = run_of(*MODELS[name])
    assert it.check(run).normalisation < 1e-5
    given = run.given(
        {"images": grids(1, run.alphabet.levels, run.image_shape).astype(run.alphabet.dtype), "labels": np.ones(1, int)}
    )
    samples = run.sample(1, 0.7, **given)
    assert samples.dtype == run.alphabet.dtype
    assert run.log_probs(samples, **given).shape[-1] == run.alphabet.levels > samples.max()


@pytest.mark.parametrize("name", ["five_bits", "codes"])
def test_samples_cost_their_entropy_and_compress_to_their_claim(name):
    run = run_of(*MODELS[name])
    given = run.given({"images": grids(64, 32, run.image_shape).astype(run.alphabet.dtype), "labels": np.ones(64, int)})
    log_probs = run.log_probs(samples := run.sample(64, **given), **given).astype(float)
    surprise = (np.exp(log_probs) * log_probs).sum(-1) - np.take_along_axis(log_probs, samples[..., None], -1)[..., 0]
    assert abs(surprise.mean()) < 4 * surprise.std() / np.sqrt(surprise.size)
    assert prove(run, samples[:2], **{keyword: own[:2] for keyword, own in given.items()}).proof_holds


def test_codes_are_completed_guided_and_truncated():
    run, known = run_of(*MODELS["codes"]), grids(2, 300, (4, 4, 2))
    greedy = run.complete(known, 2, top_k=1, labels=1)
    assert np.array_equal(greedy[:, :2], known[:, :2])
    assert np.array_equal(greedy[:, 2:], run.log_probs(greedy, labels=1).argmax(-1)[:, 2:])
    assert (run.complete(known, 2, top_k=1, labels=1, guidance=8) != greedy).any()


def test_a_large_alphabet_in_pieces_gives_the_same_loss_and_gradient(monkeypatch):
    run, batch = run_of(*MODELS["codes"]), {"images": grids(3, 300, (4, 4, 2)), "labels": np.arange(3)}

    def loss_and_gradient():
        return jax.jit(jax.value_and_grad(lambda model, batch: model.loss(batch).sum()))(run.model, batch)

    whole = loss_and_gradient()
    monkeypatch.setattr(codes, "LOGITS_AT_ONCE", 7 * 300)
    for ours, theirs in zip(*map(jax.tree.leaves, (loss_and_gradient(), whole)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    weights = np.random.default_rng(0).random((2, 5000), np.float32)
    np.testing.assert_allclose(running_sum(jax.numpy.asarray(weights)), weights.cumsum(1, float), rtol=1e-5)


def test_every_level_has_its_own_grey_and_an_equal_share_of_them():
    for alphabet in map(Alphabet, range(2, 256)):
        levels = np.arange(alphabet.levels, dtype=np.uint8)
        assert np.array_equal(alphabet.quantised(alphabet.greys(levels)), levels)
        assert alphabet.greys(levels)[[0, -1]].tolist() == [0, 255]
        assert np.ptp(np.bincount(alphabet.quantised(np.arange(256)))) <= 1
    assert np.array_equal(Alphabet(32).quantised(np.arange(256)), np.arange(256) >> 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_an_array_is_quantised_unless_it_already_has_the_levels(dtype, tmp_path):
    for name, array in (("greys", noise(5)), ("levels", noise(5) >> 3)):
        np.save(tmp_path / name, array.astype(dtype))
        np.testing.assert_array_equal(pixels(opened(tmp_path / f"{name}.npy", levels=32).first), noise(5) >> 3)


def test_codes_are_taken_as_they_are_in_any_layout(tmp_path):
    known = grids(6, 65536, (3, 4, 5))
    np.save(tmp_path / "flat", known[..., 0].astype(np.uint16))
    assert np.array_equal(pixels(opened(tmp_path / "flat.npy", tokens=True, levels=65536).first), known[..., :1])
    (tmp_path / "parts").mkdir()
    for number in range(2):
        np.savez(tmp_path / f"parts/train_{number}", codes=known[3 * number :][:3])
    assert np.array_equal(pixels(opened(tmp_path / "parts", tokens=True, levels=65536).first), known)


def test_mistakes_name_their_cure(tmp_path, capsys):
    known = grids(5, 1000, (6, 6))
    known[3, 1, 2] = 1000
    for name, array in {"a": known, "b": known % 400, "c": known / 2, "d": grids(5, 9, (6, 6, 8))}.items():
        np.save(tmp_path / name, array)
    opened(tmp_path / "a.npy")
    assert "data.tokens" in capsys.readouterr().err
    tokens = {"tokens": True, "levels": 1000}
    for name, settings, message in [
        ("a", tokens, r"image 3 of .* the code 1000 at \[1, 2, 0\]"),
        ("b", {}, "data.tokens"),
        ("d", {}, "data.tokens"),
        ("b", {"levels": 400}, "data.tokens"),
        ("b", tokens | {"size": 4}, "never resized"),
        ("c", tokens, "whole numbers"),
    ]:
        with pytest.raises(it.UserError, match=message):
            opened(tmp_path / f"{name}.npy", **settings)
    for key, value in {"embedding": "neighbourhood", "distribution": "dmol", "conditioning": "small_image"}.items():
        with pytest.raises(it.UserError, match="as brightness"):
            it.read_config(None, {"data.tokens": True, f"model.{key}": value})
    with pytest.raises(it.UserError, match=r"the level 2 at \[0, 0, 1, 0\]"):
        run_of(*MODELS["binary"]).bits(np.arange(1, 17, dtype=np.uint8).reshape(1, 4, 4, 1))
    config = it.read_config(None, {"data.tokens": True, "data.levels": 9})
    assert pickle.loads(pickle.dumps(config)) == config


def planted(count, levels):
    """Every cell below the first row is the one above it plus 0 or 1, which costs one bit."""
    steps = np.concatenate([grids(count, levels, (1, 4, 1)), grids(count, 2, (3, 4, 1), seed=1)], 1)
    return steps.cumsum(1) % levels, (np.log2(levels) + 3) / 4


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [False, True])
def test_noise_and_a_planted_rule_score_their_entropy(tokens, tmp_path):
    array, entropy = planted(4000, 5) if tokens else (grids(4000, 5), np.log2(5))
    np.save(tmp_path / "a.npy", array.astype(np.uint8))
    settings = {"data.source": tmp_path / "a.npy", "data.levels": 5, "data.tokens": tokens, "train.steps": 300}
    tiny = {key: value for key, value in TINY.items() if key not in ("model.components", "model.mixture_width")}
    fit(it.read_config(None, tiny | settings | {"train.batch_size": 16}), RunFolder(tmp_path / "run"))
    score = it.evaluate(it.load(tmp_path / "run"))
    assert score.bits_per_dim == pytest.approx(entropy, abs=0.03)
    assert score.nats_per_image == pytest.approx(16 * np.log(2) * score.bits_per_dim)


@pytest.mark.slow
def test_the_commands_write_pictures_at_full_contrast_and_arrays_as_levels(data, tmp_path):
    it.train(it.read_config(None, TINY | {"data.source": data, "data.levels": 2, "train.steps": 1}), tmp_path / "run")
    for out in ("a.npy", "folder"):
        call("complete", tmp_path / "run", data / "test.npz", "--keep-rows", 1, "-n", 1, "--out", tmp_path / out)
    assert np.unique(levels := np.load(tmp_path / "a.npy")).tolist() == [0, 1]
    assert np.array_equal(Image.open(tmp_path / "folder/sample-00000.png"), 255 * levels[0])


@pytest.mark.slow
def test_the_commands_take_and_give_codes(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", codes=(known := grids(30, 300, (4, 4, 2))), labels=np.arange(30) % 2)
    settings = ["data.tokens=true", "data.levels=300", "model.conditioning=class", "model.layers=1", "model.width=16"]
    call(
        "train",
        "--data",
        tmp_path / "a.npz",
        "--steps",
        1,
        "--out",
        (run := tmp_path / "run"),
        *(f"--set={s}" for s in settings),
    )
    assert np.load(run / "samples.npy").dtype == np.uint16
    call("export", run, "--out", tmp_path / "export")
    call("complete", tmp_path / "export", tmp_path / "a.npz", "--keep-rows", 3, "-n", 1, "--out", tmp_path / "b.npz")
    assert np.array_equal(np.load(tmp_path / "b.npz")["arr_0"][:, :3], known[:, :3])
    capsys.readouterr()
    call("evaluate", run, "--prove", 1, "--json")
    assert json.loads(capsys.readouterr().out)["proof_holds"]
    with pytest.raises(SystemExit, match="values are codes"):
        call("sample", run, "--out", tmp_path / "c.png")
