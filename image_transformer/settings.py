"""Typed settings, the parts that own them, and their way to and from TOML.

A setting is an annotated class attribute with a default. A `Table` holds its own settings and those of the kinds of
`Part` that it chooses by name. A config is a dataclass of tables, whose settings have flat keys such as "model.width".
"""

import contextlib
import dataclasses
import difflib
import inspect
import math
import re
import sys
import tomllib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin

from image_transformer.messages import UserError, require

__all__ = ["Count", "Fraction", "NonNegative", "Range", "Table", "replace"]

AnyConfig = TypeVar("AnyConfig")  # a dataclass of tables, with one named train
Settings = dict[str, Any]
cached: Any = cache  # whose own type does not take a class that defines __hash__
NOUNS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


class Range(NamedTuple):
    """The bounds of a number, as in `Annotated[int, Range(2)]`."""

    least: float
    below: float = math.inf


Count = Annotated[int, Range(1)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]


class Setting(NamedTuple):
    type: Any
    default: Any


@cached
def declared_by(cls: type) -> dict[str, Setting]:
    """The settings of a class and of its bases."""
    found = {}
    for base in (base for base in reversed(cls.__mro__) if issubclass(base, Part | Table)):
        for name, hint in inspect.get_annotations(base).items():
            if name in vars(base) and "ClassVar" not in str(hint):
                hint = eval(hint, vars(sys.modules[base.__module__])) if isinstance(hint, str) else hint
                found[name] = Setting(hint, getattr(cls, name))
    return found


class Part:
    """A replaceable piece of a model or of training. `class Mine(Order, name="mine")` defines a kind of it.

    A kind reads its settings as attributes of `self`, where they have the values that the config gives them.
    """

    kinds: ClassVar[dict[str, Any]]  # of each direct subclass, by name
    name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Part in cls.__bases__:
            cls.kinds = {}
        if name is not None:
            require(re.fullmatch(r"\w+", name) and name != "none", f"{name!r} cannot name a kind. Use one word.")
            # A notebook may define its own class again, but no class may change what a stored run means by a name.
            old = cls.kinds.get(name, cls)
            files = {Path(getattr(sys.modules.get(kind.__module__), "__file__", "")).resolve() for kind in (old, cls)}
            require(len(files) == 1 and old.__name__ == cls.__name__, f"The name {name!r} is taken. Choose another.")
            cls.name, cls.kinds[name] = name, cls

    @classmethod
    def check(cls, config: Any) -> None:
        """A kind raises UserError here if it does not go with the rest of its table."""


@cached
def configured(kind: type, values: tuple[tuple[str, Any], ...]) -> Any:
    """The kind as a subclass whose attributes hold a config's values, so that no `__init__` needs to copy them."""
    plain = not any("__dataclass_fields__" in vars(base) for base in kind.__mro__ if issubclass(base, Part))
    require(plain, f"{kind.__name__} needs no @dataclass, which would hide the values of its settings. Drop it.")
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **dict(values)})


def load_plugin(path: str | Path) -> None:
    """Import a researcher's file, so that the kinds it defines can be chosen."""
    file = Path(path).expanduser().resolve()
    require(file.is_file() and file.suffix == ".py", f"--plugin takes a Python file, and {path} is not one.")
    name = re.sub(r"\W", "_", f"plugin{file}")
    if name not in sys.modules:
        sys.path.append(str(file.parent))  # for the files that it imports in turn
        spec: Any = spec_from_file_location(name, file)
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


