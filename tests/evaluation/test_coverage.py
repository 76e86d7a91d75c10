"""Each interval holds the true value as often as it says, and is no wider than is useful."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.evaluation.intervals import mean_interval, rate_interval
from bayesnn.evaluation.ood import auroc_interval
from bayesnn.evaluation.regression import RegressionScores, regression_metrics
from tests.helpers import Z

pytestmark = pytest.mark.slow
TRIALS = 200
# An interval that covers 95% of the time misses more often than this in one test in a thousand.
MAX_MISSES = stats.binom.isf(1e-3, TRIALS, 0.05)


def assert_covers(truth, find_intervals):
    intervals = [find_intervals() for _ in range(TRIALS)]
    for key, value in truth.items():
        misses = sum(not each[key][0] - 1e-9 <= value <= each[key][1] + 1e-9 for each in intervals)
        assert misses <= MAX_MISSES, key


def softened(scale, temperature, classes=3):
    """A model whose logits are the true ones over `temperature`."""
    logits = scale * np.random.default_rng(0).normal(size=(5000, classes))
    return special.softmax(logits / temperature, 1), special.softmax(logits, 1)


def constant(confidence, accuracy):
    return np.array([[confidence, 1 - confidence]]), np.array([[accuracy, 1 - accuracy]])


# The model's probabilities and the true ones, for each of a population of inputs.
CLASSIFIERS = {
    "calibrated": softened(2, 1),
    "calibrated and nearly always right": softened(30, 1, classes=10),
    "overconfident": softened(2, 0.3),
    "underconfident": softened(6, 3, classes=10),
    "guessing": (softened(2, 1, classes=2)[0], np.full((5000, 2), 0.5)),
    "sure, and rarely wrong": constant(1 - 1e-6, 0.98),
    "sure, and rarely right": constant(0.99, 0.05),
}


def draw_examples(generator, name, size):
    probs, true_probs = CLASSIFIERS[name]
    rows = generator.integers(len(probs), size=size)
    return probs[rows], generator.multinomial(1, true_probs[rows]).argmax(1)


@pytest.mark.parametrize("size", [5, 100])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_class_intervals_cover(name, size):
    generator = np.random.default_rng(0)
    assert_covers(
        evaluation.classification_metrics(*CLASSIFIERS[name]),
        lambda: evaluation.bootstrap_intervals(*draw_examples(generator, name, size)),
    )


def test_class_intervals_are_narrow_with_many_examples():
    probs, labels = draw_examples(np.random.default_rng(0), "overconfident", 5000)
    intervals, truth = evaluation.bootstrap_intervals(probs, labels), np.eye(3)[labels]
    scores = {
        "accuracy": probs.argmax(1) == labels,
        "nll": -np.log((probs * truth).sum(1)),
        "brier": np.square(probs - truth).sum(1),
    }
    for key, values in scores.items():
        assert 0.9 < np.ptp(intervals[key]) / (2 * 1.96 * stats.sem(values)) < 1.2
    ece = evaluation.classification_metrics(*CLASSIFIERS["overconfident"])["ece"]
    assert intervals["ece"] == pytest.approx([ece, ece], rel=0.3)


@pytest.mark.parametrize(("count", "size"), [(0, 1), (23, 23), (0, 23), (22, 23), (200, 1000)])
def test_a_rates_interval_is_clopper_and_pearsons_and_so_is_the_bootstraps(count, size):
    outcomes, exact = 1.0 * (np.arange(size) < count), stats.binomtest(count, size).proportion_ci()
    assert rate_interval(outcomes) == pytest.approx(exact)
    # The bounds are quantiles of 1,000 resamples, so their tails have a binomial error.
    lower, upper = mean_interval(outcomes, 0, 1)
    tails = [stats.binom.sf(count - 1, size, lower), stats.binom.cdf(count, size, upper)]
    for tail, is_at_edge in zip(tails, (count == 0, count == size), strict=True):
        assert is_at_edge or tail == pytest.approx(0.025, abs=Z * (0.025 / 1000) ** 0.5)


@pytest.mark.parametrize("sizes", [(5, 5), (60, 15)])
@pytest.mark.parametrize("distance", [0, 1.5, 3.5])
def test_the_aurocs_interval_covers(distance, sizes):
    normal = np.random.default_rng(0).normal
    assert_covers(
        {"auroc": stats.norm.cdf(distance / 2**0.5)},
        lambda: {"auroc": auroc_interval(normal(0, 1, sizes[0]), normal(distance, 1, sizes[1]))},
    )


def test_the_aurocs_interval_is_narrow_and_counts_a_tie_as_half():
    # Against constant familiar scores, the AUROC is (1 + the share above them) / 2.
    intervals, error = (
        auroc_interval(np.zeros(5000), np.arange(1000) >= 200),
        (0.16 / 1000) ** 0.5 / 2,
    )
    # A 2.5th percentile of 1,000 resamples is itself off by 0.085 standard errors.
    assert intervals == pytest.approx(stats.norm.interval(0.95, 0.9, error), abs=Z * 0.085 * error)


def regression_intervals(prediction, targets):
    return RegressionScores.of(prediction, targets).intervals()


def standard_normal_prediction(errors):
    errors = torch.tensor(errors)
    return bnn.RegressionPrediction(torch.zeros_like(errors)[None], torch.ones(1).double()), errors


@pytest.mark.parametrize(
    ("errors", "size", "copies"),
    [(stats.norm(), 6, 1), (stats.laplace(0, 2), 40, 8), (stats.t(5), 100, 1)],
    ids=["gaussian", "laplace", "student"],
)
def test_regression_intervals_cover_even_if_an_examples_targets_are_copies(errors, size, copies):
    population = errors.ppf((np.arange(20_000) + 0.5) / 20_000)
    truth = regression_metrics(*standard_normal_prediction(population))
    coverages = {f"coverage.{level}": share for level, share in truth["coverage"].items()}
    generator = np.random.default_rng(0)
    assert_covers(
        {key: truth[key] for key in ("rmse", "nll", "crps")} | coverages,
        lambda: regression_intervals(
            *standard_normal_prediction(generator.choice(population, (size, 1)).repeat(copies, 1))
        ),
    )


def test_regression_intervals_are_narrow_with_many_examples_and_unbounded_with_few():
    errors = np.random.default_rng(0).normal(size=5000)
    intervals = regression_intervals(*standard_normal_prediction(errors))
    assert 0.9 < np.ptp(intervals["nll"]) / (2 * 1.96 * stats.sem(errors**2 / 2)) < 1.3
    assert np.ptp(intervals["rmse"]) == pytest.approx(np.ptp(intervals["nll"]), rel=0.1)
    assert regression_intervals(*standard_normal_prediction(errors[:4]))["rmse"] == [0, np.inf]
