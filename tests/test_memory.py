"""A method that builds on earlier tasks gives the same bytes in one command, in two, and across a kill."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import on_call, stored_bytes, write_tickets

import api
import lamol
import train
from adapter import Adapters, plugged_in
from app.store import checkpoint
from app.store.learnt import weights_of
from app.store.weights import AdapterFiles
from data import encode_all, form_of, stable_hash
from evaluate import Learnt
from examples import ewc_whole
from plumbing.devices import seeded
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
