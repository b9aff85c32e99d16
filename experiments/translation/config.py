"""The settings of a translation experiment. The defaults suit Multi30k on a laptop."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from image_transformer.config import OptimizerConfig, TrainConfig, TransformerConfig, require_at_least, require_fraction
from image_transformer.errors import require

CPU_BEAMS, OTHER_BEAMS = 64, 1024  # that each device searches at once


@dataclass(frozen=True)
class DataConfig:
    source: str = ""
    source_language: str = "en"
    target_language: str = "de"
    vocabulary: int = 4000  # subwords, at most
    length: int = 128  # subwords in a row of a batch, and so the most that a training sentence may have
    buckets: int = 6  # lengths that sentences are padded to; each compiles a step of its own
    joined: float = 0.15  # the share of training pairs that go on the end of another
    data_dir: str | None = None  # of TFDS

    def __post_init__(self) -> None:
        require_at_least(1, "data", self, "buckets")
        require_at_least(8, "data", self, "length")
        require_fraction("data", self, "joined")
        require_at_least(300, "data", self, "vocabulary")
        require(self.source_language != self.target_language, f"Both languages are {self.source_language}.")


@dataclass(frozen=True)
class ModelConfig(TransformerConfig):
    layers: int = 3  # of the decoder
    encoder_layers: int = 3
    width: int = 128
    heads: int = 4
    feed_forward: int = 256
    positions: Literal["sinusoidal", "learned", "relative"] = "sinusoidal"
    relative_distance: int = 16  # of relative positions only
    macaron: bool = False
    dropout: float = 0.3
    subword_dropout: float = 0.15  # the share of input subwords that are hidden in training
    label_smoothing: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "model", self, "encoder_layers")
        require(self.relative_distance or self.positions != "relative", "Relative positions need a distance above 0.")
        require_fraction("model", self, "subword_dropout", "label_smoothing")


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = OptimizerConfig(
        learning_rate=0.015, muon_learning_rate=0.012, weight_decay=0.15, average_decay=0.997
    )
    train: TrainConfig = TrainConfig(minutes=30, batch_size=32, cpu_round_values=1024, validations=10)


class Search(NamedTuple):
    beams: int = 5
    length_penalty: float = 1.6  # at 0 the likeliest translation wins; more favours longer ones

    def check(self) -> None:
        require(1 <= self.beams <= 64, f"The number of beams is from 1 to 64, not {self.beams}.")
        require(0 <= self.length_penalty <= 10, f"The length penalty is from 0 to 10, not {self.length_penalty}.")
