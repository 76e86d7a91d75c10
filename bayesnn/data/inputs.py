"""Reading new inputs with a fitted schema, a chunk at a time."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesnn.data import arrays
from bayesnn.data.images.backbones import Extractor
from bayesnn.data.images.pixels import array_chunks, images_at_once, white_for
from bayesnn.data.messages import warn_of
from bayesnn.data.options import Decimal, ReadingOptions
from bayesnn.data.schema import Schema
from bayesnn.data.tables.cells import cell_text
from bayesnn.data.tables.columns import DateColumn, NumericColumn, log_magnitudes
from bayesnn.data.tables.dates import UNKNOWN_ZONE, infer_order
from bayesnn.data.tables.reading import SUFFIXES, TableFile
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

# The model's inputs, and columns of text about each row: its file, or what is unusual in it.
Chunk = tuple[Tensor, dict[str, list[str]]]

UNUSUAL = "unusual"
# In place of columns' names, for a row whose novelty is high though each of its cells is usual.
COMBINATION = "(combination)"
_ROWS_AT_ONCE = 8192

# A column has drifted if its geometric mean has moved by this factor and this many standard errors.
_MIN_FACTOR, _MIN_STANDARD_ERRORS = 1.5, 5
_MIN_ROWS = 5  # Fewer rows say nothing of a column as a whole.


def read_inputs(
    source: Path,
    schema: Schema,
    options: ReadingOptions | None = None,
    extractor: Extractor | None = None,
    keep: Sequence[str] = (),
) -> Iterator[Chunk]:
    """Encode a table, an array, an image or a folder of images as the training data was.

    `extractor` is the schema's backbone, if it has one. `keep` names columns of a table to return
    as text.
    """
    if schema.kind == "table":
        return _table_chunks(source, schema, options or ReadingOptions(), keep)
    return _image_chunks(source, schema, extractor)


def with_combinations(columns: Sequence[str], is_novel: Tensor) -> list[str]:
    """What is unusual in each row, given the columns that `DriftMonitor.flag` named."""
    pairs = zip(columns, is_novel.tolist(), strict=True)
    return [names or (COMBINATION if flag else "") for names, flag in pairs]


class DriftMonitor:
    """Flags new rows that are unlike the training rows, and then warns of drifted columns."""

    def __init__(self, schema: Schema, *, skips_constants: bool = False) -> None:
        self.features, self._skips_constants = schema.features, skips_constants
        self._num_rows = self._num_flagged = 0
        self._flags: Counter[str] = Counter()
        self._log_sums: dict[str, np.ndarray] = {}

    def flag(self, values: pd.DataFrame) -> list[str]:
        """For each row of `schema.read(frame)`, the names of the columns that make it unusual."""
        names: list[list[str]] = [[] for _ in range(len(values))]
        for column in self.features:
            for row in np.flatnonzero(column.is_unusual(values[column.name])):
                names[row].append(column.name)
                self._flags[column.name] += 1
            # A constant column may come from a partial dependence plot, and is not a sample.
            is_skipped = self._skips_constants and values[column.name].nunique() < 2
            if isinstance(column, NumericColumn) and not is_skipped:
                logs = log_magnitudes(values[column.name])
                sums = self._log_sums.setdefault(column.name, np.zeros(2))
                sums += len(logs), logs.sum()
        self._num_rows += len(names)
        self._num_flagged += sum(map(bool, names))
        return ["; ".join(columns) for columns in names]

    def report(self) -> None:
        for column in self.features:
            if isinstance(column, NumericColumn) and (factor := self._factor(column)):
                log.warning(
                    "The values of %r are about %.2g times those in training; if its unit has "
                    "changed, convert it.",
                    column.name,
                    factor,
                )
            elif 2 * self._flags[column.name] > self._num_rows >= _MIN_ROWS:
                log.warning(
                    "Most of %r is unlike its training values; if its form has changed, write it "
                    "as it was then.",
                    column.name,
                )
        if self._num_flagged:
            log.warning(
                "%s of %s row(s) are unlike the training rows, in %s; do not trust their "
                "uncertainty.",
                f"{self._num_flagged:,}",
                f"{self._num_rows:,}",
                ", ".join(repr(name) for name, _ in self._flags.most_common(5)),
            )

    def _factor(self, column: NumericColumn) -> float | None:
        """The ratio of the geometric means, if chance does not explain it."""
        count, total = self._log_sums.get(column.name, (0, 0))
        if column.seen is None or column.seen.log_mean is None or count < _MIN_ROWS:
            return None
        shift = total / count - column.seen.log_mean
        error = column.seen.log_std * math.sqrt(1 / count + 1 / column.seen.num_sizes)
        is_changed = abs(shift) > max(math.log(_MIN_FACTOR), _MIN_STANDARD_ERRORS * error)
        return math.exp(min(shift, 700)) if is_changed else None


def _image_chunks(source: Path, schema: Schema, extractor: Extractor | None) -> Iterator[Chunk]:
    from bayesnn.data.images import photos  # A table needs no Pillow.

    shape = schema.input_shape
    if arrays.is_array_file(source):
        array = arrays.read_array(source, arrays.INPUT_KEYS)
        white = white_for([array], schema.pixel_scale)
        if extractor:
            yield photos.features_of_array(extractor, array, white, progress=True), {}
        else:
            yield from ((x, {}) for x in array_chunks(array, shape, white))
        return
    if source.suffix.lower() in SUFFIXES and source.is_file():
        raise InputError(f"this run was trained on images, and {source} is a table; give images")
    root, paths = source if source.is_dir() else source.parent, photos.image_paths(source)
    white = white_for(photos.stored_values(paths), schema.pixel_scale)

    def chunk(x: Tensor, files: Sequence[Path]) -> Chunk:
        return x, {"file": [path.relative_to(root).as_posix() for path in files]}

    if extractor and paths:
        yield chunk(*photos.features_of_files(extractor, paths, white, progress=True))
        return
    each = photos.each_readable(paths, lambda path: photos.read_images([path], shape, white), True)
    while images := dict(itertools.islice(each, images_at_once(shape))):
        yield chunk(torch.cat(list(images.values())), list(images))


def _table_chunks(
    source: Path, schema: Schema, options: ReadingOptions, keep: Sequence[str]
) -> Iterator[Chunk]:
    if source.is_dir():
        raise InputError(f"this run was trained on a table, and {source} is a folder; give a file")
    schema = schema.model_copy(deep=True)  # Its date columns are adapted to this file.
    if arrays.is_array_file(source):
        decimal, frames = _array_frames(source, schema, keep)
    else:
        decimal, frames = _file_frames(source, schema, options, keep)
    for column in schema.features:
        if isinstance(column, DateColumn) and column.zone == UNKNOWN_ZONE:
            column.zone = options.time_zone or UNKNOWN_ZONE
    drift, notes = DriftMonitor(schema), Counter[str]()
    for whole in frames:
        for start in range(0, len(whole), _ROWS_AT_ONCE):
            frame = whole.iloc[start : start + _ROWS_AT_ONCE]
            values = schema.read(frame, decimal, notes)
            kept = {name: list(map(cell_text, frame[name])) for name in keep}
            yield schema.inputs(values), {UNUSUAL: drift.flag(values)} | kept
    warn_of(notes)
    drift.report()


def _array_frames(
    source: Path, schema: Schema, keep: Sequence[str]
) -> tuple[Decimal, Iterator[pd.DataFrame]]:
    frame = arrays.array_to_frame(arrays.read_array(source, arrays.INPUT_KEYS), "x")
    if frame.shape[1] != schema.num_columns:
        raise InputError(
            f"{source} has {frame.shape[1]} columns, which do not match the training data; "
            "give the same columns, in the same kind of file"
        )
    arrays.require_columns(source, frame, keep)
    return "point", iter([frame])


def _file_frames(
    source: Path, schema: Schema, options: ReadingOptions, keep: Sequence[str]
) -> tuple[Decimal, Iterator[pd.DataFrame]]:
    """The file's decimal mark, and its frames under the schema's names and those in `keep`.

    It also sets the schema's date columns to the file's order of day and month.
    """
    names = [column.name for column in schema.features]
    file = TableFile(
        source, names, options.decimal, encoding=options.encoding, training_form=schema.form
    )
    in_file = {name: file.find(name) for name in (*names, *keep)}
    for column in schema.features:
        if isinstance(column, DateColumn) and options.date_order != "auto":
            column.order = options.date_order
        elif isinstance(column, DateColumn):
            cells = (chunk[in_file[column.name]] for chunk in file.chunks(quiet=True))
            column.order = infer_order(cells, column.order)
    numeric = [in_file[c.name] for c in schema.features if isinstance(c, NumericColumn)]
    chunks = file.chunks(keep_empty=True)
    frames = (chunk[list(in_file.values())].set_axis(list(in_file), axis=1) for chunk in chunks)
    return file.decimal(numeric, schema.decimal), frames
