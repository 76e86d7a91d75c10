"""A table for training: reading it, fitting its columns, and encoding its rows."""

import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from bayesnn.data import arrays
from bayesnn.data.cells import Decimal, as_cells, holds_codes, is_numeric_column, to_numbers
from bayesnn.data.columns import (
    are_years,
    fit_features,
    refuse_totals,
    without_row_order,
)
from bayesnn.data.dates import in_days, is_date_column, require_clear_years, to_dates
from bayesnn.data.features import category_keys
from bayesnn.data.schema import Schema
from bayesnn.data.tables import TableFile, TableForm, report
from bayesnn.errors import InputError
from bayesnn.pipeline.limits import require_size
from bayesnn.pipeline.options import DataOptions
from bayesnn.pipeline.targets import Targets, read_targets

MAX_TABLE_BYTES = 512 * 2**20


@dataclasses.dataclass
class Table:
    """The rows that have a target, indexed by line.

    Attributes:
        features: the cells of the columns that may become inputs.
        config: the user's options, with each column named as the table spells it.
        by: the cells of the column that `split_by` names.
    """

    features: pd.DataFrame
    targets: Targets
    decimal: Decimal
    config: DataOptions
    by: pd.Series | None = None
    form: TableForm | None = None
    num_columns: int = 0

    @classmethod
    def of(
        cls,
        features: pd.DataFrame,
        targets: pd.DataFrame,
        decimal: Decimal,
        config: DataOptions,
        by: pd.Series | None = None,
    ) -> "Table":
        found = read_targets(targets, decimal, config)
        by = None if by is None else by[found.kept]
        return cls(as_cells(features)[found.kept], found, decimal, config, by)

    def values(self) -> pd.DataFrame:
        """The features to compare rows by: floats, or pandas' categories. A gap is NaN."""
        return pd.DataFrame({name: self._values(cells) for name, cells in self.features.items()})

    def split_keys(self) -> tuple[pd.Series, bool]:
        """Each row's value of `by`, or NaN, and whether those are times."""
        cells, config = self.by, self.config
        assert cells is not None
        is_free = cells.name not in config.categorical
        if is_free and is_date_column(cells):
            require_clear_years(cells, is_order_given=config.date_order != "auto")
            return in_days(to_dates(cells, config.date_order)), True
        if cells.name in config.numeric or (is_free and _holds_years(cells, self.decimal)):
            return to_numbers(cells, self.decimal), True
        keys = category_keys(cells, self.decimal)
        return keys.mask(keys == ""), False

    def fit_schema(self, rows: np.ndarray, ids: list[str]) -> Schema:
        """Fit the columns on the rows at these positions. It leaves the targets to the caller.

        `ids` are columns that hold a repeating ID, which is a category even if it is a number.
        """
        config, seen = self.config, self.features
        if config.share_that_encodes < 1:
            seen = without_row_order(seen, self.decimal, config.numeric).iloc[rows]
            rows = np.arange(len(seen))
        categorical = [*config.categorical, *ids]
        features = fit_features(
            seen, rows, self.decimal, categorical, config.numeric, config.date_order
        )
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
        x = schema.encode(self.features, self.decimal, notes)
        report(notes)
        return x

    def _values(self, cells: pd.Series) -> pd.Series:
        is_free = cells.name not in self.config.categorical
        if is_free and pd.api.types.is_datetime64_any_dtype(cells):
            return in_days(to_dates(cells, "auto"))
        if is_free and is_numeric_column(cells) and not holds_codes(cells):
            return to_numbers(cells, self.decimal)
        keys = category_keys(cells, self.decimal)
        return keys.mask(keys == "").astype("category")


def read_table(path: Path, config: DataOptions) -> Table:
    file = TableFile(
        path, config.target, config.decimal, encoding=config.encoding, max_bytes=MAX_TABLE_BYTES
    )
    if not config.target:
        raise InputError(f"name the column to predict with --target: {', '.join(file.names[:30])}")
    targets = list(dict.fromkeys(map(file.find, config.target)))
    left_out = {*targets, *map(file.find, config.drop)}
    features = [file.find(name) for name in file.names if name not in left_out]
    forced = {key: list(map(file.find, getattr(config, key))) for key in ("categorical", "numeric")}
    config = config.model_copy(update=forced)
    frame = pd.concat(
        [pd.DataFrame(columns=file.names, dtype=object), *map(_compact, file.chunks())]
    )
    refuse_totals(frame)
    numeric = [
        n for n in features + targets if n not in config.categorical and is_numeric_column(frame[n])
    ]
    by = frame[file.find(config.split_by)] if config.split_by else None
    table = Table.of(frame[features], frame[targets], file.decimal(numeric), config, by)
    return dataclasses.replace(table, form=file.form)


def table_of_array(path: Path, x: np.ndarray, targets: pd.DataFrame, config: DataOptions) -> Table:
    features = arrays.array_to_frame(x, "x")
    named = *config.drop, *config.categorical, *config.numeric, config.split_by
    arrays.require_columns(path, features, filter(None, named))
    by = features[config.split_by] if config.split_by else None
    table = Table.of(features.drop(columns=config.drop), targets, "point", config, by)
    return dataclasses.replace(table, num_columns=features.shape[1])


def _compact(cells: pd.DataFrame) -> pd.DataFrame:
    """The same cells, with one string object for all that are equal."""
    codes, texts = pd.factorize(cells.to_numpy().ravel())
    return pd.DataFrame(texts[codes].reshape(cells.shape), cells.index, cells.columns, object)


def _holds_years(cells: pd.Series, decimal: Decimal) -> bool:
    """IDs may lie in the range of years too, so the name must agree."""
    is_named = any(word in str(cells.name).casefold() for word in ("year", "yr"))
    return is_named and is_numeric_column(cells) and are_years(to_numbers(cells, decimal))
