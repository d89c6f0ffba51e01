"""Checks and graph searches need plain arrays, even when a tensor is on a GPU or inside `torch.func`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.private import private
from pgtorch.errors import InputError


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _is_wrapped(tensor: Tensor) -> bool:
    """Whether a transform has put it in the place of a tensor, so that it has no numbers of its own."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


class _Probe(torch.autograd.Function):
    """With no `setup_context`, it cannot be applied under `torch.func`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def under_func() -> bool:
    """Whether a `torch.func` transform, such as `vmap`, is running."""
    if is_active := private("under_func"):
        return bool(is_active())
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


def check_not_vmapped() -> None:
    """For a backward pass that calls compiled code, and that was recorded outside `torch.func`."""
    if under_func():
        raise InputError(
            "`vmap` cannot batch `torch.autograd.grad` through this result. Pass is_grads_batched=True to "
            "`torch.autograd.grad`, or use `torch.func.jacrev`."
        )


def transformed(tensor: Tensor) -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may be following `tensor`."""
    return under_func() or _has_tangent(tensor)


def differentiated(tensor: Tensor) -> bool:
    """Whether `tensor` itself carries a derivative of any kind, or the hidden batch of `vmap`."""
    return tensor.requires_grad or _is_wrapped(tensor) or _has_tangent(tensor)


def float64(tensor: Tensor) -> Tensor:
    """The same numbers in double precision: on the CPU if they come from Apple's GPUs, which have none."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def grad_or_zeros(
    output: Tensor, inputs: Sequence[Tensor], outer: Tensor | None = None, **options: bool
) -> list[Tensor]:
    """`torch.autograd.grad`, with zeros for an input that is unused. PyTorch 2.4's own zeros would require grad."""
    parts = torch.autograd.grad(output, inputs, outer, allow_unused=True, **options)
    return [torch.zeros_like(own) if part is None else part for own, part in zip(inputs, parts, strict=True)]


def take(tensor: Tensor, index: Array | Tensor) -> Tensor:
    """tensor[..., index], in a form whose derivative every kind of `vmap` can batch."""
    return tensor.index_select(-1, torch.as_tensor(index, device=tensor.device))


class _OnHost(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[..., tuple[Array, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        results = function(*(tensor.numpy(force=True) for tensor in tensors))
        return tuple(torch.as_tensor(result, device=tensors[0].device) for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, dims: Any, function: Any, *tensors: Tensor) -> tuple[tuple[Tensor, ...], int]:
        size = info.batch_size
        stacked = [
            tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, dims[1:], strict=True)
        ]
        results = on_host(function, *(tensor.flatten(0, 1) for tensor in stacked))
        return tuple(result.unflatten(0, (size, -1)) for result in results), 0


def on_host(function: Callable[..., tuple[Array, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Apply a NumPy function, with no derivative. The first axis of every input and result is the batch."""
    detached = [tensor.detach() for tensor in tensors]
    apply = _OnHost.apply if transformed(tensors[0]) else _OnHost.forward
    results: tuple[Tensor, ...] = apply(function, *detached)
    return results


def gathered(tensor: Tensor) -> Array:
    """The values of a tensor, behind a first axis that runs over the hidden batch of `vmap`, if any."""
    if not under_func():
        return tensor.numpy(force=True)[None]
    functorch = private("functorch")
    plain = tensor
    axes = list(range(tensor.ndim))
    if not functorch or not private("outside_func"):
        found: list[Array] = []
        on_host(lambda members: found.append(members) or (members,), tensor[None])  # type: ignore[func-returns-value]
        return found[0]
    while functorch.is_functorch_wrapped_tensor(plain):
        if functorch.is_batchedtensor(plain):
            axes = [axis + (axis >= functorch.maybe_get_bdim(plain)) for axis in axes]
        plain = functorch.get_unwrapped(plain)
    with private("outside_func")():
        array = plain.numpy(force=True)
    hidden = math.prod(size for axis, size in enumerate(array.shape) if axis not in axes)
    if array.ndim == len(axes):
        return array[None]
    return np.moveaxis(array, axes, range(-len(axes), 0)).reshape(hidden, *tensor.shape)


def batched(cotangent: Tensor) -> bool:
    """Whether a backward pass runs under `vmap` or `is_grads_batched`, so that this tensor has no plain values."""
    return _is_wrapped(cotangent)


# PyTorch runs an operator that has no batching rule once for each member of a hidden batch.
_pending: dict[int, Callable[[Tensor], Tensor]] = {}
torch.library.define("pgtorch::call", "(Tensor argument, int function) -> Tensor")
torch.library.impl("pgtorch::call", "cpu")(lambda argument, function: _pending[function](argument))


def one_by_one(function: Callable[[Tensor], Tensor], cotangent: Tensor) -> Tensor:
    """Apply a function that needs plain values to each member of a `batched` cotangent."""
    _pending[id(function)] = function
    try:
        result: Tensor = torch.ops.pgtorch.call(cotangent, id(function))
    finally:
        del _pending[id(function)]
    return result


def scaled_by(cotangent: Tensor, gradient: Array) -> Tensor:
    """Each entry of `cotangent` times its block of `gradient`, by NumPy where it can.

    A large product in PyTorch leaves OpenMP's threads spinning, on the cores that the next solve needs.
    """
    if not batched(cotangent) and cotangent.is_cpu and not cotangent.ndim:
        return torch.from_numpy(gradient * cotangent.item())
    blocks = (..., *[None] * (gradient.ndim - cotangent.ndim))
    if batched(cotangent) or not cotangent.is_cpu:
        return cotangent[blocks] * torch.from_numpy(gradient).to(cotangent)
    return torch.from_numpy(gradient * cotangent.numpy()[blocks])


class _Underivable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor, reason: str) -> Tensor:
        ctx.reason = reason
        return value.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise InputError(ctx.reason)


def underivable(value: Tensor, source: Tensor, reason: str) -> Tensor:
    """`value`, which depends on `source` in a way that is not known. Differentiating it raises the `reason`."""
    result: Tensor = _Underivable.apply(value, source, reason)
    return result


def refusing(value: Tensor, sources: Iterable[object], reason: str) -> Tensor:
    """`value` with the derivatives that it has. One by any tensor among `sources` raises the `reason`."""
    for source in sources:
        if isinstance(source, Tensor) and differentiated(source):
            if transformed(source):
                raise InputError(reason)
            value = value + underivable(value.new_zeros(()), source, reason)
    return value


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor, gradient: Tensor, reason: str) -> Tensor:
        ctx.save_for_backward(source)
        ctx.gradient, ctx.reason = gradient, reason
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = ctx.gradient
        if torch.is_grad_enabled():
            check_not_vmapped()
            gradient = underivable(gradient, ctx.saved_tensors[0], ctx.reason)
        return outer[(..., *[None] * (gradient.ndim - outer.ndim))] * gradient, None, None, None


def with_gradient(source: Tensor, value: Tensor, gradient: Tensor, reason: str) -> Tensor:
    """`value`, whose gradient by `source` is given, both in its form. A second derivative raises the `reason`."""
    value, gradient = (part.to(source.dtype).to(source.device) for part in (value, gradient))
    result: Tensor = _WithGradient.apply(source, value, gradient, reason)
    return result


def first_order_only(value: Tensor, reason: str) -> Tensor:
    """`value`, whose first derivative is right. Differentiating that again raises the `reason`."""
    result = value.clone()
    if result.requires_grad:
        result.register_hook(lambda outer: underivable(outer, value, reason) if torch.is_grad_enabled() else outer)
    return result
