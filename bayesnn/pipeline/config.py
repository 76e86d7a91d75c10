"""The config of each command. They are flat: every key is also a command-line flag."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat

from bayesnn.data.options import DataOptions, ReadingOptions
from bayesnn.errors import MAX_SAMPLES
from bayesnn.limits import MAX_BETAS
from bayesnn.pipeline.methods import INCLUDE_HELP, MethodOptions, method_of
from bayesnn.records import Names, OneOrMany, Options, option
from bayesnn.training.options import LR_HELP, TrainerOptions

_TRUST_HELP = "let a run import and call the model factory that it names"
_DATA_HELP = "the data that the run was trained on, if it has moved"
_BACKBONE_HELP = "the run's backbone, if it has moved"


class RunConfig(TrainerOptions, MethodOptions, DataOptions):
    """All that `bayesnn train` takes. The defaults are the MNIST recipe."""

    epochs: int = option(12, "passes over the training data", gt=0)
    lr: float = option(3e-3, LR_HELP, gt=0)
    plain_lr: float | None = option(
        None,
        "Adam's rate for plain networks, in place of a config's lr and optimizer",
        gt=0,
    )
    seed: int = option(0, "seed of the initial weights, data order and noise", ge=0, lt=2**63)
    beta_grid: Annotated[list[NonNegativeFloat], Field(max_length=MAX_BETAS), OneOrMany] = option(
        [], "train at each of these betas, and keep the best by validation NLL"
    )
    augment: float = option(0.0, "strength of random affine changes to images; 1 is mild", ge=0)
    overlay: float = option(
        0.0, "share of images that others are laid over, to teach doubt", ge=0, lt=1
    )
    calibrate: bool = option(False, "fit a temperature, or the noise's scale, on validation data")
    threads: int | None = option(None, "CPU threads; by default torch's choice", gt=0, le=1024)

    def trainer_options(self) -> dict[str, Any]:
        options = self.model_dump(include=set(TrainerOptions.model_fields))
        if self.plain_lr is None or method_of(self).is_variational:
            return options
        return options | {"optimizer": "adam", "lr": self.plain_lr}

    def with_defaults(self, **defaults: Any) -> "RunConfig":
        """A copy with these values wherever the user gave none."""
        return self.model_copy(
            update={k: v for k, v in defaults.items() if k not in self.model_fields_set}
        )


class OpeningOptions(Options):
    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps")
    trust_code: bool = option(False, _TRUST_HELP)


class PosteriorOptions(OpeningOptions):
    data: str | None = option(None, _DATA_HELP, min_length=1)
    backbone: str | None = option(None, _BACKBONE_HELP, min_length=1)
    include: Names = option([], INCLUDE_HELP)


class InferenceOptions(OpeningOptions):
    num_samples: int = option(32, "draws of the weights", gt=0, le=MAX_SAMPLES)
    seed: int = option(0, "seed of the draws", ge=0, lt=2**63)
    backbone: str | None = option(None, _BACKBONE_HELP, min_length=1)


class ExportOptions(Options):
    num_samples: int = option(32, "draws of the weights that the file holds", gt=0, le=1024)
    level: float = option(0.9, "probability between `lower` and `upper`", gt=0, lt=1)
    seed: int = option(0, "seed of the draws", ge=0, lt=2**63)
    trust_code: bool = option(False, _TRUST_HELP)


class EvaluateOptions(InferenceOptions):
    num_samples: int = option(20, "draws of the weights", gt=0, le=MAX_SAMPLES)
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
