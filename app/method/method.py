"""A method is any file that has a lifelong(). This file alone knows the names of those in train.py and lamol.py."""

import copy
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from adapter import plugged_in
from app.method.code import EXAMPLES, PACKAGE, PROJECT, digest_of
from app.method.importer import Importer, parsed
from app.method.settings import (
    SETTER,
    blaming,
    cannot_be_meant,
    check_constant,
    names_used,
    parse_word,
    spelt,
    with_setters,
)
from data import Task
from evaluate import Learnt, predict
from lamol import LamolRecipe
from plumbing.errors import UserError
from train import FAST, Recipe

ADAPTERS = "adapters"  # the paper's method
OF_LAMOL = ("lamol", "finetune", "multitask")  # that script's method, and its two bounds
BY_SCRIPT = {PROJECT / "train.py": ADAPTERS, PROJECT / "lamol.py": "lamol"}
HOOKS = ("blank", "plugged_in", "predict")  # what a method may add, and its weights are then of no use without


@dataclass(frozen=True)
class MethodStamp:
    """What a task's card says of a method that is none of the scripts'. A run folder holds no code."""

    name: str
    digest: str
    is_example: bool
    hooks: tuple[str, ...]


@dataclass(frozen=True)
class Method:
    name: str
    module: ModuleType
    settings: Mapping[str, Any] = field(default_factory=dict)  # constants of its file, and fields of its recipe
    stamp: MethodStamp | None = None  # None for the scripts, whose digest every card has
    path: Path | None = None  # None unless its file was run for this command
    vote: bool | None = None  # the setting of that name, which is the run folder's concern and not the file's
    names_used: frozenset[str] = frozenset()  # by its file, and by that of its lifelong()

    @property
    def word(self) -> str:
        return spelt(self.name, {**self.settings, **({} if self.vote is None else {"vote": self.vote})})

    @property
    def called(self) -> str | None:
        """Its name in --method of train.py, if that has named it."""
        return (self.name if self.stamp else self.path.stem) if self.path else None

    @property
    def is_all_at_once(self) -> bool:
        return self.name == "multitask"

    @property
    def trains_the_model(self) -> bool:
        """As far as that is known without running it."""
        return self.name in OF_LAMOL

    @property
    def usually_votes(self) -> bool:
        """A method that is named has to answer by itself. LAMOL has no router, and is stored as lamol.py stores it."""
        return not self.path or self.trains_the_model

    @property
    def lifelong(self) -> Callable[..., Iterable[Learnt]]:
        return self.module.all_at_once if self.is_all_at_once else self.module.lifelong

    def recipe(self, kind: str, task: Task, n_examples: int | None) -> Recipe:
        """`n_examples` are those of all the tasks that are learnt with it. With None, the data changes nothing."""
        script = (of_script(ADAPTERS) if self.stamp else self).module
        if kind == "paper":
            recipe = script.PAPER
        elif self.name not in OF_LAMOL:
            recipe = (script.fast_recipe if n_examples else script.written_recipe)(
                task, **{kind: True} if kind != "fast" else {}
            )
        elif kind == "fast":
            recipe = script.fast_recipe(task.name, n_examples or sys.maxsize, not self.is_all_at_once)
        else:
            raise UserError(f"--recipe {kind} would change nothing, since LAMOL has only the recipes fast and paper.")
        if self.name in OF_LAMOL[1:]:
            return replace(recipe, lm_weight=0.0, gamma=0.0)
        return self.with_own_fast(recipe) if self.stamp else recipe

    def with_own_fast(self, usual: Recipe) -> Recipe:
        """A file's FAST counts where it differs from train.py's. All else, and the steps, are what the adapters get."""
        own, ours = vars(self.fast), vars(FAST)
        same = [key for key in own if key in ours and (own[key] == ours[key] or key in ("epochs", "batch_size"))]
        return replace(self.fast, **{key: vars(usual)[key] for key in same})

    def hook(self, name: str) -> Any:
        """The file's own function of that name, if it has one. To import ours is not to have one."""
        function = getattr(self.module, name, None)
        return function if callable(function) and function not in (plugged_in, predict) else None

    @property
    def plugged_in(self) -> Any:
        return self.hook("plugged_in") or plugged_in

    @property
    def home(self) -> dict[str, Any]:
        """The globals of its lifelong(), which the file may have taken from another."""
        return getattr(self.module.lifelong, "__globals__", {})

    @property
    def fast(self) -> Recipe:
        """Its own FAST, or else train.py's."""
        return (self.home | vars(self.module)).get("FAST", of_script(ADAPTERS).module.FAST)

    @property
    def recipe_settings(self) -> dict[str, Any]:
        return {each.name: self.settings[each.name] for each in fields(self.fast) if each.name in self.settings}

    @property
    def constants(self) -> dict[str, Any]:
        return without(self.settings, self.recipe_settings)

    @property
    def values(self) -> dict[str, Any]:
        """Of all that a setting can name."""
        return self.home | vars(self.module) | vars(self.fast)

    def afresh(self, unset: Collection[str] = ()) -> "Method":
        """With nothing left of what its functions have done to their globals."""
        return read_method(self.path, without(self.settings, unset)) if self.path else self


