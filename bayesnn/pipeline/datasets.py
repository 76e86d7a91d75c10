"""From a config's `data` to training, validation and test tensors."""

import logging
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bayesnn.data import arrays, images, mnist
from bayesnn.data.cells import is_numeric_column
from bayesnn.data.columns import refuse_totals
from bayesnn.data.scale import PixelScale, fit_pixel_scale
from bayesnn.data.schema import Schema
from bayesnn.data.tables import TableFile
from bayesnn.errors import InputError
from bayesnn.pipeline.ignored import warn_ignored
from bayesnn.pipeline.options import DataOptions
from bayesnn.pipeline.splits import Splits, require_size, split_images, split_table

log = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(r"train(ing)?|test(ing)?|val(id|idation)?|dev", re.IGNORECASE)
MAX_TABLE_BYTES = 512 * 2**20


def load_splits(config: DataOptions) -> Splits:
    name = config.data or mnist.full_or_sample("mnist", ("train", "test"), config.data_dir)
    if name in mnist.NAMES:
        return _named_set(name, config)
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(
            f"data: {name!r} is neither a file, a folder nor one of {', '.join(mnist.NAMES)}"
        )
    if path.is_dir() and path.suffix.lower() == ".parquet":
        raise InputError(f"{path} is a folder of Parquet files; save the table as one file")
    read = _image_folder if path.is_dir() else _archive if arrays.is_array_file(path) else _table
    splits = read(path, config)
    splits.name = _as_text(splits.name)
    return splits


def _as_text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _named_set(name: str, config: DataOptions) -> Splits:
    if config.target or config.task == "regression":
        raise InputError(f"target and task are for your own data; name it with --data, not {name}")
    x, y = mnist.load_images(name, "train", config.data_dir)
    order = torch.from_numpy(np.random.RandomState(config.split_seed).permutation(len(y)))
    val, train = order.tensor_split([round(config.val_fraction * len(y))])
    classes = list(map(str, range(mnist.NUM_CLASSES)))
    schema = Schema(
        kind="images",
        task="classification",
        input_shape=list(x.shape[1:]),
        classes=classes,
        pixel_scale=PixelScale(white=255, from_integers=True),
    )
    test = mnist.load_images(name, "test", config.data_dir)
    return Splits(name, schema, (x[train], y[train]), (x[val], y[val]), test)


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
    scale = fit_pixel_scale([x])
    channels, *size = images.array_to_images(x[:1], scale.white).shape[1:]
    shape = [
        3 if channels == 4 else channels,
        *images.fitted_size({tuple(size)}, config.image_size),
    ]
    require_size(len(x), math.prod(shape))
    log.info(
        "Reading x as images of %d × %d × %d, with white at %d. A table needs 2 dimensions.",
        *shape,
        scale.white,
    )
    pixels = torch.cat(list(images.array_chunks(x, shape, scale.white)))
    return split_images(path.name, pixels, targets, config, scale)


def _image_folder(root: Path, config: DataOptions) -> Splits:
    paths = images.image_paths(root)
    loose = [path for path in paths if path.parent == root]
    if loose or not paths:
        found = f"{loose[0]} is in no class's folder" if loose else f"{root} holds no images"
        raise InputError(f"{found}; give each class a folder, as in {root / 'cats' / '1.png'}")
    folders = [path.relative_to(root).parts[0] for path in paths]
    split_names = [name for name in sorted(set(folders)) if _SPLIT_NAME.fullmatch(name)]
    if len(split_names) > 1:
        raise InputError(
            f"{root} holds splits ({', '.join(split_names)}), not classes; give --data one of them"
        )
    require_size(len(paths), (config.image_size or 1) ** 2)
    shape = images.common_shape(paths, config.image_size)
    require_size(len(paths), math.prod(shape))
    scale, count = fit_pixel_scale(images.stored_values(paths)), f"{len(paths):,}"
    log.info("Reading %s images as %d × %d × %d, with white at %d.", count, *shape, scale.white)
    idle = "target task" if config.task == "regression" else "target"
    warn_ignored(config, idle, "on a folder, whose images are classified by their subfolders")
    config = config.model_copy(update={"task": "classification"})
    targets = pd.DataFrame({"class": list(map(_as_text, folders))}, dtype=object)
    pixels = images.read_images(paths, shape, scale.white)
    return split_images(root.resolve().name, pixels, targets, config, scale)
