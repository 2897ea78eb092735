"""The stream and its run folder, through the commands."""

import json
import re
import shutil
import weakref
from pathlib import Path

import pytest
from helpers import ROOT, rescore, results, stored_bytes, write_tickets, write_tiny_model

import adapter
import api
import evaluate
import train
from adapter import Adapter
from app.report.runs import finished_results
from app.run import results as results_file
from app.run.folder import locked
from app.summary import score_table
from app.tasks.builtin import CORPORA
from data import Example, tokenize
from gpt2 import load_gpt2
from plumbing.datasets import PUBLISHED
from plumbing.download import cache_home
from plumbing.files import read_json_lines
from plumbing.tensors import read_tensors, tensor_digest


def statuses(record):
    return {task: how["status"] for task, how in record["scoring"].items()}


def test_a_stream_records_scores_stages_and_evidence(teach, capsys):
    run = teach("sst srl woz")
    record, out = results(run), capsys.readouterr().out
    assert (record["format"], record["method"], record["tasks"]) == (3, "adapters", ["sst", "srl", "woz"])
    assert list(record["scores"]["srl"]) == ["nf1_first", "nf1", "em"]
    assert set(record["scores"]["woz"]) == {"joint_goal", "turn_goal", "request", "dialogue_average"}
    assert [statuses(stage) for stage in record["stages"]] == [
        {"sst": "measured"},
        {"sst": "carried over", "srl": "measured"},
        {"sst": "carried over", "srl": "carried over", "woz": "measured"},
    ]
    assert [list(stage["retained"]) for stage in record["stages"]] == [[], [], ["sst", "srl"]]  # once in a command
    assert record["stages"][2]["retained"]["sst"] == {"asked": 12, "same_answers": 12}
    assert out.count("carried over") == 2 and "model-labelled" in out and "90.88" not in out
    assert "evaluate.py" in out.splitlines()[-1]
    assert str(run.parent) not in json.dumps(record)
    fields = ["context", "question", "answers", "dialogue", "turn", "prediction", "marks"]
    assert list(read_json_lines(run / "predictions/woz.jsonl")[0]) == fields
    assert list(read_json_lines(run / "predictions/sst.jsonl")[0]) == [*fields[:3], *fields[-2:]]
    assert not list(run.glob("checkpoints/*"))


def test_only_a_full_run_stands_beside_the_paper(teach):
    record = results(run := teach("sst srl woz"))

    def table():
        (run / "results.json").write_text(json.dumps(record), encoding="utf-8")
        return score_table(finished_results(run), (), {})

    for task in record["tasks"]:
        record["settings"][task]["limit"] = None
        record["scoring"][task]["origin"] = record["trained_on"][task]["origin"] = "published"
    assert all(figure in table() for figure in ("90.88", "67.96", "88.54", "82.46"))
    record["scoring"]["sst"]["split"] = "dev"
    record["settings"]["srl"]["limit"] = 500
    assert "88.54" in table() and not any(figure in table() for figure in ("90.88", "67.96", "82.46"))


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_adapters_are_the_same_bytes_in_any_order(teach, recipe):
    first = stored_bytes(teach("sst srl woz", "--recipe", recipe, out="a"))
    assert stored_bytes(teach("woz sst srl", "--recipe", recipe, out="b")) == first
    assert stored_bytes(teach("srl", "--recipe", recipe, out="c")).items() <= first.items()


def test_seeds_and_tasks_each_give_other_weights(teach):
    runs = [teach("sst srl", "--seed", seed, out=f"seed{seed}") for seed in (0, 1)]
    adapters = [read_tensors(path)[0] for run in runs for path in run.glob("adapters/*")]
    assert len({tensor_digest(tensors) for tensors in adapters}) == 4


@pytest.mark.parametrize(("task", "trained_blocks"), [("srl", "01"), ("sst", "1")])
def test_adapters_leave_zero_in_the_trained_blocks_alone(teach, task, trained_blocks):
    tensors = read_tensors(teach(task) / f"adapters/{task}.safetensors")[0]
    moved = {name: bool(tensor.any()) for name, tensor in tensors.items() if name.endswith(("up.weight", "bias"))}
    assert moved == {name: name.split(".")[1] in trained_blocks for name in moved}


