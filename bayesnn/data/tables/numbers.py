"""Parsing numbers as people write them: with either decimal mark, a currency, a % or a unit."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bayesnn.data.options import Decimal
from bayesnn.data.tables.cells import DASHES, PADDED_DASH, cell_text, filled_sample, unreadable
from bayesnn.errors import InputError

_TO_ASCII = str.maketrans("−－＋．，０１２３４５６７８９", "--+.,0123456789")
_CURRENCY = r"(?:(?:US|[ACR])?\$|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF|kr|zł)"
_AFFIXES = re.compile(rf"^(?:{_CURRENCY}|')\s*|(?<=^[-+])\s*{_CURRENCY}?\s*|\s*(?:{_CURRENCY}|%)$")
_ACCOUNTING_ZERO = re.compile(rf"{_CURRENCY}\s*[-–—]|[-–—]\s*{_CURRENCY}")
_ACCOUNTING_LOSS = re.compile(rf"(?:{_CURRENCY}\s*)?\(([^()]+)\)(?:\s*{_CURRENCY})?")
_WORD = re.compile(rf"(?!{_CURRENCY})[A-Za-z]")
_QUANTITY = re.compile(r"\W*[\d.,]+\D*")  # Such as <3, or 12 kg.
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*(?P<unit>[^\d\s.,][^\d]{0,11})")
_MEASUREMENT = re.compile(r"\W{0,2}\d[\d,.]*[.,]\d+\s*(?P<unit>[^\W\d]{1,3})")
_MAX_LABELS = 12  # Up to this many values such as "8 GB" are categories, not amounts.


def _number_pattern(mark: str, separators: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{separators}\s'’]\d{{3}})+"
    digits = rf"(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[-+]?(?:{digits})(?:[eE][-+]?\d+)?")


_PATTERNS: dict[Decimal, re.Pattern[str]] = {
    "point": _number_pattern(".", ","),
    "comma": _number_pattern(",", "."),
}


def parse_number(cell: str | float, decimal: Decimal) -> float:
    """The cell's value, or NaN if it is not a number."""
    if not isinstance(cell, str):
        return float(cell)
    if _WORD.match(cell):
        return math.nan
    text = cell.translate(_TO_ASCII)
    if _ACCOUNTING_ZERO.fullmatch(text):
        return 0.0
    if loss := _ACCOUNTING_LOSS.fullmatch(text):
        text = "-" + loss[1]
    elif text.endswith("-"):  # Ledgers put the minus sign last.
        text = "-" + text[:-1]
    text = re.sub(r"(?<=^-)\s+", "", _AFFIXES.sub("", text))
    if not _PATTERNS[decimal].fullmatch(text):
        return math.nan
    if decimal == "comma":
        text = text.replace(".", "").replace(",", ".")
    value = float(re.sub(r"[,\s'’]", "", text)) / (100 if cell.endswith("%") else 1)
    return value if math.isfinite(value) else math.nan


def looks_numeric(cell: str | float) -> bool:
    return not (math.isnan(parse_number(cell, "point")) and math.isnan(parse_number(cell, "comma")))


def is_numeric_column(cells: pd.Series) -> bool:
    """Whether most cells are numbers. If so, the others are mistakes and not categories."""
    if cells.dtype != object:
        return cells.dtype == float
    sample = filled_sample(cells)
    return 2 * sum(map(looks_numeric, sample)) > len(sample)


def holds_long_integers(cells: pd.Series) -> bool:
    """Whether the cells have more digits than any measurement, or than a float can tell apart."""
    sample = filled_sample(cells, 50)
    is_long = [re.fullmatch(r"-?\d{16,}", cell_text(cell)) is not None for cell in sample]
    return 2 * sum(is_long) > len(is_long)


def holds_numbers(cells: pd.Series, missing: Sequence[str] = ()) -> bool:
    """Whether the cells are amounts, and not text or codes such as ticket numbers."""
    if missing and cells.dtype == object:
        cells = cells[~cells.isin(missing)]
    if not is_numeric_column(cells) or _holds_codes(cells):
        return False
    return not (holds_long_integers(cells) and 2 * cells.nunique() <= len(cells))


def shared_unit(cells: pd.Series) -> str:
    """The unit, such as kg, that follows the number in every cell; or "" if there is none."""
    sample = filled_sample(cells) if cells.dtype == object else []
    matches = [_WITH_UNIT.fullmatch(cell_text(cell)) for cell in sample]
    units = {match and match["unit"] for match in matches}
    return (units.pop() or "") if len(units) == 1 and len(set(sample)) > _MAX_LABELS else ""


def mixed_units(cells: pd.Series) -> list[str]:
    """The units, such as kg and lb, if the column holds measurements in more than one."""
    if cells.dtype != object:
        return []
    matches = [_MEASUREMENT.fullmatch(str(cell)) for cell in filled_sample(cells).unique()]
    units = sorted({match["unit"] for match in matches if match})
    are_measurements = len(matches) > 2 * _MAX_LABELS and np.mean([*map(bool, matches)]) > 0.8
    return units if are_measurements and 1 < len(units) <= 4 else []


