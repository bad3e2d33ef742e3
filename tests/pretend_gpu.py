"""A `cuda` device that computes on the CPU, and refuses what a real one would refuse.

Tensors are marked by their storage. It shows those on the wrong device, and nothing about CUDA's kernels.
"""

import contextlib
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CUDA = torch.device("cuda", 0)
_MARKED = weakref.WeakSet()
_BACKWARD = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_UNCHECKED = {"_has_compatible_shallow_copy_type", "_parse_to", "__set__", "copy_", "__hash__"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_gpu(value):
    # A weight that oneDNN has packed is the CPU's, and has no storage.
    return isinstance(value, torch.Tensor) and not value.is_mkldnn and _storage(value) in _MARKED


def _tensors(tree):
    """It runs several times for each of torch's calls, and torch's own `tree_leaves` is slow."""
    found, waiting = [], [tree]
    for each in waiting:
        if isinstance(each, (tuple, list)):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, torch.Tensor):
            found.append(each)
    return found


def _marked(tree):
    _MARKED.update(_storage(tensor) for tensor in _tensors(tree))
    return tree


def _is_device(value):
    return isinstance(value, str | torch.device)


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class _MarksInBackward(TorchDispatchMode):
    """Autograd's own operations, and the hooks that it calls, are marked but not checked."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return _marked(result) if any(map(on_gpu, _tensors((args, kwargs)))) else result


class _Device(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            field = getattr(func.__self__, "__name__", None)
            return answers[field] if field in answers and on_gpu(args[0]) else func(*args)
        if (
            name in ("to", "cpu", "cuda", "type_as")
            and not args[0].is_meta
            and "meta" not in map(str, filter(_is_device, (*args, *kwargs.values())))
        ):
            return self._moved(name, *args, **kwargs)
        if name in ("numpy", "__array__") and on_gpu(args[0]):
            raise TypeError("can't convert a cuda tensor to numpy.")
        if name in _UNCHECKED:
            return func(*args, **kwargs)
        if func in _BACKWARD:
            with _MarksInBackward():
                return func(*args, **kwargs)
        gpu = self._checked(name, args, kwargs)
        if kwargs.get("device") is not None:
            gpu = _is_cuda(kwargs["device"])
            kwargs["device"] = "cpu" if gpu else kwargs["device"]
        if (generator := kwargs.get("generator")) is not None and _is_cuda(generator.device) != gpu:
            raise RuntimeError(f"{name} got a generator of another device.")
        result = func(*args, **kwargs)
        if not gpu or name in ("broadcast_tensors", "untyped_storage"):
            return result
        if name in ("as_tensor", "asarray"):
            result = result.clone()
        return _marked(result)

    def _checked(self, name, args, kwargs):
        """Whether it runs on the GPU. Single numbers, and indices into a GPU tensor, may be the CPU's."""
        if name.startswith("new_") or name in ("view_as", "expand_as", "reshape_as"):
            return on_gpu(args[0])
        if name in _INDEXING and on_gpu(args[0]):
            # Assigning to a slice copies across devices.
            is_copy = name == "__setitem__" and not _tensors(args[1])
            args = args[:1] if is_copy else (args[0], *args[2:])
        tensors = _tensors((args, kwargs))
        if not any(map(on_gpu, tensors)):
            return False
        writes = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        stray = any(each.dim() and not on_gpu(each) for each in tensors)
        if stray or (writes and _tensors(args[:1]) and not on_gpu(_tensors(args[:1])[0])):
            raise RuntimeError(f"{name} got tensors on two devices, cuda and cpu.")
        return True

    def _moved(self, name, tensor, *args, **kwargs):
        gpu, dtype, copy = (
            {"cpu": False, "cuda": True}.get(name, on_gpu(tensor)),
            None,
            kwargs.pop("copy", False),
        )
        for each in (*args, *kwargs.values()):
            if isinstance(each, torch.Tensor):
                gpu, dtype = on_gpu(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif _is_device(each):
                gpu = _is_cuda(each)
        moved = tensor.to(dtype or tensor.dtype, copy=copy or gpu != on_gpu(tensor))
        return _marked(moved) if gpu else moved


@contextlib.contextmanager
def pretend_gpu():
    cuda = {
        "is_available": lambda: True,
        "mem_get_info": lambda device: (8 << 30, 8 << 30),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "get_device_name": lambda: "a pretend GPU",
        "is_current_stream_capturing": lambda: False,
    }
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch("torch.Generator", _Generator), _Device():
        yield
