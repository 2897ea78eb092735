"""A method is any file that has a lifelong(). A run folder holds its name, its settings and its digest: no code."""

import ast
import copy
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from adapter import plugged_in
from app.store.code import PROJECT, digest_of
from app.store.file_format import BUILT_IN
from app.store.method_settings import (
    SETTER,
    blaming,
    cannot_be_meant,
    check_constant,
    names_used,
    parse_word,
    spelt,
    with_setters,
)
from evaluate import predict
from lamol import LamolRecipe
from plumbing.errors import UserError
from train import Recipe

EXAMPLES = PROJECT / "examples"
SCRIPT_METHODS = {PROJECT / "train.py": "adapters", PROJECT / "lamol.py": "lamol"}
HOOKS = ("blank", "plugged_in", "predict")  # what a method may add, and its weights are then of no use without
IMPORTING = threading.RLock()  # all threads have one sys.modules


@dataclass(frozen=True)
class MethodStamp:
    """What a task's file says of a method that is not built in."""

    name: str
    digest: str
    is_example: bool
    hooks: tuple[str, ...]


@dataclass(frozen=True)
class Method:
    name: str
    module: ModuleType
    settings: Mapping[str, Any] = field(default_factory=dict)  # constants of its file, and fields of its recipe
    stamp: MethodStamp | None = None  # None for those that are built in
    path: Path | None = None  # None unless its file was run for this command
    vote: bool | None = None  # the setting of that name, which is the run folder's concern and not the file's
    names_used: frozenset[str] = frozenset()  # by its file, and by that of its lifelong()

    @property
    def word(self) -> str:
        return spelt(self.name, {**self.settings, **({} if self.vote is None else {"vote": self.vote})})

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
        return (self.home | vars(self.module)).get("FAST", built_in("adapters").module.FAST)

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


def built_in(name: str) -> Method:
    """Also stands for a method whose weights need none of its code."""
    return Method(name, sys.modules[(LamolRecipe if name in BUILT_IN[1:] else Recipe).__module__])


def find_file(name: str) -> Path:
    script = "train" if name == "adapters" else name
    for path in (Path(os.path.expanduser(name)), EXAMPLES / f"{name}.py", PROJECT / f"{script}.py"):
        if os.path.isfile(path):
            return path.resolve()
    place = f"Put yours into {EXAMPLES}, or give" if EXAMPLES.is_dir() else "Give"
    raise UserError(f"There is no file {name} that has a lifelong(). {place} its path.")


@contextmanager
def own_imports(folder: Path) -> Iterator[list[ModuleType]]:
    """Inside, files of examples/ and of `folder` are imported anew, so that two methods never share their constants.

    Afterwards, the list holds those modules.
    """
    helpers: list[ModuleType] = []
    with IMPORTING:
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "examples"}
        known = set(sys.modules)
        sys.path.append(str(folder))
        try:
            yield helpers
        finally:
            sys.path.pop()
            for name in sorted(sys.modules.keys() - known):
                file = getattr(sys.modules[name], "__file__", None)
                if file and Path(file).resolve().parent in (EXAMPLES.resolve(), folder):
                    helpers.append(sys.modules.pop(name))
            sys.modules.update(hidden)


def run_file(
    path: Path, setter: Callable[[str, Any], Any], keys: Collection[str]
) -> tuple[ModuleType, list[ModuleType]]:
    """The constants of these `keys` get their values from the `setter`."""
    module = ModuleType("<method>")
    vars(module).update({"__file__": str(path), SETTER: setter})
    try:
        tree = with_setters(ast.parse(path.read_bytes(), path), keys)
        with own_imports(path.parent) as helpers:
            sys.modules[module.__name__] = module  # where a dataclass looks for it
            exec(compile(tree, path, "exec"), vars(module))
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}. Mend that line.") from None
    except ImportError as error:
        cure = (
            "write ours as in `from lifelong_gpt.train import fit`" if "." in Recipe.__module__ else "mend the import"
        )
        raise UserError(f"{path} cannot be run: {error}. Install what it needs, or {cure}.") from None
    return module, helpers


def read_method(path: Path, settings: Mapping[str, Any]) -> Method:
    def users_value(key: str, usual: Any) -> Any:
        check_constant(key, settings[key], usual)
        return copy.deepcopy(settings[key])  # the method may change a list

    module, helpers = run_file(path, users_value, settings)
    if not callable(getattr(module, "lifelong", None)):
        raise UserError(f"{path} has no lifelong(), so it is no method. Write one, or name another file.")
    name = next((name for script, name in SCRIPT_METHODS.items() if script.resolve() == path), None)
    method = Method(name or path.stem + ".py" * (path.stem in BUILT_IN), module, settings, path=path)
    if not {each.name for each in fields(Recipe)} <= set(getattr(method.fast, "__dataclass_fields__", ())):
        raise UserError(f"FAST in {method.path} is no recipe. Make it from train.py's, or give it another name.")
    homes = [vars(each) for each in helpers if each is module or vars(each) is method.home]
    for key in sorted(method.constants):
        if not any(key in home for home in homes):
            raise UserError(f"{key} is neither a constant in {path} nor a field of its recipe. Check its spelling.")
        for home in homes:
            home[key] = users_value(key, home.get(key))
    method = replace(method, names_used=names_used(Path(home["__file__"]) for home in homes))
    if name:
        return method
    digest = digest_of(Path(str(each.__file__)) for each in helpers)
    hooks = tuple(filter(method.hook, HOOKS))
    return replace(method, stamp=MethodStamp(method.name, digest, path.parent == EXAMPLES.resolve(), hooks))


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
        return built_in(stamp.name)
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
