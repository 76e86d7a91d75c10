import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

from bayesnn.pac_bayes import kl_inverse, risk_bound
from bayesnn.pac_bayes.objective import slope_ratio


def scipy_inverse(q, budget):
    def excess(p):
        return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - budget

    return optimize.brentq(excess, q, 1 - 1e-16, xtol=1e-15)


@given(st.just(0.0) | st.floats(1e-9, 0.9), st.floats(1e-7, 1))
def test_kl_inverse_matches_scipy_and_rounds_up(q, budget):
    inverse = kl_inverse(q, budget)
    assert inverse == pytest.approx(scipy_inverse(q, budget), abs=1e-9)
    with mpmath.workdps(60):
        q, p = mpmath.mpf(q), mpmath.mpf(inverse)
        assert (q and q * mpmath.log(q / p)) + (1 - q) * mpmath.log((1 - q) / (1 - p)) >= budget


def test_kl_inverse_at_the_edges():
    assert kl_inverse(1, 0.1) == kl_inverse(0.5, math.inf) == 1
    assert kl_inverse(0, 2) == pytest.approx(1 - math.exp(-2))


@pytest.mark.parametrize("priors", [1, 50])
def test_the_bound_is_its_formula_and_a_search_pays(priors):
    inner = scipy_inverse(0.02, math.log(priors / 0.01) / 9000)
    expected = scipy_inverse(inner, (40 + math.log(2 * 3000**0.5 * priors / 0.025)) / 3000)
    assert risk_bound(0.02, 40, 3000, 9000, num_priors=priors) == pytest.approx(expected)


@pytest.mark.parametrize(("error", "complexity"), [(0.01, 0.001), (0.1, 0.05), (0.4, 0.3)])
def test_the_objectives_weight_is_the_ratio_of_the_bounds_slopes(error, complexity):
    by_error, by_complexity = optimize.approx_fprime(
        [error, complexity], lambda a: scipy_inverse(*a)
    )
    ratio = slope_ratio(torch.tensor(error), torch.tensor(complexity))
    assert ratio.item() == pytest.approx(by_error / by_complexity, rel=0.01)
