"""Environments and tables as other packages have them."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle

import pgtorch as pg

from support import close, run

VALUE = pg.AverageValue(0.9)


class Line(gymnasium.Env):
    """Three cells. Action 1 moves on, and pays 1 as it leaves the last."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def show(self):
        return self.cell

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self.show(), {}

    def step(self, action):
        self.cell += int(action)
        return self.show(), float(self.cell == 3), self.cell == 3, False, {}


def line(*bases, **changes):
    return type("Other", (Line, *bases), changes)


def same(a, b):
    assert all(map(np.array_equal, a.table, b.table))


def test_a_bare_table_and_an_old_gym_object(lake):
    real = gymnasium.make("FrozenLake-v1").unwrapped
    with pytest.warns(UserWarning, match="start in state 0"):
        same(pg.make_mdp(real.P), lake)
    same(pg.make_mdp([list(row.values()) for row in real.P.values()], initial=0), lake)

    def old_step(action):
        return *real.step(action)[:3], {}

    inner = SimpleNamespace(P=real.P, isd=real.initial_state_distrib)
    old = SimpleNamespace(unwrapped=inner, reset=lambda: real.reset()[0], step=old_step)
    same(pg.make_mdp(old), lake)
    inner.P = gymnasium.make("FrozenLake-v1", is_slippery=False).unwrapped.P
    with pytest.warns(UserWarning, match="does not match"):
        close(pg.optimum(pg.make_mdp(old), VALUE).value, pg.optimum(lake, VALUE).value)


def test_a_table_with_a_random_start_takes_initial():
    def reset(self, *, seed=None, options=None):
        Line.reset(self, seed=seed)
        self.cell = int(self.np_random.integers(2))
        return self.cell, {}

    table = {s: {a: [(1, s + a, s + a == 3, s + a == 3)] for a in (0, 1)} for s in range(3)} | {3: {}}
    close(pg.make_mdp(line(P=table, reset=reset)()).initial, [0.5, 0.5, 0, 0])
    close(
        pg.optimum(pg.make_mdp(line(P=table, reset=reset)(), initial=[0.5, 0.5, 0, 0]), VALUE).value, (0.81 + 0.9) / 2
    )


