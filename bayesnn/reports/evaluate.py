"""`bayesnn evaluate`."""

import contextlib
import csv
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

import bayesnn
from bayesnn.data import images, mnist
from bayesnn.data.inputs import read_inputs
from bayesnn.errors import InputError
from bayesnn.pipeline.config import EvaluateOptions
from bayesnn.reports.assessment import Assessment
from bayesnn.reports.headline import headline_table
from bayesnn.reports.plots import Metrics
from bayesnn.reports.report import write_report
from bayesnn.runs.folders import FIGURES_FOLDER, METRICS_FILE, REPORT_FILE
from bayesnn.runs.run import Run, open_run, read_splits
from bayesnn.training.environment import pick_device, seeded
from bayesnn.training.files import write_json
from bayesnn.training.trainer import HISTORY_FILE

_NUM_NOISE_INPUTS = 2000
_METRICS_FORMAT = 2  # Raise it when a figure's method changes, so that saved ones are not reused.


def evaluate(folder: Path, options: EvaluateOptions, compare: Sequence[Path] = ()) -> str:
    """Write the run's metrics and report, and return the headline table with any warnings."""
    device = pick_device(options.device)
    paths = list({path.resolve(): path for path in (folder, *compare)}.items())
    runs = [open_run(path, trust_code=options.trust_code) for _, path in paths]
    names = [full.name for full, _ in paths]
    labels = names if len(set(names)) == len(names) else [str(path) for _, path in paths]
    results, test_set, ood = {}, None, None
    for label, (_, path), run in zip(labels, paths, runs, strict=True):
        data_dir = options.data_dir or _if_present(run.config.data_dir)
        splits = read_splits(path, run.config.model_copy(update={"data_dir": data_dir}), run.info)
        test_set = test_set or splits.test
        if _digest(*splits.test) != _digest(*test_set):
            raise InputError(
                f"{path} and {folder} have different test sets; compare runs with the same data, "
                "split_seed and fractions"
            )
        with seeded(options.seed):
            ood = ood or _unfamiliar_inputs(run, options.ood, data_dir)
        nn.ModuleList(run.members).to(device)
        results[label] = _metrics(path, label, Assessment(run, splits, ood, options), device)
    assert test_set is not None
    write_report(folder / REPORT_FILE, folder / FIGURES_FOLDER, results, test_set[0])
    notes = [
        f"\nWarning ({k}): {note}" for k, found in results.items() for note in found["warnings"]
    ]
    return "\n".join([headline_table(results), *notes])


def _metrics(folder: Path, label: str, assessment: Assessment, device: torch.device) -> Metrics:
    """Measure a run, unless its metrics.json came from the same weights, data and options."""
    run, options, path = assessment.run, assessment.options, folder / METRICS_FILE
    weights = nn.ModuleList(run.members).state_dict().values()
    settings = options.model_dump(include={"num_samples", "seed", "target_error"})
    fingerprint = _digest(*weights, *assessment.splits.test, assessment.ood[1])
    settings |= {
        "format": _METRICS_FORMAT,
        "version": bayesnn.__version__,
        "fingerprint": fingerprint,
    }
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (saved := json.loads(path.read_bytes()))["settings"] == settings:
            return saved

    metrics: Metrics = {
        "dataset": run.info.dataset,
        "task": run.schema.task,
        "method": _method(run),
        "num_test": len(assessment.y),
        "num_samples": options.num_samples,
        "train_seconds": run.info.train_seconds,
        "warnings": [],
        "intervals": {},
    }
    if run.info.dataset == mnist.SAMPLE:
        metrics["warnings"].append(f"These figures are for {mnist.SAMPLE}, a tenth of MNIST.")
    with tqdm(list(assessment.steps()), desc=label, unit="step", leave=False) as steps:
        for name, step in steps:
            steps.set_postfix_str(name)
            with seeded(options.seed, device):
                found = step()
            metrics["warnings"] += found.pop("warnings", [])
            metrics["intervals"] |= found.pop("intervals", {})
            metrics |= found
    write_json(path, metrics | {"history": _history(folder), "settings": settings})
    return json.loads(path.read_bytes())


def _unfamiliar_inputs(run: Run, name: str | None, data_dir: str | None) -> tuple[str, Tensor]:
    schema = run.schema
    if not schema.classes:
        if name is not None:
            raise InputError("--ood is for classification; leave it out for this run")
        return "", torch.empty(0)
    if name is None and run.config.data in mnist.NAMES:
        other = "fashion-mnist" if run.config.data in ("mnist", mnist.SAMPLE) else "mnist"
        is_sample = run.config.data == mnist.SAMPLE
        name = f"{other}-sample" if is_sample else mnist.full_or_sample(other, ("test",), data_dir)
    if name in (None, "noise"):
        shape = _NUM_NOISE_INPUTS, *schema.input_shape
        # Table columns are standardised, so this noise is three times as wide as the data.
        return "noise", torch.rand(shape) if schema.kind == "images" else 3 * torch.randn(shape)
    assert name is not None
    if name in (*mnist.NAMES, mnist.FASHION_SAMPLE) and schema.kind == "images":
        return name, images.conform(
            mnist.load_images(name, "test", data_dir)[0], schema.input_shape
        )
    chunks = [x for x, _ in read_inputs(Path(name), schema)] if os.path.exists(name) else []
    if not chunks:
        raise InputError(
            f"--ood {name} is neither noise, a data set that fits the run, nor a path with inputs"
        )
    return Path(name).name, torch.cat(chunks)


def _method(run: Run) -> str:
    title = run.method.title
    if run.info.command == "certify":
        return f"{title}, certified"
    if run.method.is_bayesian and run.info.beta != 1:
        return f"{title}, tempered (beta {run.info.beta:g})"
    return title


def _history(folder: Path) -> list[dict[str, float]]:
    path = folder / HISTORY_FILE
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged; delete it to evaluate without its curves") from None
    return rows


def _if_present(folder: str | None) -> str | None:
    """The folder if it exists: a run may have moved to a machine with its data elsewhere."""
    return folder if folder and os.path.isdir(folder) else None


def _digest(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
