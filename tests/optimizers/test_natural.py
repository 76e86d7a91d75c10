import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import Z
from tests.kernels.paths import use_path
from tests.optimizers.cases import BETA, CHANGES, NUM_DATA, PRIORS, nll, train, twins

LR, RHO, MOMENTUM, CLIP, ADAM_LR = 0.3, 0.05, 0.8, 0.02, 0.01
OPTIONS = {"lr": LR, "rho": RHO, "momentum": MOMENTUM, "clip": CLIP, "adam_lr": ADAM_LR}


def test_it_is_the_published_update_on_a_curvature():
    """Shen et al.'s equations, with their own h and the gradient at the draw alone."""
    layer = bnn.BayesianLinear(70, 30, bias=False, prior=bnn.GaussianPrior(0.1, 0.5), init_std=0.6)
    q, k = layer.weight_posterior, BETA / NUM_DATA
    optimizer = bnn.NaturalGradient(layer, NUM_DATA, beta=BETA, **OPTIONS)
    delta, mean, average = k / 0.5**2, q.mean.detach().double(), 0
    h = k / q.std.detach().double().square() - delta
    for _ in range(5):
        optimizer.zero_grad()
        weight = q.rsample()
        weight.retain_grad()
        (0.002 * (weight - torch.linspace(-1, 1, 70)).square().sum()).backward()
        optimizer.step()
        estimate = weight.grad * (weight.detach() - mean) * (h + delta) / k
        h = h + RHO * (estimate - h) + 0.5 * RHO**2 * (estimate - h) ** 2 / (h + delta)
        average = MOMENTUM * average + (1 - MOMENTUM) * weight.grad
        newton = (average + delta * (mean - 0.1)) / (h + delta)
        mean = mean - LR * newton.clamp(-CLIP, CLIP)
    assert 0 < (newton.abs() > CLIP).float().mean() < 1
    assert_close(q.mean, mean.float())
    assert_close(q.std, (k / (h + delta)).sqrt().float())


def by_the_formula(model, steps=4):
    """The KL's gradient by autograd, and the update in the precision."""
    posteriors = [q for _, q in bnn.named_posteriors(model)]
    means, stds = ({getattr(q, name): q for q in posteriors} for name in ("mean", "log_std"))
    others = [p for p in model.parameters() if p not in means and p not in stds]
    adam = torch.optim.Adam(others, ADAM_LR, betas=(MOMENTUM, 0.999))
    averages, k = dict.fromkeys(means, 0), BETA / NUM_DATA
    for step in range(steps):
        model.zero_grad()
        nll(model, step).backward()
        data = {p: torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in means}
        (k * bnn.kl_divergence(model)).backward()
        with torch.no_grad():
            for log_std in filter(lambda p: p.requires_grad, stds):
                curvature = k * (-2 * log_std).exp()
                extra_rate, error = (
                    0.1 * ((curvature / 0.1).log() / 2).clamp(0, 1),
                    log_std.grad / k,
                )
                u = RHO * error + extra_rate * error.clamp(-1, 1)
                log_std.copy_(-0.5 * ((-2 * log_std).exp() * (1 + u + u**2 / 2)).log())
            for mean in filter(lambda p: p.requires_grad, means):
                averages[mean] = MOMENTUM * averages[mean] + (1 - MOMENTUM) * data[mean]
                newton = (averages[mean] + mean.grad - data[mean]) * means[mean].std ** 2 / k
                mean -= LR * newton.clamp(-CLIP, CLIP)
        adam.step()


def assert_follows_the_formula(model, twin):
    train(model, bnn.NaturalGradient(model, NUM_DATA, beta=BETA, **OPTIONS))
    by_the_formula(twin)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("estimator", ["weight", "local", "flipout"])
@pytest.mark.parametrize("prior", PRIORS)
def test_every_prior_and_estimator_follows_the_formula(prior, estimator, device):
    assert_follows_the_formula(*twins(prior=PRIORS[prior](), estimator=estimator, device=device))


