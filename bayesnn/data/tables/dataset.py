"""A table for training: reading it, checking its columns, and fitting their encoding."""

import dataclasses
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bayesnn.data import arrays
from bayesnn.data.messages import Problems, warn_of
from bayesnn.data.options import DEFAULT_RULES, DataOptions, Decimal, SplitRules
from bayesnn.data.tables.categories import as_categories
from bayesnn.data.tables.cells import as_cells
from bayesnn.data.tables.columns import MIN_ROWS_STORED, Column
from bayesnn.data.tables.fitting import (
    ColumnForm,
    Parsed,
    comparable,
    fit_column,
    fit_text,
    num_text_buckets,
    parse_column,
    usable_columns,
)
from bayesnn.data.tables.gap_codes import columns_with_codes, refuse_gap_codes
from bayesnn.data.tables.leaks import (
    are_years,
    as_outputs,
    is_named_row_id,
    may_be_row_id,
    reason_to_drop_row_id,
    target_copies,
    unexplained,
)
from bayesnn.data.tables.numbers import is_numeric_column
from bayesnn.data.tables.reading import TableFile, TableForm
from bayesnn.data.tables.targets import Targets, read_targets
from bayesnn.data.tables.text import follows_words, hashed_words, text_key
from bayesnn.data.tables.weights import parse_weights, relative_weights
from bayesnn.errors import InputError

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 512 * 2**20
_ROWS_TRIED = 3000  # The checks for leaks use a sample of this size.
_TEXTS_TRIED, _BUCKETS_TRIED = 20_000, 1024
_TOTAL = re.compile(r"(grand )?(totals?|sum|average):?", re.IGNORECASE)


