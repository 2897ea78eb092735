"""What the last release's user docs show keeps working, and the commands give that release's numbers."""

import inspect
import io
import re
import shutil
import subprocess
import tarfile
from dataclasses import fields

import pytest
from forked import Python, output_of
from helpers import ROOT, main_of, results, stored_bytes, write_tickets

import adapter
import api
import ask
import data
import evaluate
import gpt2
import lamol
import report
import train
from app.run.learnt import weights_of
from plumbing.tensors import read_tensors, tensor_digest

RELEASE = "d28dbc40d65b1eaa707ed2f1574bdc5069c7e3ce"
WITH_LORA_AS_ADAPTER = "05113bc5a3d3648452a633c59dec2f1bcf602bb0"
CALLS = {  # each may gain optional parameters at its end
    api.learn: "folder, *tasks, **flags",
    api.load_task: "name_or_file, split='train', sample=False",
    api.load_run: "folder, model=None, device=None",
    api.answer: "run, inputs, task=None, top_k=1, seed=None, confidence=False",
    gpt2.load_gpt2: "name_or_folder, device",
    gpt2.GPT2.logits: "self, tokens",
    data.Example: "context, question, answers",
    data.Task: "name, examples, labels=()",
    evaluate.predict: "model, learnt, examples, top_k=1, seed=0",
    data.form_of: "model, task, question_first=False",
    data.encode_all: "model, form, examples",
    train.backward: "model, examples, dropout=0.0",
    train.lifelong: "model, tasks, seed=0, earlier=()",
    train.fit: "model, examples, recipe, seed",
    lamol.lifelong: "model, tasks, seed=0",
    adapter.Adapters: "model, widths, normalize, up_std=0.0",
    adapter.Adapters.freeze_lowest: "self, share",
    adapter.plugged_in: "model, adapters",
    adapter.restore: "model, tensors, widths, normalize",
}
SHARED = "--top-k K, --model NAME_OR_FOLDER, --device D"
STREAM = (
    "--tasks TASK [TASK ...], --out RUN, --data-dir DIR, --sample, --recipe {fast,paper}, --epochs E, --lr X, "
    "--batch-size B, --limit N, --seed S, --split {dev,test}, --redo TASK [TASK ...], --columns ROLES, "
    "--labels {closed,open}, --metric {em,macro_f1,token_f1,nf1}, --parts N, --answer-tokens N"
)
FLAGS = {
    train: f"{STREAM}, {SHARED}, --widths A F, --start-from TASK".replace("paper", "paper,best,small"),
    lamol: f"{STREAM}, {SHARED}, --method {{lamol,finetune,multitask}}, --gamma G, --lambda L, --real",
    evaluate: f"{SHARED}, --tasks TASK [TASK ...], --split {{dev,test}}, --route, --context-only, --data-dir DIR",
    ask: f"{SHARED}, --task TASK, --context TEXT, --file INPUTS, --question TEXT, --columns ROLES, --out FILE, "
    "--confidence, --seed S",
    report: "--format {markdown,csv,latex}, --plots DIR",
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__qualname__)
def test_a_documented_call_takes_the_same_arguments(function):
    now = [str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values()]
    before = CALLS[function].split(", ")
    assert now[: len(before)] == before and all("=" in added for added in now[len(before) :])


def test_a_reply_unpacks_into_three_and_the_recipes_keep_their_settings():
    prediction, task, distance = reply = api.Reply("a", "b", 1.0)
    assert (reply.prediction, reply.task, reply.distance, reply.confidence) == (prediction, task, distance, None)
    assert reply.reason and issubclass(api.UserError, Exception)
    assert [(recipe.epochs, recipe.batch_size) for recipe in (train.FAST, lamol.FAST)] == [(3, 12)] * 2
    assert {"lr", "gamma", "lm_weight"} <= {field.name for field in fields(lamol.FAST)}


