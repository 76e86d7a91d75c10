"""Moments, novelty and widening, from training to each command's output."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.pipeline import calibrating
from bayesnn.sklearn import BayesianRegressor
from tests.groups.tables import Customers
from tests.helpers import Z, write_digits

SMALL = {"epochs": 3, "components": 5, "hidden": [16], "beta": 0.1, "progress": False}


def people(count, seed):
    """Weight follows height, so a short and heavy person is odd, though neither value is."""
    height, rest, noise = np.random.default_rng(seed).normal(size=(3, count))
    frame = pd.DataFrame({"height": 170 + 10 * height, "weight": 70 + 10 * height + 2 * rest})
    return frame, height + noise


ODD = pd.DataFrame({"height": [155, 170, 999], "weight": [85, 70, 70]})


@pytest.fixture
def predict(cli):
    def command(*flags, source="t.csv"):
        said = cli("predict", "run", source, "--out=out.csv", *flags)
        return pd.read_csv("out.csv").fillna(""), said

    return command


def test_a_run_predicts_by_moments_unless_asked_for_draws(trained, predict):
    trained("--beta=1")
    run = bnn.open_run("run")
    assert run.predictor.method == "moments"
    assert "predicts by moments" in str(run.predictor)
    x = run.schema.encode(pd.read_csv("t.csv"))
    for flags, options in (
        ([], {"method": "moments"}),
        (["--method=draws"], {"seed": 0}),
        (["--num-samples=32"], {"seed": 0}),
        (["--seed=3"], {"seed": 3}),
        (["--method=moments", "--num-samples=3"], {"method": "moments"}),
    ):
        table, said = predict(*flags)
        expected = bnn.predict(run.predictor, x, **options)
        assert table.prediction.to_numpy() == pytest.approx(expected.mean[:, 0].numpy(), rel=1e-6)
        assert table.novelty.to_numpy() == pytest.approx(expected.novelty.numpy(), rel=1e-5)
        assert ("Ignoring num_samples" in said) == (len(flags) == 2)
    assert torch.equal(run.predict(x).mean, run.predict(x).mean)
    assert not torch.equal(run.predict(x, 32).mean, run.predict(x, 32).mean)


def test_conformal_bounds_come_from_the_runs_own_method(trained, predict):
    trained("--beta=1")
    flags = "--conformal", "--level=0.5"
    table, said = predict(*flags, "--method=draws")
    assert "Ignoring method" in said
    assert table.prediction.equals(predict()[0].prediction)


def test_only_a_calibrated_run_widens(trained):
    far = torch.tensor([[30.0, 1, 1]])
    for out, flag in ("calibrated", "--calibrate"), ("elbo", "--no-calibrate"):
        run = bnn.open_run(trained("--beta=1", flag, out=out))
        prediction, narrow = run.predict(far), run.without_novelty().predict(far)
        assert prediction.unusual.all()
        assert_close(prediction.mean, narrow.mean)
        assert torch.equal(prediction.std, narrow.std) == (out == "elbo")
        assert prediction.std >= narrow.std


def test_images_get_novelty_after_the_released_columns(trained, predict):
    trained(digits=True)
    np.save("noise.npy", np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8))
    table, said = predict(source="noise.npy")
    assert list(table)[-3:] == ["epistemic", "novelty", "unusual"]
    assert table.unusual.tolist() == ["yes"] * 5
    assert "5 of 5 image(s) are unlike the training images" in said


def test_a_certified_run_keeps_to_draws_and_has_novelty_with_no_validation_rows(cli):
    write_digits("data")
    cli("certify", "--data-dir=data", "--model=linear", "--epochs=1", "--num-passes=1", "--out=run")
    run = bnn.open_run("run")
    assert (run.predictor.method, run.predictor.widens) == ("draws", False)
    assert run.predict(torch.rand(3, 1, 28, 28)).unusual.all()


def test_a_table_flags_odd_combinations_and_one_familiar_row_in_twenty(cli, predict):
    frame, y = people(2000, 0)
    frame.assign(y=y).to_csv("t.csv", index=False)
    Path("small.yaml").write_text(str(SMALL))
    cli("train", "--data=t.csv", "--target=y", "--config=small.yaml", "--out=run")
    pd.concat([ODD, people(2000, 1)[0]]).to_csv("new.csv", index=False)
    table, said = predict(source="new.csv")
    assert table.unusual[:3].tolist() == ["(combination)", "", "height"]
    assert "odd combinations of usual values" in said
    # One fold of the 1,700 rows sets the threshold.
    error = (0.05 * 0.95 * (1 / 340 + 1 / 2000)) ** 0.5
    assert (table.unusual[3:] != "").mean() == pytest.approx(0.05, abs=3 * error)


def test_an_estimator_has_the_same_and_draws_when_given_their_number():
    model = BayesianRegressor(**SMALL).fit(*people(500, 0))
    assert model.unusual_columns(ODD).tolist() == ["(combination)", "", "height"]
    assert model.predict_distribution(ODD).unusual.tolist() == [True, False, True]
    odd, usual, wild = model.novelty(ODD)
    assert usual < 2 < min(odd, wild)
    assert len(model.set_params(num_samples=60).predict_distribution(ODD).means) == 60


def test_new_and_known_groups_share_a_method_and_each_have_novelty(monkeypatch):
    def choose(predictor, _):
        predictor.method = next(methods)
        return predictor.method

    methods = iter(["moments", "draws"])
    monkeypatch.setattr(calibrating, "choose_method", choose)
    x, y, _ = Customers(np.random.default_rng(0), 60).rows(6)
    model = BayesianRegressor(**SMALL).fit(x, y)
    predictor = model.model_.predictor
    assert (predictor.method, predictor.known.method) == ("draws", "draws")
    rows = pd.DataFrame(x[0] + np.array([[0] * 6, [0] * 5 + [20], [0.1] * 6, [20] * 6])).add_prefix(
        "x"
    )
    assert predictor.is_known(rows).tolist() == [True, True, False, False]
    usual, odd = model.novelty(rows.to_numpy()).reshape(2, 2).T
    assert (odd > 2 * usual).all()


def test_a_released_run_has_no_novelty_but_can_predict_by_moments(released, cli):
    released("images")
    np.save("x.npy", np.zeros((2, *bnn.open_run("run").schema.input_shape), np.uint8))
    tables = []
    for flag in "--method=moments", "--num-samples=400":
        cli("predict", "run", "x.npy", "--out=out.csv", flag)
        tables.append(pd.read_csv("out.csv").filter(like="prob_"))
        assert list(pd.read_csv("out.csv"))[-1] == "epistemic"
    assert np.allclose(*tables, atol=Z * 0.5 / 20)


@pytest.mark.slow
def test_the_evaluation_sets_novelty_beside_the_uncertainties(trained, cli):
    from sklearn.metrics import roc_auc_score

    from bayesnn.data.mnist import load_images

    trained(digits=True)
    output = cli("evaluate", "run", "--ood=fashion-mnist-sample")
    metrics, run = json.loads(Path("run/metrics.json").read_text()), bnn.open_run("run")
    sets = load_images("mnist", "test", "data"), load_images("fashion-mnist-sample", "test")
    test, other = (run.predict(x) for x, _ in sets)
    scores, ood = torch.cat([test.novelty, other.novelty]), metrics["ood"]
    assert ood["auroc_novelty"] == pytest.approx(
        roc_auc_score(np.arange(len(scores)) >= 100, scores)
    )
    assert [ood["false_alarms"], ood["flagged"]] == [
        p.unusual.double().mean() for p in (test, other)
    ]
    assert metrics["nll"] == pytest.approx(-test.log_prob(sets[0][1]).mean().item(), rel=1e-5)
    for text in " ".join(output.split()), Path("run/report.html").read_text():
        assert "OOD AUROC, by novelty" in text
        assert "Novelty comes from the data, and not from the ELBO" in text
    assert metrics["predicted_by"]["title"] == "moments"
    assert "It predicts by moments" in Path("run/report.html").read_text()
    assert "20 draws" in cli("evaluate", "run", "--ood=noise", "--method=draws")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "method"), [([], "moments"), (["--num-samples=4"], "draws")])
def test_an_export_has_the_method_and_the_novelty(trained, cli, flags, method):
    onnxruntime = pytest.importorskip("onnxruntime")
    trained("--beta=1")
    cli("export", "run", "--out=run.onnx", *flags)
    session, x = onnxruntime.InferenceSession("run.onnx"), torch.tensor([[0.0, 1, 0], [9, 1, 1]])
    assert json.loads(session.get_modelmeta().custom_metadata_map["bayesnn"])["method"] == method
    novelty, unusual, std = session.run(["novelty", "unusual", "std"], {"inputs": x.numpy()})
    expected = bnn.open_run("run").predict(x)
    assert novelty == pytest.approx(expected.novelty.numpy(), rel=1e-3)
    assert unusual.tolist() == expected.unusual.tolist()
    assert method == "draws" or std == pytest.approx(expected.std.numpy(), rel=1e-3)


@pytest.mark.slow
def test_a_run_that_has_not_converged_says_so(train, cli):
    assert "has not converged" in train("--beta=1", "--epochs=2")
    assert "raise epochs" in cli("evaluate", "run", "--num-samples=2")
