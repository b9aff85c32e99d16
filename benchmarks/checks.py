"""The checks of benchmarks.accelerator. Each gives "ok" and its figures, and runs as users would run the package.

python -m benchmarks.checks NAME --data CIFAR --out DIR
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import image_transformer as it
from benchmarks.beside_peer import PEER, rates
from benchmarks.kernels import CACHE_CASES, FULL_CASES, SMALL_CASES, cache_error, relative_error
from benchmarks.report import Row
from benchmarks.workloads import abstract_image_model, owned, workload
from image_transformer import devices
from image_transformer.commands.command_line import compile_quickly
from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig, image_shape_of
from image_transformer.evaluation.benchmark import measure
from image_transformer.files import replacing
from image_transformer.layers.attention import attention, cached_attention
from image_transformer.layers.kernels import cudnn_attention, cudnn_cached_attention
from image_transformer.messages import require
from image_transformer.model.image_model import ImageModel
from image_transformer.run import load_run
from image_transformer.settings import Settings, replace
from image_transformer.training.batches import Arrays
from image_transformer.training.configs import layered
from image_transformer.training.folder import PACKAGES
from image_transformer.training.step import initial_state, step_that_fits
from image_transformer.training.weights import arithmetic, build, on_devices, split
from scripts.ingredients import one_change_each

TARGET_BITS, TARGET_SECONDS = 2.90, 240  # of cifar10_fast on an H100, compilation included
LEAST_GAIN = 0.25  # bits/dim over the untrained model, for a family's short run
MOST_BITS = 7.5  # likewise; a histogram of the grey levels, which needs no context, does not get this low
VARIANTS: dict[str, Settings] = {
    "": {},
    "float32": {"model.precision": "float32"},
    "relative": {"model.relative_distance": 8},
    "8min": {"train.minutes": 8, "model.dropout": 0.07},
}
SMALL = {"layers": 1, "width": 16, "heads": 2, "head_size": 8, "feed_forward": 16}
SMALL_PARTS = {"components": 2, "mixture_width": 8, "radius": 1, "window_rows": 1, "block_length": 16}
SMALL_PARTS |= {"block_height": 2, "block_width": 6, "flange_height": 1, "flange_width": 3, "full_attention_every": 0}
# With the optimiser's numbers equal too, experiments of one family share their compiled programs.
TINY: Settings = {f"model.{name}": value for name, value in (SMALL | SMALL_PARTS).items()}
TINY |= {"model.dropout": 0.1, "data.size": 4, "train.batch_size": 16, "train.validations": 1}
TINY |= {f"optimizer.{name}": 0.02 for name in ("learning_rate", "muon_learning_rate", "weight_decay")}
TINY |= {"optimizer.warmup_steps": 10, "train.validation_images": 16, "train.minutes": 0.01}


@dataclass(frozen=True)
class Checks:
    data: str
    out: Path
    peer_python: str = sys.executable
    rehearsal: bool = False

    def device(self) -> Row:
        """Also that float32 means float32, and that the data opens."""
        if Path("/dev/nvidia0").exists() and jax.config.values["jax_platforms"] != "cpu":
            require(devices.platform() != "cpu", "JAX does not see the GPU. Install jax[cuda13] and its driver.")
        left, right = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
        with devices.matmul_precision("float32"):
            error = float(np.abs(jnp.matmul(left, right) - left.astype(float) @ right).max())
        return {
            "ok": error < 1e-3,  # TF32 is off by about 0.02
            "device": devices.describe(),
            "rehearsal": devices.platform() == "cpu",
            "memory_mb": devices.memory_limit() / 1e6,
            "precision": devices.compute_dtype("mixed").name,
            "float32_error": error,
            "data": open_dataset(DataConfig(source=self.data)).source,
            "versions": {name: version(name) for name in PACKAGES},
        }

    def kernels(self) -> Row:
        """The device's attention kernels against dense attention: forward and backward, and on the KV cache."""
        kernel = partial(cudnn_attention, implementation="xla") if self.rehearsal else attention
        cached = partial(cudnn_cached_attention, implementation="xla") if self.rehearsal else cached_attention
        cases = ({} if self.rehearsal else FULL_CASES) | SMALL_CASES
        trials = {name: partial(relative_error, kernel, case) for name, case in cases.items()}
        trials |= {name: partial(cache_error, cached, case) for name, case in CACHE_CASES.items()}
        dtype, errors, refusals = devices.compute_dtype("mixed"), {}, {}
        for name, error_in in trials.items():
            try:
                errors[name] = error_in(dtype)
            except (jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:  # the others still count
                refusals[name] = str(error)[:500]
        ok = not refusals and all(error < (0.03 if dtype == jnp.bfloat16 else 1e-3) for error in errors.values())
        return {"ok": ok, "precision": dtype.name, "errors": errors, "refusals": refusals}

    def causality(self) -> Row:
        """With random weights, changing an image from some value on changes no distribution up to that value's."""
        leaks, effects, random = {}, [], np.random.default_rng(0)
        for name in ("cifar10_fast", "cifar10_paper", "cifar10_paper_upscale_2d"):
            # Two layers stand for all: a local one, and a full one where there are any.
            config = self.config(name, {"model.layers": 2})
            config = replace(config, {"model.full_attention_every": min(config.model.full_attention_every, 2)})
            graph, shapes = abstract_image_model(config, shape := image_shape_of(config.data), ())
            weights = jax.tree.map(lambda x: jnp.asarray(random.normal(0, 0.05, x.shape), x.dtype), shapes)
            run = it.Run(nnx.merge(graph, weights), config)

            images, others = random.integers(0, 256, (2, 8, *shape), np.uint8)
            first = random.choice(run.order.ravel(), (8, 1, 1, 1))
            given: dict[str, Any] = run.given({"images": images})
            changed = np.asarray(np.where(run.order < first, images, others))
            change = np.abs(run.log_probs(images, **given) - run.log_probs(changed, **given)).max(-1)
            leaks[name] = float(change[run.order <= first].max())
            effects.append(change[run.order > first].max())
        return {"ok": not any(leaks.values()) and all(effects), "precision": arithmetic(run.model)[0], "leaks": leaks}

    def prove(self) -> Row:
        """`pretrained` compresses images to its claim, and scores them as it does in float32."""
        run, count = load_run("pretrained"), 1 if self.rehearsal else 16
        score = it.evaluate(run, self.data, limit=count, prove_images=count)
        assert score.proof
        rounding = self.rounding(run, self.data, count)
        figures = {"precision": arithmetic(run.model)[0], **asdict(score.proof), "rounding_bits_per_dim": rounding}
        return {"ok": score.proof.proof_holds and abs(rounding) < 0.01, **figures}

    def record(self, name: str) -> Row:
        """The main job: train an experiment as it is, sample, and score the test set."""
        headline = name == "cifar10_fast"
        config = self.config(name, {"train.steps": 2} if self.rehearsal and not headline else {})
        run = it.train(config, self.out / "run")
        score = it.evaluate(run, unconditional="any" in run.label_names, prove_images=16 if headline else None)
        record, seconds = run.folder.record, run.metrics[-1]["seconds"]
        row = {"ok": np.isfinite(score.bits_per_dim).item(), "steps": record["steps"], "training_seconds": seconds}
        row |= {"compile_seconds": record["compile_seconds"], **asdict(score), "run": str(run.folder.path)}
        if score.proof:
            in_time = seconds + record["compile_seconds"] <= TARGET_SECONDS
            row["target_met"] = score.bits_per_dim <= TARGET_BITS and in_time
            row["rounding_bits_per_dim"] = self.rounding(run, None, 256)
            binding = any(card in devices.describe() for card in ("H100", "H200"))
            row["ok"] = row["ok"] and score.proof.proof_holds and (row["target_met"] or not binding)
        return row

    def cascade(self, name: str) -> Row:
        """Train a cascade as it is, which also samples, and prove its bound."""
        settings: Settings = {"data.source": self.data}
        if self.rehearsal:
            settings = {key: value for key, value in owned(TINY).items() if key != "train.minutes"}
            settings |= {"data.source": self.tiny_data(), "model.encoder_layers": 1, "train.steps": 2}
        run: Any = it.train(it.read_config(name, settings), self.out / "run")
        score, records = it.evaluate(run, prove_images=4), [stage.folder.record for stage in run.stages]
        assert score.proof
        row = {"ok": score.proof.proof_holds, "training_seconds": sum(own.metrics[-1]["seconds"] for own in run.stages)}
        row |= {key: sum(record[key] for record in records) for key in ("steps", "compile_seconds")}
        return row | asdict(score) | {"run": str(run.folder.path)}

    def family(self, name: str, changes: Settings | None = None) -> Row:
        """A short run at full size must learn, and its samples must cost the bits that its entropy predicts."""
        own, folder = self.config(name, {}), self.out / "run"
        short: Settings = {"train.steps": 150, "train.validations": 1, "train.validation_images": 64}
        if own.optimizer.schedule == "inverse_sqrt" and not self.rehearsal:  # its peak is for after a long warm-up
            short |= {"optimizer.learning_rate": 2e-4, "optimizer.warmup_steps": 20}
        config = replace(own, short | (changes or {}))
        forecast, run = asdict(it.dry_run(config, folder)), it.train(config, folder)

        fresh = build(lambda rngs: ImageModel(own.model, run.image_shape, rngs, run.classes), own.train.seed)
        given: dict[str, Any] = it.examples(run, 16, split="validation")
        untrained, trained = it.Run(fresh, own).bits(**given), run.bits(**given)
        count = len(given.pop("images"))
        samples = run.sample(count, **given)
        log_probs = run.log_probs(samples, **given).astype(float)
        sampled = -np.take_along_axis(log_probs, samples[..., None].astype(int), -1)[..., 0] / np.log(2)
        entropy = -(np.exp(log_probs) * log_probs).sum(-1) / np.log(2)
        # Decoding and the forward pass agree only if the difference is noise.
        surprise, noise = (sampled - entropy).mean(), (sampled - entropy).std() / np.sqrt(sampled.size)
        bits = {"untrained": untrained.mean(), "trained": trained.mean(), "sampled": sampled.mean()}
        learned = bits["trained"] < min(bits["untrained"] - LEAST_GAIN, MOST_BITS)
        examples = (own.train.steps or 0) * own.train.batch_size
        return {
            "ok": bool(learned and abs(surprise) < 0.01 + 5 * noise),
            "sampled_less_entropy": surprise,
            "bits_per_dim": {key: float(value) for key, value in bits.items()},
            **{key: forecast[key] for key in ("precision", "attention", "images_per_s", "peak_memory_mb")},
            "whole_run_seconds": examples / forecast["images_per_s"] or 60 * own.train.minutes,
        }

    def other(self, name: str) -> Row:
        """Music, translation or molecules: the model learns one made-up batch by heart, and decodes."""
        small = {f"model.{key}": value for key, value in SMALL.items()} | {"train.batch_size": 2}
        work = workload(name, {"optimizer.warmup_steps": 10} | (small if self.rehearsal else {}))
        train, optimizer = work.config.train, work.config.optimizer
        graph, weights = split(model := build(work.make_model, 0))
        batch = devices.from_hosts(work.examples(devices.divisible(train.batch_size)))
        step, _ = step_that_fits(graph, weights, train, optimizer, [batch])
        state, losses = initial_state(weights, train, optimizer), []
        for number in range(50):
            state, means = step(state, batch, number, 50)
            losses.append(float(means["loss"]))
        decoded = np.asarray(on_devices(graph, work.decode)(state["weights"], batch))
        ok = losses[-1] < 0.9 * losses[0] and np.isfinite(decoded).all() and decoded.std() > 0
        return {"ok": bool(ok), "precision": arithmetic(model)[0], "first_loss": losses[0], "last_loss": losses[-1]}

    def peer(self) -> Row:
        """It must not touch JAX's devices, which would take the memory that PyTorch needs."""
        measured = rates(self.peer_python, PEER, *["tiny"] * self.rehearsal)
        rows = [{"job": job, "batch": batch, "images_per_s": rate} for (job, batch), rate in measured.items()]
        return {"ok": {job for job, _ in measured} == {"train", "sample"}, "rates": rows}

    def speed(self, name: str) -> Row:
        jobs = [("train", 32), ("sample", 1), ("sample", 256), ("sample", 2048)]
        jobs = jobs[: 2 if self.rehearsal else 4 if name == "cifar10_fast" else 3]
        rows = [measure(self.config(name, {}), job, batch, 0 if self.rehearsal else 4)[0] for job, batch in jobs]
        kept = [{key: row[key] for key in ("job", "batch", "images_per_s", "compile_seconds")} for row in rows]
        return {"ok": all(0 < row["images_per_s"] < np.inf for row in rows), "rates": kept}

    def ingredients(self, name: str) -> Row:
        configs = one_change_each(self.config(name, {}), minutes=0.005 if self.rehearsal else 0.5)
        trials = it.sweep(dict(list(configs.items())[: 1 if self.rehearsal else None]), self.out / "sweep")
        return {
            "ok": all(trial.scores for trial in trials if trial.name == "as_it_is"),
            "changes": [trial.cells() for trial in trials],
        }

    def config(self, name: str, settings: Settings) -> it.Config:
        """The config of a shipped experiment, with any variant after a plus sign."""
        experiment, _, variant = name.partition("+")
        path = None if experiment == "quickstart" else experiment
        config = layered(it.Config(), path, {"data.source": self.data} | VARIANTS[variant])
        if self.rehearsal:
            small = {
                "model.encoder_layers": min(getattr(config.model, "encoder_layers", 0), 1),
                "model.upscale_factor": 2,
            }
            config = replace(config, owned(TINY | small, path) | {"data.source": self.tiny_data()})
        return layered(config, None, settings)

    def tiny_data(self) -> Path:
        """A corner of a few of the images."""
        if not (path := self.out / "tiny.npz").exists():
            self.out.mkdir(parents=True, exist_ok=True)
            arrays: Arrays = {}
            for name, images in open_dataset(DataConfig(source=self.data)).splits().items():
                few = images.spread(512 if name == "train" else 16)[:]
                arrays |= {f"{name}_images": few["images"][:, :4, :4], f"{name}_labels": few["labels"]}
            with replacing(path) as partial_file:
                np.savez(partial_file, allow_pickle=False, **arrays)
        return path

    def rounding(self, run: it.Run, data: str | None, count: int) -> float:
        """What the device's precision adds to a run's validation score."""
        config = replace(run.config, {"model.precision": "float32"})
        model = nnx.merge(abstract_image_model(config, run.image_shape, run.classes)[0], split(run.model)[1])
        given = it.examples(run, count, data, "validation")
        exact = it.Run(model, config)
        return float(run.bits(**given).mean(dtype=float) - exact.bits(**given).mean(dtype=float))


def check(args: argparse.Namespace) -> None:
    kind, *subject = args.name.split(":")
    if args.rehearsal:  # tiny models spend their time compiling
        jax.config.update("jax_num_cpu_devices", 1)
        jax.config.update("jax_disable_most_optimizations", True)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compile_quickly()
        if kind in ("kernels", "causality", "prove"):
            devices.has_bfloat16 = lambda: True
    with redirect_stdout(sys.stderr):
        row = getattr(Checks(args.data, args.out, args.peer_python, args.rehearsal), kind)(*subject)
    print(json.dumps(row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name")
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--rehearsal", action="store_true")
    check(parser.parse_args())
