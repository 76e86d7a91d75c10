"""The calibrated tail of amounts, against the distributions that made them."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bayesnn as bnn
from bayesnn.predicting.amount_tail import with_amount_tail
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.targets import TargetTransform
from tests.helpers import Z

ROWS = 6000
SHAPES = {
    "tiny amounts": lambda rng: rng.gamma(0.3, size=ROWS),
    "narrow": lambda rng: rng.gamma(50, size=ROWS),
    "log-normal": lambda rng: rng.lognormal(0, 1.3, ROWS),
    "rare large ones": lambda rng: (
        rng.gamma(2, size=ROWS) * np.where(rng.random(ROWS) < 0.03, 20, 1)
    ),
    "tiny and large": lambda rng: (
        rng.lognormal(size=ROWS) * np.where(rng.random(ROWS) < 0.1, 1e-3, 1)
    ),
}


def calibrated(y, weights=None):
    """For columns that are half zeros, from a gamma that has their mean."""
    y = torch.as_tensor(y)
    weights = torch.ones(len(y)) if weights is None else torch.as_tensor(weights)
    means = (weights.double() @ y / weights.sum()).clamp_min(1e-3).expand(1, *y.shape)
    raw = bnn.AmountPrediction.of_gammas(means, torch.ones_like(means), torch.full_like(means, 0.5))
    calibration = Calibration.fit_noise(raw, y, weights=weights)
    return with_amount_tail(calibration, raw, y, weights).on_numbers(raw)


def assert_has_the_std_of(y, prediction):
    errors = ((stats.kurtosis(y) + 2) / len(y)) ** 0.5 / 2  # Of a sample's std, relative to it.
    assert (np.abs(prediction.std[0].numpy() / y.std(0) - 1) < 2 * errors + 0.01).all()


def test_each_target_gets_its_own_std_and_quantiles():
    rng = np.random.default_rng(0)
    y = np.stack([draw(rng) * (np.arange(ROWS) % 2) for draw in SHAPES.values()], 1)
    prediction = calibrated(y).take(slice(1))
    assert_has_the_std_of(y, prediction)
    for level in 0.75, 0.95, 0.995:
        below = (y <= prediction.quantile(level).numpy()).mean(0)
        assert below == pytest.approx(level, abs=Z * (level * (1 - level) / ROWS) ** 0.5)


def test_gamma_amounts_get_no_tail():
    y = np.random.default_rng(0).gamma([0.3, 1, 20], size=(600, 3)) * (np.arange(600) % 2)[:, None]
    assert not calibrated(y).tail_shares.any()


def test_a_target_is_fitted_as_if_it_were_alone():
    rng = np.random.default_rng(0)
    y = np.stack([draw(rng) * (np.arange(ROWS) % 2) for draw in SHAPES.values()], 1)[:1000]
    alone = [calibrated(column[:, None]).std[0].item() for column in y.T]
    assert calibrated(y).std[0].tolist() == pytest.approx(alone, rel=0.02)


def test_weights_count_as_repeated_rows():
    y = np.random.default_rng(0).lognormal(size=(2000, 1)) * (np.arange(2000) % 2)[:, None]
    y[1:100:2], counts = 1000, np.r_[np.zeros(100, int), np.where(y[100:, 0] > 3, 4, 1)]
    weighted, repeated = calibrated(y, counts / 1), calibrated(y.repeat(counts, 0))
    for read in (lambda p: p.std, lambda p: p.quantile(0.75), lambda p: p.quantile(0.99)):
        assert read(weighted.take(slice(1))).item() == pytest.approx(
            read(repeated.take(slice(1))).item(), rel=0.03
        )


def test_targets_with_no_amount_one_amount_or_one_value_stay_finite():
    y = np.zeros((40, 3))
    y[0, 1], y[::2, 2] = 7, 500
    prediction = calibrated(y)
    assert prediction.log_prob(y).isfinite().all()
    assert prediction.std[0, 2].item() == pytest.approx(250, rel=0.01)
    assert prediction.quantile(0.9)[0, 2].item() == pytest.approx(500, rel=0.02)
    assert calibrated(y[:, :1]).std.isfinite().all()


def test_calibrate_finds_the_tail_in_any_units_and_saves_it():
    y = torch.randn(ROWS, 1).mul(1.3).sub(1.3**2 / 2).exp() * (torch.arange(ROWS) % 2)[:, None]
    x, model = torch.zeros(ROWS, 1), nn.Linear(1, 3, bias=False)
    raw = bnn.Predictor.of(model, bnn.ZeroInflatedLikelihood())
    raw.target = TargetTransform([0.0], [1e5])
    bnn.save(bnn.calibrate(raw, (x, 1e5 * y)), "saved")
    prediction = bnn.load("saved", model=model)(x[:1])
    assert_has_the_std_of(1e5 * y.numpy(), prediction)
    median = 1e5 * np.exp(-(1.3**2) / 2)
    assert prediction.quantile(0.75).item() == pytest.approx(median, rel=Z * 1.63 / 3000**0.5)
