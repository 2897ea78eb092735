"""An edit of the code locks no run and replaces no score. Runs of different code are not pooled."""

import pkgutil
import re
import shutil
import signal
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from helpers import ROOT, main_of, on_call, rescore, results, stored_bytes, write_tickets

import api
import ask
import data
import evaluate
import gpt2
import lamol
import report
import route
import train
from app.method.code import source_digest
from app.tasks import metrics
from plumbing.files import read_json_lines


def another_prompt(patch):
    encode = data.Form.encode
    patch.setattr(data.Form, "encode", lambda self, m, e: encode(self, m, replace(e, context=f"Text: {e.context}")))


def window(size):
    def edit(patch, attend=gpt2.Attention.attend):
        def near(self, q, k, v, visible, dropout):
            band = torch.ones(q.size(2), k.size(2), dtype=torch.bool).tril().triu(1 - size)
            return attend(self, q, k, v, band if visible is None else visible, dropout)

        patch.setattr(gpt2.Attention, "attend", near)

    return edit


def favouring_late_tokens(logits, *_):
    return (logits + torch.arange(logits.size(1))).argmax(1)


def scaled(name):
    written = pkgutil.resolve_name(name)
    return lambda patch: patch.setattr(name, lambda *args, **more: 1.5 * written(*args, **more))


def no_pair_twice(self, logits, so_far):
    for row, tokens in zip(logits, so_far.tolist(), strict=True):
        row[[second for first, second in pairwise(tokens) if first == tokens[-1]]] = -torch.inf
    return logits.argmax(1)


def kinder_grade(patch):
    grade = evaluate.grade
    for module in (evaluate, metrics):
        patch.setattr(module, "grade", lambda *args: [marks | {"em": 0.5} for marks in grade(*args)])


EDITS = {
    "another prompt": another_prompt,
    "a window of 16": window(16),
    "another choice of token": lambda patch: patch.setattr(gpt2, "sample", favouring_late_tokens),
    "answers with a full stop": lambda patch: patch.setattr(
        evaluate, "detokenize", lambda *a, **k: data.detokenize(*a, **k) + "."
    ),
    "answers of three tokens": lambda patch: patch.setattr(
        evaluate, "generate", lambda *args: (answer[:3] for answer in gpt2.generate(*args))
    ),
    "no pair of tokens twice": lambda patch: patch.setattr(gpt2.TopK, "pick", no_pair_twice),
    "a larger MLP": scaled("gpt2.MLP.forward"),
    "another grade": kinder_grade,
}
ASK = ["--device", "cpu", "--context", "Dull.", "--question", "Who?"]


def scores_and_answers(run):
    kept = {name: raw for name, raw in stored_bytes(run).items() if "+other-code" not in name}
    return [results(run)[key] for key in ("scores", "intervals", "scoring", "stages")], kept


@pytest.mark.parametrize(("script", "flags"), [(train, []), (lamol, []), (lamol, ["--top-k", 5])])
def test_after_an_edit_every_command_works_says_so_and_replaces_nothing(
    teach, study, edit, monkeypatch, capsys, script, flags
):
    command = {train: teach, lamol: study}[script]
    before = scores_and_answers(run := command("srl", *flags))
    for name, change in EDITS.items():
        with monkeypatch.context() as patch:
            edit(patch, mark=name)
            change(patch)
            if not flags:  # with which the edits of greedy decoding would not show
                for step in (lambda: command("srl"), lambda: rescore(run)):
                    step()
                    assert "srl: today's code gives" in capsys.readouterr().out, name
            main_of(ask)([str(run), *ASK])
            assert ("no longer computes" in capsys.readouterr().err) == (name != "another grade"), name
            assert scores_and_answers(run) == before


def test_new_scores_stand_beside_the_stored_ones_until_they_are_asked_to_replace_them(teach, edit, monkeypatch, capsys):
    run, twin = teach("sst srl"), teach("sst srl", "--seed", 1, out="twin")
    rescore(run, "--route")
    with monkeypatch.context() as patch:
        edit(patch)
        kinder_grade(patch)
        assert rescore(run)["scores"]["sst"] == {"em": 0} == rescore(run, "--route")["routed"]["scores"]["sst"]
        assert re.search(r"sst +em +50\.00.*the code that gave em 0\.00", capsys.readouterr().out, re.DOTALL)
        assert read_json_lines(run / "predictions/sst+other-code.jsonl")[0]["marks"] == {"em": 0.5}
        assert rescore(run, "--replace")["scores"]["sst"] == {"em": 50} == rescore(run)["scores"]["sst"]
        assert read_json_lines(run / "predictions/sst.jsonl")[0]["marks"] == {"em": 0.5}
        assert not results(run)["routed"]["scores"] and list(rows_of_table_3(capsys, run, twin).values()) == [1, 1]
    assert rescore(run)["scores"]["sst"] == {"em": 50} and rescore(run, "--replace")["scores"]["sst"] == {"em": 0}
    assert list(rows_of_table_3(capsys, run, twin).values()) == [2]


