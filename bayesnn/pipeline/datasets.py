"""From a config's `data` to training, validation and test tensors."""

from pathlib import Path

import pandas as pd

from bayesnn.data import arrays, mnist
from bayesnn.errors import InputError
from bayesnn.pipeline import image_sets
from bayesnn.pipeline.limits import require_size
from bayesnn.pipeline.options import DataOptions
from bayesnn.pipeline.splits import Splits, split_table
from bayesnn.pipeline.table_sets import read_table, table_of_array


def load_splits(config: DataOptions) -> Splits:
    name = config.data or mnist.full_or_sample("mnist", ("train", "test"), config.data_dir)
    if name in mnist.NAMES:
        return image_sets.named(name, config)
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(
            f"data: {name!r} is neither a file, a folder nor one of {', '.join(mnist.NAMES)}"
        )
    if path.is_dir() and path.suffix.lower() == ".parquet":
        raise InputError(f"{path} is a folder of Parquet files; save the table as one file")
    read = (
        image_sets.of_folder
        if path.is_dir()
        else _archive
        if arrays.is_array_file(path)
        else _table
    )
    splits = read(path, config)
    splits.name = image_sets.as_unicode(splits.name)
    return splits


def _table(path: Path, config: DataOptions) -> Splits:
    return split_table(path.name, read_table(path, config))


def _archive(path: Path, config: DataOptions) -> Splits:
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
    if x.ndim <= 2 or not config.backbone:
        require_size(len(x), x[0].size)
    if x.ndim <= 2:
        return split_table(path.name, table_of_array(path, x, targets, config))
    return image_sets.of_array(path.name, x, targets, config)
