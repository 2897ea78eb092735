"""The machine that a task was trained on."""

import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from plumbing.workers import n_workers
from speed import has_bfloat16


@dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    workers: int
    threads: int
    precision: str = "float32"
    torch: str = ""

    def __str__(self) -> str:
        threads = f", {self.threads} threads" * (self.device == "cpu")
        workers = f", with {self.workers} workers" * (self.workers > 1)
        return f"{self.device} ({self.name}{threads}) in {self.precision}{workers}"


def hardware(device: torch.device) -> Hardware:
    name = platform.processor() or platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = cpuinfo.read_text(encoding="utf-8").splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    precision = "bfloat16" if has_bfloat16(device) else "float32"
    return Hardware(device.type, name, n_workers(), torch.get_num_threads(), precision, str(torch.__version__))
