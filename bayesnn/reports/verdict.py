"""Five questions about a run, answered in plain words from its metrics.

An answer is firm only if the whole of a 95% interval supports it.
"""

import math
from typing import Literal, NamedTuple

from bayesnn.reports.plots import Metrics

Tone = Literal["good", "bad", "mixed", "unclear"]

_FEWEST_ROWS = 30
_TIED_NLL = 0.05  # In nats, for each example.
_SMALL_ECE, _CLEAR_ECE, _MISTAKES_FACTOR = 0.05, 0.02, 2
# For each level, how far its coverage may be off.
_COVERAGE_SLACK = {"90": 0.03, "50": 0.07}
_FAIR_COVERAGE = 0.85, 0.95
_GOOD_AUROC, _POOR_AUROC = 0.9, 0.7
# A check that leaves more of the error than this is not worth making.
_MOST_LEFT, _MOST_RMSE_LEFT = 0.9, 0.95
_TOO_FEW = "Too few test rows to tell."
_BACKBONE = "--backbone timm/resnet18.a1_in1k"
_SCORES = {
    "entropy": "its entropy",
    "epistemic": "its epistemic uncertainty",
    "distance": "the distance from the training images",
    "std": "its std",
}


class Finding(NamedTuple):
    tone: Tone
    answer: str
    reason: str
    advice: str = ""


def verdict(metrics: Metrics) -> list[dict[str, str]]:
    """Each question with its `tone`, a short `answer`, and the `reason` for that."""
    classifies = metrics["task"] == "classification"
    stated = "probabilities" if classifies else "intervals"
    judges = {
        "Is it better than a simple baseline?": _against_baselines,
        f"Can its {stated} be taken at face value?": _probabilities if classifies else _intervals,
        "Does it notice unfamiliar inputs?": _unfamiliar,
        "Which predictions should a person check?": _check_classes if classifies else _check_stds,
    }
    too_few = Finding(
        "unclear", _TOO_FEW, f"It has {metrics['num_test']}, and needs {_FEWEST_ROWS}."
    )
    has_rows = metrics["num_test"] >= _FEWEST_ROWS
    found = {question: own(metrics) if has_rows else too_few for question, own in judges.items()}
    found["What should you try next?"] = _next_steps(list(found.values()))
    return [
        {"question": question, "tone": own.tone, "answer": own.answer, "reason": own.reason}
        for question, own in found.items()
    ]


def _against_baselines(metrics: Metrics) -> Finding:
    rivals = metrics.get("rivals", {}) | {"constant guess": metrics["constant"]}
    name, rival = min(rivals.items(), key=lambda pair: _finite(pair[1]["nll"]))
    key, title, spec = ("rmse", "RMSE", ".4g")
    if "accuracy" in metrics:
        key, title, spec = "accuracy", "accuracy", ".1%"
    reason = (
        f"Against the {name}{' on pixels' if _is_pixel_rival(metrics, name) else ''}, its NLL is "
        f"{_finite(metrics['nll']):.3f} to {_finite(rival['nll']):.3f}, where lower is better, and "
        f"its {title} {_finite(metrics[key]):{spec}} to {_finite(rival[key]):{spec}}."
    )
    if not metrics.get("rivals"):
        reason += " No stronger baseline could be fitted."
    low, high = _ends(rival["nll_lead"])
    if low > 0:
        return Finding("good", "Yes.", reason)
    if high < 0 or metrics["nll"] is None:
        return Finding("bad", "No, it is worse.", reason, _stronger_model(metrics))
    guess_low, guess_high = _ends(metrics["constant"]["nll_lead"])
    if guess_low <= 0 and guess_high < _TIED_NLL:
        advice = "Check the labels, and whether the inputs say anything about them."
        return Finding("bad", "No, it does no better than a constant guess.", reason, advice)
    if max(-low, high) < _TIED_NLL:
        return Finding("mixed", "No, they are level.", reason, _stronger_model(metrics))
    return Finding("unclear", _TOO_FEW, reason)


def _is_pixel_rival(metrics: Metrics, name: str) -> bool:
    return metrics["recipe"]["inputs"] == "images" and name in metrics.get("rivals", {})


def _stronger_model(metrics: Metrics) -> str:
    return {
        "images": f"Train for more --epochs or with --augment 1; for photos, use {_BACKBONE}.",
        "features": "Try a larger --backbone, such as facebook/dinov2-small.",
        "table": "Train with the defaults if you changed them; else the simpler model may serve.",
    }[metrics["recipe"]["inputs"]]


def _probabilities(metrics: Metrics) -> Finding:
    count, expected = metrics["num_test"], metrics["check"]["expected_error"]
    low, high = _ends(metrics["intervals"]["ece"])
    most, least = (1 - end for end in metrics["intervals"]["accuracy"])
    error = 1 - metrics["accuracy"]
    reason = (
        f"It expects {expected * count:,.0f} mistakes in {count:,} and makes {error * count:,.0f}. "
        f"Its confidence is off by {metrics['ece']:.1%} on average (ECE), and at most {high:.1%}."
    )
    is_miscounted = least > _MISTAKES_FACTOR * expected or _MISTAKES_FACTOR * most < expected
    if is_miscounted or (low > _CLEAR_ECE and high > _SMALL_ECE):
        side = "over" if error > expected else "under"
        return Finding("bad", f"No, it is {side}confident.", reason, _recalibrate(metrics))
    return (
        Finding("good", "Yes.", reason)
        if high <= _SMALL_ECE
        else Finding("unclear", _TOO_FEW, reason)
    )


