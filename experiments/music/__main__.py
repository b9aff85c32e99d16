"""python -m experiments.music COMMAND"""

import argparse
import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from experiments.music.config import Config
from image_transformer.cli import Parser, carry_out
from image_transformer.config_file import layered, parse_override
from image_transformer.errors import require
from image_transformer.files import replacing
from image_transformer.messages import say


def train(args: argparse.Namespace) -> None:
    flags = {
        "data.source": args.data,
        "train.steps": args.steps,
        "train.minutes": args.minutes,
        "model.kind": args.model,
    }
    overrides = dict(map(parse_override, args.set)) | {key: value for key, value in flags.items() if value is not None}
    config = layered(Config(), args.experiment, overrides)
    from experiments.music import run

    trained = run.train(config, args.out)
    print(f"{trained.nll(trained.pieces()):.4f} nats/token on the validation split, at step {trained.step:,}")


def evaluate(args: argparse.Namespace) -> None:
    from experiments.music.run import MusicRun

    run = MusicRun(args.run)
    pieces, length = run.pieces(args.split, args.data), run.config.data.length
    result = {"nll": run.nll(pieces), "split": args.split, "pieces": len(pieces), "tokens": sum(map(len, pieces))}
    result |= {"step": run.step, "checkpoint": run.checkpoint, "augmented": run.config.data.augment}
    text = "{nll:.4f} nats/token on {pieces} pieces ({split}), at step {step:,}, the {checkpoint} checkpoint"
    text += ", trained with augmentation" * run.config.data.augment
    if len(losses := run.loss_by_position(pieces)):
        # The first half is left out: with little to go on yet, it would flatter what lies beyond.
        result |= {
            "nll_inside": float(losses[length // 2 : length].mean()),
            "nll_beyond": float(losses[length:].mean()),
        }
        result["long_pieces"] = sum(len(piece) >= 2 * length for piece in pieces)
        text += "\n{nll_inside:.4f} late in the training length, {nll_beyond:.4f} beyond; {long_pieces} pieces"
    print(json.dumps(result) if args.json else text.format(**result))


def generate(args: argparse.Namespace) -> None:
    require(args.out.suffix.lower() in (".mid", ".midi"), f"--out ends in .mid, not {args.out}.")
    require(not args.opening or args.opening.resolve() != args.out.resolve(), "--out would overwrite the opening.")
    require(args.keep is None or args.keep >= 1, f"--keep must be at least 1, not {args.keep}.")
    roll = args.out.with_suffix(".png")
    require(args.out.exists() or not roll.exists(), f"The piano roll would overwrite {roll}. Choose another --out.")
    from matplotlib.figure import Figure

    from experiments.music.midi import write_midi
    from experiments.music.plots import plot_piano_roll
    from experiments.music.run import MusicRun

    run = MusicRun(args.run)
    source = Path(run.config.data.source)
    require(source not in args.out.resolve().parents, f"--out would add to the run's own data in {source}.")
    opening = run.encoding.opening(args.opening)[: args.keep] if args.opening else None
    count = 2 * run.config.data.length if args.tokens is None else args.tokens
    tokens = run.generate(count, args.temperature, args.seed, opening)
    notes = run.encoding.decode(tokens)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_midi(args.out, notes)
    figure = Figure(figsize=(12, 4), dpi=120, layout="constrained")
    plot_piano_roll(notes, 0 if opening is None else run.encoding.onsets(opening)[0][-1], figure.subplots())
    with replacing(roll) as partial:
        figure.savefig(partial)
    say(
        f"Wrote {len(notes):,} notes from step {run.step:,}, the {run.checkpoint} checkpoint, to {args.out} and {roll}."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    root = Parser(prog="python -m experiments.music", description="The Music Transformer, on chorales or MIDI files.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for function, summary in (
        (train, "Train, or resume."),
        (evaluate, "Measure nats per token."),
        (generate, "Write MIDI and a piano roll."),
    ):
        parsers[function] = commands.add_parser(function.__name__, help=summary, description=summary)
        parsers[function].set_defaults(command=function)

    add, length = parsers[train].add_argument, parsers[train].add_mutually_exclusive_group().add_argument
    add("experiment", nargs="?", metavar="EXPERIMENT.toml")
    add("--data", help="a JSON file of chorales or its folder, or a folder of MIDI files")
    add("--out", required=True, metavar="RUN")
    add("--model", choices=["relative", "absolute", "lstm"], help="(default: relative)")
    length("--steps", type=int, metavar="N")
    length("--minutes", type=float, metavar="M", help=f"(default: {Config().train.minutes:g})")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.length=2048")

    add = parsers[evaluate].add_argument
    add("run", metavar="RUN")
    add("--data", help="(default: the run's own)")
    add("--split", choices=["train", "validation", "test"], default="validation")
    add("--json", action="store_true", help="print one JSON object")

    add = parsers[generate].add_argument
    add("run", metavar="RUN")
    add("--out", type=Path, required=True, metavar="FILE.mid", help="the piano roll goes beside it, as FILE.png")
    add("--opening", type=Path, metavar="FILE.mid", help="music to continue")
    add("--keep", type=int, metavar="N", help="only the opening's first N tokens")
    add("--tokens", type=int, metavar="N", help="new ones (default: twice the training length)")
    add("--temperature", type=float, default=1.0, metavar="T")
    add("--seed", type=int, default=0, metavar="N")
    args = root.parse_args(arguments)
    if not find_spec("mido"):
        root.exit(1, 'error: This experiment needs its extra: pip install ".[music]".\n')
    carry_out(args)


if __name__ == "__main__":
    main()
