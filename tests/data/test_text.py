"""Columns of free text."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import HashingVectorizer

import bayesnn as bnn
from bayesnn.data.inputs import read_inputs
from bayesnn.data.schema import Schema
from bayesnn.data.tables.columns import TextColumn
from bayesnn.data.tables.fitting import num_text_buckets
from bayesnn.sklearn import BayesianClassifier
from tests.data.helpers import inputs, load, names, table
from tests.helpers import comments

COUNT = 300
IS_ANGRY = np.arange(COUNT) % 3 == 0
PRICE = 3 * IS_ANGRY + np.random.default_rng(1).normal(size=COUNT)


def people(form):
    parts = np.random.default_rng(0).choice(
        [a + b + "n" for a in "bdjkm" for b in "aeiou"], (COUNT, 3)
    )
    return [form.format(*map(str.title, row), number) for number, row in enumerate(parts)]


def test_text_becomes_scikit_learns_hashed_words_and_none_is_stored():
    texts = comments(IS_ANGRY)
    schema = load(table(COUNT, price=PRICE, note=[text.upper() for text in texts])).schema
    assert names(load("t.csv", drop="area")) == ["note"]
    stored = schema.model_dump_json()
    assert "refund" not in stored.lower()
    assert b"refund" not in pickle.dumps(schema).lower()
    expected = 4 * HashingVectorizer(n_features=512).transform(texts).toarray()
    assert np.allclose(inputs("t.csv", Schema.model_validate_json(stored))[:, 1:], expected)


def test_gaps_are_flagged_and_cells_with_no_words_are_unusual():
    texts = np.where(np.arange(COUNT) % 10, comments(IS_ANGRY), "N/A")
    column = (schema := load(table(COUNT, price=PRICE, note=texts)).schema).features[1]
    pd.DataFrame({"area": 0, "note": ["all new words", "", "4711"]}).to_csv("new.csv", index=False)
    ((x, about),) = read_inputs(Path("new.csv"), schema)
    assert about["unusual"] == ["", "", "note"]
    assert x[1, 1:].tolist() == [0] * 512 + [1]
    assert [column.shown(row[1:].tolist()) for row in x[:2]] == ["(text)", ""]
    assert len(column.described()) == column.width
    assert torch.equal(schema.encode(pd.DataFrame({"area": [0], "note": [np.nan]})), x[1:2])


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a", "{0} {1} {2}"),
        ("a", "{0}, Mr. {1} {2}"),
        ("a", "{0}.{1}@{2}.com"),
        ("a", "{0} {1} <{0}.{1}@{2}.com>"),
        ("a", "{3} {0} Street, {1} {2}"),
        ("a", "https://{0}.org/{1}/{2}"),
        ("a", "ab-{3} cd-{3} ef-{3}"),
        ("Full name", "{0} {1} van der {2}berg de la rosa"),
    ],
)
def test_names_and_codes_are_left_out(name, form, caplog):
    assert names(load(table(COUNT, **{name: people(form)}))) == ["area"]
    assert "as with an ID or a name" in caplog.text


def test_flags_decide_otherwise_and_long_labels_stay_categories():
    def kind(**options):
        return type(load("t.csv", **options).schema.features[-1]).__name__

    table(COUNT, title=people("{0} {1} {2}"))
    assert kind(keep="title") == "TextColumn"
    table(COUNT, price=PRICE, note=np.where(IS_ANGRY, "I want a refund", comments(IS_ANGRY)))
    assert (kind(), kind(categorical="note")) == ("TextColumn", "CategoryColumn")
    table(COUNT, note=np.resize(comments(IS_ANGRY[:25]), COUNT))
    assert kind(keep="note") == "CategoryColumn"


def test_text_without_spaces_is_read_by_its_characters():
    rows = np.random.default_rng(0).choice(list("送货很快质量不错价格便宜"), (COUNT, 9))
    texts = ["".join(row) + "退款" * int(flag) for row, flag in zip(rows, IS_ANGRY, strict=True)]
    assert names(load(table(COUNT, price=PRICE, note=texts))) == ["area", "note"]


def test_useless_text_is_left_out_unless_other_columns_only_hide_its_use(caplog):
    texts, area = comments(IS_ANGRY), np.random.default_rng(2).normal(size=COUNT)
    assert names(load(table(COUNT, note=texts))) == ["area"]
    assert "its words say nothing of the target" in caplog.text
    assert names(load("t.csv", keep="note")) == ["area", "note"]
    assert names(load(table(COUNT, area=area, price=50 * area + PRICE, note=texts))) == [
        "area",
        "note",
    ]


def test_text_is_no_id_and_rows_that_share_it_stay_together():
    texts = np.repeat(comments(IS_ANGRY[:100]), 3)
    splits = load(table(COUNT, price=np.repeat(PRICE[:100], 3) + PRICE / 100, note=texts))
    assert isinstance(splits.schema.features[1], TextColumn)
    assert splits.known is None
    assert not set(texts[splits.holdout.train]) & set(texts[splits.holdout.test])
    customer = np.random.default_rng(0).permutation(COUNT) // 3
    path = table(COUNT, price=np.repeat(PRICE[:100], 3) + PRICE / 100, note=texts, user_id=customer)
    assert "'user_id'" in load(path).grouping.note


def test_leaks_are_found_beside_text_and_in_its_gaps():
    with pytest.raises(bnn.InputError, match="'area' is an exact function"):
        load(table(COUNT, price=PRICE, area=2 * PRICE, note=comments(IS_ANGRY)))
    with pytest.raises(bnn.InputError, match="'note' is an exact function"):
        load(table(COUNT, price=IS_ANGRY, note=np.where(IS_ANGRY, comments(IS_ANGRY), "")))


def test_many_rows_or_columns_get_fewer_buckets():
    sizes = (1000, 1), (1000, 3), (10**6, 1), (1000, 100)
    assert [num_text_buckets(*size) for size in sizes] == [512, 128, 64, 16]


@pytest.mark.filterwarnings("ignore::bayesnn.ConvergenceWarning")
def test_a_new_word_does_not_make_a_row_novel_and_a_wild_number_does():
    generator = np.random.default_rng(0)
    y = generator.random(300) < 0.2
    frame = pd.DataFrame({"x": generator.normal(size=300), "note": comments(y)})
    small = {"components": 2, "hidden": 4, "epochs": 5, "beta": 0.1, "progress": False}
    model = BayesianClassifier(**small).fit(frame, y)
    assert model.model_.schema.features[-1].width > 100
    assert np.median(model.novelty(frame.assign(note=frame.note + " cheers"))) < 1.5
    assert model.novelty(frame.assign(x=30.0)).min() > 2
