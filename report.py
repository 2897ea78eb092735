"""Tables and plots from runs, with the paper's figures where it has any: `python report.py RUN...`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from statistics import mean, stdev

import tiktoken
import torch
from torch import nn

from adapter import Adapters
from gpt2 import GPT2, Config
from plumbing.corpora import CORPORA
from plumbing.curves import curve_path, read_curve
from plumbing.flags import report_flags
from plumbing.markup import FORMATS
from plumbing.moved import forwarding
from plumbing.plots import draw
from plumbing.process import UserError, command
from plumbing.results import Results, finished_results
from plumbing.stored import same_design
from plumbing.table import caveats, other_metric

__getattr__ = forwarding(__name__)  # names that have moved out of this file
Group = list[Results]  # runs that differ only in their seed
Matrix = list[dict[str, float]]  # for each stage, the score of every task that has been learnt so far

PAPER_TASKS = ["sst", "srl", "woz"]
PAPER_SIZES = {"sst": (6920, 1821), "srl": (6414, 2201), "woz": (2536, 1646)}  # Table 1
PAPER_TIMES = {"adapters": (2650, 12), "lamol": (2919, 5)}  # Table 2: seconds, and epochs
PAPER_ORDERS = {"srl, sst, woz": (90.6, 67.3, 88.3), "srl, woz, sst": (90.8, 67.7, 88.1)}  # Table 4
PAPER_PARAMETERS = [(8_072_320, 7_087_104), (96_867_840, 85_045_248), (136_254_720, 124_432_128)]  # Table 5


def forgetting(matrix: Matrix) -> float | None:
    """The mean fall of the earlier tasks, from their best score before the last stage to their final one."""
    *before, final = matrix
    falls = [max(stage[task] for stage in before if task in stage) - final[task] for task in earlier_tasks(matrix)]
    return mean(falls) if falls else None


def backward_transfer(matrix: Matrix) -> float | None:
    """The mean change of the earlier tasks, from their score when just learnt to their final one."""
    *before, final = matrix
    changes = [final[task] - next(stage[task] for stage in before if task in stage) for task in earlier_tasks(matrix)]
    return mean(changes) if changes else None


def earlier_tasks(matrix: Matrix) -> list[str]:
    return list(matrix[-2]) if len(matrix) > 1 else []


def headline(scores: dict[str, dict[str, float]]) -> dict[str, float]:
    """Each task's first metric."""
    return {task: next(iter(metrics.values())) for task, metrics in scores.items()}


def score_matrix(run: Results) -> Matrix:
    """The final scores alone if the stages cannot be compared: one is missing, or was scored in another way."""
    ways = {(task, how["split"], how["top_k"]) for stage in run["stages"] for task, how in stage["scoring"].items()}
    so_far = [set(run["tasks"][:end]) for end in range(1, len(run["tasks"]) + 1)]
    if [set(stage["scores"]) for stage in run["stages"]] != so_far or len(ways) > len(run["tasks"]):
        return [headline(run["scores"])]
    # A task is followed along the stream by the metric that it was first scored by, which every later stage has too.
    metrics = {task: next(iter(scores)) for stage in run["stages"][::-1] for task, scores in stage["scores"].items()}
    return [{task: scores[metrics[task]] for task, scores in stage["scores"].items()} for stage in run["stages"]]


def description(run: Results) -> dict[str, str]:
    """All that makes a run what it is, but for its seed."""
    found = {"order": ", ".join(run["tasks"])}
    for task in run["tasks"]:
        found |= {f"{task} {key}": json.dumps(value) for key, value in run["settings"][task].items() if key != "seed"}
        found[f"{task} data"] = run["trained_on"][task]["sha256"][:6] + run["scoring"][task]["sha256"][:6]
    return found


def label(run: Results) -> str:
    """The method, with a mark for all that sets the run apart from a full one with the default recipe."""
    marks = [] if run["backbone"] == "gpt2" else [run["backbone"]]
    for task in run["tasks"]:
        settings, scoring = run["settings"][task], run["scoring"][task]
        marks += ["real replay"] * settings.get("real", False) + ["paper recipe"] * (settings["recipe"] == "paper")
        marks += [f"{task} from {settings['start_from']}"] if "start_from" in settings else []
        marks += [f"top-k {scoring['top_k']}"] * (scoring["top_k"] > 1) + list(caveats(run, task))
    return run["method"] + (f" ({', '.join(dict.fromkeys(marks))})" if marks else "")


