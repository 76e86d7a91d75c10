import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from bayesnn.convert.trained import structure_score, trained_matrices

INITIALISERS = [
    nn.init.xavier_uniform_,
    nn.init.kaiming_normal_,
    nn.init.orthogonal_,
    nn.init.uniform_,
    nn.init.zeros_,
    nn.init.eye_,
    lambda weight: nn.init.trunc_normal_(weight, std=0.02),
    lambda weight: nn.init.sparse_(weight, 0.5),
]


def trained_network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    model.append(nn.Linear(64, 3))
    x, optimizer = torch.randn(256, 20), torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.step()
    return model


def test_the_score_of_independent_weights_is_standard():
    torch.manual_seed(0)
    scores = torch.tensor([structure_score(torch.randn(24, 100)) for _ in range(400)])
    assert abs(scores.mean()) < 4 / 20
    assert abs(scores.std() - 1) < 4 / 800**0.5


@pytest.mark.parametrize("initialise", INITIALISERS)
def test_no_initialiser_looks_like_training(initialise):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(*shape) for shape in [(1, 50), (4, 3), (300, 20), (96, 96)])
    for layer in model:
        initialise(layer.weight)
    model.extend([nn.LSTM(8, 16), nn.Embedding(50, 8, 0), nn.Conv2d(1, 8, 3)])
    assert not trained_matrices(model)


def test_a_new_head_is_told_from_a_trained_body():
    model = trained_network()
    assert trained_matrices(model) == {model[index].weight for index in (0, 2, 4)}
    model[4] = nn.Linear(64, 5)
    assert trained_matrices(model) == {model[0].weight, model[2].weight}
    nn.init.normal_(model[4].weight)
    nn.init.zeros_(model[4].bias)
    assert trained_matrices(model) == {model[0].weight, model[2].weight}


def test_a_tensor_too_small_to_tell_follows_the_model_s_skill():
    layer = nn.Linear(3, 1)
    nn.init.ones_(layer.weight[:, :1]).detach().mul_(2)
    assert not trained_matrices(layer)
    assert trained_matrices(layer, has_skill=True) == {layer.weight}


def test_a_trained_model_s_positions_token_and_layer_scale_count_as_trained():
    model = trained_network()
    model.positions = nn.Parameter(0.01 * torch.randn(1, 197, 8) @ torch.randn(8, 192))
    model.token = nn.Parameter(0.01 * torch.randn(1, 1, 192))
    model.layer_scale = nn.Parameter(torch.rand(192, 1, 1))
    assert trained_matrices(model) >= {model.positions, model.token, model.layer_scale}
    fresh = nn.ParameterList([torch.randn(1, 197, 192), torch.randn(1, 1, 192)])
    assert not trained_matrices(fresh)
