"""Any file with a lifelong() gets all that a run folder gives."""

import json
import re
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    APART,
    ROOT,
    SHARING,
    UNTRAINED,
    main_of,
    on_call,
    results,
    stored_bytes,
    task_of_size,
    write_tickets,
)

import api
import ask
import evaluate
import lamol
import train
from app.flags import train_flags
from app.method.method import load_method
from app.plan import choose_recipe
from app.run import checkpoint
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors

SOURCE = (ROOT / "examples/shared.py").read_text(encoding="utf-8")
MINE = re.search(r"```python\n(.*?)```", (ROOT / "docs/lab.md").read_text(encoding="utf-8"), re.DOTALL)[1]
OWN = SOURCE.replace("adapters = adapters or Adapters(", "adapters = Adapters(")
YIELD = "        yield Learnt(task.name, form, adapters.requires_grad_(False))\n"
REMEMBER = f"        learnt = {YIELD.split('yield ')[1]}        yield learnt\n        earlier = [*earlier, learnt]\n"


@pytest.fixture(autouse=True)
def in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_tickets(tmp_path / "tickets.csv")


@pytest.fixture
def by(tiny_folder):
    """Learn some tasks by a method, in three steps each."""

    def run(method, tasks, *flags, out="run", lr=0.02):
        words = ["--tasks", *tasks.split(), "--method", method, "--out", out, "--model", tiny_folder, "--device", "cpu"]
        words += ["--sample", "--limit", 4, "--steps", 3, *(["--lr", lr] if lr and method not in UNTRAINED else [])]
        main_of(train)([*map(str, words), *map(str, flags)])
        return Path(out)

    return run


def written(source, name="mine.py"):
    Path(name).write_text(source, encoding="utf-8")
    return name


class Killed(BaseException):
    pass


def kill():
    raise Killed


def killed_at(monkeypatch, step, command):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint, "EVERY_SECONDS", 0)
        on_call(patch, checkpoint.Checkpoint, "note", step, kill)
        command()


def all_scores(run):
    return [[stage["scores"] for stage in history["stages"]] for history in (results(run), results(run)["routed"])]


def assert_it_answers_as_it_was_scored(run, method=None):
    loaded = api.load_run(run, device="cpu", method=method)
    for task in loaded.tasks:
        for mark, named in {"": task, "+route": None}.items():
            rows = read_json_lines(run / f"predictions/{task}{mark}.jsonl")
            assert [reply.prediction for reply in api.answer(loaded, rows, named)] == [r["prediction"] for r in rows]


def assert_it_resumes(by, monkeypatch, method, tasks="tickets.csv woz sst"):
    """The same bytes in one command, and in several of which one is killed. Returns the run."""
    one = by(method, tasks, out="one")
    by(method, tasks.split()[0])
    if method not in UNTRAINED:
        killed_at(monkeypatch, 5, lambda: by(method, tasks))
    run = by(method, tasks)
    assert stored_bytes(run) == stored_bytes(one) and all_scores(run) == all_scores(one)
    assert_it_answers_as_it_was_scored(run, method)
    return run


@pytest.mark.parametrize("method", SHARING + APART)
def test_every_example_resumes_to_the_same_bytes_and_is_asked_and_scored(by, monkeypatch, capsys, method):
    before = results(run := assert_it_resumes(by, monkeypatch, method)), stored_bytes(run)
    assert ("sst: resuming after step 1" in capsys.readouterr().err) == (method not in UNTRAINED)
    assert (run / "model.safetensors").exists() == (method in SHARING) != bool(list(run.glob("adapters/*")))
    statuses = {stage["scoring"]["tickets"]["status"] for stage in results(run)["stages"][1:]}
    assert statuses == {"measured" if method in SHARING else "carried over"}
    assert {size["steps"] for size in results(run)["size"].values()} == {0 if method in UNTRAINED else 3}
    tensors = [t for path in run.rglob("*.safetensors") for t in read_tensors(path)[0].values()]
    assert sum(size["kept_bytes"] for size in results(run)["size"].values()) == sum(t.nbytes for t in tensors)
    routers = [t for path in run.rglob("*.safetensors") for n, t in read_tensors(path)[0].items() if "route." in n]
    assert sum(size["router_bytes"] for size in results(run)["size"].values()) == sum(t.nbytes for t in routers)
    main_of(evaluate)([str(run), "--device", "cpu"])
    assert (results(run)["scores"], stored_bytes(run)) == (before[0]["scores"], before[1])
    assert results(run)["method"] == method


