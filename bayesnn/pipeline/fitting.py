"""From a spec and its data to a run: train each candidate, keep the best, and calibrate."""

import functools
import logging
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from bayesnn import environment as env
from bayesnn.data.images import transforms
from bayesnn.data.splits import Pair, Splits, input_positions
from bayesnn.data.tables.known_groups import fit_known_groups
from bayesnn.errors import ConvergenceWarning, PosteriorWarning
from bayesnn.files import CHECKPOINT_FILE
from bayesnn.likelihoods.targets import Target, Weighted, values_of
from bayesnn.pipeline import layerwise
from bayesnn.pipeline.calibrating import make_ready
from bayesnn.pipeline.candidates import Candidate, candidates
from bayesnn.pipeline.choosing import best_alone, best_together, mixed
from bayesnn.pipeline.designs import DESIGN_ROWS, make_sparse, trainer_options
from bayesnn.pipeline.held_out import Rows, as_evidence, has_validation
from bayesnn.pipeline.run import Run, RunInfo
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.stages import PrincipalAxes, Standardize
from bayesnn.pipeline.table_network import Bins
from bayesnn.posteriors import Mixture
from bayesnn.predicting.predictor import Member, Predictor, join_members
from bayesnn.predicting.targets import TargetTransform
from bayesnn.sampling.calls import Inputs
from bayesnn.training.checkpoint import Record
from bayesnn.training.stack import Stack
from bayesnn.training.trainer import Trainer

log = logging.getLogger(__name__)

# Where the checkpoint of each named part of a fit is kept. A fit of one network has the name "".
Checkpoints = Callable[[str], Path | None]

_HISTORY_ROWS = 1000  # Of the folds, for the history's validation NLL.


def fit_run(spec: RunSpec, splits: Splits, checkpoints: Checkpoints = lambda part: None) -> Run:
    """Fit for new groups, and if the splits have known ones, for those too.

    Without `checkpoints` it works in memory alone. With them, it goes on from any that exist.
    """
    run = _fitted(spec, splits, checkpoints)
    if splits.known is not None:
        log.info("That was for new groups. Now the same for rows of known groups.")
        known = _fitted(spec, splits.known, lambda part: checkpoints(f"known-{part}".rstrip("-")))
        columns = input_positions(splits.schema, splits.grouping.key)
        groups = splits.holdout.groups[splits.known.holdout.train]
        run.predictor.known_groups = fit_known_groups(splits.known.train[0], groups, columns)
        run.predictor.known, run.info.known = known.predictor, known.info
        run.info.train_seconds += known.info.train_seconds
    make_ready(run, splits)
    return run


def _fitted(spec: RunSpec, splits: Splits, checkpoints: Checkpoints) -> Run:
    """The best candidate, or in the recipe for tables, the best mixture of them."""
    every, seconds = candidates(spec, splits), []

    def trained(candidate: Candidate) -> tuple[str, Run]:
        with warnings.catch_warnings():  # Only the best should be warned of.
            warnings.simplefilter("ignore", PosteriorWarning)
            run = _trained(spec, splits, candidate, checkpoints)
        seconds.append(run.info.train_seconds)
        return candidate.name, run

    if len(every) == 1:
        kept = [trained(every[0])[1]]
    elif spec.is_table_recipe:
        kept = best_together(dict(map(trained, every)), splits)
    else:
        kept = [best_alone(map(trained, every), splits)]
    if fault := kept[0].why_degenerate(splits.train):
        warnings.warn(fault, PosteriorWarning, stacklevel=3)
    if fault := kept[0].why_unconverged(kept[0].history):
        warnings.warn(fault, ConvergenceWarning, stacklevel=3)
    run = mixed(kept)
    run.info.train_seconds = sum(seconds)
    return run


class _Plan(NamedTuple):
    """A candidate's members, and how to train them.

    Attributes:
        jobs: for each call of `Trainer`, its checkpoint's name, what it trains and its options.
        train: the inputs and the standardised targets, as is `val`.
        weights: of the rows of those two, unless they count alike or the inputs hold the weights.
    """

    members: list[Member]
    jobs: list[tuple[str, Member, dict[str, Any]]]
    train: tuple[Inputs, Tensor]
    val: tuple[Inputs, Tensor]
    target: TargetTransform | None
    weights: tuple[Tensor | None, Tensor | None]


def _trained(spec: RunSpec, splits: Splits, candidate: Candidate, checkpoints: Checkpoints) -> Run:
    """One candidate's networks, trained but not calibrated."""
    if spec.is_table_recipe:
        plan = _plan_for_folds(spec, splits, candidate)
    else:
        plan = _plan_for_networks(spec, splits, candidate, checkpoints)
    train, val = (
        (x, spec.output.for_network(splits.schema, y, plan.target))
        for x, y in (plan.train, plan.val)
    )
    info = RunInfo.of(splits, beta=candidate.beta, noise=candidate.noise)
    info.designs = [candidate.design] if candidate.design else []
    for part, member, options in plan.jobs:
        if part:
            log.info("Training %s.", part)
        options = spec.method.objective(candidate.beta) | options
        data = _weighted(train, plan.weights[0]), _weighted(val, plan.weights[1])
        history = train_member(member, spec, *data, checkpoints(part), **options)
        info.train_seconds += total_seconds(history)
    val_targets = spec.output.in_user_units(splits.schema, splits.val[1])
    target = plan.target and plan.target.allowing(val_targets, splits.grouping.is_by_time)
    run = _finished(spec, info, plan.members, target, train)
    run.history = history
    return run


