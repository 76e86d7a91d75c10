"""A device gives the CPU's novelty, and widens alike."""

import pytest
import torch
from torch import nn

import bayesnn as bnn
from tests.devices.helpers import LIKELIHOODS, X, assert_as_on_cpu, plain


@pytest.mark.parametrize("name", ["categorical", "bernoulli", "student", "negative_binomial"])
def test_a_calibrated_table(name, device):
    likelihood, outputs, y = LIKELIHOODS[name]

    def job(place):
        model = plain(outputs).to(place)
        predictor = bnn.calibrate(model, (X[:16], y[:16]), likelihood(), train_data=(X, y))
        return predictor(3 * X.to(place)).take(slice(9)).summary()

    assert_as_on_cpu(job, device, tolerance=1e-2)


def test_padded_tokens(device):
    ids = torch.randint(2, 9, (40, 6)) * (torch.arange(6) < torch.randint(2, 7, (40, 1)))
    val, train = ((part, part[:, 0] % 2) for part in ids.chunk(2))

    def job(place):
        layers = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Flatten(), nn.Linear(24, 2)
        predictor = bnn.calibrate(nn.Sequential(*layers).to(place), val, train_data=train)
        return predictor(ids.to(place)).novelty

    assert_as_on_cpu(job, device, tolerance=1e-2)
