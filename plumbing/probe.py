"""Choosing a device, by trying it."""

import torch
import torch.nn.functional as F

from plumbing.console import warn
from plumbing.errors import UserError


def pick_device(name: str | None = None) -> torch.device:
    """The one that is named, or else a GPU that works, or else the CPU."""
    wanted = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:  # a card counts as available even if this build of torch has no kernels for it
        device = torch.device(wanted)
        if device.type != "cpu":  # where a kernel would start oneDNN before speed.py has bounded its caches
            ones = torch.ones(2, 2, device=device)
            F.gelu(ones @ ones).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().splitlines()[0][:100]
        if name:
            raise UserError(f"--device {name} cannot be used here ({reason}). Try --device cpu.") from None
        warn(f"using the CPU, since this torch cannot run on the GPU ({reason}). Another build of torch may")
        return torch.device("cpu")
    return device
