"""By simulation: intervals, sets and certificates hold when rows come in groups."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.data.tables.known_groups import fit_known_groups
from bayesnn.evaluation.abstention import lowest_guaranteed_error
from bayesnn.evaluation.intervals import rate_interval, unbounded_mean_interval
from bayesnn.likelihoods import ClassPrediction, RegressionPrediction
from bayesnn.sklearn import BayesianClassifier, BayesianRegressor
from tests.groups.tables import Customers, rows
from tests.helpers import assert_mean, set_posterior

QUICK = {"epochs": 60, "components": 5, "hidden": [32], "beta": 0.01, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*allow_repeats")


def standard(count):
    return RegressionPrediction(torch.zeros(1, count, dtype=torch.float64), torch.ones(1, count))


def coverage(bounds, y):
    return ((bounds[:, 0] <= y) & (y <= bounds[:, 1])).mean()


def test_a_conformal_interval_covers_a_new_group_however_large_the_easy_ones_are():
    coverages = {"by group": [], "by row": []}
    for _ in range(300):
        effects = torch.randn(99, dtype=torch.float64)
        groups = torch.arange(99).repeat_interleave(torch.where(effects.abs() < 1, 10, 1))
        for name, ids in ("by group", groups), ("by row", None):
            conformal = evaluation.Conformal(standard(len(groups)), effects[groups], ids)
            coverages[name].append(2 * torch.special.ndtr(conformal.interval(standard(1))[1]) - 1)
    assert_mean(torch.cat(coverages["by group"]), 0.9)
    assert torch.cat(coverages["by row"]).mean() < 0.75


def test_conformal_needs_enough_groups_and_no_nan():
    with pytest.raises(bnn.InputError, match="needs 9 held-out groups, and there are 4"):
        evaluation.Conformal(standard(40), torch.randn(40), np.arange(40) % 4).interval(standard(1))
    logits, labels = torch.randn(1, 30, 2), torch.zeros(30)
    conformal = evaluation.Conformal(ClassPrediction.from_logits([logits]), labels)
    spoilt = ClassPrediction.from_logits([logits.index_fill(1, torch.tensor(3), torch.nan)])
    for use in lambda: conformal.add(spoilt, labels), lambda: conformal.sets(spoilt):
        with pytest.raises(bnn.InputError, match="holds NaN"):
            use()


def test_the_reports_intervals_cover_when_groups_are_alike():
    generator, misses, trials = np.random.default_rng(0), np.zeros(2), 100
    for _ in range(trials):
        groups = np.repeat(np.arange(40), generator.integers(1, 12, 40))
        scores = generator.normal(size=40)[groups]
        ends = (
            rate_interval(1.0 * (scores > 0), groups),
            unbounded_mean_interval(scores, groups=groups),
        )
        misses += [
            not low <= truth <= high for truth, (low, high) in zip((0.5, 0), ends, strict=True)
        ]
    assert (misses <= 0.05 * trials).all()


def test_the_default_abstention_target_is_met():
    generator, misses = np.random.default_rng(0), []
    for size in [30, 100, 3000] * 100:
        confidence = generator.uniform(0.7, 1, size)
        correct = 1.0 * (generator.random(size) < confidence)
        target, threshold = lowest_guaranteed_error(confidence, correct, 0.05)
        misses.append((1 - threshold) / 2 > target)  # The true error above the threshold.
    assert np.mean(misses) <= 0.05
    assert target <= 0.1


def memorised(x, y):
    """A posterior that fits these rows, and pays for it. On new coin flips, half are wrong."""
    weights = torch.linalg.pinv(x) @ (2.0 * y - 1)
    model = bnn.BayesianLinear(x.shape[1], 1, bias=False, prior=bnn.GaussianPrior(std=0.1))
    set_posterior(model.weight_posterior, weights, 0.03)
    return model


@pytest.mark.parametrize("kind", ["sixth digit", "jitter", "other labels", "customers", "named"])
def test_a_certificate_counts_groups(kind):
    for _ in range(3):
        who = torch.randperm(1200) % 24
        traits, labels = torch.randn(24, 40), torch.randint(2, (24,))
        x, y, groups = traits[who], labels[who], None
        if kind == "other labels":
            y[::20] = 1 - y[::20]
        elif kind == "customers":
            x[:, :5] = torch.randn(1200, 5)
        else:
            x += {"sixth digit": 1e-6, "jitter": 0.03, "named": 0.5}[kind] * torch.randn_like(x)
            groups = [f"patient {index}" for index in who.tolist()] if kind == "named" else None
        model = memorised(traits, labels)
        certificate = bnn.certify(model, (x, y), num_passes=1, groups=groups)
        assert certificate.num_data == 24
        assert certificate.risk_bound > 0.5
        assert bnn.certify(model, (x, y), num_passes=1, allow_repeats=True).risk_bound < 0.5


def test_a_certificate_of_groups_bounds_the_mean_of_their_errors():
    """Each small group is always wrong, and each large one always right."""
    groups = torch.arange(200).repeat_interleave(torch.tensor([1, 9]).repeat(100))
    model = bnn.BayesianLinear(1, 1, bias=False)
    set_posterior(model.weight_posterior, 1.0, 1e-3)
    data = 1 + torch.rand(1000, 1, dtype=torch.float64), groups % 2
    certificate = bnn.certify(model.double(), data, num_passes=1, groups=groups)
    assert (certificate.num_data, certificate.empirical_risk) == (200, pytest.approx(0.5))


@pytest.mark.parametrize(("width", "is_named"), [(6, False), (6, True), (360, False)])
def test_a_customer_that_the_prior_saw_earns_nothing(width, is_named):
    who = np.arange(240) // 4
    x, y = torch.randn(60, width)[who], torch.tensor(who % 2)
    x[:, ::6] = torch.randn(240, width // 6)
    seen = (who < 30) & (np.arange(240) % 2 == 0)
    options = {"prior_data": x[seen], "num_passes": 1, "groups": who[~seen] if is_named else None}
    assert bnn.certify(bnn.BayesianLinear(width, 2), (x[~seen], y[~seen]), **options).num_data == 30


@pytest.mark.parametrize("way", ["posterior_as_prior", "state dict", "centred after training"])
def test_a_prior_that_was_made_from_data_needs_that_data(way):
    old, new = ((torch.randn(40, 3), torch.randint(2, (40,))) for _ in range(2))
    model = bnn.BayesianLinear(3, 2)
    bnn.Trainer(model, epochs=1, progress=False).fit(old)
    if way == "centred after training":
        model.weight_posterior.prior = bnn.CenteredPrior(0.1)
    else:
        bnn.posterior_as_prior(model)
    if way == "state dict":
        state, model = model.state_dict(), bnn.BayesianLinear(3, 2)
        model.load_state_dict(state)
    with pytest.raises(bnn.InputError, match="as prior_data"):
        bnn.certify(model, old, num_passes=1)
    for allows in False, True:
        with pytest.raises(bnn.InputError, match="in the prior's data"):
            bnn.certify(model, old, num_passes=1, prior_data=old, allow_repeats=allows)
    assert bnn.certify(model, new, num_passes=1, prior_data=old).num_data == 40


def test_known_groups_are_all_recognised_and_few_others_are():
    known, other = torch.randn(2, 3000, 3)
    is_known = fit_known_groups(known.repeat(2, 1), np.tile(np.arange(3000), 2), [0, 2])
    assert is_known(known * torch.tensor([1, 5, 1])).all()
    assert is_known(other).double().mean() < 0.02
    assert fit_known_groups(known[:100], np.arange(100), [0, 1, 2]).steps <= 32


def test_one_row_of_a_new_shop_gets_no_bounds_and_the_others_do():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"shop_id": np.arange(240) % 8, "x": generator.normal(size=240)})
    model = BayesianRegressor(**QUICK | {"epochs": 1}).fit(frame, generator.normal(size=240))
    with pytest.warns(UserWarning, match="new groups get no bounds"):
        bounds = model.predict_interval(frame[:3].assign(shop_id=[0, 99, 1]), conformal=True)
    assert np.isinf(bounds).all(1).tolist() == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_an_estimator_covers_new_rows_despite_copies(jitter):
    generator = np.random.default_rng(0)
    (x, y), (x_new, y_new) = rows(generator, 200), rows(generator, 3000)
    x, y = np.tile(x, (4, 1)) + jitter * generator.normal(size=(800, 6)), np.tile(y, 4)
    model = BayesianRegressor(**QUICK).fit(x, y)
    tolerance = 3 * (0.09 / 200) ** 0.5
    for conformal in False, True:
        bounds = model.predict_interval(x_new, conformal=conformal)
        assert coverage(bounds, y_new) == pytest.approx(0.9, abs=tolerance)
    sets = BayesianClassifier(**QUICK).fit(x, y > 0).predict_set(x_new)
    assert sets[np.arange(3000), 1 * (y_new > 0)].mean() == pytest.approx(0.9, abs=tolerance)


@pytest.mark.slow
def test_an_estimator_is_right_for_known_customers_and_for_new_ones():
    generator = np.random.default_rng(0)
    customers = Customers(generator, 150)
    (x, y, who), later, new = (
        customers.rows(6),
        customers.rows(10),
        Customers(generator, 2000).rows(1),
    )
    model = pickle.loads(pickle.dumps(BayesianRegressor(**QUICK).fit(x, y)))
    tolerance = 3 * (0.09 / 150) ** 0.5
    for conformal in False, True:
        widths = []
        for x_test, y_test, _ in later, new:
            bounds = model.predict_interval(x_test, conformal=conformal)
            assert coverage(bounds, y_test) == pytest.approx(0.9, abs=tolerance)
            widths.append(np.diff(bounds).mean())
        assert widths[0] < 0.7 * widths[1]

    # With noise in the traits nothing shows the customers, and the user must name them.
    named = BayesianRegressor(**QUICK).fit(x + 0.1 * generator.normal(size=x.shape), y, groups=who)
    assert coverage(named.predict_interval(new[0]), new[1]) == pytest.approx(0.9, abs=tolerance)


@pytest.mark.slow
def test_a_run_with_an_id_tests_reports_and_exports_both_kinds(cli):
    generator = np.random.default_rng(0)

    def table(customers, each, first_id):
        x, y, who = customers.rows(each)
        return pd.DataFrame({"customer_id": first_id + who, "amount": x[:, -1], "y": y})

    customers = Customers(generator, 80)
    table(customers, 12, 0).to_csv("t.csv", index=False)
    mixed = pd.concat([table(customers, 5, 0), table(Customers(generator, 400), 1, 1000)])
    mixed.to_csv("new.csv", index=False)
    flags = "--model=table", "--components=5", "--hidden=16", "--beta=0.01", "--epochs=30"
    assert "80 groups" in cli("train", "--data=t.csv", "--target=y", *flags, "--out=run")
    assert "The figures are for new groups, of which 12 were held out" in cli("evaluate", "run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["groups"]["other"]["rmse"] < 0.5 < 1 < metrics["rmse"]

    Path("t.csv").unlink()
    cli("predict", "run", "new.csv", "--conformal", "--out=out.csv")
    predicted = pd.read_csv("out.csv")
    covered = (predicted.lower <= mixed.y.to_numpy()) & (mixed.y.to_numpy() <= predicted.upper)
    assert min(covered[:400].mean(), covered[400:].mean()) > 0.75
    assert predicted["std"][:400].max() < predicted["std"][400:].median()

    runtime = pytest.importorskip("onnxruntime")
    cli("export", "run", "--num-samples=5", "--out=m.onnx")
    inputs = bnn.open_run("run").schema.encode(mixed).numpy()
    (stds,) = runtime.InferenceSession("m.onnx").run(["std"], {"inputs": inputs})
    assert np.allclose(stds[:, 0], predicted["std"], rtol=0.5)
