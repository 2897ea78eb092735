"""Runs that were stored in format 1 open whole. Never change the files in format1/: users have runs like them.

adapters/ and lamol/ have learnt sst, woz and tickets.csv on a toy backbone, and were stopped in the first step of srl.
In 67300be/, that commit has learnt sst, srl and woz with each method, once to the end and once stopped in srl.
In b4f24e3/, that commit has run the COMMANDS below. A folder whose name says so was stopped in its second task.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import ROOT, main_of, results, stored_bytes, without_marks, write_backbone

import api
import lamol
import train
from app.commands.evaluate import main as evaluate_main
from app.commands.report import main as report_main
from app.reporting.compare import score_matrix
from app.store.learnt import weights_of
from app.store.record import OlderForm
from app.store.results import finished_results
from app.tasks.builtin import CORPORA
from plumbing.download import cache_home
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors

FLAGS = ["--sample", "--limit", "4", "--device", "cpu"]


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
    evaluate_main([str(run), "--device", "cpu"])
    assert capsys.readouterr().out.count("measured") == 3 and results(run)["scores"] == before["scores"]
    report_main([str(run)])
    assert f"| {before['scores']['sst']['em']:.2f} (" in capsys.readouterr().out


def test_its_checkpoint_resumes_with_the_recipe_that_it_has(run, capsys):
    adapters = {name: raw for name, raw in stored_bytes(run).items() if name.startswith("adapters/")}
    main_of(train if adapters else lamol)(["--tasks", "srl", "--out", str(run), *FLAGS])
    assert "srl: resuming after step 1" in capsys.readouterr().err
    assert sorted(results(run)["scores"]) == ["srl", "sst", "tickets", "woz"]
    assert results(run)["settings"]["srl"]["lr"] == 0.01 and adapters.items() <= stored_bytes(run).items()


@pytest.fixture
def released(tmp_path):
    write_backbone(cache_home() / "models/toy/backbone")
    return shutil.copytree(ROOT / "tests/format1/67300be", tmp_path / "released")


@pytest.mark.parametrize(("script", "name"), [(train, "adapters"), (lamol, "lamol")])
def test_a_stopped_run_of_the_release_ends_as_its_unbroken_one_did(released, capsys, script, name):
    def weights(run):
        return {path.name: weights_of(read_tensors(path)[0]) for path in run.rglob("*.safetensors")}

    stopped, finished = released / f"{name}-stopped", released / f"{name}-finished"
    more = ["--widths", "2", "3"] if script is train else ["--real", "--gamma", "0.5"]
    main_of(script)(["--tasks", "sst", "srl", "--out", str(stopped), *FLAGS, "--epochs", "2", "--lr", "0.01", *more])
    out, err = capsys.readouterr()
    assert "sst: already learnt, so skipped\n" in out and "srl: resuming after step 2" in err
    main_of(script)(["--tasks", "woz", "--out", str(stopped), *FLAGS, "--epochs", "2", "--lr", "0.01", *more])
    # The first weights of woz's adapters come from torch's generator, and Adam magnifies another CPU's rounding.
    found, expected = ({k: v for k, v in weights(run).items() if "woz" not in k} for run in (stopped, finished))
    differences = torch.cat(
        [(found[file][k] - t).abs().flatten() for file in expected for k, t in expected[file].items()]
    )
    assert differences.quantile(0.95) < 1e-4


@pytest.mark.parametrize("name", ["adapters", "lamol"])
def test_a_finished_run_of_the_release_reports_with_its_metric_named_and_can_gain_the_new_one(released, capsys, name):
    run = released / f"{name}-finished"
    before, answers, matrix = results(run), stored_bytes(run), score_matrix(finished_results(run))
    report_main([str(run)])
    old = capsys.readouterr().out
    assert "srl by nf1" in old and "| srl | woz | srl (nf1) |" in old
    evaluate_main([str(run), "--device", "cpu"])
    assert without_marks(stored_bytes(run)) == answers and next(iter(results(run)["scores"]["srl"])) == "nf1_first"
    assert all(scores.items() <= results(run)["scores"][task].items() for task, scores in before["scores"].items())
    assert score_matrix(finished_results(run)) == matrix
    capsys.readouterr()
    report_main([str(run)])
    assert "(nf1)" not in capsys.readouterr().out


def test_its_scores_are_measured_anew_and_follow_its_answers(run):
    """Most stored scores are 0. So the stored answers are made the right ones, and then each has to be given again."""
    rows = read_json_lines(run / "predictions/sst.jsonl")
    gold = {row["context"]: row["prediction"] for row in rows} | {rows[0]["context"]: "another answer"}
    read = CORPORA["sst"].read

    def with_those_answers(path):
        return (replace(example, answers=(gold.get(example.context, ""),)) for example in read(path))

    with patch.dict(CORPORA, sst=replace(CORPORA["sst"], read=with_those_answers)):
        evaluate_main([str(run), "--device", "cpu"])
    assert results(run)["scores"]["sst"]["em"] == pytest.approx(100 - 100 / len(rows), abs=1e-3) and len(rows) > 1


TICKETS = "tickets=tickets.csv"
COMMANDS = {
    "finished": (train, f"--tasks sst srl {TICKETS} --widths 2 3"),
    "parts": (train, f"--tasks {TICKETS},tickets-test.csv --parts 2 --widths 2 3"),
    "lamol-finished": (lamol, "--tasks sst srl --real --gamma 0.5"),
    "redo-stopped": (train, "--tasks sst woz --widths 2 3 --redo sst woz"),
}
UNBROKEN = {"stopped": "finished", "parts-stopped": "parts", "lamol-stopped": "lamol-finished"}
COMMANDS |= {stopped: COMMANDS[finished] for stopped, finished in UNBROKEN.items()}


@pytest.fixture
def again(tmp_path, monkeypatch):
    """Repeat the command that wrote one of b4f24e3's folders, or with other `tasks`, add those to it."""
    write_backbone(cache_home() / "models/toy/backbone")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format1/b4f24e3", tmp_path / "b4f24e3"))
    for name in ("tickets.csv", "tickets-test.csv"):
        shutil.copy(ROOT / "tests/format1" / name, name)

    def run(name, tasks=None):
        script, words = COMMANDS[name]
        words = f"--tasks {tasks}" if tasks else words
        main_of(script)(
            [*words.split(), "--out", name, "--model", "toy/backbone", *FLAGS, "--epochs", "2", "--lr", "0.01"]
        )
        return Path(name)

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_of_b4f24e3_answers_and_reports_as_it_was_stored(again, capsys, name):
    before, loaded = results(run := Path(name)), api.load_run(name, device="cpu")
    assert sorted(loaded.tasks) == sorted(before["tasks"])
    for path in run.glob("predictions/*"):
        task, _, mark = path.stem.partition("+")
        rows = read_json_lines(path)
        replies = api.answer(loaded, rows, None if mark == "route" else task)
        if mark == "route":  # only answers with the task named are promised
            assert {reply.task for reply in replies} <= set(before["tasks"])
        else:
            assert [reply.prediction for reply in replies] == [row["prediction"] for row in rows]
    report_main([name])
    out, err = capsys.readouterr()
    assert all(f"| {next(iter(scores.values())):.2f} (" in out for scores in before["scores"].values()) and not err


