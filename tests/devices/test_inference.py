"""What is done with a model that is on the device."""

import dataclasses
import pickle

import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn
from tests.devices import pretend
from tests.devices.helpers import (
    FORMS,
    LABELS,
    LIKELIHOODS,
    NARROW,
    X,
    as_array,
    assert_as_on_cpu,
    narrow,
    plain,
)
from tests.helpers import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")
INPUTS = {
    "tensor": lambda _: X,
    "device_tensor": X.to,
    "array": lambda _: as_array(X),
    "device_dataset": lambda device: TensorDataset(X.to(device)),
    "loader": lambda _: DataLoader(TensorDataset(X), 16),
}


def wide(outputs=3):
    return bnn.bayesianize(plain(outputs), init_std=0.1)


def means_of(model):
    return [posterior.mean for _, posterior in bnn.named_posteriors(model)]


@pytest.mark.parametrize("form", INPUTS)
def test_predict_takes_each_form_of_input(form, device):
    prediction = assert_as_on_cpu(lambda at: bnn.predict(narrow().to(at), INPUTS[form](at)), device)
    assert prediction.probs.device == device


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_predict_takes_a_likelihood_that_is_on_the_cpu(kind, device):
    make, outputs, y = LIKELIHOODS[kind]
    assert_as_on_cpu(lambda at: bnn.predict(narrow(outputs).to(at), X, make()).log_prob(y), device)


def test_a_wide_models_prediction_has_the_right_moments(device):
    layer = bnn.BayesianLinear(4, 1, bias=False, init_std=0.5, device=device)
    draws = bnn.predict(layer, X[:3], bnn.GaussianLikelihood(0.5), num_samples=500).means.cpu()
    offsets = draws - X[:3] @ layer.weight_posterior.mean.cpu().T
    assert_mean(offsets, 0)
    assert_mean(offsets.square(), 0.25 * X[:3].square().sum(1, keepdim=True))


@pytest.mark.parametrize("form", ["device_tensor", "array"])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_predictor_keeps_its_draws_when_it_moves(form, is_mixture, device):
    predictor = bnn.Predictor(bnn.Mixture([wide(), wide()]) if is_mixture else wide())
    assert_as_on_cpu(lambda place: predictor.to(place)(INPUTS[form](place)), device)


def test_a_predictor_is_pickled_and_serves_in_inference_mode(device):
    predictor, x = bnn.Predictor(wide().to(device)), X.to(device)
    copy = pickle.loads(pickle.dumps(predictor))
    with torch.inference_mode():
        assert_close(copy(x), predictor(x))


def test_more_batches_and_draws_make_predict_wait_no_more(device):
    waits = []
    for batch_size, num_samples in (24, 2), (6, 8):
        model, loader = wide().to(device), DataLoader(TensorDataset(X), batch_size)
        with pretend.counting() as counts:
            bnn.predict(model, loader, num_samples=num_samples)
        waits.append(counts.waits)
    assert waits[0] == waits[1]


def test_a_predictor_that_is_made_on_the_device_exports(device):
    onnxruntime = pytest.importorskip("onnxruntime")
    predictor = bnn.Predictor(wide().to(device), num_samples=2)
    bnn.export_onnx(predictor, "model.onnx", X.to(device))
    session = onnxruntime.InferenceSession("model.onnx")
    (probs,) = session.run(["probs"], {session.get_inputs()[0].name: X.numpy()})
    assert_close(torch.from_numpy(probs), predictor(X.to(device)).probs.cpu())


# Each lacks a sampler or a special function on MPS.
OTHER_DISTRIBUTIONS = {
    "gamma": lambda output: distributions.Gamma(2.0, output.exp()),
    "beta": lambda output: distributions.Beta(2.0, 1 + output.exp()),
    "binomial": lambda output: distributions.Binomial(5, logits=output),
    "cauchy": lambda output: distributions.Cauchy(output, 1.0),
}


@pytest.mark.parametrize("name", OTHER_DISTRIBUTIONS)
def test_any_distribution_gives_samples_and_quantiles(name, device):
    prediction = bnn.predict(wide(1).to(device), X[:3], OTHER_DISTRIBUTIONS[name], num_samples=2)
    median, samples = prediction.quantile(0.5), prediction.sample(1000)
    assert median.device == samples.device == device
    # Five standard errors of a share, with room for the median's own.
    assert (samples < median).float().mean(0).max() < 0.59
    assert (samples <= median).float().mean(0).min() > 0.41


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["categorical", "student", "negative_binomial"])
def test_the_evidence(form, kind, device):
    make, outputs, y = LIKELIHOODS[kind]

    def job(place):
        model, data = narrow(outputs).to(place), FORMS[form](X, y, place)
        evidence = bnn.estimate_evidence(model, make(), data, num_samples=2)
        return evidence.elbo, evidence.kl, evidence.num_data

    assert_as_on_cpu(job, device)


