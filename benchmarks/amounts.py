"""The regressor on simulated claims, half of them zero, against their true mean and std.

The baseline is a Tweedie GLM with a log link, which is the true form of the mean.
"""

import argparse
import functools
import logging

import measure
import numpy as np
import torch
from sklearn.linear_model import TweedieRegressor
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

from bayesnn.sklearn import BayesianRegressor

NUM_TRAINED, NUM_TESTED, CHANCE, FAR = 800, 4000, 0.5, 4.0
COLUMNS = {
    "Mean's error, %": ".0f",
    "GLM's error, %": ".0f",
    "Std over the true one": ".2f",
    "GLM's std": ".2f",
    "Above the 95% quantile, %": ".1f",
    "Of far rows, %": ".1f",
    "Far rows flagged, %": ".0f",
}


def log_normal(std):
    return lambda rng, count: rng.lognormal(-(std**2) / 2, std, count), np.exp(std**2)


def rare_large(rng, count):
    return rng.gamma(5, 1 / 5, count) * 20 ** (rng.random(count) < 0.03) / (0.97 + 0.03 * 20)


# A draw of amounts whose mean is 1, and their mean square.
SHAPES = {
    "Gamma of shape 0.3": (lambda rng, count: rng.gamma(0.3, 1 / 0.3, count), 1 + 1 / 0.3),
    "Log-normal, log std 1": log_normal(1),
    "Log-normal, log std 1.7": log_normal(1.7),
    "3% are 20 times as large": (rare_large, 1.2 * (0.97 + 0.03 * 400) / (0.97 + 0.03 * 20) ** 2),
}


def claims(rng, shape, count, is_far=False):
    """The inputs, the claims, and their true means and stds."""
    x, (draw, mean_square) = rng.normal(size=(count, 4)), SHAPES[shape]
    if is_far:
        x[:, 0] = FAR
    sizes = 1000 * np.exp(x[:, 0] / 2 - x[:, 1] / 4)
    y = sizes * draw(rng, count) * (rng.random(count) < CHANCE)
    return x, y, CHANCE * sizes, sizes * np.sqrt(CHANCE * mean_square - CHANCE**2)


def tweedie(x, y, x_test):
    """Its means, and its stds by Pearson's dispersion. Five folds choose its power and penalty."""
    grid = {"power": [1.2, 1.5, 1.8, 1.95], "alpha": [0, 0.01, 0.1, 1, 10]}
    glm = TweedieRegressor(link="log", max_iter=1000)
    glm = GridSearchCV(glm, grid, scoring="neg_mean_squared_error").fit(x, y).best_estimator_
    fitted, means = glm.predict(x), glm.predict(x_test)
    dispersion = np.mean((y - fitted) ** 2 / fitted**glm.power)
    return means, np.sqrt(dispersion * means**glm.power)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def trial(shape, seed):
    torch.set_num_threads(1)
    logging.getLogger("bayesnn").setLevel("ERROR")
    rng = np.random.default_rng(seed)
    x, y, _, _ = claims(rng, shape, NUM_TRAINED)
    x_test, y_test, means, stds = claims(rng, shape, NUM_TESTED)
    x_far, y_far, _, _ = claims(rng, shape, NUM_TESTED, is_far=True)
    with threadpool_limits(1):
        model = BayesianRegressor(progress=False).fit(x, y)
        near, far = model.predict_distribution(x_test), model.predict_distribution(x_far)
        glm_means, glm_stds = tweedie(x, y, x_test)
    return [
        *(100 * rms(each - means) / rms(means) for each in (near.mean.numpy(), glm_means)),
        *(rms(each) / rms(stds) for each in (near.std.numpy(), glm_stds)),
        100 * np.mean(y_test > near.quantile(0.95).numpy()),
        100 * np.mean(y_far > far.quantile(0.95).numpy()),
        100 * far.unusual.double().mean().item(),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    with measure.processes(2) as pool:
        seeds = range(arguments.seeds)
        scores = {name: list(pool.map(functools.partial(trial, name), seeds)) for name in SHAPES}
    measure.print_spreads(scores, COLUMNS)


if __name__ == "__main__":
    main()
