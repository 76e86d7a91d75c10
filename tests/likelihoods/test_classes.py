"""The likelihoods of labels, and their predictions."""

import pytest
import torch
from scipy import special, stats
from torch.testing import assert_close

import bayesnn as bnn


def test_the_draws_probabilities_are_averaged_and_their_entropy_splits():
    logits = 2 * torch.randn(6, 5, 2).double()
    actual = bnn.BernoulliLikelihood().combine(logits.split(4))
    each = special.expit(logits.numpy())
    probs = each.mean(0)
    entropy, aleatoric = stats.bernoulli.entropy(probs), stats.bernoulli.entropy(each).mean(0)
    assert actual.probs.numpy() == pytest.approx(probs)
    assert actual.logits.numpy() == pytest.approx(special.logit(probs))
    assert actual.entropy.numpy() == pytest.approx(entropy)
    assert actual.aleatoric.numpy() == pytest.approx(aleatoric)
    assert actual.epistemic.numpy() == pytest.approx(entropy - aleatoric)


class Halved(bnn.CategoricalLikelihood):
    def log_prob(self, output, target):
        return super().log_prob(output, target) / 2


@pytest.mark.parametrize(
    ("likelihood", "shape", "target"),
    [
        (bnn.CategoricalLikelihood(), (4, 3), torch.tensor([0, 2, -100, 1])),
        (bnn.CategoricalLikelihood(), (2, 3), torch.tensor([-100, -100])),
        (bnn.CategoricalLikelihood(ignore_index=1), (3, 3), torch.tensor([0, 1, 2])),
        (bnn.CategoricalLikelihood(0), (3, 3), torch.tensor([0, 0, 2])),
        (bnn.CategoricalLikelihood(), (3, 3), torch.tensor([0, 1, 2], dtype=torch.int32)),
        (bnn.CategoricalLikelihood(), (3, 3), torch.full((3, 3), 1 / 3)),
        (bnn.CategoricalLikelihood(), (2, 3, 3), torch.tensor([[0, 1, 2], [2, 2, 0]])),
        (Halved(), (3, 3), torch.tensor([0, 1, 2])),
    ],
)
def test_mean_nll_is_the_mean_of_log_prob(likelihood, shape, target):
    logits = torch.randn(shape, requires_grad=True)
    losses = likelihood.mean_nll(logits, target), -likelihood.log_prob(logits, target).mean()
    assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))


def test_mean_nll_names_the_same_mistakes():
    likelihood, logits = bnn.CategoricalLikelihood(), torch.randn(1, 3, requires_grad=True)
    for label in 3, -1:
        with pytest.raises(bnn.InputError, match=f"label {label} is out of range"):
            likelihood.mean_nll(logits, torch.tensor([label]))
    with pytest.raises(bnn.InputError, match=r"(?i)softmax"):
        likelihood.mean_nll(logits.softmax(1), torch.tensor([0]))
