import pytest
import torch
from torch import distributions as td
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from tests.helpers import LinearRegression, Z, set_posterior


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
    found = bnn.estimate_evidence(layer, task.likelihood, (task.x, task.y), num_samples=600)
    gap = td.kl_divergence(q, task.posterior()).item()
    assert found.elbo == pytest.approx(task.log_evidence() - gap, abs=Z * found.elbo_se)
    assert found.elbo + Z * found.elbo_se < found.importance_weighted
    assert found.importance_weighted == pytest.approx(
        task.log_evidence(), abs=Z * found.importance_weighted_se
    )
    assert found.elbo == pytest.approx(found.expected_log_likelihood - found.kl)
    assert found.elbo == pytest.approx(found.expected_log_joint + found.entropy)
    residuals, variance = task.y - task.x @ q.mean, task.noise_std**2
    joint = (
        td.Normal(0, task.noise_std).log_prob(residuals).sum()
        + td.Normal(0, 1).log_prob(q.mean).sum()
    )
    joint -= q.variance @ (1 + task.x.square().sum(0) / variance) / 2
    assert found.expected_log_joint == pytest.approx(
        joint.item(), abs=Z * found.expected_log_joint_se
    )
    assert found.entropy == pytest.approx(q.entropy().item())
    standard = td.MultivariateNormal(0 * q.mean, torch.eye(3).double())
    assert found.kl == pytest.approx(
        td.kl_divergence(q, standard).item(), abs=Z * found.kl_se + 1e-9
    )
    assert 1 < found.effective_sample_size < 600


def test_a_diagonal_posterior_closes_the_gap_with_one_draw_for_all_batches():
    task = LinearRegression(orthogonal=True)
    loader = DataLoader(TensorDataset(task.x, task.y), batch_size=5, shuffle=True)
    found = bnn.estimate_evidence(
        at_optimum(task, estimator="flipout")[0], task.likelihood, loader, num_samples=100
    )
    assert found.elbo == pytest.approx(task.log_evidence(), abs=Z * found.elbo_se)
    # Every importance weight is then p(D) itself.
    assert found.importance_weighted == pytest.approx(task.log_evidence())
    assert found.effective_sample_size == pytest.approx(100)
    assert found.num_data == 24


def test_standard_errors_match_the_spread_of_repeats():
    task = LinearRegression()
    layer, repeats = at_optimum(task, widen=1.3)[0], 30
    found = [
        bnn.estimate_evidence(layer, task.likelihood, (task.x, task.y), num_samples=20)
        for _ in range(repeats)
    ]
    for name in "elbo", "importance_weighted":
        values, errors = torch.tensor(
            [(getattr(f, name), getattr(f, f"{name}_se")) for f in found]
        ).T
        ratio = values.std() / errors.square().mean().sqrt()
        assert abs(ratio.log()) < Z / (2 * repeats) ** 0.5
