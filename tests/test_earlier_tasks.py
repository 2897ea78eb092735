"""A method that builds on earlier tasks gives the same bytes in one command, in two, and across a kill."""

import signal
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import on_call, results, stored_bytes, write_tickets

import api
import lamol
import train
from adapter import Adapters, plugged_in
from app.run import checkpoint
from app.run.learnt import weights_of
from app.run.weights import AdapterFiles
from data import encode_all, form_of, stable_hash
from evaluate import Learnt
from examples import ewc_whole
from plumbing.devices import seeded
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors, tensor_digest


def orthogonal(model, tasks, seed=0, earlier=(), journal=train.Journal()):
    """train.lifelong, with a loss for reading what earlier tasks' adapters read. The latest task counts most."""

    def with_penalty(model, examples, dropout):
        for place, old in enumerate(earlier, start=1):
            overlap = old.adapters.after_mlp[-1].down.weight @ adapters.after_mlp[-1].down.weight.T
            (100 * place * overlap.square().sum()).backward()
        return train.backward(model, examples, dropout)

    for task, recipe in tasks:
        form = form_of(model, task, recipe.question_first)
        with seeded(task_seed := stable_hash(seed, task.name), model.device):
            adapters = Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
        adapters.freeze_lowest(recipe.untrained)
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters):
            train.fit(model, encode_all(model, form, task.examples), recipe, task_seed, journal, with_penalty)
        yield (learnt := Learnt(task.name, form, adapters.requires_grad_(False)))
        earlier = [*earlier, journal.read_back(learnt)]


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.mark.parametrize(("script", "method"), [(train, orthogonal), (lamol, ewc_whole.lifelong)])
def test_a_method_with_memory_never_switches_itself_off(teach, study, monkeypatch, capsys, script, method):
    def weights(run):
        paths = [*run.glob("model.*"), *run.glob("adapters/sst.*")]
        return [tensor_digest(weights_of(read_tensors(path)[0])) for path in paths]

    command = teach if script is train else lambda tasks, out: study(tasks, "--method", "finetune", out=out)
    plain = command("woz srl sst", out="plain")
    monkeypatch.setattr(script, "lifelong", method)
    one = command("woz srl sst", out="one")
    assert weights(one) != weights(plain)
    command("woz srl", out="two")
    assert stored_bytes(command("sst", out="two")) == stored_bytes(one)
    command("woz", out="killed")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint, "EVERY_SECONDS", 0)
        on_call(patch, train, "learning_rate", 3, kill)
        command("woz srl sst", out="killed")
    assert stored_bytes(command("woz srl sst", out="killed")) == stored_bytes(one)
    assert "srl: resuming after step 2" in capsys.readouterr().err


MEMORY = {
    "z": torch.arange(6).view(2, 3).T,
    "a.b/c": torch.tensor(True),
    "none": torch.zeros(0),
    "x": torch.ones(2) / 3,
}


def remembering(lifelong, memory, seen, model, tasks, seed, earlier, journal):
    seen += earlier
    return (replace(learnt, memory=memory) for learnt in lifelong(model, tasks, seed, earlier, journal))


@pytest.mark.parametrize("script", [train, lamol])
def test_memory_comes_back_as_it_was_and_in_its_order(teach, study, monkeypatch, script):
    command, seen = {train: teach, lamol: study}[script], []
    monkeypatch.setattr(script, "lifelong", partial(remembering, script.lifelong, MEMORY, seen))
    command("woz sst")
    run = command("srl")
    assert [learnt.name for learnt in seen] == ["woz", "sst"]
    for learnt in (*seen, replace(seen[0], name="copy"), api.load_run(run, device="cpu").learnt("woz")):
        torch.testing.assert_close(learnt.memory, MEMORY, atol=0, rtol=0)
        assert list(learnt.memory) == list(MEMORY)


