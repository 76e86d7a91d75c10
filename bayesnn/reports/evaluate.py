"""`bayesnn evaluate`."""

import contextlib
import csv
import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

import bayesnn
from bayesnn.data import mnist
from bayesnn.data.images import pixels as images
from bayesnn.data.images.photos import features_of_array
from bayesnn.data.inputs import read_inputs
from bayesnn.data.splits import Splits
from bayesnn.environment import make_current, pick_device, seeded
from bayesnn.errors import InputError
from bayesnn.files import checksum, damaged, json_text, write_json
from bayesnn.groups.finding import MANY_GROUPS
from bayesnn.groups.ids import effective_size
from bayesnn.limits import MAX_VALUES, require_within
from bayesnn.pipeline.config import EvaluateOptions
from bayesnn.pipeline.held_out import pools_validation
from bayesnn.pipeline.run import Run
from bayesnn.reports import Metrics
from bayesnn.reports.assessment import Assessment
from bayesnn.reports.page import Picture, write_report
from bayesnn.reports.terminal import summary
from bayesnn.reports.verdict import verdict
from bayesnn.runs import folders
from bayesnn.runs.folders import FIGURES_FOLDER, METRICS_FILE, REPORT_FILE
from bayesnn.runs.rows import read_splits
from bayesnn.runs.storage import fingerprint, open_run, read_header
from bayesnn.training.checkpoint import HISTORY_FILE

log = logging.getLogger(__name__)

_NUM_NOISE_INPUTS, _MAX_NOISE_VALUES = 2000, 2**26
_NOISE_PHOTOS = 200, 32, 32, 3
_METRICS_FORMAT = 9  # Raise it when a figure's method changes, so that saved ones are not reused.


def evaluate(
    folder: Path, options: EvaluateOptions, compare: Sequence[Path] = (), *, overwrite: bool = False
) -> str:
    """Write the run's metrics and report, and return a summary for the terminal."""
    paths = list({path.resolve(): path for path in (folder, *compare)}.items())
    with contextlib.ExitStack() as locks:
        for _, path in paths:
            folders.recover(path)
            read_header(path)  # Only a run gets a lock file.
            if os.access(path, os.W_OK):  # A read-only run can still be compared.
                locks.enter_context(folders.locked(path))
                folders.require_replaceable(path, [METRICS_FILE], overwrite)
        folders.require_replaceable(folder, [REPORT_FILE], overwrite)
        results, picture = _measure(paths, options, overwrite)
        with folders.updating(folder, overwrite=overwrite, stale=[FIGURES_FOLDER]) as scratch:
            write_report(scratch / REPORT_FILE, scratch / FIGURES_FOLDER, results, picture)
    return summary(results)


