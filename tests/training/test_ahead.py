"""The step's shortcuts give the run of the plain formulas, and stay off where they would not."""

import copy
import functools
import importlib

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bayesnn as bnn
from bayesnn import _torch, kernels
from bayesnn.kernels import native, reference
from bayesnn.training.ahead import DrawsAhead
from bayesnn.training.options import TrainerOptions
from bayesnn.training.step import Step
from tests.helpers import mlp

pytestmark = pytest.mark.skipif(not native.available, reason="the C kernel is not in use")
linear = importlib.import_module("bayesnn.kernels.linear")

WIDTH, STEPS, CPU = 47, 5, torch.device("cpu")  # A layer is over two blocks, with a ragged end.
OPTIONS = {"progress": False, "device": "cpu", "batch_size": 8, "epochs": 3, "seed": 0}


class Net(nn.Module):
    """Two layers, of which `body(net, x)` decides the use."""

    def __init__(self, body=lambda net, x: net.a(x), **options):
        super().__init__()
        self.a, self.b = (bnn.BayesianLinear(WIDTH, WIDTH, init_std=0.1, **options) for _ in "ab")
        self.body, self.calls = body, 0

    @property
    def q(self):
        return self.a.weight_posterior

    def forward(self, x):
        self.calls += 1
        return self.b(self.body(self, x).tanh())


def data(rows=8):
    return torch.randn(rows, WIDTH), torch.randint(WIDTH, (rows,))


def step_of(model, factory=None, **options):
    objective = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 1000)
    return Step(objective, TrainerOptions(**options), CPU, factory)


def by_formula(mean, log_std, noise=None):
    noise = kernels.standard_normal(log_std) if noise is None else kernels.noise_values(noise)
    return reference.draw(mean, log_std, noise.clone())  # It may come from inference mode.


def assert_as_plain(job):
    """`job()` gives the same with the shortcuts as with autograd on the draw's formula."""
    torch.manual_seed(1)
    actual = job(), torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DrawsAhead, "if_safe", lambda *_: None)
        patch.setattr(kernels, "draw", by_formula)
        torch.manual_seed(1)
        assert_close(actual, (job(), torch.get_rng_state()), rtol=2e-4, atol=2e-6)


def run(build, between=lambda step, index: None, batch=data, **options):
    """Each step's loss, the weights, and the optimiser's averages, which hold the gradients."""
    model, batches = build(), [batch() for _ in range(STEPS)]
    step, terms = step_of(model, **options), []
    for group in step.optimizer.param_groups:
        group["eps"] = 1e-4  # Adam would magnify the rounding of a gradient near zero.
    for index, (x, y) in enumerate(batches):
        terms.append(step(x, y).nan_to_num())
        between(step, index)
    return terms, model.state_dict(), step.optimizer.state_dict()["state"]


@pytest.fixture
def draws(monkeypatch):
    """A list that grows with each draw that is made outside the update."""
    calls, draw = [], native.draw
    monkeypatch.setattr(native, "draw", lambda *a, **k: calls.append(1) or draw(*a, **k))
    return calls


@pytest.mark.parametrize("optimizer", ["adam", "natural"])
def test_only_the_first_step_draws_and_none_stores_the_gradient(optimizer, draws):
    def check(step, index):
        assert step.objective.model.q.log_std.grad is None

    run(Net, check, optimizer=optimizer)
    assert len(draws) == 2
    assert_as_plain(lambda: run(Net, optimizer=optimizer))


def test_a_converted_cnn_with_centred_priors_and_two_groups_takes_the_shortcuts(draws):
    def build():
        layers = nn.Conv1d(WIDTH, 16, 3, padding=1), nn.BatchNorm1d(16), nn.Dropout(), nn.Flatten()
        plain = nn.Sequential(nn.Unflatten(1, (WIDTH, 1)), *layers, nn.Linear(16, 200))
        plain[1].bias = None
        return bnn.bayesianize(plain, prior=bnn.CenteredPrior(0.1), init_std=0.02)

    run(build, weight_decay=0.1)
    assert len(draws) == 2
    assert_as_plain(lambda: run(build, weight_decay=0.1))


