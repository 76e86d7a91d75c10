"""The choices that held-out rows decide among: betas, kinds of noise, and a table's designs."""

import itertools
from typing import NamedTuple

from bayesnn.data.splits import Splits
from bayesnn.pipeline.designs import table_designs
from bayesnn.pipeline.outputs import Noise
from bayesnn.pipeline.spec import RunSpec
from bayesnn.pipeline.table_network import TableDesign


class Candidate(NamedTuple):
    """One set of choices to train. The name is its checkpoint's, and is empty if it is alone."""

    name: str
    beta: float
    noise: Noise
    design: TableDesign | None = None


def candidates(spec: RunSpec, splits: Splits) -> list[Candidate]:
    """Every beta with every kind of noise, or in the recipe for tables, with its own designs."""
    noises = spec.output.noises(splits.schema)
    if spec.is_table_recipe:
        return [
            Candidate(design.name, design.beta, noises[-1], design)
            for design in table_designs(spec, splits)
        ]
    choices = list(itertools.product(spec.method.betas, noises))
    if len(choices) == 1:
        return [Candidate("", *choices[0])]
    return [
        Candidate(f"beta-{beta}" + (f"-{noise}-noise" if len(noises) > 1 else ""), beta, noise)
        for beta, noise in choices
    ]