def test_the_two_scripts_are_methods_too_and_give_their_own_bytes(teach, study, by):
    plain, named = teach("sst woz", out="plain"), teach("sst woz", "--method", "train", out="named")
    for path in plain.glob("*/*.safetensors"):  # their records differ in the vote
        torch.testing.assert_close(
            *(read_tensors(run / "adapters" / path.name)[0] for run in (plain, named)), atol=0, rtol=0
        )
    assert results(plain)["scores"] == results(named)["scores"]
    assert [list(stage) for stage in all_scores(named)[1]] == [["sst"], ["sst", "woz"]]
    words = ["--tasks", "sst", "woz", "--sample", "--limit", "4", "--steps", "3", "--lr", "0.02", "--device", "cpu"]
    main_of(lamol)([*words, "--out", "script", "--model", api.load_run(plain).backbone])
    assert stored_bytes(Path("script")).items() < stored_bytes(by("lamol", "sst woz", out="flag")).items()


@pytest.mark.parametrize("method", ["train", "lamol:real=True,gamma=2", "replay"])
@pytest.mark.parametrize("steps", [1, 7])
def test_so_many_steps_are_just_so_many(by, method, steps):
    run = by(method, "sst woz", "--steps", steps, "--limit", 20)
    assert [len(path.read_bytes().splitlines()) for path in run.glob("curves/*")] == [1 + steps] * 2


def test_learn_takes_a_method_and_leaves_the_random_numbers_alone(tiny_folder):
    state = torch.get_rng_state()
    flags = {"model": tiny_folder, "device": "cpu", "sample": True, "limit": 2, "steps": 1}
    assert list(api.learn("run", "sst", method="replay:BUFFER=1", **flags)) == ["sst"]
    assert torch.get_rng_state().equal(state) and len(api.load_run("run").learnt("sst").examples) == 1


def test_a_method_that_ignores_earlier_runs_unbroken_and_is_resumed_only_once_it_is_mended(by, refused, monkeypatch):
    written(MINE.replace("earlier[-1].adapters if earlier else None", "None"))
    whole = by("mine.py", "sst woz", out="whole")
    before = stored_bytes(by("mine.py", "sst"))
    killed_at(monkeypatch, 5, lambda: by("mine.py", "sst woz", out="killed"))
    for out in ("run", "killed"):
        assert "`adapters = earlier[-1].adapters if" in refused(by, "mine.py", "sst woz", out=out)
    assert stored_bytes(Path("run")) == before
    found, expected = (read_tensors(run / "model.safetensors")[0] for run in (by(written(MINE), "sst woz"), whole))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_method_that_keeps_its_buffer_to_itself_is_not_resumed_and_an_unseeded_one_is(by, refused):
    fit = "fit(model, examples, recipe"
    source = SOURCE.replace("    for task, recipe", "    kept = []\n    for task, recipe")
    by(written(source.replace(fit, "kept += examples; fit(model, kept, recipe")), "sst")
    assert "cannot be resumed" in refused(by, "mine.py", "sst woz")
    unseeded = SOURCE.replace(fit, "fit(model, examples, replace(recipe, lr=random.random() / 99)")
    by(written(f"import random\nfrom dataclasses import replace\n{unseeded}"), "sst", out="unseeded", lr=None)
    assert results(by("mine.py", "sst woz", out="unseeded", lr=None))["tasks"] == ["sst", "woz"]


SHRINK = "        for old in earlier[:-1]:\n            old.adapters.after_mlp[0].up.weight.data.mul_(-9)\n"
CHANGES = {
    "an old task, but only from the third on": OWN.replace(YIELD, SHRINK + REMEMBER),
    "a part that all have": OWN.replace(YIELD, REMEMBER).replace(
        "        journal.begin",
        "        adapters.after_mlp = (earlier[-1].adapters if earlier else adapters).after_mlp\n        journal.begin",
    ),
    "the backbone, by hand": OWN.replace(YIELD, "        model.ln_f.weight.data.mul_(-1)\n" + YIELD),
}


