import ctypes
import math

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from bayesnn import kernels
from bayesnn.environment import derive_seed
from bayesnn.kernels import native
from tests.helpers import Z, assert_mean

pytestmark = pytest.mark.skipif(not native.available, reason="the C kernel is not in use")


def threefry(counter, key):
    words = (ctypes.c_uint32 * 2)(*counter)
    native.library.bayesnn_threefry(words, ctypes.c_uint64(key))
    return tuple(words)


def normal(size):
    return kernels.standard_normal(torch.empty(size))


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # The test vectors published with Random123.
        ((0, 0), 0, (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 2**64 - 1, (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), 0x03707344_13198A2E, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_known_answers(counter, key, expected):
    assert threefry(counter, key) == expected


def test_the_noise_is_box_muller_of_those_bits():
    key, expected = 123456789012345, torch.empty(2, 2, 512)
    for block in range(2):
        for index in range(512):
            radial, angular = threefry((index, block), key)
            radius = math.sqrt(-2 * math.log((radial // 2 + 0.5) / 2**31))
            angle = ctypes.c_int32(angular | 1).value * math.pi / 2**32
            expected[block, 0, index] = radius * math.sin(angle)
            expected[block, 1, index] = radius * math.cos(angle) * (-1) ** angular
    assert_close(torch.ops.bayesnn.normal(torch.tensor(key), [2, 2, 512]), expected)


def test_moments_shape_and_tails():
    noise = normal(4_000_000)
    for power, moment in enumerate([0, 1, 0, 3, 0, 15], start=1):
        assert_mean(noise**power, moment)
    assert stats.kstest(noise[:500_000].numpy(), "norm").pvalue > 1e-4
    for edge in 2, 3, 4:
        expected = len(noise) * stats.norm.sf(edge)
        for tail in noise > edge, noise < -edge:
            assert abs(tail.sum() - expected) < Z * expected**0.5


def assert_independent(first, second):
    assert_mean(first * second, 0)
    assert_mean((first**2 - 1) * (second**2 - 1), 0)


@pytest.mark.parametrize("lag", [1, 2, 8, 512, 1024])
def test_independence_within_a_tensor(lag):
    noise = normal(300_000)
    assert_independent(noise[:-lag], noise[lag:])


def test_independence_across_tensors_steps_and_ranks():
    steps = [normal(100_000) for _ in range(4)]
    for epoch, rank in (0, 0), (0, 1), (1, 0):
        torch.manual_seed(derive_seed(0, epoch, rank))
        steps.append(normal(100_000))
    for index, first in enumerate(steps):
        for second in steps[:index]:
            assert_independent(first, second)


def test_the_seed_decides_the_numbers_at_any_thread_count():
    results = []
    for threads in 1, 2, 3, 1:
        torch.set_num_threads(threads)
        torch.manual_seed(5)
        noise = normal(100_001)
        prior = torch.tensor([0.5, 1, 0.1])
        sums = (
            kernels.gaussian_kl((noise, noise, *prior[:2])),
            kernels.mixture_energy(noise, *prior),
        )
        results.append((noise, kernels.draw(noise, noise), sums))
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


def test_the_kernel_refuses_memory_that_it_would_misread():
    for tensor in torch.zeros(4, 4).T, torch.zeros(4).half():
        with pytest.raises(TypeError, match="contiguous float32 CPU"):
            native.draw(None, tensor, key=1)


def test_a_stale_build_is_left_unused(monkeypatch):
    monkeypatch.setattr(native, "_INTERFACE", native._INTERFACE + 1)
    with pytest.warns(UserWarning, match="install bayesnn again"):
        assert native._load() is None


def test_a_rectified_gaussian_against_its_closed_form():
    z, std = torch.linspace(-8, 8, 3001).double(), torch.logspace(-3, 3, 3001).double().flip(0)
    cdf, pdf = (torch.tensor(f(z.numpy())) for f in (stats.norm.cdf, stats.norm.pdf))
    first, second = z * cdf + pdf, (z * z + 1) * cdf + z * pdf
    mean, variance, slope = native.rectify((z * std).float(), std.square().float())
    for actual, expected in (
        (mean / std, first),
        (variance / std**2, second - first**2),
        (slope, cdf),
    ):
        assert_close(actual.double(), expected, rtol=1e-6, atol=2e-6)
        assert (actual >= 0).all()
    assert native.rectify(torch.tensor([math.nan]), torch.ones(1))[0].isnan()
