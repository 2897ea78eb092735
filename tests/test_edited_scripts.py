"""What a reader edits in the six scripts is what the commands run and store."""

import signal
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, main_of, on_call, results, write_tickets

import api
import lamol
import train
from adapter import Adapter, Adapters
from data import Form
from gpt2 import MLP, load_gpt2
from plumbing.files import read_json_lines


@pytest.mark.parametrize("script", [train, lamol])
def test_a_command_calls_lifelong_once_and_stores_and_scores_each_task_as_it_is_yielded(
    teach, study, monkeypatch, tmp_path, script
):
    command, calls, scored = {train: teach, lamol: study}[script], [], []
    command("sst")

    def lifelong(model, tasks, *rest, written=script.lifelong):
        calls.append([task.name for task, _ in tasks])
        for learnt in written(model, tasks[::-1], *rest):
            yield learnt
            scored.append(list(results(tmp_path / "run")["scores"]))

    monkeypatch.setattr(script, "lifelong", lifelong)
    command("sst srl woz")
    assert calls == [["srl", "woz"]] and scored == [["sst", "woz"], ["sst", "woz", "srl"]]


@pytest.mark.parametrize("script", [train, lamol])
def test_a_form_that_lifelong_changes_is_the_one_that_is_scored_and_asked(teach, study, monkeypatch, script):
    made, form_for = [], script.form_for

    def another_form(*args, **more):
        made.append(
            replace(form_for(*args, **more), question_first=False, labels=("positive", "negative"), answer_limit=11)
        )
        return made[-1]

    with monkeypatch.context() as patch:
        patch.setattr(script, "form_for", another_form)
        run = {train: teach, lamol: study}[script]("sst")
    loaded, rows = api.load_run(run, device="cpu"), read_json_lines(run / "predictions/sst.jsonl")
    assert [replace(loaded.learnt("sst").form, gen_first=False)] == made and {row["prediction"] for row in rows} <= {
        "positive",
        "negative",
    }
    assert [reply.prediction for reply in api.answer(loaded, rows, "sst")] == [row["prediction"] for row in rows]


def test_what_could_not_be_read_back_is_refused(teach, refused, monkeypatch, tmp_path):
    @dataclass(frozen=True)
    class Other(Form):
        pass

    with monkeypatch.context() as patch:
        patch.setattr(train, "form_of", lambda *_, **__: Other(None, False, 9))
        assert "Edit Form itself" in refused(teach, "srl")
    for changed in ({"widths": (3, 3), "normalize": True}, {"widths": (4, 6), "normalize": False}):
        monkeypatch.setattr(
            train, "Adapters", lambda model, *_, changed=changed: Adapters(model, **changed, up_std=0.5)
        )
        assert "could not be read back" in refused(teach, "srl")
    assert not list(tmp_path.glob("run/adapters/*"))


@pytest.mark.parametrize("script", [train, lamol])
def test_epochs_that_are_set_in_fast_are_those_of_a_small_task(tiny_folder, tmp_path, monkeypatch, script):
    monkeypatch.setattr(script, "FAST", replace(script.FAST, epochs=1, batch_size=4))
    monkeypatch.setattr(train, "MIN_STEPS", 0)
    words = ["--tasks", write_tickets(tmp_path / "a.csv"), "--limit", 12, "--model", tiny_folder, "--device", "cpu"]
    main_of(script)([*map(str, words), "--out", str(run := tmp_path / "run")])
    assert results(run)["settings"]["a"]["epochs"] == 1
    assert len((run / "curves/a.csv").read_bytes().splitlines()) == 1 + 3


def test_a_dropout_layer_that_a_reader_adds_acts_in_training_alone(teach, monkeypatch, capsys):
    modes, forward = set(), Adapter.forward

    def with_dropout(self, x):
        modes.add((self.training, self.up.weight.requires_grad and torch.is_grad_enabled()))
        return F.dropout(forward(self, x), 0.5, self.training)

    monkeypatch.setattr(Adapter, "forward", with_dropout)
    loaded = api.load_run(teach("srl sst"), device="cpu")
    assert "srl is retained" in capsys.readouterr().out and (True, True) in modes and (False, True) not in modes
    assert len({api.answer(loaded, ["Dull."], "sst", confidence=True)[0].confidence for _ in range(3)}) == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.uint16, torch.float64, torch.complex128])
def test_buffers_of_any_type_are_stored_and_resumed(teach, monkeypatch, dtype):
    init, forward = Adapter.__init__, Adapter.forward

    def with_buffers(self, *args):
        init(self, *args)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int32))
        self.register_buffer("other", torch.tensor([0, 1], dtype=dtype))
        self.register_buffer("unsaved", torch.ones(1), persistent=False)

    def counting(self, x):
        self.steps = self.steps + self.training
        return forward(self, x) * self.unsaved

    monkeypatch.setattr(Adapter, "__init__", with_buffers)
    monkeypatch.setattr(Adapter, "forward", counting)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, train, "backward", 2, lambda: signal.raise_signal(signal.SIGINT))
        teach("sst")
    adapter = api.load_run(teach("sst"), device="cpu").learnt("sst").adapters.after_mlp[1]
    assert adapter.steps == 6 and adapter.other.dtype == dtype and adapter.other.tolist() == [0, 1]


def test_a_buffer_that_a_reader_adds_to_gpt2_keeps_its_value(tiny_folder, monkeypatch):
    init = MLP.__init__
    monkeypatch.setattr(MLP, "__init__", lambda self, c: init(self, c) or self.register_buffer("n", torch.tensor(7)))
    assert load_gpt2(str(tiny_folder), CPU).h[0].mlp.n == 7
