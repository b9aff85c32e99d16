"""Orbax checkpoints. Each part of the state is an item of its own, so that scoring reads only the weights."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from image_transformer import devices
from image_transformer.errors import UserError


def latest_step(directory: Path) -> int | None:
    """Of the checkpoints that are whole: Orbax gives a checkpoint its number as its name only then."""
    return max((int(path.name) for path in directory.glob("*") if path.name.isdigit()), default=None)


def writer(directory: Path) -> ocp.CheckpointManager:
    # Keeping two lets a reader finish with the older one while training goes on.
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    return ocp.CheckpointManager(directory, options=options)


def save(manager: ocp.CheckpointManager, step: int, items: dict[str, Any]) -> None:
    """Returns once the arrays are copied; the files are written in the background."""
    arguments = {name: ocp.args.StandardSave(item) for name, item in items.items()}
    manager.save(step, args=ocp.args.Composite(**arguments), force=True)


def restore(directory: Path, step: int, name: str, like: Any) -> Any:
    """One item, in the structure and shapes of `like`, on whatever devices there are now."""
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.sharding()), like)
    path = directory / str(step)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path / name, target)
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
        cause = str(error).splitlines()[0][:200]
        raise UserError(
            f"The checkpoint {path} is damaged, or does not fit the config: {cause}\n"
            "If there is an earlier one beside it, move this one away to use that."
        ) from error
