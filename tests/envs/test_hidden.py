"""An explored model is right or refused, wherever a generator or a count is kept."""
# ruff: noqa: E501

import itertools
import random
import sys
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.envs.readers import snapshots

from support import close

VALUE = pg.AverageValue(0.9)

#: Four cells in a row. Action 1 moves right, and entering the last cell pays 1 and ends.
SOURCE = """
import collections, dataclasses, functools, itertools, logging, math, os, random, secrets, threading, types
import gymnasium, numba, numpy as np, scipy.stats, torch
{above}

class World(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)
    {in_class}

    def __init__(self):
        {once}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        {reset}
        return 0, {{}}

    def step(self, action{more}):
        self.cell = max(0, self.cell + 2 * action - 1)
        reward, info, truncated = float(self.cell == 3), {{}}, False
        {step}
        return self.cell, reward, self.cell == 3, truncated, info
"""
names = itertools.count()


@pytest.fixture(autouse=True)
def few_real_steps(monkeypatch):
    """It is the search that must find each fault here."""
    for name in ("tours._STEPS", "verify._WALK_STEPS", "verify._PLACED_STEPS", "verify._RESETS"):
        monkeypatch.setattr(f"pgtorch.envs.readers.{name}", 100)


def module_of(source):
    module = sys.modules[name] = types.ModuleType(name := f"written_{next(names)}")
    exec(compile(source, "written.py", "exec"), vars(module))
    return module


def world(above="", in_class="", once="pass", reset="", more="", step=""):
    return module_of(SOURCE.format(**locals())).World()


def best(env):
    return pg.optimum(pg.make_mdp(env), VALUE).value


