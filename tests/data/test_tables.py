import logging
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bayesnn import InputError
from bayesnn.data.tables import dataset as table_sets
from bayesnn.data.tables.numbers import parse_number
from tests.data import helpers

ROWS = [f"{1000 + 37.25 * i},{'Café' if i % 3 else 'Bar'},{-i * i / 8}" for i in range(30)]
CLEAN = "\n".join(["Floor area,kind,price", *ROWS]) + "\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "semicolons": EUROPEAN.encode(),
    "thousands": EUROPEAN.replace("\n1", "\n1.").encode(),
    "excel hint": ("sep=;\n" + EUROPEAN).encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "blank rows": (CLEAN.replace("\n", "\n\n") + ",,\n,,\n").encode(),
    "title": ("Sales, by price\nprice\n\n" + CLEAN).encode(),
    "title with the target": ("Target,price,\n" + CLEAN).encode(),
    "padded title": ("Sales,,\n,,\n" + CLEAN).encode(),
    "spaces and case": CLEAN.replace("Floor area", "FLOOR  Area").replace(",", " , ").encode(),
    "quoted": ('"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"').encode(),
    "trailing delimiter": CLEAN.replace("\n", ",\n").encode(),
}


def load(content, **options):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return helpers.load("t.csv", **options)


def inputs(content, schema):
    Path("new.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return helpers.inputs("new.csv", schema)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(variant):
    clean, splits = load(CLEAN), load(VARIANTS[variant])
    assert_close(
        (splits.train, splits.val, splits.test),
        (clean.train, clean.val, clean.test),
        rtol=0,
        atol=0,
    )
    assert torch.equal(inputs(VARIANTS[variant], clean.schema), inputs(CLEAN, clean.schema))


def test_a_row_of_empty_cells_is_no_example():
    assert_close(load(CLEAN.replace("\n", "\n,,\n")).train, load(CLEAN).train)


def test_scaling_is_fitted_on_the_training_rows_alone():
    splits = load(CLEAN)
    area = splits.schema.features[0]
    assert_close(
        torch.std_mean(splits.train[0][:, 0], correction=0), (torch.tensor(1.0), torch.tensor(0.0))
    )
    x = inputs("extra,KIND,floor area\n1,café,1200\n", splits.schema)
    assert_close(x, torch.tensor([[(1200 - area.mean) / area.std, 0, 1]]))
    rows = torch.cat([part[0][:, 0] for part in (splits.train, splits.val, splits.test)])
    assert len(rows.unique()) == 30


@given(st.decimals(-(10**9), 10**9, places=2))
def test_numbers_read_back_in_either_convention(number):
    written = f"{number:,}"
    assert parse_number(written, "point") == float(number)
    assert parse_number(written.translate(str.maketrans(",.", ".,")), "comma") == float(number)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("−1.5", -1.5),
        ("２．５", 2.5),
        ("$1,200", 1200),
        ("12%", 0.12),
        ("(3.5)", -3.5),
        ("$(1,234.50)", -1234.5),
        ("($ 1,234.50)", -1234.5),
        ("(12.50) €", -12.5),
        ("-£ 7.00", -7),
        ("$-", 0),
        ("592.53-", -592.53),
        ("-   €", 0),
        ("1 200.5", 1200.5),
        ("1,5", math.nan),
        ("1e999", math.nan),
    ],
)
def test_formatted_numbers(cell, value):
    assert parse_number(cell, "point") == pytest.approx(value, nan_ok=True)


def test_whatever_is_mended_or_left_out_is_reported(caplog):
    caplog.set_level(logging.INFO)
    lines = [",customerId,note,same,size,colour,price"]
    for i in range(40):
        size, price = i * i if i % 4 else "N/A", i / 2 if i != 5 else ""
        lines.append(f"{i},{9000 - 7 * i},text {i},5,{size},{'rgb'[i % 3]},{price}")
    schema = load("\n".join(lines)).schema
    assert [column.name for column in schema.features] == ["size", "colour"]
    assert inputs("size,colour\n,pink\n", schema).tolist() == [[0, 1, 0, 0, 0]]
    for note in (
        "Task: regression",
        "'column 1', 'customerId': it numbers rows",
        "'note': no value is in 5 training rows",
        "'same': constant",
        "1 row(s) with no target, at line 7",
        "10 empty cell(s) in 'size'",
        "'colour' is categorical",
        "1 cell(s) in 'colour' with a category unseen",
    ):
        assert note in caplog.text


