import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import bayesnn as bnn
from bayesnn.likelihoods.implied import implied_likelihood

X = torch.ones(6, 2)
LABELS = torch.tensor([0, 1, 2, 0, 1, 2])
BITS = torch.tensor([0, 1, 1, 0, 0, 1])
MASK = torch.tensor([True] * 5 + [False])


@pytest.mark.parametrize(
    ("width", "target", "kind"),
    [
        (3, LABELS, bnn.CategoricalLikelihood),
        (3, LABELS.float()[:, None], bnn.CategoricalLikelihood),
        (2, BITS, bnn.CategoricalLikelihood),
        (3, F.one_hot(LABELS).float(), bnn.CategoricalLikelihood),
        (1, BITS, bnn.BernoulliLikelihood),
        (1, BITS.bool(), bnn.BernoulliLikelihood),
        (1, BITS.where(MASK, -100), bnn.BernoulliLikelihood),
        (1, bnn.Weighted(BITS.float().where(MASK, torch.nan), MASK), bnn.BernoulliLikelihood),
        (2, torch.stack([BITS, BITS], 1).float(), bnn.BernoulliLikelihood),
        (1, LABELS.float(), bnn.GaussianLikelihood),
        (2, torch.linspace(0, 3, 12).view(6, 2), bnn.GaussianLikelihood),
    ],
)
def test_the_targets_and_the_output_imply_a_likelihood(width, target, kind):
    assert type(implied_likelihood(nn.Linear(2, width), X, target)) is kind


@pytest.mark.parametrize(
    ("width", "target", "named"),
    [
        (3, LABELS + 1, "subtract 1"),
        (1, 2.0 * BITS - 1, "all -1 or 1"),
        (1, LABELS, "PoissonLikelihood"),
        (2, LABELS / 3, "HeteroscedasticGaussianLikelihood"),
        (3, torch.full((6, 3), 1 / 3), "soft labels"),
    ],
)
def test_an_ambiguous_target_is_refused_with_the_choices(width, target, named):
    with pytest.raises(bnn.InputError, match=named):
        implied_likelihood(nn.Linear(2, width), X, target)


def test_a_map_of_labels_has_its_classes_in_the_channels():
    labels = torch.zeros(2, 4, 5, dtype=torch.long)
    assert implied_likelihood(nn.Conv2d(1, 3, 1), torch.ones(2, 1, 4, 5), labels).class_dim == 1


def test_the_likelihood_that_trained_a_model_comes_first():
    model, likelihood = bnn.BayesianLinear(2, 1), bnn.PoissonLikelihood()
    bnn.Trainer(model, likelihood, epochs=1, progress=False).fit((X, BITS))
    assert implied_likelihood(model, X, BITS) is likelihood
