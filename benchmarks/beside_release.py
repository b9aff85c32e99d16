"""Time this checkout beside another, such as the last release, and print the ratios.

    python -m benchmarks.beside_release OTHER_CHECKOUT [ROUNDS]

Each has a process that keeps its compiled programs, so their turns are seconds apart and meet the same load.
Each time and each ratio is the median of its rounds.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from tabulate import tabulate

TRAIN, SCORE, SAMPLE = "a training step", "scoring 200 images", "sampling 200 images"
COMMAND = ["sample", "pretrained", "--label", "any", "-n", "16"]


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def serve(folder: str) -> None:
    """Time each job that is named on standard input, with the default model and only the released Python calls."""
    import image_transformer as it  # that of the checkout on PYTHONPATH

    answers, sys.stdout = sys.stdout, sys.stderr
    images = np.random.default_rng(0).integers(0, 256, (600, 32, 32, 3), np.uint8)
    np.save(data := f"{folder}/noise.npy", images)
    config = it.read_config(overrides={"data.source": data, "train.steps": 100, "train.validations": 1})
    for job in map(str.strip, sys.stdin):
        if job == TRAIN:
            run = it.train(config, mkdtemp(dir=folder))
            seconds = config.train.batch_size / median(row["examples_per_s"] for row in run.metrics)
        else:
            seconds = timed(partial(run.bits, images[:200]) if job == SCORE else partial(run.sample, 200))
        print(seconds, file=answers, flush=True)


class Checkout:
    def __init__(self, path: Path, folder: str) -> None:
        self.folder, self.environment = folder, os.environ | {"PYTHONPATH": str(path.resolve())}
        caches = {"IMAGE_TRANSFORMER_CACHE": f"{folder}/data", "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", __file__, "--serve", folder]
        self.server = subprocess.Popen(command, env=self.environment | caches, text=True, **pipes)

    def job(self, name: str) -> float:
        print(name, file=self.server.stdin, flush=True)
        return float(self.server.stdout.readline())

    def command(self, cached: bool) -> float:
        """The whole command, with the compiled programs of the last time or with none."""
        self.cache = self.cache if cached else mkdtemp(dir=self.folder)
        command = [sys.executable, "-P", "-m", "image_transformer", *COMMAND, "--out", f"{self.folder}/samples.png"]
        environment = self.environment | {"IMAGE_TRANSFORMER_CACHE": self.cache}
        return timed(partial(subprocess.run, command, env=environment, capture_output=True, check=True))


def compare(other: Path, rounds: int) -> None:
    works = {name: partial(Checkout.job, name=name) for name in (TRAIN, SCORE, SAMPLE)}
    works[f"{' '.join(COMMAND)}, the first time"] = partial(Checkout.command, cached=False)
    works["the second time"] = partial(Checkout.command, cached=True)
    with TemporaryDirectory() as folder:
        both, rows = [Checkout(path, mkdtemp(dir=folder)) for path in (other, Path(__file__).parent.parent)], []
        for name, work in works.items():
            compiling = name in (SCORE, SAMPLE)
            times = np.array([list(map(work, both)) for _ in range(compiling + rounds)])[int(compiling) :]
            rows.append((name, *np.median(times, 0), np.median(times[:, 0] / times[:, 1])))
    print(tabulate(rows, ["Work", "Other, s", "This, s", "Ratio"], floatfmt=".3g"))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    if sys.argv[1] == "--serve":
        serve(sys.argv[2])
    else:
        compare(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 5)
