"""A run keeps the rows that it is scored on, and its weights stay tied to those that they were taught."""

import shutil
import signal
from pathlib import Path

import pytest
from helpers import on_call, rescore, results, stored_bytes, write_tickets

import api
import train
from app.run.weights import AdapterFiles
from app.tasks import splits
from plumbing.files import read_json_lines

WHOLE = ("--limit", 999, "--epochs", 1)


@pytest.fixture(autouse=True)
def in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write(name, numbers, spell=str):
    rows = "".join(f"{spell(f'text number {n}')},{n % 2}\n" for n in numbers)
    Path(name).write_text("text,label\n" + rows, encoding="utf-8")


def scored(run, *flags, file="a"):
    rescore(run, *flags)
    return {int(row["context"].split()[-1].strip(".")) for row in read_json_lines(run / f"predictions/{file}.jsonl")}


def test_no_taught_row_is_scored_after_the_file_is_respelt_or_loses_rows(teach, monkeypatch, capsys):
    monkeypatch.setattr(splits, "MOST_HELD_OUT", 10)
    write("a.csv", range(300))
    held_out = scored(run := teach("a.csv", *WHOLE))
    write("a.csv", range(300), lambda text: text.title().replace(" ", "  ") + ".")
    assert scored(run, "--tasks", "a.csv", "--replace") == held_out and len(held_out) == 10
    write("a.csv", range(100, 300))
    assert scored(run, "--tasks", "a.csv", "--replace") == {number for number in held_out if number >= 100}
    n_left_out = results(run)["scoring"]["a"]["left_out"]
    assert n_left_out and f"a: {n_left_out} test inputs were left out" in capsys.readouterr().out


def test_test_rows_that_are_also_in_train_are_left_out(teach):
    write("a.csv", range(20))
    write("b.csv", range(15, 25), str.upper)
    run = teach("a=a.csv,b.csv", *WHOLE)
    write("a.csv", range(10))
    assert (
        scored(run, "--tasks", "a=a.csv,b.csv") == set(range(20, 25)) and results(run)["scoring"]["a"]["left_out"] == 5
    )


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
    record = AdapterFiles(teach("a", "--redo", "a")).card("a")
    assert (record.form.labels, record.metrics[0], record.form.answer_limit) == ((), "nf1", 3)
    assert AdapterFiles(teach("a", "--redo", "a", "--labels", "closed")).card("a").form.labels


def test_redo_reads_the_file_where_it_was_last_read_and_says_which(teach, tmp_path, capsys):
    (tmp_path / "first").mkdir()
    write("first/a.csv", range(40))
    teach("first/a.csv", *WHOLE, out="first/run")
    shutil.copytree("first", "second")
    write("second/a.csv", range(100, 140))
    assert max(scored(teach("a", "--redo", "a", *WHOLE, out="second/run"))) < 40
    assert f"a: reading {tmp_path / 'first/a.csv'}" in capsys.readouterr().err
    assert min(scored(teach("second/a.csv", "--redo", "a", *WHOLE, out="second/run"))) >= 100
    assert min(scored(teach("a", "--redo", "a", *WHOLE, out="second/run"))) >= 100


@pytest.mark.parametrize("method", ["train", "shared", "lamol"])
def test_a_run_that_is_copied_away_from_its_data_is_scored_in_every_way_and_takes_more_tasks(
    tiny_folder, data_dir, method
):
    for name, numbers in {"a": range(20), "b": range(20, 30), "c": range(30, 40)}.items():
        write(f"{name}.csv", numbers)
    flags = {"method": method, "model": tiny_folder, "device": "cpu", "limit": 8, "steps": 2}
    Path("far").mkdir()
    api.learn("run", "a=a.csv,b.csv,c.csv", "woz", data_dir=data_dir, **flags)
    ways = [[], ["--route"], ["--split", "dev"], ["--top-k", 3], ["--rows", 2]]
    before = [rescore(Path("run"), *way)["scores"] for way in ways], stored_bytes(Path("run"))
    run = Path(shutil.move("run", "far/away"))
    for path in [*Path().glob("*.csv"), *run.glob("predictions/*"), run / "results.json"]:
        path.unlink()
    shutil.rmtree(data_dir)
    assert ([rescore(run, *way)["scores"] for way in ways], stored_bytes(run)) == before
    assert list(api.learn(run, "a", "woz", "sst", sample=True, **flags)) == ["a", "woz", "sst"]


