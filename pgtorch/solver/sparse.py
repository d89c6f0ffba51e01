"""The compiled elimination behind autograd, with derivatives of every order.

With x = L⁻¹b, D = x_head − x_tail and y = L⁻ᵀc, the number cᵀx = yᵀb changes by y_tail · D for each unit of
a link's weight. A cotangent on D is a *flow*: a source at the link's head and a sink at its tail. So the
derivatives of values, differences and visits are again values, differences and visits.

Visits come as y = ŷ · 2^e, with e = 0 in float64's range. What is dual to them is passed scaled to match:
b̂ = b · 2^e, D̂ = D · 2^e(tail) and flows · 2^−e(tail). Then ŷ · D̂ is in range even if neither y nor D is.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import batched, check_not_vmapped, one_by_one
from pgtorch._runtime.compiled import Array, lean_kernel, step_kernel
from pgtorch._runtime.dynamo import not_compiled
from pgtorch._runtime.threads import spread
from pgtorch.model.mdp import TabularMDP
from pgtorch.solver.arithmetic import add, binary_exponent, pack, unpack
from pgtorch.solver.elimination import absorb_flows, backward, differences, eliminate, forward, link_difference
from pgtorch.solver.graph import graph_of
from pgtorch.solver.ordering import Tree, analyse, check_memory
from pgtorch.solver.scaled import NOTHING, Scaled
from pgtorch.solver.system import System


@step_kernel
def _place(tree: Tree, weights: Array, factor: Array) -> None:
    for link in range(len(weights)):
        factor[tree.slots[link]] = add(factor[tree.slots[link]], weights[link])


@lean_kernel
def _eliminate_each(tree: Tree, weights: Array, factors: Array, scratch: Array) -> None:
    for member in range(len(factors)):
        _place(tree, weights[member], factors[member])
        eliminate(tree, factors[member], scratch, np.int64(0), len(tree.fronts) - 1)


@lean_kernel
def _solve_each(tree: Tree, factors: Array, vectors: Array, transposed: bool) -> None:
    for member in range(len(factors)):
        forward(tree, factors[member], vectors[member], transposed)
        backward(tree, factors[member], vectors[member], transposed)


@lean_kernel
def _differences_each(tree: Tree, factors: Array, vectors: Array, result: Array, rows: Array, scratch: Array) -> None:
    for member in range(len(factors)):
        forward(tree, factors[member], vectors[member], np.bool_(False))
        differences(tree, factors[member], vectors[member], rows, scratch)
        for link in range(len(tree.slots)):
            result[member, link] = link_difference(tree, rows, link)


@lean_kernel
def _flows_each(tree: Tree, factors: Array, vectors: Array, flows: Array, placed: Array, scratch: Array) -> None:
    for member in range(len(factors)):
        placed[:] = 0
        _place(tree, flows[member], placed)
        forward(tree, factors[member], vectors[member], np.bool_(True))
        absorb_flows(tree, factors[member], placed, vectors[member], scratch)
        backward(tree, factors[member], vectors[member], np.bool_(True))


class _Factors:
    """The factors of those members of a batch that use one kind of number."""

    def __init__(self, mdp: TabularMDP, members: Array, choice: Array, chance: Array, wide: bool) -> None:
        self.members = members
        self.wide = wide
        self.tail = mdp.derived(graph_of).tail
        self.analysis = analysis = mdp.derived(analyse)
        if wide:
            (left, left_bits), (right, right_bits) = np.frexp(choice), np.frexp(chance)
            weights = pack(left * right, left_bits + right_bits)
            self.absent = weights == 0
        else:
            weights = choice * chance
        check_memory(mdp, 2 * analysis.tree.half * weights.itemsize, len(members))
        self.factors = np.zeros((len(members), 2 * analysis.tree.half), weights.dtype)
        self._run(_eliminate_each, [weights, self.factors], [analysis.block_space])

    def _run(self, step: Any, batched: list[Array], scratch: list[int], *options: bool) -> None:
        def task(first: int, stop: int) -> None:
            spaces = (np.zeros(size, self.factors.dtype) for size in scratch)
            step(self.analysis.tree, *(array[first:stop] for array in batched), *spaces, *options)

        spread(task, len(self.members), self.analysis.work, self.analysis.is_tiled)

    def _own(self, array: Array, bits: Any = 0.0) -> Array:
        return pack(array, bits) if self.wide else array

    def solve(self, vectors: Array, transposed: bool) -> Array:
        self._run(_solve_each, [self.factors, vectors], [], transposed)
        return vectors

    def values(self, rewards: Array, scale: Array) -> Array:
        vectors = self.solve(self._own(rewards, -scale), False)
        return unpack(vectors) if self.wide else vectors

    def differences(self, rewards: Array, scale: Array) -> Array:
        result = np.empty((len(self.members), len(self.tail)), self.factors.dtype)
        batched = [self.factors, self._own(rewards, -scale), result]
        self._run(_differences_each, batched, [self.analysis.tree.half, self.analysis.square_space])
        if not self.wide:
            return result
        result = unpack(result, scale[:, self.tail])
        return np.where(self.absent & np.isinf(result), 0, result)  # or 0 · ∞ would spoil second derivatives

    def visits(self, sources: Array, flows: Array | None, scale: Array, choose: bool) -> Array:
        """ŷ. With `choose`, first fill `scale` with the exponents of y."""
        vectors = self._own(sources)
        if flows is None:
            self.solve(vectors, True)
        else:
            batched = [self.factors, vectors, self._own(flows, scale[:, self.tail])]
            self._run(_flows_each, batched, [2 * self.analysis.tree.half, self.analysis.square_space])
        if self.wide and choose:
            scale[:] = np.where(vectors == 0, NOTHING, binary_exponent(vectors))
        return unpack(vectors, -scale) if self.wide else vectors


class SparseSystem(System):
    """Compiled state reduction, in an order that keeps the factor sparse."""

    cpu_only = True

    @staticmethod
    def rank(mdp: TabularMDP) -> Array:
        return mdp.derived(analyse).rank

    def __init__(self, mdp: TabularMDP, choice: Tensor, chance: Tensor, wide: Tensor | None) -> None:
        super().__init__(mdp, choice, chance, wide)
        self.weights = choice * chance  # only carries derivatives: the factors multiply for themselves
        left = choice.numpy(force=True)
        right = chance.numpy(force=True)
        kinds = np.zeros(len(left), bool) if wide is None else wide.numpy()
        self.groups = [
            _Factors(mdp, members, left[members], right[members], kind)
            for kind in (False, True)
            if len(members := np.flatnonzero(kinds == kind))
        ]
        self.unscaled = np.zeros((len(left), self.graph.size + 1))

    def values(self, rewards: Tensor) -> Tensor:
        values: Tensor = _Values.apply("values", self.weights, rewards, self, self.unscaled)
        return values

    def scaled_values(self, rewards: Scaled) -> Scaled:
        (group,) = (group for group in self.groups if group.wide)
        shape = self.unscaled.shape
        vectors = np.zeros(shape, complex)
        vectors[:, :-1] = pack(rewards.mantissa.numpy(force=True), np.asarray(rewards.exponent))
        solved = group.solve(vectors[group.members], False)
        vectors[:], vectors[group.members] = 0, solved
        exponent = binary_exponent(vectors[:, :-1])
        return Scaled(torch.from_numpy(unpack(vectors[:, :-1], -exponent)), torch.from_numpy(exponent)).normal()

    def differences(self, rewards: Tensor) -> Tensor:
        result: Tensor = _Values.apply("differences", self.weights, rewards, self, self.unscaled)
        return result

    def visits(self, sources: Tensor) -> Scaled:
        scale = np.zeros_like(self.unscaled)
        visits = _Visits.apply(self.weights, sources, None, self, scale, True)
        return Scaled(visits, torch.from_numpy(scale[:, :-1]) if any(group.wide for group in self.groups) else None)

    @not_compiled
    def run(
        self, name: str, vector: Tensor, scale: Array, *, flows: Tensor | None = None, choose: bool = False
    ) -> Tensor:
        """Apply one of the factors' methods to each group of members."""
        if batched(vector):
            return one_by_one(lambda one: self.run(name, one, scale, flows=flows), vector)
        if flows is not None and batched(flows):
            return one_by_one(lambda one: self.run(name, vector, scale, flows=one), flows)
        padded = self.unscaled.copy()
        padded[:, :-1] = vector.numpy(force=True)
        result = np.empty(self.weights.shape if name == "differences" else padded.shape)
        for group in self.groups:
            members = group.members
            exponents = scale[group.members]
            if name == "visits":
                carried = None if flows is None else flows.numpy(force=True)[members]
                result[members] = group.visits(padded[members], carried, exponents, choose)
                scale[members] = exponents
            else:
                result[members] = getattr(group, name)(padded[members], exponents)
        return torch.from_numpy(result if name == "differences" else result[:, :-1].copy())

    def by_weight(self, visits: Tensor, steps: Tensor) -> Tensor:
        """y_tail · D, the derivative by each link's weight."""
        return visits.index_select(1, torch.from_numpy(self.graph.tail)) * steps


