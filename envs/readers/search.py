"""A breadth-first search over an environment's observations, and the MDP that it finds."""

import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from pgtorch.envs.readers.numbered import Numbered
from pgtorch.envs.readers.toy_text import NoModel, discrete
from pgtorch.model.mdp import TabularMDP
from pgtorch.sampling.chance import Chance, Ways

MAX_STATES = 50_000
_MOST_SECONDS = 600
_LEAST_SHARE = 0.1  # of a core, down to which a wait is put down to other programs, and not to a `step` that sleeps
_MOST_UNREPEATED = 3000  # fractional observations, hardly any of which has come twice
_FIRST_REPORT, _LATER_REPORTS = 1.0, 3.0  # in seconds


class Outcome(NamedTuple):
    """Of `reset` or `step`."""

    key: Hashable
    reward: float
    terminated: bool
    truncated: bool


def _is_fractional(key: Hashable) -> bool:
    return any(map(_is_fractional, key)) if isinstance(key, tuple) else isinstance(key, float) and not key.is_integer()


class Search(ABC):
    """A subclass sets the `start`, lists the ways of `step`, and calls `add` for each state that those come to."""

    def __init__(self, env: Numbered, chance: Chance) -> None:
        self.env, self.chance = env, chance
        self.n_actions, self.first_action = discrete(env.action_space, "actions")
        self.masks: dict[Hashable, tuple[bool, ...]] = {}  # of each state that an episode can be in
        self.queue: deque[Hashable] = deque()
        self.start: Ways = {}
        self.ways: dict[tuple[Hashable, int], Ways] = {}
        self._next_report = time.monotonic() + _FIRST_REPORT
        self._began = time.monotonic(), time.process_time()
        self._spent = 0.0  # on steps, but for those since the following
        self._stepping_since: float | None = None

    @abstractmethod
    def step_ways(self, key: Hashable, action: int) -> Ways: ...

    def empty_the_queue(self) -> None:
        self._stepping_since = time.monotonic()
        while self.queue:
            self.expand(self.queue.popleft())
            self.report()
        self._spent += time.monotonic() - self._stepping_since
        self._stepping_since = None

    def expand(self, key: Hashable) -> None:
        for action in np.flatnonzero(self.masks[key]).tolist():
            self.ways[key, action] = self.step_ways(key, action)

    def add(self, key: Hashable, mask: tuple[bool, ...]) -> None:
        self.masks[key] = mask
        self.queue.append(key)
        if len(self.masks) > MAX_STATES:
            raise NoModel(f"it has no table, and more than the {MAX_STATES:,} states that are explored.")
        if len(self.masks) == _MOST_UNREPEATED and _is_fractional(key):
            outcomes = sum(map(len, self.ways.values()))
            if 0.9 * len(self.masks) < outcomes < 1.2 * len(self.masks):
                raise NoModel("its observations are continuous, so it has no finite set of states to explore.")

    def report(self) -> None:
        """Now and then show the progress, and give up if the states found so far would take too long."""
        if (now := time.monotonic()) < self._next_report:
            return
        done = len(self.ways) + (self.chance.share_done() if self._stepping_since else 0)
        spent = self._spent + now - (self._stepping_since or now) if done or self._stepping_since else 0.0
        if self._stepping_since and spent < _FIRST_REPORT / 2:  # too short a time to judge by, as after a slow `reset`
            return
        self._next_report = now + _LATER_REPORTS
        left = spent / max(done, 1e-9) * (sum(map(sum, self.masks.values())) - done)
        share = (time.process_time() - self._began[1]) / (now - self._began[0])
        if left * np.clip(share, _LEAST_SHARE, 1) > _MOST_SECONDS:
            raise NoModel(
                f"exploring it would take about {left / 60:,.0f} minutes, and at most {_MOST_SECONDS // 60} are spent. "
                "Give it a table `P[s][a]`, or make fewer draws in each step."
            )
        found = f"{len(self.masks) - len(self.queue):,} of the {len(self.masks):,} states found so far"
        print(f"Exploring: {found}, with at least {max(left, 1):,.0f} s left", file=sys.stderr, flush=True)

    def mdp(self) -> TabularMDP:
        """Number the states as they are reached, unless they have numbers. Those that never occur are terminal."""
        env, numbers = self.env, self.env.numbers
        outcome: Any
        reached = dict.fromkeys(outcome.key for outcome in self.start)  # type: ignore[attr-defined]
        order, listed = list(reached), []
        for key in order:
            state = numbers.setdefault(key, len(numbers))
            for action in np.flatnonzero(self.masks[key]).tolist():
                for outcome, (chance, _) in self.ways[key, action].items():
                    ends = outcome.terminated or outcome.truncated
                    listed.append((state, action, chance, outcome.key, outcome.reward, ends))
                    if outcome.truncated:
                        env.cuts.add((key, action + self.first_action, outcome.key))
                    if not ends and outcome.key not in reached:
                        reached[outcome.key] = order.append(outcome.key)  # type: ignore[func-returns-value]
        outcomes = [(s, a, chance, numbers.get(key, s), *rest) for s, a, chance, key, *rest in listed]
        unreached = [s for key, s in numbers.items() if key not in reached]
        outcomes += [(s, a, 1.0, s, 0.0, True) for s in unreached for a in range(self.n_actions)]
        initial, allowed = np.zeros(len(numbers)), np.ones((len(numbers), self.n_actions), bool)
        for outcome, (chance, _) in self.start.items():
            initial[numbers[outcome.key]] = chance
        allowed[[numbers[key] for key in order]] = [self.masks[key] for key in order]
        env.observation_space = Discrete(len(numbers))
        mdp = TabularMDP.from_outcomes(*np.array(outcomes, float).T, initial, allowed)  # type: ignore[call-arg]
        mdp.observations = env.observations()
        return mdp