@pytest.mark.parametrize("name", UNBROKEN.values())
def test_a_finished_run_of_b4f24e3_is_left_as_it_is_and_takes_one_more_task(again, capsys, name):
    before, files = results(run := Path(name)), stored_bytes(Path(name))
    assert results(again(name)) == before and stored_bytes(run) == files
    assert capsys.readouterr().out.count("already learnt, so skipped\n") == len(before["tasks"])
    after = results(again(name, "woz"))
    assert list(after["scores"]) == [*before["tasks"], "woz"] and after["stages"][:-1] == before["stages"]
    assert all(before[key].items() <= after[key].items() for key in ("settings", "sha256", "trained_on", "hardware"))
    assert capsys.readouterr().out.count("is retained") == (0 if "lamol" in name else len(before["tasks"]))


@pytest.mark.parametrize("name", UNBROKEN)
def test_a_stopped_run_of_b4f24e3_ends_as_its_unbroken_one_did_and_takes_one_more_task(again, capsys, name):
    [stopped] = (path.stem for path in Path(name).glob("checkpoints/*"))
    run, unbroken = again(name), Path(UNBROKEN[name])
    assert f"{stopped}: resuming after step" in capsys.readouterr().err
    file = "model.safetensors" if "lamol" in name else f"adapters/{stopped}.safetensors"
    found, expected = (weights_of(read_tensors(folder / file)[0]) for folder in (run, unbroken))
    assert torch.cat([(found[key] - t).abs().flatten() for key, t in expected.items()]).quantile(0.95) < 1e-4
    assert all(results(run)[key] == results(unbroken)[key] for key in ("tasks", "replay"))
    assert all(results(run)[key][stopped] == results(unbroken)[key][stopped] for key in ("settings", "trained_on"))
    assert results(run)["scoring"][stopped]["sha256"] == results(unbroken)["scoring"][stopped]["sha256"]
    assert isinstance(api.load_run(run, device="cpu").learnt(stopped).form, OlderForm)
    assert list(results(again(name, "woz"))["scores"]) == [*results(unbroken)["tasks"], "woz"]


@pytest.mark.skipif(os.name == "nt", reason="the stopped command had POSIX paths, so here it is another command")
def test_a_stopped_redo_of_b4f24e3_does_not_start_over(again, capsys):
    again("redo-stopped")
    said = capsys.readouterr().err
    assert "sst: training" not in said and "woz: resuming after step 1" in said


def test_a_task_of_b4f24e3_keeps_its_split_and_is_not_scored_on_a_file_that_reads_otherwise(again, capsys):
    before = results(run := again("parts"))
    evaluate_main(["parts", "--device", "cpu"])
    assert results(run)["scores"] == before["scores"] and capsys.readouterr().out.count("measured") == 2
    header, *rows = Path("tickets.csv").read_text(encoding="utf-8").splitlines(keepends=True)
    Path("tickets.csv").write_text("".join([header, *rows[::-1]]), encoding="utf-8")
    with pytest.raises(SystemExit, match="2"):
        evaluate_main(["parts", "--device", "cpu"])
    out, err = capsys.readouterr()
    assert results(run)["scores"] == before["scores"] and "measured" not in out and "add --redo tickets-1" in err
    assert api.answer(api.load_run(run, device="cpu"), ["7 $$$$"], "tickets-1")[0].prediction
