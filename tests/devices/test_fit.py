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


@pytest.mark.parametrize("is_there", [False, True])
def test_it_calibrates_the_tail_of_amounts(is_there, either_gpu):
    torch.manual_seed(0)
    x, y = torch.randn(3000, 2), (1.5 * torch.randn(3000, 1)).exp() * (torch.rand(3000, 1) < 0.5)
    model = nn.Linear(2, 3).to(either_gpu if is_there else "cpu")
    likelihood = bnn.ZeroInflatedLikelihood()
    prediction = bnn.fit(model, (x, y), likelihood=likelihood, epochs=40, progress=False)(x)
    assert prediction.tail_shares.cpu().min() > 0
    below = (y <= prediction.quantile(0.9).cpu()).float().mean()
    assert below == pytest.approx(0.9, abs=3 * (0.09 / 300) ** 0.5)  # For its held-out rows.


def test_a_model_and_data_on_the_device_stay_there(device):
    torch.manual_seed(0)
    x = torch.randn(200, 2, device="cpu").to(device)
    labels = x.argmax(1)
    predictor = bnn.fit(nn.Linear(2, 2).to(device), (x, labels), epochs=20, progress=False)
    assert (predictor(x).probs.argmax(1) == labels).float().mean() > 0.9
