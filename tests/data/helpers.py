"""Loading a table for training, and reading one for prediction."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bayesnn.data.datasets import load_splits
from bayesnn.data.inputs import read_inputs
from bayesnn.data.options import DataOptions, ReadingOptions


def table(count=60, **columns):
    """Write t.csv, with a random area and price unless `columns` has them."""
    generator = np.random.default_rng(0)
    base = {"area": generator.normal(size=count), "price": generator.normal(size=count)}
    pd.DataFrame(base | columns).to_csv("t.csv", index=False)
    return "t.csv"


def load(path, **options):
    return load_splits(DataOptions.parse({"data": path, "target": "price"} | options))


def inputs(path, schema, **options):
    return torch.cat([x for x, _ in read_inputs(Path(path), schema, ReadingOptions(**options))])


def names(splits):
    return [column.name for column in splits.schema.features]
