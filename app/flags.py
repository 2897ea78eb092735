"""The commands' flags, and the frozen options that they become. Each flag's help says what its field means."""

import argparse
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NoReturn

from app.bounds import bounded, check_widths, count, epochs, factor, rate, steps, width
from app.method.code import PACKAGE
from app.method.method import ADAPTERS, OF_LAMOL, Method, load_method, of_script
from app.run.card import OwnOptions
from app.run.envelope import Json, build, without_none
from app.tasks.builtin import CORPORA
from app.tasks.columns import Columns, parse_columns
from app.tasks.names import Files, parse_task, same_name, tidy
from plumbing.errors import UserError
from plumbing.files import text_digest
from train import PAPER, AnyRecipe


@dataclass(frozen=True)
class Overrides:
    """The flags that each replace the recipe's setting of their name."""

    epochs: int | None = None
    steps: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    widths: tuple[int, int] | None = None
    gamma: float | None = None
    lm_weight: float | None = None
    real: bool | None = None

    def chosen(self, method: Method) -> Json:
        """The recipe's settings that a user has set. Those after a method's colon go before the flags."""
        chosen: Json = {}
        for given in (without_none(asdict(self)), method.recipe_settings):
            chosen |= {"steps": None} if "epochs" in given else {}
            chosen |= given
        return chosen


@dataclass(frozen=True)
class ModelOptions:
    model: str | None
    device: str | None
    top_k: int | None


@dataclass(frozen=True)
class TrainingFlags:
    """How each task is to be trained."""

    method: Method
    recipe: str
    recipe_named: bool  # or else a stopped task keeps its own
    overrides: Overrides
    sample: bool
    limit: int | None
    seed: int
    draw: int | None = None
    vote: bool = True  # as the run folder and the method settle it

    def applied_to(self, recipe: AnyRecipe) -> AnyRecipe:
        return replace(recipe, **self.overrides.chosen(self.method))


@dataclass(frozen=True)
class TaskRequest:
    """What a training command says about one task."""

    name: str
    files: Files | None  # if it is the user's, and was given with them
    part: tuple[int, int] | None
    columns: Columns
    own: OwnOptions
    split: str  # to score
    is_redo: bool
    start_from: str | None


@dataclass(frozen=True)
class TrainOptions(ModelOptions):
    tasks: tuple[TaskRequest, ...]
    training: TrainingFlags
    out: Path
    data_dir: str | None
    split: str
    rows: int | None
    digest: str  # by which a run knows the command that was stopped


@dataclass(frozen=True)
class EvaluateOptions(ModelOptions):
    run: Path
    tasks: dict[str, Files | None]
    columns: Columns
    split: str | None
    rows: int | str | None
    route: bool
    context_only: bool
    data_dir: str | None
    method: str | None
    replace: bool


@dataclass(frozen=True)
class AskOptions(ModelOptions):
    run: Path
    task: str | None
    context: str | None
    file: Path | None
    question: str
    columns: Columns
    out: Path | None
    confidence: bool
    seed: int | None
    method: str | None


@dataclass(frozen=True)
class ReportOptions:
    runs: tuple[tuple[str | None, list[Path]], ...]
    format: str
    plots: Path | None
    plot: Path | None
    scores: Path | None
    brief: bool


