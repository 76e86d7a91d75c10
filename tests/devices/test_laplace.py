"""`fit_posterior` on a device gives what it gives on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.laplace import curvature
from tests.laplace.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")


@pytest.mark.parametrize(
    ("name", "is_full"),
    [("frames_folded_into_the_batch", True), ("centres_its_batch", True), ("lstm", False)],
)
def test_the_stds(name, is_full, device, monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", 2**24 * is_full)
    plain, shape = ZOO[name]()
    data, stds = (torch.randn(8, *shape), torch.randn(8, 3)), []
    for network in plain, copy.deepcopy(plain).to(device):
        model = bnn.fit_posterior(network, data, bnn.GaussianLikelihood(), include="*")
        stds.append([q.std.cpu() for _, q in bnn.named_posteriors(model)])
    assert_close(*stds, rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", [bnn.StudentTLikelihood, bnn.NegativeBinomialLikelihood])
def test_a_likelihoods_parameters(kind, device):
    x, plain = torch.randn(500, 1), nn.Linear(1, 1)
    y, likelihoods = kind()(plain(x)).sample(), [kind(), kind()]
    for network, likelihood in zip(
        (plain, copy.deepcopy(plain).to(device)), likelihoods, strict=True
    ):
        bnn.fit_posterior(network, (x, y), likelihood)
    # The draws differ, and they hold about 2 / 500 of the variance.
    assert_close(*(each.state_dict() for each in likelihoods), rtol=0, atol=0.05)


@pytest.mark.parametrize("is_full", [True, False])
@pytest.mark.parametrize(
    ("name", "include"), [("siamese", None), ("siamese", "*"), ("sorts_its_batch", "*")]
)
def test_the_closed_form(name, include, is_full, device, monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", 2**24 * is_full)
    plain, shape = ZOO[name]()
    x = torch.randn(8, *shape)
    model = bnn.fit_posterior(plain, (x, torch.arange(8) % 3), include=include)
    expected = bnn.predict(model, x, method="moments")
    actual = bnn.predict(model.to(device), x, method="moments")
    assert_close(actual.epistemic.cpu(), expected.epistemic, rtol=1e-3, atol=1e-5)
