"""Inputs whose first dimension is not the batch give the numbers of one whole pass."""

import copy
import math

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from bayesnn.predicting.cutting import can_cut, can_shuffle
from bayesnn.sampling.calls import call_model
from tests.helpers import mlp

ROWS = 100
QUIET = {"progress": False, "device": "cpu", "seed": 0}


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.dense, self.rnn, self.function = nn.Linear(4, 3), nn.GRU(4, 3), function

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Graph:
    """Holds its tensors as PyTorch Geometric's graphs do."""

    def __init__(self, x, adjacency, y):
        self.x, self.adjacency, self.y = x, adjacency, y

    def keys(self):
        return list(vars(self))

    def to(self, device):
        return Graph(*(tensor.to(device) for tensor in vars(self).values()))


def spread(net, x, adjacency):
    return adjacency @ net.dense(x)


def along_edges(net, x, edges):
    return net.dense(x.index_add(0, edges[0], x[edges[1]]))


def features():
    return torch.randn(ROWS, 4)


def adjacency():
    return (torch.rand(ROWS, ROWS) < 0.05).float()


ORDERED = {
    "dense graph": (spread, lambda: (features(), adjacency())),
    "sparse graph": (spread, lambda: (features(), adjacency().to_sparse())),
    "edge list": (along_edges, lambda: (features(), torch.randint(ROWS, (2, 30)))),
    "neighbours": (
        lambda net, x, other: net.dense(x + x[other]),
        lambda: (features(), torch.arange(ROWS).roll(1)),
    ),
    "graph object": (
        lambda net, graph: spread(net, graph.x, graph.adjacency),
        lambda: (Graph(features(), adjacency(), torch.ones(1)),),
    ),
    "time first": (lambda net, x: net.rnn(x)[0], lambda: (features(),)),
    "position": (
        lambda net, x: net.dense(x + torch.arange(len(x))[:, None]),
        lambda: (features(),),
    ),
    "packed": (
        lambda net, packed: net.rnn(packed)[1][0],
        lambda: (pack_sequence([torch.randn(1, 4) for _ in range(ROWS)]),),
    ),
    "list per example": (
        lambda net, x, scales: net.dense(x * torch.tensor(scales)[: len(x), None]),
        lambda: (features(), torch.randn(ROWS).tolist()),
    ),
    "array per example": (
        lambda net, x, scales: net.dense(x * torch.tensor(scales)[: len(x), None]),
        lambda: (features(), torch.randn(ROWS).numpy()),
    ),
}
COUPLED = {
    "centred": (lambda net, x: net.dense(x - x.mean(0)), lambda: (features(),)),
    "faintly centred": (lambda net, x: net.dense(x - 0.01 * x.mean(0)), lambda: (features(),)),
}


def build(case):
    function, make_inputs = (ORDERED | COUPLED)[case]
    return bnn.bayesianize(Net(function), init_std=1e-12), make_inputs()


@pytest.mark.parametrize("case", ORDERED | COUPLED)
def test_prediction_and_evidence_are_those_of_a_whole_pass(case):
    (model, inputs), y = build(case), torch.randint(3, (ROWS,))
    expected = call_model(model, inputs).log_softmax(1).detach()
    assert_close(bnn.predict(model, inputs, num_samples=2, batch_size=16).log_probs, expected)
    assert_close(bnn.Predictor(model, num_samples=2)(*inputs).log_probs, expected)
    likelihood = bnn.CategoricalLikelihood()
    evidence = bnn.estimate_evidence(model, likelihood, (inputs, y), num_samples=2, batch_size=16)
    total = expected[range(ROWS), y].sum().item()
    assert evidence.expected_log_likelihood == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("batch_size", [16, 128])
