"""Opening a finished run, to ask it."""

import os
from pathlib import Path

from app.commands.answering import LoadedRun
from app.commands.edits import check_code
from app.store.backbone import Backbone
from app.store.run import Run
from plumbing.errors import BadArgument
from plumbing.probe import pick_device
from plumbing.process import explained


@explained()
def load_run(
    folder: str | Path, model: str | None = None, device: str | None = None, method: str | Path | None = None
) -> LoadedRun:
    """`model` says where the backbone is, if the run cannot find it, and `method` where its method's file is."""
    if not isinstance(folder, str | os.PathLike):
        raise BadArgument(f"folder is the path of a run, not {folder!r}")
    run = Run(Path(os.path.expanduser(folder)), verify=False, method_file=str(method) if method else None)
    run.require()
    loaded = LoadedRun(run, Backbone(run, model, pick_device(device)).model)
    check_code(loaded, refuse=False)
    return loaded
