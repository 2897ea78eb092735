"""The measures of forgetting, and the tables and plots that are made from runs."""

import csv
import json
import re
import shutil
import sys

import pytest
from helpers import ROOT, results, write_tickets

from app.report.compare import backward_transfer, forgetting
from app.report.markup import FORMATS
from app.report.runs import finished_results
from app.report.tables import growth, score_table
from app.report_command import main as report_main


@pytest.fixture
def tables(capsys):
    """Run report.py, and return each table's rows by its number, or else its title, each row by its header."""

    def run(*words):
        capsys.readouterr()
        report_main([str(word) for word in words])
        found = {}
        for section in capsys.readouterr().out.split("### ")[1:]:
            number = int(section[6]) if section.startswith("Table ") else section.splitlines()[0]
            header, _, *rows = (line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("|"))
            found[number] = [dict(zip(header, row, strict=True)) for row in rows]
        return found

    return run


def edited(run, path, change):
    record = results(run)
    change(record)
    path.write_text(json.dumps(record), encoding="utf-8")
    return path


def test_the_measures_on_a_matrix_worked_by_hand():
    matrix = [{"a": 80}, {"a": 90, "b": 70}, {"a": 60, "b": 74, "c": 50}]
    assert forgetting(matrix) == ((90 - 60) + (70 - 74)) / 2
    assert backward_transfer(matrix) == ((60 - 80) + (74 - 70)) / 2
    assert forgetting(matrix[:1]) is backward_transfer(matrix[:1]) is None


def test_fine_tuning_shows_forgetting_and_adapters_show_none(teach, study, two_tasks, tables):
    flags = ("--epochs", 120, "--batch-size", 24, "--lr", 0.01)
    runs = [study("sst woz", "--method", m, *flags, data=two_tasks, out=m) for m in ("finetune", "multitask")]
    rows = tables(*runs, teach("sst woz") / "results.json")[3]
    assert [(row["Forgetting"], row["Backward transfer"], row["Mean"]) for row in rows[:2]] == [
        ("100.00", "-100.00", "50.00"),
        ("", "", "100.00"),
    ]
    assert (rows[2]["Forgetting"], rows[2]["Backward transfer"]) == ("0.00", "0.00")
    assert [(row["sst"], row["Mean"]) for row in rows[3:]] == [("90.88", ""), ("90.94", "")] and "srl" not in rows[3]


def test_stages_that_were_scored_in_different_ways_give_no_measure(teach, tables):
    teach("sst woz", "--split", "dev")
    assert tables(teach("sst woz"))[3][0]["Forgetting"] == ""


def test_seeds_are_pooled_and_other_settings_are_not(teach, tables, tmp_path):
    def with_seed(seed, score):
        def change(record):
            record["settings"]["sst"]["seed"] = seed
            record["scores"]["sst"]["em"] = record["stages"][0]["scores"]["sst"]["em"] = score

        return edited(run, tmp_path / f"{seed}.json", change)

    run = teach("sst")
    others = teach("sst", "--lr", 0.25, out="lr"), teach("sst", "--limit", 5, out="small")
    pooled, other_rate, small = tables(with_seed(1, 80), with_seed(2, 90), *others)[3][:3]
    assert (pooled["Runs"], pooled["sst"], pooled["Mean"]) == ("2", "85.00 ± 7.07", "85.00 ± 7.07")
    assert "sample, limit 12" in pooled["Run"] and "sample, limit 5" in small["Run"]
    assert other_rate["Run"].endswith("): lr") and " to " in other_rate["sst"]


def test_orders_are_pooled_at_the_end_and_kept_apart_along_the_way(teach, tables, tmp_path):
    def with_score(record):
        record["scores"]["sst"]["em"] = results(first)["scores"]["sst"]["em"] + 10

    first, second = teach("sst woz"), teach("woz sst", out="reversed")
    found = tables(first, edited(second, tmp_path / "other.json", with_score))
    assert found[3][0]["Runs"] == "2" and found[3][0]["sst"].endswith(" ± 7.07")
    stages = [(row["Run"].partition("; order ")[2], row["After"]) for row in next(iter(found.values()))]
    assert stages == [("sst, woz", "sst"), ("sst, woz", "woz"), ("woz, sst", "woz"), ("woz, sst", "sst")]


def test_runs_that_differ_only_in_an_edit_of_the_training_are_named_by_their_folders(teach, tables, tmp_path):
    runs = [teach("sst"), *(shutil.copytree(tmp_path / "run", tmp_path / to) for to in ("mine", "more/mine"))]
    names = [re.sub(r"\\(.)", r"\1", row["Run"]).partition(": ")[2] for row in tables(*runs)[3][:3]]
    assert names == ["run", str(runs[1]), str(runs[2])]


