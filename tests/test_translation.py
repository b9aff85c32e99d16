import gzip
import io
import json
import shutil
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow_datasets as tfds
from flax import nnx
from PIL import Image
from tiny import ROOT, set_flags, with_random_weights

from experiments.translation import Search
from experiments.translation.__main__ import main
from experiments.translation.config import Config, DataConfig, ModelConfig
from experiments.translation.corpus import Corpus, read_lines
from experiments.translation.model import Translator, beam_search
from experiments.translation.plots import plot_cross_attention
from experiments.translation.run import TranslationRun, bleu_scores, in_sentences, prepared
from experiments.translation.subwords import END, PAD, Rows, Subwords, join_pairs, padded
from image_transformer import UserError, devices
from image_transformer.training.batches import Batches
from image_transformer.training.configs import layered
from image_transformer.training.folder import RunFolder
from image_transformer.training.step import abstract_state, make_step
from image_transformer.training.weights import abstract_model

SIZES = {"layers": 1, "encoder_layers": 1, "width": 32, "heads": 2, "head_size": 8, "feed_forward": 32}
SIZES |= {"token_shift": False, "rotary": False}
KINDS = {
    "sinusoidal": {"positions": "sinusoidal", "style": "paper", "pre_norm": False, "rotary": False},
    "learned": {"positions": "learned", "rotary": True, "token_shift": True, "macaron": True},
    "relative": {"positions": "relative", "relative_distance": 2, "key_value_heads": 1, "encoder_layers": 2},
}
WORDS = {"red": "rot", "green": "grün", "dog": "Hund", "cat": "Katze", "big": "groß"}
SOURCES = [[3, 4, 2, 2, 3, END], [4, END], [2, 3, END], [3, 3, 4, END]]
LONGEST = 5


def translation(*arguments):
    main([str(argument) for argument in arguments])


def random_model(kind, **settings):
    model = with_random_weights(partial(Translator, ModelConfig(**SIZES | KINDS[kind] | settings), 5, 16), seed=5)
    model.subwords[...] *= 0.3  # or, with tied embeddings, each subword would only predict itself
    return model


