"""What the defaults do with a target that is never negative."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bayesnn as bnn
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.outputs import likelihood_for_zeros
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.targets import TargetTransform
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


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("visits", "negative-binomial"),
        (["visits", "claims"], "zero-inflated"),
        (["claims", "age"], "gaussian"),
    ],
)
def test_small_counts_and_several_targets(rng, targets, expected):
    frame = pd.DataFrame({"x": rng.normal(size=200), "age": rng.normal(40, 5, 200)})
    frame["visits"] = rng.poisson(1, 200)
    frame["claims"] = rng.exponential(900, 200) * rng.integers(2, size=200)
    frame.to_csv("t.csv", index=False)
    config = RunConfig.parse({"data": "t.csv", "target": targets, "task": "regression"})
    assert resolve(config)[0].output.likelihood == expected


def test_the_test_rows_do_not_choose_the_likelihood(rng):
    frame = pd.DataFrame({"x": rng.normal(size=200), "visits": rng.poisson(1, 200)})
    frame.to_csv("t.csv", index=False)
    config = RunConfig.parse({"data": "t.csv", "target": "visits", "task": "regression"})
    spec, splits = resolve(config)
    splits.test[1][0] += 0.5 / splits.schema.targets[0].std
    assert likelihood_for_zeros(splits) == "negative-binomial"
    with pytest.raises(bnn.InputError, match=r"'visits' holds \d\.5"):
        spec.output.check(splits)


def test_a_row_that_is_surely_zero_has_a_small_std_unless_it_is_foreign(rng):
    x = rng.normal(size=(400, 2))
    y = np.maximum(0, 1 + x.sum(1) + 0.3 * rng.normal(size=400))
    model = BayesianRegressor(**SMALL | {"epochs": 40}).fit(x, y)
    prediction = model.predict_distribution(x)
    assert prediction.std[(x.sum(1) < -2) & ~prediction.unusual.numpy()].max() < 0.5 * y.std()
    foreign = model.predict_distribution(np.array([[-300.0, -200]]))
    assert 0.5 * y.mean() < foreign.mean.item() <= y.mean()
    assert foreign.interval(0.9)[1].item() > np.quantile(y, 0.75)


def test_held_out_negative_targets_lift_the_floor(rng):
    x, y = rng.normal(size=(1300, 1)), rng.normal(0.5, 1, 1300)
    model = BayesianRegressor(**SMALL).fit(x[:100], np.abs(y[:100]))
    lower, upper = model.conformalize(x[100:700], y[100:700]).predict_interval(x[700:]).T
    covered = (lower <= y[700:]) & (y[700:] <= upper)
    assert covered.mean() == pytest.approx(0.9, abs=Z * (2 * 0.09 / 600) ** 0.5)


def test_a_refused_conformalize_leaves_the_floor(rng):
    x, y = rng.normal(size=(100, 1)), rng.normal(0.5, 1, 100)
    model = BayesianRegressor(**SMALL).fit(x, np.abs(rng.normal(size=100)).clip(max=1.5))
    before = model.predict_interval(x, 0.99)
    assert before.min() == 0
    for wrong, cause in (np.c_[x, x], "2 features"), (x[:50], "50"):
        with pytest.raises(ValueError, match=cause):
            model.conformalize(wrong, y)
        assert (model.predict_interval(x, 0.99) == before).all()


def test_only_later_targets_lift_the_ceiling():
    target = TargetTransform([0, 0], [1, 1], True, [True, True], [10, 10])
    values = torch.tensor([[11.0, 9]])
    assert target.allowing(values).highest == [10, 10]
    assert target.allowing(values, are_later=True).highest == [np.inf, 10]


def test_a_lowered_mean_gains_what_it_lost_as_epistemic_uncertainty():
    means, stds = torch.tensor([[[[5.0], [14]]], [[[1], [3]]]]).double()
    target = TargetTransform([np.log(3.5)], [1], True, highest=[10], reversion=0.5)
    raw = bnn.likelihoods.PositivePrediction(means, stds)
    capped = target.bounded(raw)
    assert capped.mean.flatten().tolist() == pytest.approx([5, 10])
    assert capped.std.flatten().tolist() == pytest.approx([1, np.hypot(3, 4)])
    assert capped.epistemic[0] == 0 < capped.epistemic[1]
    reverted = target.reverted(raw, torch.tensor([1.0, 4]))  # From 4 times the centre to 2 times.
    assert reverted.mean.flatten().tolist() == pytest.approx([5, 7])


@pytest.mark.parametrize("are_odd", [True, False])
def test_novel_rows_revert_only_if_held_out_ones_were_overrated(rng, are_odd):
    x = rng.normal(size=(400, 3))
    x[:3] = 3.5 + 0.2 * x[:3]
    y = np.exp(x.sum(1) / 3 + rng.normal(0, 0.05, 400))
    y[:3] = 1 if are_odd else y[:3]
    model = BayesianRegressor(**SMALL | {"epochs": 30, "hidden": []}).fit(x, y)
    assert (model.model_.predictor.target.reversion > 0) == are_odd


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
