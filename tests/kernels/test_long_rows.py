import torch
from torch import distributions as td
from torch.testing import assert_close

from bayesnn import kernels


def test_every_weight_of_a_long_row_counts_without_the_c_kernel():
    # The C kernel takes no float64, and torch's path adds up a row this long in parts.
    mean, log_std = torch.randn(2, 300_000, dtype=torch.float64)
    prior = torch.tensor([0.2, 0.7], dtype=torch.float64)
    expected = td.kl_divergence(td.Normal(mean, log_std.exp()), td.Normal(*prior)).sum()
    assert_close(kernels.gaussian_kl((mean, log_std, *prior)), expected)
