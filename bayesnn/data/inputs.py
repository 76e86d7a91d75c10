"""Reading new inputs for a fitted schema, a chunk at a time."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from bayesnn.data import arrays
from bayesnn.data.images.backbones import Extractor
from bayesnn.data.images.scale import white_for
from bayesnn.data.schema import Schema
from bayesnn.data.tables import reading as tables
from bayesnn.data.tables.cells import Decimal, cell_text
from bayesnn.data.tables.dates import UNKNOWN_ZONE, DateOrder, infer_order
from bayesnn.data.tables.features import DateColumn, NumericColumn
from bayesnn.data.tables.novelty import Novelty
from bayesnn.errors import InputError

UNUSUAL = "unusual"
_ROWS_AT_ONCE = 8192
# Model inputs, and columns of text that say more of each: its file, or what is unusual in it.
Chunk = tuple[Tensor, dict[str, list[str]]]


class Reading(NamedTuple):
    """What the user has said of a table's file, and which of its columns they want back."""

    decimal: Decimal = "auto"
    date_order: DateOrder = "auto"
    encoding: str | None = None
    keep: Sequence[str] = ()
    time_zone: str | None = None


def read_inputs(
    source: Path, schema: Schema, reading: Reading | None = None, extractor: Extractor | None = None
) -> Iterator[Chunk]:
    """Encode a table, an array, an image or a folder of images as the training data was.

    `extractor` is the schema's backbone, if it has one.
    """
    if schema.kind == "table":
        yield from _table_chunks(source, schema, reading or Reading())
        return
    from bayesnn.data.images import photos
    from bayesnn.data.images import pixels as images

    if arrays.is_array_file(source):
        array = arrays.read_array(source, arrays.INPUT_KEYS)
        white = white_for([array], schema.pixel_scale)
        if extractor:
            yield photos.features_of_array(extractor, array, white, progress=True), {}
        else:
            yield from ((x, {}) for x in images.array_chunks(array, schema.input_shape, white))
    elif source.suffix.lower() in tables.SUFFIXES and source.is_file():
        raise InputError(f"this run was trained on images, and {source} is a table; give images")
    else:
        root = source if source.is_dir() else source.parent
        for inputs, paths in _file_chunks(images.image_paths(source), schema, extractor):
            yield inputs, {"file": [path.relative_to(root).as_posix() for path in paths]}


def _file_chunks(
    paths: list[Path], schema: Schema, extractor: Extractor | None
) -> Iterator[tuple[Tensor, list[Path]]]:
    from bayesnn.data.images import photos
    from bayesnn.data.images import pixels as images

    white, shape = white_for(images.stored_values(paths), schema.pixel_scale), schema.input_shape
    if extractor and paths:
        yield photos.features_of_files(extractor, paths, white, progress=True)
        return
    each = images.each_readable(paths, lambda path: images.read_images([path], shape, white), True)
    while chunk := dict(itertools.islice(each, images.images_at_once(shape))):
        yield torch.cat(list(chunk.values())), list(chunk)


def _table_chunks(source: Path, schema: Schema, reading: Reading) -> Iterator[Chunk]:
    if source.is_dir():
        raise InputError(f"this run was trained on a table, and {source} is a folder; give a file")
    schema, notes = schema.model_copy(deep=True), Counter[str]()
    frames_of = _of_array if arrays.is_array_file(source) else _of_table
    decimal, frames = frames_of(source, schema, reading)
    for column in schema.features:
        if isinstance(column, DateColumn) and column.zone == UNKNOWN_ZONE:
            column.zone = reading.time_zone or UNKNOWN_ZONE
    novelty = Novelty(schema)
    for whole in frames:
        for start in range(0, len(whole), _ROWS_AT_ONCE):
            frame = whole.iloc[start : start + _ROWS_AT_ONCE]
            values = schema.read(frame, decimal, notes)
            kept = {name: list(map(cell_text, frame[name])) for name in reading.keep}
            yield schema.inputs(values), {UNUSUAL: novelty.flag(values)} | kept
    tables.report(notes)
    novelty.report()


def _of_array(
    source: Path, schema: Schema, reading: Reading
) -> tuple[Decimal, Iterator[pd.DataFrame]]:
    frame = arrays.array_to_frame(arrays.read_array(source, arrays.INPUT_KEYS), "x")
    if frame.shape[1] != schema.num_columns:
        raise InputError(
            f"{source} has {frame.shape[1]} columns, which do not match the training data; "
            "give the same columns, in the same kind of file"
        )
    arrays.require_columns(source, frame, reading.keep)
    return "point", iter([frame])


def _of_table(
    source: Path, schema: Schema, reading: Reading
) -> tuple[Decimal, Iterator[pd.DataFrame]]:
    """Frames under the run's names and those in `keep`. It gives `schema` the file's date order."""
    names = [column.name for column in schema.features]
    table = tables.TableFile(
        source, names, reading.decimal, encoding=reading.encoding, earlier=schema.form
    )
    own = {name: table.find(name) for name in (*names, *reading.keep)}
    for column in schema.features:
        if isinstance(column, DateColumn) and reading.date_order != "auto":
            column.order = reading.date_order
        elif isinstance(column, DateColumn):
            cells = (chunk[own[column.name]] for chunk in table.chunks(quiet=True))
            column.order = infer_order(cells, column.order)
    numeric = [own[column.name] for column in schema.features if isinstance(column, NumericColumn)]
    chunks = table.chunks(keep_empty=True)
    frames = (chunk[list(own.values())].set_axis(list(own), axis=1) for chunk in chunks)
    return table.decimal(numeric, schema.decimal), frames
