"""The code in the README, the docs and the examples runs as shown, and every link resolves."""

import re
import runpy
import shlex
import sys
import warnings
from pathlib import Path

import pytest

import bayesnn
import bayesnn as bnn
from bayesnn.cli.main import _parser
from tests.helpers import ROOT

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
HOUSES = [(50.5 + 37 * i % 101, 400 + 53 * i % 211) for i in range(60)]
SLOW_PAGES = "README.md", "tutorial.md"  # They train for seconds.
SOURCE_FOLDERS = "bayesnn", "tests", "benchmarks"
REPOSITORY_FOLDERS = "configs/", "examples/", "benchmarks/", "scripts/", "tests/", "docs/"

each_page = pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *DOCS], ids=lambda page: page.name
)


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each link within the repository."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.slow] * (p.name in SLOW_PAGES)) for p in [README, *DOCS]],
    ids=lambda page: page.name,
)
@pytest.mark.filterwarnings("error::bayesnn.PosteriorWarning", "error::bayesnn.ConvergenceWarning")
def test_python_blocks_run(page, cli):
    with warnings.catch_warnings():  # These runs only stand in for a reader's.
        warnings.simplefilter("ignore", bnn.ConvergenceWarning)
        if "runs/demo" in page.read_text():
            cli("train", "--data=mnist-sample", "--model=mlp", "--epochs=1", "--out=runs/demo")
        if 'load("runs/houses")' in page.read_text():
            Path("houses.csv").write_text("area,price\n" + "".join(f"{a},{p}\n" for a, p in HOUSES))
            cli("train", "--data=houses.csv", "--target=price", "--epochs=1", "--out=runs/houses")
    scope = {}
    for code in code_blocks(page, "python"):
        exec(compile(code, str(page), "exec"), scope)


@each_page
def test_commands_parse_and_name_files_that_exist(page):
    for line in "".join(code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["bayesnn"] and "--version" not in words:
            assert _parser().parse_args(words[1:]).command
        paths = [word for word in words if word.startswith(REPOSITORY_FOLDERS)]
        assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_links_and_their_anchors_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchors(path).count(anchor) != 1)
    ]
    assert broken == []


def test_the_contributors_page_names_source_files_that_exist():
    text = prose(ROOT / "docs/reference/contributing.md")
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    files = [file.as_posix() for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py")]
    missing = [path for path in paths if not any(f"/{path}" in file for file in files)]
    assert set(missing) <= {"build/"}


def test_the_readme_links_to_every_page():
    assert set(DOCS) <= {path for path, _ in links(README)}


def test_the_api_page_names_every_export():
    words = re.findall(r"\w+", (ROOT / "docs/reference/api.md").read_text())
    assert set(bayesnn.__all__) - set(words) == set()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("plain_loop.py", r"Accuracy on mnist-sample: (8[5-9]|9)"),
        (
            "continual_learning.py --data mnist-sample --epochs 1",
            r"Bayesian on mnist-sample: mean accuracy [3-9]\d",
        ),
        ("regression_1d.py --steps 200", r"every layer: in the gap, \d\d"),
        (
            "active_learning.py --data mnist-sample --rounds 2 --seeds 1",
            r"Random: [4-9]\d.* 60 labels",
        ),
        ("model_selection.py --steps 80", "ELBO picks degree 3, and the exact evidence degree 3"),
    ],
    ids=lambda value: value.split()[0],
)
@pytest.mark.slow
def test_examples_that_need_no_download(command, expected, monkeypatch, capsys):
    name, *arguments = command.split()
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)
