"""Outputs sampled with fixed antithetic noise, which is the same for every row."""

import functools
import math
import operator
import random
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

NUM_SAMPLES = 32
_MIN_SAMPLES = 4
# Wider noise repeats its columns. A prime keeps an image's rows from lining up.
_MAX_COLUMNS = 509
_MAX_CHUNK_VALUES = 2**24
# A share of each variance, and an amount, that give a singular covariance a Cholesky factor.
_JITTER = {torch.float32: (2e-5, 1e-30), torch.float64: (1e-8, 1e-60)}


def samples_by_moments(num_networks: int, num_samples: int = NUM_SAMPLES) -> int:
    """Each network's share of the samples: an even number, and at least 4."""
    return max(_MIN_SAMPLES, 2 * math.ceil(num_samples / num_networks / 2))


def antithetic_samples(
    mean: Tensor, size: int, offsets: Callable[[Tensor], Tensor], num_samples: int = NUM_SAMPLES
) -> Iterator[Tensor]:
    """`mean + offsets(noise)`, in chunks of shape (samples, *mean.shape).

    `offsets` is linear, and takes noise of shape (samples, size). Over all the chunks each column
    has mean 0 and variance 1, exactly. Up to `num_samples / 2` columns are also uncorrelated.
    """
    noise = fixed_noise(num_samples, size, mean)
    if torch.compiler.is_compiling():
        yield mean + offsets(noise)
        return
    for chunk in noise.split(max(1, _MAX_CHUNK_VALUES // max(mean.numel(), 1))):
        yield mean + offsets(chunk)


def square_root(covariance: Tensor, like: Tensor) -> Tensor:
    """The upper Cholesky factor R, such that RᵀR is the covariance, in the type of `like`."""
    size = covariance.shape[-1]
    if size == 1:
        root = covariance.sqrt()
    else:
        eye = torch.eye(size, dtype=covariance.dtype, device=covariance.device)
        share, least = _JITTER[covariance.dtype]
        covariance = covariance * (1 + share * eye) + least * eye
        if torch.compiler.is_exporting():
            root = _cholesky_by_elimination(covariance)
        else:
            root, failed = torch.linalg.cholesky_ex(covariance, upper=True)
            # A GPU's TF32 products round by more than the jitter. The variances stay right.
            stds = covariance.diagonal(0, -2, -1).abs().sqrt().unsqueeze(-1)
            root = torch.where(failed[..., None, None] > 0, stds * eye, root)
    return root.to(like.dtype).to(like.device)


def _cholesky_by_elimination(covariance: Tensor) -> Tensor:
    """ONNX has no factorisation. These five operations a row are the fastest in ONNX Runtime."""
    rows, pivots = [], []
    for number in range(covariance.shape[-1]):
        index = torch.tensor([number], device=covariance.device)
        row = covariance.index_select(1, index)
        pivot = row.index_select(2, index)
        covariance = covariance - row.mT @ (row / pivot)
        rows.append(row)
        pivots.append(pivot)
    return torch.cat(rows, 1) / torch.cat(pivots, 1).sqrt()


def fixed_noise(num_samples: int, size: int, like: Tensor) -> Tensor:
    """Of shape (num_samples, size). Do not write to it."""
    is_narrow = isinstance(size, int) and size <= _MAX_COLUMNS
    noise = _table(num_samples // 2, size if is_narrow else _MAX_COLUMNS, like.dtype, like.device)
    return noise if is_narrow else noise[:, torch.arange(size, device=like.device) % _MAX_COLUMNS]


def constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Cache a tensor that depends on the arguments alone. A tracer's has no values to keep."""

    @functools.lru_cache(maxsize=256)
    def cached(*args: object) -> Tensor:
        with torch.inference_mode(False):
            return make(*args)

    return lambda *args: make(*args) if torch.compiler.is_compiling() else cached(*args)


@constant
def _table(pairs: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    rows = zip(*_columns(pairs, size), strict=True)
    mirrored = [[sign * value for value in row] for row in rows for sign in (1, -1)]
    return torch.tensor(mirrored, dtype=dtype, device=device)


def _columns(pairs: int, size: int) -> list[list[float]]:
    """A normal's quantiles, shuffled. Each run of `pairs` columns is made orthogonal."""
    source, normal = random.Random(0), statistics.NormalDist()
    quantiles = [normal.inv_cdf(0.5 + (i + 0.5) / (2 * pairs)) for i in range(pairs)]
    columns: list[list[float]] = []
    while len(columns) < size:
        # Only `random()` is the same in every release of Python.
        shuffled = sorted(quantiles, key=lambda _: source.random())
        column = [value if source.random() < 0.5 else -value for value in shuffled]
        # The first rises from the centre, as a calibration gives early samples its narrowest noise.
        column = column if columns else quantiles
        for other in columns[len(columns) - len(columns) % pairs :]:
            overlap = _mean_product(column, other)
            column = [a - overlap * b for a, b in zip(column, other, strict=True)]
        if (mean_square := _mean_product(column, column)) > 1e-4:
            columns.append([value / math.sqrt(mean_square) for value in column])
    return columns


def _mean_product(a: list[float], b: list[float]) -> float:
    return sum(map(operator.mul, a, b)) / len(a)
