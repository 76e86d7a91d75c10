"""What the defaults do with a target that is never negative."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bayesnn as bnn
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.predicting.calibration import Calibration
from bayesnn.sklearn import BayesianRegressor
from tests.helpers import Z

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.ConvergenceWarning")
SMALL = {"components": 2, "hidden": 8, "epochs": 12, "lr": 0.05, "beta": 0.1, "progress": False}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("zeros", "power", "shift", "given", "expected"),
    [
        (0.5, 0.2, 0, {}, "zero-inflated"),
        (0.5, 0.2, 0, {"model": "mlp"}, "zero-inflated"),
        (0.03, 1, 0, {}, "zero-inflated"),  # It is skewed.
        (0.03, 0.2, 0, {}, "gaussian"),
        (0.5, 1, -0.5, {}, "gaussian"),
        (0, 1, 0, {}, "gaussian"),
        (0.5, 1, 0, {"likelihood": "gaussian"}, "gaussian"),
    ],
)
def test_the_likelihood_follows_the_zeros(rng, zeros, power, shift, given, expected):
    y = (rng.lognormal(size=400) ** power + shift) * (rng.random(400) >= zeros)
    pd.DataFrame({"x": rng.normal(size=400), "y": y}).to_csv("t.csv", index=False)
    spec, _ = resolve(RunConfig.parse({"data": "t.csv", "target": "y"} | given))
    assert spec.output.likelihood == expected


def test_with_many_zeros_the_total_and_the_share_of_zeros_are_right(rng):
    x = rng.normal(size=(1500, 2))
    y = rng.exponential(1000, 1500) * (x[:, 0] + rng.logistic(size=1500) > 2.5)
    prediction = BayesianRegressor(**SMALL).fit(x, y).predict_distribution(x)
    for predicted, actual in (prediction.mean, y), (prediction.zero_probability, y == 0):
        assert predicted.mean().item() == pytest.approx(actual.mean(), abs=2 * actual.std() / 38)


def test_each_target_keeps_its_own_sign(rng):
    x = rng.uniform(size=(200, 1))
    y = np.abs(x + rng.normal(0, 0.2, (200, 1))) - [0, 0.5]
    model, far = BayesianRegressor(**SMALL).fit(x, y), np.array([[-1.0], [0]])
    for values in (
        model.predict(far),
        *(model.predict_interval(far, 0.9, c)[..., 0] for c in (0, 1)),
    ):
        assert values[:, 0].min() >= 0 > values[:, 1].max()


def test_fit_gives_no_negative_bound_either():
    x = torch.rand(300, 1)
    y = (x + 0.2 * torch.randn(300, 1)).abs()
    predictor = bnn.fit(nn.Linear(1, 1), (x, y), epochs=5, progress=False)
    assert predictor(torch.zeros(1, 1)).interval(0.99)[0].item() == 0


def test_a_log_scale_stops_near_the_highest_target(rng):
    x = rng.normal(size=(300, 4))
    y = np.exp(x.sum(1) / 2 + rng.normal(0, 0.1, 300))
    mean = BayesianRegressor(**SMALL).fit(x, y).predict(x.max(0, keepdims=True))
    assert np.exp(x.max(0).sum() / 2) > 5 * y.max()
    assert y.max() < mean.item() < 1.2 * y.max()


@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_the_calibrated_total_is_within_a_standard_error(is_log, bias):
    y, ones = 2 + bias + 0.3 * torch.randn(900, 1).double(), torch.ones(2, 900, 1).double()
    kind = bnn.likelihoods.PositivePrediction if is_log else bnn.RegressionPrediction
    raw = kind(2 * ones, ones)
    calibration = Calibration.fit_total(raw, y, torch.ones(900), torch.arange(900))
    mean = calibration.on_numbers(raw).mean.mean()
    assert abs(mean - y.mean()) <= y.std() / 30
    assert mean.item() == pytest.approx(2 + bias, abs=Z * 0.01)


def test_copies_of_a_row_do_not_make_a_chance_gap_look_real():
    y = torch.tensor([1.0, -1, 1, -1, 1]).repeat_interleave(100)[:, None]
    raw, ones = bnn.RegressionPrediction(*torch.ones(2, 1, 500, 1).cumsum(0) - 1), torch.ones(500)
    assert Calibration.fit_total(raw, y, ones, torch.arange(500) // 100).mean_correction == [0]
    assert Calibration.fit_total(raw, y, ones, torch.arange(500)).mean_correction[0] > 0.18