@pytest.mark.parametrize("what", CHANGES)
def test_whatever_a_method_changes_the_earlier_tasks_are_scored_with_the_latest_weights(by, monkeypatch, what):
    first = read_json_lines(by(written(CHANGES[what]), "srl", out="first") / "predictions/srl.jsonl")
    run = assert_it_resumes(by, monkeypatch, "mine.py", "srl woz sst tickets.csv")
    assert results(run)["scoring"]["srl"]["status"] == "measured" and not list(run.glob("adapters/*"))
    assert read_json_lines(run / "predictions/srl.jsonl") != first


def test_a_method_that_never_freezes_or_seeds_and_fits_twice_resumes_too(by, monkeypatch):
    fit = "            fit(model, examples, recipe, seed, journal)\n"
    source = SOURCE.replace(".requires_grad_(True)", "").replace(".requires_grad_(False)", "").replace(fit, fit * 2)
    run = assert_it_resumes(by, monkeypatch, written(source.replace("    torch.manual_seed(seed)\n", "")))
    assert results(run)["size"]["woz"]["steps"] == 6


def test_a_method_that_counts_on_real_data_or_takes_no_earlier_runs(by):
    source = re.sub(r" +earlier: Seq.*\n|earlier.-1.*else ", "", OWN)
    written(source.replace("        form =", "        {'sst': 1, 'woz': 2}[task.name]\n        form ="))
    run = by("mine.py", "sst")
    assert results(by("mine.py", "woz"))["tasks"] == ["sst", "woz"] and len(list(run.glob("adapters/*"))) == 2


@pytest.mark.parametrize("what", [*CHANGES, "shared"])
def test_a_lifelong_that_is_pasted_into_train_py_is_stored_as_in_a_file_of_its_own(teach, monkeypatch, what):
    method = written(CHANGES[what]) if what in CHANGES else what
    source = Path(method) if what in CHANGES else ROOT / "examples/shared.py"
    written(
        source.read_text(encoding="utf-8").replace("        form =", "        torch.manual_seed(0)\n        form =")
    )
    of_file = teach("srl woz sst", "--method", "mine.py", out="file")
    monkeypatch.setattr(train, "lifelong", load_method("mine.py").module.lifelong)
    teach("srl woz")
    run = teach("srl woz sst")
    assert not list(run.glob("adapters/*")) and list(results(run)["scores"]) == ["srl", "woz", "sst"]
    assert results(run)["scores"] == results(of_file)["scores"]
    assert api.load_run(run, device="cpu").run.has_router == (what != "shared")
    for task in ("srl", "woz", "sst"):
        assert len({(each / f"predictions/{task}.jsonl").read_bytes() for each in (run, of_file)}) == 1


def test_a_pasted_one_that_would_resume_otherwise_is_refused(teach, refused, monkeypatch):
    forgetful = written(MINE.replace("earlier[-1].adapters if earlier else None", "None"))
    monkeypatch.setattr(train, "lifelong", load_method(forgetful).module.lifelong)
    teach("sst woz")
    assert "cannot be resumed" in refused(teach, "srl")


def test_a_folder_runs_no_file_outside_examples_unless_the_user_names_it(by, refused, capsys):
    trap = "open('sprung', 'w').close()\n" + (ROOT / "examples/lora.py").read_text(encoding="utf-8")
    run = by(written(trap, "lora.py") + ":ALPHA=99", "sst")
    assert "--method" in capsys.readouterr().out.splitlines()[-1]
    Path("sprung").unlink()
    words = [str(run), "--device", "cpu"]
    for script, more in {ask: ["--context", "Dull."], evaluate: []}.items():
        assert "path with --method" in refused(main_of(script), [*words, *more]) and not Path("sprung").exists()
        assert "has no blank()" in refused(main_of(script), [*words, *more, "--method", "der"])
    assert_it_answers_as_it_was_scored(run, shutil.move("lora.py", "moved.py"))
    main_of(evaluate)([*words, "--method", "moved.py"])
    assert "moved.py" not in json.dumps(results(run)) and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../trap", "/trap", "train"])
