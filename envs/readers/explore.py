"""The exact MDP of an environment, by a breadth-first search over its real `reset` and `step`, and their chance."""

import copy
import sys
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from pgtorch.envs.readers.copies import Copier
from pgtorch.envs.readers.generators import standing_in
from pgtorch.envs.readers.numbered import Numbered
from pgtorch.envs.readers.toy_text import Env, NoModel, discrete, unpacked
from pgtorch.model.mdp import TabularMDP
from pgtorch.sampling.chance import Chance, Unlistable, Ways

MAX_STATES = 50_000
_MOST_UNREPEATED = 3000  # fractional observations, hardly any of which has come twice
_QUIET_SECONDS = 3.0


class Outcome(NamedTuple):
    """Of `reset` or `step`. Listed ways keep with it whatever `step_ways` needs to go on from there."""

    key: Hashable
    reward: float
    terminated: bool
    mask: tuple[bool, ...]


class _SharedChanged(Exception):
    pass


class Explored(Numbered):
    """A state is whatever is observed, and the search goes back to one through copies of the environment."""

    @contextmanager
    def searching(self, shares_large: bool) -> Iterator[None]:
        space = self.env.observation_space
        self.numbers, self.shown = {}, {}
        if isinstance(space, Discrete):
            if space.n > MAX_STATES:
                raise NoModel(f"it has no table, and its {space.n:,} states are more than the {MAX_STATES:,} explored.")
            self.count(range(space.start, space.start + space.n))
        self._chance, self._copy = Chance(), Copier(self.env)
        self._first = self._copy(self.env)
        self._copy.share_constants(self._first, shares_large)
        try:
            with standing_in(self._first, self._chance):
                yield
        except Unlistable as reason:
            raise NoModel(f"{reason}.") from None

    def check_shared(self) -> None:
        if not self._copy.are_constant():
            raise _SharedChanged

    def reset_ways(self) -> Ways:
        def reset() -> tuple[Outcome, Any]:
            env = self._copy(self._first)
            observation, info = env.reset()
            return self._outcome(env, observation, 0.0, False, info), env

        return self._chance.every_way(reset)

    def step_ways(self, saved: Any, action: int) -> Ways:
        def step() -> tuple[Outcome, Any]:
            env = self._copy(saved)
            result = env.step(action)
            return self._outcome(env, *unpacked(result)[:3], result[4]), env

        return self._chance.every_way(step)

    def _outcome(self, env: Env, observation: Any, reward: float, terminated: bool, info: Any) -> Outcome:
        if (key := self.key(observation)) not in self.shown:
            self.shown[key] = copy.deepcopy(observation)
        return Outcome(key, reward, terminated, () if terminated else _action_mask(env, info))


def _action_mask(env: Env, info: Any) -> tuple[bool, ...]:
    """By `action_masks()`, or else by `info["action_mask"]`. Taxi's is only advice, as its own table shows."""
    n_actions = discrete(env.action_space, "actions")[0]
    mask = None
    if env.has_wrapper_attr("action_masks"):
        masks = env.get_wrapper_attr("action_masks")
        mask = masks() if callable(masks) else masks
    elif isinstance(info, dict) and not any(kind.__name__ == "TaxiEnv" for kind in type(env.unwrapped).__mro__):
        mask = info.get("action_mask")
    flags = (True,) * n_actions if mask is None else tuple(np.array(mask, bool).ravel().tolist())
    if len(flags) != n_actions or not any(flags):
        raise NoModel(f"its action mask must have {n_actions} flags, and allow an action until the episode ends.")
    return flags


def _is_fractional(key: Hashable) -> bool:
    return any(map(_is_fractional, key)) if isinstance(key, tuple) else isinstance(key, float) and not key.is_integer()


class _Search:
    def __init__(self, env: Explored) -> None:
        self.env = env
        self.masks: dict[int, tuple[bool, ...]] = {}  # of each state that an episode can be in
        self.queue: deque[tuple[int, Any]] = deque()
        self.outcomes: list[tuple[int, int, float, Hashable, float, bool]] = []
        self.shown_at = time.monotonic()

    def run(self) -> dict[int, float]:
        """Fill `outcomes`, and return the chance of starting in each state."""
        first_action = discrete(self.env.action_space, "actions")[1]
        start = {self._state(outcome, saved): chance for outcome, (chance, saved) in self.env.reset_ways().items()}
        while self.queue:
            state, saved = self.queue.popleft()
            for action in np.flatnonzero(self.masks[state]).tolist():
                outcome: Any
                for outcome, (chance, after) in self.env.step_ways(saved, first_action + action).items():
                    if not outcome.terminated:
                        self._state(outcome, after)
                    self.outcomes.append((state, action, chance, outcome.key, outcome.reward, outcome.terminated))
            done = len(self.masks) - len(self.queue)
            if done & (done - 1) == 0 or not self.queue:  # at each power of two, and last
                self.env.check_shared()
            self._show_progress(done)
        return start

    def _state(self, outcome: Any, saved: Any) -> int:
        """Its number. A new one joins the queue."""
        state = self.env.numbers.setdefault(outcome.key, len(self.env.numbers))
        if state not in self.masks:
            self.masks[state] = outcome.mask
            self.queue.append((state, saved))
            self._check_size(outcome.key)
        if self.masks[state] != outcome.mask:
            raise NoModel("one observation came with two action masks, so its observations hide part of its state.")
        return state

    def _check_size(self, key: Hashable) -> None:
        if len(self.masks) > MAX_STATES:
            raise NoModel(f"it has no table, and more than the {MAX_STATES:,} states that are explored.")
        is_endless = len(self.masks) > _MOST_UNREPEATED and 0 < len(self.outcomes) < 1.2 * len(self.masks)
        if is_endless and len(self.outcomes) > len(self.masks) * 0.9 and _is_fractional(key):
            raise NoModel("its observations are continuous, so it has no finite set of states to explore.")

    def _show_progress(self, done: int) -> None:
        if time.monotonic() - self.shown_at > _QUIET_SECONDS:
            print(f"Exploring: {done:,} of the {len(self.masks):,} states found so far", file=sys.stderr, flush=True)
            self.shown_at = time.monotonic()


def explore(env: Explored, shares_large: bool = True) -> TabularMDP:
    """Number the states of `env`, and tabulate them. Observations that never occur are terminal states."""
    search = _Search(env)
    try:
        with env.searching(shares_large):
            start = search.run()
    except _SharedChanged:
        return explore(env, shares_large=False)
    n_states, n_actions = len(env.numbers), discrete(env.action_space, "actions")[0]
    outcomes = [(s, a, chance, env.numbers.get(key, s), *rest) for s, a, chance, key, *rest in search.outcomes]
    outcomes += [(s, a, 1.0, s, 0.0, True) for s in range(n_states) if s not in search.masks for a in range(n_actions)]
    initial, allowed = np.zeros(n_states), np.ones((n_states, n_actions), bool)
    initial[list(start)] = list(start.values())
    allowed[list(search.masks)] = list(search.masks.values())
    env.observation_space = Discrete(n_states)
    mdp = TabularMDP.from_outcomes(*np.array(outcomes, float).T, initial, allowed)  # type: ignore[call-arg]
    mdp.observations = env.observations()
    return mdp