def test_one_more_task_trains_only_that_task(teach, capsys):
    run = teach("sst srl")
    written = [path.stat().st_mtime_ns for path in sorted(run.glob("adapters/*"))]
    capsys.readouterr()
    teach("sst srl woz")
    out, err = capsys.readouterr()
    assert out.count("already learnt, so skipped\n") == 2 and err.count(": training") == 1
    assert [path.stat().st_mtime_ns for path in sorted(run.glob("adapters/s*"))] == written
    assert stored_bytes(run) == stored_bytes(teach("sst srl woz", out="at-once"))


def test_a_finished_run_is_left_as_it_is(teach, capsys):
    run = teach("sst woz")
    before = stored_bytes(run), results(run)
    capsys.readouterr()
    teach("sst woz")
    assert (stored_bytes(run), results(run)) == before
    assert "measured" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--lr", "0.25"], "(now 0.25)"), (["--seed", "4"], "seed 0 (now 4)"), (["--limit", "20"], "limit 12 (now 20)")],
)
def test_other_settings_are_named_and_overwrite_nothing(teach, capsys, flags, named):
    run = teach("sst")
    before = stored_bytes(run), results(run)
    capsys.readouterr()
    teach("sst", *flags)
    out = capsys.readouterr().out
    assert out.count(named) == out.count("--redo sst") == 2  # when it is skipped, and under the table
    assert (stored_bytes(run), results(run)) == before


def test_other_data_is_named(teach, data_dir, capsys):
    teach("sst", "--limit", 999, "--epochs", 1, data=["--data-dir", data_dir])
    assert "not the published file" in capsys.readouterr().err
    for split in ("train", "test"):
        with (data_dir / f"sst/{split}_binary_sent.csv").open("a", encoding="utf-8") as file:
            file.write("1,One more.\n")
    run = teach("sst", "--limit", 999, "--epochs", 1, data=["--data-dir", data_dir])
    assert "trained with other data. To" in capsys.readouterr().out
    assert results(run)["scoring"]["sst"]["examples"] == 60


def test_redo_replaces_one_task_and_all_that_was_measured_with_it(teach):
    run = teach("sst woz")
    rescore(run, "--split", "dev", "--tasks", "sst")
    woz = (run / "adapters/woz.safetensors").read_bytes()
    teach("sst woz", "--lr", 0.01, "--redo", "sst")
    assert stored_bytes(teach("sst", "--lr", 0.01, out="fresh")).items() <= stored_bytes(run).items()
    assert (run / "adapters/woz.safetensors").read_bytes() == woz
    assert not (run / "predictions/sst+dev.jsonl").exists()
    assert [list(stage["scores"]) for stage in results(run)["stages"]] == [["woz"], ["woz", "sst"]]


def test_another_split_or_k_is_scored_without_training(teach, capsys):
    run = teach("sst", "--split", "dev", "--top-k", 5)
    assert (run / "predictions/sst+dev+top5.jsonl").exists() and not (run / "predictions/sst.jsonl").exists()
    capsys.readouterr()
    teach("sst")
    assert ": training" not in capsys.readouterr().err
    assert {"split": "test", "top_k": 1}.items() <= results(run)["scoring"]["sst"].items()
    assert stored_bytes(teach("sst", out="plain")).items() <= stored_bytes(run).items()


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_evaluate_measures_everything_afresh_and_finds_the_same(teach, recipe):
    run = teach("sst srl woz", "--recipe", recipe)
    before, scores = stored_bytes(run), results(run)["scores"]
    shutil.rmtree(run / "predictions")
    rescore(run)
    assert (stored_bytes(run), results(run)["scores"]) == (before, scores)
    assert set(statuses(results(run)).values()) == set(statuses(results(run)["stages"][-1]).values()) == {"measured"}


def test_evaluating_another_way_leaves_the_stored_scores(teach, capsys):
    run = teach("sst srl")
    before = results(run), stored_bytes(run)
    rescore(run, "--top-k", 20, "--tasks", "srl")
    assert "top-k 20" in capsys.readouterr().out
    after = stored_bytes(run)
    assert after.pop("predictions/srl+top20.jsonl") != after["predictions/srl.jsonl"]
    assert (results(run), after) == before


