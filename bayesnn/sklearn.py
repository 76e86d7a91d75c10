"""The recipe for tables, as scikit-learn estimators."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from bayesnn.data.datasets import split_frame
from bayesnn.data.inputs import DriftMonitor, with_combinations
from bayesnn.data.options import DataOptions, SplitRules
from bayesnn.data.tables.categories import usual_spellings
from bayesnn.data.tables.cells import cell_text
from bayesnn.data.tables.columns import DateColumn, NumericColumn
from bayesnn.data.tables.gap_codes import columns_with_codes, gap_codes_of, refuse_gap_codes
from bayesnn.data.tables.numbers import to_numbers
from bayesnn.devices import cpu_by_default
from bayesnn.environment import seeded
from bayesnn.errors import InputError
from bayesnn.evaluation import Conformal
from bayesnn.evaluation.inputs import as_array
from bayesnn.groups.finding import table_groups
from bayesnn.groups.ids import numbered, read_groups
from bayesnn.likelihoods import Prediction, RegressionPrediction
from bayesnn.limits import check_epoch_limit
from bayesnn.pipeline.checks import check_recipe
from bayesnn.pipeline.config import RunConfig
from bayesnn.pipeline.defaults import defaults_for
from bayesnn.pipeline.estimator_arguments import (
    are_labels,
    as_list,
    class_indices,
    column_names,
    frame_of_array,
    position_names,
    read_class_weight,
    read_sample_weight,
)
from bayesnn.pipeline.estimator_messages import flags_as_arguments, warnings_with_arguments
from bayesnn.pipeline.fitting import fit_run
from bayesnn.pipeline.run import Run
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.summaries import score_out_of_fold
from bayesnn.predicting.runner import require_method
from bayesnn.saving.legacy import modules as old_modules
from bayesnn.saving.legacy.data import FrameForm

__all__ = ["BayesianClassifier", "BayesianRegressor"]
__getattr__ = old_modules.names_of(__name__)

_ROWS_AT_ONCE, _NUM_SAMPLES = 8192, 40
_RULES = SplitRules(min_rows=4)
_COLUMN_ARGUMENTS = "categorical", "numeric", "drop", "keep"


class _Predicted(NamedTuple):
    """Some rows as the model's inputs, their prediction, and what is unusual in each."""

    inputs: Tensor
    prediction: Any
    unusual: list[str]


