import datetime

import numpy as np
import pandas as pd
import pytest

import bayesnn as bnn
from bayesnn.data.cells import as_cells
from bayesnn.data.features import category_keys
from bayesnn.data.frames import FrameForm

NOON = pd.Series(pd.to_datetime(["2024-01-01 12:00", None], utc=True))


def read(later, trained=None):
    form = FrameForm(pd.DataFrame({"a": later if trained is None else trained}))
    return as_cells(form.apply(pd.DataFrame({"a": later})))["a"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pd.to_timedelta(["36h", None]), 1.5),
        ([datetime.time(6, 30), None], 6.5),
        ([True, None], 1),
        (pd.Series([np.float32(2), pd.NA], dtype=object), 2),
    ],
)
def test_a_typed_cell_is_a_number(cells, expected):
    assert read(cells).tolist() == pytest.approx([expected, np.nan], nan_ok=True)


@pytest.mark.parametrize("dtype", [None, object])
def test_an_instant_is_the_same_in_any_zone(dtype):
    later = pd.Series(NOON.dt.tz_convert("Asia/Tokyo"), dtype=dtype)
    assert read(later, NOON)[0].hour == 12


def test_pandas_categories_stay_apart_however_they_come_later():
    labels = ["NA", "a", "A", "b", None]
    keys = category_keys(read(labels, pd.Categorical(labels)), "point")
    assert keys.is_unique
    assert keys.equals(category_keys(read(pd.Categorical(labels)), "point"))


@pytest.mark.parametrize(
    ("cells", "message"),
    [(NOON, "holds dates, but held numbers"), ([[1], [2]], "lists"), ([1, np.inf], "infinity")],
)
def test_a_column_of_the_wrong_kind_is_named(cells, message):
    with pytest.raises(bnn.InputError, match=f"column 'a'.*{message}"):
        read(cells, [1.0, 2.0])
