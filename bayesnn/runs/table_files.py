"""Writing a table a chunk at a time, in the format that its file's name says."""

import bz2
import csv
import functools
import gzip
import json
import lzma
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import pandas as pd

from bayesnn.data.tables.numbers import looks_numeric
from bayesnn.errors import InputError

Writer = Callable[[Iterable[pd.DataFrame], Path], None]
Cell = str | float

_COMPRESSED: dict[str, Callable[..., IO[str]]] = {
    ".gz": gzip.open,  # type: ignore[dict-item]
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LENGTH = 2**20, 2**14, 2**15 - 1


def writer_for(path: Path) -> Writer:
    """The function that writes chunks in the format of `path`'s ending, in any letter case."""
    text: dict[str, Writer] = {
        ".csv": functools.partial(_write_delimited, ","),
        ".txt": functools.partial(_write_delimited, ","),
        ".tsv": functools.partial(_write_delimited, "\t"),
        ".json": _write_json,
        ".jsonl": _write_json_lines,
    }
    writers = text | {".xlsx": _write_workbook, ".parquet": _write_parquet, ".pq": _write_parquet}
    writers |= {ending + packing: text[ending] for ending in text for packing in _COMPRESSED}
    for ending, writer in writers.items():
        if path.name.lower().endswith(ending):
            return writer
    raise InputError(
        f"--out {path} has no ending that names a format; use .csv, .tsv, .xlsx, .parquet, .json "
        "or .jsonl, and add .gz, .bz2 or .xz to compress text"
    )


def _open_text(path: Path) -> IO[str]:
    return _COMPRESSED.get(path.suffix.lower(), open)(path, "wt", encoding="utf-8", newline="")


def _write_delimited(delimiter: str, chunks: Iterable[pd.DataFrame], path: Path) -> None:
    with _open_text(path) as file:
        for index, chunk in enumerate(chunks):
            texts = {name: chunk[name].map(_no_formula) for name in _text_columns(chunk)}
            header = False if index else list(map(_no_formula, chunk.columns))
            table = pd.DataFrame(dict(chunk.items()) | texts)
            # The csv module would leave a lone carriage return unquoted, to be read as a new row.
            has_return = any("\r" in cell for cells in (chunk, *texts.values()) for cell in cells)
            quoting = csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL
            table.to_csv(
                file,
                sep=delimiter,
                header=header,
                index=False,
                lineterminator="\n",
                quoting=quoting,
            )


def _no_formula(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    is_formula = re.match(r"[-=+@\t\r].*\w", cell, re.DOTALL) and not looks_numeric(cell)
    return f"'{cell}" if is_formula else cell


def _write_json(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    with _open_text(path) as file:
        file.write("[")
        for index, record in enumerate(_json_records(chunks)):
            file.write(f"{',' if index else ''}\n{record}")
        file.write("\n]\n")


def _write_json_lines(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    with _open_text(path) as file:
        file.writelines(f"{record}\n" for record in _json_records(chunks))


def _json_records(chunks: Iterable[pd.DataFrame]) -> Iterator[str]:
    """JSON has no infinity, so an unbounded interval ends in null."""
    for chunk in chunks:
        for row in _rows(chunk):
            cells = [None if cell in (math.inf, -math.inf) else cell for cell in row]
            yield json.dumps(dict(zip(chunk.columns, cells, strict=True)), ensure_ascii=False)


def _write_parquet(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    tables = (pa.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
    first = next(tables)
    with path.open("wb") as file, ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_workbook(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet, num_rows = book.create_sheet("predictions"), 1

    def require(is_within_limits: bool, limit: str) -> None:
        if not is_within_limits:
            raise InputError(f"an .xlsx file holds at most {limit}; write a .csv or .parquet")

    def typed(value: Cell) -> object:
        if isinstance(value, float) and math.isfinite(value):
            return value
        # XML cannot hold most control characters.
        text = re.sub("[\0-\b\v\f\x0e-\x1f\ufffe\uffff]", lambda c: ascii(c[0])[1:-1], str(value))
        require(len(text) <= _CELL_LENGTH, f"{_CELL_LENGTH:,} characters in a cell")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # Otherwise "=A1" would be a formula, and "#N/A" an error.
        return cell if text else None

    try:
        for index, chunk in enumerate(chunks):
            num_rows += len(chunk)
            require(num_rows <= _SHEET_ROWS, f"{_SHEET_ROWS:,} rows")
            require(chunk.shape[1] <= _SHEET_COLUMNS, f"{_SHEET_COLUMNS:,} columns")
            if not index:
                sheet.append(list(map(typed, chunk.columns)))
            for row in _rows(chunk):
                sheet.append(list(map(typed, row)))
    finally:
        book.save(path)  # Also after an error, as only this removes openpyxl's copy of the rows.


def _text_columns(chunk: pd.DataFrame) -> list[str]:
    return list(chunk.select_dtypes(exclude="number"))


def _rows(chunk: pd.DataFrame) -> Iterator[tuple[Cell, ...]]:
    """Numbers go through their shortest digits, so that a float32 gains none."""
    texts = _text_columns(chunk)
    columns = [
        (column if name in texts else column.to_numpy().astype(str).astype(float)).tolist()
        for name, column in chunk.items()
    ]
    return zip(*columns, strict=True)