def test_changed_answers_are_noticed_and_the_task_is_scored_afresh(teach, capsys, monkeypatch):
    run = teach("sst")
    for module in ("app.answer", "evaluate"):
        monkeypatch.setattr(f"{module}.predict", lambda _model, _learnt, asked, *_: ["other"] * len(asked))
    teach("sst woz")
    assert "answers have changed" in capsys.readouterr().err
    stage = results(run)["stages"][-1]
    assert stage["retained"]["sst"]["same_answers"] < 12 and statuses(stage)["sst"] == "measured"


def test_a_backbone_that_thawed_is_noticed_and_stored(teach, monkeypatch, capsys):
    monkeypatch.setattr("app.run.backbone.load_gpt2", lambda *args: load_gpt2(*args).requires_grad_(True))
    run = teach("sst")
    assert "changed the backbone" in capsys.readouterr().err and not list(run.glob("adapters/*"))
    assert "wte.weight" in read_tensors(run / "model.safetensors")[0]


def test_an_earlier_adapter_that_changes_during_a_stage_is_noticed(teach, refused, monkeypatch):
    run, other, fit = teach("sst"), teach("sst", "--seed", 1, out="other"), train.fit

    def fit_and_swap(*args):
        shutil.copy(other / "adapters/sst.safetensors", run / "adapters")
        fit(*args)

    monkeypatch.setattr(train, "fit", fit_and_swap)
    assert "sst.safetensors was replaced" in refused(teach, "woz")


def test_copying_an_adapter_in_adds_a_task_and_deleting_one_removes_it(teach):
    run, other = teach("sst srl"), teach("woz", out="other")
    shutil.copy(other / "adapters/woz.safetensors", run / "adapters")
    (run / "adapters/sst.safetensors").unlink()
    rescore(run)
    assert results(run)["tasks"] == ["srl", "woz"] and '"sst"' not in json.dumps(results(run))
    assert stored_bytes(run) == stored_bytes(teach("srl woz", out="direct"))


def test_an_adapter_file_and_the_stock_model_are_enough(teach, tiny_folder, tmp_path):
    run = teach("woz")
    shutil.copytree(run / "adapters", tmp_path / "bare/adapters")
    rescore(tmp_path / "bare", "--model", shutil.copytree(tiny_folder, tmp_path / "elsewhere"))
    assert stored_bytes(tmp_path / "bare") == stored_bytes(run)


def test_a_task_whose_data_is_gone_is_retained_and_scored_again(teach, data_dir, capsys):
    run = teach("sst", data=["--data-dir", data_dir])
    score = results(run)["scores"]["sst"]
    shutil.rmtree(data_dir / "sst")
    teach("sst woz", data=["--data-dir", data_dir])
    assert "sst is retained" in capsys.readouterr().out
    rescore(run)
    assert results(run)["scores"]["sst"] == score
    assert statuses(results(run)) == {"sst": "measured", "woz": "measured"}


def test_the_environment_can_name_the_data(teach, data_dir, monkeypatch):
    monkeypatch.setenv("LIFELONG_DATA", str(data_dir))
    assert results(teach("sst", data=[]))["trained_on"]["sst"]["origin"] == "custom"


def test_similar_names_keep_their_own_files(teach, tmp_path):
    path, names = write_tickets(tmp_path / "tickets.csv"), ("a_v2", "a.en", "a")
    together = stored_bytes(run := teach(" ".join(f"{name}={path}" for name in names)))
    assert len({together[f"adapters/{name}.safetensors"] for name in names}) == 3
    assert all(stored_bytes(teach(f"{name}={path}", out=name)).items() <= together.items() for name in names)
    assert stored_bytes(teach("a", "--redo", "a")) == together and results(run)["tasks"] == list(names)


