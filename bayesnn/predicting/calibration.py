"""Fitting a model's confidence to its errors on held-out rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnn.errors import InputError
from bayesnn.likelihoods import (
    AmountPrediction,
    ClassPrediction,
    NumericPrediction,
    PositivePrediction,
)
from bayesnn.likelihoods.prediction import N

_MAX_STEPS = 30
_MAX_TEMPERATURE = 5  # Its inverse is the lowest.
# Without a tail, a noise's scale stays between this and its inverse. On a few rows, the best NLL
# may come from a narrow spike at each draw.
_MAX_SCALE = 30
# Limits on the logarithm of the scale with a tail, and on that of a floor over the typical error.
_MAX_LOG_SCALE, _MIN_LOG_FLOOR = 8.0, -7.0
# The spread is the epistemic uncertainty, so it narrows only for a clear gain, in nats per example.
_MIN_SPREAD, _SPREAD_PENALTY = 0.4, 0.03
_MASKED_LOGIT = -1e30
_MIN_ERROR = 1e-6  # As a share of the predicted std.
_VALUES_AT_ONCE = 2**22
# See `Calibration.for_whole_mixture`.
_GAIN_PER_DISAGREEMENT, _MIN_SHARE = 3.0, 0.7


class Calibration(NamedTuple):
    """A temperature for logits, or for each numeric target, a change to the mean and the noise.

    `mean_correction` is added to a mean, or for a family that is never negative, to its logarithm.
    `spread` multiplies each draw's distance from the mean.

    The noise, be it a std, a scale or a dispersion, becomes hypot(scale × noise, floor). The floor
    is in the target's units, or for amounts and on a log scale, a share of the mean.

    With a tail, all draws start from their root mean square noise, and each is multiplied by
    exp(tail × z) for its own normal quantile z. Together they then have heavy tails. Amounts get
    theirs from `amount_tail`, which has each target's three `tail_` fields of `AmountPrediction`.
    """

    temperature: float = 1.0
    noise_scale: Sequence[float] = ()
    noise_floor: Sequence[float] = ()
    noise_tail: Sequence[float] = ()
    mean_correction: Sequence[float] = ()
    spread: Sequence[float] = ()
    amount_tail: Sequence[Sequence[float]] = ()

    @classmethod
    def fit_temperature(
        cls,
        logits: Tensor,
        labels: Tensor,
        weights: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> "Calibration":
        """Minimise the NLL of the mean prediction. `logits` is (draws, examples, classes).

        `labels` may be soft, and `weights` has one for each example. In a sample of the classes,
        `counts` says how many each stands for.
        """
        _require_finite(logits.masked_fill(logits.isneginf(), 0))  # A class may be masked.
        logits, is_soft = logits.clamp_min(_MASKED_LOGIT), labels.ndim > 1
        weights = torch.ones(len(labels), device=labels.device) if weights is None else weights
        # With no mistake to learn from, the temperature would fall without end.
        guesses = ClassPrediction.from_logits(logits.split(1)).probs.argmax(1)
        if (labels.gather(1, guesses[:, None]) == 1 if is_soft else labels == guesses).all():
            return cls()
        log_counts = 0 if counts is None else counts.log()
        rows = max(1, _VALUES_AT_ONCE // logits[:, 0].numel())

        def temperature(free: Tensor) -> Tensor:
            return _within(math.log(_MAX_TEMPERATURE), free).exp()

        def nll_terms(free: Tensor) -> Iterator[Tensor]:
            shares = (weights.double() / weights.sum()).split(rows)
            for chunk, chosen, share in zip(
                logits.split(rows, 1), labels.split(rows), shares, strict=True
            ):
                log_probs = (chunk.double() / temperature(free) + log_counts).log_softmax(-1)
                if is_soft:
                    yield -(log_probs.logsumexp(0) * chosen).sum(1) @ share
                else:
                    yield -log_probs[:, torch.arange(len(chosen)), chosen].logsumexp(0) @ share

        return cls(temperature(minimise(nll_terms, torch.zeros((), dtype=torch.float64))).item())

    @classmethod
    def fit_total(
        cls, prediction: NumericPrediction, targets: Tensor, weights: Tensor, groups: Tensor
    ) -> "Calibration":
        """Bring the predicted total of each target to within a standard error of the actual one.

        A mean is biased where the likelihood's shape is wrong, as a log-normal's often is. The gap
        is shrunk by the James–Stein factor, so that one due to chance alone changes little.
        """
        weights = (weights / weights.sum()).to(targets)
        errors = targets - prediction.mean
        gap, groups = weights @ errors, groups.unique(return_inverse=True)[1]
        by_group = torch.zeros_like(errors).index_add(0, groups, weights[:, None] * (errors - gap))
        gap = gap * (1 - by_group.square().sum(0) / gap.square()).nan_to_num().clamp_min(0)
        if not prediction.is_location_scale:
            gap = (gap / (weights @ prediction.mean)).clamp_min(1 / _MAX_SCALE - 1).log1p()
        return cls(mean_correction=gap.tolist())

    @classmethod
    def fit_noise(
        cls,
        prediction: NumericPrediction,
        targets: Tensor,
        components: int = 1,
        *,
        has_floor: bool = False,
        has_tail: bool = False,
        weights: Tensor | None = None,
        widen: Callable[[NumericPrediction], NumericPrediction] = lambda prediction: prediction,
    ) -> "Calibration":
        """Minimise the NLL of `targets`, which are in the prediction's units.

        A floor suits noise that depends on the input. A network that has fitted some training rows
        exactly would otherwise be far too sure near them. `widen` is what follows the calibration.

        With a tail it fits `spread` too. On nearly exact data, a mixture's networks disagree by
        more than their mean errs, and no noise could make up for that.
        """
        _require_finite(prediction.means)
        typical = _typical_error(prediction, targets)
        limit = _MAX_LOG_SCALE if has_tail else math.log(_MAX_SCALE)

        def parts(free: Tensor) -> tuple[Tensor, ...]:
            floor = typical * free[1].clamp(_MIN_LOG_FLOOR, _MAX_LOG_SCALE).exp()
            tail, narrowing = free[2:, : None if has_tail else 0].sigmoid()
            spread = 1 - (1 - _MIN_SPREAD) * narrowing
            return _within(limit, free[0]).exp(), has_floor * floor, tail, spread

        def nll_terms(free: Tensor) -> Iterator[Tensor]:
            *noise, spread = parts(free)
            calibrated = widen(_with_noise(_with_spread(prediction, spread), components, *noise))
            scores = calibrated.log_prob(targets).sum(1)
            mean = scores.mean() if weights is None else scores @ weights.to(scores) / weights.sum()
            yield _SPREAD_PENALTY * (1 - spread).sum() - mean

        start = prediction.means.new_tensor([[0], [-1], [0], [-1]]).repeat(1, targets.shape[1])
        scale, floor, tail, spread = (part.tolist() for part in parts(minimise(nll_terms, start)))
        return cls(1.0, scale, floor, tail, spread=spread)

    def for_whole_mixture(
        self, prediction: NumericPrediction, targets: Tensor, fold_stds: Tensor
    ) -> "Calibration":
        """Shrink a noise that was fitted out of fold, where one fold's networks predicted each row.

        New rows get the mean of every fold. That averages out their disagreement, and so errs less.
        The noise's variance falls in proportion to the disagreement's share of the error, and its
        std by at most 30%. `fold_stds` has the std between the folds' means, for each target.
        """
        between_folds = (fold_stds / _floor_unit(prediction)).mean(0)
        disagreement = (between_folds / _typical_error(prediction, targets)).square()
        share = (1 - _GAIN_PER_DISAGREEMENT * disagreement).clamp_min(_MIN_SHARE**2).sqrt()
        scale, floor = (share * share.new_tensor([self.noise_scale, self.noise_floor])).tolist()
        return self._replace(noise_scale=scale, noise_floor=floor)

    def on_logits(self, outputs: Iterable[Tensor]) -> Iterable[Tensor]:
        """The draws' outputs at this temperature."""
        return outputs if self.temperature == 1 else (part / self.temperature for part in outputs)

    def on_numbers(self, prediction: N, components: int = 1) -> N:
        """The prediction with this mean and noise. Each component's draws must lie together."""
        if any(self.mean_correction):
            means, change = prediction.means, prediction.means.new_tensor(self.mean_correction)
            is_shift = prediction.is_location_scale
            prediction = prediction.with_means(means + change if is_shift else means * change.exp())
        if not self.noise_scale:
            return prediction
        if self.amount_tail and isinstance(prediction, AmountPrediction):
            prediction = prediction.with_tail(*prediction.means.new_tensor(self.amount_tail).T)
        prediction = _with_spread(prediction, prediction.means.new_tensor(self.spread))
        parts = self.noise_scale, self.noise_floor, self.noise_tail
        return _with_noise(prediction, components, *map(prediction.means.new_tensor, parts))


