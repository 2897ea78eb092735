"""reproduce.sh, the script behind the README's results."""

import json
import os
import re
import shutil
import subprocess

import pytest
from forked import output_of
from helpers import ROOT, results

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
