"""Choosing between moments and draws, by how well they agree on held-out rows."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.likelihoods import CategoricalLikelihood, Likelihood, NumericPrediction
from bayesnn.likelihoods.classes import BinaryPrediction, ClassPrediction
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.predicting.cutting import can_shuffle
from bayesnn.predicting.moments import NUM_SAMPLES, NoRuleError, moment_outputs
from bayesnn.predicting.predictor import Predictor
from bayesnn.sampling.calls import Inputs, cloned, common_length, device_of, take
from bayesnn.sampling.draws import sample_outputs, turns_of
from bayesnn.sampling.evaluating import evaluating, seeded_generators

# Moments must give this share of the epistemic uncertainty, and be as close as 32 draws would be.
_LEAST_SHARE, _MOST_SHARE = 0.7, 1.4
# The draws are a noisy reference. After each of these totals, a clear result ends the comparison.
_DRAWS = 48, 128, 320
_CLEAR_MISS = 1.7  # A limit that is missed by this factor needs no more draws.
# A share within the first factor of 1 needs no scale. One scale cannot mend more than the second.
_NEAR_ENOUGH, _MAX_SCALE = 1.2, 3.0
_DRAWS_IN_GROUP = 8
_MIN_ROWS, _MAX_OUTPUTS = 64, 2**17  # The latter for each draw.
_MAX_KEPT = 2**19  # Of the outputs of one batch and draw.
# Differences below this share of the values' size are rounding.
_ROUNDING = 1e-5


class Agreement(NamedTuple):
    """How moments compare with the exact prediction.

    Attributes:
        distance: from it, over the distance that 32 draws have.
        share: of its epistemic uncertainty.
    """

    distance: float
    share: float

    def is_within(self, slack: float = 1) -> bool:
        return self.distance <= slack and _LEAST_SHARE / slack <= self.share <= _MOST_SHARE * slack


def choose_method(predictor: Predictor, batches: Iterable[Inputs]) -> str:
    """Set the predictor's method from the first of these random batches, and say why."""
    predictor.drop_draws()
    predictor.method, predictor.variance_scale = "draws", 1.0
    model, likelihood = predictor.members[0]
    turn = turns_of(model)[0]
    if not turn.posteriors:
        if predictor.is_stochastic:
            return "It predicts by draws of its dropout."
        predictor.method = "moments"
        return "It has no posterior, so each network predicts in one plain pass."
    by_draws = f"It predicts by {predictor.num_samples} fixed draws"
    try:
        if all(isinstance(posterior, CorrelatedPosterior) for posterior in turn.posteriors):
            predictor.predict(next(iter(batches)), method="moments", batch_size=None)
            predictor.method = "moments"
            return "It predicts by moments, in the Laplace posterior's closed form."
        # The members have one design, so the first stands for all. Each must have rules, though.
        with evaluating(model) as state, turn.taken():
            chosen, moments = _first_outputs(model, likelihood, batches)
            state.restore()
            _require_rules_for_one_row(model, chosen[0])
            state.restore()
            agreement, scale = _compared(model, likelihood, chosen, moments)
        if len(predictor.members) > 1 or turn.mixture is not None:
            predictor.predict(chosen[0], method="moments", batch_size=None)
    except NoRuleError as error:
        return f"{by_draws}, as {str(error).partition(';')[0]}."
    except Exception as error:  # This must not lose a training. A model's own fault shows again.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:120].rstrip(".")
        return f"{by_draws}, as the pass of moments failed ({reason})."
    error_text = f"at {agreement.distance:.1f} times the error of"
    closeness = "with no more error than" if agreement.distance <= 1 else error_text
    figures = f"{agreement.share:.0%} of the epistemic uncertainty, {closeness} {NUM_SAMPLES} draws"
    if not agreement.is_within():
        return f"{by_draws}, as on validation rows moments gave {figures}."
    predictor.method, predictor.variance_scale = "moments", scale
    scaled = "" if scale == 1 else f", with their variance scaled by {scale:.2f} to match draws,"
    return f"It predicts by moments, in one pass. On validation rows{scaled} they gave {figures}."


def _first_outputs(
    model: nn.Module, likelihood: Likelihood, batches: Iterable[Inputs]
) -> tuple[list[Inputs], list[Tensor]]:
    """Enough batches to judge by, and their outputs by moments."""
    chosen, outputs = [], []
    for whole in batches:
        is_cut = (common_length(whole) or 0) > _MIN_ROWS and can_shuffle(model, whole, _MIN_ROWS)
        chosen.append(take(whole, slice(_MIN_ROWS)) if is_cut else whole)
        outputs.append(_moments(model, likelihood, chosen[-1]))
        rows = sum(each.shape[1] for each in outputs if each.ndim > 1)
        if rows >= _MIN_ROWS or sum(each[0].numel() for each in outputs) >= _MAX_OUTPUTS:
            break
    return chosen, outputs


