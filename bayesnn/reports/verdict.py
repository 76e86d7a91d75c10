"""Five questions about a run, answered in plain words from its metrics.

An answer is firm only if the whole of a 95% interval supports it. Every figure is quoted through
`measures`, as the tables below the verdict show it.
"""

import math
from typing import Literal, NamedTuple

from bayesnn.reports import Metrics, Runs
from bayesnn.reports.measures import (
    CONSTANT,
    MEASURES,
    OOD_SCORES,
    baselines_of,
    ends,
    figure,
    for_target,
    targets_of,
    value,
)
from bayesnn.reports.tables import listed

Tone = Literal["good", "bad", "mixed", "unclear"]

_MIN_ROWS, _MIN_RARE_ROWS = 30, 10
_TIE = 0.05  # In nats for each example, or as a share of a CRPS.
# The verdict always quotes the first of these figures. It names the second if the run is behind.
_QUOTED = "accuracy", "auc", "rmse"
_NAMED = "average_precision", "nll", "brier"
_MIN_MISSED, _CLASSES_NAMED = 5, 5
_SMALL_ECE, _CLEAR_ECE, _MISTAKES_FACTOR = 0.05, 0.02, 2
# For each level, how far its coverage may be off.
_COVERAGE_SLACK = {"90": 0.03, "50": 0.07}
_FAIR_COVERAGE = 0.85, 0.95
_GOOD_AUROC, _POOR_AUROC, _ABOVE_CHANCE = 0.9, 0.7, 0.55
# Checking is not worthwhile if it leaves more than this share of the error rate.
_MAX_ERROR_LEFT, _SIGNIFICANT = 0.8, 0.025
_TOO_FEW = "Too few test rows to tell."
_OOD_NAMES = {"epistemic": "epistemic uncertainty"}
_BACKBONE = "--backbone timm/resnet18.a1_in1k"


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
    findings = {question: judge(metrics) for question, judge in judges.items()}
    if shortage:
        # What happened on these rows is still a fact.
        question, comparison = next(iter(findings.items()))
        findings = dict.fromkeys(findings, Finding("unclear", _TOO_FEW, shortage))
        findings[question] = Finding("unclear", _TOO_FEW, f"{shortage} {comparison.reason}")
    findings["What should you try next?"] = _next_steps(metrics, list(findings.values()))
    return [
        {"question": question, "tone": tone, "answer": answer, "reason": reason}
        for question, (tone, answer, reason, _) in findings.items()
    ]


def _why_too_few_rows(metrics: Metrics) -> str:
    count, num_groups = metrics["num_test"], metrics["groups"]["num_test"]
    if num_groups < _MIN_ROWS:
        in_groups = f" in {num_groups} groups" if num_groups < count else ""
        in_groups += " once they are drawn by weight" if metrics["drawn_from"] else ""
        return f"It has {count:,}{in_groups}, and needs {_MIN_ROWS} that are independent."
    commonest = max((row["count"] for row in metrics.get("by_class", [])), default=0)
    if count - commonest < _MIN_RARE_ROWS:
        return (
            f"Of its {count:,}, one class has {commonest:,}, and it needs {_MIN_RARE_ROWS} outside "
            "the commonest class."
        )
    return ""


def _beats_baselines(metrics: Metrics) -> Finding:
    baselines = baselines_of(metrics)
    if metrics["task"] == "classification":
        # With a rare class, every NLL is small.
        tie = _TIE * min(metrics["constant"]["nll"], 1)
        return _with_flaw(
            _compare(metrics, metrics, baselines, "nll", tie), _classes_found(metrics)
        )
    findings = {}
    for target in targets_of(metrics):
        scores, others = metrics["by_target"][target], for_target(baselines, target)
        tie = _TIE * min(value(other, "crps") for other in others.values())
        tie *= 1 - scores.get("zero_share", 0)  # With rare amounts, no model gains much.
        comparison = _compare(metrics, scores, others, "crps", tie)
        findings[target] = _with_flaw(comparison, _total_holds(scores))
    return _worst(findings)


