"""Missing, ignored, soft and invalid targets mean the same in training and in prediction."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import blobs, mlp

QUIET = {"progress": False, "device": "cpu", "epochs": 1, "lr": 1e-9}


@pytest.mark.parametrize("dtype", [torch.long, torch.uint8, torch.float32])
def test_a_void_label_above_the_classes_adds_nothing(dtype):
    logits, y = torch.randn(2, 5, 4, 4, requires_grad=True), torch.randint(5, (2, 4, 4))
    y[:, 0] = 255
    expected = F.cross_entropy(logits, y, ignore_index=255, reduction="none")
    likelihood = bnn.CategoricalLikelihood(class_dim=1, ignore_index=255)
    actual = -likelihood.log_prob(logits, y.to(dtype))
    assert_close(actual, expected.sum((1, 2)))
    assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (actual, expected)))
    assert_close(-likelihood.combine([logits[None]]).log_prob(y.to(dtype), 255), expected)


def test_an_ignored_yes_or_no_adds_nothing():
    logits, y = torch.randn(3, 2), torch.tensor([[0, 1], [-100, 0.3], [-100, -100]])
    expected = F.binary_cross_entropy_with_logits(logits, y, reduction="none") * (y >= 0)
    likelihood = bnn.BernoulliLikelihood()
    assert_close(-likelihood.log_prob(logits, y), expected.sum(1))
    assert_close(-likelihood.combine([logits[None]]).log_prob(y), expected)


@pytest.mark.parametrize("shape", [(6, 3), (3, 3), (2, 3, 4)])
def test_soft_labels_score_as_cross_entropy_does(shape):
    logits, soft = torch.randn(shape), torch.randn(shape).softmax(1)
    expected = F.cross_entropy(logits, soft, reduction="none")
    likelihood = bnn.CategoricalLikelihood(class_dim=1)
    assert_close(-likelihood.log_prob(logits, soft), expected.reshape(len(logits), -1).sum(1))
    assert_close(-likelihood.combine([logits[None]]).log_prob(soft.movedim(1, -1)), expected)


@pytest.mark.parametrize(
    ("likelihood", "target", "message"),
    [
        (bnn.CategoricalLikelihood(), [0, math.nan], "missing"),
        (bnn.CategoricalLikelihood(), [0, -1], "label -1 is out of range"),
        (bnn.CategoricalLikelihood(), [0, 255], "ignore_index"),
        (bnn.CategoricalLikelihood(), [0, 0.5], "whole numbers"),
        (bnn.CategoricalLikelihood(), [[1.0, 1.0], [0.0, 1.0]], "sum to 1"),
        (bnn.BernoulliLikelihood(), [[0, math.nan], [0, 1]], "missing"),
        (bnn.BernoulliLikelihood(), [[0, -1], [0, 1]], "out of range"),
        (bnn.GaussianLikelihood(), [[0, math.nan], [0, 1]], "missing"),
        (bnn.GaussianLikelihood(), [0.0, 1.0], "targets of shape"),
        (bnn.HeteroscedasticGaussianLikelihood(), [0, math.inf], "infinite"),
    ],
)
def test_an_impossible_target_is_named_by_the_likelihood_and_its_prediction(
    likelihood, target, message
):
    output, target = torch.randn(2, 2), torch.tensor(target)
    with pytest.raises(bnn.InputError, match=message):
        likelihood.log_prob(output, target)
    with pytest.raises(bnn.InputError, match=message):
        likelihood.combine([output[None]]).log_prob(target)


def test_validation_averages_over_the_examples_that_have_a_label():
    model, (x, y) = mlp(4, 3, init_std=1e-12), blobs()
    y[:40] = -100
    (record,) = bnn.Trainer(model, **QUIET).fit((x, y), (x, y))
    assert record["val_nll"] == pytest.approx(F.cross_entropy(model(x), y).item())
    assert record["val_accuracy"] == pytest.approx((model(x).argmax(1) == y)[40:].float().mean())


def test_validation_scores_soft_labels():
    model, x, soft = mlp(4, 3, init_std=1e-12), blobs()[0], torch.randn(64, 3).softmax(1)
    (record,) = bnn.Trainer(model, **QUIET).fit((x, soft), (x, soft))
    expected = F.cross_entropy(model(x), soft).item()
    assert (record["nll"], record["val_nll"]) == pytest.approx((expected, expected), rel=1e-5)
    assert record["val_accuracy"] == pytest.approx(soft[range(64), model(x).argmax(1)].mean())


def test_validation_scores_soft_yes_or_no_targets_as_the_prediction_does():
    model, likelihood = bnn.BayesianLinear(4, 1, init_std=2.0), bnn.BernoulliLikelihood()
    data = torch.randn(50, 4), torch.rand(50, 1)
    (record,) = bnn.Trainer(model, likelihood, val_samples=400, **QUIET).fit(data, data)
    probs = bnn.predict(model, data[0], likelihood, num_samples=400).probs
    expected = F.binary_cross_entropy(probs, data[1]).item()
    assert record["val_nll"] == pytest.approx(expected, abs=0.05)


def test_a_likelihood_may_mask_missing_targets_itself():
    class Masking(bnn.GaussianLikelihood):
        def log_prob(self, output, target):
            return (self(output).log_prob(target.nan_to_num()) * ~target.isnan()).sum(1)

    model, x, y = torch.nn.Linear(4, 3), torch.randn(20, 4), torch.randn(20, 3)
    y[::3, 0] = math.nan
    expected = -Masking().log_prob(model(x), y).mean().item()
    (record,) = bnn.Trainer(model, Masking(), objective=bnn.NLLLoss, **QUIET).fit((x, y))
    assert record["nll"] == pytest.approx(expected)


def test_the_evidence_names_a_missing_target_that_a_likelihood_does_not_check():
    class Laplace(bnn.Likelihood):
        def distribution(self, output):
            return torch.distributions.Laplace(output, 1, validate_args=False)

    with pytest.raises(bnn.InputError, match="missing"):
        bnn.estimate_evidence(mlp(4, 1), Laplace(), (torch.ones(1, 4), torch.tensor([math.nan])))


@pytest.mark.parametrize(
    "likelihood",
    [bnn.CategoricalLikelihood(), bnn.BernoulliLikelihood(), bnn.GaussianLikelihood(np.ones(3))],
)
def test_targets_may_be_arrays_and_what_a_mask_hides_is_missing(likelihood):
    prediction, y = likelihood.combine([torch.randn(2, 3, 3)]), np.eye(3)
    assert_close(prediction.log_prob(y), prediction.log_prob(torch.eye(3)))
    with pytest.raises(bnn.InputError, match="missing"):
        bnn.Trainer(mlp(3, 3), likelihood, **QUIET).fit((y, np.ma.masked_equal(y, 1)))
