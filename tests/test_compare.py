"""The command that compares methods: a loop over ordinary runs, and their report."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, on_call, results, stored_bytes, write_tickets

import api
from app.run import checkpoint
from examples import compare
from plumbing.files import read_json_lines

SAVED = ROOT / "tests/format1/05113bc/saved-comparison.json"  # by that release. Never change it
SMALL = ["--sample", "--tasks", "sst", "amazon", "--steps", 2, "--rows", 2]


@pytest.fixture
def table(tiny_folder, capsys, monkeypatch, tmp_path):
    """By its name up to the first bracket, each row of the table."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        compare.main([*map(str, words), "--model", str(tiny_folder)])
        out, run.said = capsys.readouterr()
        header, _, *rows = (line[2:-2].split(" | ") for line in out.splitlines() if line[:1] == "|")
        found, run.caption = {row[0]: dict(zip(header, row, strict=True)) for row in rows}, out.splitlines()[-2]
        short = {name.partition(" (")[0]: row for name, row in found.items()}
        return short if len(short) == len(found) else found

    return run


class Killed(BaseException):
    pass


def kill():
    raise Killed


def test_a_project_is_killed_and_repeated_and_every_folder_answers(table, monkeypatch):
    command = ["train", "shared", "replay", "means", *SMALL, "--seeds", 0, 1, "--orders", 2, "--out", "project"]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint, "EVERY_SECONDS", 0)
        on_call(patch, checkpoint.Checkpoint, "note", 8, kill)
        table(*command, "--save", "new/saved.json")
    found = table(*command, "--save", "new/saved.json")
    assert (
        "resuming after step 1" in table.said and "Run 16 of 16" in table.said and "warning: the rows" not in table.said
    )
    assert list(found) == command[:4] and table("new/saved.json") == found
    assert "2 steps, sample, 2 rows. Each has 4 runs (2 seeds, 2 orders)." in table.caption
    assert "The question gives the task away for sst, amazon" in table.caption
    assert [row["Method"] for row in found.values()] == command[:4]
    assert [" to " in row["Distance, no task named"] for row in found.values()] == [False, True, True, True]
    for folder in (folders := list(Path("project").iterdir())):
        assert results(folder)["tasks"][0] == ("sst" if "order0" in folder.name else "amazon")
        assert api.answer(api.load_run(folder, device="cpu"), ["Dull."], "sst")[0].prediction is not None
    table("shared", *SMALL, "--seed", 1, "--out", "unbroken")
    [unbroken] = Path("unbroken").iterdir()
    assert len(folders) == 16 and stored_bytes(unbroken) == stored_bytes(Path("project", unbroken.name))


def test_the_labs_new_method_appears_beside_the_others(stream_publisher, table):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/lab.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    Path("mine.py").write_text(source, encoding="utf-8")
    methods = [f"{name}:widths=(8,8),lr=0.01" for name in ("train", "shared", "mine.py")]
    ours, lower, mine = table(*methods, "--tasks", "yahoo", "agnews", "--steps", 60).values()
    assert len(source.splitlines()) <= 40 and lower["Bytes kept"] == f"{4 * 2208:,}"
    assert mine["Bytes kept"] == f"{3 * 4 * 2208:,}" and ours["Bytes kept"] == f"{2 * 4 * 2208:,}"
    assert ours["Router's bytes"] != lower["Router's bytes"] == "0" and "question" not in table.caption
    gap = float(lower["No task named"]) - float(ours["No task named"])
    assert 0 > gap == pytest.approx(float(lower["Distance, no task named"].split()[0]), abs=0.11)
    assert float(lower["Forgetting, no task named"]) > 0
    assert [path.name for path in Path().iterdir() if path.is_dir()] == ["fewshot"]


def test_draws_are_pooled_and_each_has_its_own_order_unless_one_is_given(stream_publisher, table):
    assert table("means", "--draws", 0, 1, 2, "--rows", 2) and "3 runs (3 draws, 3 orders)" in table.caption
    assert table("means", "--draws", 0, 1, "--tasks", "yahoo", "agnews") and "2 runs (2 draws)" in table.caption


def test_a_stream_of_labels_is_one_command_and_its_table_is_no_wider(table):
    def headings(*flags):
        return list(table("means", "frozen", "--tasks", "a=a.csv,b.csv", *flags)["frozen"])

    write_tickets(Path("a.csv")), write_tickets(Path("b.csv"), first=100)
    assert headings("--parts", 3, "--out", "out") == headings("--parts", 2)
    assert [results(run)["tasks"] for run in Path("out").iterdir()] == [["a-1", "a-2", "a-3"]] * 2


def test_whatever_trains_the_backbone_is_said_to_replace_it(table):
    table("shared", "ewc_whole", "lamol", *SMALL)
    assert "The bytes of ewc_whole, lamol replace the backbone" in table.caption


def test_a_label_that_two_tasks_have_counts_for_the_right_one(table):
    write_tickets(Path("a.csv")), write_tickets(Path("b.csv"), first=100)
    table("means", "--tasks", "a.csv", "b.csv", "--out", "out")
    routed = results(next(Path("out").iterdir()))["routed"]
    assert all(routed["scoring"][task]["right_task"] == 100 and routed["scores"][task]["em"] > 50 for task in "ab")


def test_the_papers_tasks_keep_their_questions_and_metrics_and_can_lie_elsewhere(table, data_dir):
    table("means", "--data-dir", data_dir, "--tasks", "srl", "woz", "--rows", 4, "--out", "out")
    [run] = Path("out").iterdir()
    assert [next(iter(each)) for each in results(run)["routed"]["scores"].values()] == ["nf1_first", "dialogue_average"]
    assert all(row["question"] for row in read_json_lines(run / "predictions/srl+route.jsonl"))


