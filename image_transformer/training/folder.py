"""A run's folder: its record, its resolved config, and the right to write to it."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from image_transformer.config_file import flatten, read_toml, tables_of
from image_transformer.errors import UserError, require
from image_transformer.files import write_whole
from image_transformer.training.checkpoints import latest_step

FORMAT_VERSION = 1
PACKAGES = ("image-transformer", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_file, self.config_file = self.path / "run.json", self.path / "config.toml"
        self.checkpoints = self.path.absolute() / "checkpoints"

    @property
    def record(self) -> dict[str, Any]:
        require(self.record_file.is_file(), f"{self.path} is not a run folder: it has no run.json.")
        try:
            record = json.loads(self.record_file.read_bytes())
            stored = record["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.record_file} is damaged, or is not a run's record: {error}.") from error
        require(
            stored <= FORMAT_VERSION,
            f"{self.path} has format version {stored}, and this release reads up to {FORMAT_VERSION}. Upgrade it.",
        )
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        write_whole(self.record_file, json.dumps(record, indent=2) + "\n")

    @contextmanager
    def claim(self, config: Any, facts: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for training: a new run's, or one with the same config and facts, to resume."""
        require(not self.path.is_file(), f"{self.path} is a file. Name a folder with --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        require(
            self.record["versions"] if self.record_file.exists() else not any(self.path.glob("[!.]*")),
            f"{self.path} holds files but no run. Name a new or empty folder with --out.",
        )
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise UserError(f"Another process is training in {self.path}. Stop it, or use another --out.") from error
        with held:
            if latest_step(self.checkpoints) is None:  # nothing is there to lose
                versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
                self.write_record({"format_version": FORMAT_VERSION, "versions": versions, **facts})
            else:
                self.require_same(config, facts)
            write_whole(self.config_file, tomli_w.dumps(tables_of(config)))
            yield

    def require_same(self, config: Any, facts: dict[str, Any]) -> None:
        record = self.record
        before = read_toml(self.config_file) | dict(flatten({name: record.get(name) for name in facts}))
        now = dict(flatten(tables_of(config))) | dict(flatten(facts))
        # Data that has moved is still the same data: its fingerprint is among the facts.
        changed = [
            f"{key} was {before.get(key, 'not set')}, now {now.get(key, 'not set')}"
            for key in sorted((before.keys() | now.keys()) - {"data.source", "data.data_dir"})
            if before.get(key) != now.get(key)
        ]
        require(
            not changed,
            f"{self.path} holds another run: {'; '.join(changed)}.\n"
            f"Use a new --out, with --init-from {self.path} to start from its weights.",
        )
