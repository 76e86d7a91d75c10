"""The sections of metrics.json, each measured on a run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnn import evaluation
from bayesnn.convert import prune
from bayesnn.data import mnist
from bayesnn.data.images.transforms import add_noise, rotate
from bayesnn.data.splits import Splits
from bayesnn.evaluation.abstention import (
    DELTA,
    guaranteed_threshold,
    lowest_guaranteed_error,
    why_no_threshold,
)
from bayesnn.evaluation.intervals import rate_interval, unbounded_mean_interval
from bayesnn.evaluation.ood import auroc_interval
from bayesnn.evaluation.regression import RegressionScores
from bayesnn.evaluation.shift import precise_probs, summarize
from bayesnn.groups.ids import first_rows
from bayesnn.likelihoods import ClassPrediction
from bayesnn.likelihoods.lognormal import OnLogScale, PositivePrediction
from bayesnn.pipeline.config import EvaluateOptions
from bayesnn.pipeline.fitted import FittedModel, pooled
from bayesnn.pipeline.summaries import unusual_photos
from bayesnn.pipeline.table.folds import Rows, pools_validation, predict_out_of_fold
from bayesnn.predicting.evidence import estimate_evidence, mean_evidence
from bayesnn.predicting.predict import predict
from bayesnn.reports import checking
from bayesnn.reports.columns import MAX_COLUMNS, column_importance
from bayesnn.reports.diagnostics import posterior_diagnostics
from bayesnn.reports.plots import Metrics
from bayesnn.sampling.modes import posterior_mean

ROTATIONS = (0, 15, 30, 45, 60, 90, 120, 150, 180)
NOISE_STDS = (0, 0.1, 0.2, 0.4, 0.7)
PRUNED_FRACTIONS = (0, 0.5, 0.75, 0.9, 0.95, 0.98)
# Sweeps use less, so that a whole evaluation takes about a minute.
SHIFT_EXAMPLES, SHIFT_SAMPLES = 1000, 8
EVIDENCE_PASSES = 200_000
# Each point of a regression's curve over the draws is scored afresh, so only the last is large.
_MOST_DRAWS_ON_CURVE = 64
_PLOTTED_POINTS, _AVERAGED_ROWS, _FEWEST_AVERAGED = 200, 2000, 5


class Assessment:
    """Measures one run. Each step returns its part of metrics.json."""

    def __init__(
        self, run: FittedModel, splits: Splits, ood: tuple[str, Tensor], options: EvaluateOptions
    ) -> None:
        self.run, self.splits, self.ood, self.options = run, splits, ood, options
        self.x, self.y = splits.test[0], run.in_user_units(splits.test[1])
        self.groups = splits.groups("test")
        # One row of each group, for what needs independent rows.
        self.firsts = first_rows(self.groups)
        self.prediction: Any = None

    def steps(self) -> Iterator[tuple[str, Callable[[], Metrics]]]:
        """The steps that apply to the run, in order, each with a name for the progress bar."""
        schema = self.run.schema
        classifies, is_bayesian = bool(schema.classes), self.run.method.is_bayesian
        yield "test set", self.classification if classifies else self.regression
        yield "unfamiliar inputs", self.unfamiliar if classifies else self.unfamiliar_stds
        yield "what to check", self.checking
        yield "rivals", self.rivals
        if classifies:
            yield "abstention", self.abstention
        if classifies and schema.kind == "images":
            yield "shift", self.shift
        if schema.kind == "table":
            yield "columns", self.columns
        if is_bayesian:
            yield "posterior", self.posterior
            yield "evidence", self.evidence
        if self.run.method.is_variational and self._has_one_posterior() and classifies:
            yield "pruning", self.pruning

    def classification(self) -> Metrics:
        # The first draws of one prediction give the curve too, at no further cost.
        total, sums, by_count = 0, [], []
        for count in self._sample_counts():
            part: Any = self.run.predict(self.x, count - total)
            sums.append((part, count - total))
            self.prediction, total = pooled(sums), count
            by_count.append({"num_samples": count} | summarize(self.prediction, self.y))
        probs = precise_probs(self.prediction)
        by_class = _by_class(self.prediction, self.y, self.run.schema.classes)
        untested = [repr(own["class"]) for own in by_class if not own["count"]]
        note = f"No test example is of {', '.join(untested[:10])}, so no figure speaks for it."
        return summarize(self.prediction, self.y) | {
            "warnings": [note] if untested else [],
            "intervals": evaluation.bootstrap_intervals(probs, self.y, groups=self.groups),
            "reliability": evaluation.reliability(probs, self.y),
            "by_class": by_class,
            "by_num_samples": by_count if self._has_one_posterior() else [],
        }

    def regression(self) -> Metrics:
        prediction = self.prediction = self._predict(self.x)
        scores = RegressionScores.of(prediction, self.y)
        names = [target.name for target in self.run.schema.targets]

        def first_draws(count: int) -> Metrics:
            if count == len(prediction.means):
                return scores.averages()
            part = type(prediction)(*(field[:count] for field in prediction))
            return evaluation.regression_metrics(part, self.y)

        *fewer, most = self._sample_counts()
        counts = [*(count for count in fewer if count <= _MOST_DRAWS_ON_CURVE), most]
        by_count = [
            {"num_samples": n} | first_draws(n) for n in counts if self._has_one_posterior()
        ]
        notes = []
        if isinstance(prediction, PositivePrediction) and (self.y < 0).any():
            notes = ["A test target is negative, which the model rules out; its NLL is infinite."]
        return scores.averages() | {
            "warnings": notes,
            "by_target": {name: scores.of_target(i).averages() for i, name in enumerate(names)},
            "intervals": scores.intervals(self.groups),
            "calibration": scores.calibration_curve(),
            "by_num_samples": by_count,
            "examples": self._plotted(names),
        }

    def _plotted(self, names: list[str]) -> Metrics:
        """Each target's actual values beside its predictions; as averages, unless rows may show."""
        rows = np.arange(len(self.y))[:_PLOTTED_POINTS] if self.options.show_data else self.firsts
        plotted = type(self.prediction)(
            *(field[:, rows[:_AVERAGED_ROWS]] for field in self.prediction)
        )
        lower, upper = plotted.interval(0.9)
        actual = self.y[rows[:_AVERAGED_ROWS]]
        shown = {"actual": actual, "mean": plotted.mean, "lower": lower, "upper": upper}
        count = len(actual) if self.options.show_data else min(len(actual) // _FEWEST_AVERAGED, 20)
        examples = {}
        for i, name in enumerate(names if count else []):
            bins = plotted.mean[:, i].argsort().tensor_split(count)
            examples[name] = {k: [v[b, i].mean().item() for b in bins] for k, v in shown.items()}
        return examples

    def unfamiliar(self) -> Metrics:
        prediction = self._predict(self.ood[1])
        scores, histograms = {}, {}
        edges = np.linspace(0, math.log(len(self.run.schema.classes)) + 1e-5, 31)
        for score in "entropy", "epistemic":
            familiar, unfamiliar = getattr(self.prediction, score), getattr(prediction, score)
            scores[score] = familiar, unfamiliar
            histograms[score] = {
                "edges": edges.tolist(),
                "test": np.histogram(familiar.numpy(), edges)[0].tolist(),
                "ood": np.histogram(unfamiliar.numpy(), edges)[0].tolist(),
            }
        more: Metrics = {"histograms": histograms}
        if self.run.schema.backbone:
            unusual = self.run.unusual or unusual_photos(self.run, self.splits)
            scores["distance"] = unusual.distances(self.x), unusual.distances(self.ood[1])
            for key, inputs in ("false_alarms", self.x), ("flagged", self.ood[1]):
                more[key] = unusual.flags(inputs, self.run.epistemic(inputs)).double().mean().item()
        return self._separation(scores, more)

    def unfamiliar_stds(self) -> Metrics:
        chunks = self.run.in_chunks(self.options.num_samples, self.ood[1])
        stds = self.prediction.std, torch.cat([self._predict(x).std for (x,) in chunks])
        scale = self.run.schema.target_scale()[1]
        familiar, unfamiliar = (
            (own / scale).mean(1).nan_to_num(math.inf).nan_to_num() for own in stds
        )
        return self._separation({"std": (familiar, unfamiliar)}, {})

    def _separation(self, scores: dict[str, tuple[Tensor, Tensor]], more: Metrics) -> Metrics:
        """How well each score tells the unfamiliar inputs from the test inputs."""
        result, intervals = {"dataset": self.ood[0], "num_examples": len(self.ood[1])}, {}
        for score, pair in scores.items():
            result |= {f"{k}_{score}": v for k, v in evaluation.ood_metrics(*pair).items()}
            intervals[f"auroc_{score}"] = auroc_interval(*pair, self.groups)
        return {"ood": result | more, "intervals": intervals}

    def abstention(self) -> Metrics:
        confidence, correct = (part.double().numpy() for part in _outcomes(self.prediction, self.y))
        curve = evaluation.risk_coverage(confidence, correct)
        points = np.unique(np.linspace(0, len(curve.risk) - 1, _PLOTTED_POINTS).round().astype(int))
        shown = {"coverage": curve.coverage[points].tolist(), "risk": curve.risk[points].tolist()}
        result: Metrics = {"area": curve.area, "curve": shown}
        _, y_val = self.splits.val
        if not len(y_val):
            return {"abstention": result}
        rows = first_rows(self.splits.groups("val"))
        outcomes = [
            part.double().numpy()[rows] for part in _outcomes(self._predict_validation(), y_val)
        ]
        target, size = self.options.target_error, len(rows)
        if target is None:
            target, threshold = lowest_guaranteed_error(outcomes[0], outcomes[1], DELTA)
        else:
            threshold = guaranteed_threshold(outcomes[0], outcomes[1], target, DELTA)
        result |= {"target_error": target, "delta": DELTA, "num_val": size, "threshold": threshold}
        config = self.run.config
        is_tuned = bool(config.calibrate or config.beta_grid or config.patience)
        is_tuned |= config.model == "table"
        result |= {"val_tuned_model": is_tuned, "coverage": 0.0, "error": None}
        if threshold == math.inf and self.options.target_error is None:
            return {"abstention": result}  # Nobody asked for a target, so none is missed.
        if threshold == math.inf:
            note = why_no_threshold(size, target, DELTA)
            fix = "Raise --target-error, or train with more validation data."
            return {"abstention": result, "warnings": [f"{note} {fix}"]}
        answered, intervals = confidence >= threshold, {}
        shares = {
            "coverage": (answered, self.groups),
            "error": (1 - correct[answered], self.groups[answered]),
        }
        for key, (values, groups) in shares.items():
            if len(values):
                result[key] = float(values.mean())
                intervals[f"abstention.{key}"] = rate_interval(values, groups)
        return {"abstention": result, "intervals": intervals}

    def shift(self) -> Metrics:
        rows = torch.randperm(len(self.y))[:SHIFT_EXAMPLES]
        count = min(self.options.num_samples, SHIFT_SAMPLES)
        predict_few: Any = functools.partial(self.run.predict, num_samples=count)
        shifts = {"rotation": (rotate, ROTATIONS), "pixel_noise": (add_noise, NOISE_STDS)}
        return {
            name: evaluation.shift_curve(predict_few, self.x[rows], self.y[rows], *shift)
            for name, shift in shifts.items()
        }

    def checking(self) -> Metrics:
        shows = self.options.show_data or self.run.config.data in mnist.NAMES
        if self.run.schema.classes:
            outcomes = _outcomes(self.prediction, self.y)
            confidence, correct = (part.double().numpy() for part in outcomes)
            check = checking.check_of_classes(confidence, correct, self.groups)
            examples = checking.examples_of_classes(self.splits, self.prediction, *outcomes, shows)
        else:
            means, stds, y = (
                own[:, 0] for own in (self.prediction.mean, self.prediction.std, self.y)
            )
            check = checking.check_of_numbers(stds, y - means, self.groups)
            examples = checking.examples_of_numbers(self.splits, means, stds, y, shows)
        return {"check": check, "galleries": examples, "shows_data": shows}

    def headline(self) -> Metrics:
        """The main scores alone, with their intervals."""
        return self._summary_of(self._predict(self.x))

    def rivals(self) -> Metrics:
        from bayesnn.reports import rivals  # It loads much of scikit-learn.

        config = self.run.config
        result = {"constant": self._scores_of(rivals.constant(self.splits, config.has_counts))}
        if reason := rivals.why_no_rivals(self.splits):
            note = f"A linear model and boosted trees are not shown: {reason}."
            return result | {"warnings": [note] if self.run.schema.kind == "table" else []}
        refits, likelihood = pools_validation(config, self.splits), self.run.members[0].likelihood
        if isinstance(likelihood, OnLogScale):
            found = rivals.on_log_scale(self.splits, refits, likelihood)
        else:
            found = rivals.rival_predictions(self.splits, refits, config.likelihood)
        return result | {"rivals": {name: self._scores_of(own) for name, own in found.items()}}

    def columns(self) -> Metrics:
        if len(self.run.schema.features) > MAX_COLUMNS:
            return {}
        return {"columns": column_importance(self.run, self.x, self.y, self.groups)}

    def posterior(self) -> Metrics:
        found = posterior_diagnostics(self.run.members[0].model.get_submodule("network"))
        notes = []
        if self.run.info.command == "train":  # A certificate pays for leaving the prior.
            fault = self.run.why_degenerate(self.splits.train)
            notes = found["warnings"] + ([f"{fault[0].upper()}{fault[1:]}."] if fault else [])
        return {"posterior": {"layers": found["layers"]}, "warnings": notes}

    def evidence(self) -> Metrics:
        """The evidence of the uncalibrated model, on the training rows that its prior never saw."""
        data = [tensor[self.run.info.num_prior_data :] for tensor in self.splits.train]
        members, size = self.run.members, len(data[1])
        count = max(
            min(math.ceil(EVIDENCE_PASSES / size / len(members)), self.options.num_samples), 2
        )
        found = [
            estimate_evidence(member.model[:-1], member.likelihood, data, num_samples=count)
            for member in members
        ]
        return {"evidence": dataclasses.asdict(mean_evidence(found))}

    def pruning(self) -> Metrics:
        rows = []
        for fraction in PRUNED_FRACTIONS:
            model = prune(self.run.members[0].model, fraction)
            with posterior_mean(model):
                scores = summarize(predict(model, self.x, num_samples=1), self.y)
            rows.append(
                {"fraction": fraction, "accuracy": scores["accuracy"], "nll": scores["nll"]}
            )
        return {"pruning": rows}

    def _scores_of(self, prediction: Any) -> Metrics:
        """The headline figures of another model, whose regression is in standardised units."""
        if not isinstance(prediction, ClassPrediction) and not self.run.config.has_counts:
            means, widths, *rest = prediction
            widths = widths * self.run.schema.target_scale()[1]
            prediction = type(prediction)(self.run.in_user_units(means), widths, *rest)
        return self._summary_of(prediction) | self._lead_over(prediction)

    def _summary_of(self, prediction: Any) -> Metrics:
        if isinstance(prediction, ClassPrediction):
            probs = precise_probs(prediction)
            intervals = evaluation.bootstrap_intervals(probs, self.y, groups=self.groups)
            return summarize(prediction, self.y) | {"intervals": intervals}
        each = RegressionScores.of(prediction, self.y)
        return each.averages() | {"intervals": each.intervals(self.groups)}

    def _lead_over(self, rival: Any) -> Metrics:
        """The interval of how much lower the run's NLL is, from each example's own difference."""
        leads = self.prediction.log_prob(self.y) - rival.log_prob(self.y)
        leads = leads.double().reshape(len(leads), -1).mean(1).numpy()
        if not np.isfinite(leads).all():
            return {"nll_lead": [-math.inf, math.inf]}
        return {"nll_lead": unbounded_mean_interval(leads, groups=self.groups)}

    def _predict(self, inputs: Tensor) -> Any:
        return self.run.predict(inputs, self.options.num_samples)

    def _predict_validation(self) -> Any:
        """If the validation rows trained too, the components that held each out predict it."""
        x, _ = self.splits.val
        if not pools_validation(self.run.config, self.splits):
            return self._predict(x)
        rows = Rows.that_train(self.run.config, self.splits).last(len(x))
        return predict_out_of_fold(self.run, rows, self.options.num_samples)

    def _has_one_posterior(self) -> bool:
        """Whether any number of draws, from one network, makes a fair prediction."""
        return self.run.is_stochastic and len(self.run.members) == 1

    def _sample_counts(self) -> list[int]:
        most = self.options.num_samples
        if not self._has_one_posterior():
            return [most]
        return [*(2**power for power in range((most - 1).bit_length())), most]


def _by_class(prediction: ClassPrediction, labels: Tensor, classes: list[str]) -> list[Metrics]:
    """A share of no examples is NaN, which is saved as null."""
    guesses, size = prediction.probs.argmax(1), len(classes)
    counts, hits = labels.bincount(minlength=size), labels[guesses == labels].bincount(None, size)
    columns = {
        "count": counts,
        "recall": hits / counts,
        "precision": hits / guesses.bincount(minlength=size),
        "nll": labels.bincount(-prediction.log_prob(labels), size) / counts,
    }
    return [
        {"class": name} | {key: values[index].item() for key, values in columns.items()}
        for index, name in enumerate(classes)
    ]


def _outcomes(prediction: ClassPrediction, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The top class's probability, and whether it is right."""
    confidence, guess = precise_probs(prediction).max(1)
    return confidence, guess == labels
