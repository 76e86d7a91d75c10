"""Bayesian models inside ordinary torch code."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bayesnn as bnn
from tests.helpers import gradients, mlp

ESTIMATORS = ["weight", "local", "flipout"]


def cnn(estimator="weight", **options):
    """Its dense layer is large enough for the C kernel."""
    plain = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 20))
    return bnn.bayesianize(plain, estimator=estimator, init_std=0.1, **options)


def batch():
    return torch.randn(4, 2, 6, 6), torch.arange(4)


def elbo(model):
    return bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 1000)


@pytest.mark.parametrize(
    ("estimator", "prior"),
    [
        ("weight", None),
        pytest.param("local", bnn.LearnedPrior(), marks=pytest.mark.slow),
        pytest.param("flipout", bnn.ScaleMixturePrior(0.5, 1, 0.1), marks=pytest.mark.slow),
    ],
)
def test_compiles_whole_and_once_with_eagers_gradients(estimator, prior):
    torch._dynamo.reset()
    model, (x, y) = cnn(estimator, prior=prior), batch()
    criterion, counter = elbo(model), CompileCounterWithBackend("aot_eager")

    def loss():
        return criterion(model(x), y)

    compiled, optimizer = (
        torch.compile(loss, fullgraph=True, backend=counter),
        torch.optim.SGD(model.parameters(), 0.01),
    )
    for step in range(3):
        results = []
        for function in compiled, loss:
            torch.manual_seed(step)
            value = function()
            value.backward()
            if function is loss:
                optimizer.step()
            results.append((value, gradients(model)))
        assert_close(*results, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


def test_compiled_models_follow_the_modes():
    torch._dynamo.reset()
    model, x = mlp(3, 2, init_std=1.0), torch.ones(1, 3)
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for mode in bnn.posterior_mean, bnn.fixed_sample, bnn.fixed_sample:
        with mode(model):
            assert_close(compiled(x), model(x))
    assert not torch.equal(compiled(x), compiled(x))
    assert counter.frame_count == 3


@pytest.mark.parametrize(
    ("estimator", "strict"), [("weight", True), *((e, False) for e in ESTIMATORS)]
)
def test_export_keeps_sampling_and_needs_no_custom_operator(estimator, strict):
    model, (x, _) = cnn(estimator), batch()
    program = torch.export.export(model, (x,), strict=strict)
    assert not any("bayesnn" in str(node.target) for node in program.graph.nodes)
    assert not torch.equal(program.module()(x), program.module()(x))
    assert type(model(x)) is torch.Tensor


def test_per_example_gradients_by_vmap_and_grad():
    model, (x, y) = cnn(), batch()

    def loss(parameters, image, label):
        return nn.functional.cross_entropy(
            functional_call(model, parameters, image[None]), label[None]
        )

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    with bnn.fixed_sample(model):
        per_example = vmap(grad(loss), (None, 0, 0))(parameters, x, y)
        nn.functional.cross_entropy(model(x[1:2]), y[1:2]).backward()
    assert_close({name: g[1] for name, g in per_example.items()}, gradients(model))
    outputs = vmap(lambda _: model(x), randomness="different")(torch.empty(2))
    assert not torch.equal(*outputs)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_autocast_keeps_parameters_and_kl_in_float32(estimator, device):
    model, (x, y) = cnn(estimator).to(device), batch()
    with torch.autocast(device.type, torch.bfloat16):
        output = model(x.to(device))
        terms = elbo(model).terms(output, y.to(device))
    terms.loss.backward()
    assert output.dtype == torch.bfloat16
    assert torch.equal(terms.kl, bnn.kl_divergence(model))
    assert {g.dtype for g in (terms.loss, *gradients(model).values())} == {torch.float32}


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.reentrant = block, None

    def forward(self, x):
        for _ in range(2):
            x = (
                self.block(x)
                if self.reentrant is None
                else checkpoint(self.block, x, use_reentrant=self.reentrant)
            )
        return x


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("style", ["layers", "held", "converted"])
def test_activation_checkpointing_gives_exact_gradients(style, estimator, reentrant):
    if style == "converted":
        plain = Checkpointed(nn.Sequential(nn.Linear(50, 50), nn.Dropout(0.2), nn.Tanh()))
        model = bnn.bayesianize(plain, estimator=estimator, init_std=0.1)
    else:
        model = Checkpointed(mlp(50, 50, 50, estimator=estimator, init_std=0.1))
    x, results = torch.randn(3, 50, requires_grad=True), []
    for model.reentrant in None, reentrant:
        torch.manual_seed(1)
        with bnn.fixed_sample(model if style == "held" else nn.Identity()):
            ((model(x) * model(model(x))).sum() + bnn.kl_divergence(model)).backward()
        results.append(gradients(model))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert all(posterior.hold is None for _, posterior in bnn.named_posteriors(model))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("estimator", ["weight", "local"])
def test_backward_after_the_hold_has_ended_is_refused(estimator, reentrant):
    model = Checkpointed(mlp(3, 3, estimator=estimator))
    model.reentrant = reentrant
    with bnn.fixed_sample(model):
        output = model(torch.ones(1, 3, requires_grad=True))
    with pytest.raises(RuntimeError, match="no longer held"):
        output.sum().backward()


def test_channels_last_changes_no_number():
    model, x, results = bnn.BayesianConv2d(16, 16, 3, init_std=0.1), torch.randn(2, 16, 5, 5), []
    for layout in torch.contiguous_format, torch.channels_last:
        torch.manual_seed(1)
        output = model.to(memory_format=layout)(x.to(memory_format=layout))
        (output.square().mean() + bnn.kl_divergence(model)).backward()
        assert output.is_contiguous(memory_format=layout)
        results.append((output, gradients(model)))
    assert_close(*results)


def test_construction_on_the_meta_device():
    def build():
        return bnn.BayesianLinear(3, 2, prior=bnn.GaussianPrior(0.1, 0.3))

    with torch.device("meta"):
        layer, converted = build(), cnn()
    assert all(tensor.is_meta for tensor in (*layer.state_dict().values(), *converted.parameters()))
    torch.manual_seed(1)
    layer.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(1)
    assert_close(layer.state_dict(), build().state_dict())
    real = cnn()
    converted.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(bnn.kl_divergence(converted), bnn.kl_divergence(real))


@pytest.mark.parametrize("mode", [bnn.fixed_sample, bnn.posterior_mean])
def test_a_later_forward_does_not_hide_an_ended_hold(mode):
    def run(model, reentrant):
        model.reentrant = reentrant
        torch.manual_seed(1)
        with mode(model):
            held = model(torch.ones(1, 3))
        (held + model(torch.ones(1, 3))).sum().backward()
        return gradients(model)

    with pytest.raises(RuntimeError, match="no longer held"):
        run(Checkpointed(mlp(3, 3)), reentrant=False)
    converted = bnn.bayesianize(Checkpointed(nn.Linear(3, 3)), init_std=0.5)
    assert_close(run(converted, reentrant=False), run(converted, reentrant=None))


@pytest.mark.parametrize("assign", [True, False])
def test_plain_weights_load_into_a_model_built_on_the_meta_device(assign):
    plain = nn.Sequential(nn.Linear(3, 2))
    with torch.device("meta"):
        model = bnn.bayesianize(nn.Sequential(nn.Linear(3, 2)))
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        plain.state_dict(), assign=assign
    )
    assert_close(model.state_dict(), bnn.bayesianize(plain).state_dict())


def test_predict_runs_under_vmap():
    model = nn.Sequential(nn.Linear(70, 200), nn.ReLU(), bnn.BayesianLinear(200, 20, init_std=1e-8))
    x = torch.randn(3, 2, 70)
    actual = vmap(lambda rows: bnn.predict(model, rows).probs, randomness="different")(x)
    assert_close(actual, model(x).softmax(-1))
