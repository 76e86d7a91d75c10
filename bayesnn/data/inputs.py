"""Reading new inputs for a fitted schema, a chunk at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from torch import Tensor

from bayesnn.data import arrays, images
from bayesnn.data.cells import Decimal
from bayesnn.data.scale import white_for
from bayesnn.data.schema import NumericColumn, Schema
from bayesnn.data.tables import TableFile, report
from bayesnn.errors import InputError

_ROWS_AT_ONCE = 8192
# Model inputs, and the image file that each came from.
Chunk = tuple[Tensor, list[str] | None]


def read_inputs(source: Path, schema: Schema, decimal: Decimal = "auto") -> Iterator[Chunk]:
    """Encode a table, an array, an image or a folder of images as the training data was."""
    if schema.kind == "table":
        notes: Counter[str] = Counter()
        for frame, mark in _frames(source, schema, decimal):
            for start in range(0, len(frame), _ROWS_AT_ONCE):
                yield schema.encode(frame.iloc[start : start + _ROWS_AT_ONCE], mark, notes), None
        report(notes)
    elif arrays.is_array_file(source):
        array = arrays.read_array(source, arrays.INPUT_KEYS)
        white = white_for([array], schema.pixel_scale)
        yield from ((x, None) for x in images.array_chunks(array, schema.input_shape, white))
    elif source.suffix.lower() in (".csv", ".tsv") and source.is_file():
        raise InputError(f"this run was trained on images, and {source} is a table; give images")
    else:
        paths, size = images.image_paths(source), images.images_at_once(schema.input_shape)
        white = white_for(images.stored_values(paths), schema.pixel_scale)
        root = source if source.is_dir() else source.parent
        for start in range(0, len(paths), size):
            chunk = paths[start : start + size]
            names = [path.relative_to(root).as_posix() for path in chunk]
            yield images.read_images(chunk, schema.input_shape, white), names


def _frames(
    source: Path, schema: Schema, decimal: Decimal
) -> Iterator[tuple[pd.DataFrame, Decimal]]:
    names = [column.name for column in schema.features]
    if source.is_dir():
        raise InputError(f"this run was trained on a table, and {source} is a folder; give a file")
    if arrays.is_array_file(source):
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
