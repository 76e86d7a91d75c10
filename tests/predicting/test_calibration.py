"""Calibration and the target's units, on networks whose outputs are known."""

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.predictor import Member, join_members
from bayesnn.predicting.targets import TargetTransform
from tests.helpers import Z, assert_mean

MEAN, STD = 100.0, 20.0


def regressor(likelihood, target=None):
    """Its input is its output: a mean, and for input-dependent noise a raw std."""
    predictor = bnn.Predictor.of(nn.Identity(), likelihood)
    predictor.target = target or TargetTransform([MEAN], [STD])
    return predictor


def test_constant_noise_becomes_the_rmse_in_the_users_units():
    predictor, x = regressor(bnn.GaussianLikelihood(0.3)), torch.randn(200, 1)
    errors = 0.8 * torch.randn(200, 1).double()
    predictor.calibration = Calibration.fit_noise(predictor(x), MEAN + STD * (x + errors))
    assert predictor(x).mean.numpy() == pytest.approx(MEAN + STD * x.double().numpy())
    _, std = stats.norm.fit(STD * errors.numpy(), floc=0)
    assert predictor(x).std.numpy() == pytest.approx(std, rel=1e-3)


def test_a_floor_rescues_rows_where_the_network_is_far_too_sure():
    """Half the rows claim no noise, and their errors are half of the RMSE."""
    predictor = regressor(bnn.HeteroscedasticGaussianLikelihood())
    true_stds = torch.tensor([0.5, 1.75**0.5]).repeat(50)
    x = torch.stack([torch.zeros(100), torch.tensor([-20.0, 2.0]).repeat(50)], 1)
    y = MEAN + STD * (true_stds * torch.randn(100).sign()).double()[:, None]
    predictor.calibration = Calibration.fit_noise(predictor(x), y, has_floor=True)
    assert predictor(x).std.flatten().numpy() / STD == pytest.approx(true_stds.numpy(), rel=2e-3)


def test_the_floor_adds_to_the_scaled_noise_as_an_independent_one():
    predictor = regressor(bnn.GaussianLikelihood(0.3))
    predictor.calibration = Calibration(noise_scale=[2.0], noise_floor=[10.0])
    assert predictor(torch.zeros(1, 1)).std.item() == pytest.approx(np.hypot(2 * 0.3 * STD, 10))


def test_a_counts_dispersion_is_the_one_of_greatest_likelihood():
    counts = stats.nbinom(2, 2 / 7).rvs((500, 1), random_state=0)  # The mean is 5.
    best = optimize.minimize_scalar(
        lambda r: -stats.nbinom(r, r / (r + 5)).logpmf(counts).sum(), bounds=(0.1, 20)
    )
    predictor = regressor(bnn.NegativeBinomialLikelihood(0.05), TargetTransform.identity(1))
    x = torch.full((500, 1), 5.0).log()
    predictor.calibration = Calibration.fit_noise(predictor(x), torch.tensor(counts).double())
    assert predictor(x).aleatoric.numpy() == pytest.approx(5 + 25 / best.x, rel=1e-3)


@pytest.mark.parametrize("classes", [3, 3000], ids=["at once", "in chunks of rows"])
def test_an_ensemble_averages_probabilities_at_the_best_temperature(classes):
    networks, x = [nn.Linear(4, classes), nn.Linear(4, classes)], 6 * torch.randn(800, 4)
    logits = torch.stack([network(x) for network in networks]).detach().double().numpy()

    def probs(temperature):
        return special.softmax(logits / temperature, -1).mean(0)

    y = torch.multinomial(torch.tensor(probs(2.5)), 1).flatten()
    best = optimize.minimize_scalar(
        lambda t: -np.log(probs(t)[range(len(y)), y]).mean(),
        bounds=(0.2, 5),
        options={"xatol": 1e-3},
    )
    members = [Member(network, bnn.CategoricalLikelihood()) for network in networks]
    predictor = bnn.Predictor.of(*join_members(members))
    assert_close(predictor(x).probs, torch.tensor(probs(1)).float(), atol=1e-5, rtol=0)
    predictor.calibration = Calibration.fit_temperature(predictor.outputs(x, 1), y)
    assert predictor.calibration.temperature == pytest.approx(best.x, rel=1e-3)
    for each in predictor, bnn.Predictor(predictor):  # Without held draws, and with them.
        assert_close(each(x).probs, torch.tensor(probs(best.x)).float(), atol=1e-3, rtol=0)


def test_with_no_mistake_the_temperature_stays_and_with_only_mistakes_it_is_bounded():
    logits, labels = torch.eye(3).repeat(1, 5, 1), torch.arange(3).repeat(5)
    assert Calibration.fit_temperature(logits, labels).temperature == 1
    assert 4 < Calibration.fit_temperature(logits, labels.roll(1)).temperature <= 5


