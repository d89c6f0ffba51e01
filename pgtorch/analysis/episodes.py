"""Single episodes, in the classes by which the exact moments of groups see them.

A class z is a first state, a return and perhaps a length. The gradient of an episode's loss is a sum of a few vectors
x, each times a weight that depends on the rest of its group. `Episodes` gives X(z) = E[1_z x] and M(z) = E[1_z x xᵀ].
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.analysis.moments import check_size
from pgtorch.analysis.peers import check_work
from pgtorch.analysis.scores import TableScores
from pgtorch.estimators.trace import Trace
from pgtorch.model.mdp import TabularMDP
from pgtorch.objectives.distribution import Paths, outcome_chances, paths_of

_MOST_AT_ONCE = 2_000_000  # numbers in one array


class Episodes(ABC):
    """`ends` lists the ways in which episodes end, and `chances` are theirs given the first state."""

    #: Whether x is (u, v), with the weights (A, 1). Otherwise it is (u₊, u₋, v), with (max(A, 0), min(A, 0), 1).
    is_linear = True

    def __init__(self, scores: TableScores, ends: Paths, chances: Array, start: Array, divide: str | None) -> None:
        self.scores, self.start = scores, start[ends.starts]
        self.cut_share = (self.start[ends.origin] * chances)[ends.is_cut].sum()
        # Dividing by an episode's own length scales its vectors. Only the batch's length needs classes of its own.
        self.label, chosen, self.returns = ends.classes(lengths=divide == "batch")
        self.scale = 1 / ends.lengths if divide == "episode" else np.ones(len(chances))
        self.length = ends.lengths[chosen] if divide == "batch" else np.ones(len(chosen), np.int64)
        self.origin = ends.origin[chosen]
        self.chance = np.bincount(self.label, chances)

    def weights(self, advantages: Array) -> Array:
        """Of each kind of vector. The last kind may have none."""
        parts = [advantages] if self.is_linear else [np.maximum(advantages, 0), np.minimum(advantages, 0)]
        return np.stack([*parts, np.ones_like(advantages)])

    def combined(self, weights: Array) -> Tensor:
        """Σ_z weights[:, z] · X(z)."""
        pi = self.scores.pi
        credit = self._credit(weights[:, self.label] * self.scale)
        return self.scores.gradient(credit.reshape(pi.shape) / np.where(pi > 0, pi, 1))

    @abstractmethod
    def _credit(self, weights: Array) -> Array:
        """What multiplies each pair's score in the mean of x times these weights [kinds, ends]."""

    @abstractmethod
    def vectors(self) -> tuple[Array, Array]:
        """X [kinds, K, parameters] and M [kinds, kinds, K]."""


