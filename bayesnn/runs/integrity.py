"""Telling a damaged run from a sound one.

A file of tensors has a checksum, and notes that tie it to the run.json and config.yaml that it was
saved with. The first release wrote neither, so its runs are judged by what a sound run must hold.
"""

import math
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import nn

from bayesnn.data.schema import Schema
from bayesnn.data.splits import Pair
from bayesnn.data.tables.features import CategoryColumn, DateColumn, NumericColumn
from bayesnn.errors import InputError
from bayesnn.files import checksum
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FitInfo
from bayesnn.pipeline.methods import MethodOptions
from bayesnn.pipeline.models import Standardize, Temperature
from bayesnn.runs.contents import CONFIG_FILE, INFO_FILE

RESTORE = "restore it, or train again"
# Keys that are in every run, and whose defaults would give another model or other data.
_CONFIG_KEYS = {"method", "model", "dropout", "pool_sizes", "prior", "data", "split_seed"}
_CONFIG_KEYS |= {"val_fraction", "val_samples"}  # The last that every release writes.
_INFO_KEYS = {"command", "beta", "num_prior_data", "noise", "noise_scale", "noise_floor"}
_SCHEMA_KEYS = {"classes", "features", "targets", "decimal", "num_columns"}
# A factory's file may move, and run.json holds the noise that was chosen.
_TIED_OPTIONS = (set(MethodOptions.model_fields) - {"model", "noise"}) | {
    "split_seed",
    "val_fraction",
}


def fingerprint(content: BaseModel) -> str:
    """A checksum that a file's layout does not change, nor a later version's optional fields."""
    typed = content.model_validate(content.model_dump())
    return checksum(typed.model_dump(exclude_defaults=True, exclude={"format_version"}))


def notes_for(config: RunConfig, described: FitInfo | Schema) -> dict[str, Any]:
    """What ties the weights to all of run.json, and the data to its schema."""
    return {"run": fingerprint(described), "options": config.model_dump(include=_TIED_OPTIONS)}


def require_saved_with(path: Path, notes: Any, config: RunConfig, described: BaseModel) -> None:
    """Refuse tensors that were saved with another run.json, or with other options."""
    if not isinstance(notes, dict) or notes.get("run") != fingerprint(described):
        raise InputError(
            f"{path} was not saved with this {INFO_FILE}: one is damaged or edited, or another "
            f"command has just replaced it; {RESTORE}"
        )
    for key, was in notes["options"].items():
        if getattr(config, key, was) != was:
            raise InputError(f"{path} was saved with {key}: {was}; restore that in {CONFIG_FILE}")


def is_whole_config(values: dict[str, Any]) -> bool:
    return set(values) >= _CONFIG_KEYS


def is_sound_info(info: FitInfo) -> bool:
    return (
        info.model_fields_set >= _INFO_KEYS
        and 0 < info.noise_scale < math.inf
        and 0 <= info.noise_floor < math.inf
        and info.num_prior_data >= 0
        and _is_sound_schema(info.data_schema)
    )


def _is_sound_schema(schema: Schema) -> bool:
    numbers = [c for c in (*schema.features, *schema.targets) if isinstance(c, NumericColumn)]
    numbers += [c.days for c in schema.features if isinstance(c, DateColumn)]
    categories = [c.categories for c in schema.features if isinstance(c, CategoryColumn)]
    names = [column.name for column in schema.features]
    if schema.kind == "table":
        width = sum(column.width for column in schema.features)
        has_inputs = schema.input_shape == [width]
    else:
        has_inputs = len(schema.input_shape) == (3 if schema.backbone is None else 1)
    if schema.task == "classification":
        has_outputs = len(schema.classes) > 1 and not schema.targets
    else:
        has_outputs = bool(schema.targets) and not schema.classes
    return (
        schema.model_fields_set >= _SCHEMA_KEYS
        and has_inputs
        and (schema.kind == "features") == (schema.backbone is not None)
        and has_outputs
        and min(schema.input_shape) > 0
        and all(math.isfinite(column.mean) and 0 < column.std < math.inf for column in numbers)
        and all(len(set(each)) == len(each) for each in (names, schema.classes, *categories))
    )


def are_sound_weights(members: nn.Module) -> bool:
    divisors = [m.temperature for m in members.modules() if isinstance(m, Temperature)]
    divisors += [m.std for m in members.modules() if isinstance(m, Standardize)]
    return all(0 < divisor < math.inf for divisor in divisors) and all(
        parameter.isfinite().all() for parameter in members.parameters()
    )


def is_sound_data(pair: Pair, schema: Schema) -> bool:
    x, y = pair
    if schema.task == "classification":
        is_label = (y >= 0) & (y < len(schema.classes))
        has_targets = y.shape == x.shape[:1] and y.dtype == torch.long and is_label.all()
    else:
        has_targets = y.shape == (len(x), len(schema.targets)) and y.isfinite().all()
    return bool(has_targets and list(x.shape[1:]) == schema.input_shape and x.isfinite().all())