def test_results_of_other_steps_or_rows_are_not_merged_in_silence(table):
    table("shared", *SMALL, "--save", "saved.json")
    found = table("saved.json", "shared", *SMALL, "--steps", 3, "--rows", 3, "--seed", 1, "--out", "out")
    assert list(found) == ["shared (2 steps, 2 rows)", "shared (3 steps, 3 rows)"] and "no distance" in table.caption
    assert "not all scored on the same examples" in table.said


def test_times_from_another_machine_are_not_compared_in_silence(table):
    table("means", *SMALL, "--save", "saved.json")
    table("saved.json", "means", *SMALL, "--seed", 1)
    assert "times cannot" not in table.said
    [run] = json.loads(Path("saved.json").read_bytes())
    for machine in run["hardware"].values():
        machine["name"] = "an abacus"
    Path("elsewhere.json").write_text(json.dumps([run]), encoding="utf-8")
    table("elsewhere.json", "means", *SMALL, "--seed", 1)
    assert "times cannot all be compared" in table.said and "an abacus" in table.said


def test_an_edit_of_a_method_is_trained_anew_and_not_found_finished(table):
    shutil.copy(ROOT / "examples/shared.py", "mine.py")
    table("mine.py", *SMALL, "--out", "out")
    Path("mine.py").write_text(Path("mine.py").read_text(encoding="utf-8") + "EDITED = 1\n", encoding="utf-8")
    table("mine.py", *SMALL, "--out", "out")
    assert "skipped" not in table.said and len(list(Path("out").iterdir())) == 2


def test_a_comparison_that_a_release_saved_opens_with_all_its_figures(table, capsys):
    found = table(SAVED, "means", *SMALL, "--save", "both.json")
    assert list(found) == [*(row["method"] for row in json.loads(SAVED.read_bytes())), "means"]
    api.print_report(SAVED, scores="scores.csv")
    assert re.search(r"shared .* 0.0 \| 0.0 .* 29.0 \| 51.8 \| 11,822,592", capsys.readouterr().out)
    assert found["shared"]["Forgetting, no task named"] == "58.0"
    assert len(Path("scores.csv").read_bytes().splitlines()) == 1 + (10 + 4) * (len(found) - 1)
    assert "saved in saved-comparison.json" in found["shared"]["Method"] and list(table("both.json")) == list(found)


def test_a_picture_is_drawn_in_the_format_of_its_name(table):
    pytest.importorskip("matplotlib", reason="the optional matplotlib is not installed")
    table(SAVED, "means", *SMALL, "--plot", "plots/methods.pdf")
    assert Path("plots/methods.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing"], "no file nothing"),
        (["ewc:STRENGHT=1"], "neither a constant"),
        (["ewc:dropout=2"], "below 1"),
        (["ewc:untrained=0.5"], "does not read recipe.untrained"),
        (["prompts:LENGTH=2.5"], "a whole number"),
        (["--tasks", "sst", "sst"], "twice"),
        (["--tasks", "sst", "--orders", 2], "fewer --orders"),
        (["--draws", 1], "several draws"),
        (["--save", ROOT / "README.md"], "would replace"),
        (["--save", ROOT / "results/adapters.json"], "would replace"),
        (["--save", ROOT / "README.md/saved.json"], "README.md"),
        (["other.json"], "other.json, item 1"),
    ],
)
def test_a_comparison_that_cannot_be_meant_is_refused_before_any_training(table, refused, monkeypatch, words, message):
    monkeypatch.setattr(checkpoint.Checkpoint, "steps", None)
    Path("other.json").write_text('[{"rows": {"a": 1}, "scored on": {}}]', encoding="utf-8")
    assert message in refused(table, "shared", *words, "--sample")


def test_a_mended_file_is_learnt_anew_and_an_unchanged_one_is_not(table):
    write_tickets(path := Path("a.csv"))
    mended = table("means", "--tasks", path)
    path.write_bytes((right := path.read_bytes()).replace(b"$,refund", b"$,card", 25))
    assert table("means", "--tasks", path, "--out", "out") != mended
    path.write_bytes(right)
    assert table("means", "--tasks", path, "--out", "out")["means"]["Task named"] == mended["means"]["Task named"]
    assert "skipped" not in table.said
    table("means", "--tasks", path, "--out", "out")
    assert "skipped" in table.said and len(list(Path("out").iterdir())) == 2


def saved_methods(name):
    return [run["called"] for run in json.loads(Path(name).read_bytes())]


def test_a_saved_file_of_any_name_gains_each_run_once(table):
    table("means", *SMALL, "--save", "saved.txt")
    assert list(table("saved.txt", "means", "shared", *SMALL, "--save", "saved.txt")) == ["means", "shared"]
    assert list(table("lora", "means", *SMALL, "--save", "saved.txt")) == ["lora", "means"]
    assert saved_methods("saved.txt") == list(table("saved.txt")) == ["means", "shared", "lora"]


def test_runs_that_another_command_saves_meanwhile_stay(table, monkeypatch):
    table("lora", *SMALL, "--save", "other.json")
    on_call(monkeypatch, compare, "learn", 2, lambda: compare.main(["other.json", "--save", "saved.json"]))
    table("means", "shared", *SMALL, "--save", "saved.json")
    assert saved_methods("saved.json") == ["means", "lora", "shared"]
