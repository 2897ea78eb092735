"""A method's score is its own: the router votes on labels only in the plain command, or if it is asked to."""

from pathlib import Path

import pytest
from helpers import main_of, results, write_tickets

import api
import evaluate
from data import Example
from plumbing.files import read_json_lines

NOTHING = """
from adapter import Adapters
from data import form_of
from evaluate import Learnt

def lifelong(model, tasks, seed=0):
    for task, recipe in tasks:
        yield Learnt(task.name, form_of(model, task), Adapters(model, recipe.widths, recipe.normalize))
"""


@pytest.fixture
def learn(tiny_folder, tmp_path, monkeypatch):
    """In one step at a rate that teaches nothing, so that a good score can only be the router's."""
    monkeypatch.chdir(tmp_path)
    write_tickets(Path("a.csv"))
    Path("b.csv").write_text("text,label\n" + "".join(f"{n} aaaa,one\n{n} zzzz,two\n" for n in range(30)), "utf-8")
    Path("nothing.py").write_text(NOTHING, encoding="utf-8")

    def run(method, *tasks, out="run", **flags):
        rate = {} if str(method).startswith(("nothing", "means")) else {"lr": 1e-9}
        api.learn(out, *tasks, method=method, model=tiny_folder, device="cpu", steps=1, **rate | flags)
        return results(Path(out))

    return run


def row_name(capsys, run):
    capsys.readouterr()
    api.print_report(run, brief=True)
    return capsys.readouterr().out.strip().splitlines()[-3].split()[1]


@pytest.mark.parametrize("method", ["nothing.py", "train", "lora", "prompts"])
def test_the_router_only_chooses_whose_modules_answer(learn, capsys, method):
    found = learn(method, "a.csv", "b.csv")
    main_of(evaluate)(["run", "--device", "cpu"])
    loaded = api.load_run("run", device="cpu")
    for task in "ab":
        rows = read_json_lines(Path(f"run/predictions/{task}.jsonl"))
        own = evaluate.predict(loaded.model, loaded.learnt(task), [Example(row["context"], "", ()) for row in rows])
        routed = read_json_lines(Path(f"run/predictions/{task}+route.jsonl"))
        assert [row["prediction"] for row in rows] == [row["prediction"] for row in routed] == own
        assert [reply.prediction for reply in api.answer(loaded, rows)] == own
        assert found["routed"]["scoring"][task]["right_task"] == 100 > found["scores"][task]["em"] + 25
    assert row_name(capsys, "run") == method.removesuffix(".py")


@pytest.mark.parametrize(
    ("method", "name"),
    [(None, "adapters:vote=True"), ("train:vote=True", "train:vote=True"), ("lora:vote=True", "lora:vote=True")],
)
def test_the_vote_helps_where_it_is_on_and_the_rows_name_says_so(learn, capsys, method, name):
    found = learn(method, "a.csv")
    assert found["scores"]["a"]["em"] > found["scoring"]["a"]["adapters_alone"]
    assert row_name(capsys, "run") == name


@pytest.mark.parametrize(
    ("first", "then", "votes"),
    [
        (None, "train", True),
        ("train", None, False),
        ("lora:vote=True", "lora", True),
        ("lora", "lora:vote=False", False),
    ],
)
def test_a_folder_keeps_its_vote_for_tasks_that_it_gains_or_redoes(learn, first, then, votes):
    learn(first, "a.csv")
    assert ("adapters_alone" in learn(then, "a.csv", redo=["a"])["scoring"]["a"]) == votes
    assert ("adapters_alone" in learn(then, "b.csv")["scoring"]["b"]) == votes
    with pytest.raises(api.UserError, match="keeps its vote"):
        learn(f"{(first or 'train').partition(':')[0]}:vote={not votes}", "c=b.csv")


@pytest.mark.parametrize(
    ("method", "flags", "reason"),
    [
        ("shared:vote=True", {}, "has no router"),
        ("lamol:vote=True", {}, "has no router"),
        ("means:vote=True", {}, "has no router"),
        ("train:vote=True", {"labels": "open"}, "only on closed labels"),
        ("train:vote=True", {"top_k": 2}, "top-k above 1"),
        ("train:vote=1", {}, "such as vote=True"),
    ],
)
def test_a_vote_that_cannot_be_had_is_refused(learn, method, flags, reason):
    with pytest.raises(api.UserError, match=reason):
        learn(method, "a.csv", **flags)


def test_the_vote_makes_another_experiment():
    assert api.method_digest("train") != api.method_digest("train:vote=True")
