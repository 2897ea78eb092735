"""Choosing a device, and what differs from one kind to another."""

import os
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from plumbing.moved import forwarding
from plumbing.process import UserError, warn

__getattr__ = forwarding(__name__)  # names that have moved out of this file

LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # not on the models, which have to be picklable


@dataclass
class Tuning:
    precision: torch.dtype  # of the blocks' products and of the cache, by autocast
    batch_cells: int  # a step with a larger grid is computed in parts, which bounds its memory
    cache_tokens: int  # the most memory for one batch of decoding, in tokens of its cache
    check_every: int  # steps between looks for finished rows, or for a diverged loss. Each look stalls a GPU.
    # It should divide gpt2.CACHE_ROOM, or the cache would change its shape between two looks.
    few_rows: int = 0  # see products.linear()
    onednn: bool = False  # see products.linear() and rounding()


class CpuTuning(Tuning):
    @cached_property
    def onednn(self) -> bool:  # type: ignore[override]
        bound_kernel_caches()
        return cpu_has_bfloat16()


def bound_kernel_caches() -> None:
    """oneDNN and torch each keep a kernel for the last 1,024 shapes. Packed batches seldom repeat one: it costs GBs."""
    if cpu_has_bfloat16():
        for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read at their first use
            os.environ.setdefault(cache_size, "32")


def cpu_has_bfloat16() -> bool:
    """Without instructions for it, bfloat16 is slower than float32."""
    has_instructions = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return has_instructions and not os.environ.get("LIFELONG_PLAIN_CPU")


ON_CPU = CpuTuning(torch.float32, batch_cells=2048, cache_tokens=12288, check_every=1, few_rows=64)
del ON_CPU.onednn  # to be decided at the first product, so that importing touches nothing
ON_CUDA = Tuning(torch.bfloat16, batch_cells=8192, cache_tokens=65536, check_every=8)
ELSEWHERE = Tuning(torch.float32, batch_cells=4096, cache_tokens=16384, check_every=8)


def tuning(device: torch.device) -> Tuning:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:  # older ones emulate bfloat16
        return ON_CUDA
    return ON_CPU if device.type == "cpu" else ELSEWHERE


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    precision = tuning(device).precision
    return nullcontext() if precision == torch.float32 else torch.autocast(device.type, precision)


def attention_kernels(device: torch.device, dropout: float) -> AbstractContextManager[Any]:
    """All but cuDNN's, which builds a plan for each new shape, and packed batches seldom repeat one."""
    if dropout and device.type == "mps":
        raise UserError("MPS has no attention with dropout, which the paper's recipe needs. Add --device cpu.")
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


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
    with torch.random.fork_rng(accelerators, device_type=device.type):
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)
        yield


def one_thread_at_a_time(model: nn.Module) -> AbstractContextManager[Any]:
    return LOCKS.setdefault(model, threading.RLock())


def pick_device(name: str | None) -> torch.device:
    bound_kernel_caches()
    wanted = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:  # a card counts as available even if this build of torch has no kernels for it
        device = torch.device(wanted)
        ones = torch.ones(2, 2, device=device)
        F.gelu(ones @ ones).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().splitlines()[0][:100]
        if name:
            raise UserError(f"--device {name} cannot be used here ({reason}). Try --device cpu.") from None
        warn(f"using the CPU, since this torch cannot run on the GPU ({reason}). Another build of torch may")
        return torch.device("cpu")
    return device


def n_workers() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def hardware(device: torch.device) -> dict[str, Any]:
    name = platform.processor() or platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = cpuinfo.read_text(encoding="utf-8").splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    counts = {"workers": n_workers(), "threads": torch.get_num_threads()}
    precision = "bfloat16" if tuning(device).onednn else str(tuning(device).precision).removeprefix("torch.")
    return {"device": device.type, "name": name, **counts, "precision": precision, "torch": str(torch.__version__)}
