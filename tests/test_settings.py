"""A setting takes effect or is refused before training, and a run's record says what really ran."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from helpers import APART, ROOT, SHARING, UNTRAINED, on_call, results, write_tickets

import api
import lamol
import train
from app.bounds import BY_FIELD
from app.run import checkpoint
from plumbing.errors import Diverged
from plumbing.tensors import read_tensors, tensor_digest

SOURCE = (ROOT / "examples/shared.py").read_text(encoding="utf-8")
FIT = "fit(model, examples, recipe"
OLDER = SOURCE.replace("form_for(model, task, recipe)", "form_of(model, task, recipe.question_first)")
OLDER = OLDER.replace(", form_for", "\nfrom data import form_of")
TRAINING = [method for method in SHARING + APART if method not in UNTRAINED]


@pytest.fixture
def learn(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tickets(Path("tickets.csv"))

    def run(method, tasks="srl", out="run", **flags):
        usual = {"model": tiny_folder, "device": "cpu", "sample": True, "limit": 4, "rows": 1, "steps": 2}
        api.learn(out, *tasks.split(), method=method, **usual | flags)
        return Path(out)

    return run


@pytest.fixture
def refusal(learn, monkeypatch):
    """The message, which has to come before any training."""

    def run(*words, **flags):
        with monkeypatch.context() as patch, pytest.raises(api.UserError) as caught:
            patch.setattr(checkpoint.Checkpoint, "steps", None)
            learn(*words, **flags)
        return str(caught.value)

    return run


def mine(source):
    Path("mine.py").write_text(f"from dataclasses import asdict, replace\n{source}", encoding="utf-8")
    return "mine.py"


def weights(run):
    return [tensor_digest(read_tensors(path)[0]) for path in sorted(run.rglob("*.safetensors"))]


CHANGES = {
    **{"lr": 0.01, "warmup": 1, "batch_size": 12, "share": 1, "betas": (0.1, 0.1), "eps": 0.1, "weight_decay": 9},
    **{"clip": 1e-9, "dropout": 0.5, "steps": 3, "question_first": True, "question_twice": True},
    **{"widths": (3, 0), "normalize": False, "up_std": 0.1, "untrained": 0.5},
}


@pytest.mark.parametrize(
    ("method", "unread"),
    [
        ("train", set()),
        ("shared", {"untrained"}),
        ("lora", {"normalize", "up_std", "untrained"}),
        ("prompts", {"widths", "normalize", "up_std", "untrained"}),
        ("means", set(CHANGES)),
    ],
)
def test_each_field_changes_the_weights_or_is_refused(learn, refusal, method, unread):
    flags = {"limit": 12, "top_k": None}
    usual = weights(learn(method, out="usual", **flags))
    for key, value in CHANGES.items():
        if key in unread:
            assert f"does not read recipe.{key}" in refusal(f"{method}:{key}={value}", out=key, **flags)
        else:
            assert weights(learn(f"{method}:{key}={value}", out=key, **flags)) != usual, key


@pytest.mark.parametrize("method", TRAINING)
def test_every_rival_gets_the_best_recipes_question_and_its_record_has_no_untrained_block(learn, method):
    run = learn(method, "sst srl", recipe="best", steps=1)
    settings = results(run)["settings"]
    assert api.load_run(run, device="cpu").learnt("srl").form.question_twice and settings["srl"]["question_twice"]
    assert not results(learn(method, "woz", steps=1))["settings"]["woz"].get("untrained")


def test_a_method_that_keeps_to_form_of_runs_and_is_recorded_as_it_ran(learn, refusal, capsys):
    assert "does not read recipe.question_twice" in refusal(mine(OLDER) + ":question_twice=True")
    settings = results(learn("mine.py", "srl woz", recipe="best"))["settings"]
    assert "question_twice" not in settings["srl"] and settings["woz"]["untrained"] == 0
    assert settings["woz"]["unused"] == ["question_twice", "untrained"] and settings["woz"]["question_first"]
    learn("mine.py", "srl woz", recipe="best")
    assert capsys.readouterr().out.count("already learnt, so skipped\n") == 2


def test_what_a_method_overrules_or_only_prints_is_refused(refusal):
    mine(SOURCE.replace(FIT, "print(recipe); fit(model, examples, replace(recipe, lr=0.5, epochs=1)"))
    assert refusal("mine.py", lr=0.1).startswith("--lr would change nothing")
    assert refusal("mine.py", steps=None, epochs=2).startswith("--epochs would change nothing")
    assert "give epochs after the colon" in refusal(mine(SOURCE.replace(FIT, f"{FIT[:-6]}replace(recipe, steps=None)")))
    assert "never reads SPARE" in refusal(mine(SOURCE + "SPARE = 1\n") + ":SPARE=2")


@pytest.mark.parametrize("reading", ["len(earlier) > 5 and recipe.untrained", "asdict(recipe)", "vars(recipe)"])
def test_a_field_that_may_be_read_later_or_among_all_is_accepted(learn, reading):
    run = learn(mine(SOURCE.replace(FIT, f"{reading}; {FIT}")) + ":untrained=0.5")
    assert results(run)["settings"]["srl"]["untrained"] == 0.5


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("lamol", {"recipe": "best"}, "only the recipes fast and paper"),
        ("means", {"recipe": "paper"}, "reads nothing of its recipe"),
        ("means", {"top_k": 5}, "--top-k would change nothing"),
        ("prompts", {"widths": (4, 4)}, "--widths would change nothing"),
        ("shared:question_twice=True", {"tasks": "tickets.csv"}, "none of the tasks has questions"),
        ("train:question_first=True", {"recipe": "best"}, "on both sides"),
        ("lamol:real=True,gamma=0", {}, "gamma is 0"),
        ("lamol:lm_weight=0", {}, "never learns to write"),
        ("shared:dropout=2", {}, "dropout=2 cannot be meant: expected a number of 0 or more, and below 1"),
        ("shared:betas=(1,1)", {}, "below 1"),
        ("train:untrained=1", {}, "below 1"),
        ("shared:widths=(0,0)", {}, "nothing to train"),
        ("shared:epochs=2,steps=3", {}, "only one of them"),
        ("shared:lr=0.1,lr=0.2", {}, "twice"),
        ("lora:widths=(0,8)", {}, "such as widths=(8,0)"),
        ("lora", {"widths": (0, 8)}, "such as widths=(8,0)"),
        ("prompts:LENGTH=2.5", {}, "a whole number such as LENGTH=20"),
        ("prompts:LENGTH=-1,lr=0.1", {}, "cannot run with LENGTH=-1 ("),
        ("ewc:N_ROWS=-1", {}, "such as N_ROWS=256"),
        ("ewc:STRENGTH=1e999", {}, "such as STRENGTH=1.0"),
        ("replay:BUFFER=-1,PER_LABEL=1e2", {}, "such as BUFFER=200,PER_LABEL=2"),
        ("replay:RATIO=-1", {}, "such as RATIO=1.0"),
        ("lwf:TEMPERATURE=0", {}, "such as TEMPERATURE=2.0"),
        ("lamol:SAMPLING_TOP_K=0", {}, "such as SAMPLING_TOP_K=20"),
        ("train:FAST=1", {}, "no constant"),
        ("shared:torch=1", {}, "no constant"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_take_effect_is_refused(refusal, method, flags, message):
    assert message in refusal(method, **flags)


@pytest.mark.parametrize(("key", "value"), {"lr": 2, "epochs": 2.5, "batch_size": 0, "steps": 10**7}.items())
def test_a_field_has_the_message_of_its_flag(refusal, key, value):
    expected = re.search(r"expected .*, not '.*?'", refusal("shared", **{"steps": None, key: value}))[0]
    assert expected in refusal(f"shared:{key}={value}", steps=None)


def test_every_number_in_a_recipe_has_bounds():
    recipes = (train.FAST, lamol.FAST)
    assert set(BY_FIELD) == {
        each.name for recipe in recipes for each in fields(recipe) if each.type not in (bool, "bool")
    }


def test_a_constant_that_breaks_its_file_is_named_and_a_fault_of_the_files_own_keeps_its_traceback(learn, refusal):
    assert "a whole number such as N=2" in refusal(mine(SOURCE + "N = 2\nZEROS = torch.zeros(N)\n") + ":N=0.5")
    with pytest.raises(ZeroDivisionError):
        learn(mine(SOURCE.replace(FIT, f"N / 0; {FIT}") + "N = 2\n") + ":N=3,lr=0.1")


def test_starting_from_a_task_is_refused_where_nothing_would_be_copied(refusal):
    source = (ROOT / "examples/lora.py").read_text(encoding="utf-8").replace("form, modules)\n", "form)\n")
    assert "--start-from would change nothing" in refusal(mine(source), "sst srl", start_from="sst")


def test_a_setting_that_served_an_earlier_task_may_stay(learn):
    learn("shared:question_twice=True")
    assert results(learn("shared:question_twice=True", "srl tickets.csv"))["tasks"] == ["srl", "tickets"]


def test_the_colon_goes_before_a_flag_and_says_so(learn, capsys):
    found = results(learn("shared:lr=0.01,top_k=2", lr=0.5, top_k=3))
    assert (found["settings"]["srl"]["lr"], found["scoring"]["srl"]["top_k"]) == (0.01, 2)
    assert "--lr is overruled" in capsys.readouterr().err


def test_a_space_counts_inside_a_text_and_nowhere_else(learn):
    mine(SOURCE + "JOINT = ('', '')\nprint(JOINT)\n")
    words = ["JOINT=('a, b','c')", "JOINT = ('a, b', 'c')", "JOINT=('a,b','c')"]
    first, spaced, other = (api.method_digest(f"mine.py:{word}") for word in words)
    assert first == spaced != other


@pytest.mark.parametrize("before", ["", "sst"])
@pytest.mark.parametrize("method", ["shared", "shared:lr=0.4", "train:lr=0.4"])
def test_the_advice_after_a_divergence_lowers_the_rate(learn, monkeypatch, method, before):
    def diverge():
        raise Diverged("Training diverged.")

    flags = {} if ":" in method else {"lr": 0.4}
    before and learn(method, before, **flags)
    with monkeypatch.context() as patch, pytest.raises(api.UserError) as caught:
        on_call(patch, checkpoint.Checkpoint, "note", 1, diverge)
        learn(method, f"{before} srl", **flags)
    advice = str(caught.value)
    flags = {"lr": found[1]} if (found := re.search(r"--lr ([\d.]+)", advice)) else {}
    method = method.replace("lr=0.4", re.search(r"lr=[\d.]+", advice)[0])
    flags |= {"out": "other"} if "another --out" in advice else {"redo": ["srl"]}
    assert results(learn(method, f"{before} srl", **flags))["settings"]["srl"]["lr"] == 0.1


def test_checking_ahead_stores_nothing_and_leaves_the_random_numbers_alone(learn, tiny_folder):
    state, files = torch.get_rng_state(), set(Path().iterdir())
    api.check_settings("tickets.csv", method="replay:BUFFER=3", model=tiny_folder, device="cpu")
    assert torch.get_rng_state().equal(state) and set(Path().iterdir()) == files
