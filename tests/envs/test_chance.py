"""Exact models of environments that draw random numbers, and of environments as people write them."""

import importlib
import random
import secrets
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.toy_text.utils import categorical_sample
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg

from support import close, random_logits, random_mdp, run

VALUE = pg.AverageValue(0.9)
STICKY = 0.8 / 0.82 * 0.9 * 0.8 / 0.82  # a move that fails a fifth of the time is worth 0.8 / (1 − 0.2 γ)


class Line(gymnasium.Env):
    """Three cells, of which the last pays 1 and ends. Action 1 moves right."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.goal = self.place(options)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.cell = int(np.clip(self.cell + self.stride(action), 0, 2))
        self.steps += 1
        return self.observe(), self.pay(), self.is_over(), False, {}

    def place(self, options):
        return 0, 2

    def stride(self, action):
        return 2 * action - 1

    def observe(self):
        return self.cell

    def pay(self):
        return float(self.cell == self.goal)

    def is_over(self):
        return self.cell == self.goal


def line(**changes):
    return type("Changed", (Line,), changes)()


def sticky(fails, **changes):
    return line(stride=lambda self, action: 0 if fails(self) else 2 * action - 1, **changes)


def with_a_random_goal(place):
    seen = spaces.MultiDiscrete([3, 3])
    return line(place=place, observation_space=seen, observe=lambda self: np.array([self.cell, self.goal]))


def until_different(self, options):
    cell = goal = self.np_random.integers(3)
    while goal == cell:
        goal = self.np_random.integers(3)
    return cell, goal


def within_a_thousand_tries(self, options):
    for _ in range(1000):
        cell, goal = random.randrange(3), random.randrange(3)
        if cell != goal:
            return cell, goal


def shuffled(self, options):
    np.random.shuffle(cells := [0, 1, 2])
    return cells[:2]


def with_generator(self):
    self.rng = np.random.default_rng()


def strict(self, action):
    assert self.action_masks()[action]
    return 2 * action - 1


class Guarded:
    def __getitem__(self, index):
        return 0


WORLDS = {
    "slip": (lambda: sticky(lambda self: self.np_random.random() < 0.2), STICKY),
    "no slip": (lambda: sticky(lambda self: self.np_random.random() < 0), 0.9),
    "NumPy's global": (lambda: sticky(lambda self: np.random.rand() <= 0.2), STICKY),
    "Python's global": (lambda: sticky(lambda self: random.uniform(0, 10) > 8), STICKY),
    "its own": (lambda: sticky(lambda self: self.rng.binomial(1, 0.2), __init__=with_generator), STICKY),
    "a space": (
        lambda: sticky(
            lambda self: self.dice.sample() == 0, __init__=lambda self: setattr(self, "dice", spaces.Discrete(5))
        ),
        STICKY,
    ),
    "arrays": (lambda: sticky(lambda self: int(self.np_random.random() * 5) == 0, P=np.zeros((3, 2, 3))), STICKY),
    # Four of the six pairs are neighbours.
    "permutation": (lambda: with_a_random_goal(lambda self, _: self.np_random.permutation(3)[:2].tolist()), 5.8 / 6),
    "choice": (lambda: with_a_random_goal(lambda self, _: self.np_random.choice(3, 2, replace=False)), 5.8 / 6),
    "sample": (lambda: with_a_random_goal(lambda self, _: random.sample(range(3), 2)), 5.8 / 6),
    "shuffle": (lambda: with_a_random_goal(shuffled), 5.8 / 6),
    "drawing again": (lambda: with_a_random_goal(until_different), 5.8 / 6),
    "counted tries": (lambda: with_a_random_goal(within_a_thousand_tries), 5.8 / 6),
    "foreign matrices": (lambda: line(transition_matrix=Guarded(), reward_matrix=Guarded()), 0.9),
    "fractions": (
        lambda: line(observation_space=spaces.Box(0, 1), observe=lambda self: np.float32([self.cell / 2])),
        0.9,
    ),
    "strict mask": (lambda: line(action_masks=lambda self: [self.cell > 0, True], stride=strict), 0.9),
    "two switches": (lambda: line(action_space=spaces.MultiDiscrete([2, 2]), stride=lambda self, a: a[0] - a[1]), 0.9),
    "uncopyable": (lambda: line(__init__=lambda self: setattr(self, "lock", threading.Lock())), 0.9),
    "doubled": (
        lambda: gymnasium.wrappers.TransformReward(
            gymnasium.make("FrozenLake-v1", desc=["SFG"], is_slippery=False), lambda r: 2 * r
        ),
        1.8,
    ),
}


@pytest.mark.parametrize("name", WORLDS)
def test_the_optimum_of_each_way_of_writing_a_world(name):
    make, value = WORLDS[name]
    close(pg.optimum(pg.make_mdp(make()), VALUE).value, value)


class Plain:
    action_space = (-1, 1)

    def reset(self):
        self.cell = 0
        return np.eye(3)[0]

    def step(self, action):
        self.cell = max(0, self.cell + action * (random.random() >= 0.2))
        return np.eye(3)[self.cell], self.cell == 2, self.cell == 2, {}


@pytest.mark.parametrize("attributes", [{}, {"P": np.zeros((3, 2, 3)), "R": np.zeros((3, 2))}])
def test_a_plain_class(attributes):
    close(pg.optimum(pg.make_mdp(type("Own", (Plain,), attributes)()), VALUE).value, STICKY)


def test_options_of_reset():
    env = line(place=lambda self, options: (options["cell"] if options else self.np_random.integers(2), 2))
    close([pg.optimum(pg.make_mdp(env, reset_options=own), VALUE).value for own in ({"cell": 0}, None)], [0.9, 0.95])
    assert (
        run("train", "--env-kwargs", "layout=S..G", "--reset-options", "state=2", "--updates", 1, "--out", "run") == 0
    )
    close(pg.load_run("run").summary["optimum"], 1)


def test_a_loop_that_gives_up_is_listed_in_full():
    def three_tries(self):
        return all(self.np_random.random() < 0.5 for _ in (0, 0, 0))

    close(pg.make_mdp(sticky(three_tries)).to_arrays().transitions[0, 1], [1 / 8, 7 / 8, 0])


def test_a_start_that_misses_thirty_walls_and_a_goal_that_misses_it_too():
    def place(self, options):
        cells = []
        while len(cells) < 2:
            if (cell := self.np_random.integers(33)) < 3 and cell not in cells:
                cells.append(cell)
        return cells

    close(pg.make_mdp(with_a_random_goal(place)).initial[:6], 1 / 6)


def noisy(self):
    return self.np_random.normal()


def continuous(self):
    return self.np_random.random() * 2


def vast(self, options):
    return (self.np_random.random((10, 10)) < 0.5).all(), 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pay": noisy}, rf"test_chance.py, line {noisy.__code__.co_firstlineno + 1}, draws by `normal`"),
        ({"pay": continuous}, "continuous random number"),
        ({"place": vast}, rf"line {vast.__code__.co_firstlineno + 1}, its draws can fall in more than 300,000 ways"),
        ({"pay": lambda self: secrets.randbits(1)}, "the operating system's generator"),
        ({"place": lambda self, _: (0, self.np_random.integers(1, 3))}, "hide part of its state"),
        ({"is_over": lambda self: self.cell == 2 or self.steps >= 10}, "`steps` differs.*report that as `truncated`"),
    ],
)
def test_what_has_no_model_is_refused_for_its_reason_and_the_generators_come_back(changes, cause):
    env = line(__init__=with_generator, **changes)
    env.reset(seed=5)

    def states():
        return repr(
            [env.np_random.bit_generator.state, env.rng.bit_generator.state, np.random.get_state(), random.getstate()]
        )

    before, functions = states(), (np.random.rand, np.random.default_rng, random.choice, random.Random)
    with pytest.raises(pg.InputError, match=cause):
        pg.make_mdp(env)
    assert states() == before and functions == (np.random.rand, np.random.default_rng, random.choice, random.Random)


def test_our_own_errors_are_not_blamed_on_the_environment(monkeypatch):
    monkeypatch.setattr("pgtorch.envs.readers.models.explore", None)
    with pytest.raises(TypeError):
        pg.make_mdp(line())


def by_subtraction(env, chances):
    left = random.random()
    for index, chance in enumerate(chances):
        if (left := left - chance) < 0:
            return index
    return len(chances) - 1


def by_rejection(env, chances):
    while True:
        index = env.np_random.integers(len(chances))
        if env.np_random.random() < chances[index]:
            return index


STYLES = [
    lambda env, chances: env.np_random.choice(len(chances), p=chances),
    lambda env, chances: categorical_sample(chances, env.np_random),
    lambda env, chances: np.searchsorted(np.cumsum(chances)[:-1], np.random.random()),
    lambda env, chances: random.choices(range(len(chances)), chances)[0],
    by_subtraction,
    by_rejection,
]


def as_environment(mdp, draw):
    table = pg.TabularEnv(mdp).P

    class Written(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(mdp.n_states), spaces.Discrete(mdp.n_actions)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.cell = int(draw(self, mdp.initial.numpy()))
            return self.cell, {}

        def step(self, action):
            outcomes = table[self.cell][action]
            _, self.cell, reward, terminated = outcomes[draw(self, [outcome[0] for outcome in outcomes])]
            return self.cell, reward, terminated, False, {}

    return Written()


def assert_same_model(found, expected, states=slice(None)):
    pi = random_logits(expected).softmax(-1)
    close(found.initial, expected.initial)
    close(pg.action_values(found, pi, 0.9)[states], pg.action_values(expected, pi, 0.9)[states], 1e-11)
    close(pg.policy_transitions(found, pi)[states], pg.policy_transitions(expected, pi)[states])


@pytest.mark.parametrize("draw", STYLES)
@settings(max_examples=3)
@given(st.integers(0, 10**6))
@pytest.mark.slow
def test_a_random_mdp_comes_back_from_any_style_of_drawing(draw, seed):
    mdp = random_mdp(seed, 4, 2, 3, 0.2)
    assert_same_model(pg.make_mdp(as_environment(mdp, draw)), mdp)


@pytest.mark.parametrize(
    ("name", "options"), [("FrozenLake-v1", {}), pytest.param("Taxi-v4", {"is_rainy": True}, marks=pytest.mark.slow)]
)
def test_a_table_that_a_wrapper_hides_comes_back(name, options):
    found = pg.make_mdp(gymnasium.wrappers.TransformReward(gymnasium.make(name, **options), float))
    assert_same_model(found, pg.make_mdp(name, options), ~found.terminal_states())


def test_a_large_member_that_changes_is_not_shared():
    def stride(self, action):
        self.trail[self.cell] = 1
        return 2 * action - 1

    def place(self, options):
        self.trail[:] = 0
        return 0, 2

    env = line(__init__=lambda self: setattr(self, "trail", np.zeros(1000)), stride=stride, place=place)
    env.observation_space = spaces.MultiDiscrete([3, 2])
    type(env).observe = lambda self: np.array([self.cell, int(self.trail[1])])
    assert pg.make_mdp(env).observations.tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]


@pytest.mark.slow
def test_stable_baselines_monitor():
    from stable_baselines3.common.monitor import Monitor

    close(pg.optimum(pg.make_mdp(Monitor(gymnasium.make("FrozenLake-v1"), "log")), VALUE).value, 0.068891, 1e-6)


OWN = """
import gymnasium

