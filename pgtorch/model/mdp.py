"""The finite MDP that every other module reads.

An *outcome* is one thing that can follow a state and an action: a probability, a next state, a reward, and
whether the episode terminates. A *pair* numbers a state and an action as s·A + a. A pair that is not allowed has
no outcomes.
"""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError
from pgtorch.model.arrays import (
    TOLERANCE,
    Numbers,
    action_sets,
    as_flags,
    as_indices,
    as_numbers,
    check_distribution,
    shaped,
)
from pgtorch.model.caches import Caches, of_links
from pgtorch.model.display import PUBLIC, Documented, as_html
from pgtorch.model.forms import KNOWN_ORDER, Entries, check_paid, entries_of, rewards_of

_MAX_DENSE_ENTRIES = 2**28
_ROUNDING = 1e-12  # a probability that is negative by less than this is 0
_DESCRIPTION = ("state_names", "action_names", "grid", "features", "captions", "restarts", "_observations", "_terminal")


class Table(NamedTuple):
    """Outcomes sorted by pair, as kernels read them. Those of a pair are `starts[pair]:starts[pair + 1]`."""

    starts: Array
    next_state: Array
    terminated: Array
    probability: Array
    reward: Array
    initial: Array


class Arrays(NamedTuple):
    """The arguments of `TabularMDP.from_arrays`."""

    transitions: Tensor
    rewards: Tensor
    initial: Tensor
    terminal: Tensor


class Outcomes(NamedTuple):
    """The arguments of `TabularMDP.from_outcomes`."""

    state: Tensor
    action: Tensor
    probability: Tensor
    next_state: Tensor
    reward: Tensor
    terminated: Tensor
    initial: Tensor
    allowed: Tensor


@dataclass(frozen=True)
class Grid:
    """How to draw a world. States number the cells that are not `#`, row by row; a move is (down, right)."""

    rows: tuple[str, ...]
    moves: tuple[tuple[int, int], ...]

    def cells(self) -> Array:
        """The letters, as an array of [height, width]."""
        return np.array(self.rows).view("U1").reshape(len(self.rows), -1)


@of_links
def _states(mdp: "TabularMDP") -> Array:
    return mdp.pair // mdp.n_actions


