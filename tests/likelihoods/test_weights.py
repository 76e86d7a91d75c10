"""Class weights, example weights and masks."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close
from torch.utils.data import DataLoader

import bayesnn as bnn
from tests.helpers import LinearRegression, blobs, mlp


@pytest.mark.parametrize("is_soft", [False, True])
def test_class_weights_are_torchs(is_soft):
    logits, weights = torch.randn(6, 3, 4), torch.tensor([0.5, 0, 3])
    y = (
        torch.randn(6, 3, 4).softmax(1)
        if is_soft
        else torch.randint(3, (6, 4)).index_fill(1, torch.tensor(0), -100)
    )
    actual = bnn.CategoricalLikelihood(1, class_weights=weights).mean_nll(logits, y)
    assert_close(6 * actual, F.cross_entropy(logits, y, weights, reduction="sum"))


def test_class_weights_on_a_table_and_on_one_logit():
    logits, y = torch.randn(6, 2), torch.randint(2, (6,))
    actual = bnn.CategoricalLikelihood(class_weights=[1, 4]).mean_nll(logits, y)
    odds, scale = logits[:, 1] - logits[:, 0], torch.tensor(4.0)
    assert_close(actual, F.binary_cross_entropy_with_logits(odds, y.float(), pos_weight=scale))
    assert_close(actual, bnn.BernoulliLikelihood(class_weights=[1, 4]).mean_nll(odds, y))


@pytest.mark.parametrize(
    "likelihood",
    [
        bnn.GaussianLikelihood(),
        bnn.BernoulliLikelihood(),
        bnn.NegativeBinomialLikelihood(),
        lambda output: torch.distributions.LogNormal(output, 1),
    ],
)
def test_a_masked_value_may_be_nan_and_gives_no_gradient(likelihood):
    criterion = bnn.NLLLoss(torch.nn.Identity(), likelihood, 4)
    output, mask = torch.randn(4, 3, requires_grad=True), torch.rand(4, 3) < 0.5
    actual = criterion(output, bnn.Weighted(torch.ones(4, 3).where(mask, math.nan), mask))
    expected = criterion(output[mask], torch.ones(int(mask.sum()))) * mask.sum() / 4
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(loss, output) for loss in (actual, expected)))


def test_a_mask_on_tokens_or_soft_labels():
    logits, labels, mask = torch.randn(2, 5, 3), torch.randint(3, (2, 5)), torch.rand(2, 5) < 0.6
    for likelihood in bnn.CategoricalLikelihood(next_token=True), bnn.CategoricalLikelihood():
        expected = likelihood.log_prob(logits, labels.where(mask, -100))
        assert_close(
            likelihood.log_prob(logits, bnn.Weighted(labels.where(mask, 9), mask)), expected
        )
    soft = F.one_hot(labels, 3).float().where(mask[..., None], math.nan)
    assert_close(likelihood.log_prob(logits, bnn.Weighted(soft, mask)), expected)


@pytest.mark.slow
def test_a_weight_is_that_many_copies_in_the_posterior():
    problem, weights = LinearRegression(), torch.randint(4, (24,))
    data = problem.x, bnn.Weighted(problem.y.where(weights > 0, math.nan), weights)
    model = bnn.BayesianLinear(3, 1, bias=False, init_std=0.1, estimator="local").double()
    bnn.Trainer(model, problem.likelihood, epochs=500, lr=0.03).fit(data)
    problem.x, problem.y = (
        values.repeat_interleave(weights, 0) for values in (problem.x, problem.y)
    )
    mean, std = problem.mean_field()
    assert ((model.weight_posterior.mean[0] - mean).abs() < std / 2).all()
    assert_close(model.weight_posterior.std[0], std, rtol=0.15, atol=0)


@pytest.mark.parametrize("count", [1, 2])
def test_the_trainer_takes_them_in_any_form_of_data(count):
    (x, y), mask = blobs(), torch.arange(64) % 4 > 0
    start = bnn.Mixture([mlp(4, 3), mlp(4, 3)]) if count > 1 else mlp(4, 3)
    rows = [(a, bnn.Weighted(b, c)) for a, b, c in zip(x, y, mask, strict=True)]

    def last_record(data):
        return bnn.Trainer(copy.deepcopy(start), epochs=2, seed=0).fit(data, data)[-1]

    expected = last_record((x, y.where(mask, -100)))
    actual = last_record((x.numpy(), bnn.Weighted(y.numpy(), mask.numpy())))
    assert actual["nll"] == pytest.approx(expected["nll"], 1e-5)
    assert actual["val_accuracy"] == expected["val_accuracy"]
    assert actual["val_nll"] == pytest.approx(expected["val_nll"], 1e-5)
    for data in rows, DataLoader(rows, 64):
        assert last_record(data)["nll"] == pytest.approx(expected["nll"], 0.03)


def test_mistakes_are_named():
    (x, y), model, ones = blobs(), mlp(4, 3), torch.ones(64)
    criterion, heavy = (
        bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 64),
        bnn.CategoricalLikelihood(class_weights=[1, 2]),
    )
    faults = {
        "zero or positive": lambda: bnn.Trainer(model).fit((x, bnn.Weighted(y, -ones))),
        "do not fit": lambda: criterion(model(x), bnn.Weighted(y, ones[:3])),
        "one row per example": lambda: bnn.Trainer(model).fit((x, bnn.Weighted(y, ones[:3]))),
        "has 2 values; give 3": lambda: heavy.log_prob(model(x), y),
        "only training takes": lambda: bnn.certify(model, (x, bnn.Weighted(y, ones))),
        "no class_weights": lambda: bnn.fit_posterior(bnn.to_deterministic(model), (x, y), heavy),
        "leave class_weights out": lambda: bnn.estimate_evidence(model, heavy, (x, y)),
        "a list with one number": lambda: bnn.CategoricalLikelihood(class_weights={0: 1, 1: 2}),
        "weights go with the target": lambda: bnn.Trainer(model).fit((x, y, ones)),
        "in a DataLoader": lambda: bnn.predict(model, [{"input": row} for row in x]),
        "each example once": lambda: bnn.PACBayesLoss(model, heavy, 64)(model(x), y),
    }
    for message, fault in faults.items():
        with pytest.raises(bnn.InputError, match=message):
            fault()
