"""Operations that are written in terms of others. To add one, write its rule under the name that ATen gives it.

A rule takes the operation's arguments, changes none of them, and is recorded like any other code. It does not apply if
it returns `NotImplemented`, raises, or gives another dtype or shape than PyTorch. An elementwise operation is then left
to its formula, and any other cannot be replayed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._fast.replay import kernels
from pgtorch._fast.softmax import ALL, pull_back_rows, softmax_rows
from pgtorch._runtime.guards import is_not_zero
from pgtorch._runtime.recording import Kernel, guard, primitive

RULES: dict[str, Callable[..., Any]] = {}
_SHORT = 16  # a shorter sum is not worth vectorising
Axes = int | Sequence[int] | None


def rule(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _by(kernel: Kernel, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return primitive(lambda *inputs: (function(*inputs),), lambda: kernel, *inputs)[0]


def _axes(x: Tensor, dim: Axes) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in listed) if x.ndim else []


def _along(x: Tensor, dim: Axes) -> Tensor:
    """`x` as [outer, n, inner], with the axes `dim` as the middle one."""
    axes = _axes(x, dim)
    first = axes[0] if axes else 0
    stop = first + len(axes)
    together = list(range(first, stop))
    x = x if axes == together else x.movedim(axes, together)
    return x.reshape(math.prod(x.shape[:first]), math.prod(x.shape[first:stop]), math.prod(x.shape[stop:]))


def _reduced(result: Tensor, x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    axes = _axes(x, dim)
    return result.view([1 if k in axes else size for k, size in enumerate(x.shape) if keepdim or k not in axes])


def _terms(x: Tensor, dim: Axes, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """The terms of a sum in 64 bits, and the dtype of its result."""
    kind = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return _along(x, dim).to(kind).to(torch.float64 if kind.is_floating_point else torch.int64), kind


@rule("sum")
def _sum(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    terms, kind = _terms(x, dim, dtype)
    is_long_row = kind.is_floating_point and terms.shape[1] >= _SHORT and terms.shape[2] == 1
    kernel = Kernel(kernels.sum_rows if is_long_row else kernels.sum)
    sums = terms.clone() if terms.shape[1] == 1 else _by(kernel, partial(torch.sum, dim=1), terms)
    return _reduced(sums.to(kind), x, dim, keepdim)


@rule("mean")
def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    sums = _sum(x, dim, keepdim, dtype)
    return sums / (x.numel() // sums.numel())


@rule("var")
def _var(x: Tensor, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Any:
    if not x.numel():
        return NotImplemented
    squares = _sum((x - _mean(x, dim, True, torch.float64)) ** 2, dim, keepdim)
    return (squares / max(0, x.numel() // squares.numel() - (1 if correction is None else correction))).to(x.dtype)


@rule("std")
def _std(*arguments: Any, **options: Any) -> Any:
    return _var(*arguments, **options).sqrt()


@rule("linalg_vector_norm")
def _norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    sizes = x.to(dtype or x.dtype).abs()
    if ord == math.inf:
        return sizes.amax(_axes(x, dim), keepdim)
    return _sum(sizes**ord, dim, keepdim) ** (1 / ord) if ord > 0 else NotImplemented


@rule("any")
def _any(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Any:
    return _sum(x != 0, dim, keepdim) > 0


@rule("all")
def _all(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Any:
    return _sum(x == 0, dim, keepdim) == 0


def _largest(x: Tensor, dim: Axes = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, places = primitive(lambda x: tuple(x.max(1)), lambda: Kernel(kernels.max), _along(x, dim))
    return _reduced(values, x, dim, keepdim), _reduced(places, x, dim, keepdim)


def _smallest(x: Tensor, dim: Axes = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    reverse = torch.neg if x.is_floating_point() else torch.bitwise_not  # the least integer has no negative
    values, places = _largest(reverse(x), dim, keepdim)
    return reverse(values), places


rule("amax")(lambda *arguments: _largest(*arguments)[0])
rule("amin")(lambda *arguments: _smallest(*arguments)[0])
rule("argmax")(lambda *arguments: _largest(*arguments)[1])
rule("argmin")(lambda *arguments: _smallest(*arguments)[1])
rule("max")(lambda x, *along: _largest(x, *along) if along else _largest(x)[0])
rule("min")(lambda x, *along: _smallest(x, *along) if along else _smallest(x)[0])


@rule("logsumexp")
def _logsumexp(x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    x = x.to(torch.result_type(x, 1.0))
    top = _largest(x, dim, True)[0]
    top = top.where(top.abs() < math.inf, 0)
    return _reduced(_sum((x - top).exp(), dim, True).log() + top, x, dim, keepdim)


@rule("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    terms, kind = _terms(x, dim, dtype)
    return _by(Kernel(kernels.cumsum), partial(torch.cumsum, dim=1), terms).view(x.shape).to(kind)


def _by_rows(kernel: Kernel, function: Callable[..., Tensor], dim: int, *tensors: Tensor) -> Tensor:
    moved = [torch.atleast_1d(tensor).movedim(dim, -1) for tensor in tensors]
    rows = [tensor.reshape(-1, tensor.shape[-1]).double() for tensor in moved]
    return _by(kernel, function, *rows).view(moved[0].shape).movedim(-1, dim).view_as(tensors[0]).to(tensors[0].dtype)


@rule("_softmax")
def _softmax(logits: Tensor, dim: int, _: bool) -> Tensor:
    return _by_rows(Kernel(softmax_rows, (ALL,), 3 * logits.numel()), partial(torch.softmax, dim=-1), dim, logits)


@rule("_softmax_backward_data")
def _softmax_backward(outer: Tensor, pi: Tensor, dim: int, _: torch.dtype) -> Tensor:
    kernel = Kernel(pull_back_rows)
    return _by_rows(kernel, lambda outer, pi: pi * (outer - (pi * outer).sum(-1, True)), dim, outer, pi)


@rule("_log_softmax")
def _log_softmax(logits: Tensor, dim: int, _: bool) -> Tensor:
    shifted = logits - logits.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


rule("_log_softmax_backward_data")(lambda outer, logs, dim, _: outer - logs.exp() * outer.sum(dim, True))


@rule("bmm")
def _products(a: Tensor, b: Tensor) -> Tensor:
    transposed = not a.is_contiguous() and a.mT.is_contiguous()
    kernel = Kernel(kernels.matrix_products, (transposed,), a.numel() * b.shape[-1] / 4)
    return _by(kernel, lambda a, b: (a.mT if transposed else a) @ b, a.mT if transposed else a, b)


@rule("mv")
def _times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    """Along the longer side of the matrix. Rearranging one that never changes costs a replay nothing."""
    if not matrix.is_floating_point():
        product = (matrix * vector).sum(1)
    elif matrix.shape[1] >= len(matrix):
        product = _by(Kernel(kernels.matrix_times_vector), torch.mv, matrix.double(), vector.double())
    else:
        product = _by(Kernel(kernels.vector_times_matrix), lambda m, v: v @ m, matrix.T.double(), vector.double())
    return product.to(vector.dtype)


@rule("_linalg_solve_ex")
def _solve(matrix: Tensor, target: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    """For one vector, with no derivative: the factors that its backward pass would read are not kept."""
    if matrix.ndim != 2 or target.ndim != 1 or not left or matrix.requires_grad or target.requires_grad:
        return NotImplemented
    kernel = Kernel(kernels.solve, (np.empty(matrix.shape),), len(matrix) ** 3 / 4)
    solution = _by(kernel, torch.linalg.solve, matrix.double(), target.double()).to(target.dtype)
    return (
        solution,
        matrix.new_zeros(matrix.shape),
        torch.ones(len(matrix), dtype=torch.int32),
        torch.zeros((), dtype=torch.int32),
    )


rule("mm")(lambda a, b: _products(a[None], b[None])[0])
rule("dot")(lambda a, b: _times_vector(a[None], b)[0])


@rule("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """A factor of 0 leaves its term out, even if that is NaN."""
    first = x if beta == 1 else beta * x if beta else torch.zeros_like(x)
    return torch.add(first, a @ b, alpha=alpha) if alpha else NotImplemented


def _beside(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """The part of `x` that `index` covers, on all axes but `dim`."""
    return x[tuple(slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape))]


def _from_the_end(index: Tensor, size: int, wraps: bool) -> Tensor:
    return torch.where(index < 0, index + size, index) if wraps else index


@rule("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False, wraps: bool = False) -> Tensor:
    def gather(source: Tensor, index: Tensor) -> Tensor:
        return source.gather(1, _from_the_end(index, source.shape[1], wraps))

    inputs = _along(_beside(x, index, dim), dim), _along(index.long(), dim)
    return _by(Kernel(kernels.gather, (wraps,)), gather, *inputs).view(index.shape)


@rule("scatter")
def _scatter(x: Tensor, dim: int, index: Tensor, values: Any, reduce: str | None = None, wraps: bool = False) -> Any:
    if reduce not in (None, "add") or (reduce and x.dtype == torch.bool) or _beside(x, index, dim).shape != x.shape:
        return NotImplemented

    def scatter(base: Tensor, index: Tensor, values: Tensor) -> Tensor:
        return (base.scatter_add if reduce else base.scatter)(1, _from_the_end(index, base.shape[1], wraps), values)

    values = values[tuple(map(slice, index.shape))] if isinstance(values, Tensor) else x.new_full(index.shape, values)
    inputs = [_along(tensor, dim) for tensor in (x, index.long(), values)]
    return _by(Kernel(kernels.scatter, (wraps, bool(reduce))), scatter, *inputs).view(x.shape)


def _for_each_line(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """A list of indices along `dim`, repeated over the other axes of `x`."""
    before, after = x.shape[: dim % x.ndim], x.shape[dim % x.ndim + 1 :]
    return index.reshape(index.numel(), *[1] * len(after)).expand(*before, -1, *after)


rule("scatter_add")(partial(_scatter, reduce="add"))
rule("index_select")(lambda x, dim, index: _gather(x, dim, _for_each_line(index, x, dim)))
rule("take")(lambda x, index: _gather(x.reshape(-1), 0, index.reshape(-1), wraps=True).view(index.shape))


@rule("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Any:
    return _scatter(x, dim, _for_each_line(index, x, dim), values if alpha == 1 else alpha * values, "add")


def _as_one_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, int, Tensor] | None:
    """For whole-number indices on neighbouring axes: the first and last of those, and one index into them merged."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first = min(given)
    last = max(given)
    if len(given) != last - first + 1 or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    merged = given[first]
    for axis in range(first + 1, last + 1):
        size = x.shape[axis]
        index = _gather(torch.arange(size), 0, given[axis].reshape(-1), wraps=True)  # which checks its range
        merged = index.view(given[axis].shape).add(merged, alpha=size)
    return first, last, merged


