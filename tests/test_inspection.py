"""Attention maps, features, comparisons and plots."""

import io

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from tiny import call, conditions, noise, random_run, write_splits

import image_transformer as it
from image_transformer import plots
from image_transformer.layers import attention
from image_transformer.settings import replace
from image_transformer.workflows.report import curves_figure


@pytest.mark.parametrize(
    ("family", "conditioning"), [("wavefront", "class"), ("paper_2d", "none"), ("fast_2d", "none")]
)
def test_attention_maps_are_the_weights_that_the_kernel_uses(family, conditioning, monkeypatch):
    run, kernel, used = random_run(family, conditioning), attention.attention, []
    image, given, order = noise(1, run.image_shape), conditions(run, 1), run.model.order
    channel = run.image_shape[2] - 1
    token = order.token_at(3, 4, channel)

    def spy(queries, keys, values, pattern, *_):
        # How much of each value reaches a head's result is that head's weight on it.
        reach = jax.jacrev(lambda values: kernel(queries, keys, values, pattern)[0, token, :, 0])(values)
        used.append(reach[:, 0, :, :, 0].sum(-1))
        return kernel(queries, keys, values, pattern)

    with monkeypatch.context() as patch:
        patch.setattr(attention, "attention", spy)
        weights = np.asarray(jax.jit(lambda batch: (run.model.bits(batch), used)[1])({"images": image} | given))
    expected = np.zeros((*weights.shape[:2], *run.image_shape[:2]))
    for other, (row, column) in enumerate(order.coordinates):
        expected[..., row, column * run.image_shape[1] // order.grid[1]] += weights[..., other]
    maps = run.attention(image[0], 3, 4, channel, **given)
    np.testing.assert_allclose(maps, expected, atol=1e-5)
    np.testing.assert_allclose(maps.sum((2, 3)), 1, atol=1e-5)
    assert order.ranks()[3, 4, channel] // order.token_channels == order.steps[token]


def test_features_are_those_that_the_distribution_reads():
    run = random_run("wavefront", "none")
    images = noise(3, run.image_shape)
    hidden = jax.jit(lambda images: run.model.forward({"images": images})[0].hidden)(images)
    np.testing.assert_allclose(run.features(images, layer=2), hidden.mean(1), atol=1e-5)
    every = run.features(images)
    assert every.shape == (3, 3, 16)
    np.testing.assert_array_equal(every[:, 1], run.features(images, layer=1))
    assert np.abs(np.diff(every, axis=1)).max((0, 2)).min() > 0.01
    with pytest.raises(it.UserError, match="from 0 to 2, not 3"):
        run.features(images, layer=3)
    with pytest.raises(it.UserError, match="lies outside"):
        run.attention(images[0], row=-1, column=0)


def test_a_copy_of_a_training_image_is_found(run, data, monkeypatch):
    monkeypatch.setattr("image_transformer.evaluation.held_out.CHUNK_VALUES", 500)
    training = np.load(data / "train.npz")["image"]
    images = np.stack([training[33], training[2] + 2])
    nearest, distances = it.nearest_training_images(run, images, count=2)
    np.testing.assert_array_equal(nearest[:, 0], training[[33, 2]])
    np.testing.assert_allclose(distances[:, 0], [0, 2])
    assert distances[0, 1] == pytest.approx(np.sqrt(np.square(1.0 * nearest[0, 1] - images[0]).mean()))


def test_a_comparison_pairs_the_images_and_keeps_names_as_text(run, data, tmp_path):
    earlier = it.load(run.folder.path, checkpoint=6)
    earlier.config = replace(run.config, {"train.seed": 5})
    comparison = it.compare({"<b>early": earlier, "late": run})
    images = np.load(data / "validation.npz")["image"]
    gaps = (earlier.bits(images) - run.bits(images)).mean((1, 2, 3))
    headings, _, best, worst = repr(comparison).splitlines()
    assert headings.split()[-2:] == ["Step", "train.seed"]
    assert best.startswith("late")
    assert f"+{gaps.mean():.4f} ± {gaps.std(ddof=1) / 6**0.5:.4f}" in worst
    assert "&lt;b&gt;early" in comparison._repr_html_()
    np.testing.assert_allclose(
        plots.plot_paired(comparison.each, "<b>early", "late", Figure().subplots()).lines[1].get_ydata(),
        gaps,
        atol=1e-5,
    )

    earlier.config = replace(run.config, {"data.source": write_splits(tmp_path, train=9, test=2, validation=6)})
    with pytest.raises(it.UserError, match="different images"):
        it.compare({"early": earlier, "late": run})
    earlier.name = "<script>"
    assert "&lt;script&gt;" in earlier._repr_html_()


def test_plot_draws_each_runs_metrics_under_its_name(run, tmp_path):
    odd = tmp_path / r"_costs $\frac$ or $5"
    odd.symlink_to(run.folder.path)
    call("plot", run.folder.path, odd, "--out", tmp_path / "new/curves.png")
    assert Image.open(tmp_path / "new/curves.png").width > 1000
    by_step, by_time = curves_figure([run.folder.path, odd]).axes
    assert "_costs" in by_time.get_legend().get_texts()[1].get_text()
    validated = [row for row in run.metrics if "validation_bits_per_dim" in row]
    for axes, key in ((by_step, "step"), (by_time, "seconds")):
        assert axes.lines[1].get_xydata().tolist() == [[row[key], row["validation_bits_per_dim"]] for row in validated]
    with pytest.raises(SystemExit, match="not a run folder"):
        call("plot", tmp_path, "--out", tmp_path / "none.png")


def test_the_order_plot_marks_what_the_pattern_lets_a_pixel_see():
    axes = plots.plot_order(random_run("raster", "none").model, row=2, column=1, axes=Figure().subplots())
    assert {tuple(point) for point in axes.lines[0].get_xydata()} == {(c, 1) for c in range(1, 6)} | {(0, 2), (1, 2)}


def test_the_animation_fills_in_by_the_order():
    run = random_run("wavefront", "none")
    image, passes = noise(1, run.image_shape)[0] // 2, len(run.model.order.passes)
    animation = Image.open(io.BytesIO(plots.animate_drawing(image, run.order)))
    assert animation.n_frames == passes
    animation.seek(5)
    frame = np.asarray(animation)[:: animation.height // 4, :: animation.width // 10]
    np.testing.assert_array_equal(frame, np.where(run.order < 5 * 3, image, 128))
