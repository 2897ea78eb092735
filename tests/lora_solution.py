"""One solution of the guide's exercise: adapter.py with LoRA (Hu et al. 2021) in place of the bottleneck."""

from contextlib import contextmanager

from torch import nn


class LoRA(nn.Module):
    def __init__(self, channels, rank):
        super().__init__()
        self.down, self.up = nn.Linear(channels, rank, bias=False), nn.Linear(rank, 3 * channels, bias=False)
        nn.init.zeros_(self.up.weight)


class Beside(nn.Module):
    """A frozen layer, and a product of low rank that is added to it."""

    def __init__(self, frozen, lora):
        super().__init__()
        self.frozen, self.lora = frozen, lora

    def forward(self, x):
        return self.frozen(x) + self.lora.up(self.lora.down(x))


class Adapters(nn.Module):
    def __init__(self, model, widths, normalize, up_std=0.0):
        super().__init__()
        self.c_attn = nn.ModuleList(LoRA(model.config.n_embd, widths[0]) for _ in model.h)
        self.to(model.device)

    def freeze_lowest(self, share):
        self.c_attn[: int(share * len(self.c_attn))].requires_grad_(False)


@contextmanager
def plugged_in(model, adapters):
    before = [block.attn.c_attn for block in model.h]
    try:
        for layer, block in enumerate(model.h):
            frozen = getattr(before[layer], "frozen", before[layer])
            block.attn.c_attn = Beside(frozen, adapters.c_attn[layer]) if adapters else frozen
        yield
    finally:
        for block, c_attn in zip(model.h, before, strict=True):
            block.attn.c_attn = c_attn


def restore(model, tensors, widths, normalize):
    adapters = Adapters(model, widths, normalize)
    adapters.load_state_dict(tensors)
    return adapters.requires_grad_(False)