@rule("index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if (found := _as_one_index(x, indices)) is None:
        return NotImplemented
    first, last, index = found
    flat = x.flatten(first, last)
    picked = _gather(flat, first, _for_each_line(index, flat, first), wraps=True)
    return picked.view((*x.shape[:first], *index.shape, *x.shape[last + 1 :]))


@rule("index_put", "_index_put_impl")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: bool) -> Any:
    if len(indices) == 1 and (mask := indices[0]) is not None and mask.dtype == torch.bool and values.numel() == 1:
        mask = mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim))
        return torch.where(mask, x + values, x) if accumulate else x.masked_fill(mask, values.reshape(()))
    if (found := _as_one_index(x, indices)) is None:
        return NotImplemented
    first, last, index = found
    flat = x.flatten(first, last)
    lines = _for_each_line(index, flat, first)
    values = values.expand((*x.shape[:first], *index.shape, *x.shape[last + 1 :])).reshape(lines.shape)
    return _scatter(flat, first, lines, values, "add" if accumulate else None, wraps=True).view(x.shape)


@rule("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


@rule("cat")
def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    if not (parts := [part for part in parts if part.numel()]):
        return NotImplemented
    shape = list(parts[0].shape)
    sizes = [part.shape[dim] for part in parts]
    shape[dim], kind = sum(sizes), parts[0].dtype
    for part in parts:
        kind = torch.promote_types(kind, part.dtype)
    result = torch.empty(shape, dtype=kind)
    for place, part in zip(result.split(sizes, dim), parts, strict=True):
        place.copy_(part)
    return result


rule("stack")(lambda parts, dim=0: _cat([part.unsqueeze(dim) for part in parts], dim))


@rule("constant_pad_nd")
def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        kept = x.narrow(-axis, max(-before, 0), x.shape[-axis] + min(before, 0) + min(after, 0)).movedim(-axis, 0)
        edges = [x.new_full((max(width, 0), *kept.shape[1:]), value) for width in (before, after)]
        x = torch.cat([edges[0], kept, edges[1]]).movedim(0, -axis)
    return x.contiguous()


def _view_backward(view: Callable[..., Tensor], outer: Tensor, shape: Sequence[int], *where: int) -> Tensor:
    result = outer.new_zeros(shape)
    view(result, *where).copy_(outer)
    return result


rule("select_backward")(partial(_view_backward, torch.select))
rule("slice_backward")(partial(_view_backward, torch.ops.aten.slice))
rule("isinf")(lambda x: x.abs() == math.inf)
rule("isneginf")(lambda x: x == -math.inf)
rule("bitwise_not")(lambda x: x.logical_not() if x.dtype == torch.bool else -1 - x)
rule("floor")(lambda x: NotImplemented if x.is_floating_point() else x.clone())


@rule("floor_divide", "remainder")
def _check_divisor(x: Any, y: Any) -> Any:
    """PyTorch refuses to divide whole numbers by 0. The formula does the rest."""
    if isinstance(y, Tensor) and not (kind := torch.result_type(x, y)).is_floating_point:
        guard(lambda is_zero: 1 // (1 - is_zero.long()), lambda: Kernel(is_not_zero), (y.to(kind) == 0).double())
    return NotImplemented


@rule("masked_fill")
def _check_filling(x: Tensor, mask: Tensor, value: Any) -> Any:
    """PyTorch refuses a value that overflows the dtype. The formula does the rest."""
    if isinstance(value, Tensor) and x.dtype not in (value.dtype, torch.bool):
        most = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype).max
        is_large = ~(value.double().abs() < most)
        guard(lambda _: x.masked_fill(mask, value), lambda: Kernel(is_not_zero), is_large.double())
    return NotImplemented


@rule("div")
def _div(x: Tensor, y: Any, rounding_mode: str | None = None) -> Any:
    return torch.floor_divide(x, y) if rounding_mode == "floor" else NotImplemented


@rule("pow")
def _pow(x: Any, power: Any) -> Any:
    """The usual powers, as PyTorch takes them."""
    usual = {1: torch.clone, 2: lambda x: x * x, 0.5: torch.sqrt, -0.5: torch.rsqrt, -1: torch.reciprocal}
    usual[3] = lambda x: x * x * x
    return usual[power](x) if isinstance(power, int | float) and power in usual else NotImplemented


@rule("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    if any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high)):
        return NotImplemented  # PyTorch 2.4 ignores it if it is the only bound, and `clamp_min` and `clamp_max` do not
    return x.clamp_max(high) if low is None else x.clamp_min(low) if high is None else NotImplemented


@rule("nan_to_num")
def _nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    most = torch.finfo(x.dtype).max
    result = torch.where(x == math.inf, most if posinf is None else posinf, x)
    result = torch.where(x == -math.inf, -most if neginf is None else neginf, result)
    return torch.where(x.isnan(), nan or 0, result)
