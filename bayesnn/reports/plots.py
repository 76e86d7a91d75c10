"""The report's plots. Each takes the metrics of one or more runs, by their labels.

Every panel is a figure of its own, no wider than a phone, so that the page can stack them. A
caption is written with its plot, and names only what was drawn.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from scipy.stats import false_discovery_control, norm
from torch import Tensor

from bayesnn.evaluation.intervals import TAIL
from bayesnn.reports import Metrics, Runs
from bayesnn.reports.measures import targets_of
from bayesnn.reports.tables import listed

_WIDTH = 4.0  # In inches. On a phone, 10-point text is then about 12 pixels high.
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_TITLES = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "rmse": "RMSE"}
_TITLES |= {"entropy": "Entropy (nats)", "epistemic": "Epistemic uncertainty (nats)"}
_TITLES |= {"novelty": "Novelty"}
_COLUMNS_SHOWN = 20
_SHIFT_METRICS = ("accuracy", "nll", "ece", "entropy", "epistemic")


class Plot(NamedTuple):
    """With no panels, the runs have nothing to plot."""

    panels: Sequence[Axes] = ()
    caption: str = ""

    def labels(self) -> list[str]:
        return [text for axes in self.panels for text in (axes.get_xlabel(), axes.get_ylabel())]

    def figures(self) -> list[Figure]:
        return [cast(Figure, axes.figure) for axes in self.panels]


def thresholds(runs: Runs) -> Plot:
    if not (rows := next(iter(runs.values())).get("by_threshold")):
        return Plot()
    axes = _panel(xlabel="Threshold on the probability", xlim=(0, 1), ylim=(-0.02, 1.02))
    for key, color in zip(("recall", "precision"), _COLORS, strict=False):
        x, y = np.array([(row["threshold"], row[key]) for row in rows], dtype=float).T
        axes.plot(x, y, ".-", color=color, label=key.capitalize())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legends([axes], "A lower threshold finds more, and raises more false alarms.")


def predicted_against_actual(runs: Runs) -> Plot:
    first, panels = next(iter(runs.values())), []
    for name in targets_of(first) if first.get("examples") else []:
        panels.append(axes := _panel(xlabel=f"Predicted {_label(name)}", ylabel="Actual"))
        for label, examples, color in _runs_with(runs, "examples"):
            if points := examples.get(name):
                x = points["mean"]
                axes.vlines(x, points["lower"], points["upper"], color=color, alpha=0.3)
                axes.plot(x, points["actual"], ".", color=color, label=label)
        start = first["examples"][name]["mean"][0]
        axes.axline((start, start), slope=1, color="grey", linestyle=":")
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            if high - low > max(1e4, abs(high) / 100):  # In full, such numbers would overlap.
                axis.set_major_formatter(EngFormatter(sep=""))
    caption = (
        "Each dot averages at least five test rows with similar predictions. The dots should "
        "scatter around the dotted line. A bar is those rows' average 90% interval."
    )
    if first["shows_data"]:
        caption = "Each dot is a test row. Most should lie on their bar, which is a 90% interval."
        caption += " The other runs' dots are averages." if len(runs) > 1 else ""
    return _with_legends(panels, caption)


def columns(runs: Runs) -> Plot:
    """Rank only the columns whose effect differs from zero, allowing for how many were tried."""
    if not (entries := next(iter(runs.values())).get("columns")):
        return Plot()
    rises, errors = np.array([(c["nll_rise"], c["se"]) for c in entries], dtype=float).T
    p_values = np.nan_to_num(norm.sf(rises / errors.clip(min=1e-12)), nan=1)
    is_clear = false_discovery_control(p_values) < TAIL
    if not is_clear.any():
        caption = "Shuffling a column's cells made no clear difference to the test NLL, whichever "
        return Plot([], caption + "column it was. So they are not ranked.")
    shown = np.flatnonzero(is_clear)[:_COLUMNS_SHOWN]
    names = [entries[i]["column"] for i in shown]
    axes = _listing(names, xlabel="Rise in NLL")
    reach = norm.isf(TAIL) * errors[shown]
    axes.barh(range(len(shown)), rises[shown], xerr=reach, color=_COLORS[0])
    axes.xaxis.set_major_locator(MaxNLocator(3))
    caption = (
        f"The model relies on {listed(names)}{', in that order' if names[1:] else ''}. A bar is "
        "how much the test NLL rises when that column's cells are shuffled, with a 95% interval. "
        "This does not show what causes the target, and columns with the same information share "
        "the credit."
    )
    if is_clear.sum() > len(shown):
        caption += (
            f" Of {is_clear.sum()} columns with a clear rise, the first {len(shown)} are shown."
        )
    if others := sorted(c["column"] for c, ok in zip(entries, is_clear, strict=True) if not ok):
        caption += f" These show no clear rise, and are not ranked: {listed(others)}."
    return Plot([axes], caption)


def reliability(runs: Runs) -> Plot:
    if not any(_runs_with(runs, "reliability")):
        return Plot()
    diagram = _panel(xlabel="Confidence", ylabel="Accuracy")
    counts = _panel(xlabel="Confidence", ylabel="Test examples", yscale="symlog")
    diagram.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for label, bins, color in _runs_with(runs, "reliability"):
        filled = np.array(bins["count"]) > 0
        x, y = (np.array(bins[key], dtype=float)[filled] for key in ("confidence", "accuracy"))
        diagram.plot(x, y, "o-", color=color, label=label, markersize=4)
        edges = np.linspace(0, 1, len(filled) + 1)
        counts.stairs(bins["count"], edges, color=color, linewidth=1.5, label=label)
    counts.yaxis.set_major_formatter("{x:,.0f}")
    for axis in diagram.xaxis, diagram.yaxis, counts.xaxis:
        axis.set_major_formatter(PercentFormatter(1))
    return _with_legends(
        [diagram, counts],
        "On the dotted line, the model is right as often as it says; below it, it is "
        "overconfident. A point is unreliable if the second plot shows few examples for it.",
    )


def interval_calibration(runs: Runs) -> Plot:
    first, panels = next(iter(runs.values())), []
    for name in targets_of(first):
        panels.append(axes := _panel(xlabel=f"Level of the interval for\n{_label(name)}"))
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
        axes.set_ylabel("Split coverage" if "split_coverage" in first else "Coverage")
        for label, curve, color in _runs_with(runs, "calibration"):
            if observed := curve["by_target"].get(name):
                axes.plot(curve["level"], observed, ".-", color=color, label=label)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(PercentFormatter(1))
    return _with_legends(
        panels,
        "On the dotted line, intervals hold the share of actual values that they claim. Below it "
        "they are too narrow, and above it too wide.",
    )


def ood(runs: Runs) -> Plot:
    panels: dict[str, Axes] = {}
    for label, result, color in _runs_with(runs, "ood"):
        for score, histogram in result["histograms"].items():
            if score not in panels:
                panels[score] = _panel(
                    xlabel=_TITLES[score], ylabel="Share of inputs", yscale="log"
                )
                panels[score].set_xscale("log" if score == "novelty" else "linear")
            for part, name, line in ("test", "test", "-"), ("ood", _label(result["dataset"]), "--"):
                panels[score].stairs(
                    np.array(histogram[part]) / sum(histogram[part]),
                    histogram["edges"],
                    color=color,
                    linestyle=line,
                    linewidth=1.4,
                    label=f"{label}: {name}" if len(runs) > 1 else name,
                )
    return _with_legends(
        list(panels.values()),
        "The less the dashed (unfamiliar) and solid (test) histograms overlap, the better a "
        "threshold on that score tells them apart.",
    )


def abstention(runs: Runs) -> Plot:
    if not any(_runs_with(runs, "abstention")):
        return Plot()
    axes = _panel(xlabel="Share of inputs answered", ylabel="Error rate among them")
    dots = ""
    for label, result, color in _runs_with(runs, "abstention"):
        axes.plot(result["curve"]["coverage"], result["curve"]["risk"], color=color, label=label)
        if result.get("error") is not None:
            axes.plot(result["coverage"], result["error"], "o", color=color)
            dots = " A dot shows what the confidence needed gives on the test set."
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    caption = "The model answers its most confident inputs first, so a lower risk curve is better."
    return _with_legends([axes], caption + dots)


def rotation(runs: Runs) -> Plot:
    return _with_legends(
        _curves(runs, "rotation", "level", "Rotation (degrees)", _SHIFT_METRICS),
        "The test images are rotated. If that lowers its accuracy, a well-calibrated model raises "
        "its entropy, and so keeps its NLL and ECE low.",
    )


def pixel_noise(runs: Runs) -> Plot:
    return _with_legends(
        _curves(runs, "pixel_noise", "level", "Noise std", _SHIFT_METRICS),
        "Gaussian noise is added to pixels from 0 to 1. Uncertainty should rise no later than "
        "accuracy falls.",
    )


def training(runs: Runs) -> Plot:
    panels: dict[str, Axes] = {}
    curves = ("nll", "NLL", "training", "-"), ("val_nll", "NLL", "validation", "--")
    drawn = set()
    for label, history, color in _runs_with(runs, "history"):
        style: dict[str, Any] = {"color": color, "marker": "." if len(history) < 30 else None}
        for key, title, part, line in *curves, ("kl", "KL (nats)", "training", "-"):
            if points := [(row["epoch"], row[key]) for row in history if row.get(key)]:
                if title not in panels:
                    panels[title] = _panel(xlabel="Epoch", ylabel=title)
                name = f"{label}: {part}" if len(runs) > 1 else part
                panels[title].plot(*zip(*points, strict=True), linestyle=line, label=name, **style)
                drawn.add(key)
    for axes in panels.values():
        values = np.concatenate([line.get_ydata() for line in axes.lines])
        axes.set_yscale("log" if 0 < 10 * values.min() < values.max() else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    sentences = {
        "nll": "The curves come before any calibration, so judge a run by its test scores.",
        "val_nll": "A validation NLL that rises while the training NLL falls is overfitting.",
        "kl": "A KL that is still falling means that the weights' stds have not converged.",
    }
    caption = " ".join(sentence for key, sentence in sentences.items() if key in drawn)
    if targets_of(next(iter(runs.values()))):
        caption += (
            " This NLL is on the scale that the networks learn, which may not be the target's."
        )
    return _with_legends(list(panels.values()), caption)


def posterior(runs: Runs) -> Plot:
    if not (layers := next(iter(runs.values())).get("posterior", {}).get("layers")):
        return Plot()
    panels, rows = [], np.arange(len(layers))
    for key, title in ("std", "Std"), ("signal_to_noise", "|mean| / std"):
        panels.append(axes := _listing([layer["name"] for layer in layers], xlabel=title))
        low, first, median, third, high = np.array([layer[key] for layer in layers], dtype=float).T
        axes.hlines(rows, low, high, color=_COLORS[0], linewidth=1)
        axes.hlines(rows, first, third, color=_COLORS[0], linewidth=5)
        axes.plot(median, rows, "|", color="black", markersize=11)
        if high.max() > 10 * low.min():
            _set_log_x(axes)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(3))
    return Plot(
        panels,
        "Lines span the 5th to 95th percentile of a tensor's weights, and bars the middle half. A "
        "weight with |mean| / std below 1 is mostly noise, unless it is correlated with others.",
    )


def pruning(runs: Runs) -> Plot:
    panels = _curves(runs, "pruning", "fraction", "Weights pruned", ("accuracy", "nll"))
    for axes in panels:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _with_legends(
        panels,
        "Weights are zeroed from the lowest |mean| / std up, and the rest set to their means. The "
        "longer the curve stays flat, the fewer weights the model needs.",
    )


def by_num_samples(runs: Runs) -> Plot:
    keys = ("rmse", "nll") if targets_of(next(iter(runs.values()))) else ("accuracy", "nll", "ece")
    panels, dashes = _curves(runs, "by_num_samples", "num_samples", "Draws", keys), ""
    for axes, key in zip(panels, keys, strict=False):
        for metrics, color in _colored(runs):
            is_by_moments = metrics["predicted_by"]["method"] == "moments"
            if metrics["by_num_samples"] and is_by_moments and metrics[key] is not None:
                axes.axhline(metrics[key], color=color, linestyle="--", linewidth=1)
                dashes = " A dashed line shows what one pass by moments scores."
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    caption = "Each draw costs a forward pass. Use as many as it takes for these curves to flatten."
    return _with_legends(panels, caption + dashes)


def gallery(images: Tensor, captions: Sequence[str]) -> Figure:
    figure = Figure(figsize=(10, 1.45), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, 10)):
        axes.set_axis_off()
        if index < len(images):
            pixels = images[index].clamp(0, 1)
            shown = pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]
            axes.imshow(shown.numpy(), cmap="gray_r", vmin=0, vmax=1)
            axes.set_title(_escaped(captions[index]), fontsize=9)
    return figure


def _escaped(text: str) -> str:
    """Matplotlib reads dollar signs as maths, and skips labels like _this."""
    escaped = text.replace("$", r"\$")
    return f" {escaped}" if text.startswith("_") else escaped


def _label(text: str, width: int = 24) -> str:
    """A user's name for something, cut in the middle to fit a panel."""
    is_long = len(text) > width
    return _escaped(f"{text[: width // 2 - 1]}…{text[-width // 2 :]}" if is_long else text)


