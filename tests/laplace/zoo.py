"""Small models, written as people write them. Each gives three logits for an example."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

ZOO = {}


class Net(nn.Module):
    """The layers that any of the functions below may use. Those left unused get no posterior."""

    def __init__(self, function, **others):
        super().__init__()
        self.function, self.drop = function, nn.Dropout(0.1)
        self.a, self.b, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.score = nn.Linear(4, 1)
        for name, make in others.items():
            setattr(self, name, make())

    def forward(self, x):
        return self.function(self, x)


def model(*shape, **others):
    """Add a function to the zoo, with an example's shape and a maker of each further part."""

    def add(function):
        ZOO[function.__name__] = lambda: (Net(function, **others).eval(), shape)
        return function

    return add


def padding_of(x):
    """Up to two last steps, by the example's own values."""
    lengths = x.shape[1] - (x[:, 0, :2] > 0).sum(1, keepdim=True)
    return torch.arange(x.shape[1], device=x.device) >= lengths


@model(4)
def residual_in_place(net, x):
    h = net.a(x)
    h += net.b(net.drop(h)).tanh()
    return net.head(h)


@model(4)
def residual_into_an_activation(net, x):
    h = net.drop(net.a(x).tanh())
    h += net.b(net.drop(h))
    return net.head(h)


@model(4)
def writes_to_its_input_and_output(net, x):
    h = net.a(x.mul_(2))
    x.zero_()
    h[:, 0] = 1
    return net.head(F.elu(h, inplace=True)).div_(2)


@model(3, 4)
def reuses_a_buffer(net, x):
    state = x.new_zeros(len(x), 4)
    for step in x.unbind(1):
        state.copy_((net.a(step) + net.b(net.drop(state))).tanh())
    return net.head(state)


@model(3, 4)
def choices_folded_into_the_batch(net, x):
    return net.score(net.a(x.flatten(0, 1)).tanh()).view(-1, 3)


@model(3, 4)
def choices_end_to_end(net, x):
    return torch.cat(net.score(net.a(torch.cat(x.unbind(1))).tanh()).chunk(3), 1)


@model(2, 4)
def siamese(net, x):
    return net.head((net.a(x[:, 0]).tanh() - net.a(x[:, 1]).tanh()).square())


@model(2, 1, 3, 3, conv=lambda: nn.Conv2d(1, 1, 2))
def frames_folded_into_the_batch(net, x):
    return net.head(net.conv(x.flatten(0, 1)).tanh().view(len(x), 2, 4).mean(1))


@model(12, 4)
def time_first_and_as_long_as_the_batch(net, x):
    return net.head(net.a(x.transpose(0, 1)).tanh().cumsum(0).tanh()[-1])


@model(4)
def sorts_its_batch(net, x):
    order = x[:, 0].argsort()
    return net.head(net.a(x[order]).tanh()[order.argsort()] + net.b(x))


@model(3, 4)
def packs_away_its_padding(net, x):
    example, step = (~padding_of(x)).nonzero().unbind(1)
    return net.head(torch.zeros_like(x[:, 0]).index_add(0, example, net.a(x[example, step]).tanh()))


@model(4)
def routes_to_experts(net, x):
    h, is_a = torch.zeros_like(x), x[:, 0] > 0
    h[is_a], h[~is_a] = net.a(x[is_a]), net.b(x[~is_a])
    return net.head(h.tanh())


@model(4, prototypes=lambda: nn.Parameter(torch.randn(3, 4)))
def prototypes_for_all_examples(net, x):
    return net.a(x).tanh() @ net.a(net.prototypes).T


@model(4)
def centres_its_batch(net, x):
    h = net.a(x).tanh()
    return net.head(h - h.mean(0))


@model(4)
def checkpointed(net, x):
    def block(h):
        h = net.drop(net.b(h).tanh())
        h *= 2
        return h

    return net.head(checkpoint(block, net.a(x), use_reentrant=False))


@model(4)
def checkpointed_reentrantly(net, x):
    layers = [net.a, nn.Tanh(), net.b, nn.Tanh()]
    h = checkpoint_sequential(layers, 2, x, use_reentrant=True)
    return checkpoint(net.head, h, use_reentrant=True)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 3, activation="gelu", **options)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=options["batch_first"])


@model(4, 4, encoder=lambda: encoder(batch_first=True))
def transformer_with_padding(net, x):
    return net.head(net.encoder(net.a(x), src_key_padding_mask=padding_of(x))[:, 0])


@model(4, 4, encoder=lambda: encoder(batch_first=False))
def transformer_with_time_first(net, x):
    return net.head(net.encoder(x.transpose(0, 1), src_key_padding_mask=padding_of(x))[0])


@model(3, 4, rnn=lambda: nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True))
def lstm(net, x):
    return net.head(net.rnn(net.a(x))[0][:, -1])


@model(3, 4, rnn=lambda: nn.GRU(4, 4))
def gru_on_packed_sequences(net, x):
    lengths = (~padding_of(x)).sum(1).cpu()
    packed = pack_padded_sequence(net.a(x), lengths, batch_first=True, enforce_sorted=False)
    return net.head(net.rnn(packed)[1][0])


@model(4, 2, up=lambda: nn.ConvTranspose1d(4, 1, 1, stride=2))
def upsamples_to_a_given_size(net, x):
    return net.head(net.up(x, output_size=[4]).tanh()[:, 0])


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x - F.silu(x))


@model(4)
def own_function_without_a_jvp(net, x):
    return net.head(Swish.apply(net.a(x.mul_(2))))


@model(4)
def tiny_outputs_far_from_zero(net, x):
    return 1e-5 * net.head(net.a(x).tanh()) + 10


@model(4)
def gates_by_a_comparison(net, x):
    logits = net.head(x)
    return logits * (logits > 0)
