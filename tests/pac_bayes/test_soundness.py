"""On problems whose true risk is known, the bound fails no more often than its deltas allow."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from scipy import stats
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from bayesnn.pac_bayes import risk_bound
from tests.helpers import Z, assert_mean, blobs, mlp, set_posterior

FAILURE_RATE = 0.035
pytestmark = pytest.mark.filterwarnings("ignore:.*allow_repeats")


def signs(count):
    """x is ±1 and its sign is the label, but for 10% noise."""
    x = 2.0 * torch.randint(2, (count, 1)) - 1
    return x, ((x[:, 0] > 0) ^ (torch.rand(count) < 0.1)).long()


@pytest.mark.parametrize(
    ("estimator", "mode", "trials"),
    [("weight", "eval", 100), ("local", "held", 30), ("flipout", "train", 30)],
)
def test_coverage_in_every_estimator_and_mode(estimator, mode, trials):
    layer = bnn.BayesianLinear(1, 1, bias=False, estimator=estimator)
    model, failures, slack = nn.Sequential(nn.Dropout(), layer).train(mode == "train"), 0, []
    for _ in range(trials):
        x, y = signs(400)
        mean = (x[:, 0] * (2 * y - 1)).mean().item()
        set_posterior(layer.weight_posterior, mean, 0.6)
        true_risk = 0.1 + 0.8 * stats.norm.cdf(-mean / 0.6)  # A draw errs where w < 0.
        with bnn.fixed_sample(model if mode == "held" else nn.Identity()):
            certificate = bnn.certify(model, (x, y), num_passes=2)
        failures += certificate.risk_bound < true_risk
        slack.append((certificate.empirical_risk - true_risk, certificate.risk_bound - true_risk))
    assert failures <= FAILURE_RATE * trials
    assert_mean(torch.tensor(slack)[:, 0], 0)
    assert max(gap for _, gap in slack) < 0.25
    assert model.training == (mode == "train")
    assert "eval mode" in str(certificate)


def tied_model(cause, estimator):
    """Two logits that real weights leave exactly equal, so that class 0 is always the answer."""
    layer = bnn.BayesianLinear(1, 2, bias=False, estimator=estimator)
    x, mean, std = torch.rand(600, 1) + 1, 1.0, 0.1
    if cause == "empty input":
        x = 0 * x
    elif cause == "dead units":
        layer.register_forward_pre_hook(lambda _, args: F.relu(-args[0]))
    elif cause == "noise below rounding":
        layer, x = bnn.BayesianLinear(2, 2, bias=False, estimator=estimator), x.repeat(1, 2)
        mean, std = [1.0, -1.0], 1e-10
    elif cause == "underflow":
        x, mean, std = 1e-30 * x, 0.0, 1e-20
    set_posterior(layer.weight_posterior, mean, std)
    layer.weight_posterior.prior = layer.weight_posterior.to_prior()
    return layer, x


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
@pytest.mark.parametrize(
    "cause", ["empty input", "dead units", "noise below rounding", "underflow"]
)
def test_a_tie_is_broken_as_real_weights_break_it(cause, estimator):
    model, x = tied_model(cause, estimator)
    with bnn.fixed_sample(model):
        assert not model(x).argmax(1).any()
    for label in 0, 1:
        certificate = bnn.certify(model, (x, torch.full((600,), label)), num_passes=2)
        assert certificate.empirical_risk == label


def test_noise_too_small_to_square_still_decides():
    model = bnn.BayesianLinear(1, 2, bias=False)
    set_posterior(model.weight_posterior, 0.0, 1.0)
    certificate = bnn.certify(model, (1e-25 * torch.randn(800, 1), torch.zeros(800)), num_passes=2)
    assert certificate.empirical_risk == pytest.approx(0.5, abs=Z * 0.5 / 1600**0.5)


def memoriser(x, y, before=None):
    """A fixed classifier that knows these rows. On new coin flips, it errs half the time."""
    before = before or nn.Identity()
    weights = torch.linalg.pinv(before(x)) @ (2.0 * y - 1)
    layer = bnn.BayesianLinear(x.shape[1], 1, bias=False, prior=bnn.GaussianPrior(weights, 1e-3))
    set_posterior(layer.weight_posterior, weights, 1e-3)
    return nn.Sequential(before, layer)


def coin_flips(count, width=60):
    return torch.randn(count, width), torch.randint(2, (count,))


class Binarise(nn.Module):
    def forward(self, x):
        return x.sign()


@pytest.mark.parametrize("kind", ["exact", "other precision", "equal once binarised"])
def test_copies_of_the_priors_rows_earn_nothing(kind):
    for _ in range(2):
        known, fresh = coin_flips(50), coin_flips(50)
        model = memoriser(*known, Binarise() if kind == "equal once binarised" else None)
        copies = known[0] * (2 if kind == "equal once binarised" else 1)
        data = torch.cat([copies, fresh[0]]), torch.cat([known[1], fresh[1]])
        if kind == "other precision":
            known = known[0].double().numpy(), known[1].numpy()
        certificate = bnn.certify(model, data, prior_data=known, num_passes=20)
        assert certificate.num_data == 50
        assert certificate.risk_bound >= 0.5
        with bnn.posterior_mean(model):
            fresh_error = ((model(fresh[0])[:, 0] > 0) != fresh[1]).float().mean().item()
        assert certificate.empirical_risk == pytest.approx(fresh_error, abs=1 / 50)
    unaware = bnn.certify(model, data, num_passes=20)
    assert unaware.empirical_risk == pytest.approx(fresh_error / 2, abs=1 / 50)
    assert unaware.risk_bound < certificate.risk_bound


@pytest.mark.parametrize("nothing", [[], (), torch.zeros(0, 3)])
def test_empty_prior_data_is_refused(nothing):
    data = coin_flips(50)
    with pytest.raises(bnn.InputError, match="holds no examples"):
        bnn.certify(memoriser(*data), data, prior_data=nothing)


@pytest.mark.parametrize("as_loader", [False, True])
def test_copies_within_the_data_count_once(as_loader):
    x, y = coin_flips(20)
    model, data = memoriser(x, y), (x.repeat(100, 1), y.repeat(100))
    model[1].weight_posterior.prior = bnn.GaussianPrior(std=0.1)  # It pays for what it knows.
    data = DataLoader(TensorDataset(*data), 300, shuffle=True) if as_loader else data
    certificate = bnn.certify(model, data, num_passes=1)
    assert (certificate.num_data, certificate.num_draws) == (20, 20)
    assert (
        certificate.risk_bound
        == risk_bound(certificate.empirical_risk, certificate.kl, 20, 20)
        > 0.5
    )
    assert "1,980 further examples" in str(certificate)
    assert bnn.certify(model, data, num_passes=1, allow_repeats=True).risk_bound < 0.5


@pytest.mark.parametrize("kind", ["one-hot", "yes or no"])
def test_copies_of_coarse_inputs_earn_nothing_either(kind):
    x = torch.eye(60)[:50] if kind == "one-hot" else torch.randint(2, (50, 60)).float()
    y = torch.randint(2, (50,))
    model = memoriser(x, y)
    with pytest.raises(bnn.InputError, match="in the prior's data"):
        bnn.certify(model, (x, y), prior_data=x, num_passes=1)
    with pytest.warns(UserWarning, match="950 further examples.*allow_repeats=True"):
        assert bnn.certify(model, (x.repeat(20, 1), y.repeat(20)), num_passes=1).num_data == 50


def test_discrete_inputs_keep_a_tight_bound_only_if_the_user_vouches_for_them():
    x = F.one_hot(torch.randint(20, (5000,))).float()
    y, model = (torch.rand(5000) > 0.1).long(), memoriser(torch.eye(20), torch.ones(20))
    assert bnn.certify(model, (x, y), num_passes=2).num_data == 20
    certificate = bnn.certify(model, (x, y), num_passes=2, allow_repeats=True)
    assert "4,980 examples that equal another" in str(certificate)
    assert certificate.num_data == 5000
    assert 0.1 < certificate.risk_bound < 0.15


def test_padding_hides_no_copy():
    def pad(rows):
        texts, labels = zip(*rows, strict=True)
        return pad_sequence(texts, batch_first=True, padding_value=9), torch.tensor(labels)

    texts = [(torch.randint(9, (8 + index % 7,)), index % 2) for index in range(60)]
    model = bnn.bayesianize(nn.EmbeddingBag(10, 2, padding_idx=9))
    known, data = (DataLoader(rows, 4, True, collate_fn=pad) for rows in (texts[:40], texts))
    assert bnn.certify(model, data, prior_data=known, num_passes=1).num_data == 20


def test_a_data_set_that_seeds_torch_does_not_fix_the_draws():
    class Seeding(TensorDataset):
        def __getitem__(self, index):
            torch.manual_seed(0)
            return super().__getitem__(index)

    model = bnn.BayesianLinear(1, 1, bias=False)
    set_posterior(model.weight_posterior, 0.0, 1.0)
    loader = DataLoader(Seeding(1 + torch.rand(200, 1), torch.ones(200)))
    certificate = bnn.certify(model, loader, num_passes=1)
    assert certificate.empirical_risk == pytest.approx(0.5, abs=Z * 0.5 / 200**0.5)


def test_a_common_input_that_repeats_by_chance_keeps_its_errors():
    """A third of the inputs are blank and always wrong. Leaving repeats out would hide them."""
    model, failures = memoriser(torch.eye(3), torch.ones(3)), 0
    for _ in range(10):
        x = (1 + torch.rand(600, 3)) * (torch.rand(600, 1) > 1 / 3)
        certificate = bnn.certify(model, (x, torch.ones(600)), num_passes=2)
        assert certificate.empirical_risk == pytest.approx((x[:, 0] == 0).float().mean())
        failures += certificate.risk_bound < 1 / 3
    assert failures == 0


def test_a_shared_category_does_not_make_examples_copies():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(40, 4), nn.Linear(8, 3)

        def forward(self, category, x):
            return self.head(torch.cat([self.embedding(category), x], 1))

    x, y = blobs(600)
    model = bnn.bayesianize(Net(), init_std=0.1)
    assert bnn.certify(model, (torch.randint(40, (600,)), x, y), num_passes=1).num_data == 600


@pytest.mark.parametrize("ignored", [-100, 255])
def test_ignored_labels_are_left_out(ignored):
    model, (x, y) = mlp(4, 3, init_std=1e-4), blobs(90)
    expected = bnn.certify(model, (x[30:], y[30:]), num_passes=1)
    y[:30] = ignored
    certificate = bnn.certify(model, (x, y), num_passes=1, ignore_index=ignored)
    assert (certificate.risk_bound, certificate.num_data) == (expected.risk_bound, 60)
    assert "the 30 with an ignored label" in str(certificate)


def test_a_branch_that_reads_the_means_earns_nothing():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = bnn.BayesianLinear(1, 1, bias=False)

        def forward(self, x):
            return self.layer(x) if x[0, 0] > 5 else x * self.layer.weight_posterior.mean

    model, x = Net(), torch.cat([torch.full((1, 1), 9.0), 1 + torch.rand(99, 1)])
    set_posterior(model.layer.weight_posterior, 0.01, 1.0)
    assert bnn.certify(model, (x, torch.ones(100)), num_passes=1).empirical_risk >= 0.99


def test_what_must_be_fixed_in_advance_is_printed():
    text = str(bnn.certify(mlp(4, 3), blobs(), num_passes=1, num_priors=3))
    assert "fixed before any result on the certification data" in text
    assert "counts in num_priors, which is 3." in text


def test_the_bounds_objective_does_not_take_ignored_labels_for_errors():
    criterion = bnn.PACBayesLoss(mlp(4, 3), bnn.CategoricalLikelihood(), 100)
    criterion(torch.eye(3), torch.tensor([0, -100, -100]))
    assert criterion.running_error.item() == pytest.approx(0.49)
