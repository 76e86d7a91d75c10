"""`bayesnn predict`: one CSV row for each input, a chunk at a time."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from bayesnn.data.cells import looks_numeric
from bayesnn.data.inputs import read_inputs
from bayesnn.errors import InputError
from bayesnn.pipeline.config import PredictOptions
from bayesnn.runs.folders import RUN_FILES
from bayesnn.runs.run import Run, open_run
from bayesnn.training.environment import pick_device, seeded
from bayesnn.training.files import replacing


def predict_file(folder: Path, source: Path, out: Path, options: PredictOptions) -> int:
    """Write the predictions for `source` to `out`, and return their number."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    device = pick_device(options.device)
    run = open_run(folder, trust_code=options.trust_code)
    precious = [source, Path(run.config.data or ""), *(folder / name for name in RUN_FILES)]
    if out.exists() and (
        not out.is_file() or any(p.exists() and out.samefile(p) for p in precious)
    ):
        raise InputError(
            f"--out {out} is the input itself, a part of the run, or no regular file; name a new "
            "CSV file"
        )
    torch.nn.ModuleList(run.members).to(device)
    count = 0
    with replacing(out) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        for inputs, names in read_inputs(source, run.schema, options.decimal):
            with seeded(options.seed, device):  # The same draws serve every chunk.
                columns = _columns(run, run.predict(inputs, options.num_samples), options.level)
            if names is not None:
                columns["file"] = list(map(as_text, names))
            pd.DataFrame(columns).to_csv(file, header=not count, index=False, lineterminator="\n")
            count += len(inputs)
        if not count:
            raise InputError(f"{source} holds no rows or images to predict")
    return count


def _columns(run: Run, prediction: Any, level: float) -> dict[str, Any]:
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
    lower, upper = prediction.interval(level)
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
