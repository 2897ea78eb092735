"""Noticing that a tensor on the CPU has been written to, without reading it.

A tensor's version misses a write through .data or .numpy(), and the step of a fused optimiser. But torch can mark a
tensor's memory as copy-on-write, and it takes that mark off whenever anything asks for a pointer to write through.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn


def n_holders(tensor: Tensor) -> tuple[int, int]:
    """Of its memory, as a view or an array of .numpy() is, and of the tensor itself, as an array of DLPack is."""
    of_memory = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return of_memory, tensor._use_count()  # type: ignore[attr-defined]


def unmarked_first(resize: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(resize)
    def resized(owner: Tensor | UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if type(owner) in (Tensor, nn.Parameter, UntypedStorage):
            with suppress(RuntimeError):  # a sparse tensor has no pointer
                owner.data_ptr()
        return resize(owner, *args, **kwargs)

    return resized


@cache
def mend_resizing() -> None:
    """To resize is a write for which torch 2.13 leaves half of the mark on, so that the next write fails.

    Any view can resize a weight's memory, so only the classes can be mended, and not the weight.
    """
    for kind, name in ((Tensor, "resize_"), (Tensor, "resize_as_"), (UntypedStorage, "resize_")):
        setattr(kind, name, unmarked_first(getattr(kind, name)))


def watch(tensor: Tensor) -> bool:
    """Set the mark, unless a write could get past it. Returns whether the tensor has it."""
    # These functions are private, so a later torch may lack them. They refuse memory that is not torch's own.
    with suppress(AttributeError, RuntimeError):
        if n_holders(tensor) == n_holders(torch.empty(1)):  # any other may be an array, which has its pointer already
            mend_resizing()
            torch._lazy_clone(tensor)  # the clone goes at once, so nothing is ever copied
    return is_unwritten(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Since watch()."""
    return hasattr(torch._C, "_is_cow_tensor") and torch._C._is_cow_tensor(tensor)
