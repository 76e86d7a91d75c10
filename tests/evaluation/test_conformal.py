import pickle
import warnings

import numpy as np
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn.datasets import make_classification, make_regression
from sklearn.linear_model import LinearRegression, LogisticRegression

import bayesnn as bnn
from bayesnn.evaluation import Conformal
from bayesnn.likelihoods import PositivePrediction
from tests.helpers import assert_mean

TRAIN, HELD, NEW = slice(100), slice(100, 299), slice(299, None)


def gaussian(means, std=1.0):
    means = torch.as_tensor(means)[None]
    return bnn.RegressionPrediction(means, std * torch.ones_like(means))


@pytest.mark.parametrize("level", [0.5, 0.9, 0.97])
def test_with_constant_noise_the_intervals_are_mapies(level):
    x, y = make_regression(400, 3, noise=2, random_state=0)
    model = LinearRegression().fit(x[TRAIN], y[TRAIN])
    mapie = SplitConformalRegressor(model, level).conformalize(x[HELD], y[HELD])
    ours = Conformal(gaussian(model.predict(x[HELD])), y[HELD])
    actual = torch.stack(ours.interval(gaussian(model.predict(x[NEW])), level), 1)
    assert np.allclose(actual, mapie.predict_interval(x[NEW])[1][..., 0], atol=1e-4)


@pytest.mark.parametrize("level", [0.5, 0.9, 0.97])
def test_the_sets_are_mapies(level):
    x, y = make_classification(400, 8, n_informative=5, n_classes=4, random_state=0)
    model = LogisticRegression().fit(x[TRAIN], y[TRAIN])
    mapie = SplitConformalClassifier(model, level).conformalize(x[HELD], y[HELD])

    def predict(rows):
        return bnn.ClassPrediction.from_logits([torch.tensor(model.predict_log_proba(rows))[None]])

    ours = Conformal(predict(x[HELD]), y[HELD])
    actual = ours.sets(predict(x[NEW]), level, by_class=False).numpy()
    # MAPIE's threshold is the next score up, so its sets hold ours, and at times one class more.
    theirs = mapie.predict_set(x[NEW])[1][..., 0]
    assert (actual <= theirs).all()
    next_up = ours.sets(predict(x[NEW]), level + 1 / 200, by_class=False).numpy()
    assert (actual == theirs).all() or (next_up == theirs).all()


def classes(shares, count):
    """Labels in these shares, and a weak prediction of them that favours the common ones."""
    shares = torch.tensor(shares).double()
    y = shares.multinomial(count, replacement=True)
    signal = torch.eye(len(shares))[y] + torch.randn(count, len(shares))
    return bnn.ClassPrediction.from_logits([(shares.log() + signal)[None]]), y


def covered(sets, y):
    return sets[torch.arange(len(y)), y].double()


