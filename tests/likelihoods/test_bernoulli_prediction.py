import pytest
import torch
from scipy import special, stats

import bayesnn as bnn


def test_the_draws_probabilities_are_averaged_and_their_entropy_splits():
    logits = 2 * torch.randn(6, 5, 2).double()
    found = bnn.BernoulliLikelihood().combine(logits.split(4))
    each = special.expit(logits.numpy())
    probs = each.mean(0)
    entropy, aleatoric = stats.bernoulli.entropy(probs), stats.bernoulli.entropy(each).mean(0)
    assert found.probs.numpy() == pytest.approx(probs)
    assert found.logits.numpy() == pytest.approx(special.logit(probs))
    assert found.entropy.numpy() == pytest.approx(entropy)
    assert found.aleatoric.numpy() == pytest.approx(aleatoric)
    assert found.epistemic.numpy() == pytest.approx(entropy - aleatoric)
