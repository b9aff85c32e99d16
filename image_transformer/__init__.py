"""The Image Transformer: autoregressive image models with exact likelihoods.

>>> run = load("runs/quickstart")
>>> run.bits(run.sample(16, temperature=0.9)).mean()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from image_transformer.config import Config
from image_transformer.config_file import read_config
from image_transformer.errors import UserError

if TYPE_CHECKING:
    from image_transformer.data.loading import read_images
    from image_transformer.hosts import join_hosts
    from image_transformer.measuring.comparison import compare
    from image_transformer.measuring.evaluation import evaluate
    from image_transformer.measuring.real_images import examples, nearest_training_images
    from image_transformer.trained.run import Run, load
    from image_transformer.workflows.dry_runs import dry_run
    from image_transformer.workflows.experiment import train
    from image_transformer.workflows.sweeps import sweep

__all__ = [
    "Config",
    "Run",
    "UserError",
    "compare",
    "dry_run",
    "evaluate",
    "examples",
    "join_hosts",
    "load",
    "nearest_training_images",
    "read_config",
    "read_images",
    "sweep",
    "train",
]

# These import JAX and more, which takes seconds that `--help` and a misspelt setting should not wait for.
HOMES = {
    "Run": "trained.run",
    "compare": "measuring.comparison",
    "dry_run": "workflows.dry_runs",
    "evaluate": "measuring.evaluation",
    "examples": "measuring.real_images",
    "join_hosts": "hosts",
    "load": "trained.run",
    "nearest_training_images": "measuring.real_images",
    "read_images": "data.loading",
    "sweep": "workflows.sweeps",
    "train": "workflows.experiment",
}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
