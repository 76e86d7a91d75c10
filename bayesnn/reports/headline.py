"""The table of headline figures, for the terminal and the report."""

import functools
import textwrap
from typing import Any

from tabulate import tabulate

from bayesnn.reports.amounts import amount
from bayesnn.reports.plots import Metrics, Runs

_AMOUNT = "amount"
# A title, the figure's path in metrics.json, and its format.
_ROWS = (
    ("Data set", "dataset", ""),
    ("Method", "method", ""),
    ("Accuracy", "accuracy", ".2%"),
    ("RMSE", "rmse", _AMOUNT),
    ("NLL", "nll", ".4f"),
    ("Brier score", "brier", ".4f"),
    ("ECE", "ece", ".4f"),
    ("CRPS", "crps", _AMOUNT),
    *((f"Coverage of {level}% intervals", f"coverage.{level}", ".1%") for level in (50, 90, 95)),
    *((f"Width of {level}% intervals", f"width.{level}", _AMOUNT) for level in (50, 90, 95)),
    ("Out-of-distribution (OOD) set", "ood.dataset", ""),
    *(
        (f"OOD {title}, by {score}", f"ood.{key}_{score}", ".4f")
        for score in ("entropy", "epistemic", "distance", "std")
        for title, key in (("AUROC", "auroc"), ("AUPR", "aupr"), ("FPR at 95% TPR", "fpr95"))
    ),
    ("Area under risk–coverage", "abstention.area", ".2e"),
    ("Abstention: wanted error", "abstention.target_error", ".2%"),
    # Confidences crowd near 1, where a rounded threshold would answer other inputs.
    ("Abstention: confidence needed", "abstention.threshold", ".10g"),
    ("Abstention: test inputs answered", "abstention.coverage", ".2%"),
    ("Abstention: their error", "abstention.error", ".2%"),
    ("ELBO (nats)", "evidence.elbo", ",.0f"),
    ("Importance-weighted bound (nats)", "evidence.importance_weighted", ",.0f"),
    ("Effective sample size of that bound", "evidence.effective_sample_size", ".1f"),
    ("KL (nats)", "evidence.kl", ",.0f"),
    ("Training time (s)", "train_seconds", ",.0f"),
)


def with_rivals(runs: Runs) -> Runs:
    """The table's columns: the runs, the first one's rivals, and its other kind of group."""
    label, first = next(iter(runs.items()))
    columns = runs | {f"({name})": scores for name, scores in first.get("rivals", {}).items()}
    other = first["groups"].get("other")
    return columns | ({f"{label}, {other['tested']} groups": other} if other else {})


def groups_note(metrics: Metrics) -> str:
    """What the test rows stand for, if any rows belong together."""
    groups = metrics["groups"]
    if not groups["note"]:
        return ""
    tested = {
        "new": f"The figures are for new groups, of which {groups['num_test']:,} were held out.",
        "known": "Those are too few to test on, so the figures are for new rows of known groups.",
        "later": f"The test rows are the latest, and are of {groups['num_test']:,} groups.",
    }
    other = groups.get("other")
    more = f" The table's last column is for {other['tested']} groups." if other else ""
    return f"{groups['note']} {tested[groups['tested']]}{more}"


def headline_rows(runs: Runs) -> list[tuple[str, list[tuple[str, str]]]]:
    """Each row's title, and for each run a value and its interval or standard error."""
    return [
        (title, [_cell(metrics, path, spec) for metrics in runs.values()])
        for title, path, spec in _ROWS
        if any(_lookup(metrics, path) is not None for metrics in runs.values())
    ]


def headline_table(runs: Runs) -> str:
    columns = with_rivals(runs)
    rows = [[title, *map(" ".join, cells)] for title, cells in headline_rows(columns)]
    table = tabulate(rows, ["", *columns], disable_numparse=True)
    notes = filter(None, [groups_note(next(iter(runs.values()))), *guarantees(runs)])
    return "\n\n".join([table, *notes])


def verdict_text(metrics: Metrics) -> str:
    lines = (f"{own['question']} {own['answer']} {own['reason']}" for own in metrics["verdict"])
    return "\n".join(
        textwrap.fill(
            line, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
        for line in lines
    )


def guarantees(runs: Runs) -> list[str]:
    """What each run's abstention threshold promises, if it has one."""
    sentences = []
    for label, metrics in runs.items():
        found = metrics.get("abstention", {})
        if found.get("threshold") is not None and "delta" in found:
            sentences.append(
                f"Abstention ({label}): with {1 - found['delta']:.0%} confidence, at most "
                f"{100 * found['target_error']:g}% of the answers that reach the confidence needed "
                f"are wrong, on inputs like the {found['num_val']:,} validation examples."
            )
            if found["val_tuned_model"]:
                sentences[-1] += (
                    " Those examples also tuned the model, so this is approximate; the test error "
                    "is an independent check."
                )
    return sentences


def _cell(metrics: Metrics, path: str, spec: str) -> tuple[str, str]:
    value, error = _lookup(metrics, path), _lookup(metrics, f"{path}_se")
    if value is None:
        return "-", ""

    def text(figure: Any) -> str:
        return amount(figure) if spec == _AMOUNT else format(figure, spec)

    if interval := metrics["intervals"].get(path.removeprefix("ood.")):
        if None in interval:
            return text(value), "[too few examples]"
        return text(value), f"[{text(interval[0])}, {text(interval[1])}]"
    return text(value), f"± {text(error)}" if error else ""


def _lookup(metrics: Metrics, path: str) -> Any:
    return functools.reduce(lambda node, key: (node or {}).get(key), path.split("."), metrics)  # type: ignore[arg-type, return-value]