class Table:
    """One table of a config, frozen and checked. `Annotated[str, Order]` makes a setting choose a kind of Order."""

    section: ClassVar[str]
    stated: Settings  # the settings that were given, as against those that took their defaults

    def __init__(self, **stated: Any) -> None:
        own = self.declared(stated)
        for name in sorted(stated.keys() - own.keys()):
            self.refuse(name, stated.pop(name), own)
        values = {name: checked(f"{self.section}.{name}", stated.get(name, s.default), s) for name, s in own.items()}
        vars(self).update(values, stated={name: values[name] for name in stated})
        for slot in self.slots():
            for kind in self.parts(slot):
                kind.check(self)
        self.check()

    def check(self) -> None:
        """A table raises UserError here if its settings do not go together."""

    @classmethod
    def slots(cls) -> dict[str, Any]:
        """A slot is a setting that chooses a kind, such as `order`. This gives each slot's base class."""
        notes = {name: getattr(own.type, "__metadata__", [None])[0] for name, own in declared_by(cls).items()}
        return {name: note for name, note in notes.items() if isinstance(note, type)}

    @classmethod
    def declared(cls, stated: Settings) -> dict[str, Setting]:
        """The table's own settings, each followed by those of the kinds that it chooses."""
        own, slots, found = declared_by(cls), cls.slots(), dict[str, Setting]()
        for slot, setting in own.items():
            found[slot] = setting
            if part := slots.get(slot):
                for choice in names_in(checked(f"{cls.section}.{slot}", stated.get(slot, setting.default), setting)):
                    for name, theirs in declared_by(part.kinds[choice]).items():
                        free = name not in own and not hasattr(Table, name) and found.setdefault(name, theirs) == theirs
                        require(free, f"{choice!r} declares {cls.section}.{name}, which is taken. Rename its setting.")
        return found

    def refuse(self, name: str, value: Any, own: Iterable[str]) -> None:
        """Refuse a setting that no chosen kind owns, unless it only turns off what is not there."""
        key, owners = f"{self.section}.{name}", []
        for slot, part in self.slots().items():
            for choice, kind in part.kinds.items():
                if setting := declared_by(kind).get(name):
                    if setting.default == value == 0:
                        return
                    owners.append(f'{self.section}.{slot} = "{choice}"')
        require(not owners, f"{key} belongs to {' or '.join(owners)}, which is not chosen. Choose it, or drop the key.")
        raise unknown(key, [f"{self.section}.{other}" for other in own])

    def parts(self, slot: str) -> list[Any]:
        """The classes that a setting chooses, each with the values of its own settings."""
        kinds = [self.slots()[slot].kinds[name] for name in names_in(getattr(self, slot))]
        return [configured(kind, tuple((name, getattr(self, name)) for name in declared_by(kind))) for kind in kinds]

    def part(self, slot: str) -> Any:
        return self.parts(slot)[0]

    def replace(self, *layers: Settings, **changes: Any) -> Self:
        """A copy with later settings laid over it. Where one chooses another kind, the old kind's keys fall away."""
        stated = self.stated
        for layer in (*layers, changes):
            before, after = self.declared(stated), self.declared(stated | layer)
            # Both kinds may own a key. A value that only repeats the old one's default then gives way to the new one's.
            shared = {k for k in before if k in after and before[k].type == after[k].type}
            kept = {k for k in shared if before[k] == after[k] or stated.get(k) != before[k].default}
            stated = {k: v for k, v in stated.items() if k in kept or k not in before} | layer
        return type(self)(**stated)

    @property
    def values(self) -> Settings:
        return {name: value for name, value in vars(self).items() if name != "stated"}

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"A config is frozen. Use replace({name}=...).")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.values == self.values

    def __hash__(self) -> int:
        return hash(frozenset(self.values.items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.values.items())})"


def names_in(choice: str | Iterable[str]) -> list[str]:
    """A list may also be text, such as [class,small_image], which is what a shell leaves of TOML's."""
    names = re.findall(r"[^\s,\[\]]+", choice) if isinstance(choice, str) else choice
    return sorted({str(name) for name in names} - {"none"})


def checked(key: str, value: Any, setting: Setting) -> Any:
    """The value in the setting's own type."""
    hint, default = setting
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated and isinstance(arguments[1], type):
        several = arguments[0] is not str and isinstance(value, str | list | tuple)
        names, part = names_in(value) if several else [value], hint.__metadata__[0]
        for name in names:
            require_among(key, name, list(part.kinds), " A kind of your own needs a name=, and --plugin FILE.py.")
        return tuple(names) if len(names) > 1 else names[0] if names else "none"
    if origin is Annotated:
        value, (least, below) = checked(key, value, Setting(arguments[0], default)), arguments[1]
        upper = f" and below {below:,}" * (below < math.inf)
        require(least <= value < below, f"{key} must be at least {least}{upper}, not {value}.")
        return value
    if origin is Literal:
        require_among(key, value, arguments)
        return value
    if origin in (Union, UnionType) and arguments[1:] == (type(None),) and default is None:  # TOML leaves None out
        return value if value is None else checked(key, value, Setting(arguments[0], default))
    if origin in (Union, UnionType) and list(map(get_origin, arguments[1:])) == [tuple]:  # one, or a list
        return checked(key, value, Setting(arguments[isinstance(value, list | tuple)], default))
    if origin is tuple:
        require(isinstance(value, list | tuple), f"{key} must be a list such as [1, 2], not {value!r}.")
        return tuple(checked(f"Each of {key}", item, Setting(arguments[0], default)) for item in value)
    require(hint in NOUNS, f"{key} is declared as {hint}, which TOML cannot hold. If it is no setting, use ClassVar.")
    # Python callers have paths, NumPy's numbers, and whole numbers for real ones at hand.
    if isinstance(value, {str: Path, int: Integral, float: Real}.get(hint, ())) and not isinstance(value, bool):
        value = hint(value)
    fits = type(value) is hint and (hint is not float or math.isfinite(value))
    require(fits, f"{key} must be {NOUNS[hint]}, not {value!r}.")
    return value


