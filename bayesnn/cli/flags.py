"""Command-line flags made from typed options."""

import argparse
import typing
from typing import Any, Literal

from bayesnn.records import Options


def add_flags(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    """A flag for each field, grouped by the class that first declares it."""
    added: set[str] = set()
    for declaring in reversed(options.__mro__):
        names = [n for n in getattr(declaring, "model_fields", {}) if n not in added]
        if not names:
            continue
        title = declaring.__name__.removesuffix("Options").removesuffix("Config").lower()
        group = parser.add_argument_group(f"{title} options")
        for name in names:
            field = options.model_fields[name]
            default = "" if field.default in (None, []) else f" (default: {field.default})"
            group.add_argument(
                f"--{name.replace('_', '-')}",
                default=argparse.SUPPRESS,
                help=f"{field.description}{default}".replace("%", "%%"),
                **_shape_of(field.annotation),
            )
        added.update(names)


def given_values(arguments: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    """The flags that the user gave, as text for the options' types to read. `null` clears one."""
    given = {k: v for k, v in vars(arguments).items() if k in options.model_fields}
    return {name: None if value == "null" else value for name, value in given.items()}


def _shape_of(annotation: Any) -> dict[str, Any]:
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(annotation) is list:
        return {"action": "extend", "nargs": "*", "metavar": "X"}
    if typing.get_origin(annotation) is Literal:
        return {"metavar": "|".join(typing.get_args(annotation))}
    return {"metavar": "N" if annotation in (int, int | None) else "X"}
