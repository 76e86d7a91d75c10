"""What `bayesnn certify` takes, and its defaults for each kind of data."""

import math
from typing import Any, ClassVar, Literal

from bayesnn.data import mnist
from bayesnn.data.images.backbones import WAVELETS
from bayesnn.data.images.wavelets import NUM_DESIGNS
from bayesnn.data.splits import Splits
from bayesnn.errors import InputError
from bayesnn.limits import MAX_COUNT, MAX_EPOCHS, MAX_PASSES
from bayesnn.pac_bayes.bounds import DELTA, DELTA_MC
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.options import Sizes
from bayesnn.records import option
from bayesnn.training.options import LR_HELP

# No value in the data may choose a default, or the bound would have to pay for it.
_TABLE_DEFAULTS = {"model": "mlp", "hidden": [32], "prior_std": 0.1, "lr": 3e-3}
_TABLE_DEFAULTS |= {"prior_epochs": 40, "epochs": 20}
_FEATURES_DEFAULTS = {"model": "linear", "prior_std": 0.2, "lr": 0.02, "sharpness": 1.0}
_TABLE_PRIOR_FRACTION, _STEPS = 0.3, 1000


class CertifyConfig(RunConfig):
    """All that `bayesnn certify` takes. The defaults are for MNIST, with a data-free prior."""

    # A split that looks at the labels would leave the certification data not i.i.d.
    trains_on_every_class: ClassVar[bool] = False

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

    def run_config(self) -> RunConfig:
        """The options that it shares with `bayesnn train`."""
        return RunConfig.parse(self.model_dump(include=set(RunConfig.model_fields)))

    def own_options(self) -> dict[str, Any]:
        """The others."""
        return self.model_dump(exclude=set(RunConfig.model_fields))

    @property
    def share_that_encodes(self) -> float:
        """A table's encoding is a part of the prior, so it sees the prior's rows alone."""
        if "prior_fraction" not in self.model_fields_set:
            return _TABLE_PRIOR_FRACTION
        if not self.prior_fraction:
            raise InputError("a table's encoding needs rows of its own; raise prior_fraction")
        return self.prior_fraction

    def settled(self, splits: Splits) -> "CertifyConfig":
        """With every field fixed, from no more than the data's kind and its number of rows."""
        config: Any = self
        if splits.schema.kind == "table":
            config = config.with_defaults(**_TABLE_DEFAULTS, prior_fraction=self.share_that_encodes)
        if splits.schema.kind == "features":
            config = _with_head_defaults(self, len(splits.train[1]))
        if self.backbone == WAVELETS and splits.name in ("mnist", mnist.SAMPLE):
            config = config.with_defaults(num_priors=NUM_DESIGNS)
            if config.num_priors < NUM_DESIGNS:
                raise InputError(
                    f"these rows chose the design of wavelets; raise num_priors to {NUM_DESIGNS}"
                )
        return self.parse(config.with_defaults(init_std=config.prior_std).model_dump())


def _with_head_defaults(config: CertifyConfig, num_rows: int) -> RunConfig:
    def epochs(share: float) -> int:
        steps_each = math.ceil(share * (num_rows / config.batch_size) or 1)
        return max(math.ceil(_STEPS / steps_each), 6)

    head = config.with_defaults(
        **_FEATURES_DEFAULTS,
        prior="centered" if config.prior_fraction else "gaussian",
        prior_epochs=epochs(config.prior_fraction),
        epochs=epochs(1 - config.prior_fraction),
    )
    return head.with_defaults(check_every=math.ceil(head.epochs / 10))
