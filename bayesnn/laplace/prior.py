"""Choosing the prior's std, and a regression's noise, once the curvature is known."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnn.laplace.likelihood import LikelihoodFit
from bayesnn.likelihoods import Likelihood
from bayesnn.posteriors import GaussianPrior, kl_divergence
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.predicting.spread import Spread

Sample = Sequence[tuple[Any, Tensor]]

_LOG_PRECISIONS = -45.0, 45.0
_STEP, _MAX_STEPS = 3.0, 16
_TRAINING_DRAWS, _VALIDATION_DRAWS = 8, 16
# A narrower posterior must gain this much validation NLL, in nats, for the doubt that it gives up.
_LEAST_GAIN = 5e-4
# Where every held-out example is easy, less doubt always scores better, down to none at all.
_MAX_NARROWINGS = 2
# A likelihood's parameters and the posterior are fitted in turn, until the stds move by this share.
_MAX_TURNS, _SETTLED = 12, 0.02


class Scale(NamedTuple):
    """With the curvature divided by `noise`², the prior's std is `noise / sqrt(precision)`.

    For a Gaussian likelihood, `noise` is the factor on its std.
    """

    precision: float
    noise: float = 1.0


class Residuals(NamedTuple):
    """The training errors of a regression whose noise is to be chosen, in units of that noise."""

    sum_of_squares: float
    num_values: int


class PriorSearch:
    """Holds a model's posteriors, with the curvature along each of their axes."""

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        posteriors: Sequence[CorrelatedPosterior],
        curvatures: Sequence[Tensor],
        residuals: Residuals | None,
    ) -> None:
        self.model, self.likelihood, self.residuals = model, likelihood, residuals
        self.pairs = list(zip(posteriors, curvatures, strict=True))
        self.norm = sum(q.mean.detach().cpu().double().square().sum().item() for q in posteriors)

    def apply(self, scale: Scale) -> None:
        prior_std = scale.noise / math.sqrt(scale.precision)
        for posterior, curvature in self.pairs:
            posterior.set_stds(scale.noise * (curvature + scale.precision).rsqrt(), prior_std)
            posterior.prior = GaussianPrior(std=prior_std)

    def by_evidence(self, noise: float = 1.0) -> Scale:
        """The maximum of the Laplace evidence. Its slope in log precision only falls."""
        curvature = torch.cat([values.flatten() for _, values in self.pairs])
        low, high = _LOG_PRECISIONS
        while high - low > 1e-6:
            middle = (low + high) / 2
            scale = self._with_best_noise(Scale(math.exp(middle), noise))
            num_determined = (curvature / (curvature + scale.precision)).sum().item()
            is_rising = num_determined > scale.precision * self.norm / scale.noise**2
            low, high = (middle, high) if is_rising else (low, middle)
        return scale

    def narrowed(self, scale: Scale, sample: Sample, num_data: int) -> Scale:
        """Narrow the prior for as long as the sampled ELBO rises.

        Where a classifier is sure of all its data, the curvature is near zero, and the Laplace
        evidence favours draws so wide that they misclassify it.
        """

        def loss(precision: float) -> float:
            spreads = self._spreads(Scale(precision, scale.noise), sample, _TRAINING_DRAWS)
            excess = torch.cat([spread.excess_nll(self.likelihood) for spread in spreads])
            return num_data * excess.mean().item() + kl_divergence(self.model).item()

        return Scale(_descend(loss, scale.precision, _STEP, 0.0), scale.noise)

    def with_likelihood(
        self, fit: LikelihoodFit, sample: Sample, val_sample: Sample | None, num_data: int
    ) -> Scale:
        """Fit the likelihood's parameters too. The curvature follows their Fisher information."""
        information = fit.information()

        def settled(
            noise: float, choose: Callable[[float], Scale], refit: Callable[[Scale], None]
        ) -> Scale:
            for _ in range(_MAX_TURNS):
                refit(scale := choose(noise))
                noise = math.sqrt(information / now) if (now := fit.information()) else 1.0
                if abs(noise / scale.noise - 1) < _SETTLED:
                    break
            return Scale(scale.precision, noise)

        start = settled(
            1.0,
            lambda noise: self.narrowed(self.by_evidence(noise), sample, num_data),
            lambda scale: fit.to_training_draws(self._spreads(scale, sample, _TRAINING_DRAWS)),
        )
        if val_sample is None:
            return start
        return settled(
            start.noise,
            lambda noise: self.by_validation(Scale(start.precision, noise), val_sample),
            lambda own: fit.to_validation_draws(self._spreads(own, val_sample, _VALIDATION_DRAWS)),
        )

    def by_validation(self, start: Scale, sample: Sample) -> Scale:
        """From `start`, go the way in which the predictive NLL falls, until it hardly does."""
        found: dict[float, tuple[float, float]] = {}
        noise = start.noise if self.residuals is None else 1.0  # Else `_score` finds it.

        def loss(precision: float) -> float:
            if precision not in found:
                spreads = self._spreads(Scale(precision, noise), sample, _VALIDATION_DRAWS)
                found[precision] = self._score(spreads)
            return found[precision][0]

        precision = _descend(loss, start.precision, _STEP, _LEAST_GAIN, _MAX_NARROWINGS)
        if precision == start.precision:
            precision = _descend(loss, precision, 1 / _STEP, _LEAST_GAIN)
        return Scale(precision, noise * found[precision][1])

    def _with_best_noise(self, scale: Scale) -> Scale:
        if self.residuals is None:
            return scale
        sum_of_squares, num_values = self.residuals
        variance = (sum_of_squares + scale.precision * self.norm) / num_values
        return Scale(scale.precision, math.sqrt(max(variance, 1e-30)))

    def _spreads(self, scale: Scale, sample: Sample, num_samples: int) -> list[Spread]:
        self.apply(scale)
        return [
            Spread.of(self.model, *batch, num_samples, seed) for seed, batch in enumerate(sample)
        ]

    @torch.no_grad()
    def _score(self, spreads: Sequence[Spread]) -> tuple[float, float]:
        """The NLL of each example, up to a constant, and the factor on the noise that gives it."""
        if self.residuals is None:
            log_probs = torch.cat([s.log_probs(self.likelihood).flatten(1) for s in spreads], 1)
            return -log_probs.logsumexp(0).mean().item(), 1.0
        # The factor scales the draws' changes too, so its best value has a closed form.
        errors, variances = [], []
        for centre, changes, target in spreads:
            noise = self.likelihood(centre).scale.detach()
            errors.append((target.reshape(centre.shape) - centre).flatten())
            variances.append((noise.square() + changes.square().mean(0)).flatten())
        variance = torch.cat(variances)
        factor = (torch.cat(errors).square() / variance).mean().clamp_min(1e-30)
        return (factor * variance).log().mean().item() / 2, factor.sqrt().item()


def _descend(
    loss: Callable[[float], float],
    start: float,
    step: float,
    least_gain: float,
    max_steps: int = _MAX_STEPS,
) -> float:
    """Multiply by `step` until that gains less than `least_gain`. A NaN loses to anything."""
    points = (start * step**power for power in range(max_steps + 1))
    for (point, here), (_, ahead) in itertools.pairwise((p, loss(p)) for p in points):
        if math.isfinite(here) and not ahead < here - least_gain:
            return point
    return start * step**max_steps
