"""When the machine or a stored file fails, the error is clear and no finished work is lost."""

import errno
import json
import os
import pkgutil
import shutil
import signal
from pathlib import Path

import pytest
import torch
from forked import PROCESSES
from helpers import (
    CPU,
    mutants,
    on_call,
    raises_in_torch,
    results,
    stored_bytes,
    write_tickets,
    write_tiny_model,
)

import api
import lamol
import train
from app.evaluate import main as evaluate_main
from app.run import checkpoint
from app.run.envelope import FORMAT, load_tensors, save_tensors, with_checksum
from app.run.folder import locked
from gpt2 import load_gpt2
from plumbing.errors import BadFile, UserError
from plumbing.files import atomic, read_json, read_json_lines
from plumbing.tensors import read_tensors, tensor_digest, write_tensors


def strike(patch, function, run, pattern, action):
    """Do `action` at any call of the function while the run holds a file like `pattern`."""
    original = pkgutil.resolve_name(function)

    def wrapped(*args, **kwargs):
        if any(run.glob(pattern)):
            action()
        return original(*args, **kwargs)

    patch.setattr(checkpoint, "EVERY_SECONDS", 0)
    patch.setattr(function, wrapped)


def run_until_killed(main, words, *moment):
    os.environ["LIFELONG_PLAIN_CPU"] = "1"  # a test that unsets it may have started the server that forked us
    strike(pytest.MonkeyPatch(), *moment, lambda: os.kill(os.getpid(), signal.SIGKILL))
    main(words)


@pytest.fixture
def learn(teach, study):
    return {train: teach, lamol: study}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
@pytest.mark.parametrize(
    ("script", "function", "pattern"),
    [
        (train, "train.backward", "checkpoints/woz.safetensors"),
        (train, "os.fsync", "checkpoints/.woz*"),
        (train, "os.fsync", "adapters/.woz*"),
        (train, "app.run.folder.Run.finish", "adapters/woz.safetensors"),
        (train, "gpt2.sample", "adapters/woz.safetensors"),
        (lamol, "lamol.backward", "checkpoints/woz.safetensors"),
        (lamol, "os.fsync", "checkpoints/.woz*"),
        (lamol, "os.fsync", ".model*"),
        (lamol, "app.run.folder.Run.finish", "replay/woz.jsonl"),
        (lamol, "gpt2.sample", "predictions/sst.jsonl"),
        (lamol, "os.fsync", "replay/.woz*"),
        (train, "os.fsync", "rows/.woz*"),
        (lamol, "gpt2.sample", "model.safetensors"),
    ],
)
def test_after_kill_9_the_same_command_ends_with_the_same_bytes(learn, monkeypatch, script, function, pattern):
    with monkeypatch.context() as patch:
        patch.setattr(script, "main", (commands := []).append)
        run = learn[script]("sst woz")
    victim = PROCESSES.Process(target=run_until_killed, args=(script.main, commands[0], function, run, pattern))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    unbroken = learn[script]("sst woz", out="unbroken")
    assert stored_bytes(learn[script]("sst woz")) == stored_bytes(unbroken)
    assert results(run)["stages"] == results(unbroken)["stages"]
    assert results(run)["hardware"] == results(unbroken)["hardware"]
    assert [list(times) for times in results(run)["times"].values()] == list(
        map(list, results(unbroken)["times"].values())
    )
    assert not [*run.rglob("*.partial"), *run.glob("checkpoints/*")]


def fail(code):
    raise OSError(code, os.strerror(code))


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (train, "checkpoints/woz.safetensors"),
        (train, "adapters/woz.safetensors"),
        (train, "predictions/woz.jsonl"),
        (train, "results.json"),
        (train, "facts.jsonl"),
        (lamol, "replay/woz.jsonl"),
        (lamol, "model.safetensors"),
    ],
)
def test_a_full_disk_names_the_file_and_loses_nothing(learn, refused, monkeypatch, script, name):
    before = stored_bytes(run := learn[script]("sst"))
    with monkeypatch.context() as patch:
        partial = Path(name).with_name(f".{Path(name).name}.*")
        strike(patch, "os.fsync", run, str(partial), lambda: fail(errno.ENOSPC))
        message = refused(learn[script], "sst woz")
    assert f"Cannot write {run / name}" in message and "Free some space" in message
    assert before.items() <= stored_bytes(run).items() and not list(run.rglob("*.partial"))
    assert stored_bytes(learn[script]("sst woz")) == stored_bytes(learn[script]("sst woz", out="unbroken"))


