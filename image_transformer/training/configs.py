"""The [train] table, and experiment files: where they are found, and how they are laid over the defaults."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from image_transformer import settings
from image_transformer.files import location
from image_transformer.messages import require
from image_transformer.settings import AnyConfig, Count, NonNegative, Range, Settings, Table
from image_transformer.training.migrations import upgraded_settings

PACKAGE = Path(__file__).parent.parent
# A wheel has the experiment files inside the package, and a checkout beside it.
EXPERIMENTS = (PACKAGE if (PACKAGE / "experiments").is_dir() else PACKAGE.parent) / "experiments"


class TrainConfig(Table):
    section = "train"
    steps: Annotated[int, Range(1, 2**31)] | None = None  # takes the place of minutes
    minutes: float = 2.5
    batch_size: Count = 4  # over all devices together
    accumulation: Count = 1  # each device takes its share of a batch in at least this many microbatches
    cpu_round_values: Count = 4096  # on a CPU, a microbatch also holds only about this many of the batch's numbers
    shard_state: bool = False  # FSDP: the weights and the optimiser's state are split over the devices
    seed: Annotated[int, Range(0, 2**32)] = 0
    validations: Annotated[int, Range(1, 10**6 + 1)] = 10  # how many times in the run, evenly spaced
    stop_early: bool | None = None  # on overfitting; unless set, in image runs that fine-tune or are given minutes
    validation_images: Count = 256  # at most
    checkpoint_minutes: NonNegative = 1.0
    keep_every: Count | None = None  # steps between the checkpoints that are kept for good
    log_every: Count | None = None  # steps; unless set, a hundredth of the run, or fewer if that takes long
    sample_every: Annotated[int, Range(0)] | None = None  # steps, or 0 for never; unless set, as time allows

    def check(self) -> None:
        require(self.minutes > 0, f"train.minutes must be above 0, not {self.minutes}.")


def experiment_file(experiment: str | Path, folder: Path = Path()) -> Path:
    """The file at a path, which starts from `folder`, or else the one that ships under that name."""
    path = location(experiment) if "://" in str(experiment) else folder / Path(experiment).expanduser()
    shipped = {file.stem: file for file in EXPERIMENTS.glob("*.toml")}
    if not path.is_file() and str(experiment) in shipped:
        return shipped[str(experiment)]
    example = settings.nearest(path.stem, shipped)
    require(path.is_file(), f"There is no experiment file at {path}. The package has some, named like {example}.")
    return path


def read_layers(defaults: Any, experiment: str | Path | None) -> list[Settings]:
    """The settings of any `base` that the experiment file names, and then its own."""
    files = [settings.read_toml(path := experiment_file(experiment))] if experiment else []
    if files and "base" in files[0]:
        files.insert(0, settings.read_toml(base := experiment_file(str(files[0].pop("base")), path.parent)))
        require("base" not in files[0], f"A base may have no base of its own, and {base} has. Start from that one.")
    return [upgraded_settings(defaults, file) for file in files]


def experiment_layers(defaults: Any, experiment: str | Path | None, overrides: Settings | None) -> list[Settings]:
    return [*read_layers(defaults, experiment), dict(overrides or {})]


def overlaid(defaults: AnyConfig, layers: Sequence[Settings]) -> AnyConfig:
    """A layer that gives minutes also drops the steps of an earlier one."""
    for layer in layers:
        if "train.minutes" in layer:
            require(layer.setdefault("train.steps") is None, "Give train.steps or train.minutes, not both.")
    return settings.replace(defaults, *layers)


def layered(defaults: AnyConfig, experiment: str | Path | None, overrides: Settings | None = None) -> AnyConfig:
    """A config is its defaults, then an experiment file, then overrides."""
    return overlaid(defaults, experiment_layers(defaults, experiment, overrides))


def owned_keys(defaults: Any, experiment: str | Path | None, overrides: Settings) -> Iterable[str]:
    """The keys that `layered` would accept among these overrides, given the kinds that all the layers choose."""
    return settings.declared_in(defaults, dict(ChainMap(overrides, *read_layers(defaults, experiment)[::-1])))
