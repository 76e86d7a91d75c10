"""A job is run on the CPU and on the device, and must give the same numbers on both.

The two draw different noise, so the models here are too narrow for that to show.
"""

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, TensorDataset

import bayesnn as bnn

CPU = torch.device("cpu")
NARROW = 1e-7

_generator = torch.Generator().manual_seed(0)
X = torch.randn(48, 4, generator=_generator)
LABELS = X[:, :3].argmax(1)
REALS = X[:, :1] + torch.randn(48, 1, generator=_generator) / 3
COUNTS = REALS.exp().round()


def laplace_noise(output):
    return torch.distributions.Laplace(output, torch.ones_like(output), validate_args=False)


# How to make each likelihood, how many outputs it takes, and its targets.
LIKELIHOODS = {
    "categorical": (bnn.CategoricalLikelihood, 3, LABELS),
    "bernoulli": (bnn.BernoulliLikelihood, 1, (REALS > 0).float()),
    "gaussian": (lambda: bnn.GaussianLikelihood(0.5), 1, REALS),
    "heteroscedastic": (bnn.HeteroscedasticGaussianLikelihood, 2, REALS),
    "student": (lambda: bnn.StudentTLikelihood(scale=0.5, learn_df=True), 1, REALS),
    "poisson": (bnn.PoissonLikelihood, 1, COUNTS),
    "negative_binomial": (lambda: bnn.NegativeBinomialLikelihood(0.3), 1, COUNTS),
    "function": (lambda: laplace_noise, 1, REALS),
}


def as_array(tensor):
    """As NumPy makes them: floats in float64."""
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


# The forms that labelled data takes, from (x, y, device).
FORMS = {
    "tensors": lambda x, y, _: (x, y),
    "device_tensors": lambda x, y, device: (x.to(device), y.to(device)),
    "float64_targets": lambda x, y, _: (x, torch.from_numpy(as_array(y))),
    "arrays": lambda x, y, _: (as_array(x), as_array(y)),
    "device_dataset": lambda x, y, device: TensorDataset(x.to(device), y.to(device)),
    "loader": lambda x, y, _: DataLoader(TensorDataset(x, y), 16),
    "python_numbers": lambda x, y, _: DataLoader([*zip(x, y.flatten().tolist(), strict=True)], 16),
}


def plain(outputs=3):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def narrow(outputs=3, **options):
    return bnn.bayesianize(plain(outputs), init_std=NARROW, **options)


def assert_as_on_cpu(job, device, tolerance=1e-4):
    """`job(device)` gives the numbers of `job(CPU)`, in any nest. Returns the device's."""
    results = []
    for place in CPU, device:
        torch.manual_seed(0)
        results.append(job(place))
    expected, actual = tree_map(lambda x: x.cpu() if torch.is_tensor(x) else x, results)
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return results[1]
