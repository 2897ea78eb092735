"""In someone else's program, the Python API keeps to itself."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT, stored_bytes, write_tickets

import api
import train
from app.run import weights
from plumbing.files import read_json_lines

TEXTS = ["a dull film", "a table in the north", "it is"]


@pytest.fixture(scope="module")
def flags(tiny_folder):
    return {"model": tiny_folder, "device": "cpu", "sample": True, "limit": 8, "epochs": 2, "widths": (4, 6), "lr": 0.1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, flags):
    api.learn(folder := tmp_path_factory.mktemp("guest"), "sst", "woz", **flags)
    return folder


@pytest.fixture
def run(folder):
    return api.load_run(folder, device="cpu")


def test_four_threads_get_the_answers_of_one(run):
    tasks = ["sst", "woz", None]
    alone = [api.answer(run, TEXTS, task) for task in tasks]
    assert [reply.prediction for reply in alone[0]] != [reply.prediction for reply in alone[1]]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda task: api.answer(run, TEXTS, task), tasks * 12)) == alone * 12


def test_the_callers_random_numbers_go_on_undisturbed(flags, tmp_path):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    api.learn(tmp_path, "sst", recipe="paper", **flags)
    api.answer(api.load_run(tmp_path, device="cpu"), TEXTS, top_k=20)
    assert states() == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_learning_does_not_mind_that_the_caller_has_switched_gradients_off(folder, flags, tmp_path, mode):
    with mode():
        api.learn(tmp_path, "sst", "woz", **flags)
        assert not torch.is_grad_enabled()
    assert stored_bytes(tmp_path) == stored_bytes(folder)


def test_two_threads_learn_what_each_learns_alone(flags, tmp_path):
    def learn(name):
        api.learn(tmp_path / name, "srl", recipe="paper", seed=len(name), **flags | {"epochs": 6})
        return stored_bytes(tmp_path / name)

    alone, state = [learn(name) for name in ("a", "aa")], torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(learn, ["b", "bb"])) == alone and torch.get_rng_state().equal(state)


def test_an_adapter_is_read_once(run, monkeypatch):
    first = api.answer(run, TEXTS)
    monkeypatch.setattr(weights, "load_tensors", lambda *_: pytest.fail("a file was read again"))
    assert api.answer(run, TEXTS) == first


def test_importing_sets_no_variable_and_asks_the_processor_nothing():
    program = """
import os, torch
before = dict(os.environ)
torch.cpu.get_capabilities = torch.cpu._is_avx512_bf16_supported = None
import api, lamol, report
assert dict(os.environ) == before
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment).returncode == 0


def test_dicts_are_read_by_key(run):
    given = [{"id": 1, "question": "why?", "context": "dull"}, {"context": "fine", "question": None}, {"context": ""}]
    assert api.answer(run, given, "sst") == api.answer(run, [("dull", "why?"), "fine", ""], "sst")


def test_a_tilde_is_the_home_folder(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    api.learn("~/x", "sst", **flags)
    assert (tmp_path / "home/x/adapters").exists() and not (tmp_path / "~").exists()
    assert api.load_run("~/x", device="cpu").tasks == ["sst"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": None}, "inputs is a list"),
        ({"inputs": {"context": "a"}}, "inputs is a list"),
        ({"inputs": ["a", None]}, r"inputs\[1\] is None"),
        ({"inputs": [("a", 1)]}, r"inputs\[0\] is \('a', 1\)"),
        ({"inputs": [{"text": "a"}]}, 'the keys "context" and "question"'),
        ({"top_k": 0}, "top_k is a whole number above 0"),
        ({"top_k": None}, "top_k is a whole number above 0"),
        ({"run": None}, "load_run"),
    ],
)
def test_a_call_that_cannot_be_meant_says_why(run, arguments, message):
    with pytest.raises(api.UserError, match=message):
        api.answer(**{"run": run, "inputs": TEXTS} | arguments)


def test_asking_learn_for_help_does_not_end_the_program(tmp_path):
    with pytest.raises(api.UserError, match="--help"):
        api.learn(tmp_path, "sst", help=True)


def test_a_run_needs_a_folder():
    with pytest.raises(api.UserError, match="not None"):
        api.load_run(None)


def test_top_k_draws_anew_unless_it_has_a_seed(run):
    def draw(seed):
        return api.answer(run, TEXTS, "woz", top_k=20, seed=seed)

    assert draw(None) != draw(None) and draw(1) == draw(1) != draw(2)


@pytest.mark.parametrize("name", ["woz", "tickets"])
def test_a_loaded_task_is_what_the_command_learns_from_and_is_scored_on(name, flags, tiny_folder, tmp_path):
    word = write_tickets(tmp_path / "tickets.csv") if name == "tickets" else name
    api.learn(tmp_path / "run", word, **flags | {"limit": None, "epochs": 1, "batch_size": 64})
    run, (task, test) = api.load_run(tmp_path / "run"), (api.load_task(word, s, sample=True) for s in ("train", "test"))
    recipe = replace(train.fast_recipe(task), epochs=1, batch_size=64, widths=(4, 6), lr=0.1)
    [learnt], stored = train.lifelong(run.model, [(task, recipe)]), run.learnt(name)
    assert (learnt.name, learnt.form) == (stored.name, stored.form) and bool(task.labels) == (name == "tickets")
    torch.testing.assert_close(learnt.adapters.state_dict(), stored.adapters.state_dict(), atol=0, rtol=0)
    rows = read_json_lines(tmp_path / f"run/predictions/{name}.jsonl")
    assert [row["context"] for row in rows] == [example.context for example in test.examples]


def test_a_task_or_a_split_that_is_not_there_is_refused(run, tmp_path):
    for mistake, words in [
        (lambda: run.learnt("srl"), "Its tasks are sst, woz"),
        (lambda: api.load_task("sts"), "none of sst"),
        (lambda: api.load_task(tmp_path / "none.csv"), "none.csv"),
        (lambda: api.load_task("sst", "valid"), "not 'valid'"),
    ]:
        with pytest.raises(api.UserError, match=words):
            mistake()
