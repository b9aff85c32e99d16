"""The commands. Each imports JAX only once its arguments have been checked."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import image_transformer as it
from image_transformer.config_file import parse_override
from image_transformer.errors import UserError, require
from image_transformer.files import cache_root


def train(args: argparse.Namespace) -> None:
    flags = {
        "data.source": args.data,
        "train.steps": args.steps,
        "train.minutes": args.minutes,
        "train.seed": args.seed,
    }
    overrides = dict(map(parse_override, args.set)) | {key: v for key, v in flags.items() if v is not None}
    base = it.Config(model=it.load(args.init_from).config.model) if args.init_from else None
    config = it.read_config(args.experiment, overrides, base)

    name = args.experiment.stem if args.experiment else "quickstart"
    if args.data:
        name += "-" + re.sub(r"\W+", "-", Path(args.data).absolute().stem)
    it.train(config, args.out or Path("runs", name), args.init_from, args.profile)


def evaluate(args: argparse.Namespace) -> None:
    options = (args.data, args.split, args.limit, args.batch_size, args.upscale_images, args.temperature)
    score = it.evaluate(it.load(args.run), *options)
    print(json.dumps(asdict(score)) if args.json else score)


def draw(args: argparse.Namespace) -> None:
    from image_transformer import drawing_commands

    getattr(drawing_commands, args.name)(args)


def benchmark(args: argparse.Namespace) -> None:
    config = it.read_config(args.experiment, dict(map(parse_override, args.set)))
    require(min(args.batch_sizes or [1]) >= 1, "A batch size must be at least 1.")
    from image_transformer.benchmark import benchmark

    line = (
        "{job:8} batch {batch:<5} {images_per_s:9.2f} images/s {seconds:8.3f} s   compiling {compile_seconds:4.1f} s   "
        "peak {peak_memory_mb:6,.0f} MB   {matrix_share:5.1%} of the matrix rate of {device}"
    )
    for row in benchmark(config, args.jobs, args.batch_sizes, args.seconds):
        print(json.dumps(row) if args.json else line.format(**row), flush=True)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def parser() -> Parser:
    root = Parser(prog="image-transformer", description="Train, score and sample autoregressive image models.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[[argparse.Namespace], None], summary: str) -> Parser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=function, name=name)
        return subparser

    data_help = "photos, tfds:NAME, a folder of images, an .npz or .npy, or the CIFAR-10 binary release"
    training = command("train", train, "Train a model, or resume. With no arguments, the quickstart.")
    add, length = training.add_argument, training.add_mutually_exclusive_group().add_argument
    add("experiment", nargs="?", type=Path, metavar="EXPERIMENT.toml")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: under runs/)")
    add("--data", help=data_help)
    length("--steps", type=int, metavar="N")
    length("--minutes", type=float, metavar="M", help="take as many steps as fit, compilation apart")
    add("--seed", type=int, metavar="N")
    add("--init-from", metavar="RUN", help="start from this run's model and weights")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as model.width=128")
    add("--profile", action="store_true", help="first trace a few steps into RUN/tensorboard")

    add = command("evaluate", evaluate, "Measure exact bits/dim.").add_argument
    add("run", metavar="RUN")
    add("--data", help=f"{data_help} (default: the run's own)")
    add("--split", help="train, validation, test, all, or one in TFDS notation (default: test)")
    add("--limit", type=int, metavar="N", help="score only the first N images")
    add("--batch-size", type=int, metavar="N")
    add("--upscale-images", type=int, default=256, metavar="N", help="for PSNR, SSIM and consistency (default: 256)")
    add("--temperature", type=float, default=0.7, metavar="T", help="of that upscaling (default: 0.7)")
    add("--json", action="store_true", help="print one JSON object")

    for name, count, summary in (
        ("sample", 16, "Draw images: a row for each class and temperature."),
        ("complete", 4, "Draw the rest of pictures, keeping their top rows."),
        ("upscale", 4, "Enlarge pictures with a super-resolution run."),
    ):
        add = command(name, draw, summary).add_argument
        add("run", metavar="RUN")
        if name != "sample":
            add("images", nargs="+", metavar="IMAGE", help="a picture, or anything that train's --data takes")
        if name == "complete":
            add("--keep-rows", type=int, required=True, metavar="N", help="of the picture at the model's size")
        add("--out", type=Path, required=True, metavar="PATH", help="a .png sheet, an .npy array, or a folder")
        add("-n", type=int, default=count, help=f"images in each row (default: {count})")
        several: Any = "+" if name == "sample" else None
        one = [1.0] if several else 1.0
        add("--temperature", type=float, nargs=several, default=one, metavar="T", help="0 is greedy (default: 1)")
        add("--top-k", type=int, metavar="K", help="draw from the K likeliest values")
        add("--top-p", type=float, metavar="P", help="draw from the likeliest values that make up this share")
        if name != "upscale":
            add("--label", nargs=several, help="a class's name or number")
            add("--guidance", type=float, default=1.0, metavar="G", help="above 1, follow the label more closely")
        add("--size", type=int, nargs="+", metavar="PIXELS", help="a side, or height and width, other than the run's")
        add("--seed", type=int, default=0, metavar="N")

    add = command("benchmark", benchmark, "Time an experiment's model on random images.").add_argument
    add("experiment", nargs="?", type=Path, metavar="EXPERIMENT.toml")
    jobs = ["train", "score", "sample", "complete"]
    add("--jobs", nargs="+", choices=jobs, default=jobs[:3], metavar="JOB", help=f"of {', '.join(jobs)}")
    add("--batch-sizes", type=int, nargs="+", metavar="N", help="(default: a few that suit the device)")
    add("--seconds", type=float, default=4, help="to time each row for, at least (default: 4)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.size=64")
    add("--json", action="store_true", help="print one JSON object for each row")
    return root


def keep_compiled_programs() -> None:
    """JAX reads these when it is imported. Only the commands set them: a library should leave its host's alone."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_root() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")


def main(arguments: Sequence[str] | None = None) -> None:
    args = parser().parse_args(arguments)
    keep_compiled_programs()
    try:
        args.command(args)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        sys.exit(130)