@dataclasses.dataclass
class Table:
    """The parsed rows that have a target, indexed by line number.

    Attributes:
        features: the columns that may become inputs, as floats, dates, durations or categories.
            Free text is held as categories.
        options: the user's options, with each column named as the table spells it.
        column_forms: how each feature was written.
        cells: the features before parsing, if the encoding may see only some of the rows.
        by: the column that `split_by` names, parsed in the same way.
        form: how the file was read.
        num_columns: the width of the array that it came from, if it did.
    """

    features: pd.DataFrame
    targets: Targets
    decimal: Decimal
    options: DataOptions
    rules: SplitRules
    column_forms: dict[str, ColumnForm]
    cells: pd.DataFrame | None
    by: pd.Series | None
    form: TableForm | None = None
    num_columns: int = 0

    @classmethod
    def of(
        cls,
        features: pd.DataFrame,
        targets: pd.DataFrame,
        decimal: Decimal,
        options: DataOptions,
        by: pd.Series | None = None,
        rules: SplitRules = DEFAULT_RULES,
        weights: pd.Series | None = None,
    ) -> "Table":
        """Parse frames of any dtypes. One error names every column that is wrong.

        `weights` are floats. A row whose weight is 0 is left out before anything reads it.
        """
        if not rules.encoding_fraction:
            raise InputError("a table's encoding needs rows of its own; raise prior_fraction")
        if weights is not None and not (counts := weights != 0).all():
            log.info("Left out %d row(s) with a weight of 0.", (~counts).sum())
            features, targets, weights = features[counts], targets[counts], weights[counts]
        problems, parsed_targets, kept = Problems(), None, np.ones(len(features), dtype=bool)
        with problems.collect():
            parsed_targets = read_targets(targets, decimal, options, rules.min_rows)
            kept = parsed_targets.kept
            if weights is not None:
                parsed_targets = parsed_targets._replace(weights=relative_weights(weights[kept]))
        cells, notes = features if kept.all() else features[kept], Counter[str]()
        whole = cells if by is None or by.name in cells else cells.join(by)
        parsed = _parse(whole, decimal, options, problems, notes)
        frame = pd.DataFrame({n: c.values for n, c in parsed.items() if n in cells}, cells.index)
        if by is not None:
            by = parsed[by.name].values if by.name in parsed else None
        # The user has asked to keep these, or to split by them.
        trusted = options.keep if by is None else [*options.keep, by.name]
        for name, values in frame.select_dtypes([float, "datetime"]).items():
            if name not in trusted:
                with problems.collect():
                    refuse_gap_codes(values)
        forms = {name: column.form for name, column in parsed.items()}
        if parsed_targets is not None:
            problems += _target_copies(frame, parsed_targets, decimal, trusted, _texts(forms))
        problems.raise_any()
        assert parsed_targets is not None
        warn_of(notes)
        unparsed = cells if rules.encoding_fraction < 1 else None
        return cls(frame, parsed_targets, decimal, options, rules, forms, unparsed, by)

    @property
    def texts(self) -> list[str]:
        """The features that hold free text."""
        return [name for name in _texts(self.column_forms) if name in self.features]

    def comparable(self) -> pd.DataFrame:
        """The features in a form to compare rows by: floats or categoricals, with NaN."""
        return _comparable(self.features, self.decimal)

    def split_keys(self) -> tuple[pd.Series, bool]:
        """Each row's value of `by`, or NaN, and whether those are times."""
        assert self.by is not None
        keys = comparable(self.by, self.decimal)
        if self.by.dtype.kind == "M" or self.by.name in self.options.numeric or _holds_years(keys):
            return keys, True
        return comparable(as_categories(self.by), self.decimal).astype(object), False

    def without(self, column: str) -> "Table":
        features = self.features.drop(columns=column, errors="ignore")
        return dataclasses.replace(self, features=features)

    def fit_columns(self, rows: np.ndarray, ids: Sequence[str] = ()) -> list[Column]:
        """Fit the usable columns on the rows at these positions.

        `ids` are columns that hold a repeating ID, which is a category even if it is a number.
        """
        table = self
        if self.cells is not None:
            table, rows = self._parsed_again(rows), np.arange(len(rows))
        fitted: dict[str, Column | str] = {}
        num_buckets = num_text_buckets(len(self.features), len(texts := table.texts))
        for name, values in table.features.items():
            if name in texts:
                fitted[name] = fit_text(values.iloc[rows], num_buckets)
                continue
            is_code = name in ids and values.dtype == float
            training = as_categories(values.iloc[rows]) if is_code else values.iloc[rows]
            fitted[name] = fit_column(training, table.column_forms[name], self.decimal)
        usable = [name for name, column in fitted.items() if not isinstance(column, str)]
        fitted |= table._row_ids(usable, rows, ids)
        return usable_columns(fitted | table._useless_texts(fitted, rows))

    def _parsed_again(self, rows: np.ndarray) -> "Table":
        """Parse these rows alone, so that no other row can affect a certificate's prior."""
        assert self.cells is not None
        cells, problems = self.cells[self.features.columns].iloc[rows], Problems()
        parsed = _parse(cells, self.decimal, self.options, problems, Counter())
        problems.raise_any()
        return dataclasses.replace(
            self,
            features=pd.DataFrame({name: column.values for name, column in parsed.items()}),
            targets=self.targets._replace(values=self.targets.values.iloc[rows]),
            column_forms={name: column.form for name, column in parsed.items()},
        )

    def _useless_texts(self, fitted: dict[str, Column | str], rows: np.ndarray) -> dict[str, str]:
        """The text columns to drop, with the reason. Hundreds of useless inputs would do harm."""
        usable = [name for name, column in fitted.items() if not isinstance(column, str)]
        texts = [name for name in self.texts if name in usable and name not in self.options.keep]
        if not texts or len(usable) == 1:
            return {}
        rows = rows[:_TEXTS_TRIED]
        targets = self.targets.comparable().iloc[rows]
        others = self.features[[name for name in usable if name not in self.texts]]
        inputs = _comparable(others.iloc[rows[:_ROWS_TRIED]], self.decimal)
        # The residuals show what the other columns would hide, and the targets have more rows.
        outputs = [as_outputs(targets), unexplained(inputs, targets.iloc[:_ROWS_TRIED])]
        if not self.targets.classes:  # Ranks, or a few large targets would decide the test.
            outputs = [pd.DataFrame(y).rank().to_numpy() for y in outputs]
        reasons = {}
        for name in texts:
            keys = self.features[name].iloc[rows].astype(object).map(text_key)
            words = hashed_words(keys, _BUCKETS_TRIED)
            if not any(follows_words(y, words[: len(y)]) for y in outputs):
                reasons[name] = "its words say nothing of the target (--keep keeps it)"
        return {} if len(reasons) == len(usable) else reasons

    def _row_ids(self, usable: list[str], rows: np.ndarray, ids: Sequence[str]) -> dict[str, str]:
        """The numeric columns that only identify their row, each with the reason to drop it."""
        exempt = *self.options.keep, *self.options.numeric, *ids
        numbers = self.features[[n for n in usable if n not in exempt]].select_dtypes(float)
        reasons, problems = {}, Problems()
        if self.cells is not None:
            # A certificate assumes i.i.d. rows, so their order must not be an input.
            ordered = [name for name in numbers if _is_ordered(numbers[name])]
            reasons = dict.fromkeys(ordered, "it follows the rows' order (--keep keeps it)")
        suspects = [
            name for name in numbers if name not in reasons and may_be_row_id(numbers[name])
        ]
        others = [name for name in usable if name not in suspects and name not in reasons]
        if not suspects or len(usable) == 1:
            return reasons
        inputs = _comparable(self.features[others].iloc[rows[:_ROWS_TRIED]], self.decimal)
        targets = self.targets.comparable().iloc[rows]
        for name in suspects:
            with problems.collect():
                if reason := reason_to_drop_row_id(numbers[name], targets, inputs):
                    reasons[name] = f"{reason} (--keep keeps it)"
        problems.raise_any()
        is_all = len(reasons) == len(usable) and self.cells is None
        return {} if is_all else reasons


