"""Runs that a release stored open whole. Never change the files in format1/ and format2/: users have runs like them.

A folder there that is named after a commit was written by that commit, on a toy backbone, with the COMMANDS below.
Each run whose name says so was stopped in its last task but one, or else its last. format1/adapters and format1/lamol
have learnt sst, woz and tickets.csv, and were stopped in the first step of srl.
"""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import ROOT, main_of, on_call, rescore, results, stored_bytes, without_marks, write_backbone, write_tickets

import api
import lamol
import train
from app.report.compare import score_matrix
from app.report.runs import finished_results
from app.run.checkpoint import Checkpoint
from app.run.learnt import weights_of
from app.run.older import OlderForm
from app.run.results import results_of
from plumbing.download import cache_home
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors

TICKETS, SUMS = "tickets=tickets.csv,tickets-test.csv", "sums=sums.csv,sums-test.csv"
FIRST, LONG = "--limit 4 --epochs 2 --lr 0.01", "--limit 8 --epochs 150 --batch-size 99 --lr 0.03"
SHORT = "--limit 8 --steps 6"
RECENT = {
    "finished": (train, f"{TICKETS} {SUMS} sst", f"{LONG} --widths 8 8"),
    "parts": (train, f"{TICKETS} --parts 2", f"{LONG} --widths 8 8"),
    "lamol-finished": (lamol, f"{TICKETS} {SUMS}", f"{LONG} --gamma 1 --lambda 1"),
}
BY_RELEASE = {
    "format1/67300be": {
        "adapters-finished": (train, "sst srl woz", f"{FIRST} --widths 2 3"),
        "lamol-finished": (lamol, "sst srl woz", f"{FIRST} --real --gamma 0.5"),
    },
    "format1/b4f24e3": {
        "finished": (train, "sst srl tickets=tickets.csv", f"{FIRST} --widths 2 3"),
        "parts": (train, f"{TICKETS} --parts 2", f"{FIRST} --widths 2 3"),
        "lamol-finished": (lamol, "sst srl", f"{FIRST} --real --gamma 0.5"),
    },
    "format1/1a3ea84": RECENT,
    "format1/05113bc": RECENT,
    "format1/d28dbc4": RECENT
    | {
        "real": (lamol, f"{TICKETS} sst", f"{SHORT} --real"),
        "multitask": (lamol, f"{TICKETS} sst", f"{SHORT} --method multitask"),
        "two-settings": (train, TICKETS, "--steps 6 --method train:lr=0.02 --widths 2 2 --rows 5"),
    },
    "format2/d28dbc4": {
        "train": (train, "tickets.csv", f"{SHORT} --method train --widths 8 8"),
        "lora": (train, "tickets.csv", f"{SHORT} --method lora --widths 2 0"),
        "shared-best": (train, "srl", f"{SHORT} --method shared --recipe best --widths 8 8"),
        "shared-set": (train, "sst srl", f"{SHORT} --method shared:untrained=0.5,question_twice=True --widths 8 8"),
        "replay": (train, f"{TICKETS} {SUMS}", f"{SHORT} --method replay --widths 2 2"),
        "orthogonal": (train, f"{TICKETS} {SUMS}", f"{SHORT} --method orthogonal --widths 2 2"),
        "means": (train, f"{TICKETS} {SUMS}", f"{SHORT} --method means"),
    },
}
COMMANDS = {f"{release}/{name}": command for release, runs in BY_RELEASE.items() for name, command in runs.items()}
FINISHED = list(COMMANDS)
TWINS = {(run.removesuffix("finished").rstrip("-") + "-stopped").replace("/-", "/"): run for run in FINISHED}
UNBROKEN = {stopped: run for stopped, run in TWINS.items() if (ROOT / "tests" / stopped).is_dir()}
COMMANDS |= {stopped: COMMANDS[run] for stopped, run in UNBROKEN.items()}
COMMANDS["format1/b4f24e3/redo-stopped"] = (train, "sst woz", f"--widths 2 3 --redo sst woz {FIRST}")
COMMANDS["format1/d28dbc4/fixed-steps-stopped"] = (lamol, f"{TICKETS} sst", f"{SHORT} --real --gamma 1")
UNSORTED = ["format1/adapters", "format1/lamol"]


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Go into a copy of the project that a run was in."""

    def enter(run):
        write_backbone(cache_home() / "models/toy/backbone")
        monkeypatch.chdir(shutil.copytree((ROOT / "tests" / run).parent, tmp_path / "project"))
        write_backbone(Path("backbone"))
        others = "format1" if "b4f24e3" in run else "format1/d28dbc4"
        for path in (ROOT / "tests" / others).glob("*.csv"):
            Path(path.name).exists() or shutil.copy(path, path.name)
        return Path(Path(run).name)

    return enter


def again(run, tasks=None):
    """Repeat the command that wrote it, or with other `tasks`, add those to it."""
    script, first_tasks, flags = COMMANDS[run]
    flags = flags.replace("--epochs 150", "--epochs 1") if tasks else flags
    words = f"--tasks {tasks or first_tasks} --out {Path(run).name} --model toy/backbone --sample --device cpu {flags}"
    main_of(script)(words.split())
    return results(Path(Path(run).name))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lost(old, new, place=()):
    """All that the old results say, and the new ones do not."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key, value in old.items() for each in lost(value, new.get(key), (*place, key))]
    return [] if old == new else [(place, old, new)]