def _measure(
    paths: list[tuple[Path, Path]], options: EvaluateOptions, overwrite: bool
) -> tuple[dict[str, Metrics], Picture | None]:
    """The runs' metrics, and the test images. `paths` pairs resolved and given paths."""
    device, folder = make_current(pick_device(options.device)), paths[0][1]
    runs = [open_run(path, trust_code=options.trust_code) for _, path in paths]
    max(runs, key=lambda run: (run.method.is_bayesian, run.method.is_stochastic)).warn_of_unread(
        options
    )
    names = [full.name for full, _ in paths]
    labels = names if len(set(names)) == len(names) else [str(path) for _, path in paths]
    results: dict[str, Metrics] = {}
    first, oods = None, {}
    for label, (_, path), run in zip(labels, paths, runs, strict=True):
        data_dir = options.data_dir or _existing_folder(run.config.data_dir)
        config = run.config.model_copy(update={"data_dir": data_dir})
        splits = read_splits(path, config, run.info, options.data, options.backbone)
        first = first or splits
        if not _share_test_set(splits, first):
            raise InputError(
                f"{path} and {folder} have different test sets; compare runs with the same data, "
                "split_seed and fractions"
            )
        if not torch.allclose(splits.importance("test"), first.importance("test")):
            raise InputError(
                f"{path} and {folder} weight their rows differently, so their scores are for "
                "different populations; compare runs with the same sample_weight"
            )
        values = len(splits.test[1]) * run.values_per_row(options.num_samples)
        if run.schema.task == "regression":
            require_within("draws × test targets", values, MAX_VALUES, "lower --num-samples")
        run.predictor.to(device)
        if (form := (str(run.schema.backbone), *run.schema.input_shape)) not in oods:
            with seeded(options.seed):
                oods[form] = _unfamiliar_inputs(run, options, data_dir)
        assessments = [
            Assessment(model.for_new_groups(), part, oods[form], options)
            for model, part in run.with_splits(splits)
        ]
        results[label] = _metrics(path, label, run, assessments, device)
        if os.access(path, os.W_OK):
            with folders.updating(path, overwrite=overwrite) as scratch:
                metrics = results[label]
                write_json(scratch / METRICS_FILE, metrics | {"checksum": checksum(metrics)})
        options = options.model_copy(update={"show_data": False})  # Only the first run's is shown.
    assert first is not None
    if not results[labels[0]]["shows_data"]:
        return results, None
    return results, first.test[0].__getitem__ if first.schema.kind == "images" else first.picture


def _share_test_set(one: Splits, other: Splits) -> bool:
    """Backbones give different features for the same images, so their names must agree instead."""
    if one.schema.backbone is None and other.schema.backbone is None:
        return checksum(None, *one.test) == checksum(None, *other.test)
    # A run may have recorded no names.
    names = zip(one.test_names, other.test_names, strict=False)
    return (
        one.name == other.name
        and all(a == b for a, b in names)
        and torch.equal(one.test[1], other.test[1])
    )


def _metrics(
    folder: Path, label: str, run: Run, assessments: list[Assessment], device: torch.device
) -> Metrics:
    """Measure a run, unless its metrics.json came from the same weights, data and options.

    `assessments` are of new groups and, if the run has a fit for those, of known ones.
    """
    kinds = dict(zip(("new", "known"), assessments, strict=False))
    # With so few groups the test set has under five, too few to judge new groups by.
    has_few = assessments[0].splits.holdout.groups.max() + 1 < MANY_GROUPS
    assessment = kinds.pop(kind := "known" if has_few and "known" in kinds else "new")
    options, path = assessment.options, folder / METRICS_FILE
    weights = run.predictor.state_dict().values()
    settings = options.model_dump(include={"num_samples", "seed", "target_error", "show_data"})
    settings["method"] = assessment.method
    splits, (ood_name, ood_inputs), history = assessment.splits, assessment.ood, _history(folder)
    described = [fingerprint(run.info), ood_name, history]
    measured = checksum(described, *weights, *splits.val, *splits.test, ood_inputs)
    settings |= {"format": _METRICS_FORMAT, "version": bayesnn.__version__, "fingerprint": measured}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        saved = json.loads(path.read_bytes())
        if saved.pop("checksum") == checksum(saved) and saved["settings"] == settings:
            return saved

    metrics: Metrics = {
        "dataset": run.info.dataset,
        "task": run.schema.task,
        "method": _method(assessment.run),
        "predicted_by": assessment.how_it_predicts(),
        "num_test": len(assessment.y),
        "drawn_from": None if splits.weights is None else assessment.num_held_out,
        "groups": {
            "note": run.info.grouping.note,
            "tested": "later" if run.info.grouping.is_by_time else kind,
            "num_test": len(assessment.independent_rows),
            "effective_size": effective_size(assessment.groups),
        },
        "num_samples": options.num_samples,
        "train_seconds": run.info.train_seconds,
        "recipe": {
            "inputs": run.schema.kind,
            "is_plain": not run.method.is_stochastic,
            "is_calibrated": run.config.calibrate,
            "pools_validation": pools_validation(run.spec, splits),
            "has_counts": run.spec.output.has_counts,
        },
        "warnings": [],
        "intervals": {},
    }
    if run.info.dataset == mnist.SAMPLE:
        metrics["warnings"].append(f"These figures are for {mnist.SAMPLE}, a tenth of MNIST.")
    if run.info.command == "train" and (fault := run.why_unconverged(history)):
        metrics["warnings"].append(f"{fault[0].upper()}{fault[1:]}.")
    with tqdm(list(assessment.steps()), desc=label, unit="step", leave=False) as steps:
        for name, step in steps:
            steps.set_postfix_str(name)
            with seeded(options.seed, device):
                section = step()
            metrics["warnings"] += section.pop("warnings", [])
            metrics["intervals"] |= section.pop("intervals", {})
            metrics |= section
    for kind, other in kinds.items():
        with seeded(options.seed, device):
            metrics["groups"]["other"] = {"tested": kind} | other.headline()
    metrics = json.loads(json_text(metrics | {"history": history, "settings": settings}))
    metrics["verdict"] = verdict(metrics)
    return metrics


