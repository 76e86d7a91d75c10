import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.data import DataLoader

import bayesnn as bnn
from bayesnn.training.noise import NoiseSettler
from tests.devices import pretend
from tests.devices.helpers import (
    CPU,
    FORMS,
    LABELS,
    LIKELIHOODS,
    NARROW,
    REALS,
    X,
    assert_as_on_cpu,
    narrow,
    plain,
)
from tests.helpers import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
DATA = X, LABELS
OPTIONS = {
    "adam": {},
    "natural": {"optimizer": "natural"},
    "accumulated": {"kl_warmup": 1, "max_grad_norm": 1, "train_samples": 2, "accumulate": 2},
    "sgd": {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9)},
    "bound": {"objective": bnn.PACBayesLoss},
    "patience": {"patience": 1},
}
PRIORS = {
    "learned": bnn.LearnedPrior(),
    "scale_mixture": bnn.ScaleMixturePrior(0.5, 1, 0.1),
    "centered": bnn.CenteredPrior(0.1),
    "distribution": torch.distributions.StudentT(3.0),
    "tensor": bnn.GaussianPrior(std=torch.tensor(0.3)),
}


def fit(device, model, data=DATA, likelihood=None, resume=False, **options):
    """Train with validation, and give each epoch's scores."""
    options = {"epochs": 2, "batch_size": 16, "seed": 0, "progress": False} | options
    history = bnn.Trainer(model, likelihood, device=device, **options).fit(
        data, data, resume=resume
    )
    assert all(parameter.device == device for parameter in model.parameters())
    return [[record[key] for key in ("nll", "kl", "val_nll")] for record in history]