class Guess(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(side=gymnasium.spaces.Discrete(2))
    action_space = gymnasium.spaces.MultiBinary(1)
    def __init__(self, noise):
        self.noise = noise
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return {"side": self.side}, {}
    def step(self, action):
        return {"side": 0}, (action[0] == self.side) + (self.noise and self.np_random.normal()), True, False, {}

gymnasium.register("Guess-v0", Guess)
"""


@pytest.mark.parametrize("noise", [0, 1])
def test_a_run_says_what_its_rows_stand_for_with_or_without_a_model(noise):
    Path("guessing.py").write_text(OWN)
    words = f"--env guessing:Guess-v0 --env-kwargs noise={noise} --gradient reinforce --updates 30 --out run"
    assert run("train", *words.split()) == 0
    saved = pg.load_run("run")
    assert (saved.world is None) == bool(noise) and saved.observations == [{"side": 0}, {"side": 1}]
    assert torch.equal(saved.policy().argmax(-1), torch.tensor([0, 1]))


SLIPPING = """
import gymnasium
import numpy as np

rng = np.random.default_rng()

class Slip(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(rng.random() < 0.2), True, False, {}

class Noisy(Slip):
    def step(self, action):
        return 0, rng.normal(), True, False, {}
"""


@pytest.mark.parametrize("name", ["slipping", "random_walk", "gymnasium_env"])
def test_a_module_whose_name_begins_like_a_librarys_is_the_users(name, monkeypatch):
    Path(f"{name}.py").write_text(SLIPPING)
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module(name)
    close(pg.optimum(pg.make_mdp(module.Slip()), VALUE).value, 0.2)
    with pytest.raises(pg.InputError, match=f"{name}.py, line 18, draws by `normal`"):
        pg.make_mdp(module.Noisy())