def _curves(
    runs: Runs, section: str, x_key: str, x_label: str, y_keys: Sequence[str]
) -> list[Axes]:
    panels = []
    for key in y_keys if any(_runs_with(runs, section)) else ():
        panels.append(axes := _panel(xlabel=x_label, ylabel=_TITLES[key]))
        for label, rows, color in _runs_with(runs, section):
            x, y = np.array([(row[x_key], row[key]) for row in rows], dtype=float).T
            axes.plot(x, y, ".-", color=color, label=label)
    return panels


def _colored(runs: Runs) -> Iterator[tuple[Metrics, str]]:
    """Each run has the same colour in every plot."""
    return ((metrics, _COLORS[i % len(_COLORS)]) for i, metrics in enumerate(runs.values()))


def _runs_with(runs: Runs, section: str) -> Iterator[tuple[str, Any, str]]:
    for label, (metrics, color) in zip(runs, _colored(runs), strict=True):
        if metrics.get(section):
            yield _label(label), metrics[section], color


def _panel(height: float = 2.9, **settings: Any) -> Axes:
    axes = Figure(figsize=(_WIDTH, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set(**settings)
    return axes


def _set_log_x(axes: Axes) -> None:
    """Over a decade or two, matplotlib would label so many ticks that they overlap."""
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(NullFormatter())
    low, high = axes.get_xlim()
    if high < 100 * low:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")


def _listing(names: list[str], **settings: Any) -> Axes:
    """A panel with a row for each name, from the top down."""
    axes = _panel(0.8 + 0.25 * len(names), ylim=(len(names) - 0.5, -0.5), **settings)
    axes.set_yticks(range(len(names)), [_label(name) for name in names])
    return axes


def _with_legends(panels: list[Axes], caption: str) -> Plot:
    plot = Plot(panels, caption if panels else "")
    for axes, figure in zip(panels, plot.figures(), strict=True):
        handles, labels = axes.get_legend_handles_labels()
        if len(labels) > 1:
            count = 2 if max(map(len, labels)) <= 16 else 1
            figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // count))
            figure.legend(handles, labels, loc="outside lower center", ncols=count, frameon=False)
    return plot