@pytest.mark.parametrize("form", FORMS)
def test_the_certificate(form, device):
    def job(place):
        model = narrow(prior=bnn.CenteredPrior(2 * NARROW)).to(place)
        data, seen = (
            FORMS[form](X[:40], LABELS[:40], place),
            FORMS[form](X[36:], LABELS[36:], place),
        )
        with pytest.warns(UserWarning, match="4 further examples"):
            certificate = bnn.certify(model, data, num_passes=2, prior_data=seen)
        return dataclasses.astuple(certificate)[:-1]

    assert_as_on_cpu(job, device)


def stds_of(model):
    return [posterior.std for _, posterior in bnn.named_posteriors(model)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
def test_fit_posterior_takes_each_form_of_data(form, kind, device):
    make, outputs, y = LIKELIHOODS[kind]

    def job(place):
        return stds_of(
            bnn.fit_posterior(plain(outputs).to(place), FORMS[form](X, y, place), make())
        )

    assert_as_on_cpu(job, device, 1e-3)


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_fit_posterior_takes_each_likelihood(kind, either_gpu):
    make, outputs, y = LIKELIHOODS[kind]

    def job(place):
        model = bnn.fit_posterior(plain(outputs).to(place), (X, y), make())
        return torch.cat([std.flatten() for std in stds_of(model)]).log().mean()

    # Some curvatures come from sampled targets.
    assert_as_on_cpu(job, either_gpu, 0.05)


def test_fit_posterior_on_every_layer_of_a_cnn(device):
    def job(place):
        layers = nn.Conv2d(1, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3)
        data = X.view(-1, 1, 2, 2), LABELS
        model = bnn.fit_posterior(nn.Sequential(*layers).to(place), data, include="*")
        assert bnn.predict(model, data[0], num_samples=4).epistemic.gt(0).all()
        return stds_of(model)

    assert_as_on_cpu(job, device, 1e-3)


def pruned(model):
    bnn.prune(model, 0.5)
    return means_of(model)


def kl_from_itself(model):
    bnn.posterior_as_prior(model)
    return bnn.kl_divergence(model)


def twice_under_one_draw(model):
    x = X.to(means_of(model)[0].device)
    with bnn.fixed_sample(model):
        return model(x) - model(x)


TOOLS = {
    "kl_divergence": bnn.kl_divergence,
    "prune": pruned,
    "posterior_as_prior": kl_from_itself,
    "to_deterministic": lambda model: list(bnn.to_deterministic(model).parameters()),
    "fixed_sample": twice_under_one_draw,
}


@pytest.mark.parametrize("name", TOOLS)
def test_each_tool_on_a_model_converted_on_the_device(name, device):
    def job(place):
        return TOOLS[name](bnn.bayesianize(plain().to(place), init_std=bnn.RelativeStd(0.1)))

    assert_as_on_cpu(job, device)


def test_the_summary(device):
    model = wide()
    assert str(bnn.summary(model)) == str(bnn.summary(model.to(device)))


def test_a_checkpoint_loads_into_a_model_on_the_device(device):
    model = narrow()
    bnn.Trainer(model, epochs=1, out="run", progress=False, device="cpu").fit((X, LABELS))
    loaded = bnn.load("run", model=plain().to(device))
    assert_close(bnn.predict(loaded, X).probs, bnn.predict(model, X).probs.to(device))


JOBS = {
    "predict": lambda model: bnn.predict(model, X).probs,
    "Predictor": lambda model: bnn.Predictor(model)(as_array(X)).probs,
    "estimate_evidence": lambda model: (
        bnn.estimate_evidence(model, bnn.CategoricalLikelihood(), (X, LABELS), num_samples=2).elbo
    ),
    "certify": lambda model: bnn.certify(model, (X, LABELS), num_passes=1).empirical_risk,
    "fit_posterior": lambda model: stds_of(
        bnn.fit_posterior(bnn.to_deterministic(model), (X, LABELS))
    ),
    "prune": pruned,
}


@pytest.mark.parametrize("name", JOBS)
def test_the_device_may_be_torchs_default(name, either_gpu):
    def job(place):
        model = narrow().to(place)
        with place:
            return JOBS[name](model)

    assert_as_on_cpu(job, either_gpu, 1e-3)