def design_marks(run: Results, alike: Sequence[Results]) -> list[str]:
    """If the model's code was edited between these runs, a number for the version that `run` was trained with."""

    def same_code(a: Results, b: Results) -> bool:
        return all(
            same_design(a["design"][task], b["design"][task])
            for task in a["design"].keys() & b["design"].keys()
            if all(a["settings"][task][key] == b["settings"][task][key] for key in ("widths", "normalize"))
        )

    versions: list[Results] = []  # the first run of each
    for other in alike:
        if "design" in other and not any(same_code(other, first) for first in versions):
            versions.append(other)
    if len(versions) < 2 or "design" not in run:
        return []
    return [f"design {[same_code(run, first) for first in versions].index(True) + 1}"]


def group_runs(runs: Sequence[Results]) -> dict[str, Group]:
    """By name. Where runs with one label differ in more than their seed, the name says in what."""
    groups: dict[str, Group] = {}
    for run in runs:
        alike = [other for other in runs if label(other) == label(run)]
        own, theirs = description(run), list(map(description, alike))
        extras = [f"{key} {value}" for key, value in own.items() if any(d.get(key, value) != value for d in theirs)]
        group = groups.setdefault("; ".join([label(run), *extras, *design_marks(run, alike)]), [])
        if twins := [other for other in group if other["settings"] == run["settings"]]:
            raise UserError(f"{twins[0].path} and {run.path} have the same settings and seed. Name only one of them.")
        group.append(run)
    return groups


def spread(values: Sequence[float | None], digits: int = 2) -> str:
    """One value, or the mean and standard deviation of several. Nothing if one is unknown."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return ""
    return f"{mean(known):,.{digits}f}" + (f" ± {stdev(known):,.{digits}f}" if len(known) > 1 else "")


def columns_of(run: Results) -> dict[str, str]:
    """Column -> task. A score by another metric than the paper's never stands in the paper's column."""
    return {f"{task} ({metric})" if (metric := other_metric(run, task)) else task: task for task in run["tasks"]}


def score_columns(groups: Iterable[Group]) -> list[str]:
    pairs = [pair for group in groups for pair in columns_of(group[0]).items()]
    in_paper = [task for task in PAPER_TASKS if any(task == other for _, other in pairs)]
    return list(dict.fromkeys([*in_paper, *(column for column, _ in pairs)]))


def has_papers_stream(groups: dict[str, Group]) -> bool:
    return any(sorted(group[0]["tasks"]) == sorted(PAPER_TASKS) for group in groups.values())


def score_cell(group: Group, task: str) -> str:
    if not (task := columns_of(group[0]).get(task, "")):
        return ""
    low, high = next(iter(group[0]["intervals"][task].values()))
    interval = f" ({low:.1f} to {high:.1f})" if len(group) == 1 else ""
    return spread([headline(run["scores"])[task] for run in group]) + interval


def stage_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    tasks = list(dict.fromkeys(task for group in groups.values() for task in group[0]["tasks"]))
    yield ["Run", "After", *tasks]
    for name, group in groups.items():
        matrices = [{len(stage): stage for stage in score_matrix(run)} for run in group]
        for n_learnt in matrices[0]:
            cells = [spread([matrix.get(n_learnt, {}).get(task) for matrix in matrices]) for task in tasks]
            yield [name, group[0]["tasks"][n_learnt - 1], *cells]


def data_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    yield ["Task", "Data", "Train", "Scored", "Metric", "The paper's train / test"]
    rows = []
    for run, *_ in groups.values():
        for task in run["tasks"]:
            counts = [f"{run[key][task]['examples']:,}" for key in ("trained_on", "scoring")]
            paper = " / ".join(f"{size:,}" for size in PAPER_SIZES.get(task, ()))
            rows.append(
                (task, ", ".join(caveats(run, task)) or "full", *counts, next(iter(run["scores"][task])), paper)
            )
    yield from map(list, dict.fromkeys(rows))


def seconds(run: Results, per_epoch: bool) -> float | None:
    """The whole stream's training. Making examples to replay counts in the total, but in no epoch."""
    times = [(run["times"][task], run["settings"][task]["epochs"]) for task in run["tasks"]]
    if not all("train_seconds" in time for time, _ in times):  # trained elsewhere, and copied in
        return None
    if per_epoch:
        return sum(time["train_seconds"] / epochs for time, epochs in times)
    return sum(time["train_seconds"] + time.get("replay_seconds", 0) for time, _ in times)


