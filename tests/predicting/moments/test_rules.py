"""Each rule against real draws of the weights, or against numerical integration."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.kernels import native
from bayesnn.predicting.moments.dispatch import RandomTensor
from bayesnn.predicting.moments.moments import unlinked
from bayesnn.predicting.moments.values import Value
from tests.predicting.moments.networks import (
    Around,
    assert_about_as_draws,
    assert_as_draws,
    by_draws,
    by_moments,
)

MASK = torch.arange(12) % 3 == 0
SCALES = torch.linspace(-1, 2, 12)


def in_place(x):
    y = x.clone()
    y += x
    y *= 0.5
    y -= 1
    y /= 2
    return y.add_(x, alpha=-2)


# These are linear, so their moments are exact.
EXACT = {
    "nothing": lambda x: x,
    "itself": lambda x: x + x,
    "itself_through_views": lambda x: x.view(-1, 3, 4).flatten(1) + x[:, :],
    "difference": lambda x: 1 - x - (-x) / 3,
    "in_place": in_place,
    "unsigned": lambda x: x - MASK.to(torch.uint8),
    "overlap": lambda x: x[:, 1:] - x[..., :-1],
    "index": lambda x: x[:, [0, 0, 5]] + x[:, None, 2] + x.index_select(1, torch.tensor([1, 2, 3])),
    "gather": lambda x: x.gather(1, torch.tensor([[0, 1], [2, 2], [5, 0], [7, 1]])),
    "chunks": lambda x: sum(x.chunk(3, 1)) + x.split([4, 8], dim=-1)[0],
    "unbind": lambda x: torch.stack(x.reshape(-1, 3, 4).unbind(1)[::-1], -1),
    "cat": lambda x: torch.cat([x, torch.ones(len(x), 2), 2 * x], 1),
    "cat_onto_nothing": lambda x: torch.cat([torch.tensor([]), x], 1),
    "permute": lambda x: x.unflatten(1, (2, 2, 3)).permute(0, 3, 1, 2).transpose(1, 2).mT,
    "flip_and_roll": lambda x: x.flip(1) + x.roll(2, -1),
    "expand": lambda x: x[:, :, None].expand(-1, -1, 3).sum(2) + x.repeat(1, 2)[:, 6:18],
    "pad": lambda x: F.pad(x, (1, 2), value=3.0),
    "centre": lambda x: x - x.mean(1, keepdim=True),
    "sum": lambda x: x.view(-1, 3, 4).sum(axis=1),
    "mask": lambda x: x.masked_fill(MASK, 2) + torch.where(MASK, x, -x) + x * MASK,
    "matmul": lambda x: torch.addmm(MASK[:4].float(), x, torch.eye(12, 4)) @ torch.ones(4, 2),
    "dropout": lambda x: F.dropout(x, 0.5, training=False).contiguous().float().to(x.device),
    "batch_norm": lambda x: F.batch_norm(x, MASK / 2, MASK + 0.5, SCALES, MASK / 3),
}
# These are right to first order.
SMOOTH = {
    "swish": lambda x: x * x.sigmoid(),
    "product": lambda x: x[:, :6] * (x[:, 6:] + 2),
    "glu": F.glu,
    "residual": lambda x: x + x.tanh() @ torch.eye(12).roll(1, 0),
    "layer_norm": lambda x: F.layer_norm(x, (12,), SCALES, MASK / 2),
    "rms_norm": lambda x: F.rms_norm(x, (12,), SCALES),
    "group_norm": lambda x: F.group_norm(x, 2, SCALES),
    "maxout": lambda x: x.view(-1, 6, 2).max(2).values,
    "least": lambda x: x.amin(1),
}


def dense(function, **options):
    x = torch.randn(4, 5)
    # The second layer makes the units vary together.
    return Around(nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 12)), function, x, **options), x


@pytest.mark.parametrize("name", EXACT)
def test_linear_operations_are_exact(name):
    assert_as_draws(*dense(EXACT[name]))


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_operations_keep_the_links_between_units(name):
    assert_as_draws(*dense(SMOOTH[name], std=0.005), slack=0.1)


ACTIVATIONS = {
    # Each has its tolerance, in stds and variances of the input.
    "relu": (F.relu, 1e-4),
    "leaky_relu": (nn.LeakyReLU(0.2), 1e-4),
    "prelu": (lambda x: F.prelu(x, torch.tensor([-0.3])), 1e-4),
    "abs": (abs, 1e-4),
    "relu6": (lambda x: F.relu6(3 * x) / 3, 1e-4),
    "hardtanh": (nn.Hardtanh(), 1e-4),
    "clamp": (lambda x: x.clamp(max=0.5), 1e-4),
    "clamp_min": (lambda x: x.clamp_min(0.5), 1e-4),
    "square": (lambda x: x**2, 1e-3),
    "itself_times_itself": (lambda x: x * x, 1e-3),
    "exp": (lambda x: (x / 4).exp(), 1e-4),
    "sin": (torch.sin, 1e-4),
    "cos": (torch.cos, 1e-4),
    **{
        kind.__name__: (kind(), 0.04)
        for kind in (
            *(nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.Softsign, nn.Softplus, nn.LogSigmoid),
            *(nn.ELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Tanhshrink),
        )
    },
    "selu": (nn.SELU(), 0.1),
    "tanh_gelu": (nn.GELU("tanh"), 0.04),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activations_moments_match_quadrature(name):
    function, tolerance = ACTIVATIONS[name]
    mean, std = torch.cartesian_prod(torch.linspace(-4, 4, 17), torch.tensor([0.1, 0.5, 1.5])).T
    actual = function(RandomTensor(Value(mean, unlinked(mean, std**2)))).value.moments()
    z = torch.linspace(-8, 8, 3201)[:, None]
    values = function(mean + std * z).double()
    density = (-z.double().square() / 2).softmax(0)
    expected = (density * values).sum(0)
    variance = (density * (values - expected).square()).sum(0)
    assert ((actual.mean - expected).abs() <= tolerance * std).all()
    assert ((actual.variance - variance).abs() <= tolerance * std**2 + 1e-5).all()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_no_variance_gives_the_plain_function(name):
    function, mean = ACTIVATIONS[name][0], torch.tensor([[-30.0, -1, 0, 1e-3, 2, 30]])
    actual = function(RandomTensor(Value(mean, unlinked(mean, 0 * mean)))).value.moments()
    assert_close(actual.mean, function(mean))
    assert_close(actual.variance, 0 * mean)


@pytest.mark.parametrize("function", [F.relu, F.gelu])
def test_many_values_take_a_faster_way_to_the_same_moments(function, monkeypatch):
    monkeypatch.setattr(native, "available", False)
    mean = torch.linspace(-9, 9, 19)
    few, many = (
        function(RandomTensor(Value(m, unlinked(m, torch.ones_like(m))))).value.moments()
        for m in (mean, mean.repeat(2000))
    )
    assert_close((many.mean[:19], many.variance[:19]), (few.mean, few.variance))


CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(2, 4, 3, stride=2, dilation=2), (2, 11)),
    "2d": (lambda: nn.Conv2d(2, 4, (3, 2), padding=1, bias=False), (2, 4, 5)),
    "3d": (lambda: nn.Conv3d(2, 3, 2), (2, 3, 3, 4)),
    "same": (lambda: nn.Conv2d(2, 4, 3, padding="same"), (2, 4, 4)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (4, 5, 5)),
    "reflect": (lambda: nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), (2, 4, 4)),
    "circular": (lambda: nn.Conv1d(2, 4, 3, padding=1, padding_mode="circular"), (2, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 4, 3, 2, 1, output_padding=1), (2, 3, 3)),
    "transposed_groups": (lambda: nn.ConvTranspose1d(4, 6, 2, stride=2, groups=2), (4, 5)),
    "tokens": (lambda: nn.Linear(3, 4), (5, 3)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_layers_variance_at_each_position(name):
    build, shape = CONVOLUTIONS[name]
    model, x = bnn.bayesianize(build(), init_std=0.1), torch.randn(2, *shape)
    actual, expected = by_moments(model, x), by_draws(model, x, 2000)
    assert_close(actual.var(0, correction=0), expected.var(0), rtol=5 * (2 / 2000) ** 0.5, atol=0)
    assert ((actual.mean(0) - expected.mean(0)).abs() <= 5 * expected.std(0) / 2000**0.5).all()


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_global_pooling_keeps_the_noise_that_positions_share(name):
    """It is exact where each tap of a kernel sees the same mean."""
    build, shape = CONVOLUTIONS[name]
    layer, is_tokens = build(), name == "tokens"
    x = torch.randn(2, *([1, shape[1]] if is_tokens else [shape[0], *[1] * len(shape[1:])]))
    x = x.expand(2, *shape).clone()
    model = Around(layer, lambda y: y.mean(1) if is_tokens else y.flatten(2).mean(-1), x)
    assert_as_draws(model, x)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_layer_passes_on_earlier_noise(name):
    build, shape = CONVOLUTIONS[name]
    if name == "tokens":
        first, x = nn.Linear(2, 3), torch.rand(2, 5, 2)
    else:
        first = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 2](1, shape[0], 1)
        x = 2 + torch.rand(2, 1, *shape[1:]) / 10
    pool = (lambda y: y.mean(1)) if name == "tokens" else (lambda y: y.flatten(2).mean(2))
    model = Around(first, nn.Sequential(build(), Lambda(pool)), x)
    assert_as_draws(model, x)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Excite(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(12, 12)

    def forward(self, x):
        return x * self.gate(x.mean((2, 3))).sigmoid()[:, :, None, None]


def pooled(*layers):
    layers = [each if isinstance(each, nn.Module) else Lambda(each) for each in layers]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


IMAGES = {
    "flatten": lambda: nn.ReLU(),
    "average": lambda: nn.AvgPool2d(2),
    "adaptive": lambda: nn.AdaptiveAvgPool2d((2, 3)),
    "max": lambda: pooled(nn.ReLU(), nn.MaxPool2d(2)),
    "global_max": lambda: nn.AdaptiveMaxPool2d(1),
    "wide": lambda: pooled(nn.ReLU(), bnn.BayesianConv2d(12, 12, 3, padding=1, init_std=0.03)),
    "group_norm": lambda: pooled(nn.GroupNorm(2, 12), nn.SiLU()),
    "layer_norm": lambda: pooled(nn.LayerNorm([12, 6, 6])),
    "channels_last": lambda: pooled(
        lambda x: x.permute(0, 2, 3, 1),
        nn.LayerNorm(12),
        nn.Linear(12, 5),
        lambda x: x.movedim(3, 1),
    ),
    "excite": lambda: pooled(Excite()),
    "dense_block": lambda: pooled(lambda x: torch.cat([x, x.relu()], 1)),
    "channel_split": lambda: pooled(lambda x: x[:, :6] + x[:, 6:]),
    "crop_and_pad": lambda: pooled(lambda x: x[:, :, 1:-1], nn.ZeroPad2d(1)),
    "upsample": lambda: pooled(nn.Upsample(scale_factor=2, mode="bilinear")),
    "pixel_shuffle": lambda: pooled(nn.PixelShuffle(2)),
    "one_position": lambda: Lambda(lambda x: x[:, :, 2, 3]),
}


@pytest.mark.parametrize("name", IMAGES)
def test_operations_on_images(name):
    x = torch.rand(4, 2, 8, 8) - 0.25
    model = Around(nn.Conv2d(2, 12, 3), IMAGES[name](), x, std=0.03, outputs=8)
    assert_about_as_draws(model, x)


def test_instance_norm_gives_each_positions_variance():
    x = torch.randn(2, 4, 10, 10)
    model = Around(nn.Conv2d(4, 3, 3), nn.InstanceNorm2d(3, affine=True), x, 0.02, outputs=0)
    assert_about_as_draws(model, x, factor=1.2)


class MaskedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(6, 4), nn.Linear(4, 3)

    def forward(self, words):
        mask = (words != 0).unsqueeze(-1)
        return (self.mix(self.words(words)) * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize(
    "build",
    [
        MaskedMean,
        lambda: nn.EmbeddingBag(6, 3, padding_idx=0),
        lambda: nn.EmbeddingBag(6, 3, mode="sum"),
        lambda: nn.Sequential(nn.Embedding(6, 3, padding_idx=0), Lambda(lambda x: x.mean(1))),
    ],
)
def test_pooled_embeddings_are_exact_with_padding_and_repeats(build):
    words = torch.tensor([[1, 2, 3, 4, 5], [2, 2, 2, 2, 1], [3, 0, 0, 0, 0]])
    assert_as_draws(bnn.bayesianize(build(), init_std=0.1), words)


def test_embeddings_side_by_side_are_exact():
    words = torch.tensor([[1, 2, 3], [5, 4, 0]])
    assert_as_draws(Around(nn.Embedding(6, 3), nn.Identity(), words), words)


def test_the_largest_of_independent_tokens():
    words = torch.arange(24).view(3, 8)
    table = nn.Embedding.from_pretrained(torch.randn(24, 4) / 20, freeze=False)
    model = Around(table, lambda x: x.max(1)[0], words, std=0.1)
    assert_about_as_draws(model, words)


class OwnWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(3))
        self.scale, self.norm = nn.Parameter(torch.tensor(1.0)), nn.LayerNorm(4)

    def forward(self, x):
        return self.scale * (self.norm(x) @ (self.weight * MASK.view(4, 3)) + self.shift)


def test_posteriors_outside_torchs_layers():
    model = bnn.bayesianize(OwnWeights(), init_std=0.1, include=["*", nn.LayerNorm])
    assert len(list(bnn.named_posteriors(model))) == 5
    assert_as_draws(model, torch.randn(3, 4))
