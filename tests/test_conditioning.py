"""Classes, completion and super-resolution, through the Python calls and the commands."""

import json
from dataclasses import replace as replace_fields

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from tiny import CLASSES, SHAPE, UPSCALING, call, noise, random_run, write_pictures

import image_transformer as it
from image_transformer.data.dataset import Split, shrink
from image_transformer.data.preparing import area_resize
from image_transformer.evaluation.held_out import labelled_for
from image_transformer.evaluation.scores import bicubic, fidelity
from image_transformer.pictures import GAP, HEADING, contact_sheet
from image_transformer.settings import replace


@pytest.fixture(scope="module")
def class_run(config, tmp_path_factory):
    settings = {"model.conditioning": "class", "model.label_dropout": 0.2}
    return it.train(replace(config, settings), tmp_path_factory.mktemp("classes"))


@pytest.fixture(scope="module")
def upscale_run(config, tmp_path_factory):
    return it.train(replace(config, UPSCALING), tmp_path_factory.mktemp("upscale"))


def cells(path, rows, columns):
    """The images of a sheet that has headings and no row labels."""
    sheet = np.asarray(Image.open(path))[HEADING:, GAP:]
    grid = sheet.reshape(rows, len(sheet) // rows, columns, -1, 3)[:, :-GAP, :, :-GAP].swapaxes(1, 2)
    return grid[:, :, :: grid.shape[2] // SHAPE[0], :: grid.shape[3] // SHAPE[1]]


def test_labels_are_names_or_numbers():
    run = random_run("raster", "class")
    images = noise(2, run.image_shape)
    np.testing.assert_array_equal(run.bits(images, labels=["café", "0"]), run.bits(images, labels=np.array([2, 0])))
    for labels, message in [(None, "needs labels"), ("bea", "'bee'"), (3, "0 to 2"), (-1, "0 to 2"), ([0] * 3, "or 2")]:
        with pytest.raises(it.UserError, match=message):
            run.bits(images, labels=labels)


def test_label_dropout_trains_the_any_class_in_its_share():
    model = random_run("raster", "class", label_dropout=0.25).model
    labels, keys = model.conditioners["labels"], jax.random.split(jax.random.key(0), 4000)
    assert (labels.encode(jax.numpy.zeros(4000, int), keys) == labels.vectors.table[-1]).all(1).mean() == pytest.approx(
        0.25, abs=0.03
    )


def test_guidance_extrapolates_from_any_class_to_the_label():
    run = random_run("raster", "class", label_dropout=0.25)
    images = run.sample(2, top_p=1e-9, labels=[0, 2], guidance=3)  # the mode, with any tail that it holds
    labelled, unlabelled = run.log_probs(images, labels=[0, 2]), run.log_probs(images)
    guided = unlabelled + 3 * (labelled - unlabelled)
    np.testing.assert_allclose(np.take_along_axis(guided, images[..., None], -1)[..., 0], guided.max(-1), atol=1e-3)
    assert (images != run.sample(2, top_p=1e-9, labels=[0, 2])).any()


@pytest.mark.slow
def test_sample_gives_a_labelled_row_for_each_class(class_run, tmp_path):
    call("sample", class_run.folder.path, "-n", 2, "--out", tmp_path / "all.png")
    expected = contact_sheet(class_run.sample(6, labels=np.repeat(CLASSES, 2)), CLASSES)
    np.testing.assert_array_equal(Image.open(tmp_path / "all.png"), expected)
    call("sample", class_run.folder.path, "-n", 2, "--label", "café", 0, "any", "--out", tmp_path / "some")
    files = sorted(tmp_path.glob("some/*"))
    assert [file.name for file in files[::2]] == [
        "sample-00000-café.png",
        "sample-00002-ant.png",
        "sample-00004-any.png",
    ]
    np.testing.assert_array_equal([Image.open(f) for f in files], class_run.sample(6, labels=[2, 2, 0, 0, 3, 3]))


@pytest.mark.slow
def test_evaluate_matches_classes_by_name(class_run, tmp_path):
    images = write_pictures(tmp_path / "some", ["bee/1.png", "café/1.png"])
    score = it.evaluate(class_run, str(tmp_path / "some"))
    assert score.given == "class"
    assert score.bits_per_dim == pytest.approx(class_run.bits(images, labels=[1, 2]).mean())
    unlabelled = it.evaluate(class_run, str(tmp_path / "some/bee"))
    assert (unlabelled.given, unlabelled.bits_per_dim) == (None, pytest.approx(class_run.bits(images[:1]).mean()))
    asked = it.evaluate(class_run, str(tmp_path / "some"), unconditional=True)
    assert (asked.given, asked.bits_per_dim) == (None, pytest.approx(class_run.bits(images).mean()))
    write_pictures(tmp_path / "some", ["wasp/1.png"], noise(1, seed=5))
    assert it.evaluate(class_run, str(tmp_path / "some")).given is None


@pytest.mark.slow
def test_without_the_label_any_every_image_needs_a_known_class(class_run, tmp_path):
    strict, images = random_run("raster", "class"), replace_fields(Split.of(noise(1)), labels=np.zeros(1, int))
    with pytest.raises(it.UserError, match="no class 'wasp'"):
        labelled_for(strict, replace_fields(images, classes=("wasp",)), "here", unconditional=False)
    with pytest.raises(it.UserError, match="always needs the class"):
        labelled_for(strict, replace_fields(images, classes=("ant",)), "here", unconditional=True)
    np.save(tmp_path / "bare.npy", noise(9))
    settings = {"data.source": str(tmp_path / "bare.npy"), "model.label_dropout": 0}
    with pytest.raises(it.UserError, match="needs labels"):
        it.train(replace(class_run.config, settings), tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("classes", [(), ("bee", "wasp")])
def test_fine_tuning_starts_new_classes_as_any(class_run, tmp_path, classes):
    images = noise(9)
    np.savez(tmp_path / "mine.npz", image=images, **({"label": np.resize(classes, 9)} if classes else {}))
    still = {"optimizer.learning_rate": 0, "optimizer.muon_learning_rate": 0, "data.source": tmp_path / "mine.npz"}
    tuned = it.train(replace(class_run.config, still), tmp_path / "run", class_run.folder.path)
    assert tuned.classes == classes
    np.testing.assert_allclose(tuned.bits(images), class_run.bits(images), rtol=1e-5)
    for own, parents in zip(classes, ["bee", "any"], strict=False):
        np.testing.assert_allclose(tuned.bits(images, own), class_run.bits(images, parents), rtol=1e-5)


@pytest.mark.slow
def test_fine_tuning_gains_changes_and_loses_classes_and_keeps_the_rest(run, config, tmp_path):
    images = noise(9)

    def tuned(parent, name, conditioning, classes, **changes):
        np.savez(tmp_path / f"{name}.npz", image=images, label=np.resize(classes, 9))
        settings = {"optimizer.learning_rate": 0, "optimizer.muon_learning_rate": 0, "model.conditioning": conditioning}
        settings |= {"data.source": tmp_path / f"{name}.npz"} | changes
        return it.train(replace(config, settings), tmp_path / name, parent.folder.path)

    gained = tuned(run, "gained", "class", ["a", "b"])
    np.testing.assert_allclose(gained.bits(images, "b"), run.bits(images), rtol=1e-5)

    parent = it.train(replace(config, {"model.conditioning": "class"}), tmp_path / "parent")
    changed, lost = tuned(parent, "changed", "class", ["bee", "wasp"]), tuned(parent, "lost", "none", ["a"])
    assert changed.classes == ("bee", "wasp")
    table = np.asarray(parent.conditioners["labels"].vectors.table[...])
    np.testing.assert_allclose(changed.conditioners["labels"].vectors.table[...], [table[1], table.mean(0)], rtol=1e-5)
    np.testing.assert_allclose(lost.bits(images), changed.bits(images, "wasp"), rtol=1e-4)
    with pytest.raises(it.UserError, match=r"model\.width was 16, now 24"):
        tuned(parent, "wider", "class", ["a"], **{"model.width": 24})


@pytest.mark.parametrize("family", ["paper_2d", "wavefront"])
def test_completion_keeps_the_top_and_draws_the_rest_given_it(family):
    run = random_run(family, "none")
    images = noise(2, run.image_shape)
    completed = run.complete(images, keep_rows=2, temperature=0)
    np.testing.assert_array_equal(completed[:, :2], images[:, :2])
    modes = run.log_probs(completed).argmax(-1)[:, 2:]
    np.testing.assert_array_equal(completed[:, 2:][inside := (modes > 0) & (modes < 255)], modes[inside])  # less tails
    assert inside.mean() > 0.5
    images[:, 2:] = 0
    np.testing.assert_array_equal(run.complete(images, keep_rows=2, temperature=0), completed)
    with pytest.raises(it.UserError, match="from 0 to 4"):
        run.complete(images, keep_rows=5)


def test_complete_shows_several_completions_of_a_users_picture(run, tmp_path, capsys):
    image = noise(1)
    write_pictures(tmp_path, ["mine.png"], image.repeat(3, 1).repeat(3, 2))
    call("complete", run.folder.path, tmp_path / "mine.png", "--keep-rows", 2, "-n", 2, "--out", tmp_path / "out.png")
    assert "is 18 x 12, so it is cropped in the centre and resized to 6 x 4" in capsys.readouterr().err
    (row,) = cells(tmp_path / "out.png", 1, 4)
    np.testing.assert_array_equal(row[:, :2], image[:, :2].repeat(4, 0))
    np.testing.assert_array_equal(row[3], image[0])
    assert (row[1] != row[2]).any()


@pytest.mark.parametrize("factor", [2, 3])
def test_training_pairs_are_area_down_sampled(factor):
    image = noise(1, (6, 12, 3))
    np.testing.assert_array_equal(shrink(image, factor)[0], area_resize(image[0], 6 // factor, 12 // factor))


@pytest.mark.slow
def test_upscale_shows_input_bicubic_samples_and_any_truth(upscale_run, tmp_path, capsys):
    truth, small = noise(1), noise(1, (2, 3, 3), seed=1)
    write_pictures(tmp_path, ["large.png", "small.png"], [truth[0], small[0]])
    pictures = [tmp_path / "large.png", tmp_path / "small.png"]
    call("upscale", upscale_run.folder.path, *pictures, "-n", 2, "--out", tmp_path / "out.png")
    said = capsys.readouterr().err
    assert "large.png is taken as the truth" in said
    assert "small.png" not in said

    sheet, sources = cells(tmp_path / "out.png", 2, 5), np.concatenate([shrink(truth, 2), small])
    np.testing.assert_array_equal(sheet[:, 0, ::2, ::2], sources)
    np.testing.assert_array_equal(sheet[:, 1], bicubic(sources, 2))
    np.testing.assert_array_equal(sheet[:, 2:4].reshape(4, *SHAPE), upscale_run.upscale(sources.repeat(2, 0)))
    np.testing.assert_array_equal(sheet[:, 4], [truth[0], np.full(SHAPE, 255)])
    with pytest.raises(SystemExit, match="Use upscale"):
        call("sample", upscale_run.folder.path, "--out", tmp_path / "none.png")


def test_the_quality_figures():
    truths = noise(2, (8, 8, 3)) // 2
    flat = shrink(truths, 2).repeat(2, 1).repeat(2, 2)
    assert fidelity(flat, truths, shrink(truths, 2)).consistency == 0
    assert fidelity(flat + 51, truths, shrink(truths, 2)).consistency == pytest.approx(0.04)
    assert fidelity(truths, truths, shrink(truths, 2)).ssim == pytest.approx(1)
    expected = np.mean([peak_signal_noise_ratio(truth, result) for truth, result in zip(truths, flat, strict=True)])
    assert fidelity(flat, truths, shrink(truths, 2)).psnr == pytest.approx(expected)


@pytest.mark.slow
def test_evaluate_adds_those_figures_beside_bicubics(upscale_run, data, capsys):
    capsys.readouterr()
    call("evaluate", upscale_run.folder.path, "--json", "--temperature", 0)
    printed, truths = json.loads(capsys.readouterr().out)["upscaling"], np.load(data / "test.npz")["image"]
    sources = shrink(truths, 2)
    assert printed["model"] == vars(fidelity(upscale_run.upscale(sources, 0), truths, sources))
    assert printed["bicubic"] == vars(fidelity(bicubic(sources, 2), truths, sources))


@pytest.mark.slow
def test_a_model_is_given_both_a_class_and_a_low_resolution_image(class_run, tmp_path):
    both = replace(class_run.config, UPSCALING | {"model.conditioning": ["class", "small_image"]})
    run = it.train(both, tmp_path / "run", class_run.folder.path)
    score = it.evaluate(run, prove_images=2)
    assert (score.given, score.proof.proof_holds) == ("class and the small image", True)
    assert it.evaluate(run, unconditional=True).given == "small image"

    (small,) = write_pictures(tmp_path, ["small.png"], noise(1, (2, 3, 3)))
    options = ["--label", "bee", "--guidance", 3, "--temperature", 0, "-n", 1, "--out", tmp_path / "large.npy"]
    call("upscale", run.folder.path, tmp_path / "small.png", *options)
    large = np.load(tmp_path / "large.npy")
    labelled, unlabelled = (run.log_probs(large, label, small[None]) for label in ("bee", "any"))
    guided = unlabelled + 3 * (labelled - unlabelled)
    np.testing.assert_allclose(np.take_along_axis(guided, large[..., None], -1)[..., 0], guided.max(-1), atol=1e-3)


@pytest.mark.slow
def test_an_encoder_without_cross_attention_is_causal_and_adds_each_vector_to_its_own_square():
    run = random_run("wavefront", "small_image", cross_attention=False)
    assert it.check(run).decoding < 2e-3
    encoder = nnx.clone(run.conditioners["sources"].aligned_encoder)
    encoder.transformer = lambda x, *_, **__: (x, None)  # what is left reads 3 x 3 small pixels
    sources = noise(1, (2, 5, 3)).repeat(2, 0)
    sources[1, 0, 0] ^= 128
    first, second = run.model.order.on_image(np.moveaxis(encoder(jax.numpy.asarray(sources), None), 1, 2))[..., 0]
    np.testing.assert_array_equal((first != second).any(0), np.arange(10) < np.full((4, 1), 4))
    assert len(np.unique(first[0])) == 40


@pytest.mark.slow
@pytest.mark.parametrize("conditioning", ["none", ("class", "small_image")])
def test_autoguidance_also_leads_away_from_the_guide(conditioning):
    """Greedy samples are the likeliest values under the formula, worked out from forward passes."""
    dropout = {} if conditioning == "none" else {"label_dropout": 0.1}
    run = random_run("wavefront", conditioning, loss_terms="autoguidance", guide_width=8, **dropout)
    guide = it.Run(run.model.loss_terms["autoguidance"].guide, run.config)
    given = run.given({"images": noise(2, run.image_shape), "labels": np.arange(2)})
    images = run.sample(2, 0, guidance=3, **given)
    own, null = run.log_probs(images, **given), run.log_probs(images, **given | {"labels": "any" if given else None})
    guided = null + 3 * (own - null)
    gain = (own - guide.log_probs(images, sources=given.get("sources"))).clip(-2, 2)
    assert ((guided + 0.6 * gain).argmax(-1) == images).mean() > 0.99 > (guided.argmax(-1) == images).mean() + 0.05

    given = run.given({"images": images, "labels": np.arange(2)})
    values = run.model.objective(jax.tree.map(jax.numpy.asarray, {"images": images, **given}))
    np.testing.assert_allclose(values["loss"] - values["metric"], guide.bits(images).mean((1, 2, 3)), rtol=1e-3)
