"""The Image Transformer: autoregressive image models with exact likelihoods.

>>> run = load("runs/quickstart")
>>> run.bits(run.sample(16, temperature=0.9)).mean()
"""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from image_transformer.config import Config, read_config
    from image_transformer.data.loading import read_images
    from image_transformer.evaluation.checks import check
    from image_transformer.evaluation.held_out import examples, nearest_training_images
    from image_transformer.evaluation.scores import compare, evaluate
    from image_transformer.hosts import join_hosts
    from image_transformer.messages import UserError
    from image_transformer.model.conditioners import Conditioner
    from image_transformer.model.distributions import Distribution
    from image_transformer.model.embeddings import Embedded, Embedding
    from image_transformer.model.image_model import LossTerm
    from image_transformer.model.orders import Order
    from image_transformer.model.patterns import AttentionPattern
    from image_transformer.run import Run, load
    from image_transformer.training.optimizers import Optimizer
    from image_transformer.workflows.experiment import dry_run, train
    from image_transformer.workflows.sweeps import sweep

# Each name is imported when it is first used, since JAX takes seconds that `--help` should not wait for.
MODULES = {
    "config": ["Config", "read_config"],
    "data.loading": ["read_images"],
    "evaluation.checks": ["check"],
    "evaluation.held_out": ["examples", "nearest_training_images"],
    "evaluation.scores": ["compare", "evaluate"],
    "hosts": ["join_hosts"],
    "messages": ["UserError"],
    "model.conditioners": ["Conditioner"],
    "model.distributions": ["Distribution"],
    "model.embeddings": ["Embedded", "Embedding"],
    "model.image_model": ["LossTerm"],
    "model.orders": ["Order"],
    "model.patterns": ["AttentionPattern"],
    "run": ["Run", "load"],
    "training.optimizers": ["Optimizer"],
    "workflows.experiment": ["dry_run", "train"],
    "workflows.sweeps": ["sweep"],
}
HOMES = {name: module for module, names in MODULES.items() for name in names}
__all__ = sorted(HOMES)


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
