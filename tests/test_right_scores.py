"""No score leaves out what it should count, counts what it should leave out, or is set beside one of other examples."""

import shutil
import signal
from pathlib import Path

import pytest
from helpers import main_of, on_call, results, stored_bytes

import api
import evaluate
import lamol
import report
import train
from app.reporting.compare import score_matrix
from app.store.results import finished_results
from app.store.run import Run
from plumbing.files import read_json_lines

WHOLE = ("--limit", 999, "--epochs", 1)


@pytest.fixture(autouse=True)
def in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write(name, labels, numbers=range(6), mode="w"):
    """Each label's texts are made of a sign of its own."""
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, mode, encoding="utf-8") as file:
        file.write("text,label\n" * (mode == "w"))
        file.writelines(f"{label * 9}{n}{label * 9},{label}\n" for label in labels for n in numbers)


def rescore(run, *flags):
    main_of(evaluate)([str(run), "--device", "cpu", *flags])
    return results(run)


def reported(capsys, *runs):
    capsys.readouterr()
    main_of(report)(list(map(str, runs)))
    return capsys.readouterr().out


def labels_of_parts(run):
    loaded = api.load_run(run, device="cpu")
    return ["".join(sorted(loaded.learnt(task).form.labels)) for task in loaded.tasks]


def test_labels_that_are_added_between_parts_all_get_a_part(teach, monkeypatch):
    def kill():
        raise SystemExit(137)

    write("train.csv", "ABCDEF")
    write("test.csv", "ABCDEFG", [9])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "fit", 2, kill)
        teach("x=train.csv,test.csv", "--parts", 3, *WHOLE)
    write("train.csv", "G", mode="a")
    assert labels_of_parts(teach("x=train.csv,test.csv", "--parts", 3, *WHOLE)) == ["AB", "CDE", "FG"]


def test_labels_that_no_part_has_are_named_and_count_as_wrong_until_they_are_taught(teach, capsys):
    write("train.csv", "ABCD")
    write("test.csv", "ABCD", [8, 9])
    command = ("x=train.csv,test.csv", "--parts", 2, *WHOLE)
    assert [each["em"] for each in results(teach(*command))["routed"]["scores"].values()] == [100, 100]
    write("train.csv", "E", mode="a")
    write("test.csv", "EZ", [9], mode="a")
    capsys.readouterr()
    run = teach(*command)
    out, err = capsys.readouterr()
    assert "1 label(s) that no part was taught: 'E'. To teach them, add --redo x-2" in err
    assert "a mean of 80.00 over 2 task(s). In it, 2 row(s) have a label that was never taught" in out
    assert "| Rows of untaught labels |" in (tables := reported(capsys, run)) and " | 2 |\n" in tables
    rescore(run, "--route")
    assert "x-1, x-2: 1 row(s) have a label that was never taught" in capsys.readouterr().out
    assert labels_of_parts(teach("x-2", "--redo", "x-2", *WHOLE)) == ["AB", "CDE"]
    assert sum(how.get("untaught", 0) for how in results(run)["routed"]["scoring"].values()) == 1


@pytest.mark.parametrize("script", [train, lamol])
def test_scores_of_other_examples_are_not_taken_for_forgetting(teach, study, capsys, script):
    def forgetting():
        return reported(capsys, run).split("### Table 3")[1].splitlines()[4].split(" | ")[-2]

    write("train.csv", "AB")
    write("test.csv", "AB", [9])
    run = {train: teach, lamol: study}[script]("x=train.csv,test.csv sst")
    before = forgetting()
    write("test.csv", "YZ", [9], mode="a")
    rescore(run)
    assert before and not forgetting()
    write("test.csv", "AB", [9])
    rescore(run)
    assert forgetting() == before


@pytest.mark.parametrize("namesake", ["train.csv", "test.csv"])
def test_a_copied_run_knows_its_files_by_their_rows(teach, capsys, namesake):
    write("first/train.csv", "AB")
    write("first/test.csv", "AB", [9])
    before = results(teach("x=first/train.csv,first/test.csv", *WHOLE, out="first/run"))
    shutil.copytree("first", "second")
    (other := Path("second", namesake)).write_bytes(other.read_bytes().replace(b",A", b",B", 1))
    run = Path("second/run")
    assert rescore(run)["scores"] == before["scores"]
    assert f"since {other.resolve()} has other rows" in capsys.readouterr().err
    folders = {Path(file).name: Path(file).parent.name for file in Run(run).manifest.own["x"].files.values()}
    assert folders == {"train.csv": "second", "test.csv": "second"} | {namesake: "first"}


def test_a_file_that_has_grown_where_it_was_moves_with_its_project(teach):
    write("first/a.csv", "AB", range(20))
    run = teach("first/a.csv", *WHOLE, out="first/run")
    write("first/a.csv", "AB", range(20, 40), mode="a")
    rescore(run)
    shutil.move("first", "second")
    assert rescore(Path("second/run"))["scoring"]["a"]["status"] == "measured"


def test_a_copied_run_knows_a_built_in_tasks_folder_by_its_rows(teach, data_dir):
    before = results(teach("sst", data=["--data-dir", data_dir]))
    for name in ("run", "data"):
        shutil.copytree(name, f"second/{name}")
    Path("second/data/sst/test_binary_sent.csv").write_text("label,sentence\n1,Other.\n", encoding="utf-8")
    assert rescore(Path("second/run"))["scoring"] == before["scoring"]


