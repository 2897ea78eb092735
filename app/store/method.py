"""A method is any file that has a lifelong(). A run folder holds its name, its settings and its digest: no code."""

import ast
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from adapter import plugged_in
from app.store.code import PROJECT, digest_of
from app.store.file_format import BUILT_IN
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

    def afresh(self) -> "Method":
        """With nothing left of what its functions have done to their globals."""
        return read_method(self.path, self.settings) if self.path else self


def built_in(name: str) -> Method:
    """Also stands for a method whose weights need none of its code."""
    return Method(name, sys.modules[(LamolRecipe if name in BUILT_IN[1:] else Recipe).__module__])


def spelt(name: str, settings: Mapping[str, Any]) -> str:
    """As --method takes it."""
    words = [f"{key}={value!r}".replace(", ", ",") for key, value in sorted(settings.items())]
    return f"{name}:{','.join(words)}" if words else name


def parse_word(word: str) -> tuple[str, dict[str, Any]]:
    """ewc:STRENGTH=10,lr=1e-4 -> "ewc", {"STRENGTH": 10, "lr": 0.0001}"""
    if "=" not in word or os.path.isfile(word):
        return word, {}
    name, _, settings = word.rpartition(":")
    try:
        call = ast.parse(f"f({settings})", mode="eval").body
        if name and isinstance(call, ast.Call) and not call.args:
            return name, {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        pass
    raise UserError(f"{word} has settings that cannot be read. Write them as in ewc:STRENGTH=10,lr=1e-4.")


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


def cannot_be_meant(key: str, value: Any, usual: Any) -> UserError:
    return UserError(f"The setting {key}={value!r} cannot be meant. Give a value such as {key}={usual!r}.")


def run_file(path: Path, settings: Mapping[str, Any]) -> tuple[ModuleType, list[ModuleType]]:
    """A constant gets its value where it is assigned, so that whatever the file derives from it follows."""
    module = ModuleType("<method>")
    module.__file__ = str(path)
    try:
        tree = ast.parse(path.read_bytes(), path)
        for node in tree.body:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if isinstance(target, ast.Name) and target.id in settings:
                    value, usual = settings[target.id], getattr(node.value, "value", None)
                    if isinstance(usual, int | float) and not isinstance(value, int | float):
                        raise cannot_be_meant(target.id, value, usual)
                    node.value = ast.parse(repr(value), mode="eval").body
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


def can_replace(value: Any, usual: Any) -> bool:
    if isinstance(usual, tuple):
        return isinstance(value, tuple) and len(value) == len(usual) and all(map(can_replace, value, usual))
    if type(usual) in (int, float):
        return type(value) in (int, type(usual)) and 0 <= value < float("inf")
    return usual is None or type(value) is type(usual)


def check_recipe(method: Method) -> None:
    if not {each.name for each in fields(Recipe)} <= set(getattr(method.fast, "__dataclass_fields__", ())):
        raise UserError(f"FAST in {method.path} is no recipe. Make it from train.py's, or give it another name.")
    for key, value in method.recipe_settings.items():
        usual = 100 if key == "steps" else getattr(method.fast, key)
        if not can_replace(value, usual) or (value == 0 and key in ("epochs", "steps", "batch_size", "share", "top_k")):
            raise cannot_be_meant(key, value, usual)


def read_method(path: Path, settings: Mapping[str, Any]) -> Method:
    module, helpers = run_file(path, settings)
    if not callable(getattr(module, "lifelong", None)):
        raise UserError(f"{path} has no lifelong(), so it is no method. Write one, or name another file.")
    name = next((name for script, name in SCRIPT_METHODS.items() if script.resolve() == path), None)
    method = Method(name or path.stem + ".py" * (path.stem in BUILT_IN), module, settings, path=path)
    check_recipe(method)
    for key in sorted(settings.keys() - method.recipe_settings.keys()):
        homes = [vars(each) for each in helpers if each is module or vars(each) is method.home]
        if not any(key in home for home in homes):
            raise UserError(f"{key} is neither a constant in {path} nor a field of its recipe. Check its spelling.")
        for home in homes:
            home[key] = settings[key]
    if name:
        return method
    digest = digest_of(Path(str(each.__file__)) for each in helpers)
    hooks = tuple(filter(method.hook, HOOKS))
    return replace(method, stamp=MethodStamp(method.name, digest, path.parent == EXAMPLES.resolve(), hooks))


def load_method(word: str) -> Method:
    """The one that a user names."""
    name, settings = parse_word(word)
    return read_method(find_file(name), settings)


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
