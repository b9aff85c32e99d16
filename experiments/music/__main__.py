"""python -m experiments.music COMMAND"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from image_transformer.commands import CommandLine, config_from
from image_transformer.messages import counted, require, say


def train(args: argparse.Namespace) -> None:
    """Train, or resume."""
    from experiments.music import run

    trained = run.train(config_from(args, run.Config(), {"model.kind": args.model}), args.out)
    print(f"{trained.nll(trained.pieces()):.4f} nats/token on the validation split, at step {trained.step:,}")


def evaluate(args: argparse.Namespace) -> None:
    """Measure nats per token."""
    from experiments.music.run import MusicRun

    result = MusicRun(args.run).evaluate(args.split, args.data)
    text = "{nll:.4f} nats/token on " + counted(result["pieces"], "piece")
    text += " ({split}), at step {step:,}, the {checkpoint} checkpoint"
    text += ", trained with augmentation" * result["augmented"]
    if "nll_beyond" in result:
        text += "\n{nll_inside:.4f} late in the training length, {nll_beyond:.4f} beyond; "
        text += counted(result["long_pieces"], "piece")
    print(json.dumps(result) if args.json else text.format(**result))


def generate(args: argparse.Namespace) -> None:
    """Write MIDI and a piano roll."""
    require(args.out.suffix.lower() in (".mid", ".midi"), f"--out ends in .mid, not {args.out}.")
    require(not args.opening or args.opening.resolve() != args.out.resolve(), "--out would overwrite the opening.")
    require(args.keep is None or args.keep >= 1, f"--keep must be at least 1, not {args.keep}.")
    roll = args.out.with_suffix(".png")
    require(args.out.exists() or not roll.exists(), f"The piano roll would overwrite {roll}. Choose another --out.")
    from matplotlib.figure import Figure

    from experiments.music.midi import write_midi
    from experiments.music.plots import plot_piano_roll
    from experiments.music.run import MusicRun
    from image_transformer.commands.outputs import require_harmless
    from image_transformer.plots import save_figure

    run = MusicRun(args.run)
    for out in (args.out, roll):
        require_harmless(out, [run.folder])
    opening = run.encoding.opening(args.opening)[: args.keep] if args.opening else None
    count = 2 * run.config.data.length if args.tokens is None else args.tokens
    tokens = run.generate(count, args.temperature, args.seed, opening)
    notes = run.encoding.decode(tokens)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_midi(args.out, notes)
    figure = Figure(figsize=(12, 4), dpi=120, layout="constrained")
    plot_piano_roll(notes, 0 if opening is None else run.encoding.onsets(opening)[0][-1], figure.subplots())
    save_figure(figure, roll)
    origin = f"step {run.step:,}, the {run.checkpoint} checkpoint"
    say(f"Wrote {counted(len(notes), 'note')} from {origin}, to {args.out} and {roll}.")


def main(arguments: Sequence[str] | None = None) -> None:
    line = CommandLine("music", "The Music Transformer, on chorales or MIDI files.", ["mido"])
    add = line.training(train, data="a JSON file of chorales or its folder, or a folder of MIDI files")
    add("--model", choices=["relative", "absolute", "lstm"], help="(default: relative)")
    line.evaluating(evaluate, split="validation")

    add = line.on_a_run(generate)
    add("--out", type=Path, required=True, metavar="FILE.mid", help="the piano roll goes beside it, as FILE.png")
    add("--opening", type=Path, metavar="FILE.mid", help="music to continue")
    add("--keep", type=int, metavar="N", help="only the opening's first N tokens")
    add("--tokens", type=int, metavar="N", help="new ones (default: twice the training length)")
    add("--temperature", type=float, default=1.0, metavar="T")
    add("--seed", type=int, default=0, metavar="N")
    line.run(arguments)


if __name__ == "__main__":
    main()
