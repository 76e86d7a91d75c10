"""How often the estimators' 90% intervals and sets cover, when the training rows come in groups.

The baseline is ridge or logistic regression with conformal scores from five folds. It is told the
true groups, which the estimators must find.
"""

import argparse
import functools
import logging

import measure
import numpy as np
import torch
from scipy.stats import sem
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from threadpoolctl import threadpool_limits

from bayesnn.sklearn import BayesianClassifier, BayesianRegressor

NUM_GROUPS, NUM_TESTED, LEVEL = 100, 3000, 0.9
COLUMNS = "Intervals, %", "Conformal, %", "Sets, %", "Width"
BASELINE = "Baseline: intervals, %", "Sets, %", "Width"


def copies(generator, jitter):
    """Training rows with their groups, and each kind of test row."""

    def rows(count):
        x = generator.normal(size=(count, 6))
        return x, x[:, 0] + np.sin(2 * x[:, 1]) + generator.normal(size=count)

    (x, y), groups = rows(NUM_GROUPS), np.tile(np.arange(NUM_GROUPS), 4)
    x = x[groups] + jitter * generator.normal(size=x[groups].shape)
    return (x, y[groups], groups), {"new rows": rows(NUM_TESTED)}


def customers(generator):
    traits = generator.normal(size=(NUM_GROUPS + NUM_TESTED, 5))
    effects = generator.normal(size=len(traits))

    def rows(who):
        amount, noise = generator.normal(size=(2, len(who)))
        return np.c_[traits[who], amount], traits[who, 0] + amount / 2 + effects[who] + 0.3 * noise

    groups = np.repeat(np.arange(NUM_GROUPS), 6)
    new, known = NUM_GROUPS + np.arange(NUM_TESTED), np.arange(NUM_TESTED) % NUM_GROUPS
    return (*rows(groups), groups), {"new customers": rows(new), "known customers": rows(known)}


TABLES = {
    "Each row four times": functools.partial(copies, jitter=0),
    "The same, with noise of 1%": functools.partial(copies, jitter=0.01),
    "Six rows a customer": customers,
}


def baseline(x, y, groups):
    """From test rows to its intervals' coverage, its sets' coverage, and the intervals' width."""
    folds, labels = list(GroupKFold(5).split(x, groups=groups)), 1 * (y > 0)
    level = LEVEL * (1 + 1 / NUM_GROUPS)
    reach = np.quantile(np.abs(y - cross_val_predict(RidgeCV(), x, y, cv=folds)), level)
    probs = cross_val_predict(LogisticRegression(), x, labels, cv=folds, method="predict_proba")
    least = np.quantile(probs[np.arange(len(y)), labels], 1 - level)
    ridge, logistic = RidgeCV().fit(x, y), LogisticRegression().fit(x, labels)

    def score(x, y):
        kept = logistic.predict_proba(x)[np.arange(len(y)), 1 * (y > 0)] >= least
        return 100 * (np.abs(y - ridge.predict(x)) <= reach).mean(), 100 * kept.mean(), 2 * reach

    return score


def trial(name, seed):
    torch.set_num_threads(1)
    logging.getLogger("bayesnn").setLevel("ERROR")
    (x, y, groups), tests = TABLES[name](np.random.default_rng(seed))
    with threadpool_limits(1):
        regressor = BayesianRegressor(progress=False).fit(x, y)
        classifier = BayesianClassifier(progress=False).fit(x, y > 0)
        simple, scores = baseline(x, y, groups), {}
        for kind, (x, y) in tests.items():
            plain, conformal = (
                regressor.predict_interval(x, LEVEL, flag) for flag in (False, True)
            )
            covered = [(bounds[:, 0] <= y) & (y <= bounds[:, 1]) for bounds in (plain, conformal)]
            covered.append(classifier.predict_set(x, LEVEL)[np.arange(len(y)), 1 * (y > 0)])
            scores[kind] = [*100 * np.mean(covered, 1), np.diff(plain).mean(), *simple(x, y)]
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    print(measure.describe(torch.device("cpu")))
    with measure.processes(arguments.processes) as pool:
        for name in TABLES:
            trials = list(pool.map(functools.partial(trial, name), range(arguments.seeds)))
            for kind in trials[0]:
                columns = np.array([scores[kind] for scores in trials]).T
                cells = [f"{column.mean():.2f} ± {sem(column):.2f}" for column in columns]
                measure.print_table([[f"{name}: {kind}", *cells]], ["", *COLUMNS, *BASELINE])


if __name__ == "__main__":
    main()
