"""The report's tables, and the notes that go with them, for the page and the terminal."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bayesnn.reports import Metrics, Runs
from bayesnn.reports.measures import (
    MEASURES,
    OOD_SCORES,
    amount,
    baselines_of,
    brackets,
    figure,
    for_target,
    targets_of,
    value,
)

_THRESHOLDS_SHOWN = 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9
_NAMES_SHOWN = 40
_UNUSED = {
    "unusable": "The model does not read {}. Training leaves out a column that is constant or "
    "empty, or that only names its row or group.",
    "dropped": "You left out {}.",
    "weights": "Training weighted the rows by {}.",
}


class Cell(NamedTuple):
    text: str
    note: str = ""  # Its interval or its standard error.
    is_best: bool = False


class Table(NamedTuple):
    """A row's first cell is its title. `header[0]` says what those are, and is never a user's."""

    header: list[str]
    rows: list[list[Cell]]
    target: str = ""


def against_baselines(runs: Runs) -> list[Table]:
    if _first(runs)["task"] == "classification":
        return _by_model(runs, ["accuracy", "auc", "average_precision", "nll", "nll_lead"])
    return _by_model(runs, ["rmse", "crps", "crps_lead", *_paths("total.")])


def calibration(runs: Runs) -> list[Table]:
    kinds = "coverage", "split_coverage", "width"
    coverages = [f"{kind}.{level}" for level in (90, 50, 95) for kind in kinds]
    return _by_model(
        runs, ["mistakes", "expected_mistakes", "ece", *coverages], has_baselines=False
    )


def checking(runs: Runs) -> list[Table]:
    other_rule = "check.std" if _first(runs)["task"] == "classification" else "check.threshold"
    paths = [path for path in _paths("check.") if path != other_rule]
    return _table(runs, paths, *targets_of(_first(runs))[:1])


def unfamiliar(runs: Runs) -> list[Table]:
    aurocs = [f"ood.auroc_{score}" for score in OOD_SCORES]
    return _table(runs, ["ood.dataset", *aurocs, "ood.flagged", "ood.false_alarms"])


def abstention(runs: Runs) -> list[Table]:
    return _table(runs, _paths("abstention."))


def details(runs: Runs) -> list[Table]:
    about = "dataset", "num_test", "groups.num_test", "method", "predicted_by.title"
    more = *_paths("ood.aupr"), *_paths("ood.fpr95"), *_paths("evidence."), "train_seconds"
    classifies = _first(runs)["task"] == "classification"
    scores = ["brier", "ece"] if classifies else ["nll", "coverage.90", "width.90"]
    return _by_model(runs, scores) + _table(runs, [*about, *more])


def by_class(metrics: Metrics) -> list[Table]:
    rows = [(row["class"], row) for row in metrics.get("by_class", [])]
    return _listing("Class", rows, ["count", "hits", "recall", "precision"])


def conformal_sets(metrics: Metrics) -> list[Table]:
    rows = [(row["class"], row) for row in metrics.get("by_class", []) if "set_size" in row]
    return _listing("Class", rows, ["count", "set_coverage", "set_size"])


def by_threshold(metrics: Metrics) -> list[Table]:
    rows = [row for row in metrics.get("by_threshold", []) if row["threshold"] in _THRESHOLDS_SHOWN]
    # Of thresholds that predict the same rows one is enough, but 0.5 is what `predict` does.
    distinct = {row["predicted"]: row for row in sorted(rows, key=lambda r: r["threshold"] == 0.5)}
    shown = [(f"{row['threshold']:g}", row) for row in rows if row in distinct.values()]
    return _listing("Above", shown, ["predicted", "hits", "recall", "precision"])


def examples(entries: list[Metrics], source: str) -> Table:
    """A gallery's entries. `source` says what their names are."""

    def cells(entry: Metrics) -> dict[str, str]:
        shown = {source: entry.get("name", str(entry["index"] + 1))}
        for title, key in ("Actual", "label"), ("Predicted", "prediction"):
            if key in entry:  # Only a number has a std; a class's name stays as it is.
                shown[title] = f"{float(entry[key]):,.12g}" if "std" in entry else entry[key]
        if "error" in entry:
            shown["Error"] = entry["error"]
        return shown | uncertainty(entry)

    header = [*cells(entries[0]), *entries[0].get("cells", {})]
    rows = [[*cells(entry).values(), *entry.get("cells", {}).values()] for entry in entries]
    return Table(header, [list(map(Cell, row)) for row in rows])


def uncertainty(entry: Metrics) -> dict[str, str]:
    """A gallery entry's confidence or std, by its title."""
    if "confidence" in entry:
        return {"Confidence": f"{entry['confidence']:.1%}"}
    return {"Std": "infinite" if entry["std"] is None else amount(entry["std"])}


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
    more = f" The column for {other['tested']} groups is of other test rows." if other else ""
    return f"{groups['note']} {tested[groups['tested']]}{more}"


