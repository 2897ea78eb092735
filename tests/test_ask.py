"""Routing, ask.py and the Python API."""

import csv
import errno
import io
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT, on_call, results, stored_bytes, write_tickets

import api
import evaluate
import lamol
from app.ask import main as ask_main
from app.evaluate import main as evaluate_main
from app.run.folder import locked
from plumbing.files import read_json_lines
from plumbing.process import command
from route import Router

SST_QUESTION = "Is this review negative or positive?"


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, tiny_folder):
    """A run of sst, srl and a user's tickets."""
    folder = tmp_path_factory.mktemp("learnt")
    flags = {"model": tiny_folder, "device": "cpu", "sample": True, "limit": 40, "epochs": 2, "widths": (4, 6)}
    scores = api.learn(folder / "run", "sst", "srl", write_tickets(folder / "tickets.csv"), lr=0.01, **flags)
    assert scores == results(folder / "run")["scores"]
    return folder / "run"


@pytest.fixture
def run_ask(learnt, capsys, monkeypatch):
    def run(*words, stdin=b"", folder=learnt):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        ask_main([str(word) for word in (folder, "--device", "cpu", *words)])
        return capsys.readouterr()

    return run


def scored(run, task, n=4):
    return read_json_lines(run / f"predictions/{task}.jsonl")[:n]


@pytest.mark.parametrize(("flag", "mark"), [("--route", "route"), ("--context-only", "route-context")])
def test_evaluate_routes_and_shows_the_confusion(learnt, capsys, flag, mark):
    before = results(learnt)
    evaluate_main([str(learnt), "--device", "cpu", flag])
    confusion = capsys.readouterr().out.partition("from \\ to")[2].splitlines()
    for line, task in zip(confusion[1:], before["tasks"], strict=False):
        routed = read_json_lines(learnt / f"predictions/{task}+{mark}.jsonl")
        counts = [sum(row["task"] == other for row in routed) for other in before["tasks"]]
        assert line.split()[:4] == [task, *map(str, counts)]
        if flag == "--route" or task == "tickets":  # a tiny random model needs a question to tell sst from srl
            assert counts[before["tasks"].index(task)] > 0.9 * len(routed)
        for row, named in zip(routed, scored(learnt, task, None), strict=True):
            is_undecided = flag == "--context-only" and task != "tickets" and not row["prediction"]
            assert row["task"] != task or is_undecided or row["prediction"] == named["prediction"]
    assert len(confusion) > 4 and before.items() <= results(learnt).items()


def test_one_input_gets_the_tasks_own_question_and_the_scored_answer(run_ask, learnt):
    for row in scored(learnt, "sst"):
        assert run_ask("--task", "sst", "--context", row["context"]).out == row["prediction"] + "\n"
    [row] = scored(learnt, "srl", 1)
    out, err = run_ask("--context", row["context"], "--question", row["question"])
    assert out == row["prediction"] + "\n" and "task: srl, at a distance of" in err


def test_standard_input_gives_a_line_for_each_line(run_ask, learnt):
    a, b = scored(learnt, "tickets", 2)
    out, err = run_ask(stdin=f"\ufeff{a['context']}\r\n\r\n{b['context']}".encode())
    assert out.split("\n") == [a["answers"][0], "", b["answers"][0], ""] and err.count("task: tickets") == 2


