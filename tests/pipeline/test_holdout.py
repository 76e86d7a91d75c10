import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesnn import InputError
from bayesnn.pipeline.holdout import Grouping, hold_out
from bayesnn.pipeline.options import DataOptions
from tests.data.test_table_files import load

CONFIG = DataOptions(val_fraction=0.15)


@given(st.lists(st.integers(0, 12), min_size=20).filter(lambda k: len(set(k)) > 2), st.booleans())
def test_every_row_is_in_one_part_with_all_its_group(keys, is_time):
    keys = pd.Series(keys)
    parts = hold_out(np.zeros(len(keys)), CONFIG, Grouping(keys, is_time))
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
    table = pd.DataFrame({"date": date, "year": 1900 + step, "step": step, "price": step})
    table.to_csv("t.csv", index=False)
    splits = load("t.csv", split_by=column, val_fraction=0.1, **options)
    assert prices(splits) == [set(range(76)), set(range(76, 85)), set(range(85, 100))]
    assert len(splits.schema.features) == 3


def test_groups_are_held_out_whole_and_are_no_input():
    shop = np.arange(100) % 20
    table = pd.DataFrame({"shop": 1990 + shop, "x": np.sin(np.arange(100)), "price": shop})
    table.to_csv("t.csv", index=False)
    splits = load("t.csv", split_by="shop")
    assert list(map(len, prices(splits))) == [16, 1, 3]
    assert prices(splits)[2] != {17, 18, 19}
    assert [column.name for column in splits.schema.features] == ["x"]

    for cells, message in (shop % 2, "too few"), (table.shop.mask(shop == 3), "line 5 has no"):
        table.assign(shop=cells).to_csv("t.csv", index=False)
        with pytest.raises(InputError, match=message):
            load("t.csv", split_by="shop")


@pytest.mark.parametrize("seed", range(6))
def test_a_group_that_is_most_of_the_table_trains(seed):
    keys = pd.Series([0] * 180 + list(range(1, 11)) * 2)
    config = DataOptions(val_fraction=0.15, split_seed=seed)
    assert len(hold_out(np.zeros(200), config, Grouping(keys, False))[0]) >= 180
