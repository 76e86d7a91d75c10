"""A likelihood that does not suit the model, and subclasses that a fast path must honour."""

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import blobs, mlp

QUIET = {"progress": False, "epochs": 1}


class Functional(nn.Module):
    def forward(self, x):
        return torch.sigmoid(x).unsqueeze(0).squeeze(0)


class Head(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "head",
    [
        nn.Softmax(1),
        nn.Sigmoid(),
        Functional(),
        nn.Sequential(nn.Softmax(1), nn.Dropout(0.5)),
        Head(lambda h: h.softmax(1) + 1e-8),
        Head(lambda h: 0.998 * h.sigmoid() + 0.001),
        Head(lambda h: h.exp() / h.exp().sum(1, keepdim=True)),
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x, y: bnn.predict(model, x),
        lambda model, x, y: bnn.Predictor(model)(x),
        lambda model, x, y: bnn.Trainer(model, **QUIET).fit((x, y)),
        lambda model, x, y: bnn.Trainer(model, objective=bnn.PACBayesLoss, **QUIET).fit((x, y)),
        lambda model, x, y: bnn.ELBOLoss(model, bnn.BernoulliLikelihood(), 9)(
            model(x), x[:, :3] > 0
        ),
        lambda model, x, y: bnn.estimate_evidence(model, bnn.CategoricalLikelihood(), (x, y)),
    ],
)
def test_a_head_that_would_be_applied_twice_is_refused(use, head):
    with pytest.raises(bnn.InputError, match="applied twice"):
        use(nn.Sequential(mlp(4, 3), head), *blobs())


@pytest.mark.parametrize(
    "function",
    [lambda h: 1 / (1 + (-h).exp()), lambda h: (h.tanh() + 1) / 2, lambda h: h.sigmoid().detach()],
)
@pytest.mark.parametrize("rows", [1, 20])
def test_a_sigmoid_written_by_hand_is_found_by_its_values(function, rows):
    model, x = nn.Sequential(mlp(4, 1), Head(function)), torch.randn(rows, 4)
    with pytest.raises(bnn.InputError, match="applied twice"):
        bnn.predict(model, x, bnn.BernoulliLikelihood())
    with pytest.raises(bnn.InputError, match="applied twice"):
        bnn.Trainer(model, bnn.BernoulliLikelihood(), **QUIET).fit((x, x[:, :1] > 0))


@pytest.mark.parametrize("hidden", [nn.Identity(), nn.Sigmoid(), nn.Softmax(1), nn.LayerNorm(4)])
@pytest.mark.parametrize("last", [nn.Identity(), nn.ReLU(), Head(lambda h: 30 * (h / 30).tanh())])
@pytest.mark.parametrize("likelihood", [bnn.BernoulliLikelihood, bnn.CategoricalLikelihood])
def test_small_logits_that_look_like_probabilities_are_accepted(hidden, last, likelihood):
    layer, x = bnn.BayesianLinear(4, 2, init_std=1e-6), torch.randn(20, 4)
    nn.init.zeros_(layer.weight), nn.init.constant_(layer.bias, 0.4)
    model = nn.Sequential(mlp(4, 4), hidden, layer, last)
    expected = torch.sigmoid(torch.tensor(0.4 if likelihood is bnn.BernoulliLikelihood else 0))
    assert_close(bnn.predict(model, x, likelihood()).probs[0, 0], expected, atol=1e-3, rtol=0)
    bnn.Trainer(model, likelihood(), **QUIET).fit((x, torch.full((20, 2), 0.5)))


@pytest.mark.parametrize("bias", [-3, 0.4])
def test_a_frozen_layer_after_a_sigmoid_gives_logits(bias):
    last = nn.Linear(4, 1).requires_grad_(False)
    nn.init.constant_(last.weight, 0.01), nn.init.constant_(last.bias, bias)
    model, x = nn.Sequential(mlp(4, 4), nn.Sigmoid(), last), torch.randn(20, 4)
    bnn.Trainer(model, bnn.BernoulliLikelihood(), **QUIET).fit((x, x[:, :1] > 2))
    assert bnn.Predictor(model)(x).logits.mean().item() == pytest.approx(bias, abs=0.04)


def test_a_sigmoid_of_a_difference_of_scores_is_found():
    model = nn.Sequential(mlp(4, 1), Head(lambda scores: scores.diff(dim=1)[:, 0].sigmoid()))
    with pytest.raises(bnn.InputError, match="applied twice"):
        bnn.predict(model, torch.randn(9, 2, 4), bnn.BernoulliLikelihood())


def test_a_sigmoid_of_two_embeddings_is_found():
    tables = nn.Sequential(nn.Embedding(9, 4), Head(lambda pair: pair.prod(1).sum(1).sigmoid()))
    with pytest.raises(bnn.InputError, match="applied twice"):
        bnn.predict(bnn.bayesianize(tables), torch.randint(9, (5, 2)), bnn.BernoulliLikelihood())


@pytest.mark.parametrize("score", [lambda h: -h.norm(dim=1), lambda h: h[:, 0] / h.norm(dim=1)])
def test_a_sigmoid_of_a_bounded_score_is_found(score):
    model = nn.Sequential(mlp(4, 3), Head(lambda h: score(h).sigmoid())).requires_grad_(False)
    with torch.inference_mode(), pytest.raises(bnn.InputError, match="applied twice"):
        bnn.predict(model, torch.randn(9, 4), bnn.BernoulliLikelihood())


