"""Which optimiser the trainer takes, and that the choice does not show in the results."""

import copy
import csv
import inspect

import pytest
import torch
import yaml
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.training.options import TrainerOptions
from bayesnn.training.step import Step
from tests.helpers import blobs, mlp

OPTIONS = {"progress": False, "device": "cpu", "batch_size": 16, "epochs": 3, "seed": 0}


class InTheLoss(bnn.ELBOLoss):
    pass


def hooked():
    model = mlp(4, 3)
    model[0].weight_posterior.mean.register_hook(torch.sign)
    return model


@pytest.mark.parametrize(
    ("build", "objective", "options", "expected"),
    [
        (lambda: mlp(4, 3), bnn.ELBOLoss, {}, bnn.ELBOAdam),
        (lambda: mlp(4, 3, prior=bnn.LearnedPrior()), bnn.ELBOLoss, {}, bnn.ELBOAdam),
        (lambda: mlp(4, 3), bnn.ELBOLoss, {"optimizer": "natural"}, bnn.NaturalGradient),
        (lambda: mlp(4, 3), bnn.ELBOLoss, {"max_grad_norm": 1}, torch.optim.Adam),
        (lambda: mlp(4, 3), InTheLoss, {}, torch.optim.Adam),
        (lambda: mlp(4, 3), bnn.PACBayesLoss, {}, torch.optim.Adam),
        (
            lambda: mlp(4, 3, prior=bnn.ScaleMixturePrior(1, 1, 1)),
            bnn.ELBOLoss,
            {},
            torch.optim.Adam,
        ),
        (hooked, bnn.ELBOLoss, {}, torch.optim.Adam),
    ],
)
def test_the_optimiser_holds_the_kl_where_that_changes_no_step(build, objective, options, expected):
    objective = objective(build(), bnn.CategoricalLikelihood(), 10)
    step = Step(objective, TrainerOptions(**options), torch.device("cpu"))
    assert type(step.optimizer) is expected


@pytest.mark.parametrize("options", [{}, {"kl_warmup": 2, "train_samples": 2, "beta": 0.3}])
@pytest.mark.parametrize("is_regression", [False, True])
def test_the_history_and_the_weights_are_those_of_the_kl_in_the_loss(options, is_regression):
    (x, y), results = blobs(), []
    likelihood = bnn.GaussianLikelihood() if is_regression else bnn.CategoricalLikelihood()
    y = x[:, :3] if is_regression else y.masked_fill(y == 1, -100)
    start = nn.ModuleList([mlp(4, 600, 3), likelihood])
    for objective in bnn.ELBOLoss, InTheLoss:
        parts = copy.deepcopy(start)
        history = bnn.Trainer(*parts, objective=objective, **OPTIONS, **options).fit((x, y))
        results.append(([record | {"seconds": 0} for record in history], parts.state_dict()))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_callback_may_change_the_objectives_beta(is_mixture):
    network = mlp(4, 3)
    model = bnn.Mixture([network, mlp(4, 3)]) if is_mixture else network
    criterion = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 64)
    trainer = bnn.Trainer(
        model,
        objective=lambda *_, **__: criterion,
        callback=lambda _: setattr(criterion, "beta", 1e6),
        **OPTIONS | {"lr": 0.01, "schedule": "constant"},
    )
    with torch.no_grad():
        network[0].weight_posterior.mean.fill_(1)
    last = trainer.fit(blobs())[-1]
    assert last["loss"] == pytest.approx(last["nll"] + 1e6 * last["kl"] / 64)
    assert last["beta"] == 1e6
    assert (network[0].weight_posterior.mean < 1).all()  # The data pulls some up.
    assert (criterion.model, criterion.num_data) == (model, 64)


def test_the_kl_trains_a_layer_that_no_batch_reaches():
    model = mlp(4, 3).requires_grad_(False)
    model[0].spare = bnn.BayesianLinear(1, 1)
    history = bnn.Trainer(model, **OPTIONS).fit(blobs())
    assert history[-1]["kl"] < history[0]["kl"]


def test_a_checkpoint_with_the_kl_in_the_loss_resumes_with_it_in_the_optimiser():
    data, start, results = blobs(), mlp(4, 3), []
    for first in InTheLoss, bnn.ELBOLoss:
        model, options = copy.deepcopy(start), OPTIONS | {"out": first.__name__}
        bnn.Trainer(model, objective=first, **options | {"epochs": 1}).fit(data)
        bnn.Trainer(model, **options).fit(data, resume=True)
        results.append(model.state_dict())
    assert_close(*results)
    with pytest.raises(bnn.InputError, match="saved with optimizer 'adam'"):
        bnn.Trainer(model, optimizer="natural", **options).fit(data, resume=True)


def test_the_natural_gradient_learns_at_its_own_default_rate(device):
    options = OPTIONS | {"epochs": 40, "schedule": "constant", "device": device, "kl_warmup": 1}
    last = bnn.Trainer(mlp(4, 3), optimizer="natural", **options).fit(blobs(), blobs(300))[-1]
    assert last["lr"] == 0.05 == inspect.signature(bnn.NaturalGradient).parameters["lr"].default
    assert last["val_accuracy"] > 0.9
    assert last["loss"] == pytest.approx(last["nll"] + last["kl"] / 64)


