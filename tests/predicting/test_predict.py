import copy
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from tests.helpers import Z, mlp, set_posterior


@given(st.integers(0, 999), st.floats(0.1, 200), st.integers(1, 6))
def test_probabilities_are_averaged_and_entropy_splits(seed, scale, chunk):
    logits = scale * torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(seed))
    prediction = bnn.ClassPrediction.from_logits(logits.split(chunk))
    probs = special.softmax(logits.double().numpy(), -1)
    entropy, aleatoric = (
        stats.entropy(probs.mean(0), axis=-1),
        stats.entropy(probs, axis=-1).mean(0),
    )
    for actual, expected in (
        (prediction.probs, probs.mean(0)),
        (prediction.entropy, entropy),
        (prediction.aleatoric, aleatoric),
        (prediction.epistemic, entropy - aleatoric),
    ):
        assert_close(actual, torch.tensor(expected).float(), atol=1e-4, rtol=1e-4)
    assert prediction.log_probs.isfinite().all()
    assert (prediction.epistemic >= 0).all()


def test_bernoulli_prediction_matches_quadrature(device):
    layer = bnn.BayesianLinear(1, 1, bias=False, device=device)
    set_posterior(layer.weight_posterior, 1.0, 2.0)
    prediction = bnn.predict(layer, torch.ones(1, 1), bnn.BernoulliLikelihood(), num_samples=1500)
    expected = integrate.quad(lambda w: special.expit(w) * stats.norm.pdf(w, 1, 2), -30, 30)[0]
    assert prediction.probs.item() == pytest.approx(expected, abs=Z * 0.5 / 1500**0.5)
    assert prediction.log_prob(torch.zeros(1)).item() == pytest.approx(
        math.log(1 - prediction.probs.item()), abs=1e-5
    )


def test_regression_variances_match_the_linear_model():
    layer, x, draws = (
        bnn.BayesianLinear(1, 2, bias=False, init_std=0.5),
        torch.tensor([[3.0]]),
        1500,
    )
    prediction = bnn.predict(
        layer, x, bnn.GaussianLikelihood(torch.tensor([0.1, 2.0])), num_samples=draws
    )
    assert_close(
        prediction.mean, 3 * layer.weight_posterior.mean.T, atol=Z * 1.5 / draws**0.5, rtol=0
    )
    assert_close(prediction.aleatoric, torch.tensor([[0.01, 4.0]]))
    assert_close(
        prediction.epistemic, torch.full((1, 2), 2.25), rtol=Z * (2 / draws) ** 0.5, atol=0
    )
    assert_close(prediction.std**2, prediction.aleatoric + prediction.epistemic)


@given(st.floats(0.01, 0.999))
def test_intervals_are_the_mixtures_own_quantiles(level):
    means, stds = (
        torch.tensor([[-5.0], [0.0], [9.0]]).double(),
        torch.tensor([[0.3], [3.0], [1.0]]).double(),
    )
    mixture = bnn.RegressionPrediction(means, stds)
    lower, upper = mixture.interval(level)
    assert stats.norm.cdf(lower, means, stds).mean() == pytest.approx((1 - level) / 2)
    assert stats.norm.sf(upper, means, stds).mean() == pytest.approx((1 - level) / 2)
    assert mixture.log_prob(upper).exp().item() == pytest.approx(
        stats.norm.pdf(upper, means, stds).mean()
    )


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(bnn.BayesianLinear(3, 3), nn.BatchNorm1d(3), nn.Dropout().eval())
    before = copy.deepcopy(model.state_dict())
    assert not bnn.predict(model, torch.randn(8, 3)).probs.requires_grad
    assert [module.training for module in (model, *model)] == [True, True, True, False]
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_every_form_of_input_gets_the_same_draws():
    model, x = mlp(3, 4, estimator="local", init_std=0.5), torch.randn(10, 3)
    dataset = TensorDataset(x, torch.zeros(10))
    results = []
    for inputs, size in (x, None), (x, 3), ((x,), 4), (dataset, 4), (DataLoader(dataset, 7), 2):
        torch.manual_seed(1)
        if not isinstance(inputs, DataLoader):  # A DataLoader takes one number for itself.
            next(iter(DataLoader(dataset)))
        results.append(bnn.predict(model, inputs, num_samples=3, batch_size=size))
    for result in results[1:]:
        assert_close(result, results[0])


@pytest.mark.parametrize("likelihood", [bnn.CategoricalLikelihood(), bnn.GaussianLikelihood(1)])
def test_large_inputs_are_predicted_in_blocks_and_in_order(monkeypatch, likelihood):
    model, x = mlp(3, 4), torch.randn(10, 3)
    with bnn.fixed_sample(model):
        whole = bnn.predict(model, x, likelihood, num_samples=2)
        monkeypatch.setattr("bayesnn.predicting.bulk._BLOCK_BYTES", 1)
        assert_close(bnn.predict(model, x, likelihood, num_samples=2, batch_size=3), whole)


