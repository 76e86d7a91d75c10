import pytest
import torch
from scipy import stats
from sklearn import metrics
from torch import nn

import bayesnn as bnn
from bayesnn.training.validation import validate
from tests.helpers import Z, set_posterior

ONE_EPOCH = {"progress": False, "device": "cpu", "seed": 0, "epochs": 1}


def test_the_nll_is_that_of_the_predictive_distribution():
    layer, draws = bnn.BayesianLinear(1, 1, bias=False), 1000
    q, data = layer.weight_posterior, (torch.ones(2, 1), torch.full((2,), 1.5))
    set_posterior(q, 0.5, 1.0)
    likelihood = bnn.GaussianLikelihood(0.5, learn_noise=False)
    (record,) = bnn.Trainer(layer, likelihood, val_samples=draws, **ONE_EPOCH).fit(data, data)
    mean, variance = q.mean.item(), q.std.item() ** 2
    density = stats.norm.pdf(1.5, mean, (variance + 0.25) ** 0.5)
    # N(y; w, s²)² = N(y; w, s² / 2) / (2 s √π), which gives the variance of a draw's density.
    second_moment = stats.norm.pdf(1.5, mean, (variance + 0.125) ** 0.5) / torch.pi**0.5
    error = ((second_moment / density**2 - 1) / draws) ** 0.5
    expected = -stats.norm.logpdf(1.5, mean, (variance + 0.25) ** 0.5)
    assert record["val_nll"] == pytest.approx(expected, abs=Z * error)


def test_the_accuracy_leaves_padding_out():
    model, x, y = nn.Linear(4, 3), torch.randn(20, 5, 4), torch.randint(3, (20, 5))
    y[::2, 2:] = -100
    (record,) = bnn.Trainer(model, objective=bnn.NLLLoss, **ONE_EPOCH).fit((x, y), (x, y))
    expected = metrics.accuracy_score(y[y >= 0], model(x).argmax(-1)[y >= 0])
    assert record["val_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["classes", "class weights", "binary", "numbers"])
def test_weights_apply_after_the_draws_are_averaged(kind):
    model = bnn.BayesianLinear(2, 1 if kind == "binary" else 2, init_std=1.0)
    x = torch.randn(30, 2)
    likelihood, y = {
        "binary": (bnn.BernoulliLikelihood(), torch.randint(2, (30, 1)).float()),
        "numbers": (bnn.GaussianLikelihood(), torch.randn(30, 2)),
    }.get(kind, (bnn.CategoricalLikelihood(), torch.randint(2, (30,))))

    def nll(likelihood, target):
        torch.manual_seed(0)
        return validate(model, likelihood, [(x, target)], 20)["val_nll"]

    tripled = likelihood, bnn.Weighted(y, torch.full((30,), 3.0))
    if kind == "class weights":
        tripled = bnn.CategoricalLikelihood(class_weights=[3, 3]), y
    assert nll(*tripled) == pytest.approx(3 * nll(likelihood, y), 1e-5)
