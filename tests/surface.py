"""Describes what programs can use of a checkout. `python PATH/surface.py`, in a release's folder, prints its record."""

import argparse
import ast
import dataclasses
import inspect
import json
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

SCRIPTS = ("gpt2", "adapter", "data", "train", "evaluate", "lamol", "route", "ask", "report", "api", "preview")
COMMANDS = {"train": "--tasks sst", "lamol": "--tasks sst", "evaluate": "run", "ask": "run", "report": "run"}
PLUMBING = {
    "corpora": "Source SAMPLE_FOLDER CORPORA download_folder CannotScore",
    "own_tasks": "OwnSource",
    "checkpoint": "Checkpoint",
    "run": "Run",
    "adapter_run": "AdapterRun weights_of",
    "model_run": "ModelRun existing_run",
    "flags": " ".join(f"{command}_flags" for command in COMMANDS),
    "stored": "load_tensors save_tensors",
    "results": "Results finished_results",
    "files": "read_tensors write_tensors",
    "pretrained": "find",
    "devices": "pick_device linear Linear ON_CPU",
    "process": "UserError command",
    "workers": "team",
    "task_names": "parse_task",
}


def is_ours(value):
    return getattr(value, "__module__", "").split(".")[0] in (*SCRIPTS, "plumbing", "commands")


def top_level_names(script):
    """What a script defines, and what it imports from the project."""
    for node in ast.parse(Path(f"{script}.py").read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in (*SCRIPTS, "plumbing", "commands"):
            yield from (alias.name for alias in node.names)


def parameters(value):
    """As they would be written, less their types. None for what is no function or class of ours."""
    if not (inspect.isroutine(value) or inspect.isclass(value)) or not is_ours(value):
        return None
    if inspect.isclass(value) and not inspect.isfunction(value.__init__) and not inspect.isfunction(value.__new__):
        return None
    return [str(p.replace(annotation=p.empty)) for p in inspect.signature(value).parameters.values()]


def members(value):
    if not inspect.isclass(value):
        return []
    names = [name for base in value.__mro__ if is_ours(base) for name in vars(base)]
    return sorted({name for name in names if not name.startswith("_") or name == "__call__"})


def find(name):
    module, _, path = name.partition(":")
    value = import_module(module)
    for part in path.split("."):
        value = getattr(value, part)
    return value


def flags_of(command):
    """Each flag's count of values and choices, and what the command holds when none is given."""
    parsers, parse = [], argparse.ArgumentParser.parse_args
    with patch.object(argparse.ArgumentParser, "parse_args", lambda p, argv: parsers.append(p) or parse(p, argv)):
        defaults = find(f"plumbing.flags:{command}_flags")(COMMANDS[command].split())
    flags = {"/".join(a.option_strings) or a.dest: [a.nargs, list(a.choices or [])] for a in parsers[0]._actions}
    return {"flags": flags, "defaults": json.loads(json.dumps(vars(defaults), default=Path.as_posix))}


def record():
    names = [f"{script}:{name}" for script in SCRIPTS for name in top_level_names(script)]
    names += [f"plumbing.{module}:{name}" for module, some in PLUMBING.items() for name in some.split()]
    at_home = [name for name in names if name.startswith(f"{getattr(find(name), '__module__', '')}:")]
    names += [f"{name}.{member}" for name in at_home for member in members(find(name))]
    fields = {
        name: [field.name for field in dataclasses.fields(find(name))]
        for name in at_home
        if dataclasses.is_dataclass(find(name))
    }
    commands = {command: flags_of(command) for command in COMMANDS}
    return {"names": {name: parameters(find(name)) for name in names}, "fields": fields, "commands": commands}


if __name__ == "__main__":
    sys.path.insert(0, ".")
    parts = [
        f' "{part}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n }"
        for part, entries in record().items()
    ]
    print("{\n" + ",\n".join(parts) + "\n}")