def test_a_forged_name_leads_nowhere(by, name):
    path = by("lora", "sst") / "adapters/sst.safetensors"
    raw = path.read_bytes()
    size = int.from_bytes(raw[:8], "little")
    header = raw[8 : 8 + size].replace(b'\\"lora\\"', f'\\"{name}\\"'.encode())
    path.write_bytes(len(header).to_bytes(8, "little") + header + raw[8 + size :])
    with pytest.raises(api.UserError, match="never trusted"):
        api.load_run("run", device="cpu")


@pytest.mark.parametrize("example", ["shared", "ewc_whole"])
def test_plain_adapters_and_a_whole_model_need_no_file(by, example):
    run = by(shutil.copy(ROOT / f"examples/{example}.py", "mine.py"), "sst woz")
    Path("mine.py").unlink()
    assert_it_answers_as_it_was_scored(run)


def test_an_edit_of_a_methods_file_is_judged_by_its_answers(by, capsys):
    source = (ROOT / "examples/lora.py").read_text(encoding="utf-8")
    by(written(source), "srl")
    by(written(source + "NOTE = 1\n"), "srl")
    assert "the code has changed since it was trained" in capsys.readouterr().out
    by(written(source.replace("ALPHA = 32", "ALPHA = 1")), "woz")
    assert "srl: today's code gives" in capsys.readouterr().out


def test_a_folder_has_one_method_with_one_set_of_settings(by, teach, refused):
    by("ewc:STRENGTH=2", "sst")
    assert "as ewc:STRENGTH=2," in refused(by, "ewc", "woz")
    assert "a run of the method ewc" in refused(by, "shared", "woz") and "method ewc" in refused(teach, "woz")
    assert "share their weights" in refused(by, "ewc:STRENGTH=2", "woz", "--start-from", "sst")
    shutil.copy(by("lora", "woz", out="lora") / "adapters/woz.safetensors", teach("sst", out="plain") / "adapters")
    assert "woz.safetensors is from a run of the method lora" in refused(teach, "sst", out="plain")


def test_a_method_with_modules_of_its_own_can_redo_and_start_from_a_task(by):
    before = stored_bytes(by("lora", "sst woz"))
    assert stored_bytes(by("lora", "sst", "--redo", "sst")) == before
    assert stored_bytes(by("lora", "woz", "--redo", "woz", "--start-from", "sst")) != before


def test_a_files_own_fast_changes_only_what_it_sets_and_may_have_fields_of_its_own(by, monkeypatch):
    own = """
from dataclasses import dataclass
from train import FAST as USUAL
WIDTH = 2
@dataclass(frozen=True)
class Mine(AdapterRecipe):
    shape: tuple[int, int] = (1, 2)
FAST = Mine(**vars(USUAL) | {"widths": (WIDTH, WIDTH), "epochs": 99})
def blank(model, recipes):
    assert recipes[0].shape == (3, 4)
    return Adapters(model, recipes[0].widths, True)
"""
    method, task = written(SOURCE + own) + ":WIDTH=5,shape=(3,4)", task_of_size("long", 64, "x" * 999)
    recipe = choose_recipe(train_flags(["--tasks", "sst", "--method", method]).training, task, 64)
    assert vars(recipe) == vars(replace(train.fast_recipe(task), widths=(5, 5))) | {"shape": (3, 4)}
    assert recipe.lr < train.FAST.lr
    assert_it_resumes(by, monkeypatch, method)


