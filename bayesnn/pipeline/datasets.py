"""From a config's `data` to training, validation and test tensors."""

from pathlib import Path

import pandas as pd

from bayesnn.data import arrays, mnist
from bayesnn.data.cells import is_numeric_column
from bayesnn.data.columns import refuse_totals
from bayesnn.data.tables import TableFile
from bayesnn.errors import InputError
from bayesnn.pipeline import image_sets
from bayesnn.pipeline.options import DataOptions
from bayesnn.pipeline.splits import Splits, require_size, split_table

MAX_TABLE_BYTES = 512 * 2**20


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
    table = TableFile(
        path, config.target, config.decimal, encoding=config.encoding, max_bytes=MAX_TABLE_BYTES
    )
    if not config.target:
        raise InputError(f"name the column to predict with --target: {', '.join(table.names[:30])}")
    targets = list(dict.fromkeys(map(table.find, config.target)))
    left_out = {*targets, *map(table.find, config.drop)}
    features = [table.find(name) for name in table.names if name not in left_out]
    forced = {
        key: list(map(table.find, getattr(config, key))) for key in ("categorical", "numeric")
    }
    config = config.model_copy(update=forced)
    frame = pd.concat(
        [pd.DataFrame(columns=table.names, dtype=object), *map(_compact, table.chunks())]
    )
    refuse_totals(frame)
    numeric = [
        n for n in features + targets if n not in config.categorical and is_numeric_column(frame[n])
    ]
    by = frame[table.find(config.split_by)] if config.split_by else None
    decimal = table.decimal(numeric)
    splits = split_table(path.name, frame[features], frame[targets], decimal, config, by)
    splits.schema.form = table.form
    return splits


def _compact(cells: pd.DataFrame) -> pd.DataFrame:
    """The same cells, with one string object for all that are equal."""
    codes, texts = pd.factorize(cells.to_numpy().ravel())
    return pd.DataFrame(texts[codes].reshape(cells.shape), cells.index, cells.columns, object)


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
        features = arrays.array_to_frame(x, "x")
        named = *config.drop, *config.categorical, *config.numeric, config.split_by
        arrays.require_columns(path, features, filter(None, named))
        by = features[config.split_by] if config.split_by else None
        kept = features.drop(columns=config.drop)
        splits = split_table(path.name, kept, targets, "point", config, by)
        splits.schema.num_columns = features.shape[1]
        return splits
    return image_sets.of_array(path.name, x, targets, config)
