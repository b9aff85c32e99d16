"""The settings of a music experiment. The defaults suit a laptop."""

from dataclasses import dataclass, field
from typing import Literal

from image_transformer.layers import TransformerConfig
from image_transformer.messages import require
from image_transformer.settings import Count, Table
from image_transformer.training import OptimizerConfig, TrainConfig


class DataConfig(Table):
    section = "data"
    source: str = ""
    length: Count = 512  # tokens in a training example
    augment: bool = True  # by transposing, and for performances also by stretching time

    def check(self) -> None:
        require(self.length % 32 == 0, f"data.length must be a multiple of 32, not {self.length}.")


class ModelConfig(TransformerConfig):
    kind: Literal["relative", "absolute", "lstm"] = "relative"
    window: Count | tuple[Count, ...] = 128  # how many tokens attention sees, in all layers or in each
    layers = 3
    width = 96
    heads = 2
    feed_forward = 192
    rotary = False
    relative_distance = 128  # of the relative model only
    macaron = False
    dropout = 0.05
    held_keys: bool | None = None  # whether it is told which keys are down; unless set, in a new run on performances
    lstm_layers: Count = 1
    lstm_width: Count = 192

    @property
    def windows(self) -> tuple[int, ...]:
        return self.window if isinstance(self.window, tuple) else (self.window,) * self.layers

    def check(self) -> None:
        super().check()
        require(len(self.windows) == self.layers, "model.window is one number, or one for each layer.")


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = OptimizerConfig(learning_rate=1e-2, muon_learning_rate=6e-3, weight_decay=0.1)
    train: TrainConfig = TrainConfig(minutes=6, batch_size=8, validations=5)
