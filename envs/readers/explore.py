"""The exact MDP of an environment, from every way that its real `reset` and `step` can go.

It rests on two assumptions, and checks both. All chance goes through stand-ins: `generators.py` sees to that. And the
observation is the whole state: whatever differs between two arrivals at one is made `Unknown`, the state is tried
again, and the results must not depend on it.
"""

import copy
import math
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from pgtorch._runtime.callers import is_within
from pgtorch.envs.readers import search
from pgtorch.envs.readers.caches import Cache
from pgtorch.envs.readers.generators import standing_in
from pgtorch.envs.readers.insides import SEQUENCE
from pgtorch.envs.readers.numbered import Numbered
from pgtorch.envs.readers.search import Outcome, Search
from pgtorch.envs.readers.snapshots import Baseline, Hidden, Snapshot, differences
from pgtorch.envs.readers.toy_text import Env, NoModel, discrete, own_generator, unpacked
from pgtorch.envs.readers.unknown import Matters, Unfollowed, Unknown, is_unknown
from pgtorch.errors import InputError
from pgtorch.model.mdp import TabularMDP
from pgtorch.sampling.chance import Chance, Unlistable, Ways

_WATCHED_IN_A_RUN = 20_000  # members of constants. If there are more, they are looked at less often
_LONG = 64  # entries, from which a growing list is first taken for a log
_LIBRARIES = ("pgtorch", "numpy", "scipy", "torch", *sys.stdlib_module_names)
_LIMIT = ". If it is a limit on the steps, report that as `truncated`, and not as `terminated`"


class HiddenState(NoModel):
    """The observation is not the whole state."""


class _StartAgain(BaseException):
    """The search has assumed something, to save time, that has turned out to be false."""


class _HidesMore(BaseException):
    """The snapshot that is being stepped from has changed."""


class _Raised(NamedTuple):
    """The outcome of a run in which the environment raised."""

    kind: type


class _Failed(Exception):
    def __init__(self, error: Exception, actions: list[int]) -> None:
        self.error, self.actions = error, actions


class _Path(NamedTuple):
    """The first way by which a state was reached: from the one `before`, or by `reset`, with these draws."""

    before: "_Path | None"
    action: int
    draws: Sequence[int]

    def in_order(self) -> "list[_Path]":
        parts = [self]
        while parts[-1].before:
            parts.append(parts[-1].before)
        return parts[::-1]


def _action_mask(env: Env, info: Any) -> tuple[bool, ...]:
    """By `action_masks()`, or else by `info["action_mask"]`. Taxi's is only advice, as its own table shows."""
    n_actions = discrete(env.action_space, "actions")[0]
    mask = None
    if env.has_wrapper_attr("action_masks"):
        masks = env.get_wrapper_attr("action_masks")
        mask = masks() if callable(masks) else masks
    elif isinstance(info, dict) and not any(kind.__name__ == "TaxiEnv" for kind in type(env.unwrapped).__mro__):
        mask = (info if not is_unknown(info) or "action_mask" in info._like else {}).get("action_mask")  # type: ignore[attr-defined]
    flags = (True,) * n_actions if mask is None else tuple(np.array(mask, bool).ravel().tolist())
    if len(flags) != n_actions or not any(flags):
        raise NoModel(f"its action mask must have {n_actions} flags, and allow an action until the episode ends.")
    return flags


def _agreed(options: list[Ways], origin: str) -> Ways:
    """The ways that all values of an unknown give. A truncation that only some give is a time limit, and ignored."""
    finished = [ways for ways in options if any(type(outcome) is not _Raised for outcome in ways)] or options
    best = min(finished, key=lambda ways: sum(ways[own][0] for own in ways if getattr(own, "truncated", False)))
    expected = _without_truncation(best)
    for found in map(_without_truncation, finished):
        if found.keys() != expected.keys() or not all(math.isclose(found[own], expected[own]) for own in found):
            is_end = any(getattr(own, "terminated", False) for own in found.keys() ^ expected.keys())
            raise Matters(origin, _LIMIT if is_end and isinstance(origin, Hidden) else "")
    return best


