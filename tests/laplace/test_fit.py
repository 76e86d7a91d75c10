"""What users do with `fit_posterior`, and with its result."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from bayesnn.laplace import curvature
from bayesnn.layers.correlated import CorrelatedLayer
from tests.helpers import blobs
from tests.laplace.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")  # Some are untrained.
QUIET = {"progress": False, "device": "cpu", "seed": 0}


def trained(model, data, likelihood=None, epochs=60, lr=0.02):
    options = {"objective": bnn.NLLLoss, "epochs": epochs, "lr": lr, "batch_size": 256}
    bnn.Trainer(model, likelihood, **options, **QUIET).fit(data)
    return model


def classifier():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def layers_of(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, CorrelatedLayer)]


@pytest.fixture(params=["full", "kronecker"])
def form(request, monkeypatch):
    if request.param == "kronecker":
        monkeypatch.setattr(curvature, "_MAX_FULL_VALUES", 0)


@pytest.fixture(scope="module")
def trained_classifier():
    torch.manual_seed(0)
    x, y = blobs(120)
    x = x + torch.randn_like(x)
    return trained(classifier(), (x, y)), x, y


@pytest.fixture(params=[None, "*"], ids=["last layer", "every layer"])
def fitted(request, trained_classifier, form, device):
    plain, x, y = copy.deepcopy(trained_classifier)
    plain.to(device)
    return bnn.fit_posterior(plain, (x, y), include=request.param), plain, x.to(device), y


def test_it_keeps_the_accuracy_and_is_uncertain_far_from_the_data(fitted):
    model, plain, x, y = fitted
    accuracy = (plain.eval()(x).argmax(1).cpu() == y).float().mean()
    far = 20 * torch.randn_like(x)
    for predict in lambda x: bnn.predict(model, x), bnn.Predictor(model):
        assert (predict(x).probs.argmax(1).cpu() == y).float().mean() >= accuracy - 0.02
        assert predict(far).epistemic.mean() > 3 * predict(x).epistemic.mean() > 0


def test_it_is_the_same_under_inference_mode_and_however_the_draws_are_run(fitted):
    model, _, x, _ = fitted
    predictor = bnn.Predictor(model, num_samples=8)
    expected = predictor(x).probs
    assert_close(predictor(x[:2]).probs, expected[:2])  # A few rows run under vmap.
    with torch.inference_mode():
        assert_close(predictor(x).probs, expected)
        assert_close(predictor(x[:2]).probs, expected[:2])


def test_it_is_saved_and_copied(fitted):
    model, plain, x, y = fitted
    include = "*" if len(layers_of(model)) > 1 else None
    other = bnn.fit_posterior(classifier().to(x.device), (x, y), include=include)
    other.load_state_dict(model.state_dict())
    for clone in other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        results = []
        for each in model, clone:
            torch.manual_seed(1)
            results.append((bnn.predict(each, x).probs, bnn.kl_divergence(each)))
        assert_close(*results, rtol=0, atol=0)
    back = bnn.to_deterministic(model)
    assert b"bayesnn" not in pickle.dumps(back)
    assert_close(back.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert f"KL {bnn.kl_divergence(model):,.1f}" in bnn.summary(model)


@pytest.mark.parametrize("optimizer", ["adam", "natural"])
def test_further_training_raises_the_elbo(fitted, optimizer):
    model, _, x, y = fitted
    for _, q in bnn.named_posteriors(model):
        q.log_std.data -= 2
    options = {"lr": 0.05} if optimizer == "adam" else {"optimizer": optimizer}
    likelihood, data = bnn.CategoricalLikelihood(), (x, y.to(x.device))
    before = bnn.estimate_evidence(model, likelihood, data, num_samples=16)
    bnn.Trainer(model, epochs=40, batch_size=120, **options, **QUIET).fit(data)
    after = bnn.estimate_evidence(model, likelihood, (x.cpu(), y), num_samples=16)
    assert after.elbo - before.elbo > 3 * (after.elbo_se + before.elbo_se)


def test_it_leaves_the_model_and_the_generator_as_they_were_and_repeats_itself():
    data, plain = blobs(), classifier()
    plain[0].requires_grad_(False)
    state, generator = copy.deepcopy(plain.state_dict()), torch.get_rng_state()
    model = bnn.fit_posterior(plain, data)
    assert torch.equal(generator, torch.get_rng_state())
    assert_close(plain.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in (*plain.modules(), *model.modules()))
    assert [model[0].weight.requires_grad, model[1].weight.requires_grad] == [False, True]
    for context in torch.no_grad(), torch.inference_mode():
        with context:
            again = bnn.fit_posterior(plain, data)
        assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_every_form_of_data_gives_the_same_posterior(form):
    (x, y), plain = blobs(), nn.Linear(4, 3)
    likelihood, y = bnn.GaussianLikelihood(learn_noise=False), x[:, :3] + y[:, None]
    dataset = TensorDataset(x, y)
    forms = (x.numpy(), y.numpy()), dataset, DataLoader(dataset, 7, shuffle=True, drop_last=True)
    expected = bnn.fit_posterior(plain, (x, y), likelihood).posterior.std
    for data in forms:
        assert_close(bnn.fit_posterior(plain, data, likelihood).posterior.std, expected)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.std, self.unused = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(4, 1)
        self.body = nn.Linear(4, 4)

    def forward(self, x):
        features = self.body(x).tanh() + x
        self.unused(features)
        return torch.cat([self.mean(features), self.std(features)], 1)


def test_the_last_layers_are_those_nearest_the_output():
    data, likelihood = (blobs()[0], torch.randn(64, 1)), bnn.HeteroscedasticGaussianLikelihood()
    for plain in Heads(), Heads().requires_grad_(False):
        model = bnn.fit_posterior(plain, data, likelihood)
        assert (type(model), layers_of(model)) == (Heads, ["mean", "std"])
        model = bnn.fit_posterior(plain, data, likelihood, include="*")
        assert layers_of(model) == ["mean", "std", "body"]
    with pytest.raises(bnn.InputError, match=r"unused \(Linear\) is not one"):
        bnn.fit_posterior(plain, data, likelihood, include=["mean", "unused"])


class Text(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, batch_first):
        super().__init__()
        self.embedding, self.into = nn.Embedding(6, 4), nn.Linear(4, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=batch_first)
        self.head, self.batch_first = nn.Linear(4, 6, bias=False), batch_first
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.into(self.embedding(tokens))
        x = self.block(x) if self.batch_first else self.block(x.transpose(0, 1)).transpose(0, 1)
        return {"logits": self.head(x)}


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_is_linearised_in_the_layers_that_it_calls(batch_first):
    plain, tokens = Text(batch_first).eval(), torch.randint(6, (20, 3))
    model = bnn.fit_posterior(plain, {"tokens": tokens, "labels": tokens.flip(1)}, include="*")
    assert layers_of(model) == ["into", "block.linear1", "block.linear2", "head"]
    with bnn.posterior_mean(model):
        assert_close(model(tokens), plain(tokens)["logits"])
    assert bnn.predict(model, tokens).epistemic.min() > 0


def test_a_weight_that_is_also_read_directly_is_left_out():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.encoder = nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, x):
            return self.encoder(self.first(x)).tanh() @ self.encoder.weight

    x, likelihood = blobs()[0], bnn.GaussianLikelihood()
    assert layers_of(bnn.fit_posterior(Tied(), (x, x), likelihood, include="*")) == ["first"]
    with pytest.raises(bnn.InputError, match="used only by calling it"):
        bnn.fit_posterior(Tied(), (x, x), likelihood)


def test_a_classifier_that_is_sure_of_all_its_data_keeps_its_accuracy():
    x, plain = blobs(90)[0], nn.Linear(4, 3)
    plain.load_state_dict({"weight": 30 * torch.eye(3, 4), "bias": torch.zeros(3)})
    x = x[plain(x).topk(2).values.diff()[:, 0] < -15]
    y = plain(x).argmax(1)
    assert bnn.predict(bnn.fit_posterior(plain, (x, y)), x).log_prob(y).mean() > -0.05


def two_clusters(count=100):
    x = torch.cat([torch.rand(count, 1) - 1.6, torch.rand(count, 1) + 0.6])
    return x, (2.5 * x).sin() + 0.1 * torch.randn_like(x)


@pytest.mark.parametrize("activation", [nn.Tanh, pytest.param(nn.ReLU, marks=pytest.mark.slow)])
def test_the_band_widens_in_a_gap(activation):
    data, likelihood = two_clusters(), bnn.GaussianLikelihood()
    layers = nn.Linear(1, 50), activation(), nn.Linear(50, 50), activation(), nn.Linear(50, 1)
    plain = trained(nn.Sequential(*layers), data, likelihood, epochs=400)
    model = bnn.fit_posterior(plain, data, likelihood, include="*")
    x = torch.tensor([[0.0], [-1.1], [1.1]])
    gap, *near = bnn.predict(model, x, likelihood, num_samples=200).epistemic.sqrt()
    assert gap > 10 * max(near)
    assert likelihood.noise_std.item() == pytest.approx(0.1, rel=0.25)


def test_validation_data_chooses_the_noise_and_the_prior():
    x, y = two_clusters(20)
    plain = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
    trained(plain, (x, y), bnn.GaussianLikelihood(), epochs=300)
    x_val, y_val = two_clusters(300)
    y_val, nlls = y_val + 0.3 * torch.randn_like(y_val), []
    for val_data in None, (x_val, y_val):
        likelihood = bnn.GaussianLikelihood()
        model = bnn.fit_posterior(plain, (x, y), likelihood, val_data=val_data)
        nlls.append(-bnn.predict(model, x_val, likelihood).log_prob(y_val).mean())
    assert likelihood.noise_std.item() == pytest.approx(0.32, rel=0.2)
    assert nlls[1] < nlls[0]


def test_validation_data_widens_the_prior_only_if_the_classifier_is_overconfident():
    (x, y), (x_val, y_val) = blobs(30), blobs(600)
    plain = trained(classifier(), (x, y), epochs=200)
    wrong = torch.where(torch.rand(600) < 0.4, y_val.roll(1), y_val)
    sets = (x_val, y_val), None, (x_val, wrong)
    clean, evidence, noisy = (
        bnn.fit_posterior(plain, (x, y), val_data=val)[-1].posterior.prior.std for val in sets
    )
    assert 0.999 * evidence / 3 < clean <= evidence < noisy


def test_easy_validation_data_does_not_collapse_the_posterior():
    x = torch.randn(250, 4)
    y, plain = x[:, :3].argmax(1), nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    trained(plain, (x, y), epochs=30)
    by_evidence, by_validation = (
        bnn.fit_posterior(plain, (x, y), val_data=val)[-1].posterior.prior.std
        for val in (None, (x, y))
    )
    assert_close(by_validation, by_evidence / 3)


def test_the_summary_names_every_layer_of_a_full_posterior():
    assert "over 0, 3" in bnn.summary(bnn.fit_posterior(classifier(), blobs(), include="*"))


def test_a_write_to_a_weight_reaches_the_mean():
    model = bnn.fit_posterior(nn.Linear(4, 3), blobs())
    nn.init.zeros_(model.bias)
    assert not bnn.to_deterministic(model).bias.any()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        output, is_a = x.new_zeros(len(x), 3), x[:, 0] > 0
        output[is_a], output[~is_a] = self.a(x[is_a]), self.b(x[~is_a])
        return output


def test_the_first_rows_do_not_decide_the_structure():
    x, y = torch.randn(2000, 4), torch.randint(3, (2000,))
    x = x[x[:, 0].argsort()]
    assert layers_of(bnn.fit_posterior(Experts(), (x, y))) == ["a", "b"]
    x[:100] = 0
    plain = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))
    assert type(bnn.fit_posterior(plain, (x, y), include="*")).__name__ == "LinearizedSequential"


def test_heads_that_all_run_are_found_where_a_loader_picks_one_for_each_batch():
    plain = Net(lambda net, x: [net.a(x), net.b(x)][int(x[0, 0])])
    x = torch.randn(40, 4).index_fill(1, torch.tensor(0), 0)
    x[32:, 0] = 1
    loader = DataLoader(TensorDataset(x, torch.arange(40) % 4), 8)
    assert layers_of(bnn.fit_posterior(plain, loader)) == ["a", "b"]
    assert layers_of(bnn.fit_posterior(plain, loader, include="b")) == ["b"]


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_model_without_branches_sees_the_last_batch_once(has_gradients):
    seen = []

    def function(net, x):
        seen.append(len(x))
        with torch.set_grad_enabled(has_gradients and torch.is_grad_enabled()):
            h = net.b(net.a(x))
        return net.head(h) + net.score(h)

    bnn.fit_posterior(Net(function), DataLoader(TensorDataset(*blobs(69)), 16))
    assert seen.count(69 % 16) == 1


def test_linearised_models_predict_in_several_threads():
    x, y = blobs()
    model = bnn.fit_posterior(classifier(), (x, y), include="*")
    predictors = [bnn.Predictor(model, num_samples=4) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        calls = list(pool.map(lambda predictor: [predictor(x) for _ in range(20)], predictors))
    assert_close([each[-1] for each in calls], [predictor(x) for predictor in predictors])
    assert torch.backends.mha.get_fastpath_enabled()


def test_mistakes_are_named():
    x, y = blobs()
    cases = {
        "Bayesian already": (bnn.bayesianize(classifier()), (x, y)),
        "takes a torch model": ("model.pt", (x, y)),
        "needs a likelihood": (nn.Linear(4, 1), (x, x[:, :1])),
        "ends in a softmax": (nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), (x, y)),
        "no such last layer": (nn.Sequential(nn.LayerNorm(4)), (x, y)),
        "not finite": (nn.Linear(4, 3), (x.index_fill(0, torch.tensor(40), torch.nan), y)),
        "label": (nn.Linear(4, 3), (x, y.index_fill(0, torch.tensor(40), 7))),
        "no target": (nn.Linear(4, 3), (x,)),
        "as one pair": (nn.Linear(4, 3), x, y),
        "mix the results": (bnn.Mixture([bnn.BayesianLinear(4, 3)]), (x, y)),
    }
    for message, arguments in cases.items():
        with pytest.raises(bnn.InputError, match=message):
            bnn.fit_posterior(*arguments)
    with pytest.raises(bnn.InputError, match="forward has been"):
        bnn.fit_posterior(torch.compile(classifier(), backend="eager"), (x, y), include="*")
    with pytest.raises(bnn.InputError, match="chooses the prior from the data"):
        bnn.certify(bnn.fit_posterior(nn.Linear(4, 3), (x, y)), (x, y))
