import pytest
import torch
from torch import nn

import bayesnn as bnn
from bayesnn.convert.trained import trained_matrices
from bayesnn.training import recipe


def converted(model, num_data=1000, trained=()):
    recipe.convert(model, set(trained), num_data)
    return dict(bnn.named_posteriors(model))


def options_for(model, trained=(), num_data=1000, **given):
    return recipe.trainer_options(
        model, set(trained), 16, given, num_data=num_data, has_classes=True
    )


def rate_of(name, options):
    return options["lr"] * options["lr_scales"].get(name, 1)


def test_matrices_of_every_kind_become_bayesian_and_vectors_stay_plain():
    model = nn.ModuleList(
        [nn.Embedding(9, 4), nn.LSTM(4, 4), nn.MultiheadAttention(4, 2), nn.LayerNorm([4, 4])]
    )
    model.append(nn.Linear(4, 4).requires_grad_(False))
    assert [name.removesuffix("_posterior") for name in sorted(converted(model))] == [
        "0.weight",
        "1.weight_hh_l0",
        "1.weight_ih_l0",
        "2.in_proj_weight",
        "2.out_proj.weight",
    ]


def test_a_tensor_that_starts_at_zero_can_learn_and_adds_little_noise_at_first():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2))
    nn.init.zeros_(model[1].weight)
    usual, zero, _ = converted(model).values()
    assert zero.prior.std.item() == pytest.approx(usual.prior.std.item(), rel=0.1)
    assert 0 < zero.std.max() < usual.std.min() / 10
    first, second = (rate_of(f"{i}.weight_posterior.mean", options_for(model)) for i in (0, 1))
    assert second > first / 2


def test_the_prior_narrows_with_more_data_and_beta_falls_with_more_weights():
    few, many = (converted(nn.Linear(64, 64), rows)["weight_posterior"] for rows in (10**3, 10**6))
    assert many.prior.std < few.prior.std / 2
    narrow, wide = (options_for(nn.Linear(64, width))["beta"] for width in (64, 8192))
    assert wide < narrow / 10 < 0.1


def test_trained_weights_learn_far_more_slowly_than_a_new_head():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    body = [model[0].weight]
    converted(model, trained=body)
    options = options_for(model, body)
    slow, fast = (rate_of(f"{i}.weight_posterior.mean", options) for i in (0, 1))
    assert slow < fast / 10
    assert options["epochs"] < options_for(model)["epochs"] / 4


def test_a_given_rate_moves_the_means_rates_and_not_the_stds():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    converted(model)
    usual = options_for(model)
    lower = options_for(model, lr=usual["lr"] / 10)
    for name, ratio in ("1.weight_posterior.mean", 10), ("1.weight_posterior.log_std", 1):
        assert rate_of(name, usual) == pytest.approx(ratio * rate_of(name, lower))


def test_fixed_word_vectors_leave_the_other_layers_fresh():
    torch.manual_seed(0)
    vectors = nn.Embedding.from_pretrained(torch.randn(500, 4) @ torch.randn(4, 32))
    model = nn.ModuleList([vectors, nn.Embedding(8, 32), nn.MultiheadAttention(32, 2)])
    trained = trained_matrices(model)
    assert trained == {vectors.weight}
    assert options_for(model, trained)["epochs"] == options_for(model)["epochs"]


def test_a_convolution_before_a_batch_norm_has_a_narrower_prior_and_a_higher_rate():
    def settings(middle):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(8, 8, 3), middle, nn.Flatten(), nn.Linear(8, 2))
        prior = converted(model)["0.weight_posterior"].prior
        return prior.std.item(), rate_of("0.weight_posterior.mean", options_for(model))

    (std, rate), (normed_std, normed_rate) = settings(nn.ReLU()), settings(nn.BatchNorm2d(8))
    assert normed_std < 0.6 * std
    assert normed_rate > 1.15 * rate