def _compare(metrics: Metrics, scores: Metrics, baselines: Runs, loss: str, tie: float) -> Finding:
    """Judge by `loss`, which scores the whole prediction, and say where else the run loses."""
    paths = [
        path
        for path in dict.fromkeys([*_QUOTED, loss, *_NAMED])
        if all(value(each, path) is not None for each in (scores, *baselines.values()))
    ]
    lost = [p for p in paths if _is_behind(scores, baselines[_best(baselines, p)], p)]
    quoted = [path for path in paths if path in (*_QUOTED, loss)]
    reason = " ".join(_standing(scores, baselines, path) for path in quoted)
    if also := [path for path in lost if path not in quoted]:
        reason += f" It is behind on {_names(also, 'and')}, as the tables show."
    if len(baselines) == 1:
        reason += " No stronger baseline could be fitted."
    elif metrics["recipe"]["inputs"] == "images":
        reason += " On pixels, a linear model is a weak baseline."

    leads = {name: _ends(other, f"{loss}_lead") for name, other in baselines.items()}
    doubtful = [name for name, (low, _) in leads.items() if low <= 0]
    title, advice = MEASURES[loss].title, _accuracy_advice(metrics)
    if not doubtful and not lost:
        return Finding("good", "Yes.", reason)
    if not doubtful:
        return Finding("mixed", f"On {title}, but not on {_names(lost, 'or')}.", reason, advice)
    if value(scores, loss) == math.inf or any(high < 0 for _, high in leads.values()):
        return Finding("bad", f"No, it is worse on {title}.", reason, advice)
    if CONSTANT in doubtful and _is_like(scores, baselines[CONSTANT], leads[CONSTANT][1] < tie):
        advice = "Check the labels, and whether the inputs say anything about them."
        return Finding("bad", "No, it does no better than a constant guess.", reason, advice)
    closest = min(doubtful, key=lambda name: value(baselines[name], loss))
    if max(-leads[closest][0], leads[closest][1]) < tie:
        return Finding("mixed", f"No, on {title} it ties with the {closest}.", reason, advice)
    if _is_behind(scores, baselines[closest], loss):
        answer = f"It is behind the {closest} on {title}, with too few test rows to be sure."
        return Finding("mixed", answer, reason, advice)
    beats = "" if CONSTANT in doubtful else "It beats a constant guess. "
    return Finding("unclear", f"{beats}{_TOO_FEW[:-1]} it from the {closest}.", reason)


def _is_like(scores: Metrics, constant: Metrics, is_lead_small: bool) -> bool:
    """Whether a run with no sure lead over the constant guess shows no other sign of skill."""
    paths = [path for path in _QUOTED if value(scores, path) is not None]
    for path in paths:
        sign = MEASURES[path].sign
        if all(sign * end > sign * value(constant, path) for end in _ends(scores, path)):
            return False
    return is_lead_small or not _is_behind(constant, scores, paths[0])


def _best(models: Runs, path: str) -> str:
    return max(models, key=lambda name: MEASURES[path].sign * value(models[name], path))


def _is_behind(scores: Metrics, other: Metrics, path: str) -> bool:
    """Only a difference that the tables show counts."""
    is_worse = MEASURES[path].sign * (value(scores, path) - value(other, path)) < 0
    return is_worse and figure(scores, path) != figure(other, path)


def _standing(scores: Metrics, baselines: Runs, path: str) -> str:
    """One figure of the run, of the best baseline, and of the constant guess."""
    best, name, ours = _best(baselines, path), _names([path]), figure(scores, path)
    theirs, constant = (figure(baselines[each], path) for each in (best, CONSTANT))
    best = CONSTANT if theirs == constant else best
    if _is_behind(scores, baselines[best], path):
        guess = "" if best == CONSTANT else f", where a constant guess has {constant}"
        return f"On {name} it is behind the {best}: {ours} against {theirs}{guess}."
    fitted = "" if best == CONSTANT else f"{theirs} for the {best} and "
    return f"Its {name} is {ours}, against {fitted}{constant} for a constant guess."


def _names(paths: list[str], joiner: str = "") -> str:
    """The figures' titles, inside a sentence."""
    titles = [MEASURES[path].title for path in paths]
    *rest, last = (t if t.isupper() or t.startswith("Brier") else t.lower() for t in titles)
    return f"{', '.join(rest)} {joiner} {last}" if rest else last


def _classes_found(metrics: Metrics) -> Finding:
    """Name the classes that are never found, or else the one that is found least."""
    tested = [row for row in metrics["by_class"] if row["count"]]
    worst, *others = sorted(tested, key=lambda row: (row["recall"], -row["count"]))
    missed = [row for row in (worst, *others) if not row["hits"]]
    counts = [
        f"{figure(row, 'hits')} of {figure(row, 'count')} examples of {listed([row['class']])}"
        for row in missed[:_CLASSES_NAMED] or [worst]
    ]
    more = ", and none of some other classes" if missed[_CLASSES_NAMED:] else ""
    reason = f"It finds {', '.join(counts)}{more}{'' if missed else ', its weakest class'}."
    names = [row["class"] for row in missed[:_CLASSES_NAMED] if row["count"] >= _MIN_MISSED]
    if not names:
        return Finding("good", "", reason)
    advice = f"Add examples of {listed(names)}."
    if "auc" in metrics and _ends(metrics, "auc")[0] > 0.5:
        advice = f"To find {listed(names)}, choose another threshold from the report's table."
    return Finding("bad", f"It never finds {listed(names)}.", reason, advice)


