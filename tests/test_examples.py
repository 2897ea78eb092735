"""The rival methods, the few-shot stream, the command that compares them, and the export."""

import ast
import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import CPU, ROOT, main_of, results, write_tickets
from torch.testing import assert_close

import api
import evaluate
import lamol
import train
from adapter import plugged_in
from data import Example, Task
from evaluate import predict
from examples import compare, ewc, export, fewshot, orthogonal, replay, shared
from gpt2 import load_gpt2
from plumbing.files import read_json_lines
from route import predict_routed

STREAM = [
    Task("mood", [Example("good", "", ("up",)), Example("awful", "", ("down",))], ("up", "down")),
    Task("side", [Example("xx", "", ("left",)), Example("yyy", "", ("right",))], ("left", "right")),
]
RECIPE = replace(train.FAST, lr=0.01, widths=(16, 16))
LAB = ROOT / "docs/lab.md"


@pytest.fixture
def model(model):
    model.ln_f.weight *= 3  # a frozen output layer has to be able to make confident predictions
    return model


def learn(method, model, tasks=STREAM, earlier=(), epochs=40):
    return list(method.lifelong(model, [(task, replace(RECIPE, epochs=epochs)) for task in tasks], 0, earlier))


def knows_the_first(model, learnt):
    """With no task named."""
    form = replace(learnt[0].form, labels=("up", "down", "left", "right"), answer_limit=9)
    return predict(model, replace(learnt[0], form=form), STREAM[0].examples) == ["up", "down"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_public_names(path):
    public = (ROOT / "docs/asking.md").read_text(encoding="utf-8").split("## What is public")[1]
    nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
    assert not [node for node in nodes if node.module.startswith(("app", "plumbing", "bench"))]
    ours = [alias.name for node in nodes if (ROOT / f"{node.module}.py").exists() for alias in node.names]
    assert not [name for name in ours if f"`{name}`" not in public]


def test_shared_adapters_forget_and_replay_prevents_it(model):
    assert knows_the_first(model, learn(shared, model, STREAM[:1], epochs=100))
    assert not knows_the_first(model, learn(shared, model, epochs=100))
    assert knows_the_first(model, learn(replay, model, epochs=100))


def test_replay_keeps_only_a_few_of_each_label(monkeypatch):
    monkeypatch.setattr(replay, "PER_LABEL", 2)
    assert [example.context for example in replay.a_few(Example(str(n), "", (str(n % 2),)) for n in range(9))] == list(
        "0123"
    )


def test_ewc_holds_the_weights_that_a_task_needs(model, monkeypatch):
    def strain(strength):
        monkeypatch.setattr(ewc, "STRENGTH", strength)
        first, second = (learnt.memory for learnt in learn(ewc, model, epochs=20))
        return (first["needs"] * (second["values"] - first["values"]) ** 2).sum(), second["values"]

    (free, values), (held, _) = strain(0), strain(10)
    assert held < free / 2 and values.equal(ewc.flat(learn(shared, model, epochs=20)[0].adapters.parameters()))


def test_ewcs_springs_pull_at_nothing_before_a_weight_has_moved(model, monkeypatch):
    [first], pulls = learn(ewc, model, STREAM[:1], epochs=5), []
    monkeypatch.setattr(ewc, "backward", lambda *_: pulls.extend(w.grad for w in first.adapters.parameters()) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learn(ewc, model, STREAM[1:], [first])
    assert pulls and not any(pull.any() for pull in pulls)


def test_orthogonal_adapters_add_up_leave_the_old_ones_alone_and_overlap_less(model, monkeypatch):
    def overlap(strength):
        monkeypatch.setattr(orthogonal, "STRENGTH", strength)
        [first] = learn(orthogonal, model, STREAM[:1], epochs=5)
        before = {name: tensor.clone() for name, tensor in first.adapters.state_dict().items()}
        [second] = learn(orthogonal, model, STREAM[1:], [first], epochs=30)
        assert_close({name: second.adapters.state_dict()[name] for name in before}, before, atol=0, rtol=0)
        slot, x = second.adapters.after_mlp[0], torch.randn(3, 32)
        assert_close(slot(x), slot[0](x) + slot[1](x) - x)
        return slot.overlap()

    assert overlap(10) < overlap(0) / 10


def test_routing_in_memory_gives_the_commands_answers(teach, tmp_path):
    path = write_tickets(tmp_path / "tickets.csv")
    main_of(evaluate)([str(run := teach(f"woz {path}", "--limit", 999, "--epochs", 1)), "--route", "--device", "cpu"])
    loaded, tasks = api.load_run(run, device="cpu"), [api.load_task(word, sample=True) for word in ("woz", path)]
    rows = [row for task in tasks for row in read_json_lines(run / f"predictions/{task.name}+route.jsonl")]
    asked = [Example(row["context"], row["question"], ()) for row in rows]
    found = predict_routed(loaded.model, [loaded.learnt(task.name) for task in tasks], tasks, asked)
    assert found == [row["prediction"] for row in rows] and len(set(found)) > 2


@pytest.fixture
def publisher(server, monkeypatch, tmp_path):
    """Publishes a stream of the benchmark's shape, in which each set has its own two labels and its own signs."""
    for (task, folder), signs in zip(fewshot.SETS.items(), ("ab", "cd", "ef", "gh"), strict=True):
        for draw in fewshot.DRAWS:
            for split, numbers in {"train": range(4), "valid": [5], "test": range(6, 6 + len(task))}.items():
                lines = [f'"{sign * 9}" {n}\t{sign}\n' for sign in signs for n in numbers]
                server.files[f"/{folder}/{draw}/{split}.txt"] = "".join(lines).encode()
    sums = [f"{hashlib.sha256(raw).hexdigest()}  {name[1:]}\n" for name, raw in server.files.items()]
    (tmp_path / "sums").write_text("".join(sums), encoding="utf-8")
    monkeypatch.setattr(fewshot, "CHECKSUMS", tmp_path / "sums")
    monkeypatch.setattr(fewshot, "ADDRESS", f"{server.url}/")
    monkeypatch.chdir(tmp_path)
    return server


def test_the_stream_is_fetched_once_checked_and_measured_over_all_rows(publisher, teach, refused, capsys):
    name = "/ag_news_csv/2_242/test.txt"
    whole, publisher.files[name] = publisher.files[name], b"other\tg\n"
    assert f"{name} does not have the published checksum" in refused(fewshot.main, [])
    publisher.files[name] = whole
    fewshot.main([])
    assert (
        len(publisher.log) == 36 + 1 and api.load_task("fewshot/2/agnews", "dev").examples[0].context == '"ggggggggg" 5'
    )
    run = teach(" ".join(f"fewshot/0/{task}" for task in fewshot.SETS), "--limit", 99, "--epochs", 1)
    assert "evaluate.py --route" in refused(fewshot.main, [str(run)])
    main_of(evaluate)([str(run), "--route", "--device", "cpu"])
    stored = results(run)
    stored["routed"]["scores"] = {task: {"em": 100 * (task == "yahoo")} for task in fewshot.SETS}
    Path("yahoo.json").write_text(json.dumps(stored), encoding="utf-8")
    assert fewshot.percent_right(Path("yahoo.json")) == 100 * 5 / (7 + 7 + 5 + 6)


def test_the_published_stream_has_its_checksums_and_the_commands_score_every_row(real_data, monkeypatch, tmp_path):
    monkeypatch.setenv("LIFELONG_DATA", str(real_data.folder))
    for draw in range(3):
        tasks = [api.load_task(fewshot.task_folder(tmp_path, draw, task), "test") for task in fewshot.SETS]
        assert [(len(task.labels), len(task.examples)) for task in tasks] == [(n, 100 * n) for n in (14, 5, 10, 4)]


@pytest.fixture
def table(tiny_folder, capsys):
    def run(*words):
        compare.main([*map(str, words), "--model", str(tiny_folder)])
        header, _, *rows = (line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line[:1] == "|")
        return {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    return run


def test_the_labs_new_method_appears_beside_the_others(publisher, table):
    source = re.search(r"```python\n(.*?)```", LAB.read_text(encoding="utf-8"), re.DOTALL)[1]
    Path("mine.py").write_text(source, encoding="utf-8")
    settings = ":widths=(8,8),lr=0.01"
    flags = ["--tasks", "yahoo", "agnews", "--steps", 60]
    found = table(f"train{settings}", f"shared{settings}", f"mine.py{settings}", *flags, "--save", "saved.json")
    ours, lower, mine = found.values()
    assert len(source.splitlines()) <= 40 and mine["Parameters added"] == lower["Parameters added"] == "2,208"
    assert [ours[key] for key in ("All rows", "Parameters added")] == ["100.0", "4,416"]
    assert lower["yahoo"] == "0.0" and float(lower["agnews"]) > 0 and float(lower["Forgetting"]) > 0
    assert table("saved.json") == found


def test_the_routers_help_is_not_taken_for_learning_backward(publisher, table):
    [untrained] = table("train:widths=(8,8),lr=1e-9", "--tasks", "yahoo", "agnews", "--steps", 1).values()
    assert float(untrained["Task named"]) < float(untrained["All rows"]) and float(untrained["Forgetting"]) >= 0


def test_the_table_on_figures_worked_by_hand():
    result = {
        "method": "m",
        "rows": {"a": 30, "b": 10, "c": 10},
        "named": {"a": 100, "b": 50, "c": 0},
        "parameters": 1234,
    }
    result["stages"] = [{"a": 80}, {"a": 90, "b": 70}, {"a": 60, "b": 74, "c": 50}]
    assert compare.table([result]).splitlines()[-1] == "| m | 60.0 | 74.0 | 50.0 | 60.8 | 13.0 | 70.0 | 1,234 |"


def test_every_method_runs_on_the_sample_without_a_download(table, tmp_path):
    methods = ["lamol", "replay:PER_LABEL=1", "ewc", "orthogonal"]
    assert list(table(*methods, "--sample", "--tasks", "woz", "sst", "--steps", 1, "--rows", 2)) == methods


def test_each_method_gets_the_commands_steps_and_its_own_rate():
    task = Task("long", [Example("x" * 999, "", ("a",))] * 64)
    usual = train.fast_recipe(task)
    assert vars(compare.Method("train").recipe(task, None)) == vars(usual) and usual.lr < train.FAST.lr
    theirs = compare.Method("lamol:gamma=1").recipe(task, None)
    assert vars(theirs) == vars(replace(lamol.FAST, epochs=usual.epochs, batch_size=usual.batch_size, gamma=1))
    assert compare.Method("ewc:STRENGTH=7").lifelong.__globals__["STRENGTH"] == 7 != ewc.STRENGTH


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing"], "no file nothing"),
        (["ewc:STRENGHT=1"], "neither a constant"),
        (["ewc:STRENGTH=much"], "cannot be read"),
        (["shared", "--sample", "--tasks", "sst", "sst"], "twice"),
        (["shared", "--sample", "--save", ROOT / "README.md"], "would replace"),
        (["shared", "other.json", "--sample"], "same rows"),
    ],
)
def test_a_comparison_that_cannot_be_meant_is_refused_before_any_training(
    table, refused, monkeypatch, tmp_path, words, message
):
    monkeypatch.chdir(tmp_path)
    Path("other.json").write_text('[{"rows": {"a": 1}, "scored on": {}}]', encoding="utf-8")
    assert message in refused(table, *words)


@pytest.mark.parametrize("flags", [[], ["--recipe", "paper", "--widths", 0, 7], ["--recipe", "best"]], ids=str)
def test_the_library_gives_an_exported_adapters_logits_and_answers(
    teach, tiny_folder, tmp_path, monkeypatch, refused, flags
):
    pytest.importorskip("adapters", reason="the peer, adapters, is not installed")
    path = write_tickets(tmp_path / "a.b.csv")
    run = teach(f"sst srl {path}", "--lr", 0.02, "--limit", 4, *flags)
    loaded, model = api.load_run(run, device="cpu"), load_gpt2(str(tiny_folder), CPU)
    for task, word in {"sst": "sst", "srl": "srl", "a.b": path}.items():
        export.main([str(run), task, str(folder := tmp_path / task)])
        monkeypatch.chdir(folder)
        usage = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
        exec(usage.replace('"gpt2"', repr(str(tiny_folder))), theirs := {})
        learnt, examples = loaded.learnt(task), api.load_task(word, "test", sample=True).examples[:3]
        with plugged_in(model, learnt.adapters):
            logits = model.logits(learnt.form.encode(model, examples[0]).prompt)
        embedded = theirs["embed"](examples[0].context, examples[0].question)
        assert_close(theirs["model"](inputs_embeds=embedded).logits[0], logits, atol=1e-3, rtol=0)
        assert not model.logits(learnt.form.encode(model, examples[0]).prompt).allclose(logits, atol=0.1)
        assert [theirs["ask"](e.context, e.question) for e in examples] == predict(model, learnt, examples)
    assert "there already" in refused(export.main, [str(run), "sst", str(tmp_path / "sst")])
