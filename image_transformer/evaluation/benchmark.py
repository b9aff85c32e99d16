"""How fast an experiment trains, scores and samples, through the same code as the commands, on random images."""

import math
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from image_transformer import devices
from image_transformer.config import Config
from image_transformer.data.dataset import Split, hash_of
from image_transformer.data.source import image_shape_of
from image_transformer.layers.kernels import tiling
from image_transformer.model.image_model import ImageModel
from image_transformer.run import Run
from image_transformer.settings import load_plugin
from image_transformer.training.trainer import Job, Trainer
from image_transformer.training.weights import split

CLASSES = "0123456789"


def benchmark(
    config: Config, jobs: Sequence[str], counts: Sequence[int] | None, seconds: float, plugins: Sequence[str] = ()
) -> Iterator[dict]:
    """This yields a row for each job and batch size. Each has a new process, for its own compilation and memory."""
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, start_process, (plugins,), max_tasks_per_child=1) as pool:
        platform, device, peak_rate = pool.submit(describe_machine, config.model.precision).result()
        training, sampling = (4, [1, 16, 64]) if platform == "cpu" else (32, [1, 256, 2048])
        usual = {"train": sorted({training, config.train.batch_size}), "score": sampling[1:2], "sample": sampling}
        for job in jobs:
            for count in counts or usual.get(job, sampling[1:2]):
                row, operations = pool.submit(measure, config, job, count, seconds).result()
                yield row | {"matrix_share": operations * row["images_per_s"] / peak_rate, "device": device}


def start_process(plugins: Sequence[str]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    devices.use_cores()
    for plugin in plugins:
        load_plugin(plugin)


def describe_machine(precision: str) -> tuple[str, str, float]:
    """The platform, the devices, and the operations per second that they reach in large matrix products."""
    return devices.platform(), devices.describe(), devices.matmul_rate(precision, tries=50)


def measure(config: Config, job: str, count: int, seconds: float) -> tuple[dict[str, Any], float]:
    """The row, and the operations that one image needs."""
    shape = image_shape_of(config.data)
    model = ImageModel(config.model, shape, nnx.Rngs(0), CLASSES)
    images = np.random.default_rng(0).integers(0, config.data.levels, (count, *shape), config.data.alphabet.dtype)
    examples = replace(Split.of(images, hash_of), labels=np.arange(count, dtype=np.int32) % len(CLASSES))

    if job == "train":
        sized = replace(config, train=config.train.replace(batch_size=count))
        trainer = Trainer(Job(sized, model, examples, examples, "bits_per_dim"))
        first = timed(lambda: trainer.time_steps(1))
        each = trainer.seconds_per_step(seconds)
    else:
        run = Run(model, config)
        given: dict[str, Any] = run.given(examples[:])
        others = {keyword: array for keyword, array in given.items() if keyword != "known"}  # the rows say that
        call = {
            "score": lambda: run.bits(images, **given),
            "sample": lambda: run.sample(count, **given),
            "complete": lambda: run.complete(images, shape[0] // 2, **others),
        }[job]
        first, times = timed(call), [timed(call)]
        while sum(times) < seconds:
            times.append(timed(call))
        each = sum(times) / len(times)

    row = {"job": job, "batch": count, "images_per_s": count / each, "seconds": each}
    row |= {"compile_seconds": max(first - each, 0), "peak_memory_mb": devices.peak_bytes() / 1e6}
    return row, forward_operations(model) * (3 if job == "train" else 1)


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def forward_operations(model: ImageModel) -> float:
    """Multiplications and additions in one image's linear maps and attention. Hidden scores do not count."""
    config, tokens = model.config, len(model.order)
    encoded = sum(part.memory_length for part in model.conditioners.values())
    products = 0
    for path, weight in jax.tree.leaves_with_path(split(model)[1]):
        names = [entry.key for entry in path]
        in_encoder = "encoder" in names or ("cross_attention" in names and names[-2] in ("key", "value"))
        products += math.prod(weight.shape) * (encoded if in_encoder else tokens) * (names[-1] == "kernel")
    pairs = encoded * (getattr(config, "encoder_layers", 0) * encoded + config.layers * tokens)
    for pattern in model.layout.patterns:
        mask = tiling(pattern, tokens).mask
        pairs += int(mask.reshape(-1, mask.shape[-1])[:tokens].sum())
    return 2.0 * (products + 2 * pairs * config.heads * config.head_size)