def test_two_methods_never_share_their_constants():
    written("from examples.ewc import lifelong\n")
    methods = [load_method(word) for word in ("mine.py:STRENGTH=7", "mine.py", "ewc:STRENGTH=8", "ewc")]
    assert [method.home["STRENGTH"] for method in methods[::2]] == [7, 8]
    assert methods[1].home["STRENGTH"] == methods[3].home["STRENGTH"] < 7


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("x = 1\n", "", "has no lifelong()"),
        ("\ndef lifelong(:\n", "", "mine.py, line 2"),
        ("import no_such_library\n", "", "no_such_library"),
        (SOURCE, ":lr=much", "cannot be read"),
        (SOURCE, ":lr='much'", "such as lr=0.001"),
        (SOURCE, ":widths=3", "such as widths=(256,384)"),
        (SOURCE, ":steps=0", "cannot be meant"),
        (SOURCE + "KEEP = 1\n", ":KEEP='x'", "such as KEEP=1"),
        (SOURCE + "FAST = True\n", "", "is no recipe"),
        (SOURCE.replace("Learnt(task.name,", "Learnt('x',"), "", "Learnt(task.name"),
        (SOURCE.replace(YIELD, YIELD[4:]), "", "once for each"),
        (SOURCE.replace("recipe.widths", "(1, 1)"), "", "a blank(model, recipes)"),
        (SOURCE.replace(YIELD, "        model.wpe.register_forward_hook(lambda *_: None)\n" + YIELD), "", "hooks"),
        (SOURCE + "def predict(model, tasks, examples):\n    return [1]\n", "", "one text for each"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_faulty_method_gets_a_message_that_names_the_cure(by, refused, source, settings, message):
    assert message in refused(by, written(source) + settings, "sst")


def test_ctrl_c_in_a_method_is_resumed(by, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        on_call(patch, checkpoint.Checkpoint, "note", 5, lambda: signal.raise_signal(signal.SIGINT))
        by("replay", "sst woz")
    assert stored_bytes(by("replay", "sst woz")) == stored_bytes(by("replay", "sst woz", out="one"))
    assert "woz: resuming after step 2" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "lamol"])
def test_a_folder_of_a_script_has_one_set_of_settings_too(by, refused, name):
    by(f"{name}:clip=2", "sst")
    assert all(f"as {name}:clip=2," in refused(by, word, "woz") for word in (name, f"{name}:clip=3"))
    assert results(by(f"{name}:clip=2", "woz"))["tasks"] == ["sst", "woz"]


def with_helpers(folder, line, **helpers):
    """A method that takes its rate from a helper."""
    for name, text in (helpers | {"mine": SOURCE.replace("        form =", f"        {line}\n        form =")}).items():
        (path := Path(folder, *name.split("_S_")).with_suffix(".py")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return f"{folder}/mine.py"


@pytest.mark.parametrize(
    ("line", "helpers"),
    [
        ("from knob import NAME", {"knob": "NAME = {!r}"}),
        ("from lib.knob import NAME", {"lib_S_knob": "NAME = {!r}"}),
        ("import lib.deep.knob; NAME = lib.deep.knob.NAME", {"lib_S_deep_S_knob": "NAME = {!r}"}),
        (
            "from lib import knob; NAME = knob.NAME",
            {"lib_S_knob": "from .more import NAME", "lib_S_more": "NAME = {!r}"},
        ),
        ("from lib import NAME", {"lib_S___init__": "from .more import *", "lib_S_more": "NAME = {!r}"}),
    ],
)
def test_each_method_runs_its_own_helpers_and_its_digest_has_them(by, capsys, line, helpers):
    def method(folder, name):
        texts = {key: text.format(name) for key, text in helpers.items()}
        return with_helpers(folder, f"{line}; print('by', NAME)", **texts)

    digests = []
    for folder, name in [("a", "one"), ("b", "two"), ("a", "three"), ("c", "one")]:
        by(word := method(folder, name), "sst", out=f"run-{folder}-{name}")
        assert set(re.findall(r"^by (\w+)", capsys.readouterr().out, re.MULTILINE)) == {name}
        digests.append(api.method_digest(word))
    assert len(set(digests)) == 3 and digests[0] == digests[3] and not {"lib", "knob"} & set(sys.modules)


def test_another_import_line_makes_another_method_and_a_folder_hides_no_library():
    helpers = {"fast": "X = 1", "slow": "X = 1", "torch_S_notes": "", "data": "raise SystemExit"}
    digests = {api.method_digest(with_helpers("a", f"from {name} import X", **helpers)) for name in ("fast", "slow")}
    assert len(digests) == 2


def test_only_a_python_file_is_run(by, refused):
    assert "ends in .py" in refused(by, written('[{"format": 3, "called": null}]', "saved.txt"), "sst")
