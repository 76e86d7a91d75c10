"""What holds for both optimisers."""

import copy
import gc
import io
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import LinearRegression, Z, gradients
from tests.optimizers.cases import NUM_DATA, PRIORS, batch, negative_elbo, nll, train, twins

pytestmark = pytest.mark.parametrize("kind", [bnn.ELBOAdam, bnn.NaturalGradient])


def assert_same(model, twin):
    assert_close(dict(model.named_parameters()), dict(twin.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("beta", "dtype", "estimator"),
    [
        (1.0, torch.float32, "weight"),
        pytest.param(1.0, torch.float32, "local", marks=pytest.mark.slow),
        pytest.param(0.3, torch.float64, "weight", marks=pytest.mark.slow),
        pytest.param(0.3, torch.float64, "local", marks=pytest.mark.slow),
    ],
)
def test_it_reaches_the_mean_field_optimum_of_linear_regression(kind, beta, dtype, estimator):
    problem, copies, steps = LinearRegression(), 40, 1500 if kind is bnn.ELBOAdam else 3000
    x, y = problem.x.to(dtype), problem.y.to(dtype)[:, None]
    # Each output is its own copy of the problem, which gives the standard error.
    layer = bnn.BayesianLinear(3, copies, bias=False, estimator=estimator, dtype=dtype)
    rates = {"lr": 0.05, "betas": (0.9, 0.99)} if kind is bnn.ELBOAdam else {}
    optimizer = kind(layer, len(x), beta=beta, **rates)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        ((layer(x) - y).square().sum(1).mean() / (2 * problem.noise_std**2)).backward()
        optimizer.step()
        schedule.step()
    (mean, std), q = problem.mean_field(beta), layer.weight_posterior
    for errors in (q.mean - mean) / std, q.log_std - std.log():
        assert errors.std(0).max() < 0.15
        assert (errors.mean(0).abs() < Z * errors.std(0) / math.sqrt(copies)).all()


@pytest.mark.parametrize("prior", ["standard", "centered", "learned", "mixture"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kl_is_the_whole_models_from_before_the_step(kind, prior, dtype, device):
    model, _ = twins(
        lambda network: network.to(dtype).first.requires_grad_(False), device, prior=PRIORS[prior]()
    )
    optimizer = kind(model, NUM_DATA, beta=0.1)
    assert optimizer.kl.isnan()
    with bnn.fixed_sample(model):
        expected = bnn.kl_divergence(model).detach()
        train(model, optimizer, steps=[0])
    assert_close(optimizer.kl, expected, rtol=1e-5, atol=0)


def test_the_step_leaves_the_gradients_as_they_were(kind):
    for change in None, nn.Module.double:
        model, twin = twins(change)
        train(model, kind(model, NUM_DATA), steps=[0])
        nll(twin, 0).backward()
        assert_close(gradients(model), gradients(twin), rtol=0, atol=0)


def elbo_loss(model, _):
    x, y = batch(model)
    return bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), NUM_DATA)(model(x), y)


def compiled_elbo(model, seed):
    kl = torch.compile(bnn.kl_divergence, backend="aot_eager", fullgraph=True)
    return nll(model, seed) + kl(model)


@pytest.mark.parametrize(
    "loss",
    [
        elbo_loss,
        pytest.param(compiled_elbo, marks=pytest.mark.slow),
        lambda model, seed: nll(model, seed) + bnn.kl_divergence(model.head),
        lambda model, seed: nll(model, seed) + model.head.weight_posterior.kl(),
        lambda model, seed: nll(model, seed) + (q := model.head.weight_posterior).prior.kl(q),
    ],
)
def test_a_kl_in_the_loss_is_refused_before_anything_changes(kind, loss):
    model, twin = twins()
    optimizer = kind(model, NUM_DATA)
    with pytest.raises(bnn.InputError, match="would add it again"):
        train(model, optimizer, loss)
    assert_same(model, twin)
    train(model, optimizer)
    train(twin, kind(twin, NUM_DATA))
    assert_same(model, twin)


def test_it_still_sees_a_kl_after_another_optimizer_is_dropped(kind):
    model, _ = twins()
    optimizer, other = kind(model, NUM_DATA), weakref.ref(kind(model, NUM_DATA))
    if other() is not None:
        gc.collect()
    with pytest.raises(bnn.InputError, match="would add it again"):
        train(model, optimizer, negative_elbo)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_kl_that_is_only_looked_at_is_allowed(kind, compiles):
    model, twin = twins()

    def loss(model, seed):
        torch.autograd.grad(bnn.kl_divergence(model), model.head.weight_posterior.mean)
        return both(model, nll(model, seed))[0]

    both = torch.compile(
        lambda m, nll: (nll * 1, bnn.kl_divergence(m)), backend="aot_eager", disable=not compiles
    )
    optimizer = kind(model, NUM_DATA)
    negative_elbo(model, 0).backward()  # zero_grad clears it.
    train(model, optimizer, loss)
    train(twin, kind(twin, NUM_DATA))
    assert_same(model, twin)


@pytest.mark.parametrize("change", [None, lambda m: m.to(memory_format=torch.channels_last)])
def test_a_state_dict_a_copy_and_a_pickle_go_on_with_the_same_bits(kind, change, device):
    model, _ = twins(change, device)
    optimizer, file = kind(model, NUM_DATA, beta=0.3, lr=0.02), io.BytesIO()
    train(model, optimizer, steps=range(2))
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    loaded = kind(twin := copy.deepcopy(model), 1)
    loaded.load_state_dict(torch.load(file, "cpu", weights_only=True))
    pair = model, optimizer
    others = [(twin, loaded), copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))]
    train(*pair, steps=range(2, 4))
    for other in others:
        train(*other, steps=range(2, 4))
        assert_same(other[0], model)
        with pytest.raises(bnn.InputError, match="would add it again"):
            train(*other, negative_elbo)


