"""Workbooks, Parquet, packed text and other encodings give what the clean CSV gives."""

import datetime
import gzip
import logging
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from torch.testing import assert_close

from bayesnn import InputError
from bayesnn.data.inputs import read_inputs
from bayesnn.data.tables import dataset as table_sets
from tests.data.helpers import inputs, load
from tests.helpers import ROOT

STEPS = np.arange(30)
TABLE = pd.DataFrame(
    {
        "area": np.where(STEPS % 7 == 3, np.nan, STEPS * 37 % 11 + 1.125),
        "kind": np.where(STEPS % 3, "Кафе", "Бар"),
        "is_new": STEPS % 4 == 0,
        "sold": pd.date_range("2024-01-01", periods=30, freq="2D"),
        "price": (STEPS * 17 % 30) / 10,
    }
)


def assert_as_clean(path, **options):
    TABLE.to_csv("clean.csv", index=False)
    clean, splits = load("clean.csv"), load(path, **options)
    assert len(clean.schema.features) == 4
    assert_close((splits.train, splits.val, splits.test), (clean.train, clean.val, clean.test))
    assert_close(inputs(path, clean.schema, **options), inputs("clean.csv", clean.schema))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.tsv.bz2", "t.csv.xz", "T.CSV.ZIP"])
def test_packed_text(name):
    TABLE.to_csv(name.lower(), index=False, sep="\t" if "tsv" in name else ",")
    assert_as_clean(str(Path(name.lower()).rename(name)))


def test_parquet_of_any_types_and_with_an_index():
    typed = TABLE.astype({"price": "float32", "kind": "category", "area": "Float64"})
    typed.set_axis(STEPS**2).to_parquet("t.parquet")
    assert_as_clean("t.parquet")


def test_a_frame_of_any_dtypes_encodes_as_its_file():
    TABLE.to_csv("t.csv", index=False)
    schema = load("t.csv").schema
    as_integers = TABLE.assign(sold=TABLE.sold.dt.strftime("%Y%m%d").astype(int))
    arrow = TABLE.astype({"sold": "date32[pyarrow]", "is_new": "boolean", "kind": "category"})
    for frame in TABLE, pd.read_csv("t.csv"), as_integers, arrow:
        assert_close(schema.encode(frame), inputs("t.csv", schema))


def test_a_workbook_with_a_cover_sheet_a_title_and_empty_rows(caplog):
    caplog.set_level(logging.INFO)
    with pd.ExcelWriter("t.xlsx") as writer:
        pd.DataFrame({"Columns": list(TABLE)}).to_excel(writer, sheet_name="Cover")
        TABLE.to_excel(writer, sheet_name="Data", index=False, startrow=3, startcol=1)
        sheet = writer.sheets["Data"]
        sheet["A1"], sheet["K90"].number_format = "Sales by price", "0.00"
    assert_as_clean("t.xlsx")
    assert "Reading the sheet 'Data'" in caplog.text


def test_numbers_typed_as_text_beside_real_ones():
    mixed = TABLE.astype({"area": object})
    mixed.loc[0, "area"] = "1,125"
    mixed.to_excel("t.xlsx", index=False)
    with pytest.raises(InputError, match=r"line 2, column 'area'.*--decimal"):
        load("t.xlsx")
    assert_as_clean("t.xlsx", decimal="comma")
    mixed.loc[1, "area"] = "5,1250"
    mixed.to_excel("t.xlsx", index=False)
    assert_as_clean("t.xlsx")


def write(frame, name):
    if name.endswith(".xlsx"):  # pandas would write times as text.
        book = openpyxl.Workbook()
        for row in [list(frame), *frame.astype(object).where(frame.notna(), None).to_numpy()]:
            book.active.append(list(row))
        book.save(name)
    else:
        (frame.to_csv if name.endswith(".csv") else frame.to_parquet)(name, index=False)
    return name


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx"])
def test_times_durations_and_zeros_are_numbers(name):
    minutes = STEPS * 47 % 1440
    columns = {"departs": [datetime.time(*divmod(m, 60)) for m in minutes.tolist()]}
    columns |= {"lasts": pd.to_timedelta(minutes * 3, "min"), "price": TABLE.price}
    schema = load(write(pd.DataFrame(columns), name)).schema
    mean, std = np.array([(column.mean, column.std) for column in schema.features]).T
    hours = inputs(name, schema).numpy() * std + mean
    assert np.allclose(hours, np.c_[minutes / 60, minutes / 20], atol=1e-4)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.npz"])