class _Values(torch.autograd.Function):
    """The "values" or the "differences", by `name`. A cotangent is a source on the first, and a flow on the second."""

    @staticmethod
    def forward(ctx: Any, name: str, weights: Tensor, rewards: Tensor, system: SparseSystem, scale: Array) -> Tensor:
        result = system.run(name, rewards, scale)
        ctx.save_for_backward(weights, rewards, result if name == "differences" else None)
        ctx.constants = system, scale
        return result

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        check_not_vmapped()
        weights, rewards, steps = ctx.saved_tensors
        sources, flows = (outer, None) if steps is None else (torch.zeros_like(rewards), outer)
        visits = _Visits.apply(weights, sources, flows, *ctx.constants, False)
        steps = _Values.apply("differences", weights, rewards, *ctx.constants) if steps is None else steps
        return None, ctx.constants[0].by_weight(visits, steps), visits, None, None


class _Visits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        sources: Tensor,
        flows: Tensor | None,
        system: SparseSystem,
        scale: Array,
        choose: bool,
    ) -> Tensor:
        visits = system.run("visits", sources, scale, flows=flows, choose=choose)
        ctx.save_for_backward(weights, visits)
        ctx.constants = system, scale
        return visits

    @staticmethod
    def backward(ctx: Any, rewards: Tensor) -> tuple[Tensor | None, ...]:
        check_not_vmapped()
        weights, visits = ctx.saved_tensors
        steps = _Values.apply("differences", weights, rewards, *ctx.constants)
        by_source = _Values.apply("values", weights, rewards, *ctx.constants) if ctx.needs_input_grad[1] else None
        by_flow = steps if ctx.needs_input_grad[2] else None
        return ctx.constants[0].by_weight(visits, steps), by_source, by_flow, None, None, None
