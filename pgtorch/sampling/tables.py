"""Tables that give each of their entries in proportion to its weight, and never one of weight 0.

An alias table takes long to fill, and then draws in constant time. A table of tail sums is the other way round.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from pgtorch._runtime.compiled import Array, Pointer, by_type, inner_kernel, lean_kernel
from pgtorch._runtime.intrinsics import at, wide_product


class AliasTables(NamedTuple):
    """Walker's alias tables. Table k has the slots first[k]:first[k + 1], all equally likely.

    Slot i gives entries[i, 0], which is i itself, with chance keep[i] / 2⁶⁴, and otherwise entries[i, 1].
    """

    first: Array
    keep: Array
    entries: Array


class TailSums(NamedTuple):
    """Entry i of table k, which has first[k]:first[k + 1], holds the chance of itself and those after it."""

    first: Array
    tails: Array


Tables: TypeAlias = AliasTables | TailSums
_DRAWS_PER_TABLE = 4  # from which an alias table pays


def tables_of(first: Array, weights: Array, draws: float = math.inf) -> Tables:
    """Of the kind that is quicker for that many `draws` in all."""
    size = first[-1]
    if draws < _DRAWS_PER_TABLE * (len(first) - 1):
        tables: Tables = TailSums(first, np.empty(size))
    else:
        tables = AliasTables(first, np.empty(size, np.uint64), np.empty((size, 2), np.uint32))
    fill_all(tables, weights.copy())
    return tables


@inner_kernel
def _level(tables: AliasTables, keep: Pointer, low: int, high: int) -> None:
    """Fill these slots from the weights `keep`. A heavy slot tops each light one up, and may become light itself."""
    entries = at(tables.entries, 0)
    chances = at(tables.keep, 0)
    total = 0.0
    heaviest = low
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
def _add_up(tables: TailSums, weights: Pointer, low: int, high: int) -> None:
    tails = at(tables.tails, 0)
    total = 0.0
    for i in range(high - 1, low - 1, -1):
        tails[i] = total = total + weights[i]


@inner_kernel
def _pick_by_tails(tables: TailSums, k: int, draw: np.uint64) -> int:
    first = at(tables.first, k)
    entry: int = first[0]
    tails = at(tables.tails, 0)
    point = np.int64(draw >> np.uint64(11)) * 2.0**-53 * tails[entry]  # under the whole sum, even once rounded
    for i in range(first[0] + 1, first[1]):
        entry = i if tails[i] > point else entry
    return entry


@inner_kernel
def _pick_by_alias(tables: AliasTables, k: int, draw: np.uint64) -> int:
    first = at(tables.first, k)
    whole, fraction = wide_product(draw, first[1] - first[0])
    slot = first[0] + np.int64(whole)
    entry: int = at(tables.entries, 2 * slot)[int(fraction >= at(tables.keep, slot)[0])]
    return entry


#: fill(tables, weights, low, high) fills the table that has those entries. It may overwrite their weights.
fill = by_type({AliasTables: _level, TailSums: _add_up})
#: pick(tables, k, draw) is the entry of table k for 64 random bits. It has no branch, as none could be predicted.
pick = by_type({AliasTables: _pick_by_alias, TailSums: _pick_by_tails})


@lean_kernel
def fill_all(tables: Tables, weights: Array) -> None:
    for k in range(len(tables.first) - 1):
        fill(tables, at(weights, 0), tables.first[k], tables.first[k + 1])
