"""The novelty score: its distances, its false alarms, what it notices, and what it stores."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from scipy.spatial.distance import cdist
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.predicting.novelty import Novelty, widened, widened_logits
from bayesnn.predicting.novelty.clusters import Sizes
from bayesnn.predicting.novelty.distances import Distances


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(width, hidden=16):
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 3))


def fitted(model, train, val=None, labels=None):
    targets = torch.zeros(len(train)) if labels is None else labels
    batches = list(zip(train.split(256), targets.split(256), strict=True))
    val = [] if val is None else val.split(256)
    return Novelty.fit(model, model, batches, val, has_classes=labels is not None)


def scores_of(novelty, model, inputs):
    with novelty.watching(model) as scores:
        model(inputs)
    return scores()


def share_flagged(novelty, model, inputs):
    return (scores_of(novelty, model, inputs) > 2).float().mean().item()


@pytest.mark.parametrize("rank", [2, 5])
def test_a_distance_is_mahalanobis_to_the_nearest_class(rank):
    labels, mixing = torch.arange(600) % 3, torch.randn(2, 6) / 3
    rows = (
        torch.randn(600, 2) @ mixing
        + torch.randn(600, 6) / 2
        + 9 * (torch.eye(3).repeat(1, 2))[labels]
    )
    distances = Distances.fit(rows, labels, [6], [False], Sizes(rank, 3, 3))
    new = 4 * torch.randn(50, 6)

    variances = rows.var(0, correction=0)
    x, y = ((each / (variances + 0.1 * variances.median()).sqrt()).numpy() for each in (rows, new))
    means = np.stack([x[labels == label].mean(0) for label in range(3)])
    values, axes = np.linalg.eigh(np.cov((x - means[labels]).T, bias=True))
    values[:-rank] = values[:-rank].mean()
    precision = axes / (values + 0.003 * x.var(0).mean()) @ axes.T
    expected = cdist(y, means, "mahalanobis", VI=precision).min(1) ** 2 / 6
    assert distances(new)[:, 0].exp().numpy() == pytest.approx(expected, rel=1e-3)


def test_wide_layers_side_by_side_have_their_own_distances():
    rows = torch.randn(300, 4) @ torch.randn(4, 205) + torch.randn(300, 205) / 9
    sizes, new = Sizes(4, 1, 1), torch.randn(9, 205)
    both = Distances.fit(rows, None, [5, 200], [False, True], sizes)(new)
    for index, columns in enumerate([slice(5), slice(5, None)]):
        alone = Distances.fit(rows[:, columns], None, [(5, 200)[index]], [bool(index)], sizes)
        assert_close(both[:, index::2], alone(new[:, columns]), rtol=0, atol=1e-3)
    assert both[:, 1].min() > 3  # The random search has found the four axes that matter.


def test_typical_rows_score_one_and_a_twentieth_are_flagged():
    model, x = mlp(8), torch.randn(9000, 8)
    novelty = fitted(model, x[:1000], x[1000:4000])
    assert scores_of(novelty, model, x[4000:]).median() == pytest.approx(1, abs=0.05)
    error = (0.05 * 0.95 * (1 / 3000 + 1 / 5000)) ** 0.5
    assert share_flagged(novelty, model, x[4000:]) == pytest.approx(0.05, abs=3 * error)


@pytest.mark.parametrize("num_val", [0, 50])
def test_training_rows_make_up_for_few_held_out_ones(num_val):
    model, new = mlp(30, 64), torch.randn(3000, 30)
    shares = [
        share_flagged(fitted(model, torch.randn(400, 30), torch.randn(num_val, 30)), model, new)
        for _ in range(6)
    ]
    # The quantile of 400 rows has a standard error of 1.1%, and that of 50 alone one of 3.1%.
    assert np.mean(shares) == pytest.approx(0.05, abs=3 * 0.012 / 6**0.5)
    assert np.std(shares) < 0.02


def test_held_out_rows_correct_training_rows_that_lie_nearer():
    model = mlp(30)
    novelty = fitted(model, torch.randn(600, 30), 1.3 * torch.randn(100, 30))
    assert share_flagged(novelty, model, 1.3 * torch.randn(3000, 30)) < 0.1


def test_sorted_rows_beyond_the_memory_limit_are_sampled_evenly(monkeypatch):
    monkeypatch.setattr("bayesnn.predicting.novelty.score._MAX_VALUES", 400 * (4 + 16))
    model, labels = mlp(4), torch.arange(2000) // 500
    x = torch.randn(2000, 4) + 20 * F.one_hot(labels)
    novelty = fitted(model, x, labels=labels)
    assert max(share_flagged(novelty, model, part) for part in x.split(500)) < 0.15
    assert share_flagged(novelty, model, torch.randn(50, 4) + 10) == 1


def test_it_notices_odd_combinations_of_usual_values():
    first, kind = torch.randn(900), F.one_hot(torch.arange(900) % 3)
    columns = [first, first + torch.randn(900) / 9, 1e4 * torch.randn(900), torch.ones(900)]
    x, model = torch.cat([torch.stack(columns, 1), kind], 1), mlp(7)
    rows = [
        [1, 1, 5e3, 1, 1, 0, 0],
        [1, -1, 5e3, 1, 1, 0, 0],  # These two columns go together.
        [1, 1, 5e3, 2, 1, 0, 0],  # This one never changed.
        [1, 1, 5e3, 1, 0, 0, 0],  # Each row was of some kind.
    ]
    is_flagged = scores_of(fitted(model, x), model, torch.tensor(rows).float()) > 2
    assert is_flagged.tolist() == [False, True, True, True]


def test_the_score_grows_with_the_distance_from_a_table():
    model, direction = mlp(20), torch.randn(20)
    sizes = torch.tensor([0, 2, 4, 20, 1e4])[:, None]
    scores = scores_of(fitted(model, torch.randn(500, 20)), model, sizes * direction)
    assert scores[0] < 1
    assert (scores.diff() > 0).all()


def test_pixels_that_are_too_near_the_average_are_unusual():
    x, model = torch.rand(600, 300), mlp(300)
    assert share_flagged(fitted(model, x), model, (x[:50] + x[50:100] + x[100:150]) / 3) == 1


def test_inputs_that_are_not_finite_are_unusual_and_spoil_no_other():
    x, model = torch.randn(300, 4), mlp(4)
    x[:3, 0] = torch.tensor([torch.nan, torch.inf, 1e30])
    x[3] = 1e6
    novelty = fitted(model, x, x[:3])
    scores = scores_of(novelty, model, x)
    assert scores.isfinite().all()
    assert (scores[:4] > 10).all()
    assert share_flagged(novelty, model, 4 * torch.randn(200, 4)) > 0.8
    alone = torch.cat([scores_of(novelty, model, row[None]) for row in x[:20]])
    assert_close(alone, scores[:20], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("num_distinct", [1, 3])
def test_rows_that_are_all_alike_are_familiar(num_distinct):
    x, model = torch.eye(4)[torch.arange(90) % num_distinct], mlp(4)
    novelty = fitted(model, x, x)
    assert share_flagged(novelty, model, x) == 0
    assert share_flagged(novelty, model, torch.full((1, 4), 5.0)) == 1


def test_too_few_rows_or_no_layer_give_no_score():
    assert fitted(mlp(4), torch.randn(9, 4)) is None
    assert fitted(nn.LayerNorm(4), torch.randn(99, 4)) is None
    assert Novelty.fit(model := mlp(4), model, [], [], has_classes=False) is None


@pytest.mark.parametrize("copies", [1, 8])
def test_nothing_stored_points_at_a_row_that_stands_out(copies):
    """It is a class of its own, and the only row outside a small subspace."""
    x = torch.randn(100, 3) @ torch.randn(3, 200) + torch.randn(100, 200) / 99
    labels = 1 + torch.arange(100) % 2
    x[:copies], labels[:copies] = 2 * torch.randn(200), 0
    stored = fitted(nn.Linear(200, 3), x, labels=labels).distances
    vectors = torch.cat([stored.projection, stored.centre[:, None]], 1)
    vectors = vectors[:, vectors.any(0)]
    # The best mixture of them all explains no more of it than it does of a random vector.
    scales = stored.weights[0].sqrt()
    for basis in vectors, vectors / scales[:, None].square():
        explained = (x[0] @ torch.linalg.qr(basis).Q).square().sum() / x[0].square().sum()
        assert explained < 2 * basis.shape[1] / 200


def test_a_description_and_a_state_dict_restore_it():
    model, x = mlp(4), torch.randn(99, 4)
    novelty = fitted(model, x)
    restored = Novelty.from_description(json.loads(json.dumps(novelty.description())))
    restored.load_state_dict(novelty.state_dict())
    assert torch.equal(scores_of(restored, model, x), scores_of(novelty, model, x))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_it_keeps_its_precision_under_a_cast_or_an_autocast():
    model, x = mlp(4), torch.randn(200, 4)
    novelty = fitted(model, x)
    expected = scores_of(novelty, model, x)
    with torch.autocast("cpu"):
        assert_close(scores_of(novelty, model, x), expected, rtol=0, atol=0.1)
    precise = scores_of(novelty, model.double(), x.double())
    assert_close(precise, expected.double(), rtol=0, atol=1e-3)
    halved = scores_of(novelty.bfloat16(), model.bfloat16(), x.bfloat16())
    assert_close(halved, expected, rtol=0, atol=0.1)


@pytest.mark.parametrize(("period", "start"), [(2, 1), (50, 2)])
@pytest.mark.parametrize("labels_each", [1, 3])
def test_with_a_rare_class_only_unusual_examples_are_widened(period, start, labels_each):
    labels = (torch.arange(100 * labels_each) % period == 0).float().view(100, -1)
    novelty = fitted(mlp(4), torch.randn(100, 4), labels=labels)
    assert novelty.widens_from.item() == pytest.approx(start)
    narrow = bnn.BernoulliLikelihood().combine([torch.full((1, 2), -4.0)])
    wide = widened(narrow, torch.tensor([1.9, 3]), novelty.widens_from)
    assert (wide.probs > 1.01 * narrow.probs).tolist() == [start == 1, True]


def test_widening_starts_above_a_typical_score():
    logits, scores = torch.randn(1, 4, 3), torch.tensor([0.2, 1, 2, 1e6])
    likelihood = bnn.CategoricalLikelihood()
    narrow = likelihood.combine([logits])
    wide = widened(narrow, scores)
    assert_close(wide.probs[:2], narrow.probs[:2])
    assert wide.entropy[2] > narrow.entropy[2]
    assert_close(wide.probs[3], torch.full((3,), 1 / 3), rtol=0, atol=1e-2)
    assert_close(likelihood.combine(widened_logits([logits], scores)).probs, wide.probs)


def test_a_layer_that_overfits_the_training_rows_raises_no_more_false_alarms():
    """Its input is rotated onto their principal axes, where new rows spread far more."""
    train, val, new = (torch.randn(2630, 300) * torch.rand(300)).split([400, 230, 2000])
    axes, model = torch.linalg.eigh(train.T @ train).eigenvectors, mlp(300)
    novelty = fitted(model, train @ axes, val @ axes)
    assert share_flagged(novelty, model, new @ axes) < 0.05 + 3 * (0.05 * 0.95 / 230) ** 0.5