@pytest.mark.parametrize("first", [2_024_000_000_000_001, 9_024_000_000_000_000_001])
def test_long_codes_keep_every_digit(name, first):
    codes = first + STEPS % 3
    if name == "t.npz":
        np.savez(name, x=codes, price=TABLE.price)
    else:
        write(TABLE[["price"]].assign(x=pd.Series(codes, dtype="Int64").mask(STEPS == 29)), name)
    schema = load(name).schema
    assert schema.features[0].categories[-3:] == [str(first + i) for i in range(3)]
    assert inputs(name, schema)[:3, -3:].tolist() == np.eye(3).tolist()


def test_kept_cells_come_back_as_they_were_saved():
    table = TABLE.assign(id=pd.Series(2**62 + STEPS, dtype="Int64").mask(STEPS == 1))
    table.to_parquet("t.parquet")
    schema = load("t.parquet", drop="id").schema
    ((_, texts),) = read_inputs(Path("t.parquet"), schema, keep=["id", "sold"])
    assert (texts["id"][:2], texts["sold"][0]) == ([str(2**62), ""], "2024-01-01")


@pytest.mark.parametrize("encoding", ["cp1251", "shift-jis"])
def test_a_named_encoding_is_remembered(encoding, caplog):
    caplog.set_level(logging.INFO)
    TABLE.to_csv("t.csv", index=False, encoding=encoding)
    assert_as_clean("t.csv", encoding=encoding)
    schema = load("t.csv", encoding=encoding).schema
    assert schema.features[1].categories == ["бар", "кафе"]
    assert_close(inputs("t.csv", schema), inputs("clean.csv", schema))
    assert f"reading it as {encoding}. If that is wrong, pass --encoding" in caplog.text


def test_mistakes_are_named():
    TABLE.to_csv("t.csv", index=False, encoding="cp1251")
    TABLE.to_excel("whole.xlsx", index=False)
    packed = gzip.compress(TABLE.to_csv().encode())
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.writestr("a.csv", "x")
        archive.writestr("b.csv", "x")
    files = {
        "cut.csv.gz": (packed[:-30], "cannot be unpacked"),
        "text.csv.gz": (b"x,price\n", "cannot be unpacked"),
        "packed.csv": (packed, "give it the ending"),
        "cut.xlsx": (Path("whole.xlsx").read_bytes()[:-99], "cannot be read as a workbook"),
        "zip.xlsx": (Path("two.zip").read_bytes(), "cannot be read as a workbook"),
        "text.parquet": (b"x,price\n", "cannot be read as Parquet"),
        "two.zip": (Path("two.zip").read_bytes(), "holds 2 files"),
    }
    for name, (content, message) in files.items():
        Path(name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            load(name)
    for encoding, message in ("utf-8", "is not utf-8 text"), ("rot13", "a text encoding"):
        with pytest.raises(InputError, match=message):
            load("t.csv", encoding=encoding)


def test_limits_count_what_a_file_unpacks_to(monkeypatch):
    monkeypatch.setattr(table_sets, "MAX_TABLE_BYTES", 500)
    TABLE.to_csv("t.csv.gz", index=False)
    TABLE.to_parquet("t.parquet")
    assert Path("t.csv.gz").stat().st_size < 500
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD5000"] = "price", datetime.date(2024, 1, 1)
    book.save("stray.xlsx")
    for name, limit in ("t.csv.gz", "the"), ("t.parquet", "the"), ("stray.xlsx", "a workbook's"):
        with pytest.raises(InputError, match=f"over {limit} limit"):
            load(name)


def test_a_pickle_of_release_0_1_finds_the_form_of_its_file():
    TABLE.to_csv("t.csv", index=False, sep=";")
    form = load("t.csv").schema.form
    stored = pickle.dumps(form, 0).replace(b"data.tables.reading\n", b"data.tables\n")
    assert b"bayesnn.data.tables\nTableForm" in stored
    assert pickle.loads(stored) == form


@pytest.mark.slow
def test_reading_new_rows_loads_no_heavy_library():
    TABLE.to_csv("t.csv", index=False)
    Path("schema.json").write_text(load("t.csv").schema.model_dump_json())
    program = """
import sys
import bayesnn.data.options
assert not {"torch", "numpy", "pandas"} & set(sys.modules)
from pathlib import Path
from bayesnn.data import inputs, schema, splits
fitted = schema.Schema.model_validate_json(Path("schema.json").read_text())
assert list(inputs.read_inputs(Path("t.csv"), fitted))
heavy = {"torchvision", "PIL", "sklearn", "scipy", "openpyxl", "matplotlib"} & set(sys.modules)
assert not heavy, heavy
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
