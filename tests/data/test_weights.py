"""A column of weights."""

import numpy as np
import pandas as pd
import pytest
import torch

import bayesnn as bnn
from bayesnn.pipeline.held_out import Rows
from tests.data.helpers import inputs, load, names, table

WEIGHTS = np.resize([0.5, 1500, 2], 60)


def in_file_order(splits):
    rows = Rows.of(splits, "train", "val", "test")
    return rows.importance[np.concatenate(splits.holdout[:3]).argsort()]


@pytest.mark.parametrize("form", ["{}", "{:,.2f}", "${:,.2f}", "{}%", "{:e}"])
def test_weights_follow_their_rows_and_are_no_input(form):
    splits = load(table(Size=[form.format(w) for w in WEIGHTS]), sample_weight="size")
    assert names(splits) == ["area"]
    assert np.allclose(in_file_order(splits), WEIGHTS / WEIGHTS.mean())
    assert len(inputs(table(), splits.schema)) == 60


def test_one_weight_that_swamps_the_rest_is_named(caplog):
    load(table(w=WEIGHTS), sample_weight="w")
    assert "uneven" not in caplog.text
    load(table(w=np.where(np.arange(60) == 7, 531, 1)), sample_weight="w")
    assert "count as only 1.2" in caplog.text
    assert "line 9, which has 90% of the total" in caplog.text


def test_weights_alone_may_show_the_decimal_mark():
    frame = pd.DataFrame({"area": np.arange(60) % 7, "price": np.arange(60) % 13, "w": WEIGHTS})
    frame.to_csv("t.csv", index=False, sep=";", decimal=",")
    assert np.allclose(in_file_order(load("t.csv", sample_weight="w")), WEIGHTS / WEIGHTS.mean())


def test_an_array_has_its_weights_in_a_column():
    area, price = np.random.default_rng(0).normal(size=(2, 60))
    np.savez("t.npz", x=np.c_[area, WEIGHTS], y=price)
    splits = load("t.npz", target=[], sample_weight="x1")
    assert names(splits) == ["x0"]
    assert np.allclose(in_file_order(splits), WEIGHTS / WEIGHTS.mean())


def test_rows_of_weight_zero_or_with_no_target_are_not_read():
    expected = load(table(w=WEIGHTS), sample_weight="w")
    with open("t.csv", "a") as file:
        file.write("junk,1e9,0\n1,,\n")
    actual = load("t.csv", sample_weight="w")
    assert actual.schema.features == expected.schema.features
    assert all(map(torch.equal, actual.train, expected.train))
    assert torch.equal(actual.importance("train"), expected.importance("train"))


def test_the_elbo_counts_the_effective_number_of_rows():
    splits = load(table(w=np.resize([7, 1e-9], 60)), sample_weight="w")
    rows = Rows.of(splits, "train", num_folds=2)
    assert np.allclose(rows.weights(2).sum(1), rows.importance > 1, atol=1e-6)
    assert Rows.of(load("t.csv"), "train").importance.unique().tolist() == [1]


@pytest.mark.parametrize(
    ("cell", "fault"),
    [
        ("", "the weight is missing"),
        (-0.5, "the weight is -0.5"),
        ("high", "'high' is not a number"),
    ],
)
def test_a_wrong_weight_is_named_with_its_line(cell, fault):
    with pytest.raises(bnn.InputError, match=f"line 3, column 'w': {fault}.*a weight of 0 or more"):
        load(table(w=[1, cell, *WEIGHTS[2:]]), sample_weight="w")


def test_a_wrong_column_is_named():
    table(zero=0)
    faults = {"zero": "every weight in", "price": "is the target", "w": "no column 'w'"}
    for name, fault in faults.items():
        with pytest.raises(bnn.InputError, match=fault):
            load("t.csv", sample_weight=name)