@pytest.mark.parametrize("script", [train, lamol])
def test_a_stream_goes_on_under_edited_code_and_is_marked(teach, study, edit, monkeypatch, capsys, script):
    command = {train: teach, lamol: study}[script]
    before = results(run := command("sst srl"))
    assert "edited" not in str(rows_of_table_3(capsys, run))
    edit()
    kinder_grade(monkeypatch)
    after = results(command("amazon"))
    assert after["stages"][:2] == before["stages"] and after["scores"]["amazon"] == {"em": 50}
    assert after["scores"]["sst"] == {"em": 0 if script is train else 50}
    assert "code edited along the stream" in str(rows_of_table_3(capsys, run))


def test_a_part_of_a_score_is_kept_like_the_whole(teach, edit, monkeypatch, tmp_path):
    before = results(run := teach(str(write_tickets(tmp_path / "a.csv"))))
    choose = route.choose_labels
    edit()
    monkeypatch.setattr("app.answer.choose_labels", lambda *args: [v._replace(by_adapters="x") for v in choose(*args)])
    assert rescore(run)["scoring"] == before["scoring"] != rescore(run, "--replace")["scoring"]
    assert results(run)["scores"] == before["scores"] and results(run)["scoring"]["a"]["adapters_alone"] == 0


def right_but_for(contexts):
    def predict(model, learnt, examples, *rest):
        pairs = zip(examples, evaluate.predict(model, learnt, examples, *rest), strict=True)
        return [text if example.context in contexts else "".join(example.answers[:1]) for example, text in pairs]

    return predict


def warnings_of_asking(capsys, run, task=None):
    capsys.readouterr()
    api.answer(api.load_run(run, device="cpu"), [("Dull.", "Who?")], task)
    return capsys.readouterr().err


def test_one_other_answer_may_be_a_near_tie_and_two_are_not(teach, edit, monkeypatch, capsys):
    run = teach("sst")
    contexts = [row["context"] for row in read_json_lines(run / "predictions/sst+probe.jsonl")]
    edit()
    monkeypatch.setattr("app.answer.predict", right_but_for(contexts[2:]))
    assert "no longer computes" in warnings_of_asking(capsys, run)
    monkeypatch.setattr("app.answer.predict", right_but_for(contexts[1:]))
    assert "only a near tie" in warnings_of_asking(capsys, run)


@pytest.mark.parametrize("script", ["train", "route"])
def test_a_harmless_edit_gets_no_warning(teach, edit, monkeypatch, capsys, script):
    before = results(run := teach("sst srl"))["scores"]
    edit(script=script)
    monkeypatch.setattr(route, "SHARPNESS", 2)
    assert not warnings_of_asking(capsys, run)
    assert list(results(teach("woz"))["scores"]) == ["sst", "srl", "woz"]
    assert before.items() <= rescore(run)["scores"].items() and "today's code gives" not in capsys.readouterr().out


def test_asking_asks_nothing_again_unless_the_code_has_changed_and_then_only_once(teach, edit, monkeypatch):
    def n_asked(loaded):
        asked.clear()
        api.answer(loaded, ["Dull."], "sst")
        return len(asked)

    run, asked, predict = teach("sst srl"), [], evaluate.predict
    monkeypatch.setattr("app.answer.predict", lambda m, t, e, *more: asked.extend(e) or predict(m, t, e, *more))
    assert n_asked(api.load_run(run, device="cpu")) == 1
    edit(script="speed")
    assert [n_asked(loaded := api.load_run(run, device="cpu")), n_asked(loaded)] == [1 + 12, 1]
    rescore(run)  # which finds the same, and notes that
    assert n_asked(api.load_run(run, device="cpu")) == 1


def test_with_no_stored_answers_asking_says_that_it_cannot_tell(teach, edit, capsys):
    shutil.rmtree((run := teach("sst")) / "predictions")
    edit()
    assert "no stored answers can show" in warnings_of_asking(capsys, run)


