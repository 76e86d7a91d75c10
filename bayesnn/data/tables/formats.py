"""The rows of each file format: delimited text, Excel workbooks and Parquet."""

import bz2
import codecs
import contextlib
import csv
import gzip
import io
import itertools
import logging
import lzma
import re
import warnings
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from bayesnn.data.tables.cells import PADDED_DASH, Cell, Row, cell_text, names_in
from bayesnn.data.tables.numbers import looks_numeric
from bayesnn.errors import InputError

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet
    from pyarrow.parquet import ParquetFile

log = logging.getLogger(__name__)


# On a tie the earlier one wins. The comma is last, because it may be a decimal mark.
DELIMITERS = "\t;|,"
_ROWS_SNIFFED = 200
_LONGEST_LINE = 2**26
# Appended as a last line. If it ends up inside a cell, a quote was never closed.
_SENTINEL = "\uffff"
# A workbook is held in memory, and one stray cell far to the right makes every row that wide.
_MAX_WORKBOOK_BYTES, _MAX_WORKBOOK_CELLS = 2**29, 2**24
_CELLS_AT_ONCE, _FEW_ROWS = 2**19, 20
_BAD_CONTENT = LookupError, OverflowError, SyntaxError, TypeError, ValueError
_READ_ERRORS = *_BAD_CONTENT, OSError, zipfile.BadZipFile, zlib.error


class DelimitedText:
    """CSV and its relatives, compressed or not. The delimiter and the encoding are detected.

    `encoding` is the one that the user named. `fallback` is the training file's, which is used if
    this file is not Unicode.
    """

    def __init__(
        self, path: Path, expected: Sequence[str], encoding: str | None, fallback: str | None
    ) -> None:
        self.path = path
        self.encoding = encoding or _unicode_encoding(path) or _fallback_encoding(path, fallback)
        self.delimiter = max(DELIMITERS, key=lambda mark: self._regularity(mark, expected))

    def rows(self, delimiter: str | None = None) -> Iterator[Row]:
        delimiter = delimiter or self.delimiter
        with _unpacked(self.path) as raw, io.TextIOWrapper(raw, self.encoding, newline="") as file:
            read = iter(lambda: file.readline(_LONGEST_LINE), "")
            lines = (line.lstrip("\ufeff").rstrip("\x1a") for line in read)
            reader = csv.reader(
                itertools.chain(lines, [_SENTINEL]), delimiter=delimiter, skipinitialspace=True
            )
            start = 1
            try:
                for cells in reader:
                    if cells and _SENTINEL in cells[-1] and start < reader.line_num:
                        raise csv.Error("a quote opens here and never closes")
                    if start < reader.line_num and _swallows_rows(cells, delimiter):
                        raise csv.Error(
                            f"a stray quote joins the rows up to line {reader.line_num}"
                        )
                    if cells == [_SENTINEL]:
                        return
                    if not (start == 1 and re.fullmatch(r"sep=.?", delimiter.join(cells))):
                        yield start, [c if c == PADDED_DASH else c.strip() for c in cells]
                    start = reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{self.path}, line {start}: {error}; mend that line") from None
            except UnicodeError:
                raise InputError(
                    f"{self.path} is not {self.encoding} text; name its encoding with --encoding"
                ) from None

    def _regularity(self, delimiter: str, expected: Sequence[str]) -> tuple[int, int]:
        """How many expected names this delimiter yields, and how many rows of one width."""
        rows: list[Row] = []
        with contextlib.suppress(InputError):  # Reading raises it if this delimiter wins.
            for row in leading_rows(self.rows(delimiter)):
                rows.append(row)  # One at a time, to keep those before an error.
        if not rows:
            return 0, 0
        width, count = Counter(len(cells) for _, cells in rows).most_common(1)[0]
        overlap = max(names_in(cells, expected) for _, cells in rows)
        if width > 1 and all(
            looks_numeric(c) for _, cells in rows if len(cells) == width for c in cells
        ):
            count = -1  # It splits only numbers: a decimal mark, or the header is missing.
        return overlap, count if width > 1 else 0


def leading_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """The first non-blank rows, from which the delimiter and the header are detected."""
    return itertools.islice((row for row in rows if not is_blank(row[1])), _ROWS_SNIFFED)


def is_blank(cells: list[Cell]) -> bool:
    return cells.count("") == len(cells)


