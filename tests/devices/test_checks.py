"""What a CPU refuses, a device refuses too, and no step waits for that."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from tests.devices import pretend

QUIET = {"progress": False, "epochs": 1, "batch_size": 4}
# A likelihood, its outputs, a good target, a bad one, and the error.
CASES = {
    "label": (bnn.CategoricalLikelihood, 3, 1, 3, "out of range"),
    "binary": (bnn.BernoulliLikelihood, 1, 1.0, 2.0, "out of range"),
    "count": (bnn.PoissonLikelihood, 1, 1.0, 2.5, "no count"),
    "missing": (lambda: bnn.GaussianLikelihood(1, False), 1, 1.0, torch.nan, "missing"),
}


def problem(case, device, rows, bad_row=None):
    kind, outputs, good, bad, message = CASES[case]
    y = torch.full((rows,), good)
    if bad_row is not None:
        y[bad_row] = bad
    model = bnn.BayesianLinear(4, outputs).to(device)
    return model, kind().to(device), torch.randn(rows, 4).to(device), y.to(device), message


def loop(model, loss, x, y):
    optimizer = bnn.ELBOAdam(model, len(x))
    for inputs, target in zip(x.split(2), y.split(2), strict=True):
        optimizer.zero_grad()
        loss(model(inputs), target).backward()
        optimizer.step()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", ["tensors", "data set", "loader"])
def test_the_trainer_and_the_evidence_refuse_a_bad_target(device, case, form):
    model, likelihood, x, y, message = problem(case, device, 12, bad_row=9)
    rows = TensorDataset(x, y)
    data = {"tensors": (x, y), "data set": rows, "loader": DataLoader(rows, 4)}[form]
    with pytest.raises(bnn.InputError, match=message):
        bnn.estimate_evidence(model, likelihood, data, num_samples=2, batch_size=4)
    with pytest.raises(bnn.InputError, match=message):
        bnn.Trainer(model, likelihood, **QUIET).fit(data)
    with pytest.raises(bnn.InputError, match=message):
        bnn.Trainer(model, likelihood, **QUIET).fit((x[:4], y[:4]), data)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("steps", "bad_step"), [(1, 0), (101, 3), (5, 3)])
def test_a_users_loop_or_the_next_prediction_refuses_a_bad_target(device, case, steps, bad_step):
    model, likelihood, x, y, message = problem(case, device, 2 * steps, 2 * bad_step)

    def finish(model, x):
        return bnn.predict(model, x, bnn.GaussianLikelihood(1))

    if steps == 5:
        loop(model, likelihood.mean_nll, x, y)
    with pytest.raises(bnn.InputError, match=message):
        finish(model, x) if steps == 5 else loop(model, likelihood.mean_nll, x, y)


def test_weights_are_checked_and_a_masked_target_is_not(device):
    model, likelihood, x, y, _ = problem("missing", device, 12, bad_row=9)

    def fit(weights):
        batches = [(x[i : i + 4], bnn.Weighted(y[i : i + 4], weights[i : i + 4])) for i in (0, 8)]
        return bnn.Trainer(model, likelihood, **QUIET).fit(DataLoader(batches, None))

    assert len(fit(y.isfinite().float())) == 1
    with pytest.raises(bnn.InputError, match="weights must be"):
        fit(y.isfinite().float() * (1 - 2 * (torch.arange(12) == 10).to(device)))


def test_a_softmax_and_an_untrained_noise_are_refused(device):
    model, likelihood, x, y, _ = problem("label", device, 40)
    with pytest.raises(bnn.InputError, match="applied twice"):
        loop(nn.Sequential(model, nn.Softmax(1), nn.Dropout()), likelihood.mean_nll, x, y)
    with pytest.raises(bnn.InputError, match="no optimiser holds"):
        loop(model, bnn.GaussianLikelihood().to(device).mean_nll, x, x[:, :3])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("job", ["loop", "tensors", "data set", "weighted loader"])
def test_more_steps_take_no_more_waits(device, case, job):
    def waits(rows):
        model, likelihood, x, y, _ = problem(case, device, rows)
        weighted = [(x[:4], bnn.Weighted(y[:4], torch.ones(4).to(device)))] * (rows // 4)
        data = {"data set": TensorDataset(x, y), "weighted loader": DataLoader(weighted, None)}
        with pretend.counting() as counts:
            if job == "loop":
                loop(model, likelihood.mean_nll, x, y)
            else:
                bnn.Trainer(model, likelihood, **QUIET).fit(data.get(job, (x, y)))
        return counts.waits.total()

    assert waits(80) < waits(16) + 4
