"""From the option `data` to training, validation and test tensors."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bayesnn.data import arrays, mnist
from bayesnn.data.images.backbones import Backbone
from bayesnn.data.images.dataset import ImageReader, Images
from bayesnn.data.images.pixels import PixelScale
from bayesnn.data.messages import DeferredLog
from bayesnn.data.options import DEFAULT_RULES, DataOptions, SplitRules
from bayesnn.data.schema import Schema
from bayesnn.data.source import Source, as_unicode
from bayesnn.data.splits import Layout, Splits
from bayesnn.data.splitting import assemble, encode_table, split_images, split_table
from bayesnn.data.tables.dataset import Table, read_table, table_of_array
from bayesnn.errors import InputError
from bayesnn.files import checksum
from bayesnn.groups.ids import numbered
from bayesnn.limits import require_size


def load_splits(
    options: DataOptions,
    rules: SplitRules = DEFAULT_RULES,
    *,
    device: str = "cpu",
    progress: bool = False,
) -> Splits:
    """Read, split and encode the data. `device` and `progress` are for reading images."""
    name = options.data or mnist.full_or_sample("mnist", ("train", "test"), options.data_dir)
    backbone = None if options.backbone is None else Backbone(name=options.backbone)
    if name in mnist.NAMES:
        return load_named(name, options, backbone, device=device, progress=progress)
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(
            f"data: {name!r} is neither a file, a folder nor one of {', '.join(mnist.NAMES)}"
        )
    if path.is_dir() and path.suffix.lower() == ".parquet":
        raise InputError(f"{path} is a folder of Parquet files; save the table as one file")
    name = as_unicode(path.resolve().name if path.is_dir() else path.name)
    rows, source = _read(path, ImageReader(options, backbone, device, progress), rules)
    if isinstance(rows, Table):
        splits = split_table(name, rows)
    else:
        splits = split_images(name, rows, options, rules)
    splits.source = source
    return splits


def load_again(
    name: str,
    path: Path,
    source: Source,
    options: DataOptions,
    schema: Schema,
    layout: Layout,
    *,
    device: str = "cpu",
    progress: bool = False,
) -> Splits:
    """Rebuild the splits that a run was trained on, from its data at `path`."""
    reader = ImageReader(options, schema.backbone, device, progress)
    with DeferredLog():  # Never replayed: training has already given these warnings.
        rows, _ = _read(path, reader, DEFAULT_RULES, source)
        if isinstance(rows, Table):
            x, photo = encode_table(rows, schema), None
        else:
            x, photo = rows.inputs, rows.photo
    if len(x) != len(layout.holdout.groups) or rows.targets.classes != schema.classes:
        raise InputError(f"{path} now reads as other rows than this run had; train again")
    splits = assemble(name, schema, x, rows.targets, layout, photo)
    splits.source = source.model_copy(update={"path": as_unicode(os.path.abspath(path))})
    return splits


def load_named(
    name: str,
    options: DataOptions,
    backbone: Backbone | None,
    *,
    device: str = "cpu",
    progress: bool = False,
) -> Splits:
    """Load MNIST or one of its relatives, which keeps its published test set."""
    if options.target or options.task == "regression":
        raise InputError(f"target and task are for your own data; name it with --data, not {name}")
    x, y = mnist.load_images(name, "train", options.data_dir)
    x_test, y_test = mnist.load_images(name, "test", options.data_dir)
    test_pixels = x_test
    if backbone is not None:
        reader = ImageReader(options, backbone, device, progress)
        x, backbone = reader.array_features(x.numpy(), 1, checksum(None, x))
        reader = ImageReader(options, backbone, device, progress)  # Now with its checksum.
        x_test, _ = reader.array_features(x_test.numpy(), 1, checksum(None, x_test))
    order = torch.from_numpy(np.random.RandomState(options.split_seed).permutation(len(y)))
    val, train = order.tensor_split([round(options.val_fraction * len(y))])
    schema = Schema(
        kind="features" if backbone else "images",
        task="classification",
        input_shape=list(x.shape[1:]),
        classes=list(map(str, range(mnist.NUM_CLASSES))),
        pixel_scale=PixelScale(white=255, from_integers=True),
        backbone=backbone,
    )
    pairs = (x[train], y[train]), (x[val], y[val]), (x_test, y_test)
    return Splits(name, schema, *pairs, picture=lambda index: test_pixels[index])


def split_frame(
    features: pd.DataFrame,
    targets: pd.DataFrame,
    options: DataOptions,
    rules: SplitRules = DEFAULT_RULES,
    groups: np.ndarray | None = None,
    weights: pd.Series | None = None,
) -> Splits:
    """Split a table that is in memory. `groups` has an ID for each row, if the user knows them."""
    inputs = features.drop(columns=options.drop)
    table = Table.of(inputs, targets, "point", options, rules=rules, weights=weights)
    if groups is not None:
        groups = numbered(groups[features.index.get_indexer(table.features.index)])
    return split_table("table", table, groups)


def _read(
    path: Path, reader: ImageReader, rules: SplitRules, source: Source | None = None
) -> tuple[Table | Images, Source]:
    """The rows at `path`, and their `source`, which is computed unless it is given."""
    options = reader.options
    if not path.is_dir() and not arrays.is_array_file(path):
        table = read_table(path, options, rules)  # First, to refuse a huge file without hashing it.
        return table, source or Source.of(path)
    source = source or Source.of(path)
    if path.is_dir():
        return reader.read_folder(path, source.checksum), source
    x = arrays.read_array(path, arrays.INPUT_KEYS)
    targets = arrays.read_target_frame(path, options.target, len(x))
    if x.ndim <= 2 or not reader.backbone:
        require_size(len(x), x[0].size, is_table=x.ndim <= 2)
    if x.ndim <= 2:
        return table_of_array(path, x, targets, options, rules), source
    return reader.read_array(x, targets, source.checksum), source