def test_the_task_is_inferred_and_can_be_overridden():
    assert load(CLEAN, target="kind").schema.classes == ["Bar", "Café"]
    graded = "x,price\n" + "".join(f"{i * i},{(2, 10, 10.0)[i % 3]}\n" for i in range(30))
    splits = load(graded)
    assert [float(name) for name in splits.schema.classes] == [2, 10]
    assert torch.cat([splits.train[1], splits.val[1], splits.test[1]]).bincount().tolist() == [
        10,
        20,
    ]
    assert load(graded, task="regression").schema.targets[0].name == "price"


AMBIGUOUS = "x;price\n" + "".join(f"{i + 1},{100 + 3 * i};{i * i}\n" for i in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1074.5", "10x4"), r"line 4, column 'Floor area': '10x4' is not a number"),
        (CLEAN.replace("1074.5", "inf"), "line 4, column 'Floor area'"),
        (CLEAN.replace("1074.5", "1074,5"), "line 4: 4 cells where the header has 3"),
        (CLEAN.replace("1074.5", '"1074.5'), "line 4: a quote opens"),
        (
            CLEAN.replace("1074.5,", '1074.5,"').replace("1260.75,Café", '1260.75,12"'),
            "line 4: a stray quote",
        ),
        (CLEAN + "9,Total,9", "line 32 holds totals"),
        (CLEAN.replace("1074.5", "10%"), "line 4, column 'Floor area': some cells have a %"),
        (CLEAN.replace("\n", ",\n").replace("1074.5", "1,074"), "line 4: 5 cells"),
        (AMBIGUOUS, "line 2, column 'x': '1,100' could have a decimal mark"),
        (CLEAN.replace("kind", "Price"), "2 columns named 'price'"),
        (CLEAN.replace("price", "cost"), "no column 'price'; its columns are .*'cost'"),
        ("1,2\n3,4\n", "add a header row"),
        ("x,price\n", "0 usable rows"),
        ("\n", "is empty"),
        (b"PK\x03\x04\0\0", "not a text table"),
    ],
)
def test_an_ambiguous_file_is_refused_by_line_or_column(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_an_option_settles_the_decimal_mark():
    means = [load(AMBIGUOUS, decimal=mark).schema.features[0].mean for mark in ("point", "comma")]
    assert means[0] == pytest.approx(1000 * means[1])


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(table_sets, "MAX_TABLE_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        load(CLEAN)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["a", "A"], ["A", "a"]),
        (["3.1", "3.10"], ["3.1", "3.10"]),
        (["NA", "EU"], ["EU", "NA"]),
        (["EU"] * 12 + ["AS"] * 12 + ["NA"], ["AS", "EU", "NA"]),
        (["yes"] * 12 + ["no"] * 12 + ["NA"], ["no", "yes"]),
        (["Yes", "yes", "YES", "yes", "no", "No", "no"], ["no", "yes"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["0", "1.0", "#DIV/0!"], ["0", "1"]),
    ],
)
def test_classes_are_neither_merged_nor_made_up(labels, classes):
    rows = "".join(f"{i * i},{label}\n" for i, label in enumerate(labels * 15))
    assert load("x,price\n" + rows, task="classification").schema.classes == classes


def test_new_files_take_the_training_files_decimal_mark():
    schema = load(AMBIGUOUS, decimal="comma").schema
    assert torch.equal(inputs("x\n1,5\n2,5\n", schema), inputs("x,y\n1.5,0\n2.5,0\n", schema))
    assert len(inputs('x\n1\n""\n', schema)) == 2
    for content, message in (
        ("x\ty\n4.500\t1\n", "could have a decimal mark"),
        ("x\n1e39\n", "line 2"),
    ):
        with pytest.raises(InputError, match=message):
            inputs(content, schema)


def test_rows_may_omit_their_last_empty_cells():
    rows = [f"{i * 7 % 30 / 4},{i % 11},{'' if i % 3 else i * i}" for i in range(30)]
    whole = "\n".join(["price,a,b", *rows]) + "\n"
    short, clean = whole.replace(",\n", "\n"), load(whole)
    assert_close(load(short).train, clean.train)
    assert torch.equal(inputs(short, clean.schema), inputs(whole, clean.schema))


@pytest.mark.parametrize(("zero", "loss"), [(" $-   ", " $({})"), (" -   ", "-{}"), ("-", "({})")])
def test_an_accountants_dash_is_zero(zero, loss):
    def table(written):
        return "a,price\n" + "".join(
            f"{written(i % 7 - 3)},{written(i % 13 - 5)}\n" for i in range(40)
        )

    clean = load(table(str))
    content = table(lambda x: zero if x == 0 else loss.format(-x) if x < 0 else x)
    splits = load(content)
    assert_close(splits.train, clean.train)
    assert_close(inputs(content, splits.schema), inputs(table(str), clean.schema))