def test_a_layer_that_joins_later_gets_its_kl_at_the_present_beta(kind):
    models = [nn.Sequential(bnn.BayesianLinear(2, 2), bnn.BayesianLinear(2, 2))]
    models.append(copy.deepcopy(models[0]))
    late = models[1].pop(1)
    optimizers = [kind(model, NUM_DATA) for model in models]
    for optimizer in optimizers:
        optimizer.beta, optimizer.num_data = 0.1, 7
    assert optimizers[0].param_groups[0]["num_data"] == 7
    optimizers[1].add_param_group({"params": models[1].append(late)[1].parameters()})
    for optimizer in optimizers:
        optimizer.step()
    assert_same(*models)
    models[1].pop(0)
    expected = bnn.kl_divergence(late).detach()
    optimizers[1].step()
    assert_close(optimizers[1].kl, expected)


def test_state_from_elsewhere_is_refused(kind):
    model, other = bnn.BayesianLinear(2, 3), bnn.BayesianLinear(3, 3)
    with pytest.raises(bnn.InputError, match=f"not saved by {kind.__name__}"):
        kind(model, 1).load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    (optimizer := kind(other, 1)).step()
    with pytest.raises(bnn.InputError, match="the model that it was saved with"):
        kind(model, 1).load_state_dict(optimizer.state_dict())