def test_each_class_has_the_threshold_of_its_own_examples():
    (held, y), (new, _) = classes([0.8, 0.15, 0.05], 500), classes([0.8, 0.15, 0.05], 300)
    conformal = Conformal(held.take(slice(200)), y[:200]).add(held.take(slice(200, None)), y[200:])
    expected = []
    for label in range(3):
        probs = held.probs[y == label, label]
        expected.append(new.probs[:, label] >= probs.kthvalue((len(probs) + 1) // 10)[0])
    for copy in conformal, Conformal.from_state(conformal.state()):
        assert torch.equal(copy.sets(new), torch.stack(expected, 1))


def test_a_rare_class_is_covered_where_one_threshold_misses_it():
    rates = []
    for _ in range(40):
        conformal, (new, y) = Conformal(*classes([0.93, 0.07], 1000)), classes([0.93, 0.07], 2000)
        hits, pooled = (covered(conformal.sets(new, 0.9, by_class=b), y) for b in (True, False))
        rates.append([hits[y == 0].mean(), hits[y == 1].mean() - 0.5 / 70])  # Ranks round up.
        assert pooled[y == 1].mean() < 0.3
    assert_mean(torch.tensor(rates), 0.9)


def test_classes_with_few_examples_keep_the_overall_rate_on_any_sample():
    """Exchangeability makes each example the new one in turn, and 80% of those must be covered."""
    for _ in range(10):
        prediction, y = classes([8, 4, 4, 4, 3, 2, 1, 1], 30)
        hits = 0
        for is_new in torch.eye(30, dtype=torch.bool):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                conformal = Conformal(prediction.take(~is_new), y[~is_new])
                hits += covered(conformal.sets(prediction.take(is_new), 0.8), y[is_new]).item()
        assert 24 <= hits < 30


def test_rare_classes_share_a_threshold_or_are_in_every_set():
    prediction, _ = classes([1, 1, 1], 110)
    y = torch.tensor([0] * 100 + [1] * 5 + [2] * 5)
    least = prediction.probs[torch.arange(100, 110), y[100:]].min()
    assert torch.equal(
        Conformal(prediction, y).sets(prediction)[:, 1:], prediction.probs[:, 1:] >= least
    )
    with pytest.warns(UserWarning, match=r"the 2 rarest class.* needs 19 held-out examples"):
        assert Conformal(prediction, y).sets(prediction, 0.95)[:, 1:].all()


def test_copies_of_an_example_count_once_for_their_class():
    prediction, y = classes([0.8, 0.2], 150)
    rows = torch.arange(150).repeat_interleave(torch.randint(1, 9, (150,)))
    repeated = Conformal(prediction.take(rows), y[rows], rows)
    assert torch.equal(repeated.sets(prediction), Conformal(prediction, y).sets(prediction))


def test_a_rare_class_that_is_spread_over_a_few_groups_is_covered_in_a_new_one():
    groups, rates = torch.arange(30).repeat_interleave(60), []

    def shops():
        prediction, y = classes([0.85, 0.15], len(groups))
        logits = prediction.log_probs + 0.5 * torch.randn(30, 2)[groups]
        return bnn.ClassPrediction.from_logits([logits[None]]), y

    for _ in range(20):
        conformal, (new, y) = Conformal(*shops(), groups), shops()
        rates.append([covered(conformal.sets(new), y)[y == label].mean() for label in (0, 1)])
    # A new group counts as the worst, which costs up to one in the 17 that a class is worth.
    assert ((torch.tensor(rates).mean(0) - 0.93).abs() < 0.035).all()


def test_scores_that_were_stored_without_labels_give_sets_of_one_threshold():
    prediction, y = classes([0.8, 0.2], 100)
    conformal = Conformal(prediction, y)
    expected = conformal.sets(prediction, by_class=False)
    for name in "_labels", "_shares", "_weights":
        delattr(conformal, name)
    old = pickle.loads(pickle.dumps(conformal))
    assert torch.equal(Conformal.from_state(old.state()).sets(prediction), expected)
    assert old.add(prediction, y).sets(prediction).shape == (100, 2)


def test_a_wrong_model_covers_at_the_exact_rate_for_each_target():
    """From 19 scores, the 16th covers a new one with probability 16 / 20."""
    stds = 0.5 + torch.rand(119, 60).double()
    y = 1 + torch.empty(119, 60).double().exponential_() * torch.linspace(0.1, 1, 60)
    held, new = (gaussian(0 * part, 2 * part) for part in (stds[:19], stds[19:]))
    lower, upper = Conformal(held, y[:19]).interval(new, 0.8)
    assert_mean(((lower <= y[19:]) & (y[19:] <= upper)).double().mean(0), 0.8)


def test_examples_can_be_added_in_parts():
    y, new = torch.randn(40), gaussian(torch.zeros(1))
    parts = Conformal(gaussian(torch.zeros(15)), y[:15]).add(gaussian(torch.zeros(25)), y[15:])
    assert parts.interval(new)[1].item() == pytest.approx(y.abs().kthvalue(37)[0].item(), rel=1e-4)


def test_an_overconfident_model_gets_the_width_of_its_errors():
    y, prediction = torch.randn(99).double(), gaussian(torch.zeros(99).double(), 1e-3)
    upper = Conformal(prediction, y).interval(prediction)[1]
    assert upper[0].item() == pytest.approx(y.abs().kthvalue(90)[0].item())


def test_positive_targets_are_bounded_by_ratios_unless_too_many_are_zero():
    y = torch.randn(99).double().exp()
    prediction = PositivePrediction(*gaussian(torch.ones(99).double()))
    median = 0.5**0.5
    ratio = (y / median).log().abs().kthvalue(90)[0].exp().item()
    bounds = [bound[0].item() for bound in Conformal(prediction, y).interval(prediction)]
    assert bounds == pytest.approx([median / ratio, median * ratio])
    with pytest.warns(UserWarning, match="unbounded"):
        bounds = Conformal(prediction, y * (y > 1)).interval(prediction)
    assert [bound[0].item() for bound in bounds] == [0, np.inf]


def test_misuse_is_named():
    prediction = gaussian(torch.zeros(10))
    conformal = Conformal(prediction, torch.randn(10))
    with pytest.raises(bnn.InputError, match="needs 19 held-out examples, and there are 10"):
        conformal.interval(prediction, 0.95)
    with pytest.raises(bnn.InputError, match=r"its interval\(\)"):
        conformal.sets(prediction)
    with pytest.raises(bnn.InputError, match=r"these have \(2,\)"):
        conformal.interval(gaussian(torch.zeros(10, 2)), 0.5)
