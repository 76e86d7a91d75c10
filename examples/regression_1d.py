"""Three posteriors on two clusters of data. Only the widest covers the truth between them."""

import argparse

import torch
from matplotlib.figure import Figure
from torch import nn

import bayesnn as bnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="regression_1d.png")
arguments = parser.parse_args()

torch.manual_seed(arguments.seed)
x = torch.cat([torch.rand(100, 1) - 2, torch.rand(100, 1) + 1])
y = (2.5 * x).sin() + 0.1 * torch.randn_like(x)
likelihood = bnn.GaussianLikelihood(0.1, learn_noise=False)
options = {"epochs": arguments.steps, "batch_size": 200, "lr": 0.02, "device": "cpu"}

plain = nn.Sequential(nn.Linear(1, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 1))
mean_field = bnn.bayesianize(plain, init_std=0.01, estimator="local")
bnn.Trainer(mean_field, likelihood, **options).fit((x, y))
bnn.Trainer(plain, likelihood, objective=bnn.NLLLoss, **options).fit((x, y))
models = {
    "Mean-field": mean_field,
    "fit_posterior, last layer": bnn.fit_posterior(plain, (x, y), likelihood),
    "fit_posterior, every layer": bnn.fit_posterior(plain, (x, y), likelihood, include="*"),
}

grid = torch.linspace(-3, 3, 241)
figure = Figure(figsize=(10, 3.2), layout="constrained")
for axes, (name, model) in zip(figure.subplots(1, 3, sharey=True), models.items(), strict=True):
    on_grid, on_data = (
        bnn.predict(model, inputs, likelihood, num_samples=300) for inputs in (grid[:, None], x)
    )
    lower, upper = on_grid.interval(0.9)
    axes.set(title=name, xlabel="x", ylim=(-3, 3))
    axes.fill_between(grid, lower[:, 0], upper[:, 0], alpha=0.3, label="90% interval")
    axes.plot(grid, on_grid.mean, label="Mean")
    axes.plot(grid, (2.5 * grid).sin(), ":", color="grey", label="Truth")
    axes.plot(x, y, "k.", markersize=3, label="Data")
    middle = len(grid) // 2
    stds = on_grid.epistemic[middle].sqrt().item() / on_data.epistemic.sqrt().mean().item()
    widths = (upper - lower)[middle].item() / -torch.sub(*on_data.interval(0.9)).mean().item()
    print(f"{name}: in the gap, {stds:.1f} times the epistemic std and {widths:.1f} the interval")
figure.axes[0].legend(frameon=False, ncols=2)
figure.savefig(arguments.out, dpi=110)
