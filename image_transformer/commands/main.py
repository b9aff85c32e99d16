"""The commands and their options."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from image_transformer.commands.actions import benchmark, draw, evaluate, human_test, plot, sweep, train
from image_transformer.commands.options import Parser, add_training_options, figure_path, local_path
from image_transformer.commands.process import carry_out
from image_transformer.config import UPSCALING_TEMPERATURE


def parser() -> Parser:
    root = Parser(prog="image-transformer", description="Train, score and sample autoregressive image models.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[[argparse.Namespace], None], summary: str, hosts: bool = True) -> Parser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=function, name=name)
        if hosts:
            add = subparser.add_argument_group("on several hosts, each running the same command").add_argument
            add("--cluster", action="store_true", help="let JAX find the others, under Slurm, MPI or on a TPU pod")
            add("--coordinator", metavar="HOST:PORT", help="the first host's address, in place of --cluster")
            add("--hosts", type=int, metavar="N", help="with --coordinator")
            add("--host-index", type=int, metavar="I", help="with --coordinator: this host's, from 0")
        return subparser

    def command_on_a_run(
        name: str, function: Callable[[argparse.Namespace], None], summary: str, hosts: bool = True
    ) -> Parser:
        subparser = command(name, function, summary, hosts)
        subparser.add_argument("run", metavar="RUN", help="a run's folder, or pretrained")
        subparser.add_argument(
            "--checkpoint", default="best", help="best on validation (the default), latest or a step"
        )
        return subparser

    data_help = "photos, tfds:NAME, a folder of images, an .npz or .npy, or the CIFAR-10 binary release"
    training = command("train", train, "Train a model, or resume. With no arguments, the quickstart.")
    sweeping = command("sweep", sweep, "Train a grid of settings and seeds, and rank them on validation images.")
    for subparser, example in ((training, "model.width=128"), (sweeping, "model.width=64,128")):
        add_training_options(subparser, data_help, example)
        subparser.add_argument("--out", metavar="FOLDER", help="(default: one under runs/)")
        subparser.add_argument("--init-from", metavar="RUN", help="start from this run's model and weights")
    training.add_argument("--seed", type=int, metavar="N")
    add = training.add_mutually_exclusive_group().add_argument
    add("--profile", action="store_true", help="first trace a few steps into RUN/tensorboard")
    add("--dry-run", action="store_true", help="time a few steps, print the run's size, memory and time, and stop")
    training.add_argument("--json", action="store_true", help="with --dry-run: print one JSON object")
    sweeping.add_argument("--seeds", type=int, nargs="+", default=[], metavar="N")

    add = command_on_a_run("evaluate", evaluate, "Measure exact bits/dim.").add_argument
    add("--data", help=f"{data_help} (default: the run's own)")
    add("--split", help="train, validation, test (the default), TFDS notation, or all of data without splits")
    add("--limit", type=int, metavar="N", help="score only the first N images")
    add("--batch-size", type=int, metavar="N")
    add("--unconditional", action="store_true", help="give a class-conditional run the label any")
    add("--prove", type=int, metavar="N", help="also compress the first N images, and restore them from the bytes")
    add("--upscale-images", type=int, default=256, metavar="N", help="for PSNR, SSIM and consistency (default: 256)")
    add("--temperature", type=float, default=UPSCALING_TEMPERATURE, metavar="T", help="of that (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object")

    for name, count, summary in (
        ("sample", 16, "Draw images: a row for each class and temperature."),
        ("complete", 4, "Draw the rest of pictures, keeping their top rows."),
        ("upscale", 4, "Enlarge pictures with a super-resolution run."),
    ):
        add = command_on_a_run(name, draw, summary).add_argument
        if name != "sample":
            add("images", nargs="+", metavar="IMAGE", help="a picture, or anything that train's --data takes")
        if name == "complete":
            add("--keep-rows", type=int, required=True, metavar="N", help="of the picture at the model's size")
        add("--out", type=local_path, required=True, metavar="PATH", help="a .png sheet, .npy, .npz or folder")
        add("-n", type=int, default=count, help=f"images in each row (default: {count})")
        several: Any = "+" if name == "sample" else None
        usual = UPSCALING_TEMPERATURE if name == "upscale" else 1.0
        add(
            "--temperature",
            type=float,
            nargs=several,
            default=[usual] if several else usual,
            metavar="T",
            help=f"0 is greedy (default: {usual:g})",
        )
        add("--top-k", type=int, metavar="K", help="draw from the K likeliest values")
        add("--top-p", type=float, metavar="P", help="draw from the likeliest values that make up this share")
        if name != "upscale":
            add("--label", nargs=several, help="a class's name or number")
            add("--guidance", type=float, default=1.0, metavar="G", help="above 1, follow the label more closely")
        add("--size", type=int, nargs="+", metavar="PIXELS", help="a side, or height and width, other than the run's")
        add("--seed", type=int, default=0, metavar="N")

    add = command("plot", plot, "Draw learning curves against steps and time.", hosts=False).add_argument
    add("runs", nargs="+", metavar="RUN")
    add("--out", type=figure_path, required=True, metavar="FILE.png", help="or .pdf or .svg")

    add = command_on_a_run(
        "human-test", human_test, "Write a web page that asks which picture is real.", hosts=False
    ).add_argument
    add("--out", type=local_path, required=True, metavar="FILE.html")
    add("--data", help="whose test split gives the real pictures (default: the run's own)")
    add("--temperature", type=float, nargs="+", default=[0.9, 1.0], metavar="T", help="(default: 0.9 1)")
    add("--pairs", type=int, default=25, metavar="N", help="at each temperature (default: 25)")
    add("--seconds", type=float, default=1.0, help="for which a pair shows (default: 1)")
    add("--title", default="Which picture is real?")
    add("--seed", type=int, default=0, metavar="N")

    add = command("benchmark", benchmark, "Time an experiment's model on random images.", hosts=False).add_argument
    add("experiment", nargs="?", type=Path, metavar="EXPERIMENT.toml")
    jobs = ["train", "score", "sample", "complete"]
    add("--jobs", nargs="+", choices=jobs, default=jobs[:3], metavar="JOB", help=f"of {', '.join(jobs)}")
    add("--batch-sizes", type=int, nargs="+", metavar="N", help="(default: a few that suit the device)")
    add("--seconds", type=float, default=4, help="to time each row for, at least (default: 4)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.size=64")
    add("--json", action="store_true", help="print one JSON object for each row")
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    carry_out(parser().parse_args(arguments))