@pytest.mark.parametrize("script", [train, lamol])
def test_a_read_only_run_is_refused_for_training_but_still_answers(learn, refused, monkeypatch, script):
    before, plain_open = stored_bytes(run := learn[script]("sst")), Path.open

    def read_only_open(path, mode="r", *args, **kwargs):  # chmod would not stop root
        return fail(errno.EROFS) if "w" in mode else plain_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", read_only_open)
    message = refused(learn[script], "sst woz")
    assert f"Cannot write {run}" in message and "writable" in message and stored_bytes(run) == before
    assert api.answer(api.load_run(run, device="cpu"), ["Dull."], "sst")[0].prediction is not None


def test_two_commands_cannot_share_a_lamol_run(study, refused):
    before = stored_bytes(run := study("sst"))
    with locked(run):
        assert "Another command is using" in refused(study, "woz")
    assert stored_bytes(run) == before


def exhaust_cpu():
    torch.ones(2**60)


def exhaust_cuda():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    "exhaust", [pytest.param(exhaust_cpu, marks=raises_in_torch), lambda: bytes(2**62), exhaust_cuda]
)
@pytest.mark.parametrize("function", ["train.backward", "plumbing.tensors.raw_bytes", "app.run.learnt.restore"])
def test_too_little_memory_is_never_blamed_on_a_file(teach, refused, monkeypatch, function, exhaust):
    before = stored_bytes(run := teach("sst"))
    strike(monkeypatch, function, run, "adapters/*", exhaust)
    assert "too little memory" in refused(teach, "woz")
    assert before.items() <= stored_bytes(run).items()


