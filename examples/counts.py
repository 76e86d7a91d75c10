"""Visits to a doctor, under three likelihoods, against a linear model and boosted trees.

The data are the RAND Health Insurance Experiment's, as statsmodels ships them.
"""

import argparse

import numpy as np
import statsmodels.api as sm
import torch
from scipy.optimize import minimize_scalar
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import nn

import bayesnn as bnn

LIKELIHOODS = {
    "Poisson": bnn.PoissonLikelihood,
    "negative binomial": bnn.NegativeBinomialLikelihood,
    "geometric, as a function": lambda: lambda output: torch.distributions.Geometric(logits=output),
}


def load():
    """Training, validation and test rows. Equal inputs, as in one person's years, stay together."""
    data = sm.datasets.randhie.load_pandas()
    x, y = (torch.tensor(frame.to_numpy(np.float32)) for frame in (data.exog, data.endog))
    distinct, groups = x.unique(dim=0, return_inverse=True)
    fold = torch.randperm(len(distinct))[groups] % 5
    x = (x - x[fold > 1].mean(0)) / x[fold > 1].std(0)
    return [(x[rows], y[rows, None]) for rows in (fold > 1, fold == 1, fold == 0)]


def network(likelihood, train, test, epochs):
    model = nn.Sequential(nn.Linear(train[0].shape[1], 32), nn.Tanh(), nn.Linear(32, 1))
    model = bnn.bayesianize(model, prior=bnn.LearnedPrior(), init_std=0.01, estimator="local")
    trainer = bnn.Trainer(model, likelihood, epochs=epochs, lr=0.01, batch_size=256, progress=False)
    trainer.fit(train)
    return bnn.predict(model.cpu(), test[0], trainer.likelihood.cpu())


def with_dispersion(candidates, val, test):
    """The best predictor of the mean, as a negative binomial fitted to the validation rows."""

    def prediction(predict, x, dispersion):
        means = torch.tensor(predict(x.numpy())).view(1, -1, 1)
        return bnn.CountPrediction(means, torch.full_like(means, dispersion))

    def best_fit(predict):
        def nll(dispersion):
            return -prediction(predict, val[0], dispersion).log_prob(val[1]).mean().item()

        return minimize_scalar(nll, bounds=(0.01, 10)), predict

    fit, predict = min(map(best_fit, candidates), key=lambda pair: pair[0].fun)
    return prediction(predict, test[0], fit.x)


def baselines(train, val, test):
    x, y = train[0].numpy(), train[1][:, 0].numpy()
    glm = sm.GLM(y, sm.add_constant(x), sm.families.NegativeBinomial(alpha=1)).fit()
    linear = [lambda x: glm.predict(sm.add_constant(x, has_constant="add"))]
    yield "Linear, negative binomial", with_dispersion(linear, val, test)
    trees = [
        HistGradientBoostingRegressor(
            "poisson", max_leaf_nodes=leaves, max_iter=count, early_stopping=False
        )
        for leaves in (2, 4, 31)
        for count in (10, 30, 100)
    ]
    predictors = [model.fit(x, y).predict for model in trees]
    yield "Boosted trees, negative binomial", with_dispersion(predictors, val, test)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=50)
    epochs = parser.parse_args().epochs
    torch.manual_seed(0)
    train, val, test = load()
    predictions = {
        f"Bayesian, {name}": network(make_likelihood(), train, test, epochs)
        for name, make_likelihood in LIKELIHOODS.items()
    }
    for name, prediction in (predictions | dict(baselines(train, val, test))).items():
        (lower, upper), y = prediction.interval(0.9), test[1]
        nll, rmse = -prediction.log_prob(y).mean(), (prediction.mean - y).square().mean().sqrt()
        coverage = ((lower <= y) & (y <= upper)).float().mean()
        print(f"{name:<36} NLL {nll:.3f}, RMSE {rmse:.2f}, 90% interval covers {coverage:.1%}")


if __name__ == "__main__":
    main()
