import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset, default_collate

import bayesnn as bnn
from bayesnn.pac_bayes import risk_bound
from bayesnn.pac_bayes.gibbs import GibbsClassifier
from tests.helpers import Z, assert_mean, blobs, mlp, set_posterior

QUIET = {"progress": False, "device": "cpu", "seed": 0}


def test_the_certificate_holds_what_recomputes_it(device):
    model, data = mlp(4, 3, prior=bnn.CenteredPrior(0.5), init_std=0.5), blobs(600)
    before = bnn.certify(model.to(device), data, num_passes=1)
    bnn.Trainer(
        model, objective=bnn.PACBayesLoss, lr=0.1, epochs=8, **QUIET | {"device": device}
    ).fit(data)
    certificate = bnn.certify(
        model, DataLoader(TensorDataset(*data), 256, shuffle=True), num_passes=3
    )
    assert certificate.risk_bound < 0.2 < before.risk_bound
    assert (certificate.num_data, certificate.num_draws, certificate.confidence) == (
        600,
        1800,
        pytest.approx(0.965),
    )
    assert certificate.kl == pytest.approx(bnn.kl_divergence(model.double()).item(), rel=1e-12)
    assert certificate.risk_bound == risk_bound(
        certificate.empirical_risk, certificate.kl, 600, 1800
    )
    assert "With probability 96.5%" in str(certificate)
    assert "independent draws" in str(certificate)


def test_memorised_random_labels_get_no_useful_certificate():
    model, data = mlp(30, 60, 2, init_std=1e-3), (torch.randn(100, 30), torch.randint(2, (100,)))
    bnn.Trainer(model, beta=0, lr=0.03, epochs=40, **QUIET).fit(data)
    certificate = bnn.certify(model, data, num_passes=2)
    assert certificate.empirical_risk < 0.02
    assert certificate.risk_bound > 0.5


class Using(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x).reshape(len(x), 1)


def dense(estimator):
    return bnn.BayesianLinear(1, 1, bias=False, estimator=estimator)


# Each computes w² on an input of 1, if and only if an example meets one real weight.
SQUARES = {
    "once": (dense, lambda f, x: f(x) ** 2),
    "twice": (dense, lambda f, x: f(f(x))),
    "sequence": (dense, lambda f, x: f(x[:, None].expand(-1, 2, 1)).prod(1)),
    "flattened sequence": (dense, lambda f, x: f(x.repeat_interleave(2, 0)).view(-1, 2).prod(1)),
    "read directly": (dense, lambda f, x: f(x) * f.weight),
    "branching": (dense, lambda f, x: f(f(x)) if x.sum() > 0 else f(x)),
    "convolution": (
        lambda estimator: bnn.BayesianConv1d(1, 1, 1, bias=False, estimator=estimator),
        lambda f, x: f(x[:, None].expand(-1, 1, 2)).prod(2),
    ),
}


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
@pytest.mark.parametrize("use", SQUARES)
def test_every_example_gets_its_own_real_weights(use, estimator):
    make, function = SQUARES[use]
    model, size = Using(make(estimator), function), 1500
    set_posterior(model.layer.weight_posterior, 1.0, 0.5)
    x = torch.ones(size, 1)
    classifier = GibbsClassifier(model, -x if use == "branching" else x)
    squares = classifier(x, size)
    assert_mean(squares, 1.25)
    assert_mean((squares[1:] - 1.25) * (squares[:-1] - 1.25), 0)
    assert len(squares.unique()) > size - Z
    assert model.layer.estimator == estimator


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(4), y


class Discounted(bnn.GaussianPrior):
    def kl(self, posterior):
        return 0.01 * super().kl(posterior)