def searched(model, sources, search, length=LONGEST):
    found = jax.jit(partial(beam_search, model, limits=jnp.full(len(sources), LONGEST), length=length, search=search))(
        sources
    )
    return [row[row != PAD].tolist() for row in np.asarray(found)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_wide_beam_equals_exhaustive_search_with_other_padding(kind):
    model = random_model(kind)
    every = [[*words, END] for count in range(LONGEST) for words in product([2, 3, 4], repeat=count)]
    nats, lengths = jax.jit(model.nats), np.array(list(map(len, every)))
    totals = [-nats(padded([source] * len(every), 6), padded(every, LONGEST)).sum(1) for source in SOURCES]
    expected = [every[np.argmax(total / ((5 + lengths) / 6) ** 5)] for total in totals]
    assert searched(model, padded(SOURCES, 9), Search(beams=4 * 27, length_penalty=5), length=7) == expected
    assert searched(model, padded(SOURCES, 9), Search(beams=1), length=7) != expected


def test_a_beam_of_one_is_greedy():
    model, sources, targets = random_model("learned"), padded(SOURCES, 6), padded([[]] * 4, LONGEST)
    logits = jax.jit(lambda targets: model.decode(targets, model.encode(jnp.asarray(sources)))[0])
    for place in range(LONGEST - 1):
        targets[:, place] = 1 + logits(targets)[:, place, 1:].argmax(-1)
    expected = [[*row[: [*row[:-1], END].index(END)], END] for row in targets.tolist()]
    assert searched(model, sources, Search(beams=1)) == expected
    assert max(map(len, expected)) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_subword_depends_on_the_source_and_on_earlier_ones_but_not_on_padding(kind):
    nats, target = jax.jit(random_model(kind).nats), [2, 4, 3, END]
    alone = nats(np.array([[2, 3, END]]), np.array([target]))[0]
    sources, targets = [[2, 3, END], [2, 3, END], [3, 2, END]], [target, [2, 4, 4, 2, END], target]
    same, other_ending, other_order = nats(padded(sources, 11), padded(targets, 11))
    np.testing.assert_allclose(same, np.pad(alone, (0, 7)), atol=1e-4)
    np.testing.assert_allclose(other_ending[:2], alone[:2], atol=1e-4)
    assert np.abs(other_order[:4] - alone).max() > 1e-3


def test_labels_are_smoothed_in_the_loss_and_not_in_the_metric():
    model = random_model("sinusoidal", dropout=0.0, subword_dropout=0.0, label_smoothing=0.25)
    tokens = jnp.array(SOURCES[:1])
    costs = -jax.nn.log_softmax(jax.jit(lambda: model.decode(tokens, model.encode(tokens))[0])())[0]
    own, (loss, nats) = costs[np.arange(6), tokens[0]], jax.jit(partial(model.costs, tokens, tokens))()[:, 0]
    np.testing.assert_allclose(nats, own, atol=1e-4)
    np.testing.assert_allclose(loss, 0.75 * own + 0.25 * costs.mean(1), atol=1e-4)


def test_whole_subwords_are_hidden_in_training_only():
    model, tokens = random_model("relative", subword_dropout=0.25), jnp.full((40, 25), 3)
    embed = partial(model.embed, tokens, model.source_layout(25))
    whole, dropped = embed(None), embed(jax.random.split(jax.random.key(0), 40))
    hidden = (dropped == 0).all(-1)
    assert whole.all()
    assert hidden.mean() == pytest.approx(0.25, abs=0.05)
    np.testing.assert_allclose(dropped[~hidden], whole[~hidden] / 0.75, rtol=1e-5)


@pytest.mark.parametrize(("share", "count"), [(0, 1000), (0.2, 800), (0.99, 333)])
def test_joined_pairs_stay_whole_aligned_and_within_the_length(share, count):
    lines = join_pairs([([n, END], [n, -n, END]) for n in range(2, 1002)], share, longest=7)
    assert len(lines) == pytest.approx(count, rel=0.05)
    assert sorted(n for source, _ in lines for n in source[:-1]) == list(range(2, 1002))
    for source, target in lines:
        assert target == [*(m for n in source[:-1] for m in (n, -n)), END]
        assert len(target) <= 7


def test_batches_have_few_shapes_and_hold_every_pair():
    lengths = np.random.default_rng(0).integers(1, 30, (200, 2))
    rows = Rows([([n + 2] * a, [n + 2] * b) for n, (a, b) in enumerate(lengths)], row_length=64, buckets=3)
    epoch = list(map(Batches(rows, batch_size=1, seed=0), range(len(rows))))
    assert len({batch["sources"].shape for batch in epoch}) == 3
    assert all(batch["sources"][0].size <= 64 for batch in epoch)
    for side, counts in zip(("sources", "targets"), lengths.T, strict=True):
        assert np.bincount(np.concatenate([np.ravel(batch[side][0]) for batch in epoch]))[2:].tolist() == list(counts)
    assert np.mean([(batch["targets"][0] != PAD).sum() * batch["weights"][0] for batch in epoch]) == pytest.approx(1)


def write_text(folder, name, pairs):
    folder.mkdir(exist_ok=True)
    for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (folder / f"{name}.{language}").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


SAVED = {
    "crlf.en": "A dog.\r\n\r\nGrün too\r\n".encode(),
    "marked.en": "\ufeffA dog.\n\nGrün too".encode(),
    "tab.en": "A\tdog. \n \nGru\u0308n\rtoo\n".encode(),
    "breaks.en": "A\u2028dog.\n\nGrün\x85too\n".encode(),
    "mac.en": "A dog.\r\rGrün too\r".encode(),
    "zipped.en.gz": gzip.compress("A dog.\n\nGrün too\n".encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_how_a_file_was_saved_changes_nothing(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_lines(tmp_path / name) == ["A dog.", "", "Grün too"]


def test_bad_text_is_named(tmp_path):
    write_text(tmp_path, "train", [("a", "b")] * 3)
    (tmp_path / "train.de").write_text("b\nb\n")
    with pytest.raises(SystemExit, match=r"train\.en has 3 lines, but .*train\.de has 2"):
        translation("train", "--data", tmp_path, "--out", tmp_path / "run")
    with pytest.raises(SystemExit, match=r"no .*train\.fr"):
        translation("train", "--data", tmp_path, "--out", tmp_path / "run", "--target", "fr")
    (tmp_path / "train.de").write_bytes("b\ngrün\n".encode("latin-1"))
    with pytest.raises(UserError, match=r"Line 2 of .*train\.de is not UTF-8"):
        read_lines(tmp_path / "train.de")
    (tmp_path / "cut.gz").write_bytes(SAVED["zipped.en.gz"][:-5])
    with pytest.raises(UserError, match="not a whole gzip file"):
        read_lines(tmp_path / "cut.gz")


def test_held_out_sentences_are_never_trained_on(tmp_path):
    pairs = [(f"in {n}", f"out {n}") for n in range(40)]
    others = [(source, "another") for source, _ in pairs]
    write_text(tmp_path, "train", pairs + others)
    write_text(tmp_path, "train.lowercased", pairs)
    write_text(tmp_path, "dev", pairs[:3])
    corpus = Corpus(DataConfig(source=str(tmp_path)))
    splits = corpus.splits()
    assert (splits["validation"], len(splits["test"]), corpus.read("test")) == (pairs[:3], 2, splits["test"])
    held_out = dict(splits["validation"] + splits["test"])
    assert splits["train"] == [pair for pair in pairs + others if pair[0] not in held_out]
    write_text(tmp_path, "test_a", pairs[:1])
    write_text(tmp_path, "test_b", pairs[1:2])
    with pytest.raises(UserError, match="Name one of test_a, test_b"):
        Corpus(DataConfig(source=str(tmp_path))).read("test")


class Greetings(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    code_path = tfds.core.Path(__file__)
    pkg_dir_path = code_path.parent

    def _info(self):
        return self.dataset_info_from_configs(features=tfds.features.Translation(["de", "en"]), disable_shuffling=True)

    def _split_generators(self, manager):
        return {name: self._generate_examples(name) for name in ("train", "validation", "test")}

    def _generate_examples(self, name):
        yield 0, {"en": f"hello\t{name}", "de": "grüß dich"}


def test_a_tfds_translation_set(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    Greetings(data_dir=tmp_path, file_format="array_record").download_and_prepare()
    splits = Corpus(DataConfig(source="tfds:greetings", data_dir=str(tmp_path))).splits()
    assert splits == {name: [(f"hello {name}", "grüß dich")] for name in ("train", "validation", "test")}
    with pytest.raises(UserError, match="not en and fr"):
        Corpus(DataConfig(source="tfds:greetings", target_language="fr", data_dir=str(tmp_path)))


def test_a_long_line_is_cut_after_each_sentence():
    subwords = Subwords.learn([("A dog. It runs!", "Ein Hund.")] * 9, 300)
    tokens = subwords.encode(["A dog. It runs! A dog"])[0]
    cut = [list(map(subwords.decode, subwords.in_stretches(tokens, len(tokens) - less))) for less in (0, 1)]
    assert cut == [["A dog. It runs! A dog"], ["A dog.", "It runs!", "A dog"]]


def test_only_the_standard_bleu_minds_case():
    scores = bleu_scores(["ein großer Hund rennt über die Wiese."], ["Ein großer Hund rennt über die Wiese."], "de")
    assert scores["bleu"] == pytest.approx(100 * (7 / 8 * 6 / 7 * 5 / 6 * 4 / 5) ** 0.25)
    assert scores["bleu_lowercased_tokenised"] == pytest.approx(100)
    assert "case:mixed|eff:no|tok:13a" in scores["signature"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On a language that has other words, in the opposite order."""
    folder = tmp_path_factory.mktemp("words")
    sentences = [words for count in (1, 2, 3, 4) for words in product(WORDS, repeat=count)]
    pairs = [(" ".join(words), " ".join(WORDS[word] for word in words[::-1])) for words in sentences]
    write_text(folder / "text", "train", [*pairs, ("", "leer"), ("red " * 40, "rot")])
    settings = {f"model.{name}": value for name, value in (SIZES | {"dropout": 0, "subword_dropout": 0}).items()}
    settings |= {"data.length": 16, "data.buckets": 2, "train.batch_size": 8, "optimizer.warmup_steps": 10}
    settings |= {"data.joined": 0, "optimizer.average_decay": 0.9, "optimizer.muon_learning_rate": 6e-3}
    translation("train", "--data", folder / "text", "--out", folder / "run", "--steps", 800, *set_flags(settings))
    return folder / "run"


@pytest.mark.slow
def test_it_learns_a_language(trained, tmp_path, capsys):
    capsys.readouterr()
    translation("evaluate", shutil.copytree(trained, tmp_path / "moved"), "--json")
    printed = json.loads(capsys.readouterr().out)
    assert printed["bleu"] > 90
    assert (printed["split"], printed["sentences"]) == ("test", 38)
    write_text(tmp_path, "test", [("cat red big dog", "Hund groß rot Katze")])
    with pytest.raises(SystemExit, match="trained on every one of these sentences"):
        translation("evaluate", trained, "--data", tmp_path)


@pytest.mark.slow
def test_every_line_gets_one_line(trained, monkeypatch, capsys):
    lines = ["big green red cat", "", "big dog red cat " * 50, " ", "猫 🐈 <s>", "green big dog dog"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(lines).encode())))
    capsys.readouterr()
    translation("translate", trained)
    *written, last = capsys.readouterr().out.split("\n")
    assert written[:4] == ["Katze rot grün groß", "", " ".join(["Katze rot Hund groß"] * 50), ""]
    assert (len(written), written[-1], last) == (6, "Hund Hund groß grün", "")
    run = TranslationRun(trained)
    assert run.translate([]) == []
    stretches = run.subwords.in_stretches(run.subwords.encode(["猫" * 9])[0], 9)
    assert "".join(map(run.subwords.decode, stretches)) == "猫" * 9
    assert run.subwords.decode(run.subwords.encode(lines)[4]) == lines[4]


def test_a_line_of_many_sentences_is_translated_a_sentence_at_a_time():
    assert in_sentences("A dog runs. It barks! Why? No.") == ["A dog runs.", "It barks!", "Why?", "No."]
    for line in ("A dog runs. It barks.", "Mr. Li met Dr. Roy vs. St. Paul at 5 p.m. Monday.", ""):
        assert in_sentences(line) == [line]


@pytest.mark.slow
def test_no_translation_overwrites_the_runs_text(trained):
    with pytest.raises(SystemExit, match="the data at"):
        translation("translate", trained, "--out", trained.parent / "text/train.de")


@pytest.mark.slow
def test_a_line_is_cut_so_that_its_translation_has_room(trained, tmp_path, monkeypatch):
    copy = RunFolder(shutil.copytree(trained, tmp_path / "copy"))
    copy.write_record(copy.record | {"translation": {"longest": 16}})
    searched, run = [], TranslationRun(copy.path)
    monkeypatch.setattr(run, "search", lambda sources, _: searched.extend(sources) or sources)
    assert run.translate([line := "red " * 13 + "dog"]) == [line]
    assert list(map(len, searched)) == [8, 8]


def test_only_training_pairs_are_joined(tmp_path):
    for part in ("train", "val", "test"):
        write_text(tmp_path, part, [(f"{part} {n}", f"{n}") for n in range(99)] + [(part + " train" * 40, "long")])
    _, examples, _, _ = prepared(DataConfig(source=str(tmp_path), joined=0.5), None)
    training, validation = (sum((tokens[0] == END).sum() for tokens in rows.tokens) for rows in examples)
    assert (training, validation) == (pytest.approx(50, abs=10), 100)


@pytest.mark.slow
def test_a_stopped_run_resumes_and_translates_a_file(trained, tmp_path):
    copy = RunFolder(shutil.copytree(trained, tmp_path / "copy"))
    shutil.rmtree(copy.path / "checkpoints/800")
    translation("train", copy.config_file, "--out", copy.path)
    assert copy.checkpoints.notes(800)["checksums"] == RunFolder(trained).checkpoints.notes(800)["checksums"]
    (tmp_path / "a.en").write_text("big green red cat\n\n")
    translation("translate", copy.path, "--data", tmp_path / "a.en", "--out", tmp_path / "new/a.de")
    assert (tmp_path / "new/a.de").read_text() == "Katze rot grün groß\n\n"


@pytest.mark.slow
def test_the_cross_attention_follows_the_words(trained, tmp_path):
    source, target, weights = TranslationRun(trained).cross_attention("red big dog cat")
    assert (source[0], target[0]) == ("▁red", "▁Katze")
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)
    assert weights[0].mean(0)[:4].argmax(-1).tolist() == [3, 2, 1, 0]
    translation("attention", trained, "$^{", "--out", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").format == "PNG"
    np.testing.assert_allclose(
        plot_cross_attention(source, target, weights).axes[0].images[0].get_array(), weights[0].mean(0)
    )


@pytest.mark.parametrize(("name", "millions"), [("base", 63), ("big", 214)])
def test_the_papers_models_have_their_sizes_and_lower_for_cuda(name, millions, as_if_on_a_gpu):
    def outlined(settings):
        config = layered(Config(), ROOT / f"experiments/translation/wmt14_{name}.toml", settings)
        return config, *abstract_model(partial(Translator, config.model, config.data.vocabulary, config.data.length))

    assert sum(x.size for x in jax.tree.leaves(outlined({})[2])) / 1e6 == pytest.approx(millions, abs=1)
    config, graph, weights = outlined({"train.batch_size": 2, "model.layers": 1, "model.encoder_layers": 1})
    batch = devices.from_hosts(Rows([([2] * 21, [3] * 9)], config.data.length, 1)[np.zeros(2, int)])
    state = abstract_state(weights, config.train, config.optimizer)
    step = make_step(graph, weights, config.train, config.optimizer).trace(state, batch, 0, 1)
    search = jax.jit(lambda w, sources: beam_search(nnx.merge(graph, w), sources, jnp.full(4, 9), 9, Search()))
    for traced in (step, search.trace(weights, padded(SOURCES, 7))):
        assert "bf16" in traced.lower(lowering_platforms=("cuda",)).as_text()