def _without_truncation(ways: Ways) -> dict[Hashable, float]:
    chances = defaultdict[Hashable, float](float)
    for outcome, (chance, _) in ways.items():
        chances[outcome._replace(truncated=False) if type(outcome) is Outcome else outcome] += chance
    return chances


class _Assumptions:
    """What lets a search save time, until it is seen to be false."""

    def __init__(self, env: Env, chance: Chance) -> None:
        self.env, self.chance = env, chance
        self.baseline = Baseline(env)  # its constants are left out of snapshots
        self.by_path = self.baseline.is_blind  # or else a snapshot holds the whole state
        self.logs: dict[str, bool] = {}  # by origin, whether a long list is taken for one that does not matter
        self.listed = set[str]()  # the origins whose real values are tried in turn, and not taken for unknown
        self.caches: list[Cache] = []
        self.overwrites = not self.by_path  # `reset` sets its variables, and does not change them in place

    def revise(self, refusal: BaseException | None = None) -> bool:
        """Go back to the beginning. Returns whether the `refusal` may be due to an assumption."""
        origin = getattr(refusal, "origin", None)
        has_changed = self.baseline.has_changed()
        self.baseline.undo()
        if refusal and self.overwrites and not has_changed:
            self.overwrites = False
            return True
        if origin and self.logs.get(origin):
            self.logs[origin] = False
            return True
        if isinstance(refusal, Unfollowed) and refusal.origin not in self.listed:
            self.listed.add(refusal.origin)
            return True
        nodes = self.baseline.nodes.values()
        table = next((n.value for n in nodes if type(n.value) is dict and Hidden(f"`{n.name}`") == origin), None)
        if has_changed or table is None or not origin:
            return has_changed
        self.caches.append(cache := Cache(self.chance, origin, table))
        self.baseline.substitute(lambda value: cache if value is table else value)
        self.baseline = Baseline(self.env)
        return not any(node.value is table for node in self.baseline.nodes.values())

    def cached(self) -> int:
        return sum(len(cache.entries) for cache in self.caches)


