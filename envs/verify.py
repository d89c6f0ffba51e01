"""A check that a table tells the truth, by comparing it with the environment's real `reset` and `step`."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from scipy.special import bdtr, bdtrc, chdtrc

from pgtorch.envs.toy_text import Env, NoModel, discrete
from pgtorch.mdp import TabularMDP

_RESETS, _WALK_STEPS, _PLACED_STEPS, _LONGEST_WALK = 500, 5_000, 15_000, 500
_FALSE_ALARM = 1e-9
_START = -1  # stands for `reset` among the pairs

Outcome = tuple[int, float, bool]


def verify(env: Env, mdp: TabularMDP, subject: str) -> None:
    """Raise if `env` does something that `mdp` rules out, or does things at clearly other rates.

    It walks at random from `reset`. Where the state is the attribute `s`, as in toy_text, it also places the
    agent to try every pair. `subject` begins the message.
    """
    seen = _observe(env, mdp)
    pooled, freedom, worst = 0.0, 0, (0.0, "")
    for pair, counts in seen.items():
        where = "`reset`" if pair == _START else f"state {pair // mdp.n_actions}, action {pair % mdp.n_actions}"
        listed, tally, n = _listed(mdp, pair), Counter[Outcome](), counts.total()
        for outcome, count in counts.items():
            match = outcome if outcome in listed else next((o for o in listed if _same(o, outcome)), None)
            if match is None:
                raise NoModel(f"{subject}: {where} gave {_describe(outcome, pair)}, which the table rules out.")
            tally[match] += count
        if len(listed) == 1:
            continue
        chances, found = np.array(list(listed.values())), np.array([tally[outcome] for outcome in listed])
        tails = np.minimum(bdtr(found, n, chances), np.where(found > 0, bdtrc(found - 1, n, chances), 1))
        i = int(tails.argmin())
        complaint = (
            f"{subject}: {where} gave {_describe(list(listed)[i], pair)} {found[i]} times in {n}, "
            f"but the table gives that the chance {chances[i]:.3g}."
        )
        if tails[i] * 2 * len(listed) * len(seen) < _FALSE_ALARM:
            raise NoModel(complaint)
        if n * chances.min() >= 10:  # enough for Pearson's test, which adds up small errors over many pairs
            pooled, freedom = (pooled + ((found - n * chances) ** 2 / (n * chances)).sum(), freedom + len(listed) - 1)
            worst = max(worst, (1 - tails[i], complaint))
    if freedom and chdtrc(freedom, pooled) < _FALSE_ALARM:
        raise NoModel(worst[1])


def _observe(env: Env, mdp: TabularMDP) -> dict[int, Counter[Outcome]]:
    first_state, first_action = (
        discrete(env.observation_space, "observations")[1],
        discrete(env.action_space, "actions")[1],
    )
    seen: dict[int, Counter[Outcome]] = defaultdict(Counter)
    random = np.random.default_rng(0)
    inner: Any = env.unwrapped

    def reset() -> int:
        state = int(env.reset()[0]) - first_state
        seen[_START][state, 0.0, False] += 1
        return state

    def step(pair: int) -> tuple[int, bool]:
        observation, reward, terminated, truncated, _ = env.step(pair % mdp.n_actions + first_action)
        state = int(observation) - first_state
        seen[pair][0 if terminated else state, float(reward), bool(terminated)] += 1
        return state, terminated or truncated or not 0 <= state < mdp.n_states

    env.reset(seed=0)
    for _ in range(_RESETS):
        state = reset()
    placeable = True
    for t, action in enumerate(random.integers(mdp.n_actions, size=_WALK_STEPS).tolist(), 1):
        placeable = placeable and np.array_equal(getattr(inner, "s", None), state + first_state)  # type: ignore[arg-type]
        state, over = step(state * mdp.n_actions + action)
        if over or t % _LONGEST_WALK == 0:
            state = reset()
    if placeable:
        # Only states that an episode can be in: `step` need not make sense of the others.
        occupied = np.union1d(mdp.next_state[~mdp.terminated], np.flatnonzero(mdp.table.initial))
        pairs = random.permutation((occupied[:, None] * mdp.n_actions + np.arange(mdp.n_actions)).ravel())
        for pair in np.resize(pairs, max(_PLACED_STEPS, len(pairs))).tolist():
            inner.s = pair // mdp.n_actions + first_state
            if step(pair)[1]:
                env.reset()
    return seen


def _listed(mdp: TabularMDP, pair: int) -> dict[Outcome, float]:
    table, chances = mdp.table, defaultdict[Outcome, float](float)
    if pair == _START:
        return {(int(s), 0.0, False): table.initial[s] for s in np.flatnonzero(table.initial)}
    for o in range(*table.starts[pair : pair + 2]):
        ends = bool(table.terminated[o])
        chances[0 if ends else int(table.next_state[o]), float(table.reward[o]), ends] += table.probability[o]
    return chances


def _same(a: Outcome, b: Outcome) -> bool:
    return a[::2] == b[::2] and math.isclose(a[1], b[1], rel_tol=1e-6)


def _describe(outcome: Outcome, pair: int) -> str:
    state, reward, ends = outcome
    return f"state {state}" if pair == _START else f"{'the end' if ends else f'state {state}'} and reward {reward:g}"