def tied():
    net = Net()
    net.b.weight_posterior = net.q
    return net


def sharing(name):
    net = Net()
    if name == "memory":
        net.b.weight_posterior.mean.data = net.q.mean.data
    else:
        setattr(net.b.weight_posterior, name, getattr(net.q, name))
    return net


def frozen(part):
    net = Net()
    part(net).requires_grad_(False)
    return net


def checkpointed(body, use_reentrant):
    def outer(net, x):
        x = x.clone().requires_grad_()
        return checkpoint(functools.partial(body, net), x, use_reentrant=use_reentrant)

    return Net(outer)


def twice(net, x):
    return net.a(net.a(x).tanh())


def reads_kl(net, x):
    return net.a(x) * bnn.kl_divergence(net).item() / 1e4


def writes_between_uses(net, x):
    hidden = net.a(x)
    if net.calls != 2:
        net.q.mean.data.mul_(0.9)
    return net.a(hidden)


def writes_after_use(net, x):
    hidden = net.a(x)
    if net.calls == 3:
        net.q.mean.data.mul_(0.5)
    return hidden


def writes_into_its_draw(net, x):
    weight = net.q.rsample()
    weight.data.clamp_(-0.1, 0.1)
    return net.a(F.linear(x, weight))


def keeps_its_draw(net, x):
    before, net.kept = getattr(net, "kept", 0), net.q.rsample().detach()
    return net.a(x) + x @ (net.kept - before)


def differentiates(by):
    def body(net, x):
        hidden = net.a(x.requires_grad_()).tanh()
        (slope,) = torch.autograd.grad(hidden.sum(), by(net, x), create_graph=True)
        return hidden + slope.mean(0)

    return Net(body)


def runs_its_own_backward(net, x):
    net.a(x).square().sum().backward()
    size = net.q.log_std.grad.norm()
    net.zero_grad()
    return net.a(x) * size / 100


def peeks(mode):
    def body(net, x):
        with mode():
            scale = net.a.weight.std().item()
        return net.a(x) / scale

    return Net(body)


def swaps_its_mean(net, x):
    return torch.func.functional_call(net.a, {"weight_posterior.mean": 2 * net.q.mean}, x)


