"""The runs in format1/1a3ea84 and 05113bc, which those releases wrote with the COMMANDS below. Never change them.

A folder whose name says so was stopped four steps before the end of its second task. The toy backbone
has learnt these tasks well enough for most scores to be far from 0.
"""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, main_of, results, stored_bytes, write_backbone

import api
import lamol
import train
from app.commands.evaluate import main as evaluate_main
from app.commands.report import main as report_main
from app.store.learnt import weights_of
from plumbing.download import cache_home
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors

TICKETS, SUMS = "tickets=tickets.csv,tickets-test.csv", "sums=sums.csv,sums-test.csv"
FLAGS = "--model toy/backbone --sample --limit 8 --device cpu --epochs 150 --batch-size 99 --lr 0.03"
COMMANDS = {
    "finished": (train, f"--tasks {TICKETS} {SUMS} sst --widths 8 8"),
    "parts": (train, f"--tasks {TICKETS} --parts 2 --widths 8 8"),
    "lamol-finished": (lamol, f"--tasks {TICKETS} {SUMS} --gamma 1 --lambda 1"),
}
UNBROKEN = {"stopped": "finished", "parts-stopped": "parts", "lamol-stopped": "lamol-finished"}
COMMANDS |= {stopped: COMMANDS[finished] for stopped, finished in UNBROKEN.items()}


@pytest.fixture(autouse=True, params=["1a3ea84", "05113bc"])
def in_a_copy(request, tmp_path, monkeypatch):
    write_backbone(cache_home() / "models/toy/backbone")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format1" / request.param, tmp_path / "project"))


def again(name, words=None):
    script, first_words = COMMANDS[name]
    main_of(script)(f"{FLAGS} --out {name} {words or first_words}".split())
    return Path(name)


@pytest.mark.parametrize("name", COMMANDS)
def test_it_answers_is_scored_and_reports_as_it_was_stored(capsys, name):
    before, files, loaded = results(run := Path(name)), stored_bytes(Path(name)), api.load_run(name, device="cpu")
    for path in run.glob("predictions/*"):
        task, _, mark = path.stem.partition("+")
        replies = api.answer(loaded, rows := read_json_lines(path), None if mark == "route" else task)
        assert [reply.prediction for reply in replies] == [row["prediction"] for row in rows]
    report_main([name])
    out, err = capsys.readouterr()
    assert all(f"| {next(iter(scores.values())):.2f} (" in out for scores in before["scores"].values())
    assert all("too long for the model" in line for line in err.splitlines())
    evaluate_main([name, "--device", "cpu"])
    assert capsys.readouterr().out.count("measured") == len(before["tasks"]) and stored_bytes(run) == files
    assert results(run)["scores"] == before["scores"] and any(each["em"] for each in before["scores"].values())


@pytest.mark.parametrize("name", UNBROKEN.values())
def test_a_finished_one_is_left_as_it_is_and_takes_one_more_task(capsys, name):
    before, files = results(run := Path(name)), stored_bytes(Path(name))
    assert results(again(name)) == before and stored_bytes(run) == files
    assert capsys.readouterr().out.count("already learnt, so skipped\n") == len(before["tasks"])
    after = results(again(name, "--tasks woz --epochs 1"))
    assert list(after["scores"]) == [*before["tasks"], "woz"] and after["stages"][:-1] == before["stages"]
    assert capsys.readouterr().out.count("is retained") == (0 if "lamol" in name else len(before["tasks"]))


@pytest.mark.parametrize("name", UNBROKEN)
def test_a_stopped_one_ends_as_its_unbroken_one_did_and_takes_one_more_task(capsys, name):
    [stopped] = (path.stem for path in Path(name).glob("checkpoints/*"))
    run, unbroken = again(name, COMMANDS[name][1].replace(" sst", "")), Path(UNBROKEN[name])
    assert f"{stopped}: resuming after step 146" in capsys.readouterr().err
    file = "model.safetensors" if "lamol" in name else f"adapters/{stopped}.safetensors"
    found, expected = (weights_of(read_tensors(folder / file)[0]) for folder in (run, unbroken))
    assert torch.cat([(found[key] - t).abs().flatten() for key, t in expected.items()]).quantile(0.95) < 1e-5
    for key in ("scores", "settings", "trained_on"):
        assert results(run)[key][stopped] == results(unbroken)[key][stopped]
    assert results(run)["replay"] == results(unbroken)["replay"]
    assert list(results(again(name, "--tasks woz --epochs 1"))["scores"])[1:] == [stopped, "woz"]


@pytest.mark.parametrize("in_a_copy", ["1a3ea84"], indirect=True)
def test_a_task_keeps_its_reading_of_its_file_until_it_is_redone():
    def answers():
        return {row["answers"][0] for row in read_json_lines(Path("finished/predictions/sums.jsonl"))}

    evaluate_main(["finished", "--device", "cpu"])
    assert answers() == {"5", "6"}
    again("finished", "--tasks sums --redo sums --epochs 1")
    assert answers() == {"5.000", "6.000"}
