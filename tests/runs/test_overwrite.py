"""A run is replaced whole or not at all, and by one command at a time."""

import errno
import itertools
import json
import shutil
from pathlib import Path

import pytest

import bayesnn as bnn
from bayesnn.runs import folders
from bayesnn.training.trainer import Trainer
from tests.helpers import assert_same_run, write_digits

STAGED = Path("run", folders.STAGING_FOLDER)


def fail_at(patch, count, error, *names):
    """Let the call number `count` of these methods of `Path` raise `error`."""
    calls = itertools.count()

    def failing(original):
        def method(*args, **options):
            if next(calls) == count:
                raise error
            return original(*args, **options)

        return method

    for name in names:
        patch.setattr(Path, name, failing(getattr(Path, name)))


@pytest.mark.parametrize("count", range(6))
def test_the_old_run_survives_a_full_disk(trained, train, cli, monkeypatch, count):
    trained("--beta=1")
    shutil.copytree("run", "old")
    with monkeypatch.context() as patch:
        full = OSError(errno.ENOSPC, "No space left on device")
        fail_at(patch, count, full, "write_text", "write_bytes")
        train("--overwrite", "--beta=1", "--seed=1", fails_with="No space left")
    assert not STAGED.exists()
    assert "t.csv" in cli("train", "--resume", "--out=run")
    assert_same_run("run", "old")


@pytest.mark.slow
def test_stopped_at_any_move_an_overwrite_leaves_one_whole_run(train, cli, monkeypatch):
    flags = "--beta=1", "--seed=1", "--method=ensemble", "--members=2", "--epochs=1"
    train("--out=old", "--beta=1"), train("--out=new", *flags)
    seeds = []
    for count in itertools.count():
        shutil.rmtree("run", ignore_errors=True), shutil.copytree("old", "run")
        with monkeypatch.context() as patch:
            fail_at(patch, count, SystemExit(0), "replace", "rename", "touch")
            if "Next:" in train("--overwrite", *flags):
                break
        seeds.append(bnn.open_run("run").config.seed)
        assert_same_run("run", ["old", "new"][seeds[-1]])
        goes_on = seeds[-1] or STAGED.exists()
        cli("train", "--resume", "--out=run")
        assert_same_run("run", "new" if goes_on else "old")
        assert not STAGED.exists()
    assert seeds == sorted(seeds)
    assert set(seeds) == {0, 1}
    assert not Path("run/checkpoint.safetensors").exists()


def test_an_extension_that_cannot_be_saved_keeps_the_old_weights(trained, train, monkeypatch):
    trained("--beta=1")
    shutil.copytree("run", "old")
    with monkeypatch.context() as patch:
        fail_at(patch, 1, OSError(errno.ENOSPC, "No space left"), "write_bytes")
        train("--resume", "--epochs=3", fails_with="No space left")
    assert_same_run("run", "old")


def test_certify_keeps_the_old_run_until_it_has_a_certificate(cli, monkeypatch):
    write_digits("data")
    flags = "certify --data-dir=data --model=mlp --epochs=1 --num-passes=1 --no-progress --out=run"
    assert "Ignoring" not in cli(*flags.split())
    shutil.copytree("run", "old")
    with monkeypatch.context() as patch:
        patch.setattr("bayesnn.runs.certify.certify_run", lambda *_: Path("none").read_text())
        cli(*flags.split(), "--overwrite", "--seed=1", fails_with="none")
    assert_same_run("run", "old")
    assert Path("run/certificate.json").read_text() == Path("old/certificate.json").read_text()
    cli(*flags.split(), "--overwrite", "--seed=1")
    assert json.loads(Path("run/certificate.json").read_text())["config"]["seed"] == 1
    assert not STAGED.exists()


