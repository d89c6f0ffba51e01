"""Tables that give each of their entries in proportion to its weight, and never one of weight 0."""

from typing import NamedTuple

import numpy as np

from pgtorch._runtime.compiled import Array, Pointer, inner_kernel, lean_kernel
from pgtorch._runtime.intrinsics import at, wide_product


class AliasTables(NamedTuple):
    """Walker's alias tables. Table k has the slots first[k]:first[k + 1], all equally likely.

    Slot i gives entries[i, 0], which is i itself, with chance keep[i] / 2⁶⁴, and otherwise entries[i, 1].
    """

    first: Array
    keep: Array
    entries: Array


def alias_tables(first: Array, weights: Array) -> AliasTables:
    """Tables that give each of their entries in proportion to its weight, and never one of weight 0."""
    tables = AliasTables(first, np.empty(len(weights), np.uint64), np.empty((len(weights), 2), np.uint32))
    _level_all(tables, weights.copy())
    return tables


@lean_kernel
def _level_all(tables: AliasTables, weights: Array) -> None:
    for k in range(len(tables.first) - 1):
        level(tables, at(weights, 0), tables.first[k], tables.first[k + 1])


@inner_kernel
def level(tables: AliasTables, keep: Pointer, low: int, high: int) -> None:
    """Fill these slots from the weights `keep`. A heavy slot tops each light one up, and may become light itself."""
    entries, chances, total, heaviest = at(tables.entries, 0), at(tables.keep, 0), 0.0, low
    for i in range(low, high):
        total += keep[i]
        heaviest = i if keep[i] > keep[heaviest] else heaviest
    scale = (high - low) / total
    for i in range(low, high):
        keep[i] *= scale
        entries[2 * i], entries[2 * i + 1] = i, heaviest  # which takes what rounding leaves over
    heavy = low
    for i in range(low, high):
        light = i
        while keep[light] < 1:
            while heavy < high and keep[heavy] < 1:
                heavy += 1
            if heavy == high:
                break
            entries[2 * light + 1] = heavy
            keep[heavy] -= 1 - keep[light]
            if heavy > i:  # the outer loop has yet to come to it
                break
            light = heavy
    for i in range(low, high):
        chances[i] = keep[i] * 2.0**64 if 0 < keep[i] < 1 else 0
        entries[2 * i + 1] = i if keep[i] >= 1 else entries[2 * i + 1]


@inner_kernel
def pick(tables: AliasTables, k: int, draw: np.uint64) -> int:
    """The entry of table k for 64 random bits. It has no branch, as none could be predicted."""
    first = at(tables.first, k)
    whole, fraction = wide_product(draw, first[1] - first[0])
    slot = first[0] + np.int64(whole)
    entry: int = at(tables.entries, 2 * slot)[int(fraction >= at(tables.keep, slot)[0])]
    return entry
