"""The HTML report: its sections in order, in one file with the plots embedded."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib
import torch
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from bayesnn.data.images.photos import array_photos
from bayesnn.reports import Metrics, Runs, plots, tables
from bayesnn.reports.measures import baselines_of
from bayesnn.reports.plots import Plot
from bayesnn.reports.tables import Cell, Table
from bayesnn.reports.terms import Glossary

# A test image by its position, with pixels from 0 to 1, if there is one.
Picture = Callable[[int], Tensor | None]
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
_DPI, _PANELS_IN_A_ROW = 150, 3


@dataclass
class Section:
    """It is left out if it has only its title and `intro`.

    Attributes:
        name: its anchor, and the name of its plot's file.
        notes: what the tables do not say.
        cards: a gallery's entries, if they are shown as pictures.
    """

    name: str
    title: str
    intro: str = ""
    tables: Sequence[Table] = ()
    plot: Plot = field(default_factory=Plot)
    notes: Sequence[str] = ()
    cards: Sequence[Metrics] = ()

    def __bool__(self) -> bool:
        return bool(self.tables or self.plot.caption or any(self.notes) or self.cards)


def write_report(path: Path, figures_folder: Path, runs: Runs, picture: Picture | None) -> None:
    """Write the page, and each plot as a PNG.

    The verdict and the galleries are the first run's. Without `picture`, they show no images.
    """
    label, metrics = next(iter(runs.items()))
    figures_folder.mkdir(exist_ok=True)
    with matplotlib.rc_context({"axes.formatter.min_exponent": 4}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        galleries = {name: _gallery(name, runs, picture, figures_folder) for name in _GALLERIES}
        main = list(filter(None, _for_analysts(runs, galleries)))
        last = list(filter(None, _for_specialists(runs, galleries)))
        panels = {
            section.name: _save(section.plot.figures(), figures_folder, section.name)
            for section in main + last
        }
    source = (files("bayesnn.reports") / "report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True)
    environment.filters["prose"] = _prose
    page = environment.from_string(source).render(
        label=label,
        metrics=metrics,
        runs=runs,
        notes=[
            tables.groups_note(metrics),
            tables.unused_note(metrics),
            tables.weights_note(metrics),
        ],
        main=main,
        last=last,
        panels=panels,
        explain=Glossary().explain,
        least_width=_least_width,
        uncertainty=tables.uncertainty,
    )
    path.write_text(page, encoding="utf-8")


def _for_analysts(runs: Runs, galleries: dict[str, Section]) -> list[Section]:
    metrics, of_first = next(iter(runs.values())), _of_first(runs)
    positive = tables.listed([metrics.get("positive_class", "")])
    return [
        Section(
            "scores",
            "Scores",
            _scores_intro(runs),
            tables.against_baselines(runs),
            notes=[tables.zeros_note(metrics)],
        ),
        Section("by_class", f"By class{of_first}", tables=tables.by_class(metrics)),
        Section(
            "by_threshold",
            f"Choosing a threshold{of_first}",
            f"What comes of predicting {positive} wherever its probability is above a threshold. "
            "The model's own predictions use 0.5.",
            tables.by_threshold(metrics),
            plots.thresholds(runs),
        ),
        Section("examples", "Predicted against actual", plot=plots.predicted_against_actual(runs)),
        Section("columns", f"Which columns matter{of_first}", plot=plots.columns(runs)),
        Section(
            "reliability" if metrics["task"] == "classification" else "calibration",
            "Is it as sure as it should be?",
            tables=tables.calibration(runs),
            plot=plots.reliability(runs)
            if "reliability" in metrics
            else plots.interval_calibration(runs),
        ),
        Section(
            "sets",
            f"Sets of likely classes{of_first}",
            "How often each class is in its 90% conformal set, as predict --conformal gives them. "
            "Here each example's set was sized on other test examples. Each class has its own "
            "threshold, and a rare class's is low. So a set may hold a rare class and leave out "
            "the most probable one.",
            tables.conformal_sets(metrics),
        ),
        Section(
            "check",
            "Which predictions to check",
            "Checking the least sure predictions helps if the rest have a lower error than all.",
            tables.checking(runs),
        ),
        galleries["mistakes"],
        galleries["least_sure"],
        Section(
            "ood",
            "Unfamiliar inputs",
            "Whether the model tells the test inputs from a set of unfamiliar ones. An AUROC of "
            "0.9 is good.",
            tables.unfamiliar(runs),
            plots.ood(runs),
        ),
    ]


def _for_specialists(runs: Runs, galleries: dict[str, Section]) -> list[Section]:
    metrics = next(iter(runs.values()))
    how = " ".join(metrics["predicted_by"]["notes"])
    if how and "draw" in metrics["predicted_by"]["title"]:
        how += f" This report took {metrics['num_samples']:,}, which --num-samples sets."
    return [
        Section(
            "abstention",
            "Abstention",
            "The model may decline to answer where it is not confident enough.",
            tables.abstention(runs),
            plots.abstention(runs),
            tables.guarantees(runs),
        ),
        Section("rotation", "Shift: rotation", plot=plots.rotation(runs)),
        Section("pixel_noise", "Shift: pixel noise", plot=plots.pixel_noise(runs)),
        galleries["aleatoric"],
        galleries["epistemic"],
        Section("details", "Details", how, tables.details(runs), notes=[tables.novelty_note(runs)]),
        Section("history", "Training", plot=plots.training(runs)),
        Section(
            "posterior", f"The posterior by layer{_of_first(runs)}", plot=plots.posterior(runs)
        ),
        Section("pruning", "Pruning", plot=plots.pruning(runs)),
        Section("by_num_samples", "Number of draws", plot=plots.by_num_samples(runs)),
    ]


def _of_first(runs: Runs) -> str:
    return f" ({next(iter(runs))})" if len(runs) > 1 else ""


def _scores_intro(runs: Runs) -> str:
    label, metrics = next(iter(runs.items()))
    text = (
        "The best scores are bold. Brackets hold 95% intervals for what a model would score on "
        "unlimited examples like these."
    )
    if metrics["task"] == "regression":
        text += " They can miss if there are rare, huge errors that the test set lacks."
    if "auc" in metrics:
        rarer = tables.listed([metrics["positive_class"]])
        text += f" Average precision is for {rarer}, the rarer class."
    count = len(baselines_of(metrics))
    text += f" The baseline{'s' * (count > 1)} in parentheses learnt from the same rows as {label}."
    if "rivals" in metrics and metrics["recipe"]["inputs"] == "images":
        text += " For the linear model, images are averaged down to at most 14 × 14."
    return text


def _gallery(name: str, runs: Runs, picture: Picture | None, folder: Path) -> Section:
    metrics, (title, intro) = next(iter(runs.values())), _GALLERIES[name]
    section = Section(name, title + _of_first(runs), intro)
    if not (entries := metrics["galleries"].get(name)):
        return section
    if metrics["task"] == "regression" and len(metrics["by_target"]) > 1:
        section.intro += f" They are for {tables.listed(list(metrics['by_target'])[:1])}."
    is_table = metrics["recipe"]["inputs"] == "table"
    if is_table or not metrics["shows_data"]:
        section.intro += (
            " The cells are as the model read them."
            if metrics["shows_data"]
            else " To see their contents and exact errors here, evaluate with --show-data."
            if "error" in entries[0]
            else " To see their contents here, evaluate with --show-data."
        )
        source = "Test example" if "name" not in entries[0] else "Line" if is_table else "Image"
        section.tables = [tables.examples(entries, source)]
        return section
    pixels = [picture(entry["index"]) if picture else None for entry in entries]
    section.cards = [e | {"png": _thumbnail(p)} for e, p in zip(entries, pixels, strict=True)]
    shown = [(e, image) for e, image in zip(entries, pixels, strict=True) if image is not None]
    if metrics["task"] == "classification" and name != "least_sure" and shown:
        captions = [
            f"{e['label'][:8]} → {e['prediction'][:8]}\n{e['confidence']:.0%}" for e, _ in shown
        ]
        _save([plots.gallery(torch.stack([image for _, image in shown]), captions)], folder, name)
    return section


def _prose(text: str) -> Markup:
    """Escape the text, and keep each flag on one line."""
    return Markup(re.sub(r"(?<!\S)--[a-z][a-z-]{1,20}\b", r"<code>\g<0></code>", str(escape(text))))


def _least_width(table: Table) -> int:
    """Roughly the characters that it needs across, with no word or interval broken."""
    columns = zip(map(Cell, table.header), *table.rows, strict=True)
    pieces = (
        [piece for cell in column for piece in (*re.split(r" |\b-", cell.text), cell.note)]
        for column in columns
    )
    return sum(1 + max(map(len, column)) for column in pieces)


def _save(figures: Sequence[Figure], folder: Path, name: str) -> list[str]:
    """Write the figures side by side in one file, and return each as a PNG in base 64."""
    buffers = [io.BytesIO() for _ in figures]
    for figure, buffer in zip(figures, buffers, strict=True):
        figure.savefig(buffer, format="png", dpi=_DPI)
    if images := [Image.open(buffer) for buffer in buffers]:
        width, height = (max(side) for side in zip(*(each.size for each in images), strict=True))
        across, down = min(len(images), _PANELS_IN_A_ROW), -(-len(images) // _PANELS_IN_A_ROW)
        sheet = Image.new("RGB", (across * width, down * height), "white")
        for index, image in enumerate(images):
            sheet.paste(image, (index % across * width, index // across * height))
        sheet.save(folder / f"{name}.png")
    return [base64.b64encode(buffer.getvalue()).decode() for buffer in buffers]


def _thumbnail(pixels: Tensor | None) -> str | None:
    if pixels is None:
        return None
    photo = next(array_photos(pixels[None, : 3 if len(pixels) == 3 else 1].numpy(), 1))
    photo.thumbnail(_PICTURE_SIZE)
    photo.save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()