def test_a_reshaped_head_takes_its_class_dim_from_training_or_is_refused():
    x, y = torch.randn(9, 4), torch.randint(2, (9, 40))
    for shape, class_dim in ((40, 2), None), ((40, 2), -1), ((2, 40), 1):
        model = nn.Sequential(mlp(4, 80), nn.Unflatten(1, shape))
        with pytest.raises(bnn.InputError, match="may not have their classes"):
            bnn.predict(model, x)
        bnn.Trainer(model, bnn.CategoricalLikelihood(class_dim), **QUIET).fit((x, y))
        assert_close(bnn.predict(model, x).probs.sum(-1), torch.ones(9, 40))


def test_a_mask_over_tokens_is_not_taken_for_the_classes():
    model = nn.Sequential(mlp(4, 32, 20), Head(lambda h: h * (torch.arange(32) < 2)[:, None]))
    assert_close(bnn.predict(model, torch.randn(3, 32, 4)).probs.sum(2), torch.ones(3, 32))


def test_a_softmax_is_found_when_it_is_added_later():
    model, x = mlp(4, 2), torch.zeros(1, 4)
    nn.init.constant_(model[0].bias, 0.5)
    bnn.predict(model, x)
    with pytest.raises(bnn.InputError, match="applied twice"):
        bnn.predict(model.append(nn.Softmax(1)), x)


def test_heads_that_do_no_harm_are_accepted():
    inner, (x, _) = mlp(4, 3), blobs()
    with bnn.posterior_mean(inner):
        actual = bnn.predict(nn.Sequential(inner, nn.LogSoftmax(1)), x)
        assert_close(actual.probs, inner(x).softmax(1))
        actual = bnn.predict(nn.Sequential(inner, nn.Sigmoid()), x, bnn.GaussianLikelihood(1))
        assert_close(actual.mean, inner(x).sigmoid())


class Tempered(bnn.CategoricalLikelihood):
    def distribution(self, output):
        return distributions.Categorical(logits=output / 3)


class Shifted(bnn.BernoulliLikelihood):
    def distribution(self, output):
        return distributions.Bernoulli(logits=output + 2)


class Positive(bnn.GaussianLikelihood):
    def distribution(self, output):
        return distributions.Normal(output.exp(), self.noise_std)


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (Tempered(), torch.ones(64)),
        (Shifted(), torch.ones(64, 3)),
        (Positive(1), torch.ones(64, 3)),
    ],
)
def test_prediction_follows_a_subclass_distribution(likelihood, y):
    model, (x, _) = mlp(4, 3), blobs()
    with bnn.posterior_mean(model):
        actual = bnn.predict(model, x, likelihood).log_prob(y)
        assert_close(actual.reshape(64, -1).sum(1), likelihood.log_prob(model(x), y))


def test_a_distribution_that_the_inherited_prediction_cannot_hold_is_refused():
    class Heavy(bnn.GaussianLikelihood):
        def distribution(self, output):
            return distributions.StudentT(3.0, output, 1.0)

    with pytest.raises(bnn.InputError, match="define combine"):
        bnn.predict(mlp(4, 3), blobs()[0], Heavy(1))


def test_the_trainer_minimises_an_objectives_own_forward():
    class Penalised(bnn.ELBOLoss):
        def forward(self, output, target):
            return super().forward(output, target) + 100

    (record,) = bnn.Trainer(mlp(4, 3), objective=Penalised, **QUIET).fit(blobs())
    assert record["loss"] == pytest.approx(record["nll"] + record["kl"] / 64 + 100)


@pytest.mark.parametrize(
    "head",
    [
        lambda h: h.log_softmax(1).exp(),
        lambda h: torch.cat([1 - h[:, :1].sigmoid(), h[:, :1].sigmoid()], 1),
        lambda h: torch.stack([h.softmax(1), (2 * h).softmax(1)]).mean(0),
        lambda h: h.softmax(1)[:, [1, 0, 2]],
        lambda h: nn.functional.interpolate(h.sigmoid()[None, None], (5, 3), mode="bilinear")[0, 0],
        nn.functional.hardsigmoid,
    ],
)
def test_probabilities_are_recognised_after_they_are_joined_or_resized(head):
    output = head(torch.randn(5, 3, requires_grad=True))
    with pytest.raises(bnn.InputError, match="applied twice"):
        bnn.CategoricalLikelihood().log_prob(output, torch.zeros(5))


def test_logits_with_one_squashed_column_are_accepted():
    logits = torch.randn(5, 3, requires_grad=True)
    output = torch.cat([logits, logits[:, :1].sigmoid()], 1)
    actual = bnn.CategoricalLikelihood().log_prob(output, torch.zeros(5))
    assert_close(actual, output.log_softmax(1)[:, 0])


def test_a_subclass_may_take_probabilities():
    class OfProbabilities(bnn.CategoricalLikelihood):
        def forward(self, output):
            return super().forward(output.log())

    model, (x, y) = nn.Sequential(mlp(4, 3), nn.Softmax(1)), blobs()
    bnn.Trainer(model, OfProbabilities(), **QUIET).fit((x, y))
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x, OfProbabilities()).probs, model(x))
