"""What follows the colon in --method: reading it, writing it, and giving a file's constants their values."""

import ast
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from pathlib import Path
from textwrap import shorten
from types import ModuleType
from typing import Any

from plumbing.errors import Diverged, UserError, is_out_of_memory

SETTER = "__setting__"  # called with a constant's name and the file's own value, it returns the user's


def as_literal(value: Any) -> str:
    """Without spaces, which a shell would split at, but for those in a text."""
    if isinstance(value, tuple | list) and len(value) > 1:
        return repr(value)[0] + ",".join(map(as_literal, value)) + repr(value)[-1]
    return repr(value)


def as_text(settings: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={as_literal(value)}" for key, value in sorted(settings.items()))


def spelt(name: str, settings: Mapping[str, Any]) -> str:
    """As --method takes it."""
    return f"{name}:{as_text(settings)}" if settings else name


def parse_word(word: str) -> tuple[str, dict[str, Any]]:
    """ewc:STRENGTH=10,lr=1e-4 -> "ewc", {"STRENGTH": 10, "lr": 0.0001}"""
    if "=" not in word or os.path.isfile(word):
        return word, {}
    name, _, text = word.rpartition(":")
    with suppress(SyntaxError, ValueError, TypeError):
        call = ast.parse(f"f({text})", mode="eval").body
        if name and isinstance(call, ast.Call) and not call.args:
            settings = {each.arg or "": ast.literal_eval(each.value) for each in call.keywords}
            if len(settings) < len(call.keywords):
                raise UserError(f"{word} has a setting twice. Give each once.")
            return name, settings
    raise UserError(f"{word} has settings that cannot be read. Write them as in ewc:STRENGTH=10,lr=1e-4.")


def cannot_be_meant(key: str, value: Any, usual: Any) -> UserError:
    return UserError(f"The setting {key}={value!r} cannot be meant. Give a value such as {as_text({key: usual})}.")


def check_constant(key: str, value: Any, usual: Any) -> None:
    is_code = callable(usual) or isinstance(usual, ModuleType) or is_dataclass(usual)
    if is_code and value is not None:  # None may switch a part off
        raise UserError(f"{key} is a part of the method's code, and no constant. Change it in the file.")
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if (isinstance(usual, int | float) and not is_number) or (isinstance(usual, dict) and not isinstance(value, dict)):
        raise cannot_be_meant(key, value, usual)


def with_setters(tree: ast.Module, keys: Collection[str]) -> ast.Module:
    """A constant gets its value where it is assigned, so that whatever the file derives from it follows."""
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and target.id in keys:
                node.value = ast.Call(ast.Name(SETTER, ast.Load()), [ast.Constant(target.id), node.value], [])
    return ast.fix_missing_locations(tree)


def names_used(paths: Iterable[Path]) -> frozenset[str]:
    """Each name that these files read, and as "recipe.lr" each field that they take from a recipe."""
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and "recipe" in ast.unparse(node.value):
            names.add(f"recipe.{node.attr}")
    return frozenset(names)


@contextmanager
def blaming(
    name: str, given: Mapping[str, Any], try_without: Callable[[list[str]], Mapping[str, Any]]
) -> Iterator[None]:
    """Only a method's own code knows what its settings may be, so an error that goes away without one is laid on it.

    `try_without` does the same work without some settings, and returns the values that it had in their place.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, UserError) and not isinstance(error, Diverged)):
            raise
        for keys in [*([key] for key in given), *[list(given)] * (len(given) > 1)]:
            try:
                usual = try_without(keys)
            except Exception:
                continue
            wrong, right = (as_text({key: values[key] for key in keys}) for values in (given, usual))
            kind = "a whole number" if all(type(usual[key]) is int for key in keys) else "a value"
            reason = shorten(f"{type(error).__name__}: {error}", 120, placeholder=" ...")
            raise UserError(f"{name} cannot run with {wrong} ({reason}). Give {kind} such as {right}.") from None
        raise