def test_a_line_is_answered_before_the_next_is_typed(learnt):
    words = [sys.executable, ROOT / "ask.py", learnt, "--device", "cpu", "--task", "tickets"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        for row in scored(learnt, "tickets", 2):
            process.stdin.write(row["context"] + "\n")
            assert process.stdout.readline() == row["prediction"] + "\n"
    assert process.returncode == 0


def test_a_file_of_mixed_tasks_is_answered_in_order_with_one_batch_a_task(run_ask, learnt, tmp_path, monkeypatch):
    tasks = ["sst", "tickets", "srl"]
    expected = [row for rows in zip(*(scored(learnt, task) for task in tasks), strict=True) for row in rows]
    rows = [row | {"task": n, "input_task": [n], "note": "=1+1 \u2028 \ud83d"} for n, row in enumerate(expected)]
    (tmp_path / "in").write_text(json.dumps([*rows, {"context": " "}]), encoding="utf-8")
    batches, generate = [], evaluate.generate
    monkeypatch.setattr(
        evaluate, "generate", lambda m, some, *rest: batches.append(len(some)) or generate(m, some, *rest)
    )
    err = run_ask("--file", tmp_path / "in", "--out", tmp_path / "out").err
    *found, empty = read_json_lines(tmp_path / "out")
    assert batches[-3:] == [4, 4, 4] and [row["task"] for row in found] == tasks * 4
    for row, given in zip(found, rows, strict=True):
        kept = {"input_input_task": given["task"], "input_prediction": given["prediction"]}
        assert row == given | kept | {key: row[key] for key in ("task", "distance", "confidence")}
        assert (row["confidence"] is not None) == (row["task"] == "tickets")
    assert (
        empty == {"context": " ", "task": None, "prediction": None, "confidence": None}
        and "the first at item 13" in err
    )
    assert run_ask("--file", tmp_path / "in").out == (tmp_path / "out").read_text(encoding="utf-8")


def test_lamol_answers_without_a_task_where_it_has_a_question(study, run_ask, refused, capsys):
    run = study("sst srl woz", "--lr", 0.01)
    loaded = api.load_run(run, device="cpu")
    for task in loaded.tasks:
        rows = scored(run, task)
        replies = api.answer(loaded, [(row["context"], row["question"]) for row in rows])
        assert replies == [(row["prediction"], task, None) for row in rows]
    assert "by their questions" in refused(run_ask, "--context", "a film", folder=run)
    assert "has no router" in refused(evaluate_main, [str(run), "--context-only", "--device", "cpu"])


def test_lamol_answers_even_where_no_one_task_fits(study, tmp_path):
    words = f"a={write_tickets(tmp_path / 'a.csv')} b={tmp_path / 'a.csv'}"
    [reply] = api.answer(api.load_run(study(words), device="cpu"), ["a text"])
    assert reply.task is None and isinstance(reply.prediction, str)


def test_asking_writes_nothing_and_works_while_the_run_is_in_use(run_ask, learnt):
    before = stored_bytes(learnt), results(learnt)
    with locked(learnt):
        assert run_ask("--task", "sst", "--context", "fine").out
    assert (stored_bytes(learnt), results(learnt)) == before


def test_bad_requests_are_refused(run_ask, refused, learnt, tmp_path):
    inputs = learnt.parent / "tickets.csv"
    assert "srl needs a question" in refused(run_ask, "--task", "srl", "--context", "It rains.")
    assert "the input is empty" in refused(run_ask, "--context", " ")
    assert "Its tasks are sst, srl, tickets" in refused(run_ask, "--task", "woz")
    assert "line 2: this is not UTF-8" in refused(run_ask, stdin=b"fine\ncaf\xe9\n")
    assert "would replace the inputs" in refused(run_ask, "--file", inputs, "--out", inputs)
    assert "no column for the context" in refused(run_ask, "--file", inputs, "--columns", "context=mr")
    assert "No row" in refused(run_ask, "--file", inputs, "--task", "srl")
    assert "There is no file" in refused(run_ask, "--file", tmp_path / "none")
    assert "holds no finished task" in refused(run_ask, folder=tmp_path)


def test_the_api_does_what_the_commands_do_and_raises_where_they_exit(teach, tiny_folder, tmp_path):
    api.learn(tmp_path / "api", "sst", model=tiny_folder, device="cpu", sample=True, limit=12, epochs=2, widths=(4, 6))
    assert stored_bytes(tmp_path / "api") == stored_bytes(teach("sst"))
    loaded, [row] = api.load_run(tmp_path / "api", device="cpu"), scored(tmp_path / "api", "sst", 1)
    replies = api.answer(loaded, [row["context"], (row["context"], SST_QUESTION), ""], task="sst")
    assert replies == [(row["prediction"], "sst", None)] * 2 + [(None, None, None)] and api.answer(loaded, []) == []
    with pytest.raises(api.UserError, match="whole number above 0"):
        api.learn(tmp_path / "api", "sst", epochs=0)
    with pytest.raises(TypeError, match="is a list"):
        api.answer(loaded, "one text")


def test_a_csv_of_answers_opens_in_a_spreadsheet_and_keeps_text_as_text(run_ask, tmp_path):
    texts = ["=1+1", "+49 30", "-x", "@home", " =2", 'café, "open"\nnow', "-1"]
    (tmp_path / "in").write_text(json.dumps([{"text": text, "=n": -1, "more": {"é": 1}} for text in texts]), "utf-8")
    run_ask("--file", tmp_path / "in", "--out", tmp_path / "out.CSV", "--task", "tickets")
    assert (tmp_path / "out.CSV").read_bytes().startswith(b"\xef\xbb\xbftext,'=n,more,task,prediction,confidence\r\n")
    with (tmp_path / "out.CSV").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))[1:]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in texts[:5]), *texts[5:]]
    assert {tuple(row[1:4]) for row in rows} == {("-1", '{"é": 1}', "tickets")}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes of this kind, and no modes")