def read_table(path: Path, options: DataOptions, rules: SplitRules) -> Table:
    file = TableFile(
        path, options.target, options.decimal, encoding=options.encoding, max_bytes=MAX_TABLE_BYTES
    )
    if not options.target:
        raise InputError(f"name the column to predict with --target: {', '.join(file.names[:30])}")
    targets = list(dict.fromkeys(map(file.find, options.target)))
    weighing = [file.find(options.sample_weight)] if options.sample_weight else []
    left_out = {*targets, *weighing, *map(file.find, options.drop)}
    features = [file.find(name) for name in file.names if name not in left_out]
    keys = "categorical", "numeric", "keep"
    options = options.model_copy(
        update={k: list(map(file.find, getattr(options, k))) for k in keys}
    )
    for name in columns_with_codes(options):
        file.find(name)
    chunks = list(map(_compact, file.chunks()) if file.is_text else file.chunks())
    frame = pd.concat(chunks) if chunks else pd.DataFrame(columns=file.names, dtype=object)
    del chunks
    _refuse_totals(frame)
    numeric = [
        name
        for name in features + targets + weighing
        if (name in weighing or name not in options.categorical)
        and frame[name].dtype == object
        and is_numeric_column(frame[name] if file.is_text else as_cells(frame[name]))
    ]
    by = frame[file.find(options.split_by)] if options.split_by else None
    decimal = file.decimal(numeric)
    weights = _weights(frame[weighing[0]], targets, decimal, options) if weighing else None
    table = Table.of(frame[features], frame[targets], decimal, options, by, rules, weights)
    return dataclasses.replace(table, form=file.form)