def lasting(stored, is_scored_again=True):
    """With --rows where it now stands, and without what a new scoring changes: the oldest had other intervals."""
    for task, settings in stored["settings"].items():
        is_scored_again and stored["times"][task].pop("score_seconds", None)
        stored["scoring"][task] |= {"rows": settings.pop("rows")} if "rows" in settings else {}
    for history in filter(None, [stored, stored.get("routed")] * is_scored_again):
        "size" in stored or history.pop("intervals")
        for how in [*history["scoring"].values(), *history["stages"][-1]["scoring"].values()]:
            how.pop("status", None)
            if how.get("right_task") == 0 and "routed_home" not in stored:  # which nothing had shown, without a router
                del how["right_task"]
    return {key: value for key, value in stored.items() if key != "format"}


def test_no_stored_run_is_left_out():
    stored = {path.parent.relative_to(ROOT / "tests").as_posix() for path in ROOT.glob("tests/format*/**/run.json")}
    assert stored == {*COMMANDS, *UNSORTED}


@pytest.mark.parametrize("name", [*COMMANDS, *UNSORTED])
def test_it_answers_and_reports_as_it_was_stored_and_that_writes_nothing(copied, capsys, name):
    files, before = files_in(run := copied(name)), results(run)
    loaded = api.load_run(run, device="cpu") if before["tasks"] else None
    for path in run.glob("predictions/*"):
        task, _, mark = path.stem.partition("+")
        replies = api.answer(loaded, rows := read_json_lines(path), None if mark == "route" else task)
        if mark == "route" and "b4f24e3" in name:  # only its answers with the task named are promised
            assert {reply.task for reply in replies} <= set(before["tasks"])
        else:
            assert [reply.prediction for reply in replies] == [row["prediction"] for row in rows]
    if loaded:
        assert lost(lasting(results(run), False), json.loads(json.dumps(results_of(loaded.run)))) == []
        api.print_report(run)
        out, err = capsys.readouterr()
        assert all(f"| {next(iter(scores.values())):.2f} (" in out for scores in before["scores"].values())
        assert "b4f24e3/parts" in name or all("too long for the model" in line for line in err.splitlines())
    assert files_in(run) == files


@pytest.mark.parametrize("name", [*FINISHED, *UNSORTED])
def test_away_from_its_data_it_is_scored_again_and_its_results_lose_nothing(copied, capsys, monkeypatch, name):
    files, before = stored_bytes(run := copied(name)), lasting(results(run))
    matrix = score_matrix(finished_results(run))
    for path in Path().glob("*.csv"):
        path.unlink()
    monkeypatch.setattr("app.tasks.builtin.SAMPLE_FOLDER", None)
    monkeypatch.setattr("app.run.sources.SAMPLE_FOLDER", Path("nowhere"))
    after = rescore(run)
    assert capsys.readouterr().out.count("measured") == len(before["tasks"])
    assert lost(before, after) == []
    assert "rescored_by" not in after
    assert without_marks(files).items() <= without_marks(stored_bytes(run)).items()
    assert score_matrix(finished_results(run)) == matrix and after["format"] == 3


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_one_is_skipped_and_takes_one_more_task(copied, capsys, name):
    before = lasting(results(run := copied(name)))
    weights = {path: raw for path, raw in files_in(run).items() if path.suffix == ".safetensors"}
    repeated = again(name)
    assert lost(before, repeated) == []
    assert weights.items() <= files_in(run).items()
    assert "already learnt, so skipped\n" in (out := capsys.readouterr().out) and "trained with" not in out
    if "multitask" not in name:
        after = again(name, "amazon")
        assert list(after["scores"]) == [*before["tasks"], "amazon"] and not lost(
            before["stages"], after["stages"][:-1]
        )
        assert all(before[key].items() <= after[key].items() for key in ("settings", "sha256", "trained_on"))
        assert capsys.readouterr().out.count("is retained") == len(before["tasks"]) * (run / "adapters").exists()


