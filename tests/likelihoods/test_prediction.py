"""What every prediction can do, against predicting from the same draws directly."""

import copy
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


SCORES = torch.tensor([0.5, 3.0, 1.0, 9.0, 1.5])
FACTORS = torch.tensor([1.0, 1.1, 1.5, 4.0, 1000.0])


def with_novelty(prediction, scores=SCORES):
    return prediction.with_novelty(scores, scores > 2)


def assert_novelty(prediction, scores=SCORES):
    assert_close(prediction.novelty.float(), scores)
    assert_close(prediction.unusual, scores > 2)


@pytest.mark.parametrize("name", ["novelty", "unusual"])
def test_missing_novelty_says_how_to_get_it(predict, name):
    prediction = predict(OUTPUTS)
    with_novelty(prediction)  # It is a copy.
    assert not hasattr(prediction, name)
    assert name not in prediction.summary()
    with pytest.raises(bnn.InputError, match="train_data="):
        getattr(prediction, name)


def test_novelty_is_no_field_and_comes_last_in_summaries(predict):
    plain = predict(OUTPUTS)
    assert_same(with_novelty(plain), plain)
    assert list(with_novelty(plain).summary(0.8)) == [*plain.summary(0.8), "novelty", "unusual"]
    expected = [*plain.exportable_summary(0.8), "novelty", "unusual"]
    assert list(with_novelty(plain).exportable_summary(0.8)) == expected
    with pytest.raises(bnn.InputError, match="each of 5 examples"):
        with_novelty(plain, SCORES[:4])


def test_novelty_follows_its_examples(predict):
    prediction, rows = with_novelty(predict(OUTPUTS)), torch.tensor([3, 0])
    assert_novelty(prediction.take(rows), SCORES[rows])
    assert_novelty(prediction.take(SCORES > 99), SCORES[:0])
    assert_novelty(Prediction.cat([prediction.take(slice(2)), prediction.take(slice(2, None))]))
    other, condition = with_novelty(predict(-OUTPUTS), 2 * SCORES), torch.arange(5) < 2
    assert_novelty(prediction.where(condition, other), SCORES.where(condition, 2 * SCORES))
    assert_novelty(prediction.to(torch.float64))
    assert prediction.to(torch.float64).novelty.dtype == torch.float64
    assert_novelty(copy.deepcopy(prediction.map(torch.detach)))
    assert_novelty(prediction.widened(FACTORS))


def test_pooling_averages_novelty_and_merging_needs_it_in_every_part(predict):
    plain = predict(OUTPUTS)
    pooled = Prediction.pool(with_novelty(plain, SCORES * k) for k in (0.1, 1, 1.9))
    assert_novelty(pooled)
    for merge in Prediction.cat, Prediction.pool:
        assert not hasattr(merge([with_novelty(plain), plain]), "novelty")


def test_novelty_survives_changes_of_a_number():
    prediction = with_novelty(LIKELIHOODS["gaussian"].combine([OUTPUTS]))
    assert_novelty(prediction.affine(3, -2).with_noise(torch.tensor(0.1)).exp().broadcast())
    assert_novelty(prediction.map(lambda field: field[:2, :, 0]))


@pytest.mark.parametrize("name", [name for name in LIKELIHOODS if name != "function"])
def test_novelty_and_widening_pickle(name):
    prediction = with_novelty(LIKELIHOODS[name].combine([OUTPUTS]).widened(FACTORS))
    assert_close(pickle.loads(pickle.dumps(prediction)).summary(), prediction.summary())
    assert len(prediction) == len(prediction._fields)


@pytest.mark.slow
def test_novelty_and_widening_survive_a_saved_export():
    class Model(torch.nn.Module):
        def forward(self, outputs, scores):
            names = "categorical", "bernoulli", "gaussian", "student", "counts"
            each = [LIKELIHOODS[name].combine([outputs]) for name in names]
            return [with_novelty(p.widened(1 + scores), scores) for p in [*each, each[2].exp()]]

    torch.export.save(torch.export.export(Model(), (OUTPUTS, SCORES)), "model.pt2")
    loaded = torch.export.load("model.pt2").module()(OUTPUTS, SCORES)
    for actual, expected in zip(loaded, Model()(OUTPUTS, SCORES), strict=True):
        assert_same(actual, expected)
        assert_close(actual.summary(), expected.summary())


def test_widening_divides_the_logits():
    logits = OUTPUTS[:1]
    for likelihood in LIKELIHOODS["categorical"], LIKELIHOODS["bernoulli"]:
        expected = likelihood.combine([logits / FACTORS[:, None]])
        assert_close(likelihood.combine([logits]).widened(FACTORS).probs, expected.probs)


def test_widening_keeps_labels_and_adds_epistemic_entropy():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, 2000, 5, generator=generator) * torch.logspace(-4, 1, 2000)[:, None]
    narrow = LIKELIHOODS["categorical"].combine([logits])
    wide = narrow.widened(FACTORS.repeat(400))
    assert torch.equal(wide.probs.argmax(1), narrow.probs.argmax(1))
    assert_close(wide.aleatoric, narrow.aleatoric)
    assert (wide.epistemic >= narrow.epistemic - 1e-6).all()
    assert_close(wide.entropy, torch.distributions.Categorical(wide.probs).entropy())


@pytest.mark.parametrize("name", ["gaussian", "student", "counts", "positive"])
def test_widening_keeps_means_and_adds_epistemic_variance(name):
    narrow = LIKELIHOODS.get(name, LIKELIHOODS["gaussian"]).combine([2 + OUTPUTS / 9])
    narrow = narrow.exp() if name == "positive" else narrow
    wide = narrow.widened(FACTORS)
    assert_close(wide.means, narrow.means)
    assert_close(wide.aleatoric, narrow.aleatoric)
    # The fields alone are the whole distribution.
    assert_close(wide.std, type(wide)(*wide).std)
    added = (FACTORS[:3, None].square() - 1) * narrow.aleatoric[:3]
    assert_close(wide.epistemic[:3], narrow.epistemic[:3] + added)
    widths = [upper - lower for lower, upper in (narrow.interval(0.9), wide.interval(0.9))]
    assert (widths[1][2:] > widths[0][2:]).all()
    assert_close(wide.take(slice(1, 3)).epistemic, wide.epistemic[1:3])
    assert_close(Prediction.cat([narrow, wide]).epistemic[:5], narrow.epistemic)
    assert_close(wide.widened(FACTORS).aleatoric[:3], narrow.aleatoric[:3])


@pytest.mark.slow
def test_conformal_bounds_import_no_scipy_or_pandas():
    code = (
        "import sys, bayesnn.evaluation.conformal; assert not {'scipy', 'pandas'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