class Matrices(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(2)
    transition_matrix = np.array([[[1, 0, 0], [0.5, 0.5, 0]], [[1, 0, 0], [0, 0, 1]], [[0, 0, 1]] * 2])
    reward_matrix, initial_state_dist = np.array([0, 0, 1]), np.array([1, 0, 0])

    def __init__(self):
        self.horizon = 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return np.eye(3, dtype=np.float32)[0], {}

    def step(self, action):
        reward, self.time = Matrices.reward_matrix[self.state], self.time + 1
        self.state = self.np_random.choice(3, p=Matrices.transition_matrix[self.state, action])
        return np.eye(3, dtype=np.float32)[self.state], reward, self.time == self.horizon, False, {}


def test_a_transition_matrix_with_one_hot_observations_is_checked():
    """v(2) = 10, v(1) = 9 and v(0) = 0.9 (v(0) + 9) / 2."""
    env = Matrices()
    with pytest.warns(UserWarning, match="horizon of 5"):
        mdp = pg.make_mdp(env)
    close(pg.optimum(mdp, VALUE).value, 4.05 / 0.55)
    assert env.horizon == 5 and np.array_equal(mdp.observations, np.eye(3))
    env.reward_matrix = np.array([0, 0, 2])
    with pytest.warns(UserWarning, match="does not match"):
        close(pg.optimum(pg.make_mdp(env), VALUE).value, 4.05 / 0.55)


def test_an_end_on_an_unknown_observation_marks_no_state():
    class Blank(Matrices):
        def step(self, action):
            shown, reward, *_ = super().step(action)
            return shown * (self.state != 2), reward, self.state == 2, False, {}

    mdp = pg.make_mdp(Blank())
    assert mdp.n_states == 2 and mdp.outcomes.terminated.any() and not mdp.terminal_states().any()


def test_one_hot_observations_wrapped_actions_and_ezpickle_are_explored():
    one_hot = line(observation_space=spaces.Box(0, 1, (4,)), show=lambda self: np.eye(4, dtype=np.float32)[self.cell])
    paired = line(
        action_space=spaces.MultiDiscrete([2, 2]), step=lambda self, action: Line.step(self, action[0] & action[1])
    )
    flat = gymnasium.wrappers.TransformAction(paired(), lambda action: divmod(action, 2), spaces.Discrete(4))
    for env in (one_hot(), flat, line(EzPickle, __init__=lambda self: EzPickle.__init__(self))()):
        close(pg.optimum(pg.make_mdp(env), VALUE).value, 0.81)


def test_observations_of_different_lengths_stay_a_list():
    mdp = pg.make_mdp(line(observation_space=spaces.Sequence(spaces.Discrete(2)), show=lambda self: (1,) * self.cell)())
    assert mdp.observations == [(), (1,), (1, 1)]


@pytest.mark.parametrize("options", [{}, {"sab": False, "natural": True}])
@pytest.mark.slow
def test_blackjack(options):
    """Its model passes the check against `step`, and the best return is the well-known one."""
    mdp = pg.make_mdp("Blackjack-v1", options)
    best = pg.optimum(mdp, pg.AverageValue(1))
    env = pg.EnvReinforce(lambda: gymnasium.make("Blackjack-v1", **options), episodes=8000)
    close(env(None, best.policy, pg.AverageValue(1)), best.value, 4 / 8000**0.5)
    assert options or abs(best.value + 0.043113) < 1e-6
    sticks = {tuple(seen) for seen in mdp.observations[best.policy[:, 0] == 1].tolist()}
    assert {(12, 4, 0), (17, 10, 0), (18, 8, 1)} <= sticks and not {(12, 3, 0), (16, 10, 0), (18, 9, 1)} & sticks


@pytest.mark.parametrize(
    ("space", "show"),
    [
        (spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2)]), lambda cell, coin: (cell, coin)),
        (
            spaces.Dict(b=spaces.Discrete(4), a=spaces.MultiBinary(1)),
            lambda cell, coin: {"b": cell, "a": np.array([coin])},
        ),
        (spaces.MultiDiscrete([4, 2]), lambda cell, coin: np.array([cell, coin])),
        (spaces.Box(0, 9, (2,)), lambda cell, coin: np.array([cell / 3, coin], np.float32)),
    ],
)
@pytest.mark.slow
def test_any_finite_observations_train_by_sampling(space, show, monkeypatch):
    noisy = line(observation_space=space, show=lambda self: show(self.cell, int(self.np_random.integers(2))))
    monkeypatch.setitem(gymnasium.registry, "Noisy-v0", gymnasium.envs.registration.EnvSpec("Noisy-v0", noisy))
    words = "--env Noisy-v0 --gradient reinforce --episodes 8 --updates 60 --lr 0.3 --out run"
    assert run("train", *words.split()) == run("evaluate", "run", "--episodes", 5) == 0
    assert pg.load_run("run").summary["estimate"] > 0.78


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (line(step=lambda self, action: (0, np.ones(2), False, False, {})), "rewards are vectors of 2"),
        (line(reset=lambda self: (0, {})), "takes no seed"),
        (type("Bare", (gymnasium.Env,), {}), "no action_space"),
        (line(step=lambda self, action: 1 / 0), "raised ZeroDivisionError"),
        (lambda: np.ones((2, 2, 2)), "from_arrays"),
        (lambda: {"a": {"b": []}}, "numbered from 0"),
    ],
)
def test_a_broken_environment_gets_our_error(kind, message):
    with pytest.raises(pg.InputError, match=message):
        pg.make_mdp(kind())
