"""What each column is taken for, and the warnings of a table that would flatter a model."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from bayesnn import InputError
from bayesnn.data.features import CategoryColumn
from tests.data.test_table_files import load


def table(count=60, **columns):
    generator = np.random.default_rng(0)
    base = {"area": generator.normal(size=count), "price": generator.normal(size=count)}
    pd.DataFrame(base | columns).to_csv("t.csv", index=False)
    return "t.csv"


def names(splits):
    return [column.name for column in splits.schema.features]


def test_years_are_no_row_counter():
    assert names(load(table(built=1960 + np.arange(60), row=1 + np.arange(60)))) == [
        "area",
        "built",
    ]


def test_codes_stay_apart_and_a_merge_is_reported(caplog):
    path = table(code=["1", "01", "001", "1.0"] * 15, grade=["a", "A", "B"] * 20)
    _, code, grade = load(path, categorical="code").schema.features
    assert (code.categories, grade.categories) == (["001", "01", "1"], ["a", "b"])
    assert "'1' = '1.0'" in caplog.text or "'1.0' = '1'" in caplog.text
    assert "In 'grade', these are read as one category" in caplog.text


@pytest.mark.parametrize(
    ("categories", "codes"), [(["007", "02", "002"], [0, 0, -1, 1]), (["7", "2"], [0, 0, 1, 1])]
)
def test_a_code_may_lose_its_zeros_if_that_leaves_no_doubt(categories, codes):
    column, cells = CategoryColumn(name="c", categories=categories), ["7", "007", "2", "02"]
    found = column.read(pd.Series(cells, dtype=object), "point", Counter())
    assert found.tolist() == codes


def test_mixed_codes_are_left_out_but_one_typo_is_an_error(caplog):
    tickets = [f"A/5 {i}" if i % 4 == 0 else str(1000 + 7 * i) for i in range(60)]
    assert names(load(table(ticket=tickets))) == ["area"]
    assert "Left out 'ticket'" in caplog.text
    for strays in ["1O7"], [f"{i} kg" for i in range(9)], [f"<{i}" for i in range(9)]:
        with pytest.raises(InputError, match=f"'{strays[0]}' is not a number"):
            load(table(weight=[*strays, *range(100, 160)][:60]))


def test_text_cannot_be_regressed():
    with pytest.raises(InputError, match="--task classification"):
        load(table(price=["a", "b"] * 30), task="regression")


def test_a_column_that_copies_the_target_is_named(caplog):
    sold, price = np.arange(60) % 3, np.random.default_rng(1).normal(size=60)
    load(table(price=np.array(["x", "y", "z"])[sold], flag=sold, word=np.array([*"pqr"])[sold]))
    load(table(price=price, taxed=np.exp(price), close=price + np.sin(np.arange(60))))
    warned = [r.args[0] for r in caplog.records if "alone gives the target" in r.msg]
    assert warned == ["flag", "word", "taxed"]


def test_rows_that_repeat_across_the_split_are_counted(caplog):
    load(table())
    assert "repeat" not in caplog.text
    pd.concat([pd.read_csv("t.csv")] * 8).to_csv("t.csv", index=False)
    load("t.csv")
    assert "72 of the 72 test rows repeat a training row" in caplog.text
