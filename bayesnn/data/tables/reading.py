"""Reading a table as people save it: its header, its rows, and how it writes its numbers."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bayesnn.data.tables.cells import (
    Decimal,
    Row,
    cell_text,
    infer_decimal,
    looks_numeric,
    name_key,
    names_in,
)
from bayesnn.data.tables.delimited import (
    DELIMITERS,
    DelimitedText,
    first_rows,
    is_blank,
    unpacks_to_over,
)
from bayesnn.data.tables.typed_files import Parquet, TypedFile, Workbook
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
    """How a file was read, which settles what a later one leaves open."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: Decimal = "auto"


def report(notes: Counter[str]) -> None:
    for note, count in (+notes).items():
        log.warning("%s %s.", f"{count:,}", note)


class TableFile:
    """A table in a file. Its chunks are frames of text or typed cells, indexed by line number.

    Args:
        path: delimited text, packed or not, a workbook or a Parquet file.
        expected: names of columns that mark the header, wherever it stands.
        decimal: the decimal mark, if the user has named it.
        encoding: the text's encoding, if the user has named it.
        earlier: the form of the training file, if this is a later one.
        max_bytes: the most that it may hold as text.
    """

    def __init__(
        self,
        path: Path,
        expected: Sequence[str] = (),
        decimal: Decimal = "auto",
        *,
        encoding: str | None = None,
        earlier: TableForm | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self.path, self._decimal, self._earlier = path, decimal, earlier or TableForm()
        typed = _typed_file(path, expected)
        if max_bytes is not None:
            _require_within(path, typed, max_bytes)
        self._source = typed or DelimitedText(path, expected, encoding, self._earlier.encoding)
        self.encoding, self.delimiter = self._source.encoding, self._source.delimiter
        first = first_rows(self._source.rows())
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
        """What has been given or found so far."""
        if not self.is_text:
            return TableForm()
        return TableForm(encoding=self.encoding, delimiter=self.delimiter, decimal=self._decimal)

    def find(self, name: str) -> str:
        """The file's own spelling of a column's name."""
        matches = [own for own in self.names if name_key(own) == name_key(name)]
        if len(matches) > 1:
            raise InputError(f"{self.path} has {len(matches)} columns named {name!r}; rename them")
        if not matches:
            shown = ", ".join(map(repr, self.names[:30]))
            raise InputError(f"{self.path} has no column {name!r}; its columns are {shown}")
        return matches[0]

    def decimal(self, columns: Sequence[str], usual: Decimal = "auto") -> Decimal:
        """The decimal mark of those columns, from the first chunk that shows it.

        `usual` is the mark that the user's earlier file was read with, if there was one.
        """
        if self._decimal == "auto":
            is_alike = self.delimiter == self._earlier.delimiter or len(self.names) == 1
            known = self._earlier.decimal if is_alike and self.is_text else "auto"
            may_be_comma = self.delimiter == ";" or (usual == "comma" and self.delimiter != ",")
            frames = (chunk[list(columns)] for chunk in self.chunks(quiet=True))
            self._decimal = infer_decimal(frames, self.path, may_be_comma, known)
        return "point" if self._decimal == "auto" else self._decimal

    def chunks(self, *, quiet: bool = False, keep_empty: bool = False) -> Iterator[pd.DataFrame]:
        """With `keep_empty`, a row of empty cells is a row, unless only such rows follow it."""
        if isinstance(self._source, Parquet):
            width = len(self.names)
            yield from (
                f.iloc[:, :width].set_axis(self.names, axis=1) for f in self._source.frames()
            )
            return
        rows = self._data_rows(quiet, keep_empty)
        size = max(1, _CELLS_PER_CHUNK // len(self.names))
        while chunk := list(itertools.islice(rows, size)):
            lines, cells = zip(*chunk, strict=True)
            yield pd.DataFrame(list(cells), index=list(lines), columns=self.names, dtype=object)

    def _data_rows(self, quiet: bool, keep_empty: bool) -> Iterator[Row]:
        width, notes = len(self.names), Counter[str]()
        waiting: list[int] = []
        first_short = None
        for line, cells in self._source.rows():
            if line <= self.header_line:
                continue
            # In a table of one column, "" is a row with a gap.
            if is_blank(cells) and (width > 1 or not cells):
                notes["blank row(s) skipped"] += 1
                if keep_empty and len(cells) > 1:
                    waiting.append(line)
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
                if waiting:
                    notes["blank row(s) skipped"] -= len(waiting)
                    yield from ((empty, [""] * width) for empty in waiting)
                    waiting.clear()
                yield line, cells[:width]
        if not quiet:
            report(notes)

    def _overflow(self, line: int, cells: list[Any]) -> str:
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
