"""Reading the text of cells as names, and as numbers with either decimal mark."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from bayesnn.errors import InputError

Decimal = Literal["auto", "point", "comma"]
Row = tuple[int, list[str]]  # A line number and its cells.

# "None" and "-" can be real categories, so they mean a gap only among numbers.
MISSING_TEXT = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
_MISSING_NUMBER = MISSING_TEXT | {"none", "-", "--", "–", "—", ".", "#div/0!", "#value!"}
_TYPOGRAPHY = str.maketrans("−－＋．，０１２３４５６７８９", "--+.,0123456789")
_ORNAMENTS = re.compile(r"^[$€£¥']\s*|(?<=^[-+])[$€£¥]\s*|\s*[$€£¥%]$")
_QUANTITY = re.compile(r"\W*[\d.,]+\D*")  # Such as <3, or 12 kg.


def name_key(name: str) -> str:
    """Names are the same whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def names_in(cells: Iterable[str], expected: Sequence[str]) -> int:
    """How many of the expected names are among the cells."""
    return len(set(map(name_key, cells)) & set(map(name_key, expected))) if expected else 0


def as_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Any frame, with each column as floats, as dates, or as stripped text with "" for a gap."""

    def convert(column: pd.Series) -> pd.Series:
        types = pd.api.types
        if types.is_datetime64_any_dtype(column):
            return pd.Series(pd.DatetimeIndex(column), column.index)
        if types.is_numeric_dtype(column):
            return column.astype(float)
        codes, unique = pd.factorize(column)
        texts = np.array([*(str(value).strip() for value in unique), ""], dtype=object)
        return pd.Series(texts[codes], column.index, dtype=object)

    return pd.DataFrame({name: convert(column) for name, column in frame.items()}, frame.index)


def _number_pattern(mark: str, groupers: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{groupers}\s'’]\d{{3}})+"
    digits = rf"(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[-+]?(?:{digits})(?:[eE][-+]?\d+)?")


_PATTERNS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


def parse_number(cell: str, decimal: Decimal) -> float:
    """NaN if the cell is no number."""
    text = cell.translate(_TYPOGRAPHY)
    if text.startswith("(") and text.endswith(")"):  # An accountant's negative.
        text = "-" + text[1:-1]
    text = _ORNAMENTS.sub("", text)
    if not _PATTERNS[decimal].fullmatch(text):
        return math.nan
    if decimal == "comma":
        text = text.replace(".", "").replace(",", ".")
    value = float(re.sub(r"[,\s'’]", "", text)) / (100 if cell.endswith("%") else 1)
    return value if math.isfinite(value) else math.nan


def looks_numeric(cell: str) -> bool:
    return not (math.isnan(parse_number(cell, "point")) and math.isnan(parse_number(cell, "comma")))


def is_missing(cells: pd.Series) -> pd.Series:
    gaps = [cell for cell in cells.unique() if cell.casefold() in _MISSING_NUMBER]
    return cells.isin(gaps)


def filled_sample(cells: pd.Series, most: int = 500) -> pd.Series:
    """Cells from all along the column that are no gaps."""
    filled = cells[~is_missing(cells)]
    return filled.iloc[:: len(filled) // most + 1]


def is_numeric_column(cells: pd.Series) -> bool:
    """Whether most cells are numbers. Then the others are mistakes, not categories."""
    if cells.dtype != object:
        return True
    sample = filled_sample(cells)
    return 2 * sum(map(looks_numeric, sample)) > len(sample)


def holds_codes(cells: pd.Series) -> bool:
    """Whether the text among a column's numbers is too common and too varied to be mistakes."""
    if cells.dtype != object:
        return False
    sample = filled_sample(cells)
    codes = {cell for cell in sample if not looks_numeric(cell) and not _QUANTITY.fullmatch(cell)}
    has_fractions = any(looks_numeric(cell) and not cell.isdigit() for cell in sample)
    return len(codes) >= max(5, len(sample) / 20) and not has_fractions


def to_numbers(cells: pd.Series, decimal: Decimal) -> pd.Series:
    """Floats, with NaN for a gap. Any other cell is an error that names its line."""
    if cells.dtype != object:
        return cells.astype(float)
    text = cells.to_numpy()
    # Most columns are plain enough for the fast conversion.
    joined = "".join(text) if decimal == "point" else "".join(text).replace(".", "!")
    if re.fullmatch(r"[-+\d.eE]*" if decimal == "point" else r"[-+\d,eE]*", joined):
        try:
            plain = pd.Series([float(c.replace(",", ".") or "nan") for c in text], cells.index)
            if not plain.abs().eq(math.inf).any():
                return plain
        except ValueError:
            pass
    numbers = cells.map({cell: parse_number(cell, decimal) for cell in cells.unique()}).astype(
        float
    )
    unread = cells[numbers.isna()]
    wrong = unread[~is_missing(unread)]
    is_percent = cells[numbers.notna() & (numbers != 0)].str.endswith("%")
    if is_percent.nunique() > 1:
        line = (is_percent != is_percent.mode().iloc[0]).idxmax()
        raise InputError(
            f"line {line}, column {cells.name!r}: some cells have a % sign and some do not; "
            "write them all one way"
        )
    if len(wrong):
        raise InputError(
            f"line {wrong.index[0]}, column {cells.name!r}: {wrong.iloc[0]!r} is not a number with "
            f"a decimal {decimal}; correct or empty the cell, or train with the column named in "
            "--categorical or --drop"
        )
    return numbers


def infer_decimal(
    frames: Iterable[pd.DataFrame], path: Path, may_be_comma: bool, known: Decimal
) -> Decimal:
    """The mark that the cells prove, or else the `known` one. 1,234 is never guessed at.

    Nor is 1.234, if the mark `may_be_comma`. "auto" means that nothing shows the mark.
    """
    doubt = None
    for frame in frames:
        votes: dict[Decimal, int] = {"point": 0, "comma": 0}
        for name, cells in frame.items():
            for line, cell in cells[cells.str.contains("[.,]")].drop_duplicates().items():
                point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
                if math.isnan(point) != math.isnan(comma):
                    votes["comma" if math.isnan(point) else "point"] += 1
                elif not math.isnan(point) and ("," in cell or may_be_comma):
                    doubt = doubt or f"line {line}, column {name!r}: {cell!r}"
                if max(votes.values()) >= 50:
                    break
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
    if doubt and known == "auto":
        raise InputError(
            f"{path}, {doubt} could have a decimal mark or a thousands separator; "
            "pass --decimal point or --decimal comma"
        )
    return known
