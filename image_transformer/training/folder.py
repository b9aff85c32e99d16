"""A run's folder: its record, its resolved config, and the right to write to it."""

import hashlib
import io
import json
import math
import os
import platform
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from tokenize import TokenError
from typing import Any, NoReturn

import jax
import numpy as np

from image_transformer import devices, hosts, settings
from image_transformer.constants import VERSION
from image_transformer.files import cache_root, in_a_bucket, location, write_whole
from image_transformer.messages import UserError, counted, require, say
from image_transformer.settings import AnyConfig, flatten, read_toml, settings_of, stated_keys, tables_of
from image_transformer.training.checkpoints import Checkpoints, best_step
from image_transformer.training.configs import layered
from image_transformer.training.locks import lock
from image_transformer.training.migrations import FORMAT_VERSION, added_since, upgraded_record
from image_transformer.training.monitoring import read_metrics
from image_transformer.training.optimizers import decay_start, schedule
from image_transformer.training.safetensors_file import WEIGHTS, ExportedWeights

PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
TRAINED_ON, TRIAL = "training_hashes.npy", ".trial-checkpoint"
STORED = {"run.json", "config.toml", "metrics.jsonl", TRAINED_ON, "checkpoints", "tensorboard", "subwords.model"}
EARLIER, PROGRESS, TEST_SCORE = "earlier", "progress", "test_score.json"
STORED |= {WEIGHTS, EARLIER, PROGRESS, TEST_SCORE}
OF_THE_END = {"curve.png", "samples.png", "samples.npy", TEST_SCORE}  # these are out of date once a run goes on
RECORD_TYPES = {"steps": int, "init_from": str, "stated": list, "data": dict, "factors": list}
RECORD_TYPES |= {"data.image_shape": list, "data.classes": list, "diverged": float, "flops_per_example": float}
# These may change when a run resumes. Data that has moved is the same data: its fingerprint is among the metadata.
PLACES = {"data.source", "data.data_dir"}
MAY_CHANGE = {"train.accumulation", "train.cpu_round_values", "train.shard_state", "model.rematerialise"}
MAY_CHANGE |= {"train.checkpoint_minutes", "train.log_every", "train.sample_every", "train.keep_every"}
LENGTH = {"train.steps", "train.minutes"}  # which may grow


def wrongly_typed(record: dict[str, Any]) -> list[str]:
    entries = record | dict(flatten(record))
    return [key for key, kind in RECORD_TYPES.items() if key in entries and not isinstance(entries[key], kind)]


