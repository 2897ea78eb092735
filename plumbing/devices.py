"""What differs from one kind of device to another."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass
class Limits:
    batch_cells: int  # a step with a larger grid is computed in parts, which bounds its memory
    cache_tokens: int  # the most memory for one batch of decoding, in tokens of its cache
    check_every: int  # steps of training between looks for a diverged loss. Each look stalls a GPU
    fixed_shapes: bool = True  # decoding keeps its shapes for many steps: a GPU minds kernels more than arithmetic


DRAWING = threading.RLock()  # torch has one generator for all threads
ON_CPU = Limits(batch_cells=2048, cache_tokens=12288, check_every=1, fixed_shapes=False)
ON_AMPERE = Limits(batch_cells=8192, cache_tokens=65536, check_every=8)
ELSEWHERE = Limits(batch_cells=4096, cache_tokens=16384, check_every=8)


def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def limits(device: torch.device) -> Limits:
    return ON_CPU if device.type == "cpu" else ON_AMPERE if is_ampere_or_later(device) else ELSEWHERE


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """torch.tensor, except that the host does not wait until a GPU has done all its earlier work."""
    if device.type == "cuda":
        return torch.tensor(values).pin_memory().to(device, non_blocking=True)
    return torch.tensor(values, device=device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Inside, torch draws from `seed`. Afterwards the caller's random numbers go on as if we had drawn none."""
    on_cpu = device.type == "cpu"
    accelerators = [] if on_cpu else range(torch.get_device_module(device).device_count())
    with DRAWING, torch.random.fork_rng(accelerators, device_type=device.type):
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)
        yield


class WithoutInit(TorchFunctionMode):
    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(call, "__module__", "") == nn.init.__name__ and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return call(*args, **kwargs)


@contextmanager
def blank_weights() -> Iterator[None]:
    """Modules that are made inside get no random weights, which is quicker where stored ones are about to come."""
    with seeded(0, torch.device("cpu")), WithoutInit():
        yield