HELPER = module_of("from random import random\ndef draw(): return random()\ncount = 0").__name__
#: How a generator is kept, a uniform draw from it, and what a refusal must call it if it may be refused.
GENERATORS = {
    "its own": ({}, "self.np_random.random()", None),
    "class": ({"in_class": "rng = np.random.default_rng()"}, "self.rng.random()", None),
    "default": ({"more": ", rng=random.Random()"}, "rng.random()", None),
    "keyword": ({"more": ", *, rng=np.random.RandomState()"}, "rng.rand()", None),
    "global": ({"above": "rng = np.random.default_rng(3)"}, "rng.random()", None),
    "imported": ({"above": "from numpy.random import rand"}, "rand()", None),
    "helper": ({"above": f"import {HELPER} as helper"}, "helper.draw()", None),
    "closure": ({"once": "rng = random.Random(); self.draw = lambda: rng.random()"}, "self.draw()", None),
    "deep": (
        {"once": "self.a = [{'b': (types.SimpleNamespace(c=random.Random()),)}]"},
        "self.a[0]['b'][0].c.random()",
        None,
    ),
    "reset's": ({"reset": "self.rng = np.random.default_rng(seed)"}, "self.rng.random()", None),
    "reset's, imported": (
        {"above": "from random import Random", "reset": "self.r = Random()"},
        "self.r.random()",
        None,
    ),
    "Gymnasium's": ({"reset": "self.r = gymnasium.utils.seeding.np_random(seed)[0]"}, "self.r.random()", None),
    "system": ({"above": "rng = random.SystemRandom()"}, "rng.random()", None),
    "partial": ({"above": "rng = random.Random(); f = functools.partial(rng.uniform, 0, 1)"}, "f()", "generator `rng`"),
    "bits": ({"reset": "self.r = np.random.Generator(np.random.PCG64())"}, "self.r.random()", "operating system's"),
    "fixed seed": ({"reset": "self.rng = np.random.default_rng(7)"}, "self.rng.random()", "`rng`"),
    "scipy": ({}, "scipy.stats.uniform.rvs()", "NumPy's global generator"),
    "secrets": ({}, "secrets.randbits(40) / 2**40", "operating system's"),
    "torch": ({}, "torch.rand(()).item()", "PyTorch's global generator"),
    "torch's own": ({"above": "g = torch.Generator()"}, "torch.rand((), generator=g).item()", "torch.Generator"),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_jackpot_of_one_in_a_million_is_listed_or_its_generator_is_named(name):
    parts, draw, refusal = GENERATORS[name]
    env = world(**parts, step=f"reward += 10**6 * ({draw} < 1e-6 and self.cell == 3)")
    if refusal:
        with pytest.raises(pg.InputError, match=refusal):
            pg.make_mdp(env)
    else:
        close(best(env), 2 * 0.81, 1e-9)


#: How a count is kept: the parts of the world, and an expression for it.
COUNTS = {
    "attribute": ({"reset": "self.n = 0", "step": "self.n += 1"}, "self.n"),
    "never reset": ({"once": "self.n = 0", "step": "self.n += 1"}, "self.n"),
    "of one cell": ({"reset": "self.n = 0", "step": "self.n += self.cell == 2"}, "self.n"),
    "of wins": ({"once": "self.n = 0", "step": "self.n += self.cell == 3"}, "self.n"),
    "of episodes": ({"once": "self.n = 0", "reset": "self.n += 1"}, "self.n"),
    "as a float": ({"reset": "self.n = 0.0", "step": "self.n += 1"}, "float(self.n)"),
    "class": ({"in_class": "n = 0", "step": "World.n += 1"}, "World.n"),
    "global": ({"above": "n = 0", "step": "global n; n += 1"}, "n"),
    "helper": ({"above": f"import {HELPER} as helper", "step": "helper.count += 1"}, "helper.count"),
    "default": ({"more": ", n=[0]", "step": "n[0] += 1"}, "n[0]"),
    "closure": (
        {"above": "def make(n=0):\n def add(k):\n  nonlocal n; n += k; return n\n return add\nadd = make()"},
        "add(1)",
    ),
    "slots": (
        {"above": "@dataclasses.dataclass(slots=True)\nclass Box: n: int = 0", "reset": "self.b = Box()"}
        | {"step": "self.b.n += 1"},
        "self.b.n",
    ),
    "dict": ({"reset": "self.n = {}", "step": "self.n[self.cell] = self.n.get(self.cell, 0) + 1"}, "self.n[self.cell]"),
    "counter": ({"once": "self.n = collections.Counter()", "step": "self.n[self.cell] += 1"}, "self.n[2]"),
    "small array": ({"reset": "self.n = np.zeros(4, int)", "step": "self.n[self.cell] += 1"}, "self.n[2]"),
    "large array": ({"once": "self.n = np.zeros((40, 40))", "step": "self.n[self.cell, 0] += 1"}, "self.n.sum()"),
    "tensor": ({"reset": "self.n = torch.zeros(4)", "step": "self.n[self.cell] += 1"}, "self.n[2].item()"),
    "log": ({"reset": "self.n = []", "step": "self.n.append((self.cell, action))"}, "len(self.n)"),
    "itertools": ({"reset": "self.n = itertools.count()"}, "next(self.n)"),
    "coroutine": ({"reset": "self.n = (k for k in range(10**9))"}, "next(self.n)"),
}
EFFECTS = ["reward -= {} >= {}", "reward -= {} == {}", "reward -= {} % {} == 0", "if {} > {}: self.cell = 0"]


def counting(name, use):
    parts, count = COUNTS[name]
    return world(**parts | {"step": f"{parts.get('step', '')}\n        {use(count)}"})


@pytest.mark.parametrize("name", COUNTS)
@settings(max_examples=3)
@given(st.floats(0.5, 6).map(lambda digits: int(10**digits)), st.sampled_from(EFFECTS))
def test_a_hidden_count_that_matters_is_named_whatever_its_threshold(name, threshold, effect):
    with pytest.raises(pg.InputError, match=r"hide part of its state: `(n|count|step)`"):
        pg.make_mdp(counting(name, lambda count: effect.format(count, threshold)))


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.slow
def test_a_count_that_only_truncates_or_is_reported_does_no_harm(name):
    close(best(counting(name, lambda count: f"info['n'] = n_ = {count}; truncated = n_ > 20")), 0.81)


HARMLESS = {
    "a score": {"reset": "self.score = 0", "step": "old = self.score; self.score += reward + 1; reward = self.score - old - 1"},
    "the last action": {"reset": "self.last = None", "step": "info['turned'] = self.last != action; self.last = action"},
    "a line of text": {"once": "self.lines = []", "step": "self.lines.append(f'{len(self.lines):3d}: {self.cell}')"},
    "a cost of 0": {"reset": "self.n = 0", "step": "self.n += 1; reward -= 0.0 * self.n + np.random.normal(0, 0)"},
    "a vector": {"reset": "self.v = np.zeros(2)", "step": "self.v += [2 * action - 1, 1]; self.v[0] = self.cell"},
    "a cache": {"once": "self.c = {}", "step": "reward = self.c.setdefault((self.cell, action), reward)"},
    "a memo": {"once": "self.c = {}", "step": "\n        if self.cell not in self.c: self.c[self.cell] = [reward]\n        reward = self.c[self.cell][0]"},
    "a lazy table": {"once": "self.t = None", "step": "self.t = self.t or [0, 0, 0, 1]; reward = self.t[self.cell]"},
    "a logger": {"above": "log = logging.getLogger('w')", "step": "log.debug('at %d', self.cell)"},
    "a pen": {"step": "self.pen = self.cell + np.random.randn() / 50"},
    "a trail": {
        "reset": "self.trail = []",
        "step": "self.trail.append(tuple(np.array((self.cell + 0.03 * np.random.randn(), 1)) + 0.2 * np.array([0, action])))",
    },
    "an angle": {"step": "self.pen = math.cos(random.uniform(0, 6)), float(random.gauss(0, 1))"},
    "a window": {"once": "self.game = types.SimpleNamespace(window=threading.Lock())", "step": "self.game.at = self.cell"},
    "a lambda over self": {"once": "self.pay = lambda: float(self.cell == 3)", "step": "reward = self.pay()"},
    "pairs of actions": {"once": "self.pairs = collections.Counter()", "reset": "self.last = 0", "step": "self.pairs[self.last, action] += 1; self.last = action"},
    "the last action's name": {"reset": "self.last = 0", "step": "info['last'] = 'LR'[self.last]; self.last = action"},
    "sorted cells": {"reset": "self.seen = {0}", "step": "self.seen.add(self.cell); info['seen'] = sorted(self.seen)"},
    "a filtered log": {"reset": "self.log = []", "step": "self.log.append((self.cell, action)); info['n'] = len([c for c, a in self.log if a == 1])"},
    "a guarded mean": {"reset": "self.n = 0", "step": "self.n += 1\n        try: info['mean'] = 1 / (self.n - 1)\n        except ZeroDivisionError: pass"},
    "a fixed layout": {"reset": "self.rng = np.random.RandomState(5); self.walls = self.rng.rand(3)"},
}  # fmt: skip


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.slow
def test_what_reaches_no_observation_reward_or_end_does_no_harm(name):
    close(best(world(**HARMLESS[name])), 0.81)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"reset": "self.key = None", "step": "reward += self.key is None; self.key = self.key or action or None"}, "`key`"),
        ({"reset": "self.seen = {}", "step": "reward += self.seen.get(self.cell) is None; self.seen[self.cell] = 1"}, "`seen`"),
        ({"once": "self.n = 0", "reset": "self.n += 1; self.cell = int(self.n > 5000)"}, "`(n|cell)`"),
        ({"reset": "self.n = 0", "step": "self.n += 1; self.cell = 3 if self.n >= 1000 else self.cell"}, "as `truncated`"),
        ({"reset": "self.n = 0", "step": "self.n += 1; reward += int(self.n / 5000) - int((self.n - 1) / 5000)"}, "`n`"),
        ({"reset": "self.log = []", "step": "self.log.append(action); reward -= len(self.log) > 4000 and sum(self.log) == 1"}, "`log`"),
        ({"reset": "self.log = []", "step": "self.log.append(action); reward -= len([a for a in self.log if a == 1]) > 900"}, "`log`"),
        ({"reset": "self.log = collections.deque(maxlen=30)", "step": "self.log.append(action); reward += list(self.log) == [0, 0, 1] * 10"}, "`log`"),
        ({"reset": "self.stock = [0] * 900", "step": "try: self.stock.pop()\n        except IndexError: reward -= 1"}, "`stock`"),
        ({"reset": "self.n = 900", "step": "self.n -= 1\n        try: 1 / self.n\n        except ZeroDivisionError: reward -= 1"}, "`n`"),
        ({"reset": "self.last = 0", "step": "reward += [0, 1][self.last]; self.last = action"}, "`last`"),
        ({"reset": "self.n = 0", "step": "self.n += 1; reward += ([0] * 900 + [1])[min(self.n, 900)]"}, r"`n`.* line \d+, needs its real value"),
        ({"step": "self.cell = min(3, self.cell + (np.random.normal() > 5))"}, "by `normal`"),
        ({"step": "reward += float(random.random()) < 1e-6"}, "continuous"),
    ],
)  # fmt: skip
@pytest.mark.slow
def test_other_things_that_matter(parts, cause):
    with pytest.raises(pg.InputError, match=cause):
        pg.make_mdp(world(**parts))


