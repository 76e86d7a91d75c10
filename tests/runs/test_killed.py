"""After `kill -9` at any rename, a command's advice works, and no scratch file stays for good."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import bayesnn as bnn
from bayesnn.cli import main
from tests.helpers import TABLE_FLAGS, assert_same_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has torch")


def is_killed(arguments, at):
    """Run a command in a child, which is killed before its rename of that number or file name."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    count = itertools.count()

    def kill(event, details):
        is_ours = event == "os.rename" and "__pycache__" not in str(details[1])
        if is_ours and at in (next(count), Path(details[1]).name):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill)
    try:
        os._exit(main(arguments))
    finally:
        os._exit(1)


def hidden_files():
    return {path.name for path in Path().rglob(".*")} - {".lock"}


def test_an_early_kill_never_turns_into_a_run_on_mnist(train, cli):
    assert is_killed(["train", *TABLE_FLAGS, "--out=run"], at="config.yaml")
    cli("train", "--resume", "--out=run", "--model=mlp", fails_with="including --data")
    train("--resume", "--beta=1")
    assert bnn.open_run("run").info.dataset == "t.csv"
    assert not hidden_files()


def test_resuming_an_overwrite_that_was_killed_early_does_not_take_the_old_run(trained, train, cli):
    trained("--beta=1")
    flags = "--beta=1", "--seed=1", "--overwrite"
    assert is_killed(["train", *TABLE_FLAGS, *flags, "--out=run"], at="config.yaml")
    cli("train", "--resume", "--out=run", fails_with="run that command again")
    train(*flags)
    assert bnn.open_run("run").config.seed == 1
    assert not hidden_files()


def test_the_next_run_takes_the_folder_of_one_that_was_killed_early(train, cli):
    assert is_killed(["train", *TABLE_FLAGS], at="config.yaml")
    cli("train", *TABLE_FLAGS, "--beta=1")
    assert list(Path("runs").iterdir()) == [Path("runs/t")]
    assert not hidden_files()


def test_predict_keeps_a_whole_output_and_can_be_run_again(trained, cli):
    trained("--beta=1")
    command = ["predict", "run", "t.csv", "--out=p.csv"]
    cli(*command)
    before = Path("p.csv").read_text()
    for count in itertools.count():
        if not is_killed([*command, "--seed=1"], count):
            break
        assert Path("p.csv").read_text() == before
        cli(*command)
        assert hidden_files() == {".p.csv.bayesnn"}
    assert count > 1


@pytest.mark.slow
def test_fit_posterior_leaves_a_whole_run_or_none(trained, cli):
    trained("--method=plain", out="plain")
    cli("fit-posterior", "plain", "--out=whole")
    command, outcomes = ["fit-posterior", "plain", "--out=run"], set()
    for count in itertools.count():
        if not is_killed(command, count):
            break
        outcomes.add(main(command))
        assert_same_run("run", "whole")
        assert not hidden_files()
        shutil.rmtree("run")
    assert outcomes == {0, 2}


@pytest.mark.slow
def test_a_new_run_resumes_or_says_that_there_is_none(trained, train):
    trained("--beta=1", out="whole")
    outcomes = set()
    for count in itertools.count():
        if not is_killed(["train", *TABLE_FLAGS, "--beta=1", "--out=run"], count):
            break
        outcomes.add(status := main(["train", "--resume", "--out=run"]))
        if status:
            train("--beta=1")
        assert_same_run("run", "whole")
        assert not hidden_files()
        shutil.rmtree("run")
    assert outcomes == {0, 2}
