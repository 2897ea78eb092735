"""Run methods side by side on the few-shot stream, in memory: `python -m examples.compare train shared replay`.

A METHOD is any file that has a `lifelong`: a name in examples/ or in the project's folder, or a path. Settings may
follow a colon, as in ewc:STRENGTH=10,lr=1e-4. Each is one of the file's constants or a field of its recipe.
"""

import argparse
import ast
import json
import math
import random
import runpy
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from api import UserError, load_task
from data import Example, Task
from evaluate import Learnt, predict
from examples.fewshot import DRAWS, SETS, task_folder
from gpt2 import GPT2, load_gpt2
from route import predict_routed
from speed import tune
from train import FAST, Journal, fast_recipe

HERE = Path(__file__).parent
SAMPLE_TASKS = ("sst", "woz", "amazon")
Stream = list[tuple[Task, Sequence[Example]]]  # each task, with the rows that it is scored on
Result = dict[str, Any]  # as JSON


class Method:
    def __init__(self, word: str) -> None:
        self.word = word
        name, _, settings = word.rpartition(":") if "=" in word else (word, "", "")
        paths = [path for path in (Path(name), HERE / f"{name}.py", HERE.parent / f"{name}.py") if path.is_file()]
        self.lifelong: Any = runpy.run_path(str(paths[0])).get("lifelong") if paths else None
        if not self.lifelong:
            raise UserError(f"There is no file {name} that has a lifelong(). Put yours into {HERE}, or give its path.")
        self.names = self.lifelong.__globals__
        try:
            self.settings = {each.arg or "": ast.literal_eval(each.value) for each in keywords(settings)}
        except (SyntaxError, ValueError):
            raise UserError(
                f"{word} has settings that cannot be read. Write them as in ewc:STRENGTH=10,lr=1e-4."
            ) from None
        for key in self.settings.keys() - {field.name for field in fields(self.names.get("FAST", FAST))}:
            if key not in self.names:
                raise UserError(
                    f"{key} is neither a constant in {paths[0]} nor a field of its recipe. Check its spelling."
                )
            self.names[key] = self.settings.pop(key)

    def recipe(self, task: Task, steps: int | None) -> Any:
        """The command's. A file that has a FAST of its own gets that one, with the same steps."""
        usual = fast_recipe(task)
        epochs = math.ceil(steps * usual.batch_size / len(task.examples)) if steps else usual.epochs
        own = self.names.get("FAST", FAST)
        schedule: dict[str, Any] = {"epochs": epochs, "batch_size": usual.batch_size}
        return replace(usual if vars(own) == vars(FAST) else own, **schedule | self.settings)


class Telling(Journal):
    def replay(self, examples: Iterable[Any]) -> Iterable[Any]:
        """A model that has not learnt to write whole examples keeps none, and is then only fine-tuned."""
        kept = list(examples)
        print(f"replaying {len(kept)} example(s)")
        return kept


def keywords(settings: str) -> list[ast.keyword]:
    call = ast.parse(f"f({settings})", mode="eval").body
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError(settings)
    return call.keywords


def sample_task(name: str, split: str) -> Task:
    """Put as the benchmark's tasks are: with labels, and without a question that would give the task away."""
    examples = [Example(e.context, "", e.answers) for e in load_task(name, split, sample=True).examples]
    return Task(f"sample-{name}", examples, tuple(sorted({example.answers[0] for example in examples})))


def read_stream(flags: argparse.Namespace) -> Stream:
    stream: Stream = []
    for name in flags.tasks or (SAMPLE_TASKS if flags.sample else SETS):
        if flags.sample:
            task, scored = (sample_task(name, split) for split in ("train", flags.split))
        else:
            place = task_folder(flags.data, flags.draw, name) if name in SETS else name
            task, scored = (load_task(place, split) for split in ("train", flags.split))
        rows = list(scored.examples)
        stream.append((task, random.Random(0).sample(rows, flags.rows) if flags.rows < len(rows) else rows))
    if len({task.name for task, _ in stream}) < len(stream):
        raise UserError("--tasks names a task twice. Name each once, or tell them apart with NAME=FILE.")
    return stream


def answer_unnamed(model: GPT2, learnt: list[Learnt], stream: Stream, with_router: bool) -> Iterable[str]:
    """Without the router, all labels so far compete."""
    if with_router:
        return predict_routed(model, learnt, [task for task, _ in stream], [row for _, rows in stream for row in rows])
    labels = tuple(dict.fromkeys(label for each in learnt for label in each.form.labels))
    limit = max(each.form.answer_limit for each in learnt)
    answers = []
    for each, (_, rows) in zip(learnt, stream, strict=True):
        form = replace(each.form, labels=labels if each.form.labels else (), answer_limit=limit)
        answers += predict(model, replace(each, form=form), rows)
    return answers


def percents(stream: Stream, answers: Iterable[str]) -> dict[str, float]:
    texts = iter(answers)
    marks = {
        task.name: [text in row.answers for row, text in zip(rows, islice(texts, len(rows)), strict=True)]
        for task, rows in stream
    }
    return {task: round(100 * mean(right), 4) for task, right in marks.items()}


