import shutil
from itertools import combinations

import jax
import numpy as np
import pytest
from tiny import noise, random_run, scores, weights

import image_transformer as it
from image_transformer import devices
from image_transformer.data.dataset import Split
from image_transformer.settings import replace as with_settings
from image_transformer.training.batches import Batches, Epochs, padded_lengths, turn
from image_transformer.training.step import initial_state, make_step
from image_transformer.training.weights import split


def test_every_epoch_holds_each_example_once():
    seen = np.concatenate([Epochs(10, seed=0).batch(step, 4) for step in range(5)])
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert list(seen[:10]) != list(seen[10:])
    assert sorted(Epochs(2, seed=0).batch(0, 6)) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("sizes", [[5], [1, 1], [40, 3, 17, 1]])
def test_buckets_take_turns_in_proportion_and_skip_no_batch(sizes):
    had = np.zeros(len(sizes), int)
    for step in range(3 * sum(sizes)):
        bucket, number = turn(step, np.array(sizes))
        assert number == had[bucket]
        had[bucket] += 1
        assert np.abs(had - (step + 1) * np.array(sizes) / sum(sizes)).max() < 2
    assert had.tolist() == [3 * size for size in sizes]


@pytest.mark.parametrize("buckets", [1, 3, 50])
def test_buckets_give_the_least_padding(buckets):
    lengths = np.random.default_rng(0).geometric(0.3, 60)
    *shorter, longest = np.unique(lengths)
    choices = (np.array([*some, longest]) for some in combinations(shorter, min(buckets - 1, len(shorter))))
    padded = padded_lengths(lengths, buckets)
    assert (padded >= lengths).all()
    assert len(set(padded)) <= buckets
    assert padded.sum() == min(sizes[sizes.searchsorted(lengths)].sum() for sizes in choices)


def test_resident_data_gives_the_same_batches(monkeypatch):
    examples = Split.of(noise(10))
    streamed = Batches(examples, 3, seed=0)
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    resident = Batches(examples, 3, seed=0)
    assert resident.resident is not None
    for step in range(5):
        np.testing.assert_array_equal(resident(step)["images"], streamed(step)["images"])


def test_a_run_folder_stands_alone(run, tmp_path):
    moved = shutil.copytree(run.folder.path, tmp_path / "moved")
    np.testing.assert_array_equal(it.load(moved).bits(noise(2)), run.bits(noise(2)))
    assert {"curve.png", "samples.png", "config.toml"} <= {path.name for path in moved.iterdir()}
    assert b"validation_bits_per_dim" in next(moved.glob("tensorboard/events.*")).read_bytes()
    assert run.folder.record["versions"]["jax"] == jax.__version__
    assert scores(moved, "validation")[run.step] == pytest.approx(it.evaluate(run, split="validation").bits_per_dim)


def test_the_average_follows_the_weights():
    run = random_run("paper_full_grey")
    optimizer = run.config.optimizer.replace(average_decay=0.15, kind="adam")
    (graph, start), train = split(run.model), run.config.train
    state, step = initial_state(start, train, optimizer), make_step(graph, start, train, optimizer)
    expected = 0
    for number, decay in enumerate([0, 0.1, 0.15, 0.15]):
        state, _ = step(state, {"images": noise(4, run.image_shape)}, number, 10)
        expected = decay * expected + (1 - decay) * np.array(state["weights"]["embedding"]["values"]["table"])
    np.testing.assert_allclose(state["average"]["embedding"]["values"]["table"], expected, atol=1e-6)


@pytest.mark.slow
def test_averaged_weights_are_the_ones_validated_and_loaded(run, config, tmp_path):
    averaged = it.train(with_settings(config, {"optimizer.average_decay": 0.9}), tmp_path)
    assert scores(tmp_path) == pytest.approx(scores(run.folder.path), abs=1e-5)
    assert np.abs(weights(averaged) - weights(run)).max() > 1e-4
    assert scores(tmp_path, "validation")[averaged.step] == pytest.approx(
        it.evaluate(averaged, split="validation").bits_per_dim
    )


@pytest.mark.slow
def test_training_can_start_from_another_runs_weights(run, config, tmp_path):
    still = with_settings(config, {"optimizer.learning_rate": 0, "optimizer.muon_learning_rate": 0})
    np.testing.assert_array_equal(weights(it.train(still, tmp_path / "a", run.folder.path)), weights(run))
    with pytest.raises(it.UserError, match="do not fit"):
        it.train(with_settings(config, {"model.feed_forward": 8}), tmp_path / "b", run.folder.path)


def test_the_image_that_pads_a_batch_does_not_count():
    run, images = random_run("paper_full_grey"), noise(4, (4, 5, 1))
    (graph, start), train, optimizer = split(run.model), run.config.train, run.config.optimizer
    step = make_step(graph, start, train, optimizer)
    _, means = step(initial_state(start, train, optimizer), {"images": images}, 0, 1)
    assert means["loss"] == pytest.approx(run.bits(images[:3]).mean(), rel=1e-5)
