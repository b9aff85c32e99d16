import json

import numpy as np
import pytest
from flax import nnx
from tiny import FAMILIES, call, conditions, noise, random_run, tiny_config

import image_transformer as it
from image_transformer.evaluation.proof import Codec, prove
from image_transformer.model.image_model import ImageModel


@pytest.mark.parametrize(
    ("family", "conditioning"), list(zip(FAMILIES, ["none", "class", "small_image"] * 2, strict=True))
)
def test_every_family_compresses_to_its_claim(family, conditioning, monkeypatch):
    monkeypatch.setattr(it.Run, "sampling_batch_size", 8)  # so the last batch is padded
    run = random_run(family, conditioning)
    images = run.sample(7, **conditions(run, 7))
    proof = prove(run, images, labels=np.arange(7) % 3 if run.classes else None)
    assert proof.round_trip
    assert proof.proof_holds
    assert proof.coded_bits_per_dim <= proof.claimed_bits_per_dim + 0.002 + 64 / images.size


def test_the_images_come_from_the_bytes_alone():
    run = random_run("raster", "none")
    images = run.sample(3)
    stream = Codec(run, 3, {}).compress(images)
    np.testing.assert_array_equal(Codec(run, 3, {}).decompress(stream), images)


def test_a_model_that_peeks_at_the_future_fails():
    class Peeking(ImageModel):
        def context(self, tokens, condition, positions=None, *rest, **named):
            context, cache = super().context(tokens, condition, positions, *rest, **named)
            return context._replace(guess=1.0 * (tokens if positions is None else tokens[:, positions])), cache

    config = tiny_config("raster")
    proof = prove(it.Run(Peeking(config.model, (4, 6, 1), nnx.Rngs(0)), config), noise(4, (4, 6, 1)))
    assert proof.claimed_bits_per_dim < 5 < 8 < proof.coded_bits_per_dim  # noise holds 8 bits a value
    assert not proof.proof_holds


def test_evaluate_prints_the_proof_and_fails_with_it(run, data, capsys, monkeypatch):
    capsys.readouterr()
    call("evaluate", run.folder.path, "--prove", 5, "--json")
    printed, images = json.loads(capsys.readouterr().out), np.load(data / "test.npz")["image"][:5]
    assert (printed["images"], printed["proved_images"], printed["round_trip"]) == (11, 5, True)
    assert printed["claimed_bits_per_dim"] == pytest.approx(run.bits(images).mean())
    assert abs(printed["coded_bits_per_dim"] - printed["claimed_bits_per_dim"]) <= 0.002 + 64 / images.size
    assert printed["coded_bits_per_dim"] < min(printed["png_bits_per_dim"], printed["webp_bits_per_dim"])

    monkeypatch.setattr(Codec, "decompress", lambda self, stream: images + 1)
    with pytest.raises(SystemExit, match="The proof fails"):
        call("evaluate", run.folder.path, "--prove", 5)
    assert "decoding fails" in capsys.readouterr().out
