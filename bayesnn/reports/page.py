"""The HTML report: one file, with its figures embedded."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor

from bayesnn.data.images.photos import array_photos
from bayesnn.reports import Metrics, Runs, plots
from bayesnn.reports.headline import (
    amount,
    groups_note,
    guarantees,
    headline_rows,
    novelty_note,
    with_baselines,
)

# A test image by its position, with pixels from 0 to 1, if there is one.
Picture = Callable[[int], Tensor | None]
_AVERAGED_CAPTION = (
    "Each dot averages at least five test rows with similar predictions, and should lie near the "
    "dotted line. Its bar is their average 90% interval. With --show-data, each row is plotted."
)


class Section(NamedTuple):
    key: str  # In metrics.json, and the name of the figure's file.
    title: str
    plot: Callable[[Runs], Figure]
    caption: str


_SECTIONS = (
    Section(
        "reliability",
        "Calibration",
        plots.reliability,
        "On the dotted line, the model is right as often as it says; below it, it is "
        "overconfident. A point is unreliable if its bin, on the right, has few examples.",
    ),
    Section(
        "calibration",
        "Calibration",
        plots.interval_calibration,
        "On the dotted line, intervals hold the share of targets that they claim; below it, they "
        "are too narrow. A count's interval has whole-number ends, so it covers more than its "
        "level in the table above; this curve takes that excess out.",
    ),
    Section(
        "examples",
        "Predicted against actual",
        plots.predicted_against_actual,
        "Each bar is a test row's 90% interval; about nine in ten should cross the dotted line.",
    ),
    Section(
        "columns",
        "Which columns matter",
        plots.columns,
        "The rise in test NLL when a column's cells are shuffled, with two standard errors. It "
        "shows what this model relies on, not what causes the target; columns with the same "
        "information share the credit.",
    ),
    Section(
        "ood",
        "Unfamiliar inputs",
        plots.ood,
        "The less the dashed (unfamiliar) and solid (test) histograms overlap, the better a "
        "threshold on that score tells them apart.",
    ),
    Section(
        "rotation",
        "Shift: rotation",
        plots.rotation,
        "Accuracy falls as the test images are rotated. A well-calibrated model raises its "
        "entropy, and so keeps its NLL and ECE low.",
    ),
    Section(
        "pixel_noise",
        "Shift: pixel noise",
        plots.pixel_noise,
        "Gaussian noise is added to pixels from 0 to 1. Uncertainty should rise no later than "
        "accuracy falls.",
    ),
    Section(
        "abstention",
        "Abstention",
        plots.abstention,
        "The model answers its most confident inputs first, so a lower curve is better. A dot "
        "shows what the threshold gives on the test set, if the validation data supported one. It "
        "is conservative, so the dot usually lies below the wanted error.",
    ),
    Section(
        "history",
        "Training",
        plots.training,
        "Validation NLL that rises while training NLL falls is overfitting. Under the ELBO, a KL "
        "that is still falling means that the stds have not converged. In regression, these curves "
        "and the ELBO are of the standardised target, unless it is a count. They come before any "
        "calibration. With the recipe for tables they are of single networks, which may be very "
        "overconfident until the recipe calibrates them; judge the run by its test scores.",
    ),
    Section(
        "posterior",
        "The posterior by layer",
        plots.posterior,
        "Lines span the 5th to 95th percentile of a tensor's weights, and bars the middle half. In "
        "a mean-field posterior, a weight with |mean| / std below 1 is mostly noise. Correlated "
        "weights may each be that wide, and still be well determined jointly.",
    ),
    Section(
        "pruning",
        "Pruning",
        plots.pruning,
        "Weights are zeroed from the lowest |mean| / std up, and the rest set to their means. The "
        "longer the curve stays flat, the fewer weights the model needs.",
    ),
    Section(
        "by_num_samples",
        "Number of draws",
        plots.by_num_samples,
        "Each draw costs a forward pass. Use as many as it takes for these curves to flatten. If a "
        "run predicts by moments, a dashed line shows what that one pass scores.",
    ),
)
_GALLERIES = {
    "mistakes": (
        "Most confident mistakes",
        "Look here for wrong labels, and for inputs that the model gets wrong.",
    ),
    "least_sure": ("Least sure inputs", "A person should review these first."),
    "aleatoric": (
        "Most aleatoric inputs",
        "Each draw is unsure of these: they are ambiguous, and more data would not help.",
    ),
    "epistemic": (
        "Most epistemic inputs",
        "The draws disagree on these: more data like them would help.",
    ),
}
_PICTURE_SIZE = 96, 96


def write_report(path: Path, figures_folder: Path, runs: Runs, picture: Picture | None) -> None:
    """Write the page, and each figure as a PNG.

    The verdict and the galleries are the first run's. Without `picture`, they show no images.
    """
    label, metrics = next(iter(runs.items()))
    figures, galleries = [], []
    figures_folder.mkdir(exist_ok=True)
    with matplotlib.rc_context({"axes.formatter.min_exponent": 3}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, title, figure, caption in _figures(runs):
            png, width = (
                _save_figure(figure, figures_folder, name),
                round(figure.get_figwidth() * 92),
            )
            figures.append(
                {"name": name, "title": title, "png": png, "width": width, "caption": caption}
            )
        for name, (title, caption) in _GALLERIES.items():
            if entries := metrics["galleries"].get(name):
                pixels = [picture(entry["index"]) if picture else None for entry in entries]
                shown = [e | {"png": _thumbnail(p)} for e, p in zip(entries, pixels, strict=True)]
                galleries.append(
                    {"name": name, "title": title, "caption": caption, "entries": shown}
                )
                if metrics["task"] == "classification":
                    _save_gallery(entries, pixels, figures_folder, name)
    source = (files("bayesnn.reports") / "report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    page = template.render(
        amount=amount,
        label=label,
        metrics=metrics,
        runs=runs,
        columns=with_baselines(runs),
        rows=headline_rows(with_baselines(runs)),
        groups_note=groups_note(metrics),
        novelty_note=novelty_note(runs),
        guarantees=guarantees(runs),
        figures=figures,
        galleries=galleries,
    )
    path.write_text(page, encoding="utf-8")


def _figures(runs: Runs) -> Iterator[tuple[str, str, Figure, str]]:
    label, metrics = next(iter(runs.items()))
    suffix = f" ({label})" if len(runs) > 1 else ""
    for section in _SECTIONS:
        if section.key == "ood" and not any(each["ood"]["histograms"] for each in runs.values()):
            continue  # A regression has only that of its novelty.
        shows_one_run = section.key in ("posterior", "columns")
        if any(each.get(section.key) for each in ([metrics] if shows_one_run else runs.values())):
            figure = section.plot(runs)
            figure.text(
                1,
                1,
                plots.escape_label(metrics["dataset"]),
                ha="right",
                va="top",
                color="grey",
                size=7,
            )
            title = section.title + suffix if shows_one_run else section.title
            is_averaged = section.key == "examples" and not metrics["shows_data"]
            yield section.key, title, figure, _AVERAGED_CAPTION if is_averaged else section.caption


def _save_figure(figure: Figure, folder: Path, name: str) -> str:
    """Write the figure's file, and return its content in base 64."""
    path = folder / f"{name}.png"
    figure.savefig(path, dpi=130)
    return base64.b64encode(path.read_bytes()).decode()


def _save_gallery(
    entries: list[Metrics], pixels: list[Tensor | None], folder: Path, name: str
) -> None:
    shown = [(e, image) for e, image in zip(entries, pixels, strict=True) if image is not None]
    if name != "least_sure" and shown:
        captions = [
            f"{e['label'][:8]} → {e['prediction'][:8]}\n{e['confidence']:.0%}" for e, _ in shown
        ]
        _save_figure(
            plots.gallery(torch.stack([image for _, image in shown]), captions), folder, name
        )


def _thumbnail(pixels: Tensor | None) -> str | None:
    if pixels is None:
        return None
    photo = next(array_photos(pixels[None, : 3 if len(pixels) == 3 else 1].numpy(), 1))
    photo.thumbnail(_PICTURE_SIZE)
    photo.save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()
