"""Choosing the prior's std and the likelihood's parameters, around a fixed curvature.

`PriorSearch` starts from the evidence, and refines that by draws. A Gaussian's noise has a closed
form (`NoiseFit`). Other parameters, such as a dispersion, follow gradients (`LikelihoodFit`).
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from bayesnn.errors import overrides
from bayesnn.laplace.curvature import whitened
from bayesnn.likelihoods import GaussianLikelihood, Likelihood
from bayesnn.likelihoods.targets import matched_target
from bayesnn.posteriors import GaussianPrior, kl_divergence
from bayesnn.posteriors.correlated import CorrelatedPosterior
from bayesnn.predicting.batches import Batch, Batches, value_per_example
from bayesnn.predicting.width import Spread
from bayesnn.sampling.calls import call_model, cloned
from bayesnn.sampling.evaluating import seeded_generators

Sample = Sequence[Batch]

_LOG_PRECISIONS = -45.0, 45.0
# A search multiplies the prior's precision by this factor, at most this often.
_STEP, _MAX_STEPS = 3.0, 16
_TRAINING_DRAWS, _VALIDATION_DRAWS = 8, 16
# A step must lower the validation NLL by this many nats, as narrowing gives up uncertainty.
_MIN_VALIDATION_GAIN = 5e-4
# If every held-out example is easy, a narrower posterior always scores better, down to a point.
_MAX_NARROWINGS = 2
# The likelihood's parameters and the posterior alternate, until the stds move by less than this.
_MAX_ROUNDS, _CONVERGED = 12, 0.02
# For Rprop. A value stops once a step would gain less than this, in nats for each example.
_RPROP_FIRST_STEP, _RPROP_GROWTH, _RPROP_MAX_STEPS, _RPROP_MIN_GAIN = 0.1, 1.2, 300, 1e-7


class Scale(NamedTuple):
    """With the curvature divided by `noise`², the prior's std is `noise / sqrt(precision)`.

    For a Gaussian likelihood, `noise` is the factor on its std.
    """

    precision: float
    noise: float = 1.0


class PriorSearch:
    """Sets the stds and priors of a model's posteriors, from the curvature along their axes."""

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        posteriors: Sequence[CorrelatedPosterior],
        curvatures: Sequence[Tensor],
        fit: "NoiseFit | LikelihoodFit | None",
    ) -> None:
        self.model, self.likelihood, self.fit = model, likelihood, fit
        self.pairs = list(zip(posteriors, curvatures, strict=True))
        self.squared_norm = sum(
            q.mean.detach().cpu().double().square().sum().item() for q in posteriors
        )

    def run(self, sample: Sample, val_sample: Sample | None, num_data: int) -> None:
        """`sample` is part of the training data, which has `num_data` examples."""
        if isinstance(self.fit, LikelihoodFit):
            scale = self._with_likelihood(self.fit, sample, val_sample, num_data)
        else:
            scale = self._by_evidence()
            if not _is_gaussian(self.likelihood):
                scale = self._by_elbo(scale, sample, num_data)
            if val_sample is not None:
                scale = self._by_validation(scale, val_sample)
        self._apply(scale)
        if isinstance(self.fit, NoiseFit):
            self.fit.log_std.add_(math.log(scale.noise))

    def _apply(self, scale: Scale) -> None:
        prior_std = scale.noise / math.sqrt(scale.precision)
        for posterior, curvature in self.pairs:
            posterior.set_stds(scale.noise * (curvature + scale.precision).rsqrt(), prior_std)
            posterior.prior = GaussianPrior(std=prior_std)

    def _by_evidence(self, noise: float = 1.0) -> Scale:
        """The maximum of the Laplace evidence, by bisection on its slope in log precision."""
        curvature = torch.cat([values.flatten() for _, values in self.pairs])
        low, high = _LOG_PRECISIONS
        while high - low > 1e-6:
            middle = (low + high) / 2
            if isinstance(self.fit, NoiseFit):
                noise = self.fit.best_factor(math.exp(middle) * self.squared_norm)
            scale = Scale(math.exp(middle), noise)
            num_determined = (curvature / (curvature + scale.precision)).sum().item()
            is_rising = num_determined > scale.precision * self.squared_norm / scale.noise**2
            low, high = (middle, high) if is_rising else (low, middle)
        return scale

    def _by_elbo(self, scale: Scale, sample: Sample, num_data: int) -> Scale:
        """Narrow the prior for as long as the sampled ELBO rises.

        Where a classifier is sure of all its data, the curvature is near zero, and the Laplace
        evidence favours draws so wide that they misclassify it.
        """

        def loss(precision: float) -> float:
            spreads = self._spreads(Scale(precision, scale.noise), sample, _TRAINING_DRAWS)
            excess = torch.cat([spread.excess_nll(self.likelihood) for spread in spreads])
            return num_data * excess.mean().item() + kl_divergence(self.model).item()

        return Scale(_descend(loss, scale.precision, _STEP, 0.0), scale.noise)

    def _with_likelihood(
        self, fit: "LikelihoodFit", sample: Sample, val_sample: Sample | None, num_data: int
    ) -> Scale:
        """Fit the likelihood's parameters too. The curvature follows their Fisher information."""
        information = fit.information()

        def alternate(
            noise: float, choose: Callable[[float], Scale], refit: Callable[[Scale], None]
        ) -> Scale:
            for _ in range(_MAX_ROUNDS):
                refit(scale := choose(noise))
                noise = math.sqrt(information / now) if (now := fit.information()) else 1.0
                if abs(noise / scale.noise - 1) < _CONVERGED:
                    break
            return Scale(scale.precision, noise)

        start = alternate(
            1.0,
            lambda noise: self._by_elbo(self._by_evidence(noise), sample, num_data),
            lambda scale: fit.to_training_draws(self._spreads(scale, sample, _TRAINING_DRAWS)),
        )
        if val_sample is None:
            return start
        return alternate(
            start.noise,
            lambda noise: self._by_validation(Scale(start.precision, noise), val_sample),
            lambda scale: fit.to_validation_draws(
                self._spreads(scale, val_sample, _VALIDATION_DRAWS)
            ),
        )

    def _by_validation(self, start: Scale, sample: Sample) -> Scale:
        """From `start`, narrow or widen the prior for as long as the predictive NLL falls."""
        scores: dict[float, tuple[float, float]] = {}
        noise = 1.0 if isinstance(self.fit, NoiseFit) else start.noise  # `_score` finds a factor.

        def loss(precision: float) -> float:
            if precision not in scores:
                spreads = self._spreads(Scale(precision, noise), sample, _VALIDATION_DRAWS)
                scores[precision] = self._score(spreads)
            return scores[precision][0]

        precision = _descend(loss, start.precision, _STEP, _MIN_VALIDATION_GAIN, _MAX_NARROWINGS)
        if precision == start.precision:
            precision = _descend(loss, precision, 1 / _STEP, _MIN_VALIDATION_GAIN)
        return Scale(precision, noise * scores[precision][1])

    def _spreads(self, scale: Scale, sample: Sample, num_samples: int) -> list[Spread]:
        self._apply(scale)
        return [
            Spread.of(self.model, *batch, num_samples, seed) for seed, batch in enumerate(sample)
        ]

    @torch.no_grad()
    def _score(self, spreads: Sequence[Spread]) -> tuple[float, float]:
        """The mean predictive NLL, up to a constant, and the factor on the noise that gives it."""
        if not isinstance(self.fit, NoiseFit):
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
    min_gain: float,
    max_steps: int = _MAX_STEPS,
) -> float:
    """Multiply by `step` until that gains less than `min_gain`. It steps past a NaN."""
    points = (start * step**power for power in range(max_steps + 1))
    for (point, here), (_, ahead) in itertools.pairwise((p, loss(p)) for p in points):
        if math.isfinite(here) and not ahead < here - min_gain:
            return point
    return start * step**max_steps


