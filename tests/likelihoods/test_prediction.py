"""What every prediction can do, against predicting from the same draws directly."""

import pickle
import subprocess
import sys

import pytest
import torch
from scipy import stats
from torch.distributions import Laplace
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.likelihoods import Prediction, as_likelihood

LIKELIHOODS = {
    "categorical": bnn.CategoricalLikelihood(),
    "bernoulli": bnn.BernoulliLikelihood(),
    "gaussian": bnn.GaussianLikelihood(0.5),
    "student": bnn.StudentTLikelihood(scale=0.5),
    "counts": bnn.NegativeBinomialLikelihood(0.5),
    "function": as_likelihood(lambda output: Laplace(output, 1.0)),
}
OUTPUTS = torch.randn(6, 5, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=LIKELIHOODS)
def predict(request):
    return lambda outputs: LIKELIHOODS[request.param].combine([outputs])


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert_close(actual.tensors(), expected.tensors())


@pytest.mark.parametrize("rows", [slice(1, 3), torch.tensor([4, 0]), torch.arange(5) % 2 == 0])
def test_take_selects_examples(predict, rows):
    assert_same(predict(OUTPUTS).take(rows), predict(OUTPUTS[:, rows]))


def test_cat_joins_examples(predict):
    assert_same(Prediction.cat(map(predict, OUTPUTS.split(2, 1))), predict(OUTPUTS))


def test_pool_joins_draws(predict):
    assert_same(Prediction.pool(map(predict, OUTPUTS.split(2))), predict(OUTPUTS))
    assert_same(Prediction.pool(map(predict, OUTPUTS.split([1, 5])), [1, 5]), predict(OUTPUTS))


def test_different_families_or_likelihoods_are_not_merged():
    real, counts = (LIKELIHOODS[name].combine([OUTPUTS]) for name in ("gaussian", "counts"))
    classes, binary = (LIKELIHOODS[n].combine([OUTPUTS]) for n in ("categorical", "bernoulli"))
    narrow = LIKELIHOODS["function"].combine([OUTPUTS])
    wide = as_likelihood(lambda output: Laplace(output, 9.0)).combine([OUTPUTS])
    for pair in (real, counts), (real, real.exp()), (classes, binary), (narrow, wide):
        for merge in Prediction.cat, Prediction.pool:
            with pytest.raises(bnn.InputError, match="cannot be merged"):
                merge(pair)
    again = as_likelihood(LIKELIHOODS["function"].function).combine([OUTPUTS])
    assert_close(Prediction.pool([narrow, again]).std, narrow.std)


def test_pool_drops_no_part_and_needs_one(predict):
    with pytest.raises(ValueError, match="shorter"):
        Prediction.pool(map(predict, OUTPUTS.split(2)), [2, 2])
    with pytest.raises(bnn.InputError, match="no predictions"):
        Prediction.pool([])


def test_where_chooses_for_each_example(predict):
    condition = torch.arange(5) < 2
    expected = predict(OUTPUTS.where(condition[:, None], -OUTPUTS))
    assert_same(predict(OUTPUTS).where(condition, predict(-OUTPUTS)), expected)


def test_the_summary_has_a_row_for_each_example_in_the_chosen_dtype(predict):
    prediction = predict(OUTPUTS).to(torch.float64)
    summary = prediction.summary(0.8)
    assert {(len(values), values.dtype) for values in summary.values()} == {(5, torch.float64)}
    assert_close(summary["epistemic"], prediction.epistemic)
    if "probs" not in summary:
        assert_close((summary["lower"], summary["upper"]), prediction.interval(0.8))


def test_one_noise_for_all_examples_survives_take_and_cat():
    prediction = bnn.RegressionPrediction(OUTPUTS, torch.tensor(0.5))
    parts = prediction.take(slice(2)), prediction.take(slice(2, None))
    assert_close(Prediction.cat(parts).std, prediction.std)


@pytest.mark.parametrize("name", ["gaussian", "student"])
def test_affine_moves_the_quantiles(name):
    prediction = LIKELIHOODS[name].combine([OUTPUTS])
    assert_close(prediction.affine(3, 2).quantile(0.2), 3 + 2 * prediction.quantile(0.2))
    assert_close(prediction.affine(3, -2).quantile(0.2), 3 - 2 * prediction.quantile(0.8))
    assert_close(prediction.with_noise(2 * prediction.noise).aleatoric, 4 * prediction.aleatoric)


def test_affine_refuses_a_family_that_it_would_change():
    counts, real = (LIKELIHOODS[name].combine([OUTPUTS]) for name in ("counts", "gaussian"))
    for prediction in counts, real.exp():
        with pytest.raises(bnn.InputError, match="cannot be shifted"):
            prediction.affine(3, 2)


def test_exp_gives_the_log_normal():
    prediction = bnn.RegressionPrediction(torch.tensor([[0.3]]), torch.tensor([[0.7]])).exp()
    reference = stats.lognorm(0.7, scale=torch.tensor(0.3).exp().item())
    actual = [prediction.mean.item(), prediction.std.item(), prediction.quantile(0.9).item()]
    assert actual == pytest.approx([reference.mean(), reference.std(), reference.ppf(0.9)], 1e-5)
    with pytest.raises(bnn.InputError, match="already"):
        prediction.exp()


def test_a_log_normal_prediction_survives_a_saved_export():
    class Model(torch.nn.Module):
        def forward(self, means):
            return bnn.RegressionPrediction(means, means.abs()).exp()

    torch.export.save(torch.export.export(Model(), (OUTPUTS,)), "model.pt2")
    assert_same(torch.export.load("model.pt2").module()(OUTPUTS), Model()(OUTPUTS))


@pytest.mark.parametrize("name", [name for name in LIKELIHOODS if name != "function"])
def test_a_family_is_a_named_tuple_that_pickles(name):
    prediction = LIKELIHOODS[name].combine([OUTPUTS])
    assert_same(type(prediction)(**prediction._asdict()), prediction)
    assert_same(pickle.loads(pickle.dumps(prediction)), prediction)


@pytest.mark.slow
def test_conformal_bounds_import_no_scipy_or_pandas():
    code = (
        "import sys, bayesnn.evaluation.conformal; assert not {'scipy', 'pandas'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
