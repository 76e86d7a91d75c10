"""The recipe of a certificate: train a prior if asked, minimise the bound, and certify."""

import dataclasses
import functools
import logging
import math
import time
import warnings
from pathlib import Path
from typing import Any, cast

import numpy as np

from bayesnn import environment as env
from bayesnn.data.datasets import load_splits
from bayesnn.data.images.wavelets import NUM_DESIGNS
from bayesnn.data.splits import Pair, Splits
from bayesnn.elbo import ELBOLoss, NLLLoss
from bayesnn.errors import InputError
from bayesnn.limits import check_epoch_limit
from bayesnn.pac_bayes import Certificate, PACBayesLoss, certify
from bayesnn.pac_bayes.bounds import MIN_EXAMPLES, require_confidence
from bayesnn.pac_bayes.certificate import FIXED_IN_ADVANCE
from bayesnn.pac_bayes.examples import examples
from bayesnn.pac_bayes.repeats import RepeatFinder
from bayesnn.pac_bayes.soundness import fixed_tensor_assumption, require_certifiable_model
from bayesnn.pipeline.certify_config import CertifyConfig
from bayesnn.pipeline.defaults import with_places
from bayesnn.pipeline.fitted import FitInfo, FittedModel
from bayesnn.pipeline.fitting import Checkpoints, check_recipe, total_seconds, train_member
from bayesnn.pipeline.ignored import warn_ignored_in_training
from bayesnn.pipeline.methods import method_of
from bayesnn.pipeline.models import Member, PrincipalAxes, build_member
from bayesnn.posteriors import CenteredPrior, require_posteriors

log = logging.getLogger(__name__)


def prepare(given: CertifyConfig) -> tuple[CertifyConfig, Splits]:
    """Load the data, and refuse a recipe that could give no true certificate."""
    require_confidence(given.delta, given.delta_mc, given.num_priors)
    check_epoch_limit(given.epochs, given.patience)
    splits = load_splits(given)
    if splits.grouping.is_by_time:
        raise InputError(
            "the bound needs independent rows or groups, and a split by time says that these are "
            "not; leave split_by out, or name a column of groups"
        )
    config = cast(CertifyConfig, with_places(given.settled(splits), splits))
    warn_ignored_in_training(given, config, splits.schema)
    _require_sound_recipe(config, splits.schema.task)
    check_recipe(config, splits)
    require_certifiable_model(_new_member(config, splits).model)
    return config, splits


def fit_certifiable(
    config: CertifyConfig, splits: Splits, checkpoints: Checkpoints = lambda part: None
) -> FittedModel:
    """Train the prior on the first training rows, and the posterior on the rest."""
    log.info("%s, now %d.", FIXED_IN_ADVANCE, config.num_priors)
    member, (x, y) = _new_member(config, splits), splits.train
    groups, num_prior = splits.groups("train"), round(config.prior_fraction * len(y))
    # The rows of a group come together, and the prior takes its last group whole.
    num_prior = int(np.isin(groups, groups[:num_prior]).sum())
    # Only a zero-mean prior is the same on any axes, and so may let the bound's rows set them.
    num_for_axes = len(y) if config.prior == "gaussian" else num_prior
    if num_for_axes and (rotation := _rotation_of(member)):
        rotation.fit(x[:num_for_axes])
    held_out = _new_examples(member, config, splits, num_prior)
    prior_data = x[:num_prior], y[:num_prior]
    seconds = _learn_prior(member, config, prior_data, checkpoints("prior")) if num_prior else 0
    log.info("Training the posterior on %s examples of %s.", f"{len(held_out[1]):,}", splits.name)
    bound = functools.partial(
        PACBayesLoss, delta=config.delta / config.num_priors, sharpness=config.sharpness
    )
    objective = bound if config.objective == "bound" else ELBOLoss
    plain = config.model_copy(update={"augment": 0, "overlay": 0})
    history = train_member(
        member, plain, held_out, splits.val, checkpoints(""), objective=objective
    )
    info = FitInfo.of(
        splits,
        command="certify",
        beta=config.beta,
        num_prior_data=num_prior,
        train_seconds=seconds + total_seconds(history),
        certify_options=config.own_options(),
    )
    return FittedModel(config.run_config(), info, [member], history)