def test_times_orders_and_parameters(teach, study, tables, model, tmp_path):
    def with_times(record):
        record["times"] = {"sst": {"train_seconds": 100}, "woz": {"train_seconds": 300, "replay_seconds": 50}}

    timed = edited(study("sst woz", out="lamol"), tmp_path / "timed.json", with_times)
    found = tables(timed, teach("sst srl woz", out="a"), teach("srl woz sst", out="b"))
    assert list(found[2][0].values())[1:4] == ["2 / 2", "450", "200"]
    first, second = found[4][:2]
    assert (first["Order"], second["Order"]) == ("sst, srl, woz", "srl, woz, sst")
    assert first["Digests of the adapters"] == second["Digests of the adapters"]
    assert [row["Mean"] for row in found[3][2:]] == ["82.46", "81.69"]
    assert found[5][0]["Increase"] == f"{2 * 32 * 10 + 10 + 2 * 32:,}"
    backbone = sum(weight.numel() for weight in model.parameters())
    assert growth(finished_results(timed)) == [backbone] * 2
    assert growth(finished_results(tmp_path / "a")) == [backbone + n * 2 * 714 for n in (1, 2, 3)]


def test_table_5_counts_the_stored_weights_and_not_todays_code(teach, tables, monkeypatch):
    before = tables(run := teach("sst"))[5]
    monkeypatch.setattr("adapter.Adapter.__init__", None)
    assert tables(run)[5] == before
    older = tables(ROOT / "tests/format1/adapters-parts7-limit88.json")[5]
    assert [row["Adapters"] for row in older[:3]] == ["8,073,088", "96,877,056", "136,265,472"]


def test_a_stream_of_a_users_own_leads_with_its_stages_and_keeps_its_names_in_every_format(
    teach, tables, tmp_path, capsys
):
    path = write_tickets(tmp_path / "tickets.csv")
    run = teach(f"_a_={path} b--c={path}")
    found = tables(run)
    scores = [f"{results(run)['scores'][task]['em']:.2f}" for task in ("_a_", "b--c")]
    assert [list(row.values())[1:] for row in next(iter(found.values()))] == [
        [r"\_a\_", scores[0], ""],
        ["b--c", *scores],
    ]
    assert "paper's " not in str([found[2], found[3]]) and "sst" not in str(found) and 4 not in found and found[5]
    report_main([str(run), "--format", "csv"])
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))
    assert rows[1] == ["Run", "After", "_a_", "b--c"] and rows[3][1:] == ["b--c", *scores]
    report_main([str(run), "--format", "latex"])
    latex = capsys.readouterr().out
    assert r"Run & After & \_a\_ & b-{}-c \\" in latex and r"Increase \% \\" in latex
    assert r"\emph{Total, the paper's} &" in latex and latex.count(r"\begin{") == latex.count(r"\end{") == 12


def test_in_csv_a_negative_number_stays_one_and_a_formula_does_not():
    assert FORMATS["csv"]("t", [["-13.81", "=1+1", "*a*"]]) == "t\n-13.81,'=1+1,*a*\n"


@pytest.mark.parametrize(
    ("name", "markdown", "latex"),
    [
        ("a*b*c", r"a\*b\*c", "a{*}b{*}c"),
        ("<img src=x>", "&lt;img src=x&gt;", r"\textless{}img src=x\textgreater{}"),
        ("[`a`](b)|$&", r"\[\`a\`\](b)\|\$&amp;", r"{[}\textasciigrave{}a\textasciigrave{}](b)\textbar{}\$\&"),
    ],
)
def test_a_rows_name_stays_text_in_every_format(name, markdown, latex):
    groups = {name: [finished_results(ROOT / "results/adapters.json")]}
    for form, spelt in {"csv": f"\n{name},", "markdown": f"| {markdown} |", "latex": f"\n{latex} &"}.items():
        assert spelt in FORMATS[form]("t", list(score_table(groups)))


def test_plots_are_drawn(teach, study, tables, tmp_path):
    pytest.importorskip("matplotlib", reason="the optional matplotlib is not installed")
    tables(teach("sst woz"), study("sst srl", "--method", "multitask", out="all"), "--plots", tmp_path / "plots")
    pictures = {path.name: path.read_bytes()[:4] for path in (tmp_path / "plots").iterdir()}
    assert pictures == dict.fromkeys(["forgetting.png", "parameters.png", "curves.png"], b"\x89PNG")


