"""Noticing an edit of the model's code. Adapters load into any code of the same shapes, and then answer otherwise."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, partial

import numpy as np
import torch

from adapter import Adapters, plugged_in, restore
from app.store.record import TaskRecord
from gpt2 import GPT2, pack
from plumbing.console import listed, warn
from plumbing.devices import seeded
from speed import untuned


@torch.no_grad()
def fixed_output(model: GPT2, adapters: Adapters) -> tuple[float, ...]:
    """A few numbers that the code computes from fixed tokens."""
    batch = pack([list(range(1, 9))], [1], model.device)
    x = model.wte(batch.tokens) + model.wpe(batch.positions)
    with untuned(model), plugged_in(model, adapters), seeded(0, model.device):
        for block in model.h:
            x = block(x, batch, None, 0.0)
    return tuple(float(f"{number:.5g}") for number in model.ln_f(x)[0, :8].tolist())


def design_of(model: GPT2, widths: tuple[int, int], normalize: bool) -> tuple[float, ...]:
    """With fixed weights in the adapters, so that it is one for all seeds."""
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in Adapters(model, widths, normalize).state_dict().items()}
    noise = np.random.RandomState(0).randn(10_007)  # which numpy never changes. A prime, so that no two rows are alike
    tensors = {name: torch.tensor(np.resize(noise / (1, *shape)[-1] ** 0.5, shape)) for name, shape in shapes.items()}
    return fixed_output(model, restore(model, tensors, widths, normalize))


def same_design(old: Sequence[float], new: Sequence[float]) -> bool:
    """Another processor or device moves these numbers far less than this, and an edit of the model far more."""
    return len(old) == len(new) and math.dist(old, new) <= 0.003 * math.hypot(*old)


def check_designs(model: GPT2, records: Iterable[TaskRecord]) -> None:
    today = cache(partial(design_of, model))
    known = [(record.task, record.design, record.settings.shape) for record in records]
    if changed := [
        task for task, design, shape in known if design and shape and not same_design(design, today(*shape))
    ]:
        warn(
            f"the model's code no longer computes what it did in the training of {listed(changed)}, so answers may "
            "be worse. Undo the edit of adapter.py or gpt2.py, or train again with --redo or in another folder"
        )
