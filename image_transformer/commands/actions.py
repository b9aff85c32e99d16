"""What each command does. Each imports JAX only once its arguments have been checked."""

import argparse
import json
import re
from dataclasses import asdict
from pathlib import Path

import image_transformer as it
from image_transformer.commands.options import with_flags
from image_transformer.config_file import Settings, parse_grid, parse_override
from image_transformer.errors import require
from image_transformer.files import write_whole
from image_transformer.messages import say, show


def config_from(args: argparse.Namespace, settings: Settings, seed: int | None) -> it.Config:
    base = None
    if args.init_from:
        from image_transformer.trained.run import folder_of
        from image_transformer.workflows.fine_tuning import defaults_after

        base = defaults_after(folder_of(args.init_from).read_config(it.Config()))
    return it.read_config(args.experiment, with_flags(settings, args, {"train.seed": seed}), base)


def folder_for(args: argparse.Namespace, ending: str = "") -> str | Path:
    name = Path(args.experiment).stem if args.experiment else "tuned" if args.init_from else "quickstart"
    if args.data:
        name += "-" + re.sub(r"\W+", "-", Path(args.data).absolute().stem)
    return args.out or Path("runs", name + ending)


def train(args: argparse.Namespace) -> None:
    config = config_from(args, dict(map(parse_override, args.set)), args.seed)
    require(args.dry_run or not args.json, "--json goes with --dry-run. A run's figures are in its metrics.jsonl.")
    if args.dry_run:
        forecast = it.dry_run(config, folder_for(args), args.init_from)
        show(json.dumps(asdict(forecast)) if args.json else forecast)
    else:
        it.train(config, folder_for(args), args.init_from, args.profile)


def sweep(args: argparse.Namespace) -> None:
    seed = args.seeds[0] if args.seeds else None
    configs = {name: config_from(args, settings, seed) for name, settings in parse_grid(args.set).items()}
    from image_transformer.workflows.sweeps import sweep_table

    show(sweep_table(it.sweep(configs, folder_for(args, "-sweep"), args.seeds, args.init_from)))


def evaluate(args: argparse.Namespace) -> None:
    options = (args.data, args.split, args.limit, args.batch_size, args.upscale_images, args.temperature)
    score = it.evaluate(it.load(args.run, checkpoint=args.checkpoint), *options, args.unconditional, args.prove)
    fields = asdict(score)
    proof = fields.pop("proof") or {}
    show(json.dumps(fields | proof) if args.json else score)
    require(not score.proof or score.proof.proof_holds, "The proof fails, so this model's scores cannot be trusted.")


def draw(args: argparse.Namespace) -> None:
    from image_transformer.commands import drawing

    getattr(drawing, args.name)(args)


def plot(args: argparse.Namespace) -> None:
    from image_transformer.commands.outputs import require_harmless
    from image_transformer.plots.canvas import save_figure
    from image_transformer.trained.run import folder_of
    from image_transformer.workflows.reports import curves_figure

    require_harmless(args.out, map(folder_of, args.runs))
    save_figure(curves_figure(args.runs), args.out)
    say(f"Wrote {args.out}.")


def human_test(args: argparse.Namespace) -> None:
    require(args.out.suffix.lower() in (".html", ".htm"), f"--out ends in .html, not {args.out}.")
    from image_transformer.commands.outputs import require_harmless
    from image_transformer.measuring.human_test import human_test_page

    run = it.load(args.run, checkpoint=args.checkpoint)
    require_harmless(args.out, [run.folder], [args.data])
    page = human_test_page(run, args.temperature, args.pairs, args.seconds, args.title, args.data, args.seed)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(args.out, page)
    say(f"Wrote {args.out} from step {run.step:,}, the {run.checkpoint} checkpoint. Open it in a browser.")


def benchmark(args: argparse.Namespace) -> None:
    config = it.read_config(args.experiment, dict(map(parse_override, args.set)))
    require(min(args.batch_sizes or [1]) >= 1, "A batch size must be at least 1.")
    from image_transformer.measuring.benchmark import benchmark

    line = (
        "{job:8} batch {batch:<5} {images_per_s:9.2f} images/s {seconds:8.3f} s   compiling {compile_seconds:4.1f} s   "
        "peak {peak_memory_mb:6,.0f} MB   {matrix_share:5.1%} of the matrix rate of {device}"
    )
    for row in benchmark(config, args.jobs, args.batch_sizes, args.seconds):
        print(json.dumps(row) if args.json else line.format(**row), flush=True)
