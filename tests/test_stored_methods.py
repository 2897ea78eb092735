"""The runs in format2/d28dbc4, which that release wrote with the COMMANDS below. Never change them.

Each is there once finished, and once stopped after three of its last task's six steps.
"""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import ROOT, main_of, on_call, results, write_backbone, write_tickets

import api
import evaluate
import train
from app.store.checkpoint import Checkpoint
from plumbing.download import cache_home
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors

FLAGS = "--model toy/backbone --sample --limit 8 --device cpu --steps 6"
COMMANDS = {
    "train": "--tasks tickets.csv --method train --widths 8 8",
    "lora": "--tasks tickets.csv --method lora --widths 2 0",
    "shared-best": "--tasks srl --method shared --recipe best --widths 8 8",
    "shared-set": "--tasks sst srl --method shared:untrained=0.5,question_twice=True --widths 8 8",
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    write_backbone(cache_home() / "models/toy/backbone")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format2/d28dbc4", tmp_path / "project"))


def again(folder, more=""):
    main_of(train)(f"{FLAGS} {COMMANDS[folder.removesuffix('-stopped')]} --out {folder} {more}".split())
    return results(Path(folder))


@pytest.mark.parametrize("name", COMMANDS)
def test_it_answers_and_is_scored_as_it_was_stored(name):
    before, loaded = results(run := Path(name)), api.load_run(name, device="cpu")
    for path in run.glob("predictions/*"):
        task, _, mark = path.stem.partition("+")
        replies = api.answer(loaded, rows := read_json_lines(path), None if mark == "route" else task)
        assert [reply.prediction for reply in replies] == [row["prediction"] for row in rows]
    main_of(evaluate)([name, "--device", "cpu"])
    assert [again(name)[key] for key in ("scores", "settings")] == [before["scores"], before["settings"]]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_one_ends_as_it_began_even_if_it_is_stopped_once_more(monkeypatch, capsys, name):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        on_call(patch, Checkpoint, "note", 1, lambda: signal.raise_signal(signal.SIGINT))
        again(stopped := f"{name}-stopped")
    found = again(stopped)
    assert "resuming after step 4" in capsys.readouterr().err and found["scores"] == results(Path(name))["scores"]
    [path] = Path(name).rglob("*.safetensors")
    ours, theirs = (read_tensors(Path(folder, path.relative_to(name)))[0] for folder in (stopped, name))
    weights = [key for key in theirs if not key.startswith("route.")]
    assert torch.cat([(ours[key] - theirs[key]).abs().flatten() for key in weights]).quantile(0.95) < 1e-6
    last = found["tasks"][-1]
    assert not found["settings"][last].get("question_twice") and not found["settings"][last]["untrained"]


@pytest.mark.parametrize("folder", ["train", "lora", "train-stopped", "lora-stopped"])
def test_it_keeps_its_vote_also_for_a_new_task_and_its_row_says_so(capsys, folder):
    write_tickets(Path("more.csv"), first=100)
    found = again(folder, "--tasks tickets.csv more.csv")
    assert all("adapters_alone" in found["scoring"][task] for task in ("tickets", "more"))
    api.print_report(folder, brief=True)
    assert f"| {folder.removesuffix('-stopped')}:vote=True (" in capsys.readouterr().out


def test_a_folder_with_a_setting_that_is_refused_today_takes_one_more_task():
    assert again("shared-set", "--tasks woz")["settings"]["woz"]["untrained"] == 0
