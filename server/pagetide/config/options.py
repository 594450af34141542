"""Declares options as dataclass fields, and builds the dataclass from flags or keyword arguments.

argparse parses the command line and msgspec converts the values. Only the standard library is imported at
module level: `--help` must be fast, and the engine imports its config on hosts that have no msgspec.
"""

import argparse
import dataclasses
import math
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pagetide.errors import StartupError

_SCALED_NUMBER = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")
_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_COMPARISONS = {"above": operator.gt, "at_least": operator.ge, "at_most": operator.le}


def option(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    value_aliases: dict[str, Any] | None = None,
    repeats: bool = False,
    **bounds: float,
) -> Any:
    """`repeats` accumulates the values of a repeated flag. `bounds` are `above`, `at_least` and `at_most`."""
    metadata = {"help": help, "aliases": aliases, "value_aliases": value_aliases or {}, "repeats": repeats}
    return dataclasses.field(default=default, metadata=metadata | {"bounds": bounds})


def add_flags(parser: argparse.ArgumentParser, config_class: type, title: str) -> None:
    """The flags only collect strings. `build_config` validates them, as it does keyword arguments."""
    group = parser.add_argument_group(title)
    for field in fields(config_class):
        arguments: dict[str, Any] = {"help": format_help(field).replace("%", "%%")}
        if bool in (field.type, *get_args(field.type)):
            arguments["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.type) is tuple:
            arguments |= {"nargs": "+", "action": "extend" if field.metadata["repeats"] else "store"}
        group.add_argument(*list_flags(field), dest=field.name, default=argparse.SUPPRESS, **arguments)


def build_config[Config](config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """Convert and validate `values`. Keys that are not options of `config_class` are ignored."""
    arguments = {
        field.name: _parse_value(values[name], field, _format_flag(name))
        for field in fields(config_class)  # type: ignore[arg-type]
        for name in _list_names(field)
        if name in values
    }
    return config_class(**arguments)


def list_option_names(*config_classes: type) -> set[str]:
    return {name for config in config_classes for field in fields(config) for name in _list_names(field)}


def list_flags(field: Field[Any]) -> list[str]:
    return list(map(_format_flag, _list_names(field)))


def format_help(field: Field[Any]) -> str:
    notes = [constraint] if (constraint := _format_constraint(field)) else []
    if field.default not in (MISSING, None, ()):
        notes.append(f"default: {field.default}")
    return field.metadata["help"] + (f" ({'; '.join(notes)})" if notes else "")


def build_range_parser(number_type: type, minimum: float, maximum: float) -> Callable[[str], float]:
    """Return an argparse `type` for a numeric flag that is not a config field."""

    def parse_number(text: str) -> float:
        value = math.nan
        with suppress(ValueError):
            value = number_type(text)
        if not minimum <= value <= maximum:
            noun = "an integer" if number_type is int else "a number"
            raise argparse.ArgumentTypeError(f"must be {noun} from {minimum:g} to {maximum:,}, not {text!r}")
        return value

    return parse_number


def check_plot_path(path: Path | None) -> None:
    if path and (path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir()):
        raise StartupError(f"--plot must be a .png, .svg or .pdf in an existing directory, not {path}.")


def _list_names(field: Field[Any]) -> list[str]:
    return [field.name, *field.metadata["aliases"]]


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _list_choices(field: Field[Any]) -> list[str]:
    """Return the values of a `Literal` field, optional or not."""
    literals = [member for member in (field.type, *get_args(field.type)) if get_origin(member) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def _format_constraint(field: Field[Any]) -> str:
    if choices := _list_choices(field):
        return f"one of {', '.join([*choices, *field.metadata['value_aliases']])}"
    bounds = field.metadata["bounds"].items()
    return " and ".join(f"{comparison.replace('_', ' ')} {bound}" for comparison, bound in bounds)


def _parse_value(raw: Any, field: Field[Any], flag: str) -> Any:
    import msgspec

    value = field.metadata["value_aliases"].get(str(raw), raw)
    member_types = get_args(field.type)
    if isinstance(value, str) and int in (field.type, *member_types):
        if scaled := _SCALED_NUMBER.fullmatch(value):
            value = round(float(scaled[1]) * _SCALES[scaled[2]])
        elif value == "auto" and field.type is not int:
            value = None
    elif nested_class := next(filter(is_dataclass, member_types), None):
        try:
            value = msgspec.json.decode(value) if isinstance(value, str) else value
        except ValueError as error:
            raise StartupError(f"{flag} is not JSON ({error}): check its quotes.") from None
        keys = [nested_field.name for nested_field in fields(nested_class)]
        # msgspec ignores a dataclass's unknown keys.
        if isinstance(value, Mapping) and (unknown := [key for key in value if key not in keys]):
            raise StartupError(f"{flag} has no key {unknown[0]!r}. Choose from {', '.join(keys)}.")
    try:
        value = msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        detail = f"Choose from {', '.join(choices)}" if (choices := _list_choices(field)) else error
        raise StartupError(f"{flag} cannot be {value!r}. {detail}.") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise StartupError(f"{flag} must be a finite number, not {raw}.")
    bounds = field.metadata["bounds"].items()
    if value is not None and not all(_COMPARISONS[name](value, bound) for name, bound in bounds):
        raise StartupError(f"{flag} must be {_format_constraint(field)}, not {raw}.")
    return value
