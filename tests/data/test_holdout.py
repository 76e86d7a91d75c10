"""Which rows train, validate and test."""

import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesnn import InputError
from bayesnn.data.holdout import by_group, by_time, within_groups
from bayesnn.data.options import DataOptions
from bayesnn.groups.ids import numbered
from tests.data.helpers import load, table

OPTIONS = DataOptions(val_fraction=0.15)


@given(st.lists(st.integers(0, 12), min_size=20).filter(lambda k: len(set(k)) > 2), st.booleans())
def test_every_row_is_in_one_part_with_all_its_group(keys, is_time):
    keys = pd.Series(keys)
    labels, groups = np.zeros(len(keys), int), numbered(keys.to_numpy())
    parts = (
        by_time(labels, keys, groups, OPTIONS) if is_time else by_group(labels, groups, OPTIONS)
    )[:3]
    assert sorted(np.concatenate(parts)) == list(range(len(keys)))
    train, val, test = (set(keys[part]) for part in parts)
    assert all((train, val, test))
    assert len(train) + len(val) + len(test) == keys.nunique()
    if is_time:
        assert max(train) < min(val) <= max(val) < min(test)


def prices(splits):
    mean, std = splits.schema.target_scale()
    parts = splits.train, splits.val, splits.test
    return [set((y * std + mean).round().flatten().tolist()) for _, y in parts]


@pytest.mark.parametrize(
    ("column", "options"), [("date", {}), ("Year", {}), ("step", {"numeric": "step"})]
)
def test_the_latest_rows_are_held_out(column, options):
    step = np.random.default_rng(0).permutation(100)
    date = (pd.Timestamp("2020-01-01") + pd.to_timedelta(step, "D")).strftime("%d/%m/%Y")
    frame = pd.DataFrame({"date": date, "year": 1900 + step, "step": step, "price": step})
    frame.to_csv("t.csv", index=False)
    splits = load("t.csv", split_by=column, val_fraction=0.1, keep=["year", "step"], **options)
    assert prices(splits) == [set(range(76)), set(range(76, 85)), set(range(85, 100))]
    assert len(splits.schema.features) == 3


def test_groups_are_held_out_whole_and_are_no_input():
    shop = np.arange(100) % 20
    frame = pd.DataFrame({"shop": 1990 + shop, "x": np.sin(np.arange(100)), "price": shop})
    frame.to_csv("t.csv", index=False)
    splits = load("t.csv", split_by="shop")
    assert list(map(len, prices(splits))) == [16, 1, 3]
    assert prices(splits)[2] != {17, 18, 19}
    assert [column.name for column in splits.schema.features] == ["x"]

    for cells, message in (shop % 2, "too few"), (frame.shop.mask(shop == 3), "line 5 has no"):
        frame.assign(shop=cells).to_csv("t.csv", index=False)
        with pytest.raises(InputError, match=message):
            load("t.csv", split_by="shop")


@pytest.mark.parametrize("seed", range(6))
def test_a_group_that_is_most_of_the_table_trains(seed):
    groups = np.array([0] * 180 + list(range(1, 11)) * 2)
    options = DataOptions(val_fraction=0.15, split_seed=seed)
    assert len(by_group(np.zeros(200, int), groups, options).train) >= 180


@given(st.lists(st.integers(1, 80), min_size=2, max_size=6), st.integers(1, 3), st.integers(0, 99))
def test_each_class_is_held_out_in_proportion(counts, size, seed):
    counts = np.array([*counts, 40])
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    groups = np.repeat(np.arange(len(labels)), size)
    options = DataOptions(val_fraction=0.15, split_seed=seed)
    train, val, test = by_group(labels[groups], groups, options)[:3]
    assert set(labels[groups[train]]) == set(range(len(counts)))
    for part in val, test:
        held_out = np.bincount(labels[groups[part]], minlength=len(counts)) / size
        assert np.abs(held_out - counts * len(part) / len(groups)).max() < 2


def test_rows_of_known_groups_are_held_out_with_their_copies():
    groups = np.repeat(np.arange(60), [1, 8] * 30)
    copies = numbered(groups * 1000 + np.arange(len(groups)) // 2)
    holdout = within_groups(np.zeros(len(groups), int), groups, copies, OPTIONS)
    assert set(groups[holdout.train]) == set(groups)
    assert not set(copies[holdout.train]) & set(copies[np.r_[holdout.val, holdout.test]])
    assert abs(len(holdout.test) - 0.15 * 240) <= 1
    assert (holdout.calibrates == (groups % 2 == 1)).all()


@pytest.mark.parametrize(("rows_each", "has_known_split"), [(8, True), (2, False)])
def test_a_table_of_customers_is_described_once(rows_each, has_known_split, caplog):
    """With two rows each, no ID is common enough to be stored, so none can be recognised."""
    caplog.set_level(logging.INFO)
    who = np.arange(240) // rows_each
    splits = load(table(240, customer_id=who, colour=np.resize(list("rgb"), 240)))
    assert (splits.known is not None) == has_known_split
    assert caplog.text.count("'colour' is categorical") == 1