def test_an_unknown_task_or_run_is_an_error(teach, refused, tmp_path):
    assert "Its tasks are sst" in refused(rescore, teach("sst"), "--tasks", "woz")
    assert "holds no finished task" in refused(rescore, tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()


def test_another_backbone_is_refused_by_name(teach, refused, tmp_path):
    run, other_model = teach("sst"), write_tiny_model(tmp_path / "other-model", seed=1)
    foreign = teach("woz", "--model", other_model, out="foreign")
    names = results(run)["backbone"], results(foreign)["backbone"]
    assert "made with {}, not with {}".format(*names) in refused(teach, "srl", "--model", other_model)
    rescore(run)  # the refusal has not made the run forget its own model
    shutil.copy(foreign / "adapters/woz.safetensors", run / "adapters")
    assert "woz.safetensors was made with {1}, not with {0}".format(*names) in refused(rescore, run)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-5], lambda b: b[:-1] + b"\x55", lambda b: b.replace(b"true", b"null"), lambda b: b""],
    ids=["cut", "tensor", "metadata", "empty"],
)
def test_a_damaged_adapter_is_refused_until_it_is_redone(teach, refused, damage):
    path = teach("sst") / "adapters/sst.safetensors"
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    message = refused(teach, "sst")
    assert str(path) in message and "--redo sst" in message
    teach("sst", "--redo", "sst")
    assert path.read_bytes() == whole


