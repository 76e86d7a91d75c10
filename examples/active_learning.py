"""Active learning on MNIST: label by epistemic uncertainty, or at random."""

import argparse

import torch
from matplotlib.figure import Figure
from torch import nn

import bayesnn as bnn
from bayesnn.data.mnist import load_images

START, PICKS, CANDIDATES, STEPS = 40, 20, 1000, 80

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="mnist", help="mnist or mnist-sample")
parser.add_argument("--rounds", type=int, default=14)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--out", default="active_learning.png")
arguments = parser.parse_args()
(x, y), (x_test, y_test) = (load_images(arguments.data, part) for part in ("train", "test"))


def learning_curve(seed, by_uncertainty):
    torch.manual_seed(seed)
    order = torch.randperm(len(y))
    labelled, pool = order[:START], order[START:]
    plain = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    model = bnn.bayesianize(plain, prior=bnn.GaussianPrior(std=0.2), init_std=0.05)
    # Tempered: with so few labels, the true ELBO stays close to the prior.
    trainer = bnn.Trainer(
        model, epochs=STEPS, batch_size=1000, lr=0.02, beta=0.02, device="cpu", progress=False
    )
    for _ in range(arguments.rounds):
        trainer.fit((x[labelled], y[labelled]))
        guesses = bnn.predict(model, x_test, num_samples=8).probs.argmax(1)
        yield (guesses == y_test).float().mean().item()
        pool = pool[torch.randperm(len(pool))]
        if by_uncertainty:
            epistemic = bnn.predict(model, x[pool[:CANDIDATES]]).epistemic
            pool[:CANDIDATES] = pool[epistemic.argsort(descending=True)]
        labelled, pool = torch.cat([labelled, pool[:PICKS]]), pool[PICKS:]


figure = Figure(figsize=(7, 3.4), layout="constrained")
axes = figure.add_subplot(xlabel="Labels", ylabel=f"Accuracy on {arguments.data}")
counts = START + PICKS * torch.arange(arguments.rounds)
for name, by_uncertainty in ("Most epistemic", True), ("Random", False):
    curves = torch.tensor(
        [list(learning_curve(seed, by_uncertainty)) for seed in range(arguments.seeds)]
    )
    axes.plot(counts, curves.mean(0), ".-", label=name)
    axes.fill_between(counts, curves.amin(0), curves.amax(0), alpha=0.2)
    print(f"{name}: {curves[:, -1].mean():.1%} with {counts[-1]} labels")
axes.legend(frameon=False, title=f"Mean and range of {arguments.seeds} seeds")
figure.savefig(arguments.out, dpi=110)
