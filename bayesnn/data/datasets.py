"""From a config's `data` to training, validation and test tensors."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from bayesnn.data import arrays, mnist
from bayesnn.data.images import dataset as image_sets
from bayesnn.data.images.backbones import Backbone
from bayesnn.data.images.dataset import Hardware, Images
from bayesnn.data.options import DEFAULT_RULES, DataOptions, SplitRules, rules_of
from bayesnn.data.schema import Schema
from bayesnn.data.source import Source, as_unicode
from bayesnn.data.splits import Layout, Splits, assembled, without_notes
from bayesnn.data.tables.dataset import Table, read_table, table_of_array
from bayesnn.data.tables.splits import split_table
from bayesnn.errors import InputError
from bayesnn.groups.ids import numbered
from bayesnn.limits import require_size


def load_splits(
    config: DataOptions,
    rules: SplitRules | None = None,
    *,
    device: str = "cpu",
    progress: bool = False,
) -> Splits:
    rules = rules or rules_of(config)
    hardware = Hardware(getattr(config, "device", device), getattr(config, "progress", progress))
    name = config.data or mnist.full_or_sample("mnist", ("train", "test"), config.data_dir)
    backbone = None if config.backbone is None else Backbone(name=config.backbone)
    if name in mnist.NAMES:
        return image_sets.named(name, config, backbone, hardware)
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(
            f"data: {name!r} is neither a file, a folder nor one of {', '.join(mnist.NAMES)}"
        )
    if path.is_dir() and path.suffix.lower() == ".parquet":
        raise InputError(f"{path} is a folder of Parquet files; save the table as one file")
    name = as_unicode(path.resolve().name if path.is_dir() else path.name)
    if path.is_dir() or arrays.is_array_file(path):  # Their features are cached by the checksum.
        source = Source.of(path)
        rows = _read(path, config, rules, backbone, source, hardware)
    else:  # One that is too large is refused before it is read through.
        rows, source = read_table(path, config, rules), Source.of(path)
    if isinstance(rows, Table):
        splits = split_table(name, rows)
    else:
        splits = image_sets.split_images(name, rows, config, rules)
    splits.source = source
    return splits


def load_again(
    name: str,
    path: Path,
    source: Source,
    config: DataOptions,
    schema: Schema,
    layout: Layout,
    *,
    device: str = "cpu",
    progress: bool = False,
) -> Splits:
    """The splits that a run was trained on, from its data at `path`."""
    hardware = Hardware(getattr(config, "device", device), getattr(config, "progress", progress))
    with without_notes():  # Training has said all that there is to say of the data.
        rows = _read(path, config, DEFAULT_RULES, schema.backbone, source, hardware)
        x = rows.encode(schema) if isinstance(rows, Table) else rows.inputs
    if len(x) != len(layout.holdout.groups) or rows.targets.classes != schema.classes:
        raise InputError(f"{path} now reads as other rows than this run had; train again")
    splits = assembled(name, schema, x, rows.targets, layout)
    splits.source = source.model_copy(update={"path": as_unicode(os.path.abspath(path))})
    return splits if isinstance(rows, Table) else rows.with_pictures(splits)


def load_named(
    name: str,
    options: DataOptions,
    backbone: Backbone | None,
    *,
    device: str = "cpu",
    progress: bool = False,
) -> Splits:
    """MNIST or one of its relatives, with its published test set."""
    return image_sets.named(name, options, backbone, Hardware(device, progress))


def split_frame(
    features: pd.DataFrame,
    targets: pd.DataFrame,
    options: DataOptions,
    rules: SplitRules = DEFAULT_RULES,
    groups: np.ndarray | None = None,
) -> Splits:
    """Split a table that is in memory. `groups` has an ID for each row, if the user knows them."""
    table = Table.of(features.drop(columns=options.drop), targets, "point", options, rules=rules)
    return split_table(
        "table", table, None if groups is None else numbered(groups[table.targets.kept])
    )


def _read(
    path: Path,
    config: DataOptions,
    rules: SplitRules,
    backbone: Backbone | None,
    source: Source,
    hardware: Hardware,
) -> Table | Images:
    if path.is_dir():
        return image_sets.of_folder(path, config, backbone, source.checksum, hardware)
    if not arrays.is_array_file(path):
        return read_table(path, config, rules)
    x = arrays.read_array(path, arrays.INPUT_KEYS)
    parts = []
    for name in config.target or [""]:
        y = arrays.read_array(path, [name] if name else arrays.TARGET_KEYS)
        if len(x) != len(y):
            raise InputError(
                f"{path} has {len(x):,} inputs and {len(y):,} targets; save one for each"
            )
        parts.append(arrays.array_to_frame(y, name or "y"))
    targets = pd.concat(parts, axis=1)
    if x.ndim <= 2 or not backbone:
        require_size(len(x), x[0].size)
    if x.ndim <= 2:
        return table_of_array(path, x, targets, config, rules)
    return image_sets.of_array(x, targets, config, backbone, source.checksum, hardware)