def test_a_grad_scaler_changes_nothing_and_skips_an_overflow(kind, device):
    model, twin = twins(device=device)
    optimizer, scaler = kind(model, NUM_DATA), torch.amp.GradScaler(device.type)
    for step, factor in (0, 1), (9, math.inf), (1, 1):
        optimizer.zero_grad()
        scaler.scale(factor * nll(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    train(twin, kind(twin, NUM_DATA), steps=range(2))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_closure_runs_first_and_its_loss_is_returned(kind):
    model, twin = twins()

    def closure():
        (loss := nll(model, 0)).backward()
        return loss

    assert kind(model, NUM_DATA).step(closure) == nll(twin, 0)
    train(twin, kind(twin, NUM_DATA), steps=[0])
    assert_same(model, twin)


@pytest.mark.parametrize("change", [None, nn.Module.double])
def test_rates_may_be_tensors_that_change_in_place(kind, change, device):
    model, twin = twins(change, device)
    lr, beta = (torch.tensor(value, device=device) for value in (0.02, 1.0))
    ours, theirs = kind(model, NUM_DATA, lr=lr, beta=beta), kind(twin, NUM_DATA, lr=0.02)
    lr.fill_(0.01), beta.fill_(0.5)
    theirs.param_groups[0]["lr"], theirs.beta = 0.01, 0.5
    train(model, ours)
    train(twin, theirs)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_wrapper_of_the_same_class_as_lightnings_sees_the_kl(kind):
    optimizer = kind(bnn.BayesianLinear(1, 1), NUM_DATA)
    forwarding = {"__init__": lambda _: None, "__getattr__": lambda _, n: getattr(optimizer, n)}
    optimizer.step()
    assert type("Wrapper", (kind,), forwarding)().kl == optimizer.kl


def test_a_one_cycle_schedule_finds_a_momentum(kind):
    model, _ = twins()
    optimizer = kind(model, NUM_DATA)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=5)
    before = nll(model, 0)
    for _ in range(5):
        train(model, optimizer, steps=[0])
        schedule.step()
    assert nll(model, 0) < before


@pytest.mark.parametrize("named", [None, False, True])
def test_it_trains_a_likelihood_that_it_is_given(kind, named):
    model, likelihood, x = bnn.BayesianLinear(1, 1), bnn.GaussianLikelihood(), torch.ones(4, 1)
    params = {None: None, False: model.parameters(), True: model.named_parameters()}[named]
    optimizer = kind(model, NUM_DATA, likelihood=likelihood, params=params)
    (-likelihood.log_prob(model(x), 100 * x).mean()).backward()
    optimizer.step()
    assert likelihood.log_noise_std > 0
    with pytest.raises(bnn.InputError, match="trained with a GaussianLikelihood"):
        bnn.predict(model, x)


def test_a_graph_from_before_the_step_is_refused(kind):
    model, _ = twins(estimator="local")
    loss = nll(model, 0)
    kind(model, NUM_DATA).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_nan_gradient_is_not_hidden(kind):
    q = bnn.GaussianPosterior(torch.zeros(40))
    q.mean.grad, q.log_std.grad = (torch.eye(40)[i].log() * 0 for i in range(2))
    kind(q, NUM_DATA).step()
    assert q.mean[1:].isnan().all()
    assert q.log_std.isnan().tolist() == [i != 1 for i in range(40)]


def test_a_bfloat16_model_learns(kind):
    model, _ = twins(lambda network: network.to(torch.bfloat16))
    before = nll(model, 0)
    train(model, kind(model, NUM_DATA, lr=0.02 if kind is bnn.ELBOAdam else 1), steps=[0] * 30)
    assert nll(model, 0) < before / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_data": 0}, "num_data must be positive"),
        ({"num_data": 1e-3}, "give a learning rate as lr="),
        ({"params": list(nn.Linear(1, 1).parameters())}, "none of params is the model's"),
        ({"beta": -1}, "beta must be zero or positive"),
        ({"beta": (0.9, 0.99)}, "beta must be zero or positive"),
        ({"lr": math.nan}, "lr must be zero or positive"),
        ({"model": bnn.BayesianLinear(1, 1).requires_grad_(False)}, r"call \.requires_grad_\(\)"),
        ({"model": nn.Linear(1, 1)}, "no Bayesian layer"),
        ({"model": nn.Linear(1, 1).parameters()}, "pass the model first"),
        ({"likelihood": bnn.GaussianLikelihood}, "likelihood must be an object"),
        ({"params": [{"params": nn.Parameter(torch.ones(1)), "maximize": True}]}, "no maximize"),
    ],
)
def test_bad_arguments_are_named(kind, options, message):
    with pytest.raises(bnn.InputError, match=message):
        kind(**{"model": bnn.BayesianLinear(1, 1), "num_data": 5} | options)


@pytest.mark.parametrize("first", [torch.contiguous_format, torch.channels_last])
def test_a_change_of_memory_format_changes_no_step(kind, first):
    x, y = torch.randn(16, 3, 4, 4), torch.randint(2, (16,))
    layers = nn.Conv2d(3, 3, 2), bnn.BayesianConv2d(3, 2, 3), nn.Flatten()
    model = nn.Sequential(*layers).to(memory_format=first)
    twin = copy.deepcopy(model)
    other = torch.channels_last if first is torch.contiguous_format else torch.contiguous_format
    for network, second in (model, first), (twin, other):
        optimizer = kind(network, 16, lr=0.01)
        for step in range(10):
            network.to(memory_format=first if step < 5 else second)
            optimizer.zero_grad()
            with bnn.posterior_mean(network):
                nn.functional.cross_entropy(network(x), y).backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict(), check_stride=False, atol=1e-4, rtol=0)