def test_an_enclosing_mode_is_respected():
    model, x = mlp(3, 4, init_std=1.0), torch.randn(5, 3)
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x).probs, model(x).softmax(1))


class Headed(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.backbone, self.head = nn.Linear(30, 8), bnn.BayesianLinear(8, 3, init_std=0.5)
        self.branches, self.passes = branches, []

    def forward(self, x, shift=0):
        self.passes.append(len(x))
        logits = self.head(self.backbone(x + shift))
        return SimpleNamespace(
            logits=logits * (1 if not self.branches or logits.sum() < 1e9 else 0)
        )


def test_a_deterministic_backbone_runs_once_and_changes_nothing():
    model, x = Headed(), torch.randn(6, 30)
    torch.manual_seed(1)
    together = bnn.predict(model, {"x": x, "shift": x, "labels": torch.zeros(6)})
    assert len(model.passes) == 1
    model.branches = True  # Which cannot be vectorised.
    torch.manual_seed(1)
    assert_close(bnn.predict(model, (x, x)), together)
    assert len(model.passes) > 32


def test_threads_can_share_a_model():
    model, x = mlp(3, 4, init_std=1.0), torch.randn(5, 3)
    with ThreadPoolExecutor(4) as pool:
        lowest = list(pool.map(lambda _: bnn.predict(model, x).epistemic.min(), range(12)))
    assert min(lowest) > 0.01
    assert not torch.equal(model(x), model(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bnn.predict(nn.Linear(1, 2), torch.ones(1, 1)), "no Bayesian layer"),
        (lambda: bnn.predict(mlp(1, 2), torch.ones(1, 1), num_samples=0), "num_samples"),
        (lambda: bnn.predict(mlp(1, 2), [[1.0]]), "torch.as_tensor"),
        (lambda: bnn.predict(mlp(1, 2), torch.ones(1, 1).double()), "are torch.float64, but"),
        (lambda: bnn.predict(mlp(1, 2), np.array([["a"]])), "not numbers"),
        (lambda: bnn.predict(mlp(1, 2), torch.ones(1, 1), num_samples=10**9), "limit of 1,000,000"),
        (lambda: bnn.predict(mlp(1, 1), torch.ones(1, 1)), "only one class"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(bnn.InputError, match=message):
        call()


def test_an_optional_input_is_not_taken_for_a_target():
    model, x = Headed(), torch.randn(6, 30)
    with pytest.raises(bnn.InputError, match="has_targets"):
        bnn.predict(model, TensorDataset(x, x))
    with bnn.posterior_mean(model):
        for has_targets, inputs in (False, (x, x)), (True, x):
            assert_close(
                bnn.predict(model, TensorDataset(x, x), has_targets=has_targets),
                bnn.predict(model, inputs),
            )


def test_buffers_and_inputs_that_a_model_writes_to_are_left_as_they_were():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x.mul_(2)

    model, x = nn.Sequential(Counting(), mlp(2, 2)), torch.ones(600, 2)
    with bnn.posterior_mean(model):
        expected = model[1](2 * x).softmax(1)
        assert_close(bnn.predict(model, x).probs, expected)
    bnn.estimate_evidence(model, bnn.CategoricalLikelihood(), (x, torch.zeros(600)))
    bnn.Predictor(model)(x)
    assert model[0].calls == 0
    assert (x == 1).all()


def test_float64_arrays_are_taken_as_they_come():
    model, x = mlp(3, 2), np.random.default_rng(0).normal(size=(5, 3))
    predictor = bnn.Predictor(model)
    assert_close(predictor(x), predictor(torch.tensor(x).float()))
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x).probs, model(torch.tensor(x).float()).softmax(1))


@pytest.mark.parametrize("level", [0.05, 0.5, 0.95])
def test_a_quantile_has_the_derivatives_of_finite_differences(level):
    def quantile(means, stds):
        return bnn.RegressionPrediction(means, stds).quantile(level)

    parts = [part.double().requires_grad_() for part in (torch.randn(4, 2), 0.5 + torch.rand(4, 2))]
    assert torch.autograd.gradcheck(quantile, parts)
    assert torch.autograd.gradgradcheck(quantile, parts)


def test_draws_are_not_stacked_through_a_large_deterministic_tail():
    model, calls = nn.Sequential(mlp(2, 2), nn.Linear(2, 500)), []
    model.register_forward_hook(lambda *_: calls.append(1))
    bnn.predict(model, torch.ones(3, 2), num_samples=5)
    assert len(calls) == 5


def test_an_overridden_train_method_is_undone_too():
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(), mlp(2, 2))
    bnn.predict(model, torch.ones(1, 2))
    assert not model[0].merged


def test_one_draw_has_no_epistemic_uncertainty_even_by_rounding():
    assert not bnn.ClassPrediction.from_logits([5 * torch.randn(1, 5000, 10)]).epistemic.any()