def time_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    yield ["Run", "Epochs", "Seconds in all", "Seconds for an epoch of every task", "Hardware"]
    for name, group in groups.items():
        epochs = " / ".join(str(group[0]["settings"][task]["epochs"]) for task in group[0]["tasks"])
        machines = [{"precision": "float32"} | machine for run in group for machine in run["hardware"].values()]
        form = "{name}, {workers} x {threads} threads, {precision}"
        hardware = sorted({form.format(**machine) for machine in machines})
        times = [spread([seconds(run, per_epoch) for run in group], digits=0) for per_epoch in (False, True)]
        yield [name, epochs, *times, "; ".join(hardware)]
    for method, (total, n_epochs) in PAPER_TIMES.items() if has_papers_stream(groups) else ():
        yield [f"*the paper's {method}*", str(n_epochs), f"{total:,}", f"{total / n_epochs:.0f}", "V100"]


def score_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    tasks = score_columns(groups.values())
    yield ["Run", "Seeds", *tasks, "Mean", "Forgetting", "Backward transfer"]
    for name, group in groups.items():
        matrices = [score_matrix(run) for run in group]
        final = spread([mean(headline(run["scores"]).values()) for run in group])
        measures = [spread([measure(matrix) for matrix in matrices]) for measure in (forgetting, backward_transfer)]
        yield [name, str(len(group)), *(score_cell(group, task) for task in tasks), final, *measures]
    for method in PAPER_TIMES if set(tasks) & set(PAPER_TASKS) else ():
        scores = {task: CORPORA[task].paper_scores[method] for task in PAPER_TASKS}
        cells = [spread([scores.get(task)]) for task in tasks]
        final = spread([mean(scores.values())]) if has_papers_stream(groups) else ""
        yield [f"*the paper's {method}*", "", *cells, final, "", ""]


def routed_curve(run: Results) -> dict[int, float]:
    """Tasks learnt -> the mean of their scores with no task named. Only stages that were scored as the last one was."""
    stages = run.routed["stages"] if run.routed["scores"].keys() == set(run["tasks"]) else []
    alike = [stage for stage in stages if stage["scoring"].items() <= stages[-1]["scoring"].items()]
    return {len(stage["scores"]): mean(headline(stage["scores"]).values()) for stage in alike}


def routed_groups(groups: dict[str, Group]) -> dict[str, Group]:
    return {name: group for name, group in groups.items() if all(map(routed_curve, group))}


def routed_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    def over_tasks(run: Results, key: str) -> float | None:
        values = [scoring.get(key) for scoring in run.routed["scoring"].values()]
        return None if None in values else mean(values)

    def forgotten(run: Results) -> float | None:
        is_whole = len(routed_curve(run)) == len(run["tasks"])
        return forgetting([headline(stage["scores"]) for stage in run.routed["stages"]]) if is_whole else None

    yield ["Run", "Mean, task named", "Mean, no task named", "Router alone", "Right task", "Forgetting, no task named"]
    for name, group in routed_groups(groups).items():
        means = [[mean(headline(scores).values()) for scores in (run["scores"], run.routed["scores"])] for run in group]
        more = [[over_tasks(run, "router_alone"), over_tasks(run, "right_task"), forgotten(run)] for run in group]
        yield [name, *map(spread, zip(*means, strict=True)), *map(spread, zip(*more, strict=True))]


def routed_stage_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    groups = routed_groups(groups)
    stages = range(1, max((len(group[0]["tasks"]) for group in groups.values()), default=0) + 1)
    yield ["Run", *map(str, stages)]
    for name, group in groups.items():
        yield [name, *(spread([routed_curve(run).get(stage) for run in group]) for stage in stages)]


