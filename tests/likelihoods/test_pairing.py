"""A model is read by the likelihood that it was trained with, or not at all."""

import copy
import itertools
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
    return loaded({key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]})


def moving_average(model):
    average = torch.optim.swa_utils.AveragedModel(mlp(4, 2))
    average.update_parameters(model)
    return average


def written_in_place(model):
    average = mlp(4, 2)
    for old, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        old.lerp_(new, 0.01)
    return average


COPIES = [
    lambda model: model,
    copy.deepcopy,
    lambda model: pickle.loads(pickle.dumps(model)),
    lambda model: loaded(safetensors.torch.load(safetensors.torch.save(model.state_dict()))),
    averaged,
    moving_average,
    written_in_place,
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


def test_rounding_in_a_moving_average_keeps_the_kind():
    model, average = paired(bnn.BernoulliLikelihood()).bfloat16(), mlp(4, 2).bfloat16()
    pairs = list(zip(average.state_dict().values(), model.state_dict().values(), strict=True))
    for old, new in pairs * 300:
        old.mul_(0.99).add_(new, alpha=0.01)
    assert type(bnn.Predictor(average).likelihood) is bnn.BernoulliLikelihood


def test_a_step_after_a_second_optimiser_records_the_kind_again():
    model = mlp(4, 2)
    criterion = bnn.ELBOLoss(model, bnn.BernoulliLikelihood(), 5)
    for _ in range(2):
        bnn.ELBOAdam(model, num_data=5)
        criterion.likelihood.mean_nll(model(torch.randn(5, 4)), torch.ones(5, 2))
    assert type(bnn.Predictor(model).likelihood) is bnn.BernoulliLikelihood


class Tempered(bnn.CategoricalLikelihood):
    def distribution(self, output):
        return super().distribution(output / 3)


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("kind", [*WITH_NOISE, bnn.HeteroscedasticGaussianLikelihood, Tempered])
def test_any_other_must_be_given(copied, kind):
    model = copied(paired(kind()))
    for call in lambda: bnn.predict(model, torch.ones(1, 4)), lambda: bnn.Predictor(model):
        with pytest.raises(bnn.InputError, match="custom" if kind is Tempered else kind.__name__):
            call()


def test_a_state_dict_with_no_kind_loads_and_changes_none():
    model = paired(bnn.BernoulliLikelihood())
    state = {key: value for key, value in mlp(4, 2).state_dict().items() if "kind" not in key}
    for loaded_state in state, mlp(4, 2).state_dict(), nn.Sequential(nn.Linear(4, 2)).state_dict():
        model.load_state_dict(loaded_state)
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


def test_only_a_step_replaces_the_kind():
    model, x = paired(bnn.BernoulliLikelihood()), torch.ones(1, 4)
    criterion = bnn.ELBOLoss(model, bnn.PoissonLikelihood(), 1)
    with pytest.raises(bnn.InputError, match="more than one kind of loss"):
        bnn.predict(model, x)
    criterion(model(x), torch.ones(1, 2)).backward()
    assert isinstance(bnn.predict(model, x), bnn.CountPrediction)


def test_a_loop_on_any_loss_outdates_the_kind():
    x = torch.ones(1, 4)
    binary, classes = paired(bnn.BernoulliLikelihood()), paired(bnn.CategoricalLikelihood())
    bnn.ELBOAdam(binary, 1), bnn.ELBOAdam(classes, 1)
    with pytest.raises(bnn.InputError, match="needs a likelihood"):
        bnn.predict(binary, x)
    assert isinstance(bnn.predict(classes, x), bnn.ClassPrediction)
    assert isinstance(bnn.predict(classes, x, bnn.BernoulliLikelihood()), bnn.BinaryPrediction)


def test_another_models_likelihood_is_refused_until_the_user_pairs_them():
    other, model = bnn.CategoricalLikelihood(), paired(bnn.BernoulliLikelihood())
    paired(other)
    with pytest.raises(bnn.InputError, match="say so with ELBOLoss"):
        bnn.predict(model, torch.ones(1, 4), other)
    assert bnn.predict(paired(other, model), torch.ones(1, 4), other).probs.shape == (1, 2)


def test_a_model_from_the_meta_device_has_no_kind():
    model = mlp(4, 2, device="meta").to_empty(device="cpu")
    assert model[0].weight_posterior.trained_with is None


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
    for call in bnn.predict, lambda m, x, given: bnn.Predictor(m, given)(x):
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
        for given in None, bnn.CategoricalLikelihood():
            assert_close(bnn.predict(model, x, given).probs, model(x).softmax(1).movedim(1, -1))


def test_the_loss_may_have_seen_the_logits_transposed():
    tagger, x = paired(bnn.CategoricalLikelihood(class_dim=1), mlp(4, 3)), torch.randn(2, 6, 4)
    with pytest.raises(bnn.InputError, match="class_dim=-1 if they are last"):
        bnn.predict(tagger, x)
    with bnn.posterior_mean(tagger):
        actual = bnn.predict(tagger, x, bnn.CategoricalLikelihood(-1))
        assert_close(actual.probs, tagger(x).softmax(-1))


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
            actual = bnn.predict(model, x, bnn.CategoricalLikelihood(dim)).probs
            assert_close(actual, model(x).softmax(dim).movedim(dim, -1))


class HeadFirst(nn.Module):
    def __init__(self, head, body):
        super().__init__()
        self.head, self.body = head, body

    def forward(self, x):
        return self.head(self.body(x))


def test_the_layer_that_runs_last_decides_whatever_the_sizes():
    unet = HeadFirst(bnn.BayesianConv2d(8, 3, 1), nn.Conv2d(1, 8, 1))
    transposed = paired(bnn.CategoricalLikelihood(), nn.Sequential(mlp(4, 3), Transposed()))
    for model, x in (unet, torch.randn(2, 1, 4, 8)), (transposed, torch.randn(2, 6, 4)):
        with pytest.raises(bnn.InputError, match="class_dim=1"):
            bnn.predict(model, x)
        assert bnn.predict(model, x, bnn.CategoricalLikelihood(1)).probs.shape[-1] == 3
    tagger = HeadFirst(bnn.BayesianLinear(8, 3), nn.Linear(4, 8))
    permuted = nn.Sequential(Transposed(), bnn.BayesianConv1d(4, 3, 1), Transposed())
    for model, length in itertools.product([tagger, permuted], [1, 3, 8]):
        x = torch.randn(2, length, 4)
        with bnn.posterior_mean(model):
            assert_close(bnn.predict(model, x).probs, model(x).softmax(-1))


def test_as_many_classes_as_positions_do_not_hide_it_in_training():
    model, x, y = bnn.BayesianConv1d(2, 3, 1), torch.randn(4, 2, 3), torch.randint(3, (4, 3))
    with pytest.raises(bnn.InputError, match="class_dim=1"):
        bnn.Trainer(model, **QUIET).fit((x, y))
    with pytest.raises(bnn.InputError, match="class_dim=1"):
        bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 4)(model(x), y)
    with pytest.raises(bnn.InputError, match="class_dim=1"):
        bnn.predict(model, x)
