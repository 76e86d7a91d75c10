"""What every layer must do, with every estimator."""

import copy
import inspect
import math
import pickle

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.func import functional_call, jacrev
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import assert_mean, gradients

ESTIMATORS = ["weight", "local", "flipout"]
# The torch class, its arguments in its own order, and the shape of one example.
CASES = {
    "linear": (nn.Linear, (3, 2), (3,)),
    "linear-sequence": (nn.Linear, (3, 2, False), (2, 3)),
    "conv1d": (nn.Conv1d, (2, 4, 2, 1, 1, 3, 2, True, "circular"), (2, 5)),
    "conv2d": (nn.Conv2d, (2, 2, (3, 1), 1, "same", 1, 1, True, "reflect"), (2, 3, 2)),
    "conv3d": (nn.Conv3d, (1, 2, 2, 2, 0, 1, 1, False), (1, 2, 2, 4)),
    "transposed1d": (nn.ConvTranspose1d, (2, 4, 2, 2, 1, 1, 2, True, 3), (2, 3)),
    "transposed2d": (nn.ConvTranspose2d, (2, 1, 2, (2, 1)), (2, 2, 2)),
    "transposed3d": (nn.ConvTranspose3d, (1, 2, 2), (1, 1, 2, 1)),
}


class Case:
    def __init__(self, name, estimator, device):
        torch_class, arguments, shape = CASES[name]
        self.plain = torch_class(*arguments, device=device)
        self.layer = getattr(bnn, f"Bayesian{torch_class.__name__}")(
            *arguments, device=device, estimator=estimator, prior=bnn.GaussianPrior(0.1, 0.7)
        )
        self.layer.load_state_dict(self.plain.state_dict())
        self.posteriors = self.layer.own_posteriors()
        for posterior in self.posteriors.values():
            nn.init.uniform_(posterior.log_std, -1.5, -0.5)
        self.x = torch.randn(2, *shape, device=device)

    def jacobians(self):
        """By each parameter, of the first example's outputs. The layer is linear in them."""
        means = {name: q.mean.detach() for name, q in self.posteriors.items()}
        jacobians = jacrev(lambda p: functional_call(self.plain, p, self.x[:1]).flatten())(means)
        return {name: jacobian.flatten(1) for name, jacobian in jacobians.items()}

    def covariance(self):
        scaled = [
            j * self.posteriors[n].std.detach().flatten() for n, j in self.jacobians().items()
        ]
        return sum(j @ j.T for j in scaled)


@pytest.fixture(params=[(c, e) for c in CASES for e in ESTIMATORS], ids="-".join)
def case(request, device):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield Case(*request.param, device)


def test_equals_torch_at_the_mean_with_or_without_a_batch(case):
    assert isinstance(case.layer, type(case.plain))
    for x in case.x, case.x[0], case.x[:0]:
        with bnn.posterior_mean(case.layer):
            assert torch.equal(case.layer(x), case.plain(x))
        output = case.layer(x)
        assert type(output) is torch.Tensor
        assert output.shape == case.plain(x).shape


def test_output_moments(case):
    draw = torch.vmap(lambda _: case.layer.eval()(case.x)[0].flatten(), randomness="different")
    centred = draw(torch.empty(4000)) - case.plain(case.x)[0].flatten()
    expected = case.covariance()
    if case.layer.estimator == "local":  # Right marginals, and no correlation, as documented.
        expected = expected.diag().diag()
    assert_mean(centred, 0)
    assert_mean(centred[:, :, None] * centred[:, None, :], expected)


def test_only_weight_sampling_shares_noise_between_examples(case):
    twins = case.x[:1].expand(2, *case.x.shape[1:])
    draw = torch.vmap(lambda _: case.layer(twins).flatten(1), randomness="different")
    first, second = (draw(torch.empty(2000)) - case.plain(twins).flatten(1)).unbind(1)
    is_shared = case.layer.estimator == "weight"
    assert_mean(first * second, case.covariance().diag() * is_shared)


def test_kl_and_its_gradient(case):
    expected = sum(
        kl_divergence(Normal(q.mean, q.std), Normal(0.1, 0.7)).sum()
        for q in case.posteriors.values()
    )
    kl = bnn.kl_divergence(case.layer)
    assert_close(kl, expected)
    kl.backward()
    for q in case.posteriors.values():
        assert_close(q.mean.grad, (q.mean - 0.1) / 0.7**2)
        assert_close(q.log_std.grad, q.std**2 / 0.7**2 - 1)


def test_expected_gradients_after_two_forwards(case):
    """E‖y‖² = ‖Jμ‖² + Σ σ² ‖J column‖², and a second forward must not disturb the first's noise."""
    samples = []
    for _ in range(150):
        first, second = case.layer(case.x[:1]), case.layer(case.x[:1])
        (first.square().sum() + 0 * second.sum()).backward()
        samples.append(gradients(case.layer))
    mean_output = case.plain(case.x[:1]).flatten()
    for name, jacobian in case.jacobians().items():
        variance = case.posteriors[name].std.flatten() ** 2
        expected = {
            "mean": 2 * mean_output @ jacobian,
            "log_std": 2 * variance * (jacobian**2).sum(0),
        }
        for part, value in expected.items():
            assert_mean(
                torch.stack([s[f"{name}_posterior.{part}"].flatten() for s in samples]), value
            )


def test_gradients_match_finite_differences_for_given_noise(case):
    layer, x = case.layer.double(), case.x.double()
    names, values = zip(*layer.named_parameters(), strict=True)

    def twice(*parameters):
        torch.manual_seed(1)
        state = dict(zip(names, parameters, strict=True))
        return functional_call(layer, state, x) * functional_call(layer, state, x)

    assert torch.autograd.gradcheck(twice, values, fast_mode=True, nondet_tol=1e-8)


def test_fixed_sample_is_one_set_of_weights(case):
    with bnn.fixed_sample(case.layer):
        weights = {name: getattr(case.layer, name) for name in case.posteriors}
        output = case.layer(case.x)
        assert torch.equal(output, case.layer(case.x))
    assert_close(output, functional_call(case.plain, weights, case.x))
    assert not torch.equal(output, case.layer(case.x))


@pytest.mark.parametrize("std", [1e-12, 1e-4, 1e3])
def test_loss_and_gradients_stay_finite(case, std):
    for posterior in case.posteriors.values():
        nn.init.constant_(posterior.log_std, math.log(std))
    case.x[0] = 0
    output = case.layer(case.x.requires_grad_())
    loss = bnn.ELBOLoss(case.layer, bnn.GaussianLikelihood(), 10)(output, torch.ones_like(output))
    loss.backward()
    assert all(t.isfinite().all() for t in (loss, case.x.grad, *gradients(case.layer).values()))


def test_copies_after_a_backward_pass(case):
    def seeded_output(layer, x):
        torch.manual_seed(1)
        return layer(x)

    expected = seeded_output(case.layer, case.x)
    (expected.sum() + bnn.kl_divergence(case.layer)).backward()
    for clone in copy.deepcopy(case.layer), pickle.loads(pickle.dumps(case.layer)):
        assert torch.equal(seeded_output(clone, case.x), expected)
    assert case.layer.double()(case.x.double()).dtype == torch.float64
    assert {t.dtype for t in case.layer.state_dict().values()} == {torch.float64}
    assert case.layer.weight_posterior.prior.std.item() == 0.7


def test_signature_is_torchs_then_keywords(case):
    bayesian, plain = (
        list(inspect.signature(type(m)).parameters) for m in (case.layer, case.plain)
    )
    assert bayesian == [*plain, "prior", "bias_prior", "init_std", "estimator"]
