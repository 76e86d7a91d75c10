"""`bayesnn predict`: one row for each input, a chunk at a time."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bayesnn.data.inputs import COMBINATION, UNUSUAL, Chunk, read_inputs, with_combinations
from bayesnn.data.schema import Schema
from bayesnn.data.source import as_unicode
from bayesnn.environment import make_current, pick_device
from bayesnn.errors import InputError
from bayesnn.files import normalize_path
from bayesnn.likelihoods import AmountPrediction
from bayesnn.pipeline.config import PredictOptions
from bayesnn.pipeline.run import Run
from bayesnn.records import warn_ignored
from bayesnn.runs.folders import is_part_of_a_run
from bayesnn.runs.manifest import writing_output
from bayesnn.runs.rows import read_splits
from bayesnn.runs.storage import open_run
from bayesnn.runs.table_files import writer_for

log = logging.getLogger(__name__)

_SET, _YES = "prediction_set", "yes"


def predict_file(
    folder: Path, source: Path, out: Path, options: PredictOptions, overwrite: bool = False
) -> int:
    """Write the predictions for `source` to `out`, and return their number."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    device, out = make_current(pick_device(options.device)), normalize_path(out)
    write, count, num_novel = writer_for(out), 0, 0
    run = open_run(folder, trust_code=options.trust_code)
    trained_on = run.info.source.path if run.info.source else ""
    _require_free(out, source, Path(run.config.data or ""), Path(trained_on))

    def checked(tables: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        nonlocal count, num_novel
        for table in tables:
            if not (is_finite := _is_finite(table, options.conformal)).all():
                raise InputError(
                    f"the prediction for input {count + is_finite.argmin() + 1:,} of {source} is "
                    "not finite; check that input for wild values, and the run for damage"
                )
            count += len(table)
            num_novel += table[UNUSUAL].isin([_YES, COMBINATION]).sum() if UNUSUAL in table else 0
            yield table
        if not count:
            raise InputError(f"{source} holds no rows or images to predict")

    with writing_output(out, overwrite) as scratch:
        options = _prepare(run, folder, options, device)
        write(checked(_tables(run, _chunks(run, folder, source, options), options)), scratch)
    if num_novel:
        is_table = run.schema.kind == "table"
        log.warning(
            "%s of %s %s, as about 1 in 20 familiar ones would be; see the column %r.",
            f"{num_novel:,}",
            f"{count:,}",
            "row(s) are odd combinations of usual values"
            if is_table
            else "image(s) are unlike the training images",
            UNUSUAL,
        )
    return count


def _require_free(out: Path, *inputs: Path) -> None:
    """Refuse what even --overwrite may not replace."""
    is_input = out.exists() and any(path.exists() and out.samefile(path) for path in inputs)
    causes = {
        "the input itself, or the run's training data": is_input,
        "a part of a run": is_part_of_a_run(out),
        "no regular file": out.exists() and not out.is_file(),
    }
    for cause, applies in causes.items():
        if applies:
            raise InputError(f"--out {out} is {cause}; name a new file")


def _prepare(
    run: Run, folder: Path, options: PredictOptions, device: torch.device
) -> PredictOptions:
    """Make the run ready to predict, and return the options that it will follow."""
    run.warn_of_unread(options)
    if run.info.command == "certify":
        log.warning("This run was trained for its error alone, so its probabilities are too sure.")
    run.predictor.to(device)
    if not options.conformal:
        return options
    from bayesnn.pipeline import summaries  # It is slow to import.

    if run.predictor.conformal is None:  # A run of format 1 has its rows instead.
        summaries.summarise(run, read_splits(folder, run.config, run.info))
    warn_ignored(
        options, "method num_samples seed", "with conformal, which predicts as training did"
    )
    if run.info.grouping.is_by_time:
        log.warning("Rows split by time are not exchangeable, so coverage may fall short.")
    draws = {"num_samples": summaries.CONFORMAL_SAMPLES, "seed": summaries.CONFORMAL_SEED}
    return options.model_copy(update=draws | {"method": run.predictor.method})


def _is_finite(table: pd.DataFrame, is_conformal: bool) -> pd.Series:
    """For each row. A conformal interval may rightly be infinite."""
    numbers = table.select_dtypes("number")
    bounds = numbers.filter(regex="^(lower|upper)").columns if is_conformal else []
    return np.isfinite(numbers.drop(columns=bounds)).all(axis=1) & numbers.notna().all(axis=1)


def _chunks(run: Run, folder: Path, source: Path, options: PredictOptions) -> Iterator[Chunk]:
    extractor = run.extractor(options.backbone)
    chunks = read_inputs(source, run.schema, options, extractor, keep=options.keep)
    if extractor and run.info.format_version == 1:
        from bayesnn.saving.legacy.photos import NearestPhotos

        nearest = NearestPhotos(run, read_splits(folder, run.config, run.info))
        return ((x, texts | {UNUSUAL: _yes_where(nearest.flags(x))}) for x, texts in chunks)
    return chunks


def _tables(run: Run, chunks: Iterator[Chunk], options: PredictOptions) -> Iterator[pd.DataFrame]:
    classes = np.array(run.schema.classes, dtype=object)
    method = run.method_for(options.asked_method)
    for inputs, texts in chunks:
        for chunk, rows in run.in_chunks(options.num_samples, inputs, torch.arange(len(inputs))):
            prediction = run.predict(chunk, options.num_samples, method=method, seed=options.seed)
            results = prediction.summary(None if options.conformal else options.level)
            last: dict[str, Any] = {}
            if options.conformal:
                bounds = run.predictor.conformal_bounds(chunk, prediction, options.level)
                if len(classes):
                    last[_SET] = ["; ".join(classes[row]) for row in bounds.numpy()]
                else:
                    results["lower"], results["upper"] = bounds.unbind(-1)
            columns = _columns(run.schema, {name: t.numpy() for name, t in results.items()})
            about = {k: [as_unicode(v[row]) for row in rows.tolist()] for k, v in texts.items()}
            if "novelty" in results:
                last["novelty"] = prediction.novelty.numpy()
                if run.schema.kind == "table":
                    about[UNUSUAL] = with_combinations(about[UNUSUAL], prediction.unusual)
                else:  # Photos have always had the column, so it keeps its place.
                    part = about if run.schema.backbone else last
                    part[UNUSUAL] = _yes_where(prediction.unusual)
            if isinstance(prediction, AmountPrediction):
                last |= _by_target(run.schema, {"prob_zero": prediction.zero_probability.numpy()})
            if taken := set(options.keep) & {UNUSUAL, *columns, *last}:
                raise InputError(f"the result has its own {min(taken)!r}; rename yours to keep it")
            cells = {name: np.array(values, object) for name, values in about.items()}
            yield pd.DataFrame(columns | cells | last)


def _yes_where(flags: Tensor) -> list[str]:
    return [_YES if flag else "" for flag in flags.tolist()]


def _columns(schema: Schema, results: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if schema.classes:
        probs = results["probs"]
        return {
            "prediction": np.array(schema.classes, dtype=object)[probs.argmax(1)],
            **{f"prob_{name}": probs[:, index] for index, name in enumerate(schema.classes)},
            "aleatoric": results["aleatoric"],
            "epistemic": results["epistemic"],
        }
    fields = {"prediction": results["mean"]}
    fields |= {name: results[name] for name in ("std", "lower", "upper", "aleatoric", "epistemic")}
    return _by_target(schema, fields)


def _by_target(schema: Schema, fields: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        f"{field}_{target.name}" if len(schema.targets) > 1 else field: values[:, index]
        for index, target in enumerate(schema.targets)
        for field, values in fields.items()
    }