@pytest.mark.parametrize("case", ORDERED)
def test_training_keeps_such_rows_whole_and_in_order(recwarn, case, batch_size):
    (model, inputs), y = build(case), torch.randint(3, (ROWS,))
    expected = nn.functional.cross_entropy(call_model(model, inputs), y).item()
    trainer = bnn.Trainer(model, epochs=1, lr=1e-9, batch_size=batch_size, **QUIET)
    (record,) = trainer.fit((inputs, y), (inputs, y))
    assert (record["nll"], record["val_nll"]) == pytest.approx((expected, expected), rel=1e-5)
    assert any("one step on all" in str(w.message) for w in recwarn) == (batch_size < ROWS)


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.dense(x),
        lambda net, x: net.dense(nn.functional.dropout(x, training=True)),
        lambda net, x: net.dense(x).squeeze(),
    ],
)
def test_independent_rows_are_cut(function):
    model, sizes, steps = bnn.bayesianize(Net(function)), [], []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    x = torch.randn(97, 4)
    assert bnn.predict(model, x, num_samples=2, batch_size=16).probs.shape == (97, 3)
    assert max(sizes) == 17
    model.register_forward_pre_hook(lambda net, args: steps.append(net.training * len(args[0])))
    bnn.Trainer(model, epochs=1, batch_size=16, **QUIET).fit((x, torch.zeros(97)))
    assert max(steps) == 17


def test_time_is_not_cut_into_batches():
    model, x = mlp(2, 3), torch.randn(600, 5, 2)
    model.register_forward_hook(lambda _, __, output: output[-1])
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x).probs, model(x).softmax(1))


@pytest.mark.parametrize(("dim", "passes"), [(0, [ROWS]), (1, [64, ROWS - 64])])
def test_plain_layers_are_cut_unless_they_mix_rows(dim, passes):
    model, x, sizes = nn.Sequential(mlp(4, 3), nn.LogSoftmax(dim)), features(), []
    with bnn.posterior_mean(model):
        expected = model(x).softmax(1)
        model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
        assert_close(bnn.predict(model, x, num_samples=1, batch_size=64).probs, expected)
    assert sizes[-len(passes) :] == passes
    assert sum(sizes) < 1.5 * ROWS  # The trial takes only a few rows.


def test_large_inputs_run_whole_only_on_request(monkeypatch):
    model, inputs = build("dense graph")
    monkeypatch.setattr("bayesnn.predicting.cutting._MAX_WHOLE_BYTES", 100)
    with pytest.raises(bnn.InputError, match="batch_size=None"):
        bnn.predict(model, inputs, batch_size=16)
    assert len(bnn.predict(model, inputs, batch_size=None).probs) == ROWS


def test_a_loader_of_graphs_is_trained_on_and_predicted():
    model, _ = build("graph object")
    graphs = [Graph(features(), adjacency(), torch.randint(3, (ROWS,))) for _ in range(3)]
    loader = DataLoader(graphs, 1, collate_fn=lambda batch: batch[0])
    expected = torch.cat([model(graph) for graph in graphs]).softmax(1)
    for source in loader, iter(loader):
        assert_close(bnn.predict(model, source, num_samples=2).probs, expected)
    for data, nodes in (loader, 3 * ROWS), (graphs[0], ROWS):
        (record,) = bnn.Trainer(copy.deepcopy(model), epochs=1, **QUIET).fit(data)
        assert record["elbo"] == pytest.approx(-nodes * record["nll"] - record["kl"])


@pytest.mark.parametrize(
    ("function", "collate"),
    [
        (lambda net, x: net.dense(x).transpose(0, 1), None),
        (lambda net, x: net.dense(x), lambda rows: torch.stack([x for (x,) in rows], dim=1)),
        (lambda net, x: net.dense(x).mean((0, 1)), None),
    ],
)
@pytest.mark.parametrize("count", [8, 10])
def test_outputs_that_do_not_join_are_refused(function, collate, count):
    loader = DataLoader(TensorDataset(torch.randn(count, 7, 4)), 4, collate_fn=collate)
    with pytest.raises(bnn.InputError, match="batch_size=None"):
        bnn.predict(bnn.bayesianize(Net(function)), loader)


def test_a_known_noise_stays_with_its_example():
    x, std = torch.randn(200, 1), torch.tensor([0.05, 5.0]).repeat(100)[:, None]
    y = 2 * x + std * torch.randn(200, 1)
    precision = (x**2 / std**2).sum() + 1
    model, likelihood = bnn.BayesianLinear(1, 1, bias=False), bnn.GaussianLikelihood(std, False)
    trainer = bnn.Trainer(model, likelihood, epochs=300, lr=0.05, batch_size=200, **QUIET)
    trainer.fit((x, y))
    slope = ((x * y / std**2).sum() / precision).item()
    assert model.weight_posterior.mean.item() == pytest.approx(slope, abs=3 / math.sqrt(precision))

    model.weight_posterior.log_std.data.fill_(-20)
    expected = torch.distributions.Normal(model(x), std).log_prob(y).sum().item()
    evidence = bnn.estimate_evidence(model, likelihood, (x, y), num_samples=2, batch_size=50)
    assert evidence.expected_log_likelihood == pytest.approx(expected, rel=1e-5)
    with pytest.raises(bnn.InputError, match="noise_std has a value for each example"):
        trainer.fit(TensorDataset(x, y))
    with pytest.raises(bnn.InputError, match="leave val_data out"):
        trainer.fit((x, y), (x, y))


