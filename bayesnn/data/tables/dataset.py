"""A table for training: reading it, fitting its columns, and encoding its rows."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bayesnn.data import arrays
from bayesnn.data.options import DEFAULT_RULES, DataOptions, SplitRules, rules_of
from bayesnn.data.schema import Schema
from bayesnn.data.tables.cells import Decimal, is_numeric_column
from bayesnn.data.tables.columns import fit_column, refuse_totals, usable_columns
from bayesnn.data.tables.features import FEWEST_ROWS_STORED, Column
from bayesnn.data.tables.frames import as_cells
from bayesnn.data.tables.gap_codes import refuse_gap_codes
from bayesnn.data.tables.identifiers import are_years, is_named_id, may_identify, why_useless
from bayesnn.data.tables.parsing import Parsed, as_categories, comparable, parse_column
from bayesnn.data.tables.problems import Problems
from bayesnn.data.tables.reading import TableFile, TableForm, report
from bayesnn.data.tables.target_copies import target_copies
from bayesnn.data.targets import Targets, read_targets
from bayesnn.errors import InputError
from bayesnn.limits import require_size

MAX_TABLE_BYTES = 512 * 2**20
_ROWS_TRIED = 3000


@dataclasses.dataclass
class Table:
    """The rows that have a target, indexed by line.

    Attributes:
        features: the columns that may become inputs, as floats, dates, durations or categories.
        config: the user's options, with each column named as the table spells it.
        by: the column that `split_by` names, parsed in the same way.
        column_forms: how each feature was written.
        cells: the features before parsing, if only some rows may decide what they hold.
    """

    features: pd.DataFrame
    targets: Targets
    decimal: Decimal
    config: DataOptions
    by: pd.Series | None = None
    form: TableForm | None = None
    num_columns: int = 0
    column_forms: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)
    cells: pd.DataFrame | None = None
    rules: SplitRules = DEFAULT_RULES

    @classmethod
    def of(
        cls,
        features: pd.DataFrame,
        targets: pd.DataFrame,
        decimal: Decimal,
        config: DataOptions,
        by: pd.Series | None = None,
        rules: SplitRules | None = None,
    ) -> "Table":
        """Parse frames of any dtypes. One error names every column that is wrong."""
        rules = rules or rules_of(config)
        problems, read, kept = Problems(), None, np.ones(len(features), dtype=bool)
        with problems.collect():
            read = read_targets(targets, decimal, config, rules.min_rows)
            kept = read.kept
        cells, notes = features if kept.all() else features[kept], Counter[str]()
        whole = cells if by is None or by.name in cells else cells.join(by)
        parsed = _parse(whole, decimal, config, problems, notes)
        frame = pd.DataFrame({n: c.values for n, c in parsed.items() if n in cells}, cells.index)
        if by is not None:
            by = parsed[by.name].values if by.name in parsed else None
        # The user has vouched for these, or they name the groups.
        trusted = [*config.keep, None if by is None else by.name]
        for name, values in frame.select_dtypes([float, "datetime"]).items():
            if name not in trusted:
                with problems.collect():
                    refuse_gap_codes(values)
        if read is not None:
            problems += _copies(frame, read, decimal, trusted)
        problems.raise_any()
        assert read is not None
        report(notes)
        forms = {name: column.form for name, column in parsed.items()}
        if not rules.encoding_fraction:
            raise InputError("a table's encoding needs rows of its own; raise prior_fraction")
        unparsed = cells if rules.encoding_fraction < 1 else None
        return cls(
            frame, read, decimal, config, by, column_forms=forms, cells=unparsed, rules=rules
        )

    def values(self) -> pd.DataFrame:
        """The features to compare rows by: floats, or pandas' categories. A gap is NaN."""
        return _comparable(self.features, self.decimal)

    def split_keys(self) -> tuple[pd.Series, bool]:
        """Each row's value of `by`, or NaN, and whether those are times."""
        assert self.by is not None
        keys = comparable(self.by, self.decimal)
        if self.by.dtype.kind == "M" or self.by.name in self.config.numeric or _holds_years(keys):
            return keys, True
        return comparable(as_categories(self.by), self.decimal).astype(object), False

    def fit_schema(self, rows: np.ndarray, ids: list[str]) -> Schema:
        """Fit the columns on the rows at these positions. It leaves the targets to the caller.

        `ids` are columns that hold a repeating ID, which is a category even if it is a number.
        """
        seen = self if self.cells is None else self._of_rows(rows)
        rows = rows if self.cells is None else np.arange(len(rows))
        fitted: dict[Any, Column | str] = {}
        for name, values in seen.features.items():
            is_code = name in ids and values.dtype == float
            training = as_categories(values.iloc[rows]) if is_code else values.iloc[rows]
            fitted[name] = fit_column(training, seen.column_forms[name], self.decimal)
        usable = [name for name, column in fitted.items() if not isinstance(column, str)]
        features = usable_columns(fitted | self._identifiers(usable, seen, rows, ids))
        return Schema(
            kind="table",
            task=self.targets.task,
            input_shape=[sum(column.width for column in features)],
            features=features,
            decimal=self.decimal,
            num_columns=self.num_columns,
            form=self.form,
        )

    def encode(self, schema: Schema) -> Tensor:
        require_size(len(self.features), schema.input_shape[0])
        notes = Counter[str]()
        x = schema.encode(self.features if self.cells is None else self.cells, self.decimal, notes)
        report(notes)
        return x

    def _of_rows(self, rows: np.ndarray) -> "Table":
        """Parsed anew from these rows alone, as a certificate's prior must be."""
        assert self.cells is not None
        cells, problems = self.cells[self.features.columns].iloc[rows], Problems()
        parsed = _parse(cells, self.decimal, self.config, problems, Counter())
        problems.raise_any()
        return dataclasses.replace(
            self,
            features=pd.DataFrame({name: column.values for name, column in parsed.items()}),
            targets=self.targets._replace(values=self.targets.values.iloc[rows]),
            column_forms={name: column.form for name, column in parsed.items()},
        )

    def _identifiers(
        self, usable: list[Any], seen: "Table", rows: np.ndarray, ids: list[str]
    ) -> dict[Any, str]:
        """The reason to leave out each number that identifies its row."""
        chosen = *self.config.keep, *self.config.numeric, *ids
        numbers = seen.features[[n for n in usable if n not in chosen]].select_dtypes(float)
        reasons, problems = {}, Problems()
        if self.cells is not None:
            # Independent rows have no order, whatever the targets say.
            ordered = [name for name in numbers if _is_ordered(numbers[name])]
            reasons = dict.fromkeys(ordered, "it follows the rows' order (--keep keeps it)")
        suspects = [name for name in numbers if name not in reasons and may_identify(numbers[name])]
        others = [name for name in usable if name not in suspects and name not in reasons]
        if not suspects or len(usable) == 1:
            return reasons
        inputs = _comparable(seen.features[others].iloc[rows[:_ROWS_TRIED]], self.decimal)
        targets = seen.targets.comparable().iloc[rows]
        for name in suspects:
            with problems.collect():
                if reason := why_useless(numbers[name], targets, inputs):
                    reasons[name] = f"{reason} (--keep keeps it)"
        problems.raise_any()
        is_all = len(reasons) == len(usable) and self.cells is None
        return {} if is_all else reasons


