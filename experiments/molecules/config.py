"""The settings of a molecule experiment. The defaults suit a thousand molecules on a laptop."""

from dataclasses import dataclass, field
from typing import Literal

from image_transformer.config import OptimizerConfig, TrainConfig, TransformerConfig, require_at_least
from image_transformer.errors import require


@dataclass(frozen=True)
class DataConfig:
    source: str = ""
    smiles: str = "smiles"  # a column's name, in any case
    target: str = ""  # unless set: the only other column, or the only one named "measured..." or "target..."
    split_seed: int = 0
    buckets: int = 3  # sizes that molecules are padded to; each compiles a step of its own

    def __post_init__(self) -> None:
        require_at_least(0, "data", self, "split_seed")
        require_at_least(1, "data", self, "buckets")


@dataclass(frozen=True)
class ModelConfig(TransformerConfig):
    relations: bool = True
    longest_path: int = 6  # in bonds; longer paths count as this long
    bonded_only: bool = False  # an atom sees only itself and the atoms that it is bonded to
    layers: int = 3
    width: int = 64
    heads: int = 4
    head_size: int = 16
    rotary: bool = False
    token_shift: bool = False
    macaron: bool = False
    dropout: float = 0.1
    precision: Literal["mixed", "float32"] = "float32"  # bfloat16 would round the predictions

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(2, "model", self, "longest_path")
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