def test_a_mended_file_changes_no_score_until_it_is_named_or_trained_on(teach, capsys):
    write("a.csv", range(40))
    before = scored(run := teach("a.csv", *WHOLE)), results(run)["scoring"]
    write("a.csv", range(90))
    teach("a.csv", *WHOLE)
    assert "trained with other data" in capsys.readouterr().out
    assert (scored(run), results(run)["scoring"]) == before
    assert "a: scored on the rows that the run keeps" in capsys.readouterr().out
    assert before[0] < scored(run, "--tasks", "a=a.csv", file="a+other-rows") and results(run)["scoring"] == before[1]
    assert f"a: scored on the rows that are held out of {Path('a.csv').resolve()}" in capsys.readouterr().out


@pytest.mark.parametrize("trained_on", ["a.csv", "a=a.csv,b.csv"])
def test_a_file_of_new_rows_is_scored_whole_but_for_what_was_taught(teach, capsys, trained_on):
    write("a.csv", range(40))
    write("b.csv", range(50, 55))
    taught = min(set(range(40)) - scored(run := teach(trained_on, *WHOLE)))
    rows = "".join(f"text number {n},1.0\n" for n in [taught, *range(100, 130)])
    Path("new.csv").write_text("words,kind\n" + rows, encoding="utf-8")
    words = ["--tasks", "a=new.csv", "--columns", "context=words,answer=kind"]
    assert scored(run, *words, file="a+other-rows") == set(range(100, 130))
    assert f"scored on the rows of {Path('new.csv').resolve()}" in (out := capsys.readouterr().out)
    assert "1 test inputs were left out" in out
    assert {row["answers"][0] for row in read_json_lines(run / "predictions/a+other-rows.jsonl")} == {"1"}
    rescore(run, *words, "--replace")
    Path("new.csv").unlink()
    assert scored(run) == set(range(100, 130))
    assert max(scored(teach("a", "--redo", "a", *WHOLE))) < 100


def test_a_new_test_file_beside_the_same_training_file_is_scored_from_then_on(teach):
    write("a.csv", range(20))
    write("b.csv", range(30, 35))
    write("c.csv", range(40, 45))
    teach("a=a.csv,b.csv", *WHOLE)
    assert scored(teach("a=a.csv,c.csv", *WHOLE)) == set(range(40, 45))


def test_an_adapter_that_is_copied_in_gets_its_rows_from_a_file_that_is_named_once(teach, refused):
    write("a.csv", range(40))
    held_out = scored(other := teach("a.csv", *WHOLE, out="other"))
    shutil.copy(other / "adapters/a.safetensors", (run := teach("sst")) / "adapters")
    assert "a could not be scored" in refused(rescore, run)
    assert scored(run, "--tasks", "a.csv") == held_out
    Path("a.csv").unlink()
    assert scored(run) == held_out


def test_another_folder_of_the_built_in_tasks_is_other_rows(teach, data_dir):
    before = results(run := teach("sst", *WHOLE))["scoring"]
    (data_dir / "sst/test_binary_sent.csv").write_text("label,sentence\n1,Other.\n", encoding="utf-8")
    assert rescore(run, "--data-dir", data_dir)["scoring"] == before
    assert rescore(run, "--data-dir", data_dir, "--replace")["scoring"]["sst"]["examples"] == 1


def test_kept_rows_that_were_changed_are_refused_with_a_cure_that_works(teach, refused):
    write("a.csv", range(40))
    before = scored(run := teach("a.csv", *WHOLE))
    [path] = run.glob("rows/*")
    path.write_bytes(path.read_bytes().replace(b"number", b"digit"))
    assert f"{path} no longer has the rows" in refused(rescore, run)
    path.unlink()
    assert scored(run) == before
