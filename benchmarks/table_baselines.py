"""What a user with a table would try instead, each fitted from a data frame."""

import numpy as np
import pandas as pd
import torch
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_selector
from sklearn.compose import make_column_transformer as by_column
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def typed(frame):
    """Dates as days, and other text as categories, which the baselines cannot work out."""
    frame = frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        numbers = pd.to_numeric(frame[name], errors="coerce")
        if name == "date":
            frame[name] = (pd.to_datetime(frame[name]) - pd.Timestamp(0)).dt.days
        elif numbers.notna().mean() > 0.9:
            frame[name] = numbers
        else:
            frame[name] = frame[name].fillna("missing").astype("category")
    return frame


def linear(x, y, classifies):
    """Its penalty is chosen by cross-validation."""
    numbers, categories = (make_column_selector(dtype_include=t) for t in ("number", "category"))
    encode = by_column(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), categories),
    )
    model = RidgeCV(np.logspace(-3, 3, 13))
    if classifies:
        model = LogisticRegressionCV(Cs=np.logspace(-2, 2, 5), scoring="neg_log_loss", max_iter=500)
    return make_pipeline(encode, model).fit(x, y)


def boosting(x, y, classifies):
    kind = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    return kind(random_state=0).fit(x, y)


def tuned_boosting(x, y, classifies):
    """With early stopping, and its leaves and the target's scale chosen on a fifth of the rows."""
    options = {"learning_rate": 0.05, "max_iter": 2000, "early_stopping": True, "random_state": 0}
    kind = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
    models = [kind(max_leaf_nodes=n, n_iter_no_change=30, **options) for n in (6, 31)]
    if not classifies and (y > 0).all():
        on_logs = {"func": np.log, "inverse_func": np.exp}
        models += [TransformedTargetRegressor(clone(model), **on_logs) for model in models]
    pipeline, split = make_pipeline(models[0]), ShuffleSplit(1, test_size=0.2, random_state=0)
    scoring = "neg_log_loss" if classifies else "neg_mean_squared_error"
    return GridSearchCV(pipeline, {pipeline.steps[0][0]: models}, scoring=scoring, cv=split).fit(
        x, y
    )


def catboost(x, y, classifies):
    kind = CatBoostClassifier if classifies else CatBoostRegressor
    categories = list(x.select_dtypes("category"))
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": torch.get_num_threads()}
    return kind(cat_features=categories, **options).fit(x, y)
