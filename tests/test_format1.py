"""Runs that were stored in format 1 open whole. Never change the files in format1/: users have runs like them.

Each has learnt sst, woz and tickets.csv on a toy backbone, and was stopped in the first step of srl.
"""

import random
import shutil

import pytest
import torch
from helpers import ROOT, results, stored_bytes, write_tiny_model

import api
import evaluate
import lamol
import report
import train
from plumbing.files import read_json_lines, read_tensors, write_tensors
from plumbing.stored import load_tensors

FLAGS = ["--sample", "--limit", "4", "--epochs", "2", "--lr", "0.01", "--device", "cpu"]


def write_backbone(folder):
    """Weights in 64ths from Python's own generator, which are the same on every machine and with every torch."""
    rng, path = random.Random(0), write_tiny_model(folder, channels=8, positions=320) / "model.safetensors"
    shapes = {name: tensor.shape for name, tensor in sorted(read_tensors(path)[0].items())}
    draws = {name: [int(rng.random() * 129) / 64 - 1 for _ in range(shape.numel())] for name, shape in shapes.items()}
    write_tensors(path, {name: torch.tensor(draws[name]).view(shapes[name]) for name in shapes}, {})


@pytest.fixture(params=["adapters", "lamol"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "tests/format1", tmp_path / "format1"))
    write_backbone(folder / "backbone")
    return folder / request.param


def test_it_gives_its_stored_answers_and_scores(run, capsys):
    before, loaded = results(run), api.load_run(run, device="cpu")
    assert sorted(loaded.tasks) == ["sst", "tickets", "woz"]
    for task in loaded.tasks:
        rows = read_json_lines(run / f"predictions/{task}.jsonl")
        replies = api.answer(loaded, [(row["context"], row["question"]) for row in rows], task)
        assert [reply.prediction for reply in replies] == [row["prediction"] for row in rows]
    assert api.answer(loaded, ["7 $$$$"])[0].task == "tickets"
    evaluate.main([str(run), "--device", "cpu"])
    assert capsys.readouterr().out.count("measured") == 3 and results(run)["scores"] == before["scores"]
    report.main([str(run)])
    assert f"| {before['scores']['sst']['em']:.2f} (" in capsys.readouterr().out


def test_its_checkpoint_opens_and_it_learns_on(run):
    tensors, card = load_tensors(run / "checkpoints/srl.safetensors", "checkpoint")
    assert card["step"] == 1 and "0.exp_avg" in tensors
    adapters = {name: raw for name, raw in stored_bytes(run).items() if name.startswith("adapters/")}
    script, widths = (train, ["--widths", "2", "3"]) if adapters else (lamol, [])
    script.main(["--tasks", "srl", "--redo", "srl", "--out", str(run), *FLAGS, *widths])
    assert sorted(results(run)["scores"]) == ["srl", "sst", "tickets", "woz"]
    assert adapters.items() <= stored_bytes(run).items()