@dataclass(kw_only=True, eq=False, repr=False)
class _TableEstimator(BaseEstimator):
    """
    `X` is an array, or a data frame that may hold text, categories and dates. Cells may be missing.

    Args:
        hidden: the width of each hidden layer.
        components: how many networks of each design are trained.
        beta: the weight of the KL. Like the next two, it follows the table's size by default.
        epochs: passes over the rows.
        batch_size: rows per step.
        lr: Adam's peak learning rate.
        categorical: names or positions of columns whose numbers are categories.
        numeric: the same for columns to read as numbers, though they look like an ID or a date.
        drop: the same for columns to leave out.
        keep: the same for columns to use, though they look like an ID, copy the target or hold a
            code for a gap. The target's columns are y0, y1 and so on.
        missing: codes that stand for a gap, such as -999, or "COLUMN=-999" for one column.
        date_order: day or month, whichever comes first in text such as 01/02/2024.
        time_zone: the zone of times that name none, such as Europe/Paris.
        num_samples: draws of the weights in a prediction. By default it predicts by moments if
            held-out rows show that they agree with draws, and else by 40 draws.
        device: where it trains: cpu, auto, cuda, cuda:N or mps. It predicts on the CPU.
        progress: whether to show a progress bar.
        random_state: the seed of the folds, the training and the draws.

    Attributes:
        model_: the fitted run, with its `predictor`, `config`, `info`, `schema` and `history`.
    """

    hidden: Sequence[int] = (64, 64)
    components: int = 5
    beta: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float = 0.01
    categorical: Sequence[str | int] | None = None
    numeric: Sequence[str | int] | None = None
    drop: Sequence[str | int] | None = None
    keep: Sequence[str | int] | None = None
    missing: Sequence[str | float] | None = None
    date_order: str = "auto"
    time_zone: str | None = None
    num_samples: int | None = None
    device: str = "cpu"
    progress: bool = True
    random_state: Any = 0

    model_: Run = field(init=False)
    _form: FrameForm | None = field(default=None, init=False)  # Only in a pickle of format 1.

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_conformal" in state:
            from bayesnn.saving.legacy.runs import upgrade_estimator

            upgrade_estimator(state)
        super().__setstate__(state)  # An argument that was added since has the class's default.

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def predict_distribution(self, X: Any) -> Any:
        """The library's prediction, such as a `RegressionPrediction`, in the target's own units.

        Its `unusual` is true of the rows that `unusual_columns` names.
        """
        return self._shaped(Prediction.cat([part.prediction for part in self._predictions(X)]))

    def novelty(self, X: Any) -> np.ndarray:
        """How far each row lies from the training rows. A typical one scores about 1."""
        return torch.cat([part.prediction.novelty for part in self._predictions(X)]).numpy()

    def unusual_columns(self, X: Any) -> np.ndarray:
        """For each row, the columns in which it is unlike the training rows, or "" for none.

        It is "(combination)" if each cell is usual, but the row's novelty is high. About 1 in 20
        familiar rows get that too.
        """
        parts = self._predictions(X, warns=False)
        return np.array([names for part in parts for names in part.unusual], dtype=object)

    def conformalize(self, X: Any, y: Any, groups: Any = None) -> Any:
        """Base conformal intervals or sets on these rows, which `fit` must not have seen.

        That gives them their guarantee. Until then they rest on the out-of-fold predictions.
        From now on, `predict_interval` is conformal by default. `groups` is as in `fit`.
        """
        check_is_fitted(self)
        predictor, targets = self.model_.predictor, self._held_out_targets(y)
        with self._allowing(targets):
            inputs, parts, _ = zip(*self._predictions(X), strict=True)
            check_consistent_length(torch.cat(inputs), targets)
            prediction = Prediction.cat(parts)
            conformal = Conformal(prediction, targets, groups)  # This checks the targets too.
            if groups is None:
                is_known = predictor.is_known(torch.cat(inputs)).numpy()
                conformal = Conformal(prediction, targets, self._groups_among(X, targets, is_known))
        predictor.conformal = conformal
        if predictor.known is not None:  # These rows stand for both kinds.
            predictor.known.conformal = None
        self._is_conformalized = True
        return self

    @contextmanager
    def _allowing(self, targets: Any) -> Iterator[None]:
        """A negative target that is held out lifts the cut at zero, unless the block fails."""
        with ExitStack() as undo:
            for predictor in self.model_.predictor, self.model_.predictor.known:
                if predictor is not None and (target := predictor.target) is not None:
                    undo.callback(setattr, predictor, "target", target)
                    values = torch.tensor(as_array("y", targets), device="cpu").nan_to_num()
                    if values.numel() == len(values) * len(target.center):
                        predictor.target = target.allowing(values.view(len(values), -1))
            yield
            undo.pop_all()

    def _groups_among(self, X: Any, targets: Any, is_known: np.ndarray) -> np.ndarray:
        """Rows of a known group are independent given that group, unless they are copies."""
        schema = self.model_.schema
        values = pd.concat(self._read(X), ignore_index=True)
        numbers = [c.name for c in schema.features if isinstance(c, NumericColumn | DateColumn)]
        # The schema has no code for a new customer's ID, so the other columns are taken as given.
        for name, cells in self._as_frame(X, reset=False).items():
            if name not in numbers and name not in self.model_.config.drop:
                values[name] = cells.astype("string").astype("category")
        targets = np.asarray(targets, float).reshape(len(values), -1)
        groups = table_groups(values, targets, len(schema.classes), texts=schema.texts)
        return numbered(np.where(is_known, len(values) + groups.copies, groups.ids))

    @cpu_by_default()
    @flags_as_arguments()
    @warnings_with_arguments()
    def _fit(self, X: Any, y: np.ndarray, task: str, sample_weight: Any, groups: Any) -> None:
        if hasattr(self, "model_"):  # A fit that fails must not leave it with new names or classes.
            del self.model_
        self._form = None
        frame, targets = self._as_frame(X, reset=True), pd.DataFrame(y).add_prefix("y")
        check_consistent_length(frame, targets)
        weights = pd.Series(self._row_weights(y, sample_weight))
        ids = None if groups is None else read_groups(groups, len(frame))
        if not (counts := weights.to_numpy() > 0).any():
            raise InputError("every row's weight is zero; give some a positive sample_weight")
        if not counts.all():  # Such rows must not decide the classes or the categories either.
            frame, targets, weights = frame[counts], targets[counts], weights[counts]
            ids = None if ids is None else ids[counts]
        config = self._config(frame, task, list(targets))
        if len(frame) < _RULES.min_rows:
            raise InputError(f"fit needs {_RULES.min_rows} rows, got n_samples={len(frame)}")
        targets, config = self._training_targets(targets, config)
        weights = self._balanced(weights, targets)
        splits = split_frame(frame, targets, config.part(DataOptions), _RULES, ids, weights)
        spec = RunSpec.of(config.settled(defaults_for(config, splits), {}))
        check_recipe(spec, splits)
        run = fit_run(spec, splits)
        run.predictor.cpu()
        score_out_of_fold(run, splits, self.num_samples or _NUM_SAMPLES)
        # In float32, a row's last digits would depend on the rows beside it.
        run.predictor.double()
        self.model_, self._is_conformalized = run, False

    def _config(self, frame: pd.DataFrame, task: str, targets: list[str]) -> RunConfig:
        require_method(None, self.num_samples)
        seed = int(check_random_state(self.random_state).randint(2**31))
        names: tuple[str, ...] = "components", "beta", "epochs", "batch_size", "lr", "progress"
        names += "date_order", "time_zone"
        values = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        values |= {"hidden": np.atleast_1d(self.hidden).tolist(), "device": str(self.device)}
        values |= {"model": "table", "task": task, "seed": seed, "split_seed": seed}
        if (likelihood := getattr(self, "likelihood", None)) not in (None, "auto"):
            values["likelihood"] = likelihood
        for argument in _COLUMN_ARGUMENTS:
            columns = [*frame, *targets] if argument == "keep" else list(frame)
            values[argument] = column_names(argument, getattr(self, argument), columns)
        categories = frame.select_dtypes("category").drop(
            columns=values["numeric"], errors="ignore"
        )
        values["categorical"] += [name for name, cells in categories.items() if are_labels(cells)]
        config = RunConfig.parse(values | {"missing": list(map(cell_text, as_list(self.missing)))})
        column_names("missing", columns_with_codes(config), [*frame, *targets])
        check_epoch_limit(config.epochs, config.patience)
        return config.model_copy(update={"val_fraction": 0, "test_fraction": 0})

    def _as_frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            frame = X
        elif hasattr(X, "columns") and hasattr(X, "to_arrow") and self._form is None:  # polars
            frame = X.to_arrow().to_pandas(types_mapper=pd.ArrowDtype)
        else:
            frame = frame_of_array(X, self)
        validate_data(
            self, X if hasattr(X, "columns") else frame, reset=reset, skip_check_array=True
        )
        names = getattr(self, "feature_names_in_", position_names(frame.shape[1]))
        frame = frame.set_axis(list(names), axis=1).reset_index(drop=True)
        if frame.empty:
            raise InputError(f"X has shape {frame.shape}; give at least one row and one column")
        return frame

    def _read(self, X: Any) -> Iterator[pd.DataFrame]:
        frame = self._as_frame(X, reset=False)
        frame = frame if self._form is None else self._form.apply(frame)
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            rows = frame.iloc[start : start + _ROWS_AT_ONCE]
            with flags_as_arguments():
                values = self.model_.schema.read(rows, "point", Counter())
            yield values

    def _predictions(self, X: Any, warns: bool = True) -> Iterator[_Predicted]:
        """A chunk of rows at a time, each under the same draws. Then it warns of any drift."""
        check_is_fitted(self)
        run, drift = self.model_, DriftMonitor(self.model_.schema, skips_constants=True)
        method = run.predictor.method if self.num_samples is None else "draws"
        count = _NUM_SAMPLES if self.num_samples is None else self.num_samples
        for values in self._read(X):
            columns = iter(drift.flag(values))
            for (inputs,) in run.in_chunks(count, run.schema.inputs(values)):
                with seeded(run.spec.seed):
                    prediction = run.predict(inputs.double(), count, method=method)
                unusual = list(itertools.islice(columns, len(inputs)))
                if hasattr(prediction, "novelty"):
                    unusual = with_combinations(unusual, prediction.unusual)
                    flags = torch.tensor(list(map(bool, unusual)), device="cpu")
                    prediction = prediction.with_novelty(prediction.novelty, flags)
                yield _Predicted(inputs, prediction, unusual)
        if warns:
            drift.report()

    @cpu_by_default()
    def _conformal_bounds(self, X: Any, level: float) -> Tensor:
        check_is_fitted(self)
        parts, bounds = self._predictions(X), self.model_.predictor.conformal_bounds
        return torch.cat([bounds(part.inputs, part.prediction, level) for part in parts])

    def _shaped(self, prediction: Any) -> Any:
        return prediction

    def _row_weights(self, y: np.ndarray, sample_weight: Any) -> np.ndarray:
        return read_sample_weight(sample_weight, len(y))

    def _balanced(self, weights: pd.Series, targets: pd.DataFrame) -> pd.Series:
        return weights

    def _training_targets(
        self, targets: pd.DataFrame, config: RunConfig
    ) -> tuple[pd.DataFrame, RunConfig]:
        return targets, config

    def _held_out_targets(self, y: Any) -> Any:
        config = self.model_.config
        if pd.isna(np.asarray(y)).any():
            raise InputError("y holds a missing value (NaN); leave those rows out")
        for name, values in (
            pd.DataFrame(np.asarray(y)).add_prefix("y").items() if config.missing else ()
        ):
            if (
                to_numbers(values, "point", gap_codes_of(str(name), config)).count()
                < values.count()
            ):
                raise InputError("y holds a code that is named in missing; leave those rows out")
        return y


