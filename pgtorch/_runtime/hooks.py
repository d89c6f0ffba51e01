"""Code that a user has attached to PyTorch's objects, which a replay would skip."""

import importlib
from typing import Any

from torch import Tensor, nn

#: The attributes in which a tensor keeps its tables of hooks.
TENSOR_HOOKS = [name for name in ("_backward_hooks", "_post_accumulate_grad_hooks") if hasattr(Tensor, name)]


def global_hooks() -> list[Any]:
    """PyTorch's own tables of the hooks on all modules, and on all optimisers."""
    modules = map(importlib.import_module, ("torch.nn.modules.module", "torch.optim.optimizer"))
    return [table for module in modules for name, table in vars(module).items() if name.startswith("_global_")]


def has_forward_hooks(module: nn.Module) -> bool:
    """True if PyTorch does not say."""
    return bool(getattr(module, "_forward_hooks", True))