@pytest.mark.parametrize("name", UNBROKEN)
def test_a_stopped_one_ends_as_its_unbroken_one_did_even_if_it_is_stopped_once_more(copied, monkeypatch, capsys, name):
    run, unbroken = copied(name), Path(Path(UNBROKEN[name]).name)
    [stopped] = (path.stem for path in run.glob("checkpoints/*"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        on_call(patch, Checkpoint, "note", 1, lambda: signal.raise_signal(signal.SIGINT))
        again(name)
    found, expected = again(name), lasting(results(unbroken))
    assert capsys.readouterr().err.count(f"{stopped}: resuming after step") == 2
    file = f"adapters/{stopped}.safetensors" if (run / "adapters").exists() else "model.safetensors"
    ours, theirs = (
        weights_of(read_tensors(folder / file)[0]) or read_tensors(folder / file)[0] for folder in (run, unbroken)
    )
    differences = torch.cat([(ours[key] - t).abs().flatten() for key, t in theirs.items() if t.is_floating_point()])
    is_oldest = "67300be" in name or "b4f24e3" in name  # Adam magnifies another CPU's rounding in their first steps
    assert differences.quantile(0.95) < (1e-4 if is_oldest else 1e-5)
    assert lost({key: expected[key] for key in ("tasks", "replay")}, found) == []
    assert found["trained_on"][stopped] == expected["trained_on"][stopped]
    assert found["scoring"][stopped]["sha256"] == expected["scoring"][stopped]["sha256"]
    assert is_oldest or found["scores"][stopped] == expected["scores"][stopped]
    assert "format2" in name or found["settings"][stopped] == expected["settings"][stopped]
    assert isinstance(api.load_run(run, device="cpu").learnt(stopped).form, OlderForm) == (
        is_oldest or "1a3ea84" in name
    )


@pytest.mark.parametrize("name", UNSORTED)
def test_a_checkpoint_resumes_with_the_recipe_that_it_has(copied, capsys, name):
    run = copied(name)
    assert api.answer(api.load_run(run, device="cpu"), ["7 $$$$"])[0].task == "tickets"
    main_of(lamol if "lamol" in name else train)(f"--tasks srl --out {run} --sample --limit 4 --device cpu".split())
    assert "srl: resuming after step 1" in capsys.readouterr().err
    assert len(results(run)["scores"]) == 4 and results(run)["settings"]["srl"]["lr"] == 0.01


@pytest.mark.parametrize("name", BY_RELEASE["format1/67300be"])
def test_a_score_by_an_older_metric_is_reported_as_such_until_it_gains_the_new_one(copied, capsys, name):
    api.print_report(run := copied(f"format1/67300be/{name}"))
    old = capsys.readouterr().out
    assert "srl by nf1" in old and "| srl | woz | srl (nf1) |" in old
    assert next(iter(rescore(run)["scores"]["srl"])) == "nf1_first"
    capsys.readouterr()
    api.print_report(run)
    assert "(nf1)" not in capsys.readouterr().out


def test_its_scores_are_really_measured_anew(copied, capsys, monkeypatch):
    before = results(run := copied("format1/d28dbc4/finished"))["scores"]
    monkeypatch.setattr("evaluate.predict", lambda _model, _learnt, examples, *_: [e.answers[0] for e in examples])
    assert rescore(run)["scores"] == before and "today's code gives em 100.00" in capsys.readouterr().out
    assert rescore(run, "--replace")["scores"]["sst"] == {"em": 100} != before["sst"]


@pytest.mark.skipif(os.name == "nt", reason="the stopped command had POSIX paths, so here it is another command")
def test_a_stopped_redo_does_not_start_over(copied, capsys):
    copied(name := "format1/b4f24e3/redo-stopped")
    again(name)
    said = capsys.readouterr().err
    assert "sst: training" not in said and "woz: resuming after step 1" in said


def test_a_task_without_digests_of_its_inputs_is_not_scored_on_a_file_that_reads_otherwise(copied, refused):
    before = results(run := copied("format1/b4f24e3/parts"))["scores"]
    assert rescore(run, "--tasks", TICKETS)["scores"] == before
    header, *rows = Path("tickets.csv").read_text(encoding="utf-8").splitlines(keepends=True)
    Path("tickets.csv").write_text("".join([header, *rows[::-1]]), encoding="utf-8")
    assert "add --redo tickets-1" in refused(rescore, run, "--tasks", TICKETS)
    assert rescore(run)["scores"] == before


def test_a_task_keeps_its_reading_of_its_file_until_it_is_redone(copied):
    def answers():
        return {row["answers"][0] for row in read_json_lines(run / "predictions/sums.jsonl")}

    rescore(run := copied(name := "format1/1a3ea84/finished"), "--tasks", SUMS, "--replace")
    assert answers() == {"5", "6"}
    again(name, "sums --redo sums")
    assert answers() == {"5.000", "6.000"}


@pytest.mark.parametrize("folder", ["train", "lora", "train-stopped", "lora-stopped"])
def test_it_keeps_its_vote_also_for_a_new_task_and_its_row_says_so(copied, capsys, folder):
    copied(name := f"format2/d28dbc4/{folder}")
    write_tickets(Path("more.csv"), first=100)
    found = again(name, "tickets.csv more.csv")
    assert all("adapters_alone" in found["scoring"][task] for task in ("tickets", "more"))
    api.print_report(folder, brief=True)
    assert f"| {folder.removesuffix('-stopped')}:vote=True |" in capsys.readouterr().out


@pytest.mark.parametrize("folder", ["shared-best-stopped", "shared-set-stopped"])
def test_a_stopped_task_goes_on_without_what_its_method_did_not_read(copied, folder):
    copied(name := f"format2/d28dbc4/{folder}")
    settings = again(name)["settings"]["srl"]
    assert not settings.get("question_twice") and not settings["untrained"]


def test_a_folder_with_two_settings_goes_on_with_either_and_its_row_names_both(copied, capsys):
    run = copied("format1/d28dbc4/two-settings")
    api.learn(run, "woz", method="train:lr=0.01", sample=True, steps=1, rows=5, widths=(2, 2), device="cpu")
    api.print_report(run, brief=True)
    assert "| train:lr=0.01,vote=True then train:lr=0.02,vote=True |" in capsys.readouterr().out


def test_a_run_that_scored_some_rows_is_scored_on_all_from_its_files(copied, capsys):
    before = results(run := copied("format1/d28dbc4/two-settings"))["scoring"]["sst"]["examples"]
    assert before == 5 and rescore(run, "--rows", "all", "--replace")["scoring"]["sst"]["examples"] == 60


def test_a_saved_comparison_opens_with_its_rows_pooled(capsys):
    api.print_report(path := ROOT / "tests/format2/d28dbc4/saved-comparison.json", brief=True)
    *rows, _, caption = capsys.readouterr().out.strip().splitlines()[-4:]
    assert len(json.loads(path.read_bytes())) == 4 and [row.split(" | ")[1] for row in rows] == [
        "25.0 ± 0.0",
        "0.0 ± 0.0",
    ]
    assert all(part in caption for part in ["sample, 4 rows, 2 steps", "2 runs (2 seeds)", "no marks", "away for sst"])


def test_lamol_stopped_with_its_replay_inside_its_steps_starts_that_task_again(copied, capsys):
    run = copied(name := "format1/d28dbc4/fixed-steps-stopped")
    shutil.copytree(run, "kept")
    again(name)
    said, found = capsys.readouterr().err, stored_bytes(run)
    assert "sst: starting again" in said and "resuming" not in said and "tickets: training" not in said
    shutil.rmtree(run)
    shutil.rmtree(Path("kept").rename(run) / "checkpoints")
    again(name)
    assert stored_bytes(run) == found