class _Explorer(Search):
    def __init__(self, env: Numbered, chance: Chance, assumed: _Assumptions, check: Callable[[], None]) -> None:
        super().__init__(env, chance)
        self.assumed, self.check = assumed, check
        self.first = self._snapshot()
        self.saved: dict[Hashable, Snapshot] = {}
        self.paths: dict[Hashable, _Path] = {}
        self.hidden: dict[Hashable, str] = {}  # the latest origin of hidden state at each observation that has any
        self.anywhere = self._snapshot()
        #: From which `reset` is still to be tried.
        self.sources: list[tuple[Snapshot, _Path | None]] = [(self.anywhere, None)] if assumed.overwrites else []
        self._varied = set[tuple[str, bool]]()
        self._waiting = set[Hashable]()
        self._unwatched = 0

    def run(self) -> None:
        """`reset` must give the same from every state, and is tried from enough of them to vary each variable."""
        if self.assumed.overwrites:  # then one snapshot stands for them all, in which all that varies is unknown
            self.chance.some_ways(self._once(self.first, None, None))
        else:
            self.sources.append((self.first, None))
        self.empty_the_queue()
        while self.sources:
            saved, path = source = self.sources[-1]
            with suppress(_HidesMore):
                ways = self._every_way(saved, path, None)
                self.sources.remove(source)
                names = dict.fromkeys(f"`{name}`" for name, _ in differences(self.first.root, saved.root))
                self.start = _agreed([self.start or ways, ways], Hidden(" or ".join(names)))
            self.empty_the_queue()
        self._check_constants()

    def expand(self, key: Hashable) -> None:
        self._waiting.discard(key)
        with suppress(_HidesMore):
            super().expand(key)
            if not self.assumed.overwrites:
                self._note_variables(self.saved[key], self.paths[key])
        if len(self.ways).bit_count() == 1:
            self.check()

    def step_ways(self, key: Hashable, action: int) -> Ways:
        ways = self._every_way(self.saved[key], self.paths[key], action + self.first_action)
        if (key, action) in self.ways:
            _agreed([ways, self.ways[key, action]], self.hidden[key])
        return ways

    def _once(self, saved: Snapshot, path: _Path | None, action: int | None) -> Callable[[], tuple[Hashable, Any]]:
        """One action from there, or `reset`."""

        def once() -> tuple[Hashable, Exception | None]:
            self.report()
            self._go_back(saved, path)
            try:
                observation, reward, terminated, truncated, info = self.chance.heeding(self._act, action)
                outcome = Outcome(key := self.env.key(observation), reward, terminated, truncated and not terminated)
                mask = None if terminated or truncated else _action_mask(self.env.env, info)
            except InputError:
                raise
            except Exception as error:  # which the environment may do for a value that it never really has
                if self.chance.doubt and isinstance(error, TypeError | AttributeError):
                    raise Unfollowed(self.chance.doubt, _line_of(error)) from error
                return _Raised(type(error)), error
            if key not in self.env.shown:
                self.env.shown[key] = copy.deepcopy(observation)
            here = _Path(None if action is None else path, action or 0, self.chance.draws())
            if mask is None:
                self._note_variables(self._snapshot(), here)
            else:
                self._arrive(key, mask, saved, here)
            self._unwatched += _WATCHED_IN_A_RUN
            if self._unwatched >= self.assumed.baseline.size:
                self._check_constants()
            return outcome, None

        return once

    def _every_way(self, saved: Snapshot, path: _Path | None, action: int | None) -> Ways:
        ways = self.chance.every_way(self._once(saved, path, action), _agreed)
        for _, error in ways.values():
            if error:
                self._check_constants()
                steps = [own.action for own in path.in_order()[1:]] if path else []
                raise _Failed(error, steps if action is None else [*steps, action])
        return ways

    def _act(self, action: int | None) -> tuple[Any, float, bool, bool, Any]:
        if action is None:
            observation, info = self.env.env.reset()
            return observation, 0.0, False, False, info
        result: Any = self.env.env.step(action)
        for unknown in filter(is_unknown, result[:2]):
            unknown.refuse()
        return *unpacked(result), result[4]

    def _go_back(self, saved: Snapshot, path: _Path | None) -> None:
        if self.assumed.by_path and path:
            self.first.restore()
            for part in path.in_order():
                with self.chance.repeating(part.draws):
                    self._act(part.action if part.before else None)
        saved.restore(self.chance, self.assumed.by_path)

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self.env.env, self.assumed.baseline.constants)
        if not self.assumed.by_path and any(node.form.is_sealed for node in snapshot.nodes.values()):
            self.assumed.by_path, self.assumed.overwrites = True, False
            raise _StartAgain
        return snapshot

    def _arrive(self, key: Hashable, mask: tuple[bool, ...], source: Snapshot, path: _Path) -> None:
        snapshot, origin = self._snapshot(), ""
        if key not in self.saved:
            self._forget_logs(snapshot, source)
            self.saved[key], self.paths[key] = snapshot, path
            self._waiting.add(key)
            self.add(key, mask)
        elif origin := self.saved[key].join(snapshot, self.chance, self.assumed.listed):
            self.hidden[key] = origin
            if key not in self._waiting:  # it goes first, so that later states are found with what is hidden
                self._waiting.add(key)
                self.queue.appendleft(key)
        if self.assumed.overwrites and (origin or self.saved[key] is snapshot):
            self._note_variables(self._snapshot(), path)
        if mask != self.masks[key]:
            self._check_constants()
            raise Matters(self.hidden.get(key) or self.chance.doubt or Hidden("its action mask"))
        if origin and self.saved[key] is source:
            raise _HidesMore

    def _forget_logs(self, snapshot: Snapshot, source: Snapshot) -> None:
        """A list that grows at each step would make the time grow as the square of the number of states."""
        for place, node in snapshot.nodes.items():
            if node.form is SEQUENCE and len(node.members) > _LONG and place in source.nodes:
                origin = Hidden(f"`{node.name}`")
                if len(node.members) > len(source.nodes[place].members) and self.assumed.logs.setdefault(origin, True):
                    node.unknown = Unknown(self.chance, origin, list(node.value))

    def _note_variables(self, snapshot: Snapshot, path: _Path) -> None:
        if self.assumed.overwrites:
            if self.anywhere.join(snapshot, self.chance, self.assumed.listed):
                self.sources[:] = [(self.anywhere, None)]
                if path.before is None and self.ways:  # it is being reset from
                    raise _HidesMore
        elif not self._varied.issuperset(varied := set(differences(self.first.root, snapshot.root))):
            self._varied |= varied
            self.sources.append((snapshot, path))

    def _check_constants(self) -> None:
        self._unwatched = 0
        if self.assumed.baseline.has_changed():
            raise _StartAgain


