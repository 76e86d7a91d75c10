"""`Mixture`: its predictions, its KL and its evidence."""

import copy
import pickle

import pytest
import torch
from torch import distributions as td
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import LinearRegression, Z, assert_mean, blobs, mlp, set_posterior


def constants(*values, std=1e-9):
    """Each component puts out its own value for an input of 1."""
    layers = [bnn.BayesianLinear(1, 1, bias=False) for _ in values]
    for layer, value in zip(layers, values, strict=True):
        set_posterior(layer.weight_posterior, value, std)
    return bnn.Mixture(layers)


def test_a_call_runs_one_component_at_random_for_the_whole_batch():
    mixture = constants(0.0, 1.0, 5.0)
    outputs = torch.stack([mixture(torch.ones(4, 1))[:, 0] for _ in range(600)]).round()
    assert (outputs == outputs[:, :1]).all()
    assert_mean(outputs[:, :1] == torch.tensor([0, 1, 5]), 1 / 3)


@pytest.mark.parametrize("wrap", [lambda mixture: mixture, nn.Sequential], ids=["bare", "inside"])
@pytest.mark.parametrize(("num_samples", "each"), [(1, 1), (6, 2), (32, 11)])
def test_predictions_weigh_the_components_equally(wrap, num_samples, each):
    model, likelihood, x = (
        wrap(constants(0.0, 1.0, 5.0)),
        bnn.GaussianLikelihood(1),
        torch.ones(9, 1),
    )
    for actual in (
        bnn.predict(model, x, likelihood, num_samples=num_samples, batch_size=4),
        bnn.Predictor(model, likelihood, num_samples=num_samples)(x),
    ):
        expected = torch.tensor([0.0, 1, 5]).repeat_interleave(each)[:, None, None].expand(-1, 9, 1)
        assert_close(actual.means.sort(0).values, expected)
        assert_close(actual.means, actual.means[:, :1].expand(-1, 9, 1))


def test_the_epistemic_variance_has_a_part_within_and_a_part_between_components():
    mixture, x = constants(-1.0, 1.0, std=0.5), torch.ones(1, 1)
    actual = bnn.predict(mixture, x, bnn.GaussianLikelihood(1), num_samples=4000)
    assert_mean(actual.means**2, 1 + 0.25)


def test_the_modes():
    mixture, x = constants(0.0, 3.0, std=0.1), torch.ones(1, 1)
    with bnn.posterior_mean(mixture):
        assert mixture(x).item() == 1.5
        actual = bnn.predict(mixture, x, bnn.GaussianLikelihood(1), num_samples=2)
        assert actual.means.flatten().tolist() == [0, 3]
    seen = set()
    for _ in range(20):
        with bnn.fixed_sample(mixture):
            (output,) = {mixture(x).item() for _ in range(5)}
            assert (bnn.predict(mixture, x, bnn.GaussianLikelihood(1)).means == output).all()
            twin = copy.deepcopy(mixture)
        seen.add(output > 1.5)
    assert seen == {twin(x).item() > 1.5 for _ in range(20)} == {False, True}


def test_the_kl_is_the_mean_of_the_components_and_bounds_the_true_one():
    mixture = constants(-1.0, 0.5, std=0.4)
    parts = td.Normal(torch.tensor([-1.0, 0.5]), 0.4)
    kl = bnn.kl_divergence(mixture)
    assert_close(kl, td.kl_divergence(parts, td.Normal(0, 1)).mean())
    kl.backward()
    assert_close(mixture[0].weight_posterior.mean.grad, torch.tensor([[-0.5]]))
    grid = torch.linspace(-8, 8, 4001)
    log_q = parts.log_prob(grid[:, None]).exp().mean(1).clamp_min(1e-30).log()
    true = torch.trapezoid(log_q.exp() * (log_q - td.Normal(0, 1).log_prob(grid)), grid)
    assert kl - torch.tensor(2.0).log() < true < kl
    assert f"KL {kl:.1f}" in bnn.summary(mixture)


def test_a_shared_or_outside_posterior_counts_once_in_full():
    body, heads = mlp(2, 2), [mlp(2, 2), mlp(2, 2)]
    expected = bnn.kl_divergence(body) + sum(map(bnn.kl_divergence, heads)) / 2
    assert_close(bnn.kl_divergence(nn.Sequential(body, bnn.Mixture(heads))), expected)
    assert_close(bnn.kl_divergence(bnn.Mixture(nn.Sequential(body, h) for h in heads)), expected)


def test_the_evidence_is_the_mean_of_the_components_bounds():
    task, layers, gaps = LinearRegression(), [], []
    mean, std = task.mean_field()
    for shift in 0, 0.2:
        layers.append(bnn.BayesianLinear(3, 1, bias=False).double())
        set_posterior(layers[-1].weight_posterior, mean + shift, std)
        component = td.MultivariateNormal(mean + shift, scale_tril=std.diag())
        gaps.append(td.kl_divergence(component, task.posterior()).item())
    data = task.x, task.y
    actual = bnn.estimate_evidence(bnn.Mixture(layers), task.likelihood, data, num_samples=600)
    assert actual.elbo == pytest.approx(task.log_evidence() - sum(gaps) / 2, abs=Z * actual.elbo_se)
    assert (actual.num_data, actual.num_samples) == (24, 600)


def test_a_predictor_of_mixed_families_is_saved_and_exported():
    x, y = blobs()
    mixture = bnn.Mixture([mlp(4, 5, 3), bnn.fit_posterior(nn.Linear(4, 3), (x, y))])
    predictor = bnn.Predictor(mixture, num_samples=4)
    exported = torch.export.export(predictor, (x,)).module()
    for twin in pickle.loads(pickle.dumps(predictor)), exported:
        assert_close(twin(x), predictor(x))


def test_mistakes_are_named():
    one = mlp(4, 3)
    cases = {
        "list of Bayesian models": [lambda: bnn.Mixture([]), lambda: bnn.Mixture(mlp(4, 4, 3))],
        "component 1 is no Bayesian": [lambda: bnn.Mixture([one, nn.Linear(4, 3)])],
        "given twice": [lambda: bnn.Mixture([one] * 2)],
        "is a Mixture": [lambda: bnn.Mixture([constants(1.0)])],
        "one shape": [lambda: bnn.predict(bnn.Mixture([one, mlp(4, 2)]), blobs()[0])],
        "several": [lambda: bnn.kl_divergence(nn.Sequential(constants(1.0), constants(1.0)))],
        "not a Mixture": [
            lambda: bnn.ELBOAdam(constants(1.0), 10),
            lambda: bnn.to_deterministic(constants(1.0)),
            lambda: bnn.certify(bnn.Mixture([one]), blobs()),
        ],
    }
    for message, calls in cases.items():
        for call in calls:
            with pytest.raises(bnn.InputError, match=message):
                call()