DATASET, UNLISTED = TensorDataset(*blobs()), torch.ones(1, requires_grad=True)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (mlp(4, 3, prior=bnn.LearnedPrior()), DATASET, "LearnedPrior"),
        (mlp(4, 3, prior=bnn.ScaleMixturePrior(0.5, 1, 0.1)), DATASET, "only sampled"),
        (
            nn.Sequential(nn.Linear(4, 4), mlp(4, 3)),
            DATASET,
            "0.weight is trainable and deterministic",
        ),
        (nn.Sequential(nn.BatchNorm1d(4, affine=False), mlp(4, 3)), DATASET, "BatchNorm"),
        (
            Using(dense("weight"), lambda f, x: x[:, :1] * f.weight_posterior.mean),
            DATASET,
            "directly",
        ),
        (mlp(4, 3), DATASET + DATASET, "more than once"),
        (mlp(4, 3), Subset(DATASET, [*range(20), 3]), "more than once"),
        (
            mlp(4, 3),
            DataLoader(DATASET, sampler=RandomSampler(DATASET, replacement=True)),
            "sampler",
        ),
        (
            mlp(4, 3),
            DataLoader(DATASET, sampler=RandomSampler(DATASET, num_samples=99)),
            "more than once",
        ),
        (mlp(4, 3), Augmented(*blobs()), "augmentation"),
        (mlp(4, 3), [torch.cat([t] * 9) for t in blobs(7)], "all but 7 examples are there more"),
        (mlp(4, 3), (blobs()[0], torch.full((64, 3), 1 / 3)), "not a soft one"),
        (mlp(4, 1), (blobs()[0], torch.full((64,), 0.3)), "a classifier's whole labels"),
        (mlp(4, 3), (blobs()[0], torch.full((64,), -100)), "no example with a label"),
        (mlp(4, 3), (blobs()[0].to_sparse(), blobs()[1]), "dense"),
        (nn.Sequential(mlp(4, 1), nn.Sigmoid()), (blobs()[0], torch.ones(64)), "sigmoid"),
        (
            Using(mlp(4, 1), lambda f, x: f(x) * UNLISTED),
            (blobs()[0], torch.ones(64)),
            "not among the model's",
        ),
        (Using(mlp(4, 1), lambda f, x: (torch.manual_seed(0), f(x))[1]), DATASET, "seeds torch"),
        (
            mlp(4, 3),
            DataLoader(DATASET, 8, collate_fn=lambda rows: default_collate(2 * rows)),
            "several rows of one example",
        ),
        (mlp(4, 3, prior=Discounted()), DATASET, "not known to be exact"),
        (
            Using(
                dense("weight"), lambda f, x: bnn.posterior_mean(f)(torch.no_grad()(f))(x[:, :1])
            ),
            DATASET,
            "sampling mode",
        ),
        (mlp(4, 3), blobs(5), "at least 8"),
        (mlp(4, 2), DATASET, "label 2 is out of range"),
    ],
)
def test_it_refuses_what_it_cannot_vouch_for(model, data, message):
    with pytest.raises(bnn.InputError, match=message):
        bnn.certify(model, data, num_passes=1)


def test_it_refuses_the_posterior_mean():
    model = mlp(4, 3)
    with bnn.posterior_mean(model), pytest.raises(bnn.InputError, match="posterior_mean"):
        bnn.certify(model, DATASET)


def test_a_model_that_squeezes_its_output_is_read_rightly():
    layer = bnn.BayesianLinear(4, 3)
    set_posterior(layer.bias_posterior, [-50.0, -60.0, 50.0], 0.01)
    layer.register_forward_hook(lambda _, __, output: output.squeeze())
    assert (
        bnn.certify(layer, (blobs()[0], torch.zeros(64).long()), num_passes=1).empirical_risk == 1
    )


def test_a_short_first_batch_does_not_vouch_for_longer_sequences():
    model = Using(dense("weight"), lambda f, x: f(x).amax(1))
    set_posterior(model.layer.weight_posterior, 0.0, 1.0)
    rows = [(torch.ones(1 if index < 100 else 12, 1), 1) for index in range(1000)]
    with pytest.warns(UserWarning, match="allow_repeats"):
        certificate = bnn.certify(model, DataLoader(rows, 100), num_passes=1)
    assert certificate.empirical_risk == pytest.approx(0.5, abs=Z * 0.5 / 1000**0.5)
    assert "998 examples that equal another" in str(certificate)


def test_what_only_the_user_can_vouch_for_is_named():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), mlp(4, 3))
    with torch.inference_mode():
        assert "certification data: 0.weight, 0.bias." in str(
            bnn.certify(model, DATASET, num_passes=1)
        )