def _intervals(metrics: Metrics) -> Finding:
    ends = {level: metrics["intervals"][f"coverage.{level}"] for level in _COVERAGE_SLACK}
    low, high = ends["90"]
    reason = (
        f"Its 90% intervals hold {metrics['coverage']['90']:.0%} of the targets ({low:.0%} to "
        f"{high:.0%}), and its 50% ones {metrics['coverage']['50']:.0%}."
    )
    has_counts = metrics["recipe"]["has_counts"]
    if has_counts:
        reason += " Whole-number ends make them hold more than their level."
    advice = f"{_recalibrate(metrics)} `predict --conformal` sizes them by the test rows."
    for level, slack in _COVERAGE_SLACK.items():
        if ends[level][1] < int(level) / 100 - slack:
            return Finding("bad", f"No, the {level}% ones are too narrow.", reason, advice)
        if ends[level][0] > int(level) / 100 + slack and not has_counts:
            return Finding("bad", f"No, the {level}% ones are too wide.", reason, advice)
    if low >= _FAIR_COVERAGE[0] and (high <= _FAIR_COVERAGE[1] or has_counts):
        return Finding("good", "Yes.", reason)
    return Finding("unclear", _TOO_FEW, reason)


def _recalibrate(metrics: Metrics) -> str:
    if metrics["recipe"]["is_calibrated"]:
        return "Calibrate on more rows, with a larger --val-fraction."
    return "Train with --calibrate."


def _unfamiliar(metrics: Metrics) -> Finding:
    ood = metrics["ood"]
    score = max((s for s in _SCORES if f"auroc_{s}" in ood), key=lambda s: ood[f"auroc_{s}"])
    low, high = metrics["intervals"][f"auroc_{score}"]
    reason = (
        f"By {_SCORES[score]}, an input from {ood['dataset']} ranks above a test input "
        f"{ood[f'auroc_{score}']:.1%} of the time (AUROC; chance is 50%)."
    )
    if "flagged" in ood:
        reason += (
            f" `predict` flags {ood['flagged']:.0%} of them, and {ood['false_alarms']:.0%} of the "
            "test images."
        )
    if metrics["recipe"]["inputs"] == "table":
        reason += " Whatever the model says, `predict` flags cells outside the training range."
    if low >= _GOOD_AUROC and ood["dataset"] == "noise":
        advice = "Evaluate on real unfamiliar inputs, with --ood PATH."
        return Finding("mixed", "It notices noise, which is only a first test.", reason, advice)
    if low >= _GOOD_AUROC:
        return Finding("good", "Yes.", reason)
    if high < _POOR_AUROC:
        return Finding("bad", "No.", reason, _more_doubt(metrics))
    if low >= _POOR_AUROC or high < _GOOD_AUROC:
        return Finding("mixed", "Partly.", reason, _more_doubt(metrics))
    return Finding("unclear", _TOO_FEW, reason)


def _more_doubt(metrics: Metrics) -> str:
    recipe = metrics["recipe"]
    if recipe["inputs"] == "features":
        return _stronger_model(metrics)
    if recipe["inputs"] == "table":
        return "Distrust the rows that `predict` marks as unusual."
    if recipe["is_plain"]:
        return "Give it a posterior, with `bayesnn fit-posterior`."
    return "Train a mixture with --components 5, or teach it doubt with --overlay 0.1."


def _check_classes(metrics: Metrics) -> Finding:
    check, error = metrics["check"], 1 - metrics["accuracy"]
    low, high = check["interval"]
    if not error:
        most = 1 - metrics["intervals"]["accuracy"][0]
        return Finding("unclear", _TOO_FEW, f"It made no mistake, but may err up to {most:.2%}.")
    reason = (
        f"That is {check['share']:.1%} of them. The rest are wrong {check['error']:.2%} of the "
        f"time ({low:.2%} to {high:.2%}), against {error:.2%} for all."
    )
    rule = f"whose top probability is below {_probability(check['threshold'])}."
    if check["error"] > _MOST_LEFT * error:
        reason = f"It hardly helps to check those {rule} {reason}"
        return Finding("bad", "Its confidence does not pick out its mistakes.", reason)
    return Finding("good", f"Those {rule}", reason)


def _check_stds(metrics: Metrics) -> Finding:
    check, targets = metrics["check"], list(metrics["by_target"])
    of_first = f" of {targets[0]}" if targets[1:] else ""
    rule = f"whose std{of_first} is above {check['threshold']:.4g}."
    reason = (
        f"That is {check['share']:.0%} of them. The rest have an RMSE of {check['rmse']:.4g}, "
        f"against {check['rmse_of_all']:.4g} for all."
    )
    if check["rmse"] > _MOST_RMSE_LEFT * check["rmse_of_all"]:
        reason = f"It hardly helps to check those {rule} {reason}"
        return Finding("mixed", "None stands out, as its std does not pick out its errors.", reason)
    return Finding("good", f"Those {rule}", reason)


def _next_steps(findings: list[Finding]) -> Finding:
    """The advice on what is bad comes first."""
    steps = [own.advice for own in sorted(findings, key=lambda own: own.tone != "bad")]
    if any(own.tone == "unclear" for own in findings):
        steps.append("For firmer answers, add data or raise --test-fraction.")
    steps.append("Look through the confident mistakes for wrong labels.")
    first, *rest = dict.fromkeys(filter(None, steps))
    return Finding("mixed", first, " ".join(rest))


def _probability(value: float) -> str:
    """With three digits of its distance from 1, as confidences crowd there."""
    return f"{value:.{2 - math.floor(math.log10(max(1 - value, 1e-12)))}f}"


def _finite(value: float | None) -> float:
    """JSON holds an infinite score as null."""
    return math.inf if value is None else value


def _ends(interval: list[float | None]) -> tuple[float, float]:
    return -math.inf if interval[0] is None else interval[0], _finite(interval[1])
