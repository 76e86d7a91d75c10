"""Reading a target's cells as the names of classes."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from bayesnn.data.tables.cells import (
    MISSING_TEXT,
    Decimal,
    cell_text,
    is_missing,
    is_numeric_column,
    name_key,
)
from bayesnn.data.tables.spellings import case_sensitive, category_key, spaced

log = logging.getLogger(__name__)

_RARE = 0.1
_ANSWERS = {"yes", "no", "y", "n", "true", "false"}


def class_names(cells: pd.Series, decimal: Decimal, missing: Sequence[str]) -> pd.Series:
    """Each row's class in its usual spelling, or "" for a gap. Whole numbers lose their .0."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    names = list(map(cell_text, distinct))
    if is_numeric_column(cells):
        names = [
            "" if gap else n
            for n, gap in zip(
                names, is_missing(pd.Series(distinct, dtype=cells.dtype)), strict=True
            )
        ]
        keys = [
            name and category_key(cell, decimal) for name, cell in zip(names, distinct, strict=True)
        ]
        are_whole = all(key.removeprefix("-").isdigit() for key in keys if key)
        is_padded = any(name[:1] == "0" and name[1:2].isdigit() for name in names)
        names = keys if cells.dtype == float or (are_whole and not is_padded) else names
    else:
        counts = Counter[str]()
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            counts[name] += count
        usual = usual_spellings({n: count for n, count in counts.items() if not _is_gap(n, counts)})
        names = [usual.get(name, "") for name in names]
        if "NA" in names and "NA" not in missing:
            log.warning("'NA' is read as a class; if it stands for a gap, pass --missing NA.")
    names = ["" if name in missing else name for name in names]
    return pd.Series(np.array(names, dtype=object)[codes], cells.index, dtype=object)


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """For each name, the commonest one that means the same."""
    spaced_counts = Counter[str]()
    for name, count in counts.items():
        spaced_counts[spaced(name)] += count
    verbatim, commonest, usual = case_sensitive(spaced_counts), dict[str, str](), {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        key = spaced(name) if spaced(name) in verbatim else name_key(name)
        usual[name] = commonest.setdefault(key, name)
    if merged := [f"{name!r} as {same!r}" for name, same in usual.items() if name != same]:
        log.warning("Reading the class %s.", ", ".join(merged[:10]))
    return usual


def class_labels(names: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's class number, and the classes in order."""
    counts = names.value_counts()
    order = sorted(counts.index)
    if pd.to_numeric(pd.Series(order), errors="coerce").notna().all():
        order.sort(key=float)
    shown = ", ".join(f"{name!r} ({counts[name]:,})" for name in order[:12])
    log.info("Classes: %s%s.", shown, ", ..." if len(order) > 12 else "")
    return pd.Index(order).get_indexer(names), order


def _is_gap(name: str, counts: Counter[str]) -> bool:
    """A marker such as N/A is a gap where it is rare. NA may be North America, or sodium."""
    if name.casefold() not in MISSING_TEXT:
        return False
    if not name or counts[name] >= _RARE * counts.total():
        return not name
    others = {other.casefold() for other in counts} - MISSING_TEXT
    is_among_codes = all(len(other) <= 4 for other in others)
    return (
        name.casefold() != "na" or others <= _ANSWERS or (counts[name] < 2 and not is_among_codes)
    )
