"""The scores ψ(s, a) = ∇log π(a|s), by a table's logits or by a module's parameters, as linear maps."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from pgtorch._runtime.autograd import grad_or_zeros
from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError
from pgtorch.model.checks import as_policy, in_form_of, one_policy
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.policies import is_plain_table, joined, trainable

_MAX_ENTRIES = 2**27


def through_softmax(pi: Tensor, by_pi: Tensor) -> Tensor:
    """π (x − E_π x). Measuring x from the likeliest action keeps that action's entry accurate as π saturates."""
    likeliest = pi.argmax(-1, True).expand(*by_pi.shape[:-1], 1)
    weighted = torch.where(pi > 0, pi * (by_pi - by_pi.gather(-1, likeliest)), 0)
    return weighted - pi * weighted.sum(-1, True)


def _of_others(rows: Array) -> Array:
    """For each entry, the sum of the others in its row, with nothing subtracted."""
    padded = np.pad(rows, ((0, 0), (1, 1)))
    return np.asarray(padded.cumsum(-1)[:, :-2] + padded[:, ::-1].cumsum(-1)[:, ::-1][:, 2:])


def _by_row_and_pair(weights: Array, pairs: Array, rows: Array, n_rows: int, n_pairs: int) -> Array:
    return np.bincount(rows * n_pairs + pairs, weights, n_rows * n_pairs).reshape(n_rows, n_pairs)


