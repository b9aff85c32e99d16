"""Training a translator, and what can be done with a trained one."""

import re
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sacrebleu.metrics import BLEU
from sacremoses import MosesPunctNormalizer, MosesTokenizer

from experiments.translation import CPU_BEAMS, OTHER_BEAMS, Search
from experiments.translation.config import Config, DataConfig
from experiments.translation.corpus import Corpus, Pairs, source_digests, tidy
from experiments.translation.model import Translator, beam_search
from experiments.translation.subwords import PAD, Encoded, Rows, Subwords, Tokens, join_pairs, padded
from image_transformer import devices
from image_transformer.data.splits import digests, fingerprint
from image_transformer.messages import counted, progress, require, say
from image_transformer.training import Job, RunFolder, TrainedModel, begin, build, by_length, open_run, restore

SUBWORDS = "subwords.model"  # in a run folder
USUAL = Search()
BETWEEN_SENTENCES = re.compile(r"(?:(?<=[a-z]{3}\.)|(?<=[!?])) (?=[A-Z])")  # not after Mr. or p.m.


def train(config: Config, out: str | Path) -> "TranslationRun":
    require(config.data.source, "Name the text with --data.")
    config = begin(folder := RunFolder(out), config)
    if not config.data.source.startswith("tfds:"):
        config = replace(config, data=config.data.replace(source=Path(config.data.source).expanduser().resolve()))
    # A run keeps its vocabulary, whatever another version of the library would learn.
    kept = Subwords.read(folder.path / SUBWORDS) if folder.checkpoints.steps() else None
    subwords, examples, metadata, sources = prepared(config.data, kept)
    model = build(partial(Translator, config.model, len(subwords), config.data.length), config.train.seed)
    files = {SUBWORDS: subwords.stored}
    Job(config, model, *examples, "nats_per_token", {"translation": metadata}, sources, files).fit(folder)
    return TranslationRun(out)


def prepared(data: DataConfig, subwords: Subwords | None) -> tuple[Subwords, tuple[Rows, Rows], dict, np.ndarray]:
    """The vocabulary, the examples, the run's metadata and the sources' digests. The text itself is let go."""
    splits = Corpus(data).splits()
    require(any(map(all, splits["train"])), f"{data.source} has too few different pairs to train on.")
    subwords = subwords or Subwords.learn(splits["train"], data.vocabulary)
    names = "train", "validation"
    training, validation = (usable(splits[name], subwords, data.length, name) for name in names)
    say(f"{counted(len(training), 'training pair')}, in a vocabulary of {len(subwords):,} subwords.")
    longest = max(len(source) for source, _ in training)
    training = join_pairs(training, data.joined, longest)
    hashes = (digests("\n".join(pair).encode() for pair in splits[name]) for name in names)
    metadata = {"fingerprint": fingerprint(*hashes), "longest": longest}
    examples = Rows(training, data.length, data.buckets), Rows(validation, data.length, buckets=1)
    return subwords, examples, metadata, source_digests(splits["train"])


def usable(pairs: Pairs, subwords: Subwords, length: int, split: str) -> Encoded:
    encoded = zip(*(subwords.encode([pair[side] for pair in pairs]) for side in (0, 1)), strict=True)
    kept = [(source, target) for source, target in encoded if 1 < len(source) <= length and 1 < len(target) <= length]
    fault = f"a side that is empty or longer than data.length, {length} subwords"
    require(kept, f"Every pair of the {split} split has {fault}.")
    if len(kept) < len(pairs):
        say(f"Leaving out {counted(len(pairs) - len(kept), 'pair')} of the {split} split, for {fault}.")
    return kept


def in_sentences(line: str) -> list[str]:
    """Training joins sentences mostly in twos, and the model mixes up a line of more."""
    sentences = BETWEEN_SENTENCES.split(line)
    return sentences if len(sentences) > 2 else [line]