def _compared(
    model: nn.Module, likelihood: Likelihood, batches: list[Inputs], moments: list[Tensor]
) -> tuple[Agreement, float]:
    """The agreement, under a scale on the moments' variance, and that scale."""
    unscaled, draws = _summary(likelihood, moments), [each[:0] for each in moments]

    def at_scale(scale: float) -> Agreement:
        scaled = _summary(likelihood, (_moments(model, likelihood, x, scale) for x in batches))
        state.restore()
        return _agreement(likelihood, *scaled, draws)

    with evaluating(model) as state, seeded_generators(0, device_of(model)):
        for total in _DRAWS:
            for index, batch in enumerate(batches):
                more = sample_outputs(model, [batch], total - len(draws[index]), state)
                draws[index] = torch.cat([draws[index], _thinned(likelihood, more)])
            agreement, scale = _agreement(likelihood, *unscaled, draws), 1.0
            if not _is_near_one(share := agreement.share):
                agreement = at_scale(scale := _scale_for(share))
                # A confident classifier's epistemic uncertainty grows faster than the variance.
                if (share - 1) * (agreement.share - 1) < 0 and not _is_near_one(agreement.share):
                    agreement = at_scale(scale := _interpolated(scale, share, agreement.share))
                if total == _DRAWS[0] and agreement.is_within(_CLEAR_MISS):
                    continue  # A scale needs more draws than a check does.
            if agreement.is_within() or not agreement.is_within(_CLEAR_MISS):
                break
    return agreement, scale


def _is_near_one(share: float) -> bool:
    return 1 / _NEAR_ENOUGH <= share <= _NEAR_ENOUGH


def _scale_for(share: float) -> float:
    """If the share is in proportion to the variance."""
    return 1 / min(max(share, 1 / _MAX_SCALE), _MAX_SCALE)


def _interpolated(scale: float, unscaled_share: float, scaled_share: float) -> float:
    """The scale between 1 and `scale` that gives a share of 1, if that is a power of the scale."""
    start, end = (math.log(max(share, _ROUNDING)) for share in (unscaled_share, scaled_share))
    return scale ** (start / (start - end))


def _require_rules_for_one_row(model: nn.Module, batch: Inputs) -> None:
    """One row may take another path, as where `squeeze()` drops its dimension."""
    if (common_length(batch) or 0) > 1:
        try:
            moment_outputs(model, cloned(take(batch, slice(1))))
        except NoRuleError:
            raise
        except (RuntimeError, IndexError, ValueError):  # The model itself needs more rows.
            pass


def _moments(model: nn.Module, likelihood: Likelihood, batch: Inputs, scale: float = 1.0) -> Tensor:
    return _thinned(likelihood, moment_outputs(model, cloned(batch), variance_scale=scale))


def _thinned(likelihood: Likelihood, chunks: Iterable[Tensor]) -> Tensor:
    """The chunks, joined. Of a large map or text it keeps some positions, always the same ones."""
    parts = []
    for chunk in chunks:
        if chunk[0].numel() > _MAX_KEPT:
            if isinstance(likelihood, CategoricalLikelihood):
                chunk = chunk.movedim(likelihood.class_dim % (chunk.ndim - 1) + 1, -1).flatten(
                    1, -2
                )
            generator = torch.Generator().manual_seed(0)
            order = torch.randperm(chunk.shape[1], generator=generator, device="cpu")
            chunk = chunk[:, order[: max(_MAX_KEPT // chunk[0, 0].numel(), 2)].to(chunk.device)]
        parts.append(chunk)
    return torch.cat(parts)


def _agreement(
    likelihood: Likelihood, centre: Tensor, epistemic: float, draws: list[Tensor]
) -> Agreement:
    exact, exact_epistemic = _summary(likelihood, draws)
    groups = zip(*(each.split(_DRAWS_IN_GROUP) for each in draws), strict=True)
    spread = torch.stack([_summary(likelihood, group)[0] for group in groups]).std(0)
    # The mean absolute error of 32 draws, and of the moments, as a normal's is sqrt(2 / pi) stds.
    error = spread.mean().item() * math.sqrt(2 / math.pi * _DRAWS_IN_GROUP / NUM_SAMPLES)
    distance, size = (centre - exact).abs().mean().item(), exact.abs().mean().item()
    if max(error, distance) <= _ROUNDING * size:
        return Agreement(0.0, 1.0)
    if not (error > 0 and exact_epistemic > 0):
        return Agreement(math.inf, math.inf)
    # The reference has an error of its own, and its variance about its own mean is a little low.
    count = len(draws[0])
    squared = (distance / error) ** 2 - NUM_SAMPLES / count
    return Agreement(math.sqrt(max(squared, 0)), epistemic / exact_epistemic * (1 - 1 / count))


def _summary(likelihood: Likelihood, outputs: Iterable[Tensor]) -> tuple[Tensor, float]:
    """The probabilities or means of all the batches, flat, and their total epistemic part."""
    centres, total = [], 0.0
    for each in outputs:
        prediction = likelihood.combine([each])
        if isinstance(prediction, ClassPrediction | BinaryPrediction):
            centre, epistemic = prediction.probs, prediction.epistemic
        elif isinstance(prediction, NumericPrediction):
            centre, epistemic = prediction.mean, prediction.epistemic
        else:  # A user's distribution may have no mean.
            epistemic, centre = torch.var_mean(each.float(), 0, correction=0)
        centres.append(centre.flatten())
        total += epistemic.sum().item()
    return torch.cat(centres), total