def unused_note(metrics: Metrics) -> str:
    unused = metrics.get("unused_columns", {})
    return " ".join(
        sentence.format(listed(names))
        for reason, sentence in _UNUSED.items()
        if (names := [name for name in unused if unused[name] == reason])
    )


def weights_note(metrics: Metrics) -> str:
    if not metrics["drawn_from"]:
        return ""
    return (
        "The figures are for the weighted population: each test row was kept with a chance in "
        f"proportion to its weight, which left {metrics['num_test']:,} of "
        f"{metrics['drawn_from']:,}. The baselines learnt with the same weights."
    )


def zeros_note(metrics: Metrics) -> str:
    shares = [
        f"{listed([name])} is zero in {scores['zero_share']:.1%} of the test rows, and the model "
        f"expects {scores['predicted_zero_share']:.1%}."
        for name in targets_of(metrics)
        if (scores := metrics["by_target"][name]).get("zero_share")
    ]
    why = (
        "A prediction is a mean, so it can lie above its own 90% interval: if zero is at least 95% "
        "likely, that interval is 0 to 0, but the rare amounts still lift the mean."
    )
    return " ".join([*shares, why]) if shares else ""


def novelty_note(runs: Runs) -> str:
    """Say what the figures owe to novelty, if any run has it."""
    if not any("flagged" in metrics["ood"] for metrics in runs.values()):
        return ""
    note = "Novelty comes from the data, and not from the ELBO, so a plain network has it too."
    if any(metrics["predicted_by"]["widens"] for metrics in runs.values()):
        note += " A widened prediction's uncertainties include novelty."
    return note


def guarantees(runs: Runs) -> list[str]:
    """What each run's abstention threshold promises, if it has one."""
    sentences = []
    for label, metrics in runs.items():
        terms = metrics.get("abstention", {})
        if terms.get("threshold") is not None and "delta" in terms:
            sentences.append(
                f"Abstention ({label}): with {1 - terms['delta']:.0%} confidence, at most "
                f"{100 * terms['target_error']:g}% of the answers that reach the confidence needed "
                f"are wrong, on inputs like the {terms['num_val']:,} validation examples. To apply "
                "it, take the unrounded abstention.threshold from metrics.json."
            )
            if terms["val_tuned_model"]:
                sentences[-1] += (
                    " The validation examples also tuned the model, so this is approximate; the "
                    "test error is an independent check."
                )
    return sentences


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(f"“{name}”" for name in names[:_NAMES_SHOWN]) + more


def _first(runs: Runs) -> Metrics:
    return next(iter(runs.values()))


def _paths(prefix: str) -> list[str]:
    return [path for path in MEASURES if path.startswith(prefix)]


def _by_model(runs: Runs, paths: list[str], has_baselines: bool = True) -> list[Table]:
    """For each target, a table of the runs, the first one's baselines and its other groups."""
    label, first = next(iter(runs.items()))
    baselines = baselines_of(first) if has_baselines else {}
    ranked = runs | {f"({name})": scores for name, scores in baselines.items()}
    other = first["groups"].get("other")
    models = ranked | ({f"{label}, {other['tested']} groups": other} if other else {})
    targets: Sequence[str | None] = targets_of(first) or [None]
    return [
        table
        for target in targets
        for table in _table(for_target(models, target), paths, target or "", ranked)
    ]


def _table(
    models: Runs, paths: list[str], target: str = "", ranked: Iterable[str] = ()
) -> list[Table]:
    """A column for each model and a row for each figure, without those that would be empty."""
    paths = [p for p in paths if any(value(scores, p) is not None for scores in models.values())]
    models = {k: s for k, s in models.items() if any(value(s, p) is not None for p in paths)}
    rows = []
    for path in paths:
        best = _best([models[name] for name in ranked if name in models], path)
        cells = [_cell(scores, path) for scores in models.values()]
        cells = [
            cell._replace(is_best=cell.text == best and name in ranked)
            for name, cell in zip(models, cells, strict=True)
        ]
        rows.append([Cell(MEASURES[path].title), *cells])
    return [Table(["", *models], rows, target)] if rows else []


def _best(models: list[Metrics], path: str) -> str | None:
    sign, models = MEASURES[path].sign, [each for each in models if value(each, path) is not None]
    if not sign or len(models) < 2:
        return None
    return figure(max(models, key=lambda scores: sign * value(scores, path)), path)


def _listing(title: str, entries: list[tuple[str, Metrics]], keys: list[str]) -> list[Table]:
    rows = [[Cell(name), *(Cell(figure(entry, key)) for key in keys)] for name, entry in entries]
    return [Table([title, *(MEASURES[key].title for key in keys)], rows)] if rows else []


def _cell(scores: Metrics, path: str) -> Cell:
    if value(scores, path) is None:
        return Cell("-")
    if path.endswith("_lead"):
        return Cell("", brackets(scores, path))
    if error := value(scores, f"{path}_se"):
        return Cell(figure(scores, path), f"(standard error {amount(error, 2)})")
    return Cell(figure(scores, path), brackets(scores, path))
