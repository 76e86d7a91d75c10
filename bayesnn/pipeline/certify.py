"""The recipe of a certificate: train a prior if asked, minimise the bound, and certify."""

import dataclasses
import functools
import logging
import math
import time
import warnings
from collections import ChainMap
from pathlib import Path
from typing import Any

import numpy as np

from bayesnn import environment as env
from bayesnn.data import mnist
from bayesnn.data.datasets import load_splits
from bayesnn.data.images.backbones import WAVELETS
from bayesnn.data.images.wavelets import NUM_DESIGNS
from bayesnn.data.options import DataOptions, SplitRules
from bayesnn.data.splits import Pair, Splits
from bayesnn.elbo import NLLLoss
from bayesnn.errors import InputError
from bayesnn.limits import check_epoch_limit
from bayesnn.pac_bayes import Certificate, PACBayesLoss, certify
from bayesnn.pac_bayes.bounds import MIN_EXAMPLES, require_confidence
from bayesnn.pac_bayes.certificate import FIXED_IN_ADVANCE
from bayesnn.pac_bayes.examples import examples
from bayesnn.pac_bayes.repeats import RepeatFinder
from bayesnn.pac_bayes.soundness import fixed_tensor_assumption, require_certifiable_model
from bayesnn.pipeline.checks import check_recipe
from bayesnn.pipeline.config import BoundOptions, CertifyConfig, RunConfig
from bayesnn.pipeline.defaults import Values, places
from bayesnn.pipeline.fitting import Checkpoints, total_seconds, train_member
from bayesnn.pipeline.held_out_bound import held_out_bounds
from bayesnn.pipeline.methods import METHODS
from bayesnn.pipeline.run import Run, RunInfo
from bayesnn.pipeline.spec import RunSpec, warn_of_unread_options
from bayesnn.pipeline.stages import PrincipalAxes
from bayesnn.posteriors import CenteredPrior, require_posteriors
from bayesnn.predicting.predictor import Member, Predictor
from bayesnn.records import warn_ignored

log = logging.getLogger(__name__)

# No value in the data may choose a default, or the bound would have to pay for it.
_TABLE_DEFAULTS = {"model": "mlp", "hidden": [32], "prior_std": 0.1, "lr": 3e-3}
_TABLE_DEFAULTS |= {"prior_epochs": 40, "epochs": 20}
_FEATURES_DEFAULTS = {"model": "linear", "prior_std": 0.2, "lr": 0.02, "sharpness": 1.0}
_TABLE_PRIOR_FRACTION, _STEPS, _MIN_EPOCHS = 0.3, 1000, 6


def prepare(given: CertifyConfig) -> tuple[CertifyConfig, Splits]:
    """Load the data, and refuse a recipe that could give no true certificate."""
    require_confidence(given.delta, given.delta_mc, given.num_priors)
    check_epoch_limit(given.epochs, given.patience)
    has_fraction = "prior_fraction" in given.model_fields_set
    # A split that looks at the labels would leave the certification data not i.i.d., and a table's
    # encoding is a part of the prior, so it sees the prior's rows alone.
    rules = SplitRules(
        stratify=False,
        encoding_fraction=given.prior_fraction if has_fraction else _TABLE_PRIOR_FRACTION,
        find_groups=not given.allow_repeats,
    )
    splits = load_splits(
        given.part(DataOptions), rules, device=given.device, progress=given.progress
    )
    if splits.grouping.is_by_time:
        raise InputError(
            "the bound needs independent rows or groups, and a split by time says that these are "
            "not; leave split_by out, or name a column of groups"
        )
    if splits.weights is not None:
        raise InputError(
            "the bound is for rows that count alike; name the weights in --drop, and not in "
            "--sample-weight"
        )
    config = given.settled(_defaults(given, splits), places(given, splits))
    spec, bound = specs_of(config)
    warn_of_unread_options(given, spec, splits.schema)
    if not bound.prior_fraction:
        warn_ignored(given, "prior_epochs prior_lr", "without prior_fraction")
    if bound.objective == "elbo":
        warn_ignored(given, "sharpness", "with objective: elbo")
    _require_sound_recipe(config, splits.schema.task)
    check_recipe(spec, splits)
    require_certifiable_model(_new_member(spec, splits).model)
    return config, splits


