import logging
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bayesnn import InputError
from bayesnn.data.tables.dates import is_date_column, to_dates
from tests.data.helpers import inputs, load

SPELLINGS = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y%m%d",
    "%Y%m%dT000000",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%y",
    "%d-%b-%y",
    "%d %B %Y",
    "%b %d, %Y",
    "%A, %B %d, %Y",
    "%m/%d/%Y 12:00 AM",
    "%Y-%m-%dT00:00:00.000+02:00",
    "%Y-%m-%d 00:00 CET",
]


def text(*cells):
    return pd.Series(cells, dtype=object)


def save(dates, spelling="%Y-%m-%d", name="t.csv", price=None):
    price = np.arange(len(dates)) * 7 % 13 + 0.5 if price is None else price
    pd.DataFrame({"date": dates.strftime(spelling), "price": price}).to_csv(name, index=False)
    return name


@given(st.dates(pd.Timestamp("1969").date(), pd.Timestamp("2068").date()))
def test_a_date_reads_back_in_every_spelling(date):
    for spelling in SPELLINGS:
        order = "day" if spelling.startswith("%d") else "month"
        assert to_dates(text(date.strftime(spelling)), order)[0] == pd.Timestamp(date)


@pytest.mark.parametrize(
    "cell", ["May", "12", "1.2.10", "2019-20", "2023-13-01", "31/02/2024", "10:30", "A/5 12", "1-2"]
)
def test_what_is_no_date(cell):
    assert not is_date_column(text(cell))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_inputs(spelling):
    dates = pd.date_range("2023-01-01", periods=40)
    clean = load(save(dates, name="clean.csv"))
    assert_close(load(save(dates, spelling)).train, clean.train)
    assert_close(inputs("t.csv", clean.schema), inputs("clean.csv", clean.schema))


def test_a_spreadsheets_day_numbers_are_dates_under_a_name_that_says_so():
    cells = text("45292", "45292.25")
    assert to_dates(cells, "auto").tolist() == [pd.Timestamp(2024, 1, 1, hour) for hour in (0, 6)]
    names = {"sale_date": True, "saleDate": True, "income": False, "candidate": False}
    assert {name: is_date_column(cells.rename(name)) for name in names} == names


def test_a_linear_model_finds_the_trend_the_weekday_and_the_season():
    dates = pd.date_range("2021-01-01", periods=900)
    days = np.arange(900)
    sales = 0.1 * days + 40 * (dates.day_of_week == 6) + 10 * np.sin(2 * np.pi * days / 365.2425)
    splits = load(save(dates, price=sales))
    (x, y), (x_test, y_test) = splits.train, splits.test
    weights = torch.linalg.lstsq(x.double(), y.double(), driver="gelsd").solution
    assert_close(x_test.double() @ weights, y_test.double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("frequency", "cycles"),
    [("h", ["day"]), ("7h", ["day", "week"]), ("D", ["week"]), ("W", []), ("MS", ["year"])],
)
def test_a_cycle_needs_dates_that_are_fine_and_long_enough(frequency, cycles):
    dates = pd.date_range("2023-01-01", periods=40, freq=frequency)
    assert load(save(dates, "%Y-%m-%d %H:%M")).schema.features[0].cycles == cycles


def test_the_order_is_proved_named_or_remembered_and_never_guessed():
    firsts = pd.date_range("2020-01-01", periods=40, freq="MS")
    clean = load(save(firsts, name="clean.csv"))
    year = pd.date_range("2020-01-01", periods=12, freq="MS").repeat(3)
    with pytest.raises(InputError, match=r"line 5, column 'date': '01/02/2020'.*--date-order"):
        load(save(year, "%d/%m/%Y"))
    save(firsts, "%d/%m/%Y")
    with pytest.raises(InputError, match="--date-order"):
        inputs("t.csv", clean.schema)
    named, expected = load("t.csv", date_order="day").schema, inputs("clean.csv", clean.schema)
    assert_close(inputs("t.csv", named), expected)
    assert_close(inputs("t.csv", clean.schema, date_order="day"), expected)
    late = pd.date_range("2020-01-01", periods=20)
    assert_close(inputs(save(late, "%m/%d/%Y"), named), inputs(save(late), named))