def _total_holds(scores: Metrics) -> Finding:
    if "total" not in scores:
        return Finding("good", "", "")
    share = f" ({figure(scores, 'total.bias')})" if "bias" in scores["total"] else ""
    reason = (
        f"Its predictions add up to {figure(scores, 'total.predicted')}, and the actual values to "
        f"{figure(scores, 'total.actual')}{share}."
    )
    low, high = _ends(scores, "total.excess")
    if low <= 0 <= high:
        return Finding("good", "", f"{reason} Chance can explain that gap.")
    answer = f"Its total is too {'high' if low > 0 else 'low'}."
    advice = "Do not add up its predictions without allowing for their bias."
    return Finding("bad", answer, f"{reason} Chance does not explain that gap.", advice)


def _with_flaw(comparison: Finding, flaw: Finding) -> Finding:
    """A missed class or a biased total is part of the answer, which is then no plain yes."""
    tone, answer, reason, advice = comparison
    if flaw.tone == "good":
        return comparison._replace(reason=f"{reason} {flaw.reason}".strip())
    answer = "Its scores are better." if tone == "good" else answer
    tone = "mixed" if tone == "good" else "bad"
    return Finding(
        tone,
        f"{answer} {flaw.answer}",
        f"{flaw.reason} {reason}",
        f"{advice} {flaw.advice}".strip(),
    )


def _worst(by_target: dict[str, Finding]) -> Finding:
    """Judge by the worst target, as faults of opposite signs would cancel in an average."""
    order = "bad", "mixed", "unclear", "good"
    name, worst = min(by_target.items(), key=lambda pair: order.index(pair[1].tone))
    if len(by_target) == 1:
        return worst
    others = [
        f"For {listed([other])}: {finding.answer}"
        for other, finding in by_target.items()
        if other != name
    ]
    answer = f"For {listed([name])}: {worst.answer}"
    return worst._replace(answer=answer, reason=" ".join([worst.reason, *others]))


def _accuracy_advice(metrics: Metrics) -> str:
    return {
        "images": f"Train for more --epochs or with --augment 1; for photos, use {_BACKBONE}.",
        "features": "Try a larger --backbone, such as facebook/dinov2-small.",
        "table": "Train with the defaults if you changed them; or else use the simpler model.",
    }[metrics["recipe"]["inputs"]]


