"""The closed form, against a dense covariance and a Jacobian from finite differences."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.convert.correlated import Structure, add_posteriors
from bayesnn.laplace import curvature
from bayesnn.layers.correlated import Layout
from bayesnn.posteriors import correlated
from bayesnn.predicting.closed_form import backward, closed_form_outputs, covariance, outputs
from bayesnn.predicting.moments import NoRuleError
from bayesnn.sampling.evaluating import evaluating
from tests.helpers import assert_mean
from tests.laplace.zoo import ZOO, Net, Swish

pytestmark = [
    pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
FORMS = ["kronecker", "full", "low rank"]


@torch.no_grad()
def with_posterior(plain, names, form="kronecker", is_linearized=True):
    """What `fit_posterior` would return, but with random axes and stds."""
    model = copy.deepcopy(plain).eval()
    size = sum(Layout.of(model.get_submodule(name)).size for name in names)
    rank = {"kronecker": None, "full": size, "low rank": size // 2}[form]
    for q in add_posteriors(model, Structure(tuple(names), rank, is_linearized)):
        q.set_stds(0.05 + torch.rand_like(q.log_std), 1.5)
        for name, axes in q.named_buffers(recurse=False):
            if name.endswith("axes"):
                axes.copy_(torch.linalg.qr(torch.randn_like(axes)).Q)
    return model


def dense_covariance(q):
    variances = (2 * q.log_std).exp().flatten()
    if isinstance(q, correlated.KroneckerPosterior):
        sides = zip((q.output_axes, q.input_axes), q.log_std.shape, strict=True)
        axes = torch.kron(*(torch.eye(n).to(variances) if a is None else a for a, n in sides))
        return axes * variances @ axes.T
    others = 0 if q.log_other_std is None else (2 * q.log_other_std).exp()
    return q.axes * variances @ q.axes.T + others * (torch.eye(len(q.axes)) - q.axes @ q.axes.T)


@torch.no_grad()
def brute_force(model, x, step=1e-6):
    """The outputs at the means, and their covariance within each example."""
    total = 0
    with bnn.posterior_mean(model):
        mean = model(x.clone())
        for _, q in bnn.named_posteriors(model):
            columns = []
            for weight in q.mean.view(-1):
                weight += step
                columns.append((model(x.clone()) - mean).reshape(len(x), -1) / step)
                weight -= step
            jacobian = torch.stack(columns, 2)
            total = total + jacobian @ dense_covariance(q) @ jacobian.mT
    return mean, total


def samples_of(model, x, **options):
    with evaluating(model):
        return torch.cat(list(closed_form_outputs(model, x, **options)))


def covariance_in(samples):
    offsets = (samples - samples.mean(0)).reshape(*samples.shape[:2], -1).transpose(0, 1)
    return offsets.mT @ offsets / len(samples)


def assert_exact(model, x, compared=1):
    """`compared` is a mask over the pairs of an example's outputs."""
    samples, (mean, expected) = samples_of(model, x), brute_force(model, x)
    assert_close(samples.mean(0), mean)
    assert expected.max() > 0
    tolerance = 1e-3 * expected.max().item()
    assert_close(covariance_in(samples) * compared, expected * compared, rtol=0, atol=tolerance)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.fixture
def without_autograd(monkeypatch):
    monkeypatch.delattr(outputs, "covariance_by_autograd")


@pytest.fixture(params=["rules", "autograd"])
def either_route(request, monkeypatch):
    if request.param == "autograd":
        monkeypatch.setattr(outputs.Node, "why_no_gradients", lambda node: "anything")
        monkeypatch.setattr(outputs.LastLayer, "behind", lambda node: None)


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1]).double()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("names", [["2"], ["0", "2"], ["0"]], ids=["last", "both", "first"])
def test_dense_layers(names, width, form, either_route):
    model = with_posterior(mlp(2, 3, width), names, form, is_linearized=names != ["2"])
    assert_exact(model, randn(4, 2))


def test_factors_that_are_too_wide_for_axes(monkeypatch):
    monkeypatch.setattr(correlated, "MAX_AXES", 3)
    for names in ["2"], ["0", "2"]:
        assert_exact(with_posterior(mlp(2, 3, 4), names), randn(4, 2))