def start_fit(
    model: nn.Module,
    likelihood: Likelihood,
    names: list[str],
    batches: Batches,
    sample: Iterable[Batch],
) -> "NoiseFit | LikelihoodFit | None":
    """Give the likelihood's parameters of these `names` first values, which the curvature needs.

    The result refines them during the `PriorSearch`.
    """
    if not names:
        return None
    if _is_gaussian(likelihood) and names == ["log_noise_std"]:
        return NoiseFit(model, likelihood, batches)
    outputs = [(call_model(model, cloned(inputs)), target) for inputs, target in sample]
    for output, target in outputs:
        likelihood.check_target(output, target)
    num_examples = batches.num_examples if value_per_example(model, likelihood, batches) else None
    parameters = [likelihood.get_parameter(name) for name in names]
    fit = LikelihoodFit(likelihood, parameters, outputs, num_examples)
    fit.to_means()
    return fit


def _is_gaussian(likelihood: Likelihood) -> bool:
    """If so, the Laplace approximation of the linearised model is exact."""
    methods = "distribution", "forward", "log_prob", "noise_std"
    is_changed = overrides(type(likelihood), GaussianLikelihood, *methods)
    return isinstance(likelihood, GaussianLikelihood) and not is_changed


class NoiseFit:
    """The training residuals of a Gaussian likelihood, in units of its noise."""

    def __init__(self, model: nn.Module, likelihood: Likelihood, batches: Batches) -> None:
        self.likelihood, self.sum_of_squares, self.num_values = likelihood, 0.0, 0
        self.log_std = likelihood.get_parameter("log_noise_std")
        # The search scales all outputs' noise alike, so each must first fit its own residuals.
        if self.log_std.ndim == 1 and (size := len(self.log_std)) not in (1, batches.num_examples):
            residuals = (self._residuals(call_model(model, cloned(x)), y) for x, y in batches)
            squares = torch.stack([r.reshape(-1, size).square().sum(0) for r in residuals]).sum(0)
            self.log_std.add_((squares / squares.max()).nan_to_num(1).clamp_min(1e-30).log() / 2)

    def add(self, output: Tensor, target: Tensor) -> None:
        residuals = self._residuals(output.detach(), target)
        self.sum_of_squares += residuals.square().sum().item()
        self.num_values += residuals.numel()

    def best_factor(self, weight_penalty: float) -> float:
        """The factor on the noise that maximises the evidence."""
        return math.sqrt(max((self.sum_of_squares + weight_penalty) / self.num_values, 1e-30))

    def _residuals(self, output: Tensor, target: Tensor) -> Tensor:
        normal: Normal = self.likelihood(output)
        return (matched_target(target, output.shape) - normal.loc) / normal.scale


