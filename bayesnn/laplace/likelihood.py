"""Fitting a likelihood's own parameters, such as a scale or a dispersion, to a model's outputs."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bayesnn.laplace.whitening import whitened
from bayesnn.likelihoods import Likelihood
from bayesnn.predicting.spread import Spread
from bayesnn.sampling.evaluating import seeded_generators

_FIRST_STEP, _GROWTH, _MAX_STEPS = 0.1, 1.2, 300
_LEAST_GAIN = 1e-7  # In nats for each example.


class LikelihoodFit:
    """Sets `parameters`, which belong to `likelihood` and are frozen between fits.

    Args:
        outputs: the outputs at the means and the targets, for batches of the training data.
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
        """By the ELBO. A network fits some of its own noise, and the draws give that back."""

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
        slope, step = self._slope(loss, point), torch.full_like(point, _FIRST_STEP)
        for _ in range(_MAX_STEPS):
            # A value whose best is at infinity, as a dispersion's can be, stops here too.
            is_moving = step * slope.abs() > _LEAST_GAIN
            if not is_moving.any():
                break
            ahead = point - step * slope.sign() * is_moving
            try:
                slope_ahead = self._slope(loss, ahead)
            except ValueError:  # A distribution has refused its arguments.
                slope_ahead = slope * math.nan
            if slope_ahead.isfinite().all():
                factor = torch.where(slope_ahead.sign() == slope.sign(), _GROWTH, 0.5)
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
        return torch.cat([own.flatten() for own in slopes]).where(value.isfinite(), math.nan)

    @torch.no_grad()
    def _move_to(self, point: Tensor) -> None:
        parts = point.split([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
