"""The options that describe the network."""

import itertools
from typing import Annotated, Literal

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from bayesnn.layers.estimators import Estimator
from bayesnn.limits import MAX_LAYERS, MAX_WIDTH
from bayesnn.records import Names, OneOrMany, Options, option

_Size = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Sizes = Annotated[list[_Size], Field(max_length=MAX_LAYERS), OneOrMany]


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
