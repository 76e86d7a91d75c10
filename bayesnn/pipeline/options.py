"""The options that describe the data and the network."""

import io
import itertools
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import pandas as pd
from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from bayesnn.data.cells import Decimal
from bayesnn.data.dates import DateOrder
from bayesnn.data.mnist import NAMES
from bayesnn.layers.estimators import Estimator
from bayesnn.pipeline.limits import MAX_LAYERS, MAX_WIDTH, MIN_ROWS
from bayesnn.training.options import Options, option

OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Names = Annotated[list[str], OneOrMany]
_Size = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Sizes = Annotated[list[_Size], Field(max_length=MAX_LAYERS), OneOrMany]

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


class ModelOptions(Options):
    model: str = option(
        "cnn", "cnn, mlp, linear, table, or your own factory as module:function or file.py:function"
    )
    channels: Sizes = option([16, 32, 32], "width of each of the CNN's convolutions")
    kernel_sizes: Sizes = option([5, 3, 3], "side of each convolution's kernel, or one for all")
    pool_sizes: Sizes = option(
        [2, 1, 2], "max-pooling after each convolution, or one for all; 1 is none"
    )
    norm: Literal["none", "batch", "group"] = option("none", "normalisation after each convolution")
    hidden: Sizes = option([128], "width of each hidden dense layer")
    exclude: Names = option([], "layers that stay plain, as names or a quoted pattern: 'conv*'")
    prior: Literal["gaussian", "mixture", "learned", "centered"] = option(
        "gaussian", "the prior; centered is a Gaussian around the initial weights"
    )
    prior_std: float = option(0.2, "the prior's std, or its first component's", gt=0)
    prior_std2: float = option(0.0025, "std of the mixture's second component", gt=0)
    prior_pi: float = option(0.5, "weight of the mixture's first component", gt=0, lt=1)
    init_std: float = option(0.01, "the posterior's initial std", gt=0)
    estimator: Estimator = option("local", "gradient estimator of the dense layers")
    conv_estimator: Estimator = option("weight", "gradient estimator of the convolutions")
    likelihood: Literal["gaussian", "student-t", "poisson", "negative-binomial"] = option(
        "gaussian", "of a numeric target: student-t suits outliers, and the last two counts"
    )
    noise: Literal["constant", "input", "auto"] = option(
        "constant", "what regression noise depends on; auto keeps the better by validation NLL"
    )

    @field_validator("likelihood", mode="before")
    @classmethod
    def _in_any_spelling(cls, name: object) -> object:
        spellings = {"studentt": "student-t", "negativebinomial": "negative-binomial"}
        letters = "".join(filter(str.isalpha, name.lower())) if isinstance(name, str) else None
        return spellings.get(letters, letters) if letters else name

    @property
    def has_counts(self) -> bool:
        return self.likelihood in ("poisson", "negative-binomial")

    @property
    def has_own_model(self) -> bool:
        return ":" in self.model

    @model_validator(mode="after")
    def _check_architecture(self) -> "ModelOptions":
        if self.model not in ("cnn", "mlp", "linear", "table") and not self.has_own_model:
            raise ValueError(
                f"model: should be cnn, mlp, linear, table or module:function, got {self.model!r}"
            )
        for name in "kernel_sizes", "pool_sizes":
            if name in self.model_fields_set and len(getattr(self, name)) not in (
                1,
                len(self.channels),
            ):
                raise ValueError(f"{name}: give one size, or {len(self.channels)} as in channels")
            if name not in self.model_fields_set:  # The default, cut or repeated to fit.
                sizes = itertools.cycle(getattr(self, name))
                self.__dict__[name] = list(itertools.islice(sizes, len(self.channels)))
        return self