def program(name: str) -> str:
    """How the user starts the script of that name."""
    return f"lifelong-gpt {name}" if PACKAGE else f"python {name}.py"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A program that calls us gets an exception, not an exit."""
        raise UserError(f"{message}. See {self.prog} --help")


def path(text: str) -> Path:
    """A shell expands ~ only at the start of a word, and Python never."""
    return Path(os.path.expanduser(text))


def count_or_all(text: str) -> float | str:
    return text if text == "all" else count(text)


def pool(text: str) -> tuple[str | None, list[Path]]:
    name, equals, runs = text.partition("=")
    if not (name and equals) or path(text).exists():
        return None, [path(text)]
    return name, [path(run) for run in ([runs] if path(runs).exists() else runs.split(","))]


def columns(text: str) -> Columns:
    try:
        return parse_columns(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_shared_flags(parser: argparse.ArgumentParser, top_k: str = "1, or 20 for the paper's recipe") -> None:
    add = parser.add_argument
    add("--top-k", type=count, metavar="K", help="draw each token of an answer from the K likeliest; "
        f"1 is greedy (default: {top_k})")  # fmt: skip
    add("--model", metavar="NAME_OR_FOLDER", help="the backbone: a name on Hugging Face, such as distilgpt2, "
        "or a folder (default: the run's, or gpt2)")  # fmt: skip
    add("--device", metavar="D", help="cpu, cuda, cuda:1, mps... (default: cuda if there is one, or cpu)")


METHOD_HELP = "the file of the run's method, if that has modules of its own and is no example (default: none is needed)"
DATA_DIR_HELP = "where the data sets are, or go (default: $LIFELONG_DATA, the run's, or the user's cache)"


def stream_parser(script: str, description: str, folder: str, redo_help: str) -> argparse.ArgumentParser:
    """The flags that train.py and lamol.py have in common."""
    parser = Parser(program(script), description=description)
    add = parser.add_argument
    data = parser.add_mutually_exclusive_group()
    add("--tasks", nargs="+", required=True, metavar="TASK", help="the tasks, in the order to learn them: "
        f"{', '.join(CORPORA)}, or your own as FILE, FOLDER, NAME=FILE or NAME=TRAIN,TEST")  # fmt: skip
    add("--out", type=path, metavar="RUN", help="the run folder "
        f"(default: runs/{folder}[-RECIPE][-sample][-partsN][-limitN][-seedS])")  # fmt: skip
    data.add_argument("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    data.add_argument("--sample", action="store_true", help="use the small bundled data (default: the real data)")
    recipes = ("fast", "paper", "best", "small") if script == "train" else ("fast", "paper")
    add("--recipe", choices=recipes, help="whose settings, or ours for which aim (default: fast)")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=epochs, metavar="E", help="passes over each task's examples (default: the recipe's)")
    length("--steps", type=steps, metavar="N", help="exactly N for each task (default: by the epochs)")
    add("--lr", type=rate, metavar="X", help="the peak learning rate (default: the recipe's)")
    add("--batch-size", type=count, metavar="B", help="examples in a step (default: the recipe's)")
    add("--limit", type=count, metavar="N", help="use about N examples of each split (default: all)")
    add("--rows", type=count, metavar="N", help="score only about N examples of each task (default: all)")
    add("--draw", type=bounded(int, 10**6, or_zero=True), metavar="D", help="mark the data as draw D of its tasks, "
        "which the report pools with other draws (default: runs on other data stay apart)")  # fmt: skip
    add("--seed", type=int, default=0, metavar="S", help="with a task's name, fixes its random numbers (default: 0)")
    add("--split", choices=("dev", "test"), default="test", help="the split to score (default: test)")
    add("--redo", nargs="+", action="extend", default=[], metavar="TASK", help=redo_help)
    add_shared_flags(parser)
    add = parser.add_argument_group("for your own tasks").add_argument
    add("--columns", type=columns, default={}, metavar="ROLES", help="such as context=mr,answer=ref, or for a file "
        "without a header context=1,question=2,answer=3 (default: by the columns' names)")  # fmt: skip
    add("--labels", choices=("closed", "open"), help="whether an answer has to be one of those in the training "
        "data (default: closed for a column of labels, or if few answers occur only once)")  # fmt: skip
    add("--metric", choices=("em", "macro_f1", "token_f1", "nf1"), help="the main metric (default: em for closed "
        "labels, or else token_f1)")  # fmt: skip
    add("--parts", type=bounded(int, 1000), metavar="N", help="cut each task by its labels into N tasks, NAME-1 to "
        "NAME-N, and score each stage with no task named too (default: leave it whole)")  # fmt: skip
    add("--answer-tokens", type=count, metavar="N", help="the most tokens in an answer that is no label "
        "(default: 8 more than the longest in the training data)")  # fmt: skip
    return parser


def cut_into_parts(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    """Put the names of each task's parts in place of its own."""
    if ours := [task for task in flags.tasks if task in CORPORA]:
        parser.error(f"--parts needs closed labels, and {ours[0]} has open answers; add it in a command of its own")
    parts = {task: [f"{task}-{number}" for number in range(1, flags.parts + 1)] for task in flags.tasks}
    flags.files = {part: files for task, files in flags.files.items() for part in parts[task]}
    flags.tasks = [part for task in flags.tasks for part in parts[task]]
    flags.redo = [part for task in flags.redo for part in parts.get(task, [task])]


def command_digest(flags: argparse.Namespace) -> str:
    """Stopped runs hold this, so a flag that was added later must not change it."""
    later = ("recipe_named", "parts")  # the names of the tasks tell the parts
    unset = ("start_from", "steps", "rows", "draw", "method")  # unless they are given
    given = {name: v for name, v in vars(flags).items() if name not in later and (v is not None or name not in unset)}
    return text_digest(repr(argparse.Namespace(**given)))


def request_for(task: str, given: Json) -> TaskRequest:
    part = (int(task.rpartition("-")[2]), given["parts"]) if given["parts"] else None
    of_task = {"name": task, "files": given["files"].get(task), "part": part, "is_redo": task in given["redo"]}
    return build(TaskRequest, given | of_task | {"own": build(OwnOptions, given)})


