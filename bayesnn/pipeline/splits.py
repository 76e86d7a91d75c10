"""Holding rows out of the user's data, and fitting its schema on the rest."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesnn.data.backbones import Backbone
from bayesnn.data.cells import Decimal, as_cells, is_missing, is_numeric_column, to_numbers
from bayesnn.data.columns import (
    class_labels,
    class_names,
    fit_features,
    fit_scale,
    infer_task,
    without_row_order,
)
from bayesnn.data.leaks import warn_of_copied_target, warn_of_repeated_rows
from bayesnn.data.scale import PixelScale
from bayesnn.data.schema import Schema, Task
from bayesnn.data.tables import report
from bayesnn.errors import InputError
from bayesnn.pipeline.holdout import Grouping, hold_out
from bayesnn.pipeline.options import DataOptions

log = logging.getLogger(__name__)

Pair = tuple[Tensor, Tensor]
# From which rows have a target, and their labels, to those that train, validate and test.
Split = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
MAX_CLASSES, MAX_VALUES = 1000, 2**28


@dataclass
class Splits:
    name: str
    schema: Schema
    train: Pair
    val: Pair
    test: Pair
    # For the report: each test row's file or line, and pictures of the first rows of features.
    test_names: Sequence[str] = ()
    test_pictures: Tensor | None = None


class _Targets(NamedTuple):
    """The encoded targets of the `kept` rows, and which of those train, validate and test."""

    y: Tensor
    kept: np.ndarray
    parts: list[np.ndarray]

    def splits(self, name: str, schema: Schema, x: Tensor, index: pd.Index) -> Splits:
        """`x` has the kept rows, and `index` names all."""
        train, val, test = ((x[rows], self.y[rows]) for rows in self.parts)
        return Splits(
            name, schema, train, val, test, list(map(str, index[self.kept][self.parts[2]]))
        )


def split_table(
    name: str,
    features: pd.DataFrame,
    targets: pd.DataFrame,
    decimal: Decimal,
    config: DataOptions,
    by: pd.Series | None = None,
) -> Splits:
    """Split and encode a table. `by` is the column that `split_by` names."""
    features, targets = as_cells(features), as_cells(targets)
    grouping = None if by is None else Grouping.by(by, decimal, config)
    if grouping is not None and not grouping.is_time:
        features = features.drop(columns=grouping.keys.name, errors="ignore")
    schema = Schema(
        kind="table", task=_task(targets, decimal, config), input_shape=[], decimal=decimal
    )
    found = _fit_targets(schema, targets, decimal, config, grouping)
    train_rows = np.flatnonzero(found.kept)[found.parts[0]]
    seen = features
    if config.share_that_encodes < 1:
        seen = without_row_order(features, decimal, config.numeric)
        seen = seen.iloc[train_rows[: round(config.share_that_encodes * len(train_rows))]]
        train_rows = np.arange(len(seen))
    schema.features = fit_features(
        seen, train_rows, decimal, config.categorical, config.numeric, config.date_order
    )
    rows, notes = features[found.kept], Counter[str]()
    schema.input_shape = [sum(column.width for column in schema.features)]
    require_size(len(rows), schema.input_shape[0])
    x = schema.encode(rows, decimal, notes)
    report(notes)
    splits = found.splits(name, schema, x, features.index)
    warn_of_copied_target(schema, *splits.train)
    warn_of_repeated_rows(splits.train, splits.test)
    return splits


def split_images(
    name: str,
    inputs: Tensor,
    targets: pd.DataFrame,
    config: DataOptions,
    scale: PixelScale | None = None,
    backbone: Backbone | None = None,
) -> Splits:
    """`inputs` are pixels, or the features that `backbone` gave."""
    schema = image_schema(inputs, _task(targets, "point", config), scale, backbone)
    found = _fit_targets(schema, targets, "point", config, None)
    return found.splits(
        name, schema, inputs if found.kept.all() else inputs[found.kept], targets.index
    )


def image_schema(
    inputs: Tensor, task: Task, scale: PixelScale | None, backbone: Backbone | None
) -> Schema:
    return Schema(
        kind="features" if backbone else "images",
        task=task,
        input_shape=list(inputs.shape[1:]),
        pixel_scale=scale,
        backbone=backbone,
    )


def _task(targets: pd.DataFrame, decimal: Decimal, config: DataOptions) -> Task:
    _require_rows(len(targets), config.fewest_rows)
    return infer_task(targets, decimal) if config.task == "auto" else config.task


def _fit_targets(
    schema: Schema,
    targets: pd.DataFrame,
    decimal: Decimal,
    config: DataOptions,
    grouping: Grouping | None,
) -> _Targets:
    def split(kept: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        return hold_out(labels, config, grouping and grouping._replace(keys=grouping.keys[kept]))

    fit = _fit_numbers if schema.task == "regression" else _fit_classes
    return fit(schema, targets, decimal, split, config.fewest_rows)


def _fit_numbers(
    schema: Schema, targets: pd.DataFrame, decimal: Decimal, split: Split, fewest: int
) -> _Targets:
    if text := [name for name, cells in targets.items() if _holds_text(cells)]:
        raise InputError(
            f"the target {text[0]!r} holds text, so it cannot be regressed; give it alone, with "
            "--task classification"
        )
    values = targets.apply(to_numbers, decimal=decimal)
    kept = _with_target(values.notna().all(axis=1), fewest)
    values, parts = values[kept], split(kept, np.zeros(kept.sum()))
    if constant := [name for name, cells in values.items() if cells.nunique() < 2]:
        raise InputError(f"the target {constant[0]!r} is constant; there is nothing to learn")
    schema.targets = [fit_scale(str(name), cells.iloc[parts[0]]) for name, cells in values.items()]
    mean, std = schema.target_scale()
    return _Targets((torch.tensor(values.to_numpy()) - mean).div(std).float(), kept, parts)


def _fit_classes(
    schema: Schema, targets: pd.DataFrame, decimal: Decimal, split: Split, fewest: int
) -> _Targets:
    if targets.shape[1] > 1:
        raise InputError("classification takes one target; give one, or use --task regression")
    names = class_names(targets.iloc[:, 0], decimal)
    kept = _with_target(names != "", fewest)
    count = names[kept].nunique()
    if not 2 <= count <= min(MAX_CLASSES, kept.sum() // 2):
        raise InputError(
            f"the target {targets.columns[0]!r} has {count:,} different values in {kept.sum():,} "
            f"rows; classification needs 2 to {MAX_CLASSES:,} classes that repeat, so check "
            "--target and --task"
        )
    labels, schema.classes = class_labels(names[kept])
    return _Targets(torch.tensor(labels, dtype=torch.long), kept, split(kept, labels))


def _holds_text(cells: pd.Series) -> bool:
    return not is_numeric_column(cells) and not is_missing(cells).all()


def _with_target(has_target: pd.Series, fewest: int) -> np.ndarray:
    if lines := has_target.index[~has_target].tolist():
        shown = ", ".join(map(str, lines[:5])) + (", ..." if len(lines) > 5 else "")
        log.warning("Left out %d row(s) with no target, at line %s.", len(lines), shown)
    _require_rows(int(has_target.sum()), fewest)
    return has_target.to_numpy(dtype=bool, copy=True)


def _require_rows(count: int, fewest: int) -> None:
    if count < fewest:
        raise InputError(f"the data has {count} usable rows; training needs at least {fewest}")


def require_size(count: int, values_each: int) -> None:
    if count * values_each > MAX_VALUES:
        raise InputError(
            f"{count:,} examples of {values_each:,} values are over the limit of {MAX_VALUES:,} "
            "values; use fewer examples or columns, a smaller --image-size, or a --backbone"
        )