def specs_of(config: CertifyConfig) -> tuple[RunSpec, BoundOptions]:
    """The options that it shares with `bayesnn train`, and the others."""
    return RunSpec.of(config.part(RunConfig)), config.part(BoundOptions)


def _defaults(given: CertifyConfig, splits: Splits) -> Values:
    """They follow from no more than the data's kind and its number of rows."""
    defaults: Values = {}
    values = ChainMap(given.model_dump(exclude_unset=True), defaults, given.model_dump())

    def epochs(share: float) -> int:
        steps_each = math.ceil(share * (len(splits.train[1]) / given.batch_size) or 1)
        return max(math.ceil(_STEPS / steps_each), _MIN_EPOCHS)

    if splits.schema.kind == "table":
        defaults |= _TABLE_DEFAULTS | {"prior_fraction": _TABLE_PRIOR_FRACTION}
    if splits.schema.kind == "features":
        defaults |= _FEATURES_DEFAULTS | {
            "prior": "centered" if given.prior_fraction else "gaussian",
            "prior_epochs": epochs(given.prior_fraction),
            "epochs": epochs(1 - given.prior_fraction),
        }
        defaults["check_every"] = math.ceil(values["epochs"] / 10)
    if given.backbone == WAVELETS and splits.name in ("mnist", mnist.SAMPLE):
        defaults["num_priors"] = NUM_DESIGNS
        if values["num_priors"] < NUM_DESIGNS:
            raise InputError(
                f"these rows chose the design of wavelets; raise num_priors to {NUM_DESIGNS}"
            )
    return defaults | {"init_std": values["prior_std"]}


def fit_certifiable(
    spec: RunSpec, bound: BoundOptions, splits: Splits, checkpoints: Checkpoints = lambda part: None
) -> Run:
    """Train the prior on the first training rows, and the posterior on the rest."""
    log.info("%s, now %d.", FIXED_IN_ADVANCE, bound.num_priors)
    member, (x, y) = _new_member(spec, splits), splits.train
    groups, num_prior = splits.groups("train"), round(bound.prior_fraction * len(y))
    # The rows of a group come together, and the prior takes its last group whole.
    num_prior = int(np.isin(groups, groups[:num_prior]).sum())
    # Only a zero-mean prior is the same on any axes, and so may let the bound's rows set them.
    num_for_axes = len(y) if spec.config.prior == "gaussian" else num_prior
    if num_for_axes and (rotation := _rotation_of(member)):
        rotation.fit(x[:num_for_axes])
    held_out = _new_examples(member, bound, splits, num_prior)
    prior_data = x[:num_prior], y[:num_prior]
    seconds = (
        _learn_prior(member, spec, bound, prior_data, checkpoints("prior")) if num_prior else 0
    )
    log.info("Training the posterior on %s examples of %s.", f"{len(held_out[1]):,}", splits.name)
    (beta,) = spec.method.betas
    options = spec.method.objective(beta) | {"augment": None}
    if bound.objective == "bound":
        options["objective"] = functools.partial(
            PACBayesLoss, delta=bound.delta / bound.num_priors, sharpness=bound.sharpness
        )
    history = train_member(member, spec, held_out, splits.val, checkpoints(""), **options)
    info = RunInfo.of(
        splits,
        command="certify",
        beta=beta,
        num_prior_data=num_prior,
        train_seconds=seconds + total_seconds(history),
        certify_options=bound.model_dump(),
    )
    return Run(spec, info, Predictor.of(*member), history)


