"""A stand-in for a GPU. Its tensors hold their numbers on the CPU, and refuse to mix with tensors that are there."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
_MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class Elsewhere(torch.Tensor):
    @staticmethod
    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset(), "dtype": numbers.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device=DEVICE, **layout)
        tensor.numbers = numbers
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return _dispatch(operator, arguments, options or {})

    def numpy(self, *, force=False):
        assert force, "a tensor on another device has no NumPy view"
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()


def _dispatch(operator, arguments, options):
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    is_there = any(isinstance(tensor, Elsewhere) for tensor in tensors)
    if is_there and operator not in _MAY_MIX and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device")
    if options.get("device") is not None:
        is_there, options = options["device"] == DEVICE, options | {"device": torch.device("cpu")}
    plain, plain_options = tree_map_only(Elsewhere, lambda tensor: tensor.numbers, (arguments, options))
    result = operator(*plain, **plain_options)
    if operator._schema.is_mutable:
        return arguments[0]
    return tree_map_only(torch.Tensor, Elsewhere, result) if is_there else result


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return _dispatch(operator, arguments, options or {})


class _Factories(TorchFunctionMode):
    """Tensors that are made from Python's or NumPy's numbers pass through no operator."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and options.get("device") in (DEVICE, "meta"):
            given = arguments[0]
            made = given if isinstance(given, torch.Tensor) else function(*arguments, **options | {"device": "cpu"})
            return made.to(DEVICE)
        if function is torch.Tensor.new_tensor and arguments[0].device == DEVICE:
            return torch.tensor(arguments[1], dtype=arguments[0].dtype).to(DEVICE)
        return function(*arguments, **options)


class StandIn:
    """While it is entered, `DEVICE` is the stand-in."""

    def __enter__(self):
        self.modes = _Factories(), _Operators()
        for mode in self.modes:
            mode.__enter__()
        return DEVICE

    def __exit__(self, *error):
        for mode in reversed(self.modes):
            mode.__exit__(*error)
