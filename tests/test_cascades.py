"""A cascade is its stages' runs composed: in its config, its training, its samples and its score."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image
from tiny import CLASSES, TINY, call, noise, weights, write_pictures

import image_transformer as it
from image_transformer.cascade import stage_folders
from image_transformer.data.dataset import shrink
from image_transformer.settings import settings_of
from image_transformer.training.folder import RunFolder
from image_transformer.training.trainer import Trainer

SHAPE = (8, 8, 3)
STAGES = """
[stage1]
share = 1
temperature = 0.9
guidance = 3
model.order = "raster"

[stage2]
share = 2
temperature = 0.8
guidance = 2
model.encoder_layers = 1
model.cross_attention = false

[stage3]
share = 5
temperature = 0.6
"""


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cascade")
    for seed, (name, count) in enumerate({"train": 24, "validation": 6, "test": 5}.items()):
        np.savez(folder / f"{name}.npz", image=100 + noise(count, SHAPE, seed) // 8, label=np.resize(CLASSES, count))
    shared = TINY | {"data.source": str(folder), "model.conditioning": "class", "model.label_dropout": 0.2}
    lines = [f"{key} = {json.dumps(value)}" for key, value in (shared | {"train.steps": 4}).items()]
    (path := tmp_path_factory.mktemp("experiment") / "three.toml").write_text("\n".join(lines) + STAGES)
    return path


@pytest.fixture(scope="module")
def cascade(experiment, tmp_path_factory):
    return it.train(it.read_config(experiment), tmp_path_factory.mktemp("runs") / "three")


@pytest.fixture
def copy(cascade, tmp_path):
    return shutil.copytree(cascade.folder.path, tmp_path / "copy")


def of_stages(config, key):
    return [settings_of(stage.config).get(key) for stage in config.stages]


def test_the_stages_share_the_minutes_and_a_later_layer_wins(experiment):
    config = it.read_config(experiment, {"train.minutes": 16, "model.order": "wavefront", "stage3.model.width": 32})
    assert of_stages(config, "train.minutes") == [2, 4, 10]
    assert of_stages(config, "train.steps") == [None] * 3
    assert of_stages(config, "model.order") == ["wavefront"] * 3
    assert of_stages(config, "model.width") == [16, 16, 32]
    assert of_stages(config, "model.conditioning") == ["class", *[("class", "small_image")] * 2]
    assert of_stages(it.read_config(experiment, {"stage3.model.upscale_factor": 3}), "data.shrink") == [
        (3, 2),
        (3,),
        None,
    ]


def test_a_shared_key_goes_to_the_stages_that_own_it(experiment):
    config = it.read_config(experiment, {"model.encoder_layers": 2, "model.conditioning": "none"})
    assert of_stages(config, "model.encoder_layers") == [None, 2, 2]
    assert of_stages(config, "model.conditioning") == ["none", "small_image", "small_image"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stage5.share": 1}, "with no gap"),
        ({"stage2.share": 0}, "share must be above 0"),
        ({"stage2.temprature": 1}, "temperature"),
        ({"stage2.model.widht": 1}, "Did you mean model.width"),
        ({"model.block_length": 4}, "belongs to"),
        ({"stage2.data.size": 4}, "The stages share data.size"),
        ({"stage1.model.label_dropout": 0}, "in all of a cascade's stages"),
        ({"model.conditioning": "small_image"}, '"class" or "none"'),
        ({"train.minutes": "long"}, "must be a finite number"),
    ],
)
def test_a_faulty_cascade_is_refused(experiment, overrides, message):
    with pytest.raises(it.UserError, match=message):
        it.read_config(experiment, overrides)


@pytest.mark.slow
def test_each_stage_trains_on_the_input_of_the_next(cascade):
    sizes = [it.examples(stage, 24, split="train") for stage in cascade.stages]
    assert [own["images"].shape[1] for own in sizes] == [2, 4, 8]
    for small, large in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        np.testing.assert_array_equal(small["images"], large["sources"])
    assert {"samples.png", "curve.png"} <= {path.name for path in cascade.folder.path.iterdir()}


@pytest.mark.slow
def test_samples_are_those_of_the_stages_in_turn(cascade):
    """The cascade takes a few at a time, and its twin all at once."""
    from image_transformer.cascade import seed_for

    images, labels, seeds = None, np.arange(6) % 3, {seed_for(run, 7) for run in cascade.stages}
    for run, temperature, guidance in zip(cascade.stages, (0.9, 0.8, 0.6), (3, 2, 1), strict=True):
        images = run.sample(6, temperature, seed=seed_for(run, 7), labels=labels, sources=images, guidance=guidance)
    chunked = it.load(cascade.folder.path)
    for run in chunked.stages:
        run.sampling_batch_size = 4
    assert len(seeds) == 3
    assert (chunked.sample(6, seed=7) == images).mean() > 0.98  # up to rounding
    assert (cascade.sample(6, seed=8) == images).mean() < 0.5
    assert cascade.sample(0).shape == (0, *SHAPE)


@pytest.mark.slow
def test_given_levels_take_the_place_of_the_stored_ones(cascade):
    stored = cascade.sample(6)
    np.testing.assert_array_equal(cascade.sample(6, [0.9, 0.8, 0.6], guidance=[3, 2, 1]), stored)
    np.testing.assert_array_equal(cascade.sample(6, 0.7), cascade.sample(6, [0.7] * 3, guidance=[3, 2, 1]))
    assert (cascade.sample(6, guidance=1) != stored).any()
    with pytest.raises(it.UserError, match="one for each of the 3 stages"):
        cascade.sample(6, [1, 1])
    with pytest.raises(it.UserError, match="Only a cascade"):
        cascade.stages[0].sample(6, [1, 1])


@pytest.mark.slow
def test_the_score_is_the_sum_of_the_stages_and_is_proved(cascade, capsys):
    call("evaluate", cascade.folder.path, "--prove", 5, "--json")
    printed, examples = json.loads(capsys.readouterr().out), it.examples(cascade, 5)
    own = [it.evaluate(stage, upscale_images=0).bits_per_dim for stage in cascade.stages]
    assert [stage["bits_per_own_value"] for stage in printed["stages"]] == pytest.approx(own)
    for key in ("bits_per_dim", "claimed_bits_per_dim"):
        assert printed[key] == pytest.approx(own[0] / 16 + own[1] / 4 + own[2])
    assert cascade.bits(**examples).mean() == pytest.approx(printed["bits_per_dim"], rel=1e-5)
    assert printed["coded_bits_per_dim"] == pytest.approx(printed["bits_per_dim"], abs=0.2)
    assert printed["bound"] and printed["round_trip"] and printed["proof_holds"]
    assert "an upper bound" in str(it.evaluate(cascade))


@pytest.mark.slow
def test_completion_keeps_whole_rows_of_the_smallest_image(cascade):
    images = noise(6, SHAPE)
    hidden = np.concatenate([images[:, :4], noise(6, SHAPE, 1)[:, 4:]], 1)
    completed = cascade.complete(images, 4)
    np.testing.assert_array_equal(completed[:, :4], images[:, :4])
    np.testing.assert_array_equal(completed, cascade.complete(hidden, 4))  # no stage sees the rest
    with pytest.raises(it.UserError, match="a multiple of 4"):
        cascade.complete(images, 2)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2])
def test_upscaling_starts_at_the_stage_that_takes_the_size(cascade, stage):
    sizes = next(cascade.stages_in_batches(cascade.blank(6), 0, None, None, None, 0, None))
    np.testing.assert_array_equal(cascade.upscale(sizes[stage - 1], labels=np.arange(6) % 3), sizes[-1])
    with pytest.raises(it.UserError, match=r"sources of shape \[N, 2, 2, 3\]"):
        cascade.upscale(noise(2, (3, 3, 3)))


@pytest.mark.slow
def test_the_commands_take_a_cascade(cascade, tmp_path):
    run, small = cascade.folder.path, shrink(noise(1, SHAPE), 2)
    write_pictures(tmp_path, ["small.png"], small), write_pictures(tmp_path, ["large.png"], noise(1, SHAPE))
    call("sample", run, "-n", 2, "--out", tmp_path / "last.npy")
    call("sample", run, "-n", 2, "--stages", "--temperature", "0.9,0.8,0.6", "--out", tmp_path / "all.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "all.npy")[:, :, 16:], np.load(tmp_path / "last.npy"))
    call("upscale", run, tmp_path / "small.png", "-n", 6, "--out", tmp_path / "up.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "up.npy"), cascade.upscale(small.repeat(6, 0), labels="any"))
    call("upscale", run, tmp_path / "large.png", "-n", 6, "--out", tmp_path / "up.png")
    call("complete", run, tmp_path / "large.png", "-n", 6, "--keep-rows", 4, "--out", tmp_path / "rest.png")
    call("plot", run, "--out", tmp_path / "curves.svg")
    assert all(f"stage{number}" in (tmp_path / "curves.svg").read_text() for number in (1, 2, 3))
    assert all(Image.open(tmp_path / name).width > 6 * 8 for name in ("up.png", "rest.png"))
    call("human-test", run, "--pairs", 5, "--out", tmp_path / "test.html")
    assert (tmp_path / "test.html").read_text().count('"temperature": "stored"') == 5


@pytest.mark.slow
def test_a_stopped_cascade_resumes_to_the_same_weights(cascade, experiment, tmp_path, monkeypatch):
    step, taken = Trainer.step, []

    def stopping(self, state, batch, number, total):
        taken.append(total)
        if taken.count(4) == 8:  # the second stage's last step
            raise KeyboardInterrupt
        return step(self, state, batch, number, total)

    monkeypatch.setattr(Trainer, "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        it.train(it.read_config(experiment), tmp_path)
    with pytest.raises(it.UserError, match=r"Stage 3 of .* has no checkpoint yet"):
        it.load(tmp_path)
    call("plot", tmp_path, "--out", tmp_path / "so_far.png")
    taken.append(4)
    resumed = it.train(it.read_config(tmp_path / "config.toml"), tmp_path)
    assert taken.count(4) < 9 + 8  # the first stage was not trained again
    for ours, theirs in zip(resumed.stages, cascade.stages, strict=True):
        np.testing.assert_array_equal(weights(ours), weights(theirs))


@pytest.mark.slow
def test_one_stage_is_trained_again_and_then_for_longer(cascade, experiment, copy):
    def in_use():
        return [folder.path.name for folder in stage_folders(RunFolder(copy))]

    (copy / "config.toml").write_text(
        (copy / "config.toml").read_text().replace("temperature = 0.8", "temperature = 0.5")
    )
    for _ in range(2):  # the second time, it has finished
        call("train", "--out", copy, "--stage", 2, "--steps", 6)
        assert in_use() == ["stage1", "stage2.2", "stage3"]
    again = it.load(copy)
    assert [own.temperature for own in again.settings] == [0.9, 0.5, 0.6]
    assert again.stages[1].folder.record["steps"] == 6
    np.testing.assert_array_equal(weights(it.load(copy / "stage2")), weights(cascade.stages[1]))

    for _ in range(2):
        call("train", "--out", copy, "--init-from", copy, "--stage", 2)
        assert in_use() == ["stage1", "stage2.3", "stage3"]
    longer = it.load(copy).stages[1].metrics
    assert longer[0]["validation_bits_per_dim"] == pytest.approx(
        again.stages[1].folder.checkpoints.scores()[again.stages[1].step]
    )
    call("train", experiment, "--out", copy)
    assert in_use() == ["stage1", "stage2.3", "stage3"] and it.load(copy).settings == again.settings


@pytest.mark.slow
def test_more_steps_continue_every_stage_and_a_callback_is_told_which(experiment, copy):
    rows = []
    it.train(it.read_config(experiment, {"train.steps": 5}), copy, callback=rows.append)
    assert [(row["stage"], row["step"]) for row in rows] == [(1, 5), (2, 5), (3, 5)]
    assert of_stages(it.read_config(copy / "config.toml"), "train.steps") == [5] * 3


@pytest.mark.slow
def test_an_unfinished_attempt_is_not_in_use(copy):
    shutil.rmtree(shutil.copytree(copy / "stage2", copy / "stage2.2") / "checkpoints/4")
    assert it.load(copy).stages[1].folder.path.name == "stage2"


@pytest.mark.slow
def test_fine_tuning_goes_stage_by_stage_on_pictures_without_classes(cascade, tmp_path):
    write_pictures(tmp_path / "mine", [f"{number}.png" for number in range(12)], noise(12, (9, 11, 3)))
    call(
        "train", "--init-from", cascade.folder.path, "--data", tmp_path / "mine", "--steps", 2, "--out", tmp_path / "a"
    )
    tuned = it.load(tmp_path / "a")
    assert [stage.folder.record["init_from"] for stage in tuned.stages] == [stage.name for stage in cascade.stages]
    assert tuned.levels(None, None) == ([0.9, 0.8, 0.6], [1, 1, 1]) and tuned.sample(2).shape == (2, *SHAPE)
    call("sample", tmp_path / "a", "-n", 2, "--out", tmp_path / "a.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), tuned.sample(2))
    call("train", "--out", tmp_path / "a", "--stage", 2)
    assert not (tmp_path / "a/stage2.2").exists()
    assert np.isin(cascade.folder.training_hashes(), tuned.folder.training_hashes()).all()


@pytest.mark.slow
def test_what_does_not_fit_is_refused_and_nothing_is_changed(run, experiment, copy, tmp_path):
    def contents():
        return {path: path.read_bytes() for folder in (copy, run.folder.path) for path in folder.glob("*.*")}

    np.save(tmp_path / "other.npy", noise(20, SHAPE))
    before, alone = contents(), ("train", "--out", copy, "--stage", 2, "--steps", 5)
    for arguments, message in [
        (("train", "--data", "photos", "--out", copy), "holds a cascade"),
        (("train", experiment, "--out", run.folder.path), "no cascade"),
        (("train", experiment, "--out", copy, "--seed", 1), "holds another run"),
        (("train", experiment, "--out", tmp_path / "a", "--init-from", run.folder.path), "no cascade of the same"),
        (("train", experiment, "--out", tmp_path / "a", "--set", "data.size=6"), "cannot be shrunk 4 times"),
        (("train", "--out", copy, "--stage", 4), "from 1 to 3"),
        (("train", "--out", run.folder.path, "--stage", 1), "is for a cascade"),
        ((*alone, "--data", tmp_path / "other.npy"), "other data"),
        ((*alone, "--set", "stage2.model.upscale_factor=4"), "other sizes"),
        ((*alone, "--set", "model.conditioning=none"), "differ from this"),
        (("sweep", experiment, "--out", tmp_path / "a"), "not a cascade"),
        (("benchmark", experiment), "not a cascade"),
        (("sample", copy, "--size", 16, "--out", tmp_path / "a.png"), "is a cascade"),
        (("sample", copy, "--checkpoint", 4, "--out", tmp_path / "a.png"), "best or latest"),
        (("sample", run.folder.path, "--stages", "--out", tmp_path / "a.png"), "is for a cascade"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call(*arguments)
    assert contents() == before and not (copy / "stage2.2").exists() and not list(tmp_path.glob("a*"))


@pytest.mark.slow
def test_a_dry_run_adds_up_the_stages_and_writes_nothing(experiment, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Trainer, "seconds_per_step", lambda *_: 0.5)
    call("train", experiment, "--out", tmp_path / "a", "--dry-run", "--json")
    printed = json.loads(capsys.readouterr().out)
    assert printed["steps"] == 12 and printed["seconds"] >= 6 and not (tmp_path / "a").exists()
    assert printed["parameters"] == sum(stage["parameters"] for stage in printed["stages"])


@pytest.mark.slow
def test_an_exported_cascade_samples_and_scores_as_it_did(cascade, experiment, tmp_path):
    exported, data = it.load(it.export(cascade, tmp_path / "a")), cascade.config.data.source
    np.testing.assert_array_equal(exported.sample(6), cascade.sample(6))
    assert it.evaluate(exported, data).bits_per_dim == it.evaluate(cascade).bits_per_dim
    assert len(list((tmp_path / "a").rglob("training_hashes.npy"))) == 1
    np.testing.assert_array_equal(exported.stages[1].folder.training_hashes(), cascade.folder.training_hashes())
    for path, private in product((tmp_path / "a").rglob("*.*"), (data, cascade.folder.path.parent)):
        assert str(private).encode() not in path.read_bytes()
    with pytest.raises(SystemExit, match="is an export"):
        call("train", experiment, "--out", tmp_path / "a")
