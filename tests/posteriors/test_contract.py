"""What every family of posterior must do. A new family adds one entry to FAMILIES."""

import copy
import pickle

import pytest
import torch
from torch import distributions as td
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.posteriors.correlated import FullPosterior, KroneckerPosterior
from tests.helpers import LinearRegression, Z, assert_mean, blobs, gradients, mlp
from tests.posteriors.families import RankOnePosterior, with_family


class LowRankPosterior(FullPosterior):
    def __init__(self, mean, *, prior=None):
        super().__init__(mean, prior=prior, rank=2)


def along(axes, log_std):
    return axes * (2 * log_std.flatten()).exp() @ axes.T


# Each family, and the covariance of its flattened weights.
FAMILIES = {
    bnn.GaussianPosterior: lambda q: (2 * q.log_std).exp().flatten().diag(),
    RankOnePosterior: lambda q: (
        (2 * q.log_scale).exp() * torch.eye(q.mean.numel(), device=q.mean.device)
        + torch.outer(q.direction.flatten(), q.direction.flatten())
    ),
    FullPosterior: lambda q: along(q.axes, q.log_std),
    LowRankPosterior: lambda q: (
        along(q.axes, q.log_std)
        + (2 * q.log_other_std).exp()
        * (torch.eye(len(q.axes), device=q.mean.device) - q.axes @ q.axes.T)
    ),
    KroneckerPosterior: lambda q: along(torch.kron(q.output_axes, q.input_axes), q.log_std),
}
PRIORS = {
    "gaussian": bnn.GaussianPrior(0.2, 0.7),
    "per weight": bnn.GaussianPrior(torch.linspace(-1, 1, 3), torch.tensor([[0.5], [2.0]])),
    "mixture": bnn.ScaleMixturePrior(0.3, 1.0, 0.2),
    "laplace": td.Laplace(0.0, 0.5),
    "learned": bnn.LearnedPrior(),
}
QUIET = {"progress": False, "device": "cpu", "seed": 0}


@pytest.fixture(params=FAMILIES, ids=lambda family: family.__name__)
def family(request):
    return request.param


@pytest.fixture
def q(family, device):
    posterior = family(torch.randn(2, 3)).to(device)
    for parameter in posterior.parameters():
        nn.init.uniform_(parameter, -1, 0.5)
    for name, axes in posterior.named_buffers():
        if name.endswith("axes"):
            nn.init.orthogonal_(axes)
    return posterior


def repeated(function, count):
    """The results of as many calls, each with its own noise."""
    return torch.vmap(lambda _: function(), randomness="different")(torch.empty(count))


def reference(q):
    return td.MultivariateNormal(q.mean.flatten(), FAMILIES[type(q)](q))


@pytest.mark.parametrize("way", ["draw", "draws", "offset", "batch of noise", "draw_for_kl"])
def test_a_draws_moments(q, way):
    count = 3000
    if way == "draws":
        weights = q.draws(count)
    elif way == "batch of noise":
        weights = torch.vmap(q.draw)(q.noise(count))
    else:
        weights = repeated(getattr(q, way), count)
    assert weights.shape == (count, *q.mean.shape)
    centred = (weights if way == "offset" else weights - q.mean).flatten(1)
    assert_mean(centred, 0)
    assert_mean(centred[:, :, None] * centred[:, None], reference(q).covariance_matrix)


def test_std_log_prob_and_entropy(q):
    weight, expected = torch.randn_like(q.mean), reference(q)
    assert_close(q.std.flatten(), expected.stddev)
    assert_close(q.variance(torch.float64).flatten().float(), expected.variance)
    assert_close(q.log_prob(weight), expected.log_prob(weight.flatten()))
    assert_close(q.entropy(), expected.entropy())


@pytest.mark.parametrize("prior", PRIORS)
def test_the_kl_and_its_gradients_match_monte_carlo(q, prior):
    q.prior = PRIORS[prior]

    def monte_carlo():
        distribution = reference(q)
        weights = distribution.rsample((160,))
        density = q.prior
        if prior == "learned":
            second_moment = (distribution.mean**2 + distribution.variance).mean()
            density = td.Normal(0, second_moment.sqrt())
        log_priors = density.log_prob(weights.view(-1, 2, 3)).sum((1, 2))
        return (distribution.log_prob(weights) - log_priors).mean()

    def with_gradients(kl):
        kl.backward()
        return torch.cat([t.flatten() for t in (kl, *gradients(q).values())])

    count = 2 if q.has_exact_kl else 200
    estimates = torch.stack([with_gradients(bnn.kl_divergence(q)) for _ in range(count)])
    expected = torch.stack([with_gradients(monte_carlo()) for _ in range(25)])
    error = (estimates.var(0) / len(estimates) + expected.var(0) / len(expected)).sqrt()
    assert ((estimates.mean(0) - expected.mean(0)).abs() <= Z * error + 1e-6).all()
    assert q.has_exact_kl == torch.equal(estimates[0], estimates[1])


