"""A stand-in for a CUDA device, on which whole commands run with real values.

Every tensor really lives on the CPU, and a flag on its storage says whether it counts as being on the GPU. The stand-in
refuses what CUDA or a Mac's GPU refuses, and records where the host would have to wait. It says nothing of real
kernels: not their rounding, their determinism or their speed.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

T4, A100 = (7, 5), (8, 0)  # their compute capabilities
aten = torch.ops.aten
ATTRIBUTES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READ_VALUES = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.equal}
LIBRARY_FILES = (str(Path(torch.__file__).parent), __file__, "<")


def tensors(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value if not isinstance(part, int | float) for tensor in tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def is_there(thing):
    """Whether a tensor, a device or a device's name means the GPU."""
    if isinstance(thing, Tensor):
        return hasattr(thing.untyped_storage(), "is_there")
    return isinstance(thing, str | torch.device) and str(thing).startswith("cuda")


def put_there(value):
    for tensor in tensors(value):
        if tensor.dtype == torch.float64:
            raise TypeError("a Mac's GPU has no float64")
        tensor.untyped_storage().is_there = True
    return value


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_there = is_there(device)


class Gpu(TorchFunctionMode):
    """Sees the calls that Python makes."""

    def __init__(self):
        super().__init__()
        self.waits = Counter()  # by the name of our function that caused them
        self.kernels = Counter()  # that ran on the GPU, with the shape of their first tensor
        self.creates_there = self.is_moving = False

    def wait(self):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith(LIBRARY_FILES):
            frame = frame.f_back
        self.waits[frame.f_code.co_name] += 1

    def to(self, tensor, *args, non_blocking=False, copy=False, **kwargs):
        given = [*args, *kwargs.values()]
        [target, *_] = [each for each in given if isinstance(each, str | torch.device | Tensor)] or [tensor]
        typed = next(each for each in (*given, tensor) if isinstance(each, torch.dtype | Tensor))
        crosses = is_there(target) != is_there(tensor)
        if crosses and not non_blocking and not any(each is True for each in args):
            self.wait()
        self.is_moving = True
        try:
            moved = tensor.to(dtype=getattr(typed, "dtype", typed), copy=copy or crosses)
        finally:
            self.is_moving = False
        return put_there(moved) if is_there(target) else moved

    def __torch_function__(self, call, types, args=(), kwargs=None):
        name, kwargs = getattr(call, "__name__", ""), dict(kwargs or {})
        starts_there, goes_there = any(map(is_there, tensors(args[:1])[:1])), is_there(kwargs.get("device"))
        if name == "__get__":
            attribute = call.__self__.__name__
            return ATTRIBUTES[attribute] if starts_there and attribute in ATTRIBUTES else call(*args)
        if name == "to":
            return self.to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self.to(args[0], name)
        if starts_there and name in ("numpy", "__array__", "pin_memory"):
            raise TypeError(f"{name}() needs a tensor on the CPU")
        if name == "pin_memory":
            return args[0].clone()
        if kwargs.get("generator") and getattr(kwargs["generator"], "is_there", False) != (starts_there or goes_there):
            raise RuntimeError(f"{name}() was given a generator of another device")
        if name in (("tolist", "new_tensor") if starts_there else ("tensor", "as_tensor") if goes_there else ()):
            self.wait()
        self.creates_there = goes_there or (starts_there and "device" not in kwargs) or name in ("backward", "grad")
        try:
            return call(*args, **kwargs | {"device": "cpu"} if goes_there else kwargs)
        finally:
            self.creates_there = False


class Kernels(TorchDispatchMode):
    """Sees every kernel, including those of autocast, the backward pass and the optimiser."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def check(self, kind, args, given):
        indices = tensors(args[1]) if kind in TAKE_CPU_INDICES and is_there(given[0]) else []
        left_behind = [tensor for tensor in given if tensor.dim() and not is_there(tensor)]
        if {*map(id, left_behind)} - {*map(id, indices)}:
            raise RuntimeError(f"{kind} was given tensors on both cuda:0 and the CPU")
        if kind in READ_VALUES or left_behind or any(index.dtype == torch.bool for index in indices):
            self.gpu.wait()
        self.gpu.kernels[kind, given[0].shape] += 1

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        gpu, kind, given = self.gpu, kernel.overloadpacket, tensors([args, kwargs])
        with torch._C.DisableTorchFunction():
            if kind is aten.copy_ and not gpu.is_moving and given[1].dim() and len({*map(is_there, given)}) == 2:
                gpu.wait()
            if gpu.is_moving or kind is aten.copy_:
                return kernel(*args, **kwargs or {})
            if runs_there := any(map(is_there, given)):
                self.check(kind, args, given)
            result = kernel(*args, **kwargs or {})
            is_created = gpu.creates_there and (not given or kind is aten.lift_fresh)
            return put_there(result) if runs_there or is_created else result


@contextmanager
def pretend_gpu(capability):
    import_module("torch._dynamo")  # which the optimiser would import later, and which must not see the patches
    gpu, autocast, is_autocast_enabled = Gpu(), torch.autocast, torch.is_autocast_enabled
    grouped = torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype  # it is C++, so it finds the CPU

    def by_pretended_device(lists):
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in grouped(lists).items()}

    patches = {
        "Generator": Generator,
        "autocast": lambda _, dtype: autocast("cpu", dtype),
        "is_autocast_enabled": lambda _="cuda": is_autocast_enabled("cpu"),
        "nn.utils.clip_grad._group_tensors_by_device_and_dtype": by_pretended_device,
        "accelerator.current_accelerator": lambda check_available=False: None,  # or a CUDA build looks for its driver
        "cuda.is_available": lambda: True,
        "cuda.is_current_stream_capturing": lambda: False,
        "cuda.device_count": lambda: 1,
        "cuda.get_device_name": lambda _=None: "pretended",
        "cuda.get_device_capability": lambda _=None: capability,
        "cuda.get_rng_state": lambda _=None: torch.zeros(1),
        "cuda.set_rng_state": lambda *_: None,
        "cuda.synchronize": lambda _=None: gpu.wait(),
    }
    with ExitStack() as stack:
        for context in (*(patch(f"torch.{name}", value) for name, value in patches.items()), Kernels(gpu), gpu):
            stack.enter_context(context)
        yield gpu
