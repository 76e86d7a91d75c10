"""A prediction starts each draw from the model as it was found, and leaves it so."""

import collections
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.body, self.head, self.update = nn.Linear(3, 64), nn.Linear(64, 3), update
        self.register_buffer("buffer", torch.zeros(3))
        self.register_buffer("cache", None)
        self.tensor, self.hidden, self.count, self.seen = torch.zeros(3), None, 0, []
        self.queue, self.pair = collections.deque(maxlen=2), (torch.zeros(3), torch.zeros(3))
        self.lengths, self.masks, self.notes = set(), {}, SimpleNamespace(has_mask=False)

    def forward(self, x):
        return self.update(self, self.head(self.body(x)))


def in_buffer(net, h):
    return h + net.buffer.add_(h.mean(0))


def in_tensor(net, h):
    return h + net.tensor.add_(h.mean(0))


def as_output(net, h):
    return net.tensor.add_(h.mean(0)).expand_as(h)


def in_attribute(net, h):
    net.hidden = h if net.hidden is None else h + net.hidden
    return net.hidden


def in_empty_buffer(net, h):
    net.cache = h if net.cache is None else h + net.cache
    return net.cache


def in_new_attribute(net, h):
    net.new = h + getattr(net, "new", 0)
    return net.new


def in_number(net, h):
    net.count += 1
    return h * net.count


def in_list(net, h):
    net.seen.append(h)
    return sum(net.seen)


def in_queue(net, h):
    net.queue.append(h)
    return sum(net.queue)


def in_pair(net, h):
    return h + net.pair[0].add_(h.mean(0))


def through_data(net, h):
    net.buffer.data.add_(torch.arange(3))
    return h + net.buffer


def in_indexed_cache(net, h):
    if len(h) not in net.lengths:
        net.lengths.add(len(h))
        net.masks[len(h)] = torch.ones(len(h), 1)
    if not net.notes.has_mask:
        net.notes.has_mask, net.hidden = True, torch.ones(3)
    return h * net.masks[len(h)] * net.hidden


UPDATES = [
    *(in_queue, in_pair, through_data, in_indexed_cache),
    *(in_buffer, in_tensor, as_output, in_attribute),
    *(in_empty_buffer, in_new_attribute, in_number, in_list),
]


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("include", [None, "head"], ids=["looped", "vectorised"])
def test_no_state_carries_over(update, include):
    plain, x, y = Stateful(update), torch.randn(5, 3), torch.randint(3, (5,))
    model = bnn.bayesianize(plain, include=include, init_std=1e-9)
    expected = copy.deepcopy(plain)(x).log_softmax(1).detach()
    predictor = bnn.Predictor(model, num_samples=3)
    for _ in range(2):
        assert_close(bnn.predict(model, x, num_samples=3).log_probs, expected)
        assert_close(predictor(x).log_probs, expected)
    evidence = bnn.estimate_evidence(model, bnn.CategoricalLikelihood(), (x, y), num_samples=2)
    assert evidence.expected_log_likelihood == pytest.approx(
        expected[range(5), y].sum().item(), rel=1e-5
    )
    assert not hasattr(model, "new")
    assert_close(bnn.to_deterministic(model)(x).log_softmax(1), expected)


def test_a_predictor_repeats_the_models_own_noise():
    model = bnn.bayesianize(Stateful(lambda _, h: nn.functional.dropout(h)), init_std=0.1)
    predictor, x = bnn.Predictor(model, num_samples=4), torch.randn(5, 3)
    before = torch.get_rng_state()
    first, second, third = (predictor(x) for _ in range(3))
    assert_close((first, first), (second, third), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_backbone_keeps_its_statistics():
    backbone, x = torch.jit.script(nn.BatchNorm1d(3)), torch.randn(5, 3)
    model = nn.Sequential(backbone, bnn.BayesianLinear(3, 2, init_std=1e-9))
    assert_close(bnn.predict(model, x).probs, model.eval()(x).softmax(1))


def test_a_layer_that_the_first_call_builds_is_kept():
    def build(net, h):
        if not net.count:
            net.count, net.built = 1, nn.Linear(3, 3)
        return net.built(h)

    model, x = bnn.bayesianize(Stateful(build), init_std=1e-9), torch.randn(5, 3)
    assert_close(bnn.predict(model, x).probs, model(x).softmax(1))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_buffer_in_a_read_only_file_is_not_written(tmp_path):
    np.save(tmp_path / "table.npy", np.ones(4, "float32"))
    model = bnn.BayesianLinear(4, 3)
    model.register_buffer("table", torch.from_numpy(np.load(tmp_path / "table.npy", "r")))
    assert bnn.predict(model, torch.randn(20, 4), batch_size=8).probs.shape == (20, 3)


def test_a_predictor_forgets_a_peak_that_its_first_call_did_not_reach():
    class Scaled(nn.Sequential):
        def forward(self, x):
            self.peak.data.copy_(torch.maximum(self.peak, x.abs().max()))
            return super().forward(x / self.peak)

    model, x = Scaled(bnn.BayesianLinear(4, 3)), torch.randn(5, 4)
    model.register_buffer("peak", torch.tensor(10.0))
    predictor = bnn.Predictor(model)
    first, _, again = (predictor(rows).probs for rows in (x, 100 * x, x))
    assert torch.equal(first, again)