class TableScores:
    """ψ(s, a) is e(a) − π(·|s) in the row of s. `pi` has the rows of the `table`, and vectors have `size` entries.

    Where π is 0, ψ is 0, as it is in a sampled gradient.
    """

    moves_sums = False  # whether the parameters can change the sum of a row, as they can if they are π itself

    def __init__(self, mdp: TabularMDP, given: Tensor, timed: bool) -> None:
        self.given = as_policy(mdp, given)
        self.table = one_policy(mdp, self.given, timed)
        self.pi, self.shape = self.table.flatten(0, -2).numpy(), self.table.shape
        self.size = self.work = self.pi.size  # the `work` is the multiplications of `dot` for each vector

    def pulled(self, by_logits: Array) -> Array:
        """A gradient by the table's logits, as one by the parameters."""
        return by_logits

    def in_logits(self, direction: Array) -> Array:
        """How the logits move as the parameters move along `direction`."""
        return direction

    def by_parameters(self, vector: Array) -> Array:
        """A vector with one entry for each parameter."""
        return vector

    def coordinates(self, by_logits: Tensor) -> Tensor:
        """Gradients by a table's logits [n, S·A] as vectors [n, size]."""
        return by_logits

    def gradient(self, worth: Array) -> Tensor:
        """Σ_{s,a} worth(s, a) π(a|s) ψ(s, a), shaped like the parameters."""
        return through_softmax(torch.from_numpy(self.pi), torch.from_numpy(worth)).reshape(self.shape)

    def by_state(self, worth: Array) -> Array:
        """The same for each state alone, [S, size]."""
        n = len(self.pi)
        vectors = np.zeros((n, *self.pi.shape))
        vectors[np.arange(n), np.arange(n)] = self.gradient(worth).numpy().reshape(self.pi.shape)
        return vectors.reshape(n, -1)

    def sums(self, weights: Array, pairs: Array, rows: Array, count: int) -> Array:
        """Σ weight · ψ(pair) for each of `count` rows, [count, size]."""
        weights = weights * (self.pi.take(pairs) > 0)
        by_pair = _by_row_and_pair(weights, pairs, rows, count, self.pi.size).reshape(-1, self.pi.shape[1])
        others = _of_others(by_pair).reshape(count, *self.pi.shape)
        return np.reshape(by_pair.reshape(others.shape) * _of_others(self.pi) - others * self.pi, (count, -1))

    def dot(self, vectors: Array, pairs: Array, rows: Array) -> Array:
        """ψ(pair) · vectors[row] for each of these pairs and rows."""
        means = np.einsum("tsa,sa->ts", vectors.reshape(-1, *self.pi.shape), self.pi)
        return np.where(self.pi.take(pairs) > 0, vectors[rows, pairs] - means[rows, pairs // self.pi.shape[1]], 0)

    @cached_property
    def squares(self) -> Array:
        """‖ψ‖² for each pair, with no 1 − π to cancel."""
        return np.ravel((_of_others(self.pi) ** 2 + _of_others(self.pi**2)) * (self.pi > 0))


class ModuleScores(TableScores):
    """With more parameters than pairs, vectors are written in an orthonormal basis of the scores' span."""

    def __init__(self, mdp: TabularMDP, policy: nn.Module, timed: bool) -> None:
        # The graph keeps copies, as the variance is found later, when the module may have been trained.
        with torch.enable_grad(), saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            super().__init__(mdp, policy(), timed)
        self.parameters = trainable(policy)
        self.shape = joined(self.parameters).shape
        self.size = min(self.shape.numel(), self.pi.size)
        self.work = self.size * self.pi.size
        probe = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, self.pi.shape))  # so that no slopes cancel
        by_sums = self._pull_back(probe[:, :1].expand_as(probe))
        self.moves_sums = bool(by_sums.abs().max() > torch.finfo(self.given.dtype).eps ** 0.5)
        if self._pull_back(probe * torch.from_numpy(self.pi == 0)).norm() > 0:
            raise InputError(
                "the policy's parameters move a probability that is 0, so its score is infinite, and samples miss that "
                "part of the gradient. For gradients by the logits of a table, pass `policy().detach()`."
            )

    def _pull_back(self, by_pi: Tensor, batch: tuple[int, ...] = ()) -> Tensor:
        """Gradients by π as those by the parameters, [*batch, parameters]."""
        outer = in_form_of(self.given, by_pi).reshape(*batch, *self.given.shape)
        options = {"retain_graph": True, "create_graph": outer.requires_grad, "is_grads_batched": bool(batch)}
        parts = grad_or_zeros(self.given, self.parameters, outer, **options)
        whole = (part.expand(*batch, *own.shape) for part, own in zip(parts, self.parameters, strict=True))
        return torch.cat([part.reshape(*batch, -1) for part in whole], -1).cpu().double()

    def gradient(self, worth: Array) -> Tensor:
        return self._pull_back(torch.from_numpy(worth - (self.pi * worth).sum(-1, keepdims=True))).view(self.shape)

    def pulled(self, by_logits: Array) -> Array:
        return self.gradient(by_logits.reshape(self.pi.shape) / np.where(self.pi > 0, self.pi, np.inf)).numpy()

    @torch.enable_grad()
    def in_logits(self, direction: Array) -> Array:
        dual = torch.zeros_like(self.table, requires_grad=True)
        pulled = self._pull_back(dual / self.table.where(self.table > 0, torch.inf))
        return torch.autograd.grad(pulled, dual, torch.from_numpy(direction).flatten())[0].numpy()

    @cached_property
    def _factors(self) -> tuple[Array, Array | None]:
        """The scores [S·A, size], and any basis [parameters, size] that they are written in."""
        pairs = self.pi.size
        if pairs * max(pairs, self.shape.numel()) > _MAX_ENTRIES:
            raise InputError(
                f"pairs × parameters, and pairs², may be at most {_MAX_ENTRIES:,} for a module's variance."
            )
        slopes = torch.cat([self._pull_back(units, (len(units),)) for units in torch.eye(pairs).split(256)])
        scores = slopes.numpy() / np.where(self.pi > 0, self.pi, 1).reshape(-1, 1)
        if self.moves_sums:  # each row of π is divided by its sum
            scores -= slopes.view(*self.pi.shape, -1).sum(1).numpy().repeat(self.pi.shape[1], 0)
        if self.size == self.shape.numel():
            return scores, None
        basis, triangle = np.linalg.qr(scores.T)
        return np.ascontiguousarray(triangle.T), basis

    @property
    def _scores(self) -> Array:
        return self._factors[0]

    def by_parameters(self, vector: Array) -> Array:
        basis = self._factors[1]
        return vector if basis is None else np.asarray(basis @ vector)

    def coordinates(self, by_logits: Tensor) -> Tensor:
        return by_logits @ torch.from_numpy(self._scores)

    def by_state(self, worth: Array) -> Array:
        return np.asarray(np.einsum("sa,sap->sp", self.pi * worth, self._scores.reshape(*self.pi.shape, -1)))

    def sums(self, weights: Array, pairs: Array, rows: Array, count: int) -> Array:
        return np.asarray(_by_row_and_pair(weights, pairs, rows, count, self.pi.size) @ self._scores)

    def dot(self, vectors: Array, pairs: Array, rows: Array) -> Array:
        return np.asarray((self._scores @ vectors.T)[pairs, rows])

    @cached_property
    def squares(self) -> Array:
        return np.asarray(np.square(self._scores).sum(-1))


def scores_of(mdp: TabularMDP, policy: Tensor | nn.Module, timed: bool = False) -> TableScores:
    """For one policy, as probabilities or as a module."""
    if not isinstance(policy, nn.Module):
        return TableScores(mdp, policy, timed)
    if not trainable(policy):
        raise InputError("the policy has no parameters to take gradients by. Pass `policy()`.")
    return TableScores(mdp, policy(), timed) if is_plain_table(policy) else ModuleScores(mdp, policy, timed)
