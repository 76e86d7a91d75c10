"""`choose_method`, where the outputs or the batches are unusual."""

import torch
from torch import nn

import bayesnn as bnn
from bayesnn.predicting import agreement
from bayesnn.predicting.moments import moment_outputs
from tests.predicting.moments.networks import Around


def test_a_model_with_no_rule_for_one_row_gets_draws():
    x, head = torch.randn(64, 4), bnn.BayesianLinear(4, 2)
    model = Around(nn.Linear(4, 4), lambda y: head(y.squeeze()).view(-1, 2), x, outputs=0)
    model.add_module("last", head)
    predictor = bnn.Predictor.of(model, bnn.CategoricalLikelihood())
    assert "no batch dimension" in agreement.choose_method(predictor, [x])
    assert predictor.method == "draws"


def test_a_large_map_is_judged_by_some_of_its_positions(monkeypatch):
    monkeypatch.setattr(agreement, "_MAX_KEPT", 300)
    maps, likelihood = torch.randn(2, 4, 3, 8, 8), bnn.CategoricalLikelihood(class_dim=1)
    kept = agreement._thinned(likelihood, [maps, maps])
    assert kept.shape == (4, 100, 3)
    assert torch.equal(kept[:2], kept[2:])
    pixels = maps[0].movedim(1, -1).reshape(-1, 3)
    assert (kept[0, :, None] == pixels).all(2).any(1).all()


def test_any_failure_of_the_pass_means_draws():
    x = torch.randn(64, 4)
    model = Around(nn.Linear(4, 4), lambda y: {torch.Tensor: y}[type(y)], x)
    predictor = bnn.Predictor.of(model, bnn.CategoricalLikelihood())
    assert "the pass of moments failed (KeyError" in agreement.choose_method(predictor, [x])
    assert predictor.method == "draws"


def test_the_scale_does_not_overshoot_on_a_confident_classifier(monkeypatch):
    def too_wide(model, inputs, variance_scale=1.0):
        return moment_outputs(model, inputs, variance_scale=2 * variance_scale)

    torch.manual_seed(0)
    model, x = bnn.BayesianLinear(32, 2, init_std=0.15), torch.randn(64, 32)
    model.weight_posterior.mean.data.zero_()
    model.bias_posterior.mean.data.copy_(torch.tensor([0.0, 7]))
    monkeypatch.setattr(agreement, "moment_outputs", too_wide)
    predictor = bnn.Predictor(model)
    agreement.choose_method(predictor, [x])
    assert predictor.method == "moments"
    assert 0.45 < predictor.variance_scale < 0.65  # One layer's moments are exact at 0.5.