def unpacks_to_over(path: Path, limit: int) -> bool:
    with _unpacked(path) as file:
        file.seek(limit)
        return bool(file.read(1))


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files; unpack it, and name the table")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # A password, or a method that Python lacks.
            raise zipfile.BadZipFile(error) from None


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    unpack = _UNPACKERS.get(path.suffix.lower())
    with path.open("rb") as stored:
        if unpack is None:
            yield stored
            return
    try:
        with unpack(path) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be unpacked ({error}); save it again, as CSV") from None


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a quoted cell holds lines that have as many delimiters as a whole row."""
    inner = [line for cell in cells for line in cell.splitlines()[1:-1]]
    return len(cells) > 1 and {line.count(delimiter) for line in inner} == {len(cells) - 1}


def _unicode_encoding(path: Path) -> str | None:
    with _unpacked(path) as file:
        head = file.read(4096)
        if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 > 10 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        if even or odd or head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
            raise InputError(
                f"{path} is not a text table; unpack it, or give it the ending of what it is: "
                f".xlsx, .parquet, {', '.join(_UNPACKERS)}"
            )
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return None
    return "utf-8"


def _fallback_encoding(path: Path, fallback: str | None) -> str:
    is_usable = fallback is not None and not codecs.lookup(fallback).name.startswith(
        ("utf", "ascii")
    )
    name = fallback if fallback and is_usable else "Windows-1252"
    log.info("%s is not UTF-8; reading it as %s. If that is wrong, pass --encoding.", path, name)
    return codecs.lookup(name).name


class TypedFile(ABC):
    """A format whose cells keep the types that they were saved in."""

    delimiter, encoding = ",", "utf-8"

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def num_cells(self) -> int: ...

    @contextlib.contextmanager
    def _reading(self, kind: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _READ_ERRORS as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{self.path} cannot be read as {kind} ({cause}); save it again, or as CSV"
            ) from None


class Workbook(TypedFile):
    """The first visible sheet that has the best of the `expected` names. Formulas give values."""

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        import openpyxl

        super().__init__(path)
        with self._reading("a workbook"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # It warns of styles and charts.
            with zipfile.ZipFile(path) as archive:
                self._require(sum(m.file_size for m in archive.infolist()) <= _MAX_WORKBOOK_BYTES)
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
            with contextlib.closing(book):
                sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                sheet = max(sheets, key=lambda sheet: self._rank(sheet, expected))
                self._rows = list(self._rows_of(sheet))
        while self._rows and not self._rows[-1][1]:
            self._rows.pop()
        self._width = max((len(cells) for _, cells in self._rows), default=0)
        self._require(self.num_cells() <= _MAX_WORKBOOK_CELLS)
        if len(sheets) > 1:
            log.info("Reading the sheet %r, of %d in %s.", sheet.title, len(sheets), path)

    def rows(self) -> Iterator[Row]:
        return ((line, cells + [""] * (self._width - len(cells))) for line, cells in self._rows)

    def num_cells(self) -> int:
        return len(self._rows) * self._width

    def _rows_of(self, sheet: "Worksheet") -> Iterator[Row]:
        sheet.reset_dimensions()  # Some programs write wrong ones.
        count = 0
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            self._require((count := count + len(values) + 1) <= _MAX_WORKBOOK_CELLS)
            cells = ["" if v is None else v.strip() if isinstance(v, str) else v for v in values]
            while cells and cells[-1] == "":
                cells.pop()
            yield line, cells

    def _rank(self, sheet: "Worksheet", expected: Sequence[str]) -> tuple[int, bool]:
        """Prefer more expected names, then many rows: a data dictionary has the names too."""
        rows = leading_rows(self._rows_of(sheet))
        counts = [names_in(map(cell_text, cells), expected) for _, cells in rows]
        best = max(counts, default=-1)
        return best, bool(counts) and len(counts) - counts.index(best) > _FEW_ROWS

    def _require(self, is_within_limits: bool) -> None:
        if not is_within_limits:
            raise InputError(
                f"{self.path} is over a workbook's limit of {_MAX_WORKBOOK_CELLS:,} cells, or "
                f"{_MAX_WORKBOOK_BYTES // 2**20} MiB unpacked; clear stray cells, or save it as CSV"
            )


class Parquet(TypedFile):
    """Rows are numbered as in a CSV: the header is line 1."""

    def rows(self) -> Iterator[Row]:
        """The header alone. `frames` gives the rest."""
        with self._opened() as file:
            yield 1, [name.strip() for name in _column_names(file)]

    def frames(self) -> Iterator[pd.DataFrame]:
        with self._opened() as file:
            names, line = _column_names(file), 2
            for batch in file.iter_batches(_CELLS_AT_ONCE // max(len(names), 1) + 1, columns=names):
                frame = pd.DataFrame(dict(enumerate(map(_series, batch.columns))))
                yield frame.set_axis(pd.RangeIndex(line, line := line + len(frame)))

    def num_cells(self) -> int:
        with self._opened() as file:
            return file.metadata.num_rows * file.metadata.num_columns

    @contextlib.contextmanager
    def _opened(self) -> Iterator["ParquetFile"]:
        from pyarrow.parquet import ParquetFile

        with self.path.open("rb") as stored, self._reading("Parquet"):
            yield ParquetFile(stored)


def _series(column: pa.Array) -> pd.Series:
    if column.type == "float32":  # Through text, so that 0.1 does not become 0.10000000149.
        column = column.cast("string").cast("float64")
    if pa.types.is_nested(column.type):
        return pd.Series(["" if cell is None else str(cell) for cell in column.to_pylist()])
    if pa.types.is_integer(column.type):  # A gap would turn them into floats.
        return pd.Series(column, dtype=pd.ArrowDtype(column.type))
    cells = column.to_pandas()
    return cells.astype(object) if cells.dtype in ("category", "str", "string") else cells


def _column_names(file: "ParquetFile") -> list[str]:
    return [field.name for field in file.schema_arrow if not _is_unnamed_index(field)]


def _is_unnamed_index(field: pa.Field) -> bool:
    """Whether the field is an index that pandas saved, with no name and no dates."""
    return field.name.startswith("__index_level_") and "timestamp" not in str(field.type)