@dataclass(kw_only=True, eq=False, repr=False)
class BayesianRegressor(RegressorMixin, _TableEstimator):
    __doc__ = f"""A mixture of Bayesian networks for one real target or several, with intervals.

    `likelihood` is "auto", or one of the command's, such as "student-t" or "poisson".
    {_TableEstimator.__doc__}"""

    likelihood: str | None = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "BayesianRegressor":
        """Train on every row. `y` has shape (rows,) or (rows, targets).

        `sample_weight` says how much each row counts. Only the ratios matter, and a row of weight 0
        is left out.

        `groups` labels the rows that belong together, such as a customer's, and the uncertainty is
        then that of a new group. Without it, groups are sought in `X`.
        """
        _require_target(y)
        if np.asarray(y).dtype.kind in "mM":
            raise InputError("y holds dates or durations; convert them to numbers, such as days")
        targets = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
        self._is_flat = targets.ndim == 1
        self._fit(X, targets, "regression", sample_weight, groups)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive means and, if asked, the stds, from the noise and the weights together."""
        parts = (self._shaped(part.prediction) for part in self._predictions(X))
        pairs = [(part.mean, part.std) for part in parts]
        means, stds = (torch.cat(parts).numpy() for parts in zip(*pairs, strict=True))
        return (means, stds) if return_std else means

    def predict_interval(
        self, X: Any, level: float = 0.9, conformal: bool | None = None
    ) -> np.ndarray:
        """Central intervals, of shape (rows, 2), or (rows, targets, 2) for a 2-D `y`."""
        check_is_fitted(self)
        if self._is_conformalized if conformal is None else conformal:
            bounds = self._conformal_bounds(X, level)
        else:
            parts = (part.prediction for part in self._predictions(X))
            bounds = torch.cat([torch.stack(part.interval(level), -1) for part in parts])
        return (bounds[:, 0] if self._is_flat else bounds).numpy()

    def _shaped(self, prediction: RegressionPrediction) -> RegressionPrediction:
        return prediction.map(lambda tensor: tensor[..., 0]) if self._is_flat else prediction


@dataclass(kw_only=True, eq=False, repr=False)
class BayesianClassifier(ClassifierMixin, _TableEstimator):
    __doc__ = f"""A mixture of Bayesian networks for classes, with calibrated probabilities.

    `class_weight` multiplies the weights of each class's rows. It is a dict from class to factor,
    or "balanced" to give every class the same total. The probabilities are then those of a
    population with the classes in these new shares.
    {_TableEstimator.__doc__}"""

    class_weight: Mapping[Any, float] | str | None = None

    classes_: np.ndarray = field(init=False)

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "BayesianClassifier":
        """Train on every row. `y` holds a label for each. The rest is as for the regressor."""
        _require_target(y)
        y = column_or_1d(y, warn=True)
        if pd.isna(y).any():
            raise InputError("y holds a missing label (NaN); leave those rows out")
        check_classification_targets(y)
        self._fit(X, y, "classification", sample_weight, groups)
        self.classes_ = self.classes_.astype(y.dtype)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of `classes_`."""
        return self.predict_distribution(X).probs.numpy()

    def predict_set(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Conformal prediction sets, as booleans of shape (rows, classes)."""
        return self._conformal_bounds(X, level).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, whichever way `y` spells each class."""
        y, best = column_or_1d(y), self.predict_proba(X).argmax(1)
        check_consistent_length(best, y, sample_weight)
        labels = class_indices(self.classes_, y)
        if (labels < 0).all():  # A few may be of a class that the training rows lacked.
            raise self._unknown_class(y)
        return float(np.average(best == labels, weights=sample_weight))

    def _row_weights(self, y: np.ndarray, sample_weight: Any) -> np.ndarray:
        return super()._row_weights(y, sample_weight) * read_class_weight(self.class_weight, y)

    def _balanced(self, weights: pd.Series, targets: pd.DataFrame) -> pd.Series:
        if self.class_weight != "balanced":
            return weights
        return weights / weights.groupby(targets["y0"], dropna=False).transform("sum")

    def _training_targets(
        self, targets: pd.DataFrame, config: RunConfig
    ) -> tuple[pd.DataFrame, RunConfig]:
        """Each row's index into `classes_`, or NaN for a gap."""
        y, codes = targets["y0"], gap_codes_of("y0", config)
        y = y[~y.map(cell_text).isin(codes)] if codes else y
        if y.dtype.kind in "iuf" and "y0" not in config.keep:
            refuse_gap_codes(y.astype(float))
        elif pd.api.types.infer_dtype(y) == "string":
            y = y.map(usual_spellings(y.value_counts().to_dict()))
        self.classes_, labels = np.unique(y.to_numpy(), return_inverse=True)
        if len(self.classes_) == 1:
            raise InputError(
                "y holds one class in the rows that count, so there is nothing to learn"
            )
        # A code for every column must not match these indices.
        inputs = getattr(self, "feature_names_in_", position_names(self.n_features_in_))
        missing = [f"{name}={code}" for name in inputs for code in gap_codes_of(name, config)]
        config = config.model_copy(update={"missing": missing, "keep": [*config.keep, "y0"]})
        return pd.DataFrame({"y0": labels}, y.index).reindex(targets.index), config

    def _held_out_targets(self, y: Any) -> np.ndarray:
        y = column_or_1d(y, warn=True)
        labels = class_indices(self.classes_, y)
        if (labels < 0).any():
            raise self._unknown_class(y[labels < 0])
        return labels

    def _unknown_class(self, labels: np.ndarray) -> InputError:
        return InputError(
            f"y holds {labels[:1].tolist()[0]!r}, a class that fit never saw; fit on it, or use "
            f"the labels of classes_, such as {self.classes_[:1].tolist()[0]!r}"
        )


def _require_target(y: Any) -> None:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None")
