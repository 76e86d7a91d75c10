import gzip
import itertools
import math
import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import bayesnn as bnn

ROOT = Path(__file__).parents[1]
# A seeded statistic may lie this many standard errors from its true value.
Z = 5
# Flags of `bayesnn train` for a tiny network on `write_table`'s t.csv, or `write_digits`' data/.
_QUICK = "--model=mlp", "--epochs=2", "--no-progress", "--device=cpu"
TABLE_FLAGS = "--data=t.csv", "--target=price", "--noise=constant", *_QUICK
DIGITS_FLAGS = "--data-dir=data", "--hidden=8", *_QUICK


def assert_mean(samples, expected):
    """The mean over the first dimension is `expected`, within Z standard errors."""
    samples = samples.detach().double()
    error = samples.std(0) / math.sqrt(len(samples))
    assert ((samples.mean(0) - expected).abs() <= Z * error + 1e-6).all()


def mlp(*widths, **options):
    layers = []
    for size_in, size_out in itertools.pairwise(widths):
        layers += [bnn.BayesianLinear(size_in, size_out, **options), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def blobs(count=64):
    y = torch.arange(count) % 3
    return torch.randn(count, 4) + 4 * nn.functional.one_hot(y, 4), y


def gradients(model):
    grads = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return grads


@torch.no_grad()
def set_posterior(posterior, mean, std):
    posterior.mean.copy_(torch.as_tensor(mean))
    posterior.log_std.copy_(torch.as_tensor(std).log())


class LinearRegression:
    """y = Xw + noise with w ~ N(0, I), where all is known in closed form."""

    noise_std = 0.5

    def __init__(self, count=24, orthogonal=False):
        x = torch.randn(count, 3, dtype=torch.float64)
        self.x = 3 * torch.linalg.qr(x).Q if orthogonal else x + 0.5 * x[:, :1]
        self.y = self.x @ torch.randn(3).double() + self.noise_std * torch.randn(count).double()
        self.likelihood = bnn.GaussianLikelihood(self.noise_std, learn_noise=False).double()

    def posterior(self, beta=1.0):
        """The Gibbs posterior, p(w) p(D | w)^(1 / beta)."""
        weight = 1 / (beta * self.noise_std**2)
        precision = torch.eye(3) + weight * self.x.T @ self.x
        mean = torch.linalg.solve(precision, weight * self.x.T @ self.y)
        return MultivariateNormal(mean, precision_matrix=precision)

    def mean_field(self, beta=1.0):
        exact = self.posterior(beta)
        return exact.mean, exact.precision_matrix.diag().rsqrt()

    def log_evidence(self):
        covariance = self.x @ self.x.T + self.noise_std**2 * torch.eye(len(self.x))
        return MultivariateNormal(0 * self.y, covariance).log_prob(self.y).item()


def assert_same_run(first, second):
    assert_close(bnn.load(first).state_dict(), bnn.load(second).state_dict(), rtol=0, atol=0)


def snapshot(folder="."):
    """The content of each file but a run's lock."""
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


def write_table(path):
    """60 prices that grow with an area, beside a category that does not matter."""
    generator = np.random.default_rng(0)
    area, place = generator.uniform(0, 10, 60), generator.choice(["town", "farm"], 60)
    price = 5 * area + generator.normal(size=60)
    rows = [",".join(map(str, row)) for row in zip(area, place, price, strict=True)]
    Path(path).write_text("\n".join(["area,place,price", *rows, ""]))


def comments(is_angry):
    """Six random words for each row. Those of the angry ones ask for a refund too."""
    words = [first + second for first in ("ba", "do", "ki", "mu") for second in "lmnrst"]
    rows = np.random.default_rng(0).choice(words, (len(is_angry), 6))
    return [
        " ".join(row) + " refund" * bool(flag) for row, flag in zip(rows, is_angry, strict=True)
    ]


def write_idx(path, array):
    content = b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape)
    content += array.astype(np.uint8).tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_digits(root, folder="MNIST", suffix=".gz", source="mnist-sample", sizes=(300, 100)):
    """A few real images in torchvision's layout."""
    sample = np.load(ROOT / "bayesnn/data/sample" / f"{source}.npz")
    raw = Path(root) / folder / "raw"
    for part, stem, size in zip(("train", "test"), ("train", "t10k"), sizes, strict=True):
        if size:
            write_idx(raw / f"{stem}-images-idx3-ubyte{suffix}", sample[f"{part}_images"][:size])
            write_idx(raw / f"{stem}-labels-idx1-ubyte{suffix}", sample[f"{part}_labels"][:size])
    return raw


def write_photos(root, count=60):
    """Noisy red and blue photos of mixed sizes, in a folder for each colour."""
    generator, paths = np.random.default_rng(0), []
    for index in range(count):
        pixels = generator.integers(0, 100, (*generator.integers(20, 70, 2), 3), dtype=np.uint8)
        pixels[..., 2 * (index % 2)] += 150
        paths.append(Path(root, ("red", "blue")[index % 2], f"{index}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(paths[-1])
    return paths
