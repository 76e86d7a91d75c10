"""The flags of each command, which are also the keys of its YAML. It loads no numeric library.

A config is flat, as the user writes it. `spec.py` makes the typed parts that fitting reads.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from bayesnn.data.options import DataOptions, ReadingOptions
from bayesnn.errors import MAX_SAMPLES
from bayesnn.limits import (
    MAX_BETAS,
    MAX_COUNT,
    MAX_DESIGNS,
    MAX_EPOCHS,
    MAX_LAYERS,
    MAX_MEMBERS,
    MAX_PASSES,
    MAX_WIDTH,
)
from bayesnn.pac_bayes.bounds import DELTA, DELTA_MC
from bayesnn.records import Names, OneOrMany, Options, option
from bayesnn.training.options import LR_HELP, TrainerOptions

_Config = TypeVar("_Config", bound="RunConfig")
_Size = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Sizes = Annotated[list[_Size], Field(max_length=MAX_LAYERS), OneOrMany]
LikelihoodName = Literal["gaussian", "student-t", "poisson", "negative-binomial", "zero-inflated"]
Estimator = Literal["weight", "local", "flipout"]

_DESIGN = re.compile(r"(sparse-)?(linear|smooth|binned):(\d*\.?\d+(?:e-?\d{1,2})?)")

INCLUDE_HELP = "layers that get a posterior, as names or a quoted '*'; by default the last"
_TRUST_HELP = "let a run import and call the model factory that it names"
_NUM_SAMPLES_HELP = "draws of the weights; giving it asks for draws"
_DATA_HELP = "the data that the run was trained on, if it has moved"
_BACKBONE_HELP = "the run's backbone, if it has moved"


def parsed_design(name: str) -> dict[str, Any]:
    """The fields of a `TableDesign` that a name such as sparse-binned:0.3 gives."""
    if not (parts := _DESIGN.fullmatch(name.strip().lower())):
        raise ValueError(
            f"{name!r} is no design; give linear, smooth or binned, with or without sparse- before "
            "it, and a beta, as in sparse-binned:0.3"
        )
    return {"is_sparse": bool(parts[1]), "kind": parts[2], "beta": float(parts[3])}


class ModelOptions(Options):
    """The network, how it is made Bayesian, and its likelihood."""

    model: str = option(
        "cnn",
        "cnn, mlp, linear, table (the default for a table), or your own factory as "
        "module:function or file.py:function",
    )
    channels: Sizes = option([16, 32, 32], "width of each of the CNN's convolutions")
    kernel_sizes: Sizes = option([5, 3, 3], "side of each convolution's kernel, or one for all")
    pool_sizes: Sizes = option(
        [2, 1, 2], "max-pooling after each convolution, or one for all; 1 is none"
    )
    norm: Literal["none", "batch", "group"] = option("none", "normalisation after each convolution")
    hidden: Sizes = option([128], "width of each hidden dense layer")
    designs: Annotated[list[str], Field(max_length=MAX_DESIGNS), OneOrMany] = option(
        [],
        "the kinds of network that the recipe for tables trains and mixes, each with its beta, "
        "such as smooth:0.1 sparse-binned:0.3; by default they follow the table's size",
    )
    exclude: Names = option([], "layers that stay plain, as names or a quoted pattern: 'conv*'")
    prior: Literal["gaussian", "mixture", "learned", "centered", "layerwise"] = option(
        "gaussian",
        "the prior; centered is a Gaussian around the initial weights, and layerwise, the default "
        "for your own model, follows each layer's weights",
    )
    prior_std: float = option(0.2, "the prior's std, or its first component's", gt=0)
    prior_std2: float = option(0.0025, "std of the mixture's second component", gt=0)
    prior_pi: float = option(0.5, "weight of the mixture's first component", gt=0, lt=1)
    init_std: float | None = option(
        0.01,
        "the posterior's initial std; null, the default for your own model, follows each layer",
        gt=0,
    )
    estimator: Estimator = option("local", "gradient estimator of the dense layers")
    conv_estimator: Estimator = option("weight", "gradient estimator of the convolutions")
    likelihood: LikelihoodName = option(
        "gaussian",
        "of a numeric target: student-t suits outliers, poisson and negative-binomial counts, and "
        "zero-inflated amounts; on a table, the target's values may override the default",
    )
    noise: Literal["constant", "input", "auto"] = option(
        "constant", "what regression noise depends on; auto keeps the better by validation NLL"
    )
    method: Literal["bayesian", "laplace", "plain", "dropout", "ensemble"] = option(
        "bayesian",
        "Bayesian by the ELBO; laplace, Bayesian after plain training; or a baseline: plain, "
        "MC dropout or a deep ensemble",
    )
    components: int = option(
        1, "Bayesian networks in a mixture, or of each design", gt=0, le=MAX_MEMBERS
    )
    include: Names = option([], f"with laplace, {INCLUDE_HELP}")
    members: int = option(5, "networks in an ensemble", gt=1, le=MAX_MEMBERS)
    dropout: float = option(0.25, "MC dropout's rate, before each dense layer", gt=0, lt=1)

    @field_validator("likelihood", mode="before")
    @classmethod
    def _in_any_spelling(cls, name: object) -> object:
        spellings = {each.replace("-", ""): each for each in get_args(LikelihoodName)}
        letters = "".join(filter(str.isalpha, name.lower())) if isinstance(name, str) else None
        return spellings.get(letters, letters) if letters else name

    @field_validator("designs")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        return list({str(parsed_design(name)): name for name in names}.values())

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


class RunConfig(TrainerOptions, ModelOptions, DataOptions):
    """All that `bayesnn train` takes. The defaults are the MNIST recipe."""

    epochs: int = option(12, "passes over the training data", gt=0)
    lr: float = option(3e-3, LR_HELP, gt=0)
    layerwise_lr: bool = option(
        False,
        "scale each layer's rate to its weights, with lr as a typical one's, and warm them up; the "
        "default for your own model",
    )
    plain_lr: float | None = option(
        None,
        "if the method is not bayesian, train by Adam at this rate, whatever lr and optimizer say",
        gt=0,
    )
    seed: int = option(0, "seed of the initial weights, data order and noise", ge=0, lt=2**63)
    beta_grid: Annotated[list[NonNegativeFloat], Field(max_length=MAX_BETAS), OneOrMany] = option(
        [], "train at each of these betas, and keep the best; the recipe for tables mixes them"
    )
    augment: float = option(0.0, "strength of random affine changes to images; 1 is mild", ge=0)
    overlay: float = option(
        0.0, "share of training images that have other images blended in", ge=0, lt=1
    )
    calibrate: bool = option(False, "fit a temperature, or the noise's scale, on validation data")
    threads: int | None = option(None, "CPU threads; by default torch's choice", gt=0, le=1024)

    @property
    def betas(self) -> list[float]:
        """Every weight of the KL that is trained at."""
        of_designs = [parsed_design(name)["beta"] for name in self.designs]
        return (of_designs if self.model == "table" else []) or self.beta_grid or [self.beta]

    def settled(self: _Config, defaults: Mapping[str, Any], changes: Mapping[str, Any]) -> _Config:
        """A copy with `defaults` wherever the user gave no value, and with `changes` anyway."""
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset | dict(changes))


class BoundOptions(Options):
    """What `bayesnn certify` takes and `bayesnn train` does not."""

    objective: Literal["bound", "elbo"] = option("bound", "what the posterior minimises")
    sharpness: float = option(2.0, "steepness of the smooth stand-in for the 0-1 loss", gt=0)
    prior_fraction: float = option(
        0.0,
        "share of the training data that trains the prior, and that the bound leaves out; 0.3 for "
        "a table",
        ge=0,
        lt=1,
    )
    prior_epochs: int = option(20, "passes over the prior's data", gt=0, le=MAX_EPOCHS)
    prior_lr: float = option(3e-3, "peak learning rate of the prior's training", gt=0)
    num_priors: int = option(
        1,
        "how many priors you have tried on this data, this one included; another seed, prior_std, "
        "prior training, architecture or split is another, and the bound must pay for it",
        gt=0,
        le=MAX_COUNT,
    )
    allow_repeats: bool = option(
        False, "vouch that rows which are alike are independent, not copies"
    )
    delta: float = option(DELTA, "chance that the bound fails through the data", gt=0, lt=1)
    delta_mc: float = option(DELTA_MC, "chance that it fails through the draws", gt=0, lt=1)
    num_passes: int | None = option(
        None, "draws per example; by default 150,000 draws in all", gt=0, le=MAX_PASSES
    )


class CertifyConfig(BoundOptions, RunConfig):
    """All that `bayesnn certify` takes. The defaults are for MNIST, with a data-free prior."""

    val_fraction: float = option(0.0, "share of the training data held out to validate", ge=0, lt=1)
    channels: Sizes = option([16, 32], "width of each of the CNN's convolutions")
    kernel_sizes: Sizes = option([5], "side of each convolution's kernel, or one for all")
    pool_sizes: Sizes = option([2], "max-pooling after each convolution, or one for all; 1 is none")
    epochs: int = option(6, "passes over the certification data", gt=0)
    hidden: Sizes = option([], "width of each hidden dense layer")
    prior: Literal["gaussian", "mixture", "learned", "centered"] = option(
        "centered", "centered is a Gaussian around the initial or the learnt weights"
    )
    prior_std: float = option(0.05, "the prior's std", gt=0)
    init_std: float = option(0.05, "the posterior's initial std; by default the prior's", gt=0)
    lr: float = option(5e-3, LR_HELP, gt=0)
    augment: float = option(0.0, "strength of random affine changes, for the prior only", ge=0)


class OpeningOptions(Options):
    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps")
    trust_code: bool = option(False, _TRUST_HELP)


class PosteriorOptions(OpeningOptions):
    data: str | None = option(None, _DATA_HELP, min_length=1)
    backbone: str | None = option(None, _BACKBONE_HELP, min_length=1)
    include: Names = option([], INCLUDE_HELP)


class MethodOptions(Options):
    """How a run is to predict."""

    # Giving one of these asks for draws.
    of_draws: ClassVar[tuple[str, ...]] = "num_samples", "seed"

    method: Literal["auto", "moments", "draws"] = option(
        "auto", "moments predict in one pass; auto is what training chose for the run"
    )
    num_samples: int = option(32, _NUM_SAMPLES_HELP, gt=0, le=MAX_SAMPLES)
    seed: int = option(0, "seed of the draws; giving it asks for draws", ge=0, lt=2**63)

    @property
    def asked_method(self) -> Literal["moments", "draws"] | None:
        """None leaves it to the run."""
        if self.method != "auto":
            return self.method
        return "draws" if self.model_fields_set.intersection(self.of_draws) else None


class InferenceOptions(MethodOptions, OpeningOptions):
    backbone: str | None = option(None, _BACKBONE_HELP, min_length=1)


class ExportOptions(MethodOptions):
    num_samples: int = option(32, _NUM_SAMPLES_HELP, gt=0, le=1024)
    level: float = option(0.9, "probability between `lower` and `upper`", gt=0, lt=1)
    trust_code: bool = option(False, _TRUST_HELP)


class EvaluateOptions(InferenceOptions):
    of_draws: ClassVar[tuple[str, ...]] = ("num_samples",)

    num_samples: int = option(20, _NUM_SAMPLES_HELP, gt=0, le=MAX_SAMPLES)
    seed: int = option(0, "seed of any draws, and of the noise in the tests", ge=0, lt=2**63)
    data: str | None = option(None, _DATA_HELP, min_length=1)
    data_dir: str | None = option(None, "folder of the MNIST-like sets; by default the run's")
    ood: str | None = option(
        None,
        "out-of-distribution inputs: fashion-mnist, mnist, kmnist, noise, or a path as for "
        "predict; by default Fashion-MNIST for digits, digits for the other named sets, else noise",
    )
    target_error: float | None = option(
        None,
        "error rate that abstention should reach; by default the lowest that the validation rows "
        "can guarantee",
        ge=0,
        lt=1,
    )
    show_data: bool = option(
        False, "put your test rows' cells or pictures in the report and in metrics.json"
    )


class PredictOptions(ReadingOptions, InferenceOptions):
    level: float = option(0.9, "probability between `lower` and `upper`, or of a set", gt=0, lt=1)
    conformal: bool = option(
        False, "size the intervals by the run's test rows, or for classes add a `prediction_set`"
    )
    keep: Names = option([], "columns of the table to copy into the result, such as an ID")
