"""A likelihood given as a function."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions, nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.likelihoods import as_likelihood


def gamma(output):
    return distributions.Gamma(5.0, 5 / output.exp())


def test_a_function_trains_and_predicts_with_no_other_code():
    x = torch.randn(500, 1)
    y, model = gamma(0.5 * x).sample(), bnn.BayesianLinear(1, 1)
    history = bnn.Trainer(model, gamma, epochs=20, lr=0.05).fit((x, y), (x, y))
    assert history[-1]["val_nll"] == pytest.approx(
        -gamma(0.5 * x).log_prob(y).mean().item(), abs=0.03
    )
    lower, upper = bnn.predict(model, x[:200], gamma, batch_size=64).interval(0.8)
    covered = ((lower < y[:200]) & (y[:200] < upper)).float().mean()
    assert covered == pytest.approx(0.8, abs=5 * (0.16 / 200) ** 0.5)
    assert bnn.Predictor(model, gamma)(x).mean.shape == y.shape
    assert bnn.estimate_evidence(model, gamma, (x, y)).elbo == pytest.approx(
        history[-1]["elbo"], 0.05
    )
    laplace = bnn.fit_posterior(bnn.to_deterministic(model), (x, y), gamma)
    assert (bnn.predict(laplace, x, gamma).epistemic > 0).all()
    with pytest.raises(bnn.InputError, match="trained with"):
        bnn.predict(model, x)


@pytest.mark.parametrize(
    ("function", "reference", "error"),
    [
        (lambda o: distributions.Laplace(o, 0.5), lambda o: stats.laplace(o, 0.5), 1e-6),
        (
            lambda o: distributions.LogNormal(o, 0.5),
            lambda o: stats.lognorm(0.5, 0, np.exp(o)),
            1e-6,
        ),
        (gamma, lambda o: stats.gamma(5, 0, np.exp(o) / 5), 5 * (0.09 / 10_000) ** 0.5),
    ],
)
def test_its_prediction_is_scipys_mixture(function, reference, error):
    outputs, y = torch.randn(4, 3).double(), np.array([0.5, 1, 2])
    prediction, each = as_likelihood(function).combine([outputs]), reference(outputs.numpy())
    assert_close(prediction.mean.numpy(), each.mean().mean(0))
    assert_close(prediction.std.numpy() ** 2, each.var().mean(0) + each.mean().var(0))
    assert_close(prediction.log_prob(y).numpy(), special.logsumexp(each.logpdf(y), 0) - math.log(4))
    assert np.allclose(each.cdf(prediction.quantile(0.9)).mean(0), 0.9, atol=error)


def test_draws_with_different_supports_have_quantiles():
    likelihood = as_likelihood(lambda output: distributions.Uniform(output, output + 1))
    assert likelihood.combine([torch.tensor([[0.0], [5.0]])]).quantile(0.75) == pytest.approx(5.5)


def test_a_known_distribution_gets_the_librarys_own_prediction():
    outputs = [torch.randn(3, 5, 4)]
    pairs = {
        bnn.CategoricalLikelihood: lambda output: distributions.Categorical(logits=output),
        bnn.BernoulliLikelihood: lambda output: distributions.Bernoulli(logits=output),
        bnn.GaussianLikelihood: lambda output: distributions.Normal(output, 1),
        bnn.StudentTLikelihood: lambda output: distributions.StudentT(4, output),
        bnn.PoissonLikelihood: lambda output: distributions.Poisson(output.exp()),
    }
    for kind, function in pairs.items():
        actual, expected = as_likelihood(function).combine(outputs), kind().combine(outputs)
        assert type(actual) is type(expected)
        assert_close(tuple(actual), tuple(expected))


def test_mistakes_are_named():
    model, x = bnn.BayesianLinear(1, 1), torch.ones(2, 1)
    for wrong in nn.MSELoss(), bnn.PoissonLikelihood, "poisson":
        with pytest.raises(bnn.InputError, match="or a function from"):
            bnn.ELBOLoss(model, wrong, 2)
    with pytest.raises(bnn.InputError, match="returned a Tensor"):
        bnn.predict(model, x, lambda output: output)
    with pytest.raises(bnn.InputError, match="calls for targets of shape"):
        bnn.ELBOLoss(model, gamma, 2)(model(x), torch.ones(2, 2))


def test_whole_numbers_score_as_floats_do():
    likelihood = as_likelihood(lambda output: distributions.Bernoulli(logits=output))
    output, y = torch.randn(6, 2), torch.randint(2, (6, 2))
    assert_close(likelihood.log_prob(output, y), likelihood.log_prob(output, y.float()))


def test_a_mask_holds_where_a_sample_would_overflow():
    likelihood = as_likelihood(lambda output: distributions.LogNormal(output, 1.0))
    output, y = torch.tensor([[0.0], [200.0]], requires_grad=True), torch.tensor([[2.0], [-1.0]])
    likelihood.log_prob(output, bnn.Weighted(y, y > 0)).sum().backward()
    assert_close(output.grad, torch.tensor([[math.log(2)], [0.0]]))