def check_stream(parser: argparse.ArgumentParser, flags: argparse.Namespace, method: Method, name: str) -> TrainOptions:
    """Refuse flags that make no sense together, and name the run folder if the user has not."""
    flags.recipe_named = bool(flags.recipe)  # a stopped task may have another
    flags.recipe = flags.recipe or "fast"
    parsed = [parse_task(word) for word in flags.tasks]
    names = {word: task for word, (task, _) in zip(flags.tasks, parsed, strict=True)}
    flags.tasks = [task for task, _ in parsed]
    flags.files = {task: files for task, files in parsed if files}
    flags.redo = [names.get(word, word) for word in flags.redo]
    if flags.parts:
        cut_into_parts(parser, flags)
    for task in flags.tasks:
        if sum(same_name(task, other) for other in flags.tasks) > 1:
            parser.error(f"--tasks names {task} twice; name each task once, or tell them apart with NAME=FILE")
    if set(flags.tasks) <= set(CORPORA) and any((flags.columns, flags.labels, flags.metric, flags.answer_tokens)):
        parser.error("--columns, --labels, --metric and --answer-tokens are for your own tasks, and --tasks has none")
    for task in flags.redo:
        if task not in flags.tasks:
            parser.error(f"--redo {task} needs {task} among --tasks")
    marks = {
        flags.recipe: flags.recipe != "fast",
        "sample": flags.sample,
        f"parts{flags.parts}": flags.parts,
        f"limit{flags.limit}": flags.limit,
        f"seed{flags.seed}": flags.seed,
    }
    flags.out = flags.out or Path("runs", "-".join([name, *(mark for mark, used in marks.items() if used)]))
    given = {"start_from": None} | vars(flags) | ({"top_k": None} if "top_k" in method.recipe_settings else {})
    training = build(TrainingFlags, given | {"method": method, "overrides": build(Overrides, given)})
    requests = [request_for(task, given) for task in flags.tasks]
    return build(TrainOptions, given | {"tasks": requests, "training": training, "digest": command_digest(flags)})


def train_flags(argv: Sequence[str] | None) -> TrainOptions:
    about, redo = "Learn a stream of tasks, each in its own adapters.", "train a finished task again (default: skip it)"
    parser = stream_parser("train", about, "METHOD[-widthsA-F]", redo)
    parser.add_argument("--widths", type=width, nargs=2, metavar=("A", "F"), help="the adapters' widths after "
        "attention and after the feed-forward network, where 0 leaves one out (default: 256 384)")  # fmt: skip
    parser.add_argument("--start-from", metavar="TASK", help="new adapters begin as a copy of this task's, "
        "which stay as they are (default: they begin afresh)")  # fmt: skip
    parser.add_argument("--method", metavar="METHOD", help="a file that has a lifelong(), by its name in examples/ or "
        "its path. Constants and fields of the recipe may follow, as in ewc:STRENGTH=10,lr=1e-4, and vote=True lets "
        "the router vote on labels (default: the paper's adapters, with that vote)")  # fmt: skip
    flags = parser.parse_args(argv)
    check_widths(flags.widths)
    method = load_method(flags.method) if flags.method else of_script(ADAPTERS)
    if (flags.widths or flags.start_from) and not hasattr(method.fast, "widths"):
        parser.error(f"{method.name} has no adapters; leave out --widths and --start-from")
    name = tidy(method.word)
    is_usual = not flags.widths or tuple(flags.widths) == PAPER.widths
    return check_stream(parser, flags, method, name if is_usual else "{}-widths{}-{}".format(name, *flags.widths))


def lamol_flags(argv: Sequence[str] | None) -> TrainOptions:
    about, redo = "Learn a stream of tasks in one model.", "start a half-trained task again (default: resume it)"
    parser = stream_parser("lamol", about, "METHOD[-real]", redo)
    add = parser.add_argument
    add("--method", choices=OF_LAMOL, default=OF_LAMOL[0], help="LAMOL, or one of its bounds: "
        "one task after another without replay, or all tasks at once (default: lamol)")  # fmt: skip
    add("--gamma", type=factor, metavar="G", help="examples to replay for each new one (default: 0.2)")
    add("--lambda", type=factor, metavar="L", dest="lm_weight", help="the weight of the language-model "
        "loss (default: 0.2)")  # fmt: skip
    add("--real", action="store_true", default=None, help="replay real examples (default: sampled ones)")
    flags = parser.parse_args(argv)
    if flags.method != OF_LAMOL[0] and (flags.gamma, flags.lm_weight, flags.real) != (None, None, None):
        parser.error(f"--method {flags.method} replays nothing; leave out --gamma, --lambda and --real")
    return check_stream(parser, flags, of_script(flags.method), f"{flags.method}-real" if flags.real else flags.method)


