"""Pictures of any size: tiles must give what one whole pass gives, and only a model that is local may use them."""

from functools import partial

import jax
import numpy as np
import pytest
from tiny import noise, random_run

import image_transformer as it
from image_transformer import tiles
from image_transformer.model.image_model import ImageModel
from image_transformer.model.sampling import ImageDecoder

KINDS = {
    "plain": ("none", {"layers": 2, "radius": 2}),
    "classes": ("class", {"window_rows": 2, "macaron": False, "order": "raster"}),
    "upscaler": ("small_image", {"encoder_layers": 0, "residual": True, "upscale_factor": 3}),
    "inpainter": ("mask", {}),
}


def local_run(kind="plain", **changes):
    conditioning, own = KINDS[kind]
    return random_run("photos", conditioning, **own | changes)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "SCORING_SIDE", 16)
    monkeypatch.setattr(tiles, "STRIP_ROWS", 4)


def given_for(run, images):
    return run.given({"images": images, "labels": np.arange(len(images))})


def whole_pass(run, function, batch, *settings):
    whole = run.resized(*batch["images"].shape[1:3])
    return np.asarray(whole.on_one_device(function)(batch, *settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size"),
    [("plain", (41, 77)), ("plain", (3, 2)), ("classes", (37, 35)), ("upscaler", (48, 75)), ("inpainter", (70, 67))],
)
def test_tiles_give_the_bits_of_one_whole_pass(kind, size):
    run, images = local_run(kind), noise(2, (*size, 3))
    given = given_for(run, images)
    expected = whole_pass(run, ImageModel.bits, {"images": images, **given})
    np.testing.assert_allclose(run.bits(images, **given), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("plain", (19, 200)), ("upscaler", (27, 201)), ("inpainter", (47, 190))])
