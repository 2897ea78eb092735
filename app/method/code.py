"""Digests of the code, which tell that it was edited. Whether an edit matters, only its results can tell."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from gpt2 import GPT2
from plumbing.files import text_digest

PROJECT = Path(inspect.getfile(GPT2)).parent
EXAMPLES = PROJECT / "examples"
PACKAGE = GPT2.__module__.rpartition(".")[0]  # empty, unless the scripts are installed
SCRIPTS = ("gpt2", "adapter", "data", "train", "evaluate", "lamol")
ADDITIONS = ("route", "speed")


def syntax(node: object) -> Iterator[object]:
    """Without docstrings and empty parts. Unlike ast.dump(), it is the same in every version of Python."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if isinstance(node, ast.Constant):
        yield from [ascii(node.value)] * (node.value != "")  # Python 3.12 adds empty texts to some f-strings
    elif isinstance(node, list):
        yield from (part for each in node for part in syntax(each))
    elif isinstance(node, str):
        yield node.removeprefix("lifelong_gpt.")  # which installing puts before our imports
    elif not isinstance(node, ast.AST):
        yield from [node] * (node is not None)
    elif not is_docstring:
        fields = [(name, list(syntax(value))) for name, value in sorted(ast.iter_fields(node))]
        yield type(node).__name__, [(name, parts) for name, parts in fields if parts]


@lru_cache(32)
def source_digest(source: bytes) -> str:
    return text_digest(ascii(list(syntax(ast.parse(source)))))


def digest_of(paths: Iterable[Path]) -> str:
    return text_digest("".join(source_digest(path.read_bytes()) for path in paths))[:16]


def code_digest(names: Iterable[str] = SCRIPTS) -> str:
    return digest_of(PROJECT / f"{name}.py" for name in names)