def test_without_matplotlib_the_tables_still_come(teach, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    report_main([str(teach("sst")), "--plots", str(tmp_path / "plots")])
    out, err = capsys.readouterr()
    assert "Table 5" in out and "pip install matplotlib" in err


def test_what_is_no_finished_run_is_refused_by_name(teach, tables, refused, tmp_path):
    run, path = teach("sst"), tmp_path / "edited.json"
    assert "nowhere" in refused(tables, tmp_path / "nowhere")
    assert "named twice" in refused(tables, run, run / "results.json")
    assert "run.json" in refused(tables, run / "run.json")
    assert "no score for sst" in refused(tables, edited(run, path, lambda record: record["scores"].clear()))
    assert str(path) in refused(tables, edited(run, path, lambda record: record["settings"].clear()))


def test_a_run_without_a_digest_of_its_code_is_not_pooled_with_one_that_has(teach, tables, tmp_path):
    def older(seed):
        return edited(teach("sst", "--seed", seed, out=f"{seed}"), tmp_path / f"{seed}.json", forget_code)

    def forget_code(record):
        del record["code"], record["added_code"]

    assert [row["Runs"] for row in tables(teach("sst"), older(1), older(2))[3][:2]] == ["1", "2"]


def test_the_table_of_methods_on_figures_worked_by_hand(teach, tables, tmp_path):
    def with_figures(seed, more):
        def change(record):
            for history, stages in ((record, [[80], [70, 50 + more]]), (record["routed"], [[80], [20, 40 + more]])):
                for stage, scores in zip(history["stages"], stages, strict=True):
                    stage["scores"] = {task: {"em": x} for task, x in zip(["sst", "amazon"], scores, strict=False)}
                history["scores"] = history["stages"][-1]["scores"]
            record["times"] = {task: {"train_seconds": 10 + more, "other_seconds": 1} for task in record["tasks"]}
            for settings in record["settings"].values():
                settings["seed"] = seed

        return edited(run, tmp_path / f"{seed}.json", change)

    run = teach("sst amazon", "--method", "shared")
    found = tables(with_figures(0, 0), with_figures(1, 20), "--scores", path := tmp_path / "scores.csv")
    *_, [by_task], [row] = found.values()
    assert list(by_task.values())[1:3] == ["20.0 ± 0.0", "50.0 ± 14.1"]
    assert dict(list(row.items())[1:]) == {
        "No task named": "35.0 ± 7.1",
        "Task named": "65.0 ± 7.1",
        "Forgetting, no task named": "60.0 ± 0.0",
        "Training seconds": "42 ± 28",
        "Bytes kept": f"{4 * 2 * 714:,}",
        "Router's bytes": "0",
    }
    unnamed = found["Each task's score after each stage, no task named"]
    assert [(row["sst"], row["amazon"]) for row in unnamed] == [("80.00 ± 0.00", ""), ("20.00 ± 0.00", "50.00 ± 14.14")]
    assert found[2][0]["Seconds in all"] == row["Training seconds"] and 5 not in found and 4 not in found
    scores = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
    assert len(scores) == 12 and {each["run"] for each in scores} == {str(tmp_path / f"{n}.json") for n in (0, 1)}
    assert [[each[key] for key in ("stage", "after", "task", "asking", "score", "seed")] for each in scores[-4:]] == [
        ["2", "amazon", "amazon", "named", "70", "1"],
        ["1", "sst", "sst", "unnamed", "80", "1"],
        ["2", "amazon", "sst", "unnamed", "20", "1"],
        ["2", "amazon", "amazon", "unnamed", "60", "1"],
    ]


def test_the_scores_replace_their_own_file_and_no_other(tables, refused, tmp_path):
    for _ in range(2):
        tables(ROOT / "results/adapters.json", "--scores", tmp_path / "new/scores.csv")
    before = write_tickets(path := tmp_path / "tickets.csv").read_bytes()
    assert "would replace" in refused(tables, ROOT / "results/adapters.json", "--scores", path)
    assert path.read_bytes() == before


def test_a_report_has_one_count_of_a_runs_steps_which_is_those_that_it_took(teach, tables, tmp_path):
    def with_two_fits(record):
        record["size"]["sst"]["steps"] = 10

    [row] = tables(edited(teach("sst", "--method", "shared:steps=5"), tmp_path / "twice.json", with_two_fits))[2]
    assert row["Epochs"] == "10 steps" and "10 steps" in row["Run"] and "5 steps" not in row["Run"]


def test_the_marks_give_the_scores_and_hold_no_text(teach):
    stored = results(teach("srl woz", "--method", "shared"))
    for history, task in ((history, task) for history in (stored, stored["routed"]) for task in ("srl", "woz")):
        marks, n_rows = history["marks"][task], history["scoring"][task]["examples"]
        assert 100 * sum(marks) / n_rows == pytest.approx(next(iter(history["scores"][task].values())), abs=0.01)
    assert len(marks) < n_rows


def test_draws_are_pooled_only_if_they_are_marked_and_differ_in_nothing_else(teach, tables, tmp_path):
    def draw(number, *flags, padding=""):
        path = write_tickets(tmp_path / "tickets.csv", first=100 * number)
        path.write_text(path.read_text(encoding="utf-8").replace(" ", f" {padding}"), encoding="utf-8")
        return teach(str(path), *flags, out=f"{number}{len(flags)}")

    marked = [draw(0, "--draw", 0), draw(1, "--draw", 1, padding="x" * 200)]
    assert len({results(run)["settings"]["tickets"]["lr"] for run in marked}) == 2  # which their texts have decided
    *_, rows = tables(*marked, draw(2, "--draw", 2, "--lr", 0.001), draw(3), draw(4)).values()
    assert [row["Runs"] for row in rows] == ["2 runs (2 draws)", "1 run", "1 run", "1 run"]