def certify_fitted(
    config: CertifyConfig, splits: Splits, fitted: FittedModel
) -> tuple[Certificate, dict[str, Any]]:
    """Certify on the rows that the prior never saw. Also return the test rows' figures."""
    from bayesnn.pipeline.plain_bound import held_out_bounds  # Its metrics are slow to import.

    log.info("Certifying.")
    num_prior = fitted.info.num_prior_data
    held_out = [tensor[num_prior:] for tensor in splits.train]
    names = {"delta", "delta_mc", "num_passes", "num_priors", "allow_repeats"}
    options = config.model_dump(include=names)
    options["groups"] = splits.groups("train")[num_prior:]
    if num_prior:
        options["prior_data"] = splits.train[0][:num_prior]
    with env.seeded(env.derive_seed(config.seed, 0, 0, 0), env.pick_device(config.device)):
        started = time.perf_counter()
        with warnings.catch_warnings():  # The copies were reported before training.
            warnings.filterwarnings("ignore", ".*allow_repeats")
            certificate = certify(fitted.model, held_out, **options)
        certify_seconds = time.perf_counter() - started
        tested = held_out_bounds(
            fitted.model, splits, 1 - certificate.confidence, config.allow_repeats
        )
    assumptions = _assumptions(certificate, fitted)
    return dataclasses.replace(certificate, assumptions=assumptions), {
        "dataset": splits.name,
        **dataclasses.asdict(tested),
        "error_of_a_guess": 1 - splits.train[1].bincount().max().item() / len(splits.train[1]),
        "num_prior_data": fitted.info.num_prior_data,
        "train_seconds": fitted.info.train_seconds,
        "certify_seconds": certify_seconds,
        "config": config.model_dump(),
    }


def _assumptions(certificate: Certificate, fitted: FittedModel) -> tuple[str, ...]:
    """Those of `certify`, with what this recipe knows of its inputs."""
    found, backbone = list(certificate.assumptions), fitted.schema.backbone
    if not fitted.config.has_own_model:  # Its other tensors are constants, or the axes.
        of_tensors = fixed_tensor_assumption(fitted.model)
        found = [line for line in found if line not in of_tensors]
    if _rotation_of(fitted.members[0]) and fitted.config.prior == "gaussian":
        found.append(
            "The features are turned onto the training rows' principal axes. The prior is the same "
            "on any axes, so these are a part of the posterior, whose KL the bound pays."
        )
    if fitted.schema.kind == "table":
        found.append("The columns' encoding was fitted on the prior's rows alone.")
    if backbone and backbone.is_pretrained:
        found.append(
            f"The backbone, {backbone}, is a part of the prior. It may have been trained on these "
            "images if they were ever public, and then neither this bound nor a held-out one holds."
        )
    elif backbone:
        found.append(
            f"MNIST's training images chose the design of {backbone}. For a bound on those, "
            f"num_priors must be at least {NUM_DESIGNS:,}."
        )
    return tuple(found)


def _rotation_of(member: Member) -> PrincipalAxes | None:
    return next((stage for stage in member.model if isinstance(stage, PrincipalAxes)), None)


def _new_member(config: CertifyConfig, splits: Splits) -> Member:
    with env.seeded(config.seed):
        return build_member(config, splits.schema)  # Its pixel scale stays a constant.


def _new_examples(member: Member, config: CertifyConfig, splits: Splits, num_prior: int) -> Pair:
    """One row of each group after the prior's: only those can tighten the bound."""
    x, y = (tensor[num_prior:] for tensor in splits.train)
    if len(y):
        finder = RepeatFinder(member.model, splits.train[0][:num_prior] if num_prior else None)
        for inputs, labels in examples(member.model, (x, y)):
            finder.add(inputs, labels)
        is_new = finder.repeats(splits.groups("train")[num_prior:], config.allow_repeats).firsts
        if not is_new.all():
            log.warning(
                "%s of the bound's %s rows are copies of the prior's rows or of each other, as the "
                "model sees them, or are in another's group. They are left out of its training, "
                "and cannot tighten the bound. If they are independent, pass --allow-repeats.",
                f"{int((~is_new).sum()):,}",
                f"{len(y):,}",
            )
            x, y = x[is_new], y[is_new]
    if len(y) < MIN_EXAMPLES:
        raise InputError(
            f"the bound needs at least {MIN_EXAMPLES} distinct examples that the prior never saw, "
            f"and has {len(y)}; lower prior_fraction, or add data"
        )
    return x, y


def _require_sound_recipe(config: CertifyConfig, task: str) -> None:
    if task != "classification":
        raise InputError(
            "the bound is on a classifier's error; for a numeric target, train and use "
            "`predict --conformal`"
        )
    if config.model == "table":
        raise InputError("the recipe for tables chooses among networks; certify with model: mlp")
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


def _learn_prior(member: Member, config: CertifyConfig, data: Pair, out: Path | None) -> float:
    """Train the means under the weight noise that they will have to bear, then centre on them."""
    log.info("Training the prior on %s examples.", f"{len(data[1]):,}")
    posteriors = require_posteriors(member.model)
    log_stds = [posterior.get_parameter("log_std") for posterior in posteriors]
    initial = [log_std.detach().clone() for log_std in log_stds]
    for log_std in log_stds:  # So that init_std, which is free to tune, has no say in the prior.
        log_std.requires_grad_(False).fill_(math.log(config.prior_std))
    options: dict[str, Any] = {
        "epochs": config.prior_epochs,
        "lr": config.prior_lr,
        "patience": None,
    }
    options |= {"objective": NLLLoss, "optimizer": "adam"}
    history = train_member(member, config, data, None, out, **options)
    for posterior, log_std, start in zip(posteriors, log_stds, initial, strict=True):
        log_std.copy_(start).requires_grad_(True)
        posterior.prior = CenteredPrior(config.prior_std)
    return total_seconds(history)
