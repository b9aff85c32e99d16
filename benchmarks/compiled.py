"""The compiler's counts for a GPU that need not be there: kernels, bytes moved and memory. They are no timings.

python -m benchmarks.compiled cifar10_fast --job train --card t4
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax.stages import Compiled
from tabulate import tabulate

from benchmarks.absent_gpu import CARDS, pretend
from benchmarks.hlo import Kernel, Program
from benchmarks.workloads import abstract, workload
from image_transformer import devices
from image_transformer.commands.command_line import Parser, add_plugin_option, carry_out
from image_transformer.messages import require, show
from image_transformer.settings import Settings, parse_override
from image_transformer.training.step import abstract_state, memory_needed, step_that_fits
from image_transformer.training.weights import abstract_model, arithmetic, on_devices


def compile_job(experiment: str, job: str, size: int | None, settings: Settings) -> tuple[Compiled, dict[str, Any]]:
    """The program that the commands would run, and the choices that they would make for it."""
    work = workload(experiment, settings | ({"train.batch_size": size} if size and job == "train" else {}))
    (graph, weights), train, optimizer = abstract_model(work.make_model), work.config.train, work.config.optimizer
    model = nnx.merge(graph, weights)
    size = size or (train.batch_size if job == "train" else work.decoding_batch(model))
    batch = abstract(work.examples(size), devices.sharding(devices.SHARDED))
    choices = {"batch": size, **dict(zip(("precision", "attention"), arithmetic(model), strict=True))}
    if job == "train":
        step, choices["microbatches"] = step_that_fits(graph, weights, train, optimizer, [batch])
        return step.lower(abstract_state(weights, train, optimizer), batch, 0, 1).compile(), choices
    decode: Any = on_devices(graph, work.decode)
    return decode.lower(abstract(weights, devices.sharding()), batch, *work.settings).compile(), choices


def one_pass(kernels: list[Kernel]) -> list[Kernel]:
    """The body of the decoding loop, which is the one that launches most. Without a loop, all is one pass."""
    launches = Counter[tuple[int | None, ...]]()
    for kernel in kernels:
        launches[kernel.loops] += kernel.launches * bool(kernel.loops)
    ((loops, _),) = launches.most_common(1)
    inside = (kernel for kernel in kernels if kernel.loops[: len(loops)] == loops)
    return [kernel._replace(loops=kernel.loops[len(loops) :]) for kernel in inside]


def by_kind(kernels: list[Kernel]) -> str:
    launches, moved = Counter[str](), Counter[str]()
    for kernel in kernels:
        launches[kernel.kind] += kernel.launches
        moved[kernel.kind] += kernel.launches * kernel.bytes_moved
    rows = [(kind, launches[kind], total / 1e6) for kind, total in moved.most_common()]
    return tabulate(rows, ["Kind", "Kernels", "MB moved"], floatfmt=",.1f")


def counts(experiment: str, job: str, size: int | None, settings: Settings) -> tuple[dict[str, Any], list[Kernel]]:
    compiled, choices = compile_job(experiment, job, size, settings)
    program = Program(compiled.as_text() or "")
    kernels = list(program.kernels()) if job == "train" else one_pass(list(program.kernels()))
    row = {"experiment": experiment, "job": job, "device": devices.describe(), **choices}
    return row | {
        "kernels": sum(kernel.launches for kernel in kernels),
        "gigabytes_moved": sum(kernel.launches * kernel.bytes_moved for kernel in kernels) / 1e9,
        "peak_memory_mb": memory_needed(compiled) / 1e6,
        "device_memory_mb": devices.memory_limit() / 1e6,
        "unknown_loops": program.unknown_loops(),
    }, kernels


def show_counts(args: argparse.Namespace) -> None:
    require(args.batch_size is None or args.batch_size >= 1, "The batch size must be at least 1.")
    pretend(CARDS[args.card])
    for experiment in args.experiments:
        row, kernels = counts(experiment, args.job, args.batch_size, dict(map(parse_override, args.set)))
        show(json.dumps(row) if args.json else f"{tabulate(row.items())}\n\n{by_kind(kernels)}\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m benchmarks.compiled", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("experiments", nargs="+", metavar="EXPERIMENT", help="a file, its name, or quickstart, music and so on")
    add("--job", choices=["train", "sample"], default="train", help="a training step, or one decoding pass")
    add("--card", choices=CARDS, default="h100")
    add("--batch-size", type=int, metavar="N", help="(default: the experiment's, or the most that is sampled at once)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="such as model.precision=float32")
    add("--json", action="store_true", help="print one JSON object for each experiment")
    add_plugin_option(parser)
    parser.set_defaults(command=show_counts)
    carry_out(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
