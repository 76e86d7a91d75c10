import logging
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bayesnn as bnn
from bayesnn.pipeline.estimator_arguments import read_class_weight
from bayesnn.pipeline.estimator_messages import with_arguments
from bayesnn.predicting import width
from bayesnn.sklearn import BayesianClassifier, BayesianRegressor
from tests.helpers import Z, comments

TINY = {"hidden": (4,), "components": 2, "beta": 0.1, "epochs": 4, "lr": 0.1, "progress": False}
SMALL = TINY | {"hidden": (8,), "components": 5, "epochs": 20, "lr": 0.05}


def shops(count, seed):
    """A frame with a gap, text, a category and a date, and the true mean of its target."""
    generator = np.random.default_rng(seed)
    size, days = generator.normal(size=count), generator.integers(700, size=count)
    kind, code = generator.choice(["a", "b"], count), generator.integers(3, size=count)
    frame = pd.DataFrame({"size": size, "kind": kind, "code": pd.Categorical(code)})
    frame["opened"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    frame.loc[::10, "size"] = np.nan
    truth = 3 * frame["size"].fillna(1) + 4 * (kind == "a") + 5 * (code == 1) + days / 100
    return frame.set_axis(generator.permutation(count)), truth.to_numpy()


@pytest.fixture(scope="module")
def regressor():
    x, truth = shops(600, 0)
    return BayesianRegressor(**SMALL).fit(x, np.random.default_rng(9).normal(truth))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [BayesianRegressor, BayesianClassifier])
