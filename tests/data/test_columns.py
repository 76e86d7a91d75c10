"""What each column is taken for, and what the schema stores of it."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from torch.testing import assert_close

from bayesnn import InputError
from bayesnn.data.options import DataOptions, SplitRules
from bayesnn.data.tables.columns import CategoryColumn
from bayesnn.data.tables.dataset import Table
from bayesnn.data.tables.fitting import fit_scale
from tests.data.helpers import inputs, load, names, table


def test_years_are_no_row_counter():
    path = table(built=1960 + np.arange(60), row=1 + np.arange(60))
    assert names(load(path)) == ["area", "built"]


def test_codes_stay_apart_and_a_merge_is_reported(caplog):
    path = table(code=["1", "01", "001", "1.0"] * 15, grade=["good", "Good", "BAD"] * 20)
    _, code, grade = load(path, categorical="code").schema.features
    assert (code.categories, grade.categories) == (["001", "01", "1"], ["bad", "good"])
    assert "'1' = '1.0'" in caplog.text or "'1.0' = '1'" in caplog.text
    assert "In 'grade', these are read as one category" in caplog.text


@pytest.mark.parametrize(
    ("categories", "codes"), [(["007", "02", "002"], [0, 0, -1, 1]), (["7", "2"], [0, 0, 1, 1])]
)
def test_a_code_may_lose_its_zeros_if_that_is_unambiguous(categories, codes):
    column, cells = CategoryColumn(name="c", categories=categories), ["7", "007", "2", "02"]
    assert column.read(pd.Series(cells, dtype=object), "point", Counter()).tolist() == codes


def test_mixed_codes_are_left_out_but_one_typo_is_an_error(caplog):
    tickets = [f"A/5 {i}" if i % 4 == 0 else str(1000 + 7 * i) for i in range(60)]
    assert names(load(table(ticket=tickets))) == ["area"]
    assert "Left out 'ticket'" in caplog.text
    for strays in ["1O7"], [f"{i} kg" for i in range(9)], [f"<{i}" for i in range(9)]:
        with pytest.raises(InputError, match=f"'{strays[0]}' is not a number"):
            load(table(weight=[*strays, *range(100, 160)][:60]))


def test_numbers_with_one_unit_are_numbers():
    weights = np.arange(60) * 7 % 41 / 2
    clean = load(table(weight=weights))
    expected = inputs("t.csv", clean.schema)
    splits = load(table(weight=[f"{w} kg" for w in weights]))
    assert_close(inputs("t.csv", splits.schema), expected)
    with pytest.raises(InputError, match="lb' is not a number"):
        inputs(table(weight=[f"{w} lb" for w in weights]), splits.schema)


def test_text_cannot_be_regressed():
    with pytest.raises(InputError, match="--task classification"):
        load(table(price=["a", "b"] * 30), task="regression")


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        ("AA Aa aa", "AA Aa aa"),
        ("AaBb AABB aabb", "AABB AaBb aabb"),
        ("a A b", "A a b"),
        ("mW MW kW", "MW kw mW"),
        ("Mb MB", "MB Mb"),
        ("Yes YES no No NO", "no yes"),
        ("Y y N n", "n y"),
        ("ab AB o O+ o+ A", "a ab o o+"),
        ("ny NY CA", "ca ny"),
        ("iPhone IPHONE iphone Pixel", "iphone pixel"),
    ],
)
def test_case_counts_only_where_it_has_a_meaning(cells, categories):
    column = load(table(120, kind=cells.split() * (120 // len(cells.split())))).schema.features[1]
    assert column.categories == categories.split()


def test_a_new_spelling_matches_unless_it_could_mean_two_categories():
    column = load(table(120, kind=["AA", "Aa", "None", "NA", ""] * 24)).schema.features[1]
    cells = pd.Series(["Aa", "aa", "NONE", "NA", "n/a"], dtype=object)
    codes = column.read(cells, "point", Counter())
    matches = [column.categories[code] if code >= 0 else None for code in codes]
    assert matches == ["Aa", None, "none", "NA", ""]


@pytest.mark.parametrize("options", [{}, {"categorical": "who"}])
@pytest.mark.parametrize(("num_rare", "is_unusual"), [(2, True), (60, False)])
def test_a_rare_category_is_not_stored(options, num_rare, is_unusual):
    who = [f"person {i // 2}" if i < num_rare else "ab"[i % 2] for i in range(120)]
    schema = load(table(120, who=who), **options).schema
    column = schema.features[1]
    assert "person" not in schema.model_dump_json()
    codes = column.read(pd.Series(["new"], dtype=object), "point", Counter())
    assert column.is_unusual(codes)[0] == is_unusual


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        ([20_113, 87_000, 199_876], 20_000, 200_000),
        ([37, 9_876], 20, 10_000),
        ([0, 9.3], 0, 10),
        ([-0.31, 4.2], -0.5, 4.5),
    ],
)
def test_a_range_is_rounded_outward_and_keeps_its_sign(values, low, high):
    seen = fit_scale("a", pd.Series(values * 5, dtype=float)).seen
    assert (seen.low, seen.high) == (low, high)


@pytest.mark.parametrize("others", [np.nan, 0.0])
def test_a_lone_cell_is_not_stored(others):
    column = fit_scale("a", pd.Series([123_456.0] + [others] * 99))
    assert (column.mean % 1000, column.std % 1000, column.seen.log_mean) == (0, 0, None)


def test_one_error_names_every_bad_column():
    numbers = list(range(59))
    path = table(a=["x", *numbers], b=["14:05"] * 59 + ["late"], c=[-999] * 9 + numbers[:51])
    with pytest.raises(InputError, match=r"(?s)3 problems.*'a'.*'b'.*'c'"):
        load(path)


@pytest.mark.parametrize(
    ("code", "least"), [(-999, -20), (-200, 600), (9999, 5), (-1, 18), (-99.9, -9)]
)
@pytest.mark.parametrize("name", ["level", "price"])
def test_a_code_for_a_gap_is_read_as_the_user_says(code, least, name):
    values = np.where(np.arange(60) % 6, least + np.arange(60) * 7 % 41, code)
    gaps = load(table(**{name: np.where(values == code, np.nan, values)}))
    expected, path = inputs("t.csv", gaps.schema), table(**{name: values})
    with pytest.raises(InputError, match=f"holds {code} in 10 row.*--missing {code}.*--keep"):
        load(path)
    for missing in code, f"{name}={code}":
        splits = load(path, missing=missing)
        assert_close((splits.train, inputs(path, splits.schema)), (gaps.train, expected))
    assert not any(c.flags_gaps for c in load(path, keep=name).schema.features)


@pytest.mark.parametrize(
    "values", [[-1, 0, 1], range(-1, 29), range(70, 100), [0, 1990, 2005], [9, 19, 29, 99]]
)
def test_what_is_no_code_for_a_gap(values):
    assert "level" in names(load(table(level=np.resize(values, 60))))


@pytest.mark.parametrize("code", ["1900-01-01", "1970-01-01", "2099-12-31"])
@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%Y-%m-%d %H:%M"])
def test_a_date_that_stands_for_a_gap_is_read_as_the_user_says(code, form):
    days = pd.Series(pd.date_range("2020-01-01", periods=60, freq="17D"))
    is_gap = np.arange(60) % 6 == 0
    gaps = load(table(sold=days.mask(is_gap).dt.strftime(form)))
    expected = inputs("t.csv", gaps.schema)
    path = table(sold=days.mask(is_gap, pd.Timestamp(code)).dt.strftime(form))
    with pytest.raises(InputError, match=f"holds {code} in 10 row.*--missing '{code}'.*--keep"):
        load(path)
    for missing in code, f"sold={pd.Timestamp(code):{form}}":
        splits = load(path, missing=missing)
        assert_close((splits.train, inputs(path, splits.schema)), (gaps.train, expected))
    assert not load(path, keep="sold").schema.features[1].days.flags_gaps


@pytest.mark.parametrize(("count", "step"), [(60, "MS"), (20, "YS"), (3, "10YS")])
def test_dates_may_begin_on_a_day_that_is_often_a_code(count, step):
    days = pd.date_range("1970-01-01", periods=count, freq=step).strftime("%Y-%m-%d")
    assert "sold" in names(load(table(sold=np.resize(days, 60))))


def test_a_certificates_encoding_sees_only_the_priors_rows():
    generator, rules = np.random.default_rng(0), SplitRules(encoding_fraction=0.3)
    frame = pd.DataFrame({"a": generator.normal(size=100), "b": generator.integers(9, size=100)})
    frame["b"] = frame["b"].astype(str)
    target = pd.DataFrame({"y": generator.integers(2, size=100)})
    changed = frame.assign(b=frame["b"].where(frame.index < 30, "text"))
    first, second = (
        Table.of(f, target, "point", DataOptions(), rules=rules).fit_columns(np.arange(30))
        for f in (frame, changed)
    )
    assert first == second


def test_numbers_in_two_units_stop_training_and_are_not_left_out():
    weights = [f"{60 + index / 7:.1f} {'lb' if index % 9 else 'kg'}" for index in range(60)]
    with pytest.raises(InputError, match="'weight' holds numbers in kg and lb"):
        load(table(60, weight=weights))
