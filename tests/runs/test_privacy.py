"""What users share holds none of their rows, and a run finds its rows again."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.data.images import feature_cache
from bayesnn.data.images.backbones import Backbone, Extractor
from bayesnn.runs.rows import read_splits
from bayesnn.sklearn import BayesianRegressor
from tests.helpers import write_photos

TABLE = "--data=t.csv", "--target=pay", "--model=table", "--components=2", "--hidden=4"
TABLE = *TABLE, "--beta=0.1", "--epochs=2", "--out=run", "--no-progress"
PHOTOS = "--data=photos", "--backbone=wavelets", "--beta=1", "--epochs=2", "--out=run"


def staff():
    """Each name is in one row, but for one whose row was pasted six times."""
    generator = np.random.default_rng(0)
    names = np.where(np.arange(120) < 30, [f"zq{i:02}" for i in range(120)], "clerk")
    debt, pay = generator.integers(10**6, 10**7, (2, 120))
    table = pd.DataFrame({"who": names, "debt": debt, "x": generator.normal(size=120), "pay": pay})
    return pd.concat([table, table.iloc[[0] * 5]], ignore_index=True)


def cells_in(content, table):
    cells = [*table.who[:30], *map(str, table.debt), *map(str, table.pay)]
    # Any seven digits turn up inside some long fraction or address, now and then.
    words = re.findall(rb"zq\d\d|(?<![\d.])\d+", re.sub(rb"(?<=\d),(?=\d{3})", b"", content))
    return set(cells) & {word.decode() for word in words}


def stored(folder="run"):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def test_a_run_and_its_report_hold_no_cell_unless_asked(cli):
    (table := staff()).to_csv("t.csv", index=False)
    cli("train", *TABLE)
    cli("evaluate", "run", "--num-samples=2", "--show-data")
    for name in "report.html", "metrics.json":
        assert len(cells_in(Path("run", name).read_bytes(), table)) > 5
    cli("evaluate", "run", "--num-samples=2")
    texts = [path.read_bytes() for path in stored() if path.suffix != ".png"]
    # A figure in base 64 holds any four letters, now and then.
    assert cells_in(re.sub(rb'base64,[^"]*', b"", b"".join(texts)), table) == set()
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (
        f'<th scope="row">{metrics["galleries"]["mistakes"][0]["name"]}</th>'
        in Path("run/report.html").read_text()
    )

    x = bnn.open_run("run").schema.encode(table)[:, -2:].flatten()
    tensors = [
        t for path in stored() if path.suffix == ".safetensors" for t in load_file(path).values()
    ]
    assert not any(torch.isin(tensor, x).any() for tensor in tensors if tensor.dtype == x.dtype)


def test_an_estimator_holds_no_cell_even_in_its_bins(monkeypatch):
    monkeypatch.setattr("bayesnn.pipeline.defaults._DESIGNS_BY_ROWS", {0: "binned:0.1"})
    table = staff()
    model = BayesianRegressor(epochs=1, components=2, hidden=[4], progress=False)
    model.fit(table.drop(columns="pay"), table.pay)
    content, fitted = pickle.dumps(model), model.model_
    assert cells_in(content, table) == set()
    numbers = table[["debt", "x", "pay"]].to_numpy(float).ravel()
    assert not any(number.byteswap().tobytes() in content for number in numbers)
    edges = torch.tensor([edge for each in fitted.info.designs[0].edges for edge in each])
    assert len(edges) > 10
    assert not torch.isin(edges, fitted.schema.encode(table)[:, -2:]).any()


def test_text_that_only_names_a_group_is_not_stored():
    who, (x, y) = np.arange(240) // 6, np.random.default_rng(0).normal(size=(2, 240))
    frame = pd.DataFrame({"mail": [f"zq{each}@example.com" for each in who], "n": 7 * who, "x": x})
    model = BayesianRegressor(epochs=1, components=2, hidden=[4], progress=False)
    assert b"example.com" not in pickle.dumps(model.fit(frame, y, groups=who))
    assert [column.name for column in model.model_.schema.features] == ["x"]


def test_the_data_is_read_again_and_must_be_the_same(cli, train):
    train()
    run = bnn.open_run("run")
    before = read_splits(Path("run"), run.config, run.info)
    Path("t.csv").rename("moved.csv")
    cli("evaluate", "run", fails_with="give its place with --data")
    cli("train", "--out=run", "--resume", "--epochs=3", fails_with="give its place with --data")
    cli("predict", "run", "moved.csv", "--conformal", "--out=out.csv")

    Path("t.csv").write_text(Path("moved.csv").read_text().replace("town", "farm", 1))
    for flags in [], ["--data=t.csv"]:
        cli("evaluate", "run", *flags, fails_with="differs from the data")
    cli("train", "--out=run", "--resume", "--epochs=3", "--data=moved.csv")
    run = bnn.open_run("run")  # It now knows the new place.
    after = read_splits(Path("run"), run.config, run.info)
    assert_close([after.train, after.val, after.test], [before.train, before.val, before.test])


@pytest.mark.slow
def test_photos_are_named_and_their_features_cached_outside_the_run(cli, monkeypatch):
    paths = write_photos("photos")
    cli("train", *PHOTOS)
    features = bnn.open_run("run").schema.encode_photos(paths)
    model = bnn.load("run").model
    seen = model.rotation(model.length(features))
    for tensor in load_file("run/weights.safetensors").values():
        for rows in [tensor, tensor.T] if tensor.ndim == 2 else [tensor.reshape(1, -1)]:
            if rows.shape[1] == seen.shape[1]:
                assert (
                    torch.cdist(*map(torch.nn.functional.normalize, (rows.float(), seen))).min()
                    > 0.01
                )

    with monkeypatch.context() as patch:
        patch.setattr(Extractor, "features", None)
        cli("train", "--out=run", "--resume", "--epochs=3")
    shutil.rmtree("cache")
    for flags, count in (["--show-data"], 10), ([], 0):
        cli("evaluate", "run", "--num-samples=2", *flags)
        page = Path("run/report.html").read_text()
        assert page.split('id="least_sure"')[1].split("<h2")[0].count("<img") == min(count, 9)
        assert Path("run/figures/epistemic.png").exists() == bool(count)
    assert "red/" in page

    shutil.rmtree("cache")
    Path("photos").rename("moved")
    cli("predict", "run", "moved", "--conformal", "--out=out.csv")
    Path("moved/red/0.png").write_bytes(Path("moved/red/2.png").read_bytes())
    cli("evaluate", "run", "--data=moved", fails_with="differs from the data")


def test_the_cache_keeps_the_latest_within_its_size(monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 10_000)
    backbone = Backbone(name="wavelets")
    for name in "abc":
        feature_cache.store(name, backbone, torch.zeros(1000), [])
    assert sum(path.stat().st_size for path in stored("cache")) <= 10_000
    assert feature_cache.fetch("c", backbone) is not None
    assert len(stored("cache")) == 2


@pytest.mark.slow
def test_a_run_among_its_own_images_can_be_evaluated_twice(cli):
    write_photos("photos")
    cli("train", "--data=photos", "--model=mlp", "--beta=1", "--epochs=1", "--out=photos/run")
    for count in 2, 3:
        assert "Accuracy" in cli("evaluate", "photos/run", f"--num-samples={count}")
