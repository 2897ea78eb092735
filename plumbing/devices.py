"""Choosing a device, and what differs from one kind to another."""

import platform
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from plumbing.process import UserError


@dataclass
class Tuning:
    precision: torch.dtype  # of the blocks' products and of the cache. Weights and logits are always float32
    batch_cells: int  # a step with a larger grid is computed in parts, which bounds its memory
    cache_tokens: int  # the most tokens that one batch of decoding makes room for
    check_every: int  # steps of decoding between looks for finished rows. Each look stalls a GPU
    few_rows: int = 0  # see linear()


ON_CPU = Tuning(torch.float32, batch_cells=2048, cache_tokens=8192, check_every=1, few_rows=64)
ON_CUDA = Tuning(torch.bfloat16, batch_cells=8192, cache_tokens=65536, check_every=8)
ELSEWHERE = Tuning(torch.float32, batch_cells=4096, cache_tokens=16384, check_every=8)


def tuning(device: torch.device) -> Tuning:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:  # older ones emulate bfloat16
        return ON_CUDA
    return ON_CPU if device.type == "cpu" else ELSEWHERE


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    precision = tuning(device).precision
    return nullcontext() if precision == torch.float32 else torch.autocast(device.type, precision)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. With few rows, as in decoding, the CPU's library is faster at the transposed product."""
    if len(x) > tuning(x.device).few_rows:
        return F.linear(x, weight, bias)
    return (weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)).T


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def pick_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:100]
        raise UserError(f"--device {name} cannot be used here ({reason}). Try --device cpu.") from None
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
    return {"device": device.type, "name": name, **counts, "torch": str(torch.__version__)}
