import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bayesnn.pipeline.table_network import Bins, TableDesign, TableNetwork, bin_edges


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
    ramps = Bins([[], [0.0, 1.0, 3.0]])(torch.tensor([[9, -1], [9, 0.5], [9, 2], [9, 7]]))
    assert (2 * ramps).tolist() == [[0, 0], [0.5, 0], [1, 0.5], [1, 1]]


@pytest.mark.parametrize("kind", ["linear", "smooth", "binned"])
def test_a_wild_input_gives_a_tame_output(kind):
    design = TableDesign(kind=kind, edges=[[0.0, 1.0]] if kind == "binned" else [])
    assert TableNetwork(design, 1, [8], 1)(torch.tensor([[1e30]])).abs().item() < 1000
