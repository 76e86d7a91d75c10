"""Columns that would give the target away, and the legitimate ones that resemble them."""

import numpy as np
import pandas as pd
import pytest

from bayesnn import InputError
from tests.data.helpers import load, names, table

COUNT = 150
Y, NOISE = np.random.default_rng(1).normal(size=(2, COUNT))
KINDS, ROW = np.random.default_rng(2).integers(3, size=COUNT), np.arange(COUNT)
WORDS = np.array(["x", "y", "z"])[KINDS]
COPIES = {
    "with tax": ((1.2 * np.exp(Y + 5)).round(2), np.exp(Y + 5).round(2)),
    "square": (Y**2, Y),
    "percentile": (pd.Series(Y).rank(pct=True), Y),
    "bins": (pd.cut(Y, [-9, -0.5, 0.5, 9], labels=["low", "mid", "high"]), Y),
    "rounded": (Y.round(), Y),
    "with gaps": (np.where(NOISE > 1, np.nan, -Y), Y),
    "flag of a zero": (NOISE > 0, np.exp(Y) * (NOISE > 0)),
    "renamed class": (3 * KINDS, WORDS),
    "filled for one class": (np.where(KINDS == 0, Y, np.nan), WORDS),
    "zero for the other classes": (np.where(KINDS == 0, np.exp(Y), 0), WORDS),
    "a reason for one class": (np.where(KINDS, "None", np.where(Y > 0, "price", "moved")), WORDS),
}
CAUSES = {
    "strong": (Y, Y + 0.01 * NOISE),
    "far groups": (WORDS, 10 * KINDS + NOISE),
    "threshold": (Y, Y > 0),
    "sweep": (ROW / 7, np.exp(ROW / 50)),
    "of a customer": (ROW // 6 == 3, Y[ROW // 6]),
    "dates of a running total": (pd.date_range("2020", periods=COUNT), np.exp(Y).cumsum()),
}


@pytest.mark.parametrize("case", COPIES)
def test_a_function_of_the_target_stops_training(case):
    path = table(COUNT, extra=COPIES[case][0], price=COPIES[case][1])
    with pytest.raises(InputError, match=r"exact function.*--drop 'extra'.*--keep 'extra'"):
        load(path)
    assert names(load(path, keep="extra")) == ["area", "extra"]


@pytest.mark.parametrize("case", CAUSES)
def test_a_legitimate_input_is_no_copy(case):
    assert "extra" in names(load(table(COUNT, extra=CAUSES[case][0], price=CAUSES[case][1])))


def test_the_only_input_may_give_the_target():
    assert names(load(table(COUNT, area=Y, price=2 * Y, id=ROW))) == ["area"]


@pytest.mark.parametrize(
    ("name", "values", "target", "is_kept"),
    [
        ("id", ROW, Y, False),
        ("x", ROW * 7 % COUNT, WORDS, False),
        ("customerId", ROW**2 * 7919 % 100_003, Y, False),
        ("Unnamed: 0", ROW, np.sort(Y), False),
        ("x", ROW, np.sort(WORDS), False),
        ("price_index", ROW**2 * 7919 % 100_003, Y, True),
        ("grid_id", ROW**2 * 7919 % 100_003, ROW**2 * 7919 % 100_003 / 1e4 + NOISE, True),
        ("day", ROW, ROW / 20 + NOISE, True),
        ("day", ROW, 30 * ROW + NOISE, True),
        ("x", ROW, 3 * np.sin(ROW / 12) + NOISE, True),
    ],
)
def test_a_number_that_identifies_rows_stays_if_it_is_of_use(name, values, target, is_kept):
    assert (name in names(load(table(COUNT, price=target, **{name: values})))) == is_kept


def test_a_trend_shows_behind_a_stronger_input():
    assert "day" in names(load(table(COUNT, area=Y, day=ROW, price=500 * Y + ROW / 20 + NOISE)))


@pytest.mark.parametrize(
    ("name", "target"),
    [("x", np.sort(Y)), ("x", np.sort(Y.reshape(3, -1)).ravel()), ("id", ROW / 20 + NOISE)],
)
def test_a_counter_that_the_data_cannot_settle_stops_training(name, target):
    path = table(COUNT, price=target, **{name: ROW})
    with pytest.raises(InputError, match=f"--drop '{name}'.*--keep '{name}'"):
        load(path)
    for flag in "keep", "numeric":
        assert name in names(load(path, **{flag: name}))
