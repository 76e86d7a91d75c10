"""Holding rows out of the user's data, and fitting its schema on the rest."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesnn.data.backbones import Backbone
from bayesnn.data.columns import fit_scale
from bayesnn.data.leaks import warn_of_copied_target, warn_of_repeated_rows
from bayesnn.data.scale import PixelScale
from bayesnn.data.schema import Schema, Task
from bayesnn.pipeline.holdout import Grouping, hold_out
from bayesnn.pipeline.options import DataOptions
from bayesnn.pipeline.table_sets import Table
from bayesnn.pipeline.targets import Targets, read_targets

Pair = tuple[Tensor, Tensor]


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


def split_table(name: str, table: Table) -> Splits:
    """Split and encode a table."""
    config, grouping = table.config, None if table.by is None else Grouping.of(*table.split_keys())
    if grouping is not None and not grouping.is_time:
        features = table.features.drop(columns=grouping.keys.name, errors="ignore")
        table = dataclasses.replace(table, features=features)
    parts = hold_out(_labels(table.targets), config, grouping)
    schema = table.fit_schema(parts[0][: round(config.share_that_encodes * len(parts[0]))], [])
    splits = _splits(name, schema, table.encode(schema), table.targets, parts)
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
    found = read_targets(targets, "point", config)
    schema, parts = (
        image_schema(inputs, found.task, scale, backbone),
        hold_out(_labels(found), config, None),
    )
    return _splits(name, schema, inputs if found.kept.all() else inputs[found.kept], found, parts)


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


def _labels(targets: Targets) -> np.ndarray:
    return targets.values.to_numpy()[:, 0] if targets.classes else np.zeros(len(targets.values))


def _splits(
    name: str, schema: Schema, x: Tensor, targets: Targets, parts: list[np.ndarray]
) -> Splits:
    y, schema.classes, schema.targets = torch.tensor(targets.values.to_numpy()), targets.classes, []
    if targets.classes:
        y = y[:, 0].long()
    else:
        schema.targets = [fit_scale(str(k), v.iloc[parts[0]]) for k, v in targets.values.items()]
        mean, std = schema.target_scale()
        y = ((y - mean) / std).float()
    train, val, test = ((x[rows], y[rows]) for rows in parts)
    return Splits(name, schema, train, val, test, list(map(str, targets.values.index[parts[2]])))