def _require_finite(outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise InputError("the validation NLL is not finite; check the data for wild values")


def _with_spread(prediction: N, spread: Tensor) -> N:
    if not len(spread):
        return prediction
    mean = prediction.mean
    return prediction.with_means(mean + spread * (prediction.means - mean))


def _with_noise(prediction: N, components: int, scale: Tensor, floor: Tensor, tail: Tensor) -> N:
    squares = prediction.noise.square()
    if len(tail):
        squares, draws = squares.mean(0), len(prediction.means)
    noise = (scale.square() * squares + (floor * _floor_unit(prediction)).square()).sqrt()
    if len(tail):
        # The quantiles are dealt out in turn, so that each component has narrow and wide draws.
        ranks = [rank for first in range(components) for rank in range(first, draws, components)]
        z = noise.new_tensor([[[NormalDist().inv_cdf((rank + 0.5) / draws)]] for rank in ranks])
        noise = noise * (tail * z).exp()
    return prediction.with_noise(noise)


def _floor_unit(prediction: NumericPrediction) -> Tensor | float:
    return prediction.mean if isinstance(prediction, PositivePrediction) else 1.0


def _typical_error(prediction: NumericPrediction, targets: Tensor) -> Tensor:
    """The mean absolute error of each target, in the floor's unit, and never zero."""
    unit = _floor_unit(prediction)
    errors = (prediction.mean - targets).abs() / unit
    return errors.mean(0).clamp_min(_MIN_ERROR * (prediction.std / unit).mean(0))


def _within(limit: float, free: Tensor) -> Tensor:
    return limit * (free / limit).tanh()


@torch.enable_grad()
def minimise(terms: Callable[[Tensor], Iterable[Tensor]], start: Tensor) -> Tensor:
    """Where the sum of the terms is least, by L-BFGS. One term's graph is held at a time."""
    free = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([free], max_iter=_MAX_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = torch.zeros_like(free).sum()
        for term in terms(free):
            term.backward()
            total += term.detach()
        return total

    optimizer.step(loss)
    # The line search can overflow on a few rows that are predicted almost exactly.
    return free.detach() if free.isfinite().all() else start