def _unfamiliar_inputs(
    run: Run, options: EvaluateOptions, data_dir: str | None
) -> tuple[str, Tensor]:
    schema, name, extractor = run.schema, options.ood, run.extractor(options.backbone)
    if name is None and run.config.data in mnist.NAMES:
        other = "fashion-mnist" if run.config.data in ("mnist", mnist.SAMPLE) else "mnist"
        is_sample = run.config.data == mnist.SAMPLE
        name = f"{other}-sample" if is_sample else mnist.full_or_sample(other, ("test",), data_dir)
    if name in (None, "noise") and extractor:
        return "noise", features_of_array(extractor, torch.rand(_NOISE_PHOTOS).numpy(), 1)
    if name in (None, "noise"):
        count = min(_NUM_NOISE_INPUTS, _MAX_NOISE_VALUES // math.prod(schema.input_shape))
        shape = max(count, 1), *schema.input_shape
        # Table columns are standardised, so this noise is three times as wide as the data.
        return "noise", torch.rand(shape) if schema.kind == "images" else 3 * torch.randn(shape)
    assert name is not None
    if name in (*mnist.NAMES, mnist.FASHION_SAMPLE) and schema.kind != "table":
        pixels = mnist.load_images(name, "test", data_dir)[0]
        if extractor:
            return name, features_of_array(extractor, pixels.numpy(), 1, progress=True)
        most = MAX_VALUES // math.prod(schema.input_shape)
        return name, images.conform(pixels[:most], schema.input_shape)
    chunks, values = [], 0
    for x, _ in read_inputs(Path(name), schema, None, extractor) if os.path.exists(name) else []:
        chunks.append(x)
        values += x.numel()
        require_within(f"the values in --ood {name}", values, MAX_VALUES, "use a part of it")
    if not chunks:
        raise InputError(
            f"--ood {name} is neither noise, a data set that fits the run, nor a path with inputs"
        )
    return Path(name).name, torch.cat(chunks)


def _method(run: Run) -> str:
    title = run.method.title
    if run.info.designs:  # The method counts the networks of one design.
        title = f"Bayesian mixture of {len(run.predictor.members)}"
    if run.info.command == "certify":
        return f"{title}, certified"
    if run.method.is_variational and run.info.tempering:
        return f"{title}, tempered ({run.info.tempering})"
    return title


def _history(folder: Path) -> list[dict[str, float]]:
    path = folder / HISTORY_FILE
    error = damaged(path, "move it away to evaluate without its curves")
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, csv.Error):
        raise error from None
    if not all({"epoch", "nll", "kl", "elbo", "seconds", "loss", "lr"} <= set(row) for row in rows):
        raise error
    return rows


def _existing_folder(folder: str | None) -> str | None:
    """The folder if it exists: a run may have moved to a machine with its data elsewhere."""
    return folder if folder and os.path.isdir(folder) else None
