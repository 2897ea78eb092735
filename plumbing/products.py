"""Cheaper ways to the model's products and loss, above all on a CPU with bfloat16. Each stands for a plain call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from plumbing.devices import attention_kernels, tuning

THIS_THREAD = threading.local()
FROZEN_COPIES = WeakIdKeyDictionary()  # weight -> conversion -> the weight's version, and its copy in bfloat16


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


def is_learning(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def rounded(weight: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A frozen weight is converted once. One that can learn is converted once in each rounding()."""
    copies = THIS_THREAD.copies if weight.requires_grad else FROZEN_COPIES
    made, version = copies.setdefault(weight, {}), (weight.data_ptr(), weight.is_inference() or weight._version)
    made_from, copy = made.get(convert, (None, None))
    if made_from != version:
        with torch.inference_mode(False):  # or else training could not use a copy that answering has made
            copy = convert(weight.detach())
        made[convert] = version, copy
    return copy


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


def forget_transposes() -> None:
    """Only training needs them, and they are quick to make again."""
    for made in list(FROZEN_COPIES.data.values()):  # all at once, since another thread may add to them
        made.pop(packed_transpose, None)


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
        weight, bias = self.weight, self.bias
        if bias is None or not rounds(weight):  # GPT-2 and the adapters have no layer without a bias
            return linear(x, weight, bias)
        if is_learning(weight, bias):
            return F.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()).to(x.dtype)
        if is_learning(x):
            return FixedProduct.apply(x.bfloat16(), weight, bias.bfloat16()).to(x.dtype)
        return packed_linear(x.bfloat16(), rounded(weight, packed), bias.bfloat16()).to(x.dtype)


def is_rounded(layer: nn.Module) -> TypeGuard[Linear]:
    return type(layer) is Linear and layer.bias is not None and rounds(layer.weight)


def gelu_of(layer: nn.Module, x: Tensor) -> Tensor:
    """GELU of layer(x). Where no gradient and no hook needs layer(x) itself, oneDNN does both in one pass."""
    if x.dtype == torch.bfloat16 and is_rounded(layer) and can_pack():
        is_watched = layer._forward_hooks or layer._forward_pre_hooks
        if not is_watched and not is_learning(x, layer.weight, layer.bias):
            weight, bias = rounded(layer.weight, packed), layer.bias.bfloat16()
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "tanh")
    return F.gelu(layer(x), approximate="tanh")


def lowered(x: Tensor, module: nn.Module) -> Tensor:
    """x at the precision of a module's products, which then stay in it. Unless a user has put other layers there."""
    layers = [layer for layer in module.children() if type(layer) not in (nn.LayerNorm, nn.Identity)]
    return x.bfloat16() if layers and all(map(is_rounded, layers)) else x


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


class CrossEntropyInPlace(torch.autograd.Function):
    """The gradient is the softmax less 1 at the target. torch holds three (N, V) tensors for that, and this one."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(log_probs := logits.log_softmax(1), targets)
        return F.nll_loss(log_probs, targets, reduction="sum")

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor, None]:
        log_probs, targets = ctx.saved_tensors
        gradient = log_probs.exp_()
        gradient[torch.arange(len(targets)), targets] -= 1
        return gradient.mul_(above), None


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """It rounds in another way than torch's, so only on a CPU that rounds anyway, and where it saves memory."""
    if tuning(logits.device).onednn and logits.size(1) >= 10_000:
        return CrossEntropyInPlace.apply(logits, targets)
    return F.cross_entropy(logits, targets, reduction="sum")