def test_the_environment_and_its_module_are_left_as_they_were():
    env = world(above="log = []", in_class="rng = random.Random(1)", step="log.append(self.rng.random() < 0.5)")
    before = dict(vars(env)), env.rng, env.rng.getstate()
    pg.make_mdp(env)
    assert (vars(env), env.rng, env.rng.getstate()) == before and not sys.modules[type(env).__module__].log


class Days(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return 0, {}

    def step(self, action):
        self.day += 1
        return self.day, [1.0] * max(self.day, 5) == [1.0] * 5, False, self.day == 5, {}


def test_truncation_that_the_observation_shows_ends_the_episode():
    limited = gymnasium.wrappers.TimeLimit(world(step="self.cell = 0; reward = 1.0"), 5)
    for env in (Days(), gymnasium.wrappers.TimeAwareObservation(limited)):
        close(best(env), (1 - 0.9**5) / 0.1)
    close(best(gymnasium.wrappers.TransformReward(limited, float)), 10)


def test_truncation_by_a_place_beside_a_time_limit():
    env = world(reset="self.n = 0", step="self.n += 1; reward = 1.0; truncated = self.n > 50 or self.cell == 1")
    close(pg.average_value(pg.make_mdp(env), [[0.5, 0.5]] * 4, 0.9), 1 / (1 - 0.45))


class Forwarding(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)


def test_what_cannot_be_copied():
    slipping = "self.cell = max(0, self.cell - (action and self.np_random.random() < 0.2))"
    playing = world(
        above="def play(cell=0):\n while True: cell = max(0, cell + (yield cell))",
        reset="self.game = play(); next(self.game)",
        step="self.cell = self.game.send((2 * action - 1) * (random.random() >= 0.2)); reward = self.cell == 3",
    )
    for env in (Forwarding(world(step=f"{slipping}; reward = self.cell == 3")), playing):
        close(best(env), (0.8 / 0.82) ** 3 * 0.81)


@pytest.mark.parametrize("chance", [0.2, 1e-6])
def test_a_table_that_step_does_not_follow_is_set_aside(chance):
    class Sticky(FrozenLakeEnv):
        def step(self, action):
            return super().step(3 if random.random() < chance else action)

    with pytest.warns(UserWarning, match="was explored"):
        close(best(Sticky(desc=["SFG"], is_slippery=False)), 0.9 * ((1 - chance) / (1 - 0.9 * chance)) ** 2)


@pytest.mark.parametrize("result", [(0.0, 1), (1, 0, 0.0, False), (np.zeros(2), np.zeros(2), np.zeros(2, bool), [])])
def test_a_step_of_another_form_is_shown_the_known_ones(result):
    with pytest.raises(pg.InputError, match=r"must give \(observation, reward, terminated"):
        pg.make_mdp(types.SimpleNamespace(n_actions=2, reset=lambda: 0, step=lambda action: result))


def test_what_fails_only_under_the_explorer_is_not_blamed():
    with pytest.raises(pg.InputError, match=r"runs alone, but under pgtorch's explorer written.py, line \d+"):
        pg.make_mdp(world(step="assert type(random.random()) is float"))


def test_a_search_of_hours_is_refused_at_once_and_one_of_seconds_shows_the_time_left(monkeypatch, capsys):
    clock = itertools.count(step=0.01)  # each run then takes that long
    busy = types.SimpleNamespace(monotonic=clock.__next__, process_time=clock.__next__)
    monkeypatch.setattr("pgtorch.envs.readers.search.time", busy)
    with pytest.raises(pg.InputError, match=r"would take about \d+ minutes"):
        pg.make_mdp(world(step="sum(self.np_random.choice(15) for _ in range(4))"))
    assert next(clock) < 2
    pg.make_mdp(world(step="self.np_random.choice(40)"))
    assert "s left" in capsys.readouterr().err
    close(best(world(once="self.lock = threading.Lock()", reset="self.np_random.choice(300)")), 0.81)  # a slow `reset`
    busy.monotonic = busy.process_time = itertools.chain([0.0], itertools.count(5, 1e-5)).__next__  # a slow start
    close(best(world()), 0.81)


@pytest.mark.parametrize("is_paid", [False, True])
def test_a_long_log_is_carried_from_state_to_state_only_if_it_matters(is_paid, monkeypatch):
    class Chain(Days):
        observation_space = spaces.Discrete(301)

        def reset(self, *, seed=None, options=None):
            self.path = []
            return super().reset()

        def step(self, action):
            self.day += 1
            self.path.append(self.day)
            return self.day, len(self.path) if is_paid else 1.0, self.day == 300, False, {}

    sizes, real = [], snapshots.Node.__init__
    monkeypatch.setattr(snapshots.Node, "__init__", lambda *own: real(*own) or sizes.append(len(own[0].members)))
    close(pg.optimum(pg.make_mdp(Chain()), pg.AverageValue(1)).value, 300 * 301 / 2 if is_paid else 300, 1e-8)
    assert (sum(size > 70 for size in sizes) > 200) == is_paid
