"""Run methods side by side on the few-shot stream: `python -m examples.compare train shared replay`.

It trains an ordinary run folder for each method, draw, order and seed, and prints their report. A METHOD is what
--method of train.py takes: a name or a path, and perhaps settings after a colon, as in ewc:STRENGTH=10,lr=1e-4.
"""

import argparse
import hashlib
import io
import json
import math
import os
import random
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from api import UserError, check_settings, learn, load_task, method_digest, print_report
from examples.fewshot import DRAWS, SETS, task_folder

SAMPLE_TASKS = ("sst", "woz", "amazon")


def orders_of(tasks: Sequence[str], n: int) -> list[list[str]]:
    """The given one, and then others that are the same in every command."""
    if n > math.factorial(len(set(tasks))):
        raise UserError(f"{len(set(tasks))} task(s) do not have {n} orders. Give fewer --orders.")
    orders, rng = [list(tasks)], random.Random(0)
    while len(orders) < n:
        if (order := rng.sample(tasks, len(tasks))) not in orders:
            orders.append(order)
    return orders


def data_digest(tasks: Sequence[str], flags: argparse.Namespace) -> str:
    """Of the rows as they are today, wherever their files are. A fault in those is left for the training to tell."""
    found = []
    for task, split in product(tasks, ("train", flags.split)):
        with suppress(UserError), redirect_stderr(io.StringIO()):
            found.append(load_task(task, split, flags.sample, flags.data_dir))
    return hashlib.sha256(ascii(found).encode()).hexdigest()


def planned_runs(flags: argparse.Namespace, methods: Sequence[str]) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
    """Each run's name, and the tasks and flags of train.py for it."""
    same = {key: vars(flags)[key] for key in ("sample", "split", "rows", "steps", "parts", "model", "data_dir")}
    digests = {method: method_digest(method) for method in methods}
    digest_of_data = cache(lambda *tasks: data_digest(tasks, flags))
    for (method, digest), draw in product(digests.items(), dict.fromkeys(flags.draws)):
        stream = [*list(SETS)[draw:], *list(SETS)[:draw]]  # as in the benchmark, each draw has an order of its own
        names = flags.tasks or (SAMPLE_TASKS if flags.sample else stream)
        if draw and SETS.keys().isdisjoint(names):
            raise UserError(f"Only {', '.join(SETS)} have several draws. Vary --seeds for other tasks.")
        words = [str(task_folder(flags.data, draw, name, flags.data_dir)) if name in SETS else name for name in names]
        for (order, tasks), seed in product(enumerate(orders_of(words, flags.orders)), dict.fromkeys(flags.seeds)):
            # Other flags, code or data make another experiment, which must not find this one's folder.
            mark = hashlib.sha256(repr((digest, digest_of_data(*words), tasks, same)).encode()).hexdigest()[:6]
            short = re.sub(r"[^\w.]+", "-", re.split(r"[/\\]", method)[-1].replace(".py", "")).strip(".-")[:60]
            own = {"method": method, "seed": seed, "draw": None if SETS.keys().isdisjoint(names) else draw}
            yield f"{short}-draw{draw}-order{order}-seed{seed}-{mark}", tasks, same | own


def identity(run: Any) -> str:
    """Its weights, and the rows that they were scored on. A run that is repeated has only other times."""
    if not isinstance(run, dict) or "scoring" not in run:
        return json.dumps(run)
    return json.dumps([run["sha256"], [(how["sha256"], how["top_k"]) for how in run["scoring"].values()]])


def runs_in(paths: Sequence[Path]) -> dict[str, Any]:
    """Each run once, from results and from saved files, which are lists of those."""
    contents = [json.loads(path.read_bytes()) for path in paths if path.exists()]
    return {identity(run): run for each in contents for run in (each if isinstance(each, list) else [each])}


def check_outputs(flags: argparse.Namespace) -> None:
    if flags.save and flags.save.exists():
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                print_report(flags.save, brief=True)
            is_saved = isinstance(json.loads(flags.save.read_bytes()), list)
        except UserError:
            is_saved = False
        if not is_saved:
            raise UserError(f"--save would replace {flags.save}, which is no comparison. Name another file.")
    for path in filter(None, [flags.save, flags.plot]):
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(dir=path.parent).cleanup()  # which shows that it can be written
    if flags.plot:
        import_module("matplotlib")


