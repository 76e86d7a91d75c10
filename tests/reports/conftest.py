from pathlib import Path

import pytest

import bayesnn as bnn
from bayesnn.reports import baselines, page
from bayesnn.runs.storage import write_run
from tests.reports import reading


@pytest.fixture
def judge(cli, monkeypatch):
    """Trains on a table if one is given, lets `spoil` change the run, and gives the verdict.

    Every report that it writes must agree with its own verdict.
    """
    # A few small trees are quick to fit, and a good network beats them.
    monkeypatch.setattr(baselines, "LEAVES", (4,))
    monkeypatch.setattr(baselines, "MAX_TREES", 20)
    monkeypatch.setattr(page, "_save", lambda figures, *_: [""] * len(figures))  # Plots are slow.

    def verdict(table=None, *flags, spoil=None, shows_data=False):
        if table is not None:
            table.to_csv("t.csv", index=False)
            cli(*reading.TRAIN.split(), "--test-fraction=0.6", "--no-progress", *flags)
        if spoil:
            spoil(run := bnn.open_run("run"))
            write_run(Path("run"), run)
        output = cli("evaluate", "run", "--num-samples=4", *["--show-data"] * shows_data)
        findings = reading.metrics()["verdict"]
        assert findings[0]["answer"] in " ".join(output.split())
        reading.check_report()
        return [f"{finding['answer']} {finding['reason']}" for finding in findings]

    return verdict
