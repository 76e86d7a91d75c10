"""The sections of metrics.json, each measured on a run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnn import evaluation
from bayesnn.convert import prune
from bayesnn.data import arrays, mnist
from bayesnn.data.images.transforms import add_noise, rotate
from bayesnn.data.messages import DeferredLog
from bayesnn.data.splits import Splits
from bayesnn.data.tables.cells import name_key
from bayesnn.data.tables.reading import TableFile
from bayesnn.environment import seeded
from bayesnn.evaluation.abstention import (
    DELTA,
    guaranteed_threshold,
    lowest_guaranteed_error,
    why_no_threshold,
)
from bayesnn.evaluation.intervals import rate_interval
from bayesnn.evaluation.ood import auroc_interval
from bayesnn.evaluation.regression import RegressionScores
from bayesnn.evaluation.shift import precise_probs, summarize
from bayesnn.groups.ids import first_rows, standard_error
from bayesnn.likelihoods import AmountPrediction, ClassPrediction, PositivePrediction, Prediction
from bayesnn.pipeline.config import EvaluateOptions
from bayesnn.pipeline.held_out import Rows, pools_validation
from bayesnn.pipeline.run import Run
from bayesnn.predicting.evidence import estimate_evidence, mean_evidence
from bayesnn.predicting.predict import predict
from bayesnn.predicting.targets import TargetTransform
from bayesnn.reports import Metrics, baselines, review, scores
from bayesnn.reports.diagnostics import posterior_diagnostics
from bayesnn.reports.weighting import drawn_rows, with_weighted_test
from bayesnn.sampling.calls import device_of
from bayesnn.sampling.modes import posterior_mean

ROTATIONS = (0, 15, 30, 45, 60, 90, 120, 150, 180)
NOISE_STDS = (0, 0.1, 0.2, 0.4, 0.7)
PRUNED_FRACTIONS = (0, 0.5, 0.75, 0.9, 0.95, 0.98)
# The shift curves use fewer examples and draws, to keep an evaluation near a minute.
SHIFT_EXAMPLES, SHIFT_SAMPLES = 1000, 8
EVIDENCE_PASSES = 200_000
# Each point of a regression's curve over the draws is scored afresh, so only the last is large.
_MAX_DRAWS_ON_CURVE = 64
_PLOTTED_POINTS, _AVERAGED_ROWS, _MIN_ROWS_PER_POINT = 200, 2000, 5
_MAX_COLUMNS, _IMPORTANCE_ROWS, _IMPORTANCE_DRAWS = 500, 2000, 8


class Assessment:
    """Measures one run. Each step returns its part of metrics.json."""

    def __init__(
        self, run: Run, splits: Splits, ood: tuple[str, Tensor], options: EvaluateOptions
    ) -> None:
        self.num_held_out, splits = len(splits.test[1]), with_weighted_test(splits)
        self.run, self.splits, self.ood, self.options = run, splits, ood, options
        self.x, self.y = splits.test[0], run.in_user_units(splits.test[1])
        self.groups = splits.groups("test")
        # The first row of each group. These rows are independent.
        self.independent_rows = first_rows(self.groups)
        self.method = run.method_for(options.asked_method)
        self.target_names = [target.name for target in run.schema.targets]
        self.positive = None
        if len(run.schema.classes) == 2:  # The rarer class is the one that is looked for.
            self.positive = int(2 * splits.train[1].sum() <= len(splits.train[1]))
        self.prediction: Any = None

    def steps(self) -> Iterator[tuple[str, Callable[[], Metrics]]]:
        """The steps that apply to the run, in order, each with a name for the progress bar."""
        schema = self.run.schema
        classifies, is_bayesian = bool(schema.classes), self.run.method.is_bayesian
        yield "test set", self.classification if classifies else self.regression
        yield "unfamiliar inputs", self.unfamiliar
        yield "what to check", self.review
        yield "baselines", self.baselines
        if classifies:
            yield "abstention", self.abstention
        if classifies and schema.kind == "images":
            yield "shift", self.shift
        if schema.kind == "table":
            yield "columns", self.column_importance
            yield "unused columns", self.unused_columns
        if is_bayesian:
            yield "posterior", self.posterior
            yield "evidence", self.evidence
        if self.run.method.is_variational and self._has_one_posterior() and classifies:
            yield "pruning", self.pruning

    def how_it_predicts(self) -> Metrics:
        predictor, count = self.run.predictor, self.options.num_samples
        by_draws = f"{count:,} draw{'s' * (count > 1)}"
        title = by_draws if self.method == "draws" else "moments"
        title = title if self.run.method.is_stochastic else "one plain pass"
        widens = predictor.widens and predictor.novelty is not None
        return {
            "method": self.method,
            "widens": widens,
            "title": f"{title}, widened" if widens else title,
            "notes": predictor.notes if self.method == predictor.method else [],
        }

    def classification(self) -> Metrics:
        # Pooling more and more draws gives the curve over their number at no further cost.
        parts, sizes, by_count = [], list[int](), []
        for count in self._sample_counts():
            sizes.append(count - sum(sizes))
            parts.append(self.run.predict(self.x, sizes[-1]))
            self.prediction = Prediction.pool(parts, sizes)
            by_count.append({"num_samples": count} | summarize(self.prediction, self.y))
        if not parts or self.method == "moments":
            self.prediction = self._predict(self.x)
        classes = self.run.schema.classes
        by_class = scores.by_class(self.prediction, self.y, self.groups, classes)
        untested = [repr(row["class"]) for row in by_class if not row["count"]]
        note = f"No test example is of {', '.join(untested[:10])}, so no figure applies to it."
        result = self._main_scores(self.prediction) | {
            "warnings": [note] if untested else [],
            "reliability": evaluation.reliability(precise_probs(self.prediction), self.y),
            "by_class": by_class,
            "by_num_samples": by_count,
        }
        if self.positive is not None and not untested:
            result["positive_class"] = classes[self.positive]
            result["by_threshold"] = scores.by_threshold(self.prediction, self.y, self.positive)
        return result

    def regression(self) -> Metrics:
        prediction = self.prediction = self._predict(self.x)
        self.row_scores = RegressionScores.of(prediction, self.y)
        counts, drawn = self._sample_counts(), prediction
        if counts and self.method == "moments":
            drawn = self.run.predict(self.x, counts[-1])

        def first_draws(count: int) -> Metrics:
            if drawn is prediction and count == counts[-1]:
                return self.row_scores.averages()
            return evaluation.regression_metrics(drawn.map(lambda t: t[:count]), self.y)

        by_count = [
            {"num_samples": count} | first_draws(count)
            for count in counts
            if count <= _MAX_DRAWS_ON_CURVE or count == counts[-1]
        ]
        notes = []
        if isinstance(prediction, PositivePrediction | AmountPrediction) and (self.y < 0).any():
            notes = ["A test target is negative, which the model rules out; its NLL is infinite."]
        if len(self.target_names) > scores.MAX_TARGETS:
            notes.append(
                f"The verdict and the tables are of the first {scores.MAX_TARGETS} targets. "
                "metrics.json has the scores of all."
            )
        result = self._number_scores(self.row_scores)
        if isinstance(prediction, AmountPrediction):
            shares = (self.y == 0).double().mean(0), prediction.zero_probability.mean(0)
            for target, actual, predicted in zip(
                result["by_target"].values(), *shares, strict=True
            ):
                target |= {"zero_share": actual.item(), "predicted_zero_share": predicted.item()}
        return result | {
            "warnings": notes,
            "calibration": self.row_scores.calibration_curve()
            | {
                "by_target": {
                    name: self.row_scores.of_target(i).calibration_curve()["observed"]
                    for i, name in enumerate(self.target_names[: scores.MAX_TARGETS])
                }
            },
            "by_num_samples": by_count,
            "examples": self._predicted_against_actual(self.target_names),
        }

    def _predicted_against_actual(self, names: list[str]) -> Metrics:
        """Each target's actual values and predictions; in bins, unless `show_data` is set."""
        rows = (
            np.arange(len(self.y))[:_PLOTTED_POINTS]
            if self.options.show_data
            else self.independent_rows
        )
        indices = torch.from_numpy(rows[:_AVERAGED_ROWS])
        plotted, actual = self.prediction.take(indices), self.y[indices]
        lower, upper = plotted.interval(0.9)
        shown = {"actual": actual, "mean": plotted.mean, "lower": lower, "upper": upper}
        count = (
            len(actual) if self.options.show_data else min(len(actual) // _MIN_ROWS_PER_POINT, 20)
        )
        examples = {}
        for i, name in enumerate(names if count else []):
            bins = plotted.mean[:, i].argsort().tensor_split(count)
            examples[name] = {k: [v[b, i].mean().item() for b in bins] for k, v in shown.items()}
        return examples

    def unfamiliar(self) -> Metrics:
        """How well each score tells the unfamiliar inputs from the test inputs."""
        name, inputs = self.ood
        chunks = self.run.in_chunks(self.options.num_samples, inputs)
        parts = [self._scores_of(self._predict(x)) for (x,) in chunks]
        pairs = {
            score: (familiar, torch.cat([part[score] for part in parts]))
            for score, familiar in self._scores_of(self.prediction).items()
        }
        result: Metrics = {"dataset": name, "num_examples": len(inputs), "histograms": {}}
        intervals = {}
        if flags := pairs.pop("unusual", None):
            shares = zip(("false_alarms", "flagged"), flags, (self.groups, None), strict=True)
            for key, values, groups in shares:
                result[key] = values.double().mean().item()
                intervals[key] = rate_interval(values.double().numpy(), groups)
        for score, pair in pairs.items():
            result |= {f"{k}_{score}": v for k, v in evaluation.ood_metrics(*pair).items()}
            intervals[f"auroc_{score}"] = auroc_interval(*pair, self.groups)
            if score != "std":
                result["histograms"][score] = self._histograms(score, *pair)
        return {"ood": result, "intervals": intervals}

    def _scores_of(self, prediction: Any) -> dict[str, Tensor]:
        """Each example's uncertainties, and its novelty and flag if the run has those."""
        if self.run.schema.classes:
            values = {"entropy": prediction.entropy, "epistemic": prediction.epistemic}
        else:
            stds = prediction.std / self.run.schema.target_scale()[1]
            values = {"std": stds.mean(1).nan_to_num(math.inf).nan_to_num()}
        if hasattr(prediction, "novelty"):
            values |= {"novelty": prediction.novelty, "unusual": prediction.unusual}
        return values

    def _histograms(self, score: str, familiar: Tensor, unfamiliar: Tensor) -> Metrics:
        """A value beyond the edges counts in the nearest bin."""
        most = np.quantile(torch.cat([familiar, unfamiliar]).numpy(), 0.99)
        if score == "novelty":
            edges = np.geomspace(0.1, 10 ** math.ceil(math.log10(max(most, 10))), 41)
        else:
            edges = np.linspace(0, max(most, 1e-5), 31)
        return {"edges": edges.tolist()} | {
            part: np.histogram(values.double().numpy().clip(edges[0], edges[-1]), edges)[0].tolist()
            for part, values in (("test", familiar), ("ood", unfamiliar))
        }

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
        rows = rows[drawn_rows(self.splits.importance("val")[rows])]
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
        is_tuned = bool(config.calibrate or len(config.betas) > 1 or config.patience)
        is_tuned |= self.run.spec.is_table_recipe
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
        predict_few: Any = functools.partial(
            self.run.predict, num_samples=count, method=self.method
        )
        shifts = {"rotation": (rotate, ROTATIONS), "pixel_noise": (add_noise, NOISE_STDS)}
        return {
            name: evaluation.shift_curve(predict_few, self.x[rows], self.y[rows], *shift)
            for name, shift in shifts.items()
        }

    def review(self) -> Metrics:
        shows_data = self.options.show_data or self.run.config.data in mnist.NAMES
        splits, prediction, intervals = self.splits, self.prediction, {}
        if self.run.schema.classes:
            outcomes = _outcomes(prediction, self.y)
            confidence, correct = (part.double().numpy() for part in outcomes)
            rule = review.rule_for_classes(confidence, correct, self.groups)
            intervals["check.error"] = rule["interval"]
            galleries = review.galleries_for_classes(splits, prediction, *outcomes, shows_data)
        else:
            means, stds, y = prediction.mean[:, 0], prediction.std[:, 0], self.y[:, 0]
            rule = review.rule_for_numbers(stds, y - means, self.groups)
            galleries = review.galleries_for_numbers(splits, means, stds, y, shows_data)
        return {
            "check": rule,
            "intervals": intervals,
            "galleries": galleries,
            "shows_data": shows_data,
        }

    def headline(self) -> Metrics:
        """The main scores alone, with their intervals."""
        return self._main_scores(self._predict(self.x))

    def baselines(self) -> Metrics:
        constant = baselines.predict_constant(self.splits, self.run.spec.output.has_counts)
        result = {"constant": self._baseline_scores(constant, is_constant=True)}
        if reason := baselines.why_no_baselines(self.splits):
            note = f"A linear model and boosted trees are not shown: {reason}."
            return result | {"warnings": [note] if self.run.schema.kind == "table" else []}
        predictions = self._predict_baselines().items()
        return result | {"rivals": {name: self._baseline_scores(p) for name, p in predictions}}

    def _predict_baselines(self) -> dict[str, Prediction]:
        """They learn the target on the run's own scale, and predict in the user's units."""
        run, splits, target = self.run, self.splits, self.run.predictor.target
        likelihood = run.spec.output.likelihood
        if self._has_own_ties() and likelihood != "zero-inflated":
            # The run's scale is then that of the other values alone.
            mean, std = run.schema.target_scale()
            target = TargetTransform(mean.tolist(), std.tolist())
        else:
            train, val = map(run.for_networks, (splits.train, splits.val))
            splits = dataclasses.replace(splits, train=train, val=val)
        predictions: dict[str, Any] = baselines.predict_baselines(
            splits, likelihood, pools_validation(run.spec, splits)
        )
        return {name: target.decode(p) if target else p for name, p in predictions.items()}

    def _has_own_ties(self) -> bool:
        """Whether the run gives some value, such as 0, a probability, and a baseline does not."""
        is_amount = bool(self.target_names) and not self.run.spec.output.has_counts
        return is_amount and self.row_scores.has_ties

    def _baseline_scores(self, baseline: Any, is_constant: bool = False) -> Metrics:
        """Its main scores, and intervals for the run's lead over it."""
        if self.run.schema.classes:
            nlls = [-p.log_prob(self.y).double().numpy() for p in (self.prediction, baseline)]
            lead = scores.lead(nlls[0], nlls[1], self.groups)
            return self._main_scores(baseline) | {"nll_lead": lead}
        ours, theirs = self.row_scores, RegressionScores.of(baseline, self.y)
        if is_constant:
            train = self.run.in_user_units(self.splits.train[1])
            crps = baselines.constant_crps(train, self.y, self.splits.importance("train"))
            theirs = theirs._replace(crps=crps)
        result = self._number_scores(theirs)
        targets = list(result["by_target"].values())
        for i, target in enumerate(targets[: scores.MAX_TARGETS]):
            target["crps_lead"] = scores.lead(ours.crps[:, i], theirs.crps[:, i], self.groups)
        if not self._has_own_ties():
            return result | {"nll_lead": scores.lead(ours.nll, theirs.nll, self.groups)}
        for each in result, *targets:  # A density does not compare with a probability.
            del each["nll"]
        return result

    def unused_columns(self) -> Metrics:
        """The columns of the user's file that are neither inputs nor targets."""
        schema, config, source = self.run.schema, self.run.config, self.splits.source
        if schema.num_columns:
            names = list(arrays.array_to_frame(np.zeros((1, schema.num_columns)), "x"))
        elif source:
            with DeferredLog():  # Training has already said how the file was read.
                names = TableFile(Path(source.path), config.target, encoding=config.encoding).names
        else:
            names = config.drop
        inputs = {column.name for column in schema.features} - {self.splits.grouping.id_column}
        used = {name_key(name) for name in (*inputs, *config.target)}
        reasons = dict.fromkeys(map(name_key, config.drop), "dropped")
        if weights := config.sample_weight:
            reasons[name_key(weights)] = "weights"
        unused = [name for name in names if name_key(name) not in used]
        return {"unused_columns": {n: reasons.get(name_key(n), "unusable") for n in unused}}

    def column_importance(self) -> Metrics:
        """How much the NLL rises when a column is shuffled, with its standard error over groups."""
        if len(self.run.schema.features) > _MAX_COLUMNS:
            return {}
        rows = torch.randperm(len(self.y))[:_IMPORTANCE_ROWS]
        x, y, seed = self.x[rows], self.y[rows], int(torch.randint(2**62, ()))
        run = (
            self.run.without_novelty()
        )  # A shuffled row is novel, and widening would hide its loss.

        def nlls(inputs: Tensor) -> Tensor:
            with seeded(seed, device_of(run.model)):  # Every pass has the same draws.
                return -run.predict(inputs, _IMPORTANCE_DRAWS).log_prob(y).double()

        entries, unshuffled, start = [], nlls(x), 0
        for column in self.run.schema.features:
            shuffled, span = x.clone(), slice(start, start := start + column.width)
            shuffled[:, span] = x[:, span].roll(1, 0)
            rises = (nlls(shuffled) - unshuffled).reshape(len(y), -1).mean(1).numpy()
            error = standard_error(rises, self.groups[rows.numpy()])
            entries.append({"column": column.name, "nll_rise": rises.mean().item(), "se": error})
        return {"columns": sorted(entries, key=lambda entry: -entry["nll_rise"])}

    def posterior(self) -> Metrics:
        diagnostics = posterior_diagnostics(
            self.run.predictor.members[0].model.get_submodule("network"),
            may_collapse=bool(self.run.info.designs),  # Held-out rows chose those designs.
        )
        notes = []
        if self.run.info.command == "train":  # A certified posterior rightly stays near its prior.
            fault = self.run.why_degenerate(self.splits.train)
            notes = diagnostics["warnings"] + ([f"{fault[0].upper()}{fault[1:]}."] if fault else [])
        return {"posterior": {"layers": diagnostics["layers"]}, "warnings": notes}

    def evidence(self) -> Metrics:
        """The evidence of the uncalibrated model, on the training rows that its prior never saw."""
        run = self.run
        x, y = (tensor[run.info.num_prior_data :] for tensor in self.splits.train)
        members, data = run.predictor.members, run.for_networks((x, y))
        count = math.ceil(EVIDENCE_PASSES / len(y) / len(members))
        count = max(min(count, self.options.num_samples), 2)
        estimates = [estimate_evidence(*member, data, num_samples=count) for member in members]
        evidence = dataclasses.asdict(mean_evidence(estimates))
        # It is of the standardised targets, so that runs on a log scale compare with the others.
        target, standard = run.predictor.target, run.spec.output.transform(run.schema)
        if target and standard and target.is_log:
            values = run.in_user_units(y).abs()
            for key in (
                "elbo",
                "expected_log_likelihood",
                "expected_log_joint",
                "importance_weighted",
            ):
                evidence[key] += target.log_jacobian(values) - standard.log_jacobian(values)
        return {"evidence": evidence}

    def pruning(self) -> Metrics:
        rows = []
        for fraction in PRUNED_FRACTIONS:
            pruned = prune(self.run.without_novelty().predictor, fraction)
            with posterior_mean(pruned):
                summary = summarize(predict(pruned, self.x, num_samples=1), self.y)
            rows.append({"fraction": fraction} | {key: summary[key] for key in ("accuracy", "nll")})
        return {"pruning": rows}

    def _main_scores(self, prediction: Any) -> Metrics:
        if self.run.schema.classes:
            return scores.of_classes(prediction, self.y, self.groups, self.positive)
        return self._number_scores(RegressionScores.of(prediction, self.y))

    def _number_scores(self, row_scores: RegressionScores) -> Metrics:
        return scores.of_numbers(row_scores, self.y, self.groups, self.target_names)

    def _predict(self, inputs: Tensor) -> Any:
        return self.run.predict(inputs, self.options.num_samples, method=self.method)

    def _predict_validation(self) -> Any:
        """If the validation rows were trained on too, predict them out of fold."""
        x, _ = self.splits.val
        if not pools_validation(self.run.spec, self.splits):
            return self._predict(x)
        rows = Rows.in_folds(self.run.spec, self.splits).last(len(x))
        return rows.predictions(self.run.predictor, self.options.num_samples, self.method)

    def _has_one_posterior(self) -> bool:
        """Whether the run is one stochastic network, so that any number of draws is valid."""
        return self.run.method.is_stochastic and self.run.method.num_members == 1

    def _sample_counts(self) -> list[int]:
        """The points of the curve over the draws, if the run has one."""
        most = self.options.num_samples
        if not self._has_one_posterior():
            return []
        return [*(2**power for power in range((most - 1).bit_length())), most]


def _outcomes(prediction: ClassPrediction, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The top class's probability, and whether it is right."""
    confidence, guess = precise_probs(prediction).max(1)
    return confidence, guess == labels