def add_to(path: Path, results: Sequence[Path]) -> None:
    """Whatever the file holds by now stays, since another command may be saving there too."""
    partial = path.with_name(f".{path.name}.partial")  # so that a stop leaves no half of a file
    with FileLock(path.with_name(f".{path.name}.lock")):
        runs = runs_in([path])
        runs |= {key: run for key, run in runs_in(results).items() if key not in runs}
        partial.write_text("[\n" + ",\n".join(map(json.dumps, runs.values())) + "\n]\n", encoding="utf-8")
        partial.replace(path)


def compare(flags: argparse.Namespace, out: Path) -> None:
    saved = [Path(word) for word in flags.methods if not word.endswith(".py") and os.path.isfile(word)]
    methods = [word for word in flags.methods if Path(word) not in saved]
    runs = {name: (tasks, keywords) for name, tasks, keywords in planned_runs(flags, methods)}  # before any training
    if saved:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # only to refuse a file that is none
            print_report(*saved, brief=True)
    check_outputs(flags)
    if flags.save and saved:
        add_to(flags.save, saved)
    done: list[Path] = []
    for tasks, keywords in list({run[1]["method"]: run for run in runs.values()}.values())[1:]:
        if "=" in keywords["method"]:  # the first method is checked as it starts, and the others must not wait so long
            check_settings(*tasks, **keywords)
    for number, (name, (tasks, keywords)) in enumerate(runs.items(), start=1):
        with redirect_stdout(sys.stderr):
            print(f"\nRun {number} of {len(runs)}: {name}")
            learn(out / name, *tasks, **keywords)
        done.append(out / name / "results.json")
        if not flags.out:
            done[-1] = done[-1].replace(out / f"{name}.json")
            shutil.rmtree(out / name)
        if flags.save:
            add_to(flags.save, done[-1:])
    known = runs_in(saved).keys()
    print_report(*saved, *(path for path in done if known.isdisjoint(runs_in([path]))), brief=True, plot=flags.plot)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.compare", description=__doc__)
    add = parser.add_argument
    draws: dict[str, Any] = {"type": int, "choices": range(len(DRAWS)), "dest": "draws", "default": [0]}
    add("methods", nargs="+", metavar="METHOD", help="files with a lifelong(), or results that --save has written")
    add("--tasks", nargs="+", metavar="TASK", help=f"in their order, also your own (default: {' '.join(SETS)})")
    add("--sample", action="store_true", help="use the small bundled data (default: the benchmark's)")
    add("--draws", nargs="+", **draws, help="of the benchmark's examples (default: 0)")
    add("--draw", nargs=1, **draws, help="just one of them")
    add("--seeds", nargs="+", type=int, default=[0], metavar="S", help="(default: 0)")
    add("--seed", nargs=1, type=int, dest="seeds", metavar="S", help="just one of them")
    add("--orders", type=count, default=1, metavar="N", help="of the tasks; the first is the given one (default: 1)")
    add("--split", choices=("dev", "test"), default="test", help="dev is the valid files (default: test)")
    add("--rows", type=count, metavar="N", help="to score of each task (default: all)")
    add("--steps", type=count, metavar="N", help="for each task (default: the adapters' own, or 50 with --sample)")
    add("--parts", type=count, metavar="N", help="learn each task's labels in N parts, one after another (default: 1)")
    add("--model", default="gpt2", help="the backbone (default: gpt2)")
    add("--data", type=Path, default="fewshot", metavar="DIR", help="where the stream is, or goes (default: fewshot)")
    add("--data-dir", metavar="DIR", help="where the published data sets are (default: as for train.py)")
    add("--out", type=Path, metavar="DIR", help="keep the run folders there, to resume or ask (default: drop them)")
    add("--save", type=Path, metavar="FILE", help="add the results to this JSON file (default: only print them)")
    add("--plot", type=Path, metavar="FILE", help="draw them; needs matplotlib (default: no picture)")
    flags = parser.parse_args(argv)
    flags.steps = flags.steps or (50 if flags.sample else None)
    try:
        with TemporaryDirectory() as scratch:
            compare(flags, flags.out.expanduser() if flags.out else Path(scratch))
    except (UserError, OSError, ModuleNotFoundError, json.JSONDecodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("\nStopped." + " The same command carries on from here." * bool(flags.out), file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
