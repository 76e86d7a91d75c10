import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from scipy import stats
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import LinearRegression, blobs, mlp


def test_the_loss_is_the_negative_elbo_per_example():
    model, (x, y) = mlp(4, 3), blobs()
    criterion = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), num_data=1000, beta=0.3)
    output = model(x)
    terms = criterion.terms(output, y)
    assert_close(terms.nll, F.cross_entropy(output, y))
    assert_close(terms.kl, bnn.kl_divergence(model))
    assert_close(criterion(output, y), terms.nll + 0.3 * terms.kl / 1000)


def test_the_criterion_owns_the_models_and_the_likelihoods_parameters():
    model = mlp(1, 1)
    counts = [
        len(list(bnn.ELBOLoss(model, bnn.GaussianLikelihood(learn_noise=learn), 1).parameters()))
        for learn in (True, False)
    ]
    assert counts == [5, 4]


@pytest.mark.parametrize(
    ("estimator", "beta"), [("weight", 1), ("local", 1), ("flipout", 1), ("local", 8)]
)
def test_linear_regression_reaches_the_mean_field_optimum(estimator, beta):
    """Over a fixed set of draws the loss is smooth, so L-BFGS finds its minimum."""
    task, draws = LinearRegression(), 4000
    layer = bnn.BayesianLinear(3, 1, bias=False, init_std=0.3, estimator=estimator).double()
    criterion = bnn.ELBOLoss(layer, task.likelihood, len(task.y), beta=beta)
    optimizer = torch.optim.LBFGS(
        criterion.parameters(), max_iter=40, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        torch.manual_seed(1)
        outputs = torch.vmap(lambda _: layer(task.x), randomness="different")(torch.empty(draws))
        loss = criterion(outputs.flatten(0, 1), task.y.repeat(draws))
        loss.backward()
        return loss

    optimizer.step(closure)
    mean, std = task.mean_field(beta)
    # The draws' own mean and std are off by about std / √draws.
    tolerance = 5 * std / draws**0.5
    assert ((layer.weight_posterior.mean - mean).abs() < tolerance).all()
    assert ((layer.weight_posterior.std - std).abs() < tolerance).all()


def test_gaussian_likelihood_does_not_broadcast():
    output, target = torch.randn(5, 1), torch.randn(5)
    expected = torch.tensor(stats.norm.logpdf(target, output[:, 0], 0.5)).float()
    assert_close(bnn.GaussianLikelihood(0.5).log_prob(output, target), expected)
    with pytest.raises(bnn.InputError, match=r"shape \(5, 2\), got \(5,\)"):
        bnn.GaussianLikelihood().log_prob(torch.randn(5, 2), target)


def test_likelihoods_sum_over_an_examples_own_dimensions():
    output, labels = torch.randn(2, 4, 3), torch.randint(4, (2, 3))
    assert_close(
        bnn.CategoricalLikelihood(class_dim=1).log_prob(output, labels),
        -F.cross_entropy(output, labels, reduction="none").sum(1),
    )
    output, bits = torch.randn(5, 2), torch.randint(2, (5, 2))
    assert_close(
        bnn.BernoulliLikelihood().log_prob(output, bits),
        -F.binary_cross_entropy_with_logits(output, bits.float(), reduction="none").sum(1),
    )
    output, target = torch.randn(5, 4), torch.randn(5, 2)
    expected = stats.norm.logpdf(target, output[:, :2], F.softplus(output[:, 2:]) + 1e-6).sum(1)
    assert_close(
        bnn.HeteroscedasticGaussianLikelihood().log_prob(output, target),
        torch.tensor(expected).float(),
    )


@pytest.mark.parametrize("label", [3, -1, 0.5])
def test_labels_out_of_range_are_named(label):
    with pytest.raises(bnn.InputError, match=f"label {label} is out of range"):
        bnn.CategoricalLikelihood().log_prob(torch.zeros(1, 3), torch.tensor([label]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_data": 0}, "num_data must be positive"),
        ({"beta": -1}, "beta must be"),
        ({"model": torch.nn.Linear(1, 1)}, "no Bayesian layer"),
        ({"likelihood": bnn.CategoricalLikelihood}, "likelihood must be an object"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"model": mlp(1, 2), "likelihood": bnn.CategoricalLikelihood(), "num_data": 5}
    with pytest.raises(bnn.InputError, match=message):
        bnn.ELBOLoss(**good | change)


def test_importing_the_package_loads_torch_alone():
    heavy = "torchvision matplotlib pandas pydantic safetensors scipy sklearn yaml"
    code = f"import sys, bayesnn; print(set({heavy.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_next_token_and_padding_match_cross_entropy():
    output, labels = torch.randn(2, 4, 5), torch.tensor([[1, 2, 3, 4], [0, 1, -100, -100]])
    expected = F.cross_entropy(output[:, :-1].mT, labels[:, 1:], reduction="none").sum(1)
    assert_close(bnn.CategoricalLikelihood(next_token=True).log_prob(output, labels), -expected)


def test_nll_loss_is_the_cross_entropy_and_reports_no_kl():
    model, (x, y) = mlp(4, 3), blobs()
    output = model(x)
    terms = bnn.NLLLoss(model, bnn.CategoricalLikelihood(), 1000, beta=0.3).terms(output, y)
    expected = F.cross_entropy(output, y)
    assert_close(tuple(terms), (expected, expected, torch.tensor(0.0)))