class TabularMDP(Caches, metaclass=Documented):
    """A finite Markov decision process. Build one with `make_mdp`, `from_outcomes` or `from_arrays`.

    Probabilities, rewards and a start distribution that require grad receive gradients from every exact quantity.
    The MDP follows such tensors as an optimiser changes them, and copies all other input.

    Attributes:
        n_states: S.
        n_actions: A.
        state_names: The names that a transition table gave the states, or None.
        action_names: The same for the actions.

    Example:
        >>> pg.TabularMDP.from_arrays(transitions=[[[1], [1]]], rewards=[[0.7, 0.3]])  # a bandit with two arms
        TabularMDP(1 states, 2 actions, 2 outcomes)
    """

    def __init__(
        self,
        pair: Array,
        probability: Numbers,
        next_state: Array,
        reward: Numbers,
        terminated: Array,
        initial: Array | Tensor,
        n_actions: int,
        allowed: Any = None,
    ) -> None:
        self.n_states = len(initial)
        self.n_actions = n_actions
        self.grid: Grid | None = None
        #: What a linear or neural policy sees of each state [S, F], where the world prescribes that.
        self.features: Array | None = None
        self._observations: Any = None
        #: From a table that names them.
        self.state_names: tuple[str, ...] | None = None
        self.action_names: tuple[str, ...] | None = None
        #: What pictures call a state and an action.
        self.captions = ("state", "action")
        #: Whether a terminating outcome moves straight to the start distribution: see `continuing`.
        self.restarts = False
        self._terminal: Array | None = None
        possible = probability.arrays()[0] != 0
        if not probability.live:
            possible &= (probability.arrays()[0] > 0) | ~(probability.arrays()[0] > -_ROUNDING)
        self.mask = self._action_sets(allowed, pair, possible, reward.arrays()[0])
        self.masked = not self.mask.all()
        kept = np.ones(len(pair), bool) if probability.live else possible
        kept = kept & self.mask.ravel()[pair] if self.masked else kept
        if not kept.all() or (pair[1:] < pair[:-1]).any():
            order = np.flatnonzero(kept)[np.argsort(pair[kept], kind="stable")]
            pair, next_state, terminated = pair[order], next_state[order], terminated[order]
            probability = probability.select(order)
            reward = reward.select(order)
        self.pair, self.next_state, self.terminated = pair, next_state, terminated
        self._starts = np.searchsorted(pair, np.arange(self.mask.size + 1))
        #: Where each outcome leads: its next state or, if it terminates, the node S.
        self.head = np.where(terminated, self.n_states, next_state) if terminated.any() else next_state
        self._of_links = {}
        self._set_numbers(probability, reward, Numbers.whole(initial))

    def _set_numbers(self, probability: Numbers, reward: Numbers, initial: Numbers) -> None:
        self._numbers = probability, reward, initial
        self.live = any(numbers.live for numbers in self._numbers)
        self._derived = {}
        self._check_numbers()

    @classmethod
    def from_outcomes(
        cls,
        state: Any,
        action: Any,
        probability: Any,
        next_state: Any,
        reward: Any,
        terminated: Any,
        initial: Any,
        allowed: Any = None,
    ) -> Self:
        """An MDP from six lists that have one entry for each thing that can follow a state and an action.

        A next state may be listed twice, with the same reward or another. A state that is entered only as an episode
        terminates needs no outcomes.

        Args:
            state: The state's number.
            action: The action's number.
            probability: Of this outcome, given the state and the action.
            next_state: Where it leads.
            reward: What it pays. −∞ rules the action out.
            terminated: Whether it ends the episode.
            initial: The start distribution, [S], whose length is the number of states.
            allowed: Booleans [S, A], or "listed" for the actions that have outcomes. By default all are allowed.

        Example:
            >>> coin = pg.TabularMDP.from_outcomes([0, 0], [0, 0], [0.5, 0.5], [0, 0], [1, 0], [True, True], [1])
            >>> pg.average_value(coin, [[1]], gamma=1).item()
            0.5
        """
        initial = as_numbers("initial", initial)
        if initial.ndim != 1 or len(initial) == 0:
            raise InputError(f"initial must be a distribution over states, [S], not shape {list(initial.shape)}.")
        columns: dict[str, Any] = {
            "state": as_indices("state", state, len(initial)),
            "action": as_indices("action", action, 2**31),
            "probability": as_numbers("probability", probability),
            "next_state": as_indices("next_state", next_state, len(initial)),
            "reward": as_numbers("reward", reward),
            "terminated": as_flags("terminated", terminated),
        }
        shapes = {name: list(column.shape) for name, column in columns.items()}
        if len(shapes["state"]) != 1 or shapes["state"] == [0] or len(set(map(tuple, shapes.values()))) > 1:
            raise InputError(f"outcomes must be lists of one length, and not empty, but their shapes are {shapes}.")
        columns |= {name: Numbers.whole(columns[name]) for name in ("probability", "reward")}
        n_actions = int(columns["action"].max()) + 1
        if np.ndim(allowed) == 2:
            n_actions = max(n_actions, np.shape(allowed)[1])
        state, next_state, terminated = columns["state"], columns["next_state"], columns["terminated"]
        ends = np.zeros(len(initial), bool)
        ends[next_state[terminated]] = True
        ends[state] = ends[next_state[~terminated]] = ends[Numbers.whole(initial).arrays()[0] != 0] = False
        outcomes = state * n_actions + columns["action"], columns["probability"], next_state, columns["reward"]
        if ends.any():
            _check_size(len(initial), n_actions, len(state))
            if allowed is not None and not isinstance(allowed, str):
                allowed = action_sets(allowed, (len(initial), n_actions))
                allowed[ends & ~allowed.any(-1)] = True
        return cls(*_resting_at(ends, n_actions, *outcomes, terminated), initial, n_actions, allowed)

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        initial: Any = None,
        terminal: Any = None,
        allowed: Any = None,
        order: str | None = None,
    ) -> Self:
        """An MDP from arrays of transition probabilities and rewards.

        Args:
            transitions: Probabilities [S, A, S], a sparse [S·A, S], or a sparse [S, S] for each action.
            rewards: [S], [S, A], or shaped as the transitions.
            initial: The start distribution, [S]. By default it is uniform over the states that are not terminal.
            terminal: Booleans [S]. Entering such a state ends the episode. It is worth 0, and its own rows are
                ignored.
            allowed: Booleans [S, A], or "listed" for the actions that have transitions.
            order: "state-first", "action-first" for [A, S, S], or "action-last" for [S, S, A]. It is needed if the
                shape does not show it.

        Example:
            >>> pg.TabularMDP.from_arrays([[[0, 1]], [[0, 1]]], [[5], [0]], terminal=[False, True]).initial.tolist()
            [1.0, 0.0]
        """
        n_states, n_actions, pair, next_state, probability, _ = entries = entries_of(transitions, order)
        ends = np.zeros(n_states, bool) if terminal is None else as_flags("terminal", terminal)
        shaped("terminal", ends, (n_states,))
        if initial is None and ends.all():
            raise InputError("every state is terminal, so no episode can start.")
        initial = shaped("initial", ~ends / np.sum(~ends) if initial is None else initial, (n_states,))
        reward, stated = rewards_of(rewards, entries)
        check_paid(stated, ends)
        listed = pair[probability.arrays()[0] != 0] if isinstance(allowed, str) else None
        allowed = action_sets(allowed, (n_states, n_actions), listed) & ~np.isneginf(stated.most)
        allowed[ends & ~allowed.any(-1)] = True
        outcomes = _resting_at(ends, n_actions, pair, probability, next_state, reward, ends[next_state])
        mdp = cls(*outcomes, initial, n_actions, allowed)
        if ends.any():
            mdp._terminal = ends
        return mdp

    @property
    def initial(self) -> Tensor:
        """The start distribution, [S]."""
        initial = self._numbers[2].tensor()
        return initial / initial.sum()

    @property
    def allowed(self) -> Tensor:
        """Whether each action may be taken in each state, [S, A]."""
        return torch.tensor(self.mask)

    @property
    def observations(self) -> Any:
        """What the environment shows in each state, in order: an array [S, ...] if they stack, and otherwise a list."""
        return np.arange(self.n_states) if self._observations is None else self._observations

    @observations.setter
    def observations(self, shown: Any) -> None:
        first = shown[0]
        is_flat = all(map(np.isscalar, first)) if isinstance(first, tuple) else not isinstance(first, dict)
        try:
            self._observations = np.array(shown) if is_flat else list(shown)
        except ValueError:  # their lengths differ
            self._observations = list(shown)

    @property
    def outcomes(self) -> Outcomes:
        """The arguments of `from_outcomes` for this MDP, sorted by state and action, with any derivatives.

        In a continuing task, an outcome that would terminate is listed once for each state that it may restart in.
        """
        probability, reward, initial = self.tensors()
        picks = np.arange(len(self.pair))
        next_state = self.next_state
        terminated = self.terminated
        if self.restarts:
            firsts = self.restart_states()
            picks = np.repeat(picks, np.where(terminated, len(firsts), 1))
            restarting, next_state = terminated[picks], next_state[picks]
            next_state[restarting] = np.resize(firsts, restarting.sum())
            probability = probability[picks] * torch.where(torch.tensor(restarting), self.initial[next_state], 1)
            terminated = np.zeros(len(picks), bool)
        state, action = map(torch.tensor, np.divmod(self.pair[picks], self.n_actions))
        links = torch.tensor(next_state), reward[picks], torch.tensor(terminated)
        return Outcomes(state, action, probability.clone(), *links, initial.clone(), self.allowed)

    def replace(
        self, *, rewards: Any = None, outcome_rewards: Any = None, allowed: Any = None, initial: Any = None
    ) -> Self:
        """A new MDP that differs from this one in the arguments that are given. A terminal state stays worth 0.

        Args:
            rewards: [S, A] or [S, A, S]. They may be any signal, such as a cost.
            outcome_rewards: One reward for each of `outcomes`, in place of `rewards`.
            allowed: Booleans [S, A], which may rule more actions out.
            initial: The start distribution, [S].

        Example:
            >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
            >>> round(pg.average_reward(mdp.replace(rewards=[[0, 1], [0, 1]]), pi).item(), 6)  # how often it switches
            0.5
        """
        if rewards is not None and outcome_rewards is not None:
            raise InputError("give either rewards or outcome_rewards, not both.")
        if outcome_rewards is not None and self.restarts:
            listed = self._described(type(self).from_outcomes(*self.outcomes))
            listed.restarts = False
            return listed.replace(outcome_rewards=outcome_rewards, allowed=allowed, initial=initial)
        probability, reward, start = self._numbers
        shape = (self.n_states, self.n_actions)
        ends = self.terminal_states()
        other = copy.copy(self)
        mask = self.mask if allowed is None else action_sets(allowed, shape, self.pair)
        if rewards is not None:
            given = as_numbers("rewards", rewards)
            if given.shape not in (shape, (*shape, self.n_states)):
                raise InputError(f"rewards must have shape {list(shape)} or [S, A, S], not {list(given.shape)}.")
            reward, stated = rewards_of(given, Entries(*shape, self.pair, self.next_state, probability, "state-first"))
            check_paid(stated, ends, self.mask)
        if outcome_rewards is not None:
            reward = Numbers.whole(shaped("outcome_rewards", outcome_rewards, self.pair.shape))
        if reward is not self._numbers[1]:
            mask = mask & ~action_sets("listed", shape, self.pair[np.isneginf(reward.arrays()[0])])
            reward = reward.select(np.where(ends[self.state], -1, np.arange(len(self.pair))))
        if initial is not None:
            start = Numbers.whole(shaped("initial", initial, shape[:1]))
            if self.terminated.any():  # restarts are links
                other._of_links = {}
        if np.array_equal(mask, self.mask):
            other._set_numbers(probability, reward, start)
            return other
        outcomes = self.pair, probability, self.next_state, reward, self.terminated
        return self._described(type(self)(*outcomes, start.source, self.n_actions, mask))

    def _described(self, other: Self) -> Self:
        self.terminal_states()
        vars(other).update({name: getattr(self, name) for name in _DESCRIPTION})
        return other

    def continuing(self) -> Self:
        """The task in which a terminating outcome pays its reward and moves straight to the start distribution."""
        if self.restarts or not self.terminated.any():
            return self
        continuing = object.__new__(type(self))
        vars(continuing).update(vars(self), restarts=True)
        return continuing

    def to_arrays(self) -> Arrays:
        """Dense transitions [S, A, S], mean rewards [S, A], initial [S] and terminal [S], as `from_arrays` takes them.

        It adds a terminal state if termination depends on the transition and not on the state. An action that is not
        allowed stays in place and pays −∞.
        """
        table, n = self.table, self.n_states
        self.check_dense(self.n_actions)
        transitions = np.zeros((n + 1, self.n_actions, n + 1))
        next_state = self.head
        ending = np.zeros(n + 1, bool)
        ending[self.next_state[self.terminated]] = not self.restarts
        idle = self.terminated & (table.reward == 0) & (self.next_state == self.state)
        marks_suffice = np.array_equal(ending[self.next_state], self.terminated) and idle[ending[self.state]].all()
        if marks_suffice:
            next_state = self.next_state
        np.add.at(transitions.reshape(-1, n + 1), (self.pair, next_state), table.probability)
        if self.restarts:
            transitions[..., :n] += transitions[..., n:] * table.initial
        elif not marks_suffice:
            ending = np.arange(n + 1) == n
            transitions[n, :, n] = 1.0
            n = n + 1
        rewards = np.pad(self.expected(table.reward), ((0, n - self.n_states), (0, 0)))
        states, actions = np.nonzero(~self.mask)
        transitions[states, actions, states] = 1.0
        rewards[states, actions] = -np.inf
        arrays = transitions[:n, :, :n], rewards, np.append(table.initial, 0.0)[:n], ending[:n]
        result = Arrays(*map(torch.tensor, arrays))
        vars(result.transitions)[KNOWN_ORDER] = "state-first"
        return result

    def __dir__(self) -> list[str]:
        return list(PUBLIC)

    def __repr__(self) -> str:
        sizes = f"{self.n_states} states, {self.n_actions} actions, {len(self.pair)} outcomes"
        return f"TabularMDP({sizes}{', continuing' if self.restarts else ''})"

    def _repr_html_(self) -> str:
        """For a notebook."""
        return as_html(self)

    # What follows serves pgtorch's own modules.

    @property
    def state(self) -> Array:
        """Of each outcome."""
        return self.derived(_states)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The outcomes' probabilities and rewards and the start distribution, not normalised, with derivatives."""
        if self.live:
            self._check_numbers()
        probability, reward, initial = (numbers.tensor() for numbers in self._numbers)
        return probability, reward, initial

    @property
    def table(self) -> Table:
        """The current numbers, normalised, without derivatives."""
        return self._tabulate() if self.live else self.derived(TabularMDP._tabulate)

    def terminal_states(self) -> Array:
        """The states [S] in which nothing is decided or earned. They stay so, whatever `replace` changes.

        Unless they were marked, they are those that no episode is ever in, and that only end and pay nothing.
        """
        if self._terminal is None:
            table = self.table
            active = np.zeros(self.n_states + 1, bool)
            active[self.head[table.probability > 0]] = active[self.state[~self.terminated | (table.reward != 0)]] = True
            entered = np.zeros(self.n_states, bool)
            entered[self.next_state[self.terminated]] = True
            self._terminal = entered & ~active[:-1] & (table.initial == 0)
        return self._terminal

    def paying(self, by_outcome: Array | Tensor) -> Self:
        """`replace(outcome_rewards=)` for rewards that pgtorch has worked out, with one for each stored outcome."""
        self.terminal_states()
        other = copy.copy(self)
        other._set_numbers(self._numbers[0], Numbers.whole(by_outcome), self._numbers[2])
        return other

    def restart_states(self) -> Array:
        """The states to which a restart can lead, now or once a trained start distribution has changed."""
        return np.flatnonzero(((self.table.initial > 0) | self._numbers[2].live) & self.terminated.any())

    def expected(self, by_outcome: Array) -> Array:
        """The mean over each pair's outcomes, [S, A]."""
        return self._sums(self.table.probability * by_outcome).reshape(self.mask.shape)

    def _sums(self, by_outcome: Array) -> Array:
        """Over each pair's outcomes."""
        sums = np.zeros(self.mask.size)
        allowed = self.mask.ravel()
        sums[allowed] = np.add.reduceat(by_outcome, self._starts[:-1][allowed])
        return sums

    @property
    def mean_rewards(self) -> Array:
        """r(s, a)."""
        return self.snapshot().recalled("mean rewards", None, lambda: self.expected(self.table.reward))

    def snapshot(self) -> Self:
        """The model as it is now, for a result that is computed later."""
        if not self.live:
            return self
        table = self.table
        now = copy.copy(self)
        now._of_links = {} if self._numbers[2].live else self._of_links
        now._set_numbers(Numbers(table.probability), Numbers(table.reward.copy()), Numbers(table.initial))
        return now

    def fingerprint(self) -> str:
        """A digest of the outcomes and the start distribution, which saving and reading back keep."""
        probability, reward, initial = (tensor.numpy(force=True) for tensor in self.tensors())
        digest = hashlib.sha256(np.append(initial, self.restarts).astype("<f8").data)
        possible = probability > 0
        for column in (self.pair, self.next_state, self.terminated, probability, reward):
            digest.update(column[possible].astype("<f8", copy=False).data)
        return digest.hexdigest()

    def check_dense(self, matrices: int) -> None:
        """Refuse to write out that many S × S matrices if they would be huge."""
        if (entries := matrices * self.n_states**2) > _MAX_DENSE_ENTRIES:
            raise InputError(f"dense transitions for {self.n_states:,} states would take {8e-9 * entries:,.0f} GB.")

    def _tabulate(self) -> Table:
        if self.live:
            self._check_numbers()
        probability, reward, initial = (numbers.arrays()[0] for numbers in self._numbers)
        totals = np.repeat(self._sums(probability), np.diff(self._starts))
        probability = np.divide(probability, totals, out=totals)
        return Table(self._starts, self.next_state, self.terminated, probability, reward, initial / initial.sum())

    def _name(self, pair: Any) -> str:
        return f"state {pair // self.n_actions}, action {pair % self.n_actions}"

    def _action_sets(self, allowed: Any, pair: Array, possible: Array, reward: Array) -> Array:
        shape = self.n_states, self.n_actions
        _check_size(*shape, len(pair))
        listed = pair if possible.all() else pair[possible]
        mask = action_sets(allowed, shape, listed)
        mask.flat[pair[possible & (reward == -np.inf)]] = False
        if not (fine := mask.any(-1)).all():
            raise InputError(f"state {fine.argmin()} has no allowed action, but an episode can be in it.")
        if (empty := mask & ~action_sets("listed", shape, listed)).any():
            raise InputError(
                f"transitions from {self._name(empty.argmax())} sum to 0, not 1. If that action cannot be taken "
                'there, leave it out of `allowed`, or pass allowed="listed".'
            )
        return mask

    def _check_numbers(self) -> None:
        probabilities, rewards, initials = (numbers.arrays() for numbers in self._numbers)
        for probability in probabilities:
            if not (fine := probability >= 0).all():
                where = self._name(self.pair[fine.argmin()])
                value = probability[fine.argmin()]
                raise InputError(f"transitions from {where} include the probability {value:g}.")
            sums = self._sums(probability)
            if not (fine := (np.abs(sums - 1) <= TOLERANCE) | ~self.mask.ravel()).all():
                where = self._name(fine.argmin())
                value = sums[fine.argmin()]
                hint = _ROUNDED if abs(value - 1) < 0.02 else _SHORT if value < 1 else "Is an outcome listed twice?"
                raise InputError(f"transitions from {where} sum to {value:g}, not 1. {hint}")
        if not (fine := np.isfinite(rewards)).all():
            where = self._name(self.pair[fine.all(0).argmin()])
            value = rewards[~fine][0]
            raise InputError(f"a reward of {where} is {value}; rewards must be finite.")
        check_distribution("the start distribution", initials)


