"""One set of labels, learnt in parts and asked with no task named."""

import json
import signal

import pytest
from helpers import on_call, results, stored_bytes

import api
import route
import train
from app.ask import main as ask_main
from app.evaluate import main as evaluate_main
from app.report_command import main as report_main
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from data import Example
from plumbing.files import read_json_lines

SIGNS = {"e": "$$$", "d": "###", "c": "???", "b": "+++", "a": "==="}  # five labels, in order of first appearance


def write_signs(path, count=12):
    rows = [f"{sign}{number * 37} {sign},{label}\n" for number in range(count) for label, sign in SIGNS.items()]
    path.write_text("".join(["text,label\n", *rows]), encoding="utf-8")
    return path


@pytest.fixture
def signs(tmp_path):
    test = "text,label\n" + "".join(f"{sign}{n} {sign},{label}\n" for n in (1, 2) for label, sign in SIGNS.items())
    (tmp_path / "test.csv").write_text(test, encoding="utf-8")
    return f"signs={write_signs(tmp_path / 'signs.csv')},{tmp_path / 'test.csv'}"


def test_labels_are_cut_in_order_of_appearance_and_the_first_parts_take_the_rest(tmp_path):
    files = {"train": str(write_signs(tmp_path / "signs.csv"))}
    parts = [OwnTask(OwnFiles(files, {}), part=(number, 3)) for number in (1, 2, 3)]
    assert [sorted(part.grading("").labels) for part in parts] == [["d", "e"], ["b", "c"], ["a"]]
    for split, rows in OwnTask(OwnFiles(files, {})).splits.items():
        assert sorted(str(row) for part in parts for row in part.splits[split]) == sorted(map(str, rows))


def test_parts_are_ordinary_tasks(teach, signs, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "backward", 8, lambda: signal.raise_signal(signal.SIGINT))
        teach(signs, "--parts", 2)
    run, unbroken = teach(signs, "--parts", 2), teach(signs, "--parts", 2, out="unbroken")
    assert "signs-2: resuming" in capsys.readouterr().err
    assert stored_bytes(run) == stored_bytes(unbroken) and results(run)["routed"] == results(unbroken)["routed"]
    assert [results(run)["trained_on"][task]["examples"] for task in ("signs-1", "signs-2")] == [12, 12]
    assert stored_bytes(teach("signs-1", "--redo", "signs-1")) == stored_bytes(unbroken)
    assert stored_bytes(teach("signs", "--parts", 2, "--redo", "signs")) == stored_bytes(unbroken)


def test_several_tasks_are_each_cut_and_what_cannot_be_is_refused(teach, refused, signs, tmp_path):
    assert results(teach(f"{signs} more={tmp_path / 'signs.csv'},{tmp_path / 'test.csv'}", "--parts", 2))["tasks"] == [
        "signs-1", "signs-2", "more-1", "more-2"
    ]  # fmt: skip
    assert "in these parts" in refused(teach, signs, "--parts", 3)
    assert "has 5 labels" in refused(teach, signs, "--parts", 6, out="other")
    assert "has open answers" in refused(teach, signs, "--parts", 2, "--labels", "open", out="other")
    assert "srl has open answers" in refused(teach, "srl", "--parts", 2, out="other")


@pytest.mark.parametrize("method", ["adapters", "lamol", "finetune", "multitask"])
def test_routed_scores_are_those_of_ask_with_no_task(teach, study, signs, method):
    run = teach(signs, "--parts", 2) if method == "adapters" else study(signs, "--parts", 2, "--method", method)
    at_the_end = results(run)["routed"]
    evaluate_main([str(run), "--route", "--device", "cpu"])
    assert results(run)["routed"] == at_the_end
    assert [stage["after"] for stage in at_the_end["stages"]] == ["signs-1", "signs-2"][method == "multitask" :]
    for task, scores in at_the_end["scores"].items():
        rows = read_json_lines(run / f"predictions/{task}+route.jsonl")
        replies = api.answer(api.load_run(run, device="cpu"), [row["context"] for row in rows])
        assert [reply[:2] for reply in replies] == [(row["prediction"], row["task"]) for row in rows]
        assert {reply.prediction for reply in replies} <= set(SIGNS) and list(scores) == list(
            results(run)["scores"][task]
        )
        assert scores["em"] == pytest.approx(
            100 * sum(r["prediction"] in r["answers"] for r in rows) / len(rows), abs=1e-3
        )