def read_table(path: Path, config: DataOptions, rules: SplitRules) -> Table:
    file = TableFile(
        path, config.target, config.decimal, encoding=config.encoding, max_bytes=MAX_TABLE_BYTES
    )
    if not config.target:
        raise InputError(f"name the column to predict with --target: {', '.join(file.names[:30])}")
    targets = list(dict.fromkeys(map(file.find, config.target)))
    left_out = {*targets, *map(file.find, config.drop)}
    features = [file.find(name) for name in file.names if name not in left_out]
    keys = "categorical", "numeric", "keep"
    config = config.model_copy(update={k: list(map(file.find, getattr(config, k))) for k in keys})
    for name in columns_with_codes(config):
        file.find(name)
    chunks = list(map(_compact, file.chunks()) if file.is_text else file.chunks())
    frame = pd.concat(chunks) if chunks else pd.DataFrame(columns=file.names, dtype=object)
    del chunks
    refuse_totals(frame)
    written = [
        n for n in features + targets if n not in config.categorical and frame[n].dtype == object
    ]
    numeric = [
        n for n in written if is_numeric_column(frame[n] if file.is_text else as_cells(frame[n]))
    ]
    by = frame[file.find(config.split_by)] if config.split_by else None
    table = Table.of(frame[features], frame[targets], file.decimal(numeric), config, by, rules)
    return dataclasses.replace(table, form=file.form)


