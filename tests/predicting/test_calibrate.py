import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from bayesnn.predicting import scored_rows
from bayesnn.predicting.sample import Sample


def linear(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data.copy_(weight)
    return layer


def mlp(outputs=3, init_std=0.03):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, outputs))
    return plain, bnn.bayesianize(plain, init_std=init_std)


def labelled(model, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    probs = (4 * model(x)).softmax(1)
    return x, torch.multinomial(probs, 1, generator=generator)[:, 0]


class Sorting(nn.Module):
    def forward(self, x):
        return x.sort(-1).values


@pytest.mark.parametrize("form", ["labels", "soft", "weighted", "map", "next token", "yes or no"])
def test_it_finds_the_temperature_that_made_the_labels(form):
    torch.manual_seed(0)
    x, model, likelihood = 2 * torch.randn(4000, 3), linear(2.5 * torch.eye(3)), None
    y = torch.multinomial(x.softmax(1), 1)[:, 0]
    if form == "soft":
        y, likelihood = x.softmax(1), bnn.CategoricalLikelihood()
    elif form == "weighted":  # The masked labels are random, and would raise the temperature.
        is_kept = torch.arange(4000) % 4 > 0
        y = bnn.Weighted(y.where(is_kept, torch.randint(3, y.shape)), is_kept)
    elif form == "map":
        conv = nn.Conv1d(3, 3, 1, bias=False)
        conv.weight.data.copy_(model.weight[..., None])
        x, y, model = x.view(800, 5, 3).transpose(1, 2), y.view(800, 5), conv
        y[:, 0], likelihood = -100, bnn.CategoricalLikelihood(class_dim=1)
    elif form == "next token":
        x, y = x.view(800, 5, 3), y.view(800, 5).roll(1, 1)
        likelihood = bnn.CategoricalLikelihood(next_token=True)
    elif form == "yes or no":
        y, likelihood = torch.bernoulli(x.sigmoid()), bnn.BernoulliLikelihood()
    predictor = bnn.calibrate(model, (x, y), likelihood)
    # Its standard error is under 3% with 3,000 labels.
    assert predictor.calibration.temperature == pytest.approx(2.5, rel=0.09)


@pytest.mark.parametrize("is_bayesian", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_large_vocabulary_gives_the_temperature_of_all_its_tokens(is_bayesian, monkeypatch):
    # As for a language model, a row of every draw and class would fill the memory that is allowed.
    monkeypatch.setattr("bayesnn.predicting.scored_rows._MAX_DRAWS", 2)
    monkeypatch.setattr("bayesnn.predicting.scored_rows._KEPT_CLASSES", 16)
    monkeypatch.setattr("bayesnn.predicting.scored_rows._MAX_VALUES", 2**16)
    torch.manual_seed(0)
    model, tokens = nn.Embedding(50, 200), torch.randint(50, (128, 16))
    logits = 2 * model(tokens).detach()
    labels = torch.distributions.Categorical(logits=logits).sample()
    labels[::2, 8:] = -100
    if is_bayesian:
        model = bnn.bayesianize(nn.Sequential(model), init_std=1e-3)
    predictor = bnn.calibrate(model, (tokens, labels), bnn.CategoricalLikelihood())
    # With 900 tokens, whose logits have a variance of 3, the standard error is 2%.
    assert predictor.calibration.temperature == pytest.approx(0.5, rel=0.08)


def test_a_maps_pixels_come_from_many_examples_by_their_weight(monkeypatch):
    monkeypatch.setattr("bayesnn.predicting.scored_rows._MAX_ROWS", 4096)
    torch.manual_seed(0)
    # The later maps are noisier, and have fewer pixels that count.
    x, is_kept = torch.randn(128, 2, 500), torch.ones(128, 2, 500, dtype=torch.bool)
    errors = torch.randn_like(x) * torch.linspace(0.1, 2, 128)[:, None, None]
    is_kept[64:, :, 100:] = False
    conv = nn.Conv1d(2, 2, 1)
    y = bnn.Weighted(conv(x).detach() + errors, is_kept)
    loader = DataLoader([(x[i], y._make(part[i] for part in y)) for i in range(128)], 8)
    predictor = bnn.calibrate(conv, loader, bnn.GaussianLikelihood())
    expected = errors[is_kept].square().mean().sqrt().item()
    assert predictor(x[:1]).std.mean().item() == pytest.approx(expected, rel=0.06)


def test_a_batch_is_small_where_its_outputs_are_large(monkeypatch):
    monkeypatch.setattr("bayesnn.predicting.sample._OUTPUT_BYTES", 4 * 10 * 100 * 5)
    tokens = torch.randint(7, (20, 10))
    assert [len(x) for x, _ in Sample(nn.Embedding(7, 100), (tokens, tokens), 20)] == [5] * 4


def test_a_sample_of_a_loader_loads_no_other_rows():
    loaded = []

    def collate(rows):
        loaded.extend(rows)
        return torch.utils.data.default_collate(rows)

    data = TensorDataset(torch.randn(5000, 4), torch.zeros(5000, dtype=torch.long))
    sample = Sample(mlp()[0], DataLoader(data, 10, collate_fn=collate), 100)
    loaded.clear()
    assert sum(len(y) for _, y in sample) == len(loaded) == 100


def test_a_wild_target_does_not_widen_a_heavy_tailed_noise():
    torch.manual_seed(0)
    x, errors = torch.randn(1000, 1), 0.2 * torch.distributions.StudentT(4.0).sample((1000, 1))
    errors[0] = 1e5
    likelihood = bnn.StudentTLikelihood(scale=1.0, df=4.0)
    predictor = bnn.calibrate(linear(torch.eye(1)), (x, x + errors), likelihood)
    assert predictor(x[:1]).noise.item() == pytest.approx(0.2, rel=0.12)  # 3% is one error.


def test_the_noise_is_fitted_as_it_is_served_with_its_floor_widened():
    torch.manual_seed(0)
    model = nn.Sequential(linear(torch.randn(2, 4)))
    model[0].weight.data[1] *= 3  # This noise is useless, so the floor does the work.
    likelihood, x = bnn.HeteroscedasticGaussianLikelihood(), torch.randn(1000, 4)
    y = model(x)[:, :1].detach() + torch.randn(1000, 1)
    prediction = bnn.calibrate(model, (x, y), likelihood, train_data=(x, y))(x)
    # At the best scale, the standardised errors have a mean square of 1.
    assert ((y - prediction.mean) / prediction.std).square().mean() == pytest.approx(1, abs=0.01)


def test_a_state_dict_carries_the_settings_that_go_with_its_weights():
    plain, model = mlp()
    x = 3 * torch.randn(9, 4)
    predictor = bnn.calibrate(model, labelled(plain, 100, 1), train_data=labelled(plain, 200))
    other = copy.deepcopy(predictor)
    other.variance_scale, other.widens, other.novelty_method = 2.0, False, "draws"
    other.novelty.widens_from.zero_()
    other.load_state_dict(predictor.state_dict())
    torch.testing.assert_close(other(x).summary(), predictor(x).summary(), rtol=0, atol=0)


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize("likelihood", [None, bnn.GaussianLikelihood()])
def test_a_plain_regression_gets_each_targets_residuals_as_its_noise(size, likelihood):
    torch.manual_seed(0)
    x, model = torch.randn(500, 2), linear(size * torch.eye(2))
    errors = size * torch.tensor([0.1, 0.5]) * torch.randn(500, 2)
    predictor = bnn.calibrate(model, (x, size * x + errors), likelihood)
    expected = errors.square().mean(0).sqrt().expand(3, 2)
    torch.testing.assert_close(predictor(x[:3]).std, expected, rtol=2e-3, atol=0)
    assert likelihood is None or likelihood.why_unset()


def test_masked_numbers_are_not_read():
    torch.manual_seed(0)
    x, errors = torch.randn(300, 2), 0.3 * torch.randn(300, 2)
    is_kept = torch.rand(300, 2) < 0.7
    y = bnn.Weighted((x + errors).where(is_kept, math.nan), is_kept)
    predictor = bnn.calibrate(linear(torch.eye(2)), (x, y), bnn.GaussianLikelihood())
    expected = errors[is_kept].square().mean().sqrt().item()
    assert predictor(x[:1]).std[0].tolist() == pytest.approx([expected] * 2, rel=2e-3)


def test_it_uses_moments_where_they_agree_and_leaves_the_model_alone():
    plain, model = mlp()
    val, before = labelled(plain, 200), copy.deepcopy(model.state_dict())
    state = torch.get_rng_state()
    predictor = bnn.calibrate(model, val)
    assert predictor.method == "moments"
    assert "by moments" in repr(predictor)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert all(p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    exact = bnn.predict(predictor, val[0], num_samples=400, seed=0)
    assert (predictor(val[0]).probs - exact.probs).abs().mean() < 0.01


def test_an_operation_with_no_rule_means_fixed_draws_and_is_named():
    plain, model = mlp()
    model.insert(2, Sorting())
    val = labelled(plain, 100)
    predictor = bnn.calibrate(model, val)
    assert predictor.method == "draws"
    assert "sort" in predictor.notes[0]
    assert torch.equal(predictor(val[0]).probs, predictor(val[0]).probs)
    torch.testing.assert_close(bnn.predict(predictor, val[0], batch_size=7), predictor(val[0]))


def test_moments_that_disagree_are_not_used():
    # Every hidden unit is a copy of one random unit, and moments take them to be independent.
    torch.manual_seed(0)
    copies, mean = linear(torch.ones(64, 1)), linear(torch.full((1, 64), 1 / 64))
    model = nn.Sequential(bnn.BayesianLinear(4, 1, init_std=0.1), copies, nn.ReLU(), mean)
    x, likelihood = torch.randn(100, 4), bnn.GaussianLikelihood(0.1)
    predictor = bnn.calibrate(model, (x, torch.randn(100, 1)), likelihood)
    exact = bnn.predict(model, x, likelihood, num_samples=500, seed=0).epistemic.mean()
    assert 0.5 < predictor(x).epistemic.mean() / exact < 1.6


@pytest.mark.parametrize("kind", ["plain", "mean-field", "laplace", "mixture", "draws"])
def test_every_kind_of_model_learns_what_is_familiar_and_is_stored_whole(kind, tmp_path):
    plain, model = mlp()
    train, val = labelled(plain, 600), labelled(plain, 400, 1)
    if kind == "draws":
        plain.insert(2, Sorting())
        model.insert(2, Sorting())
    elif kind == "laplace":
        model = bnn.fit_posterior(plain, train)
    elif kind == "mixture":
        model = bnn.Mixture([model, bnn.bayesianize(plain, init_std=0.02)])
    predictor = bnn.calibrate(plain if kind == "plain" else model, val, train_data=train)
    x = torch.cat([labelled(plain, 1000, 2)[0], 8 + torch.randn(20, 4)])
    prediction = predictor(x)
    # The threshold's standard error is 1.1%, and the sample's 0.7%.
    assert 0.015 < prediction.unusual[:1000].float().mean() < 0.09
    assert prediction.unusual[1000:].all()
    bnn.save(predictor, tmp_path)
    for other in bnn.load(tmp_path, model=plain), pickle.loads(pickle.dumps(predictor)):
        assert (other.notes, other.method) == (predictor.notes, predictor.method)
        torch.testing.assert_close(other(x).summary(), prediction.summary())
    in_parts = bnn.predict(predictor, iter(x.split(300)))
    torch.testing.assert_close(in_parts.summary(), prediction.summary(), rtol=1e-3, atol=1e-4)
    for method in "draws", "moments" if kind != "draws" else "draws":
        other = bnn.predict(predictor, x, method=method, num_samples=4)
        torch.testing.assert_close(other.novelty, prediction.novelty, rtol=1e-3, atol=1e-4)


class Squeezing(nn.Module):
    def forward(self, x):
        return x.squeeze()


@pytest.mark.parametrize("method", ["moments", "draws"])
@pytest.mark.parametrize("task", ["classes", "yes or no", "numbers"])
def test_one_row_of_a_model_that_squeezes_is_still_a_row(task, method):
    model, x = mlp(3 if task == "classes" else 1)[1].append(Squeezing()), torch.randn(60, 4)
    y = {"classes": x[:, :3].argmax(1), "yes or no": (x[:, 0] > 0).float(), "numbers": x[:, 0]}
    predictor = bnn.calibrate(model, (x, y[task]), train_data=(x, y[task]))
    predictor = bnn.Predictor(predictor, method=method)
    expected = predictor(x[:2]).take(slice(1)).summary()
    torch.testing.assert_close(predictor(x[:1]).summary(), expected, rtol=1e-3, atol=1e-4)


def test_a_prediction_widens_away_from_the_data():
    plain, model = mlp()
    train, val, far = labelled(plain, 600), labelled(plain, 200, 1), 8 * torch.randn(50, 4)
    narrow, wide = bnn.calibrate(model, val), bnn.calibrate(model, val, train_data=train)
    assert wide(far).entropy.mean() > narrow(far).entropy.mean() + 0.2
    by_draws = bnn.predict(wide, far, num_samples=200, seed=0)
    assert (by_draws.entropy - wide(far).entropy).abs().mean() < 0.03


def test_a_rare_class_keeps_its_rate_on_familiar_rows():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(3000, 4)
    model.bias.data.fill_(-4)
    y = torch.bernoulli(model(x).detach().sigmoid())
    predictor = bnn.calibrate(model, (x, y), bnn.BernoulliLikelihood(), train_data=(x, y))
    prediction = predictor(x)
    unwidened = (model(x) / predictor.calibration.temperature).sigmoid().detach()
    is_unusual = prediction.unusual
    torch.testing.assert_close(prediction.probs[~is_unusual], unwidened[~is_unusual])
    assert prediction.probs[is_unusual].mean() > unwidened[is_unusual].mean()
    served = predictor.outputs(x)[0] / predictor.calibration.temperature
    torch.testing.assert_close(served.sigmoid(), prediction.probs)


@pytest.mark.parametrize("form", ["tensors", "data set", "loader"])
def test_data_sorted_by_class_is_sampled_throughout(form):
    x, y = torch.randn(1200, 4), torch.arange(3).repeat_interleave(400)
    data = {"tensors": (x, y), "data set": TensorDataset(x, y)}.get(form)
    sample = Sample(mlp()[0], data or DataLoader(TensorDataset(x, y), 20), 300)
    labels = torch.cat([target for _, target in sample])
    assert 300 <= len(labels) < 600
    assert (labels.bincount() / len(labels)).tolist() == pytest.approx([1 / 3] * 3, abs=0.08)
    assert torch.equal(torch.cat(list(sample.inputs)), torch.cat([rows for rows, _ in sample]))


def test_draws_too_large_to_hold_still_repeat(monkeypatch):
    monkeypatch.setattr("bayesnn.predicting.calibrate._MAX_HELD_BYTES", 100)
    plain, model = mlp()
    model.insert(2, Sorting())
    x, y = labelled(plain, 50)
    predictor = bnn.calibrate(model, (x, y))
    assert not predictor.holds_draws
    torch.testing.assert_close(predictor(x[:3]), predictor(x).take(slice(3)))


def test_calibrating_again_starts_afresh():
    plain, model = mlp()
    val = labelled(plain, 200)
    once = bnn.calibrate(model, val)
    with torch.inference_mode():
        twice = bnn.calibrate(once, val)
    assert twice.calibration == once.calibration
    assert twice.notes == once.notes


def test_a_predictor_for_two_kinds_of_group_is_calibrated_for_one():
    plain, model = mlp()
    predictor, val = bnn.Predictor(model, method="moments"), labelled(plain, 50)
    predictor.known = bnn.Predictor(model, method="moments")
    with pytest.raises(bnn.InputError, match="for_new_groups"):
        bnn.calibrate(predictor, val)
    expected = bnn.calibrate(model, val).calibration
    assert bnn.calibrate(predictor.for_new_groups(), val).calibration == expected


@pytest.mark.parametrize(
    ("y", "message"),
    [(torch.tensor([0, 1]), "at least 5"), (torch.arange(9), "label 3 is out of range")],
)
def test_bad_validation_data_is_named(y, message):
    with pytest.raises(bnn.InputError, match=message):
        bnn.calibrate(mlp()[1], (torch.randn(len(y), 4), y), bnn.CategoricalLikelihood())


@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_seed_fixes_the_draws_however_the_rows_are_batched(is_mixture):
    plain, model = mlp(init_std=0.3)
    model = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 4), model)  # So that draws stack.
    if is_mixture:
        model = bnn.Mixture([model, bnn.bayesianize(plain, init_std=0.3)])
    x, state = torch.randn(40, 4), torch.get_rng_state()
    whole = bnn.predict(model, x, seed=7)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(bnn.predict(model, x, seed=7, batch_size=6), whole)
    torch.testing.assert_close(bnn.predict(model, x[:1], seed=7), whole.take(slice(1)))
    assert not torch.allclose(bnn.predict(model, x, seed=8).probs, whole.probs, atol=1e-3)


def test_seeded_draws_have_the_posteriors_variance():
    layer, x = bnn.BayesianLinear(4, 1, bias=False, init_std=0.5), torch.ones(1, 4)
    prediction = bnn.predict(layer, x, bnn.GaussianLikelihood(1.0), num_samples=800, seed=1)
    assert prediction.epistemic.item() == pytest.approx(1, abs=4 * math.sqrt(2 / 800))


@pytest.mark.parametrize("options", [{"method": "moment"}, {"seed": -1}, {"seed": 0.5}])
def test_a_bad_method_or_seed_is_named(options):
    with pytest.raises(bnn.InputError, match=next(iter(options))):
        bnn.predict(mlp()[1], torch.randn(2, 4), **options)


def test_moments_leave_the_model_as_it_was_and_give_input_gradients():
    _, model = mlp()
    model.insert(1, nn.BatchNorm1d(32))
    x = torch.randn(5, 4)
    prediction = bnn.predict(model, x, method="moments")
    assert model.training
    assert not model[1].num_batches_tracked
    predictor = bnn.Predictor(model, method="moments").double()
    assert not any("draws" in name for name in predictor.state_dict())
    torch.testing.assert_close(predictor(x.double()).probs.float(), prediction.probs)
    assert torch.autograd.gradcheck(lambda z: predictor(z).probs, x[:1].double().requires_grad_())


@pytest.mark.parametrize(("init_std", "draws"), [(0.002, 4), (1.0, None)])
def test_only_draws_that_agree_are_cut_short(init_std, draws, monkeypatch):
    plain, model = mlp(init_std=init_std)
    val = labelled(plain, 300)
    model.insert(1, Sorting())  # It has no moments.
    predictor = bnn.calibrate(model, val)
    assert scored_rows._enough_draws(bnn.Predictor(model), Sample(model, val, 300)) == draws
    monkeypatch.setattr(scored_rows, "_enough_draws", lambda *_: None)
    expected = bnn.calibrate(model, val).calibration.temperature
    assert predictor.calibration.temperature == pytest.approx(expected, rel=0.02)
