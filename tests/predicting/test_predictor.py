import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import mlp


def test_it_is_the_average_over_its_held_draws(device):
    layer, x = (
        bnn.BayesianLinear(3, 4, init_std=0.5, device=device),
        torch.randn(20, 3, device=device),
    )
    predictor = bnn.Predictor(nn.Sequential(layer, nn.Dropout()), num_samples=40).train()
    weights, biases = predictor.draws_0, predictor.draws_1
    expected = (x @ weights.mT + biases[:, None]).softmax(-1).mean(0)
    nn.init.zeros_(layer.weight_posterior.mean)
    assert_close(predictor(x).probs, expected)
    assert_close(predictor(x[:1]).probs, expected[:1])
    assert torch.equal(predictor(x).epistemic, predictor(x).epistemic)
    assert layer.training
    assert layer.weight_posterior.mean.requires_grad


def test_its_draws_travel_in_the_state_dict():
    first, second, x = bnn.Predictor(mlp(3, 4)), bnn.Predictor(mlp(3, 4)), torch.randn(2, 3)
    second.load_state_dict(first.state_dict())
    assert_close(second(x), first(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "likelihood", [None, bnn.GaussianLikelihood(0.3)], ids=["classes", "regression"]
)
@pytest.mark.slow
def test_it_exports_to_torch_and_to_onnx(likelihood):
    plain = nn.Sequential(nn.Conv1d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 3))
    predictor = bnn.Predictor(bnn.bayesianize(plain, init_std=0.3), likelihood, num_samples=3)
    example, x = torch.randn(2, 1, 3), torch.randn(5, 1, 3)
    program = torch.export.export(
        predictor, (example,), dynamic_shapes=(({0: torch.export.Dim("batch")},),)
    )
    torch.export.save(program, "predictor.pt2")
    assert_close(tuple(torch.export.load("predictor.pt2").module()(x)), tuple(predictor(x)))

    torch.onnx.export(program, f="predictor.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession("predictor.onnx")
    outputs = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(tuple(map(torch.tensor, outputs)), tuple(predictor(x)))


def test_a_list_of_numbers_gets_a_clear_error():
    with pytest.raises(bnn.InputError, match="as_tensor"):
        bnn.Predictor(bnn.BayesianLinear(1, 2))([[1.0]])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_it_copies_a_model_that_keeps_tensors_of_its_last_pass():
    model = bnn.bayesianize(nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 3)))
    x = torch.randn(5, 4)
    model.kept = {"activations": [model(x)]}
    expected = bnn.to_deterministic(model)(x).softmax(1)
    assert_close(bnn.Predictor(model)(x).probs, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("include", [None, "4"])
def test_batch_norm_exports_with_any_batch_size(include):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    predictor = bnn.Predictor(
        bnn.bayesianize(nn.Sequential(*layers), include=include), num_samples=3
    )
    shapes = (({0: torch.export.Dim("batch")},),)
    program = torch.export.export(predictor, (torch.randn(5, 1, 4, 4),), dynamic_shapes=shapes)
    x = torch.randn(9, 1, 4, 4)
    assert_close(program.module()(x), predictor(x))