@pytest.mark.parametrize(
    ("start", "frequency", "spelling"), [("1945", "400D", "%d/%m/%y"), ("2024", "D", "%y-%m-%d")]
)
def test_unclear_two_digit_years_are_refused(start, frequency, spelling):
    with pytest.raises(InputError, match="write it with four digits"):
        load(save(pd.date_range(start, periods=50, freq=frequency), spelling))


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"])
@pytest.mark.parametrize("frequency", ["MS", "QS"])
def test_regular_dates_show_their_order(spelling, frequency):
    dates = pd.date_range("2010-01-01", periods=40, freq=frequency)[np.arange(40) * 7 % 40]
    assert_close(load(save(dates, spelling)).train, load(save(dates, name="clean.csv")).train)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H",
        "%Y-%m-%dT%H",
        "%Y%m%d%H",
        "%d/%m/%Y %I %p",
        "%d.%m.%Y %Hh",
        "%d/%m/%Y %H.%M.%S",
    ],
)
def test_a_date_with_an_hour(spelling):
    dates = pd.date_range("2024-03-20", periods=48, freq="h")
    cells = text(*dates.strftime(spelling))
    assert is_date_column(cells)
    assert to_dates(cells, "auto").tolist() == dates.tolist()


def test_a_period_is_its_first_day():
    dates = to_dates(text("Apr-24", "2024Q2", "2024-W14", "2024-04"), "auto")
    assert set(dates) == {pd.Timestamp("2024-04-01")}


def test_one_instant_has_one_encoding():
    times = pd.date_range("2024-01-01", periods=60, freq="5h")
    schema = load(save(times, "%Y-%m-%dT%H:%M+02:00")).schema
    cells = [
        "2024-01-03 06:00",
        "2024-01-03T04:00Z",
        "2024-01-02 20:00-0800",
        "2024-01-02 23:00 EST",
    ]
    typed = pd.DataFrame({"date": [pd.Timestamp("2024-01-03 13:00", tz="Asia/Tokyo")]})
    x = schema.encode(pd.DataFrame({"date": cells}))
    assert_close(x, schema.encode(typed).expand_as(x))


def test_an_offset_needs_the_zone_of_training_times_that_named_none():
    times = pd.date_range("2024-01-01", periods=60, freq="5h")
    schema = load(save(times, "%Y-%m-%d %H:%M", "local.csv")).schema
    later = save(times.tz_localize("Europe/Paris").tz_convert("Asia/Tokyo"), "%Y-%m-%d %H:%M%z")
    with pytest.raises(InputError, match="--time-zone"):
        inputs(later, schema)
    assert_close(inputs(later, schema, time_zone="Europe/Paris"), inputs("local.csv", schema))
    assert_close(
        inputs(later, load("local.csv", time_zone="CET").schema), inputs("local.csv", schema)
    )


def test_dates_in_both_orders_are_refused():
    with pytest.raises(InputError, match=r"line 1.*'01/31/2024' has the month first"):
        to_dates(text("31/01/2024", "01/31/2024"), "auto")
    with pytest.raises(InputError, match="has the day first"):
        load(save(pd.date_range("2024", periods=40), "%d/%m/%Y"), date_order="month")


def test_codes_that_only_sometimes_look_like_dates_are_none():
    assert not is_date_column(text(*(f"20{year:02}-{year + 1:02}" for year in range(4, 16))))
    assert not is_date_column(text(*map(str, range(20240101, 20240150))))


def test_a_placeholder_is_a_gap():
    dates = to_dates(text("9999-12-31", "0001-01-01", "2024-03-31"), "auto")
    assert dates.isna().tolist() == [True, True, False]


def test_gaps_and_cells_that_are_no_dates_are_reported(caplog):
    caplog.set_level(logging.INFO)
    schema, notes = load(save(pd.date_range("2023-01-01", periods=40))).schema, Counter()
    assert "to 2023-02-09; using their trend, weekday" in caplog.text
    x = schema.encode(pd.DataFrame({"date": [None, "soon", "2023-01-02"]}), notes=notes)
    assert not x[:2].any()
    assert_close(
        x[2:], schema.encode(pd.DataFrame({"date": [pd.Timestamp("2023-01-02", tz="EST")]}))
    )
    assert notes["cell(s) in 'date' with no date, such as 'soon' at line 1, read as gaps"] == 1
