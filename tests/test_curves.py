"""Each task's learning curve."""

import csv
import errno
import signal
from pathlib import Path

import pytest
from helpers import on_call, plain_loss, stored_bytes

import api
import lamol
import train
from adapter import plugged_in
from app.run import checkpoint
from app.run.curves import read_curve
from app.tasks.builtin import SAMPLE_FOLDER, DataFolder
from app.tasks.source import load
from data import encode_all


def curve(run, task):
    return list(csv.DictReader((run / f"curves/{task}.csv").read_text(encoding="utf-8").splitlines()))


def test_the_curve_has_each_steps_rate_and_loss_and_the_dev_loss(teach, monkeypatch):
    losses, backward = [], train.backward
    monkeypatch.setattr(train, "backward", lambda *a, **k: losses.append(backward(*a, **k)) or losses[-1])
    rows = curve(run := teach("sst", "--epochs", 4), "sst")
    assert [int(row["step"]) for row in rows] == list(range(1, 13))
    assert [float(row["loss"]) for row in rows] == pytest.approx([float(loss) for loss, _ in losses])
    recipe = train.FAST_BY_TASK["sst"]
    assert [float(row["lr"]) for row in rows] == pytest.approx([train.learning_rate(recipe, n, 12) for n in range(12)])
    assert [row["step"] for row in rows if row["dev_loss"]] == ["3", "6", "9", "12"]
    loaded = api.load_run(run, device="cpu")
    dev = encode_all(loaded.model, loaded.learnt("sst").form, load(DataFolder(SAMPLE_FOLDER), "sst", "dev", 1)[0])
    with plugged_in(loaded.model, loaded.learnt("sst").adapters):
        assert float(rows[-1]["dev_loss"]) == pytest.approx(float(plain_loss(loaded.model, dev)), abs=1e-4)


def test_the_curve_changes_no_weight(teach, monkeypatch):
    with_curve = stored_bytes(teach("sst", "--recipe", "paper"))
    monkeypatch.setattr("app.journal.dev_loss", lambda *_: None)
    assert stored_bytes(teach("sst", "--recipe", "paper", out="without")) == with_curve


@pytest.mark.parametrize("script", [train, lamol])
def test_the_curve_is_whole_after_a_stop_and_a_kill(teach, study, monkeypatch, script):
    def kill():
        raise SystemExit(137)

    command = {train: teach, lamol: study}[script]
    for action in (lambda: signal.raise_signal(signal.SIGINT), kill):  # the second loses a step that was not saved
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            on_call(patch, script, "backward", 2, action)
            command("sst")
    assert checkpoint.EVERY_SECONDS > 10 and curve(command("sst"), "sst") == curve(command("sst", out="whole"), "sst")


def test_a_task_without_a_dev_file_still_has_a_curve(teach, two_tasks, capsys):
    rows = curve(teach("sst", data=two_tasks), "sst")
    assert rows and not any(row["dev_loss"] for row in rows) and "Downloading" not in capsys.readouterr().err


def test_a_curve_that_cannot_be_replaced_costs_nothing(teach, monkeypatch, capsys):
    """As on Windows, while a spreadsheet has it open."""
    expected, replace = teach("sst", out="whole"), Path.replace

    def refuse_the_curve(partial, path):
        if path.name == "sst.csv" and path.exists():
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", refuse_the_curve)
    monkeypatch.setattr(checkpoint, "EVERY_SECONDS", 0)
    run = teach("sst")
    assert stored_bytes(run) == stored_bytes(expected) and "Close it elsewhere" in capsys.readouterr().err
    assert read_curve(run / "curves/sst.csv") == read_curve(expected / "curves/sst.csv")