def with_random_state(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return module


ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardsigmoid),
    *(nn.Hardswish, nn.Dropout, nn.AlphaDropout, nn.Identity),
]
BETWEEN = {kind.__name__: kind() for kind in ACTIVATIONS} | {
    "in place": nn.Sequential(nn.Dropout(inplace=True), nn.ELU(0.5, inplace=True)),
    "tanh gelu": nn.GELU("tanh"),
    "options": nn.Sequential(nn.LeakyReLU(0.3), nn.CELU(2.0), nn.Softplus(2.0, 3.0)),
    "prelu": with_random_state(nn.PReLU(4)),
    "batch norm": with_random_state(nn.BatchNorm1d(4)),
    "layer norm": with_random_state(nn.LayerNorm(4)),
    "rms norm": with_random_state(nn.RMSNorm(4)),
    "group norm": with_random_state(nn.GroupNorm(1, 4)),
    "plain layer": nn.Linear(4, 4),
    "softmax": nn.Softmax(1),
    "log softmax": nn.LogSoftmax(-1),
    "normalize": F.normalize,
    "arithmetic": lambda h: (1 - h) * h / (2 + h.square()) - h / 3 + 2 * -h,
    "powers": lambda h: (h.exp() + 1).log().sqrt() + (h.abs() + 1).rsqrt() + h**3,
    "waves": lambda h: h.sin() * h.cos(),
    "arithmetic in place": lambda h: h.clone().mul_(h.tanh()).add_(1).relu_(),
    "clamp": lambda h: h.clamp(-1, 2) + h.clamp(min=0) + h.clamp_min(1),
    "masked": lambda h: h.masked_fill(h < 0, 1.0),
    "broadcast": lambda h: h * h.mean(1, keepdim=True) + h.sum(-1)[..., :].unsqueeze(1),
    "gated": lambda h: torch.cat([h[:, :2] * h[..., -2:].sigmoid(), h.chunk(2, 1)[1]], dim=1),
    "split": lambda h: torch.cat(h.split([1, 3], dim=1)[::-1], -1).tanh(),
    "stacked": lambda h: torch.stack([*h.unbind(1)[1:], h[:, -1]], 1),
    "moved": lambda h: h.view(-1, 2, 2).transpose(1, 2)[:, :].permute(0, 1, 2).flatten(1).clone(),
    "product": lambda h: h @ torch.arange(16.0).to(h.dtype).view(4, 4).cos(),
}


def around(between):
    if isinstance(between, nn.Module):
        net = Net(lambda net, x: net.head(net.between(net.a(x))), between=lambda: between)
        return copy.deepcopy(net).double()
    return Net(lambda net, x: net.head(between(net.a(x)))).double()


@pytest.mark.parametrize("name", BETWEEN)
def test_each_rule(name, without_autograd):
    assert_exact(with_posterior(around(BETWEEN[name]), ["a"]), 5 * randn(8, 4))


def scripted_tanh(h):
    return h.tanh()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "between",
    [
        lambda h: h.cumsum(1),
        lambda h: h + Swish.apply(h),
        lambda h: h + torch.jit.script(scripted_tanh)(h),
        lambda h: (h[:, :2].tanh_(), h)[1],
        lambda h: (h.sin(), h.mul_(2))[0] + h,
        lambda h: torch.add(h, h.tanh(), alpha=2),
        lambda h: h.T.tanh().T,
    ],
    ids=["no rule", "function", "script", "view in place", "overwritten", "keyword", "transposed"],
)
def test_what_the_rules_cannot_follow_goes_to_autograd(between):
    assert_exact(with_posterior(around(between), ["a"]), randn(4, 4))


@pytest.mark.slow
@pytest.mark.parametrize("max_full_values", [0, 2**24], ids=["kronecker", "full"])
@pytest.mark.parametrize("include", [None, "*"], ids=["last layer", "every layer"])
@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name, include, max_full_values, monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", max_full_values)
    plain, shape = ZOO[name]()
    data, x = (randn(6, *shape), torch.arange(6) % 3), randn(12, *shape)
    model = bnn.fit_posterior(plain.double(), data, include=include)
    if name == "prototypes_for_all_examples" or (name == "centres_its_batch" and include):
        with pytest.raises(NoRuleError, match="serves several examples"):
            samples_of(model, x)
    else:
        assert_exact(model, x)