_ROUNDED = "If they were rounded, give more digits, or divide them by their sum."
_SHORT = "If the rest is the chance that the episode ends, list it as a move to a terminal state."


def _check_size(n_states: int, n_actions: int, n_outcomes: int) -> None:
    if n_states * n_actions > max(n_outcomes, _MAX_DENSE_ENTRIES):
        raise InputError(f"{n_states:,} states with {n_actions:,} actions are too many. Number the actions from 0.")


def _resting_at(
    ends: Array,
    n_actions: int,
    pair: Array,
    probability: Numbers,
    next_state: Array,
    reward: Numbers,
    terminated: Array,
) -> tuple[Array, Numbers, Array, Numbers, Array]:
    """The same outcomes, but each action in a state that `ends` has just one: it stays, pays 0 and terminates."""
    if not ends.any():
        return pair, probability, next_state, reward, terminated
    kept, resting = np.flatnonzero(~ends[pair // n_actions]), np.flatnonzero(np.repeat(ends, n_actions))
    picks = np.r_[kept, np.full(len(resting), -1)]
    pair, next_state = np.r_[pair[kept], resting], np.r_[next_state[kept], resting // n_actions]
    return pair, probability.select(picks, 1.0), next_state, reward.select(picks, 0.0), np.r_[terminated, True][picks]
