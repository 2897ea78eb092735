"""`python ARGS` in a process of its own, forked from one that has imported torch, which saves seconds each time.

This file imports nothing of the project, so that the process starts without any of it.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROCESSES = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    PROCESSES.set_forkserver_preload(["torch", "torch._dynamo"])


def as_python(words, cwd, environment, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8")
    first = cwd if words[0] in ("-c", "-m") else Path(words[0]).resolve().parent
    named = environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:] = [str(first), *filter(None, named), *(path for path in sys.path if Path(path).resolve() != ROOT)]
    sys.argv = words[words[0] in ("-c", "-m") :]
    if words[0] == "-c":
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__")
    else:
        runpy.run_path(words[0], run_name="__main__")


class Python:
    def __init__(self, *words, cwd=ROOT, **environment):
        self.folder = tempfile.TemporaryDirectory()
        self.outputs = [Path(self.folder.name, name) for name in ("out", "err")]
        for path in self.outputs:
            path.touch()
        arguments = list(map(str, words)), cwd, os.environ | environment, self.outputs
        self.process = PROCESSES.Process(target=as_python, args=arguments)
        self.process.start()

    def finish(self):
        """Its exit status, its standard output and its standard error."""
        self.process.join(180)
        self.process.kill()
        with self.folder:
            return self.process.exitcode, *(path.read_text(encoding="utf-8") for path in self.outputs)


def output_of(*words, **options):
    status, output, errors = Python(*words, **options).finish()
    assert status == 0, errors
    return output