def _search(env: Numbered, most_runs: float) -> _Explorer:
    chance = Chance(most_runs=most_runs)
    with standing_in(env.env, chance) as check:
        assumed = _Assumptions(env.env, chance)
        while True:
            env.shown, cached = {}, assumed.cached()
            try:
                with suppress(_StartAgain):
                    (explorer := _Explorer(env, chance, assumed, check)).run()
                    if assumed.cached() == cached:  # or else some steps have not been tried with the new entries
                        return explorer
                assumed.revise()
            except (Unlistable, _Failed) as reason:
                if not assumed.revise(reason):
                    raise


def _play_alone(env: Env, steps: int, actions: Sequence[int] = ()) -> None:
    """With its real generators. Each episode begins with the `actions`, as far as it can, and goes on at random."""
    random, first_action = own_generator(), discrete(env.action_space, "actions")[1]
    planned: list[int] | None = None
    for _ in range(steps):
        if planned is None:
            info, planned, length = env.reset()[1], list(actions), 0
        allowed = first_action + np.flatnonzero(_action_mask(env, info))
        result = env.step(planned.pop(0) if planned and planned[0] in allowed else int(random.choice(allowed)))
        info, length = result[-1], length + 1
        planned = None if any(unpacked(result)[2:]) or length > len(actions) + 30 else planned


def explore(env: Numbered, most_runs: float = math.inf) -> tuple[TabularMDP, bool]:
    """Number the states of `env`, and tabulate them. Also whether it has any state but its observation."""
    if isinstance(space := env.env.observation_space, Discrete):
        if space.n > search.MAX_STATES:
            raise NoModel(f"it has no table, and its {space.n:,} states are over the {search.MAX_STATES:,} explored.")
        env.count(range(space.start, space.start + space.n))
    before = Baseline(env.env)
    _play_alone(env.env, 100)  # so that it has imported what it needs, and shown any plain fault
    before.undo()
    try:
        explorer = _search(env, most_runs)
    except Unlistable as reason:
        is_hidden = isinstance(getattr(reason, "origin", None), Hidden)
        raise (HiddenState if is_hidden else NoModel)(f"{reason}.") from reason.__cause__
    except _Failed as failure:
        _play_alone(env.env, 20_000, failure.actions)
        raise NoModel(_only_when_explored(failure.error)) from failure.error
    return explorer.mdp(), bool(explorer.hidden or explorer.assumed.logs or explorer.assumed.by_path)


def users_frames(error: Exception) -> list[tuple[FrameType, int]]:
    """The frames and lines of the environment's own code that were running when it was raised."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if not is_within(frame.f_globals.get("__name__", ""), _LIBRARIES)]


def _line_of(error: Exception) -> str:
    frame, line = (users_frames(error) or [*traceback.walk_tb(error.__traceback__)])[-1]
    return f"{os.path.basename(frame.f_code.co_filename)}, line {line},"


def _only_when_explored(error: Exception) -> str:
    return (
        f"it runs alone, but under pgtorch's explorer {_line_of(error)} "
        f"raised {type(error).__name__}: {' '.join(str(error).split())}. That is a limit of the explorer, unless it is "
        "a case too rare for 20,000 real steps to meet."
    )
