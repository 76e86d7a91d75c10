import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.kernels.paths import use_path
from tests.optimizers.cases import (
    BETA,
    CHANGES,
    NUM_DATA,
    PRIORS,
    negative_elbo,
    nll,
    train,
    twins,
)
from tests.posteriors.families import RankOnePosterior

# Adam divides by the gradient's size, and a larger eps keeps that from magnifying rounding.
RATES = {"lr": 0.01, "eps": 1e-4}


def assert_same_steps(model, twin):
    ours = bnn.ELBOAdam(model, NUM_DATA, beta=BETA, **RATES)
    theirs = torch.optim.Adam(twin.parameters(), **RATES)
    train(model, ours)
    train(twin, theirs, negative_elbo)
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False)


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
@pytest.mark.parametrize("prior", PRIORS)
def test_it_takes_adams_steps_on_the_elbo(prior, estimator, device):
    assert_same_steps(*twins(prior=PRIORS[prior](), estimator=estimator, device=device))


@pytest.mark.parametrize("path", ["torch", "device"])
@pytest.mark.parametrize("prior", PRIORS)
def test_also_without_the_c_kernel(prior, path, monkeypatch):
    use_path(monkeypatch, path)
    assert_same_steps(*twins(prior=PRIORS[prior]()))


@pytest.mark.parametrize("change", CHANGES)
def test_also_with_ties_frozen_tensors_and_other_layouts(change, device):
    assert_same_steps(*twins(change, device))


def test_also_with_another_family():
    def change(model):
        model.head.weight_posterior = RankOnePosterior(model.head.weight_posterior.mean)

    assert_same_steps(*twins(change))


def test_also_where_a_prior_reads_another_layer():
    class Follows(bnn.Prior):
        def log_prob(self, weight):
            return -(weight - self.source[0].mean).square()

    models = twins()
    for model in models:
        model.second.weight_posterior.prior = Follows()
        model.second.weight_posterior.prior.source = [model.first.weight_posterior]
    assert_same_steps(*models)


def test_a_gradient_mask_also_masks_the_kl():
    models = twins()
    for model in models:
        model.wide.weight_posterior.mean.register_hook(torch.triu)
    assert_same_steps(*models)


def test_groups_have_their_own_rates_and_betas():
    def groups(model, **head):
        others = [p for name, p in model.named_parameters() if not name.startswith("head")]
        stds = [q.log_std for name, q in bnn.named_posteriors(model) if not name.startswith("head")]
        return [
            {"params": [p for p in others if p not in set(stds)]},
            {"params": stds, "lr": 0.05, "betas": (0.5, 0.9)},
            {"params": model.head.parameters(), **head},
        ]

    def loss(model, seed):
        return negative_elbo(model, seed) + (3 - BETA) * bnn.kl_divergence(model.head) / NUM_DATA

    for change in None, nn.Module.double:
        model, twin = twins(change)
        train(
            model, bnn.ELBOAdam(model, NUM_DATA, beta=BETA, params=groups(model, beta=3), **RATES)
        )
        train(twin, torch.optim.Adam(groups(twin), **RATES), loss)
        assert_close(model.state_dict(), twin.state_dict())


def test_weight_decay_is_adamws_and_spares_the_posteriors():
    model, twin = twins()
    train(model, bnn.ELBOAdam(model, NUM_DATA, beta=BETA, weight_decay=2, **RATES))
    plain = list(twin.norm.parameters())
    groups = [
        {"params": [p for p in twin.parameters() if p not in set(plain)], "weight_decay": 0},
        {"params": plain, "weight_decay": 2},
    ]
    train(twin, torch.optim.AdamW(groups, **RATES), negative_elbo)
    assert_close(model.state_dict(), twin.state_dict())


def test_accumulated_gradients_meet_the_kl_once():
    model, twin = twins()
    ours = bnn.ELBOAdam(model, NUM_DATA, beta=BETA, **RATES)
    theirs = torch.optim.Adam(twin.parameters(), **RATES)
    for step in range(2):
        for optimizer, network, loss in (ours, model, nll), (theirs, twin, negative_elbo):
            optimizer.zero_grad()
            for part in range(3):
                (loss(network, 3 * step + part) / 3).backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


def test_a_clip_acts_on_the_datas_gradient():
    model, twin = twins()
    ours = bnn.ELBOAdam(model, NUM_DATA, beta=BETA, **RATES)
    theirs = torch.optim.Adam(twin.parameters(), **RATES)
    for step in range(3):
        for network in model, twin:
            network.zero_grad()
            nll(network, step).backward()
            assert nn.utils.clip_grad_norm_(network.parameters(), 0.1) > 0.1
        (BETA * bnn.kl_divergence(twin) / NUM_DATA).backward()
        ours.step()
        theirs.step()
    assert_close(model.state_dict(), twin.state_dict())


def test_it_goes_on_from_the_state_of_torchs_adam(device):
    model, twin = twins(device=device)
    first, theirs = (torch.optim.Adam(network.parameters(), **RATES) for network in (model, twin))
    train(model, first, negative_elbo, range(2))
    ours = bnn.ELBOAdam(model, NUM_DATA, beta=BETA)
    ours.load_state_dict(first.state_dict())
    train(model, ours, nll, range(2, 4))
    train(twin, theirs, negative_elbo)
    assert_close(model.state_dict(), twin.state_dict())


def test_a_sparse_gradient_of_a_draw_counts_as_a_dense_one():
    results = []
    for sparse in False, True:
        torch.manual_seed(1)
        q = bnn.GaussianPosterior(torch.randn(300, 8))
        rows = nn.functional.embedding(torch.tensor([1, 5, 1]), q.rsample(), sparse=sparse)
        rows.square().sum().backward()
        bnn.ELBOAdam(q, 10).step()
        results.append(q.state_dict())
    assert_close(*results)