class LikelihoodFit:
    """Sets `parameters`, which belong to `likelihood` and are frozen between fits.

    Args:
        outputs: the model's outputs at the means and the targets, for batches of the training data.
        num_examples: if given, a parameter with that many rows has a value for each example. One
            target cannot decide it, so those values all move alike.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        parameters: Sequence[Tensor],
        outputs: Sequence[tuple[Tensor, Tensor]],
        num_examples: int | None,
    ) -> None:
        self.likelihood, self.parameters, self.outputs = likelihood, parameters, outputs
        self.num_examples = num_examples

    def to_means(self) -> None:
        """By maximum likelihood."""
        self._minimize(self._nll_at_means)

    def to_training_draws(self, spreads: Sequence[Spread]) -> None:
        """By the ELBO. Residuals at the means are too small, as the network fits some noise."""

        def loss() -> Tensor:
            at_means = [self.likelihood.log_prob(s.centre, s.target).flatten() for s in spreads]
            return self._nll_at_means() + (torch.cat(at_means) - self._log_probs(spreads)).mean()

        self._minimize(loss)

    def to_validation_draws(self, spreads: Sequence[Spread]) -> None:
        """By the predictive NLL."""
        self._minimize(lambda: -self._log_probs(spreads).logsumexp(0).mean())

    @torch.enable_grad()
    def information(self) -> float:
        """The trace of the Fisher information at some outputs, by which the curvature scales."""
        output, target = self.outputs[0]
        output = output.detach().requires_grad_()
        with seeded_generators(0, output.device):
            values = whitened(self.likelihood, output, target)
            (grad,) = torch.autograd.grad(values, output, torch.randn_like(values))
        return grad.cpu().double().square().sum().item()

    def _nll_at_means(self) -> Tensor:
        log_probs = [self.likelihood.log_prob(*batch).flatten() for batch in self.outputs]
        return -torch.cat(log_probs).mean()

    def _log_probs(self, spreads: Sequence[Spread]) -> Tensor:
        return torch.cat([spread.log_probs(self.likelihood).flatten(1) for spread in spreads], 1)

    def _minimize(self, loss: Callable[[], Tensor]) -> None:
        """Rprop (Riedmiller and Braun 1993). It reads only signs, so it suits any units."""
        point = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        slope, step = self._slope(loss, point), torch.full_like(point, _RPROP_FIRST_STEP)
        for _ in range(_RPROP_MAX_STEPS):
            # A value whose best is at infinity, as a dispersion's can be, stops here too.
            is_moving = step * slope.abs() > _RPROP_MIN_GAIN
            if not is_moving.any():
                break
            ahead = point - step * slope.sign() * is_moving
            try:
                slope_ahead = self._slope(loss, ahead)
            except ValueError:  # A distribution has refused its arguments.
                slope_ahead = slope * math.nan
            if slope_ahead.isfinite().all():
                factor = torch.where(slope_ahead.sign() == slope.sign(), _RPROP_GROWTH, 0.5)
                point, slope, step = ahead, slope_ahead, (step * factor).where(is_moving, step)
            else:
                step = step / 2
        self._move_to(point)

    @torch.enable_grad()
    def _slope(self, loss: Callable[[], Tensor], point: Tensor) -> Tensor:
        """The gradient, or NaN where the loss is not finite."""
        self._move_to(point)
        try:
            for parameter in self.parameters:
                parameter.requires_grad_()
            value = loss()
            if not value.requires_grad:
                return torch.zeros_like(point)
            grads = torch.autograd.grad(value, self.parameters, materialize_grads=True)
        finally:
            self.likelihood.requires_grad_(False)
        slopes = [g.sum().expand_as(g) if g.shape[:1] == (self.num_examples,) else g for g in grads]
        return torch.cat([slope.flatten() for slope in slopes]).where(value.isfinite(), math.nan)

    @torch.no_grad()
    def _move_to(self, point: Tensor) -> None:
        parts = point.split([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
