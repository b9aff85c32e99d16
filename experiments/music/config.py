"""The settings of a music experiment. The defaults suit a laptop."""

from dataclasses import dataclass, field
from typing import Literal

from image_transformer.config import OptimizerConfig, TrainConfig, TransformerConfig, require_at_least
from image_transformer.errors import require


@dataclass(frozen=True)
class DataConfig:
    source: str = ""
    length: int = 512  # tokens in a training example
    augment: bool = True  # by transposing, and for performances also by stretching time

    def __post_init__(self) -> None:
        require(
            self.length >= 32 and self.length % 32 == 0, f"data.length must be a multiple of 32, not {self.length}."
        )


@dataclass(frozen=True)
class ModelConfig(TransformerConfig):
    kind: Literal["relative", "absolute", "lstm"] = "relative"
    window: int = 128  # how many tokens attention sees; one as long as a piece is global attention
    layers: int = 3
    width: int = 96
    heads: int = 2
    feed_forward: int = 192
    rotary: bool = False
    relative_distance: int = 128  # of the relative model only
    macaron: bool = False
    dropout: float = 0.05
    lstm_layers: int = 1
    lstm_width: int = 192

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "model", self, "window", "lstm_layers", "lstm_width")


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = OptimizerConfig(learning_rate=1e-2, muon_learning_rate=6e-3, weight_decay=0.1)
    train: TrainConfig = TrainConfig(minutes=6, batch_size=8, validations=5)
