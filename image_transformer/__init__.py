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
    from image_transformer.comparison import compare
    from image_transformer.data.loading import read_images
    from image_transformer.evaluation import evaluate
    from image_transformer.experiment import train
    from image_transformer.hosts import join_hosts
    from image_transformer.real_images import examples, nearest_training_images
    from image_transformer.run import Run, load
    from image_transformer.sweeps import sweep

__all__ = [
    "Config",
    "Run",
    "UserError",
    "compare",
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
HOMES = {"Run": "run", "load": "run", "evaluate": "evaluation", "train": "experiment", "read_images": "data.loading"}
HOMES |= {"sweep": "sweeps", "compare": "comparison", "join_hosts": "hosts"}
HOMES |= {"examples": "real_images", "nearest_training_images": "real_images"}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
