"""Training and calibrating the candidates for a table."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bayesnn import environment as env
from bayesnn.data.splits import Splits
from bayesnn.evaluation.regression import crps
from bayesnn.groups.ids import standard_error
from bayesnn.likelihoods import ClassPrediction, RegressionPrediction
from bayesnn.likelihoods.lognormal import OnLogScale
from bayesnn.pipeline.calibration import (
    class_logits,
    held_noise_curves,
    set_noise,
    set_temperature,
    temperature_curve,
)
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import VALUES_AT_ONCE, FitInfo, FittedModel, rescaled
from bayesnn.pipeline.models import Member, build_member
from bayesnn.pipeline.table.designs import candidates
from bayesnn.pipeline.table.folds import Rows, num_folds, out_of_fold, pools_validation
from bayesnn.pipeline.table.network import Bins, TableDesign
from bayesnn.pipeline.table.noise import fit_noise
from bayesnn.training.folds import Folded
from bayesnn.training.trainer import Trainer

log = logging.getLogger(__name__)

# The most rows that set the bins, that calibrate, and that give the history its validation NLL.
_DESIGN_ROWS, _HELD_OUT_ROWS, _HISTORY_ROWS = 50_000, 10_000, 1000
_NUM_SAMPLES = 40
# A linear model's few weights have further to go.
_LINEAR_LR_FACTOR = 3


def fit_table(
    config: RunConfig, splits: Splits, checkpoints: Callable[[str], Path | None]
) -> FittedModel:
    """Train each candidate, from the simplest up, and keep the last that is clearly better."""
    rows = Rows.that_train(config, splits)
    has_noise = splits.schema.targets and not config.has_counts
    noise = "input" if has_noise and config.noise != "constant" else "constant"
    best, least, seconds = None, torch.empty(0), 0.0
    for beta, design in candidates(config, splits, rows.last(_DESIGN_ROWS).x):
        name = f"beta-{beta}-{design.kind}"
        log.info("Training %s. Its val_nll is of single networks, before calibration.", name)
        own = config.model_copy(update={"beta": beta, "noise": noise})
        fitted = _train(own, splits, rows, design, checkpoints(name))
        with env.seeded(config.seed, env.pick_device(config.device)):
            losses, groups = _calibrate(fitted, splits, rows)
        measure = "CRPS, in stds of the target," if _is_gaussian(fitted) else "NLL"
        log.info("Held-out %s of %s: %.4f.", measure, name, losses.mean())
        seconds += fitted.info.train_seconds
        if best is None or _is_clear_gain(least - losses, groups):
            best, least, kept = fitted, losses, name
    assert best is not None
    log.info("Keeping %s.", kept)
    best.info.train_seconds = seconds
    return best


def _is_gaussian(fitted: FittedModel) -> bool:
    return issubclass(fitted.prediction_type, RegressionPrediction)


def _is_clear_gain(gains: Tensor, groups: Tensor) -> bool:
    """Whether the mean is over its standard error. On few rows, a bare win is mostly luck."""
    return bool(gains.mean() > standard_error(gains.numpy(), groups.numpy()))


def _holds_validation_apart(config: RunConfig, splits: Splits) -> bool:
    return len(splits.val[1]) > 0 and not pools_validation(config, splits)


def _train(
    config: RunConfig, splits: Splits, rows: Rows, design: TableDesign, out: Path | None
) -> FittedModel:
    members = _new_members(config, splits, rows.last(_DESIGN_ROWS), design)
    networks, likelihood = [member.model for member in members], members[0].likelihood
    folded, watched = Folded(networks, num_folds(config)), rows.last(_HISTORY_ROWS)
    if _holds_validation_apart(config, splits):
        watched = Rows.of(config, splits, "val")
    options = config.trainer_options()
    if design.kind == "linear":
        options["lr"] *= _LINEAR_LR_FACTOR
    history = Trainer(folded, likelihood, out=out, **options).fit(
        ((rows.x, rows.folds), rows.y),
        ((watched.x, watched.folds), watched.y),
        resume=out is not None,
    )
    for member in members:
        member.to(folded.learners.device).eval()
    folded.copy_into(networks)
    info = FitInfo.of(
        splits,
        beta=config.beta,
        noise="input" if config.noise == "input" else "constant",
        design=design,
        train_seconds=sum(record["seconds"] for record in history),
    )
    return FittedModel(config, info, members, history)


def _new_members(
    config: RunConfig, splits: Splits, rows: Rows, design: TableDesign
) -> list[Member]:
    with env.seeded(config.seed):
        members = [
            build_member(config, splits.schema, design=design) for _ in range(config.components)
        ]
    likelihood = members[0].likelihood
    if isinstance(likelihood, OnLogScale):
        likelihood.fit(rows.y, torch.div(*splits.schema.target_scale()))
    for member in members:
        member.likelihood = likelihood
    Bins.fit_all([m for member in members for m in member.modules() if isinstance(m, Bins)], rows.x)
    return members


def _calibrate(fitted: FittedModel, splits: Splits, rows: Rows) -> tuple[Tensor, Tensor]:
    """Calibrate if the config says so. Return each held-out row's NLL or scaled CRPS, and group."""
    schema, config = splits.schema, fitted.config
    is_fold = not _holds_validation_apart(config, splits)
    count = config.components // num_folds(config) if is_fold else config.components
    outputs = max(_NUM_SAMPLES, count) * len(schema.classes or schema.targets)
    rows = (rows if is_fold else Rows.of(config, splits, "val")).that_calibrate().balanced()
    rows = rows.last(min(_HELD_OUT_ROWS, max(VALUES_AT_ONCE // outputs, _HISTORY_ROWS)))

    def held_out(compute: Callable[[FittedModel, Tensor], Any]) -> Any:
        return out_of_fold(fitted, rows, compute) if is_fold else compute(fitted, rows.x)

    if schema.classes:
        (logits,) = held_out(lambda own, x: [torch.cat(list(class_logits(own, x)))])
        curve, errs = temperature_curve(logits, rows.y)
        temperature = set_temperature(fitted, curve) if config.calibrate and errs else 1
        return -ClassPrediction.from_logits([logits / temperature]).log_prob(rows.y), rows.groups
    fields = held_out(lambda own, x: own.unshaped(x, _NUM_SAMPLES))
    prediction, y = fitted.prediction_type(*fields), fitted.in_user_units(rows.y)
    if not _is_gaussian(fitted):  # Its tails are its own.
        if config.calibrate:
            set_noise(fitted, held_noise_curves(fitted, prediction, y))
        prediction = rescaled(prediction, fitted.info.noise_scale, fitted.info.noise_floor, schema)
        return -prediction.log_prob(y).mean(1), rows.groups
    if config.calibrate:
        fitted.info.noise_shape = fit_noise(prediction, y, count, is_fold)
        prediction = fitted.info.noise_shape.apply(prediction, count)
    return (crps(prediction, y) / schema.target_scale()[1]).mean(1), rows.groups
