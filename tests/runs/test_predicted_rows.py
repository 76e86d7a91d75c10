"""`predict` on a table: a row for each row, its keys, and what is unusual in it."""

from pathlib import Path

import pandas as pd
import pytest

import bayesnn as bnn


@pytest.fixture
def predict(cli):
    def command(content, *flags, **expected):
        Path("new.csv").write_text(content)
        said = cli("predict", "run", "new.csv", "--out=out.csv", *flags, **expected)
        return None if expected else (pd.read_csv("out.csv", dtype=str).fillna(""), said)

    return command


def test_each_row_gets_a_row_with_its_keys_and_its_unusual_columns(trained, predict):
    trained()
    rows = "007,5,town\n,,\n\n=A1,9999,farm\nd,-999,moon\ne,11,TOWN\n,,\n"
    for _ in range(2):  # The second replaces the first.
        out, said = predict("Key,area,place\n" + rows, "--keep", "key", "area")
    assert list(out)[5:] == ["epistemic", "unusual", "key", "area", "novelty"]
    assert out.key.tolist() == ["007", "", "'=A1", "d", "e"]
    assert out.area.tolist() == ["5", "", "9999", "-999", "11"]
    assert out.unusual.tolist()[:4] == ["", "area; place", "area", "area; place"]
    assert out.unusual[4] in ("", "(combination)")
    assert "3 of 5 row(s) are unlike the training rows, in 'area', 'place'" in said
    predict("area,place\n5,town\n", "--keep=key", fails_with="no column 'key'")
    predict("area,place,std\n5,town,1\n", "--keep=std", fails_with="its own 'std'")


def test_a_changed_unit_or_form_is_named(trained, predict):
    trained()
    table = pd.read_csv("t.csv")
    assert "changed" not in predict(table.to_csv())[1]
    assert "changed" not in predict(table[:3].to_csv())[1]
    assert "'area' are about 0.0" in predict(table.assign(area=table.area / 50).to_csv())[1]
    assert "Most of 'place'" in predict(table.assign(place=table.place.str[0]).to_csv())[1]


def test_a_released_run_flags_far_rows_too(released, predict):
    features = bnn.open_run(released("table")).schema.features
    usual = {c.name: c.mean if hasattr(c, "mean") else c.categories[0] for c in features}
    number = next(c for c in features if hasattr(c, "mean"))
    rows = pd.DataFrame([usual, usual | {number.name: number.mean + 7 * number.std}])
    assert predict(rows.to_csv(index=False))[0].unusual.tolist() == ["", number.name]


def test_the_run_remembers_the_decimal_mark_and_its_dates(train, predict):
    table = pd.read_csv("t.csv").assign(date=pd.date_range("2024-01-01", periods=60))
    table["area"] = [f"{1000 + 100 * value:,.0f}" for value in table.area]
    table["price"] = table.price.astype(int)
    table.to_csv("t.csv", index=False, date_format="%d/%m/%Y")
    train(fails_with="--decimal")
    train("--decimal=point")
    written, plain = (
        predict(f"area,place,date\n{area},town,{date}\n")[0]
        for area, date in (('"1,500"', "02/01/2024"), (1500, "2024-01-02"))
    )
    assert written.equals(plain)


def test_every_row_of_a_parquet_file_counts(trained, cli):
    trained()
    pd.DataFrame({"area": [5, None], "place": ["town", None]}).to_parquet("new.parquet")
    assert "Wrote 2 predictions" in cli("predict", "run", "new.parquet", "--out=out.csv")
