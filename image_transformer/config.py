"""Every setting of an experiment. The defaults are the quickstart; docs/configuration.md lists them."""

from dataclasses import dataclass, field
from typing import Literal

from image_transformer.errors import require

ImageShape = tuple[int, int, int]  # height, width, channels
UPSCALING_TEMPERATURE = 0.7  # the best of those in docs/results.md


def require_at_least(minimum: int, section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or value >= minimum, f"{section}.{name} must be at least {minimum}, not {value}.")


def require_fraction(section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(0 <= value < 1, f"{section}.{name} must be at least 0 and below 1, not {value}.")


@dataclass(frozen=True)
class TransformerConfig:
    layers: int = 2
    width: int = 64
    heads: int = 1
    key_value_heads: int | None = None  # one for each query head unless set
    head_size: int = 32
    feed_forward: int = 128
    # paper: layer norm, ReLU, biases. fast: RMS norm, squared ReLU, normalised queries and keys.
    style: Literal["paper", "fast"] = "fast"
    pre_norm: bool = True
    rotary: bool = True
    relative_distance: int = 0  # above 0, attention has learned terms for offsets up to this far
    token_shift: bool = True
    macaron: bool = True  # a feed-forward before each attention, as well as after it
    dropout: float = 0.0
    precision: Literal["mixed", "float32"] = "mixed"  # mixed is bfloat16 on an accelerator
    rematerialise: bool = False  # compute each layer again for its gradient, to save memory

    def __post_init__(self) -> None:
        sizes = ("layers", "width", "heads", "key_value_heads", "head_size", "feed_forward")
        require_at_least(1, "model", self, *sizes)
        require_at_least(0, "model", self, "relative_distance")
        require_fraction("model", self, "dropout")
        require(
            self.heads % (self.key_value_heads or 1) == 0,
            f"model.heads ({self.heads}) must be a multiple of model.key_value_heads ({self.key_value_heads}).",
        )
        require(
            not self.rotates or self.head_size % 4 == 0,
            f"model.rotary needs a model.head_size that is a multiple of 4, not {self.head_size}.",
        )

    @property
    def rotates(self) -> bool:
        """Relative terms take the place of rotary positions: a turned query would make them absolute."""
        return self.rotary and not self.relative_distance


@dataclass(frozen=True)
class ModelConfig(TransformerConfig):
    order: Literal["raster", "blocks", "wavefront"] = "wavefront"
    embedding: Literal["previous_subpixel", "previous_pixel", "neighbourhood"] = "neighbourhood"
    radius: int = 2  # of the neighbourhood
    colour_differences: bool = True  # the neighbourhood is seen as green, red less green and blue less green
    adaptive_filter: bool = True  # a mixture's means start from a weighted sum of the neighbourhood
    positions: Literal["sinusoidal", "learned", "none"] = "learned"

    attention: Literal["full", "blocks_1d", "blocks_2d", "window"] = "window"
    block_length: int = 256  # of blocks_1d, in tokens
    block_height: int = 8  # of blocks_2d and of block order, in cells
    block_width: int = 32
    flange_height: int = 8
    flange_width: int = 16
    window_rows: int = 1  # how far up the window reaches
    full_attention_every: int = 0  # every n-th layer sees all earlier tokens; 0 for none

    distribution: Literal["categorical", "dmol", "channel_mixture"] = "channel_mixture"
    components: int = 4  # of a mixture
    mixture_width: int = 32  # of the network that gives a channel's mixture

    conditioning: Literal["none", "class", "small_image"] = "none"
    label_dropout: float = 0.0  # the share of labels replaced by "any" in training
    upscale_factor: int = 4
    encoder_layers: int = 0
    augmentation: float = 0.0  # the share of training images that are flipped, turned and recoloured at random

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "model", self, "radius", "window_rows", "components", "mixture_width")
        require_at_least(1, "model", self, "block_length", "block_height", "block_width")
        require_at_least(0, "model", self, "flange_height", "flange_width", "full_attention_every", "encoder_layers")
        require_at_least(2, "model", self, "upscale_factor")
        require_fraction("model", self, "label_dropout")
        require(0 <= self.augmentation <= 1, f"model.augmentation must be from 0 to 1, not {self.augmentation}.")
        require(
            self.subpixels == (self.distribution == "categorical"),
            'model.distribution = "categorical" predicts one subpixel for each token, so it goes with '
            'model.embedding = "previous_subpixel", and a mixture with an embedding of whole pixels.',
        )
        require(
            self.order != "wavefront" or self.embedding == "neighbourhood",
            "In wavefront order the previous token is drawn in the same step, so model.embedding = "
            f'"{self.embedding}" would read the future. Set model.order = "raster".',
        )
        require(
            self.attention != "blocks_2d" or self.order == "blocks",
            'model.attention = "blocks_2d" takes a block at a time, so it needs model.order = "blocks".',
        )
        require(
            self.attention != "window" or self.order != "blocks",
            'A window of rows is not one stretch of model.order = "blocks". Set model.attention = "blocks_2d".',
        )
        require(
            self.positions != "sinusoidal" or self.width >= 8, "Sinusoidal positions need a model.width of at least 8."
        )
        require(
            self.conditioning == "class" or not self.label_dropout,
            'model.label_dropout needs model.conditioning = "class".',
        )
        require(
            self.conditioning == "small_image" or not self.encoder_layers,
            'model.encoder_layers needs model.conditioning = "small_image".',
        )
        require(
            self.conditioning != "small_image" or self.encoder_layers or self.embedding == "neighbourhood",
            "This embedding sees the small image only through an encoder. Set model.encoder_layers.",
        )

    @property
    def subpixels(self) -> bool:
        """Whether a token is one channel of a pixel, not a whole pixel."""
        return self.embedding == "previous_subpixel"


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adam", "muon"] = "muon"
    schedule: Literal["inverse_sqrt", "linear"] = "linear"
    learning_rate: float = 1.5e-2  # Adam's, at the peak of the schedule
    muon_learning_rate: float = 1e-2
    warmup_steps: int = 100
    beta2: float = 0.99
    weight_decay: float = 0.02  # on the hidden matrices
    clip_norm: float = 1.0  # 0 for no clipping
    average_decay: float = 0.0  # above 0, a moving average of the weights is scored and sampled

    def __post_init__(self) -> None:
        require_at_least(1, "optimizer", self, "warmup_steps")
        require_at_least(0, "optimizer", self, "learning_rate", "muon_learning_rate", "weight_decay", "clip_norm")
        require_fraction("optimizer", self, "beta2", "average_decay")


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = None  # takes the place of minutes
    minutes: float = 2.5
    batch_size: int = 4  # over all devices together
    accumulation: int = 1  # each device takes its share of a batch in at least this many microbatches
    cpu_round_values: int = 4096  # on a CPU, a microbatch also holds only about this many of the batch's numbers
    shard_state: bool = False  # split the weights and the optimiser's state over the devices
    seed: int = 0
    validations: int = 10  # how many times in the run, evenly spaced
    stop_early: bool | None = None  # on overfitting; unless set, in image runs that fine-tune or are given minutes
    validation_images: int = 256  # at most
    checkpoint_minutes: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(1, "train", self, "steps", "batch_size", "accumulation", "cpu_round_values")
        require_at_least(1, "train", self, "validations", "validation_images")
        require_at_least(0, "train", self, "checkpoint_minutes")
        require((self.steps or 0) < 2**31, f"train.steps must be below 2^31, not {self.steps}.")
        require(self.validations <= 10**6, f"train.validations must be at most a million, not {self.validations}.")
        require(self.minutes > 0, f"train.minutes must be above 0, not {self.minutes}.")
        require(0 <= self.seed < 2**32, f"train.seed must be from 0 to 2^32 - 1, not {self.seed}.")


@dataclass(frozen=True)
class DataConfig:
    source: str = "photos"
    size: int | None = None  # unless set: the images' own if they share a small one, and otherwise 32
    width: int | None = None  # for images that are not square; size is then the height
    channels: int | None = None  # unless set: 1 if every image is grey, and otherwise 3
    fit: Literal["resize", "patches", "celeba"] = "resize"
    patches_per_image: int = 256  # at most
    # For TFDS: where it keeps its data, and splits in its notation, such as "train[:90%]".
    data_dir: str | None = None
    train_split: str | None = None
    validation_split: str | None = None
    test_split: str | None = None

    def __post_init__(self) -> None:
        require(self.source, "data.source is empty. Name the data, such as photos or a folder.")
        require_at_least(1, "data", self, "size", "width", "patches_per_image")
        require(self.size or not self.width, "data.width needs data.size, the height.")
        require(self.channels in (None, 1, 3), f"data.channels is 1 or 3, not {self.channels}.")


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
