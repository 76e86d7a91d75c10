"""The abstention threshold keeps its guarantee, and still answers."""

import numpy as np
import pytest
from scipy import stats

import bayesnn as bnn
from bayesnn.evaluation import abstention_threshold

TRIALS = 400
RANKS = np.linspace(0, 1, 100_001)
# For each of a population of inputs, its confidence and its chance of an error, over the target.
MODELS = {
    "errors fall with confidence": (RANKS, 4 * (1 - RANKS) ** 2),
    "always just over the target": (RANKS, np.full_like(RANKS, 1.02)),
    "the surest are wrong": (RANKS, 1.02 + 3 * (RANKS > 0.98)),
    "ties": (np.round(4 * RANKS), 1.02 + (1 - RANKS) ** 8),
    "saturated at 1": (np.minimum(2 * RANKS, 1), 3 * (1 - RANKS) + 0.3),
}


def true_risks_and_coverages(name, size, target, **options):
    confidence, chance = MODELS[name][0], target * MODELS[name][1]
    generator, results = np.random.default_rng(0), []
    for _ in range(TRIALS):
        rows = generator.integers(len(chance), size=size)
        correct = generator.random(size) > chance[rows]
        answered = confidence >= abstention_threshold(confidence[rows], correct, target, **options)
        results.append((chance[answered].sum() / max(answered.sum(), 1), answered.mean()))
    return np.transpose(results)


@pytest.mark.filterwarnings("ignore:.*abstention threshold")
@pytest.mark.parametrize(("size", "target", "delta"), [(30, 0.2, 0.3), (2000, 0.01, 0.05)])
@pytest.mark.parametrize("name", MODELS)
def test_the_true_error_is_over_the_target_no_more_often_than_delta(name, size, target, delta):
    risks, _ = true_risks_and_coverages(name, size, target, delta=delta)
    assert (risks > target).sum() <= stats.binom.isf(1e-3, TRIALS, delta)


def test_enough_examples_answer_nearly_all_that_the_target_allows():
    _, coverages = true_risks_and_coverages("errors fall with confidence", 4000, 0.05)
    assert np.median(coverages) > 0.85 * 0.75**0.5  # The risk is 4 c² / 3 targets at coverage c.


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_number_of_examples_that_the_warning_asks_for_will_do(is_tied):
    def threshold(size):
        return abstention_threshold(
            np.arange(size) * (not is_tied), np.ones(size), 0.001, delta=0.05
        )

    with pytest.warns(UserWarning, match="3,688 examples are too few.* takes 3,689 with no"):
        assert threshold(3688) == np.inf
    assert {threshold(size) for size in range(3689, 50_000, 1111)} == {0}


def test_a_target_out_of_reach_answers_nothing_and_says_so():
    confidence, correct = np.arange(1000), np.arange(1000) % 2
    with pytest.warns(UserWarning, match="too often wrong"):
        assert abstention_threshold(confidence, correct, 0.1) == np.inf
    with pytest.warns(UserWarning, match="No number of examples"):
        assert abstention_threshold(confidence, np.ones(1000), 0, delta=0.05) == np.inf
    assert abstention_threshold(confidence, correct, 1) == 0
    with pytest.raises(bnn.InputError, match="delta"):
        abstention_threshold(confidence, correct, 0.1, delta=1)


def test_too_few_examples_answer_nothing_and_say_so():
    with pytest.warns(UserWarning, match="5 examples are too few"):
        assert abstention_threshold([0.9, 0.8, 0.8, 0.7, 0.6], [1, 1, 0, 1, 0], 0.3) == np.inf
