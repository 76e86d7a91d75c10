"""No shortcut passes over what a subclass of a posterior or a prior defines."""

import pytest
import torch
from torch import nn
from torch.distributions import Laplace
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import assert_mean
from tests.posteriors.families import RankOnePosterior, with_family


def test_a_posteriors_own_kl_is_summed():
    class Own(bnn.GaussianPosterior):
        def kl(self):
            return torch.tensor(123.0)

    assert bnn.kl_divergence(nn.ModuleList([Own(torch.zeros(3)), Own(torch.ones(2))])) == 246


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
def test_a_posteriors_own_noise_reaches_layers_and_prediction(estimator):
    class Above(bnn.GaussianPosterior):
        def noise(self, *batch_shape):
            return super().noise(*batch_shape).abs()

    layer, x = bnn.BayesianLinear(1, 1, bias=False, estimator=estimator), torch.ones(20, 1)
    layer.weight_posterior = Above(torch.zeros(1, 1))
    assert min(layer(x).min() for _ in range(20)) > 0
    assert bnn.predict(layer, x, bnn.GaussianLikelihood(1)).means.min() > 0
    assert not layer.weight_posterior.has_exact_kl


def test_a_std_that_the_draws_would_ignore_is_refused():
    class Softplus(bnn.GaussianPosterior):
        @property
        def std(self):
            return nn.functional.softplus(self.log_std)

    with pytest.raises(bnn.InputError, match="subclass Posterior"):
        Softplus(torch.zeros(3))


@pytest.mark.parametrize(
    ("base", "arguments"),
    [(bnn.GaussianPrior, ()), (bnn.LearnedPrior, ()), (bnn.ScaleMixturePrior, (0.5, 1, 0.1))],
)
def test_a_priors_own_density_gives_the_kl(base, arguments):
    class Own(base):
        def log_prob(self, weight):
            return Laplace(0.0, 0.1).log_prob(weight)

    posterior = bnn.GaussianPosterior(torch.full((2,), 3.0), prior=Own(*arguments), init_std=0.1)
    expected = 2 * (30 + torch.tensor(0.2).log()) - posterior.entropy()
    assert_mean(torch.stack([bnn.kl_divergence(posterior) for _ in range(200)]), expected.item())
    posterior.load_state_dict(posterior.state_dict())
    assert type(posterior.prior) is Own


def test_a_misspelt_estimator_is_refused_when_it_is_assigned():
    with pytest.raises(bnn.InputError, match="locl"):
        bnn.BayesianLinear(1, 1).estimator = "locl"


def test_a_padding_row_survives_a_new_posterior_or_is_refused():
    model = bnn.bayesianize(nn.Embedding(3, 2, padding_idx=1))
    with pytest.raises(bnn.InputError, match="padding"):
        with_family(model, RankOnePosterior)
    assert_close(with_family(model, bnn.GaussianPosterior)(torch.tensor(1)), torch.zeros(2))


def test_a_summary_names_the_estimator_in_use():
    layer = with_family(bnn.BayesianLinear(2, 2, estimator="local"), RankOnePosterior)
    assert {row.status for row in bnn.summary(layer).rows} == {"Bayesian (weight)"}


def test_pruning_twice_in_half_precision_keeps_the_first_zeros():
    once = bnn.prune(bnn.BayesianLinear(8, 8, bias=False), 0.5).half()
    assert (bnn.prune(once, 0.5).weight_posterior.mean == 0).sum() == 32
