"""Reading new inputs for a fitted schema, a chunk at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from torch import Tensor

from bayesnn.data import arrays, images
from bayesnn.data.cells import Decimal
from bayesnn.data.schema import NumericColumn, Schema
from bayesnn.data.tables import TableFile, report
from bayesnn.errors import InputError

_ROWS_AT_ONCE, _IMAGES_AT_ONCE = 8192, 512
# Model inputs, and the image file that each came from.
Chunk = tuple[Tensor, list[str] | None]


def read_inputs(source: Path, schema: Schema, decimal: Decimal = "auto") -> Iterator[Chunk]:
    """Encode a table, an .npz, an image or a folder of images as the training data was."""
    if schema.kind == "table":
        notes: Counter[str] = Counter()
        for frame, mark in _frames(source, schema, decimal):
            for start in range(0, len(frame), _ROWS_AT_ONCE):
                yield schema.encode(frame.iloc[start : start + _ROWS_AT_ONCE], mark, notes), None
        report(notes)
    elif source.suffix.lower() == ".npz":
        array = arrays.read_array(source, arrays.INPUT_KEYS)
        white = images.white_level(array)
        for start in range(0, len(array), _IMAGES_AT_ONCE):
            pixels = images.array_to_images(array[start : start + _IMAGES_AT_ONCE], white)
            yield images.conform(pixels, schema.input_shape), None
    else:
        paths = images.image_paths(source)
        root = source if source.is_dir() else source.parent
        for start in range(0, len(paths), _IMAGES_AT_ONCE):
            chunk = paths[start : start + _IMAGES_AT_ONCE]
            names = [path.relative_to(root).as_posix() for path in chunk]
            yield images.read_images(chunk, schema.input_shape), names


def _frames(
    source: Path, schema: Schema, decimal: Decimal
) -> Iterator[tuple[pd.DataFrame, Decimal]]:
    names = [column.name for column in schema.features]
    if source.is_dir():
        raise InputError(f"this run was trained on a table, and {source} is a folder; give a file")
    if source.suffix.lower() == ".npz":
        frame = arrays.array_to_frame(arrays.read_array(source, arrays.INPUT_KEYS), "x")
        if frame.shape[1] != schema.num_columns:
            raise InputError(
                f"{source} has {frame.shape[1]} columns, which do not match the training data; "
                "give the same columns, in the same kind of file"
            )
        yield frame, "point"
        return
    table = TableFile(source, names, decimal)
    own = list(map(table.find, names))
    numeric = [n for n, c in zip(own, schema.features, strict=True) if isinstance(c, NumericColumn)]
    mark = table.decimal(numeric, schema.decimal)
    for chunk in table.chunks():
        yield chunk[own].set_axis(names, axis=1), mark