MODELS = {
    "tied": tied,
    "one mean": lambda: sharing("mean"),
    "one log std": lambda: sharing("log_std"),
    "one memory": lambda: sharing("memory"),
    "used twice": lambda: Net(twice),
    "unused": lambda: Net(lambda net, x: x),
    "used at times": lambda: Net(lambda net, x: net.a(x) if net.calls % 3 else x),
    "transposed": lambda: Net(lambda net, x: x @ net.a.weight.T.T.T.contiguous()),
    "no slope": lambda: Net(lambda net, x: x @ net.a.weight.sgn()),
    "checkpoint": lambda: checkpointed(twice, False),
    "reentrant checkpoint": lambda: checkpointed(twice, True),
    "checkpoint that reads the KL": lambda: checkpointed(reads_kl, False),
    "frozen layer": lambda: frozen(lambda net: net.a),
    "frozen mean": lambda: frozen(lambda net: net.q.mean),
    "frozen std": lambda: frozen(lambda net: net.q.log_std),
    "reads its std": lambda: Net(lambda net, x: net.a(x) + x @ net.q.std),
    "reads its mean": lambda: Net(lambda net, x: net.a(x) + x @ net.q.mean),
    "reads the KL": lambda: Net(reads_kl),
    "writes before use": lambda: Net(lambda net, x: (net.q.mean.data[0].zero_(), net.a(x))[1]),
    "writes between uses": lambda: Net(writes_between_uses),
    "writes after use": lambda: Net(writes_after_use),
    "writes into its draw": lambda: Net(writes_into_its_draw),
    "keeps its draw": lambda: Net(keeps_its_draw),
    "slope by inputs": lambda: differentiates(lambda net, x: x),
    "slope by log std": lambda: differentiates(lambda net, x: net.q.log_std),
    "its own backward": lambda: Net(runs_its_own_backward),
    "no_grad": lambda: peeks(torch.no_grad),
    "inference mode": lambda: peeks(torch.inference_mode),
    "vmap": lambda: Net(lambda net, x: net.a(torch.vmap(net.a)(x))),
    "functional_call": lambda: Net(swaps_its_mean),
    "dropout": lambda: Net(lambda net, x: F.dropout(net.a(x))),
    "learned prior": lambda: Net(prior=bnn.LearnedPrior()),
    "a prior std per weight": lambda: Net(prior=bnn.GaussianPrior(0, torch.rand(WIDTH) + 0.1)),
    "local": lambda: Net(estimator="local"),
    "flipout": lambda: Net(estimator="flipout"),
    "float64": lambda: Net(lambda net, x: net.a(x.double())).double(),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_use_of_the_weights_gives_the_plain_run(name):
    assert_as_plain(lambda: run(MODELS[name]))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(WIDTH, 48), nn.LSTM(48, 48)
        self.attention = nn.MultiheadAttention(48, 2)
        self.up, self.down = nn.ConvTranspose2d(48, 48, 2, groups=2), nn.Conv2d(48, 48, 2, groups=4)

    def forward(self, x):
        states = self.lstm(self.embedding(x.topk(3).indices.T))[0]
        last = self.attention(states, states, states)[0][-1]
        return self.down(self.up(last[..., None, None])).flatten(1)


def test_each_kind_of_layer_gives_the_plain_run():
    assert_as_plain(lambda: run(lambda: bnn.bayesianize(Recurrent(), init_std=0.05)))


def clip_in_hook(optimizer, *_):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)


CHANGES = {
    "writes a mean": lambda step, q: q.mean.data[3, 3].add_(1),
    "writes a std": lambda step, q: q.log_std.detach().add_(1),
    "replaces the data": lambda step, q: setattr(q.mean, "data", q.mean.data * 2),
    "changes the layout": lambda step, q: setattr(q.mean, "data", q.mean.data.T),
    "flattens": lambda step, q: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(step.parameters).detach() * 0.9, step.parameters
    ),
    "freezes": lambda step, q: q.log_std.requires_grad_(not q.log_std.requires_grad),
    "hooks a gradient": lambda step, q: q.log_std.register_hook(torch.neg),
    "hooks the optimiser": lambda step, q: step.optimizer.register_step_pre_hook(clip_in_hook),
    "uses the generator": lambda step, q: torch.rand(1),
    "predicts": lambda step, q: bnn.predict(step.objective.model, data()[0], num_samples=2),
    "fails": lambda step, q: step(torch.full((8, WIDTH), torch.nan), data()[1]),
    "ends an epoch": lambda step, q: step(*data(), ends_epoch=True),
}


