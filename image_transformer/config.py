"""The config of an image experiment. Its defaults are the quickstart, and docs/configuration.md lists them."""

import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from image_transformer.data.source import DataConfig
from image_transformer.messages import UserError, require
from image_transformer.model.image_model import ModelConfig, model_config
from image_transformer.settings import NonNegative, Settings, Table, declared_in, in_section, names_in
from image_transformer.training.configs import TrainConfig, experiment_layers, overlaid
from image_transformer.training.optimizers import OptimizerConfig

STAGE = re.compile(r"stage([1-9]\d?)\.")  # a key that starts like this is one stage's


@dataclass(frozen=True)
class Config:
    """An experiment's settings, as the tables `data`, `model`, `optimizer` and `train`. `read_config` makes one."""

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)

    def __post_init__(self) -> None:
        model, data = self.model, (self.data.alphabet, self.data.fit == "patches")
        if (model.alphabet, model.of_patches) != data:
            object.__setattr__(self, "model", model_config(*data, model.stated))
        if self.data.tokens:
            self.model.require_fit_for_codes()


class StageSettings(Table):
    """What a cascade knows of a stage, besides the stage's own config."""

    section = "stage"
    share: float = 1.0  # of train.minutes, against the other stages' shares
    temperature: NonNegative = 1.0
    guidance: NonNegative = 1.0

    def check(self) -> None:
        require(self.share > 0, f"A stage's share must be above 0, not {self.share}.")


class Stage(NamedTuple):
    config: Config
    settings: StageSettings


@dataclass(frozen=True)
class CascadeConfig:
    """A cascade's first stage models small images, and each later one enlarges those of the stage before."""

    stages: tuple[Stage, ...]

    @property
    def data(self) -> DataConfig:
        return self.stages[-1].config.data

    @property
    def factors(self) -> list[int]:
        return [stage.config.model.upscale_factor for stage in self.stages[1:]]  # type: ignore[attr-defined]


def read_config(
    path: str | Path | None = None, overrides: Settings | None = None, base: Config | CascadeConfig | None = None
) -> Config | CascadeConfig:
    """A config is the defaults or `base`, then an experiment, then overrides such as {"model.width": 128}.

    The experiment is a file, or the name of one that ships in the package, such as "cifar10_paper".
    Keys such as "stage2.model.width" make it a cascade's.
    """
    layers = experiment_layers(Config(), path, overrides)
    named = {int(found[1]) for layer in layers for key in layer if (found := STAGE.match(key))}
    if isinstance(base, CascadeConfig):
        require(max(named, default=1) <= len(base.stages), f"The cascade to start from has {len(base.stages)} stages.")
        return cascade_config(base.stages, layers)
    if not named:
        return overlaid(base or Config(), layers)
    require(
        len(named) == max(named) > 1,
        f"A cascade has [stage1], [stage2] and so on, with no gap. This has only {sorted(named)}.",
    )
    first = Stage(base := base or Config(), StageSettings())
    later = first._replace(config=overlaid(base, [upscaling({"model.conditioning": base.model.conditioning})]))
    later = later._replace(config=overlaid(later.config, [{"model.upscale_factor": 2}]))
    shared = {} if base.train.steps else {"train.minutes": base.train.minutes}
    return cascade_config([first, *[later] * (len(named) - 1)], [shared, *layers])


def single(config: Config | CascadeConfig, command: str) -> Config:
    if isinstance(config, CascadeConfig):
        raise UserError(f"{command} takes one model, not a cascade. A stage's RUN/stage1/config.toml is an experiment.")
    return config


def upscaling(layer: Settings) -> Settings:
    """A later stage is given the small image, besides whatever a layer of settings chooses."""
    chosen = layer.get("model.conditioning")
    fits = isinstance(chosen, str | list | tuple)
    return layer | {"model.conditioning": [*names_in(chosen), "small_image"]} if fits else layer  # type: ignore[arg-type]


def cascade_config(bases: Sequence[Stage], layers: Sequence[Settings]) -> CascadeConfig:
    """Each layer acts by its shared keys and then by the stage's own, so a later layer always wins."""
    shared = [{key: value for key, value in layer.items() if not STAGE.match(key)} for layer in layers]
    own = [[in_section(f"stage{n + 1}", layer) for layer in layers] for n in range(len(bases))]
    for key in (key for stage in own for layer in stage for key in layer):
        require(not key.startswith(("data.", "model.conditioning")), f"The stages share {key}, so set it for them all.")
    settings = [
        base.settings.replace(*({key: value for key, value in layer.items() if "." not in key} for layer in stage))
        for base, stage in zip(bases, own, strict=True)
    ]

    def layers_of(n: int, foreign: set[str]) -> list[Settings]:
        result = []
        for layer, particular in zip(shared, own[n], strict=True):
            layer = {key: value for key, value in layer.items() if key not in foreign}
            if minutes := layer.get("train.minutes"):
                share = settings[n].share / sum(other.share for other in settings)
                layer["train.minutes"] = share * TrainConfig(minutes=minutes).minutes
            result += [upscaling(layer) if n else layer, {k: value for k, value in particular.items() if "." in k}]
        return result

    # A shared key may belong to a kind that only some of the stages choose.
    owned = [{*declared_in(b.config, dict(ChainMap(*layers_of(n, set())[::-1])))} for n, b in enumerate(bases)]
    configs = [overlaid(b.config, layers_of(n, set().union(*owned) - owned[n])) for n, b in enumerate(bases)]
    require(
        names_in(configs[0].model.conditioning) in ([], ["class"]),
        'A cascade\'s model.conditioning is "class" or "none". Its later stages are given the small image anyway.',
    )
    dropouts = {getattr(config.model, "label_dropout", 0) > 0 for config in configs}
    require(len(dropouts) == 1, "model.label_dropout must be above 0 in all of a cascade's stages, or in none.")

    factors = CascadeConfig(stages := tuple(map(Stage, configs, settings))).factors
    shrinks = (tuple(factors[n:][::-1]) or None for n in range(len(stages)))
    shrunk = (replace(c, data=configs[-1].data.replace(shrink=by)) for c, by in zip(configs, shrinks, strict=True))
    require(not configs[-1].data.shrink, "A cascade sets data.shrink itself. Use data.size.")
    return CascadeConfig(tuple(map(Stage, shrunk, settings)))
