import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.data.tables.known_groups import fit_known_groups
from bayesnn.predicting.calibration import Calibration
from bayesnn.predicting.predictor import Member, join_members
from bayesnn.predicting.targets import TargetTransform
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


def two_members(likelihood, temperature=1.0):
    members = [Member(mlp(3, 2, init_std=0.3), likelihood) for _ in range(2)]
    predictor = bnn.Predictor.of(*join_members(members))
    predictor.calibration = Calibration(temperature)
    if not likelihood.takes_logits:
        predictor.target = TargetTransform([5, -5], [2, 3])
        predictor.calibration = Calibration(1.0, [temperature] * 2, [0.1, 0], [0.2, 0.3])
    return predictor


@pytest.fixture(params=["classes", "regression"])
def grouped(request):
    """A predictor that knows the groups of the even rows, and those rows."""
    is_classes = request.param == "classes"
    likelihood = bnn.CategoricalLikelihood() if is_classes else bnn.GaussianLikelihood(0.3)
    predictor, x = two_members(likelihood, 2.0), torch.randn(6, 3)
    predictor.known = two_members(likelihood, 0.5)
    predictor.known_groups = fit_known_groups(x[::2], np.arange(3), [0, 1])
    return predictor, x


@pytest.mark.parametrize("holds_draws", [False, True])
def test_each_row_gets_the_prediction_for_its_kind_of_group(grouped, holds_draws, device):
    predictor, x = grouped[0].to(device), grouped[1].to(device)
    with bnn.posterior_mean(predictor):
        known, new = predictor.known.predict(x, 4), predictor.for_new_groups().predict(x, 4)
        results = [predictor.predict(rows, 4) for rows in (x, iter(x.split(4)))]
    if holds_draws:
        predictor = bnn.Predictor(predictor, num_samples=4)
        results, known = [predictor(x), predictor(input=x)], predictor.known(x)
        predictor.known = None
        new = predictor(x)
    for result in results:
        assert_close(result.take(slice(0, None, 2)), known.take(slice(0, None, 2)))
        assert_close(result.take(slice(1, None, 2)), new.take(slice(1, None, 2)))


@pytest.mark.parametrize("holds_draws", [False, True])
def test_copies_and_threads_give_the_same_prediction(grouped, holds_draws):
    original, x = grouped
    predictor = bnn.Predictor(original, num_samples=4) if holds_draws else original
    expected = predictor(x)
    bnn.save(predictor, "saved")
    for again in (
        copy.deepcopy(predictor),
        pickle.loads(pickle.dumps(predictor)),
        bnn.load("saved", model=original),
    ):
        assert_close(again(x), expected, rtol=0, atol=0)
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(predictor, [x] * 9)), [expected] * 9, rtol=0, atol=0)


@pytest.mark.slow
def test_its_calibration_units_and_groups_survive_torch_export(grouped):
    predictor, x = bnn.Predictor(grouped[0], num_samples=4), grouped[1]
    shapes = (({0: torch.export.Dim("batch")},),)
    torch.export.save(torch.export.export(predictor, (x[:3],), dynamic_shapes=shapes), "p.pt2")
    assert_close(tuple(torch.export.load("p.pt2").module()(x)), tuple(predictor(x)))


def test_weights_never_load_under_a_calibration_that_is_not_theirs():
    plain, calibrated = (two_members(bnn.CategoricalLikelihood(), t) for t in (1.0, 2.0))
    with pytest.raises(RuntimeError, match=r"Missing key.*calibration"):
        calibrated.load_state_dict(plain.state_dict())
    plain.load_state_dict(calibrated.state_dict())
    assert plain.calibration.temperature == 2
