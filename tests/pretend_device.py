"""A device that has no float64, as Apple's GPUs have none. Its numbers are kept on the CPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")
aten = torch.ops.aten
CROSSING = (aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        if data.dtype is torch.float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, data.shape, dtype=data.dtype, device=DEVICE, **layout
        )
        self.numbers = data
        return self

    def new_tensor(self, values):
        return tensor(values, DEVICE, dtype=self.dtype)

    def tolist(self):
        return self.numbers.tolist()

    def numpy(self, *, force):
        return self.numbers.numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    there = [x for x in tensors if isinstance(x, OnDevice)]
    here = [x for x in tensors if x.is_cpu and x.ndim]
    if there and here and func.overloadpacket not in CROSSING:
        raise RuntimeError(f"{func} was given tensors on two devices.")
    device = kwargs.get("device") or (DEVICE if there else None)
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map(lambda x: x.numbers if isinstance(x, OnDevice) else x, (args, kwargs))
    result = func(*args, **kwargs)
    if func._schema.is_mutable:
        return next(x for x in tensors if getattr(x, "numbers", x) is result)
    return tree_map(lambda x: OnDevice(x) if device == DEVICE and torch.is_tensor(x) else x, result)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def tensor(values, device=None, make=torch.tensor, **options):
    """`torch.tensor`, whose numbers would be lost before any operation saw them."""
    return make(values, **options).to(device or "cpu")


@contextlib.contextmanager
def pretending():
    dice = SimpleNamespace(get_rng_state=lambda _: torch.zeros(1), set_rng_state=lambda *_: None)
    with mock.patch.multiple(torch, get_device_module=lambda _: dice, tensor=tensor), Operations():
        yield DEVICE
