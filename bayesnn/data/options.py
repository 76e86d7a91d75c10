"""The options that describe the data."""

import io
from pathlib import Path
from typing import ClassVar, Literal

import pandas as pd
from pydantic import (
    field_validator,
)

from bayesnn.data.mnist import NAMES
from bayesnn.data.tables.cells import Decimal
from bayesnn.data.tables.dates import DateOrder
from bayesnn.limits import MIN_ROWS
from bayesnn.records import Names, Options, option

DATA_DIR_HELP = "folder of the MNIST-like sets; by default $BAYESNN_DATA, or ~/.cache/bayesnn"


class ReadingOptions(Options):
    """What a table's file may leave open. A run remembers each for later files."""

    decimal: Decimal = option("auto", "a table's decimal mark")
    date_order: DateOrder = option("auto", "what comes first in dates such as 01/02/2024")
    encoding: str | None = option(None, "a table's text encoding, such as cp1251 or shift-jis")
    time_zone: str | None = option(
        None, "the zone of a table's times that name none, such as UTC or Europe/Paris"
    )

    @field_validator("time_zone")
    @classmethod
    def _require_known_zone(cls, name: str | None) -> str | None:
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


class DataOptions(ReadingOptions):
    trains_on_every_class: ClassVar[bool] = True
    fewest_rows: ClassVar[int] = MIN_ROWS

    data: str | None = option(
        None,
        "mnist, fashion-mnist, kmnist, mnist-sample, or the path of a table (CSV, .xlsx or "
        ".parquet), an .npz or a folder of images by class; by default MNIST, or its packaged "
        "sample if MNIST is out of reach",
    )
    data_dir: str | None = option(None, DATA_DIR_HELP)
    target: Names = option([], "a table's target column, or several for regression")
    task: Literal["auto", "classification", "regression"] = option("auto", "what the target is")
    categorical: Names = option([], "columns to read as categories, whatever they hold")
    numeric: Names = option([], "columns to read as numbers, even if they look like IDs or dates")
    drop: Names = option([], "columns to leave out")
    keep: Names = option(
        [], "columns to use even if they look like an ID, copy the target or hold a gap's code"
    )
    missing: Names = option([], "codes that stand for a gap: -999, or COLUMN=-999 for one column")
    split_by: str | None = option(
        None,
        "hold out the latest rows by this column of dates or years, or else whole groups of it",
    )
    backbone: str | None = option(
        None,
        "a frozen network that turns images into features: a hub's name such as "
        "timm/resnet18.a1_in1k, a folder, or wavelets",
        min_length=1,
    )
    image_size: int | None = option(None, "side that your images are resized to", gt=0, le=1024)
    val_fraction: float = option(
        0.05, "share of the training data held out to validate; 0.15 for your own", ge=0, lt=1
    )
    test_fraction: float = option(0.15, "share of your own data held out to test", gt=0, lt=1)
    split_seed: int = option(0, "seed of those splits", ge=0, lt=2**32)

    @property
    def share_that_encodes(self) -> float:
        """The share of a table's training rows, from the first, that its encoding is fitted on."""
        return 1.0

    @field_validator("data")
    @classmethod
    def _name_in_any_case(cls, data: str | None) -> str | None:
        return data.lower() if data and data.lower() in NAMES and not Path(data).exists() else data
