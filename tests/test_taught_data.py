"""A task's weights stay tied to the rows that they were taught, whatever happens to its files."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from helpers import on_call, results, write_tickets

import train
from app.commands.evaluate import main as evaluate_main
from app.store.weights import AdapterFiles
from app.tasks import splits
from plumbing.files import read_json_lines

WHOLE = ("--limit", 999, "--epochs", 1)


@pytest.fixture(autouse=True)
def in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write(name, numbers, spell=str):
    rows = "".join(f"{spell(f'text number {n}')},{n % 2}\n" for n in numbers)
    Path(name).write_text("text,label\n" + rows, encoding="utf-8")


def scored(run):
    evaluate_main([str(run), "--device", "cpu"])
    return {int(row["context"].split()[-1].strip(".")) for row in read_json_lines(run / "predictions/a.jsonl")}


def test_no_taught_row_is_scored_after_the_file_is_respelt_or_loses_rows(teach, monkeypatch, capsys):
    monkeypatch.setattr(splits, "MOST_HELD_OUT", 10)
    write("a.csv", range(300))
    held_out = scored(run := teach("a.csv", *WHOLE))
    write("a.csv", range(300), lambda text: text.title().replace(" ", "  ") + ".")
    assert scored(run) == held_out and len(held_out) == 10
    write("a.csv", range(150, 300))
    assert scored(run) == {number for number in held_out if number >= 150}
    n_left_out = results(run)["scoring"]["a"]["left_out"]
    assert n_left_out and f"a: {n_left_out} test inputs were left out" in capsys.readouterr().out


def test_test_rows_that_are_also_in_train_are_left_out(teach):
    write("a.csv", range(20))
    write("b.csv", range(15, 25), str.upper)
    run = teach("a=a.csv,b.csv", *WHOLE)
    write("a.csv", range(10))
    assert scored(run) == set(range(20, 25)) and results(run)["scoring"]["a"]["left_out"] == 5


def test_rows_that_the_former_adapters_were_taught_stay_unscored_after_going_on_from_them(teach):
    write("a.csv", range(20))
    write("b.csv", range(30, 35))
    teach("a=a.csv,b.csv", *WHOLE)
    write("a.csv", range(20, 30))
    write("b.csv", [*range(5), *range(30, 35)])
    assert scored(teach("a", "--redo", "a", "--start-from", "a", *WHOLE)) == set(range(30, 35))


def test_a_redo_that_is_refused_or_stopped_leaves_the_old_task_with_its_file_and_its_curve(teach, refused, monkeypatch):
    write("a.csv", range(40))
    write("other.csv", range(100, 140))
    before, curve = scored(run := teach("a.csv", *WHOLE)), (run / "curves/a.csv").read_bytes()
    assert "Put it first" in refused(teach, "a=other.csv", "--redo", "a", "--start-from", "sst")
    assert scored(run) == before
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "backward", 2, lambda: signal.raise_signal(signal.SIGINT))
        teach("a=other.csv", "--redo", "a", *WHOLE)
    assert scored(run) == before and (run / "curves/a.csv").read_bytes() == curve
    assert min(scored(teach("a", "--redo", "a", *WHOLE))) >= 100 and (run / "curves/a.csv").read_bytes() != curve


def test_redo_keeps_the_flags_that_say_what_the_data_is(teach):
    teach(write_tickets(Path("a.csv")).name, "--labels", "open", "--metric", "nf1", "--answer-tokens", 3)
    record = AdapterFiles(teach("a", "--redo", "a")).record("a")
    assert (record.form.labels, record.metrics[0], record.form.answer_limit) == ((), "nf1", 3)
    assert AdapterFiles(teach("a", "--redo", "a", "--labels", "closed")).record("a").form.labels


def test_a_copied_project_goes_on_with_its_own_files_and_a_moved_run_with_the_old(teach, tmp_path):
    (tmp_path / "first").mkdir()
    write("first/a.csv", range(40))
    teach("first/a.csv", *WHOLE, out="first/runs/mine")
    shutil.copytree("first", "second")
    scored(Path("second/runs/mine"))
    write("second/a.csv", range(100, 140))
    assert min(scored(teach("a", "--redo", "a", *WHOLE, out="second/runs/mine"))) >= 100
    shutil.move("first/runs/mine", "elsewhere")
    assert max(scored(Path("elsewhere"))) < 40
    assert json.loads(Path("elsewhere/run.json").read_bytes())["data"]["a"]["files"]["train"] == str(
        tmp_path / "first/a.csv"
    )
