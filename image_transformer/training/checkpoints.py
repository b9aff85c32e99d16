"""Orbax checkpoints. Each part of the state is an item of its own, so that scoring reads only the weights."""

import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer import devices, hosts
from image_transformer.files import in_a_bucket, replacing
from image_transformer.messages import UserError
from image_transformer.training.migrations import FORMAT_VERSION, upgraded_notes, upgraded_state

Notes = dict[str, Any]  # whatever else resuming needs, as JSON
WHOLE = "commit_success.txt"  # Orbax's mark


def sum_of_words(tree: Any, numpy: Any = jnp) -> Array:
    words = ((x if x.dtype.itemsize == 4 else x.astype("f")).view("uint32") for x in jax.tree.leaves(tree))
    return numpy.array([x.sum(dtype="uint32") for x in words], "uint32").sum(dtype="uint32")


def checksum(tree: Any) -> int:
    """The wrapping sum of every number's bits, which is the same however the arrays are sharded."""
    if devices.platform() == "cpu" and jax.process_count() == 1:  # where compiling it would take a second
        return int(sum_of_words(jax.device_get(tree), np))
    return int(jax.jit(sum_of_words)(tree))


def cause_of(error: BaseException) -> str:
    """TensorStore's messages run to pages; the operating system's words are what a user needs."""
    code = re.search(r"os_error_code='(\d+)'", str(error))
    text = re.split(r"\n| \[source locations", str(error) or repr(error))[0]
    return os.strerror(int(code[1])) if code else text if len(text) < 300 else f"{text[:100]} ... {text[-200:]}"


@contextmanager
def for_orbax(directory: Path) -> Iterator[Path]:
    """The folder under a plain name. Orbax reads its paths as glob patterns, and TensorStore refuses yet others."""
    if in_a_bucket(directory) or all(re.fullmatch(r"[\w .,=+%@-]+", name) for name in directory.parts[1:]):
        yield directory
        return
    with TemporaryDirectory() as links:
        (link := Path(links, directory.name)).symlink_to(directory, target_is_directory=True)
        yield link


@contextmanager
def merged(item: Path) -> Iterator[Path]:
    """In a folder with brackets in its path, release 0.1.0 left each item's arrays unmerged, one level down."""
    if (item / "manifest.ocdbt").exists() or not (arrays := item / "ocdbt.process_0").exists() or in_a_bucket(item):
        yield item
        return
    with TemporaryDirectory() as links:
        for path in (*item.iterdir(), *arrays.iterdir()):
            Path(links, path.name).symlink_to(path)
        yield Path(links)


def copy_tree(source: Path, target: Path) -> None:
    """Unlike shutil's, this works in a bucket, where the mark of a whole checkpoint must come last."""
    if not source.is_dir():
        target.write_bytes(source.read_bytes())
        return
    target.mkdir(exist_ok=True)
    for path in sorted(source.iterdir(), key=lambda path: path.name == WHOLE):
        copy_tree(path, target / path.name)


def remove_tree(directory: Path) -> None:
    getattr(directory, "rmtree", partial(shutil.rmtree, directory))()  # a bucket's paths have their own


class Checkpoints:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def steps(self) -> list[int]:
        """The steps of the checkpoints that are whole, in order."""
        paths = self.directory.iterdir() if self.directory.exists() else ()
        # Orbax names a local checkpoint by its number only once it is whole. In a bucket it leaves a mark.
        numbered = (path for path in paths if path.name.isdecimal())
        return sorted(int(p.name) for p in numbered if not in_a_bucket(p) or (p / WHOLE).exists())

    def notes(self, step: int) -> Notes:
        with self.reading(step) as path:
            return upgraded_notes(json.loads((path / "notes" / "metadata").read_bytes()))

    def noted(self, key: str) -> dict[int, Any]:
        """One of the notes, by step, of the checkpoints that have it."""
        found = {}
        for step in self.steps():
            with suppress(UserError, KeyError):  # a damaged checkpoint must not hide the others
                found[step] = self.notes(step)[key]
        return found

    def scores(self) -> dict[int, float]:
        return self.noted("validation")

    def copy(self, step: int, other: "Checkpoints") -> None:
        other.directory.mkdir(parents=True, exist_ok=True)
        target = other.directory / str(step)
        with nullcontext(target) if in_a_bucket(target) else replacing(target) as partial:
            copy_tree(self.directory / str(step), partial)

    def remove(self, step: int) -> None:
        """It stops being a checkpoint before it loses any file."""
        path = self.directory / str(step)
        if in_a_bucket(path):
            (path / WHOLE).unlink()
        remove_tree(path if in_a_bucket(path) else path.rename(path.with_name(f".{uuid.uuid4().hex}")))

    def restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        """The items of `like`, with its structure, shapes and shardings, whatever devices and release wrote them."""
        import orbax.checkpoint as ocp  # slow to import, and an export does without it

        notes = self.notes(step)

        def read(name: str, like: Any) -> Any:
            with merged(plain / name) as place, ocp.StandardCheckpointer() as checkpointer:
                item = checkpointer.restore(place, like)
            if checksum(item) != notes["checksums"][name]:
                raise ValueError(f"the checksum of its {name} is wrong")
            return item

        with self.reading(step) as path, for_orbax(path) as plain:
            if "format_version" not in notes:
                return upgraded_state(read, like)
            return {name: read(name, item) for name, item in like.items()}

    @contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        try:
            with devices.if_memory_runs_out("It cannot hold this checkpoint."):
                yield self.directory / str(step)
        except (UserError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
            others = ", ".join(str(other) for other in self.steps() if other != step)
            cure = (
                f"If it is damaged, move it away to go on with the others: {others}."
                if others
                else "It may be damaged, and there is no other."
            )
            raise UserError(
                f"The checkpoint {self.directory / str(step)} cannot be read, or does not fit the config: "
                f"{cause_of(error)}\n{cure}"
            ) from error


class KeptSteps(set[int]):
    """Orbax's own policy for chosen steps cannot take more of them later."""

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step in self for checkpoint in checkpoints]


