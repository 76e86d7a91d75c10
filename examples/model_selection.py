"""Picking a polynomial's degree by the ELBO, and by the exact evidence."""

import argparse

import torch
from matplotlib.figure import Figure
from torch.distributions import MultivariateNormal
from torch.special import legendre_polynomial_p

import bayesnn as bnn

NOISE_STD, TRUE_DEGREE, DEGREES = 0.3, 3, range(2, 10)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--out", default="model_selection.png")
arguments = parser.parse_args()

torch.manual_seed(0)
x = 2 * torch.rand(40, 1) - 1
y = 2 * x**TRUE_DEGREE - x + NOISE_STD * torch.randn_like(x)
likelihood = bnn.GaussianLikelihood(NOISE_STD, learn_noise=False)

exact, estimates = [], []
for degree in DEGREES:
    features = legendre_polynomial_p(x, torch.arange(degree + 1))
    model = bnn.BayesianLinear(degree + 1, 1, bias=False, init_std=0.1, estimator="local")
    trainer = bnn.Trainer(model, likelihood, epochs=arguments.steps, lr=0.05, progress=False)
    trainer.fit((features, y))
    estimates.append(
        bnn.estimate_evidence(model, likelihood, (features, y), num_samples=arguments.steps)
    )
    covariance = features @ features.T + NOISE_STD**2 * torch.eye(len(x))
    exact.append(MultivariateNormal(torch.zeros(len(x)), covariance).log_prob(y[:, 0]).item())

elbos = [estimate.elbo for estimate in estimates]
figure = Figure(figsize=(7, 3.4), layout="constrained")
axes = figure.add_subplot(xlabel="Degree", ylabel="Nats")
axes.plot(DEGREES, exact, "k-", label="Exact log evidence")
weighted = [(e.importance_weighted, e.importance_weighted_se) for e in estimates]
axes.errorbar(DEGREES, *zip(*weighted, strict=True), fmt="x", label="Importance-weighted estimate")
axes.errorbar(DEGREES, elbos, [e.elbo_se for e in estimates], fmt=".--", label="ELBO")
axes.legend(frameon=False)
figure.savefig(arguments.out, dpi=110)
by_elbo, by_evidence = (DEGREES[scores.index(max(scores))] for scores in (elbos, exact))
print(f"The ELBO picks degree {by_elbo}, and the exact evidence degree {by_evidence}.")
