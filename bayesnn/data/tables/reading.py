"""From a table's file to frames of cells: finding its header, its rows and its decimal mark."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from bayesnn.data.messages import warn_of
from bayesnn.data.options import Decimal
from bayesnn.data.tables.cells import Cell, Row, cell_text, name_key, names_in
from bayesnn.data.tables.formats import (
    DELIMITERS,
    DelimitedText,
    Parquet,
    TypedFile,
    Workbook,
    is_blank,
    leading_rows,
    unpacks_to_over,
)
from bayesnn.data.tables.numbers import infer_decimal, looks_numeric
from bayesnn.errors import InputError
from bayesnn.records import VersionedRecord

log = logging.getLogger(__name__)


_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *_WORKBOOKS, *_PARQUET)
_CELLS_PER_CHUNK = 500_000
_BYTES_PER_CELL = 16
_SPANNING = "row(s) run over several lines; if that is wrong, look for a stray quote"
_SHORT = "row(s) end early, and their last cells are read as empty; the first is at line {}"


class TableForm(VersionedRecord):
    """How the training file was read. It settles what is ambiguous in a later file."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: Decimal = "auto"


class TableFile:
    """A table in a file. Its chunks are frames of text or typed cells, indexed by line number.

    Args:
        path: delimited text (compressed or not), a workbook or a Parquet file.
        expected: column names by which to recognise the header below any title rows.
        decimal: the decimal mark, if the user has named it.
        encoding: the text's encoding, if the user has named it.
        training_form: how the training file was read, if this file is for prediction.
        max_bytes: the limit on its size as uncompressed text.
    """

    def __init__(
        self,
        path: Path,
        expected: Sequence[str] = (),
        decimal: Decimal = "auto",
        *,
        encoding: str | None = None,
        training_form: TableForm | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self.path, self._decimal, self._training_form = path, decimal, training_form or TableForm()
        typed = _typed_file(path, expected)
        if max_bytes is not None:
            _require_within(path, typed, max_bytes)
        self._source = typed or DelimitedText(
            path, expected, encoding, self._training_form.encoding
        )
        self.encoding, self.delimiter = self._source.encoding, self._source.delimiter
        first = leading_rows(self._source.rows())
        rows = [(line, list(map(cell_text, cells))) for line, cells in first]
        if not rows:
            raise InputError(f"{path} is empty")
        self.header_line, header = _find_header(rows, expected)
        parts = (part for cell in header for part in re.split(f"[{DELIMITERS}]", cell) if part)
        if all(map(looks_numeric, parts)) and not names_in(header, expected):
            raise InputError(
                f"{path}, line {self.header_line}: the first row holds numbers, not column names; "
                "add a header row"
            )
        if skipped := sum(line < self.header_line for line, _ in rows):
            log.info("Line %d is the header; skipped %d title row(s).", self.header_line, skipped)
        while not header[-1]:  # A delimiter at the end of each line.
            header.pop()
        self.names = [cell or f"column {index + 1}" for index, cell in enumerate(header)]

    @property
    def is_text(self) -> bool:
        return isinstance(self._source, DelimitedText)

    @property
    def form(self) -> TableForm:
        """The encoding, delimiter and decimal mark that are known so far."""
        if not self.is_text:
            return TableForm()
        return TableForm(encoding=self.encoding, delimiter=self.delimiter, decimal=self._decimal)

    def find(self, name: str) -> str:
        """The file's column spelling of a column's name."""
        matches = [column for column in self.names if name_key(column) == name_key(name)]
        if len(matches) > 1:
            raise InputError(f"{self.path} has {len(matches)} columns named {name!r}; rename them")
        if not matches:
            shown = ", ".join(map(repr, self.names[:30]))
            raise InputError(f"{self.path} has no column {name!r}; its columns are {shown}")
        return matches[0]

    def decimal(self, columns: Sequence[str], training_mark: Decimal = "auto") -> Decimal:
        """The decimal mark of these columns, from the first chunk that shows it.

        `training_mark` is the one that the training file was read with.
        """
        if self._decimal == "auto":
            is_same_format = self.delimiter == self._training_form.delimiter or len(self.names) == 1
            default = self._training_form.decimal if is_same_format and self.is_text else "auto"
            may_be_comma = self.delimiter == ";" or (
                training_mark == "comma" and self.delimiter != ","
            )
            frames = (chunk[list(columns)] for chunk in self.chunks(quiet=True))
            self._decimal = infer_decimal(frames, self.path, may_be_comma, default)
        return "point" if self._decimal == "auto" else self._decimal

    def chunks(self, *, quiet: bool = False, keep_empty: bool = False) -> Iterator[pd.DataFrame]:
        """Frames of the data rows. `quiet` suppresses the warnings about skipped rows.

        With `keep_empty`, a row of empty cells is kept, unless only such rows follow it.
        """
        if isinstance(self._source, Parquet):
            for frame in self._source.frames():
                yield frame.iloc[:, : len(self.names)].set_axis(self.names, axis=1)
            return
        rows = self._data_rows(quiet, keep_empty)
        size = max(1, _CELLS_PER_CHUNK // len(self.names))
        while chunk := list(itertools.islice(rows, size)):
            lines, cells = zip(*chunk, strict=True)
            yield pd.DataFrame(list(cells), index=list(lines), columns=self.names, dtype=object)

    def _data_rows(self, quiet: bool, keep_empty: bool) -> Iterator[Row]:
        width, notes = len(self.names), Counter[str]()
        pending_blanks: list[int] = []
        first_short = None
        for line, cells in self._source.rows():
            if line <= self.header_line:
                continue
            # In a table of one column, "" is a row with a gap.
            if is_blank(cells) and (width > 1 or not cells):
                notes["blank row(s) skipped"] += 1
                if keep_empty and len(cells) > 1:
                    pending_blanks.append(line)
            elif len(cells) < width and cells[0].startswith("# "):
                notes["comment line(s) skipped"] += 1
            elif len(cells) > width and not is_blank(cells[width:]):
                raise InputError(self._overflow(line, cells))
            else:
                if isinstance(self._source, DelimitedText) and "\n" in "".join(cells):
                    notes[_SPANNING] += 1
                if len(cells) < width:
                    first_short = first_short or line
                    notes[_SHORT.format(first_short)] += 1
                    cells = cells + [""] * (width - len(cells))
                if pending_blanks:
                    notes["blank row(s) skipped"] -= len(pending_blanks)
                    yield from ((empty, [""] * width) for empty in pending_blanks)
                    pending_blanks.clear()
                yield line, cells[:width]
        if not quiet:
            warn_of(notes)

    def _overflow(self, line: int, cells: list[Cell]) -> str:
        width = len(self.names)
        if isinstance(self._source, TypedFile):
            stray = next(cell_text(cell) for cell in cells[width:] if cell != "")
            return f"{self.path}, row {line}: {stray!r} is under no header; clear it"
        return (
            f"{self.path}, line {line}: {len(cells)} cells where the header has {width}; "
            f"correct or delete the row, and quote any cell that holds {self.delimiter!r}"
        )


def _typed_file(path: Path, expected: Sequence[str]) -> TypedFile | None:
    if path.suffix.lower() in _WORKBOOKS:
        return Workbook(path, expected)
    return Parquet(path) if path.suffix.lower() in _PARQUET else None


def _require_within(path: Path, typed: TypedFile | None, max_bytes: int) -> None:
    if typed is None and unpacks_to_over(path, max_bytes):
        limit = f"{max_bytes // 2**20} MiB of text"
    elif typed is not None and typed.num_cells() > max_bytes // _BYTES_PER_CELL:
        limit = f"{max_bytes // _BYTES_PER_CELL:,} cells"
    else:
        return
    raise InputError(f"{path} is over the limit of {limit} for training; use a sample of its rows")


def _find_header(rows: list[Row], expected: Sequence[str]) -> Row:
    """The first row that is more than half full, preferring one with the expected names."""
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    used = len({index for _, cells in rows for index, cell in enumerate(cells[:width]) if cell})

    def rank(row: Row) -> tuple[bool, int, int]:
        filled, overlap = sum(map(bool, row[1])), names_in(row[1], expected)
        is_full = 2 * filled > used
        return is_full and overlap > 0, overlap, min(filled, used) if overlap else is_full

    return max(rows, key=rank)