def require_among(key: str, value: Any, choices: Iterable[Any], cure: str = "") -> None:
    names = list(map(str, choices))
    guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(str(value), names, n=1))
    require(value in choices, f"{key} is one of {', '.join(names) or 'none'}, not {value!r}.{guess}{cure}")


def nearest(word: Any, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0)[0]


def unknown(key: str, known: Iterable[str]) -> UserError:
    """The last part counts for most, since a key is often put in the wrong section or in none."""

    def likeness(other: str) -> tuple[float, ...]:
        pairs = (key.split(".")[-1], other.split(".")[-1]), (key, other)
        return tuple(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return UserError(f"There is no setting {key!r}. Did you mean {max(known, key=likeness)}?")


def in_section(section: str, settings: Settings) -> Settings:
    return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{section}.")}


def replace(config: Any, *layers: Settings) -> Any:
    """A copy of a config with layers of settings, such as {"model.width": 128}, laid over it in turn."""
    tables = vars(config)
    kinds = [(s, kind) for s, own in tables.items() for part in own.slots().values() for kind in part.kinds.values()]
    owners = [*((section, type(table)) for section, table in tables.items()), *kinds]
    known = [f"{section}.{name}" for section, owner in owners for name in declared_by(owner)]
    for key in (key for layer in layers for key in layer if key not in known):
        declared_in(config, dict(ChainMap(*layers[::-1])))  # a missing kind explains its settings, so it is named first
        for name, kind in ((key.partition(".")[2], kind) for _, kind in kinds):
            loose = name in vars(kind) or name in inspect.get_annotations(kind)
            require(not loose, f"There is no setting {key!r}: in {kind.__name__} it needs both a type and a default.")
        raise unknown(key, known)
    changed = {name: table.replace(*(in_section(name, layer) for layer in layers)) for name, table in tables.items()}
    return dataclasses.replace(config, **changed)


def declared_in(config: Any, settings: Settings) -> dict[str, Setting]:
    """The settings that a config has, once these have chosen their kinds in it."""
    tables = {s: table.declared(table.stated | in_section(s, settings)) for s, table in vars(config).items()}
    return dict(flatten(tables))


def settings_of(config: Any) -> Settings:
    return dict(flatten({section: table.values for section, table in vars(config).items()}))


def stated_keys(config: Any) -> set[str]:
    """The settings that a file, an option or a call gave."""
    given, usual = (dict(flatten({s: t.stated for s, t in vars(own).items()})) for own in (config, type(config)()))
    return {key for key, _ in given.items() - usual.items()}


def tables_of(config: Any) -> dict[str, Settings]:
    """The config as TOML holds it. A setting that is not set is left out, as are minutes that steps override."""
    tables = {s: {k: v for k, v in table.values.items() if v is not None} for s, table in vars(config).items()}
    if "steps" in tables["train"]:
        del tables["train"]["minutes"]
    return tables


def flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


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


def parse_grid(texts: Iterable[str], owned_with: Callable[[Settings], Iterable[str]]) -> dict[str, Settings]:
    """Every combination of KEY=VALUE,VALUE..., named by the settings that vary. A key given again adds values.

    A kind's setting varies only where that kind is chosen, so that kinds and their settings can be swept together.
    """
    options: dict[str, dict[str, Any]] = {}
    for text in texts:
        key = parse_override(text)[0]
        for value in map(str.strip, re.split(r",(?![^\[]*\])", text.partition("=")[2])):  # but not inside a list
            options.setdefault(key, {})[value] = parse_override(f"{key}={value}")[1]
    choices = [dict(zip(options, choice, strict=True)) for choice in product(*options.values())]
    owned = [{*owned_with({key: options[key][value] for key, value in chosen.items()})} for chosen in choices]
    stray = options.keys() - {key for own in owned for key in own}  # these stay, to be refused
    grid = {}
    for chosen, own in zip(choices, owned, strict=True):
        kept = {key: value for key, value in chosen.items() if key in own or key in stray}
        name = ",".join(f"{key}={value}" for key, value in kept.items() if len(options[key]) > 1)
        grid[name or "base"] = {key: options[key][value] for key, value in kept.items()}
    return grid