def test_gradients_match_finite_differences(q):
    q = q.double()
    noise, weight = q.noise(), torch.randn_like(q.mean)
    q.forward = lambda: (q.draw(noise), q.log_prob(weight), q.entropy(), q.kl())
    names, values = zip(*q.named_parameters(), strict=True)
    assert torch.autograd.gradcheck(
        lambda *tensors: functional_call(q, dict(zip(names, tensors, strict=True))), values
    )


def test_it_follows_the_modes(q):
    assert not torch.equal(q.rsample(), q.rsample())
    with bnn.fixed_sample(q):
        assert torch.equal(q.rsample(), q.rsample())
        assert torch.equal(q.rsample(), q.draw_for_kl())
    with bnn.posterior_mean(q):
        assert torch.equal(q.rsample(), q.mean)
        assert not torch.equal(q.draw_for_kl(), q.mean)


def test_state_dict_deepcopy_and_pickle(q):
    q.prior, noise = PRIORS["per weight"], q.noise()
    fresh = type(q)(torch.zeros_like(q.mean))
    fresh.load_state_dict(q.state_dict())
    with bnn.posterior_mean(q):
        clones = fresh, copy.deepcopy(q), pickle.loads(pickle.dumps(q))
    expected = q.draw(noise).detach(), q.kl().detach()
    nn.init.zeros_(q.mean)
    for clone in clones:
        assert_close((clone.draw(noise), clone.kl()), expected, rtol=0, atol=0)
        assert clone.hold is None


def test_dtype_and_device_moves(q):
    kl = q.kl().item()
    q.double()
    results = q.noise(), q.draw(), q.draws(2), q.std, q.entropy(), q.kl(), q.log_prob(q.draw())
    assert {tensor.dtype for tensor in results} == {torch.float64}
    assert q.cpu().kl().item() == pytest.approx(kl, rel=1e-5)
    q.to("meta")
    assert all(t.is_meta for t in (q.noise(), q.draw(), q.std, *q.state_dict().values()))


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
def test_a_layers_outputs_have_the_posteriors_variance(family, estimator):
    layer = with_family(bnn.BayesianLinear(3, 1, bias=False, estimator=estimator), family)
    x, q = torch.ones(1, 3), layer.weight_posterior
    centred = repeated(lambda: layer(x)[0], 2000) - q.mean.sum()
    assert_mean(centred**2, reference(q).covariance_matrix.sum())


def test_it_trains_predicts_and_is_certified(family):
    model, (x, y) = with_family(mlp(4, 3, estimator="local"), family), blobs(300)
    bnn.Trainer(model, epochs=15, lr=0.05, batch_size=64, **QUIET).fit((x, y))
    for prediction in bnn.predict(model, x), bnn.Predictor(model)(x):
        assert (prediction.probs.argmax(1) == y).float().mean() > 0.95
        assert prediction.epistemic.max() > 1e-3
    assert bnn.certify(model, (x, y), num_passes=2).risk_bound < 0.3
    assert bnn.summary(model).rows[0].kl == pytest.approx(model[0].weight_posterior.kl().item())
    with bnn.posterior_mean(model):
        assert torch.equal(bnn.to_deterministic(model)(x), model(x))


def test_the_evidence_matches_the_closed_form(family):
    task = LinearRegression()
    layer = with_family(bnn.BayesianLinear(3, 1, bias=False).double(), family)
    layer.weight_posterior.mean.data.copy_(task.posterior().mean)
    actual = bnn.estimate_evidence(layer, task.likelihood, (task.x, task.y), num_samples=300)
    gap = td.kl_divergence(reference(layer.weight_posterior), task.posterior()).item()
    assert actual.elbo == pytest.approx(task.log_evidence() - gap, abs=Z * actual.elbo_se)


def test_families_mix_in_a_converted_model_that_has_one_draw_per_call():
    layer = nn.Linear(3, 3)
    model = bnn.bayesianize(nn.Sequential(layer, layer), init_std=0.3)
    model[0].bias_posterior = RankOnePosterior(model[0].bias_posterior.mean)
    seen = []
    model[0].register_forward_hook(lambda module, *_: seen.append(module.bias))
    model(torch.ones(1, 3))
    assert torch.equal(*seen)
    separate = sum(posterior.kl() for _, posterior in bnn.named_posteriors(model))
    assert_close(bnn.kl_divergence(model), separate)


@pytest.mark.parametrize("edit", [bnn.posterior_as_prior, lambda model: bnn.prune(model, 0.5)])
def test_an_edit_that_a_family_lacks_is_refused(edit):
    with pytest.raises(bnn.InputError, match="RankOnePosterior does not support"):
        edit(with_family(mlp(2, 2), RankOnePosterior))


def test_a_priors_own_kl_is_used():
    class Own(bnn.Prior):
        has_exact_kl = True

        def kl(self, posterior):
            return posterior.mean.new_tensor(7.0)

    model = mlp(2, 2, prior=Own())
    assert bnn.kl_divergence(model) == 14
    assert model[0].weight_posterior.has_exact_kl