def masked(net, x):
    output = net.dense(x) + net.dense(x).roll(1, 0)
    return output.masked_fill(torch.tensor([False, False, True]), -1e9)


def weekly(net, x):
    return net.dense(x + nn.functional.pad(x, (0, 0, 168, 0))[: len(x)])


@pytest.mark.parametrize("function", [masked, weekly])
def test_neither_a_mask_nor_a_long_lag_hides_that_rows_interact(function):
    model, x = bnn.bayesianize(Net(function)), torch.randn(1100, 4)
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x, num_samples=1).probs, model(x).softmax(1))


def lagged(lag):
    def function(net, x):
        return net.dense(x + nn.functional.pad(x, (0, 0, lag, 0))[: len(x)])

    return bnn.bayesianize(Net(function), init_std=1e-12)


@pytest.mark.parametrize(("rows", "lag"), [(3000, 720), (100_000, 60_000)])
def test_what_fits_in_memory_is_not_cut(rows, lag):
    model, x, y = lagged(lag), torch.randn(rows, 4), torch.randint(3, (rows,))
    expected = model(x).log_softmax(1).detach()
    for inputs in x, TensorDataset(x, y):
        assert_close(bnn.predict(model, inputs, num_samples=1).log_probs, expected)
    evidence = bnn.estimate_evidence(model, bnn.CategoricalLikelihood(), (x, y), num_samples=2)
    total = expected[range(rows), y].sum().item()
    assert evidence.expected_log_likelihood == pytest.approx(total, rel=1e-5)


@pytest.mark.filterwarnings("ignore:the rows of this data")
def test_a_long_lag_is_kept_in_training_and_validation():
    model, x, y = lagged(720), torch.randn(3000, 4), torch.randint(3, (3000,))
    expected = nn.functional.cross_entropy(model(x), y).item()
    (record,) = bnn.Trainer(model, epochs=1, lr=1e-9, **QUIET).fit((x, y), (x, y))
    assert (record["nll"], record["val_nll"]) == pytest.approx((expected, expected), rel=1e-5)


def test_a_wide_step_outside_any_layer_counts_against_the_memory(monkeypatch):
    monkeypatch.setattr("bayesnn.predicting.cutting._MAX_ACTIVATION_BYTES", 2**20)
    model, sizes = bnn.bayesianize(Net(lambda net, x: net.dense(x.repeat(1, 50)[:, :4] + 0))), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    bnn.predict(model, torch.randn(5000, 4), num_samples=1)
    assert max(sizes) == 512


def as_a_cnn(net, x):
    images = nn.functional.conv2d(x.view(len(x), 1, 2, 2), torch.ones(4, 1, 1, 1))
    images = nn.functional.batch_norm(images, torch.zeros(4), torch.ones(4)).relu_()
    return net.dense(nn.functional.max_pool2d(images, 2).flatten(1) + nn.functional.gelu(x))


