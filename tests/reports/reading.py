"""Reads run/report.html as a person would, and checks what must hold for every report."""

import html
import json
import re
from pathlib import Path

from bayesnn.reports import terms

TRAIN = "train --data=t.csv --target=y --out=run --model=mlp --hidden=16 --beta=0.1 --epochs=40"
NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?%?"


def metrics():
    return json.loads(Path("run/metrics.json").read_text(encoding="utf-8"))


def body():
    page = Path("run/report.html").read_text(encoding="utf-8")
    return re.sub('base64,[^"]*', "", page.split("<body>")[1])


def text(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def section(name):
    return body().split(f'<h2 id="{name}">')[1].split("</section>")[0]


def tables(name):
    """A section's tables, by their captions. Each gives a cell's markup by its row and column."""
    result = {}
    for table in re.findall("<table.*?</table>", section(name), re.DOTALL):
        header, *rows = (
            re.findall("<t[hd][^>]*>(.*?)</t[hd]>", row) for row in re.findall("<tr>.*", table)
        )
        cells = {text(row[0]): dict(zip(map(text, header), row, strict=True)) for row in rows}
        caption = "".join(re.findall("<caption>(.*)</caption>", table))
        result.setdefault(text(caption), {}).update(cells)
    return result


def numbers(markup):
    return [float(n.replace(",", "").rstrip("%")) for n in re.findall(NUMBER, text(markup))]


def check_report():
    check_figures()
    check_comparison()
    check_terms()
    assert "±" not in body()


def check_figures():
    """Every figure in the verdict is in a table below it, digit for digit."""
    below = " ".join(re.findall("<table.*?</table>", body(), re.DOTALL))
    shown = {number.rstrip(",") for number in re.findall(NUMBER, text(below))}
    for finding in metrics()["verdict"][:-1]:
        said = f"{finding['answer']} {finding['reason']}"
        said = re.sub(r"“.*?”|needs \d+|to reach 0\.9", "", said)  # Names, and the verdict's rules.
        assert {number.rstrip(",") for number in re.findall(NUMBER, said)} <= shown, said


def check_comparison():
    """The first answer admits whatever the tables hold against the run."""
    finding = metrics()["verdict"][0]
    said, is_yes = f"{finding['answer']} {finding['reason']}", finding["tone"] == "good"
    scores, details = tables("scores"), tables("details")
    for target, rows in scores.items():
        is_quoted = len(scores) == 1 or finding["answer"].startswith(f"For “{target}”")
        behind = " ".join(re.findall(r"On [\w ]+ it is behind|is behind on [\w ,]+", said)).lower()
        for title, row in (rows | details[target]).items():
            if "<b>" in "".join(row.values()) and "<b>" not in row["run"]:
                assert not is_yes
                assert title.lower() in behind or not is_quoted, said
            elif "<b>" in row["run"] and is_quoted:
                assert f"on {title.lower()} it is behind" not in behind, said
            if "lead" in title and is_yes:
                assert all(numbers(row[name])[0] > 0 for name in row if name.startswith("("))
        if len(excess := numbers(rows.get("Predicted less actual", {}).get("run", ""))) == 3:
            is_biased = not excess[1] <= 0 <= excess[2]
            assert not (is_biased and is_yes)
            assert ("does not explain" in said) == is_biased or not is_quoted
    for name, row in tables("by_class")[""].items() if "by_class" in metrics() else ():
        if row["Found"] == "0" != row["Test examples"]:
            assert f"0 of {row['Test examples']} examples of “{name}”" in said


def check_terms():
    """Each term is explained once, in the first list of terms that follows its first use."""
    page = re.sub("<nav>.*</nav>|“.*?”|<code>.*?</code>|<dt>.*?</dt>", "", body())
    blocks = re.findall('.*?(?:<p class="terms">.*?</p>|\\Z)', page, re.DOTALL)
    for term in terms.TERMS:
        if uses := [block for block in blocks if re.search(terms.pattern(term), text(block))]:
            assert f"<dfn>{term}</dfn>" in uses[0], term
            assert page.count(f"<dfn>{term}</dfn>") == 1
