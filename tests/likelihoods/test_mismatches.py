"""A likelihood that does not suit the model, and a subclass that a shortcut could pass over."""

import copy
import pickle

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import blobs, mlp

QUIET = {"progress": False, "epochs": 1}


@pytest.mark.parametrize("likelihood", [bnn.GaussianLikelihood(), bnn.BernoulliLikelihood()])
def test_a_model_is_not_taken_for_a_classifier_of_another_kind(likelihood):
    model = mlp(4, 3)
    bnn.ELBOLoss(model, likelihood, num_data=10)
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        for call in lambda m: bnn.predict(m, torch.ones(1, 4)), bnn.Predictor:
            with pytest.raises(bnn.InputError, match=type(likelihood).__name__):
                call(twin)


def test_a_new_likelihood_in_place_of_the_trained_one_is_noticed(recwarn):
    model, (x, _) = mlp(4, 1), blobs()
    trainer = bnn.Trainer(model, bnn.GaussianLikelihood(), **QUIET)
    bnn.ELBOLoss(model, trainer.likelihood, num_data=10)
    for suitable in trainer.likelihood, bnn.GaussianLikelihood(0.2):
        bnn.predict(model, x, suitable)
    assert not recwarn
    trainer.fit((x, x[:, 0]))
    with pytest.warns(UserWarning, match="still the default of 1.*trainer.likelihood"):
        bnn.predict(model, x, bnn.GaussianLikelihood())
    with pytest.warns(UserWarning, match="GaussianLikelihood, not a BernoulliLikelihood"):
        bnn.Predictor(model, bnn.BernoulliLikelihood())


def test_the_dimension_of_the_classes_is_remembered():
    model, x = bnn.BayesianConv1d(2, 3, 1), torch.randn(4, 2, 3)
    bnn.ELBOLoss(model, bnn.CategoricalLikelihood(class_dim=1), num_data=10)
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x).probs, model(x).softmax(1).movedim(1, -1))


class Functional(nn.Module):
    def forward(self, x):
        return torch.sigmoid(x).unsqueeze(0).squeeze(0)


@pytest.mark.parametrize("head", [nn.Softmax(1), nn.Sigmoid(), Functional()])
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


def test_heads_that_do_no_harm_are_accepted():
    inner, (x, _) = mlp(4, 3), blobs()
    with bnn.posterior_mean(inner):
        found = bnn.predict(nn.Sequential(inner, nn.LogSoftmax(1)), x)
        assert_close(found.probs, inner(x).softmax(1))
        found = bnn.predict(nn.Sequential(inner, nn.Sigmoid()), x, bnn.GaussianLikelihood())
        assert_close(found.mean, inner(x).sigmoid())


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
    [(Tempered(), torch.ones(64)), (Shifted(), torch.ones(64, 3)), (Positive(), torch.ones(64, 3))],
)
def test_prediction_follows_a_subclass_distribution(likelihood, y):
    model, (x, _) = mlp(4, 3), blobs()
    with bnn.posterior_mean(model):
        found = bnn.predict(model, x, likelihood).log_prob(y)
        assert_close(found.reshape(64, -1).sum(1), likelihood.log_prob(model(x), y))


def test_a_distribution_that_the_inherited_prediction_cannot_hold_is_refused():
    class Heavy(bnn.GaussianLikelihood):
        def distribution(self, output):
            return distributions.StudentT(3.0, output, 1.0)

    with pytest.raises(bnn.InputError, match="define combine"):
        bnn.predict(mlp(4, 3), blobs()[0], Heavy())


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
    found = bnn.CategoricalLikelihood().log_prob(output, torch.zeros(5))
    assert_close(found, output.log_softmax(1)[:, 0])


def test_a_subclass_may_take_probabilities():
    class OfProbabilities(bnn.CategoricalLikelihood):
        def forward(self, output):
            return super().forward(output.log())

    model, (x, y) = nn.Sequential(mlp(4, 3), nn.Softmax(1)), blobs()
    bnn.Trainer(model, OfProbabilities(), **QUIET).fit((x, y))
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x, OfProbabilities()).probs, model(x))


def test_another_class_dim_than_in_training_is_warned_of():
    model = bnn.BayesianConv1d(2, 3, 1)
    bnn.ELBOLoss(model, bnn.CategoricalLikelihood(class_dim=1), 1)
    with pytest.warns(UserWarning, match="trained with class_dim=1"):
        bnn.predict(model, torch.randn(4, 2, 5), bnn.CategoricalLikelihood())
