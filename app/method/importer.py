"""Running a method's file and its helpers, as modules that belong to that method alone."""

import ast
import builtins
import sys
from collections.abc import Sequence
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from app.method.code import ADDITIONS, EXAMPLES, PACKAGE, PROJECT, SCRIPTS

OURS = {PACKAGE} if PACKAGE else {*SCRIPTS, *ADDITIONS, "api", "ask", "report", "app", "plumbing"}


def locate(root: Path, name: str) -> Path | None:
    """The file of a module, or the folder of a package that has no file."""
    place = root.joinpath(*name.split("."))
    files = filter(Path.is_file, [place / "__init__.py", place.with_name(f"{place.name}.py")])
    return next(files, place if place.is_dir() else None)


def parsed(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), path)


class Importer:
    """The `import` of one method. Its helpers are the files beside it or below it, and those of examples/.

    They never enter sys.modules, so two methods share neither a constant nor a helper of the same name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.modules: dict[str, ModuleType] = {}

    def place_of(self, name: str) -> Path | None:
        """None for all that is no helper."""
        top = name.partition(".")[0]
        if top == "examples" and EXAMPLES.is_dir():
            return locate(PROJECT, name)
        if not top or top in OURS or top in sys.stdlib_module_names or not (place := locate(self.folder, top)):
            return None
        hides_a_library = place.is_dir() and getattr(find_spec(top), "origin", None)
        return None if hides_a_library else locate(self.folder, name)

    def files_of(self, path: Path) -> list[Path]:
        """That file, and every helper that it may import, also inside a function."""
        found = [(path, "")]  # each with its package
        for file, package in found:
            for node in ast.walk(parsed(file)):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    new = (self.file_and_package(name) for name in imported_by(node, package))
                    found += [each for each in dict.fromkeys(new) if each and each not in found]
        return [file for file, _ in found]

    def file_and_package(self, name: str) -> tuple[Path, str] | None:
        place = self.place_of(name)
        return (place, package_of(name, place)) if place and place.is_file() else None

    def run(self, name: str, path: Path, tree: ast.Module, **names: object) -> ModuleType:
        module = self.modules[name] = ModuleType("<method>")
        own_builtins = vars(builtins) | {"__import__": self.imported}
        vars(module).update(names, __file__=str(path), __package__=package_of(name, path), __builtins__=own_builtins)
        sys.modules[module.__name__] = module  # where a dataclass looks for it
        exec(compile(tree, path, "exec"), vars(module))
        return module

    def load(self, name: str) -> ModuleType:
        package, _, last = name.rpartition(".")
        parent = self.load(package) if package else None
        if name not in self.modules:
            if not (place := self.place_of(name)):
                raise ModuleNotFoundError(f"No module named {name!r}")
            module = self.run(name, place, parsed(place) if place.is_file() else ast.parse(""))
            if parent:
                setattr(parent, last, module)
        return self.modules[name]

    def imported(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> ModuleType:
        whole = resolve_name("." * level + name, globals["__package__"]) if level else name
        if not self.place_of(top := whole.partition(".")[0]):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = self.load(whole)
        for part in fromlist or ():
            if not hasattr(module, part) and self.place_of(f"{whole}.{part}"):
                self.load(f"{whole}.{part}")
        return module if fromlist else self.modules[top]


def package_of(name: str, place: Path) -> str:
    return name if place.is_dir() or place.stem == "__init__" else name.rpartition(".")[0]


def imported_by(node: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    """The names that may be modules: `from a.b import c` gives a, a.b and a.b.c."""
    start = (
        f"{resolve_name('.' * node.level + (node.module or ''), package)}." if isinstance(node, ast.ImportFrom) else ""
    )
    names = [(start + alias.name).split(".") for alias in node.names]
    return [".".join(parts[:end]) for parts in names for end in range(1, len(parts) + 1)]