def _weighted(data: tuple[Inputs, Tensor], weights: Tensor | None) -> tuple[Inputs, Target]:
    return data if weights is None else (data[0], Weighted(data[1], weights))


def _plan_for_networks(
    spec: RunSpec, splits: Splits, candidate: Candidate, checkpoints: Checkpoints
) -> _Plan:
    """Each member starts from its own seed, and trains on all of the training rows."""
    count, name = spec.method.num_members, candidate.name
    seeds = [env.derive_seed(spec.seed, i) if i else spec.seed for i in range(count)]
    members = []
    for seed in seeds:
        with env.seeded(seed):
            members.append(spec.new_member(splits, candidate.noise))
        for stage in members[-1].model.children():
            if isinstance(stage, Standardize | PrincipalAxes):
                stage.fit(splits.train[0])
    weights: tuple[Tensor | None, Tensor | None] = None, None
    if splits.weights is not None:
        weights = as_evidence(splits.importance("train")), splits.importance("val")
    data = splits.train, splits.val, spec.output.fitted_transform(splits), weights
    if count == 1:
        return _Plan(members, [(name, members[0], {})], *data)

    def has_begun(part: str) -> bool:
        folder = checkpoints(part)
        return folder is not None and (folder / CHECKPOINT_FILE).exists()

    parts = [f"{name}-member-{index + 1}".lstrip("-") for index in range(count)]
    # A resumed fit goes on in the way that it began.
    is_together = not has_begun(parts[0]) if spec.network.trains_together else has_begun(name)
    if not (spec.method.is_variational and is_together):
        options = [{"seed": seed} for seed in seeds]
        return _Plan(members, list(zip(parts, members, options, strict=True)), *data)
    networks, likelihood = [member.model for member in members], members[0].likelihood
    members = [Member(network, likelihood) for network in networks]
    return _Plan(members, [(name, Member(Mixture(networks), likelihood), {})], *data)


def _plan_for_folds(spec: RunSpec, splits: Splits, candidate: Candidate) -> _Plan:
    """The members train as one stack with one likelihood, each without its own fold."""
    schema, design, count = splits.schema, candidate.design, spec.method.num_members
    assert design is not None
    # Designs that began alike would err alike, and mixing them would gain less.
    with env.seeded(env.derive_seed(spec.seed, *design.name.encode())):
        members = [spec.new_member(splits, candidate.noise, design) for _ in range(count)]
    networks, likelihood = [member.model for member in members], members[0].likelihood
    rows = Rows.in_folds(spec, splits)
    watched = Rows.of(splits, "val") if has_validation(spec, splits) else rows.last(_HISTORY_ROWS)
    sample, target = rows.last(DESIGN_ROWS), spec.output.fitted_transform(splits)
    Bins.fit_all([m for net in networks for m in net.modules() if isinstance(m, Bins)], sample.x)
    for network in networks if design.is_sparse else ():
        make_sparse(network)
    if design.is_log and target is not None:
        target = target.of_logs(spec.output.in_user_units(schema, sample.y, True).abs())
    options = trainer_options(spec, design)
    job = candidate.name, Member(Stack(networks, shared_prior=True), likelihood), options
    train, val = (((each.x, each.weights(count)), each.y) for each in (rows, watched))
    members = [Member(network, likelihood) for network in networks]
    weights = None, None if splits.weights is None else watched.importance
    return _Plan(members, [job], train, val, target, weights)


def train_member(
    member: Member,
    spec: RunSpec,
    train: tuple[Inputs, Target],
    val: tuple[Inputs, Target] | None,
    out: Path | None,
    **overrides: Any,
) -> list[Record]:
    """Train on (inputs, targets), and return the history. `overrides` are `Trainer`'s arguments."""
    strength, overlay = spec.config.augment, spec.config.overlay
    augment = functools.partial(transforms.augment, strength=strength, overlay_share=overlay)
    options = spec.training.model_dump()
    options["augment"] = augment if strength or overlay else None
    if spec.config.layerwise_lr:
        options |= layerwise.rates(
            member, spec.training.model_copy(update=overrides), len(values_of(train[1]))
        )
    trainer = Trainer(member.model, member.likelihood, out=out, **options | overrides)
    return trainer.fit(
        train, val if val and len(values_of(val[1])) else None, resume=out is not None
    )


def total_seconds(history: list[Record]) -> float:
    return sum(record["seconds"] for record in history)


def _finished(
    spec: RunSpec, info: RunInfo, members: list[Member], target: TargetTransform | None, train: Pair
) -> Run:
    """Do what the method does after training, whose time counts as training's."""
    started = time.perf_counter()
    finished = [spec.method.finish(member, train) for member in members]
    if finished != members:
        info.train_seconds += time.perf_counter() - started
    predictor = Predictor.of(*join_members(finished))
    predictor.target, predictor.is_stochastic = target, spec.method.is_stochastic
    return Run(spec, info, predictor)


def after_training(trained: Run, spec: RunSpec, splits: Splits) -> Run:
    """Take over the networks of `trained`, and finish them as `spec` says, without calibration."""
    runs = []
    for plain, part in trained.with_splits(splits):
        kept = set(RunInfo.model_fields) - {"format_version"}
        info = RunInfo(**{name: getattr(plain.info, name) for name in kept})
        members, target = plain.predictor.members, plain.predictor.target
        runs.append(_finished(spec, info, members, target, plain.for_networks(part.train)))
    run, *others = runs
    for known in others:
        run.predictor.known, run.info.known = known.predictor, known.info
        run.predictor.known_groups = trained.predictor.known_groups
    return run
