"""Lower bounds on the log evidence, log p(D), estimated on a whole data set."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError, require_count
from bayesnn.inference.batches import Batches, Data
from bayesnn.inference.predict import DEFAULT_BATCH_SIZE
from bayesnn.likelihoods import Likelihood, require_likelihood
from bayesnn.posteriors import Posterior, require_posteriors
from bayesnn.sampling.calls import call_model, device_of
from bayesnn.sampling.evaluating import evaluating
from bayesnn.sampling.holds import Hold, holding


@dataclass(frozen=True)
class Evidence:
    """Lower bounds on log p(D) and their parts, in nats, with Monte Carlo standard errors (`_se`).

        elbo = expected_log_likelihood - kl = expected_log_joint + entropy

    `importance_weighted` is a tighter bound (Burda et al. 2016). Where `effective_sample_size` is
    near 1, one draw dominates it and its standard error is rough.
    """

    elbo: float
    elbo_se: float
    expected_log_likelihood: float
    expected_log_likelihood_se: float
    kl: float
    kl_se: float
    expected_log_joint: float
    expected_log_joint_se: float
    entropy: float
    importance_weighted: float
    importance_weighted_se: float
    effective_sample_size: float
    num_data: int
    num_samples: int


def estimate_evidence(
    model: nn.Module,
    likelihood: Likelihood,
    data: Data,
    *,
    num_samples: int = 32,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> Evidence:
    """Estimate the ELBO and a tighter bound. Each draw of the weights serves all of the data.

    Args:
        model: a Bayesian model.
        likelihood: the one that it was trained with.
        data: its training data, as an (x, y) pair of tensors, a `Dataset` or a `DataLoader`.
        num_samples: draws of the weights, at least 2.
        batch_size: how many rows run at once.

    Returns:
        The bounds, as totals over the data.
    """
    require_likelihood(likelihood)
    require_count("num_samples", num_samples)
    if num_samples < 2:
        raise InputError("num_samples must be at least 2, to give a standard error")
    posteriors = require_posteriors(model)
    batches = Batches(data, batch_size, device_of(model))
    rows = []
    with evaluating(model):
        precise = [in_float64(posterior) for posterior in posteriors]
        entropy = sum(q.entropy().item() for q in precise)
        exact_kl = sum(q.kl().item() for q in precise if q.has_exact_kl)
        for _ in range(num_samples):
            kl, log_ratio, holds = exact_kl, 0.0, []
            for posterior, q in zip(posteriors, precise, strict=True):
                weights = q.draw()
                energy = q.prior.energy(q, weights)
                log_ratio -= (energy + q.log_prob(weights)).item()
                kl += 0 if q.has_exact_kl else (energy - q.entropy()).item()
                holds.append((posterior, Hold("weights", weights.to(posterior.mean))))
            with holding(holds):
                per_example = [likelihood.log_prob(call_model(model, x), y) for x, y in batches]
            log_probs = torch.cat([part.flatten() for part in per_example]).cpu().double()
            rows.append((log_probs.sum().item(), kl, log_ratio))

    log_likelihoods, kls, log_ratios = torch.tensor(rows, dtype=torch.float64).T
    log_weights = log_likelihoods + log_ratios
    return Evidence(
        *_mean_and_error(log_likelihoods - kls),
        *_mean_and_error(log_likelihoods),
        *_mean_and_error(kls),
        *_mean_and_error(log_likelihoods - kls - entropy),
        entropy,
        *_log_mean_exp_and_error(log_weights),
        effective_sample_size=1 / log_weights.softmax(0).square().sum().item(),
        num_data=len(log_probs),
        num_samples=num_samples,
    )


def in_float64(posterior: Posterior) -> Posterior:
    """A CPU copy in which sums over millions of weights keep their digits."""
    return copy.deepcopy(posterior).cpu().double()


def _mean_and_error(values: Tensor) -> tuple[float, float]:
    return values.mean().item(), (values - values[0]).std().item() / math.sqrt(len(values))


def _log_mean_exp_and_error(log_values: Tensor) -> tuple[float, float]:
    """The error is the jackknife's, from the estimates that each leave one value out."""
    count, nothing = len(log_values), log_values.new_full((1,), -math.inf)
    before = torch.cat([nothing, log_values[:-1]]).logcumsumexp(0)
    after = torch.cat([log_values[1:], nothing]).flip(0).logcumsumexp(0).flip(0)
    error = torch.logaddexp(before, after).std(correction=0).item() * math.sqrt(count - 1)
    return log_values.logsumexp(0).item() - math.log(count), error
