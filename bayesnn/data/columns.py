"""Deciding what each column of a table is, and saying so."""

import logging
import re

import numpy as np
import pandas as pd

from bayesnn.data.cells import (
    MISSING_TEXT,
    Decimal,
    holds_codes,
    is_missing,
    is_numeric_column,
    looks_numeric,
    to_numbers,
)
from bayesnn.data.dates import (
    YEARS,
    AmbiguousDatesError,
    DateOrder,
    in_days,
    infer_order,
    is_date_column,
    require_clear_years,
    to_dates,
)
from bayesnn.data.features import (
    MAX_CATEGORIES,
    CategoryColumn,
    Column,
    Cycle,
    DateColumn,
    NumericColumn,
    Seen,
    category_keys,
)
from bayesnn.data.schema import Task
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

MAX_INFERRED_CLASSES = 10
_RARE = 0.1
_CONSTANT = "constant in the training rows"
# A cycle is learnt from dates that are closer than its period, and span nearly a whole one.
_CYCLE_DAYS: dict[Cycle, float] = {"day": 1, "week": 7, "year": 365}
_CYCLE_NAMES = {"day": "time of day", "week": "weekday", "year": "season"}
_TOTAL = re.compile(r"(grand )?(totals?|sum|average):?", re.IGNORECASE)
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|index|idx)$|^id[\W_]|^unnamed|^column 1$)|[a-z]I[dD]$"
)


def fit_features(
    frame: pd.DataFrame,
    train_rows: np.ndarray,
    decimal: Decimal,
    categorical: list[str],
    numeric: list[str],
    date_order: DateOrder = "auto",
) -> list[Column]:
    """A column for each of the frame's that is of use. The others are named in a warning."""
    features: list[Column] = []
    left_out: dict[str, list[str]] = {}
    for name, cells in frame.items():
        fitted: Column | str
        is_free = name not in numeric and name not in categorical
        if is_free and is_date_column(cells):
            fitted = _fit_dates(cells, train_rows, date_order)
        elif name in numeric or (is_free and is_numeric_column(cells) and not holds_codes(cells)):
            may_be_id = name not in numeric and frame.shape[1] > 1
            fitted = _fit_numbers(str(name), to_numbers(cells, decimal), train_rows, may_be_id)
        else:
            fitted = _fit_categories(cells.iloc[train_rows], decimal, is_forced=name in categorical)
        if isinstance(fitted, str):
            left_out.setdefault(fitted, []).append(repr(name))
        else:
            features.append(fitted)
    for reason, names in left_out.items():
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        log.warning("Left out %s%s: %s.", ", ".join(names[:20]), more, reason)
    if not features:
        reasons = "".join(f"{', '.join(own[:3])}: {why}; " for why, own in left_out.items())
        raise InputError(
            f"no usable column is left beside the target; {reasons}add inputs that vary"
        )
    return features


def without_row_order(frame: pd.DataFrame, decimal: Decimal, kept: list[str]) -> pd.DataFrame:
    """Without the columns that only ever rise or fall, which independent rows would not have."""

    def is_ordered(cells: pd.Series) -> bool:
        steps = to_numbers(cells, decimal).diff().iloc[1:]
        return bool((steps > 0).all() or (steps < 0).all())

    free = [name for name in frame if name not in kept and is_numeric_column(frame[name])]
    if ordered := [name for name in free if is_ordered(frame[name])]:
        names = ", ".join(map(repr, ordered))
        log.warning("Left out %s: it follows the rows' order (--numeric keeps it).", names)
    return frame.drop(columns=ordered)


def fit_scale(name: str, values: pd.Series) -> NumericColumn:
    std = float(values.std(ddof=0))
    scale = {"mean": values.mean(), "std": std or 1, "seen": Seen.of(values)}
    return NumericColumn(name=name, flags_gaps=values.hasnans, **scale)


def are_years(values: pd.Series) -> bool:
    filled = values.dropna()
    return bool((filled % 1 == 0).all() and filled.between(*YEARS).all())


def infer_task(targets: pd.DataFrame, decimal: Decimal) -> Task:
    cells = targets.iloc[:, 0]
    task: Task = "regression"
    if targets.shape[1] > 1:
        reason = "there are several targets"
    elif not is_numeric_column(cells):
        task, reason = "classification", f"{cells.name!r} holds text"
    else:
        values = to_numbers(cells, decimal).dropna()
        reason = f"{cells.name!r} holds {values.nunique():,} different numbers"
        if (values % 1 == 0).all() and values.nunique() <= MAX_INFERRED_CLASSES:
            task, reason = "classification", f"{reason}, all whole"
    log.info("Task: %s, because %s. --task overrides this.", task, reason)
    return task