def test_a_memory_that_is_no_tensor_is_refused(teach, refused, monkeypatch):
    monkeypatch.setattr(train, "lifelong", partial(remembering, train.lifelong, {"steps": 3}, []))
    assert "tensors as values" in refused(teach, "sst")


def test_a_task_that_is_redone_is_not_among_the_earlier_ones(teach, monkeypatch):
    teach("woz sst")
    monkeypatch.setattr(train, "lifelong", partial(remembering, train.lifelong, {}, seen := []))
    teach("woz", "--redo", "woz")
    assert [learnt.name for learnt in seen] == ["sst"]


def test_earlier_tasks_are_neither_loaded_nor_kept_unless_they_are_used(teach, monkeypatch, tmp_path):
    teach("sst")
    alive, counts, reads = weakref.WeakSet(), [], []
    monkeypatch.setattr(train, "Adapters", lambda *args: alive.add(made := Adapters(*args)) or made)
    on_call(monkeypatch, train, "fit", 1, lambda: counts.append(len(reads)))
    on_call(monkeypatch, train, "fit", 4, lambda: counts.append(len(alive)))
    on_call(monkeypatch, AdapterFiles, "learnt", 1, lambda: reads.append(1))
    teach(" ".join(f"t{n}={write_tickets(tmp_path / 'a.csv')}" for n in range(4)), "--epochs", 1)
    assert counts == [0, 2]  # the task in training, and the one that was yielded last


def weights(run, task):
    return weights_of(read_tensors(run / f"adapters/{task}.safetensors")[0])


def test_new_adapters_start_as_a_copy_and_the_old_ones_stay(teach):
    before = stored_bytes(run := teach("srl"))
    teach("woz", "--start-from", "srl", "--lr", 1e-12)
    torch.testing.assert_close(weights(run, "woz"), weights(run, "srl"))
    teach("sst", "--start-from", "srl")
    assert before.items() <= stored_bytes(run).items() and results(run)["settings"]["sst"]["start_from"] == "srl"
    together = teach("srl sst", "--start-from", "srl", out="together")
    assert len({tensor_digest(weights(folder, "sst")) for folder in (run, together)}) == 1
    assert tensor_digest(weights(teach("sst", out="afresh"), "sst")) != tensor_digest(weights(run, "sst"))


def test_a_start_that_cannot_be_had_is_refused_before_any_training(teach, refused, tmp_path, monkeypatch):
    assert "Put it first" in refused(teach, "woz srl", "--start-from", "srl")
    assert not (tmp_path / "run/adapters").exists()
    teach("srl", "--widths", 3, 5)
    assert "--recipe fast --widths 3 5" in refused(teach, "woz", "--start-from", "srl")
    command = ("woz", "--widths", 3, 5, "--start-from", "srl")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "backward", 2, lambda: signal.raise_signal(signal.SIGINT))
        teach(*command)
    assert 'start_from "srl" (now null)' in refused(teach, *command[:-2])
    assert stored_bytes(teach(*command)) == stored_bytes(teach("srl woz", *command[1:], out="whole"))


def test_a_task_goes_on_from_its_own_adapters_with_more_data_and_a_new_label(teach, tmp_path):
    before = weights(run := teach(str(path := write_tickets(tmp_path / "a.csv")), "--limit", 99), "a")
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{number} ++++,new\n" for number in range(9))
    teach("a", "--limit", 99, "--redo", "a", "--start-from", "a", "--lr", 1e-12)
    torch.testing.assert_close(weights(run, "a"), before)
    assert results(run)["settings"]["a"]["start_from"] == "a" and before["after_mlp.1.up.weight"].any()
    assert api.answer(api.load_run(run, device="cpu"), ["77 ++++"])[0].prediction == "new"


