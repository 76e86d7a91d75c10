"""A training objective whose gradient follows the risk certificate's."""

import torch
from torch import Tensor, nn

from bayesnn.elbo import LossTerms, Objective
from bayesnn.errors import InputError, require_fraction, require_positive
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood, Likelihood
from bayesnn.likelihoods.checks import check_scoring
from bayesnn.likelihoods.targets import Target, Weighted, has_class_weights, is_ignored
from bayesnn.pac_bayes.bounds import DELTA, confidence_cost
from bayesnn.pac_bayes.gibbs import is_wrong
from bayesnn.posteriors import kl_divergence, require_posteriors
from bayesnn.sampling.calls import logits_of

_ERROR_MOMENTUM = 0.02


class PACBayesLoss(Objective):
    """A loss that descends the certificate's bound, kl⁻¹(error, complexity):

        loss = smooth error + beta * complexity / λ,    complexity = (KL + ln(2√n / delta)) / n

    λ is the ratio of the bound's slopes in its two arguments, at the running 0-1 error. The
    smooth error is 1 - p(y | sharpness * logits), a sigmoid of the margin.

    Args:
        model: a Bayesian classifier.
        likelihood: categorical or Bernoulli.
        num_data: n, the number of examples that will be certified on.
        beta: the weight of the complexity.
        delta: as for `certify`.
        sharpness: the steepness of the smooth error.

    Example:
        Trainer(model, objective=PACBayesLoss).fit(data)
        certify(model, data)
    """

    running_error: Tensor

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood,
        num_data: int,
        *,
        beta: float = 1.0,
        delta: float = DELTA,
        sharpness: float = 1.0,
    ) -> None:
        super().__init__(model, likelihood, num_data, beta=beta)
        if not isinstance(likelihood, CategoricalLikelihood | BernoulliLikelihood):
            raise InputError("the bound is on a classifier's error; use CategoricalLikelihood()")
        require_fraction("delta", delta)
        require_positive("sharpness", sharpness)
        self.delta, self.sharpness = delta, sharpness
        device = require_posteriors(model)[0].mean.device
        self.register_buffer("running_error", torch.tensor(0.5, device=device))

    def terms(self, output: object, target: Target) -> LossTerms:
        if isinstance(target, Weighted) or has_class_weights(self.likelihood):
            raise InputError("the bound counts each example once; leave the weights out")
        logits, kl = logits_of(output), kl_divergence(self.model)
        check_scoring(self.likelihood, logits)  # Check the logits before they are sharpened.
        smooth_error = 1 - self.likelihood.log_prob(self.sharpness * logits, target).exp().mean()
        complexity = (kl + confidence_cost(self.num_data, self.delta)) / self.num_data
        with torch.no_grad():
            nll = self.nll(logits, target)
            if self.training:
                is_scored = ~is_ignored(target.flatten(), self.likelihood.ignore_index)  # type: ignore[arg-type]
                wrong = (is_wrong(logits, target) & is_scored).to(self.running_error.dtype)
                error = wrong.sum() / is_scored.sum().clamp_min(1)
                self.running_error.lerp_(error, _ERROR_MOMENTUM)
            ratio = slope_ratio(self.running_error, complexity)
        return LossTerms(smooth_error + self.beta * complexity / ratio, nll, kl)


def slope_ratio(error: Tensor, complexity: Tensor) -> Tensor:
    """The slope of kl⁻¹(error, complexity) in `error`, over its slope in `complexity`.

    kl⁻¹ is the least of Catoni's bounds (1 - exp(-λ error - complexity)) / (1 - exp(-λ)), so the
    ratio is the best λ. A grid finds it in a few operations, with no value read back.
    """
    grid = 10 ** torch.linspace(-2, 1, 1024, device=error.device)  # MPS has no logspace.
    bounds = torch.expm1(-grid * error - complexity) / torch.expm1(-grid)
    return grid.gather(0, bounds.argmin(0, keepdim=True)).squeeze(0)
