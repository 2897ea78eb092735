"""Starting and ending the processes that torchrun makes. workers.py has what they do together."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist

from plumbing.errors import UserError
from plumbing.probe import pick_device
from plumbing.process import on_stop_signal
from plumbing.workers import connection, from_leader

PATIENCE = timedelta(days=1)  # the helpers wait while the leader downloads and scores


def disband() -> None:
    with connection():
        dist.barrier()  # so that nobody hangs up while the last message is still on its way
    dist.destroy_process_group()


def own_device(name: str | None, local_rank: int) -> torch.device:
    """A worker's. Its GPU is chosen before anything runs, or each would leave memory on the first GPU."""
    if name in (None, "cuda") and torch.cuda.is_available() and local_rank < torch.cuda.device_count():
        torch.cuda.set_device(local_rank)
        return pick_device(f"cuda:{local_rank}")
    if (name or "").startswith("cuda") or (name is None and torch.cuda.is_available()):
        raise UserError(
            f"Each worker needs a GPU of its own, and there are {torch.cuda.device_count()}. Give torchrun no more "
            "for --nproc-per-node, and choose GPUs with CUDA_VISIBLE_DEVICES, not with --device."
        )
    if name not in (None, "cpu"):
        raise UserError(f"Several workers cannot share --device {name}. Use cpu or cuda, or leave out torchrun.")
    return torch.device("cpu")


@contextmanager
def workers(device_name: str | None, help_leader: Callable[[torch.device], None]) -> Iterator[torch.device]:
    """Gives this process its device. Only the leader, or a process on its own, goes on into the `with`."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        yield pick_device(device_name)
        return
    device = own_device(device_name, int(os.environ["LOCAL_RANK"]))
    # torch imports this when it likes. Were that later, the module would hold on to the group, whose threads would
    # then outlive disband() and could abort the process as it exits.
    import_module("torch.distributed.nn")
    with connection():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    if dist.get_rank() > 0:
        with on_stop_signal(signal.SIG_IGN):  # the leader needs its helpers to finish the step that it will save
            help_leader(device)
        disband()
        sys.exit(0)
    yield device
    from_leader(None)
    disband()
