"""A model is read by the likelihood that it was trained with, or not at all."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import mlp

QUIET = {"progress": False, "epochs": 1}
WITH_NOISE = [bnn.GaussianLikelihood, bnn.StudentTLikelihood, bnn.NegativeBinomialLikelihood]


def paired(likelihood, model=None):
    model = mlp(4, 2) if model is None else model
    bnn.ELBOLoss(model, likelihood, num_data=10)
    return model


def loaded(state):
    model = mlp(4, 2)
    model.load_state_dict(state)
    return model


def averaged(model):
    states = model.state_dict(), mlp(4, 2).state_dict()
    return loaded({key: torch.stack([own[key] for own in states]).mean(0) for key in states[0]})


COPIES = [
    lambda model: model,
    copy.deepcopy,
    lambda model: pickle.loads(pickle.dumps(model)),
    lambda model: loaded(safetensors.torch.load(safetensors.torch.save(model.state_dict()))),
    averaged,
]


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize(
    ("kind", "field", "link"),
    [(bnn.BernoulliLikelihood, "probs", torch.sigmoid), (bnn.PoissonLikelihood, "mean", torch.exp)],
)
def test_a_likelihood_with_no_noise_goes_with_the_model(copied, kind, field, link):
    model, x = copied(paired(kind())), torch.randn(5, 4)
    assert f"trained_with={kind.__name__}" in repr(model)
    assert type(bnn.Trainer(model).likelihood) is type(bnn.Predictor(model).likelihood) is kind
    with bnn.posterior_mean(model):
        assert_close(getattr(bnn.predict(model, x), field), link(model(x)))


class Tempered(bnn.CategoricalLikelihood):
    def distribution(self, output):
        return super().distribution(output / 3)


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("kind", [*WITH_NOISE, bnn.HeteroscedasticGaussianLikelihood, Tempered])
def test_any_other_must_be_given(copied, kind):
    model = copied(paired(kind()))
    for call in lambda: bnn.predict(model, torch.ones(1, 4)), lambda: bnn.Predictor(model):
        with pytest.raises(bnn.InputError, match="your own" if kind is Tempered else kind.__name__):
            call()


def test_a_state_dict_with_no_kind_loads_and_changes_none():
    model = paired(bnn.BernoulliLikelihood())
    state = {key: value for key, value in mlp(4, 2).state_dict().items() if "extra" not in key}
    for own in state, mlp(4, 2).state_dict(), nn.Sequential(nn.Linear(4, 2)).state_dict():
        model.load_state_dict(own)
        assert isinstance(bnn.predict(model, torch.ones(1, 4)), bnn.BinaryPrediction)


def test_weights_from_another_task_leave_the_kind_to_the_user():
    model = paired(bnn.BernoulliLikelihood())
    model.load_state_dict(paired(bnn.CategoricalLikelihood()).state_dict())
    with pytest.raises(bnn.InputError, match="needs a likelihood"):
        bnn.predict(model, torch.ones(1, 4))
    for likelihood in bnn.BernoulliLikelihood(), bnn.CategoricalLikelihood():
        assert bnn.predict(model, torch.ones(1, 4), likelihood).probs.shape == (1, 2)


def test_a_fit_that_is_refused_changes_no_kind():
    model = paired(bnn.BernoulliLikelihood())
    with pytest.raises(bnn.InputError, match="no count"):
        bnn.Trainer(model, bnn.PoissonLikelihood(), **QUIET).fit(
            (torch.ones(3, 4), -torch.ones(3, 2))
        )
    assert isinstance(bnn.predict(model, torch.ones(1, 4)), bnn.BinaryPrediction)


def test_a_new_head_does_not_inherit_the_backbones_kind():
    model = nn.Sequential(paired(bnn.BernoulliLikelihood()), mlp(2, 3))
    with pytest.raises(bnn.InputError, match="needs a likelihood"):
        bnn.predict(model, torch.ones(1, 4))
    assert bnn.predict(model, torch.ones(1, 4), bnn.CategoricalLikelihood()).probs.shape == (1, 3)


def test_a_likelihood_that_reads_the_output_in_another_way_is_refused():
    model, x = paired(bnn.GaussianLikelihood()), torch.ones(3, 4)
    assert bnn.predict(model, x, bnn.StudentTLikelihood(scale=0.2)).mean.shape == (3, 2)
    with pytest.raises(bnn.InputError, match="GaussianLikelihood, not a BernoulliLikelihood"):
        bnn.Predictor(model, bnn.BernoulliLikelihood())
    with pytest.raises(bnn.InputError, match="not a PoissonLikelihood"):
        bnn.estimate_evidence(model, bnn.PoissonLikelihood(), (x, torch.ones(3, 2)))


@pytest.mark.parametrize("kind", WITH_NOISE)
def test_a_noise_that_was_never_set_does_not_predict(kind):
    model, x = mlp(4, 1), torch.randn(8, 4)
    trainer = bnn.Trainer(model, kind(), **QUIET)
    trainer.fit((x, torch.ones(8, 1)))
    for call in bnn.predict, lambda m, x, own: bnn.Predictor(m, own)(x):
        for new in kind(), kind().double(), kind().bfloat16():
            with pytest.raises(bnn.InputError, match="never trained or set"):
                call(model, x, new)
        again = kind()
        again.load_state_dict(trainer.likelihood.state_dict())
        for suitable in trainer.likelihood, again, kind().requires_grad_(False):
            assert call(model, x, suitable).std.isfinite().all()


def test_a_noise_of_one_can_be_asked_for():
    for likelihood in bnn.GaussianLikelihood(1.0), bnn.GaussianLikelihood(learn_noise=False):
        assert bnn.predict(mlp(4, 1), torch.ones(1, 4), likelihood).aleatoric == 1


def test_the_dimension_of_the_classes_comes_from_training():
    model, x = bnn.BayesianConv1d(2, 3, 1), torch.randn(4, 2, 3)
    trained = paired(bnn.CategoricalLikelihood(class_dim=1), copy.deepcopy(model))
    model.load_state_dict(trained.state_dict())
    with bnn.posterior_mean(model):
        assert_close(bnn.predict(model, x).probs, model(x).softmax(1).movedim(1, -1))
    with pytest.raises(bnn.InputError, match=r"trained with a \w+\(class_dim=1\)"):
        bnn.predict(model, x, bnn.CategoricalLikelihood())


class Transposed(nn.Module):
    def forward(self, x):
        return x.mT


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (bnn.BayesianConv2d(3, 5, 1), (2, 3, 8, 8)),
        (bnn.BayesianConv2d(3, 5, 1), (2, 3, 5, 5)),
        (nn.Sequential(bnn.BayesianLinear(3, 5), Transposed()), (2, 7, 3)),
        (nn.Sequential(bnn.BayesianLinear(3, 5), Transposed()), (2, 5, 3)),
    ],
)
def test_without_training_it_is_not_guessed(model, shape):
    x = torch.randn(shape)
    for likelihood in None, bnn.CategoricalLikelihood():
        with pytest.raises(bnn.InputError, match="class_dim=1"):
            bnn.predict(model, x, likelihood)
        with pytest.raises(bnn.InputError, match="class_dim=1"):
            bnn.Predictor(model, likelihood)(x)
    with bnn.posterior_mean(model):
        for dim in 1, -1:
            found = bnn.predict(model, x, bnn.CategoricalLikelihood(dim)).probs
            assert_close(found, model(x).softmax(dim).movedim(dim, -1))


def test_as_many_classes_as_positions_do_not_hide_it_in_training():
    model, x, y = bnn.BayesianConv1d(2, 3, 1), torch.randn(4, 2, 3), torch.randint(3, (4, 3))
    with pytest.raises(bnn.InputError, match="class_dim=1"):
        bnn.Trainer(model, **QUIET).fit((x, y))
    with pytest.raises(bnn.InputError, match="class_dim=1"):
        bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 4)(model(x), y)
    with pytest.raises(bnn.InputError, match="class_dim=1"):
        bnn.predict(model, x)