def evaluate_flags(argv: Sequence[str] | None) -> EvaluateOptions:
    parser = Parser(program("evaluate"), description="Score a run's tasks afresh.")
    add = parser.add_argument
    add("run", type=path, metavar="RUN", help="a run folder")
    add("--tasks", nargs="+", default=[], metavar="TASK", help="the tasks to score: NAME on the rows that the run "
        "keeps, or NAME=FILE on those of a file (default: all that the run knows)")  # fmt: skip
    add("--columns", type=columns, default={}, metavar="ROLES", help="those of such a file (default: as in training)")
    add("--rows", type=count_or_all, metavar="N", help="score about N examples of each task, or all (default: as many "
        "as for the stored score)")  # fmt: skip
    add("--split", choices=("dev", "test"), help="the split to score (default: that of the stored score, or test)")
    add("--route", action="store_true", help="name no task, as in ask.py, and show the confusion (default: name it)")
    add("--context-only", action="store_true", help="route without the question, which can give the task away "
        "(default: with it)")  # fmt: skip
    add("--data-dir", metavar="DIR", help="score the built-in tasks on the files there (default: on the kept rows)")
    add("--replace", action="store_true", help="have results.json show these scores, even if they are of other rows "
        "or an edit of the code has changed them (default: it keeps its own)")  # fmt: skip
    add("--method", metavar="FILE", help=METHOD_HELP)
    add_shared_flags(parser, top_k="that of the stored score")
    flags = parser.parse_args(argv)
    flags.route |= flags.context_only
    flags.tasks = dict(map(parse_task, flags.tasks))
    if flags.columns and not any(flags.tasks.values()):
        parser.error("--columns needs a file in --tasks")
    if flags.replace and flags.context_only:
        parser.error("results.json never shows the scores of --context-only; leave out --replace")
    return build(EvaluateOptions, vars(flags))


def ask_flags(argv: Sequence[str] | None) -> AskOptions:
    parser = Parser(program("ask"), description="Answer one input, a file of them, or each line of standard input.")
    add = parser.add_argument
    inputs = parser.add_mutually_exclusive_group()
    add("run", type=path, metavar="RUN", help="a run folder")
    add("--task", help="the task (default: found for each input)")
    inputs.add_argument("--context", metavar="TEXT", help="one input (default: standard input, line by line)")
    inputs.add_argument("--file", type=path, metavar="INPUTS", help="inputs as plain lines, CSV, TSV, JSON, JSON Lines "
        "or SQuAD (default: standard input)")  # fmt: skip
    add("--question", default="", metavar="TEXT", help="for inputs without one (default: the task's own, if any)")
    add("--columns", type=columns, default={}, metavar="ROLES", help="those of --file, such as context=mr, or "
        "without a header context=1,question=2 (default: by the columns' names)")  # fmt: skip
    add("--out", type=path, metavar="FILE", help="where --file's answers go: as a table if it ends in .csv or .tsv, "
        "or else as JSON Lines (default: standard output)")  # fmt: skip
    add("--confidence", action="store_true", help="add to each result a number from 0 to 1, which is low for likely "
        "mistakes and for inputs of no task (default: leave it out)")  # fmt: skip
    add("--seed", type=int, metavar="S", help="fixes the draws of --top-k (default: the task's own)")
    add("--method", metavar="FILE", help=METHOD_HELP)
    add_shared_flags(parser, top_k="1")
    flags = parser.parse_args(argv)
    if (flags.out or flags.columns) and not flags.file:
        parser.error("--out and --columns need --file")
    return build(AskOptions, vars(flags))


def report_flags(argv: Sequence[str] | None) -> ReportOptions:
    parser = Parser(program("report"), description="Print tables from runs, with the paper's figures beside ours.")
    add = parser.add_argument
    add("runs", nargs="+", type=pool, metavar="RUN", help="run folders, their results.json, or saved comparisons. "
        "NAME=RUN,RUN pools some by hand, in a row of that name")  # fmt: skip
    add("--format", choices=("markdown", "csv", "latex"), default="markdown", help="of the tables (default: markdown)")
    add("--plots", type=path, metavar="DIR", help="draw plots into DIR; needs matplotlib (default: no plots)")
    add("--plot", type=path, metavar="FILE", help="draw the methods side by side in one picture (default: none)")
    add("--brief", action="store_true", help="print only the table that compares methods (default: all)")
    add("--scores", type=path, metavar="FILE", help="write every score into one plain CSV (default: none)")
    return build(ReportOptions, vars(parser.parse_args(argv)))


def as_words(**flags: object) -> list[str]:
    """batch_size=8, sample=True, widths=(4, 6) -> --batch-size=8 --sample --widths 4 6"""
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            value = ",".join(f"{key}={part}" for key, part in value.items())
        if isinstance(value, list | tuple):
            words += [flag, *map(str, value)]
        elif value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    return words


def command_line(script: str, *words: object) -> str:
    """A command that can be pasted into this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return f"{program(script)} {join(map(str, words))}"
