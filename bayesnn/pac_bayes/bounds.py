"""The PAC-Bayes-kl bound, in float64 and rounded up."""

import math

from bayesnn.errors import InputError, require_count, require_fraction

DELTA, DELTA_MC = 0.025, 0.01
MIN_EXAMPLES = 8
# Far above the rounding error of `binary_kl`, and far below any digit that matters.
_SLACK = 1e-14


def binary_kl(q: float, p: float) -> float:
    """KL(Bernoulli(q) ‖ Bernoulli(p)), for 0 < p < 1."""
    errors = q * math.log(q / p) if q > 0 else 0.0
    return errors + ((1 - q) * (math.log1p(-q) - math.log1p(-p)) if q < 1 else 0.0)


def kl_inverse(q: float, budget: float) -> float:
    """Invert the KL between two Bernoulli distributions.

    Args:
        q: an observed error rate, from 0 to 1.
        budget: a KL in nats.

    Returns:
        The largest p with kl(q ‖ p) ≤ budget, never rounded down.
    """
    if not (0 <= q <= 1 and budget >= 0):
        raise InputError(f"kl_inverse needs 0 ≤ q ≤ 1 and budget ≥ 0, got {q!r} and {budget!r}")
    low, high = q, 1.0
    while low < (middle := (low + high) / 2) < high:
        if binary_kl(q, middle) > budget * (1 + _SLACK) + _SLACK:
            high = middle
        else:
            low = middle
    return high


def confidence_cost(num_data: int, delta: float) -> float:
    """ln(2√n / delta), which the bound adds to the KL (Maurer 2004)."""
    return math.log(2 * math.sqrt(num_data) / delta)


def risk_bound(
    empirical_risk: float,
    kl: float,
    num_data: int,
    num_draws: int,
    *,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    num_priors: int = 1,
) -> float:
    """A bound on the Gibbs classifier's true risk, with probability 1 - delta - delta_mc:

        kl⁻¹(kl⁻¹(empirical_risk, ln(1 / delta_mc) / num_draws), (kl + ln(2√n / delta)) / n)

    Args:
        empirical_risk: the share of errors among the draws.
        kl: KL(posterior ‖ prior), in nats.
        num_data: n, the number of examples.
        num_draws: how many predictions were scored, each with its own weights.
        delta: the chance that the bound fails through the data.
        delta_mc: the chance that it fails through the draws.
        num_priors: how many priors were tried. They share both deltas equally.

    Returns:
        The bound, from 0 to 1.
    """
    require_confidence(delta, delta_mc, num_priors)
    require_count("num_data", num_data)
    require_count("num_draws", num_draws)
    if num_data < MIN_EXAMPLES:
        raise InputError(f"the bound needs at least {MIN_EXAMPLES} examples, got {num_data}")
    if not kl >= 0:
        raise InputError(f"the KL must be zero or positive, got {kl}")
    exact_empirical_risk = kl_inverse(empirical_risk, math.log(num_priors / delta_mc) / num_draws)
    complexity = kl + confidence_cost(num_data, delta / num_priors)
    return kl_inverse(exact_empirical_risk, complexity / num_data)


def require_confidence(delta: float, delta_mc: float, num_priors: int) -> None:
    require_fraction("delta", delta)
    require_fraction("delta_mc", delta_mc)
    require_fraction("delta + delta_mc", delta + delta_mc)
    require_count("num_priors", num_priors)
