"""What the defaults do with a target that is never negative."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bayesnn as bnn
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import resolve
from bayesnn.pipeline.target_shape import likelihood_for_zeros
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
    ("zeros", "power", "shift", "options", "expected"),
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
def test_the_likelihood_follows_the_zeros(rng, zeros, power, shift, options, expected):
    y = (rng.lognormal(size=400) ** power + shift) * (rng.random(400) >= zeros)
    pd.DataFrame({"x": rng.normal(size=400), "y": y}).to_csv("t.csv", index=False)
    spec, _ = resolve(RunConfig.parse({"data": "t.csv", "target": "y"} | options))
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


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda rng, mean: rng.gamma(0.5, mean), "zero-inflated"),
        (lambda rng, mean: rng.exponential(mean), "zero-inflated"),
        (lambda rng, mean: rng.gamma(5, mean) * 20 ** (rng.random(1000) < 0.03), "zero-inflated"),
        (lambda rng, mean: rng.lognormal(np.log(mean), 2), "gaussian"),
        (lambda rng, mean: rng.gamma(20, mean), "gaussian"),
        (lambda rng, mean: rng.poisson(mean), "negative-binomial"),
        (lambda rng, mean: rng.binomial(5, 1 / (1 + mean**-6)), "gaussian"),
    ],
    ids=[
        "gamma",
        "exponential",
        "a few huge",
        "wide log-normal",
        "narrow",
        "count",
        "score out of five",
    ],
)
def test_the_likelihood_follows_the_noise(rng, draw, expected):
    x = rng.normal(size=1000)
    y = draw(rng, np.exp(x / 2))
    x[0] = 1e4  # A wild input must not look like a tiny amount.
    pd.DataFrame({"x": x, "y": y}).to_csv("t.csv", index=False)
    config = RunConfig.parse({"data": "t.csv", "target": "y", "task": "regression"})
    assert resolve(config)[0].output.likelihood == expected


@pytest.mark.parametrize("share", [0.5, 1])
def test_claims_with_many_tiny_amounts_get_their_mean_std_and_upper_bound(rng, share):
    x = rng.normal(size=(5000, 2))
    means = 1000 * np.exp(x[:, 0] / 2)
    y = rng.gamma(0.3, means / 0.3).round(2).clip(0.01) * (rng.random(5000) < share)
    model = BayesianRegressor(**SMALL | {"epochs": 30}).fit(x[:2000], y[:2000])
    prediction, means, y = model.predict_distribution(x[2000:]), means[2000:], y[2000:]
    assert np.std(prediction.mean.numpy() - share * means) < 0.5 * np.std(share * means)
    stds = means * (share * (1 / 0.3 + 1 - share)) ** 0.5
    assert np.median(prediction.std.numpy() / stds) == pytest.approx(1, abs=0.25)
    above = (y > prediction.quantile(0.95).numpy()).mean()
    assert above == pytest.approx(0.05, abs=Z * (0.0475 * (1 / 2000 + 1 / 3000)) ** 0.5)


def test_heavy_tailed_claims_get_their_std_and_upper_bound(rng):
    x = rng.normal(size=(6000, 2))
    means = 1000 * np.exp(x[:, 0] / 2)
    y = means * rng.lognormal(-(1.5**2) / 2, 1.5, 6000) * rng.integers(2, size=6000)
    model = BayesianRegressor(**SMALL | {"epochs": 30}).fit(x[:3000], y[:3000])
    prediction = model.predict_distribution(x[3000:])
    assert model.model_.predictor.target.bounds_draws
    stds = means[3000:] * (np.exp(1.5**2) / 2 - 1 / 4) ** 0.5  # A gamma alone gives half of these.
    assert np.median(prediction.std.numpy() / stds) == pytest.approx(1, abs=0.25)
    for level in 0.75, 0.99:
        below = (prediction.cdf(y[3000:]) < level).double().mean().item()
        assert below == pytest.approx(level, abs=Z * (level * (1 - level) * 2 / 3000) ** 0.5)


def test_a_foreign_row_gets_the_weighted_mean_and_share_of_zeros(rng):
    x, y = rng.normal(size=(400, 2)), rng.gamma(0.2, 1000, 400).round(2) * rng.integers(2, size=400)
    weights = 1 + 3.0 * (y > 0)
    model = BayesianRegressor(**SMALL).fit(x, y, weights)
    low = bnn.AmountPrediction.of_gammas(*torch.full((3, 1, 1, 1), 0.01).double())
    usual = model.model_.predictor.target.reverted(low, torch.tensor([1e9]))
    assert usual.mean.item() == pytest.approx(np.average(y, weights=weights), rel=1e-4)
    assert usual.zero_probability.item() == pytest.approx(np.average(y == 0, weights=weights))


@given(st.integers(0, 1000))
def test_novelty_never_makes_an_amount_lower_or_surer(seed):
    outputs = torch.randn(4, 50, 3, generator=torch.Generator().manual_seed(seed)).double()
    raw = bnn.ZeroInflatedLikelihood().combine([0.3 * outputs + 2 * outputs[0]])
    raw = raw.with_tail(*torch.tensor([0.9, 1000, 0.5]).double())
    target = TargetTransform([0], [1], chances=[0.5], relative_stds=[1.5])
    for factor in 1.0, 1.5, 1000.0:
        novel = target.reverted(raw, torch.full((50,), factor))
        for name in "mean", "std", "epistemic":
            assert (getattr(novel, name) >= getattr(raw, name) * (1 - 1e-9)).all()
        torch.testing.assert_close((novel.aleatoric, *novel[3:]), (raw.aleatoric, *raw[3:]))
    is_low = (raw.mean < 0.5) & (raw.std < 0.1)
    assert novel.mean[is_low].numpy() == pytest.approx(0.5, abs=1e-3)


def test_one_draws_wild_amount_does_not_swamp_the_std():
    means, chances = torch.ones(40, 1, 1).double(), torch.full((40, 1, 1), 0.1).double()
    calm = bnn.AmountPrediction.of_gammas(means, means, chances.clone())
    chances[0] = 1e-7  # Its mean is as small as the others', but its amount is ten million.
    wild = calm._replace(chances=chances)
    target = TargetTransform([0], [1], highest=[100], bounds_draws=True)
    assert wild.std > 100 * calm.std
    assert target.decode(wild).std.item() == pytest.approx(calm.std.item(), rel=0.05)
    torch.testing.assert_close(target.decode(calm), calm)
    torch.testing.assert_close(target._replace(highest=()).decode(wild), wild)
    high = bnn.AmountPrediction.of_gammas(150 * means, means / 100, means)
    high = target.bounded(target.decode(high))
    assert [high.mean.item(), high.std.item()] == pytest.approx([100, np.hypot(50, 1.5)])


def test_lowering_one_target_leaves_the_others():
    raw = bnn.likelihoods.PositivePrediction(*torch.tensor([[[[500.0, 10]]], [[[50, 1]]]]).double())
    capped = TargetTransform([0, 0], [1, 1], True, highest=[100, 100]).bounded(raw)
    assert capped.mean[0].tolist() == pytest.approx([100, 10])
    assert capped.std[0, 0] > 50
    assert capped.std[0, 1].item() == pytest.approx(1)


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


@pytest.mark.parametrize("likelihood", ["gaussian", "zero-inflated"])
@pytest.mark.parametrize("are_odd", [True, False])
def test_novel_rows_revert_only_if_held_out_ones_were_overrated(rng, are_odd, likelihood):
    x = rng.normal(size=(400, 3))
    x[:3] = 3.5 + 0.2 * x[:3]
    y = np.exp(x.sum(1) / 3 + rng.normal(0, 0.05, 400))
    y[:3] = 1 if are_odd else y[:3]
    model = BayesianRegressor(**SMALL | {"epochs": 30, "hidden": []}, likelihood=likelihood).fit(
        x, y
    )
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
