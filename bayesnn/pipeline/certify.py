"""The recipe of a certificate: train a prior if asked, minimise the bound, and certify."""

import functools
import logging
import time
import warnings
from pathlib import Path
from typing import Any, ClassVar, Literal, cast

from bayesnn.errors import InputError
from bayesnn.inference.objectives import ELBOLoss, NLLLoss
from bayesnn.pac_bayes import Certificate, PACBayesLoss, certify
from bayesnn.pac_bayes.bounds import DELTA, DELTA_MC, MIN_EXAMPLES, require_confidence
from bayesnn.pac_bayes.certificate import FIXED_IN_ADVANCE, gibbs_errors
from bayesnn.pac_bayes.examples import examples
from bayesnn.pac_bayes.repeats import RepeatFinder
from bayesnn.pac_bayes.soundness import require_certifiable_model
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.fitted import FitInfo, FittedModel
from bayesnn.pipeline.fitting import check_recipe, total_seconds, train_member
from bayesnn.pipeline.limits import MAX_COUNT, MAX_EPOCHS, MAX_PASSES
from bayesnn.pipeline.methods import method_of
from bayesnn.pipeline.models import Member, build_member
from bayesnn.pipeline.options import Sizes
from bayesnn.pipeline.splits import Pair, Splits
from bayesnn.posteriors import CenteredPrior, require_posteriors
from bayesnn.training import environment as env
from bayesnn.training.options import LR_HELP, option

log = logging.getLogger(__name__)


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
        "share of the training data that trains the prior, and that the bound leaves out",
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
    allow_repeats: bool = option(False, "vouch that equal images are independent, not copies")
    delta: float = option(DELTA, "chance that the bound fails through the data", gt=0, lt=1)
    delta_mc: float = option(DELTA_MC, "chance that it fails through the draws", gt=0, lt=1)
    num_passes: int | None = option(
        None, "draws per example; by default 150,000 draws in all", gt=0, le=MAX_PASSES
    )

    def run_config(self) -> RunConfig:
        """The options that it shares with `bayesnn train`."""
        return RunConfig.parse(self.model_dump(include=set(RunConfig.model_fields)))


def prepare(given: CertifyConfig) -> tuple[CertifyConfig, Splits]:
    """Load the data, and refuse a recipe that could give no true certificate."""
    require_confidence(given.delta, given.delta_mc, given.num_priors)
    # Every field is now fixed, so that no default is chosen by looking at the data.
    fixed = given.parse(given.with_defaults(init_std=given.prior_std).model_dump())
    config, splits = cast(tuple[CertifyConfig, Splits], resolve(fixed))
    _require_sound_recipe(config, splits.schema.kind, splits.schema.task)
    check_recipe(config, splits)
    require_certifiable_model(_new_member(config, splits).model)
    return config, splits


def fit_certifiable(
    config: CertifyConfig, splits: Splits, checkpoint: Path | None = None
) -> FittedModel:
    """Train the prior on the first training rows, and the posterior on the rest."""
    log.info("%s, now %d.", FIXED_IN_ADVANCE, config.num_priors)
    member, (x, y) = _new_member(config, splits), splits.train
    num_prior = round(config.prior_fraction * len(y))
    held_out = _new_examples(member, config, splits.train, num_prior)
    seconds = _learn_prior(member, config, (x[:num_prior], y[:num_prior])) if num_prior else 0
    log.info("Training the posterior on %s examples of %s.", f"{len(held_out[1]):,}", splits.name)
    bound = functools.partial(
        PACBayesLoss, delta=config.delta / config.num_priors, sharpness=config.sharpness
    )
    objective = bound if config.objective == "bound" else ELBOLoss
    plain = config.model_copy(update={"augment": 0, "overlay": 0})
    history = train_member(member, plain, held_out, splits.val, checkpoint, objective=objective)
    info = FitInfo(
        dataset=splits.name,
        data_schema=splits.schema,
        command="certify",
        beta=config.beta,
        num_prior_data=num_prior,
        train_seconds=seconds + total_seconds(history),
    )
    return FittedModel(config.run_config(), info, [member], history)


