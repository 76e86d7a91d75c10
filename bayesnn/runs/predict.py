"""`bayesnn predict`: one CSV row for each input, a chunk at a time."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from bayesnn.data.inputs import UNUSUAL, Chunk, Reading, read_inputs
from bayesnn.data.tables.cells import looks_numeric
from bayesnn.environment import make_current, pick_device, seeded
from bayesnn.errors import InputError
from bayesnn.files import replacing, require_own
from bayesnn.pipeline.config import PredictOptions
from bayesnn.pipeline.ignored import warn_ignored_in_inference
from bayesnn.pipeline.summaries import CONFORMAL_SAMPLES, CONFORMAL_SEED, summarise
from bayesnn.records import warn_ignored
from bayesnn.runs.contents import RUN_FILES, is_run
from bayesnn.runs.folders import LOCK_FILE, without_detours
from bayesnn.runs.rows import read_splits
from bayesnn.runs.run import Run, open_run

log = logging.getLogger(__name__)

_SET = "prediction_set"


def _header_marker(keep: Sequence[str]) -> bytes:
    """The header of any predictions, and of no table to which a user has added a column.

    Columns that are to be kept again are no such addition.
    """

    def cell(start: str) -> str:
        return rf'({start}[^,"\r\n]*|"{start}([^"]|"")*")'

    classes = rf"prediction(,{cell('prob_')})+,aleatoric,epistemic"
    fields = "prediction", "std", "lower", "upper", "aleatoric", "epistemic"
    one_target, each_target = ",".join(fields), ",".join(cell(f"{field}_") for field in fields)
    kept = io.StringIO()
    csv.writer(kept, lineterminator="").writerow([UNUSUAL, *map(as_text, keep)])
    results = rf"{classes}|{one_target}|{each_target}(,{each_target})+"
    header = (
        rf"({results})(,file(,{UNUSUAL})?|,{UNUSUAL}|,{re.escape(kept.getvalue())})?(,{_SET})?\n"
    )
    return header.encode(errors="backslashreplace")


def predict_file(folder: Path, source: Path, out: Path, options: PredictOptions) -> int:
    """Write the predictions for `source` to `out`, and return their number."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    device, out = make_current(pick_device(options.device)), without_detours(out)
    run = open_run(folder, trust_code=options.trust_code)
    trained_on = run.info.source.path if run.info.source else ""
    _require_free(out, options.keep, source, Path(run.config.data or ""), Path(trained_on))
    warn_ignored_in_inference(options, run)
    if run.info.command == "certify":
        log.warning("This run was trained for its error alone, so its probabilities are too sure.")
    run.all_members().to(device)
    count, conformal = 0, options.conformal
    if run.conformal is None and (conformal or run.schema.backbone):  # Format 1 has its rows.
        summarise(run, read_splits(folder, run.config, run.info))
    if conformal:
        warn_ignored(options, "num_samples seed", "with conformal, which uses the run's own draws")
        draws = {"num_samples": CONFORMAL_SAMPLES, "seed": CONFORMAL_SEED}
        options = options.model_copy(update=draws)
        if run.info.grouping.is_by_time:
            log.warning("Rows split by time are not exchangeable, so coverage may fall short.")
    with (
        replacing(out) as scratch,
        # An image's name may hold bytes that are not UTF-8.
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        for table in _tables(run, _chunks(run, source, options), options, device):
            numbers = table.select_dtypes("number")
            # A conformal interval may rightly be infinite.
            bounds = numbers.filter(regex="^(lower|upper)").columns if conformal else []
            is_finite = np.isfinite(numbers.drop(columns=bounds)).all(axis=1)
            is_finite &= numbers.notna().all(axis=1)
            if not is_finite.all():
                raise InputError(
                    f"the prediction for input {count + is_finite.argmin() + 1:,} of {source} is "
                    "not finite; check that input for wild values, and the run for damage"
                )
            table.to_csv(file, header=not count, index=False, lineterminator="\n")
            count += len(table)
        if not count:
            raise InputError(f"{source} holds no rows or images to predict")
        _require_free(out, options.keep)  # It may have been taken since.
    return count


def _require_free(out: Path, keep: Sequence[str], *inputs: Path) -> None:
    """Refuse all but a new file, an empty one, or earlier predictions."""
    is_input = out.exists() and any(path.exists() and out.samefile(path) for path in inputs)
    real = out.parent.resolve() / out.name
    in_run = any(
        path.name in (*RUN_FILES, LOCK_FILE) and is_run(path.parent)
        for path in (real, *real.parents)
    )
    causes = {
        "the input itself, or the run's training data": is_input,
        "a part of a run": in_run,
        "no regular file": out.exists() and not out.is_file(),
    }
    for cause, applies in causes.items():
        if applies:
            raise InputError(f"--out {out} is {cause}; name a new CSV file")
    require_own(out, _header_marker(keep))


def _chunks(run: Run, source: Path, options: PredictOptions) -> Iterator[Chunk]:
    reading = Reading(**options.model_dump(include=set(Reading._fields)))
    chunks = read_inputs(source, run.schema, reading, run.extractor(options.backbone))
    if run.unusual is None:
        yield from chunks
        return
    for features, texts in chunks:
        flags = run.unusual.flags(features, run.epistemic(features)).tolist()
        if any(flags):
            log.warning(
                "%s of %s image(s) are unlike the training images, as about 1 in 20 familiar "
                "ones would be; see the column %r.",
                *(f"{count:,}" for count in (sum(flags), len(flags))),
                UNUSUAL,
            )
        yield features, texts | {UNUSUAL: ["yes" if flag else "" for flag in flags]}


def _tables(
    run: Run, chunks: Iterator[Chunk], options: PredictOptions, device: torch.device
) -> Iterator[pd.DataFrame]:
    for inputs, texts in chunks:
        for chunk, rows in run.in_chunks(options.num_samples, inputs, torch.arange(len(inputs))):
            with seeded(options.seed, device):  # The same draws serve every chunk.
                prediction: Any = run.predict(chunk, options.num_samples)
            bounds = None
            if options.conformal:
                bounds = run.conformal_bounds(chunk, prediction, options.level)
            columns = _columns(run, prediction, options.level, bounds)
            sets = _sets(run, bounds) if bounds is not None and run.schema.classes else {}
            if taken := set(options.keep) & {UNUSUAL, *columns, *sets}:
                raise InputError(f"the result has its own {min(taken)!r}; rename yours to keep it")
            for name, cells in texts.items():
                # As objects, because pandas' own strings refuse a file name that is not UTF-8.
                own = [as_text(cells[row]) for row in rows.tolist()]
                columns[as_text(name)] = pd.Series(own, dtype=object)
            yield pd.DataFrame(columns | sets)


def _sets(run: Run, chosen: torch.Tensor) -> dict[str, list[str]]:
    classes = np.array(run.schema.classes, dtype=object)
    return {_SET: [as_text("; ".join(classes[row])) for row in chosen.numpy()]}


def _columns(
    run: Run, prediction: Any, level: float, conformal: torch.Tensor | None
) -> dict[str, Any]:
    schema = run.schema
    if schema.task == "classification":
        labels = list(map(as_text, schema.classes))
        return {
            "prediction": [labels[index] for index in prediction.probs.argmax(1).tolist()],
            **{
                f"prob_{c}": p
                for c, p in zip(schema.classes, prediction.probs.T.numpy(), strict=True)
            },
            "aleatoric": prediction.aleatoric.numpy(),
            "epistemic": prediction.epistemic.numpy(),
        }
    lower, upper = prediction.interval(level) if conformal is None else conformal.unbind(-1)
    fields = {"prediction": prediction.mean, "std": prediction.std, "lower": lower, "upper": upper}
    fields |= {"aleatoric": prediction.aleatoric, "epistemic": prediction.epistemic}
    return {
        f"{field}_{target.name}" if len(schema.targets) > 1 else field: values[:, index].numpy()
        for index, target in enumerate(schema.targets)
        for field, values in fields.items()
    }


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    is_formula = re.match(r"[-=+@\t\r].*\w", cell, re.DOTALL) and not looks_numeric(cell)
    return f"'{cell}" if is_formula else cell