@pytest.mark.parametrize(
    ("function", "largest_pass"),
    [
        (as_a_cnn, 512),
        (lambda net, x: net.dense(x + x.roll(3000, 0) if len(x) > 3000 else x), 5000),
        (lambda net, x: net.dense(x + x.roll(13 * 200, 0)), 5000),
        (lambda net, x: net.dense(x + torch.arange(len(x))[:, None] // 4000), 5000),
        (lambda net, x: net.dense(x + x.view(1, -1).tanh().view(-1, 4)), 5000),
        (lambda net, x: net.dense(x).softmax(0) * 1e4 - 2, 5000),
    ],
)
def test_only_a_plain_cnn_is_cut_for_speed(monkeypatch, function, largest_pass):
    monkeypatch.setattr("bayesnn.predicting.cutting._MAX_FAST_BYTES", 2**12)
    model, x, sizes = bnn.bayesianize(Net(function), init_std=1e-12), torch.randn(5000, 4), []
    expected = model(x).softmax(1).detach()
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert_close(bnn.predict(model, x, num_samples=1).probs, expected)
    assert max(sizes) == largest_pass


def test_small_inputs_are_spared_the_trial():
    model, sizes = lagged(0), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    bnn.predict(model, torch.randn(1000, 4), num_samples=1)
    assert sizes == [1000]


def test_few_tokens_with_many_logits_are_not_small(monkeypatch):
    monkeypatch.setattr("bayesnn.predicting.cutting._MAX_ACTIVATION_BYTES", 2**20)
    model, sizes = nn.Sequential(nn.Embedding(9, 2), bnn.BayesianLinear(2, 100)), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    bnn.predict(model, torch.randint(9, (1000, 8)), num_samples=1)
    assert max(sizes) <= 512


@pytest.mark.parametrize(("lag", "largest_pass"), [(0, 1000), (720, 20_000)])
def test_what_does_not_fit_is_cut_after_a_long_trial(monkeypatch, lag, largest_pass):
    monkeypatch.setattr("bayesnn.predicting.cutting._MAX_ACTIVATION_BYTES", 1000 * 4 * 4)
    model, x, sizes = lagged(lag), torch.randn(20_000, 4), []
    expected = model(x).softmax(1).detach()
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert_close(bnn.predict(model, x, num_samples=1).probs, expected)
    assert max(sizes) == largest_pass


def test_an_objectives_own_weights_stay_with_their_examples():
    x, y, weights = torch.randn(20, 4), torch.randn(20, 3), torch.rand(20)

    class Weighted(bnn.NLLLoss):
        def nll(self, output, target):
            return (weights * (output - target).square().sum(1)).mean()

    model = nn.Linear(4, 3)
    expected = (weights * (model(x) - y).square().sum(1)).mean().item()
    trainer = bnn.Trainer(model, bnn.GaussianLikelihood(), objective=Weighted, epochs=1, **QUIET)
    assert trainer.fit((x, y))[0]["nll"] == pytest.approx(expected)


def test_the_trial_leaves_no_state_for_the_first_step():
    def remember(net, x):
        seen.append((net.training, net.hidden))
        net.hidden = x.mean()
        return net.dense(x)

    model, seen = bnn.bayesianize(Net(remember)), []
    model.hidden = None
    bnn.Trainer(model, epochs=1, **QUIET).fit((torch.randn(9, 4), torch.randint(3, (9,))))
    assert [hidden for is_training, hidden in seen if is_training] == [None]


class GrowingCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.length = bnn.BayesianLinear(4, 3), 2
        self.register_buffer("positions", torch.arange(2.0))
        self.register_buffer("last", torch.zeros(0))

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.positions = x.shape[1], torch.arange(float(x.shape[1]))
        self.last.resize_(len(x)).fill_(1)
        return self.dense(x + self.positions[: x.shape[1], None])


def test_a_cache_and_its_length_go_back_together():
    model, x = GrowingCache(), torch.randn(3, 5, 4)
    with bnn.posterior_mean(model):
        probs = bnn.predict(model, x).probs
        assert (model.length, len(model.positions), len(model.last)) == (2, 2, 0)
        assert_close(model(x).softmax(-1), probs)


class PaddedText(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 2)
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, tokens):
        hidden = self.encoder(self.embedding(tokens), src_key_padding_mask=tokens == 0)
        return self.head(hidden[:, 0])


def test_a_transformer_that_nests_its_padded_batch_is_shuffled_and_cut():
    tokens = torch.randint(1, 9, (ROWS, 5)) * (torch.arange(5) <= torch.randint(5, (ROWS, 1)))
    assert can_shuffle(PaddedText(), tokens, 16)
    assert can_cut(PaddedText(), tokens, 16)


def test_a_frame_of_numbers_and_booleans_is_read_as_floats():
    frame = pd.get_dummies(pd.DataFrame({"rooms": [2, 3], "town": ["a", "b"]}))
    model, x = mlp(3, 2), torch.tensor([[2.0, 1, 0], [3, 0, 1]])
    assert_close(bnn.predict(model, frame, seed=0), bnn.predict(model, x, seed=0))