def test_during_an_overwrite_predict_uses_the_old_run_and_others_are_refused(
    trained, train, cli, monkeypatch
):
    trained("--beta=1"), trained("--beta=1", out="other")
    cli("predict", "run", "t.csv", "--out=before.csv")
    fit = Trainer.fit

    def interrupted(*args, **options):
        history = fit(*args, **options)
        cli("predict", "run", "t.csv", "--out=during.csv")
        for command in "evaluate run", "evaluate other --compare run", "train --resume --out=run":
            cli(*command.split(), fails_with="another process")
        return history

    monkeypatch.setattr(Trainer, "fit", interrupted)
    train("--overwrite", "--beta=1", "--seed=1")
    assert Path("during.csv").read_text() == Path("before.csv").read_text()
    assert not Path("run/metrics.json").exists()


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_appears_while_the_data_loads_is_kept(trained, train, monkeypatch, resume):
    trained("--beta=1", "--seed=1", out="other")
    if resume:
        trained("--beta=1")

    def appear(_):
        shutil.copytree("other", "run", dirs_exist_ok=True)

    monkeypatch.setattr("bayesnn.environment.start_on", appear)
    train(*["--resume"][:resume], fails_with="just changed" if resume else "already holds a run")
    assert_same_run("run", "other")
    assert bnn.open_run("run").config.seed == 1


def test_resuming_where_there_is_no_run_starts_one_and_says_so(train):
    assert "There is no run to resume in run" in train("--resume", "--beta=1")
    assert "no run to resume" not in train("--resume", "--beta=1")
    Path("run/config.yaml").unlink()
    train("--resume", fails_with="config.yaml does not exist")


@pytest.mark.parametrize("flags", [[], ["--epochs=20", "--device=cpu"]])
def test_resuming_a_mistyped_folder_trains_nothing(cli, flags):
    cli("train", "--resume", "--out=typo", *flags, fails_with="no run to resume in typo")
    assert not Path("typo").exists()


def test_only_a_command_that_can_resume_a_run_advises_it(trained, cli):
    trained("--method=plain", out="plain"), trained("--beta=1")
    cli("train", "--out=run", fails_with="pass --resume")
    for command in "certify", "fit-posterior plain":
        assert "--resume" not in cli(*command.split(), "--out=run", fails_with="pass --overwrite")
    cli("fit-posterior", "plain", "--out=run", "--overwrite")
    assert bnn.open_run("run").config.method == "laplace"


@pytest.fixture
def _stopped_overwrite(trained, train, monkeypatch):
    """Leave a run of seed 0, and an unfinished replacement of seed 1."""
    trained("--beta=1")
    with monkeypatch.context() as patch:
        patch.setattr("bayesnn.runs.train.write_run", lambda *_: Path("none").read_text())
        train("--overwrite", "--beta=1", "--seed=1", fails_with="none")
    assert STAGED.exists()


def remove_visible_files():
    """As `rm run/*` does."""
    for path in Path("run").glob("[!.]*"):
        path.unlink()


@pytest.mark.usefixtures("_stopped_overwrite")
def test_an_abandoned_overwrite_does_not_replace_a_later_run(train, cli):
    remove_visible_files()
    train("--beta=1", "--seed=2")
    cli("train", "--resume", "--out=run", "--epochs=3")
    assert bnn.open_run("run").config.seed == 2


@pytest.mark.parametrize("is_old_run_deleted", [False, True])
@pytest.mark.usefixtures("_stopped_overwrite")
def test_resuming_an_overwrite_says_so(cli, is_old_run_deleted):
    if is_old_run_deleted:  # To make room on the disk.
        remove_visible_files()
    assert "unfinished --overwrite" in cli("train", "--resume", "--out=run")
    assert bnn.open_run("run").config.seed == 1
    assert not STAGED.exists()


@pytest.mark.parametrize("flag", ["--beta=1", "--method=ensemble"])
def test_resuming_without_checkpoints_says_that_it_starts_again(trained, train, flag):
    trained(flag)
    assert "from the start" not in train(flag, "--resume")
    for path in list(Path("run").rglob("checkpoint.safetensors")):
        path.unlink()
    assert "from the start" in train(flag, "--resume")