def test_fine_tuning_is_no_longer_kept_to_the_right_labels(study, teach, signs, capsys, tmp_path):
    flags = ("--parts", 2, "--limit", 99, "--lr", 0.01)
    tuned, ours = study(signs, *flags, "--epochs", 10, "--method", "finetune", out="tuned"), teach(signs, *flags)
    assert results(tuned)["routed"]["scores"]["signs-1"]["em"] == 0 < results(tuned)["scores"]["signs-1"]["em"]
    capsys.readouterr()
    report_main([str(ours), str(tuned), "--plots", str(tmp_path / "plots")])
    both, stages = capsys.readouterr().out.split("### ")[-4:-2]
    assert "| Mean, task named | Adapters alone, task named | Mean, no task named | Router alone |" in both
    assert "| 100.00 | 100.00 |" in stages.splitlines()[4] and "| 100.00 | 50.00 |" in stages.splitlines()[5]


def test_routed_scores_do_not_outlive_a_change_to_the_run(teach):
    evaluate_main([str(run := teach("sst")), "--route", "--device", "cpu"])
    evaluate_main([str(run), "--route", "--split", "dev", "--device", "cpu"])
    assert results(run)["routed"]["scores"] == results(run)["scores"]
    assert results(run)["routed"]["scoring"]["sst"]["split"] == "test"
    assert not results(teach("sst", "--split", "dev"))["routed"]["scores"]
    evaluate_main([str(run), "--route", "--device", "cpu"])
    assert not results(teach("woz"))["routed"]["scores"]


@pytest.mark.parametrize("task", [None, "signs-1"])
def test_confidence_is_low_for_an_input_of_no_task(teach, signs, tmp_path, capsys, task):
    run = teach(signs, "--parts", 2, "--limit", 99, "--epochs", 10, "--lr", 0.01)
    texts, loaded = ["$$$5 $$$", "the rain is on", ""], api.load_run(run, device="cpu")
    known, foreign, empty = replies = api.answer(loaded, texts, task, confidence=True)
    assert 0 <= foreign.confidence < known.confidence <= 1 and empty.confidence is None
    assert replies == api.answer(loaded, texts, task) and len(known) == 3
    (tmp_path / "in").write_text(json.dumps([{"text": text, "confidence": "mine"} for text in texts]), "utf-8")
    capsys.readouterr()
    ask_main(
        [str(run), "--file", str(tmp_path / "in"), "--confidence", "--device", "cpu", *["--task", task] * bool(task)]
    )
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [row["confidence"] for row in rows] == [
        pytest.approx(known.confidence, 1e-4),
        pytest.approx(foreign.confidence, 1e-4),
        None,
    ]
    assert rows[0]["input_confidence"] == "mine"


def test_a_lone_open_task_has_the_confidence_of_its_answer_alone(teach):
    loaded, answered = api.load_run(teach("srl"), device="cpu"), [Example("It rained.", "what rained?", ("It",))]
    found = [
        route.confidences(loaded.model, router, loaded.learnt("srl"), answered) for router in (loaded.router, None)
    ]
    assert found[0] == found[1] and 0 < found[0][0] < 1


def test_a_baseline_and_open_answers_have_a_confidence_too(study, teach):
    for run in (study("sst", out="lamol"), teach("sst woz")):
        [reply] = api.answer(api.load_run(run, device="cpu"), ["Dull."], "sst", confidence=True)
        assert 0 < reply.confidence < 1


def test_a_part_keeps_its_labels_when_the_file_is_reordered(teach, signs, tmp_path):
    before = results(run := teach(signs, "--parts", 2))
    header, *rows = (tmp_path / "signs.csv").read_text(encoding="utf-8").splitlines(keepends=True)
    (tmp_path / "signs.csv").write_text("".join([header, *rows[::-1]]), encoding="utf-8")
    evaluate_main([str(run), "--device", "cpu"])
    assert results(run)["scores"] == before["scores"]
    assert all(results(run)["scoring"][task]["sha256"] == how["sha256"] for task, how in before["scoring"].items())
    assert set(api.load_run(teach("signs-1", "--redo", "signs-1"), device="cpu").learnt("signs-1").form.labels) == set(
        "edc"
    )


def test_fewer_parts_leave_none_of_the_old_ones_behind(teach, refused, signs):
    run = teach(signs, "--parts", 3)
    assert f"delete {run / 'adapters/signs-3.safetensors'}" in refused(teach, "signs", "--parts", 2, "--redo", "signs")
    (run / "adapters/signs-3.safetensors").unlink()
    assert results(teach("signs", "--parts", 2, "--redo", "signs"))["tasks"] == ["signs-1", "signs-2"]
