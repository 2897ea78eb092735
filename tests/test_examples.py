"""The examples' use of public names, and the few-shot stream."""

import ast
import json
from contextlib import nullcontext

import pytest
from helpers import ROOT, main_of, write_tickets

import api
import evaluate
from data import Example
from examples import fewshot
from plumbing.files import read_json_lines
from route import predict_routed


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_public_names(path):
    public = (ROOT / "docs/reference.md").read_text(encoding="utf-8").split("## What is public")[1]
    nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
    assert not [node for node in nodes if node.module.startswith(("app", "plumbing", "bench"))]
    ours = [alias.name for node in nodes if (ROOT / f"{node.module}.py").exists() for alias in node.names]
    assert not [name for name in ours if f"`{name}`" not in public]


def test_routing_in_memory_gives_the_commands_answers(teach, tmp_path):
    path = write_tickets(tmp_path / "tickets.csv")
    main_of(evaluate)([str(run := teach(f"woz {path}", "--limit", 999, "--epochs", 1)), "--route", "--device", "cpu"])
    loaded, tasks = api.load_run(run, device="cpu"), [api.load_task(word, sample=True) for word in ("woz", path)]
    rows = [row for task in tasks for row in read_json_lines(run / f"predictions/{task.name}+route.jsonl")]
    asked = [Example(row["context"], row["question"], ()) for row in rows]
    found = predict_routed(loaded.model, [loaded.learnt(task.name) for task in tasks], tasks, asked)
    assert found == [row["prediction"] for row in rows] and len(set(found)) > 2


def test_the_stream_is_fetched_once_checked_and_measured_over_all_rows(stream_publisher, teach, refused):
    publisher = stream_publisher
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
    assert "not the benchmark's" in refused(fewshot.main, [str(run)])


@pytest.mark.parametrize("change", [{"split": "dev"}, {"examples": 64}, {"top_k": 20}, {}])
def test_the_benchmarks_figure_counts_every_row_and_is_given_for_its_own_rows_alone(tmp_path, change):
    stored = json.loads((ROOT / "results/fewshot-0.json").read_bytes())
    stored["routed"]["scores"] = {task: {"em": 100 * (task == "yahoo")} for task in fewshot.SETS}
    stored["routed"]["scoring"]["reviews"] |= change
    (path := tmp_path / "yahoo.json").write_text(json.dumps(stored), encoding="utf-8")
    with pytest.raises(api.UserError, match="not the benchmark's") if change else nullcontext():
        assert fewshot.percent_right(path) == 100 * 1000 / 3300


def test_the_published_stream_has_its_checksums_and_the_commands_score_every_row(real_data, monkeypatch, tmp_path):
    monkeypatch.setenv("LIFELONG_DATA", str(real_data.folder))
    for draw in range(3):
        tasks = [api.load_task(fewshot.task_folder(tmp_path, draw, task), "test") for task in fewshot.SETS]
        assert [(len(task.labels), len(task.examples)) for task in tasks] == [(n, 100 * n) for n in (14, 5, 10, 4)]
