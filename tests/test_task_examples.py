"""The examples of segmentation, forecasting, a bandit and counts, shrunk to run in seconds."""

import runpy
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bayesnn as bnn
from bayesnn import evaluation
from bayesnn.data.mnist import load_images
from tests.helpers import ROOT

pytestmark = pytest.mark.slow
segmentation, forecast, thompson = (
    SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))
    for name in ("segmentation", "forecast", "thompson")
)
VOID, PIXELS = segmentation.VOID, segmentation.LIKELIHOOD


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once, in tensors that torch's operators returned."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.live[leaf.untyped_storage()] = leaf.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture
def scenes():
    return segmentation.scenes(*load_images("mnist-sample", "test"), 4)


@pytest.fixture
def unet():
    return bnn.bayesianize(segmentation.UNet(), init_std=0.05)


def test_the_loss_sums_over_an_images_scored_pixels(unet, scenes):
    x, y = scenes
    logits, is_void = unet(x).detach().requires_grad_(), y == VOID
    loss = bnn.ELBOLoss(unet, PIXELS, num_data=1000)(logits, y)
    total = nn.functional.cross_entropy(
        logits.movedim(1, -1)[~is_void], y[~is_void], reduction="sum"
    )
    torch.testing.assert_close(loss, total / len(x) + bnn.kl_divergence(unet) / 1000)
    loss.backward()
    assert is_void.any()
    assert torch.equal((logits.grad == 0).all(1), is_void)


def test_a_trained_unet_gives_a_map_of_each_kind(unet, scenes, monkeypatch):
    x, y = scenes
    before = bnn.predict(unet, x, PIXELS, num_samples=4)
    segmentation.fit(unet, bnn.ELBOLoss, scenes, epochs=4)
    prediction = bnn.predict(unet, x, PIXELS, num_samples=4)
    assert prediction.log_prob(y, VOID).sum() > before.log_prob(y, VOID).sum()
    assert prediction.probs.shape == (4, 32, 32, 11)
    assert prediction.aleatoric.shape == prediction.epistemic.shape == y.shape
    assert prediction.epistemic.mean() > 0
    saved = []  # Rendering would take longer than the rest of this test.
    monkeypatch.setattr(segmentation.Figure, "savefig", lambda self, *_, **__: saved.append(self))
    segmentation.draw(x, y, prediction, "maps.png", rows=2)
    shapes = [image.get_array().shape for axes in saved[0].axes for image in axes.images]
    assert shapes == 10 * [(32, 32)]


def test_dense_metrics_are_those_of_the_scored_pixels(scenes):
    _, y = scenes
    probs = torch.randn(*y.shape, 11).softmax(-1)
    scored, on_digits = y != VOID, y < segmentation.BACKGROUND
    expected = evaluation.classification_metrics(probs[scored], y[scored])
    expected["accuracy on digits"] = (probs.argmax(-1) == y)[on_digits].double().mean().item()
    bins = evaluation.reliability(probs[scored], y[scored])
    probs[~scored] = torch.eye(11)[0]
    assert segmentation.score(probs, y) == pytest.approx(expected)
    torch.testing.assert_close(
        evaluation.reliability(probs, y, ignore_index=VOID), bins, equal_nan=True
    )


def test_dense_prediction_holds_no_more_for_more_draws(unet, scenes):
    peaks = []
    for num_samples in 8, 64:
        with PeakBytes() as memory:
            prediction = bnn.predict(unet, scenes[0][:2], PIXELS, num_samples=num_samples)
        peaks.append(memory.peak)
    assert prediction.probs.nbytes < peaks[1] <= peaks[0]


def test_a_path_holds_one_draw_and_the_next_path_another():
    model, draws = bnn.bayesianize(forecast.Forecaster(), init_std=0.1), []
    probe = torch.randn(1, forecast.WINDOW)
    # What the whole network makes of one fixed input tells its draws apart.
    model.register_forward_hook(lambda *_: draws.append(model.forward(probe).item()))
    past = torch.zeros(2, forecast.WINDOW)
    paths = [forecast.sample_path(model, bnn.GaussianLikelihood(), past) for _ in range(2)]
    first, second = torch.tensor(draws).view(2, forecast.HORIZON)
    assert len(first.unique()) == len(second.unique()) == 1
    assert first[0] != second[0]
    # Two rows share their past and their draw, so only the noise can part them.
    assert (paths[0][0] != paths[0][1]).all()


def test_intervals_widen_with_the_horizon_and_cover():
    series = torch.zeros(600)
    for now in range(1, len(series)):
        series[now] = 0.9 * series[now - 1] + 0.4 * torch.randn(())
    history, (past, future) = series[:380], forecast.windows(series[380:], forecast.HORIZON)
    past, future = past[::4], future[::4]
    model, likelihood = forecast.fit(history, epochs=20)
    sampled = torch.stack([forecast.sample_path(model, likelihood, past) for _ in range(50)])
    for paths in sampled, forecast.linear_paths(history, past, lags=1):
        scores = forecast.score(paths, future)
        first, third, last = scores["width"][[0, 2, -1]]
        assert 1.2 * first < third < last
        assert 0.75 < scores["coverage"].mean() < 0.98


def test_the_temperatures_load_in_order_of_time():
    pytest.importorskip("statsmodels")
    series = forecast.load_anomalies()
    assert len(series) == 12 * 61
    assert 1950 + series.argmax() // 12 in (1983, 1997)  # The two great El Niños.


def test_overdispersed_counts_score_better_under_the_negative_binomial():
    pytest.importorskip("statsmodels")
    counts = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/counts.py")))
    train, val, test = ((x[::10], y[::10]) for x, y in counts.load())
    predictions = [
        counts.network(kind(), train, test, epochs=8) for kind in counts.LIKELIHOODS.values()
    ]
    predictions += dict(counts.baselines(train, val, test)).values()
    poisson, *others = (-prediction.log_prob(test[1]).mean() for prediction in predictions)
    assert len(others) == 4
    assert max(others) < poisson - 0.3


def test_thompson_sampling_learns_which_arm_pays():
    rewards = thompson.play(*thompson.deal(0, 400), **thompson.AGENTS["Thompson, tempered"])
    assert set(rewards.tolist()) == {0, 1}
    assert rewards[:50].mean() < 0.3
    assert rewards[-100:].mean() > 0.4  # Chance is 0.1.
