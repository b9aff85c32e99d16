"""The commands and their options. Each imports JAX only when it runs, so that --help is quick."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import image_transformer as it
from image_transformer.commands import command_line
from image_transformer.commands.command_line import AddOption, Command, Parser, figure_path, local_path, with_flags
from image_transformer.constants import (
    FEATURE_SIDE,
    FEATURES,
    QUALITY_SAMPLES,
    REFERENCE_IMAGES,
    UPSCALING_TEMPERATURE,
    VERSION,
)
from image_transformer.files import write_whole
from image_transformer.messages import require, say, show
from image_transformer.settings import parse_grid, parse_override

PER_STAGE = "0.9,0.8,0.7 gives each stage of a cascade its own"


def base_config(args: argparse.Namespace) -> "it.Config | it.CascadeConfig | None":
    """A stage that is trained alone starts from its stored settings, and a child from what follows from its parent."""
    alone = getattr(args, "stage", None) is not None and not args.experiment
    if not alone and not args.init_from:
        return None
    from image_transformer.cascade import stored_config
    from image_transformer.run import folder_of
    from image_transformer.training.folder import RunFolder
    from image_transformer.workflows.experiment import defaults_after

    if alone:
        require(args.out, "--stage needs the cascade's experiment, or its folder as --out.")
        if not args.init_from or RunFolder(args.out).is_cascade:
            return stored_config(RunFolder.existing(args.out))
    return defaults_after(stored_config(folder_of(args.init_from)))


def folder_for(args: argparse.Namespace, ending: str = "") -> str | Path:
    name = Path(args.experiment).stem if args.experiment else "tuned" if args.init_from else "quickstart"
    if args.data:
        name += "-" + re.sub(r"\W+", "-", Path(args.data).absolute().stem)
    return args.out or Path("runs", name + ending)


def train(args: argparse.Namespace) -> None:
    require(args.dry_run or not args.json, "--json goes with --dry-run. A run's figures are in its metrics.jsonl.")
    require(args.stage is None or args.stage >= 1, f"Stages count from 1, not {args.stage}.")
    settings = with_flags(dict(map(parse_override, args.set)), args, {"train.seed": args.seed})
    config = it.read_config(args.experiment, settings, base := base_config(args))
    if args.stage and args.minutes and args.stage <= len(getattr(config, "stages", ())):  # it gets them all
        config = it.read_config(args.experiment, settings | {f"stage{args.stage}.train.minutes": args.minutes}, base)
    if args.dry_run:
        forecast = it.dry_run(config, folder_for(args), args.init_from, stage=args.stage)
        show(json.dumps(asdict(forecast)) if args.json else forecast)
    else:
        it.train(config, folder_for(args), args.init_from, args.profile, stage=args.stage)


def sweep(args: argparse.Namespace) -> None:
    from image_transformer.config import single
    from image_transformer.training.configs import owned_keys
    from image_transformer.workflows.sweeps import under_known_names

    base, seed = base_config(args) or it.Config(), {"train.seed": args.seeds[0] if args.seeds else None}
    single(it.read_config(args.experiment, None, base), "A sweep")
    grid = parse_grid(args.set, lambda settings: owned_keys(base, args.experiment, settings))
    configs = {name: it.read_config(args.experiment, with_flags(own, args, seed), base) for name, own in grid.items()}
    out = folder_for(args, "-sweep")
    show_results(it.sweep(under_known_names(configs, out), out, args.seeds, args.init_from), args)
    say(f"The runs are in {out}, with a row for each in results.csv.")


def results(args: argparse.Namespace) -> None:
    show_results(it.sweep_results(args.sweep), args)


def show_results(results: Any, args: argparse.Namespace) -> None:
    show("\n".join(map(json.dumps, results.records())) if args.json else results.table(args.format))


def evaluate(args: argparse.Namespace) -> None:
    from image_transformer.commands import measuring

    measuring.evaluate(args)


def sample(args: argparse.Namespace) -> None:
    from image_transformer.commands import sampling

    getattr(sampling, args.name)(args)


def quality(args: argparse.Namespace) -> None:
    from image_transformer.commands import measuring

    measuring.quality(args)


def export(args: argparse.Namespace) -> None:
    from image_transformer.commands.outputs import require_harmless

    run = it.load(args.run, checkpoint=args.checkpoint)
    require_harmless(args.out, [run.folder])
    size = sum(path.stat().st_size for path in it.export(run, args.out, args.half).rglob("*") if path.is_file())
    say(f"Wrote {size / 1e6:.1f} MB to {args.out}, from the {run.checkpoint} checkpoint.")


def plot(args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    from image_transformer.commands.outputs import require_harmless
    from image_transformer.plots import save_figure
    from image_transformer.run import folder_of
    from image_transformer.workflows.report import curves_figure
    from image_transformer.workflows.results import is_sweep, runs_in

    if sweeps := [path for path in args.runs if is_sweep(path)]:
        require(len(args.runs) == 1, f"{sweeps[0]} is a sweep, which is plotted alone. Or name some of its runs.")
        require_harmless(args.out, [folder for _, _, folder in runs_in(sweeps[0])])
        figure = it.sweep_results(sweeps[0]).plot(args.against, Figure((10, 4.6), 130, layout="constrained"))
    else:
        require_harmless(args.out, map(folder_of, args.runs))
        require(not args.against, "--against is for a sweep. Runs are plotted against both steps and time.")
        figure = curves_figure(args.runs)
    save_figure(figure, args.out)
    say(f"Wrote {args.out}.")


def human_test(args: argparse.Namespace) -> None:
    require(args.out.suffix.lower() in (".html", ".htm"), f"--out ends in .html, not {args.out}.")
    from image_transformer.commands.outputs import require_harmless
    from image_transformer.evaluation.human_test import human_test_page

    run = it.load(args.run, checkpoint=args.checkpoint)
    require_harmless(args.out, [run.folder], [args.data])
    temperatures = args.temperature or ([None] if isinstance(run, it.Cascade) else [0.9, 1.0])
    page = human_test_page(run, temperatures, args.pairs, args.seconds, args.title, args.data, args.seed)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(args.out, page)
    say(f"Wrote {args.out} from step {run.step:,}, the {run.checkpoint} checkpoint. Open it in a browser.")


def benchmark(args: argparse.Namespace) -> None:
    require(min(args.batch_sizes or [1]) >= 1, "A batch size must be at least 1.")
    from image_transformer.config import single
    from image_transformer.evaluation.benchmark import benchmark

    config = single(it.read_config(args.experiment, dict(map(parse_override, args.set))), "The benchmark")
    line = (
        "{job:8} batch {batch:<5} {images_per_s:9.2f} images/s {seconds:8.3f} s   compiling {compile_seconds:4.1f} s   "
        "peak {peak_memory_mb:6,.0f} MB   {matrix_share:5.1%} utilisation (MFU) of {device}"
    )
    for row in benchmark(config, args.jobs, args.batch_sizes, args.seconds, args.plugin):
        print(json.dumps(row) if args.json else line.format(**row), flush=True)


def per_stage(text: str) -> float | list[float]:
    try:
        return [float(part) for part in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor numbers joined by commas") from None


def parser() -> Parser:
    root = Parser(prog="image-transformer", description="Train, score and sample autoregressive image models.")
    root.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Command, summary: str, hosts: bool = True) -> Parser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=function, name=name)
        command_line.add_plugin_option(subparser)
        if hosts:
            add = subparser.add_argument_group("on several hosts, each running the same command").add_argument
            add("--cluster", action="store_true", help="let JAX find the others, under Slurm, MPI or on a TPU pod")
            add("--coordinator", metavar="HOST:PORT", help="the first host's address, in place of --cluster")
            add("--hosts", type=int, metavar="N", help="with --coordinator")
            add("--host-index", type=int, metavar="I", help="with --coordinator: this host's, from 0")
        return subparser

    def on_a_run(name: str, function: Command, summary: str, hosts: bool = True) -> AddOption:
        subparser = command(name, function, summary, hosts)
        subparser.set_defaults(brief=True)  # compiling is much of its time, as it is not of training's
        add = subparser.add_argument
        add("run", metavar="RUN", help="a run's folder, an export, pretrained or pretrained:NAME")
        add("--checkpoint", default="best", help="best on validation (the default), latest or a step")
        return add

    data_help = "photos, builtin:digits, tfds:NAME, a folder of images, an .npz or .npy, or the CIFAR-10 binary release"
    training = command("train", train, "Train a model, or resume. With no arguments, the quickstart.")
    sweeping = command("sweep", sweep, "Train a grid of settings and seeds, and rank them on validation images.")
    for subparser, example in ((training, "model.width=128"), (sweeping, "model.width=64,128")):
        command_line.add_training_options(subparser, data_help, example)
        subparser.add_argument("--out", metavar="FOLDER", help="(default: one under runs/)")
        subparser.add_argument("--init-from", metavar="RUN", help="start from this run's model and weights")
    training.add_argument("--seed", type=int, metavar="N")
    training.add_argument("--stage", type=int, metavar="N", help="of a cascade: train only this one, or train it again")
    add = training.add_mutually_exclusive_group().add_argument
    add("--profile", action="store_true", help="first trace a few steps into RUN/tensorboard")
    add("--dry-run", action="store_true", help="time a few steps, print the run's size, memory and time, and stop")
    training.add_argument("--json", action="store_true", help="with --dry-run: print one JSON object")
    sweeping.add_argument("--seeds", type=int, nargs="+", default=[], metavar="N")

    summary = "Print the table of all the runs in a sweep's folder."
    (tabling := command("results", results, summary, hosts=False)).add_argument("sweep", metavar="SWEEP")
    for subparser in (sweeping, tabling):
        add = subparser.add_mutually_exclusive_group().add_argument
        add("--format", choices=["text", "markdown", "latex"], default="text", help="of the table (default: text)")
        add("--json", action="store_true", help="print one JSON object for each run")

    add = on_a_run("evaluate", evaluate, "Measure exact bits/dim. Of a sweep's folder, score the winner's seeds.")
    add("--data", help=f"{data_help} (default: the run's own)")
    add("--split", help="train, validation, test (the default), TFDS notation, or all of data without splits")
    add("--limit", type=int, metavar="N", help="score only the first N images")
    add("--batch-size", type=int, metavar="N")
    add("--native", action="store_true", help="score each picture whole, at its own size, beside PNG and WebP")
    add("--maps", type=local_path, metavar="FOLDER", help="with --native: write a map of each picture's bits")
    add(
        "--per-image", type=local_path, metavar="FILE.csv", help="write each image's name, class, bits/dim and PNG cost"
    )
    add("--unconditional", action="store_true", help="give a class-conditional run the label any")
    add("--prove", type=int, metavar="N", help="also compress the first N images, and restore them from the bytes")
    add("--upscale-images", type=int, default=256, metavar="N", help="for PSNR, SSIM and consistency (default: 256)")
    add("--temperature", type=float, default=UPSCALING_TEMPERATURE, metavar="T", help="of that (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object")

    for name, summary in (
        ("sample", "Sample images: a row for each class and temperature."),
        ("complete", "Sample part of each picture: all below some rows, or where a mask is white."),
        ("upscale", "Enlarge pictures with a super-resolution run."),
    ):
        add = on_a_run(name, sample, summary)
        if name == "sample":
            add("-n", type=int, default=16, help="images in each row (default: 16)")
        else:
            add("images", nargs="+", metavar="IMAGE", help="a picture, or anything that train's --data takes")
            add("-n", type=int, help="results for each (default: 1 for pictures that keep their size, and otherwise 4)")
            add("--average", type=int, default=1, metavar="N", help="make each result the mean of N samples")
        if name == "complete":
            either = commands.choices[name].add_mutually_exclusive_group(required=True).add_argument
            either("--keep-rows", type=int, metavar="N", help="from the top")
            either("--mask", metavar="MASK.png", help="of the pictures' size, and white where pixels are to be drawn")
        add("--out", type=local_path, required=True, metavar="PATH", help="a .png, .npy, .npz or folder")
        several: Any = "+" if name == "sample" else None
        usual = f"default: {UPSCALING_TEMPERATURE if name == 'upscale' else 1}, or a cascade's own"
        usual += f", or {UPSCALING_TEMPERATURE} for an inpainting run" * (name == "complete")
        add("--temperature", type=per_stage, nargs=several, metavar="T", help=f"0 is greedy ({usual}); {PER_STAGE}")
        add("--top-k", type=int, metavar="K", help="sample from the K likeliest values")
        add("--top-p", type=float, metavar="P", help="sample from the likeliest values that make up this share")
        add("--label", nargs=several, help="a class's name or number")
        add(
            "--guidance",
            type=per_stage,
            metavar="G",
            help=f"classifier-free: above 1, follow the label more; {PER_STAGE}",
        )
        if name == "sample":
            add("--stages", action="store_true", help="of a cascade: show every stage's image, side by side")
        add("--size", type=int, nargs="+", metavar="PIXELS", help="a side, or height and width, other than the run's")
        add("--seed", type=int, default=0, metavar="N")

    summary = "Measure how real samples look. RUN may also be a folder or an array of any model's samples."
    add = on_a_run("quality", quality, summary, hosts=False)
    add("--data", help=f"the real images: {data_help} (default: the run's own)")
    add("-n", type=int, help=f"samples at each setting (default: {QUALITY_SAMPLES}, or all that are stored)")
    add("--temperature", type=per_stage, nargs="+", default=[None], metavar="T", help=PER_STAGE)
    add("--guidance", type=per_stage, nargs="+", default=[None], metavar="G", help=PER_STAGE)
    add("--seed", type=int, default=0, metavar="N")
    add(
        "--features", default=FEATURES, metavar="MODEL", help="DINOv2, on the hub or in a folder (default: %(default)s)"
    )
    add("--side", type=int, default=FEATURE_SIDE, metavar="PIXELS", help="at which it sees them (default: %(default)s)")
    add("--reference", type=int, default=REFERENCE_IMAGES, metavar="N", help="training images (default: %(default)s)")
    add(
        "--copies",
        type=local_path,
        metavar="FILE.png",
        help="show the samples nearest to training images, beside those",
    )
    add("--store", action="store_true", help="of a cascade: keep the setting with the lowest Fréchet distance")
    add("--json", action="store_true", help="print one JSON object for each setting")

    add = on_a_run("export", export, "Write a run's weights as safetensors, with a model card.", hosts=False)
    add("--out", type=local_path, required=True, metavar="FOLDER")
    add("--half", action="store_true", help="round the weights to float16, which halves their size")

    add = command("plot", plot, "Plot runs' learning curves, or a sweep's means over seeds.", hosts=False).add_argument
    add("runs", nargs="+", metavar="RUN", help="or one sweep's folder")
    add("--against", metavar="KEY", help="for a sweep's scores: a setting, compute, seconds, steps or parameters")
    add("--out", type=figure_path, required=True, metavar="FILE.png", help="or .pdf or .svg")

    add = on_a_run("human-test", human_test, "Write a web page that asks which picture is real.", hosts=False)
    add("--out", type=local_path, required=True, metavar="FILE.html")
    add("--data", help="whose test split gives the real pictures (default: the run's own)")
    add("--temperature", type=float, nargs="+", metavar="T", help="(default: 0.9 1, or a cascade's own)")
    add("--pairs", type=int, default=25, metavar="N", help="at each temperature (default: 25)")
    add("--seconds", type=float, default=1.0, help="for which a pair shows (default: 1)")
    add("--title", default="Which picture is real?")
    add("--seed", type=int, default=0, metavar="N")

    add = command("benchmark", benchmark, "Time an experiment's model on random images.", hosts=False).add_argument
    add("experiment", nargs="?", metavar="EXPERIMENT", help=command_line.EXPERIMENT)
    jobs = ["train", "score", "sample", "complete"]
    add("--jobs", nargs="+", choices=jobs, default=jobs[:3], metavar="JOB", help=f"of {', '.join(jobs)}")
    add("--batch-sizes", type=int, nargs="+", metavar="N", help="(default: a few that suit the device)")
    add("--seconds", type=float, default=4, help="to time each row for, at least (default: 4)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.size=64")
    add("--json", action="store_true", help="print one JSON object for each row")
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    command_line.carry_out(parser().parse_args(arguments))