@pytest.mark.slow
def test_scikit_learns_checks(kind):
    expected = {"check_sample_weight_equivalence_on_dense_data": "repeats change the batches"}
    model = kind(**TINY, num_samples=2)
    results = check_estimator(model, expected_failed_checks=expected, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("conformal", [False, True])
def test_a_frame_of_every_kind_gets_honest_intervals(regressor, conformal):
    x, truth = shops(300, 1)
    assert (regressor.predict(x) - truth).std() < 0.5
    lower, upper = regressor.predict_interval(x, 0.9, conformal=conformal).T
    covered = (stats.norm.cdf(upper - truth) - stats.norm.cdf(lower - truth)).mean()
    assert covered == pytest.approx(0.9, abs=Z * (0.9 * 0.1 / 600) ** 0.5)


def test_each_way_to_predict_agrees_and_survives_a_pickle(regressor):
    x, _ = shops(20, 1)
    distribution = pickle.loads(pickle.dumps(regressor)).predict_distribution(x)
    assert isinstance(distribution, bnn.RegressionPrediction)
    assert np.allclose(regressor.predict(x, return_std=True), [distribution.mean, distribution.std])
    assert np.allclose(regressor.predict_interval(x, 0.5).T, np.array(distribution.interval(0.5)))
    assert np.allclose(regressor.predict(x[5:6]), distribution.mean[5])


def test_held_out_rows_set_the_conformal_width(regressor):
    (x, truth), copied = shops(99, 2), pickle.loads(pickle.dumps(regressor))
    y = np.random.default_rng(0).normal(truth, 2)
    lower, upper = copied.conformalize(x, y).predict_interval(x, 0.8).T
    assert ((lower - 1e-6 <= y) & (y <= upper + 1e-6)).sum() == 80


def test_a_far_row_is_named_with_its_column(regressor):
    x, _ = shops(3, 1)
    x["size"] = [0, 9999, 0]
    assert regressor.unusual_columns(x).tolist() == ["", "size", ""]


def test_classes_keep_their_labels_and_sets_cover():
    x, truth = shops(1600, 0)
    y = np.array(["low", "mid", "high"])[
        np.digitize(np.random.default_rng(9).normal(truth), [5, 9])
    ]
    model = BayesianClassifier(**SMALL).fit(x[:600], y[:600])
    assert model.classes_.tolist() == ["high", "low", "mid"]
    assert model.score(x[600:], y[600:]) > 0.8
    covered = model.predict_set(x[600:], 0.95)[y[600:, None] == model.classes_].mean()
    assert covered == pytest.approx(0.95, abs=Z * (0.95 * 0.05 * (1 / 600 + 1 / 1000)) ** 0.5)


@pytest.mark.parametrize("transform", [np.positive, np.exp], ids=["even", "skewed"])
def test_an_offset_moves_the_intervals_and_does_not_widen_them(transform):
    x, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    y = transform(x + 0.2 * noise)[:, 0]
    below, above = (
        BayesianRegressor(**TINY).fit(x, y + offset).predict_interval(x) - offset
        for offset in (-100, 1e9)
    )
    assert np.allclose(below, above, atol=0.02)


def test_a_target_over_many_orders_of_magnitude_gets_positive_bounds():
    x = np.random.default_rng(0).normal(size=(200, 1))
    bounds = BayesianRegressor(**TINY).fit(x, np.exp(5 * x[:, 0])).predict_interval(x)
    assert ((bounds > 0) & (bounds < np.inf)).all()


def test_copies_of_rows_fit_whatever_torchs_default_type():
    x = np.random.default_rng(0).normal(size=(20, 2)).repeat(5, 0)
    torch.set_default_dtype(torch.float64)
    try:
        means = BayesianRegressor(**TINY).fit(x, x.sum(1)).predict(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.corrcoef(means, x.sum(1))[0, 1] > 0.5


def test_a_row_counter_is_kept_if_it_is_named():
    x = pd.DataFrame({"day": np.arange(100), "noise": np.random.default_rng(0).normal(size=100)})
    model = BayesianRegressor(**TINY | {"epochs": 10}, numeric="day").fit(x, x.day / 7)
    assert model.score(x, x.day / 7) > 0.8


def test_a_polars_frame_is_read_as_pandas_is(regressor):
    x, y = shops(60, 1)
    later = pl.from_pandas(x.astype({"code": int})).cast(
        {"opened": pl.Date, "kind": pl.Categorical}
    )
    assert np.array_equal(regressor.predict(later), regressor.predict(x))
    later = later.with_columns(code=pl.col("code") + 2**62).with_columns(
        pl.when(pl.col("size").is_not_null()).then(pl.col("code"))
    )
    code, opened = BayesianRegressor(**TINY).fit(later, y).model_.schema.features[2:]
    assert code.categories == ["", *(str(2**62 + i) for i in range(3))]
    assert opened.cycles == ["week", "year"]


def test_errors_name_arguments_that_mend_them():
    (x, y), model = shops(60, 1), BayesianRegressor(**TINY)
    x = x.assign(size=x["size"].fillna(-999), taxed=1.2 * y, due=["01/02/2024", "03/04/2024"] * 30)
    with pytest.raises(bnn.InputError) as error:
        model.fit(x, y)
    for advice in "date_order='day' or 'month'", "missing=['size=-999']", "drop=['taxed']":
        assert advice in str(error.value)
    model.set_params(date_order="day", missing=[-999], drop=["taxed"])
    model.fit(x, np.where(np.arange(60) < 5, -999, y), groups=np.arange(60) // 2)
    assert model.model_.schema.targets[0].mean == pytest.approx(y[5:].mean())
    assert np.array_equal(model.predict(x), model.predict(x.replace(-999, np.nan)))
    with pytest.raises(bnn.InputError, match="named in missing"):
        model.conformalize(x, np.where(np.arange(60) < 5, -999, y))


def test_no_message_names_a_flag(caplog):
    x, y = shops(80, 1)
    x = x.assign(id=np.random.default_rng(0).permutation(80))
    with caplog.at_level(logging.INFO, "bayesnn"):
        BayesianRegressor(**TINY).fit(x.assign(near=y + np.resize([0.02, -0.02], 80)), y)
    assert "(keep= keeps it)" in caplog.text
    assert "--" not in caplog.text
    faults = {
        "components; change that$": {"components": 1},
        "use device='cpu' or 'auto'": {"device": "cuda:99"},
        "lower hidden or components": {"hidden": (2**15, 2**15)},
        "likelihood='poisson' needs whole numbers": {"likelihood": "poisson"},
        "likelihood: should be": {"likelihood": "normal"},
    }
    for fault, arguments in faults.items():
        with pytest.raises(bnn.InputError, match=fault):
            BayesianRegressor(**TINY | arguments).fit(x[["size"]], y)
    with pytest.raises(bnn.InputError, match="check y, or use BayesianRegressor"):
        BayesianClassifier(**TINY).fit(x[["size"]][:20], np.arange(20) % 15)
    remedies = set(map(with_arguments, width._AFTER_TRAINING.values()))
    assert remedies == {"raise beta or epochs", "lower beta to 0.1"}


def test_a_warning_of_the_fit_is_reworded(monkeypatch):
    monkeypatch.setattr(width, "_diagnose", lambda *_: width._POINT)
    x, y = shops(40, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", bnn.PosteriorWarning)
        with pytest.raises(bnn.PosteriorWarning, match=r"means nothing; raise beta or epochs$"):
            BayesianRegressor(**TINY).fit(x, y)


def test_the_likelihood_is_the_one_named():
    x = np.random.default_rng(0).normal(size=(100, 1))
    y = np.random.default_rng(1).poisson(np.exp(1 + x[:, 0] / 2))
    mean, std = BayesianRegressor(**TINY, likelihood="poisson").fit(x, y).predict(x, True)
    assert np.median(std**2 / mean) == pytest.approx(1, abs=0.2)


def test_weights_move_the_mean_and_the_spread_as_repeats_would():
    x, noise = np.random.default_rng(0).normal(size=(2, 600, 1))
    is_heavy = np.arange(600) % 4 == 0
    y, weights = noise[:, 0] * np.where(is_heavy, 3, 1) + 2 * is_heavy, np.where(is_heavy, 9, 1)
    model = BayesianRegressor(**SMALL | {"epochs": 8}, likelihood="gaussian")
    mean, std = model.fit(x, y, weights).predict(x, return_std=True)
    repeated = y.repeat(weights)
    # Both come from the same rows, so they differ by less than the error of either.
    error = repeated.std() * np.linalg.norm(weights) / weights.sum()
    assert mean.mean() == pytest.approx(repeated.mean(), abs=2 * error)
    assert std.mean() == pytest.approx(repeated.std(), abs=2 * error)


def test_a_row_of_weight_zero_is_absent_and_only_ratios_matter():
    x, truth = shops(90, 0)
    y, weights = np.where(truth > 6, "high", "low"), np.resize([1.0, 2.0, 0.0], 90)
    y[2], groups, kept = "odd", np.arange(90) // 2, weights > 0
    expected = BayesianClassifier(**TINY).fit(x[kept], y[kept], weights[kept], groups[kept])
    actual = BayesianClassifier(**TINY).fit(x, y, pd.Series(1024 * weights, x.index), groups)
    assert actual.classes_.tolist() == ["high", "low"]
    assert np.array_equal(actual.predict_proba(x), expected.predict_proba(x))


@pytest.mark.parametrize(
    ("class_weight", "share"), [(None, 0.1), ("balanced", 0.5), ({"YES": 27}, 0.75)]
)
def test_calibration_keeps_the_class_weights_and_sets_cover_the_rare_class(class_weight, share):
    def rows(count, seed):
        is_rare = np.arange(count) % 10 == 0
        x = np.random.default_rng(seed).normal(is_rare, size=(1, count)).T
        return x, np.where(is_rare, "yes", "no")

    (x, y), (x_new, y_new) = rows(1000, 0), rows(3000, 1)
    model = BayesianClassifier(**TINY | {"epochs": 6}, class_weight=class_weight).fit(x, y)
    # Halfway between the classes the input says nothing, which leaves the weighted share.
    odds = np.log(model.predict_proba([[0.5]])[0]) @ [-1, 1]
    assert odds == pytest.approx(np.log(share / (1 - share)), abs=Z / 100**0.5)
    covered = model.predict_set(x_new)[y_new == "yes", 1].mean()
    assert covered == pytest.approx(0.9, abs=Z * (0.9 * 0.1 * (1 / 100 + 1 / 300)) ** 0.5)


def test_wrong_weights_are_named():
    x, y = np.zeros((20, 1)), np.resize(["a", "b"], 20)
    faults = {
        "holds -1 at position 0": (None, -np.ones(20)),
        "holds nan": (None, [None] * 20),
        r"has shape \(3,\)": (None, [1, 2, 3]),
        "must hold numbers": (None, y),
        "weight is zero": (None, 0),
        "takes 'balanced' or a dict": ("auto", None),
        "names 1, which y does not hold": ({1: 5}, None),
        r"class_weight\['a'\] must be zero or positive": ({"a": -1}, None),
        "one class": ({"a": 0}, None),
    }
    for fault, (class_weight, weights) in faults.items():
        with pytest.raises(bnn.InputError, match=fault):
            BayesianClassifier(**TINY, class_weight=class_weight).fit(x, y, weights)


def test_a_word_in_free_text_is_learnt():
    y = np.random.default_rng(1).random(400) < 0.4
    x = pd.DataFrame({"note": comments(y)})
    model = BayesianClassifier(**TINY | {"lr": 0.03}).fit(x[:300], y[:300])
    assert model.conformalize(x[300:], y[300:]).score(x[300:], y[300:]) > 0.95


def test_spellings_of_a_label_are_one_class():
    x = np.random.default_rng(0).normal(size=(90, 2))
    y = np.where(x[:, 0] > 0, np.resize(["yes", "yes", "yes", "Yes", "YES"], 90), "no")
    model = BayesianClassifier(**TINY | {"epochs": 10}, missing=[0]).fit(x, y)
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.conformalize(x, y).score(x, y) > 0.85


def test_score_refuses_labels_that_cannot_be_right():
    x = np.random.default_rng(0).normal(size=(60, 2))
    y = np.where(x[:, 0] > 0, "yes", "no")
    model = BayesianClassifier(**TINY).fit(x, y)
    for wrong, cause in (1 * (y == "yes"), "such as 'no'"), (y[:1], "inconsistent numbers"):
        with pytest.raises(ValueError, match=cause):
            model.score(x, wrong)
    y[0] = "new"
    assert model.score(x, y) == (model.predict(x) == y).mean()


def test_class_weight_takes_0_and_1_for_booleans():
    weights = read_class_weight({0: 1, 1: 3}, np.array([True, False]))
    assert weights.tolist() == [3, 1]


def test_a_pickle_holds_no_rare_category():
    x, y = shops(60, 1)
    x["kind"] = pd.Categorical(["Ann Lee", "ANN LEE", *x["kind"][2:]])
    assert b"ann lee" not in pickle.dumps(BayesianRegressor(**TINY).fit(x, y)).lower()


@pytest.mark.slow
def test_a_grid_search_over_a_pipeline_finds_the_better_setting():
    x = np.random.default_rng(0).normal(size=(100, 2))
    pipeline = make_pipeline(StandardScaler(), BayesianRegressor(**TINY))
    search = GridSearchCV(pipeline, {"bayesianregressor__lr": [1e-6, 0.1]}, cv=2)
    assert search.fit(x, x.sum(1)).best_params_ == {"bayesianregressor__lr": 0.1}


def test_mistakes_are_named_and_a_failed_fit_leaves_no_model(regressor):
    (x, y), copied = shops(30, 0), pickle.loads(pickle.dumps(regressor))
    with pytest.raises(ValueError, match="feature names should match"):
        copied.predict(x.drop(columns="kind"))
    with pytest.raises(bnn.InputError, match="no column 'colour'"):
        copied.set_params(categorical=["colour"]).fit(x, y)
    with pytest.raises(bnn.InputError, match="not a mask"):
        copied.set_params(categorical=x.dtypes == "category").fit(x, y)
    with pytest.raises(NotFittedError):
        copied.predict(x)