def test_the_natural_gradient_names_what_does_not_suit_it():
    def fit(**options):
        bnn.Trainer(mlp(4, 3), optimizer="natural", **OPTIONS, **options).fit(blobs())

    with pytest.raises(bnn.InputError, match="cannot minimise PACBayesLoss"):
        fit(objective=bnn.PACBayesLoss)
    with pytest.raises(bnn.InputError, match="beta 0"):
        fit(beta=0)
    with pytest.warns(UserWarning, match="lr 0.003 suits Adam"):
        fit(lr=0.003)


def test_the_command_selects_it_and_resumes_with_it(cli):
    flags = "--data=mnist-sample", "--model=mlp", "--hidden=8", "--optimizer=natural"
    cli("train", *flags, "--epochs=1", "--schedule=constant", "--out=run")
    cli("train", "--out=run", "--resume", "--epochs=2")
    with open("run/config.yaml") as config, open("run/history.csv") as history:
        assert yaml.safe_load(config)["optimizer"] == "natural"
        assert [row["lr"] for row in csv.DictReader(history)] == ["0.05", "0.05"]
    cli("train", "--out=run", "--resume", "--optimizer=adam", fails_with="optimizer: natural")
    assert "\nWarning: lr 0.003 suits Adam" in cli("train", *flags, "--epochs=1", "--lr=0.003")
    cli("train", *flags, "--method=plain", fails_with="use optimizer: adam")
    cli("train", *flags, "--beta-grid", "0", "1", fails_with="beta above 0")
    cli("certify", *flags, fails_with="objective: elbo")


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9}, {"optimizer": "natural"}], ids=str)
def test_weight_decay_shrinks_plain_matrices_alone(options):
    states = []
    for weight_decay in 0, 0.5:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), bnn.BayesianLinear(4, 3))
        start, more = model[0].weight.detach().clone(), {"epochs": 1, "lr": 0.05, **options}
        bnn.Trainer(model, weight_decay=weight_decay, device="cpu", **more).fit(blobs())
        states.append(model.state_dict())
    rate = 0.003 if "optimizer" in options else 0.05
    states[0]["0.weight"] -= rate * 0.5 * start
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_the_rate_rises_over_its_warm_up(schedule):
    options = {"epochs": 4, "schedule": schedule, "lr": 0.1, "progress": False}
    history = bnn.Trainer(mlp(4, 3), lr_warmup=2, **options).fit(blobs())
    decay = [1, 0.85355, 0.5, 0.14645] if schedule == "cosine" else [1] * 4
    expected = torch.tensor([0.05, 0.1, 0.1, 0.1]) * torch.tensor(decay)
    assert [record["lr"] for record in history] == pytest.approx(expected.tolist(), rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9}])
def test_adam_betas_give_the_steps_of_torch_s_adam(options):
    def weights(**more):
        torch.manual_seed(0)
        model = mlp(4, 3)
        bnn.Trainer(model, epochs=5, seed=0, progress=False, device="cpu", **more).fit(data)
        return torch.cat([p.flatten() for p in model.parameters()])

    torch.manual_seed(0)
    data = blobs()
    options = options | {"lr": 0.05, "schedule": "constant"}
    expected = weights(optimizer=lambda p: torch.optim.Adam(p, 0.05, betas=(0.5, 0.6)))
    torch.testing.assert_close(
        weights(adam_betas=(0.5, 0.6), **options), expected, rtol=0, atol=1e-4
    )
    assert (weights(**options) - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"adam_betas": 0.9}, "two decay rates"),
        ({"adam_betas": (0.9, 1)}, "below 1"),
        ({"adam_betas": (0.9, 0.9), "optimizer": "natural"}, "no effect"),
    ],
)
def test_bad_adam_betas_are_refused(options, cause):
    with pytest.raises(bnn.InputError, match=cause):
        bnn.Trainer(mlp(4, 3), **options)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9}])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_parameters_rate_follows_its_factor(options, is_mixture):
    model = bnn.Mixture(mlp(4, 3) for _ in range(2)) if is_mixture else mlp(4, 3)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    scales = {name: 5.0 if name.endswith("log_std") else 0.5 for name in before}
    options = options | {"epochs": 1, "lr": 0.01, "progress": False, "device": "cpu"}
    (record,) = bnn.Trainer(model, lr_scales=scales, **options).fit(blobs())
    assert record["lr"] == 0.01
    for name, parameter in model.named_parameters():  # Adam's first step is as long as its rate.
        step = (parameter - before[name]).abs().max().item()
        assert step == pytest.approx(0.01 * scales[name], rel=1e-3)
    with pytest.raises(bnn.InputError, match="lr_scales names 'weight'"):
        bnn.Trainer(model, lr_scales={"weight": 2}).fit(blobs())