def table_of_array(
    path: Path, x: np.ndarray, targets: pd.DataFrame, config: DataOptions, rules: SplitRules
) -> Table:
    features = arrays.array_to_frame(x, "x")
    named = [*config.drop, *config.categorical, *config.numeric, *config.keep, config.split_by]
    named += columns_with_codes(config)
    arrays.require_columns(path, features, set(filter(None, named)) - set(targets))
    by = features[config.split_by] if config.split_by else None
    table = Table.of(features.drop(columns=config.drop), targets, "point", config, by, rules)
    return dataclasses.replace(table, num_columns=features.shape[1])


def columns_with_codes(config: DataOptions) -> list[str]:
    """The columns that `missing` names."""
    return [name for entry in config.missing if (name := entry.rpartition("=")[0])]


def _parse(
    cells: pd.DataFrame,
    decimal: Decimal,
    config: DataOptions,
    problems: Problems,
    notes: Counter[str],
) -> dict[Any, Parsed]:
    parsed = {}
    for name, column in cells.items():
        with problems.collect():
            parsed[name] = parse_column(as_cells(column), decimal, config, notes)
    return parsed


def _comparable(features: pd.DataFrame, decimal: Decimal) -> pd.DataFrame:
    columns = {name: comparable(values, decimal) for name, values in features.items()}
    return pd.DataFrame(columns, features.index)


def _copies(
    frame: pd.DataFrame, targets: Targets, decimal: Decimal, trusted: list[Any]
) -> list[str]:
    rows = np.sort(np.random.RandomState(0).permutation(len(frame))[:_ROWS_TRIED])
    inputs = _comparable(frame.iloc[rows], decimal)
    sample = targets.comparable().iloc[rows]
    # Copies of a row are no further evidence.
    is_first = ~pd.concat([inputs, sample], axis=1, ignore_index=True).duplicated().to_numpy()
    counters = [name for name in frame if may_identify(frame[name])]  # These have their own test.
    ids = [name for name in counters if is_named_id(frame[name])]
    usable = [name for name, values in inputs.items() if _varies(values) and name not in ids]
    times = [name for name in usable if frame[name].dtype.kind == "M"]
    return list(
        target_copies(inputs[usable][is_first], sample[is_first], times, trusted + counters)
    )


def _varies(values: pd.Series) -> bool:
    counts = values.value_counts(dropna=False)
    return (counts > 0).sum() > 1 and (values.dtype == float or counts.max() >= FEWEST_ROWS_STORED)


def _is_ordered(values: pd.Series) -> bool:
    steps = values.sort_index().diff().iloc[1:]
    return bool((steps > 0).all() or (steps < 0).all())


def _compact(cells: pd.DataFrame) -> pd.DataFrame:
    """The same cells, with one string object for all that are equal."""
    codes, texts = pd.factorize(cells.to_numpy().ravel())
    return pd.DataFrame(texts[codes].reshape(cells.shape), cells.index, cells.columns, object)


def _holds_years(values: pd.Series) -> bool:
    """IDs may lie in the range of years too, so the name must agree."""
    is_named = any(word in str(values.name).casefold() for word in ("year", "yr"))
    return is_named and values.dtype == float and are_years(values)