@pytest.mark.parametrize("command", FLAGS, ids=lambda command: command.__name__)
def test_every_flag_is_there_with_its_values(command, capsys):
    with pytest.raises(SystemExit):
        main_of(command)(["--help"])
    listed = re.findall(r"^  (--.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    assert set(FLAGS[command].split(", ")) <= set(listed)


def checked_out(commit, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy does not have the released commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder := tmp_path_factory.mktemp("release"))
    return folder


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return checked_out(RELEASE, tmp_path_factory)


def test_both_methods_and_recipes_give_the_releases_weights_and_predictions(release, tiny_folder, tmp_path):
    def outcome(run):
        digests = {p.name: tensor_digest(weights_of(read_tensors(p)[0])) for p in run.rglob("*.safetensors")}
        texts = {name: raw for name, raw in stored_bytes(run).items() if name.endswith(".jsonl")}
        stored = results(run)
        for stage in stored["stages"][:-1]:  # the release asked the earlier tasks again at those too
            del stage["retained"]
        stored.get("routed", {}).pop("marks", None)  # which it did not keep
        curves = {path.name: path.read_bytes() for path in run.glob("curves/*")}
        kept = ("tasks", "scores", "stages", "scoring", "settings", "trained_on", "replay", "hardware", "routed")
        return digests | texts | curves | {key: stored.get(key) for key in kept}

    tickets, flags = write_tickets(tmp_path / "tickets.csv"), ["--sample", "--limit", 8, "--epochs", 2]
    words = ["--tasks", "sst", "srl", tickets, *flags]
    ways = [["train"], ["lamol"], ["lamol", "--real"], ["lamol", "--method", "multitask"]]
    commands = [[*way, *words, "--recipe", recipe] for way in ways for recipe in ("fast", "paper")]
    commands += [["train", *words, "--start-from", "sst"], ["train", "--tasks", tickets, "--labels", "open", *flags]]
    both = f"tickets={tickets},{write_tickets(tmp_path / 'test.csv', first=100)}"
    commands += [[script, "--tasks", both, "--parts", 2, "--epochs", 1] for script in ("train", "lamol")]
    commands += [["train", "--tasks", "woz", "--sample", "--limit", 8]]  # small data
    commands = [[*map(str, command), "--model", str(tiny_folder), "--device", "cpu"] for command in commands]
    program = "import lamol, train\n" + "".join(
        f"{script}.main({[*flags, '--out', str(tmp_path / f'old{n}')]})\n"
        for n, (script, *flags) in enumerate(commands)
    )
    output_of("-c", program, cwd=release)
    for n, (script, *flags) in enumerate(commands):
        main_of({"train": train, "lamol": lamol}[script])([*flags, "--out", str(tmp_path / f"new{n}")])
        assert outcome(tmp_path / f"new{n}") == outcome(tmp_path / f"old{n}")


def test_the_releases_guide_script_learns_the_same_within_rounding(release, tiny_folder):
    script = re.search(r"```python\n(.*?)```", (release / "docs/method.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    program = script.replace('"gpt2"', repr(str(tiny_folder)))
    program += "from adapter import plugged_in\nwith plugged_in(model, learnt[1].adapters):\n"
    program += "    print(*model.logits([5, 6, 7]).flatten().tolist())"
    old, new = (output_of("-c", program, cwd=tree).split("\n") for tree in (release, ROOT))
    assert new[:2] == old[:2]
    assert list(map(float, new[2].split())) == pytest.approx(list(map(float, old[2].split())), abs=1e-3)


def test_a_released_lora_still_takes_the_place_of_adapter_py(quick, tmp_path, tmp_path_factory):
    release = checked_out(WITH_LORA_AS_ADAPTER, tmp_path_factory)
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "tests", "runs", "docs"))
    shutil.copyfile(release / "examples/lora.py", copy / "adapter.py")
    command = ["train.py", "--tasks", "sst", "woz", "--sample", "--out", "run", *quick]
    assert "sst is retained" in output_of(*command, cwd=copy)
    tensors = read_tensors(copy / "run/adapters/sst.safetensors")[0]
    assert tensors["c_attn.1.up.weight"].any() and not tensors["c_attn.0.up.weight"].any()


def test_the_release_says_what_to_do_about_a_run_of_today(release, teach):
    status, _, errors = Python("ask.py", teach("sst"), "--context", "Dull.", "--device", "cpu", cwd=release).finish()
    assert status == 2 and "has format 3" in errors and "Update the code" in errors