def test_an_edit_of_the_router_is_told_only_where_no_task_is_named(teach, refused, edit, monkeypatch, capsys):
    run = teach("sst woz", "--lr", 0.05)
    edit(script="route")
    monkeypatch.setattr(route, "DEPTHS", (1, 0, 0))
    assert "no longer computes" in warnings_of_asking(capsys, run) and not warnings_of_asking(capsys, run, "sst")
    for module in ("route", "app.run.folder"):
        monkeypatch.setattr(f"{module}.DEPTHS", (0.5,))
    assert "does not fit route.py" in refused(main_of(ask), [str(run), *ASK])
    assert results(teach("srl"))["tasks"] == ["sst", "woz", "srl"]


SOURCE = b'import a\n\ndef f(x, *, y=None):\n    """Doc."""\n    return f"{x:>{y}} {x!r}", x[1:], lambda: 0.5  # why\n'


def test_the_digest_leaves_out_comments_and_layout_and_is_the_same_in_every_python():
    same = SOURCE.replace(b"import a", b"import lifelong_gpt.a").replace(b"Doc", b"More").replace(b"# why", b"")
    assert source_digest(same.replace(b"\n", b"\r\n").replace(b", ", b",  ")) == source_digest(SOURCE)
    edits = [
        (b"import a", b"import b"),
        (b"0.5", b"0.6"),
        (b"[1:]", b"[:1]"),
        (b"!r", b""),
        (b"None", b"''"),
        (b"*, ", b""),
        (b"x[", b"y["),
    ]
    assert len({source_digest(SOURCE.replace(*edit)) for edit in edits} | {source_digest(SOURCE)}) == len(edits) + 1
    assert source_digest(SOURCE)[:16] == "7126dca95b194a30"


@pytest.fixture
def edit_the_loss(monkeypatch):
    read = type(ROOT).read_bytes

    def edited(path):
        return read(path).replace(b'reduction="sum")', b'reduction="sum", label_smoothing=0.1)')

    return lambda: monkeypatch.setattr(type(ROOT), "read_bytes", edited)


def rows_of_table_3(capsys, *runs):
    capsys.readouterr()
    main_of(report)(list(map(str, runs)))
    lines = capsys.readouterr().out.split("### Table 3")[1].split("###")[0].splitlines()
    rows = [line.split(" | ")[:2] for line in lines if line.startswith("| ") and "paper" not in line][2:]
    return {name[2:].rpartition(": ")[2]: int(count) for name, count in rows}


def test_only_runs_of_the_same_code_are_pooled_unless_by_hand(teach, edit_the_loss, monkeypatch, capsys, refused):
    runs = [teach("sst", "--seed", seed, out=f"plain{seed}") for seed in (0, 1)]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "backward", 2, lambda: signal.raise_signal(signal.SIGINT))
        teach("sst", "--seed", 2, out="mixed")
    edit_the_loss()
    runs += [teach("sst", "--seed", 2, out="mixed"), teach("sst", "--seed", 3, out="edited")]
    assert capsys.readouterr().err.count("warning: sst was begun by other code") == 1
    assert list(rows_of_table_3(capsys, *runs).values()) == [2, 1, 1]
    assert rows_of_table_3(capsys, f"mine={runs[0]},{runs[3]}", f"rest={runs[2]}") == {"mine": 2, "rest": 1}
    assert "other tasks" in refused(main_of(report), [f"mine={runs[0]},{teach('woz')}"])
    assert "Two rows" in refused(main_of(report), [f"a={runs[0]}", f"a={runs[1]}"])


def test_after_an_edit_of_the_loss_a_finished_task_is_not_skipped_in_silence(teach, edit_the_loss, capsys):
    teach("sst")
    teach("sst")
    assert "the code has changed" not in capsys.readouterr().out
    edit_the_loss()
    teach("sst")
    assert len(re.findall("the code has changed since it was trained.*--redo sst", capsys.readouterr().out)) == 2
    teach("sst", "--redo", "sst")
    teach("sst")
    assert "the code has changed" not in capsys.readouterr().out


def test_a_first_score_with_no_task_named_by_edited_code_is_pooled_with_none_by_other_code(teach, edit, capsys):
    runs = [teach("sst", "--seed", seed, out=f"{seed}") for seed in (0, 1)]
    rescore(runs[0], "--route")
    edit(script="route")
    assert rescore(runs[1], "--route")["routed"]["scoring"]["sst"]["code"]
    assert list(rows_of_table_3(capsys, *runs).values()) == [1, 1]