GROWING = """
from contextlib import contextmanager
import torch
from torch import nn
from adapter import Adapter
from data import encode_all
from evaluate import Learnt
from train import Journal, fit, form_for

def blank(model, recipes):
    return nn.Sequential(*(Adapter(model.config.n_embd, recipe.widths[0], True, 0.1) for recipe in recipes))

@contextmanager
def plugged_in(model, modules):
    model.h[0].after_mlp, before = modules, model.h[0].after_mlp
    try:
        yield
    finally:
        model.h[0].after_mlp = before

def lifelong(model, tasks, seed=0, earlier=(), journal=Journal()):
    for task, recipe in tasks:
        modules = nn.Sequential(*(earlier[-1].adapters if earlier else ()), *blank(model, [recipe]))
        journal.begin(task.name, form := form_for(model, task, recipe), modules)
        with plugged_in(model, modules):
            fit(model, encode_all(model, form, task.examples), recipe, seed, journal)
        earlier = [*earlier, Learnt(task.name, form, modules.requires_grad_(False))]
        yield earlier[-1]
"""


@pytest.fixture
def grow(teach, tmp_path):
    """By a method whose every task has the earlier ones' modules, and one more."""

    def run(tasks, *flags, source=GROWING, **more):
        (tmp_path / "growing.py").write_text(source, encoding="utf-8")
        return teach(tasks, "--method", tmp_path / "growing.py", "--lr", 0.05, *flags, **more)

    return run


def test_modules_that_hold_earlier_ones_are_each_stored_once_and_resume_to_the_same_bytes(grow, monkeypatch, tmp_path):
    one = grow("sst woz srl", out="one")
    assert [{name[0] for name in weights(one, task)} for task in ("sst", "woz", "srl")] == [{"0"}, {"1"}, {"2"}]
    assert len({size["added"] for size in results(one)["size"].values()}) == 1
    assert results(one)["scoring"]["sst"]["status"] == "carried over"
    grow("sst")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint, "EVERY_SECONDS", 0)
        on_call(patch, checkpoint.Checkpoint, "note", 9, kill)
        grow("sst woz srl")
    run = grow("sst woz srl")
    assert stored_bytes(run) == stored_bytes(one)
    loaded = api.load_run(run, device="cpu", method=tmp_path / "growing.py")
    torch.testing.assert_close(
        loaded.learnt("srl").adapters[0].state_dict(), loaded.learnt("sst").adapters[0].state_dict()
    )
    rows = read_json_lines(run / "predictions/srl.jsonl")
    assert [reply.prediction for reply in api.answer(loaded, rows, "srl")] == [row["prediction"] for row in rows]


def test_a_task_that_another_builds_on_can_be_neither_redone_nor_taken_away(grow, refused):
    before = stored_bytes(run := grow("sst woz"))
    assert "woz builds on the weights of sst" in refused(grow, "sst", "--redo", "sst")
    assert "Leave out --start-from" in refused(grow, "srl", "--start-from", "sst")
    assert stored_bytes(grow("woz", "--redo", "woz")) == before
    (run / "adapters/sst.safetensors").unlink()
    assert "Put that file back" in refused(grow, "srl")


def test_what_an_earlier_task_was_taught_is_not_scored_by_one_that_builds_on_it(grow, tmp_path):
    a, b, test = (write_tickets(tmp_path / f"{name}.csv", first) for name, first in {"a": 0, "b": 200, "c": 40}.items())
    run = grow(f"a={a},{b} b={b},{test}", "--limit", 999, "--epochs", 1)
    assert results(run)["scoring"]["b"]["left_out"] == 20


def test_a_late_change_to_a_module_that_others_hold_reaches_them_also_in_a_resumed_run(grow):
    change = "        if len(earlier) == 3:\n            earlier[0].adapters[0].up.weight.data.mul_(-9)\n"
    source = GROWING.replace("        yield earlier", change + "        yield earlier")
    grow("sst woz", source=source)
    run = grow("sst woz srl", source=source)
    assert stored_bytes(run) == stored_bytes(grow("sst woz srl", source=source, out="one")) and not list(
        run.glob("adapters/*")
    )