def class_names(cells: pd.Series, decimal: Decimal) -> pd.Series:
    """Each row's class as the user wrote it, or "" for a gap. Whole numbers lose their .0."""
    if cells.dtype != object:
        return category_keys(cells, decimal)
    if is_numeric_column(cells):
        names = cells.mask(is_missing(cells), "")
        keys = category_keys(names, decimal)
        return (
            keys
            if keys.str.fullmatch(r"(-?\d+)?").all() and not names.str.match(r"0\d").any()
            else names
        )
    # NA is a gap where it is rare, and North America where it is not.
    shares = cells.value_counts(normalize=True)
    gaps = [c for c, share in shares.items() if c.casefold() in MISSING_TEXT and share < _RARE]
    names = cells.mask(cells.isin(gaps), "")
    alike = pd.Series(names.unique()).groupby(
        category_keys(pd.Series(names.unique(), dtype=object), decimal)
    )
    for _, group in alike:
        if len(spellings := [name for name in group if name]) > 1:
            log.warning(
                "%s are read as different classes; if they are one, spell it one way.", spellings
            )
    return names


def class_labels(names: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's class number, and the classes in order."""
    counts = names.value_counts()
    order = sorted(counts.index)
    if pd.to_numeric(pd.Series(order), errors="coerce").notna().all():
        order.sort(key=float)
    shown = ", ".join(f"{name!r} ({counts[name]:,})" for name in order[:12])
    log.info("Classes: %s%s.", shown, ", ..." if len(order) > 12 else "")
    return pd.Index(order).get_indexer(names), order


def refuse_totals(frame: pd.DataFrame) -> None:
    for name, cell in frame.iloc[-1].items() if len(frame) else ():
        if _TOTAL.fullmatch(cell) and (frame[[name]] == cell).to_numpy().sum() == 1:
            raise InputError(
                f"line {frame.index[-1]} holds totals ({cell!r}), not an example; delete it"
            )


def _fit_numbers(
    name: str, values: pd.Series, train_rows: np.ndarray, may_be_id: bool
) -> NumericColumn | str:
    training = values.iloc[train_rows]
    if training.nunique(dropna=False) < 2:
        return _CONSTANT
    if may_be_id and (values.dropna() % 1 == 0).all() and values.nunique() > 0.9 * len(values):
        is_counter = (values.diff().iloc[1:] == 1).all() and not are_years(values)
        if _ID_NAME.search(name) or is_counter:
            return "it identifies the row (--numeric keeps it)"
        if values.is_monotonic_increasing and not are_years(values):
            log.warning("Column %r rises with every row; if it is an ID, use --drop.", name)
    return fit_scale(name, training)


def _fit_dates(cells: pd.Series, train_rows: np.ndarray, order: DateOrder) -> DateColumn | str:
    try:
        require_clear_years(cells, is_order_given=order != "auto")
        order = infer_order([cells]) if order == "auto" else order
        dates = to_dates(cells, order)
    except AmbiguousDatesError as error:
        return str(error)
    days = in_days(dates.iloc[train_rows])
    distinct = np.unique(days.dropna())
    if len(distinct) < 2:
        return _CONSTANT
    step, span = np.quantile(np.diff(distinct), 0.25), distinct[-1] - distinct[0]
    cycles = [c for c, length in _CYCLE_DAYS.items() if step < 0.9 * length <= span]
    parts = ", ".join(["trend", *(_CYCLE_NAMES[cycle] for cycle in cycles)])
    first = "" if order == "auto" else f", with the {order} first"
    period = f"from {dates.min():%Y-%m-%d} to {dates.max():%Y-%m-%d}"
    log.info("Column %r holds dates %s%s; using their %s.", cells.name, period, first, parts)
    name = str(cells.name)
    return DateColumn(name=name, days=fit_scale(name, days), cycles=cycles, order=order)


def _fit_categories(cells: pd.Series, decimal: Decimal, is_forced: bool) -> CategoryColumn | str:
    keys = category_keys(cells, decimal)
    counts = keys.value_counts()
    if len(counts) < 2:
        return "empty in the training rows" if "" in counts else _CONSTANT
    filled = len(cells) - counts.get("", 0)
    if not is_forced and len(counts) > max(filled / 2, 10):
        return "text that seldom repeats, such as an ID, a code or a comment"
    kept = sorted(
        counts.sort_index().sort_values(ascending=False, kind="stable").index[:MAX_CATEGORIES]
    )
    numbers = 0 if is_forced else sum(map(looks_numeric, cells[~is_missing(cells)]))
    log.info(
        "Column %r is categorical, with %d categories%s.",
        cells.name,
        len(kept),
        f"; that includes {numbers:,} cell(s) that look like numbers" if numbers else "",
    )
    spellings = cells[keys != ""].groupby(keys[keys != ""].to_numpy()).unique()
    if merged := [" = ".join(map(repr, own[:3])) for own in spellings if len(own) > 1]:
        log.warning("In %r, these are read as one category: %s.", cells.name, "; ".join(merged[:5]))
    if lone := [key for key in kept if counts[key] == 1 and key]:
        log.warning(
            "In %r, %s occur(s) once; look for a typo.", cells.name, ", ".join(map(repr, lone[:5]))
        )
    return CategoryColumn(name=str(cells.name), categories=kept)
