"""New adapters that begin as a copy of another task's."""

import signal

import pytest
import torch
from helpers import on_call, results, stored_bytes, write_tickets

import api
import train
from app.store.learnt import weights_of
from plumbing.tensors import read_tensors, tensor_digest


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