@raises_in_torch
def test_a_fault_of_our_own_keeps_its_traceback(teach, monkeypatch):
    monkeypatch.setattr(train, "backward", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        teach("sst")


def test_the_api_raises_a_user_error_where_the_system_refuses(tiny_folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(api.UserError, match="Check the path"):
        api.learn(tmp_path / "file/run", "sst", sample=True, model=tiny_folder, device="cpu")


@pytest.mark.parametrize("script", [train, lamol])
def test_a_loss_that_is_not_finite_stores_no_weights(learn, refused, overflowing, tmp_path, script):
    assert "step 1 has no finite loss. Try --lr" in refused(learn[script], "sst", "--model", overflowing)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_a_backbone_that_is_not_finite_is_refused_by_name(tmp_path):
    with pytest.raises(api.UserError, match=r"model\.safetensors has a tensor \S+ that is not finite"):
        load_gpt2(str(write_tiny_model(tmp_path / "m", scale=torch.nan)), CPU)


class Trap:
    """A pickle that makes a folder when it is loaded."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def later_format(path):
    tensors, metadata = read_tensors(path)
    later = {kind: json.dumps(json.loads(card) | {"format": FORMAT + 1}) for kind, card in metadata.items()}
    write_tensors(path, tensors, later)


DAMAGE = {
    "is cut off": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "has been damaged": lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4"),
    "is cut off, or is not a safetensors file": lambda path: torch.save(Trap(path.parent / "sprung"), path),
    f"has format {FORMAT + 1}": later_format,
}


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (train, "adapters/sst.safetensors"),
        (train, "checkpoints/woz.safetensors"),
        (lamol, "model.safetensors"),
        (lamol, "checkpoints/woz.safetensors"),
    ],
)
def test_a_bad_file_of_tensors_is_refused_by_name_and_never_run(learn, refused, monkeypatch, script, name):
    path = learn[script]("sst") / name
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, script, "backward", 1, lambda: signal.raise_signal(signal.SIGINT))
        learn[script]("sst woz")
    whole = path.read_bytes()
    for words, damage in DAMAGE.items():
        path.write_bytes(whole)
        damage(path)
        damaged = path.read_bytes()
        assert f"{path} {words}" in refused(learn[script], "sst woz")
        assert path.read_bytes() == damaged and not (path.parent / "sprung").exists()


@pytest.mark.parametrize("script", [train, lamol])
def test_weights_for_another_backbone_are_refused_by_name(learn, refused, monkeypatch, tmp_path, script):
    other = write_tiny_model(tmp_path / "other", seed=1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        on_call(patch, script, "backward", 1, lambda: signal.raise_signal(signal.SIGINT))
        learn[script]("sst")
    assert "sst.safetensors holds unfinished training with backbone" in refused(learn[script], "sst", "--model", other)
    bare = shutil.copytree(learn[script]("sst"), tmp_path / "bare", ignore=shutil.ignore_patterns("*.json"))
    assert ".safetensors was made with" in refused(evaluate_main, [str(bare), "--model", str(other)])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_mount_that_refuses_chmod_takes_a_run_whose_files_have_their_mode_from_the_start(
    teach, monkeypatch, tmp_path, number
):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fchmod", refuse)
    run = teach(str(write_tickets(tmp_path / "tickets.csv")))
    assert results(teach("sst"))["tasks"] == ["tickets", "sst"]
    (own := tmp_path / "own").touch(0o600)
    (run / f"adapters/.tickets.safetensors.{os.getpid()}.partial").touch(0o666)
    for path, private in {own: False, run / "adapters/tickets.safetensors": True}.items():
        with atomic(path, private) as file:
            assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600


def test_a_damaged_file_of_tensors_is_refused_or_gives_just_what_was_saved(tmp_path):
    path, tensors = tmp_path / "file", {"a": torch.randn(2, 3), "b": torch.randn(4)}
    card = with_checksum(tensor_digest(tensors), {"task": "sst"})
    save_tensors(path, "adapter", tensors, card, private=False)
    for raw in mutants(path.read_bytes(), 600):
        path.write_bytes(raw)
        try:
            found, found_card = load_tensors(path, "adapter")
        except UserError as error:
            assert str(path) in str(error)
        else:
            assert found_card == card and all(found[name].equal(tensors[name]) for name in tensors)


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "merges.txt", "model.safetensors"])
def test_a_damaged_backbone_loads_or_is_refused(tiny_folder, tmp_path, name):
    path, n_refused = shutil.copytree(tiny_folder, tmp_path / "model") / name, 0
    for raw in mutants(path.read_bytes(), 60, reach=2500 if name == "model.safetensors" else None):
        path.write_bytes(raw)
        try:
            load_gpt2(str(path.parent), CPU)
        except UserError as error:
            assert str(path.parent) in str(error)
            n_refused += 1
    assert n_refused > 30


@pytest.mark.parametrize("read", [read_json, read_json_lines])
def test_json_that_is_too_deep_is_refused_by_name(tmp_path, read):
    (tmp_path / "file").write_text("[" * 200_000, encoding="utf-8")
    with pytest.raises(BadFile, match="file, "):
        read(tmp_path / "file")


@pytest.mark.parametrize(
    "line",
    [
        "5",
        "{",
        '{"kind": "other"}',
        '{"kind": "place", "files": "a.csv"}',
        '{"kind": "score", "way": {"split": "../x"}}',
    ],
)
def test_a_slip_in_editing_the_facts_is_named_with_a_cure_that_works(teach, refused, line):
    before = results(run := teach("sst"))["scores"]
    lines = (path := run / "facts.jsonl").read_text(encoding="utf-8").splitlines()
    path.write_text("\n".join([*lines, line]), encoding="utf-8")
    assert f"{path}, line {len(lines) + 1}" in (message := refused(teach, "sst")) and "move it away" in message
    path.unlink()
    assert results(teach("sst"))["scores"] == before
