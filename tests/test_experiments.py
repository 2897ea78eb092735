"""What a student's own experiment needs: curves, a start from another task, a check on edits, and long streams."""

import csv
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from commands import train as train_command
from helpers import encode, on_call, plain_loss, results, stored_bytes, write_tickets

import api
import lamol
import train
from adapter import Adapter, plugged_in
from app.commands.evaluate import main as evaluate_main
from app.commands.report import main as report_main
from app.store import checkpoint
from app.store.curves import Curve
from app.store.weights import weights_of
from app.tasks.builtin import SAMPLE_FOLDER, DataFolder
from app.tasks.source import load
from data import Example, tokenize
from plumbing import results as results_file
from plumbing.tensors import read_tensors, tensor_digest


def curve(run, task):
    return list(csv.DictReader((run / f"curves/{task}.csv").read_text(encoding="utf-8").splitlines()))


def weights(run, task):
    return weights_of(read_tensors(run / f"adapters/{task}.safetensors")[0])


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
    dev = loaded.learnt("sst").form.encode(loaded.model, load(DataFolder(SAMPLE_FOLDER), "sst", "dev", 1)[0])
    with plugged_in(loaded.model, loaded.learnt("sst").adapters):
        assert float(rows[-1]["dev_loss"]) == pytest.approx(float(plain_loss(loaded.model, dev)), abs=1e-4)


def test_the_curve_changes_no_weight(teach, monkeypatch):
    with_curve = stored_bytes(teach("sst", "--recipe", "paper"))
    monkeypatch.setattr(train_command, "curve_for", lambda *_: Curve())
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


def test_new_adapters_start_as_a_copy_and_the_old_ones_stay(teach):
    before = stored_bytes(run := teach("srl"))
    teach("woz", "--start-from", "srl", "--lr", 1e-12)
    torch.testing.assert_close(weights(run, "woz"), weights(run, "srl"))
    teach("sst", "--start-from", "srl")
    assert before.items() <= stored_bytes(run).items() and results(run)["settings"]["sst"]["start_from"] == "srl"
    together = teach("srl sst", "--start-from", "srl", out="together")
    assert len({tensor_digest(weights(folder, "sst")) for folder in (run, together)}) == 1
    assert tensor_digest(weights(teach("sst", out="afresh"), "sst")) != tensor_digest(weights(run, "sst"))


def test_a_start_that_cannot_be_had_is_refused_before_any_training(teach, refused, tmp_path, monkeypatch):
    assert "Put it first" in refused(teach, "woz srl", "--start-from", "srl")
    assert not (tmp_path / "run/adapters").exists()
    teach("srl", "--widths", 3, 5)
    assert "--recipe fast --widths 3 5" in refused(teach, "woz", "--start-from", "srl")
    command = ("woz", "--widths", 3, 5, "--start-from", "srl")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "backward", 2, lambda: signal.raise_signal(signal.SIGINT))
        teach(*command)
    assert 'start_from "srl" (now null)' in refused(teach, *command[:-2])
    assert stored_bytes(teach(*command)) == stored_bytes(teach("srl woz", *command[1:], out="whole"))


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_an_edit_of_the_model_is_told_and_rounding_is_not(teach, monkeypatch, capsys, recipe):
    def forward_with(activation):
        monkeypatch.setattr(Adapter, "forward", lambda self, x: x + self.up(activation(self.down(self.norm(x)))))

    def warns(action):
        capsys.readouterr()
        action()
        return capsys.readouterr().err.count("no longer computes") == 1

    run = teach("sst", "--recipe", recipe)
    uses = [lambda: api.load_run(run, device="cpu"), lambda: evaluate_main([str(run), "--device", "cpu"])]
    uses.append(lambda: teach("sst", "--recipe", recipe))
    forward_with(lambda x: F.relu(x) * 1.00001)
    assert not any(map(warns, uses))
    same = teach("sst", "--recipe", recipe, "--seed", 1, out="same")
    forward_with(F.gelu)
    assert all(map(warns, uses))
    edited = teach("sst", "--recipe", recipe, "--seed", 2, out="edited")
    report_main([str(run), str(edited), str(same)])
    table = capsys.readouterr().out.split("### Table 3")[1]
    assert "; design 1 | 2 |" in table and "; design 2 | 1 |" in table
    assert not warns(lambda: teach("sst", "--redo", "sst")) and not any(map(warns, uses))


def test_a_stage_writes_the_results_as_often_at_the_end_of_a_stream_as_at_its_start(teach, tmp_path, monkeypatch):
    written, write = [], results_file.write_json
    monkeypatch.setattr(results_file, "write_json", lambda p, v: (written.append(len(v["tasks"])), write(Path(p), v)))
    path = write_tickets(tmp_path / "tickets.csv")
    teach(" ".join(f"t{number}={path}" for number in range(4)), "--epochs", 1)
    assert written == [0, 1, 1, 2, 2, 3, 3, 4, 4]  # when the weights are stored, and when the stage ends


def test_two_million_spaces_are_cut_before_they_are_tokenised(model, capsys):
    [example] = encode(model, [Example("a" + " " * 2_000_000 + "b", "", ("yes",))], 8)
    assert example.context == tokenize(model, "a" + " " * 2000)[: len(example.context)]
    assert len(example.context) > 1000 and "cut the end off 1" in capsys.readouterr().err
