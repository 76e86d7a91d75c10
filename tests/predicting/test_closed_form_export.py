"""The closed form in ONNX Runtime, and through the public calls."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.laplace import curvature
from bayesnn.predicting.moments.noise import square_root
from tests.laplace.zoo import Net
from tests.predicting.test_closed_form import BETWEEN, with_posterior

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")


def classifier():
    backbone = nn.Conv1d(2, 3, 2), nn.MaxPool1d(2), nn.Flatten()
    hidden = nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Dropout()
    more = nn.Linear(5, 5), nn.LayerNorm(5), nn.GELU()
    return nn.Sequential(*backbone, *hidden, *more, nn.Linear(5, 3), nn.LogSoftmax(1)).eval()


def assert_exports(model, x, field, likelihood=None):
    onnxruntime = pytest.importorskip("onnxruntime")
    bnn.export_onnx(model, "model.onnx", x[:3], likelihood, method="moments")
    session = onnxruntime.InferenceSession("model.onnx")
    for rows in x[:1], x:
        expected = bnn.predict(model, rows, likelihood, method="moments")
        for name in field, "epistemic":
            (actual,) = session.run([name], {"inputs": rows.numpy()})
            assert_close(torch.from_numpy(actual), getattr(expected, name), rtol=1e-3, atol=1e-4)
    return session


@pytest.mark.slow
@pytest.mark.parametrize("max_full_values", [0, 2**24], ids=["kronecker", "full"])
@pytest.mark.parametrize("include", [None, nn.Linear], ids=["last layer", "dense layers"])
def test_a_classifier_exports(include, max_full_values, monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", max_full_values)
    x = torch.randn(10, 2, 5)
    model = bnn.fit_posterior(classifier(), (x, torch.arange(10) % 3), include=include)
    assert_exports(model, torch.randn(7, 2, 5), "probs")


@pytest.mark.slow
def test_every_rule_exports():
    def through_all(net, x):
        h = net.a(x)
        parts = [
            *net.modules_between,
            *(f for f in BETWEEN.values() if not isinstance(f, nn.Module)),
        ]
        return net.score(sum(part(h.clone()) for part in parts) / len(parts)).squeeze(-1)

    modules = nn.ModuleList(f for f in BETWEEN.values() if isinstance(f, nn.Module))
    model = with_posterior(Net(through_all, modules_between=lambda: modules), ["a", "score"])
    assert_exports(model, torch.randn(7, 4), "mean", bnn.GaussianLikelihood(0.1))


@pytest.mark.slow
@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_last_layer_on_any_number_of_tokens_exports(is_pooled):
    def tagger(net, tokens):
        logits = net.head(net.embed(tokens))
        return logits.mean(1) if is_pooled else F.log_softmax(logits, -1)

    model = with_posterior(Net(tagger, embed=lambda: nn.Embedding(9, 4)), ["head"])
    likelihood, longer = bnn.CategoricalLikelihood(class_dim=-1), torch.randint(9, (2, 11))
    session = assert_exports(model, torch.randint(9, (7, 5)), "probs", likelihood)
    expected = bnn.predict(model, longer, likelihood, method="moments").probs
    assert_close(torch.from_numpy(session.run(["probs"], {"inputs": longer.numpy()})[0]), expected)


@pytest.mark.slow
def test_what_needs_autograd_is_named_and_not_exported():
    pytest.importorskip("onnxruntime")
    model = with_posterior(classifier(), ["0", "10"])
    with pytest.raises(bnn.InputError, match="max_pool1d"):
        bnn.export_onnx(model, "model.onnx", torch.randn(3, 2, 5), method="moments")


@pytest.mark.parametrize("rank", [0, 2, 5])
def test_the_exported_factor_is_choleskys(rank, monkeypatch):
    root = torch.randn(4, 5, rank, dtype=torch.float64)
    expected = square_root(root @ root.mT, root)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    actual = square_root(root @ root.mT, root)
    assert_close(actual, expected, rtol=0, atol=1e-6)
    assert_close(actual.mT @ actual, root @ root.mT, rtol=0, atol=1e-6)


@pytest.mark.parametrize("include", [nn.Linear, "*"], ids=["by rules", "by autograd"])
def test_calibrate_takes_it_and_scores_novelty_from_the_same_pass(include):
    x, y = torch.randn(200, 2, 5), torch.arange(200) % 3
    model = bnn.fit_posterior(classifier(), (x[:30], y[:30]), include=include)
    predictor = bnn.calibrate(model, (x[100:], y[100:]), train_data=(x[:100], y[:100]))
    assert predictor.method == "moments"
    near, far = predictor(x[100:]), predictor(10 * x[100:])
    assert far.novelty.mean() > near.novelty.mean()
    assert_close(near.novelty, predictor.predict(x[100:], 2, method="draws").novelty)
    assert_close(predictor(x[100:101]).probs, near.probs[:1])
    assert not near.novelty.requires_grad


@pytest.mark.slow
def test_it_runs_inside_compiled_code():
    model, x = with_posterior(classifier(), ["3", "7", "10"]), torch.randn(4, 2, 5)
    predictor = bnn.Predictor(model, method="moments")
    assert_close(torch.compile(predictor, backend="eager")(x).probs, predictor(x).probs)
