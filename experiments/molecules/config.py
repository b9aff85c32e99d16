"""The settings of a molecule experiment. The defaults suit a thousand molecules on a laptop."""

from dataclasses import dataclass, field
from typing import Annotated

from image_transformer.layers import TransformerConfig
from image_transformer.messages import require
from image_transformer.settings import Count, Range, Table
from image_transformer.training import OptimizerConfig, TrainConfig


class DataConfig(Table):
    section = "data"
    source: str = ""
    smiles: str = "smiles"  # a column's name, in any case
    target: str = ""  # unless set: the only other column, or the only one named "measured..." or "target..."
    split_seed: Annotated[int, Range(0)] = 0
    buckets: Count = 3  # sizes that molecules are padded to; each compiles a step of its own


class ModelConfig(TransformerConfig):
    relations: bool = True
    longest_path: Annotated[int, Range(2)] = 6  # in bonds; longer paths count as this long
    bonded_only: bool = False  # an atom sees only itself and the atoms that it is bonded to
    layers = 3
    width = 64
    heads = 4
    head_size = 16
    rotary = False
    token_shift = False
    macaron = False
    dropout = 0.1
    precision = "float32"  # bfloat16 would round the predictions

    def check(self) -> None:
        super().check()
        require(
            not (self.rotary or self.token_shift or self.relative_distance),
            "Atoms have no order, so model.rotary, model.token_shift and model.relative_distance must stay off.",
        )


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = OptimizerConfig(
        learning_rate=3e-3, muon_learning_rate=0.01, weight_decay=1.5, average_decay=0.99
    )
    train: TrainConfig = TrainConfig(steps=1000, batch_size=32, cpu_round_values=2**16, validations=5)
