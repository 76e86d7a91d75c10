import math
import random

import pytest
import torch

import bayesnn as bnn
from bayesnn.training.convergence import why_unconverged
from bayesnn.training.options import TrainerOptions
from tests.helpers import blobs, mlp


def judged(nll_at, val_at=None, epochs=20, check_every=1, kl_at=lambda _: 0, **options):
    """The verdict on curves that are functions of the share of the distance travelled."""
    options, history = TrainerOptions(epochs=epochs, **options), []
    for epoch in range(1, epochs + 1):
        share = distance = epoch / epochs
        lr = options.lr
        if options.schedule == "cosine":
            distance = share + math.sin(math.pi * share) / math.pi
            lr *= (1 + math.cos(math.pi * share)) / 2
        nll = nll_at(distance)
        history.append({"epoch": epoch, "nll": nll, "loss": nll + kl_at(distance), "lr": lr})
        if val_at and epoch % check_every == 0:
            history[-1] |= {"val_nll": val_at(distance), "val_accuracy": 0.8}
    return why_unconverged(history, options)


def levelled(distance):
    return 0.3 + 2 * math.exp(-15 * distance)


def falling(distance):
    return 0.3 - 0.5 * math.log(distance)


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
@pytest.mark.parametrize("check_every", [1, 5])
def test_the_verdict_does_not_depend_on_the_schedule(schedule, check_every):
    options = {"schedule": schedule, "check_every": check_every}
    assert judged(levelled, levelled, **options) is None
    assert judged(falling, falling, **options).endswith("raise epochs to 80")
    assert judged(lambda d: 2 - d / 10, **options).endswith("raise lr to 0.01")


def test_a_noise_that_settles_does_not_hide_weights_that_never_moved():
    assert judged(lambda d: 5.9 if d < 0.8 else 1.47, lr=1e-6).endswith("raise lr to 0.001")
    assert judged(levelled, lr=1e-6) is None


def test_a_validation_nll_that_has_turned_up_calls_for_no_more_epochs():
    assert judged(falling, lambda d: 0.5 + d / 5) is None
    assert judged(falling, lambda d: 0.5 + 3 * abs(d - 0.85)) is None


def test_a_rate_that_is_high_already_is_not_raised():
    assert judged(lambda d: 2 - d, lr=0.02).endswith("raise epochs to 80")
    assert judged(lambda d: 2 - d, optimizer="natural").endswith("raise epochs to 80")


def test_a_flat_curve_is_a_fault_only_at_a_low_rate():
    assert judged(lambda _: 1.0) is None
    assert judged(lambda _: 1.0, lr=1e-6).endswith("raise lr to 0.001")


def test_a_rise_calls_for_a_lower_rate_unless_the_kl_explains_it():
    assert judged(lambda d: 1 + 3 * d).endswith("lower lr to 0.0001")
    assert judged(lambda d: 1 + 3 * d, kl_at=lambda d: 9 - 9 * d) is None
    assert judged(lambda d: min(1 + 3 * d, 3), kl_warmup=10) is None


def test_a_blow_up_in_the_first_epoch_calls_for_a_lower_rate():
    assert judged(lambda d: 900 if d < 0.15 else 20, lr=3).endswith("lower lr to 0.3")
    assert judged(lambda d: 900 if d < 0.15 else 0.1, lr=3) is None


def test_one_noisy_epoch_of_many_is_no_rise():
    assert judged(lambda d: levelled(d) + 2 * (d >= 1 - 1e-12), epochs=500) is None


def test_a_noise_that_settles_in_one_jump_is_no_trend():
    assert judged(lambda d: 9 if d < 0.85 else 1) is None


def test_one_record_shows_no_convergence():
    assert judged(falling, epochs=1).endswith("raise epochs to 10")
    assert judged(falling, lambda _: 0.01, epochs=1) is None
    assert why_unconverged([], TrainerOptions()) is None


def test_a_stop_by_patience_has_converged():
    history = [{"epoch": k, "nll": 9 - k, "loss": 9 - k, "lr": 1} for k in range(1, 9)]
    assert why_unconverged(history, TrainerOptions(epochs=8, patience=2)) is not None
    assert why_unconverged(history, TrainerOptions(epochs=50, patience=2)) is None


def test_jitter_raises_no_alarm():
    generator = random.Random(0)
    for epochs in range(3, 100):
        jittered = lambda d: levelled(d) + generator.gauss(0, 0.01)  # noqa: E731
        assert judged(jittered, jittered, epochs) is None


@pytest.mark.parametrize(("lr", "advice"), [(1e-6, "raise lr"), (1e-3, "raise lr"), (0.1, None)])
def test_real_fits(lr, advice):
    torch.manual_seed(0)
    (x, y), options = blobs(600), {"epochs": 12, "lr": lr, "progress": False, "device": "cpu"}
    trainer = bnn.Trainer(mlp(4, 16, 3), **options)
    why = why_unconverged(trainer.fit((x[:400], y[:400]), (x[400:], y[400:])), trainer.options)
    assert why is None if advice is None else advice in why