def order_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    groups = {name: group for name, group in groups.items() if group[0]["method"] == "adapters"}
    groups = {name: group for name, group in groups.items() if sorted(group[0]["tasks"]) == sorted(PAPER_TASKS)}
    columns = score_columns(groups.values())
    yield ["Run", "Order", *columns, "Digests of the adapters"]
    for name, group in groups.items():
        digests = "; ".join(" ".join(f"`{run['sha256'][task][:6]}`" for task in PAPER_TASKS) for run in group)
        yield [name, ", ".join(group[0]["tasks"]), *(score_cell(group, column) for column in columns), digests]
    for order, scores in PAPER_ORDERS.items() if groups else ():
        yield ["*the paper's adapters*", order, *map(str, scores), *[""] * (len(columns) - len(scores)), ""]


def count_parameters(widths: tuple[int, int]) -> list[tuple[int, int]]:
    """GPT-2 small with and without one task's adapters: in one block, in all blocks, and in all."""

    def count(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    unused = tiktoken.Encoding("unused", pat_str=".", mergeable_ranks={b" ": 0}, special_tokens={"<|endoftext|>": 1})
    with torch.device("meta"):  # shapes only
        model = GPT2(Config(), unused)
        added = count(Adapters(model, widths, normalize=False))
    parts = [(model.h[0], added // len(model.h)), (model.h, added), (model, added)]
    return [(count(part) + more, count(part)) for part, more in parts]


def parameter_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    yield ["GPT-2 small", "Adapters", "LAMOL", "Increase", "Increase %"]
    all_settings = [settings for group in groups.values() for settings in group[0]["settings"].values()]
    widths = dict.fromkeys(tuple(settings["widths"]) for settings in all_settings if "widths" in settings)
    sources = {"widths {} and {}".format(*pair): count_parameters(pair) for pair in widths}
    for source, rows in (sources | {"*the paper's*": PAPER_PARAMETERS}).items():
        for part, (more, plain) in zip(("1 layer", "12 layers", "Total"), rows, strict=True):
            counts = [f"{number:,}" for number in (more, plain, more - plain)]
            yield [f"{part}, {source}", *counts, f"{100 * (more - plain) / plain:.2f}"]


def growth(run: Results) -> list[int]:
    """The parameters that GPT-2 small needs after each of a run's tasks."""
    totals = [count_parameters((1, 1))[-1][1]]
    for task in run["tasks"]:
        more, plain = count_parameters(widths)[-1] if (widths := run["settings"][task].get("widths")) else (0, 0)
        totals.append(totals[-1] + more - plain)
    return totals[1:]


def learning_curves(run: Results) -> dict[str, dict[str, dict[int, float]]]:
    """Those that lie beside a run's own results.json."""
    paths = {task: curve_path(run.path.parent, task) for task in run["tasks"] if run.path.name == "results.json"}
    return {task: read_curve(path) for task, path in paths.items() if path.is_file()}


TABLES = {
    "Each task's score after each stage, task named": stage_table,
    "Table 1: data": data_table,
    "Table 2: training time": time_table,
    "Table 3: scores after the stream, task named, with 95% intervals or ± the seeds' standard deviation": score_table,
    "Table 4: adapters in other orders": order_table,
    "Table 5: parameters": parameter_table,
    "Scores with the task named, and with no task named": routed_table,
    "The mean with no task named, by the number of tasks learnt": routed_stage_table,
}


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        flags = report_flags(argv)
        groups = group_runs([finished_results(path) for path in flags.runs])
        for title, table in TABLES.items():
            if len(rows := list(table(groups))) > 1:
                print(FORMATS[flags.format](title, rows))
        if flags.plots:
            routed = {name: list(map(routed_curve, group)) for name, group in routed_groups(groups).items()}
            matrices = {name: [score_matrix(run) for run in group] for name, group in groups.items()}
            losses = {name: learning_curves(group[0]) for name, group in groups.items()}
            draw(flags.plots, matrices, {name: growth(group[0]) for name, group in groups.items()}, routed, losses)


if __name__ == "__main__":
    main()