@pytest.mark.parametrize("kind", LIKELIHOODS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_each_likelihood_trains(kind, is_weighted, either_gpu):
    make, outputs, y = LIKELIHOODS[kind]
    y = bnn.Weighted(y, torch.arange(len(y)).double() % 3) if is_weighted else y
    assert_as_on_cpu(lambda place: fit(place, narrow(outputs), (X, y), make()), either_gpu)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
def test_each_form_of_data_trains(form, kind, device):
    make, outputs, y = LIKELIHOODS[kind]
    assert_as_on_cpu(lambda at: fit(at, narrow(outputs), FORMS[form](X, y, at), make()), device)


def test_soft_labels_and_class_weights_train(device):
    data = DataLoader([*zip(X, X[:, :3].softmax(1), strict=True)], 16, shuffle=True)
    likelihood = bnn.CategoricalLikelihood(class_weights=[1, 2, 3])
    assert_as_on_cpu(lambda place: fit(place, narrow(), data, likelihood), device)


def test_a_function_with_a_sampler_that_mps_lacks_takes_a_mask(device):
    def gamma(output):
        return torch.distributions.Gamma(2.0, output.exp())

    data = X, bnn.Weighted(REALS.log(), REALS[:, 0] > 1)
    assert_as_on_cpu(lambda place: fit(place, narrow(1), data, gamma), device)


@pytest.mark.parametrize(
    ("name", "is_mixture"),
    [*((name, False) for name in OPTIONS), ("adam", True), ("natural", True)],
)
def test_each_option_trains_and_resumes_on_either_device(name, is_mixture, device):
    def train(*places):
        torch.manual_seed(0)
        folder = "-".join(place.type for place in places)
        for epochs, place in enumerate(places, 1):
            model = bnn.Mixture([narrow(), narrow()]) if is_mixture else narrow()
            history = fit(place, model, out=folder, resume=True, epochs=epochs, **OPTIONS[name])
        return history

    assert_as_on_cpu(lambda place: train(place, CPU, place), device)


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.parametrize("optimizer", ["adam", "natural"])
def test_each_prior_trains_in_a_model_converted_on_the_device(name, optimizer, device):
    def job(place):
        model = bnn.bayesianize(plain().to(place), init_std=NARROW, prior=PRIORS[name])
        return fit(place, model, optimizer=optimizer)

    assert_as_on_cpu(job, device)


def cnn(**options):
    layers = nn.Conv2d(1, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 3)
    return bnn.bayesianize(nn.Sequential(*layers), init_std=NARROW, **options)


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_each_estimator_trains_a_cnn(estimator, precision, tolerance, device):
    def job(place):
        model = cnn(estimator=estimator).to(memory_format=torch.channels_last)
        return fit(place, model, (X.view(-1, 1, 2, 2), LABELS), precision=precision)

    assert_as_on_cpu(job, device, tolerance)


class OverTokens(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.embed, self.core, self.head = nn.Embedding(9, 8, padding_idx=0), core, nn.Linear(8, 3)

    def forward(self, tokens):
        hidden = self.core(self.embed(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden)[:, -1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.TransformerEncoderLayer])
def test_sequence_models_train(kind, device):
    def job(place):
        sizes = (8, 2, 8, 0.0) if kind is nn.TransformerEncoderLayer else (8, 8)
        model = bnn.bayesianize(OverTokens(kind(*sizes, batch_first=True)), init_std=NARROW)
        return fit(place, model, (torch.randint(9, (48, 5)), LABELS))

    assert_as_on_cpu(job, device)


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
def test_a_wide_layers_draws_have_the_right_moments(estimator, device):
    layer = bnn.BayesianLinear(4, 1, bias=False, init_std=0.5, estimator=estimator, device=device)
    x = X[:2].to(device)
    offsets = torch.stack([layer(x) for _ in range(500)]) - x @ layer.weight_posterior.mean.T
    assert_mean(offsets.cpu(), 0)
    assert_mean(offsets.square().cpu(), 0.25 * X[:2].square().sum(1, keepdim=True))


@pytest.mark.parametrize("kind", [bnn.ELBOAdam, bnn.NaturalGradient])
def test_the_optimisers_take_the_cpus_steps(kind, device):
    def job(place):
        model = bnn.bayesianize(plain(), init_std=0.05).to(place)
        optimizer = kind(model, len(X))
        for _ in range(3):
            with bnn.posterior_mean(model):
                F.cross_entropy(model(X.to(place)), LABELS.to(place)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict()), optimizer.kl

    assert_as_on_cpu(job, device, 1e-5)


@pytest.mark.parametrize("kind", [bnn.ELBOLoss, bnn.NLLLoss, bnn.PACBayesLoss])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_each_objective_gives_the_cpus_gradients(kind, dtype, device):
    def job(place):
        model = (plain() if kind is bnn.NLLLoss else narrow()).to(place)
        objective = kind(model, bnn.CategoricalLikelihood(), len(X))
        with torch.autocast(place.type, dtype, enabled=dtype is not None):
            loss = objective(model(X.to(place)), LABELS.to(place))
        loss.backward()
        return loss, [parameter.grad for parameter in model.parameters()]

    assert_as_on_cpu(job, device, 1e-4 if dtype is None else 0.02)


def test_a_seed_repeats_a_wide_models_training(device):
    model = bnn.bayesianize(plain(), init_std=0.3)
    first, again, other = (fit(device, copy.deepcopy(model), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_device_may_be_torchs_default(device):
    def job(place):
        model = narrow()
        with place:
            return fit(place, model)

    assert_as_on_cpu(job, device)


def test_a_compiled_step_traces_on_the_device(device, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda module, mode: compile_with(module, backend="eager")
    )
    make, outputs, y = LIKELIHOODS["student"]
    assert_as_on_cpu(
        lambda at: fit(at, narrow(outputs), (X, y), make(), compile=at != CPU, kl_warmup=1), device
    )


def assert_no_step_waits(device, make_model, data=DATA, make_likelihood=lambda: None, **options):
    """In the second epoch, six times the steps read no more values back, and upload no more."""

    def transfers(batch_size):
        counts = []
        with contextlib.ExitStack() as stack:
            # Settling a noise waits, but only some ten times in a run, and between steps.
            stack.enter_context(mock.patch.object(NoiseSettler, "settle", return_value=False))
            more = {"callback": lambda _: counts.append(stack.enter_context(pretend.counting()))}
            more |= {"batch_size": batch_size, **options}
            fit(device, make_model(), data, make_likelihood(), **more)
        return counts[0].waits, counts[0].calls["upload"]

    # The tenth step checks a likelihood's parameters, once. It is in neither count.
    assert transfers(24) == transfers(4)


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_no_likelihood_makes_a_step_wait(kind, either_gpu):
    make, outputs, y = LIKELIHOODS[kind]
    assert_no_step_waits(either_gpu, lambda: narrow(outputs), (X, y), make)


def test_no_weight_makes_a_step_wait(either_gpu):
    assert_no_step_waits(either_gpu, narrow, (X, bnn.Weighted(LABELS, torch.arange(len(X)) % 3)))


@pytest.mark.parametrize("name", OPTIONS)
def test_no_option_makes_a_step_wait(name, device):
    assert_no_step_waits(device, narrow, **OPTIONS[name])


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
@pytest.mark.parametrize("prior", [None, "learned", "scale_mixture"])
def test_no_estimator_or_prior_makes_a_step_wait(estimator, prior, device):
    data = X.view(-1, 1, 2, 2), LABELS
    assert_no_step_waits(device, lambda: cnn(estimator=estimator, prior=PRIORS.get(prior)), data)


def test_several_processes_train_on_the_cpu_as_mps_has_no_collectives(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert bnn.Trainer(narrow()).device == CPU
    with pytest.raises(bnn.InputError, match="several processes cannot train on mps"):
        bnn.Trainer(narrow(), device="mps")
