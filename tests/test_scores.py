"""No score leaves out what it should count, counts what it should leave out, or is set beside one of other examples."""

import shutil
from collections import Counter
from pathlib import Path
from statistics import mean

import pytest
from helpers import main_of, on_call, rescore, results, stored_bytes, write_tickets

import api
import evaluate
import lamol
import report
import train
from app.evaluate import main as evaluate_main
from app.report.compare import score_matrix
from app.report.runs import finished_results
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
    rescore(run, "--tasks", "x=test.csv")
    assert before == forgetting()
    rescore(run, "--tasks", "x=test.csv", "--replace")
    assert before and not forgetting()
    write("test.csv", "AB", [9])
    rescore(run, "--tasks", "x=test.csv", "--replace")
    assert forgetting() == before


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
    shutil.rmtree(run / "rows")
    assert "No task could be scored afresh" in refused(rescore, run) and results(run)["scores"] == before["scores"]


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


@pytest.mark.parametrize(("labels", "rows"), [("open", []), ("closed", ["x", "y", "mean"])])
def test_without_a_router_only_labels_show_which_task_an_input_went_to(teach, capsys, labels, rows):
    write("x.csv", "AB", range(20))
    write("y.csv", "CD", range(20))
    run = teach("x=x.csv y=y.csv", *WHOLE, "--method", "shared", "--labels", labels)
    capsys.readouterr()
    rescore(run, "--route")
    said = capsys.readouterr().out
    assert [line.split()[0] for line in said.partition("from \\ to")[2].splitlines() if line.endswith("%")] == rows
    assert "Routing took" in said


def test_two_scores_of_one_task_say_which_had_no_task_named(teach, capsys):
    write("x.csv", "AB", range(20))
    write("y.csv", "CD", range(20))
    run = teach("x=x.csv y=y.csv", *WHOLE, "--rows", 1)
    capsys.readouterr()
    rescore(run, "--route", "--rows", "all", "--replace")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("x: em")]
    assert ["with no task named" in line for line in lines] == [False, True]


def test_tasks_that_are_too_alike_are_scored_by_the_routers_best_choice(teach, capsys):
    write("x.csv", "AB", range(40))
    run = teach("x=x.csv y=x.csv", *WHOLE)
    assert results(run)["alike"] and api.answer(api.load_run(run, device="cpu"), ["AAA"])[0].prediction is None
    capsys.readouterr()
    assert [scores["em"] for scores in rescore(run, "--route")["routed"]["scores"].values()] == [100, 100]
    assert "x and y are too alike" in capsys.readouterr().out


def test_each_prediction_has_the_marks_whose_mean_is_the_score(teach, tmp_path):
    run = teach(f"woz {write_tickets(tmp_path / 'tickets.csv')}", "--limit", 60, "--lr", 0.02)
    evaluate_main([str(run), "--route", "--device", "cpu"])
    assert all("em" in row["marks"] for path in run.glob("predictions/*") for row in read_json_lines(path))
    for task, scores in results(run)["scores"].items():
        marks = [row["marks"] for row in read_json_lines(run / f"predictions/{task}.jsonl")]
        for metric in scores.keys() - {"macro_f1"}:
            assert 100 * mean(mark[metric] for mark in marks) == pytest.approx(scores[metric], abs=0.01)
    assert results(run)["scores"]["tickets"]["em"] > 0


def test_the_facts_are_only_ever_added_to(teach, edit):
    write("a.csv", "AB")
    run, before = teach("a.csv sst"), b""
    steps = [
        lambda: teach("woz"),
        lambda: rescore(run, "--rows", 2),
        lambda: teach("sst", "--redo", "sst", "--lr", 0.1),
    ]
    steps += [edit, lambda: rescore(run, "--split", "dev", "--tasks", "sst", "--replace")]
    for step in [*steps, (run / "adapters/a.safetensors").unlink, lambda: rescore(run, "--route")]:
        step()
        now = (run / "facts.jsonl").read_bytes()
        assert now.startswith(before)
        before = now
    assert results(run)["tasks"] == ["woz", "sst"] and not list(run.glob("*/a+*")) and b"AAAA" not in before


def test_rows_are_a_way_of_scoring(teach, capsys):
    def n_scored(stored):
        return stored["scoring"]["sst"]["examples"]

    flags = ("--limit", 999, "--epochs", 1)
    whole, run = teach("sst", *flags, out="whole"), teach("sst", *flags, "--rows", 5)
    answers = (run / "predictions/sst.jsonl").read_bytes()
    assert (run / "adapters/sst.safetensors").read_bytes() == (whole / "adapters/sst.safetensors").read_bytes()
    assert n_scored(rescore(run)) == 5 == n_scored(rescore(run, "--rows", "all")) and "5 rows" in reported(capsys, run)
    assert (run / "predictions/sst+other-rows.jsonl").read_bytes() == (whole / "predictions/sst.jsonl").read_bytes()
    assert (run / "predictions/sst.jsonl").read_bytes() == answers
    assert n_scored(rescore(run, "--rows", "all", "--replace")) == 60 == n_scored(rescore(run))
    assert " rows" not in reported(capsys, run).split("### Table 3")[1].splitlines()[4]
    assert n_scored(results(teach("sst", *flags, "--rows", 7))) == 7 and "trained with" not in capsys.readouterr().out


def test_a_score_that_is_at_hand_is_not_measured_again(teach, monkeypatch):
    before = results(run := teach("sst"))["scoring"]
    rescore(run, "--split", "dev")
    teach("sst", "--split", "dev")
    monkeypatch.setattr("app.measure.score", None)
    monkeypatch.setattr("app.score.Scorer.ensure_probe", lambda *_: None)
    assert results(teach("sst"))["scoring"] == before
    assert results(teach("sst", "--split", "dev"))["scoring"]["sst"]["split"] == "dev"


@pytest.mark.parametrize("method", ["lora", "train:vote=True"])
def test_an_answer_by_unchanged_modules_is_computed_once_and_is_that_of_asking_afresh(teach, monkeypatch, method):
    names, asked, predict = "ABCDEF", [], evaluate.predict
    for name in names:
        write(f"{name}.csv", [name, name.lower()])
        write(f"{name}-test.csv", [name, name.lower(), "A"], range(20, 32))
    for module in ("evaluate", "route", "app.answer"):
        monkeypatch.setattr(
            f"{module}.predict", lambda m, t, e, *more: asked.extend((t.name, x) for x in e) or predict(m, t, e, *more)
        )
    run = teach(" ".join(f"{name}={name}.csv,{name}-test.csv" for name in names), *WHOLE, "--method", method)
    probes = {
        (name, row["context"]) for name in names for row in read_json_lines(run / f"predictions/{name}+probe.jsonl")
    }
    counts = Counter((task, example.context) for task, example in asked)
    assert {n for key, n in counts.items() if key not in probes} == {1} and max(counts.values()) == 3
    before = results(run)["routed"], stored_bytes(run)
    assert (rescore(run, "--route")["routed"], stored_bytes(run)) == before
