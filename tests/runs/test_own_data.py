"""Training, evaluating and predicting on the user's own tables, arrays and images."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

from tests.data.helpers import load

QUICK = ("--no-progress", "--out=run", "--beta=0.1", "--lr=0.03")


def houses(count, seed):
    """A large offset, and noise with a std of 20."""
    generator = np.random.default_rng(seed)
    area, is_town = generator.uniform(0, 10, count), generator.integers(2, size=count)
    price = 1e9 + 50 * area + 200 * is_town + generator.normal(0, 20, count)
    return pd.DataFrame({"area": area, "place": np.where(is_town, "town", "farm"), "price": price})


@pytest.mark.slow
def test_regression_end_to_end_in_the_users_units(cli):
    houses(1000, 0).rename(columns={"price": "<b>$_$"}).to_csv("t.csv", index=False)
    flags = "--model=mlp", "--epochs=40", "--lr=0.03", "--out=run", "--no-progress"
    output = cli("train", "--data=t.csv", "--target=<b>$_$", *flags)
    assert "Task: regression" in output
    assert output.count("Held-out NLL of beta") > 1
    cli("evaluate", "run", "--num-samples=8")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["rmse"] == pytest.approx(20, rel=3 / 300**0.5)
    test_rows = houses(1000, 0).iloc[load("t.csv", target="<b>$_$").holdout.test]
    noise = test_rows.price - (1e9 + 50 * test_rows.area + 200 * (test_rows.place == "town"))
    assert metrics["rmse"] == pytest.approx((noise**2).mean() ** 0.5, rel=0.03)
    assert "<b>$" not in Path("run/report.html").read_text()

    new = houses(500, 1)
    new[["price", "place", "area"]].to_csv("new.csv", index=False)
    cli("predict", "run", "new.csv", "--out=out.csv")
    out = pd.read_csv("out.csv").drop(columns="unusual")
    assert list(out) == ["prediction", "std", "lower", "upper", "aleatoric", "epistemic", "novelty"]
    # The truth is known, so each interval's coverage is exact. What varies is the noise's scale,
    # which 128 rows estimate with a relative standard error of 1 / √256.
    truth = stats.norm(1e9 + 50 * new.area + 200 * (new.place == "town"), 20)
    coverage = (truth.cdf(out.upper) - truth.cdf(out.lower)).mean()
    assert stats.norm.ppf((1 + coverage) / 2) == pytest.approx(1.645, rel=3 / 256**0.5)
    assert np.allclose(out.upper - out.lower, 2 * 1.645 * out["std"], rtol=0.02)
    assert np.allclose((out.upper + out.lower) / 2 - out.prediction, 0, atol=1)
    assert np.allclose(out["std"] ** 2, out.aleatoric + out.epistemic)

    # A file that is long and wide enough to be read in several chunks.
    pd.concat([new] * 20).assign(**{f"unused {i}": 0 for i in range(52)}).to_csv("long.csv")
    cli("predict", "run", "long.csv", "--out=chunked.csv")
    chunked, whole = pd.read_csv("chunked.csv")[list(out)], pd.concat([out] * 20)
    # Novelty is a difference of squares in float32, which keeps fewer digits.
    assert np.allclose(chunked.pop("novelty"), whole.pop("novelty"), rtol=0, atol=5e-3)
    is_widened = np.tile(out.novelty > 1.99, 20)
    assert np.allclose(chunked[~is_widened], whole[~is_widened], rtol=1e-4)
    assert np.allclose(chunked[is_widened], whole[is_widened], rtol=1e-2)

    with open("new.csv", "a") as file:
        file.write("1,town,big\n")
    cli("predict", "run", "new.csv", "--out=out.csv", fails_with="line 502, column 'area'")
    cli("predict", "run", "new.csv", "--out=new.csv", fails_with="the input itself")
    cli("predict", "run", "new.csv", "--out=run/history.csv", fails_with="part of a run")
    assert pd.read_csv("out.csv")[list(out)].equals(out)


def test_several_outputs_with_input_dependent_noise(cli):
    generator = np.random.default_rng(0)
    x = generator.uniform(0, 1, 1000)
    np.savez("d.npz", x=x, y=np.c_[generator.normal(0, 0.1 + x), generator.normal(9 * x, 0.5)])
    cli("train", "--data=d.npz", "--model=mlp", "--noise=input", "--epochs=50", *QUICK)
    np.savez("new.npz", x=[0.1, 0.9])
    cli("predict", "run", "new.npz", "--out=out.csv")
    out = pd.read_csv("out.csv")
    assert out.std_y0.tolist() == pytest.approx([0.2, 1.0], rel=0.3)
    assert out.prediction_y1.tolist() == pytest.approx([0.9, 8.1], abs=0.3)
    np.savez("wide.npz", x=np.ones((2, 3)))
    cli("predict", "run", "wide.npz", "--out=out.csv", fails_with="3 columns")


def test_classes_keep_the_users_labels_and_stay_text(cli):
    table = houses(300, 0).replace({"town": "=1+1", "farm": "<i>farm"})
    table.to_csv("t.tsv", sep="\t", index=False)
    assert "Task: classification" in cli(
        "train", "--data=t.tsv", "--target=place", "--model=mlp", "--epochs=60", *QUICK
    )
    cli("predict", "run", "t.tsv", "--out=out.csv")
    out = pd.read_csv("out.csv")
    assert list(out)[:5] == ["prediction", "prob_<i>farm", "prob_=1+1", "aleatoric", "epistemic"]
    assert (out.prediction == table.place.replace("=1+1", "'=1+1")).mean() > 0.97


def test_a_folder_of_images_by_class(cli):
    for name, shade in ("dark", 40), ("light", 200):
        Path("pictures", name).mkdir(parents=True)
        for index in range(15):
            image = Image.new("L", (20 + index, 30), shade + index)
            image.convert(["L", "RGB", "RGBA"][index % 3]).save(f"pictures/{name}/{index:02}.png")
    Path("pictures/dark/notes.txt").touch()
    flags = "--data=pictures", "--epochs=15", "--image-size=16"
    flags += "--channels=4", "--kernel-sizes=3", "--pool-sizes=2"
    assert "Skipped 1 file(s)" in cli("train", *flags, *QUICK)
    cli("predict", "run", "pictures", "--out=out.csv")
    out = pd.read_csv("out.csv")
    assert out.prediction.tolist() == ["dark"] * 15 + ["light"] * 15
    assert out.file[16] == "light/01.png"
    cli("predict", "run", "out.csv", "--out=new.csv", fails_with="out.csv is a table")
    cli("train", "--data=pictures/dark", fails_with="in no class's folder")
    Path("pictures/dark").rename("pictures/Training")
    Path("pictures/light").rename("pictures/testing")
    cli("train", "--data=pictures", fails_with="splits (Training, testing), not classes")
