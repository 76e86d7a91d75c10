import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import bayesnn as bnn
from bayesnn.evaluation.regression import crps

MIXTURES = {
    "one draw": lambda: (torch.zeros(1), torch.ones(1)),
    "few draws": lambda: (torch.tensor([-1.0, 2.0]), torch.tensor([0.5, 1.5])),
    "mostly noise": lambda: (0.2 * torch.randn(200), torch.ones(200)),
    "equal draws": lambda: (torch.zeros(200), torch.ones(200)),
    "unequal noise": lambda: (torch.randn(300), 0.3 + torch.rand(300)),
    "hardly any noise": lambda: (torch.randn(100), torch.full((100,), 1e-3)),
    "two modes": lambda: (torch.randn(300) + 20 * (torch.arange(300) % 2), torch.ones(300)),
    "a wild draw": lambda: (torch.cat([torch.randn(99), torch.tensor([1e3])]), torch.ones(100)),
}


def by_quadrature(means, stds, target):
    def squared_gap(x):
        return (special.ndtr((x - means) / stds).mean() - (x > target)) ** 2

    edges = np.unique(np.r_[target, means - 8 * stds, means + 8 * stds])
    return sum(integrate.quad(squared_gap, *edges[i : i + 2])[0] for i in range(len(edges) - 1))


@pytest.mark.parametrize("offset", [0.0, 1e4])
@pytest.mark.parametrize("name", MIXTURES)
def test_crps_matches_quadrature(name, offset):
    means, stds = MIXTURES[name]()
    means, target = means + offset, torch.tensor(0.25 + offset)
    expected = by_quadrature(means.double().numpy(), stds.double().numpy(), target.item())
    actual = crps(bnn.RegressionPrediction(means, stds), target)
    assert actual.item() == pytest.approx(expected, rel=1e-5)


def test_wide_and_narrow_targets_together_match_the_closed_form_and_its_gradient():
    means = torch.randn(80, 4, dtype=torch.float64, requires_grad=True)
    stds = torch.tensor([2.0, 0.01, 1.0, 0.1]).double().expand(80, 4)
    y = torch.randn(4).double()

    def mean_absolute(mean, std):
        return stats.foldnorm.mean(abs(mean) / std, scale=std)

    m, s = means.detach().numpy(), stds.numpy()
    spread = mean_absolute(m[:, None] - m, np.hypot(s[:, None], s)).mean((0, 1)) / 2
    actual = crps(bnn.RegressionPrediction(means, stds), y)
    expected = mean_absolute(m - y.numpy(), s).mean(0) - spread
    assert actual.tolist() == pytest.approx(expected, rel=1e-6)
    assert torch.autograd.gradcheck(
        lambda each: crps(bnn.RegressionPrediction(each, stds), y), means, fast_mode=True
    )


def test_the_work_is_linear_in_the_draws():
    class CountValues(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.count += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    means, counts = torch.randn(200, 5), []
    for repeats in 1, 3:
        prediction = bnn.RegressionPrediction(means.repeat(repeats, 1), torch.ones(5))
        with CountValues() as counter:
            crps(prediction, torch.zeros(5))
        counts.append(counter.count)
    assert counts[1] <= 3 * counts[0]
