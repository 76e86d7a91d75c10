"""Each dtype that pandas has for one meaning gives the same inputs, in training and later."""

import datetime
import decimal
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.data.options import DataOptions
from bayesnn.data.splitting import encode_table, fit_table_schema
from bayesnn.data.tables.dataset import Table
from tests.helpers import ROOT

STEPS = pd.Series(np.arange(40) * 7 % 24).mask(np.arange(40) == 3)
MONTHS = pd.Series(pd.date_range("2020-01-01", periods=40, freq="MS")).mask(STEPS.isna())
INSTANTS = (MONTHS + pd.to_timedelta(STEPS, "h")).dt.tz_localize("UTC")
SPANS = pd.to_timedelta(STEPS, "h")
TIMES = STEPS.map(lambda hour: datetime.time(int(hour)), na_action="ignore")
BOOLEANS = (STEPS > 11).astype("boolean").mask(STEPS.isna())
WORDS = STEPS.map(lambda step: "abc"[int(step) % 3], na_action="ignore")
CODES = (STEPS % 3).astype("Int64") + 2**62


def each(cells, convert):
    return cells.astype(object).map(convert, na_action="ignore")


def typed(cells, *dtypes):
    return [cells, *(cells.astype(dtype) for dtype in dtypes)]


MEANINGS = {
    "numbers": [
        *typed(STEPS, "float32", "Int8", "Float64", "int64[pyarrow]", "Sparse[float]", object),
        *typed(each(STEPS, decimal.Decimal), pd.ArrowDtype(pa.decimal128(9, 2))),
        each(STEPS, str),
    ],
    "text": typed(WORDS, object, "string", "category", pd.ArrowDtype(pa.string())),
    "booleans": [*typed(BOOLEANS, object, "bool[pyarrow]", "category"), each(BOOLEANS, str)],
    "codes": [*typed(CODES, "UInt64", "int64[pyarrow]", object, "category", "string")],
    "dates": [
        *typed(MONTHS, "datetime64[s]", "date32[pyarrow]", "timestamp[ms][pyarrow]", "category"),
        *typed(MONTHS.dt.to_period("M"), object),
        MONTHS.dt.date,
        MONTHS.dt.strftime("%Y-%m-%d"),
    ],
    "instants": typed(INSTANTS, object, "timestamp[us, tz=UTC][pyarrow]", "string"),
    "hours": [
        *typed(SPANS, object, "duration[s][pyarrow]", "string"),
        *typed(TIMES, pd.ArrowDtype(pa.time32("s")), pd.ArrowDtype(pa.time64("ns"))),
        each(TIMES, lambda time: time.strftime("%I:%M %p")),
    ],
}


def fit(cells):
    target = pd.DataFrame({"y": np.random.default_rng(0).normal(size=len(cells))})
    table = Table.of(cells.to_frame("a"), target, "point", DataOptions())
    rows = np.arange(len(cells))
    schema = fit_table_schema(table, rows, rows)
    return schema, encode_table(table, schema)


@pytest.mark.parametrize("meaning", MEANINGS)
def test_every_dtype_of_one_meaning_gives_the_same_inputs(meaning):
    schema, expected = fit(MEANINGS[meaning][0])
    assert len(expected.unique(dim=0)) > 2
    for cells in MEANINGS[meaning]:
        assert_close(fit(cells)[1], expected, msg=f"fit on {cells.dtype}")
        assert_close(schema.encode(cells.to_frame("a")), expected, msg=f"later {cells.dtype}")


def test_booleans_and_digits_stand_for_each_other():
    digits = BOOLEANS.astype("Float64")
    for trained, later in (digits, BOOLEANS), (digits, each(BOOLEANS, str)), (BOOLEANS, digits):
        schema, expected = fit(trained)
        assert_close(schema.encode(later.to_frame("a")), expected)


def test_instants_in_several_zones():
    schema, expected = fit(INSTANTS)
    zones = each(INSTANTS, lambda time: time.tz_convert("Asia/Tokyo" if time.hour % 2 else "EST"))
    assert_close(schema.encode(zones.to_frame("a")), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [(MONTHS, "holds dates, but held numbers"), ([[1], [2]], "lists"), ([1, np.inf], "infinity")],
)
def test_a_column_of_the_wrong_kind_is_named(cells, message):
    with pytest.raises(bnn.InputError, match=f"column 'a'.*{message}"):
        fit(STEPS)[0].encode(pd.DataFrame({"a": cells}))


def test_the_documented_server_encodes_as_the_schema_does():
    frame = pd.DataFrame({"gene": np.resize(["AA", "Aa", "aa", "Other", "OTHER"], 40)})
    frame["gas"] = STEPS.fillna(-999)
    frame["departs"] = each(TIMES, str)
    frame["paris"] = INSTANTS.dt.tz_convert("Europe/Paris")
    frame["offset"] = each(INSTANTS, lambda time: time.tz_convert("-03:30").isoformat())
    frame["sold"] = each(MONTHS.fillna(pd.Timestamp("1900-01-01")), pd.Timestamp.isoformat)
    target = pd.DataFrame({"y": np.random.default_rng(0).normal(size=40)})
    table = Table.of(frame, target, "point", DataOptions(missing=["-999", "32767", "1900-01-01"]))
    schema = fit_table_schema(table, np.arange(40), np.arange(40))
    assert schema.features[-1].days.missing == ["1900-01-01"]

    (code,) = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs/guides/saving.md").read_text(), re.DOTALL
    )
    server = {}
    exec(re.sub(r"(?m)^(session =|notes =|import onnxruntime).*", "", code), server)
    later = frame.assign(paris=each(INSTANTS, pd.Timestamp.isoformat))
    later["offset"] = later["paris"]
    rows = later.astype(object).where(later.notna(), None).to_dict("records")
    entries = [entry for column in schema.features for entry in column.described()]
    served = [[server["encode"](row[entry["column"]], entry) for entry in entries] for row in rows]
    assert np.allclose(np.array(served, float), encode_table(table, schema), atol=1e-5)
