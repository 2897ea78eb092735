"""Choosing a device, and what differs from one kind to another."""

import os
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from plumbing.process import UserError, warn

THIS_THREAD = threading.local()
LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()  # not on the models, which have to be picklable
FROZEN_COPIES = WeakIdKeyDictionary()  # weight -> conversion -> the weight's version, and its copy in bfloat16


@dataclass
class Tuning:
    precision: torch.dtype  # of the blocks' products and of the cache, by autocast
    batch_cells: int  # a step with a larger grid is computed in parts, which bounds its memory
    cache_tokens: int  # the most tokens that one batch of decoding makes room for
    check_every: int  # steps between looks for finished rows, or for a diverged loss. Each look stalls a GPU
    few_rows: int = 0  # see linear()
    onednn: bool = False  # see linear() and rounding()


class CpuTuning(Tuning):
    @cached_property
    def onednn(self) -> bool:  # type: ignore[override]
        if not cpu_has_bfloat16():
            return False
        # oneDNN and torch each keep a kernel for the last 1,024 shapes. Packed batches seldom repeat one: it costs GBs.
        for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache_size, "32")
        return True


def cpu_has_bfloat16() -> bool:
    """Without instructions for it, bfloat16 is slower than float32."""
    has_instructions = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return has_instructions and not os.environ.get("LIFELONG_PLAIN_CPU")


ON_CPU = CpuTuning(torch.float32, batch_cells=2048, cache_tokens=8192, check_every=1, few_rows=64)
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


def suits_onednn(weight: Tensor) -> bool:
    return tuning(weight.device).onednn and weight.size(1) >= 256  # a small product does not repay the conversions


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear at the same precision, by whichever way is fastest."""
    if suits_onednn(weight):  # on an AMD processor, about twice as fast as torch's default library
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    if len(x) <= tuning(x.device).few_rows:  # as in decoding: the default library prefers the transposed product
        return (weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)).T
    return F.linear(x, weight, bias)


@contextmanager
def rounding() -> Iterator[None]:
    """Inside, a CPU that has bfloat16 multiplies by the weights in it. Not by autocast, which slows its attention."""
    before, THIS_THREAD.copies = getattr(THIS_THREAD, "copies", None), WeakIdKeyDictionary()
    try:
        yield
    finally:
        THIS_THREAD.copies = before


def rounds(weight: Tensor) -> bool:
    if not suits_onednn(weight):
        return False
    if weight.requires_grad:
        FROZEN_COPIES.pop(weight, None)  # a fused optimiser changes a weight, but not its version
    return getattr(THIS_THREAD, "copies", None) is not None


def is_learning(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def rounded(weight: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A frozen weight is converted once. One that can learn is converted once in each rounding()."""
    copies = THIS_THREAD.copies if weight.requires_grad else FROZEN_COPIES
    made, version = copies.setdefault(weight, {}), (weight.data_ptr(), weight.is_inference() or weight._version)
    if made.get(convert, [None])[0] != version:
        with torch.inference_mode(False):  # or else training could not use a copy that answering has made
            made[convert] = version, convert(weight.detach())
    return made[convert][1]


@cache
def can_pack() -> bool:
    """torch's own compiler packs weights with these operators. They are private, so a later torch may lack them."""
    names = ("_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise")
    return all(hasattr(torch.ops.mkldnn, name) for name in names) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def packed(weight: Tensor) -> Tensor:
    """In bfloat16, and in the order that oneDNN's kernels read. Otherwise every product makes such a copy."""
    rows = weight.bfloat16().contiguous()
    return torch.ops.mkldnn._reorder_linear_weight(rows, 256) if can_pack() else rows


def packed_transpose(weight: Tensor) -> Tensor:
    return packed(weight.bfloat16().T)


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class FixedProduct(torch.autograd.Function):
    """F.linear where only x needs a gradient. That is one more product, with the weight's transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.weight = weight
        return packed_linear(x, rounded(weight, packed), bias)

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor, None, None]:
        return packed_linear(above, rounded(ctx.weight, packed_transpose)), None, None


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not rounds(self.weight):
            return linear(x, self.weight, self.bias)
        if is_learning(self.weight) or is_learning(self.bias):
            return F.linear(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16()).to(x.dtype)
        return FixedProduct.apply(x.bfloat16(), self.weight, self.bias.bfloat16()).to(x.dtype)


def lowered(x: Tensor, module: nn.Module) -> Tensor:
    """x at the precision of a module's products, which then stay in it. Unless a user has put other layers there."""
    return x.bfloat16() if all(type(layer) is Linear and rounds(layer.weight) for layer in module.children()) else x


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """F.scaled_dot_product_attention, causal if there is no mask. In bfloat16 a CPU is faster without that kernel."""
    if q.dtype != torch.bfloat16 or not tuning(q.device).onednn:
        with attention_kernels(q.device, dropout):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None)
    S, D = q.shape[2:]
    if S > 512:  # the kernel keeps no (S, S) weights for the backward pass
        return attention(q.float(), k.float(), v.float(), mask, dropout).bfloat16()
    visible = torch.ones(S, S, dtype=torch.bool).tril() if mask is None else mask
    scores = torch.add(torch.where(visible, 0, -torch.inf).bfloat16(), q @ k.contiguous().mT, alpha=D**-0.5)
    return F.dropout(scores.softmax(3), dropout) @ v


def centred(embedding: Tensor) -> Tensor:
    """GPT-2's logits lie near -100, where bfloat16 has steps of 0.5. Without the mean row, they lie near 0."""
    return torch.sub(embedding, embedding.mean(0), out=torch.empty_like(embedding, dtype=torch.bfloat16))


def output_layer(x: Tensor, embedding: Tensor, n_tokens: int) -> Tensor:
    """The logits of the first `n_tokens`. Under rounding() all of a row are shifted alike, which no softmax sees."""
    if not rounds(embedding) or is_learning(embedding):
        return linear(x, embedding[:n_tokens])
    return F.linear(x.bfloat16(), rounded(embedding, centred)[:n_tokens]).float()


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
    wanted = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:  # a card counts as available even if this build of torch has no kernels for it
        device = torch.device(wanted)
        ones = torch.ones(2, 2, device=device)
        F.silu(ones @ ones).sum().item()  # not GELU, which would start oneDNN before CpuTuning has bounded its cache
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
