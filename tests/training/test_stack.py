"""Several networks that train as one: a `Mixture`'s components, and a `Stack` with weights."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.training import stack
from bayesnn.training.stack import Stack, can_batch
from tests.helpers import LinearRegression, blobs, mlp
from tests.training import saved_mixtures
from tests.training.saved_mixtures import stop_after_two

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
QUIET = {"progress": False, "device": "cpu", "seed": 0}
WAYS = {"batched": stack.MAX_BATCHED_WEIGHTS, "in turn": 0}
# With next to no noise, the order of the random draws does not show.
NO_NOISE = 1e-12


@pytest.fixture(params=WAYS)
def either_way(request, monkeypatch):
    monkeypatch.setattr(stack, "MAX_BATCHED_WEIGHTS", WAYS[request.param])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lr": 0.05}, {"optimizer": "natural", "lr": 0.3}], ids=str)
def test_each_component_reaches_the_closed_form_optimum(either_way, options):
    task, build = LinearRegression(), bnn.BayesianLinear
    mixture = bnn.Mixture(build(3, 1, bias=False, estimator="local") for _ in range(3)).double()
    trainer = bnn.Trainer(mixture, task.likelihood, epochs=1500, **options, **QUIET)
    history = trainer.fit((task.x, task.y))
    mean, std = task.mean_field()
    for layer in mixture:
        assert ((layer.weight_posterior.mean[0] - mean).abs() < 0.3 * std).all()
        assert_close(layer.weight_posterior.std[0], std, rtol=0.15, atol=0)
    assert history[-1]["kl"] == pytest.approx(bnn.kl_divergence(mixture).item(), rel=1e-3)


@pytest.mark.parametrize(
    ("conversion", "training"),
    [
        ({}, {}),
        ({"prior": bnn.LearnedPrior()}, {}),
        ({"include": "3"}, {"weight_decay": 5}),
        ({}, {"max_grad_norm": 0.8}),
    ],
    ids=["fixed prior", "learned prior", "weight decay", "clipping"],
)
def test_components_take_the_steps_that_they_would_alone(either_way, conversion, training):
    def component(scale):
        plain = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 3)).double()
        plain[3].weight.data *= scale
        return bnn.bayesianize(plain, init_std=NO_NOISE, **conversion)

    (x, y), mixture = blobs(), bnn.Mixture(map(component, (0.3, 1, 3)))
    options = {"epochs": 3, "batch_size": 16, "kl_warmup": 2, "lr": 0.01, **training, **QUIET}
    data, alone = (x.double().view(-1, 2, 2), y), copy.deepcopy(mixture)
    assert can_batch(mixture.components) == ("include" not in conversion)
    last = bnn.Trainer(mixture, **options).fit(data)[-1]
    records = [bnn.Trainer(component, **options).fit(data)[-1] for component in alone]
    assert_close(mixture.state_dict(), alone.state_dict(), rtol=0, atol=1e-4)
    for key in "loss", "nll", "kl", "elbo":
        assert last[key] == pytest.approx(sum(record[key] for record in records) / 3, rel=1e-4)
    storages = {parameter.untyped_storage().data_ptr() for parameter in mixture.parameters()}
    assert len(storages) == len(list(mixture.parameters()))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", ["flipout", "softmax", "embedding", "attention"])
def test_components_that_need_vmap_take_the_steps_that_they_would_alone(kind):
    def component():
        first = {
            "flipout": [nn.Linear(4, 4)],
            "softmax": [nn.Linear(4, 4), nn.Softmax(1)],
            "embedding": [nn.Embedding(5, 1)],
            "attention": [nn.TransformerEncoderLayer(4, 1, 3, dropout=0, bias=False)],
        }[kind]
        plain = nn.Sequential(*first, nn.Flatten(), nn.Linear(4, 3)).double()
        estimator = "flipout" if kind == "flipout" else "weight"
        return bnn.bayesianize(plain, include=nn.Module, init_std=NO_NOISE, estimator=estimator)

    x = torch.randint(5, (16, 4)) if kind == "embedding" else torch.randn(16, 4).double()
    data, mixture = (x, torch.arange(16) % 3), bnn.Mixture([component(), component()])
    assert can_batch(mixture.components)
    alone, options = copy.deepcopy(mixture), {"epochs": 3, "max_grad_norm": 0.8, **QUIET}
    for model in mixture, *alone:
        bnn.Trainer(model, lr=0.01, **options).fit(data)
    assert_close(mixture.state_dict(), alone.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("min_std", [0, 2])
def test_a_learned_priors_kl_is_exact(either_way, min_std):
    prior = bnn.LearnedPrior(min_std)
    mixture = bnn.Mixture(mlp(4, 3, prior=prior, init_std=0.3) for _ in range(3))
    expected = bnn.kl_divergence(mixture).item()
    (record,) = bnn.Trainer(mixture, epochs=1, **QUIET).fit(blobs())
    assert record["kl"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("source", ["weights", "dropout"])
@pytest.mark.parametrize("start", [nn.Identity(), nn.Softmax(1)], ids=["broadcast", "vmap"])
def test_batched_components_get_their_own_noise(source, start):
    layers = [start, *[nn.Dropout()] * (source == "dropout"), nn.Linear(4, 3)]
    std = 0.1 if source == "weights" else NO_NOISE
    first = bnn.bayesianize(nn.Sequential(*layers), init_std=std)
    mixture = bnn.Mixture([first, copy.deepcopy(first)])
    assert can_batch(mixture.components)
    bnn.Trainer(mixture, epochs=3, **QUIET).fit(blobs())
    assert not torch.equal(*(component[-1].weight_posterior.mean for component in mixture))


@pytest.mark.parametrize("optimizer", ["adam", "natural"])
def test_it_resumes_exactly(either_way, optimizer):
    data, val = blobs(), blobs()
    start = bnn.Mixture(mlp(4, 5, 3, prior=bnn.LearnedPrior()) for _ in range(3))
    options = {"epochs": 4, "batch_size": 16, "patience": 3, "optimizer": optimizer, **QUIET}
    whole, stopped, resumed = (copy.deepcopy(start) for _ in range(3))
    history = bnn.Trainer(whole, **options).fit(data, val)
    with pytest.raises(KeyboardInterrupt):
        bnn.Trainer(stopped, callback=stop_after_two, out="run", **options).fit(data, val)
    again = bnn.Trainer(resumed, out="run", **options).fit(data, val, resume=True)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert [r["val_nll"] for r in again] == [r["val_nll"] for r in history]
    assert history[-1]["val_nll"] < history[0]["val_nll"]


@pytest.mark.parametrize(
    "options",
    [{}, {"max_grad_norm": 0.1}, {"scheduler": lambda o: torch.optim.lr_scheduler.StepLR(o, 3)}],
    ids=["default", "clipping", "scheduler"],
)
def test_a_checkpoint_is_the_same_either_way_and_resumes_in_the_other(options, monkeypatch):
    x = torch.randn(32, 4).double()
    mixture = bnn.Mixture(mlp(4, 5, 1, init_std=NO_NOISE) for _ in range(2))
    start = nn.ModuleList([mixture, bnn.GaussianLikelihood()]).double()

    def fit(way, out, callback=None):
        monkeypatch.setattr(stack, "MAX_BATCHED_WEIGHTS", WAYS[way])
        parts, more = copy.deepcopy(start), {"epochs": 3, "batch_size": 16, "lr": 0.01, **QUIET}
        trainer = bnn.Trainer(*parts, out=out, callback=callback, **options, **more)
        trainer.fit((x, x[:, :1]), resume=True)
        return load_file(f"{out}/checkpoint.safetensors")

    expected = fit("in turn", "whole")
    for first, second in WAYS, reversed(WAYS):
        with pytest.raises(KeyboardInterrupt):
            fit(first, first, stop_after_two)
        tensors = fit(second, first)
        assert tensors.keys() == expected.keys()
        for name in tensors.keys() - {"optimizer_and_scheduler"}:
            assert_close(tensors[name], expected[name], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("case", saved_mixtures.CASES)
def test_a_format_1_checkpoint_resumes_to_where_its_release_took_it(case, either_way):
    shutil.copytree(saved_mixtures.FOLDER / case, "run")
    expected = load_file("run/expected.safetensors")
    assert_close(saved_mixtures.fit(case, "run"), expected, rtol=0, atol=1e-8)


def test_only_networks_of_one_design_run_batched():
    frozen, body = mlp(4, 3).requires_grad_(False), mlp(4, 4)
    others = mlp(4, 5, 3), mlp(4, 3, estimator="local"), mlp(4, 3, prior=bnn.GaussianPrior(1.0))
    assert can_batch([mlp(4, 3), mlp(4, 3)])
    for other in *others, frozen:
        assert not can_batch([mlp(4, 3), other])
    families = torch.distributions.Laplace, torch.distributions.Cauchy
    assert not can_batch([mlp(4, 3, prior=family(0.0, 1.0)) for family in families])
    for shared in body, nn.Linear(4, 4):
        assert not can_batch([nn.Sequential(shared, mlp(4, 3)) for _ in range(2)])
    assert not can_batch([nn.Sequential(layer, layer) for layer in (mlp(4, 4), mlp(4, 4))])


@pytest.mark.parametrize("layer", [nn.RReLU(), nn.Dropout(inplace=True)], ids=str)
def test_layers_that_cannot_run_batched_train_in_turn(layer):
    mixture = bnn.Mixture(nn.Sequential(copy.deepcopy(layer), mlp(4, 3)) for _ in range(2))
    assert not can_batch(mixture.components)
    history = bnn.Trainer(mixture, epochs=20, lr=0.05, **QUIET).fit(blobs())
    assert history[-1]["nll"] < history[0]["nll"]


def test_a_later_components_hooks_run():
    mixture, (x, y) = bnn.Mixture(mlp(4, 3) for _ in range(2)), blobs(300)
    mixture[1].register_forward_hook(lambda module, inputs, output: -output)
    bnn.Trainer(mixture, epochs=30, lr=0.05, **QUIET).fit((x, y))
    assert (mixture[1](x).argmax(1) == y).float().mean() > 0.9

    mixture = bnn.Mixture(mlp(4, 3) for _ in range(2))
    mean = mixture[1][0].weight_posterior.mean
    mean.register_hook(torch.zeros_like)
    before = mean.detach().clone()
    bnn.Trainer(mixture, epochs=2, **QUIET).fit((x, y))
    assert torch.equal(mean, before)


def test_a_callback_can_freeze_a_layer(either_way):
    mixture, frozen = bnn.Mixture(mlp(4, 5, 3) for _ in range(2)), {}

    def freeze(record):
        for component in mixture:
            component[0].requires_grad_(False)
        frozen.setdefault("state", copy.deepcopy(mixture[1][0].state_dict()))

    bnn.Trainer(mixture, epochs=3, callback=freeze, **QUIET).fit(blobs())
    assert_close(mixture[1][0].state_dict(), frozen["state"], rtol=0, atol=0)


def test_components_that_share_a_posterior_train_one_at_a_time():
    body, (x, y) = mlp(4, 5), blobs(300)
    mixture = bnn.Mixture(nn.Sequential(body, mlp(5, 3)) for _ in range(2))
    history = bnn.Trainer(mixture, epochs=40, lr=0.03, **QUIET).fit((x, y))
    assert history[-1]["kl"] == pytest.approx(bnn.kl_divergence(mixture).item(), rel=1e-2)
    assert (bnn.predict(mixture, x).probs.argmax(1) == y).float().mean() > 0.9


# Weights.

COUNT, FOLDS, ROWS = 6, 3, 30
LIKELIHOOD = bnn.GaussianLikelihood(0.5, learn_noise=False)
FOLD = torch.arange(ROWS) % FOLDS
OUT_OF_FOLD = FOLD[:, None] != torch.arange(COUNT) % FOLDS


def networks_and_rows(**options):
    networks = [mlp(4, 5, 1, estimator="weight", **options) for _ in range(COUNT)]
    return networks, torch.randn(ROWS, 4), torch.randn(ROWS, 1)


def trained(networks, x, y, weights, *, may_batch=True, **options):
    """Trained copies, and the last record."""
    networks, options = copy.deepcopy(networks), {"epochs": 3, "batch_size": ROWS} | options
    trainer = bnn.Trainer(Stack(networks, may_batch=may_batch), LIKELIHOOD, **options, **QUIET)
    return networks, trainer.fit(((x, weights), y))[-1]


def test_a_network_learns_nothing_from_a_row_of_weight_zero():
    networks, x, y = networks_and_rows()
    before, _ = trained(networks, x, y, OUT_OF_FOLD)
    after, _ = trained(networks, x, y.where(FOLD[:, None] != 1, 9), OUT_OF_FOLD)
    means = ([network[0].weight_posterior.mean for network in each] for each in (before, after))
    assert list(map(torch.equal, *means)) == [k % FOLDS == 1 for k in range(COUNT)]


def test_validation_gives_each_row_to_a_network_that_held_it_out():
    networks, x, _ = networks_and_rows()
    model = Stack(networks).eval()
    with bnn.posterior_mean(nn.ModuleList([model, *networks])):
        expected = [networks[fold](row) for row, fold in zip(x, FOLD, strict=True)]
        assert_close(model(x, OUT_OF_FOLD), torch.stack(expected))


@pytest.mark.parametrize("may_batch", [True, False])
@pytest.mark.parametrize("kind", ["folds", "counts", "folds and weighted targets"])
def test_each_network_follows_the_elbo_of_its_own_copies_of_the_rows(kind, may_batch):
    """The prior is narrow enough to pull as hard as the data."""
    networks, x, y = networks_and_rows(init_std=1e-7, prior=bnn.GaussianPrior(std=0.1))
    weights = torch.randint(3, (ROWS, COUNT)) if kind == "counts" else OUT_OF_FOLD
    target, copies = y, weights.long()
    if kind == "folds and weighted targets":
        target = bnn.Weighted(y, torch.randint(3, (ROWS,)))
        copies = copies * target.weight[:, None]
    options = {"epochs": 10, "lr": 0.02, "beta": 0.3, "batch_size": 4 * ROWS}
    together, last = trained(networks, x, target, weights, may_batch=may_batch, **options)
    elbos = []
    for alone, joint, repeats in zip(networks, together, copies.T, strict=True):
        rows = x.repeat_interleave(repeats, 0), y.repeat_interleave(repeats, 0)
        elbos.append(bnn.Trainer(alone, LIKELIHOOD, **options, **QUIET).fit(rows)[-1]["elbo"])
        assert_close(joint.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-4)
    assert last["elbo"] == pytest.approx(sum(elbos) / COUNT, rel=1e-4)


def test_a_shared_prior_has_one_variance_for_all_the_networks():
    layers = [bnn.BayesianLinear(4, 1, bias=False, prior=bnn.LearnedPrior()) for _ in range(2)]
    layers[1].weight_posterior.mean.data *= 10
    mean = torch.cat([layer.weight_posterior.mean for layer in layers])
    std = torch.cat([layer.weight_posterior.std for layer in layers])
    normal = torch.distributions.Normal
    prior = normal(0, (mean.square() + std.square()).mean().sqrt())
    expected = torch.distributions.kl_divergence(normal(mean, std), prior).sum()
    assert_close(bnn.kl_divergence(Stack(layers, shared_prior=True)), expected)
    with pytest.raises(bnn.InputError, match="of one design"):
        Stack([mlp(4, 1), mlp(4, 5, 1)], shared_prior=True)
