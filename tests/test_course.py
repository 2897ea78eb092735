"""What a course project needs: ablations, marks to filter by, the notebook, and the script behind the results."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from statistics import mean

import pytest
from forked import output_of
from helpers import ROOT, results, write_tickets

import api
from app.commands.evaluate import main as evaluate_main
from app.commands.flags import train_flags
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors

CELLS = json.loads((ROOT / "tour.ipynb").read_text(encoding="utf-8"))["cells"]
CODE = "\n".join("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")


@pytest.mark.parametrize(("widths", "kept"), [((0, 6), "after_mlp"), ((6, 0), "after_attn")])
def test_a_width_of_zero_is_neither_stored_nor_counted(teach, widths, kept):
    run = teach("sst", "--widths", *widths)
    assert {name.split(".")[0] for name in read_tensors(run / "adapters/sst.safetensors")[0]} == {kept, "route"}
    assert results(run)["size"]["sst"]["added"] == 2 * (2 * 32 * 6 + 6 + 32)
    row = read_json_lines(run / "predictions/sst.jsonl")[0]
    assert api.answer(api.load_run(run, device="cpu"), [row["context"]])[0].prediction == row["prediction"]


def test_other_widths_have_a_folder_of_their_own_and_one_adapter_has_to_stay(teach, refused):
    folders = [train_flags(f"--tasks sst --widths {widths}".split()).out for widths in ("0 384", "256 384")]
    assert folders == [Path("runs/adapters-widths0-384"), Path("runs/adapters")]
    assert "nothing to train" in refused(teach, "sst", "--widths", 0, 0)


def test_each_prediction_has_the_marks_whose_mean_is_the_score(teach, tmp_path):
    run = teach(f"woz {write_tickets(tmp_path / 'tickets.csv')}", "--limit", 60, "--lr", 0.02)
    evaluate_main([str(run), "--route", "--device", "cpu"])
    assert all("em" in row["marks"] for path in run.glob("predictions/*") for row in read_json_lines(path))
    for task, scores in results(run)["scores"].items():
        marks = [row["marks"] for row in read_json_lines(run / f"predictions/{task}.jsonl")]
        for metric in scores.keys() - {"macro_f1"}:
            assert 100 * mean(mark[metric] for mark in marks) == pytest.approx(scores[metric], abs=0.01)
    assert results(run)["scores"]["tickets"]["em"] > 0


def test_the_notebook_runs_and_draws_three_pictures(tiny_folder, monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot", reason="the optional matplotlib is not installed")
    shown, names = [], {}
    pyplot.switch_backend("agg")
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()) or pyplot.close())
    exec(CODE.replace('"gpt2"', repr(str(tiny_folder))), names)
    assert len(shown) == 3 and all(any(axes.has_data() for axes in figure.axes) for figure in shown)
    first, second = names["with_adapters"]
    assert first["sst"] == second["sst"] and list(second) == list(names["fine_tuned"][1]) == ["sst", "woz"]
    assert names["weights"].sum(1).tolist() == pytest.approx([1] * len(names["tokens"]), abs=1e-4)


def test_the_notebook_and_the_examples_leave_the_choice_of_a_device_to_pick_device():
    texts = [CODE, *(path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py"))]
    assert "device = pick_device()" in CODE and not [text for text in texts if "cuda" in text]


def test_the_notebook_is_stored_without_outputs_and_imports_only_public_names():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in CELLS)
    public = (ROOT / "docs/asking.md").read_text(encoding="utf-8").split("## What is public")[1]
    imports = re.findall(r"^from (\w+) import (.*)", CODE, re.MULTILINE)
    ours = [name for module, names in imports if (ROOT / f"{module}.py").exists() for name in names.split(", ")]
    ours += re.findall(r"\b(?:train|lamol)\.(?!py)(\w+)", CODE)
    assert ours and not [name for name in ours if f"`{name}`" not in public]


needs_bash = pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="it needs a POSIX system with bash")


def reproduce(tmp_path, tiny_folder, *names):
    """The script's `python` hands each command to this test, which forks it, and waits for its output."""
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\necho "python $*" >&2\nread status\ncat "$SAID"\nexit $status\n', "utf-8"
    )
    python.chmod(0o700)
    flags = ["--sample", "--model", tiny_folder, "--device", "cpu", "--limit", "4", "--seed", "1"]
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SAID": str(tmp_path / "said")}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    script = shutil.copy(ROOT / "reproduce.sh", tmp_path)
    with subprocess.Popen(["bash", script, *names, *flags], env=environment, text=True, **pipes) as bash:
        for line in bash.stderr:
            _, name, *words = line.split()
            (tmp_path / "said").write_text(output_of(ROOT / name, *words, cwd=tmp_path), encoding="utf-8")
            print(0, file=bash.stdin, flush=True)
        assert "That took" in bash.stdout.read() and bash.wait() == 0
    [out] = (tmp_path / "runs").iterdir()
    return out


@needs_bash
def test_the_script_makes_only_the_rows_that_are_named(tiny_folder, tmp_path):
    out = reproduce(tmp_path, tiny_folder, "best", "finetune", "best")
    assert {path.parent.name for path in out.glob("*/results.json")} == {"best", "finetune"}
    tables = (out / "tables-best-finetune.md").read_text(encoding="utf-8")
    assert re.search(r"\| adapters \([^|]*best recipe", tables) and "| finetune (" in tables


@needs_bash
def test_the_script_has_the_settings_of_the_larger_models_stored_runs(tiny_folder, tmp_path):
    made = results(reproduce(tmp_path, tiny_folder, "medium") / "medium")["settings"]
    for task in ("sst", "srl", "woz"):
        stored = json.loads((ROOT / f"results/medium-{task}.json").read_text(encoding="utf-8"))["settings"][task]
        rehearsed = {"sample", "limit", "seed", "epochs", "batch_size", "method_settings"}
        assert {key for key in stored if stored[key] != made[task][key]} <= rehearsed


@needs_bash
def test_the_script_refuses_a_wrong_name_before_any_training(tmp_path):
    script = shutil.copy(ROOT / "reproduce.sh", tmp_path)
    ended = subprocess.run(["bash", script, "best", "bset"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "") and ended.stderr.startswith("error: No row is called 'bset'")


@needs_bash
def test_the_rehearsal_makes_every_table(tiny_folder, tmp_path):
    tmp_path = reproduce(tmp_path, tiny_folder)
    assert tmp_path.name.startswith("reproduce-sample-") and tmp_path.name.endswith("-seed-1")
    stream, amazon = ((tmp_path / name).read_text(encoding="utf-8") for name in ("tables.md", "tables-amazon.md"))
    assert all(f"| {method} (" in stream for method in ("adapters", "lamol", "finetune")) and "amazon" not in stream
    assert [list(results(tmp_path / f"{method}-amazon")["scores"]) for method in ("adapters", "lamol")] == [
        ["sst", "srl", "woz", "amazon"]
    ] * 2
    assert "| amazon |" in amazon
