"""A fake CUDA device, for machines without a GPU.

Tensors stay on the CPU and are only marked as being on the device. Mixing host and device tensors is an error, as it is
with CUDA, and each operation that would synchronise the host with the device is recorded. CUDA kernels are not tested.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
SYNCHRONISING_FUNCTIONS = {
    "item",
    "tolist",
    "cpu",
    "nonzero",
    "unique",
    "unique_consecutive",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "tensor",
    "new_tensor",
}
CROSS_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}


def is_on_device(value):
    """Return whether `value` is a tensor that is marked as being on the device."""
    return isinstance(value, Tensor) and vars(value).get("on_device", False)


def mark_tensors(tree, uses_device):
    """Mark all tensors in `tree` as being on the device or on the host, and return `tree`."""
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            vars(leaf)["on_device"] = uses_device
    return tree


def is_cuda(target):
    """Return whether `target`, a tensor or a device, stands for the fake device."""
    return is_on_device(target) or (isinstance(target, str | torch.device) and torch.device(target).type == "cuda")


class FakeCudaMode(TorchFunctionMode):
    """A context in which `CUDA` is available. `synchronisations` lists the operations that would block the host."""

    def __init__(self):
        super().__init__()
        self.synchronisations = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if name == "__get__" and attribute == "device" and is_on_device(args[0]):
            return CUDA
        if name == "__set__":
            return func(mark_tensors(args[0], is_on_device(args[1])) if attribute == "data" else args[0], args[1])
        if name in ("to", "cpu"):
            return self._move_tensor(func, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        uses_device = any(map(is_on_device, tensors))
        if name in ("__getitem__", "__setitem__", "index_put_"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            advanced_indices = [index for index in indices if isinstance(index, Tensor | list)]
            assert is_on_device(args[0]) or not any(map(is_on_device, advanced_indices)), (
                "a device index into a host tensor"
            )
            if uses_device and any(not is_on_device(index) or index.dtype == torch.bool for index in advanced_indices):
                self.synchronisations.append(f"{name} with a mask or a host index")
            tensors = [args[0], *(value for value in args[2:] if isinstance(value, Tensor) and advanced_indices)]
        if uses_device and name not in CROSS_DEVICE_FUNCTIONS:
            assert name != "numpy", "numpy of a device tensor"
            assert all(is_on_device(tensor) or not tensor.dim() for tensor in tensors), f"{name} mixes devices"
        if kwargs.get("device") is not None:
            uses_device = is_cuda(kwargs["device"])
            kwargs["device"] = "cpu"
        if uses_device and name in SYNCHRONISING_FUNCTIONS:
            self.synchronisations.append(name)
        return mark_tensors(
            func(*args, **kwargs), is_on_device(args[0]) if name in CROSS_DEVICE_FUNCTIONS else uses_device
        )

    def _move_tensor(self, func, args, kwargs):
        """Run `Tensor.to` or `Tensor.cpu` on the host, and mark the result with the requested device."""
        tensor, *options = args
        targets = [value for value in [*options, *kwargs.values()] if isinstance(value, str | torch.device | Tensor)]
        uses_device = func.__name__ == "to" and (is_cuda(targets[0]) if targets else is_on_device(tensor))
        is_transfer = uses_device != is_on_device(tensor)
        if is_transfer and not (uses_device and kwargs.get("non_blocking")):
            self.synchronisations.append("a copy between host and device")
        options = ["cpu" if isinstance(value, str | torch.device) else value for value in options]
        result = func(tensor, *options, **{key: "cpu" if key == "device" else value for key, value in kwargs.items()})
        return mark_tensors(result.clone() if result is tensor and is_transfer else result, uses_device)
