"""What an analyst reads: the comparison with the baselines, and the tables that back it."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

import bayesnn as bnn
from bayesnn.evaluation.regression import RegressionScores
from bayesnn.likelihoods import CountPrediction
from bayesnn.reports import baselines, evaluate, plots, scores, verdict
from tests.helpers import Z
from tests.reports.reading import body, metrics, numbers, section, tables, text

QUICK = "--method=plain", "--epochs=15", "--lr=0.02"


def churn(strength, count=500):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(count, 2)), columns=["a", "b"])
    leaves = strength * table.a + generator.logistic(size=count) > 2.2 + strength / 4
    return table.assign(y=np.where(leaves, "<left>", "stayed"))


def held_out():
    run = bnn.open_run("run")
    x, y = evaluate.read_splits(Path("run"), run.config, run.info).test
    return run.predict(x), run.in_user_units(y)


def test_a_model_that_never_finds_the_rare_class_is_told_so(judge):
    table = churn(0).assign(key=[f"k{i}" for i in range(500)], country="fr", note=1.5)
    findings = judge(table, *QUICK, "--model=linear", "--drop=note", "--epochs=40", "--lr=0.1")
    count = int((held_out()[1] == 0).sum())
    assert findings[0].startswith(
        "No, it does no better than a constant guess. It never finds “<left>”. "
        f"It finds 0 of {count} examples"
    )
    rows = tables("scores")[""]
    assert numbers(rows["Accuracy"]["(constant guess)"])[0] == round(100 - count / 3, 2)
    assert numbers(rows["AUC"]["(constant guess)"])[0] == 0.5
    assert "<left>" not in body()
    assert "does not read “key”, “country”." in text(body())
    assert "You left out “note”." in text(body())
    assert "not ranked" in section("columns")
    assert "<img" not in section("columns")
    for absent in "KL", "dashed line", "RMSE", "Split coverage":
        assert absent not in text(body())


def test_two_classes_have_scikit_learns_scores_at_each_threshold(judge):
    judge(churn(2), *QUICK)
    (prediction, y), result = held_out(), metrics()
    probs, is_rare = prediction.probs[:, 0], y == 0
    assert result["positive_class"] == "<left>"
    assert result["auc"] == pytest.approx(sk.roc_auc_score(is_rare, probs))
    assert result["average_precision"] == pytest.approx(sk.average_precision_score(is_rare, probs))
    rows = tables("by_threshold")[""]
    for threshold in 0.1, 0.5:
        for title, score in ("Recall", sk.recall_score), ("Precision", sk.precision_score):
            assert rows[str(threshold)][title] == f"{score(is_rare, probs > threshold):.1%}"
    assert rows["0.5"]["Found"] == tables("by_class")[""]["<left>"]["Found"]
    order = re.findall(r'<h2 id="(\w+)"', body())
    assert order[:4] == ["verdict", "scores", "by_class", "by_threshold"]
    assert order.index("ood") < order.index("specialists") < order.index("details")


def test_each_class_has_the_coverage_of_its_conformal_sets():
    labels, size = (torch.rand(3000) < 0.1).long(), 3000
    # Both classes are as easy, so that one threshold and one for each class agree.
    logits = torch.nn.functional.one_hot(labels) + torch.randn(size, 2)
    prediction = bnn.ClassPrediction.from_logits([logits[None]])
    for row in scores.by_class(prediction, labels, np.arange(size), ["a", "b"]):
        assert row["set_coverage"] == pytest.approx(0.9, abs=Z * (0.09 / row["count"]) ** 0.5)


def test_a_lower_rmse_of_a_baseline_or_a_biased_total_is_no_yes(judge):
    a, b, noise = np.random.default_rng(0).uniform(-1, 1, (3, 1000))
    table = pd.DataFrame({"a": a, "b": b, "y": 50 + 6 * a * b + noise})
    findings = judge(table, *QUICK, "--epochs=60", "--noise=constant")
    assert findings[0].startswith("Yes.")
    prediction, y = held_out()
    result = metrics()
    total = result["by_target"]["y"]["total"]
    assert [total["predicted"], total["actual"]] == pytest.approx(
        [prediction.mean.sum().item(), y.sum().item()]
    )

    result["rivals"]["linear model"]["by_target"]["y"]["rmse"] = 0.25
    finding = verdict.verdict(result)[0]
    assert (finding["tone"], finding["answer"]) == ("mixed", "On CRPS, but not on RMSE.")
    assert f"behind the linear model: {result['rmse']:.4g} against 0.25" in finding["reason"]

    def shift(run):
        target = run.predictor.target
        run.predictor.target = target._replace(center=[target.center[0] - 0.2])

    assert "Its total is too low." in judge(spoil=shift)[0]
    assert metrics()["verdict"][0]["tone"] != "good"
    assert metrics()["by_target"]["y"]["total"]["bias"] == pytest.approx(
        total["bias"] - 0.2 / y.mean().item(), abs=1e-6
    )


def zeros(count=400):
    a, noise = np.random.default_rng(0).normal(size=(2, count))
    return pd.DataFrame({"a": a, "y": np.where(a + noise > 1, 731 * np.exp(noise), 0).round()})


def test_an_actual_zero_is_shown_as_zero(judge):
    judge(table := zeros(), *QUICK, shows_data=True)
    galleries = metrics()["galleries"]
    labels = {int(e["name"]): e["label"] for e in galleries["mistakes"] + galleries["least_sure"]}
    assert "0" in labels.values()
    assert labels == {line: f"{table.y[line - 2]:.0f}" for line in labels}
    assert min(metrics()["examples"]["y"]["actual"]) == 0
    for line, row in tables("mistakes")[""].items():
        assert row["Actual"] == f"{table.y[int(line) - 2]:,.0f}"
        error = numbers(row["Predicted"])[0] - table.y[int(line) - 2]
        assert numbers(row["Error"]) == pytest.approx([abs(error)], rel=1e-3)
        assert row["Error"].endswith("too high" if error > 0 else "too low")


def test_heavy_tailed_claims_get_no_hasty_tie(judge):
    rng = np.random.default_rng(0)
    a = rng.normal(size=3000)
    y = rng.lognormal(7 + a / 4, 1.5) * (rng.random(3000) < 0.2)
    judge(pd.DataFrame({"a": a, "y": y}), *QUICK, "--likelihood=zero-inflated")
    result = metrics()
    scores = result["by_target"]["y"]
    # Just ahead of every baseline, with a lead that may be 3% of the CRPS.
    for other in result["constant"], *result["rivals"].values():
        theirs = other["by_target"]["y"]
        theirs |= {"crps": 1.001 * scores["crps"], "rmse": 1.001 * scores["rmse"]}
        theirs["crps_lead"] = [-0.01 * scores["crps"], 0.03 * scores["crps"]]
    assert verdict.verdict(result)[0]["answer"].startswith("Too few test rows to tell it from")
    del scores["zero_share"]
    assert verdict.verdict(result)[0]["answer"].startswith("No, it does no better")


def test_baselines_of_an_amount_with_many_zeros_beat_the_constant_guess(judge):
    judge(table := zeros(2000), *QUICK, "--likelihood=zero-inflated")
    result, (prediction, y) = metrics(), held_out()
    for rival in result["rivals"].values():
        assert rival["crps"] < result["constant"]["crps"]
        assert rival["split_coverage"]["90"] == pytest.approx(0.9, abs=0.05)
    assert f"“y” is zero in {(y == 0).double().mean():.1%} of the test" in section("scores")
    assert f"model expects {prediction.zero_probability.mean():.1%}" in section("scores")
    assert "above its own 90% interval" in section("scores")
    for entry in result["galleries"]["mistakes"]:  # Without --show-data, an error is only a band.
        error = table.y[int(entry["name"]) - 2] - prediction.mean[entry["index"], 0]
        size, side = abs(error) / entry["std"], "low" if error > 0 else "high"
        band = "up to 3" if size <= 3 else f"over {max(n for n in (3, 10, 30) if n < size)}"
        assert entry["error"] == f"{band} stds too {side}"


def test_baselines_of_amounts_get_the_tail_that_the_run_gets():
    rows, rng = 6000, torch.Generator().manual_seed(0)
    y = torch.empty(rows).log_normal_(0, 1.3, generator=rng) * (torch.arange(rows) % 2)
    means = y.mean().expand(rows)
    prediction = baselines._with_zeros([SimpleNamespace(y=y, y_val=y, val=means, test=means[:1])])
    for level in 0.75, 0.995:
        below = (y <= prediction.quantile(level).item()).double().mean().item()
        assert below == pytest.approx(level, abs=Z * (level * (1 - level) / rows) ** 0.5)


def test_advice_on_calibration_fits_how_the_run_uses_its_validation_rows():
    def advice(pools):
        recipe = {"is_calibrated": True, "pools_validation": pools}
        return verdict._calibration_advice({"recipe": recipe})

    assert advice(True) == "Add rows to the table, so that it calibrates on more."
    assert "larger --val-fraction" in advice(False)


def test_a_mass_at_one_value_is_not_compared_with_a_density(judge, monkeypatch):
    monkeypatch.setattr(RegressionScores, "has_ties", True)
    assert "NLL" not in judge(zeros(), *QUICK)[0]
    assert tables("details")["y"]["NLL"]["(linear model)"] == "-"


def test_ties_make_right_intervals_cover_more_which_is_no_fault(judge):
    a = np.random.default_rng(0).normal(size=1500)
    table = pd.DataFrame({"a": a, "y": np.random.default_rng(1).poisson(0.1 * np.exp(a / 2))})
    findings = judge(table, *QUICK, "--model=linear", "--likelihood=poisson", "--task=regression")
    assert metrics()["intervals"]["coverage.90"][0] > 0.95
    assert findings[1].startswith("Yes.")
    assert "Split coverage" in section("calibration")


def test_a_tie_counts_by_the_share_of_it_that_is_inside():
    prediction = CountPrediction(torch.full((1, 1), 0.1), torch.tensor(1e-9)).broadcast()
    result = bnn.evaluation.regression_metrics(prediction, torch.zeros(1))
    zero = np.exp(-0.1)
    assert result["coverage"]["90"] == 1
    assert result["split_coverage"]["90"] == pytest.approx((zero - 0.05) / zero, rel=1e-4)
    assert result["split_coverage"]["50"] == pytest.approx(0.5 / zero, rel=1e-4)


def test_the_constant_guess_has_the_crps_of_the_training_targets():
    train, test = (torch.randn(n, 2).double().relu() for n in (30, 7))
    expected = (train[:, None] - test).abs().mean(0) - (train[:, None] - train).abs().mean(
        (0, 1)
    ) / 2
    np.testing.assert_allclose(baselines.constant_crps(train, test, torch.ones(30)), expected)
    counts = torch.randint(1, 5, (30,))
    copies = train.repeat_interleave(counts, 0)
    np.testing.assert_allclose(
        baselines.constant_crps(train, test, counts),
        baselines.constant_crps(copies, test, torch.ones(len(copies))),
    )


def test_a_total_of_a_few_cells_is_not_stored():
    y = torch.zeros(50, 1).double().index_fill(0, torch.tensor(3), 7391)
    rows = RegressionScores.of(bnn.RegressionPrediction(torch.ones(1, 50, 1), torch.ones(1)), y)
    assert "total" not in scores.of_numbers(rows, y, np.arange(50), ["y"])["by_target"]["y"]


def test_only_columns_that_differ_from_zero_are_ranked():
    entries = [("noisy", 0.5, 0.4), ("sure", 0.2, 0.02), ("idle", 0.0, 0.0)]
    columns = [{"column": name, "nll_rise": rise, "se": se} for name, rise, se in entries]
    (axes,), caption = plots.columns({"run": {"columns": columns}})
    assert [label.get_text() for label in axes.get_yticklabels()] == ["sure"]
    assert caption.startswith("The model relies on “sure”. ")
    assert caption.endswith("not ranked: “idle”, “noisy”.")


@pytest.mark.parametrize("ratio", [3, 11, 20, 40, 80, 500, 1e15])
def test_a_posteriors_axis_has_labels_that_do_not_overlap(ratio):
    quantiles = np.geomspace(0.45 / ratio, 0.45, 5).tolist()
    layer = {"name": "from_bins.weight", "std": quantiles, "signal_to_noise": quantiles}
    axes = plots.posterior({"run": {"posterior": {"layers": [layer]}}}).panels[0]
    axes.figure.draw_without_rendering()
    low, high = axes.get_xlim()
    boxes = [
        label.get_window_extent()
        for label in axes.get_xticklabels(which="both")
        if label.get_text() and low <= label.get_position()[0] <= high
    ]
    assert len(boxes) >= 2
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
