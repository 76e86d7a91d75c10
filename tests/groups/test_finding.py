import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score as agreement

from bayesnn import InputError
from bayesnn.groups import ids
from bayesnn.groups.finding import image_groups, table_groups
from tests.groups.tables import Customers, rows


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def groups_of(x, y, num_classes=0):
    frame = pd.DataFrame(x).rename(columns=str)
    kinds = {
        name: float if cells.dtype.kind in "if" else "category" for name, cells in frame.items()
    }
    return table_groups(frame.astype(kinds), np.asarray(y, float)[:, None], num_classes)


@pytest.mark.parametrize(
    ("width", "jitter"), [(1, 0), (1, 1e-3), (6, 0), (6, 1e-6), (6, 0.02), (40, 0.1), (300, 1e-3)]
)
def test_exact_and_near_copies(generator, width, jitter):
    x, y = rows(generator, 100, width)
    truth = generator.permutation(np.repeat(np.arange(100), generator.integers(1, 8, 100)))
    groups = groups_of(x[truth] + jitter * generator.normal(size=x[truth].shape), y[truth])
    assert agreement(groups.copies, truth) > 0.95
    assert (groups.ids == groups.copies).all()


def test_a_serial_number_or_a_category_does_not_hide_near_copies(generator):
    x, y = rows(generator, 50)
    truth = np.tile(np.arange(50), 3)
    frame = pd.DataFrame(x[truth] * (1 + 1e-4 * generator.normal(size=(150, 6))))
    frame = frame.assign(line=np.arange(150), kind=generator.choice(["a", "b"], 50)[truth])
    assert agreement(groups_of(frame, y[truth]).copies, truth) == 1


def test_a_discrete_table_that_was_appended_to_itself(generator):
    x, y = generator.integers(0, 2, (100, 8)), generator.integers(0, 2, 100)
    copies = groups_of(np.tile(x, (3, 1)), np.tile(y, 3), 2).copies.reshape(3, 100)
    assert (copies == copies[0]).all()


@pytest.mark.parametrize("sizes", [(6,), (2,), (1, 1, 1, 9)])
@pytest.mark.parametrize("levels", [(10**6,) * 2, (60, 2, 50, 5, 30), (2,) * 25])
def test_rows_that_agree_in_many_columns(generator, levels, sizes):
    truth = np.repeat(np.arange(200), generator.choice(sizes, 200))
    traits = generator.integers(0, levels, (200, len(levels)))
    per_row = generator.normal(size=len(truth)), generator.integers(0, 3, len(truth))
    groups = groups_of(
        np.column_stack([traits[truth], *per_row]), generator.normal(size=len(truth))
    )
    assert agreement(groups.ids, truth) > 0.95
    assert set(groups.key) <= set(map(str, range(len(levels))))
    assert groups.copies.max() + 1 == len(truth)


@pytest.mark.parametrize(
    ("name", "as_text"), [("customer_id", False), ("PatientNo", False), ("who", True), ("k", False)]
)
def test_a_repeating_id(generator, name, as_text):
    x, y, who = Customers(generator, 80).rows(5)
    codes = generator.permutation(80)[who]
    frame = pd.DataFrame({"amount": x[:, -1], name: codes.astype(str) if as_text else codes})
    groups = groups_of(frame, y)
    assert (groups.key, groups.is_id, agreement(groups.ids, who)) == ((name,), True, 1)
    assert f"The 400 rows fall into 80 groups: 400 share {name!r}" in groups.describe()


def test_a_number_with_a_trend_tells_groups_and_is_no_mere_name(generator):
    x, y, who = Customers(generator, 80).rows(5)
    groups = groups_of(np.c_[(1e7 * x[:, 0]).round(), x[:, -1]], y)
    assert (groups.key, groups.is_id, agreement(groups.ids, who)) == (("0",), False, 1)


@pytest.mark.parametrize("other", ["order_id", "product_id", "item", "shop_id"])
def test_a_second_id_does_not_hide_the_customer(generator, other):
    x, y, who = Customers(generator, 100).rows(6)
    ids = {
        "order_id": np.arange(600) // 2,
        "product_id": generator.integers(0, 10, 600),
        "item": generator.integers(0, 200, 600).astype(str),
        "shop_id": who // 10,
    }[other]
    y = y + generator.normal(0, 0.7, 300)[pd.factorize(ids)[0]]
    assert agreement(groups_of(pd.DataFrame(x).assign(**{other: ids}), y).ids, who) == 1


def test_rows_that_nearly_agree_in_some_columns(generator):
    x, y, who = Customers(generator, 100).rows(6)
    assert agreement(groups_of(x + 2e-3 * generator.normal(size=x.shape), y).ids, who) == 1


def test_guests_and_gaps_are_no_group(generator):
    names = [*map(str, np.repeat(np.arange(50), 3)), *["guest"] * 200, *[None] * 10]
    frame = pd.DataFrame({"user": names, "x": generator.normal(size=360)})
    assert groups_of(frame, generator.normal(size=360)).ids.max() + 1 == 260


def independent_tables(generator):
    x, y = rows(generator, 1500)
    yield x, y, 0
    yield x[:, :1], x[:, 0] ** 2, 0
    yield (5 * x[:, :2] + x[:, 2:4]).round(1), y, 0
    yield np.exp(3 * x[:, :1]), y > 0, 2
    yield np.exp(4 * x[:, :3]), y, 0
    answers = generator.integers(0, 2, (1500, 5))
    yield answers, answers[:, 0] ^ (generator.random(1500) < 0.2), 2
    parts = generator.integers(0, 60, (1500, 2))
    yield np.c_[parts, parts.sum(1), 1.8 * parts[:, 0] + 32, x[:, 0]], y, 0
    yield *datasets.make_blobs(600, 4, centers=10, cluster_std=0.1, random_state=0), 10
    yield *datasets.load_digits(return_X_y=True), 10
    yield *datasets.load_diabetes(return_X_y=True), 0


def test_independent_rows_stay_apart(generator):
    assert {groups_of(*table).describe() for table in independent_tables(generator)} == {""}


def test_images(generator):
    images, truth = generator.random((40, 3, 12, 12)), np.tile(np.arange(40), 5)
    assert image_groups(images).describe() == ""
    for noise in 0, 0.02:
        copies = images[truth] + noise * generator.normal(size=images[truth].shape)
        assert agreement(image_groups(copies, 2).ids, truth) == 1
    # Noise around one picture for each class makes no copies.
    classes = images[truth % 10] + 0.02 * generator.normal(size=images[truth].shape)
    assert image_groups(classes, 10).describe() == ""


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_merged_groups_are_those_that_a_chain_of_rows_joins(pairs):
    first, second = np.array(pairs).T
    joined = (first[:, None] == first) | (second[:, None] == second)
    for k, i, j in itertools.product(range(len(pairs)), repeat=3):
        joined[i, j] |= joined[i, k] & joined[k, j]
    merged = ids.merged(first, second)
    assert ((merged[:, None] == merged) == joined).all()


def test_copies_leave_a_standard_error_as_it_was(generator):
    values, groups = generator.normal(size=50), np.tile(np.arange(50), 4)
    assert ids.standard_error(values[groups], groups) == pytest.approx(values.std() / 50**0.5)
    assert ids.effective_size(groups) == 50


@pytest.mark.parametrize(
    ("groups", "message"), [([1, 2], "each of the 3"), ([1, None, 2], "at position 1")]
)
def test_bad_labels_are_refused(groups, message):
    with pytest.raises(InputError, match=message):
        ids.read_groups(groups, 3)
