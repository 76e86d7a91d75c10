"""The table of headline figures, for the terminal and the report."""

import textwrap
from typing import Any

from tabulate import tabulate

from bayesnn.reports import Metrics, Runs

_AMOUNT = "amount"
# A title, the figure's path in metrics.json, and its format.
_ROWS = (
    ("Data set", "dataset", ""),
    ("Method", "method", ""),
    ("Predicted by", "predicted_by.title", ""),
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
        for title, key in (("AUROC", "auroc"), ("AUPR", "aupr"), ("FPR at 95% TPR", "fpr95"))
        for score in ("entropy", "epistemic", "std", "novelty")
    ),
    ("Flagged as unusual: test inputs", "ood.false_alarms", ".1%"),
    ("Flagged as unusual: OOD inputs", "ood.flagged", ".1%"),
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


def amount(value: float, digits: int = 4, separator: str = ",") -> str:
    """A number in the target's units: `digits` significant digits, or in full, as 1,250,000."""
    is_large = 10 ** (digits - 1) <= abs(value) < 1e12
    return format(value, separator + (".0f" if is_large else f".{digits}g"))


def with_baselines(runs: Runs) -> Runs:
    """The table's columns: the runs, the first one's baselines, and its other kind of group."""
    label, first = next(iter(runs.items()))
    columns = runs | {f"({name})": scores for name, scores in first.get("rivals", {}).items()}
    other = first["groups"].get("other")
    return columns | ({f"{label}, {other['tested']} groups": other} if other else {})


def groups_note(metrics: Metrics) -> str:
    """Say which groups the test rows represent, if the rows form groups."""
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


def novelty_note(runs: Runs) -> str:
    """Say what the figures owe to novelty, if any run has it."""
    if not any("flagged" in metrics["ood"] for metrics in runs.values()):
        return ""
    note = (
        "Novelty comes from the data, and not from the ELBO: it is the distance of the layers' "
        "inputs from those of the training examples, which a plain network has too."
    )
    if any(metrics["predicted_by"]["widens"] for metrics in runs.values()):
        note += (
            " A widened prediction gets less sure with it, so its uncertainties include novelty."
        )
    return note


def headline_rows(runs: Runs) -> list[tuple[str, list[tuple[str, str]]]]:
    """Each row's title, and for each run a value and its interval or standard error."""
    return [
        (title, [_cell(metrics, path, spec) for metrics in runs.values()])
        for title, path, spec in _ROWS
        if any(_lookup(metrics, path) is not None for metrics in runs.values())
    ]


def headline_table(runs: Runs) -> str:
    columns = with_baselines(runs)
    rows = [[title, *map(" ".join, cells)] for title, cells in headline_rows(columns)]
    table = tabulate(rows, ["", *columns], disable_numparse=True)
    notes = filter(
        None, [groups_note(next(iter(runs.values()))), novelty_note(runs), *guarantees(runs)]
    )
    return "\n\n".join([table, *notes])


def verdict_text(metrics: Metrics) -> str:
    lines = ("{question} {answer} {reason}".format_map(finding) for finding in metrics["verdict"])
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
        abstention = metrics.get("abstention", {})
        if abstention.get("threshold") is not None and "delta" in abstention:
            sentences.append(
                f"Abstention ({label}): with {1 - abstention['delta']:.0%} confidence, at most "
                f"{100 * abstention['target_error']:g}% of the answers that reach the "
                "confidence needed are wrong, on inputs like the "
                f"{abstention['num_val']:,} validation examples."
            )
            if abstention["val_tuned_model"]:
                sentences[-1] += (
                    " Those examples also tuned the model, so this is approximate; the test error "
                    "is an independent check."
                )
    return sentences


def _cell(metrics: Metrics, path: str, spec: str) -> tuple[str, str]:
    value, error = _lookup(metrics, path), _lookup(metrics, f"{path}_se")
    if value is None:
        return "-", ""

    def text(figure: float) -> str:
        return amount(figure) if spec == _AMOUNT else format(figure, spec)

    if interval := metrics["intervals"].get(path.removeprefix("ood.")):
        if None in interval:
            return text(value), "[too few examples]"
        return text(value), f"[{text(interval[0])}, {text(interval[1])}]"
    return text(value), f"± {text(error)}" if error else ""


def _lookup(metrics: Metrics, path: str) -> Any:
    value: Any = metrics
    for key in path.split("."):
        value = (value or {}).get(key)
    return value
