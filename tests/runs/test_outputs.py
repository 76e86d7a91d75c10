"""An output has the format that its name says, and the user's edits to it are kept."""

import json
import shutil
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from bayesnn.runs.table_files import writer_for
from tests.helpers import ROOT, snapshot, write_digits

TEXTS = ["007", "=A1+1", "#N/A", 'a,"b"\tc', "+cmd", "é", "a\rb"]
READERS = {
    "csv": lambda path: pd.read_csv(path, dtype={"key": str}, na_filter=False),
    "tsv": lambda path: pd.read_csv(path, sep="\t", dtype={"key": str}, na_filter=False),
    "xlsx": lambda path: pd.read_excel(path, dtype={"key": object}, na_filter=False),
    "parquet": pd.read_parquet,
    "json": lambda path: pd.read_json(path, dtype=False),
    "jsonl": lambda path: pd.read_json(path, dtype=False, lines=True),
}


@pytest.fixture
def predict(trained, cli):
    trained("--beta=1")

    def command(out, *flags, source="t.csv", **expected):
        return cli("predict", "run", source, f"--out={out}", *flags, **expected)

    return command


@pytest.mark.parametrize(
    "ending", [*READERS, "XLSX", "Parquet", "csv.gz", "CSV.GZ", "tsv.bz2", "json.xz"]
)
def test_each_format_holds_the_same_numbers_and_the_users_text(predict, monkeypatch, ending):
    pd.read_csv("t.csv")[: len(TEXTS)].assign(key=TEXTS).to_parquet("new.parquet")
    predict("plain.csv", source="new.parquet")
    monkeypatch.setattr("bayesnn.data.inputs._ROWS_AT_ONCE", 4)
    for _ in range(2):
        predict(f"p.{ending}", "--keep=key", source="new.parquet")
    kind = ending.lower().partition(".")[0]
    table, expected = READERS[kind](f"p.{ending}"), pd.read_csv("plain.csv")
    assert list(table) == [*list(expected)[:-1], "key", "novelty"]
    assert table.iloc[:, :6].to_numpy() == pytest.approx(expected.iloc[:, :6].to_numpy(), rel=1e-4)
    quoted = [f"'{text}" if text[0] in "=+" else text for text in TEXTS]
    in_xml = [text.replace("\r", "\n") for text in TEXTS]  # XML has one kind of line break.
    assert table.key.tolist() == {"csv": quoted, "tsv": quoted, "xlsx": in_xml}.get(kind, TEXTS)


def test_no_cell_of_a_workbook_is_a_formula(predict):
    rows = pd.read_csv("t.csv")[:2].assign(**{"=B1": ["=A1", "a\x07b"]})
    rows.to_parquet("new.parquet")
    predict("p.xlsx", "--keep==B1", source="new.parquet")
    *_, column, _ = openpyxl.load_workbook("p.xlsx").active.columns
    assert [cell.value for cell in column] == ["=B1", "=A1", r"a\x07b"]
    assert {cell.data_type for cell in column} == {"s"}


def test_a_workbook_refuses_what_it_would_cut_short(predict):
    pd.read_csv("t.csv")[:1].assign(key="x" * 40_000).to_parquet("new.parquet")
    predict("p.xlsx", "--keep=key", source="new.parquet", fails_with="32,767 characters")
    assert not Path("p.xlsx").exists()


def test_an_unbounded_interval_is_valid_in_json_and_in_a_workbook():
    for path in Path("p.json"), Path("p.xlsx"):
        writer_for(path)([pd.DataFrame({"upper": [float("inf")]})], path)
    assert json.loads(Path("p.json").read_text(), parse_constant=pytest.fail)[0]["upper"] is None
    assert pd.read_excel("p.xlsx").upper[0] == float("inf")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *((f"predict run t.csv --out=p{end}", "use .csv") for end in ("", ".xls", ".xlsx.gz")),
        ("export run --out=model.pt", "end its name in .onnx"),
        ("train --data=t.csv --out=model.ONNX", "a run is a folder"),
        ("certify --data=t.csv --out=bound.json", "a run is a folder"),
    ],
)
def test_a_wrong_ending_is_refused_before_anything_is_read(cli, command, message):
    Path("t.csv").touch()
    cli(*command.split(), fails_with=message)
    assert list(Path().iterdir()) == [Path("t.csv")]