def of_script(name: str) -> Method:
    """As the script is imported. That also stands for a method whose weights need none of its code."""
    return Method(name, sys.modules[(LamolRecipe if name in OF_LAMOL else Recipe).__module__])


def find_file(name: str) -> Path:
    script = "train" if name == ADAPTERS else name
    for path in (Path(os.path.expanduser(name)), EXAMPLES / f"{name}.py", PROJECT / f"{script}.py"):
        if path.suffix == ".py" and os.path.isfile(path):
            return path.resolve()
    place = f"Put yours into {EXAMPLES}, or give" if EXAMPLES.is_dir() else "Give"
    raise UserError(f"There is no file {name} that ends in .py and has a lifelong(). {place} its path.")


def read_method(path: Path, settings: Mapping[str, Any]) -> Method:
    def users_value(key: str, usual: Any) -> Any:
        check_constant(key, settings[key], usual)
        return copy.deepcopy(settings[key])  # the method may change a list

    importer = Importer(path.parent)
    try:
        digest = digest_of(importer.files_of(path))
        module = importer.run("", path, with_setters(parsed(path), settings), **{SETTER: users_value})
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}. Mend that line.") from None
    except ImportError as error:
        cure = f"write ours as in `from {PACKAGE}.train import fit`" if PACKAGE else "mend the import"
        raise UserError(f"{path} cannot be run: {error}. Install what it needs, or {cure}.") from None
    if not callable(getattr(module, "lifelong", None)):
        raise UserError(f"{path} has no lifelong(), so it is no method. Write one, or name another file.")
    name = next((name for script, name in BY_SCRIPT.items() if script.resolve() == path), None)
    method = Method(name or path.stem + ".py" * (path.stem in (ADAPTERS, *OF_LAMOL)), module, settings, path=path)
    if not {each.name for each in fields(Recipe)} <= set(getattr(method.fast, "__dataclass_fields__", ())):
        raise UserError(f"FAST in {method.path} is no recipe. Make it from train.py's, or give it another name.")
    homes = [vars(each) for each in importer.modules.values() if each is module or vars(each) is method.home]
    for key in sorted(method.constants):
        if not any(key in home for home in homes):
            raise UserError(f"{key} is neither a constant in {path} nor a field of its recipe. Check its spelling.")
        for home in homes:
            home[key] = users_value(key, home.get(key))
    stamp = MethodStamp(method.name, digest, path.parent == EXAMPLES.resolve(), tuple(filter(method.hook, HOOKS)))
    return replace(method, stamp=None if name else stamp, names_used=names_used(Path(h["__file__"]) for h in homes))


def without(settings: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def load_method(word: str) -> Method:
    """The one that a user names."""
    name, settings = parse_word(word)
    if not isinstance(vote := settings.pop("vote", None), bool | None):
        raise cannot_be_meant("vote", vote, True)
    path = find_file(name)
    with blaming(name, settings, lambda keys: read_method(path, without(settings, keys)).values):
        return replace(read_method(path, settings), vote=vote)


def method_to_open(folder: Path, stamp: MethodStamp, settings: Mapping[str, Any], word: str | None) -> Method:
    """Anybody can have written the folder, so it may choose among examples/ alone. Any other file the user names."""
    if not stamp.hooks:
        return of_script(stamp.name)
    examples = {path.stem: path.resolve() for path in EXAMPLES.glob("*.py") if stamp.is_example}
    path = find_file(parse_word(word)[0]) if word else examples.get(stamp.name)
    if not path:
        raise UserError(
            f"{folder} is of no use without the code of its method, {stamp.name}, and a folder is never trusted to "
            "choose a file to run. Give that file's path with --method."
        )
    method = read_method(path, settings)
    if lacking := [hook for hook in stamp.hooks if not method.hook(hook)]:
        raise UserError(f"{path} has no {lacking[0]}(), which {folder} needs. Give --method the file that trained it.")
    return replace(method, name=stamp.name)  # the file may have another name by now
