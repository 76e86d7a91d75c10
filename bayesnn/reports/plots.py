"""The report's figures. Each takes the metrics of one or more runs, by their labels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from bayesnn.reports import Runs

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_TITLES = {"accuracy": "Accuracy", "nll": "NLL", "ece": "ECE", "rmse": "RMSE"}
_TITLES |= {"entropy": "Entropy (nats)", "epistemic": "Epistemic uncertainty (nats)"}
_TITLES |= {"novelty": "Novelty"}
_COLUMNS_SHOWN = 20
_SHIFT_METRICS = ("accuracy", "nll", "ece", "entropy", "epistemic")


def reliability(runs: Runs) -> Figure:
    figure, (diagram, counts) = _panels(2)
    diagram.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for label, bins, color in _runs_with(runs, "reliability"):
        filled = np.array(bins["count"]) > 0
        x, y = (np.array(bins[key], dtype=float)[filled] for key in ("confidence", "accuracy"))
        diagram.plot(x, y, "o-", color=color, label=label, markersize=4)
        edges = np.linspace(0, 1, len(filled) + 1)
        counts.stairs(bins["count"], edges, color=color, linewidth=1.5)
    diagram.set(xlabel="Confidence", ylabel="Accuracy")
    counts.set(xlabel="Confidence", ylabel="Examples in the bin", yscale="log")
    return _with_legend(figure)


def ood(runs: Runs) -> Figure:
    scores = dict.fromkeys(score for each in runs.values() for score in each["ood"]["histograms"])
    figure, panels = _panels(len(scores))
    for axes, score in zip(panels, scores, strict=True):
        for label, result, color in _runs_with(runs, "ood"):
            if not (histogram := result["histograms"].get(score)):
                continue
            for part, name, style in (
                ("test", "test", "-"),
                ("ood", escape_label(result["dataset"]), "--"),
            ):
                shares = np.array(histogram[part]) / sum(histogram[part])
                axes.stairs(
                    shares,
                    histogram["edges"],
                    color=color,
                    linestyle=style,
                    linewidth=1.4,
                    label=f"{label}: {name}",
                )
        axes.set(xlabel=_TITLES[score], ylabel="Share of inputs", yscale="log")
        axes.set_xscale("log" if score == "novelty" else "linear")
    return _with_legend(figure)


def rotation(runs: Runs) -> Figure:
    return _curves(runs, "rotation", "level", "Rotation (degrees)", _SHIFT_METRICS)


def pixel_noise(runs: Runs) -> Figure:
    return _curves(runs, "pixel_noise", "level", "Noise std", _SHIFT_METRICS)


def by_num_samples(runs: Runs) -> Figure:
    first = next(_runs_with(runs, "by_num_samples"))[1][0]
    keys = [key for key in ("accuracy", "rmse", "nll", "ece") if key in first]
    figure = _curves(runs, "by_num_samples", "num_samples", "Draws", keys)
    for axes, key in zip(figure.axes, keys, strict=True):
        for metrics, (_, how, color) in zip(
            runs.values(), _runs_with(runs, "predicted_by"), strict=True
        ):
            if (
                metrics["by_num_samples"]
                and how["method"] == "moments"
                and metrics[key] is not None
            ):
                axes.axhline(metrics[key], color=color, linestyle="--", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    return figure


def pruning(runs: Runs) -> Figure:
    figure = _curves(runs, "pruning", "fraction", "Weights pruned", ("accuracy", "nll"))
    for axes in figure.axes:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def abstention(runs: Runs) -> Figure:
    figure, (axes,) = _panels(1)
    for label, result, color in _runs_with(runs, "abstention"):
        axes.plot(result["curve"]["coverage"], result["curve"]["risk"], color=color, label=label)
        if result.get("error") is not None:
            axes.plot(result["coverage"], result["error"], "o", color=color)
    axes.set(xlabel="Share of inputs answered", ylabel="Error rate among them")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure)


def training(runs: Runs) -> Figure:
    has_kl = any(history[-1]["kl"] for _, history, _ in _runs_with(runs, "history"))
    figure, panels = _panels(2 if has_kl else 1)
    for label, history, color in _runs_with(runs, "history"):
        epochs = [row["epoch"] for row in history]
        style: dict[str, Any] = {"color": color, "marker": "." if len(epochs) < 30 else None}
        for key, part, line in ("nll", "training", "-"), ("val_nll", "validation", "--"):
            if points := [(row["epoch"], row[key]) for row in history if row.get(key) is not None]:
                panels[0].plot(
                    *zip(*points, strict=True), linestyle=line, label=f"{label}: {part}", **style
                )
        if history[-1]["kl"]:
            panels[1].plot(epochs, [row["kl"] for row in history], **style)
    for axes, name in zip(panels, ("NLL per example", "KL (nats)"), strict=False):
        is_positive = all(np.asarray(line.get_ydata()).min() > 0 for line in axes.lines)
        axes.set(xlabel="Epoch", ylabel=name, yscale="log" if is_positive else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _with_legend(figure)


def posterior(runs: Runs) -> Figure:
    layers = next(_runs_with(runs, "posterior"))[1]["layers"]
    figure, panels = _panels(2, height=1 + 0.25 * len(layers))
    for axes, key, title in zip(
        panels, ("std", "signal_to_noise"), ("Std", "|mean| / std"), strict=True
    ):
        low, first, median, third, high = np.array([layer[key] for layer in layers], dtype=float).T
        rows = np.arange(len(layers))
        axes.hlines(rows, low, high, color=_COLORS[0], linewidth=1)
        axes.hlines(rows, first, third, color=_COLORS[0], linewidth=5)
        axes.plot(median, rows, "|", color="black", markersize=11)
        axes.set(xlabel=title, xscale="log", ylim=(len(layers) - 0.5, -0.5))
        axes.set_yticks(rows, [layer["name"] if key == "std" else "" for layer in layers])
    return figure


def columns(runs: Runs) -> Figure:
    shown = next(_runs_with(runs, "columns"))[1][:_COLUMNS_SHOWN]
    figure, (axes,) = _panels(1, height=1 + 0.25 * len(shown))
    rises, errors = np.array([(c["nll_rise"], c["se"]) for c in shown], dtype=float).T
    axes.barh(np.arange(len(shown)), rises, xerr=2 * errors, color=_COLORS[0])
    axes.set(xlabel="Rise in NLL (nats)", ylim=(len(shown) - 0.5, -0.5))
    axes.set_yticks(np.arange(len(shown)), [escape_label(c["column"][:30]) for c in shown])
    return figure


def interval_calibration(runs: Runs) -> Figure:
    figure, (axes,) = _panels(1)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for label, curve, color in _runs_with(runs, "calibration"):
        axes.plot(curve["level"], curve["observed"], ".-", color=color, label=label)
    axes.set(xlabel="Interval's level", ylabel="Share of targets inside")
    return _with_legend(figure)


def predicted_against_actual(runs: Runs) -> Figure:
    targets = list(next(_runs_with(runs, "examples"))[1])[:6]
    figure, panels = _panels(len(targets))
    for axes, name in zip(panels, targets, strict=True):
        for label, examples, color in _runs_with(runs, "examples"):
            points = examples[name]
            axes.vlines(points["actual"], points["lower"], points["upper"], color=color, alpha=0.3)
            axes.plot(points["actual"], points["mean"], ".", color=color, label=label)
        axes.axline((points["actual"][0],) * 2, slope=1, color="grey", linestyle=":")
        axes.set(xlabel=f"Actual {escape_label(name)}", ylabel="Predicted")
    return _with_legend(figure)


def gallery(images: Tensor, captions: Sequence[str]) -> Figure:
    figure = Figure(figsize=(10, 1.45), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, 10)):
        axes.set_axis_off()
        if index < len(images):
            pixels = images[index].clamp(0, 1)
            shown = pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]
            axes.imshow(shown.numpy(), cmap="gray_r", vmin=0, vmax=1)
            axes.set_title(escape_label(captions[index]), fontsize=9)
    return figure


def escape_label(text: str) -> str:
    """Escape a label: Matplotlib reads dollar signs as maths, and skips labels like _this."""
    escaped = text.replace("$", r"\$")
    return f" {escaped}" if text.startswith("_") else escaped


def _curves(runs: Runs, section: str, x_key: str, x_label: str, y_keys: Sequence[str]) -> Figure:
    figure, panels = _panels(len(y_keys))
    for axes, key in zip(panels, y_keys, strict=True):
        for label, rows, color in _runs_with(runs, section):
            axes.plot(
                [r[x_key] for r in rows], [r[key] for r in rows], ".-", color=color, label=label
            )
        axes.set(xlabel=x_label, ylabel=_TITLES[key])
    return _with_legend(figure)


def _runs_with(runs: Runs, section: str) -> Iterator[tuple[str, Any, str]]:
    """The runs that have `section`, each in the colour that it has in every figure."""
    for index, (label, metrics) in enumerate(runs.items()):
        if metrics.get(section):
            yield escape_label(label), metrics[section], _COLORS[index % len(_COLORS)]


def _panels(count: int, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    rows, columns = -(-count // 3), min(count, 3)
    size = 6.5 if count == 1 else 10, height if rows == 1 else 2.7 * rows
    figure = Figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def _with_legend(figure: Figure) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if len(labels) > 1:
        columns = 2 if figure.get_figwidth() < 10 or max(map(len, labels)) > 28 else 4
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure
