"""`certify`: a high-probability bound on a stochastic classifier's true error."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from bayesnn.errors import InputError, require_count
from bayesnn.inference.batches import Batches, Data
from bayesnn.inference.evidence import in_float64
from bayesnn.inference.predict import DEFAULT_BATCH_SIZE
from bayesnn.likelihoods import BernoulliLikelihood, CategoricalLikelihood
from bayesnn.pac_bayes.bounds import DELTA, DELTA_MC, require_confidence, risk_bound
from bayesnn.pac_bayes.gibbs import GibbsClassifier, is_wrong
from bayesnn.pac_bayes.soundness import (
    fixed_tensor_assumption,
    repeat_assumption,
    require_certifiable_data,
    require_certifiable_model,
)
from bayesnn.posteriors import require_posteriors
from bayesnn.sampling.calls import device_of, tensors_in

DEFAULT_NUM_DRAWS = 150_000
ASSUMPTIONS = (
    "The prior, the architecture and the preprocessing were chosen without the certification "
    "data, apart from a search that num_priors counts.",
    "The certification examples are independent draws from the distribution that the classifier "
    "will meet.",
    "Each prediction uses one fresh draw of all the weights, as under fixed_sample. The bound is "
    "not for the posterior mean, nor for an average over draws.",
)


@dataclass(frozen=True)
class Certificate:
    """A bound on a stochastic classifier's true error, with all that it is computed from.

    Attributes:
        risk_bound: the true error is at most this, with probability `confidence`.
        empirical_risk: the error over `num_draws` draws, on `num_data` examples.
        kl: KL(posterior ‖ prior), in nats.
        assumptions: what only the user can vouch for.
    """

    risk_bound: float
    confidence: float
    empirical_risk: float
    kl: float
    num_data: int
    num_draws: int
    delta: float
    delta_mc: float
    num_priors: int
    assumptions: tuple[str, ...]

    def __str__(self) -> str:
        rounded_up = math.ceil(self.risk_bound * 10_000) / 100
        return (
            f"With probability {self.confidence * 100:.10g}%, this stochastic classifier's true "
            f"error is at most {rounded_up:.2f}%.\n"
            f"Empirical risk {self.empirical_risk:.5f} over {self.num_draws:,} draws on "
            f"{self.num_data:,} examples; KL {self.kl:,.1f} nats.\nThis assumes:\n"
        ) + "\n".join(f"- {assumption}" for assumption in self.assumptions)


def certify(
    model: nn.Module,
    data: Data,
    *,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    num_passes: int | None = None,
    num_priors: int = 1,
    allow_repeats: bool = False,
) -> Certificate:
    """Bound the 0-1 risk of the Gibbs classifier, with probability 1 - delta - delta_mc.

    Args:
        model: a Bayesian classifier, with logits of shape (examples, classes) or (examples, 1).
        data: examples that the prior never saw. The posterior may have been trained on them.
        delta: the chance that the bound fails through the data.
        delta_mc: the chance that it fails through the draws.
        num_passes: independent draws per example; by default, enough for 150,000 in all.
        num_priors: how many priors were tried on this data. The bound pays for each.
        allow_repeats: vouch that identical examples are independent draws, not copies.

    Returns:
        The bound, with all that it was computed from and all that it assumes.
    """
    require_confidence(delta, delta_mc, num_priors)
    require_certifiable_model(model)
    require_certifiable_data(data)
    assumptions = (
        ASSUMPTIONS + fixed_tensor_assumption(model) + repeat_assumption(data, allow_repeats)
    )
    with torch.no_grad():
        kl = math.fsum(in_float64(q).kl().item() for q in require_posteriors(model))
    if not math.isfinite(kl):
        raise InputError(f"cannot certify: the KL is {kl}; the model's training has diverged")
    kl = max(kl, 0.0)
    errors, num_data, num_passes = gibbs_errors(model, data, num_passes)
    num_draws = num_data * num_passes
    risk = errors / num_draws
    bound = risk_bound(
        risk, kl, num_data, num_draws, delta=delta, delta_mc=delta_mc, num_priors=num_priors
    )
    confidence = 1 - delta - delta_mc
    return Certificate(
        bound, confidence, risk, kl, num_data, num_draws, delta, delta_mc, num_priors, assumptions
    )


def gibbs_errors(model: nn.Module, data: Data, num_passes: int | None) -> tuple[int, int, int]:
    """Count the errors, examples and passes, with new weights for each example in each pass."""
    batches = Batches(data, DEFAULT_BATCH_SIZE, device_of(model))
    if num_passes is None:
        num_passes = math.ceil(DEFAULT_NUM_DRAWS / (batches.num_examples or DEFAULT_NUM_DRAWS))
    require_count("num_passes", num_passes)
    # Which layers meet one row only can depend on the shape of an example.
    classifiers: dict[tuple[torch.Size, ...], GibbsClassifier] = {}
    errors = num_data = 0
    for inputs, target in batches:
        shapes = tuple(tensor.shape[1:] for tensor in tensors_in(inputs))
        classifier = classifiers.pop(shapes, None) or GibbsClassifier(model, inputs)
        classifiers = {shapes: classifier}
        for _ in range(num_passes):
            logits = classifier(inputs, len(target))
            errors += int(is_wrong(logits, target).sum())
        is_binary = logits.numel() == len(logits)
        (BernoulliLikelihood if is_binary else CategoricalLikelihood)().check_target(logits, target)
        num_data += len(target)
    return errors, num_data, num_passes