def certify_fitted(
    config: CertifyConfig, splits: Splits, fitted: FittedModel
) -> tuple[Certificate, dict[str, Any]]:
    """Certify on the rows that the prior never saw. Also return the test error and the times."""
    log.info("Certifying.")
    num_prior = fitted.info.num_prior_data
    held_out = [tensor[num_prior:] for tensor in splits.train]
    names = {"delta", "delta_mc", "num_passes", "num_priors", "allow_repeats"}
    options = config.model_dump(include=names)
    if num_prior:
        options["prior_data"] = splits.train[0][:num_prior]
    with env.seeded(env.derive_seed(config.seed, 0, 0, 0), env.pick_device(config.device)):
        started = time.perf_counter()
        with warnings.catch_warnings():  # The copies were reported before training.
            warnings.filterwarnings("ignore", ".*allow_repeats")
            certificate = certify(fitted.model, held_out, **options)
        certify_seconds = time.perf_counter() - started
        errors, num_test, _ = gibbs_errors(fitted.model, splits.test, num_passes=1)
    return certificate, {
        "dataset": splits.name,
        "test_error": errors / num_test,
        "num_prior_data": fitted.info.num_prior_data,
        "train_seconds": fitted.info.train_seconds,
        "certify_seconds": certify_seconds,
        "config": config.model_dump(),
    }


def _new_member(config: CertifyConfig, splits: Splits) -> Member:
    with env.seeded(config.seed):
        return build_member(config, splits.schema)  # Its pixel scale stays a constant.


def _new_examples(member: Member, config: CertifyConfig, train: Pair, num_prior: int) -> Pair:
    """The rows after the prior's, without copies: only those rows can tighten the bound."""
    x, y = (tensor[num_prior:] for tensor in train)
    if len(y) and not config.allow_repeats:
        finder = RepeatFinder(member.model, train[0][:num_prior] if num_prior else None)
        for inputs, labels in examples(member.model, (x, y)):
            finder.add(inputs, labels)
        is_repeat = finder.repeats().suspect
        if is_repeat.any():
            log.warning(
                "%s of the bound's %s rows are copies of the prior's rows or of each other, as the "
                "model sees them. They are left out of its training, and cannot tighten the bound. "
                "If they are independent examples, pass --allow-repeats.",
                f"{int(is_repeat.sum()):,}",
                f"{len(y):,}",
            )
            x, y = x[~is_repeat], y[~is_repeat]
    if len(y) < MIN_EXAMPLES:
        raise InputError(
            f"the bound needs at least {MIN_EXAMPLES} distinct examples that the prior never saw, "
            f"and has {len(y)}; lower prior_fraction, or add data"
        )
    return x, y


def _require_sound_recipe(config: CertifyConfig, kind: str, task: str) -> None:
    if kind != "images" or task != "classification":
        raise InputError(
            "this command certifies image classifiers; a table's scaling is fitted on its rows, "
            "so encode it yourself and call bayesnn.certify"
        )
    is_one_network = method_of(config).is_variational and config.num_members == 1
    if not is_one_network or config.calibrate or config.beta_grid:
        raise InputError(
            "certify trains one Bayesian network; leave out method, components, calibrate and "
            "beta_grid"
        )
    if config.optimizer == "natural" and config.objective != "elbo":
        raise InputError("optimizer: natural follows the ELBO; use it with objective: elbo")
    if config.prior_fraction and config.prior != "centered":
        raise InputError("a prior learnt on prior_fraction of the data needs prior: centered")
    if (config.augment or config.overlay) and not config.prior_fraction:
        raise InputError("augment applies to the prior's training only; set prior_fraction too")


def _learn_prior(member: Member, config: CertifyConfig, data: Pair) -> float:
    """Train the means under the weight noise that they will have to bear, then centre on them."""
    log.info("Training the prior on %s examples.", f"{len(data[1]):,}")
    posteriors = require_posteriors(member.model)
    for posterior in posteriors:
        posterior.log_std.requires_grad_(False)
    options: dict[str, Any] = {
        "epochs": config.prior_epochs,
        "lr": config.prior_lr,
        "patience": None,
    }
    options |= {"objective": NLLLoss, "optimizer": "adam"}
    history = train_member(member, config, data, None, None, **options)
    for posterior in posteriors:
        posterior.log_std.requires_grad_(True)
        posterior.prior = CenteredPrior(config.prior_std)
    return total_seconds(history)
