"""A Bayesian LSTM forecasts El Niño's sea temperature a year ahead, against two baselines."""

import argparse

import torch
from torch import nn

import bayesnn as bnn

WINDOW, HORIZON = 12, 12
TEST_START = 12 * (1992 - 1950)  # The settings were chosen on earlier years only.


def load_anomalies():
    """NOAA's monthly temperatures in °C, minus each calendar month's mean over 1950–79."""
    from statsmodels.datasets import elnino

    years = torch.tensor(elnino.load_pandas().data.drop(columns="YEAR").to_numpy()).float()
    return (years - years[:30].mean(0)).flatten()


def windows(series, steps):
    return series.unfold(0, WINDOW + steps, 1).split([WINDOW, steps], 1)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, past):
        states, _ = self.lstm(past[..., None])
        return self.head(states[:, -1])


def fit(series, epochs=300):
    model = bnn.bayesianize(Forecaster(), prior=bnn.GaussianPrior(std=0.3), init_std=0.02)
    likelihood = bnn.GaussianLikelihood(0.5)
    # The windows overlap, but each month is a target once, so num_data is their number.
    trainer = bnn.Trainer(model, likelihood, epochs=epochs, lr=0.02, device="cpu", progress=False)
    trainer.fit(windows(series, 1))
    return model, likelihood


@torch.no_grad()
def sample_path(model, likelihood, past):
    path = past
    # New weights at each step would average out the epistemic uncertainty.
    with bnn.fixed_sample(model):
        for _ in range(HORIZON):
            step = likelihood.distribution(model(path[:, -WINDOW:])).sample()
            path = torch.cat([path, step], 1)
    return path[:, WINDOW:]


def linear_paths(series, past, lags):
    """Sample paths of a baseline: its forecast, plus each of its errors on `series`.

    The baseline is least squares on `lags` values. With no lags, it repeats the last value.
    """
    x, y = windows(series, HORIZON)
    if lags:
        weights = torch.linalg.lstsq(x[:, -lags:], y).solution
        fitted, forecast = x[:, -lags:] @ weights, past[:, -lags:] @ weights
    else:
        fitted, forecast = x[:, -1:], past[:, -1:]
    return forecast + (y - fitted)[:, None]


def score(paths, future):
    """The RMSE, and the width and coverage of the 90% interval, at each horizon."""
    lower, upper = paths.quantile(torch.tensor([0.05, 0.95]), 0)
    return {
        "RMSE": (paths.mean(0) - future).square().mean(0).sqrt(),
        "width": (upper - lower).mean(0),
        "coverage": ((lower <= future) & (future <= upper)).float().mean(0),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    torch.manual_seed(parser.parse_args().seed)
    series = load_anomalies()
    history, (past, future) = series[:TEST_START], windows(series[TEST_START - WINDOW :], HORIZON)
    model, likelihood = fit(history)
    forecasts = {
        "Bayesian LSTM": torch.stack([sample_path(model, likelihood, past) for _ in range(500)]),
        "Last value": linear_paths(history, past, lags=0),
        "Linear, 6 lags": linear_paths(history, past, lags=6),
    }
    print(f"{'Months ahead':26}", *(f"{step + 1:5}" for step in range(HORIZON)))
    for name, paths in forecasts.items():
        for measure, values in score(paths, future).items():
            print(f"{name:16}{measure:10}", *(f"{value:5.2f}" for value in values))
