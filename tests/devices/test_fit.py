"""`fit` on a device."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.errors.ConvergenceWarning")


@pytest.mark.parametrize("is_loader", [False, True])
def test_it_trains_there_and_returns_to_the_model_s_device(is_loader, device):
    torch.manual_seed(0)
    x = 1000 * torch.randn(200, 2)
    y, model = 5e4 + x[:, :1], nn.Linear(2, 1)
    data = DataLoader(TensorDataset(x, y), 32, shuffle=True) if is_loader else (x, y)
    predictor = bnn.fit(model, data, epochs=20, progress=False)
    assert (predictor(x).mean - y).abs().mean() < 200


def test_a_model_and_data_on_the_device_stay_there(device):
    torch.manual_seed(0)
    x = torch.randn(200, 2, device="cpu").to(device)
    labels = x.argmax(1)
    predictor = bnn.fit(nn.Linear(2, 2).to(device), (x, labels), epochs=20, progress=False)
    assert (predictor(x).probs.argmax(1) == labels).float().mean() > 0.9
