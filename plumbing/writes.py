"""Noticing that a tensor on the CPU has been written to, without reading it.

A tensor's version misses a write through .data or .numpy(), and the step of a fused optimiser. But torch can mark a
tensor's memory as copy-on-write, and it takes that mark off whenever anything asks for a pointer to write through.
"""

from contextlib import suppress

import torch
from torch import Tensor


def n_users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def watch(tensor: Tensor) -> None:
    """Set the mark, unless a write could get past it. The tensor then never counts as unwritten, which is safe."""
    # These functions are private, so a later torch may lack them. They refuse memory that is not torch's own.
    with suppress(AttributeError, RuntimeError):
        if n_users(tensor) == n_users(torch.empty(1)):  # any other may be an array, which has its pointer already
            torch._lazy_clone(tensor)  # the clone goes at once, so nothing is ever copied


def is_unwritten(tensor: Tensor) -> bool:
    """Since watch()."""
    return hasattr(torch._C, "_is_cow_tensor") and torch._C._is_cow_tensor(tensor)
