"""The cells of a workbook or a Parquet file, with the types that they were saved in."""

import contextlib
import logging
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from bayesnn.data.tables.cells import Row, cell_text, names_in
from bayesnn.data.tables.delimited import first_rows
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

# A workbook is held whole, and one stray cell far away makes every row that wide.
_MAX_WORKBOOK_BYTES, _MAX_WORKBOOK_CELLS = 2**29, 2**24
_CELLS_AT_ONCE, _FEW_ROWS = 2**19, 20
_BAD_CONTENT = LookupError, OverflowError, SyntaxError, TypeError, ValueError
_DAMAGE = *_BAD_CONTENT, OSError, zipfile.BadZipFile, zlib.error


class TypedFile:
    delimiter, encoding = ",", "utf-8"

    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def num_cells(self) -> int:
        raise NotImplementedError

    @contextlib.contextmanager
    def _reading(self, kind: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{self.path} cannot be read as {kind} ({cause}); save it again, or as CSV"
            ) from None


class Workbook(TypedFile):
    """The first visible sheet that has the most of the `expected` names. Formulas give values."""

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        import openpyxl

        super().__init__(path)
        with self._reading("a workbook"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and charts it drops.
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

    def _rows_of(self, sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # Some programs write wrong ones.
        count = 0
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            self._require((count := count + len(values) + 1) <= _MAX_WORKBOOK_CELLS)
            cells = ["" if v is None else v.strip() if isinstance(v, str) else v for v in values]
            while cells and cells[-1] == "":
                cells.pop()
            yield line, cells

    def _rank(self, sheet: Any, expected: Sequence[str]) -> tuple[int, bool]:
        """A sheet that only describes the columns has them too, and few rows under them."""
        rows = first_rows(self._rows_of(sheet))
        counts = [names_in(map(cell_text, cells), expected) for _, cells in rows]
        most = max(counts, default=-1)
        return most, bool(counts) and len(counts) - counts.index(most) > _FEW_ROWS

    def _require(self, is_within_limits: bool) -> None:
        if not is_within_limits:
            raise InputError(
                f"{self.path} is over a workbook's limit of {_MAX_WORKBOOK_CELLS:,} cells, or "
                f"{_MAX_WORKBOOK_BYTES // 2**20} MiB unpacked; clear stray cells, or save it as CSV"
            )


class Parquet(TypedFile):
    """Its rows are numbered as a CSV's lines would be, under the header."""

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
    def _opened(self) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        with self.path.open("rb") as stored, self._reading("Parquet"):
            yield ParquetFile(stored)


def _series(column: Any) -> pd.Series:
    if column.type == "float32":  # By its shortest digits, so that 0.1 gains none.
        column = column.cast("string").cast("float64")
    if pa.types.is_nested(column.type):
        return pd.Series(["" if cell is None else str(cell) for cell in column.to_pylist()])
    if pa.types.is_integer(column.type):  # A gap would turn them into floats.
        return pd.Series(column, dtype=pd.ArrowDtype(column.type))
    cells = column.to_pandas()
    return cells.astype(object) if cells.dtype in ("category", "str", "string") else cells


def _column_names(file: Any) -> list[str]:
    return [field.name for field in file.schema_arrow if not _numbers_rows(field)]


def _numbers_rows(field: Any) -> bool:
    """Whether it is an index of pandas' that has no name, and holds no dates."""
    return field.name.startswith("__index_level_") and "timestamp" not in str(field.type)
