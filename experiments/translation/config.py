"""The settings of a translation experiment. The defaults suit Multi30k on a laptop."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from image_transformer.layers import TransformerConfig
from image_transformer.messages import require
from image_transformer.settings import Count, Fraction, Range, Table
from image_transformer.training import OptimizerConfig, TrainConfig


class DataConfig(Table):
    section = "data"
    source: str = ""
    source_language: str = "en"
    target_language: str = "de"
    vocabulary: Annotated[int, Range(300)] = 4000  # subwords, at most
    length: Annotated[int, Range(8)] = 128  # subwords in a row of a batch, and so the most in a training sentence
    buckets: Count = 6  # lengths that sentences are padded to; each compiles a step of its own
    joined: Fraction = 0.15  # the share of training pairs that go on the end of another
    data_dir: str | None = None  # of TFDS

    def check(self) -> None:
        require(self.source_language != self.target_language, f"Both languages are {self.source_language}.")


class ModelConfig(TransformerConfig):
    layers = 3  # of the decoder
    encoder_layers: Count = 3
    width = 128
    heads = 4
    feed_forward = 256
    positions: Literal["sinusoidal", "learned", "relative"] = "sinusoidal"
    relative_distance = 16  # of relative positions only
    macaron = False
    dropout = 0.3
    subword_dropout: Fraction = 0.15  # the share of input subwords that are hidden in training
    label_smoothing: Fraction = 0.1

    def check(self) -> None:
        super().check()
        require(self.relative_distance or self.positions != "relative", "Relative positions need a distance above 0.")


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = OptimizerConfig(
        learning_rate=0.015, muon_learning_rate=0.012, weight_decay=0.15, average_decay=0.997
    )
    train: TrainConfig = TrainConfig(minutes=30, batch_size=32, cpu_round_values=1024, validations=10)
