"""Calibration, and the prediction that it serves, on networks whose outputs are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, special, stats
from torch import nn

from bayesnn.data.tables.dataset import Table
from bayesnn.data.tables.splits import split_table
from bayesnn.pipeline.calibration import calibrate
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.fitted import FitInfo, FittedModel
from bayesnn.pipeline.models import build_member


def fitted_with(networks, targets, noise="constant"):
    """A model of these networks, whose schema is that of `targets`."""
    method = "ensemble" if len(networks) > 1 else "plain"
    config = RunConfig.parse({"method": method, "noise": noise})
    features = pd.DataFrame({"x": np.linspace(0, 1, len(targets))})
    schema = split_table(
        "frame", Table.of(features, pd.DataFrame({"y": targets}), "point", config)
    ).schema
    info = FitInfo(dataset="frame", data_schema=schema, noise=noise)
    return FittedModel(config, info, [build_member(config, schema, n) for n in networks])


def regressor(noise):
    """Its input is its output: a mean, and for input-dependent noise a raw std."""
    return fitted_with([nn.Identity()], np.random.default_rng(0).normal(100, 20, 50), noise)


def test_constant_noise_becomes_the_rmse_in_the_users_units():
    fitted, x = regressor("constant"), torch.randn(200, 1)
    y = x + 0.8 * torch.randn(200, 1)
    calibrate(fitted, (x, y))
    (target,), prediction = fitted.schema.targets, fitted.predict(x)
    assert prediction.mean.numpy() == pytest.approx(target.mean + target.std * x.numpy())
    _, std = stats.norm.fit(target.std * (y - x).numpy(), floc=0)
    # The search stops within 1e-3 of the best log scale.
    assert prediction.std.numpy() == pytest.approx(std, rel=2e-3)


def test_a_floor_rescues_rows_where_the_network_is_far_too_sure():
    """Half the rows claim no noise, and their errors are half of the RMSE."""
    fitted, true_stds = regressor("input"), torch.tensor([0.5, 1.75**0.5]).repeat(50)
    x = torch.stack([torch.zeros(100), torch.tensor([-20.0, 2.0]).repeat(50)], 1)
    calibrate(fitted, (x, (true_stds * torch.randn(100).sign())[:, None]))
    (target,) = fitted.schema.targets
    found = fitted.predict(x).std.flatten().numpy() / target.std
    assert found == pytest.approx(true_stds.numpy(), rel=2e-3)


def test_the_floor_adds_to_the_scaled_noise_as_an_independent_one():
    fitted = regressor("constant")
    (target,), own = fitted.schema.targets, fitted.members[0].likelihood.noise_std.item()
    fitted.info.noise_scale, fitted.info.noise_floor = 2.0, 0.5
    expected = target.std * np.hypot(2 * own, 0.5)
    assert fitted.predict(torch.zeros(1, 1)).std.item() == pytest.approx(expected)


def test_an_ensemble_averages_probabilities_at_the_best_temperature():
    networks, x = [nn.Linear(4, 3), nn.Linear(4, 3)], 6 * torch.randn(300, 4)
    logits = torch.stack([network(x) for network in networks]).detach().double().numpy()

    def probs(temperature):
        return special.softmax(logits / temperature, -1).mean(0)

    y = torch.multinomial(torch.tensor(probs(2.5)), 1).flatten()
    best = optimize.minimize_scalar(
        lambda t: -np.log(probs(t)[range(len(y)), y]).mean(), bounds=(0.2, 5)
    )
    fitted = fitted_with(networks, pd.Series(list("abc") * 20, dtype=object))
    assert fitted.predict(x).probs.numpy() == pytest.approx(probs(1), abs=1e-6)
    calibrate(fitted, (x, y))
    assert fitted.predict(x).probs.numpy() == pytest.approx(probs(best.x), abs=1e-3)


def stream(monkeypatch):
    for module in "calibration", "fitted":
        monkeypatch.setattr(f"bayesnn.pipeline.{module}.VALUES_AT_ONCE", 150)


def test_running_sums_find_the_same_temperature(monkeypatch):
    networks, x = [nn.Linear(4, 3), nn.Linear(4, 3)], 6 * torch.randn(700, 4)
    y = torch.multinomial((networks[0](x) / 2).softmax(1), 1).flatten()
    labels = pd.Series(list("abc") * 20, dtype=object)
    held, streamed = fitted_with(networks, labels), fitted_with(networks, labels)
    calibrate(held, (x, y))
    stream(monkeypatch)
    calibrate(streamed, (x, y))
    expected, found = (each.members[1].model.temperature.temperature for each in (held, streamed))
    assert expected != 1
    assert found.item() == pytest.approx(expected.item(), rel=2e-3)


@pytest.mark.parametrize("noise", ["constant", "input"])
def test_running_sums_find_the_same_noise(monkeypatch, noise):
    x = torch.randn(400, 2 if noise == "input" else 1)
    y = x[:, :1] + 0.8 * torch.randn(400, 1)
    held, streamed = regressor(noise), regressor(noise)
    calibrate(held, (x, y))
    stream(monkeypatch)
    calibrate(streamed, (x, y))
    assert streamed.info.noise_scale == pytest.approx(held.info.noise_scale, rel=2e-3)
    assert streamed.info.noise_floor == pytest.approx(held.info.noise_floor)
