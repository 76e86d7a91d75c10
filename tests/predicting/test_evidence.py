import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as td
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from tests.helpers import LinearRegression, Z, set_posterior

DRAWS = 12


def at_optimum(task, widen=1.0, **options):
    layer = bnn.BayesianLinear(3, 1, bias=False, **options).double()
    mean, std = task.mean_field()
    set_posterior(layer.weight_posterior, mean, widen * std)
    return layer, td.MultivariateNormal(mean, scale_tril=(widen * std).diag())


@pytest.mark.parametrize(
    "prior", [None, bnn.ScaleMixturePrior(0.5, 1.0, 1.0)], ids=["exact", "sampled"]
)
def test_the_bounds_bracket_as_theory_says(prior):
    task = LinearRegression()
    layer, q = at_optimum(task, widen=1.5, prior=prior, estimator="local")
    evidence = bnn.estimate_evidence(layer, task.likelihood, (task.x, task.y), num_samples=600)
    gap = td.kl_divergence(q, task.posterior()).item()
    assert evidence.elbo == pytest.approx(task.log_evidence() - gap, abs=Z * evidence.elbo_se)
    assert evidence.elbo + Z * evidence.elbo_se < evidence.importance_weighted
    assert evidence.importance_weighted == pytest.approx(
        task.log_evidence(), abs=Z * evidence.importance_weighted_se
    )
    assert evidence.elbo == pytest.approx(evidence.expected_log_likelihood - evidence.kl)
    assert evidence.elbo == pytest.approx(evidence.expected_log_joint + evidence.entropy)
    residuals, variance = task.y - task.x @ q.mean, task.noise_std**2
    joint = (
        td.Normal(0, task.noise_std).log_prob(residuals).sum()
        + td.Normal(0, 1).log_prob(q.mean).sum()
    )
    joint -= q.variance @ (1 + task.x.square().sum(0) / variance) / 2
    assert evidence.expected_log_joint == pytest.approx(
        joint.item(), abs=Z * evidence.expected_log_joint_se
    )
    assert evidence.entropy == pytest.approx(q.entropy().item())
    standard = td.MultivariateNormal(0 * q.mean, torch.eye(3).double())
    assert evidence.kl == pytest.approx(
        td.kl_divergence(q, standard).item(), abs=Z * evidence.kl_se + 1e-9
    )
    assert 1 < evidence.effective_sample_size < 600


def test_a_diagonal_posterior_closes_the_gap_with_one_draw_for_all_batches():
    task = LinearRegression(orthogonal=True)
    loader = DataLoader(TensorDataset(task.x, task.y), batch_size=5, shuffle=True)
    evidence = bnn.estimate_evidence(
        at_optimum(task, estimator="flipout")[0], task.likelihood, loader, num_samples=100
    )
    assert evidence.elbo == pytest.approx(task.log_evidence(), abs=Z * evidence.elbo_se)
    # Every importance weight is then p(D) itself.
    assert evidence.importance_weighted == pytest.approx(task.log_evidence())
    assert evidence.effective_sample_size == pytest.approx(100)
    assert evidence.num_data == 24


def test_standard_errors_match_the_spread_of_repeats():
    task = LinearRegression()
    layer, repeats = at_optimum(task, widen=1.3)[0], 30
    estimates = [
        bnn.estimate_evidence(layer, task.likelihood, (task.x, task.y), num_samples=20)
        for _ in range(repeats)
    ]
    for name in "elbo", "importance_weighted":
        values, errors = torch.tensor(
            [(getattr(f, name), getattr(f, f"{name}_se")) for f in estimates]
        ).T
        ratio = values.std() / errors.square().mean().sqrt()
        assert abs(ratio.log()) < Z / (2 * repeats) ** 0.5


@pytest.mark.parametrize("prior", ["shifted", "learned"])
def test_each_figure_follows_from_the_draws(prior):
    task, seen = LinearRegression(), []
    mean, std = (tensor.numpy() for tensor in task.mean_field())
    std = 1.3 * std
    prior, density = {
        "shifted": (bnn.GaussianPrior(0.5, 2.0), stats.norm(0.5, 2.0)),
        "learned": (bnn.LearnedPrior(), stats.norm(0, np.mean(mean**2 + std**2) ** 0.5)),
    }[prior]
    layer = bnn.BayesianLinear(3, 1, bias=False, prior=prior).double()
    set_posterior(layer.weight_posterior, mean, std)
    layer.register_forward_hook(lambda module, *_: seen.append(module.weight.clone()))

    evidence = bnn.estimate_evidence(layer, task.likelihood, (task.x, task.y), num_samples=DRAWS)

    weights = torch.cat(seen)
    assert weights.shape == (DRAWS, 3)
    log_likelihoods = stats.norm.logpdf(task.y, weights @ task.x.T, task.noise_std).sum(1)
    assert evidence.expected_log_likelihood == pytest.approx(log_likelihoods.mean())
    assert evidence.expected_log_likelihood_se == pytest.approx(stats.sem(log_likelihoods))
    assert evidence.elbo_se == pytest.approx(stats.sem(log_likelihoods))  # The KL is exact.

    log_ratios = (density.logpdf(weights) - stats.norm.logpdf(weights, mean, std)).sum(1)
    log_weights = log_likelihoods + log_ratios
    assert evidence.importance_weighted == pytest.approx(
        special.logsumexp(log_weights, b=1 / DRAWS)
    )
    left_out = [special.logsumexp(np.delete(log_weights, index)) for index in range(DRAWS)]
    jackknife = ((DRAWS - 1) * np.var(left_out)) ** 0.5
    assert evidence.importance_weighted_se == pytest.approx(jackknife, rel=1e-5)
    kish = np.exp(log_weights).sum() ** 2 / np.exp(2 * log_weights).sum()
    assert evidence.effective_sample_size == pytest.approx(kish, rel=1e-5)