def test_edited_predictions_are_replaced_only_with_overwrite(predict):
    path = Path("p.csv")
    path.touch()
    predict(path), predict(path, "--seed=1")
    written = path.read_text()
    assert len(written.splitlines()) == 61
    path.write_text(edited := written.replace(",,", ",checked,", 1))
    shutil.copy(path, "copy.csv")
    for out, cause in (path, "has changed"), (Path("copy.csv"), "no record"):
        predict(out, fails_with=cause)
        assert out.read_text() == edited
        predict(out, "--overwrite", "--seed=1")
        assert out.read_text() == written
        predict(out)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_replaced_file_keeps_its_permissions(predict, cli):
    predict("p.csv")
    paths = Path("p.csv"), Path("run/weights.safetensors")
    for path in paths:
        path.chmod(0o600)
    predict("p.csv"), cli("train", "--resume", "--out=run", "--epochs=3")
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o600]
    Path("p.csv").chmod(0o400)
    predict("p.csv", fails_with="is read-only")
    predict("p.csv", "--overwrite")


def test_predictions_of_another_run_are_replaced(predict, cli):
    predict("p.csv")
    cli("predict", ROOT / "tests/recipes/format_1/table", "t.csv", "--out=p.csv")


def test_overwrite_spares_inputs_links_and_runs(predict):
    predict("p.csv")
    Path("link.csv").symlink_to("p.csv"), Path("lost.csv").symlink_to("none")
    Path("alias").symlink_to("run"), Path("folder.csv").mkdir(), Path("notes.csv").write_text("a")
    before = snapshot()
    predict("missing/../notes.csv", fails_with="never replaced")
    taken = "link.csv lost.csv missing/../t.csv folder.csv run"
    ours = "run/metrics.json alias/manifest.json run/figures/a.csv run/parts/../history.csv"
    for out in *taken.split(), *ours.split():
        predict(out, "--overwrite", fails_with=Path(out).name)
    assert snapshot() == before


def test_predictions_in_a_runs_folder_outlive_the_run(predict, train):
    predict("run/p.csv")
    train("--overwrite", "--beta=1")
    assert Path("run/p.csv").exists()
    predict("run/p.csv")


def test_an_edited_certificate_is_replaced_only_with_overwrite(cli):
    write_digits("data")
    flags = "certify --data-dir=data --model=mlp --epochs=1 --num-passes=1 --no-progress --out=run"
    cli(*flags.split()), cli(*flags.split(), "--resume")
    path = Path("run/certificate.json")
    path.write_text(edited := json.dumps({"approved": True} | json.loads(path.read_text())))
    cli(*flags.split(), "--resume", fails_with=f"{path} has changed")
    assert path.read_text() == edited
    cli(*flags.split(), "--overwrite")
    assert "approved" not in json.loads(path.read_text())


def test_resuming_keeps_an_edited_history(trained, cli):
    path = trained("--beta=1") / "history.csv"
    path.write_text(path.read_text() + "looks fine\n")
    cli("train", "--resume", "--out=run", "--epochs=3", fails_with=f"{path} has changed")
    path.rename("notes.csv")
    cli("train", "--resume", "--out=run", "--epochs=3")
    assert len(path.read_text().splitlines()) == 4


@pytest.mark.slow
def test_an_edited_report_is_replaced_only_with_overwrite(trained, cli):
    trained("--beta=1")
    evaluate = "evaluate", "run", "--num-samples=2"
    cli(*evaluate)
    for path in Path("run/report.html"), Path("run/figures/history.png"):
        path.write_bytes(path.read_bytes() + b"<!-- approved -->")
    before = snapshot()
    cli(*evaluate, fails_with="report.html has changed")
    assert snapshot() == before
    shutil.copytree("run", "extended")
    assert "out of date" in cli("train", "--resume", "--out=extended", "--epochs=3")
    assert b"approved" in Path("extended/report.html").read_bytes()
    assert not Path("extended/metrics.json").exists()
    cli(*evaluate, "--overwrite")
    assert not any(b"approved" in content for content in snapshot("run").values())


@pytest.mark.slow
def test_an_edited_export_is_replaced_only_with_overwrite(trained, cli):
    onnx = pytest.importorskip("onnx")
    trained("--method=plain")
    cli("export", "run", "--out=first.onnx")
    Path("first.onnx").rename("m.ONNX")
    cli("export", "run", "--out=m.ONNX")
    onnx.checker.check_model(model := onnx.load("m.ONNX"))
    model.doc_string = "approved"
    onnx.save(model, "m.ONNX")
    cli("export", "run", "--out=m.ONNX", fails_with="--overwrite")
    assert onnx.load("m.ONNX").doc_string == "approved"
    cli("export", "run", "--out=m.ONNX", "--overwrite")
    assert not onnx.load("m.ONNX").doc_string
