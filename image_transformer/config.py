"""The config of an image experiment. Its defaults are the quickstart, and docs/configuration.md lists them."""

from dataclasses import dataclass, field
from pathlib import Path

from image_transformer.data.source import DataConfig
from image_transformer.model.image_model import ModelConfig
from image_transformer.settings import Settings
from image_transformer.training.configs import TrainConfig, layered
from image_transformer.training.optimizers import OptimizerConfig


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


def read_config(
    path: str | Path | None = None, overrides: Settings | None = None, base: Config | None = None
) -> Config:
    """A config is the defaults or `base`, then an experiment, then overrides such as {"model.width": 128}.

    The experiment is a file, or the name of one that ships in the package, such as "cifar10_paper".
    """
    return layered(base or Config(), path, overrides)
