"""What `moment_outputs` promises of whole networks, and of its samples."""

import copy

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.predicting.moments import mean_of, moment_outputs, noise
from bayesnn.predicting.moments.outputs import _with_covariance
from bayesnn.predicting.moments.rules import convolutions
from tests.helpers import mlp
from tests.predicting.moments.networks import (
    EXAMPLES,
    Around,
    assert_about_as_draws,
    assert_as_draws,
    by_draws,
    by_moments,
    covariance,
    examples,
)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_whole_network_is_close_to_its_draws(name):
    assert_about_as_draws(*examples()[name])


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_row_does_not_depend_on_its_batch(name):
    model, x = examples()[name]
    whole = by_moments(model, x)
    for size in 1, 2, 3:  # Some equal other sizes in the network.
        assert_close(by_moments(model, x[:size]), whole[:, :size], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_very_narrow_posterior_gives_the_plain_network(name):
    model, x = examples()[name]
    for _, posterior in bnn.named_posteriors(model):
        posterior.log_std.data.fill_(-25)
    samples = by_moments(model, x)
    assert_close(samples, bnn.to_deterministic(model)(x).expand_as(samples))


def test_padding_changes_nothing():
    model, words = examples()["words"]
    assert_close(by_moments(model, F.pad(words, (0, 9))), by_moments(model, words))


@pytest.mark.parametrize("seed", range(8))
def test_dense_layers_have_the_covariance_of_the_linearised_network(seed):
    torch.manual_seed(seed)
    widths = torch.randint(1, 10, (2 + seed % 4,)).tolist()
    model, x = mlp(*widths, init_std=1e-4).double(), torch.randn(2, widths[0]).double()
    means = [posterior.mean for _, posterior in bnn.named_posteriors(model)]
    with bnn.posterior_mean(model):
        slopes = [torch.autograd.grad(y, means, retain_graph=True) for y in model(x).flatten()]
    rows = [torch.cat([part.flatten() for part in row]) for row in slopes]
    jacobian = 1e-4 * torch.stack(rows).unflatten(0, (2, -1))
    expected = jacobian @ jacobian.mT
    assert_close(
        covariance(by_moments(model, x)), expected, rtol=0, atol=0.02 * expected.max().item()
    )


@pytest.mark.parametrize("size", [2, 3, 10, 16])
@pytest.mark.parametrize("correlation", [0, 0.9, 1])
def test_the_square_root_of_a_covariance(size, correlation):
    std = torch.logspace(-4, 2, size)
    expected = correlation + (1 - correlation) * torch.eye(size)
    offsets = _with_covariance((std[:, None] * expected * std)[None], scale=4.0)
    samples = offsets(noise.fixed_noise(32, size, std)) / (2 * std)
    assert_close(covariance(samples)[0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("rank", [1, 2, 15])
def test_a_singular_covariance_has_a_root(rank):
    slopes = (torch.randn(300, 16, rank) + 3) @ torch.randn(300, rank, 700).exp()
    matrix = slopes @ slopes.mT
    root = noise.square_root(matrix, matrix)
    assert_close(root.mT @ root, matrix, rtol=1e-3, atol=1e-4 * matrix.median().item())


def test_of_many_outputs_the_largest_keep_their_covariance():
    model, x = mlp(3, 2, 40, init_std=0.01), torch.randn(1, 3)
    actual, expected = by_moments(model, x), by_draws(model, x)
    largest = expected.mean(0)[0].topk(12).indices
    actual, expected = (covariance(each[..., largest]) for each in (actual, expected))
    assert_close(actual, expected, rtol=0, atol=0.12 * expected.max().item())


@pytest.mark.parametrize("size", [1, 16, 600])
def test_the_noise_is_antithetic_with_unit_variance(size, monkeypatch):
    monkeypatch.setattr(noise, "_MAX_CHUNK_VALUES", 10 * size)
    chunks = list(noise.antithetic_samples(torch.zeros(size), size, lambda e: e))
    samples = torch.cat(chunks)
    assert [len(chunk) for chunk in chunks] == [10, 10, 10, 2]
    assert_close(samples[::2], -samples[1::2])
    assert_close(samples.square().mean(0), torch.ones(size))
    assert_close(samples[:, :16].T @ samples[:, :16] / 32, torch.eye(min(size, 16)))


@pytest.mark.parametrize(
    "last",
    [
        lambda y: y.log_softmax(-1),
        lambda y: (y.softmax(-1) * torch.arange(3.0)).sum(-1).log(),
        lambda y: y.exp().squeeze(),
        lambda y: torch.stack([y[:, 0], F.softplus(y[:, 1]) + 1e-3], -1),
        lambda y: y / y.abs().sqrt(),
    ],
)
def test_last_operations_are_done_to_the_samples(last):
    x = torch.randn(4, 5)
    model = Around(nn.Linear(5, 3), last, x, std=1.0, outputs=0)
    assert_close(
        by_moments(model, x).mean(0),
        torch.vmap(last)(by_moments(model.first, x)).mean(0),
        rtol=0,
        atol=0.2,
    )
    assert by_moments(model, x[:1]).shape[1:] == model(x[:1]).shape


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.std = nn.Linear(3, 2), nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return torch.cat([self.mean(hidden), F.softplus(self.std(hidden))], 1)


def test_two_heads_vary_together_and_a_std_stays_positive():
    x = torch.randn(4, 3)
    assert_as_draws(bnn.bayesianize(TwoHeads(), init_std=0.02), x)
    assert (by_moments(bnn.bayesianize(TwoHeads(), init_std=2.0), x)[..., 1] > 0).all()


def test_a_mixtures_components_take_turns():
    parts, x = [mlp(3, 4, 2) for _ in range(3)], torch.randn(5, 3)
    expected = torch.cat([by_moments(part, x, num_samples=12) for part in parts])
    assert_close(by_moments(bnn.Mixture(parts), x), expected)


def test_with_nothing_random_it_is_one_plain_pass():
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    with bnn.posterior_mean(model):
        assert_close(by_moments(model, x), model(x)[None])


def test_it_follows_every_change_of_the_weights():
    model, x = examples()["residual"]
    before = by_moments(model, x)
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    after = by_moments(model, x)
    assert not torch.allclose(after, before)
    assert_close(after, by_moments(copy.deepcopy(model), x))
    assert_close(by_moments(model.double(), x.double()).float(), after, rtol=1e-4, atol=1e-4)
    assert_close(by_moments(model.half(), x.half()), after, rtol=0.01, atol=0.01)


def test_the_variance_scale():
    model, x = examples()["residual"]
    assert_close(
        covariance(by_moments(model, x, variance_scale=2)), 2 * covariance(by_moments(model, x))
    )


def test_hooks_see_the_means_before_it_returns():
    model, x, seen = mlp(3, 4, 2, init_std=1e-6), torch.randn(5, 3), []
    model[2].register_forward_pre_hook(lambda _, args: seen.append(mean_of(args[0])))
    with torch.no_grad():
        moment_outputs(model, x)
        assert type(seen[0]) is torch.Tensor
        assert_close(seen[0], model[:2](x))


def test_gradients_in_the_inputs():
    model, x = examples()["residual"]
    model, x = model.double().requires_grad_(False), x[:1].double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: next(moment_outputs(model, x))[:3], x, fast_mode=True, rtol=1e-4
    )


class Traced(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return next(moment_outputs(self.model, x))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_exports_with_any_batch_size(name):
    model, x = examples()[name]
    dims = {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.AUTO} if name == "words" else {})
    with torch.no_grad():
        program = torch.export.export(Traced(model), (x[:2],), dynamic_shapes=(dims,), strict=False)
    x = x[:, 2:] if name == "words" else x
    assert_close(program.module()(x), by_moments(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
@pytest.mark.parametrize("name", EXAMPLES)
def test_onnx_runtime_gives_the_same(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, x = examples()[name]
    predictor = bnn.Predictor(model, method="moments")
    bnn.export_onnx(predictor, tmp_path / "model.onnx", x)
    (actual,) = runtime.InferenceSession(tmp_path / "model.onnx").run(
        ["epistemic"], {"inputs": x.numpy()}
    )
    assert_close(torch.from_numpy(actual), predictor(x).epistemic, rtol=0.01, atol=1e-6)


def test_the_first_samples_of_members_lie_on_both_sides():
    networks = bnn.Mixture([mlp(3, 1), mlp(3, 1)])
    likelihoods = nn.ModuleList(bnn.GaussianLikelihood(1.0, learn_noise=False) for _ in networks)
    means = (
        bnn.Predictor.of(networks, likelihoods).predict(torch.randn(1, 3), method="moments").means
    )
    offsets = means.view(2, -1) - means.view(2, -1).mean(1, keepdim=True)
    assert offsets[0, 0] > 0 > offsets[1, 0]
    assert (offsets.abs()[:, 0] < offsets.abs()[:, 2:].amin(1)).all()


@pytest.mark.slow
def test_a_compiled_model_or_predictor_gives_the_same():
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    assert_close(by_moments(torch.compile(model, backend="eager"), x), by_moments(model, x))
    predictor = bnn.Predictor(model, method="moments")
    assert_close(torch.compile(predictor, backend="eager")(x).probs, predictor(x).probs)


def test_a_deep_stack_of_convolutions_does_not_inflate_the_noise():
    layers = [each for _ in range(10) for each in (nn.Conv2d(12, 12, 1), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.randn(4, 12, 1, 1) + torch.randn(4, 12, 3, 3) / 20
    assert_about_as_draws(bnn.bayesianize(network, init_std=0.003), x)


def test_outputs_that_move_together_keep_their_differences():
    offsets = _with_covariance((0.9975 + 0.0025 * torch.eye(3))[None], scale=1.0)
    samples = offsets(noise.fixed_noise(32, 3, torch.ones(())))
    assert (samples[..., 0] - samples[..., 1]).square().mean() == pytest.approx(0.005, rel=0.03)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.head = nn.Embedding(1, 4), nn.Linear(4, 2)

    def forward(self, x):
        x = x + self.shift.weight
        return self.head(x) + x[:, :2]


def test_a_weight_with_a_leading_one_meets_one_row_as_it_does_many():
    model, x = bnn.bayesianize(Shifted(), init_std=0.1), torch.randn(3, 4)
    assert_close(by_moments(model, x[:1]), by_moments(model, x)[:, :1])


def test_a_predictor_reuses_its_weights_sums_until_they_change(monkeypatch):
    model, x = examples()["residual"]
    predictor, calls = bnn.Predictor(model, method="moments"), []
    summed = convolutions._summed
    monkeypatch.setattr(convolutions, "_summed", lambda *a: calls.append(1) or summed(*a))
    with torch.inference_mode():
        before, count = predictor(x).probs, len(calls)
    assert torch.equal(predictor(x).probs, before)
    assert len(calls) == count > 0
    predictor(x.clone().requires_grad_()).probs[0, 0].backward()

    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data.mul_(0.7)
    predictor.model.load_state_dict(other.state_dict())
    for inputs in x, F.pad(x, (1, 2, 3, 0)):
        assert_close(predictor(inputs).probs, bnn.Predictor(other, method="moments")(inputs).probs)
    expected = predictor(x).probs
    assert_close(predictor.double()(x.double()).probs.float(), expected, rtol=1e-4, atol=1e-4)


def test_a_wide_layer_passes_on_earlier_noise():
    assert_about_as_draws(mlp(4, 160, 130, 3, init_std=0.05), torch.randn(6, 4))


def test_a_wide_layer_gives_each_token_its_variance():
    torch.manual_seed(0)
    model = nn.Sequential(bnn.BayesianLinear(4, 160, init_std=0.05), nn.Linear(160, 130))
    tokens = torch.randn(2, 3, 4)  # Their outputs are sampled with no sweep.
    first, second = model[0], model[1].weight.detach()
    noise_of_first = F.linear(tokens**2, first.weight_posterior.std**2, first.bias_posterior.std**2)
    variances = by_moments(model, tokens).var(0, correction=0)
    assert_close(variances, F.linear(noise_of_first, second**2), rtol=0.01, atol=0)


@pytest.mark.parametrize("side", [9, 20])
def test_a_maps_variance_is_where_its_inputs_are(side):
    torch.manual_seed(0)
    model = bnn.BayesianConv2d(12, 10, 3, bias=False, init_std=0.05)
    x = torch.zeros(1, 12, side, side)
    x[..., :4, 2:] = torch.randn(12, 4, side - 2)
    expected = F.conv2d(x**2, model.weight_posterior.std**2)
    assert_close(by_moments(model, x).var(0, correction=0), expected, rtol=0.15, atol=1e-6)


def test_a_predictor_follows_a_fused_optimisers_steps():
    model, x = mlp(4, 16, 3, init_std=0.05), torch.randn(6, 4)
    predictor = bnn.Predictor(model, method="moments")
    predictor(x)
    for parameter in predictor.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(predictor.parameters(), lr=0.3, fused=True).step()
    assert_close(predictor(x).summary(), copy.deepcopy(predictor)(x).summary())


def test_a_covariance_that_rounding_spoilt_keeps_its_variances():
    matrix = torch.tensor([[[4, 2.01, 2], [2.01, 1, 1], [2, 1, 1]]])
    root = noise.square_root(matrix, matrix)
    assert_close(root.square().sum(1), matrix.diagonal(0, 1, 2), rtol=1e-3, atol=0)
