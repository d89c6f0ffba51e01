"""Tensors with a separate exponent, for chains whose visits leave float64's range."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: The exponent of 0, below that of any number that can arise.
NOTHING = -1e12


def _shift(mantissa: Tensor, bits: Tensor) -> Tensor:
    """mantissa · 2^bits, in two steps, since 2^bits alone may be out of range."""
    bits = bits.clamp(-2046, 2046)
    half = (bits / 2).floor()
    return mantissa * half.exp2() * (bits - half).exp2()


@dataclass(frozen=True)
class Scaled:
    """mantissa · 2^exponent. The exponent is a constant to autograd; None stands for a plain tensor."""

    mantissa: Tensor
    exponent: Tensor | None = None

    @staticmethod
    def of(tensor: Tensor, wide: bool) -> "Scaled":
        return Scaled(tensor, torch.zeros_like(tensor)).normal() if wide else Scaled(tensor)

    def normal(self) -> "Scaled":
        """The same numbers, with mantissas near 1."""
        if self.exponent is None:
            return self
        size = self.mantissa.detach().abs()
        bits = torch.where(size > 0, size, 1).log2().round()
        return Scaled(_shift(self.mantissa, -bits), torch.where(size > 0, self.exponent + bits, NOTHING))

    def plain(self) -> Tensor:
        return self.mantissa if self.exponent is None else _shift(self.mantissa, self.exponent)

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Scaled":
        return Scaled(rearrange(self.mantissa), None if self.exponent is None else rearrange(self.exponent))

    def __getitem__(self, index: Any) -> "Scaled":
        return self.map(lambda tensor: tensor[index])

    def __add__(self, other: "Scaled") -> "Scaled":
        if self.exponent is None or other.exponent is None:
            return Scaled(self.mantissa + other.mantissa)
        top = torch.maximum(self.exponent, other.exponent)
        total = self.mantissa * (self.exponent - top).exp2() + other.mantissa * (other.exponent - top).exp2()
        return Scaled(total, top)

    def __mul__(self, other: "Scaled") -> "Scaled":
        plain = self.exponent is None or other.exponent is None
        return Scaled(self.mantissa * other.mantissa, None if plain else self.exponent + other.exponent)  # type: ignore[operator]

    def __truediv__(self, other: "Scaled") -> "Scaled":
        plain = self.exponent is None or other.exponent is None
        return Scaled(self.mantissa / other.mantissa, None if plain else self.exponent - other.exponent)  # type: ignore[operator]

    def sum(self) -> "Scaled":
        """The sum over the last axis, which is kept."""
        if self.exponent is None:
            return Scaled(self.mantissa.sum(-1, True))
        top = self.exponent.amax(-1, True)
        return Scaled((self.mantissa * (self.exponent - top).exp2()).sum(-1, True), top).normal()

    def collect(self, index: Tensor, size: int) -> "Scaled":
        """The sums over the last axis of the entries with each `index` below `size`."""
        index = index.expand(self.mantissa.shape)
        mantissa = self.mantissa
        top = None
        empty = mantissa.new_zeros(*mantissa.shape[:-1], size)
        if self.exponent is not None:
            top = (empty + NOTHING).scatter_reduce(-1, index, self.exponent.expand(index.shape), "amax")
            mantissa = mantissa * (self.exponent - top.gather(-1, index)).exp2()
        return Scaled(empty.scatter_add(-1, index, mantissa), top).normal()

    def join(self, other: "Scaled") -> "Scaled":
        """The two, one after the other on the last axis."""
        mantissa = torch.cat([self.mantissa, other.mantissa], -1)
        if self.exponent is None or other.exponent is None:
            return Scaled(mantissa)
        return Scaled(mantissa, torch.cat([self.exponent, other.exponent], -1))