@pytest.mark.parametrize("truth", [stats.norm(scale=3), stats.t(4, scale=3)], ids=["normal", "t"])
def test_the_fitted_noise_has_the_size_and_tails_of_the_errors(truth):
    count = 3000
    y = torch.tensor(truth.rvs((count, 1), random_state=0))
    raw = bnn.RegressionPrediction(*(f(20, count, 1).double() for f in (torch.zeros, torch.ones)))
    calibration = Calibration.fit_noise(raw, y, 2, has_floor=True, has_tail=True)
    assert calibration.for_whole_mixture(raw, y, 0 * y) == calibration  # The components agree.
    calibrated = calibration.on_numbers(raw, 2)
    assert_mean(calibrated.log_prob(y) - torch.tensor(truth.logpdf(y)), 0)
    for level in 0.5, 0.99:
        covered = 2 * truth.cdf(calibrated.interval(level)[1][0].item()) - 1
        assert covered == pytest.approx(level, abs=Z * (level * (1 - level) / count) ** 0.5)


@pytest.mark.parametrize("value", [0.0, 5.0])
def test_exact_predictions_leave_the_noise_finite_and_positive(value):
    raw = bnn.RegressionPrediction(torch.full((4, 3, 1), value), torch.ones(4, 3, 1))
    calibration = Calibration.fit_noise(raw, raw.mean, 2, has_floor=True, has_tail=True)
    stds = calibration.for_whole_mixture(raw, raw.mean, 0 * raw.mean).on_numbers(raw, 2).std
    assert ((stds > 0) & (stds < 0.1)).all()


@pytest.mark.parametrize(("error", "spread"), [(0.6, 0.6), (5.0, 1.0)])
def test_the_spread_narrows_only_where_it_is_wider_than_the_errors(error, spread):
    means = torch.tensor(stats.norm.ppf((np.arange(60) + 0.5) / 60)).view(-1, 1, 1)
    raw = bnn.RegressionPrediction(means.expand(60, 1000, 1), torch.ones(60, 1000, 1).double())
    y = error * torch.randn(1000, 1).double()
    calibration = Calibration.fit_noise(raw, y, has_floor=True, has_tail=True)
    assert calibration.spread[0] == pytest.approx(spread, abs=0.1)
    std = calibration.on_numbers(raw).std.mean().item()
    assert std == pytest.approx(error, rel=Z / 2000**0.5)


def shrinkage(disagreement):
    """Two components that each err on their own, beside a true noise of 1."""
    means = disagreement * torch.randn(2, 4000, 1).double().repeat_interleave(10, 0)
    held_out, y = bnn.RegressionPrediction(means, torch.ones_like(means)), torch.randn(4000, 1)
    fitted = Calibration(noise_scale=[2.0], noise_floor=[0.5], noise_tail=[0.1])
    shrunk = fitted.for_whole_mixture(held_out, y, means[::10].std(0))
    assert shrunk.noise_floor[0] / 0.5 == pytest.approx(shrunk.noise_scale[0] / 2)
    assert shrunk.noise_tail == fitted.noise_tail
    return shrunk.noise_scale[0] / 2


@pytest.mark.parametrize("disagreement", [0.0, 0.1, 0.3, 1.0, 30.0])
def test_noise_fitted_out_of_fold_shrinks_with_the_disagreement_by_at_most_30_percent(disagreement):
    # Both are normal, so the ratio of their mean sizes is that of their stds.
    share_of_error = disagreement**2 / (1 + disagreement**2 / 2)
    expected = max(1 - 3 * share_of_error, 0.49) ** 0.5
    # Each mean of 4,000 sizes has a relative standard error of 1.2%.
    tolerance = Z * 0.012 * 2**0.5 * min(3 * share_of_error, 0.51) / expected
    assert shrinkage(disagreement) == pytest.approx(expected, abs=tolerance + 1e-12)


def test_a_log_scale_gives_the_log_normal_of_the_users_target():
    y = torch.tensor(stats.lognorm(0.7, scale=300).rvs((50, 1), random_state=0))
    target = TargetTransform.identity(1).of_logs(y)
    assert target.encode(y).numpy() == pytest.approx(stats.zscore(y.log(), ddof=1), abs=1e-5)
    x, (center,), (scale,) = torch.randn(50, 1), target.center, target.scale
    prediction = regressor(bnn.GaussianLikelihood(0.3), target)(x)
    truth = stats.lognorm(0.3 * scale, scale=np.exp(center + scale * x.numpy()))
    assert prediction.mean.numpy() == pytest.approx(truth.mean(), rel=1e-5)
    assert prediction.std.numpy() == pytest.approx(truth.std(), rel=1e-5)
    assert prediction.log_prob(y).numpy() == pytest.approx(truth.logpdf(y), rel=1e-4)
    encoded = stats.norm(x.numpy(), 0.3).logpdf(target.encode(y)).sum()
    assert encoded + target.log_jacobian(y) == pytest.approx(truth.logpdf(y).sum(), rel=1e-5)


def test_wild_outputs_on_a_log_scale_stay_finite():
    predictor = regressor(bnn.HeteroscedasticGaussianLikelihood(), TargetTransform([5], [2], True))
    prediction = predictor(torch.tensor([[1e30, 1e30], [-1e30, -1e30]]))
    assert torch.stack([prediction.mean, prediction.std]).isfinite().all()
    assert (prediction.mean > 0).all()
