import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import ROOT


@pytest.fixture
def train(cli):
    """Trains on a small table, t.csv, into run/. Later flags win."""
    generator = np.random.default_rng(0)
    area, place = generator.uniform(0, 10, 60), generator.choice(["town", "farm"], 60)
    price = 5 * area + generator.normal(size=60)
    pd.DataFrame({"area": area, "place": place, "price": price}).to_csv("t.csv", index=False)
    flags = "--data=t.csv --target=price --out=run --epochs=2 --no-progress --device=cpu"

    def command(*more, **expected):
        return cli("train", *flags.split(), "--model=mlp", "--noise=constant", *more, **expected)

    return command


@pytest.fixture
def released():
    """Copies a run that the first release wrote to run/."""
    return lambda name: shutil.copytree(ROOT / "tests/recipes/format_1" / name, Path("run"))
