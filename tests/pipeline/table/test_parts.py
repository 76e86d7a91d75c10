import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesnn as bnn
from bayesnn.pipeline.table.network import Bins, TableDesign, TableNetwork, bin_edges
from bayesnn.pipeline.table.noise import fit_noise
from tests.helpers import Z, assert_mean


@given(st.lists(st.integers(-50, 50), min_size=1, max_size=200), st.integers(4, 20))
def test_edges_rise_and_span_the_values(values, count):
    edges = bin_edges(np.array(values, dtype=float), count)
    if len(set(values)) > 2:
        assert (edges[0], edges[-1]) == (min(values), max(values))
    assert edges == sorted(set(edges))
    assert len(edges) <= count + 1


def test_a_column_of_mostly_zeros_spends_its_bins_on_the_rest():
    values = np.r_[np.zeros(9000), np.arange(1, 1001)]
    assert bin_edges(values, 11) == pytest.approx(np.arange(0, 1001, 100), abs=2)


def test_each_ramp_rises_across_its_own_bin():
    found = Bins([[], [0.0, 1.0, 3.0]])(torch.tensor([[9, -1], [9, 0.5], [9, 2], [9, 7]]))
    assert (2 * found).tolist() == [[0, 0], [0.5, 0], [1, 0.5], [1, 1]]


@pytest.mark.parametrize("kind", ["linear", "smooth", "binned"])
def test_a_wild_input_gives_a_tame_output(kind):
    design = TableDesign(kind=kind, edges=[[0.0, 1.0]] if kind == "binned" else [])
    assert TableNetwork(design, 1, [8], 1)(torch.tensor([[1e30]])).abs().item() < 1000


@pytest.mark.parametrize("truth", [stats.norm(scale=3), stats.t(4, scale=3)], ids=["normal", "t"])
def test_the_fitted_noise_has_the_size_and_tails_of_the_errors(truth):
    count = 3000
    y = torch.tensor(truth.rvs((count, 1), random_state=0))
    raw = bnn.RegressionPrediction(
        *(fill(20, count, 1).double() for fill in (torch.zeros, torch.ones))
    )
    shaped = fit_noise(raw, y, components=2, is_fold=True).apply(raw, components=2)
    assert_mean(shaped.log_prob(y) - torch.tensor(truth.logpdf(y)), 0)
    for level in 0.5, 0.99:
        covered = 2 * truth.cdf(shaped.interval(level)[1][0].item()) - 1
        assert covered == pytest.approx(level, abs=Z * (level * (1 - level) / count) ** 0.5)


@pytest.mark.parametrize("value", [0.0, 5.0])
def test_exact_predictions_leave_the_noise_finite_and_positive(value):
    raw = bnn.RegressionPrediction(torch.full((4, 3, 1), value), torch.ones(4, 3, 1))
    stds = fit_noise(raw, raw.mean, components=2, is_fold=True).apply(raw, components=2).std
    assert ((stds > 0) & (stds < 0.1)).all()
