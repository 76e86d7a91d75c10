"""The estimators at their defaults, beside a linear model and boosted trees.

python benchmarks/tables.py real FOLDER    # Thirteen tables with categories, dates and gaps.
python benchmarks/tables.py small          # A few hundred rows, nearly linear.
python benchmarks/tables.py cost           # Time and memory, up to a million rows.
"""

import argparse
import functools
import itertools
import resource
import time
import warnings
from pathlib import Path

import measure
import numpy as np
import pandas as pd
import table_baselines
import torch
from scipy.stats import gmean
from sklearn import datasets
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, train_test_split
from threadpoolctl import threadpool_limits

from bayesnn.groups.finding import table_groups
from bayesnn.sklearn import BayesianClassifier, BayesianRegressor

MIXED = ["diamonds", "adult", "california", "king_county", "telco"]
MORE = ["ames", "churn", "insurance", "german", "phoneme", "satellite", "hpc", "airfoil"]
CLASSES = {"adult", "telco", "churn", "german", "phoneme", "satellite", "hpc"}
BASELINES = {
    "Linear": table_baselines.linear,
    "HistGradientBoosting": table_baselines.boosting,
    "The same, tuned": table_baselines.tuned_boosting,
    "CatBoost": table_baselines.catboost,
}


def ours(x, y, classifies):
    return (BayesianClassifier if classifies else BayesianRegressor)(progress=False).fit(x, y)


def losses(x, y, classifies, train, test, baselines):
    """Our loss and each baseline's, and our 90% intervals' or sets' coverage. On one thread."""
    torch.set_num_threads(1)
    threadpool_limits(1)

    def loss(model, rows):
        if classifies:
            return log_loss(y.iloc[test], model.predict_proba(rows), labels=model.classes_)
        return root_mean_squared_error(y.iloc[test], model.predict(rows))

    model, truth = ours(x.iloc[train], y.iloc[train], classifies), y.iloc[test].to_numpy()
    if classifies:
        covered = model.predict_set(x.iloc[test])[truth[:, None] == model.classes_]
    else:
        lower, upper = model.predict_interval(x.iloc[test]).T
        covered = (lower <= truth) & (truth <= upper)
    typed = table_baselines.typed(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        fitted = [
            BASELINES[name](typed.iloc[train], y.iloc[train], classifies) for name in baselines
        ]
    others = [loss(baseline, typed.iloc[test]) for baseline in fitted]
    return [loss(model, x.iloc[test]), *others, covered.mean()]


def show(name, classifies, values, baselines):
    row = [f"{name}, {'NLL' if classifies else 'RMSE'}", *(f"{value:.6g}" for value in values)]
    measure.print_table([row], ["", "bayesnn", *baselines, "90% coverage"])
    return values


def real_table(folder, baselines, name):
    path = folder / f"{name}.csv.gz" if name in MIXED else folder / "more" / f"{name}.csv.gz"
    table = pd.read_csv(path)
    order = np.random.RandomState(0).permutation(len(table))
    split = np.split(order, [round(0.8 * len(table))])
    if name in MORE:
        split = train_test_split(np.arange(len(table)), test_size=0.2, random_state=0)
    return losses(table.iloc[:, :-1], table.iloc[:, -1], name in CLASSES, *split, baselines)


def real(arguments):
    names, baselines = arguments.tables, arguments.baselines
    with measure.processes(2) as pool:
        each = pool.map(functools.partial(real_table, arguments.folder, baselines), names)
        scores = np.array(
            [show(n, n in CLASSES, row, baselines) for n, row in zip(names, each, strict=True)]
        )
    ratios, rows = scores[:, :1] / scores[:, 1:-1], []
    for title, group in {"The five": MIXED, "The eight": MORE, "All": names}.items():
        if (chosen := np.isin(names, group)).any():
            for measured, summary in ("geometric mean", gmean), ("worst", np.max):
                cells = [f"{ratio:.3f}" for ratio in summary(ratios[chosen], axis=0)]
                rows.append([f"{title}, {measured}", *cells])
    measure.print_table(rows, ["Our error over", *baselines])


def small(_):
    """Means over three folds of each of three shuffles."""
    options, baselines = {"return_X_y": True, "as_frame": True}, ["Linear", "HistGradientBoosting"]
    tables = {
        "diabetes": (*datasets.load_diabetes(**options), False),
        "breast cancer": (*datasets.load_breast_cancer(**options), True),
        "linear, noisy": (*datasets.make_regression(300, 10, noise=100, random_state=1), False),
        "linear, precise": (*datasets.make_regression(300, 25, noise=10, random_state=1), False),
        "logistic": (*logistic_table(400, 10), True),
    }
    for name, (x, y, classifies) in tables.items():
        x, y = pd.DataFrame(x), pd.Series(y)
        folds = (KFold(3, shuffle=True, random_state=seed).split(x) for seed in range(3))
        score = functools.partial(losses, x, y, classifies, baselines=baselines)
        with measure.processes(2) as pool:
            scores = list(pool.map(score, *zip(*itertools.chain(*folds), strict=True)))
        show(name, classifies, np.mean(scores, 0), baselines)


def logistic_table(rows, columns):
    generator = np.random.default_rng(1)
    x = generator.normal(size=(rows, columns))
    return x, x @ generator.normal(size=columns) / 2 + generator.logistic(size=rows) > 0


def cost_of(rows):
    """Twelve numbers and three categories, in a process of its own."""
    x, y = datasets.make_friedman1(rows, 12, noise=1, random_state=0)
    frame = pd.DataFrame(x).add_prefix("number ")
    for index in range(3):
        frame[f"kind {index}"] = np.random.default_rng(index).choice(list("abcdefgh"), rows)
    seconds, ratio = seconds_to_fit(ours, frame, y), ""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if rows <= 100_000:  # Beyond that, CatBoost takes many minutes.
        baseline = seconds_to_fit(table_baselines.catboost, table_baselines.typed(frame), y)
        ratio = f"{seconds / baseline:.1f}"
    values, started = table_baselines.typed(frame), time.perf_counter()
    table_groups(values, y[:, None])
    share = (time.perf_counter() - started) / seconds
    return [f"{rows:,}", f"{seconds:.0f}", f"{share:.1%}", ratio, f"{peak:.2f}"]


def seconds_to_fit(fit, x, y):
    started = time.perf_counter()
    fit(x, y, classifies=False)
    return time.perf_counter() - started


def cost(_):
    rows = []
    for count in 1000, 50_000, 1_000_000:
        with measure.processes(1) as pool:
            rows.append(pool.submit(cost_of, count).result())
    measure.print_table(
        rows, ["Rows", "Seconds to fit", "Finding groups", "Times CatBoost's", "Peak GiB"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {part.__name__: part for part in (real, small, cost)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, nargs="?", help="holds adult.csv.gz and more/")
    parser.add_argument("--tables", nargs="+", choices=MIXED + MORE, default=MIXED + MORE)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    arguments = parser.parse_args()
    if arguments.part == "real" and arguments.folder is None:
        parser.error("real needs the tables' folder")
    print(measure.describe(torch.device("cpu")))
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