def without_unit(cells: pd.Series, unit: str) -> pd.Series:
    if not unit or cells.dtype != object:
        return cells
    bare = cells.map(
        lambda cell: cell.removesuffix(unit).rstrip() if isinstance(cell, str) else cell
    )
    return bare.astype(object)


def dash_means_zero(cells: pd.Series) -> bool:
    """Whether the column is in an accounting format that has no currency sign."""
    if cells.dtype != object:
        return False
    sample = filled_sample(cells)
    has_losses = any(cell_text(cell).startswith("(") for cell in sample)
    has_zeros = any(parse_number(cell, mark) == 0 for cell in sample for mark in _PATTERNS)
    return not has_zeros and (has_losses or bool((cells.to_numpy() == PADDED_DASH).any()))


def _holds_codes(cells: pd.Series) -> bool:
    """Whether the text among a column's numbers is too common and too varied to be mistakes."""
    if cells.dtype != object:
        return False
    sample = list(map(cell_text, filled_sample(cells)))
    codes = {cell for cell in sample if not looks_numeric(cell) and not _QUANTITY.fullmatch(cell)}
    has_fractions = any(looks_numeric(cell) and not cell.isdigit() for cell in sample)
    return len(codes) >= max(5, len(sample) / 20) and not has_fractions


def to_numbers(
    cells: pd.Series, decimal: Decimal, missing: Sequence[str] = (), dash_is_zero: bool = False
) -> pd.Series:
    """Parse to floats, with NaN for a gap or a `missing` code. Any other text is an error."""
    if cells.dtype != object:
        numbers = cells.astype(float)
    else:
        cells = cells.mask(cells.isin(missing), "") if missing else cells
        cells = cells.mask(cells.isin(DASHES), "0") if dash_is_zero else cells
        plain = _plain_numbers(cells, decimal)
        numbers = _formatted_numbers(cells, decimal) if plain is None else plain
    for code in (parse_number(text, "point") for text in missing):
        # A fraction may have been stored as a float32.
        numbers = numbers.mask(np.isclose(numbers, code, rtol=1e-7 if code % 1 else 0, atol=0))
    return numbers


def _plain_numbers(cells: pd.Series, decimal: Decimal) -> pd.Series | None:
    """The fast path, for digits with no separator, currency or unit. None if it cannot serve."""
    texts, pattern = cells.to_numpy(), r"[-+\d.eE]*" if decimal == "point" else r"[-+\d,eE]*"
    try:
        if not re.fullmatch(pattern, "".join(texts)):
            return None
        numbers = np.array([float(text.replace(",", ".") or "nan") for text in texts])
    except (TypeError, ValueError):
        return None
    return None if np.isinf(numbers).any() else pd.Series(numbers, cells.index, name=cells.name)


def _formatted_numbers(cells: pd.Series, decimal: Decimal) -> pd.Series:
    codes, distinct = pd.factorize(cells)
    parsed = np.array([parse_number(cell, decimal) for cell in distinct], dtype=float)
    numbers = pd.Series(parsed[codes], cells.index, name=cells.name)
    has_sign = np.array([isinstance(cell, str) and cell.endswith("%") for cell in distinct], bool)
    is_text = np.array([isinstance(cell, str) for cell in distinct], bool)
    is_percent = pd.Series(has_sign[codes], cells.index)[(is_text & (np.abs(parsed) > 0))[codes]]
    if is_percent.nunique() > 1:
        line = (is_percent != is_percent.mode().iloc[0]).idxmax()
        raise InputError(
            f"line {line}, column {cells.name!r}: some cells have a % sign and some do not; "
            "write them all one way"
        )
    if len(wrong := unreadable(cells, numbers.isna())):
        raise InputError(
            f"line {wrong.index[0]}, column {cells.name!r}: {wrong.iloc[0]!r} is not a number with "
            f"a decimal {decimal}; correct or empty the cell, or train with it named in --missing, "
            "or with the column named in --categorical or --drop"
        )
    return numbers


def infer_decimal(
    frames: Iterable[pd.DataFrame], path: Path, may_be_comma: bool, default: Decimal
) -> Decimal:
    """The decimal mark that unambiguous cells show, or else `default`.

    If there is neither, a cell such as 1,234 is an error. So is 1.234, if the mark `may_be_comma`.
    "auto" is returned if no cell depends on the mark.
    """
    ambiguous = None
    for frame in frames:
        votes: dict[Decimal, int] = {"point": 0, "comma": 0}
        for name, cells in frame.items():
            for line, cell in cells.drop_duplicates().items() if cells.dtype == object else ():
                if not isinstance(cell, str) or ("." not in cell and "," not in cell):
                    continue
                point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
                if math.isnan(point) != math.isnan(comma):
                    votes["comma" if math.isnan(point) else "point"] += 1
                elif not math.isnan(point) and ("," in cell or may_be_comma):
                    ambiguous = ambiguous or f"line {line}, column {name!r}: {cell!r}"
                if max(votes.values()) >= 50:
                    break
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
    if ambiguous and default == "auto":
        raise InputError(
            f"{path}, {ambiguous} could have a decimal mark or a thousands separator; "
            "pass --decimal point or --decimal comma"
        )
    return default
