import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.training.folds import Folded
from tests.helpers import mlp

COUNT, FOLDS, ROWS = 6, 3, 30
LIKELIHOOD = bnn.GaussianLikelihood(0.5, learn_noise=False)


def networks_and_rows(**options):
    networks = [mlp(4, 5, 1, estimator="weight", **options) for _ in range(COUNT)]
    return networks, torch.randn(ROWS, 4), torch.randn(ROWS, 1), torch.arange(ROWS) % FOLDS


def trained(networks, x, y, folds, **options):
    networks = copy.deepcopy(networks)
    folded = Folded(networks, FOLDS)
    options = {"epochs": 3, "batch_size": ROWS, "progress": False, "seed": 0} | options
    bnn.Trainer(folded, LIKELIHOOD, device="cpu", **options).fit(((x, folds), y))
    folded.copy_into(networks)
    return networks


def test_a_network_learns_nothing_from_the_fold_that_it_holds_out():
    networks, x, y, folds = networks_and_rows()
    before = trained(networks, x, y, folds)
    after = trained(networks, x, y.where(folds[:, None] != 1, 9), folds)
    means = ([own[0].weight_posterior.mean for own in each] for each in (before, after))
    is_same = list(map(torch.equal, *means))
    assert is_same == [k % FOLDS == 1 for k in range(COUNT)]


def test_in_eval_mode_each_row_goes_to_a_network_that_held_it_out():
    networks, x, _, folds = networks_and_rows()
    folded = Folded(networks, FOLDS).eval()
    with bnn.posterior_mean(nn.ModuleList([folded, *networks])):
        expected = [networks[fold](row) for row, fold in zip(x, folds, strict=True)]
        assert_close(folded(x, folds), torch.stack(expected))


@pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
def test_each_network_ends_where_its_own_elbo_on_its_own_rows_takes_it():
    """The draws are all but fixed, and the prior is narrow enough to pull as hard as the data."""
    networks, x, y, folds = networks_and_rows(init_std=1e-7, prior=bnn.GaussianPrior(std=0.1))
    options = {"epochs": 20, "lr": 0.02, "beta": 0.3}
    together = trained(networks, x, y, folds, **options)
    for k, (alone, joint) in enumerate(zip(networks, together, strict=True)):
        own = folds != k % FOLDS
        trainer = bnn.Trainer(alone, LIKELIHOOD, batch_size=ROWS, progress=False, **options)
        trainer.fit((x[own], y[own]))
        assert_close(joint.state_dict(), alone.cpu().state_dict(), rtol=1e-3, atol=1e-4)