def _probabilities_hold(metrics: Metrics) -> Finding:
    expected, error = metrics["check"]["expected_error"], 1 - metrics["accuracy"]
    low, high = _ends(metrics, "ece")
    most, least = (1 - end for end in _ends(metrics, "accuracy"))
    reason = (
        f"Of {figure(metrics, 'num_test')}, it expects {figure(metrics, 'expected_mistakes')} "
        f"wrong and gets {figure(metrics, 'mistakes')}. Its confidence is off by "
        f"{_with_range(metrics, 'ece')} on average, which is its ECE."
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
    return _worst({t: _coverage(metrics, metrics["by_target"][t]) for t in targets_of(metrics)})


def _coverage(metrics: Metrics, scores: Metrics) -> Finding:
    key = "split_coverage" if "split_coverage" in scores else "coverage"
    shares = f"{_with_range(scores, f'{key}.90')}, and that of its 50% ones "
    shares += _with_range(scores, f"{key}.50")
    reason = f"The {key.replace('_', ' ')} of its 90% intervals is {shares}."
    if key != "coverage":
        reason += (
            f" With ties counted in full, the 90% intervals hold {figure(scores, 'coverage.90')} "
            "of the actual values. Holding more for that reason is no fault."
        )
    advice = _calibration_advice(metrics)
    advice += " Or give predict --conformal, which sizes them by the test rows."
    for level, slack in _COVERAGE_SLACK.items():
        low, high = _ends(scores, f"{key}.{level}")
        if high < int(level) / 100 - slack:
            return Finding("bad", f"No, the {level}% ones are too narrow.", reason, advice)
        if low > int(level) / 100 + slack:
            return Finding("bad", f"No, the {level}% ones are too wide.", reason, advice)
    low, high = _ends(scores, f"{key}.90")
    if _FAIR_COVERAGE[0] <= low and high <= _FAIR_COVERAGE[1]:
        return Finding("good", "Yes.", reason)
    if not low <= 0.9 <= high:
        side = "narrow" if high < 0.9 else "wide"
        return Finding(
            "mixed", f"The 90% ones are {side}, but perhaps only a little.", reason, advice
        )
    return Finding("unclear", _TOO_FEW, reason)


def _calibration_advice(metrics: Metrics) -> str:
    if not metrics["recipe"]["is_calibrated"]:
        return "Train with --calibrate."
    if metrics["recipe"]["pools_validation"]:  # Its folds already calibrate on all but the test.
        return "Add rows to the table, so that it calibrates on more."
    return "Calibrate on more rows, with a larger --val-fraction."


def _notices_unfamiliar(metrics: Metrics) -> Finding:
    ood = metrics["ood"]
    paths = {score: f"ood.auroc_{score}" for score in OOD_SCORES if f"auroc_{score}" in ood}
    score, *others = sorted(paths, key=lambda score: -value(metrics, paths[score]))
    low, high = _ends(metrics, paths[score])
    reason = (
        f"By {_OOD_NAMES.get(score, score)}, it tells {listed([ood['dataset']])} from the test "
        f"inputs with an AUROC of {_with_range(metrics, paths[score])}."
    )
    if score == "novelty":
        name = _OOD_NAMES.get(others[0], others[0])
        reason += f" By {name}, that is {figure(metrics, paths[others[0]])}."
    if "flagged" in ood:
        reason += (
            f" It flags {figure(metrics, 'ood.flagged')} of them as unusual, and "
            f"{figure(metrics, 'ood.false_alarms')} of the test inputs."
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
        reason += f" A yes needs that whole range to reach {_GOOD_AUROC}."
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
    low, _ = check["interval"]
    if not error:
        accuracy = _with_range(metrics, "accuracy")
        return Finding("unclear", _TOO_FEW, f"It made no mistake, so its accuracy is {accuracy}.")
    reason = (
        f"That is {figure(metrics, 'check.share')} of them. The rest are wrong "
        f"{_with_range(metrics, 'check.error')} of the time, against "
        f"{figure(metrics, 'check.error_of_all')} for all."
    )
    rule = f"whose top probability is below {figure(metrics, 'check.threshold')}."
    if check["p_value"] < _SIGNIFICANT:
        return Finding("good", f"Those {rule}", reason)
    reason = f"Checking those {rule[:-1]} does no better than chance might. {reason}"
    if low > _MAX_ERROR_LEFT * error:
        return Finding("bad", "Its confidence does not pick out its mistakes.", reason)
    return Finding("unclear", _TOO_FEW, reason)


def _check_stds(metrics: Metrics) -> Finding:
    check, targets = metrics["check"], list(metrics["by_target"])
    of_first = f" of {listed(targets[:1])}" if targets[1:] else ""
    rule = f"whose std{of_first} is above {figure(metrics, 'check.std')}."
    reason = (
        f"That is {figure(metrics, 'check.share')} of them. The rest have an RMSE of "
        f"{figure(metrics, 'check.rmse')}, against {figure(metrics, 'check.rmse_of_all')} for all."
    )
    if check["p_value"] < _SIGNIFICANT and check["rmse"] < check["rmse_of_all"]:
        return Finding("good", f"Those {rule}", reason)
    reason = f"Checking those {rule[:-1]} does no better than chance might. {reason}"
    return Finding("mixed", "None stands out in these rows.", reason)


def _next_steps(metrics: Metrics, findings: list[Finding]) -> Finding:
    worst_first = sorted(findings, key=lambda finding: finding.tone != "bad")
    steps = [finding.advice for finding in worst_first]
    if any("too few" in finding.answer.lower() for finding in findings):
        steps.append("For firmer answers, add data or raise --test-fraction.")
    if metrics["galleries"]["mistakes"]:
        steps.append("Look through the report's confident mistakes for wrong labels.")
    first, *rest = list(dict.fromkeys(filter(None, steps))) or ["Use it."]
    return Finding("mixed", first, " ".join(rest))


def _ends(scores: Metrics, path: str) -> tuple[float, float]:
    return ends(scores, path) or (-math.inf, math.inf)


def _with_range(scores: Metrics, path: str) -> str:
    low, high = map(MEASURES[path].text, _ends(scores, path))
    return f"{figure(scores, path)} ({low} to {high})"