def test_out_writes_behind_a_link_and_into_a_pipe_and_keeps_a_files_mode(run_ask, tmp_path):
    (tmp_path / "in").write_text("one line\n", encoding="utf-8")
    expected, (private, link, pipe) = run_ask("--file", tmp_path / "in").out, (tmp_path / name for name in "abc")
    private.touch(mode=0o600)
    link.symlink_to(private)
    run_ask("--file", tmp_path / "in", "--out", link)
    assert (
        link.is_symlink() and private.read_text(encoding="utf-8") == expected and private.stat().st_mode % 512 == 0o600
    )
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), encoding="utf-8") as reader:
        run_ask("--file", tmp_path / "in", "--out", pipe)
        assert pipe.is_fifo() and reader.read() == expected


@pytest.mark.parametrize("task", [[], ["--task", "tickets"]])
def test_one_question_that_is_too_long_costs_only_its_own_row(run_ask, tmp_path, task):
    (tmp_path / "in").write_text(f"context,question\n1 $$$$,why?\n2 $$$$,{'x' * 2000}\n\n3 ####,how?\n", "utf-8")
    out, err = run_ask("--file", tmp_path / "in", "--confidence", *task)
    assert [json.loads(line)["prediction"] is None for line in out.splitlines()] == [False, True, True, False]
    assert "the first at line 3: the question is too long" in err and "--answer-tokens" not in err