def test_a_later_format_is_refused_and_results_json_is_never_read_back(teach, refused, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("app.run.envelope.FORMAT", 4)
        later = teach("sst", out="later")
    assert "has format 4" in refused(rescore, later)
    run = teach("sst")
    before = results(run)
    for text in ("{", json.dumps(before | {"scores": {"sst": {"em": 99}}, "times": {}})):
        (run / "results.json").write_text(text, encoding="utf-8")
        assert results(teach("sst")) == before


def test_two_commands_cannot_share_a_folder(teach, refused, tmp_path):
    with locked(tmp_path / "run"):
        assert "Another command is using" in refused(teach, "sst")


def test_the_folder_is_locked_before_run_json_is_read(teach, refused):
    run = teach("sst")
    (run / "run.json").write_text("{", encoding="utf-8")
    with locked(run):
        assert "Another command is using" in refused(teach, "woz")


def test_a_task_that_was_never_scored_and_has_no_data_is_an_error(teach, refused):
    run = teach("sst")
    shutil.copy(run / "adapters/sst.safetensors", run / "adapters/mine.safetensors")
    assert "mine could not be scored" in refused(rescore, run)
    assert results(teach("woz"))["tasks"] == ["sst", "mine", "woz"]  # but it does not stop the stream


def test_an_adapter_that_no_longer_fits_the_code_keeps_its_score_and_names_the_cure(teach, refused, edit, monkeypatch):
    before, original = results(run := teach("sst")), Adapter.__init__
    monkeypatch.setattr(Adapter, "__init__", lambda self, c, width, *rest: original(self, c, width + 1, *rest))
    edit()
    assert results(teach("woz"))["scores"]["sst"] == before["scores"]["sst"]
    assert "does not fit adapter.py. Train it with --redo sst" in refused(rescore, run, "--split", "dev")


def test_users_text_stays_text_in_predictions(teach, data_dir):
    text = 'caf\u00e9 "quoted" \u2028 half an emoji: \ud83d'
    turn = {"system_acts": [], "transcript": text, "belief_state": []}
    (data_dir / "woz/woz_test_en.json").write_text(json.dumps([{"dialogue_idx": 0, "dialogue": [turn]}]), "utf-8")
    run = teach("woz sst", data=["--data-dir", data_dir])
    assert [row["context"] for row in read_json_lines(run / "predictions/woz.jsonl")] == [text]


@pytest.mark.parametrize(("recipe", "question_first"), [("fast", True), ("paper", False)])
def test_a_task_is_asked_the_way_it_was_taught(teach, model, monkeypatch, recipe, question_first):
    taught, asked, fit, generate = [], [], train.fit, evaluate.generate
    monkeypatch.setattr(train, "fit", lambda m, examples, *rest: taught.extend(examples) or fit(m, examples, *rest))
    monkeypatch.setattr(evaluate, "generate", lambda m, rows, *rest: asked.extend(rows) or generate(m, rows, *rest))
    rescore(teach("sst", "--recipe", recipe))
    question = tokenize(model, "Is this review negative or positive?")
    place = slice(len(question)) if question_first else slice(-len(question) - 1, -1)
    assert taught and len(asked) >= 2 * 12
    assert all(prompt[place] == question for prompt in [*(example.prompt for example in taught), *asked])


def test_the_best_recipe_asks_twice_where_rows_have_questions_of_their_own(teach, model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("own.csv").write_text("text,question,answer\n" + "".join(f"t{n},q{n}?,a{n}\n" for n in range(30)), "utf-8")
    Path("fixed.csv").write_text("text,question,answer\n" + "".join(f"u{n},q?,a{n}\n" for n in range(30)), "utf-8")
    run = api.load_run(teach("srl own.csv fixed.csv", "--recipe", "best"))
    question, context = tokenize(model, "Who?"), tokenize(model, "I did.")
    for task, before in [("srl", question), ("own", question), ("fixed", [])]:
        prompt = run.learnt(task).form.encode(model, Example("I did.", "Who?", ())).prompt
        assert prompt == [*before, *context, *question, model.ans]


def test_scoring_20_tasks_takes_one_backbone_and_one_set_of_adapters_at_a_time(teach, data_dir, monkeypatch):
    run = teach("sst", "--limit", 2, data=("--data-dir", data_dir))
    for name in (f"task{number}" for number in range(19)):
        monkeypatch.setitem(CORPORA, name, CORPORA["sst"])
        monkeypatch.setitem(PUBLISHED, name, PUBLISHED["sst"])
        shutil.copytree(data_dir / "sst", data_dir / name)
        shutil.copyfile(run / "adapters/sst.safetensors", run / f"adapters/{name}.safetensors")
    backbones, in_memory, most, restore = set(), weakref.WeakSet(), [], adapter.restore

    def counting_restore(model, *rest):
        adapters = restore(model, *rest)
        backbones.add(model)
        in_memory.add(adapters)
        most.append(len(in_memory))
        return adapters

    monkeypatch.setattr("app.run.learnt.restore", counting_restore)
    rescore(run, "--data-dir", data_dir)
    assert len(results(run)["scores"]) == 20
    assert len(backbones) == 1 and max(most) <= 2  # one goes as the next comes


def test_a_stage_writes_the_results_as_often_at_the_end_of_a_stream_as_at_its_start(teach, tmp_path, monkeypatch):
    written, write = [], results_file.write_json
    monkeypatch.setattr(results_file, "write_json", lambda p, v: (written.append(len(v["tasks"])), write(p, v)))
    path = write_tickets(tmp_path / "tickets.csv")
    teach(" ".join(f"t{number}={path}" for number in range(4)), "--epochs", 1)
    assert written == [1, 2, 3, 4, 4]  # when a stage ends, and when the command does


@pytest.mark.parametrize("name", ["predictions/sst.jsonl", "curves/sst.csv", "checkpoints/mine.pt", "replay"])
def test_a_folder_that_is_no_run_keeps_the_users_files(teach, study, refused, tmp_path, name):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_bytes(b"mine")
    assert all("is no run" in refused(command, "sst") for command in (teach, study))
    assert [each for each in tmp_path.glob("run/**/*") if each.is_file()] == [path] and path.read_bytes() == b"mine"
    path.rename(tmp_path / "run/notes.txt")
    assert results(teach("sst"))["scores"]


def test_a_backbone_is_known_by_its_digest_and_its_name_is_only_shown(teach, tiny_folder, capsys, refused):
    for name in ("some/name", "other/name"):
        shutil.copytree(tiny_folder, cache_home() / "models" / name)
    write_tiny_model(cache_home() / "models/third/name", seed=1)
    models = ["some/name", "other/name", "third/name"]
    runs = [teach("sst", "--model", model, "--seed", seed, out=f"{seed}") for seed, model in enumerate(models)]
    capsys.readouterr()
    api.print_report(*runs, ROOT / "results/medium-sst.json", brief=True)
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.strip().splitlines()[-5:-2]]
    assert [(re.search(r"\(([\w/-]+)", name)[1], n[0]) for name, n in rows] == [
        ("some/name", "2"),
        ("third/name", "1"),
        ("gpt2-medium", "1"),
    ]
    assert results(teach("woz", "--model", "other/name", out="0"))["tasks"] == ["sst", "woz"]
    write_tiny_model(cache_home() / "models/some/name", seed=2)
    assert "the weights that now have that name" in refused(teach, "srl", "--model", "some/name", out="0")
