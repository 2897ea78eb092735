"""A user's task with labels has one way to choose among them, wherever it is asked."""

import json
from dataclasses import replace

import pytest
from helpers import plain_logits, plain_loss, results, write_tickets

import api
import route
from adapter import plugged_in
from app.ask import main as ask_main
from app.evaluate import main as evaluate_main
from data import Example
from evaluate import predict
from plumbing.files import read_json_lines

SIGNS = {"e": "$$$", "d": "###", "c": "???", "b": "+++", "a": "==="}
MIXED = [f"{one} {other} 1" for one in SIGNS.values() for other in SIGNS.values()]


def write_signs(path, label_of=lambda label, number: label, header=""):
    rows = [
        (f"{header}{sign} {n * 37} {sign} 0", label_of(label, n)) for n in range(30) for label, sign in SIGNS.items()
    ]
    path.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows), encoding="utf-8")
    return str(path)


@pytest.fixture
def run(teach, tmp_path):
    return teach(write_signs(tmp_path / "signs.csv"), "--limit", 60, "--lr", 0.02)


def test_the_label_with_the_highest_confidence_wins(run, monkeypatch):
    monkeypatch.setattr(route, "SHARPNESS", 0.2)  # so that the adapters often overrule the router
    loaded, examples = api.load_run(run, device="cpu"), [Example(text, "", ()) for text in MIXED]
    model, learnt, router = loaded.model, loaded.learnt("signs"), loaded.router
    labels = [learnt.form.labels[place] for _, place in router.labels]

    def plain(example, said, prior):
        scores, likeliest = {}, [labels[column] for column in prior.topk(3).indices]
        for label in [said] if said == likeliest[0] else [said, *likeliest]:
            one = learnt.form.encode(model, replace(example, answers=(label,)))
            with plugged_in(model, learnt.adapters):
                logits = plain_logits(model, one.prompt + one.answer)[len(one.prompt) - 1 : -1]
            scores[label] = prior[labels.index(label)] + logits.log_softmax(1)[range(len(one.answer)), one.answer].sum()
        return max(scores, key=scores.get)

    verdicts = route.choose_labels(model, router, learnt, examples)
    expected = map(plain, examples, predict(model, learnt, examples), router.log_probs(examples))
    assert [verdict.answer for verdict in verdicts] == list(expected)
    assert any(v.answer != v.by_router for v in verdicts) and any(v.answer != v.by_adapters for v in verdicts)


def test_the_adapters_settle_a_near_tie_between_tasks(teach, tmp_path, monkeypatch):
    monkeypatch.setattr(route, "NEAR_TIE", 0.6)
    monkeypatch.setattr(route, "ANGLE_WEIGHT", 2)  # so that the adapters often overrule the router
    loaded = api.load_run(teach(write_signs(tmp_path / "signs.csv"), "--parts", 2, "--lr", 0.02), device="cpu")
    router, examples, expected = loaded.router, [Example(text, "", ()) for text in MIXED], []
    for example, cosines in zip(examples, router.measure(examples, router.cosines), strict=True):
        scores = {}
        for column in [column for column in cosines.topk(3).indices if cosines[column] >= cosines.max() - 0.6]:
            task, place = router.labels[column]
            learnt = loaded.learnt(task)
            one = learnt.form.encode(loaded.model, replace(example, answers=(learnt.form.labels[place],)))
            with plugged_in(loaded.model, learnt.adapters):
                scores[task, place] = 2 * cosines[column] - len(one.answer) * plain_loss(loaded.model, [one])
        expected.append(max(scores, key=scores.get)[0])
    replies = api.answer(loaded, MIXED)
    assert [reply.task for reply in replies] == expected != [nearest.task for nearest in router(examples)]
    assert all(
        r.prediction == api.answer(loaded, [t], r.task)[0].prediction for t, r in zip(MIXED, replies, strict=True)
    )


def test_every_way_of_asking_gives_the_scored_answers_and_another_task_changes_none(run, teach, tmp_path, capsys):
    rows = read_json_lines(run / "predictions/signs.jsonl")
    texts, loaded = [row["context"] for row in rows] + MIXED, api.load_run(run, device="cpu")
    named, found = api.answer(loaded, texts, "signs"), api.answer(loaded, texts)
    assert [(r.prediction, r.confidence) for r in named] == [(r.prediction, r.confidence) for r in found]
    assert [reply.prediction for reply in named[: len(rows)]] == [row["prediction"] for row in rows]
    assert all(0 <= reply.confidence <= 1 for reply in named)
    teach(str(write_tickets(tmp_path / "tickets.csv")))
    later = api.answer(api.load_run(run, device="cpu"), texts, "signs")
    assert [(r.prediction, r.confidence) for r in later] == [(r.prediction, r.confidence) for r in named]


def test_the_table_shows_what_each_gets_alone(run, capsys):
    capsys.readouterr()
    evaluate_main([str(run), "--device", "cpu"])
    table, scoring = " ".join(capsys.readouterr().out.split()), results(run)["scoring"]["signs"]
    assert all(f"{who} alone, em {scoring[f'{who}_alone']:.2f}" in table for who in ("adapters", "router"))
    loaded, rows = api.load_run(run, device="cpu"), read_json_lines(run / "predictions/signs.jsonl")
    said = predict(loaded.model, loaded.learnt("signs"), [Example(row["context"], "", ()) for row in rows])
    right = sum(text in row["answers"] for text, row in zip(said, rows, strict=True))
    assert scoring["adapters_alone"] == pytest.approx(100 * right / len(rows), abs=1e-3)


def test_the_router_reads_past_a_long_header(teach, tmp_path):
    run = teach(write_signs(tmp_path / "signs.csv", header="x" * 80), "--limit", 60, "--lr", 1e-9)
    assert results(run)["scoring"]["signs"]["router_alone"] == 100


def test_an_input_that_is_far_from_every_label_is_told_so(run, capsys):
    for text, is_far in (("$$$ 74 $$$ 0", False), ("the rain is on its way", True)):
        capsys.readouterr()
        ask_main([str(run), "--context", text, "--device", "cpu"])
        out, err = capsys.readouterr()
        assert out.strip() in SIGNS and "confidence 0." in err and ("far from every label" in err) == is_far


def test_a_second_task_on_the_same_texts_is_told_and_never_guessed(run, teach, refused, tmp_path, capsys):
    capsys.readouterr()
    teach(write_signs(tmp_path / "twin.csv", lambda label, number: f"{label}{number % 2}"), "--limit", 140)
    out, err = capsys.readouterr()
    assert out.count("examples asked are now nearer to twin") == 2 and "signs and twin cannot be told apart" in err
    [reply] = api.answer(loaded := api.load_run(run, device="cpu"), ["$$$ 5 $$$ 0"])
    assert reply == (None, None, None) and "cannot be told apart" in reply.reason
    assert api.answer(loaded, ["$$$ 5 $$$ 0"], "signs")[0].prediction == "e"
    assert "--task" in refused(ask_main, [str(run), "--context", "$$$ 5 $$$ 0", "--device", "cpu"])
    (tmp_path / "in").write_text("$$$ 5 $$$ 0\n", encoding="utf-8")
    with pytest.raises(SystemExit):
        ask_main([str(run), "--file", str(tmp_path / "in"), "--device", "cpu"])
    out, err = capsys.readouterr()
    assert json.loads(out)["prediction"] is None and "cannot be told apart" in err
    (run / "adapters/twin.safetensors").unlink()
    assert api.answer(api.load_run(run, device="cpu"), ["$$$ 5 $$$ 0"])[0].prediction == "e"
