import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import assert_mean, mlp


def test_modes_nest_and_the_innermost_wins():
    model, x = mlp(3, 2).eval(), torch.ones(1, 3)
    with bnn.fixed_sample(model):
        held = model(x)
        with bnn.posterior_mean(model):
            mean = model(x)
            with bnn.fixed_sample(model):
                assert not torch.equal(model(x), mean)
            assert torch.equal(model(x), mean)
        assert torch.equal(model(x), held)
    assert not torch.equal(held, mean)
    assert not torch.equal(model(x), model(x))


def test_a_mode_ends_with_an_error_and_is_not_copied():
    model, x = mlp(3, 2), torch.ones(1, 3)
    with pytest.raises(ZeroDivisionError), bnn.posterior_mean(model):
        _ = 1 / 0
    with bnn.fixed_sample(model):
        clone = copy.deepcopy(model)
    for each in model, clone:
        assert not torch.equal(each(x), each(x))


def test_a_mode_reaches_other_threads():
    model, x = mlp(3, 2), torch.ones(1, 3)
    with bnn.fixed_sample(model), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(model, x).result(), model(x))


def test_sharing_a_draw_is_not_sharing_a_posterior():
    q = bnn.GaussianPosterior(torch.ones(20_000), init_std=0.5)
    assert_mean(q.rsample() * q.rsample(), 1.0)
    with bnn.fixed_sample(q):
        assert_mean(q.rsample() * q.rsample(), 1.25)


def test_the_noise_is_held_so_a_draw_follows_its_parameters():
    q = bnn.GaussianPosterior(torch.zeros(5), init_std=0.5)
    with bnn.fixed_sample(q):
        before = q.rsample()
        before.sum().backward()
        with torch.no_grad():
            q.mean += 1
        assert_close(q.rsample(), before + 1)
    assert_close(q.log_std.grad, before)
