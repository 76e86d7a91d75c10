"""Each figure's title and format. The verdict and the tables share them, so they cannot differ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from bayesnn.reports import Metrics, Runs

CONSTANT = "constant guess"
OOD_SCORES = "entropy", "epistemic", "std", "novelty"
_LEVELS = 90, 50, 95
# JSON holds an infinite score as null.
_UNBOUNDED = "nll", "rmse", "crps"


def amount(value: float, digits: int = 4, separator: str = ",") -> str:
    """A number in the target's units: `digits` significant digits, or in full, as 1,250,000."""
    is_large = 10 ** (digits - 1) <= abs(value) < 1e12
    return format(value, separator + (".0f" if is_large else f".{digits}g"))


def _confidence(value: float) -> str:
    """Format with three digits of its distance from 1, as confidences crowd there."""
    return f"{value:.{2 - math.floor(math.log10(max(1 - value, 1e-12)))}f}"


class Measure(NamedTuple):
    title: str
    form: str | Callable[[float], str] = ""
    sign: int = 0  # 1 if higher is better, and -1 if lower is.

    def text(self, value: Any) -> str:
        return self.form(value) if callable(self.form) else format(value, self.form)


# By each figure's path in metrics.json, or in an entry of one of its lists.
MEASURES = {
    "accuracy": Measure("Accuracy", ".2%", 1),
    "auc": Measure("AUC", ".3f", 1),
    "average_precision": Measure("Average precision", ".3f", 1),
    "nll": Measure("NLL", ".4f", -1),
    "nll_lead": Measure("The run's lead in NLL", ".4f"),
    "brier": Measure("Brier score", ".4f", -1),
    "rmse": Measure("RMSE", amount, -1),
    "crps": Measure("CRPS", amount, -1),
    "crps_lead": Measure("The run's lead in CRPS", amount),
    "total.predicted": Measure("Predicted total", amount),
    "total.actual": Measure("Actual total", amount),
    "total.excess": Measure("Predicted less actual", amount),
    "total.bias": Measure("As a share of the actual", "+.1%"),
    "mistakes": Measure("Mistakes", ","),
    "expected_mistakes": Measure("Mistakes that it expects", ",.0f"),
    "ece": Measure("ECE", ".1%"),
    **{f"coverage.{n}": Measure(f"Coverage of {n}% intervals", ".1%") for n in _LEVELS},
    **{f"split_coverage.{n}": Measure(f"Split coverage at {n}%", ".1%") for n in _LEVELS},
    **{f"width.{n}": Measure(f"Width of {n}% intervals", amount) for n in _LEVELS},
    "count": Measure("Test examples", ","),
    "predicted": Measure("Predicted", ","),
    "hits": Measure("Found", ","),
    "recall": Measure("Recall", ".1%"),
    "precision": Measure("Precision", ".1%"),
    "set_coverage": Measure("In their set", ".1%"),
    "set_size": Measure("Classes in a set", ".2f"),
    "check.threshold": Measure("Check if the top probability is below", _confidence),
    "check.std": Measure("Check if the std is above", amount),
    "check.share": Measure("Share that is checked", ".1%"),
    "check.error": Measure("Error rate of the rest", ".2%"),
    "check.error_of_all": Measure("Error rate of all", ".2%"),
    "check.rmse": Measure("RMSE of the rest", amount),
    "check.rmse_of_all": Measure("RMSE of all", amount),
    "ood.dataset": Measure("Out-of-distribution (OOD) set"),
    "ood.flagged": Measure("Flagged as unusual: OOD inputs", ".1%"),
    "ood.false_alarms": Measure("Flagged as unusual: test inputs", ".1%"),
    **{
        f"ood.{key}_{score}": Measure(f"OOD {title}, by {score}", ".4f")
        for title, key in (("AUROC", "auroc"), ("AUPR", "aupr"), ("FPR at 95% TPR", "fpr95"))
        for score in OOD_SCORES
    },
    "abstention.target_error": Measure("Wanted error", ".2%"),
    "abstention.threshold": Measure("Confidence needed", _confidence),
    "abstention.coverage": Measure("Test inputs answered", ".2%"),
    "abstention.error": Measure("Their error", ".2%"),
    "abstention.area": Measure("Area under the risk curve", ".3g"),
    "dataset": Measure("Data set"),
    "num_test": Measure("Test examples", ","),
    "groups.num_test": Measure("Independent ones", ","),
    "method": Measure("Method"),
    "predicted_by.title": Measure("Predicted by"),
    "evidence.elbo": Measure("ELBO (nats)", ",.0f"),
    "evidence.importance_weighted": Measure("Importance-weighted bound (nats)", ",.0f"),
    "evidence.effective_sample_size": Measure("Effective sample size of that bound", ".1f"),
    "evidence.kl": Measure("KL (nats)", ",.0f"),
    "train_seconds": Measure("Training time (s)", ",.0f"),
}


def value(scores: Metrics, path: str) -> Any:
    """The figure at a dotted path, or None if there is none."""
    if path in _UNBOUNDED and path in scores and scores[path] is None:
        return math.inf
    result: Any = scores
    for key in path.split("."):
        result = (result or {}).get(key)
    return result


def figure(scores: Metrics, path: str) -> str:
    result = value(scores, path)
    return (
        "-" if result is None else "infinite" if result == math.inf else MEASURES[path].text(result)
    )


def ends(scores: Metrics, path: str) -> tuple[float, float] | None:
    """The figure's 95% interval, if it has one. A lead is nothing but its interval."""
    intervals = scores if path.endswith("_lead") else scores.get("intervals", {})
    if (interval := intervals.get(path.removeprefix("ood."))) is None:
        return None
    low, high = interval
    return -math.inf if low is None else low, math.inf if high is None else high


def brackets(scores: Metrics, path: str) -> str:
    if (interval := ends(scores, path)) is None:
        return ""
    if not all(map(math.isfinite, interval)):
        return "[no interval]" if value(scores, path) == math.inf else "[too few examples]"
    return "[{}, {}]".format(*map(MEASURES[path].text, interval))


def baselines_of(metrics: Metrics) -> Runs:
    return metrics.get("rivals", {}) | {CONSTANT: metrics["constant"]}


def targets_of(metrics: Metrics) -> list[str]:
    """The targets that were measured in full. Classes have none."""
    return [name for name, scores in metrics.get("by_target", {}).items() if "intervals" in scores]


def for_target(models: Runs, target: str | None) -> Runs:
    """The models' scores for one target, as targets may have different units."""
    if target is None:
        return models
    return {name: scores["by_target"].get(target, {}) for name, scores in models.items()}
