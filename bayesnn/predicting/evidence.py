"""Lower bounds on the log evidence, log p(D), estimated on a whole data set."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bayesnn.errors import InputError, require_samples
from bayesnn.likelihoods import Likelihood, LikelihoodLike, as_likelihood
from bayesnn.likelihoods.heads import require_suitable_output
from bayesnn.likelihoods.pairing import resolve_likelihood
from bayesnn.likelihoods.targets import has_class_weights, require_present
from bayesnn.posteriors import Posterior, require_posteriors
from bayesnn.posteriors.slot import Hold
from bayesnn.predicting.batches import Batches, Data, aligned_after_prompt, scoring_batches
from bayesnn.predicting.cutting import BatchSize, require_batch_size
from bayesnn.predicting.loaders import without_resampling
from bayesnn.sampling.draws import DrawGuard, samples_each, turns_of
from bayesnn.sampling.evaluating import evaluating
from bayesnn.sampling.modes import holding


@dataclass(frozen=True)
class Evidence:
    """Lower bounds on log p(D) and their parts, in nats, with Monte Carlo standard errors (`_se`).

    Attributes:
        elbo: `expected_log_likelihood - kl`, and equally `expected_log_joint + entropy`.
        expected_log_likelihood: E_q[log p(D | w)].
        kl: KL(q ‖ p), exact where it has a closed form.
        expected_log_joint: E_q[log p(D | w) + log p(w)].
        entropy: H[q], which is exact.
        importance_weighted: a tighter bound (Burda et al. 2016).
        effective_sample_size: near 1, one draw dominates that bound and its error is rough.
        num_data: how many examples were scored.
        num_samples: how many draws scored them.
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
    likelihood: LikelihoodLike,
    data: Data,
    *,
    num_samples: int = 32,
    batch_size: BatchSize = "auto",
) -> Evidence:
    """Estimate the ELBO and a tighter bound. Each draw of the weights serves all of the data.

    Args:
        model: a Bayesian model.
        likelihood: the one that it was trained with.
        data: its training data, as an (x, y) pair of tensors, a `Dataset` or a `DataLoader`.
        num_samples: draws of the weights, at least 2.
        batch_size: how many rows run at once, as for `predict`.

    Returns:
        The bounds, as totals over the data. For a `Mixture`, each is the mean of its components'.
    """
    likelihood = resolve_likelihood(model, as_likelihood(likelihood))
    likelihood.require_set()
    require_samples(num_samples)
    require_batch_size(batch_size)
    if num_samples < 2:
        raise InputError("num_samples must be at least 2, to give a standard error")
    require_posteriors(model)
    if has_class_weights(likelihood):
        raise InputError("the evidence counts each example once; leave class_weights out")
    batches = scoring_batches(model, likelihood, without_resampling(data), batch_size, reach=0)
    turns, estimates = turns_of(model), []
    count = max(samples_each(num_samples, len(turns)), 2)
    for turn in turns:
        with turn.taken():
            estimates.append(_evidence(model, turn.posteriors, likelihood, batches, count))
    return mean_evidence(estimates)


def mean_evidence(parts: Sequence[Evidence]) -> Evidence:
    """Average several lower bounds on one evidence. The result is a lower bound too."""
    if len(parts) == 1:
        return parts[0]
    columns = {name: [getattr(part, name) for part in parts] for name in asdict(parts[0])}
    totals = {k: math.hypot(*v) if k.endswith("_se") else sum(v) for k, v in columns.items()}
    means: dict[str, Any] = {name: total / len(parts) for name, total in totals.items()}
    means.update(num_data=parts[0].num_data, num_samples=totals["num_samples"])
    return Evidence(**means)


def _evidence(
    model: nn.Module,
    posteriors: Sequence[Posterior],
    likelihood: Likelihood,
    batches: Batches,
    num_samples: int,
) -> Evidence:
    rows: list[tuple[float, float, float]] = []
    with evaluating(model) as state:
        guard = DrawGuard(state)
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
            per_example: list[Tensor] = []
            with holding(holds):
                for inputs, target in batches:
                    output = guard.call(model, inputs)
                    if not rows and not per_example:
                        require_suitable_output(model, inputs, output, likelihood, has_targets=True)
                    output, scored = aligned_after_prompt(model, likelihood, output, target)
                    per_example.append(likelihood.log_prob(output, scored))
                    if not rows and per_example[-1].isnan().any():
                        require_present(target)  # A user's likelihood may not check for NaN.
            guard.end_draw()
            log_probs = torch.cat([part.flatten() for part in per_example]).cpu().double()
            rows.append((log_probs.sum().item(), kl, log_ratio))

    log_likelihoods, kls, log_ratios = torch.tensor(rows, dtype=torch.float64, device="cpu").T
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
    """A CPU copy in float64, in which sums over millions of weights stay precise."""
    return copy.deepcopy(posterior).cpu().double()


def _mean_and_error(values: Tensor) -> tuple[float, float]:
    return values.mean().item(), (values - values[0]).std().item() / math.sqrt(len(values))


def _log_mean_exp_and_error(log_values: Tensor) -> tuple[float, float]:
    """The error is the jackknife's, from the estimates that each leave one value out."""
    count, log_zero = len(log_values), log_values.new_full((1,), -math.inf)
    before = torch.cat([log_zero, log_values[:-1]]).logcumsumexp(0)
    after = torch.cat([log_values[1:], log_zero]).flip(0).logcumsumexp(0).flip(0)
    error = torch.logaddexp(before, after).std(correction=0).item() * math.sqrt(count - 1)
    return log_values.logsumexp(0).item() - math.log(count), error
