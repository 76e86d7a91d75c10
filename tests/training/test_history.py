"""What each step is weighted by, and which epoch is kept."""

import copy

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import blobs, mlp

OPTIONS = {"progress": False, "device": "cpu", "seed": 0, "batch_size": 16}


def test_a_short_last_batch_counts_by_its_examples():
    model, (x, y) = nn.Linear(4, 3), blobs(19)
    # At this rate no weight moves, so every step scores the same model.
    (record,) = bnn.Trainer(model, objective=bnn.NLLLoss, epochs=1, lr=1e-20, **OPTIONS).fit((x, y))
    expected = metrics.log_loss(y, model(x).detach().double().softmax(1))
    assert record["nll"] == pytest.approx(expected, rel=1e-5)


def test_the_kls_weight_rises_with_every_step_of_the_warm_up():
    betas = []

    class Recording(bnn.ELBOLoss):
        def terms(self, output, target):
            betas.append(float(self.beta))
            return super().terms(output, target)

    options = OPTIONS | {"epochs": 3, "beta": 0.5, "kl_warmup": 2}
    bnn.Trainer(mlp(4, 3), objective=Recording, **options).fit(blobs(64))
    assert betas == pytest.approx(torch.linspace(0, 0.5, 9).tolist() + [0.5] * 3)


def test_early_stopping_keeps_no_epoch_from_within_the_warm_up():
    model, (x, y), states = mlp(4, 3), blobs(), []
    history = bnn.Trainer(
        model,
        callback=lambda _: states.append(copy.deepcopy(model.state_dict())),
        **OPTIONS | {"epochs": 20, "lr": 0.05, "patience": 2, "kl_warmup": 3},
    ).fit((x, y), (x, (y + 1) % 3))
    scores = [record["val_nll"] for record in history]
    assert scores == sorted(scores)  # The labels are wrong, so each epoch is worse than the last.
    assert len(history) == 5
    assert_close(model.state_dict(), states[2], rtol=0, atol=0)
