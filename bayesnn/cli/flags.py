"""Flags that several commands share, and flags made from typed options."""

import argparse
import typing
from pathlib import Path
from typing import Any, Literal

from bayesnn.pipeline.config_file import read_config
from bayesnn.records import Options


def add_flags(
    parser: argparse.ArgumentParser, options: type[Options], grouped: bool = False
) -> None:
    """A flag for each field. With `grouped`, they go under the class that first declares them."""
    added: set[str] = set()
    for declaring in reversed(options.__mro__):
        names = [n for n in getattr(declaring, "model_fields", {}) if n not in added]
        if not names:
            continue
        title = declaring.__name__.removesuffix("Options").removesuffix("Config").lower()
        group = parser.add_argument_group(f"{title} options") if grouped else parser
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


def given_values(arguments: argparse.Namespace, options: type[Options]) -> dict[str, object]:
    """The flags that the user gave, as text for the options' types to read. `null` clears one."""
    given = {k: v for k, v in vars(arguments).items() if k in options.model_fields}
    return {name: None if value == "null" else value for name, value in given.items()}


def add_new_run_flags(parser: argparse.ArgumentParser, metavar: str = "RUN") -> None:
    parser.add_argument(
        "--out", type=Path, metavar=metavar, help="by default a new folder in runs/"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")


def add_training_flags(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="YAML with any of the options below; flags override it",
    )
    add_new_run_flags(parser)
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --out, or else the latest"
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="let a resumed run call its model factory"
    )
    add_flags(parser, options, grouped=True)
    parser.epilog = (
        "The defaults shown are for MNIST. Your own data changes some, such as the model and "
        "calibration; a run's config.yaml has those that it used."
    )


def config_values(arguments: argparse.Namespace, options: type[Options]) -> dict[str, object]:
    """The values in --config, and over them those of the flags."""
    from_file = read_config(arguments.config) if arguments.config else {}
    flags = given_values(arguments, options)
    if "beta" in flags:  # The file's grid would otherwise win over the flag.
        from_file.pop("beta_grid", None)
    if "lr" in flags and "plain_lr" in from_file:  # Likewise.
        from_file["plain_lr"] = flags["lr"]
    return from_file | flags


def add_output_flags(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=about)
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace FILE even if you have edited it, or bayesnn did not write it",
    )


def _shape_of(annotation: object) -> dict[str, Any]:
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(annotation) is list:
        return {"action": "extend", "nargs": "*", "metavar": "X"}
    if typing.get_origin(annotation) is Literal:
        return {"metavar": "|".join(typing.get_args(annotation))}
    return {"metavar": "N" if annotation in (int, int | None) else "X"}