def table_of_array(
    path: Path, x: np.ndarray, targets: pd.DataFrame, options: DataOptions, rules: SplitRules
) -> Table:
    features = arrays.array_to_frame(x, "x")
    named = [*options.drop, *options.categorical, *options.numeric, *options.keep, options.split_by]
    named += columns_with_codes(options)
    arrays.require_columns(path, features, set(filter(None, named)) - set(targets))
    weighing = [options.sample_weight] if options.sample_weight else []
    arrays.require_columns(path, features, weighing)
    by = features[options.split_by] if options.split_by else None
    weights = _weights(features[weighing[0]], [], "point", options) if weighing else None
    inputs = features.drop(columns=[*options.drop, *weighing])
    table = Table.of(inputs, targets, "point", options, by, rules, weights)
    return dataclasses.replace(table, num_columns=features.shape[1])


def _weights(
    cells: pd.Series, targets: list[str], decimal: Decimal, options: DataOptions
) -> pd.Series:
    if cells.name in targets:
        raise InputError(f"{cells.name!r} is the target; give --sample-weight another column")
    return parse_weights(cells, decimal, options)


def _texts(forms: dict[str, ColumnForm]) -> list[str]:
    return [name for name, form in forms.items() if form.get("is_text")]


def _parse(
    cells: pd.DataFrame,
    decimal: Decimal,
    options: DataOptions,
    problems: Problems,
    notes: Counter[str],
) -> dict[str, Parsed]:
    parsed = {}
    for name, column in cells.items():
        with problems.collect():
            parsed[name] = parse_column(as_cells(column), decimal, options, notes)
    return parsed


def _comparable(features: pd.DataFrame, decimal: Decimal) -> pd.DataFrame:
    columns = {name: comparable(values, decimal) for name, values in features.items()}
    return pd.DataFrame(columns, features.index)


def _target_copies(
    frame: pd.DataFrame, targets: Targets, decimal: Decimal, trusted: list[str], texts: list[str]
) -> list[str]:
    rows = np.sort(np.random.RandomState(0).permutation(len(frame))[:_ROWS_TRIED])
    inputs = _comparable(frame.iloc[rows], decimal)
    sample = targets.comparable().iloc[rows]
    # Duplicate rows add no evidence.
    is_first = ~pd.concat([inputs, sample], axis=1, ignore_index=True).duplicated().to_numpy()
    counters = [name for name in frame if may_be_row_id(frame[name])]  # `_row_ids` tests these.
    ids = [name for name in counters if is_named_row_id(frame[name])]
    usable = [n for n, values in inputs.items() if n in texts or (_varies(values) and n not in ids)]
    times = [name for name in usable if frame[name].dtype.kind == "M"]
    return list(
        target_copies(inputs[usable][is_first], sample[is_first], times, trusted + counters)
    )


def _varies(values: pd.Series) -> bool:
    counts = values.value_counts(dropna=False)
    return (counts > 0).sum() > 1 and (values.dtype == float or counts.max() >= MIN_ROWS_STORED)


def _is_ordered(values: pd.Series) -> bool:
    steps = values.sort_index().diff().iloc[1:]
    return bool((steps > 0).all() or (steps < 0).all())


def _refuse_totals(frame: pd.DataFrame) -> None:
    for name, cell in frame.iloc[-1].items() if len(frame) else ():
        is_total = isinstance(cell, str) and _TOTAL.fullmatch(cell)
        if is_total and (frame[[name]] == cell).to_numpy().sum() == 1:
            raise InputError(
                f"line {frame.index[-1]} holds totals ({cell!r}), not an example; delete it"
            )


def _compact(cells: pd.DataFrame) -> pd.DataFrame:
    """Share one string object among equal cells, to save memory."""
    codes, texts = pd.factorize(cells.to_numpy().ravel())
    return pd.DataFrame(texts[codes].reshape(cells.shape), cells.index, cells.columns, object)


def _holds_years(values: pd.Series) -> bool:
    """IDs may lie in the range of years too, so the column's name must also say so."""
    is_named = any(word in str(values.name).casefold() for word in ("year", "yr"))
    return is_named and values.dtype == float and are_years(values)
