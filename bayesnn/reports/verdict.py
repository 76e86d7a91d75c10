"""Five questions about a run, answered in plain words from its metrics.

An answer is firm only if the whole of a 95% interval supports it.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from bayesnn.evaluation.intervals import rate_interval
from bayesnn.reports import Metrics
from bayesnn.reports.headline import amount

Tone = Literal["good", "bad", "mixed", "unclear"]

_MIN_ROWS, _MIN_RARE_ROWS = 30, 10
_TIED_NLL = 0.05  # In nats, for each example.
_SMALL_ECE, _CLEAR_ECE, _MISTAKES_FACTOR = 0.05, 0.02, 2
# For each level, how far its coverage may be off.
_COVERAGE_SLACK = {"90": 0.03, "50": 0.07}
_FAIR_COVERAGE = 0.85, 0.95
_GOOD_AUROC, _POOR_AUROC, _ABOVE_CHANCE = 0.9, 0.7, 0.55
# Checking is not worthwhile if it leaves more than this share of the error rate.
_MAX_ERROR_LEFT, _SIGNIFICANT = 0.8, 0.025
_TOO_FEW = "Too few test rows to tell."
_BACKBONE = "--backbone timm/resnet18.a1_in1k"
_SCORES = {
    "entropy": "its entropy",
    "epistemic": "its epistemic uncertainty",
    "std": "its std",
    "novelty": "novelty, which comes from the data and not from the ELBO",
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
        "Is it better than a simple baseline?": _beats_baselines,
        f"Can its {stated} be taken at face value?": _probabilities_hold
        if classifies
        else _intervals_hold,
        "Does it notice unfamiliar inputs?": _notices_unfamiliar,
        "Which predictions should a person check?": _check_classes if classifies else _check_stds,
    }
    shortage = _why_too_few_rows(metrics)
    too_few = Finding("unclear", _TOO_FEW, shortage)
    findings = {
        question: too_few if shortage else judge(metrics) for question, judge in judges.items()
    }
    findings["What should you try next?"] = _next_steps(metrics, list(findings.values()))
    return [
        {"question": question, "tone": tone, "answer": answer, "reason": reason}
        for question, (tone, answer, reason, _) in findings.items()
    ]


def _why_too_few_rows(metrics: Metrics) -> str:
    count, num_groups = metrics["num_test"], metrics["groups"]["num_test"]
    if num_groups < _MIN_ROWS:
        in_groups = f" in {num_groups} groups" if num_groups < count else ""
        return f"It has {count:,}{in_groups}, and needs {_MIN_ROWS} that are independent."
    rare = count - max((row["count"] for row in metrics.get("by_class", [])), default=0)
    if rare < _MIN_RARE_ROWS:
        return f"It has {rare} outside the commonest class, and needs {_MIN_RARE_ROWS}."
    return ""


def _beats_baselines(metrics: Metrics) -> Finding:
    constant = metrics["constant"]
    baselines = metrics.get("rivals", {}) | {"constant guess": constant}
    name, baseline = min(baselines.items(), key=lambda pair: _or_infinity(pair[1]["nll"]))
    if "accuracy" in metrics:
        other = f"accuracy is {metrics['accuracy']:.1%} against {baseline['accuracy']:.1%}"
        tie = _TIED_NLL * min(constant["nll"], 1)  # With a rare class, every NLL is small.
    else:
        other, tie = (
            f"RMSE is {_number(metrics['rmse'])} against {_number(baseline['rmse'])}",
            _TIED_NLL,
        )
    on_pixels = metrics["recipe"]["inputs"] == "images" and name in metrics.get("rivals", {})
    nll, baseline_nll = _or_infinity(metrics["nll"]), _or_infinity(baseline["nll"])
    reason = (
        f"Compared with the {name}{' on pixels' if on_pixels else ''}, "
        f"its NLL is {nll:.3f} against {baseline_nll:.3f}, where "
        f"lower is better, and its {other}."
    )
    if not metrics.get("rivals"):
        reason += " No stronger baseline could be fitted."
    low, high = _ends(baseline["nll_lead"])
    if low > 0:
        return Finding("good", "Yes.", reason)
    if high < 0 or metrics["nll"] is None:
        return Finding("bad", "No, it is worse.", reason, _accuracy_advice(metrics))
    guess_low, guess_high = _ends(constant["nll_lead"])
    if guess_low <= 0 and guess_high < tie:
        advice = "Check the labels, and whether the inputs say anything about them."
        return Finding("bad", "No, it does no better than a constant guess.", reason, advice)
    if max(-low, high) < tie:
        return Finding("mixed", "No, they are tied.", reason, _accuracy_advice(metrics))
    return Finding("unclear", _TOO_FEW, reason)


def _accuracy_advice(metrics: Metrics) -> str:
    return {
        "images": f"Train for more --epochs or with --augment 1; for photos, use {_BACKBONE}.",
        "features": "Try a larger --backbone, such as facebook/dinov2-small.",
        "table": "Train with the defaults if you changed them; or else use the simpler model.",
    }[metrics["recipe"]["inputs"]]


def _probabilities_hold(metrics: Metrics) -> Finding:
    count, expected = metrics["num_test"], metrics["check"]["expected_error"]
    low, high = _ends(metrics["intervals"]["ece"])
    most, least = (1 - end for end in metrics["intervals"]["accuracy"])
    error = 1 - metrics["accuracy"]
    reason = (
        f"Of {count:,}, it expects {expected * count:,.0f} wrong and gets {error * count:,.0f}. "
        f"Its confidence is off by {metrics['ece']:.1%} on average (ECE), and at most {high:.1%}."
    )
    is_miscounted = least > _MISTAKES_FACTOR * expected or _MISTAKES_FACTOR * most < expected
    if is_miscounted or (low > _CLEAR_ECE and high > _SMALL_ECE):
        side = "over" if error > expected else "under"
        return Finding("bad", f"No, it is {side}confident.", reason, _calibration_advice(metrics))
    return (
        Finding("good", "Yes.", reason)
        if high <= _SMALL_ECE
        else Finding("unclear", _TOO_FEW, reason)
    )


def _intervals_hold(metrics: Metrics) -> Finding:
    """Judge the worst target, as too wide and too narrow would cancel in an average."""
    targets = metrics["by_target"]
    findings = [
        _coverage(metrics, scores["coverage"], f"values of {name}")
        for name, scores in targets.items()
    ]
    return min(findings, key=lambda finding: ("bad", "unclear", "good").index(finding.tone))


def _coverage(metrics: Metrics, shares: dict[str, float], values: str) -> Finding:
    count = round(metrics["groups"]["effective_size"])
    ends = {level: rate_interval(np.full(count, shares[level])) for level in _COVERAGE_SLACK}
    low, high = ends["90"]
    reason = (
        f"Its 90% intervals hold {shares['90']:.0%} of the {values} ({low:.0%} to {high:.0%}), "
        f"and its 50% ones {shares['50']:.0%}."
    )
    has_counts = metrics["recipe"]["has_counts"]
    if has_counts:
        reason += " Whole-number ends make them hold more than their level."
    advice = _calibration_advice(metrics)
    advice += " Or give predict --conformal, which sizes them by the test rows."
    for level, slack in _COVERAGE_SLACK.items():
        if ends[level][1] < int(level) / 100 - slack:
            return Finding("bad", f"No, the {level}% ones are too narrow.", reason, advice)
        if ends[level][0] > int(level) / 100 + slack and not has_counts:
            return Finding("bad", f"No, the {level}% ones are too wide.", reason, advice)
    if low >= _FAIR_COVERAGE[0] and (high <= _FAIR_COVERAGE[1] or has_counts):
        return Finding("good", "Yes.", reason)
    return Finding("unclear", _TOO_FEW, reason)


def _calibration_advice(metrics: Metrics) -> str:
    if metrics["recipe"]["is_calibrated"]:
        return "Calibrate on more rows, with a larger --val-fraction."
    return "Train with --calibrate."


def _notices_unfamiliar(metrics: Metrics) -> Finding:
    ood = metrics["ood"]
    aurocs = {score: ood[f"auroc_{score}"] for score in _SCORES if f"auroc_{score}" in ood}
    score, *others = sorted(aurocs, key=lambda score: -aurocs[score])
    low, high = metrics["intervals"][f"auroc_{score}"]
    reason = (
        f"By {_SCORES[score]}, an input from {ood['dataset']} ranks above a test input "
        f"{aurocs[score]:.1%} of the time (AUROC; chance is 50%)."
    )
    if score == "novelty":
        reason += f" By {_SCORES[others[0]]}, that is {aurocs[others[0]]:.1%}."
    if "flagged" in ood:
        reason += (
            f" It flags {ood['flagged']:.0%} of them as unusual, and "
            f"{ood['false_alarms']:.0%} of the test inputs."
        )
    if metrics["recipe"]["inputs"] == "table":
        reason += " Whatever the model says, predict flags cells far outside the training range."
    is_noise = ood["dataset"] == "noise"
    advice = "Evaluate on real unfamiliar inputs, with --ood PATH." if is_noise else ""
    if low >= _GOOD_AUROC and is_noise:
        return Finding("mixed", "It notices noise, which is only a first test.", reason, advice)
    if low >= _GOOD_AUROC:
        return Finding("good", "Yes.", reason)
    advice = f"{_ood_advice(metrics)} {advice}".strip()
    if high < _POOR_AUROC:
        return Finding("bad", "No.", reason, advice)
    if low >= _POOR_AUROC or (low > _ABOVE_CHANCE and high < _GOOD_AUROC):
        reason += f" A yes needs an AUROC of {_GOOD_AUROC:.0%}, and this may be only {low:.1%}."
        return Finding("mixed", "Partly.", reason, advice)
    return Finding("unclear", _TOO_FEW, reason)


def _ood_advice(metrics: Metrics) -> str:
    recipe = metrics["recipe"]
    if recipe["inputs"] == "features":
        return _accuracy_advice(metrics)
    if recipe["inputs"] == "table":
        return "Distrust the rows that predict marks as unusual."
    if recipe["is_plain"]:
        return "Give it a posterior, with bayesnn fit-posterior."
    return "Train a mixture with --components 5, or augment the images with --overlay 0.1."


def _check_classes(metrics: Metrics) -> Finding:
    check, error = metrics["check"], 1 - metrics["accuracy"]
    low, high = check["interval"]
    if not error:
        most = 1 - metrics["intervals"]["accuracy"][0]
        return Finding(
            "unclear",
            _TOO_FEW,
            f"It made no mistake, but its error rate may be as high as {most:.2%}.",
        )
    reason = (
        f"That is {check['share']:.1%} of them. The rest are wrong {check['error']:.2%} of the "
        f"time ({low:.2%} to {high:.2%}), against {error:.2%} for all."
    )
    rule = f"whose top probability is below {_probability(check['threshold'])}."
    if check["p_value"] < _SIGNIFICANT:
        return Finding("good", f"Those {rule}", reason)
    reason = f"Checking those {rule[:-1]} does no better than chance might. {reason}"
    if low > _MAX_ERROR_LEFT * error:
        return Finding("bad", "Its confidence does not pick out its mistakes.", reason)
    return Finding("unclear", _TOO_FEW, reason)


def _check_stds(metrics: Metrics) -> Finding:
    check, targets = metrics["check"], list(metrics["by_target"])
    of_first = f" of {targets[0]}" if targets[1:] else ""
    rule = f"whose std{of_first} is above {_number(check['threshold'])}."
    reason = (
        f"That is {check['share']:.0%} of them. The rest have an RMSE of {_number(check['rmse'])}, "
        f"against {_number(check['rmse_of_all'])} for all."
    )
    if check["p_value"] < _SIGNIFICANT and check["rmse"] < check["rmse_of_all"]:
        return Finding("good", f"Those {rule}", reason)
    reason = f"Checking those {rule[:-1]} does no better than chance might. {reason}"
    return Finding("mixed", "None stands out in these rows.", reason)


def _next_steps(metrics: Metrics, findings: list[Finding]) -> Finding:
    worst_first = sorted(findings, key=lambda finding: finding.tone != "bad")
    steps = [finding.advice for finding in worst_first]
    if any(finding.tone == "unclear" for finding in findings):
        steps.append("For firmer answers, add data or raise --test-fraction.")
    if metrics["galleries"]["mistakes"]:
        steps.append("Look through the report's confident mistakes for wrong labels.")
    first, *rest = list(dict.fromkeys(filter(None, steps))) or ["Use it."]
    return Finding("mixed", first, " ".join(rest))


def _number(value: float | None) -> str:
    return amount(_or_infinity(value))


def _probability(value: float) -> str:
    """Format with three digits of its distance from 1, as confidences crowd there."""
    return f"{value:.{2 - math.floor(math.log10(max(1 - value, 1e-12)))}f}"


def _or_infinity(value: float | None) -> float:
    """JSON holds an infinite score as null."""
    return math.inf if value is None else value


def _ends(interval: list[float | None]) -> tuple[float, float]:
    return -math.inf if interval[0] is None else interval[0], _or_infinity(interval[1])