@pytest.mark.parametrize("when", [[1], range(STEPS)], ids=["once", "always"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_gives_the_plain_run(name, when):
    def between(step, index):
        if index in when:
            CHANGES[name](step, step.objective.model.q)

    assert_as_plain(lambda: run(Net, between))


def test_a_draw_made_ahead_has_the_bits_of_one_made_in_the_step_at_any_thread_count():
    results, build = [], functools.partial(mlp, WIDTH, 801, WIDTH)
    for threads, between in (1, lambda *_: None), (2, lambda *_: None), (1, drop_draws):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        results.append(run(build, between, functools.partial(data, 1)))
    torch.set_num_threads(1)
    assert_close(results[2], results[0], rtol=0, atol=0)
    assert_close(results[1], results[0])


def drop_draws(step, index):
    for parameter in step.parameters:
        parameter.data.mul_(1)


def test_the_last_step_of_an_epoch_leaves_every_gradient():
    def job():
        step = step_of(Net())
        for ends_epoch in False, False, True:
            step(*data(), ends_epoch=ends_epoch)
        return [parameter.grad for parameter in step.parameters]

    assert_as_plain(job)


@pytest.mark.parametrize(
    "options",
    [
        {"train_samples": 2},
        {"accumulate": 2},
        {"max_grad_norm": 1},
        {"optimizer": "natural", "max_grad_norm": 1},
        {"factory": lambda parameters: torch.optim.SGD(parameters)},
    ],
)
def test_the_shortcuts_are_off_where_more_than_the_update_needs_the_gradients(options):
    step = step_of(model := Net(), **options)
    step(*data())
    assert model.q.log_std.grad.any()


def test_they_are_off_when_compiled_or_distributed_or_without_the_kernel(monkeypatch):
    step = step_of(Net())
    choose = functools.partial(DrawsAhead.if_safe, step.objective, step.optimizer)
    assert choose(TrainerOptions())
    assert not choose(TrainerOptions(compile=True))
    for patch in ("training.ahead.world_size", lambda: 2), ("kernels.native.available", False):
        with monkeypatch.context() as context:
            context.setattr(f"bayesnn.{patch[0]}", patch[1])
            assert not choose(TrainerOptions())


class Shrinking(torch.optim.lr_scheduler.StepLR):
    def step(self):
        super().step()
        if self.last_epoch % 2:
            self.optimizer.param_groups[0]["params"][0].data.mul_(0.9)


@pytest.mark.parametrize("augment", [None, lambda x: x + torch.randn_like(x)])
def test_a_fit_with_validation_a_callback_and_a_scheduler_gives_the_plain_run(augment):
    def job():
        model = Net()
        history = bnn.Trainer(
            model,
            augment=augment,
            callback=lambda _: model.q.log_std.data.add_(model.q.log_std.grad.norm()),
            scheduler=lambda optimizer: Shrinking(optimizer, 100),
            optimizer=lambda _: bnn.ELBOAdam(model, 32, eps=1e-4),
            **OPTIONS,
        ).fit(data(32), data())
        return [record | {"seconds": 0} for record in history], model.state_dict()

    assert_as_plain(job)


def test_fit_draws_only_in_the_first_and_the_last_step_of_an_epoch(draws, monkeypatch):
    counts, call = [], Step.__call__

    def counted(*args, **kwargs):
        draws.clear()
        terms = call(*args, **kwargs)
        counts.append(len(draws))
        return terms

    monkeypatch.setattr(Step, "__call__", counted)
    plain = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))
    bnn.fit(plain, data(40), val_data=data(), beta=0.1, **OPTIONS)  # With no second try.
    assert counts == [2, 0, 0, 0, 2] * 3


def test_resuming_gives_the_same_bits(tmp_path):
    def stop(record):
        raise KeyboardInterrupt

    whole, examples = mlp(WIDTH, WIDTH, WIDTH), data(32)
    stopped, resumed = copy.deepcopy(whole), copy.deepcopy(whole)
    bnn.Trainer(whole, **OPTIONS).fit(examples)
    with pytest.raises(KeyboardInterrupt):
        bnn.Trainer(stopped, out=tmp_path, callback=stop, **OPTIONS).fit(examples)
    bnn.Trainer(resumed, out=tmp_path, **OPTIONS).fit(examples, resume=True)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize(
    "name", ["used twice", "checkpoint", "slope by inputs", "writes into its draw", "vmap"]
)
def test_onednns_products_give_the_plain_run(name, monkeypatch):
    calls, product = [], _torch.onednn_linear
    monkeypatch.setattr(_torch, "onednn_linear", lambda *a: calls.append(1) or product(*a))
    monkeypatch.setattr(linear, "_PREFERS_ONEDNN", True)
    monkeypatch.setattr(linear, "_ONEDNN_MIN_WIDTH", WIDTH)
    assert_as_plain(lambda: run(MODELS[name], batch=functools.partial(data, 32)))
    assert calls
