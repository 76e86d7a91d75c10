"""From a config and its data to a fitted model."""

import functools
import itertools
import logging
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from bayesnn import environment as env
from bayesnn.data.images import transforms
from bayesnn.data.splits import Pair, Splits, input_positions
from bayesnn.data.tables.known_groups import KnownGroups
from bayesnn.errors import InputError, PosteriorWarning
from bayesnn.groups.ids import balanced_rows
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.pipeline.calibration import NUM_SAMPLES, calibrate
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FitInfo, FittedModel
from bayesnn.pipeline.likelihoods import require_suitable_targets
from bayesnn.pipeline.methods import CONVERSION_OPTIONS, method_of
from bayesnn.pipeline.models import Member, PrincipalAxes, Standardize, build_member, own_network
from bayesnn.pipeline.table.defaults import require_recipe_fits
from bayesnn.posteriors import Mixture, named_posteriors
from bayesnn.records import warn_ignored
from bayesnn.sampling.calls import call_model, device_of
from bayesnn.sampling.evaluating import evaluating
from bayesnn.training.checkpoint import Record
from bayesnn.training.stacking import can_stack
from bayesnn.training.trainer import Trainer

log = logging.getLogger(__name__)

# Where the checkpoint of each named part of a fit is kept. A fit of one network has the name "".
Checkpoints = Callable[[str], Path | None]


def check_recipe(config: RunConfig, splits: Splits) -> None:
    """Raise the errors that can be foreseen, before any work is done or lost."""
    require_suitable_targets(config, splits)
    if config.model == "table":
        require_recipe_fits(config, splits)
    lacks_validation = not len(splits.val[1]) and config.model != "table"  # Its folds serve.
    for name in "calibrate", "beta_grid", "patience":
        if getattr(config, name) and lacks_validation:
            raise InputError(f"{name} needs validation data; raise val_fraction")
    if config.noise == "auto" and lacks_validation:
        raise InputError("noise: auto needs validation data; raise val_fraction")
    if (config.augment or config.overlay) and splits.schema.kind != "images":
        raise InputError(
            "augment and overlay are for pixels; leave them out for a table or a backbone"
        )
    if config.beta_grid and not method_of(config).is_variational:
        raise InputError(f"beta_grid has no effect with method: {config.method}; leave it out")
    is_natural = config.trainer_options()["optimizer"] == "natural"
    if is_natural and not method_of(config).is_variational:
        raise InputError(
            f"method: {config.method} has no posterior; use optimizer: adam, or set plain_lr"
        )
    if is_natural and 0 in (config.beta_grid or [config.beta]):
        raise InputError("optimizer: natural needs a beta above 0; raise it, or use adam")
    with env.seeded(config.seed):
        network = own_network(config, splits.schema) if config.has_own_model else None
        if network is not None and any(named_posteriors(network)):
            warn_ignored(config, CONVERSION_OPTIONS, "on a model that is already Bayesian")
        member = build_member(config, splits.schema, network)
    x, y = (tensor[:2] for tensor in splits.train)
    random_state = torch.get_rng_state()
    with evaluating(member):
        try:
            output = call_model(member.model, x)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"the model fails on inputs of shape {tuple(x.shape)}: {cause}"
            ) from None
        if member.likelihood.takes_logits:
            # The temperature comes last, and would hide the network's own final softmax.
            require_suitable_output(member.model[:-1], x, output, member.likelihood)
        member.likelihood.log_prob(output, y)
    method_of(config).check(member.model, not torch.equal(random_state, torch.get_rng_state()))
    if splits.schema.classes and output.shape[-1] != len(splits.schema.classes):
        raise InputError(
            f"the model has {output.shape[-1]} outputs for {len(splits.schema.classes)} classes; "
            "let its factory take num_outputs"
        )


def fit_model(
    config: RunConfig, splits: Splits, checkpoints: Checkpoints = lambda part: None
) -> FittedModel:
    """Train each candidate, and return the best on held-out rows; for known groups, again.

    Without `checkpoints` it works in memory alone. With them, it goes on from any that exist.
    """
    fitted = _best_candidate(config, splits, checkpoints)
    if splits.known is not None:
        log.info("That was for new groups. Now the same for rows of known groups.")
        fitted.known = _best_candidate(
            config, splits.known, lambda part: checkpoints(f"known-{part}".rstrip("-"))
        )
        columns = input_positions(splits.schema, splits.grouping.key)
        groups = splits.holdout.groups[splits.known.holdout.train]
        fitted.known_groups = KnownGroups.of(splits.known.train[0], groups, columns)
        fitted.info.known = fitted.known.info
        fitted.info.train_seconds += fitted.known.info.train_seconds
    return fitted


def _best_candidate(config: RunConfig, splits: Splits, checkpoints: Checkpoints) -> FittedModel:
    with warnings.catch_warnings():  # Only the one that is kept should be warned of.
        warnings.simplefilter("ignore", PosteriorWarning)
        if config.model == "table":
            from bayesnn.pipeline.table.recipe import fit_table  # Its metrics are slow to import.

            best = fit_table(config, splits, checkpoints)
        else:
            best = _best_of_grid(config, splits, checkpoints)
    if fault := best.why_degenerate(splits.train):
        warnings.warn(fault, PosteriorWarning, stacklevel=3)
    return best