def certify_run(
    run: Run, bound: BoundOptions, splits: Splits
) -> tuple[Certificate, dict[str, Any]]:
    """Certify on the rows that the prior never saw. Also return the test rows' figures."""
    log.info("Certifying.")
    num_prior = run.info.num_prior_data
    held_out = [tensor[num_prior:] for tensor in splits.train]
    names = {"delta", "delta_mc", "num_passes", "num_priors", "allow_repeats"}
    options = bound.model_dump(include=names)
    options["groups"] = splits.groups("train")[num_prior:]
    if num_prior:
        options["prior_data"] = splits.train[0][:num_prior]
    with env.seeded(
        env.derive_seed(run.spec.seed, 0, 0, 0), env.pick_device(run.spec.training.device)
    ):
        started = time.perf_counter()
        with warnings.catch_warnings():  # The copies were reported before training.
            warnings.filterwarnings("ignore", ".*allow_repeats")
            certificate = certify(run.model, held_out, **options)
        certify_seconds = time.perf_counter() - started
        tested = held_out_bounds(run.model, splits, 1 - certificate.confidence, bound.allow_repeats)
    assumptions = _assumptions(certificate, run)
    return dataclasses.replace(certificate, assumptions=assumptions), {
        "dataset": splits.name,
        **dataclasses.asdict(tested),
        "error_of_a_guess": 1 - splits.train[1].bincount().max().item() / len(splits.train[1]),
        "num_prior_data": run.info.num_prior_data,
        "train_seconds": run.info.train_seconds,
        "certify_seconds": certify_seconds,
        "config": run.config.model_dump() | bound.model_dump(),
    }


def _assumptions(certificate: Certificate, run: Run) -> tuple[str, ...]:
    """Those of `certify`, with what this recipe knows of its inputs."""
    lines, backbone = list(certificate.assumptions), run.schema.backbone
    if not run.config.has_own_model:  # Its other tensors are constants, or the axes.
        of_tensors = fixed_tensor_assumption(run.model)
        lines = [line for line in lines if line not in of_tensors]
    if _rotation_of(run.predictor.members[0]) and run.config.prior == "gaussian":
        lines.append(
            "The features are rotated onto the training rows' principal axes. The prior is the "
            "same on any axes, so these are a part of the posterior, whose KL the bound pays."
        )
    if run.schema.kind == "table":
        lines.append("The columns' encoding was fitted on the prior's rows alone.")
    if backbone and backbone.is_pretrained:
        lines.append(
            f"The backbone, {backbone}, is a part of the prior. It may have been trained on these "
            "images if they were ever public, and then neither this bound nor a held-out one holds."
        )
    elif backbone:
        lines.append(
            f"MNIST's training images chose the design of {backbone}. For a bound on those, "
            f"num_priors must be at least {NUM_DESIGNS:,}."
        )
    return tuple(lines)


def _rotation_of(member: Member) -> PrincipalAxes | None:
    return next(
        (stage for stage in member.model.children() if isinstance(stage, PrincipalAxes)), None
    )


def _new_member(spec: RunSpec, splits: Splits) -> Member:
    with env.seeded(spec.seed):
        return spec.new_member(splits, "constant")  # Its pixel scale stays a constant.


def _new_examples(member: Member, bound: BoundOptions, splits: Splits, num_prior: int) -> Pair:
    """One row of each group after the prior's: only those can tighten the bound."""
    x, y = (tensor[num_prior:] for tensor in splits.train)
    if len(y):
        finder = RepeatFinder(member.model, splits.train[0][:num_prior] if num_prior else None)
        for inputs, labels in examples(member.model, (x, y)):
            finder.add(inputs, labels)
        is_new = finder.repeats(splits.groups("train")[num_prior:], bound.allow_repeats).firsts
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
    is_one_network = METHODS[config.method].is_variational and config.components == 1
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


def _learn_prior(
    member: Member, spec: RunSpec, bound: BoundOptions, data: Pair, out: Path | None
) -> float:
    """Train the means under the weight noise that they will have to bear, then centre on them."""
    log.info("Training the prior on %s examples.", f"{len(data[1]):,}")
    posteriors = require_posteriors(member.model)
    log_stds = [posterior.get_parameter("log_std") for posterior in posteriors]
    initial = [log_std.detach().clone() for log_std in log_stds]
    for log_std in log_stds:  # So that init_std, which is free to tune, has no say in the prior.
        log_std.requires_grad_(False).fill_(math.log(spec.config.prior_std))
    options: dict[str, Any] = {"objective": NLLLoss, "optimizer": "adam", "patience": None}
    options |= {"epochs": bound.prior_epochs, "lr": bound.prior_lr}
    history = train_member(member, spec, data, None, out, **options)
    for posterior, log_std, start in zip(posteriors, log_stds, initial, strict=True):
        log_std.copy_(start).requires_grad_(True)
        posterior.prior = CenteredPrior(spec.config.prior_std)
    return total_seconds(history)
