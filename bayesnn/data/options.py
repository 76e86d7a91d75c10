"""The options that describe the data. `--help` imports this, so it loads no numeric library."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import field_validator

from bayesnn.limits import MIN_ROWS
from bayesnn.records import Names, Options, option

Task = Literal["classification", "regression"]
Decimal = Literal["auto", "point", "comma"]
DateOrder = Literal["auto", "day", "month"]

NAMED_SETS = "mnist", "fashion-mnist", "kmnist", "mnist-sample"
DATA_DIR_HELP = "folder of the MNIST-like sets; by default $BAYESNN_DATA, or ~/.cache/bayesnn"


class ReadingOptions(Options):
    """How to read a table where its file is ambiguous. A run applies them to later files too."""

    decimal: Decimal = option("auto", "a table's decimal mark")
    date_order: DateOrder = option("auto", "what comes first in dates such as 01/02/2024")
    encoding: str | None = option(None, "a table's text encoding, such as cp1251 or shift-jis")
    time_zone: str | None = option(
        None, "the zone of a table's times that name none, such as UTC or Europe/Paris"
    )

    @field_validator("time_zone")
    @classmethod
    def _require_known_zone(cls, name: str | None) -> str | None:
        if name is None:
            return None
        import pandas as pd

        try:
            pd.Timestamp(0, tz=name)
        except (LookupError, OSError, ValueError):
            raise ValueError("should be a time zone, such as UTC or Europe/Paris") from None
        return name

    @field_validator("encoding")
    @classmethod
    def _require_known_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except LookupError:
            raise ValueError("should be a text encoding, such as utf-8 or cp1251") from None
        return name


class TableOptions(ReadingOptions):
    """The options that only a table has."""

    categorical: Names = option([], "columns to read as categories, whatever they hold")
    numeric: Names = option([], "columns to read as numbers, even if they look like IDs or dates")
    drop: Names = option([], "columns to leave out")
    keep: Names = option(
        [], "columns to use even if they look like an ID, copy the target or hold a code like -999"
    )
    missing: Names = option([], "codes for a missing value: -999, or COLUMN=-999 for one column")
    split_by: str | None = option(
        None,
        "hold out the latest rows by this column of dates or years, or else whole groups of it",
    )
    sample_weight: str | None = option(
        None, "a column that says how much each row counts; it is then no input", min_length=1
    )


class ImageOptions(Options):
    """The options that only images have."""

    backbone: str | None = option(
        None,
        "a frozen network that turns images into features: a hub's name such as "
        "timm/resnet18.a1_in1k, a folder, or wavelets",
        min_length=1,
    )
    image_size: int | None = option(None, "side that your images are resized to", gt=0, le=1024)


class DataOptions(ImageOptions, TableOptions):
    """Where the data is, what its columns are, and how much of it to hold out."""

    data: str | None = option(
        None,
        "mnist, fashion-mnist, kmnist, mnist-sample, or the path of a table (CSV, .xlsx or "
        ".parquet), an .npz or a folder of images by class; by default MNIST, or its packaged "
        "sample if MNIST is out of reach",
    )
    data_dir: str | None = option(None, DATA_DIR_HELP)
    target: Names = option([], "a table's target column, or several for regression")
    task: Literal["auto", "classification", "regression"] = option("auto", "what the target is")
    val_fraction: float = option(
        0.05, "share of the training data held out to validate; 0.15 for your own", ge=0, lt=1
    )
    test_fraction: float = option(0.15, "share of your own data held out to test", gt=0, lt=1)
    split_seed: int = option(0, "seed of those splits", ge=0, lt=2**32)

    @field_validator("data")
    @classmethod
    def _name_in_any_case(cls, data: str | None) -> str | None:
        if data and data.lower() in NAMED_SETS and not Path(data).exists():
            return data.lower()
        return data


@dataclass(frozen=True)
class SplitRules:
    """What the caller, and not the user, requires of the split.

    Attributes:
        stratify: whether the split may look at the labels, to keep the classes in proportion and
            to train on each. A certificate needs i.i.d. rows, so it sets this to False, and then
            gets no second split for known groups either.
        encoding_fraction: the leading share of a table's training rows that its encoding is fitted
            on. A certificate fits it on the prior's rows alone.
        find_groups: whether to search for copies and groups, and hold each out whole.
        min_rows: the fewest rows with a target that are accepted.
    """

    stratify: bool = True
    encoding_fraction: float = 1.0
    find_groups: bool = True
    min_rows: int = MIN_ROWS


DEFAULT_RULES = SplitRules()