class CheckpointWriter:
    """Orbax keeps the best checkpoint, the last two, and those noted as "kept". Others go once a new one is whole."""

    def __init__(self, directory: Path, items: Iterable[str]) -> None:
        import orbax.checkpoint as ocp

        def score(metrics: dict[str, float]) -> float:
            return metrics.get("validation", math.inf)

        self.directory, policies = directory, ocp.checkpoint_managers
        # Orbax also keeps checkpoints without its metrics, which are those of an earlier format.
        best = policies.BestN(get_metric_fn=score, reverse=True, n=1)
        self.kept = KeptSteps(Checkpoints(directory).noted("kept"))
        kept = policies.AnyPreservationPolicy([policies.LatestN(2), best, self.kept])
        options = ocp.CheckpointManagerOptions(preservation_policy=kept, best_fn=score, cleanup_tmp_directories=True)
        # Orbax would have each device write a slice of every copied array, and compile a program for each shape.
        arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers = {name: ocp.PyTreeCheckpointHandler(type_handler_registry=types) for name in items}
        handlers["notes"], self.links = ocp.JsonCheckpointHandler(), ExitStack()
        with self.writing():
            directory.mkdir(parents=True, exist_ok=True)
            plain = self.links.enter_context(for_orbax(directory))
            self.manager = ocp.CheckpointManager(plain, options=options, item_handlers=handlers)

    def save(self, step: int, state: dict[str, Any], notes: Notes, validation: float | None) -> None:
        """This returns once the arrays are copied; the files are written in the background."""
        import orbax.checkpoint as ocp

        if "kept" in notes:
            self.kept.add(step)
        metrics = {} if validation is None else {"validation": validation}
        checksums = {name: checksum(item) for name, item in state.items()}
        stored = ocp.args.JsonSave(notes | metrics | {"checksums": checksums, "format_version": FORMAT_VERSION})
        items = {name: ocp.args.PyTreeSave(item) for name, item in state.items()}
        with self.writing():
            self.manager.save(step, args=ocp.args.Composite(notes=stored, **items), metrics=metrics, force=True)

    def close(self) -> None:
        with self.writing(), self.links:
            self.manager.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UserError(
                f"A checkpoint could not be written to {self.directory}: {cause_of(error)}\n"
                "Earlier ones are untouched, and the same command resumes from the last."
            ) from error


def prove_storage(directory: Path, state: dict[str, Any]) -> None:
    """Write a checkpoint of the state into a folder of its own, read it back, and remove it."""
    import orbax.checkpoint as ocp

    def remove() -> None:
        if hosts.is_first() and directory.exists():
            remove_tree(directory)

    with hosts.together():
        remove()  # what a kill left
    try:
        with closing(CheckpointWriter(directory, state)) as writer:
            writer.save(0, state, {}, None)
        with hosts.together():
            Checkpoints(directory).restore(0, jax.tree.map(ocp.utils.to_shape_dtype_struct, state))
    except UserError as error:
        raise UserError(
            f"A trial checkpoint could not be written and read back in {directory.parent}: "
            f"{cause_of(error.__cause__ or error)}\nNo step was taken. Mend that, or use another --out."
        ) from error
    finally:
        with suppress(OSError):  # after a failure Orbax's threads may still write there, and the next run removes it
            remove()


def best_step(steps: Sequence[int], scores: dict[int, float]) -> int | None:
    """The step with the lowest validation score, and of equals the later."""
    return min((step for step in steps if step in scores), key=lambda step: (scores[step], -step), default=None)