CONVOLUTIONS = {
    "padded": lambda: nn.Conv2d(2, 4, 2, padding=1, padding_mode="reflect"),
    "grouped": lambda: nn.Conv2d(2, 4, 2, stride=2, groups=2, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(2, 4, (1, 2), stride=2),
    "one position": lambda: nn.Conv2d(2, 4, (3, 1), stride=3),
}


@pytest.mark.parametrize("form", ["kronecker", "low rank"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, form, either_route, monkeypatch):
    monkeypatch.setattr(covariance, "_VALUES_AT_ONCE", 1)
    net = Net(lambda net, x: net.head(net.conv(x).tanh().mean((2, 3))), conv=CONVOLUTIONS[name])
    assert_exact(with_posterior(net.double(), ["conv", "head"], form), randn(3, 2, 3, 3))


def test_a_low_rank_adapter_on_tokens(either_route):
    def adapted(net, x):
        return net.head((net.a(x) + net.up(net.down(x))).tanh().mean(1))

    parts = {"down": lambda: nn.Linear(4, 2, bias=False), "up": lambda: nn.Linear(2, 4, bias=False)}
    assert_exact(with_posterior(Net(adapted, **parts).double(), ["down", "up"]), randn(3, 5, 4))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("function", "layer", "classes_last"),
    [
        (lambda net, x: net.head(x), "head", True),
        (lambda net, x: (net.head(x) / 2).tanh().log_softmax(-1), "head", True),
        (lambda net, x: net.head(x.transpose(0, 1)).transpose(0, 1), "head", True),
        (lambda net, x: net.head(x.flatten(0, 1)).view(-1, 50, 3), "head", True),
        (lambda net, x: net.head(x).permute(0, 2, 1).log_softmax(1), "head", False),
        (lambda net, x: net.conv(x.mT), "conv", False),
    ],
    ids=["tokens", "capped", "time first", "folded", "classes first", "convolution"],
)
def test_each_position_of_a_last_layer(function, layer, classes_last, form, without_autograd):
    net = Net(function, conv=lambda: nn.Conv1d(4, 3, 1)).double()
    sides = torch.eye(50), torch.ones(3, 3)
    same_position = torch.kron(*(sides if classes_last else sides[::-1]))
    assert_exact(with_posterior(net, [layer], form), randn(2, 50, 4), same_position)


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.score(x).squeeze(-1),
        lambda net, x: net.score(x).log_softmax(1),
        lambda net, x: net.score(x)[..., 0],
        lambda net, x: net.head(x).flatten(1),
        lambda net, x: net.head(x).mean(1),
        lambda net, x: net.head(x)[:, -1],
    ],
    ids=["squeezed", "softmax over them", "indexed", "flattened", "pooled", "last token"],
)
def test_positions_that_become_one_prediction_keep_their_covariance(function, without_autograd):
    assert_exact(with_posterior(Net(function).double(), ["score", "head"]), randn(2, 3, 4))


@pytest.mark.parametrize("include", [None, "*"])
def test_it_agrees_with_many_draws(include):
    x = torch.randn(20, 2)
    model = bnn.fit_posterior(mlp(2, 4, 3).float(), (x, torch.arange(20) % 3), include=include)
    with evaluating(model):
        draws = torch.vmap(lambda _: model(x[:2]), randomness="different")(torch.empty(4000))
    samples = samples_of(model, x[:2])
    offsets = draws - samples.mean(0)
    assert_mean(offsets, 0)
    assert_mean(offsets[..., None] * offsets[..., None, :], covariance_in(samples))


def test_a_thousand_classes(without_autograd):
    plain = nn.Sequential(nn.Linear(3, 1000), nn.LogSoftmax(1))
    model, x = with_posterior(plain, ["0"]), torch.randn(2, 3)
    with evaluating(model):
        draws = torch.stack([model(x) for _ in range(100)])
    # Beyond the noise's pairs the covariance is a sample's, so compare it over all the classes.
    samples = samples_of(model, x)
    assert_close(samples.mean(0), plain(x).detach())
    assert_close(samples.var(0, correction=0).mean(1), draws.var(0).mean(1), rtol=0.1, atol=0)


def test_a_small_variance_beside_a_wide_prior_survives_float32():
    x = torch.linspace(-3, 3, 10)[:, None]
    plain, likelihood = mlp(1, 10, 1).float(), bnn.GaussianLikelihood(1e-4, learn_noise=False)
    model = bnn.fit_posterior(plain, (x, plain(x).detach()), likelihood, include="*")
    stds = samples_of(model, x).double().std(0, correction=0)
    assert ((stds > 1e-5) & (stds < 1.05e-4)).all()  # At its own data it is below the noise.


def test_a_row_does_not_depend_on_its_batch_or_on_the_seed(either_route, monkeypatch):
    model, x = with_posterior(mlp(2, 5, 3), ["0", "2"], "kronecker"), randn(6, 2)
    state, whole = torch.get_rng_state(), samples_of(model, x)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(samples_of(model, x[4:5]), whole[:, 4:5])
    monkeypatch.setattr(backward, "_MAX_BYTES", 1)
    with torch.inference_mode():
        assert_close(samples_of(model, x.clone()), whole)