def test_tiles_draw_what_one_whole_pass_draws(kind, size):
    """The top choice needs no noise, and holes that are far apart make the tiles skip passes."""
    run, images = local_run(kind), noise(1, (*size, 3))
    holes = np.random.default_rng(0).random((1, *size)) < np.where(np.arange(size[1]) // 40 % 2, 0.003, 0.5)
    given = (
        {"known": np.where(holes[..., None], np.int16(-1), images)} if kind == "inpainter" else given_for(run, images)
    )
    batch = {"images": images, "holes": holes, "numbers": np.arange(1), **given}
    (drawn,) = run.sampler(1, None, 1e-9, 0, 1)(batch)
    assert np.array_equal(drawn[~holes], images[~holes])
    # Rounding may tip a tie, so each choice is judged given the tiles' own earlier ones.
    assert (whole_pass(run, top_choices, batch | {"images": drawn}) == drawn)[holes].mean() > 0.999


def top_choices(model, batch):
    decoder = ImageDecoder(model, batch)
    context, tokens, _ = model.forward(batch)
    scores = [decoder.channel_log_probs(context, tokens, c) for c in range(3)]
    return model.order.to_images(jax.numpy.stack(scores, 2)).argmax(-1)


def test_the_margins_hold_all_that_a_pixel_reaches():
    """Its farthest effects are too faint for a comparison of tiles to show."""
    run, images = local_run(), noise(1, (15, 27, 3)).repeat(2, 0)
    images[1, 2, 10] ^= 128
    bits = whole_pass(run, ImageModel.bits, {"images": images})
    down, right = (np.argwhere((bits[0] != bits[1]).any(-1)) - (2, 10)).T
    assert (down.min(), -right.min()) == (run.tiles.down, run.tiles.right)
    assert run.tiles.up - 1 <= down.max() <= run.tiles.up
    assert run.tiles.left - 1 <= right.max() <= run.tiles.left


def test_no_value_depends_on_a_lower_row_so_either_order_gives_one_distribution():
    images = noise(2, (6, 6, 3))
    images[1, :3] = images[0, :3]
    wavefront, raster = (local_run(order=order).log_probs(images) for order in ("wavefront", "raster"))
    assert np.array_equal(wavefront[0, :3], wavefront[1, :3])
    np.testing.assert_allclose(wavefront, raster, rtol=2e-3, atol=2e-3)


def test_the_default_model_sees_no_lower_row_either_and_so_completes_exactly():
    images = noise(2, (6, 6, 3))
    images[1, :3] = images[0, :3]
    for attention, exact in ((it.Config().model.attention, True), ("window", False)):
        log_probs = local_run(attention=attention).log_probs(images)
        assert np.array_equal(log_probs[0, :3], log_probs[1, :3]) == exact


@pytest.mark.parametrize("order", ["wavefront", "raster", "blocks"])
def test_the_listed_keys_are_the_mask(order):
    pattern = local_run(order=order, window_rows=2, shape=(7, 9, 1)).model.layout.patterns[0]
    tokens = np.arange(63)
    assert np.array_equal((pattern.listed_keys[..., None] == tokens).any(1), pattern.visible(tokens[:, None], tokens))


def test_each_copy_and_each_tile_has_noise_of_its_own(monkeypatch):
    run, blank = local_run("classes"), np.zeros((2, 19, 200, 3), np.uint8)
    noises = []
    monkeypatch.setattr(run.tiles, "program", lambda *_: lambda batch, *rest: noises.append(batch) or batch["images"])
    run.complete(blank, 0, labels=1)
    cells = {
        (int(n), holes.tobytes())
        for batch in noises
        for n, holes in zip(np.asarray(batch["numbers"]), np.asarray(batch["holes"]), strict=True)
    }
    assert len({number for number, _ in cells}) == len(cells) > 20
    assert sum(np.frombuffer(holes, bool).sum() for _, holes in cells) == blank[..., 0].size


def test_sizes_that_the_factor_does_not_divide_are_padded():
    run, images = local_run("upscaler"), noise(1, (8, 7, 3))
    assert np.array_equal(
        run.bits(images), run.bits(np.pad(images, [(0, 0), (0, 1), (0, 2), (0, 0)], "edge"))[:, :8, :7]
    )
    completed = run.complete(images, keep_rows=5)
    assert (completed == images).all((0, 2, 3)).tolist() == [True] * 5 + [False] * 3
    assert run.upscale(images[:, :3, :3]).shape == (1, 9, 9, 3)


def test_an_average_is_the_mean_of_different_samples():
    # A random enlarger would saturate most values, which then have no spread.
    run, sources = local_run("upscaler", residual=False), noise(2, (2, 2, 3))
    single = run.upscale(sources.repeat(64, 0), 1).reshape(2, 64, -1)
    errors = run.upscale(sources, 1, average=64).reshape(2, -1) - single.mean(1)
    assert 0.5 < (errors / (single.std(1) * np.sqrt(2 / 64) + 0.1)).std() < 1.3


@pytest.mark.slow
def test_cooling_leads_an_upscaler_to_its_estimate_which_shrinks_to_the_input():
    run, sources = local_run("upscaler"), 120 + noise(2, (2, 2, 3)) // 64
    estimate = np.asarray(run.model.conditioners["sources"].enlarger(jax.numpy.asarray(sources)))
    np.testing.assert_allclose(estimate.reshape(2, 2, 3, 2, 3, 3).mean((2, 4)), sources, atol=1e-3)
    assert np.abs(run.upscale(sources, 0) - estimate.clip(0, 255)).max() < 0.51
    it.check(run)


@pytest.mark.slow
def test_nothing_inside_a_hole_is_seen_and_all_its_sides_are():
    run, images, mask = local_run("inpainter"), noise(1, (6, 6, 3)), np.zeros((6, 6), bool)
    mask[1:4, 1:4] = True
    repaired = run.complete(images, mask=mask)
    assert np.array_equal(repaired[:, ~mask], images[:, ~mask])
    assert np.array_equal(run.complete(np.where(mask[..., None], 0, images), mask=mask), repaired)
    known = np.where(mask[..., None], np.int16(-1), images)
    bits = run.bits(images, known=known)
    assert (bits[:, mask] > 0).all()
    assert not bits[:, ~mask].any()
    for row, column in ((4, 1), (1, 4), (4, 4)):  # below, beside and behind the hole's first pixel
        other, moved = images.copy(), known.copy()
        other[0, row, column] = moved[0, row, column] = images[0, row, column] ^ 128
        assert (run.bits(other, known=moved)[0, 1, 1] != bits[0, 1, 1]).all()
    it.check(run)


def test_training_holes_do_not_depend_on_what_they_hide():
    part, images = local_run("inpainter").conditioners["known"], noise(16, (32, 32, 3))
    known, derive = np.asarray(part.derive(images)), part.derive
    of_one_image = part.derive_at_random(jax.numpy.asarray(images[[0] * 8]), jax.random.split(jax.random.key(0), 8))
    assert len({holes.tobytes() for holes in np.asarray(of_one_image)}) == 8
    assert 0.2 < (known < 0).mean() < 0.5
    assert len({holes.tobytes() for holes in known < 0}) == 16
    assert np.array_equal(derive(np.where(known < 0, 7, images)), known)


def test_without_the_conditioner_a_mask_must_hold_all_that_comes_after_it():
    images, (row, column) = noise(1, (6, 6, 3)), np.indices((6, 6))
    local, by_rows = local_run(), local_run(attention="window")
    for run, mask in ((local, 6 * row + column > 15), (by_rows, by_rows.order[..., 0] > 20)):
        assert np.array_equal((run.complete(images, mask=mask) != images).any(3)[0], mask)
    for run, mask in ((local, row == 3), (local, column > 2), (by_rows, row > 2)):
        with pytest.raises(it.UserError, match="cannot complete this mask exactly"):
            run.complete(images, mask=mask)


@pytest.mark.parametrize(
    "changes",
    [
        {"positions": "learned"},
        {"attention": "window"},
        {"full_attention_every": 1},
        {"encoder_layers": 1},
        {"order": "raster"},
    ],
    ids=str,
)
def test_a_model_that_is_tied_to_one_size_says_so(changes):
    run = local_run("upscaler", **changes)
    for call in (run.bits, run.upscale, partial(run.complete, keep_rows=1)):
        with pytest.raises(it.UserError, match=r"tied to 6 x 6 by its .*pretrained:"):
            call(noise(1, (9, 9, 3)))


def test_bad_input_is_refused_at_once():
    run, images = local_run("upscaler"), noise(1, (6, 6, 3))
    for call, message in [
        (lambda: run.upscale(np.broadcast_to(np.uint8(0), (1, 8000, 8000, 3))), "over the limit of 500,000,000"),
        (lambda: run.resized(3000, 3000), "One whole pass takes up to"),
        (lambda: run.bits(images[:, :0]), "cannot be 6 x 0"),
        (lambda: run.bits(noise(1, (9, 9, 1))), "uint8 images of shape"),
        (lambda: run.complete(images), "either the rows to keep or a mask"),
        (lambda: run.complete(images, mask=np.ones((6, 6), np.uint8)), "must be bool"),
        (lambda: run.complete(images, 1, average=0), "average is of 1 to"),
    ]:
        with pytest.raises(it.UserError, match=message):
            call()