def _best_of_grid(config: RunConfig, splits: Splits, checkpoints: Checkpoints) -> FittedModel:
    """Over each beta and noise, by validation NLL."""
    tries_both = config.noise == "auto" and bool(splits.schema.targets) and not config.has_counts
    noises = ["constant", "input"] if tries_both else [config.noise.replace("auto", "constant")]
    choices = list(itertools.product(config.beta_grid or [config.beta], noises))
    candidates: list[tuple[float, FittedModel]] = []
    seconds, val = 0.0, _balanced_val(splits)
    for beta, noise in choices:
        name = ""
        if len(choices) > 1:
            name = f"beta-{beta}-{noise}-noise" if tries_both else f"beta-{beta}"
        own_config = config.model_copy(update={"beta": beta, "noise": noise})
        fitted = _fit_candidate(own_config, splits, checkpoints, name)
        with env.seeded(config.seed, env.pick_device(config.device)):
            if config.calibrate:
                calibrate(fitted, val)
            candidates.append((_val_nll(fitted, val, name) if name else 0.0, fitted))
        seconds += fitted.info.train_seconds
        candidates = [min(candidates, key=lambda candidate: candidate[0])]  # Frees the other.
    _, best = candidates[0]
    best.info.train_seconds = seconds
    return best


def _fit_candidate(
    config: RunConfig, splits: Splits, checkpoints: Checkpoints, name: str
) -> FittedModel:
    """Train every member of one candidate."""
    choice = config.model_dump(include={"beta", "noise"})
    info = FitInfo.of(splits, **choice)
    method = method_of(config)
    seeds = [
        env.derive_seed(config.seed, i) if i else config.seed for i in range(method.num_members)
    ]
    members = [new_member(config, splits, seed) for seed in seeds]
    fitted, jobs = FittedModel(config, info, members), list(zip(members, seeds, strict=True))
    is_mixture = method.is_variational and len(members) > 1
    if is_mixture and can_stack(mixture := Mixture(member.model for member in members)):
        for member in members:
            member.likelihood = members[0].likelihood
        jobs = [(Member(mixture, members[0].likelihood), config.seed)]  # type: ignore[arg-type]
    for index, (member, seed) in enumerate(jobs):
        part = f"{name}-member-{index + 1}".lstrip("-") if len(jobs) > 1 else name
        if part:
            log.info("Training %s.", part)
        options = {"objective": method.objective, "seed": seed}
        fitted.history = train_member(
            member, config, splits.train, splits.val, checkpoints(part), **options
        )
        info.train_seconds += total_seconds(fitted.history)
    _finish_members(fitted, splits.train)
    return fitted


def after_training(trained: FittedModel, config: RunConfig, splits: Splits) -> FittedModel:
    """Take over the networks of `trained`, and finish and calibrate them as `config` says."""
    info = trained.info.model_copy(update={"noise_scale": 1.0, "noise_floor": 0.0}, deep=True)
    fitted = FittedModel(config, info, trained.members)
    for member in fitted.members:
        member.model.get_buffer("temperature.temperature").fill_(1)
    _finish_members(fitted, splits.train)
    if config.calibrate:
        with env.seeded(config.seed, device_of(fitted.members[0])):
            calibrate(fitted, _balanced_val(splits))
    if trained.known is not None and splits.known is not None:
        fitted.known = after_training(trained.known, config, splits.known)
        fitted.known_groups, info.known = trained.known_groups, fitted.known.info
    return fitted


def _balanced_val(splits: Splits) -> Pair:
    rows = balanced_rows(splits.groups("val"))
    return splits.val if rows.all() else (splits.val[0][rows], splits.val[1][rows])


def _finish_members(fitted: FittedModel, train: Pair) -> None:
    """Do what the method does after training. Its time counts as training's."""
    for member in fitted.members:
        started = time.perf_counter()
        model, structure = fitted.method.finish(member.model, member.likelihood, train)
        if structure is not None:
            member.model = model  # type: ignore[assignment]
            fitted.info.structures.append(structure)
            fitted.info.train_seconds += time.perf_counter() - started


def new_member(config: RunConfig, splits: Splits, seed: int) -> Member:
    """Build an untrained member from `seed`, with its input stages fitted to the training rows."""
    with env.seeded(seed):
        member = build_member(config, splits.schema)
    for stage in member.model:
        if isinstance(stage, Standardize | PrincipalAxes):
            stage.fit(splits.train[0])
    return member


def train_member(
    member: Member,
    config: RunConfig,
    train: Pair,
    val: Pair | None,
    out: Path | None,
    **overrides: Any,
) -> list[Record]:
    """Train one network, and return its history. `overrides` are arguments of `Trainer`."""
    augment = functools.partial(
        transforms.augment, strength=config.augment, overlay_share=config.overlay
    )
    options = config.trainer_options() | overrides
    trainer = Trainer(member.model, member.likelihood, augment=augment, out=out, **options)
    history = trainer.fit(train, val if val and len(val[1]) else None, resume=out is not None)
    member.eval()
    return history


def total_seconds(history: Sequence[Record]) -> float:
    return sum(record["seconds"] for record in history)


def _val_nll(fitted: FittedModel, val: Pair, name: str) -> float:
    chunks = fitted.in_chunks(NUM_SAMPLES, *val)
    scores = [fitted.predict(x, NUM_SAMPLES).log_prob(fitted.in_user_units(y)) for x, y in chunks]
    nll = -torch.cat(scores).mean().item()
    log.info("Validation NLL at %s: %.4f.", name, nll)
    return nll