class Listed(Episodes):
    """Each episode by itself, for any loss. Each x is Σ_t slope_t ψ_t, for `slopes` [kinds, episodes, steps]."""

    def __init__(
        self, scores: TableScores, ends: Paths, chances: Array, start: Array, divide: str | None,
        pairs: Array, slopes: list[Array], is_linear: bool,
    ) -> None:  # fmt: skip
        super().__init__(scores, ends, chances, start, divide)
        self.chances, self.pairs, self.slopes, self.is_linear = chances, pairs, slopes, is_linear

    def _credit(self, weights: Array) -> Array:
        steps = sum((own * self.chances)[:, None] * slopes for own, slopes in zip(weights, self.slopes, strict=False))
        return np.bincount(self.pairs.ravel(), np.ravel(steps), self.scores.pi.size)

    def vectors(self) -> tuple[Array, Array]:
        scores, kinds = self.scores, len(self.slopes)
        check_work(5 * kinds * len(self.pairs) * (scores.size + scores.work / 20))
        by_class = np.zeros((kinds, len(self.chance), scores.size))
        products = np.zeros((kinds, kinds, len(self.chance)))
        for some in np.array_split(np.arange(len(self.pairs)), 1 + len(self.pairs) * scores.pi.size // _MOST_AT_ONCE):
            rows, pairs = np.repeat(np.arange(len(some)), self.pairs.shape[1]), self.pairs[some].ravel()
            slopes = (np.ravel(own[some] * self.scale[some, None]) for own in self.slopes)
            x = np.stack([scores.sums(own, pairs, rows, len(some)) for own in slopes])
            places = self.label[some], np.arange(len(some))
            collect = csr_array((self.chances[some], places), (len(self.chance), len(some)))
            by_class += np.stack([collect @ own for own in x])
            products += (np.einsum("jnp,knp->jkn", x, x).reshape(kinds**2, -1) @ collect.T).reshape(products.shape)
        return by_class, products


class Merged(Episodes):
    """By a pass over the graph of (step, state, return so far), in which episodes merge. So they may be countless.

    It takes only u = Σ_t ψ_t, and v = Σ_t γᵗ `pull`(s_t, a_t) ψ_t. `bonus` [S, A] is added to the rewards.
    """

    def __init__(
        self, scores: TableScores, mdp: TabularMDP, acting: Tensor, trace: Trace, start: Array, divide: str | None,
        bonus: Tensor | None, pull: Tensor | None,
    ) -> None:  # fmt: skip
        self.gamma = trace.returns.gamma
        extra = None if bonus is None else bonus.numpy()
        self.paths = paths = paths_of(mdp, trace.returns, trace.horizon, np.flatnonzero(start), True, extra)
        chances, self.pair = outcome_chances(mdp, acting)
        self.flows = [chances.numpy()[layer.outcome] for layer in paths.layers]
        self.pull = None if pull is None else pull.numpy().ravel()
        self.masses: list[Array] = [np.ones(len(paths.starts))]
        for layer, flows in zip(paths.layers, self.flows, strict=True):
            self.masses.append(np.bincount(layer.target, self.masses[-1][layer.source] * flows, layer.size))
        ended = np.concatenate([mass[layer.ends] for mass, layer in zip(self.masses[1:], paths.layers, strict=True)])
        super().__init__(scores, paths, ended, start, divide)
        self._first_end = np.cumsum([0, *(len(layer.ends) for layer in paths.layers)])

    def _signals(self, t: int, pairs: Array) -> list[Array]:
        """What multiplies ψ in u, and in any v."""
        return [np.ones(len(pairs))] + ([] if self.pull is None else [self.gamma**t * self.pull[pairs]])

    def _credit(self, weights: Array) -> Array:
        """By one pass backwards."""
        pi = self.scores.pi
        credit = np.zeros(pi.size)
        for kind, at_the_end in enumerate(weights[: 1 + (self.pull is not None)]):
            values: Array = np.zeros(self.paths.layers[-1].size)
            for t, layer in reversed(list(enumerate(self.paths.layers))):
                values[layer.ends] = at_the_end[self._first_end[t] : self._first_end[t + 1]]
                later = self.flows[t] * values[layer.target]
                pairs = self.pair[layer.outcome]
                by_link = self.masses[t][layer.source] * later * self._signals(t, pairs)[kind]
                credit += np.bincount(pairs, by_link, pi.size)
                values = np.bincount(layer.source, later, len(self.masses[t]))
        return credit

    def vectors(self) -> tuple[Array, Array]:
        """By one pass forwards."""
        scores, layers = self.scores, self.paths.layers
        check_size(len(scores.pi))
        check_work(sum(len(layer.source) for layer in layers) * (scores.size + scores.work) / 5)
        check_work(20 * max(len(self.chance), *(layer.size for layer in layers)) * scores.pi.size)
        kinds = 1 + (self.pull is not None)
        sums, squares = np.zeros((kinds, len(self.start), scores.size)), np.zeros((kinds, kinds, len(self.start)))
        by_class = np.zeros((kinds, len(self.chance), scores.size))
        products = np.zeros((kinds, kinds, len(self.chance)))
        for t, layer in enumerate(layers):
            source, target, flows, pairs = layer.source, layer.target, self.flows[t], self.pair[layer.outcome]
            signals, mass = self._signals(t, pairs), self.masses[t][source]
            along = [scores.dot(own, pairs, source) for own in sums]
            onward = np.zeros((kinds, kinds, layer.size))
            for j, k in np.ndindex(kinds, kinds):
                added = signals[j] * along[k] + signals[k] * (along[j] + signals[j] * mass * scores.squares[pairs])
                onward[j, k] = np.bincount(target, flows * (squares[j, k, source] + added), layer.size)
            moves = csr_array((flows, (target, source)), (layer.size, sums.shape[1]))
            added_scores = (scores.sums(flows * mass * signal, pairs, target, layer.size) for signal in signals)
            sums, squares = np.stack([moves @ own + new for own, new in zip(sums, added_scores, strict=True)]), onward
            ends = slice(*self._first_end[t : t + 2])
            collect = csr_array((self.scale[ends], (self.label[ends], layer.ends)), (len(self.chance), layer.size))
            by_class += np.stack([collect @ own for own in sums])
            products += (squares.reshape(kinds**2, -1) @ collect.power(2).T).reshape(products.shape)
        return by_class, products
