"""Whether a user has attached code that a kernel would skip. If PyTorch's internals move, the answer is yes."""

import importlib
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as _modules

_optimizers = importlib.import_module("torch.optim.optimizer")


def is_hooked(module: nn.Module, parameter: Tensor) -> bool:
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _modules._global_forward_hooks
            or _modules._global_forward_pre_hooks
            or _modules._global_backward_hooks
            or parameter._backward_hooks
            or parameter._post_accumulate_grad_hooks
            or "forward" in vars(module)
        )
    except AttributeError:
        return True


def is_watched(optimizer: Any) -> bool:
    """By a hook or a scheduler."""
    own = [getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post")]
    shared = [getattr(_optimizers, f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post")]
    return any(own + shared) or "step" in vars(optimizer)


def parameter_of(module: nn.Module, name: str) -> Any:
    """The same as `getattr`, or None, in a fifth of the time."""
    return vars(module)["_parameters"].get(name) if "_parameters" in vars(module) else getattr(module, name, None)