def test_hooks_fire_once_and_the_model_is_left_as_it_was(either_route):
    model, x, seen = with_posterior(mlp(2, 3, 3, 3), ["2", "4"]), randn(4, 2), []
    model[0].bias.requires_grad_(False)
    state, flags = copy.deepcopy(model.state_dict()), [p.requires_grad for p in model.parameters()]
    hooks = [m.register_forward_pre_hook(lambda _, a: seen.append(a[0])) for m in model[::2]]
    with evaluating(model):
        samples = closed_form_outputs(model, x)
        for hook in hooks:
            hook.remove()
        assert not torch.cat(list(samples)).requires_grad
    assert [type(each) for each in seen] == [torch.Tensor] * 3
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [p.requires_grad for p in model.parameters()] == flags
    assert all(p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks for m in model.modules())
    assert all(q.hold is None for _, q in bnn.named_posteriors(model))


def test_a_mixtures_components_come_in_turn():
    parts, x = [with_posterior(mlp(2, 3, 3), ["0", "2"]) for _ in range(2)], randn(4, 2)
    expected = torch.cat([samples_of(part, x, num_samples=16) for part in parts])
    assert_close(samples_of(bnn.Mixture(parts), x), expected)


def test_few_samples_grow_to_span_the_outputs_and_take_a_scale():
    model, x = with_posterior(mlp(2, 2, 20), ["0", "2"]), randn(2, 2)
    samples = samples_of(model, x, num_samples=4, variance_scale=2.0)
    assert len(samples) == 40
    assert_close(covariance_in(samples), 2 * brute_force(model, x)[1], rtol=0, atol=1e-3)


def test_an_enclosing_mode_decides():
    model, x = with_posterior(mlp(2, 3, 3), ["0", "2"]), randn(4, 2)
    for mode in bnn.posterior_mean, bnn.fixed_sample:
        with mode(model), torch.no_grad():
            assert_close(samples_of(model, x), model(x)[None])


def test_a_batch_that_meets_no_random_layer_has_no_spread():
    net = Net(lambda net, x: net.a(x) if x.sum() > 0 else net.b(x)).double()
    samples = samples_of(with_posterior(net, ["a"]), -torch.ones(2, 4).double())
    assert_close(samples, net.b(-torch.ones(2, 4).double()).detach().expand_as(samples))


def tokens(net, x):
    return net.head(net.a(x.expand(20, -1, -1).transpose(0, 1)).tanh())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: with_posterior(mlp(4, 2, 200), ["0", "2"]), "200 outputs"),
        (lambda: with_posterior(Net(tokens).double(), ["a"]), "60 outputs"),
        (
            lambda: with_posterior(
                nn.Sequential(nn.Unflatten(1, (2, 2)), mlp(2, 9)), ["1.0"], "full"
            ),
            "27 weights at each token",
        ),
        (lambda: with_posterior(around(lambda h: h - h.mean(0)), ["a"]), "several examples"),
        (lambda: with_posterior(around(lambda h: F.dropout(h)), ["a"]), "vary between calls"),
        (lambda: nn.Sequential(with_posterior(mlp(4, 3), ["0"]), nn.Tanh()), "changes the output"),
        (
            lambda: nn.Sequential(bnn.BayesianLinear(4, 4), with_posterior(mlp(4, 3), ["0"])),
            "GaussianPosterior beside",
        ),
    ],
)
def test_what_is_not_exact_or_costs_more_than_draws_is_refused(build, cause):
    with pytest.raises(NoRuleError, match=f'{cause}.*method="draws"'):
        samples_of(build().double(), randn(8, 4))


def test_a_costly_full_covariance_is_refused(monkeypatch):
    monkeypatch.setattr(covariance, "_MAX_FULL_WORK", 100)
    with pytest.raises(NoRuleError, match="full covariance of 15 weights"):
        samples_of(with_posterior(mlp(4, 3), ["0"], "low rank"), randn(2, 4))


@pytest.mark.parametrize("how", ["weights", "autocast"])
def test_half_precision(how, either_route):
    model, x = with_posterior(mlp(2, 8, 3).float(), ["0", "2"]), torch.randn(4, 2)
    expected = covariance_in(samples_of(model, x))
    with torch.autocast("cpu", enabled=how == "autocast"):
        samples = samples_of(
            *((model.bfloat16(), x.bfloat16()) if how == "weights" else (model, x))
        )
    assert_close(covariance_in(samples), expected, rtol=0, atol=0.05 * expected.max().item())
