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
from matplotlib.figure import Figure
from torch import Tensor

from bayesnn.files import replacing, write_text
from bayesnn.reports import plots
from bayesnn.reports.headline import guarantees, headline_rows, with_rivals
from bayesnn.reports.plots import Runs


class Section(NamedTuple):
    key: str  # In metrics.json, and the name of the figure's file.
    title: str
    plot: Callable[[Runs], Figure]
    how_to_read: str


_SECTIONS = (
    Section(
        "reliability",
        "Calibration",
        plots.reliability,
        "On the dotted line, the model is right as often as it says; below it, it is "
        "overconfident. Trust a point only as far as its bin's count, on the right, allows.",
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
        "shows what this model relies on, not what causes the target; columns that say the same "
        "thing share the credit.",
    ),
    Section(
        "ood",
        "Unfamiliar inputs",
        plots.ood,
        "The less the dashed (unfamiliar) and solid (test) histograms overlap, the better a "
        "threshold on uncertainty tells them apart.",
    ),
    Section(
        "rotation",
        "Shift: rotation",
        plots.rotation,
        "Accuracy falls as test images turn. A model that knows this raises its entropy, and so "
        "keeps its NLL and ECE low.",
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
        "shows what the threshold gives on the test set, if the validation data could back one. It "
        "errs on the safe side, so the dot usually lies below the wanted error.",
    ),
    Section(
        "history",
        "Training",
        plots.training,
        "Validation NLL that rises while training NLL falls is overfitting. Under the ELBO, a KL "
        "that is still falling means that the stds have not settled. In regression, these curves "
        "and the ELBO are of the standardised target, unless it is a count. They come before any "
        "calibration. With the recipe for tables they are of single networks, which may grow far "
        "too sure of themselves before it corrects that; judge the run by its test scores.",
    ),
    Section(
        "posterior",
        "The posterior by layer",
        plots.posterior,
        "Lines span the 5th to 95th percentile of a tensor's weights, and bars the middle half. In "
        "a mean-field posterior, a weight with |mean| / std below 1 is mostly noise. Correlated "
        "weights may each be that wide, and still be pinned down together.",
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
        plots.samples,
        "Each draw costs a forward pass. Use as many as it takes for these curves to flatten.",
    ),
)
_GALLERIES = {
    "aleatoric": (
        "Most aleatoric inputs",
        "Each draw is unsure of these: they are ambiguous, and more data would not help.",
    ),
    "epistemic": (
        "Most epistemic inputs",
        "The draws disagree on these: more data like them would help.",
    ),
    "mistakes": (
        "Most confident mistakes",
        "Look here for wrong labels, and for the model's blind spots.",
    ),
}
_GALLERY_KEY = " Above each is its label → the prediction, and the prediction's probability."


def write_report(path: Path, figures_folder: Path, runs: Runs, test_inputs: Tensor) -> None:
    """Write the page, and each figure as a PNG. The galleries are those of the first run."""
    label, metrics = next(iter(runs.items()))
    figures = []
    with matplotlib.rc_context({"axes.formatter.min_exponent": 3}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, title, figure, how_to_read in _figures(runs, test_inputs):
            buffer = io.BytesIO()
            figure.savefig(
                buffer, format="png", dpi=130, metadata={"Software": f"bayesnn figure {name}."}
            )
            with replacing(figures_folder / f"{name}.png") as scratch:
                scratch.write_bytes(buffer.getvalue())
            png, width = base64.b64encode(buffer.getvalue()).decode(), figure.get_figwidth() * 92
            figures.append(
                {
                    "name": name,
                    "title": title,
                    "png": png,
                    "width": round(width),
                    "caption": how_to_read,
                }
            )
    source = (files("bayesnn.reports") / "report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True).from_string(source)
    write_text(
        path,
        page.render(
            label=label,
            metrics=metrics,
            runs=runs,
            columns=with_rivals(runs),
            rows=headline_rows(with_rivals(runs)),
            guarantees=guarantees(runs),
            figures=figures,
        ),
    )


def _figures(runs: Runs, test_inputs: Tensor) -> Iterator[tuple[str, str, Figure, str]]:
    label, metrics = next(iter(runs.items()))
    of_first = f" ({label})" if len(runs) > 1 else ""
    for section in _SECTIONS:
        is_single = section.key in ("posterior", "columns")
        if any(each.get(section.key) for each in ([metrics] if is_single else runs.values())):
            figure = section.plot(runs)
            figure.text(
                1, 1, plots.literal(metrics["dataset"]), ha="right", va="top", color="grey", size=7
            )
            title = section.title + of_first if is_single else section.title
            yield section.key, title, figure, section.how_to_read
    for key, entries in metrics.get("galleries", {}).items():
        if entries:
            title, how_to_read = _GALLERIES[key]
            captions = [
                f"{e['label'][:8]} → {e['prediction'][:8]}\n{e['confidence']:.0%}" for e in entries
            ]
            figure = plots.gallery(test_inputs[[entry["index"] for entry in entries]], captions)
            yield key, title + of_first, figure, how_to_read + _GALLERY_KEY