class TranslationRun(TrainedModel[Config]):
    def __init__(self, path: str | Path) -> None:
        folder, config = open_run(path, "translation", Config())
        self.subwords, length = Subwords.read(folder.path / SUBWORDS), config.data.length
        super().__init__(*restore(folder, config, partial(Translator, config.model, len(self.subwords), length)))
        self.longest = min(folder.record["translation"]["longest"], length // 2)  # a translation needs room to grow
        self.searches: dict[Search, Any] = {}

    def translate(self, lines: list[str], search: Search = USUAL) -> list[str]:
        """Translate each line. A line of more subwords than `longest` is translated in stretches."""
        require(not isinstance(lines, str), "translate takes a list of lines.")
        sentences = [in_sentences(tidy(line)) for line in lines]
        encoded = iter(self.subwords.encode(list(chain(*sentences))))
        cut = partial(self.subwords.in_stretches, longest=self.longest)
        stretches = [[stretch for _ in own for stretch in cut(next(encoded))] for own in sentences]
        if long := sum(len(own) > len(whole) for own, whole in zip(stretches, sentences, strict=True)):
            say(f"Lines of {self.longest} subwords or more are translated in stretches: {long:,} here.")
        texts = map(self.subwords.decode, self.search([stretch for own in stretches for stretch in own], search))
        return [tidy(" ".join(next(texts) for _ in own)) for own in stretches]

    def search(self, sources: list[Tokens], search: Search = USUAL) -> list[list[int]]:
        """A translation has at most twice its source's subwords, and ten more."""
        search.check()
        longest, found = self.config.data.length, dict[int, list[int]]()

        def translations(model: Translator, sources: jax.Array) -> jax.Array:
            sources = sources[:, :longest]  # learned positions end there
            limits = jnp.minimum(2 * (sources != PAD).sum(1) + 10, longest)
            return beam_search(model, sources, limits, min(2 * sources.shape[1] + 10, longest), search)

        compiled = self.searches.setdefault(search, self.compiled(translations))
        beams = CPU_BEAMS if devices.platform() == "cpu" else OTHER_BEAMS
        size = max(beams // search.beams, 1) * jax.device_count()
        with progress("Translating", len(sources), "sentence") as bar:
            for number, tokens in by_length(compiled, padded, sources, list(map(len, sources)), 16, size):
                found[number] = tokens[tokens != PAD].tolist()
                bar.update()
        return [found[number] for number in range(len(sources))]

    def evaluate(self, split: str = "test", data: str | None = None, search: Search = USUAL) -> dict[str, Any]:
        if not data and self.config.data.source.startswith("tfds:"):
            from image_transformer.data.tfds import require_at_hand  # slow to import

            require_at_hand(self.config.data.source, self.config.data.data_dir)
        pairs = Corpus(self.config.data.replace(source=data or self.config.data.source)).read(split)
        require(pairs, f"The {split} split is empty.")
        if not split.lower().startswith("train"):
            pairs = [pairs[n] for n in self.unseen(source_digests(pairs), "sentences")]
        sources, references = map(list, zip(*pairs, strict=True))
        scores = bleu_scores(self.translate(sources, search), references, self.config.data.target_language)
        return scores | {"split": split, "sentences": len(pairs), "step": self.step, **search._asdict()}

    def cross_attention(self, sentence: str) -> tuple[list[str], list[str], np.ndarray]:
        """The subwords of the sentence and of its translation, and [layers, heads, target, source] weights."""
        source, longest = self.subwords.encode([tidy(sentence)])[0], self.longest
        require(1 < len(source) <= longest, f"A sentence has 1 to {longest - 1} subwords, not {len(source) - 1}.")
        target = self.search([source])[0]
        weights = self.on_one_device(Translator.cross_attention)(np.array([source]), np.array([target]))[0]
        return self.subwords.spelled(source), self.subwords.spelled(target), np.asarray(weights)


def bleu_scores(translations: list[str], references: list[str], language: str) -> dict[str, Any]:
    normaliser, tokeniser = MosesPunctNormalizer(language), MosesTokenizer(language)

    def tokenised(lines: list[str]) -> list[str]:
        return [tokeniser.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines]

    cased, lowercased = BLEU(tokenize="zh" if language == "zh" else "13a"), BLEU(tokenize="none", force=True)
    return {
        "bleu": cased.corpus_score(translations, [references]).score,
        "signature": str(cased.get_signature()),
        "bleu_lowercased_tokenised": lowercased.corpus_score(tokenised(translations), [tokenised(references)]).score,
    }
