"""python -m experiments.translation COMMAND"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.translation import Search
from image_transformer.commands import CommandLine, config_from, figure_path
from image_transformer.files import text_of, write_whole
from image_transformer.messages import counted, require, say

SCORES = """{bleu:.2f} BLEU on {count} ({split}), at step {step:,}: {signature}
{bleu_lowercased_tokenised:.2f} lowercased and tokenised"""


def train(args: argparse.Namespace) -> None:
    """Train, or resume."""
    from experiments.translation import run

    languages = {"data.source_language": args.source, "data.target_language": args.target}
    trained = run.train(config_from(args, run.Config(), languages), args.out)
    say(f"The best checkpoint is at step {trained.step:,}. For its BLEU: evaluate {args.out}")


def evaluate(args: argparse.Namespace) -> None:
    """Measure BLEU."""
    from experiments.translation.run import TranslationRun

    result = TranslationRun(args.run).evaluate(args.split, args.data, Search(args.beams, args.length_penalty))
    print(json.dumps(result) if args.json else SCORES.format(count=counted(result["sentences"], "sentence"), **result))


def translate(args: argparse.Namespace) -> None:
    """Write one line of translation for each line of text."""
    if args.out:
        require(not args.data or args.out.resolve() != args.data.resolve(), "--out would overwrite the text.")
        require(not args.out.is_dir() and args.out.suffix != ".gz", f"--out is a plain text file, not {args.out}.")
    from experiments.translation.corpus import lines_in, read_lines
    from experiments.translation.run import TranslationRun
    from image_transformer.commands.outputs import require_harmless

    run = TranslationRun(args.run)
    if args.out:
        require_harmless(args.out, [run.folder])
    lines = read_lines(args.data) if args.data else lines_in(sys.stdin.buffer.read(), "the input")
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(f"{line}\n" for line in run.translate(lines, Search(args.beams, args.length_penalty)))
    if args.out:
        write_whole(args.out, text)
    else:
        sys.stdout.buffer.write(text.encode())


def attention(args: argparse.Namespace) -> None:
    """Translate a sentence, and plot the cross-attention."""
    from experiments.translation.plots import plot_cross_attention
    from experiments.translation.run import TranslationRun
    from image_transformer.commands.outputs import require_harmless
    from image_transformer.plots import save_figure

    sentence, run = text_of(os.fsencode(args.sentence), "the sentence"), TranslationRun(args.run)
    require_harmless(args.out, [run.folder])
    save_figure(plot_cross_attention(*run.cross_attention(sentence)), args.out)
    say(f"Wrote {args.out}.")


def main(arguments: Sequence[str] | None = None) -> None:
    modules = "sentencepiece", "sacrebleu", "sacremoses"
    line = CommandLine("translation", "The original Transformer, on parallel text.", modules)
    add = line.training(train, data="a folder with train.en and train.de, say, or tfds:NAME")
    add("--source", metavar="LANGUAGE", help="(default: en)")
    add("--target", metavar="LANGUAGE", help="(default: de)")

    evaluating, translating = line.evaluating(evaluate, split="test"), line.on_a_run(translate)
    translating("--data", type=Path, metavar="FILE", help="(default: standard input)")
    translating("--out", type=Path, metavar="FILE", help="(default: standard output)")
    for add in (evaluating, translating):
        add("--beams", type=int, default=Search().beams, metavar="N", help="1 is greedy (default: %(default)s)")
        add("--length-penalty", type=float, default=Search().length_penalty, metavar="A", help="(default: %(default)s)")

    add = line.on_a_run(attention)
    add("sentence", metavar="SENTENCE")
    add("--out", type=figure_path, required=True, metavar="FILE.png")
    line.run(arguments)


if __name__ == "__main__":
    main()
