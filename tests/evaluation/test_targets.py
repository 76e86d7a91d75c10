"""Ignored, soft, missing and invalid targets mean in each metric what they do in a likelihood."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation import regression
from bayesnn.evaluation.ood import auroc_interval


def shifted(probs, labels, **options):
    return evaluation.shift_curve(lambda x: x, probs, labels, lambda x, _: x, [0], **options)[0]


def threshold(confidence, correct, **options):
    return evaluation.abstention_threshold(confidence, correct, 0.5, **options)


of_classes = pytest.mark.parametrize(
    "score",
    [
        evaluation.classification_metrics,
        evaluation.bootstrap_intervals,
        evaluation.reliability,
        shifted,
    ],
)
of_outcomes = pytest.mark.parametrize("score", [evaluation.risk_coverage, threshold])
of_regression = pytest.mark.parametrize(
    "score",
    [
        evaluation.regression_metrics,
        regression.crps,
        regression.RegressionScores.of,
    ],
)


def examples(*shape):
    return torch.randn(*shape, 3).double().softmax(-1), torch.randint(3, shape)


@of_classes
@pytest.mark.parametrize("ignored", [-100, 255, 0])
def test_an_ignored_label_is_as_if_its_example_were_absent(score, ignored):
    probs, labels = examples(30)
    labels[::4], probs[0] = ignored, math.nan
    kept, options = labels != ignored, {} if ignored == -100 else {"ignore_index": ignored}
    np.testing.assert_equal(score(probs, labels, **options), score(probs[kept], labels[kept]))


@of_classes
def test_every_form_of_the_same_labels_scores_alike(score):
    probs, labels = examples(30)
    for form in F.one_hot(labels), labels[:, None], labels.float(), labels.byte(), labels.tolist():
        np.testing.assert_equal(score(probs.numpy(), form), score(probs, labels))


def test_a_soft_label_scores_as_the_labels_that_it_stands_for():
    probs, _ = examples(20)
    votes = torch.randint(3, (20, 4))
    soft = F.one_hot(votes).double().mean(1)
    actual = evaluation.classification_metrics(probs, soft)
    assert actual["nll"] == pytest.approx(F.cross_entropy(probs.log(), soft).item())
    assert actual == pytest.approx(
        evaluation.classification_metrics(probs.repeat_interleave(4, 0), votes.flatten())
    )


def test_pixels_are_scored_but_get_no_intervals():
    probs, labels = examples(4, 5, 6)
    labels[:, 0] = 255
    prediction = bnn.ClassPrediction.from_logits([probs.log()[None]])
    actual = shifted(prediction, labels, ignore_index=255)
    nll = F.cross_entropy(probs.log().movedim(-1, 1), labels, ignore_index=255)
    assert [actual["nll"], actual["entropy"]] == pytest.approx(
        [nll.item(), prediction.entropy[:, 1:].mean().item()]
    )
    with pytest.raises(bnn.InputError, match="independent"):
        evaluation.bootstrap_intervals(probs, labels, ignore_index=255)


@of_classes
@pytest.mark.parametrize(
    ("first_probs", "labels", "message"),
    [
        ([0.5, 0.5], [0, math.nan, 1], "missing"),
        ([0.5, 0.5], [0, None, 1], "missing"),
        ([0.5, 0.5], np.ma.array([0, 1, 1], mask=[0, 1, 0]), "missing"),
        ([0.5, 0.5], [0, 255, 1], "pass it as ignore_index"),
        ([0.5, 0.5], [0, -1, 1], "out of range"),
        ([0.5, 0.5], [0, math.inf, 1], "out of range"),
        ([0.5, 0.5], [0, 0.5, 1], "whole numbers"),
        ([0.5, 0.5], ["cat", "dog", "cat"], "numbers"),
        ([0.5, 0.5], [0, 1], r"shape \(3,\)"),
        ([0.5, 0.5], [0], r"shape \(3,\)"),
        ([0.5, 0.5], [[1, 1], [0, 1], [1, 0]], "sum to 1"),
        ([0.5, 0.5], [-100] * 3, "nothing can be scored"),
        ([0.5, math.nan], [0, 1, 1], "NaN"),
        ([0.9, 0.9], [0, 1, 1], "softmax"),
    ],
)
def test_bad_labels_and_probabilities_are_named(score, first_probs, labels, message):
    with pytest.raises(bnn.InputError, match=message):
        score(torch.tensor([first_probs, [0.2, 0.8], [0.7, 0.3]]), labels)


@of_outcomes
def test_an_ignored_outcome_is_as_if_its_example_were_absent(score):
    confidence = torch.rand(200)
    correct = (torch.rand(200) < confidence).long()
    expected = score(confidence[50:], correct[50:].bool())
    for ignored, options in (-100, {}), (255, {"ignore_index": 255}):
        correct[:50] = ignored
        np.testing.assert_equal(score(confidence, correct[:, None], **options), expected)


@of_outcomes
@pytest.mark.parametrize(
    ("confidence", "correct", "message"),
    [
        ([0.9, 0.8], [1, 255], "out of range"),
        ([0.9, 0.8], [1, -1], "out of range"),
        ([0.9, 0.8], [1, math.nan], "missing"),
        ([0.9, 0.8], [[1, 0], [0, 1]], "shape"),
        ([0.9, 0.8], [1], "shape"),
        ([0.9, math.nan], [1, 1], "NaN"),
        ([], [], "one number per example"),
    ],
)
def test_bad_outcomes_are_named(score, confidence, correct, message):
    with pytest.raises(bnn.InputError, match=message):
        score(confidence, correct)


@pytest.mark.parametrize("score", [evaluation.ood_metrics, auroc_interval])
def test_a_missing_uncertainty_is_named(score):
    with pytest.raises(bnn.InputError, match="unfamiliar holds NaN"):
        score([0.1, 0.2], [0.3, math.nan])


@of_regression
def test_a_column_of_targets_is_not_broadcast_against_a_row(score):
    means, y = torch.randn(3, 8).double(), torch.randn(8).double()
    flat, column = (bnn.RegressionPrediction(m, m.exp()) for m in (means, means[..., None]))
    np.testing.assert_equal(*(_plain(score(flat, each)) for each in (y, y[:, None].numpy())))
    np.testing.assert_equal(_plain(score(column, y)), _plain(score(flat, y)))


def _plain(result):
    return result.flatten().tolist() if isinstance(result, torch.Tensor) else result


@of_regression
@pytest.mark.parametrize(
    ("means", "stds", "targets", "message"),
    [
        ([[0.0, 1.0]], [[1.0, 1.0]], [0.0, math.nan], "missing"),
        ([[0.0, 1.0]], [[1.0, 1.0]], [0.0, math.inf], "infinite"),
        ([[0.0, 1.0]], [[1.0, 1.0]], [0.0], "shape"),
        ([[0.0, math.nan]], [[1.0, 1.0]], [0.0, 1.0], "must be finite"),
        ([[0.0, 1.0]], [[1.0, 0.0]], [0.0, 1.0], "positive"),
        ([[0.0, 1.0]], [[1.0, -1.0]], [0.0, 1.0], "positive"),
        ([[[0.0], [1.0]]], [[1.0, 1.0]], [0.0, 1.0], "both have shape"),
        ([[]], [[]], [], "empty"),
    ],
)
def test_bad_targets_and_regressions_are_named(score, means, stds, targets, message):
    prediction = bnn.RegressionPrediction(torch.tensor(means), torch.tensor(stds))
    with pytest.raises(bnn.InputError, match=message):
        score(prediction, torch.tensor(targets))


def test_a_real_target_of_minus_100_is_scored():
    prediction = bnn.RegressionPrediction(torch.zeros(1, 1), torch.ones(1, 1))
    assert evaluation.regression_metrics(prediction, [-100])["rmse"] == 100
