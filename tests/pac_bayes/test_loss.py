import math

import pytest
import torch
from scipy import optimize, special
from torch import distributions as td

import bayesnn as bnn
from tests.helpers import blobs, mlp


def bound(error, complexity):
    def excess(p):
        return special.rel_entr(error, p) + special.rel_entr(1 - error, 1 - p) - complexity

    return optimize.brentq(excess, error, 1 - 1e-16, xtol=1e-15)


@pytest.mark.parametrize(("beta", "sharpness"), [(1, 1), (0.3, 1), (1, 4)])
def test_the_loss_weighs_the_complexity_as_the_bound_does(beta, sharpness):
    model, (logits, y), count, delta = mlp(4, 4), blobs(), 2000, 0.1
    options = {"beta": beta, "delta": delta, "sharpness": sharpness}
    criterion = bnn.PACBayesLoss(model, bnn.CategoricalLikelihood(), count, **options).eval()
    criterion.running_error.fill_(0.1)
    kl = sum(
        td.kl_divergence(td.Normal(q.mean, q.std), td.Normal(0, 1)).sum().item()
        for _, q in bnn.named_posteriors(model)
    )
    complexity = (kl + math.log(2 * count**0.5 / delta)) / count
    by_error, by_complexity = optimize.approx_fprime([0.1, complexity], lambda a: bound(*a))
    smooth_error = 1 - special.softmax(sharpness * logits.numpy(), 1)[range(len(y)), y].mean()
    penalty = criterion(logits, y).item() - smooth_error
    # The loss finds the ratio of the slopes on a grid whose steps are 0.7% apart.
    assert penalty == pytest.approx(beta * complexity * by_complexity / by_error, rel=0.01)


def test_the_running_error_settles_on_the_error_rate_and_only_in_training():
    criterion = bnn.PACBayesLoss(mlp(2, 2), bnn.CategoricalLikelihood(), 100)
    logits, y = torch.tensor([[1.0, 0.0]] * 5), torch.tensor([0, 0, 0, 0, 1])
    for _ in range(400):
        criterion(logits, y)
    assert criterion.running_error.item() == pytest.approx(0.2, abs=1e-3)
    criterion.eval()(logits, 1 - y)
    assert criterion.running_error.item() == pytest.approx(0.2, abs=1e-3)
