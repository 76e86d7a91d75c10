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

    actual = Conformal(predict(x[HELD]), y[HELD]).sets(predict(x[NEW]), level).numpy()
    # MAPIE's threshold is the next score up, so its sets hold ours, and at times one class more.
    theirs = mapie.predict_set(x[NEW])[1][..., 0]
    assert (actual <= theirs).all()
    next_up = Conformal(predict(x[HELD]), y[HELD]).sets(predict(x[NEW]), level + 1 / 200).numpy()
    assert (actual == theirs).all() or (next_up == theirs).all()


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