@pytest.mark.parametrize("path", ["torch", "device"])
@pytest.mark.parametrize("prior", PRIORS)
def test_also_without_the_c_kernel(prior, path, monkeypatch):
    use_path(monkeypatch, path)
    assert_follows_the_formula(*twins(prior=PRIORS[prior]()))


@pytest.mark.parametrize("change", CHANGES)
def test_also_with_ties_frozen_tensors_and_other_layouts(change, device):
    assert_follows_the_formula(*twins(change, device))


def test_a_schedule_scales_all_three_rates():
    model, twin = twins(init_std=0.6)
    halved = OPTIONS | {"lr": LR / 2, "rho": RHO / 2, "adam_lr": ADAM_LR / 2}
    train(model, bnn.NaturalGradient(model, NUM_DATA, **halved), steps=[0])
    optimizer = bnn.NaturalGradient(twin, NUM_DATA, **OPTIONS)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    train(twin, optimizer, steps=[0])
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("placeholder", [0, 1e-6])
def test_a_rate_that_rises_becomes_the_peak(placeholder):
    model, twin = twins()
    optimizers = [
        bnn.NaturalGradient(network, NUM_DATA, **OPTIONS | {"lr": lr})
        for network, lr in ((model, placeholder), (twin, LR))
    ]
    for network, optimizer in zip((model, twin), optimizers, strict=True):
        for lr in LR, LR / 4:
            optimizer.param_groups[0]["lr"] = lr
            train(network, optimizer, steps=[0])
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_its_defaults_learn_a_small_noise():
    x, model, likelihood = torch.randn(200, 3), bnn.BayesianLinear(3, 1), bnn.GaussianLikelihood()
    y = x.sum(1, keepdim=True) + 0.05 * torch.randn(200, 1)
    options = {"epochs": 750, "optimizer": "natural", "progress": False, "device": "cpu"}
    bnn.Trainer(model, likelihood, **options).fit((x, y))
    # A std from n residuals has a relative standard error of 1 / sqrt(2n).
    assert likelihood.noise_std.item() == pytest.approx(0.05, rel=Z / 400**0.5)


def test_a_group_of_plain_parameters_takes_lr_as_adams():
    model, likelihood = bnn.BayesianLinear(2, 1), bnn.GaussianLikelihood()
    optimizer = bnn.NaturalGradient(model, NUM_DATA)
    optimizer.add_param_group({"params": likelihood.parameters(), "lr": 0.25})
    likelihood.log_noise_std.sum().backward()
    optimizer.step()
    assert likelihood.log_noise_std.item() == pytest.approx(-0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_std_that_starts_far_too_narrow_adapts_far_faster_at_first(dtype):
    q = bnn.GaussianPosterior(torch.zeros(1, dtype=dtype), init_std=1e-12)
    optimizer, log_stds = bnn.NaturalGradient(q, NUM_DATA), []
    for _ in range(203):
        log_stds.append(q.log_std.item())
        optimizer.step()
    rises = torch.tensor(log_stds).diff()
    assert_close(rises, torch.tensor([0.103 / 2] * 200 + [0.003 / 2] * 2), rtol=0.01, atol=0)


def test_a_warm_up_from_zero_takes_steps_of_the_usual_scale():
    model, twin = twins(prior=bnn.GaussianPrior(std=1e6), init_std=0.01)
    optimizers = [bnn.NaturalGradient(network, NUM_DATA, **OPTIONS) for network in (model, twin)]
    optimizers[0].beta = 0
    for network, optimizer in zip((model, twin), optimizers, strict=True):
        train(network, optimizer, steps=[0])
    # Only the entropy's pull on the stds sets them apart.
    ours, theirs = model.wide.weight_posterior, twin.wide.weight_posterior
    assert (theirs.log_std - ours.log_std).mean().item() == pytest.approx((RHO + 0.1) / 2, rel=0.1)
    assert_close(ours.mean, theirs.mean, rtol=0, atol=LR * CLIP / 2)
    with pytest.raises(bnn.InputError, match="no scale at beta 0"):
        bnn.NaturalGradient(model, NUM_DATA, beta=0)