def test_windows_way_of_saying_that_the_reader_is_gone_is_no_error_either(monkeypatch, tmp_path, capsys):
    def invalid(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    with pytest.raises(SystemExit, match="2"), command():
        invalid()  # but not in writing the output
    assert "Errno 22" in capsys.readouterr().err
    with (tmp_path / "out").open("wb") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", SimpleNamespace(write=invalid, flush=invalid, fileno=file.fileno))
        with pytest.raises(SystemExit, match="141"), command():
            print("a table")
    assert not capsys.readouterr().err


def test_a_reader_that_has_had_enough_gets_no_error(learnt):
    words = [sys.executable, ROOT / "ask.py", learnt, "--device", "cpu", "--task", "sst", "--context", "fine"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 141


def test_out_never_replaces_a_file_that_the_run_needs(run_ask, refused, learnt, tmp_path):
    (tmp_path / "in").write_text("one line\n", encoding="utf-8")
    for path in (learnt.parent / "tickets.csv", learnt / "results.json", learnt / "adapters/sst.safetensors"):
        before = path.read_bytes()
        assert "needs. Name another" in refused(run_ask, "--file", tmp_path / "in", "--out", path)
        assert path.read_bytes() == before


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_whatever_holds_a_users_text_is_for_its_owner_alone(run_ask, teach, study, tmp_path, monkeypatch):
    (path := write_tickets(tmp_path / "tickets.csv")).chmod(0o644)
    ours, baseline = teach(f"{path} sst"), study(str(path), out="lamol")
    evaluate_main([str(ours), "--route", "--device", "cpu"])
    run_ask("--file", path, "--out", tmp_path / "out.csv")
    study("sst", out="lamol")
    path.unlink()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, lamol, "backward", 1, lambda: signal.raise_signal(signal.SIGINT))
        study("woz", out="lamol")
    written = [*ours.glob("*/tickets*.[js]*"), *ours.glob("*/*+route*"), tmp_path / "out.csv"]
    written += [
        *baseline.glob("predictions/*"),
        *baseline.glob("replay/*"),
        *baseline.glob("rows/tickets*"),
        *baseline.rglob("*.safetensors"),
    ]
    assert len(set(written)) == 18 and {file.stat().st_mode % 512 for file in written} == {0o600}
    assert (ours / "predictions/sst.jsonl").stat().st_mode == (ours / "results.json").stat().st_mode


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such name")
def test_control_characters_never_reach_the_terminal(run_ask, teach, tmp_path, capsys):
    rows = [json.dumps({"text": f"{n} {'$#'[n % 2]}", "label": f"{n % 2}\x1b[2J\x9b"}) + "\n" for n in range(20)]
    (path := tmp_path / "a\x1b[2J.jsonl").write_text("".join(rows), encoding="utf-8")
    run = teach(f"a={path}", out="r\x1b[2J")
    said = [*capsys.readouterr(), *run_ask("--context", "1 #", folder=run), *run_ask(stdin=b"1 #", folder=run)]
    said += run_ask("--file", path, folder=run)
    assert not {"\x1b", "\x9b"} & set("".join(said)) and said[2].endswith("\\x1b[2J\\x9b\n")
    assert json.loads(said[-2].splitlines()[0])["prediction"].endswith("\x1b[2J\x9b")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl"])
def test_out_replaces_only_results_or_nothing(run_ask, refused, tmp_path, name):
    (tmp_path / "in").write_text("one line\n", encoding="utf-8")
    words = "--file", tmp_path / "in", "--out", (out := tmp_path / name)
    for notes in (b"task,done\nshop,no\n", b'{"task": 1}\n', b"{ task prediction", b"\xff\0PK"):
        out.write_bytes(notes)
        assert "holds no results" in refused(run_ask, *words) and out.read_bytes() == notes
    out.write_bytes(b"")
    for _ in range(2):
        run_ask(*words)
    assert out.read_bytes().count(b"one line") == 1


def test_many_inputs_are_answered_in_blocks_and_as_they_would_be_at_once(learnt, monkeypatch):
    loaded, texts = api.load_run(learnt, device="cpu"), [f"{n} {'$#?'[n % 3] * 4}" if n % 7 else "" for n in range(30)]
    whole, sizes, shortlists = api.answer(loaded, texts), [], Router.shortlists
    monkeypatch.setattr("app.answer.BLOCK", 8)
    monkeypatch.setattr(Router, "shortlists", lambda self, some: sizes.append(len(some)) or shortlists(self, some))
    assert [reply[:2] for reply in api.answer(loaded, texts)] == [reply[:2] for reply in whole]
    assert sizes == [8, 8, 8, 1] and len(loaded.features) <= 8
    draws = api.answer(loaded, ["the same"] * 16, "sst", top_k=20, seed=0)
    assert draws[:8] != draws[8:]