def new_record() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "image-transformer": VERSION}
    return {"format_version": FORMAT_VERSION, "versions": versions | {name: version(name) for name in PACKAGES}}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = location(path)
        self.record_file, self.config_file = self.path / "run.json", self.path / "config.toml"
        self.absolute_path = self.path if in_a_bucket(path) else self.path.resolve()

    @property
    def checkpoints(self) -> Checkpoints:
        exported = not in_a_bucket(self.path) and (self.path / WEIGHTS).is_file()
        return ExportedWeights(self.absolute_path) if exported else Checkpoints(self.absolute_path / "checkpoints")

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(path)
        require(folder.record_file.is_file(), f"{path} is not a run folder: it has no run.json.")
        return folder

    @property
    def record(self) -> dict[str, Any]:
        damaged = f"{self.record_file} is damaged, or is not a run's record"

        class Record(dict):
            def __missing__(self, key: str) -> NoReturn:
                raise UserError(f"{damaged}: it has no {key!r}.")

        try:
            record = json.loads(self.record_file.read_bytes(), object_hook=Record)
            stored = int(record["format_version"])
            if stored <= FORMAT_VERSION and (wrong := wrongly_typed(record)):
                raise TypeError(f"its {wrong[0]!r} is of another type")
        except UserError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise UserError(f"{damaged}: {error}.") from error
        require(
            stored <= FORMAT_VERSION,
            f"{self.path} has format version {stored}, and this release reads up to {FORMAT_VERSION}. Upgrade it.",
        )
        return record

    @property
    def is_cascade(self) -> bool:
        """A cascade's folder has no checkpoints of its own, but a run for each stage."""
        return self.record_file.is_file() and "factors" in self.record

    @property
    def first_format_version(self) -> int:
        return self.record.get("first_format_version", self.record["format_version"])

    def write_record(self, record: dict[str, Any]) -> None:
        write_whole(self.record_file, json.dumps(record, indent=2) + "\n")

    @property
    def begun(self) -> bool:
        """Whether training has left a checkpoint or a row of metrics here."""
        return self.record_file.is_file() and bool(self.checkpoints.steps() or read_metrics(self.path))

    @property
    def finished(self) -> bool:
        """Whether it has reached its last step, or has stopped early."""
        steps = self.checkpoints.steps()
        return bool(steps) and (steps[-1] == self.record["steps"] or self.stopped_early)

    @property
    def stopped_early(self) -> bool:
        return any("stopped" in self.checkpoints.notes(step) for step in self.checkpoints.steps()[-1:])

    def read_config(self, defaults: AnyConfig) -> AnyConfig:
        """The run's own config. A default must not stand in for a setting that the file has lost."""
        stored, newer = read_toml(self.config_file), added_since(self.record["format_version"])
        expected = {
            key for key, setting in settings.declared_in(defaults, stored).items() if setting.default is not None
        }
        lost = sorted(expected - stored.keys() - newer - {"train.minutes"})
        require(
            not lost,
            f"{self.config_file} is damaged: it lacks {counted(len(lost), 'setting')}, such as {''.join(lost[:1])}. "
            "Restore it from a copy. If a kind of your own has gained the setting, add it with the value it had.",
        )
        return layered(defaults, self.config_file)

    def resumed(self, config: AnyConfig) -> AnyConfig:
        """The config to train with. Where it and the begun run both took a default, the run keeps its own value."""
        if not self.begun:
            return config
        now, stated = settings_of(config), stated_keys(config) | set(self.record.get("stated", ()))
        # A default length asks for nothing, and after an early stop more steps would only overfit more.
        if not stated_keys(config) & LENGTH or (self.longer_length(config) and self.stopped_early):
            stated -= LENGTH
        resumed = settings.replace(self.read_config(type(config)()), {key: now[key] for key in stated & now.keys()})
        if kept := [f"{key} = {value}" for key, value in settings_of(resumed).items() if value != now.get(key, value)]:
            say(f"{self.path} keeps the settings that it began with: {', '.join(kept)}.")
        return resumed

    def training_hashes(self) -> np.ndarray:
        """The hashes of every example that the weights have been trained on, by which scoring leaves those out."""
        if "stage" in self.record:  # an exported cascade keeps one copy for all its stages
            return RunFolder.existing(self.absolute_path.parent).training_hashes()
        try:
            hashes = np.lib.format.read_array(io.BytesIO((self.path / TRAINED_ON).read_bytes()))
            require(hashes.dtype == np.uint64 and hashes.ndim == 1, f"it holds {hashes.dtype} {list(hashes.shape)}")
        except (FileNotFoundError, ValueError, MemoryError, TokenError) as error:
            raise UserError(
                f"{self.path / TRAINED_ON} is damaged or missing: {error}.\n"
                "It keeps training examples out of held-out scores. Restore it from a copy."
            ) from error
        return hashes

    def write_hashes(self, hashes: np.ndarray) -> None:
        np.save(stored := io.BytesIO(), hashes)
        write_whole(self.path / TRAINED_ON, stored.getvalue())

    @property
    def best_score(self) -> float:
        return min(self.checkpoints.scores().values(), default=math.inf)

    def holding(self, choice: str | int = "best") -> "RunFolder":
        """The folder that has this checkpoint: the run's own, or its copy from before it was made longer."""
        copies = map(RunFolder, sorted(above.iterdir())) if (above := self.path / EARLIER).is_dir() else ()
        folders = [self, *(copy for copy in copies if copy.record_file.is_file())]
        if choice == "best" and folders[1:]:
            return min(folders, key=lambda folder: folder.best_score)
        return next((folder for folder in folders if str(choice) in map(str, folder.checkpoints.steps())), self)

    def choose_checkpoint(self, choice: str | int = "best") -> tuple[int, str]:
        """The step of "best", "latest" or a number, and what to call it. Before any validation, the latest is best."""
        steps = self.checkpoints.steps()
        require(steps, f"{self.path} has no checkpoint yet. Let it train for longer.")
        best = best_step(steps, self.checkpoints.scores())
        choices = {"best": steps[-1] if best is None else best, "latest": steps[-1]}
        choices |= {str(step): step for step in steps}
        require(str(choice) in choices, f"The checkpoint is one of {', '.join(choices)}, not {choice!r}.")
        step = hosts.from_first(choices[str(choice)])  # hosts may look at different moments
        return step, " and ".join(["best"] * (step == best) + ["latest"] * (step == steps[-1])) or "earlier"

    def read_weights(self, shapes: Any, item: str, choice: str | int = "best") -> tuple[Any, int, str]:
        """An item of the chosen checkpoint, copied to every device, with the checkpoint's step and title."""
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.sharding()), shapes)
        while True:
            step, title = self.choose_checkpoint(choice)
            try:
                return self.checkpoints.restore(step, {item: like})[item], step, title
            except UserError:
                if jax.process_count() > 1 or self.choose_checkpoint(choice)[0] == step:  # else training replaced it
                    raise

    @contextmanager
    def claim(self, config: Any, metadata: dict[str, Any], hashes: np.ndarray, files: Any) -> Iterator[None]:
        """Hold the folder for training: a new run's, or one with the same config and metadata.

        A new run gets the hashes of its training examples, and any other files.
        """
        same = {key: value for key, value in settings_of(config).items() if key not in PLACES}
        hosts.require_agreement(repr((same, metadata)), "The hosts were given different settings or different data.")
        with ExitStack() as held:
            with hosts.together():
                if hosts.is_first():
                    self.require_usable(config, metadata)
                    self.path.mkdir(parents=True, exist_ok=True)
                    held.enter_context(lock(self.path))
                    self.require_usable(config, metadata)  # another run may have come before the lock
                    self.start_or_resume(config, metadata, hashes, files)
                    if source := settings_of(config).get("data.source"):
                        note_data(self.absolute_path, source)
            yield

    def require_safe_to_write(self) -> None:
        """The folder is empty or a run, and no link in it would lead a write astray."""
        require(not self.path.is_file(), f"{self.path} is a file. Name a folder with --out.")
        empty = not self.path.exists() or all(path.name.startswith(".") for path in self.path.iterdir())
        require(
            empty or (self.record_file.exists() and "versions" in self.record),
            f"{self.path} holds files but no run. Name a new or empty folder with --out.",
        )
        require(not self.is_cascade, f"{self.path} holds a cascade, not this run. Use a new --out.")
        require(empty or "exported" not in self.record, f"{self.path} holds an export, not this run. Use a new --out.")
        # Other files are replaced whole, which does not follow a link.
        for name in () if in_a_bucket(self.path) else (".lock", TRIAL, "checkpoints", "tensorboard", EARLIER, PROGRESS):
            for path in chain([self.path / name], (self.path / name).rglob("*")):
                require(
                    not path.is_symlink(),
                    f"{path} is a symbolic link, through which training would write outside the run. "
                    "Put what it points to in its place, or link the whole run's folder.",
                )

    def require_usable(self, config: Any, metadata: dict[str, Any]) -> None:
        """The folder is new, or holds a run that this one can go on with. Nothing is written."""
        self.require_safe_to_write()
        for key, value in settings_of(config).items():
            storable = not isinstance(value, str) or value == value.encode(errors="replace").decode()
            require(storable, f"{key}, {value!a}, is not UTF-8, so no run can store it. Rename the folder.")
        if (resuming := self.checkpoints.steps()) or read_metrics(self.path):
            longer = self.longer_length(config)
            changed = self.differences(config, metadata, LENGTH if longer else set())
            copies = f" What it was before it grew is in {self.path / EARLIER}." * (self.path / EARLIER).exists()
            require(not changed, f"{self.path} holds another run: {'; '.join(changed)}. Use a new --out.{copies}")
            if longer:
                self.continuing_point(config)
        parent = self.record.get("init_from") if not resuming and self.record_file.exists() else None
        forgotten = parent and "init_from" not in metadata
        require(not forgotten, f"{self.path} was to start from {parent}. Give that --init-from, or a new --out.")

    def start_or_resume(self, config: Any, metadata: dict[str, Any], hashes: np.ndarray, files: Any) -> None:
        import tomli_w  # only training needs it

        if not (resuming := self.checkpoints.steps()):
            stated = self.record.get("stated", []) if read_metrics(self.path) else sorted(stated_keys(config))
            self.write_record(new_record() | {"stated": stated, **metadata})
            self.write_hashes(hashes)
            for name, content in files.items():
                write_whole(self.path / name, content)
        if longer := self.longer_length(config):
            self.make_way(config, longer)
        write_whole(self.config_file, tomli_w.dumps(tables_of(config)))
        if longer:
            self.write_record(self.record | {"steps": longer})
        if "diverged" in (record := self.record):  # a sweep's note, of an earlier attempt
            self.write_record({key: value for key, value in record.items() if key != "diverged"})
        if resuming and self.record["format_version"] < FORMAT_VERSION:
            self.write_record(upgraded_record(self.record))

    def longer_length(self, config: Any) -> int | None:
        """The steps that a config asks for, if those are more than the run's. More minutes add steps in proportion."""
        if not self.checkpoints.steps():
            return None
        steps, before, now = self.record["steps"], self.read_config(type(config)()).train, config.train
        wanted = now.steps or (steps if before.steps else math.ceil(steps * (now.minutes / before.minutes)))
        require(wanted < 2**31, f"{now.minutes:g} minutes would be more steps than a run can take.")
        return wanted if wanted > steps else None

    def continuing_point(self, config: Any) -> int:
        """The step of the checkpoint from which a longer run goes on."""
        steps, last = self.checkpoints.steps(), decay_start(config.optimizer, self.record["steps"])
        require(
            held := [step for step in steps if step <= (last or step)],
            f"{self.path} has lost the checkpoint from before its learning rate decayed. "
            f"Use --init-from {self.path} with a new --out.",
        )
        return held[-1]

    def make_way(self, config: Any, total: int) -> None:
        """Keep the result so far as a run of its own, and drop the checkpoints that a longer run does not pass.

        If this is interrupted, doing it again loses nothing.
        """
        steps, start, before = self.checkpoints.steps(), self.continuing_point(config), self.record["steps"]
        say(f"{self.path} grows from {before:,} steps to {total:,}.")
        dropped = [step for step in steps if step > start]
        if dropped or self.finished:
            copy = RunFolder(self.path / EARLIER / f"{before}-steps")
            for step in {self.choose_checkpoint()[0], steps[-1], start, *dropped} - {*copy.checkpoints.steps()}:
                self.checkpoints.copy(step, copy.checkpoints)
            for name in (*sorted((STORED | OF_THE_END) - {"run.json"}), "run.json"):  # which makes it a run
                if (self.path / name).exists() and not (self.path / name).is_dir():
                    write_whole(copy.path / name, (self.path / name).read_bytes())
            say(f"Its result so far stays in {copy.path}.")
            for name in OF_THE_END:
                (self.path / name).unlink(missing_ok=True)
        for step in dropped[::-1]:
            self.checkpoints.remove(step)
        was, now = (schedule(config.optimizer, start, length, np) for length in (before, total))
        if config.optimizer.schedule == "linear" and now > was:
            say(
                f"The linear schedule's rate had fallen to {was:.0%} of its peak, and now goes back up to {now:.0%}. "
                f"So the result is not that of {total:,} steps from the start, as it would be with "
                'optimizer.schedule = "wsd".'
            )

    def differences(self, config: Any, metadata: dict[str, Any], ignored: Set[str] = frozenset()) -> list[str]:
        """What keeps the stored run from resuming as this one, in words."""
        record = self.record
        stored = tables_of(self.read_config(type(config)()))
        before = dict(flatten(stored)) | dict(flatten({name: record.get(name) for name in metadata}))
        now = dict(flatten(tables_of(config))) | dict(flatten(metadata))
        return [
            f"{key} was {before.get(key, 'not set')}, now {now.get(key, 'not set')}"
            for key in sorted((before.keys() | now.keys()) - PLACES - MAY_CHANGE - ignored)
            if before.get(key) != now.get(key)
        ]


def note_data(run: Path, source: str) -> None:
    """The cache lists the data of this user's runs, so that any command can keep off it."""
    with suppress(OSError):  # training needs no cache
        (cache_root() / "runs").mkdir(parents=True, exist_ok=True)
        entry = cache_root() / "runs" / hashlib.sha256(os.fsencode(run)).hexdigest()[:20]
        write_whole(entry, json.dumps([str(run), source]))


def known_data() -> Iterator[tuple[Path, str]]:
    """Each run's folder, which may be gone, and its data."""
    for entry in (cache_root() / "runs").glob("[!.]*"):
        with suppress(OSError, ValueError):
            run, source = json.loads(entry.read_bytes())
            yield Path(run), source
