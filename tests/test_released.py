"""Programs that were written against a release keep working. Never change surface-*.json: a release printed it."""

import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
from helpers import ROOT, results, stored_bytes, write_tickets
from surface import find, flags_of, parameters

import ask
import data
import evaluate
import lamol
import preview
import train
from plumbing.adapter_run import weights_of
from plumbing.files import read_json_lines, read_tensors, tensor_digest

RELEASES = [json.loads(path.read_bytes()) for path in sorted(ROOT.glob("tests/surface-*.json"))]
PASSED_ON = {"gpt2:Progress", "train:Progress", "evaluate:print_rescored"}  # plumbing that is not public
each_release = pytest.mark.parametrize("release", RELEASES)


def still_fits(old, new):
    """Every old call means the same: a parameter may gain a default, and optional ones may follow."""
    kept = len(new) >= len(old) and all(b == a or b.startswith(f"{a}=") for a, b in zip(old, new, strict=False))
    return kept and all("=" in added for added in new[len(old) :])


def test_what_counts_as_a_break():
    assert still_fits(["a", "b=1"], ["a=0", "b=1", "c=2"])
    assert not any(still_fits(["a", "b=1"], new) for new in (["a"], ["x", "b=1"], ["a", "b=2"], ["a", "b=1", "c"]))


@each_release
def test_every_name_is_there_and_takes_the_same_calls(release):
    found = {name: parameters(find(name)) for name in release["names"]}
    public = {name: old for name, old in release["names"].items() if old and name not in PASSED_ON}
    assert not {name: found[name] for name, old in public.items() if not still_fits(old, found[name])}


@each_release
def test_typed_values_keep_their_fields(release):
    for name, fields in release["fields"].items():
        assert [field.name for field in dataclasses.fields(find(name))][: len(fields)] == fields


@each_release
@pytest.mark.parametrize("command", ["train", "lamol", "evaluate", "ask", "report"])
def test_every_flag_is_there_with_its_choices_and_default(release, command):
    old, new = release["commands"][command], flags_of(command)
    assert old["defaults"].items() <= new["defaults"].items()
    for flag, (n_values, choices) in old["flags"].items():
        assert new["flags"][flag][0] == n_values and set(choices) <= set(new["flags"][flag][1])


def test_a_moved_name_comes_with_a_star_and_an_unknown_one_is_an_error():
    exec("from train import *", names := {})
    assert names["learn_tasks"] is train.learn_tasks and names["fit"] is train.fit
    assert not hasattr(train, "nothing")


def test_adapters_are_learnt_and_asked_through_the_released_steps(teach, quick, model, tmp_path):
    flags = train.train_flags(["--tasks", "sst", "--sample", "--top-k", "5", *quick])
    run, expected = train.AdapterRun(tmp_path / "steps"), teach("sst", "--top-k", 5)
    with run.open(model):
        lesson = train.prepare(model, run, "sst", flags)
        train.learn(model, run, "sst", flags, lesson)
    assert stored_bytes(run.folder).items() <= stored_bytes(expected).items()
    card = run.cards["sst"]
    assert train.make_card(run, "sst", flags, card["trained_on"]).items() <= run.read_card("sst").items()
    preview.foresee(model, card, lesson.encoded, 1)
    examples = data.load(run.source("sst", True), "sst", "test", 12)[0]
    with evaluate.select(model, run, "sst"):
        predictions = evaluate.answer_as(model, card, examples, 5)
    assert predictions == [row["prediction"] for row in read_json_lines(expected / "predictions/sst+top5.jsonl")]


@pytest.mark.parametrize("more", [[], ["--real"]])
def test_lamol_learns_through_the_released_steps(study, model, tmp_path, more):
    flags = lamol.lamol_flags(["--tasks", "sst", "--sample", "--limit", "8", "--epochs", "2", *more])
    run = lamol.ModelRun(tmp_path / "steps", None, "lamol")
    with run.open(model):
        for task in ("sst", "woz"):
            lamol.learn(model.requires_grad_(True), run, flags, *lamol.prepare(model, run, [task], flags))
    assert stored_bytes(run.folder).items() <= stored_bytes(study("sst woz", *more)).items()
    example = data.Example("north", run.stored_cards["woz"]["question"], ("",))
    assert ask.find_tasks(ask.LoadedRun(model, run), [example]) == [("woz", None)]
    assert ask.any_task(run.cards)["question"] is None


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    archive = subprocess.run(["git", "archive", "67300be"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy does not have the released commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder := tmp_path_factory.mktemp("release"))
    return folder


def test_both_methods_and_recipes_give_the_first_releases_tensors_and_predictions(first_release, tiny_folder, tmp_path):
    def outcome(run):
        digests = {p.name: tensor_digest(weights_of(read_tensors(p)[0])) for p in run.rglob("*.safetensors")}
        return digests | {name: raw for name, raw in stored_bytes(run).items() if name.endswith(".jsonl")}

    words = ["--tasks", "sst", "srl", write_tickets(tmp_path / "tickets.csv"), "--sample", "--limit", 8, "--epochs", 2]
    words += ["--model", tiny_folder, "--device", "cpu"]
    ways = [["train"], ["lamol"], ["lamol", "--real"], ["lamol", "--method", "multitask"]]
    commands = [[*map(str, way + words), "--recipe", recipe] for way in ways for recipe in ("fast", "paper")]
    program = "import train, lamol\n" + "".join(
        f"{script}.main({[*flags, '--out', str(tmp_path / f'old{n}')]})\n"
        for n, (script, *flags) in enumerate(commands)
    )
    plain = os.environ | {"LIFELONG_PLAIN_CPU": "1"}  # as this process is
    subprocess.run([sys.executable, "-c", program], cwd=first_release, env=plain, check=True, capture_output=True)
    for n, (script, *flags) in enumerate(commands):
        {"train": train, "lamol": lamol}[script].main([*flags, "--out", str(tmp_path / f"new{n}")])
        assert outcome(tmp_path / f"new{n}") == outcome(tmp_path / f"old{n}")
        assert results(tmp_path / f"new{n}")["settings"] == results(tmp_path / f"old{n}")["settings"]


OWN_DECODER = """
import sys, torch
from gpt2 import Batch, Cache, load_gpt2, pack
model, lengths, each = load_gpt2(sys.argv[1], torch.device("cpu")), torch.tensor([3, 3]), torch.arange(2)
batch, cache = pack([[1, 2, 3], [4, 5, 6]], [1, 1], model.device), Cache(model.config, lengths, 3, 4)
seen = [cache.filled]
for step in range(3):
    x = model.wte(batch.tokens) + model.wpe(batch.positions)
    for block in model.h:
        x = block(x, batch, cache, 0.0)
    cache.filled += batch.grid.size(1)
    cache.store[0, 1, :, :, 0] = 0  # blank out a value
    seen += [*cache.store.shape, *cache.visible.shape]
    seen += [cache.store[..., : cache.filled, :].norm().item(), x.norm().item()]
    batch = Batch(torch.tensor([9, 8]), lengths + step, each[:, None], each, each)
print(seen)
"""


def test_a_program_that_runs_the_blocks_and_edits_the_cache_sees_the_same(first_release, tiny_folder):
    command = [sys.executable, "-c", OWN_DECODER, tiny_folder]
    old, new = (json.loads(subprocess.check_output(command, cwd=tree)) for tree in (first_release, ROOT))
    assert new == pytest.approx(old, rel=1e-4)
