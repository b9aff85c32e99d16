"""Configs to and from TOML. Each key and value is checked against the dataclasses."""

import contextlib
import dataclasses
import difflib
import math
import tomllib
from collections.abc import Iterable, Iterator
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from image_transformer.config import Config
from image_transformer.errors import UserError, require
from image_transformer.files import location

AnyConfig = TypeVar("AnyConfig")  # a dataclass of dataclasses, with one named train
Settings = dict[str, Any]  # by dotted key, such as "model.width"

NOUNS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


def read_config(
    path: str | Path | None = None, overrides: Settings | None = None, base: Config | None = None
) -> Config:
    """The defaults or `base`, then an experiment file, then overrides such as {"model.width": 128}."""
    return layered(base or Config(), path, overrides)


def layered(base: AnyConfig, path: str | Path | None, overrides: Settings | None = None) -> AnyConfig:
    settings: Settings = {}
    for layer in (read_toml(location(path)) if path else {}, overrides or {}):
        if "train.minutes" in layer:
            require(layer.get("train.steps") is None, "Give train.steps or train.minutes, not both.")
            settings["train.steps"] = None
        settings |= layer
    return replace(base, settings)


def read_toml(path: Path) -> Settings:
    require(path.is_file(), f"There is no experiment file at {path}.")
    try:
        return dict(flatten(tomllib.loads(path.read_bytes().decode("utf-8-sig"))))
    except ValueError as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}.") from error


def parse_override(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    require(equals, f"--set takes KEY=VALUE, such as model.width=128, not {text!r}.")
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return key, tomllib.loads(f"value = {value}")["value"]
    return key, value


def parse_grid(texts: Iterable[str]) -> dict[str, Settings]:
    """Every combination of KEY=VALUE,VALUE..., named by the settings that vary. A key given again adds values."""
    options: dict[str, dict[str, Any]] = {}
    for text in texts:
        key = parse_override(text)[0]
        for value in map(str.strip, text.partition("=")[2].split(",")):
            options.setdefault(key, {})[value] = parse_override(f"{key}={value}")[1]
    grid = {}
    for choice in product(*options.values()):
        chosen = dict(zip(options, choice, strict=True))
        name = ",".join(f"{key}={value}" for key, value in chosen.items() if len(options[key]) > 1)
        grid[name or "base"] = {key: options[key][value] for key, value in chosen.items()}
    return grid


def flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def settings_of(config: Any) -> Settings:
    return dict(flatten(dataclasses.asdict(config)))


def tables_of(config: Any) -> dict[str, Settings]:
    """As TOML holds them: a setting that is not set is left out, as are minutes that steps override."""
    tables = {
        section: {name: value for name, value in table.items() if value is not None}
        for section, table in dataclasses.asdict(config).items()
    }
    if "steps" in tables["train"]:
        del tables["train"]["minutes"]
    return tables


def replace(config: Any, settings: Settings) -> Any:
    """A copy of a dataclass of dataclasses with these settings changed."""
    known = settings_of(config)
    changes: dict[str, Settings] = {}
    for key, value in settings.items():
        if key not in known:
            raise UserError(f"There is no setting {key!r}. Did you mean {nearest_key(key, known)}?")
        section, name = key.split(".")
        kind = get_type_hints(type(getattr(config, section)))[name]
        changes.setdefault(section, {})[name] = checked(key, value, kind)
    sections = {name: dataclasses.replace(getattr(config, name), **values) for name, values in changes.items()}
    return dataclasses.replace(config, **sections)


def checked(key: str, value: Any, kind: Any) -> Any:
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        listed = ", ".join(choices)
        require(
            value in choices,
            f"{key} is one of {listed}, not {value!r}. Did you mean {nearest(value, choices)}?",
        )
        return value
    kind, *optional = get_args(kind) or (kind,)
    # What Python callers have at hand: paths, NumPy's numbers, and whole numbers for real ones.
    if isinstance(value, {str: Path, int: Integral, float: Real}.get(kind, ())) and not isinstance(value, bool):
        value = kind(value)
    fits = type(value) is kind and (kind is not float or math.isfinite(value))
    require(fits or (optional and value is None), f"{key} must be {NOUNS[kind]}, not {value!r}.")
    return value


def nearest(word: Any, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0)[0]


def nearest_key(key: str, known: Iterable[str]) -> str:
    """The last part counts for most, since a key is often put in the wrong section or in none."""

    def likeness(other: str) -> tuple[float, ...]:
        pairs = (key.split(".")[-1], other.split(".")[-1]), (key, other)
        return tuple(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max(known, key=likeness)