@pytest.mark.parametrize("script", [train, lamol])
def test_rows_that_were_taught_under_another_name_are_not_scored(teach, study, refused, script):
    def scored(task):
        return {row["context"][9] for row in read_json_lines(run / f"predictions/{task}.jsonl")}

    for name, numbers in {
        "a": [0, 1],
        "a-test": [2, 8],
        "b": [2, 3],
        "b-test": [0, 9],
        "c": [4],
        "c-test": [1, 3, 7],
    }.items():
        write(f"{name}.csv", "AB", numbers)
    for task, start in ("aa", "ba", "cb"):
        words = f"{task}={task}.csv,{task}-test.csv"
        run = teach(words, "--start-from", start) if script is train else study(words)
    assert [scored(task) for task in "abc"] == [{"2", "8"} if script is train else {"8"}, {"9"}, {"7"}]
    assert results(run)["scoring"]["c"]["left_out"] == 4
    again = [teach, "d=c.csv,a.csv", "--start-from", "c"] if script is train else [study, "d=c.csv,a.csv"]
    assert "are taught in another task" in refused(*again)


def test_a_built_in_tasks_rows_count_as_taught_too(study):
    known = api.load_task("sst", sample=True).examples[0]
    write("train.csv", "AB")
    rows = f'text,question,label\n"{known.context}",{known.question},A\nnew,{known.question},B\n'
    Path("test.csv").write_text(rows, encoding="utf-8")
    assert results(study("sst x=train.csv,test.csv", *WHOLE))["scoring"]["x"]["left_out"] == 1


def test_beside_a_baseline_the_adapters_are_also_shown_alone(teach, study, capsys):
    write("train.csv", "ABCD")
    write("test.csv", "ABCD", [8, 9])
    ours, theirs = teach("x=train.csv,test.csv", "--lr", 1e-9), study("x=train.csv,test.csv", out="lamol")
    alone = results(ours)["scoring"]["x"]["adapters_alone"]
    assert alone < results(ours)["scores"]["x"]["em"] and "without the router" not in reported(capsys, ours)
    assert f"alone: without the router | 1 | {alone:.2f} | {alone:.2f} |" in reported(capsys, ours, theirs)


def test_evaluating_nothing_is_an_error(teach, refused):
    write("a.csv", "AB")
    before = results(run := teach("a.csv"))
    Path("a.csv").unlink()
    assert "No task could be scored afresh" in refused(rescore, run) and results(run)["scores"] == before["scores"]


def test_a_replay_that_falls_short_gets_a_warning(study, capsys):
    study("sst woz", "--real", "--gamma", 1)
    assert "replays only" not in capsys.readouterr().err
    study("sst woz", "--real", "--gamma", 3, out="short")
    assert "warning: woz replays only 8 of" in capsys.readouterr().err


@pytest.mark.parametrize("is_scored_between", [False, True])
def test_a_kill_just_after_a_redo_is_stored_does_not_train_it_twice(teach, monkeypatch, is_scored_between):
    command = ("sst", "--redo", "sst", "--start-from", "sst")
    teach("sst", out="unbroken")
    run = teach("sst")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Run, "finish", lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
        teach(*command)
    if is_scored_between:
        rescore(run)
    assert stored_bytes(teach(*command)) == stored_bytes(teach(*command, out="unbroken"))


def test_with_no_task_named_a_row_that_another_task_was_taught_is_left_out(teach, capsys):
    write("x.csv", "AB")
    write("x-test.csv", "AB", range(6, 9))
    write("y.csv", "AB", range(8, 14))
    write("y-test.csv", "AB", [20])
    stored = rescore(teach("x=x.csv,x-test.csv y=y.csv,y-test.csv", *WHOLE), "--route")
    assert [history["scoring"]["x"]["examples"] for history in (stored, stored["routed"])] == [6, 4]
    assert (
        stored["routed"]["scoring"]["x"]["left_out"] == 2 and "2 test inputs were left out" in capsys.readouterr().out
    )


def test_shared_weights_are_scored_at_every_stage_without_the_rows_that_a_later_task_teaches(teach, capsys):
    write("x.csv", "AB")
    write("x-test.csv", "AB", range(6, 9))
    write("y.csv", "AB", range(8, 14))
    write("y-test.csv", "AB", [20])
    run = teach("x=x.csv,x-test.csv y=y.csv,y-test.csv", *WHOLE, "--method", "shared")
    assert [history["scoring"]["x"]["examples"] for history in (results(run), results(run)["routed"])] == [4, 4]
    assert len(score_matrix(finished_results(run))) == 2


def test_tasks_that_are_too_alike_are_scored_by_the_routers_best_choice(teach, capsys):
    write("x.csv", "AB", range(40))
    run = teach("x=x.csv y=x.csv", *WHOLE)
    assert results(run)["alike"] and api.answer(api.load_run(run, device="cpu"), ["AAA"])[0].prediction is None
    capsys.readouterr()
    assert [scores["em"] for scores in rescore(run, "--route")["routed"]["scores"].values()] == [100, 100]
    assert "x and y are too alike" in capsys.readouterr().out
