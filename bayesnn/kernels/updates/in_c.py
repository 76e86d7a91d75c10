"""The fused steps by the C kernel."""

import struct
from collections.abc import Sequence
from typing import Any

import torch

from bayesnn.kernels import native
from bayesnn.kernels.native import address
from bayesnn.kernels.updates.jobs import AdamJob, Fusable, NaturalJob

# The structs of update.c.
_POSTERIOR = "qQQQQQdd"
_ADAM_JOB = struct.Struct(_POSTERIOR + 2 * "QQQddddd")
_NATURAL_JOB = struct.Struct(_POSTERIOR + "QQQdddddddd")


def adam(jobs: Sequence[AdamJob]) -> float:
    packed = []
    for posterior, *states in jobs:
        fields, shape = _fields(posterior), posterior.mean.shape
        for step, first, second, kl_weight, rates in states:
            fields += address(step, ()), address(first, shape), address(second, shape)
            fields += kl_weight, *rates
        packed.append(_ADAM_JOB.pack(*fields))
    return _run(native.library.bayesnn_adam, packed)


def natural(jobs: Sequence[NaturalJob]) -> float:
    packed = []
    for posterior, (steps, average, kl_weight, rates) in jobs:
        state = address(steps[0], ()), address(steps[1], ()), address(average, posterior.mean.shape)
        packed.append(_NATURAL_JOB.pack(*_fields(posterior), *state, kl_weight, *rates))
    return _run(native.library.bayesnn_natural, packed)


def _fields(posterior: Fusable) -> list[float]:
    mean, log_std, centre, *prior = posterior
    shape = mean.shape
    arrays = [address(array, shape) for array in (mean, log_std, mean.grad, log_std.grad, centre)]
    return [shape.numel(), *arrays, *prior]


def _run(function: Any, packed: list[bytes]) -> float:
    # One call for all: each pass empties the caches, and Python is many times slower after it.
    return function(b"".join(packed), len(packed), torch.get_num_threads())