def run(method: Method, stream: Stream, flags: argparse.Namespace) -> Result:
    model = tune(load_gpt2(flags.model, torch.device("cuda" if torch.cuda.is_available() else "cpu")))
    learnt: list[Learnt] = []
    stages: dict[int, dict[str, float]] = {}  # by the number of tasks
    tasks = [(task, method.recipe(task, flags.steps)) for task, _ in stream]
    for new in method.lifelong(model, tasks, flags.seed, journal=Telling()):
        learnt.append(new)
        with_router = len({id(each.adapters) for each in learnt}) > 1  # tasks that have adapters of their own need it
        # That shows only at the second task. The first is then scored again, so that all stages measure the same.
        for n in (1, 2) if with_router and len(learnt) == 2 else (len(learnt),):
            stages[n] = percents(stream[:n], answer_unnamed(model, learnt[:n], stream[:n], with_router))
            scores = ", ".join(f"{task} {x:.1f}" for task, x in stages[n].items())
            print(f"{method.word}{' with the router' * with_router}, after {learnt[n - 1].name}: {scores}")
    named = [text for each, (_, rows) in zip(learnt, stream, strict=True) for text in predict(model, each, rows)]
    added = {weight for each in learnt if each.adapters for weight in each.adapters.parameters()}
    return {
        "method": method.word,
        "scored on": {key: vars(flags)[key] for key in ("draw", "split", "sample")},
        "rows": {task.name: len(rows) for task, rows in stream},
        "stages": list(stages.values()),
        "named": percents(stream, named),
        "parameters": sum(weight.numel() for weight in added),
    }


def over_all_rows(result: Result, by_task: dict[str, float]) -> float:
    return sum(by_task[task] * result["rows"][task] for task in by_task) / sum(map(result["rows"].get, by_task))


def table(results: Sequence[Result]) -> str:
    """Forgetting is the earlier tasks' mean fall from their best score to their final one."""
    tasks = list(results[0]["rows"])
    lines = [["Method", *tasks, "All rows", "Forgetting", "Task named", "Parameters added"], ["---"] * (len(tasks) + 5)]
    for result in results:
        *before, final = result["stages"]
        falls = [max(stage.get(task, 0) for stage in before) - final[task] for task in list(final)[:-1]]
        figures = [*map(final.get, tasks), over_all_rows(result, final), mean(falls or [0])]
        figures.append(over_all_rows(result, result["named"]))
        lines.append([result["method"], *(f"{figure:.1f}" for figure in figures), f"{result['parameters']:,}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.6), layout="constrained")
    panel = figure.subplots()
    for result, marker in zip(results, "osD^vPX*" * len(results), strict=False):
        scores = [over_all_rows(result, stage) for stage in result["stages"]]
        panel.plot(scores, marker=marker, label=result["method"])
    panel.set_xticks(range(len(results[0]["rows"])), [f"+ {task}" for task in results[0]["rows"]])
    panel.set(ylabel="percent right so far, with no task named", ylim=(0, 100))
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def compare(flags: argparse.Namespace) -> None:
    results = [each for word in flags.methods if word.endswith(".json") for each in json.loads(Path(word).read_bytes())]
    methods = [Method(word) for word in flags.methods if not word.endswith(".json")]  # all before any training
    stream = read_stream(flags) if methods else []
    rows = [{task.name: len(rows) for task, rows in stream}] * bool(methods) + [result["rows"] for result in results]
    how = [{key: vars(flags)[key] for key in ("draw", "split", "sample")}] * bool(methods)
    how += [result["scored on"] for result in results]
    if any(each != rows[0] for each in rows) or any(each != how[0] for each in how):
        raise UserError("These results are not all of the same rows. Compare runs with the same flags for the data.")
    if flags.save and flags.save.exists():
        raise UserError(f"--save would replace {flags.save}. Name another file, or delete it.")
    for method in methods:
        results.append(run(method, stream, flags))
        if flags.save:
            flags.save.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print(f"\nPercent right after the last task, with no task named unless it says so:\n\n{table(results)}")
    if flags.plot:
        draw(results, flags.plot)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.compare", description=__doc__)
    add = parser.add_argument
    add("methods", nargs="+", metavar="METHOD", help="files with a lifelong(), or results that --save has written")
    add("--draw", type=int, choices=range(len(DRAWS)), default=0, help="of the examples (default: 0)")
    add("--tasks", nargs="+", metavar="TASK", help=f"in their order, also your own (default: {' '.join(SETS)})")
    add("--sample", action="store_true", help="use the small bundled data (default: the benchmark's)")
    add("--split", choices=("dev", "test"), default="test", help="dev is the valid files (default: test)")
    add("--rows", type=count, default=sys.maxsize, metavar="N", help="to score of each task (default: all)")
    add("--steps", type=count, metavar="N", help="about so many for each task (default: 160, or 50 with --sample)")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    add("--model", default="gpt2", help="the backbone (default: gpt2)")
    add("--data", type=Path, default="fewshot", metavar="DIR", help="where the stream is, or goes (default: fewshot)")
    add("--save", type=Path, metavar="FILE", help="keep the results, as JSON (default: only print them)")
    add("--plot", type=Path, metavar="FILE", help="draw them; needs matplotlib (default: no picture)")
    flags = parser.parse_args(argv)
    flags.steps = flags.steps or (50 if flags.sample else None)
    try:
        compare(flags)
    except (UserError, OSError, ModuleNotFoundError, json.JSONDecodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
