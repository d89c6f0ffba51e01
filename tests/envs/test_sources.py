from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward

import pgtorch as pg
from pgtorch.envs.readers.sources import open_world

from support import close, uniform


class Walk(gymnasium.Env):
    """Three cells numbered from 10, with no table. Action 6 moves on, and pays 1 as it leaves the last."""

    observation_space, action_space = Discrete(4, start=10), Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = 10, 0
        return self.cell, {}

    def moves(self, action):
        return action == 6

    def step(self, action):
        self.cell, self.time = self.cell + self.moves(action), self.time + 1
        return self.cell, float(self.cell == 13), self.cell == 13, False, {}


def test_a_next_state_listed_twice_adds_up(lake):
    close(lake.to_arrays().transitions[0, 0, 0], 2 / 3)


def test_outcomes_of_probability_zero_are_no_edges():
    sure, dry = (pg.make_mdp("FrozenLake-v1", kwargs) for kwargs in ({"success_rate": 1}, {"is_slippery": False}))
    assert all(map(np.array_equal, sure.table, dry.table))


def test_a_random_map_is_drawn_once():
    world = open_world("FrozenLake-v1", {"map_name": None})
    for mdp in (pg.make_mdp(world.make_env()), pg.make_mdp("FrozenLake-v1", world.env_kwargs)):
        assert mdp.grid == world.mdp.grid


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("FrozenLake-v1", {"success_rate": 1.5}, r"probability -0\.25"),
        ("FrozenLake-v1", {"desc": ["FF", "FG"]}, "no start state"),
        ("FrozenLake-v1", {"map_name": "5x5"}, "5x5"),
        ("Taxi-v4", {"fickle_passenger": True}, "fickle_passenger"),
        ("Taxi-v3", {}, "Taxi-v4"),
        ("frozenlake-v1", {}, "Did you mean: `FrozenLake`"),
        ("CartPole-v1", {}, "continuous"),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", {}, "draws random numbers"),
        ("missing.txt", {}, "No such file"),
    ],
)
@pytest.mark.slow
def test_worlds_that_cannot_be_read_say_why_in_one_line(name, kwargs, message):
    with pytest.raises(pg.InputError, match=message) as caught:
        pg.make_mdp(name, kwargs)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["FrozenLake-v1", "pgtorch/GridWorld-v0"])
@pytest.mark.slow
def test_a_wrapper_is_never_ignored(name):
    def values(env, action):
        mdp = pg.make_mdp(env)
        return pg.average_value(mdp, torch.eye(mdp.n_actions).double()[[action] * mdp.n_states], 0.9)

    make = partial(gymnasium.make, name)
    close(values(TransformReward(make(), lambda reward: 2 * reward), 1), 2 * values(make(), 1))
    close(values(TransformAction(make(), lambda action: 2, make().action_space), 1), values(make(), 2))
    with pytest.raises(pg.InputError, match="hide part of its state"):
        pg.make_mdp(TransformObservation(make(), lambda state: 0, make().observation_space))


def test_a_table_on_a_wrapper_is_found(lake):
    env = TransformReward(gymnasium.make("FrozenLake-v1"), lambda reward: 2 * reward)
    env.P = {s: {a: [(p, t, 2 * r, end) for p, t, r, end in row[a]] for a in row} for s, row in env.unwrapped.P.items()}
    doubled = pg.make_mdp(gymnasium.wrappers.TimeLimit(env, 5))
    close(pg.average_reward(doubled, uniform(lake)), 2 * pg.average_reward(lake, uniform(lake)))


def lying_lake(table):
    env = gymnasium.Wrapper(gymnasium.make("FrozenLake-v1"))
    env.P = table
    return env


def test_a_table_that_lies_about_one_far_pair_is_set_aside():
    table = gymnasium.make("FrozenLake-v1").unwrapped.P
    table[14][2] = [(p, following, 5 * reward, ends) for p, following, reward, ends in table[14][2]]
    with pytest.warns(UserWarning, match="does not match its `step` in state 14, action 2"):
        close(pg.optimum(pg.make_mdp(lying_lake(table)), pg.AverageValue(0.9)).value, 0.068891, 1e-6)


def test_sampling_catches_slightly_wrong_chances_where_a_table_cannot_be_confirmed(monkeypatch):
    monkeypatch.setattr("pgtorch.envs.readers.models._MOST_RUNS", 10)
    with pytest.warns(UserWarning, match="but the table gives that the chance"):
        pg.make_mdp(lying_lake(gymnasium.make("FrozenLake-v1", success_rate=0.4).unwrapped.P))


def test_a_deterministic_environment_is_explored_through_its_wrappers():
    mdp = pg.make_mdp(TransformReward(gymnasium.wrappers.TimeLimit(Walk(), 2), lambda reward: 3 * reward))
    close(pg.state_values(mdp, torch.eye(2).double()[[1] * 4], 0.5), [0.75, 1.5, 3, 0])


def test_a_rare_slip_is_found_and_a_hidden_clock_is_refused():
    rare = pg.make_mdp(type("Other", (Walk,), {"moves": lambda self, action: self.np_random.random() < 0.999999})())
    close(rare.outcomes.probability.min(), 1e-6, 1e-15)
    with pytest.raises(pg.InputError, match="hide part of its state"):
        pg.make_mdp(type("Other", (Walk,), {"moves": lambda self, action: action == 6 and self.time < 5})())


@pytest.mark.parametrize(
    ("name", "states", "steps"), [("Empty-5x5", 32, 5), ("LavaGapS5", 16, 6), ("DoorKey-5x5", 260, 11)]
)
def test_minigrid(name, states, steps):
    with pytest.warns(UserWarning, match="seed 0. Success pays 1"):
        mdp = pg.make_mdp(f"MiniGrid-{name}-v0")
    assert mdp.n_states == states
    close(pg.optimum(mdp, pg.AverageValue(0.9)).value, 0.9 ** (steps - 1))


def test_exploring_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr("pgtorch.envs.readers.search.MAX_STATES", 100)
    with pytest.raises(pg.InputError, match="more than the 100 states"):
        pg.make_mdp("MiniGrid-DoorKey-5x5-v0")


def test_the_old_gym_interface_is_named():
    class Old(Walk):
        def step(self, action):
            return super().step(action)[:4]

    with pytest.raises(pg.InputError, match="old Gym interface"):
        pg.make_mdp(Old())


class Ring(gymnasium.Env):
    """Action 1 moves on and action 0 slides back two, so random steps never get round. The last cell pays."""

    observation_space, action_space = Discrete(26), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.visited = 0, set()
        return 0, {}

    def pays(self):
        return self.cell == 25

    def step(self, action):
        self.cell = (self.cell + 1) % 26 if action else max(self.cell - 2, 0)
        reward = float(self.pays())
        self.visited.add((self.cell, action))
        return self.cell, reward, False, False, {}


@pytest.mark.parametrize(
    "pays",
    [
        lambda self: self.cell == 25 and (25, 1) not in self.visited,  # the first time only
        lambda self: self.cell == 25 and (21, 0) in self.visited,  # only after a detour, which no shortest route takes
        lambda self: self.cell == 25 and (21, 0) not in self.visited,
    ],
)
def test_hidden_state_far_from_the_start_is_found(pays):
    # The honest ring is best played by sliding back from the last cell, which pays every third step.
    close(pg.optimum(pg.make_mdp(Ring()), pg.AverageValue(0.99)).value, 0.99**24 / (1 - 0.99**3))
    with pytest.raises(pg.InputError, match="hide part of its state"):
        pg.make_mdp(type("Hiding", (Ring,), {"pays": pays})())


def test_reading_an_environment_draws_nothing_and_leaves_its_random_state():
    def draws(env):
        return env.np_random_seed, env.np_random.random(), [env.action_space.sample() for _ in range(20)]

    read, twin = gymnasium.make("FrozenLake-v1").unwrapped, gymnasium.make("FrozenLake-v1").unwrapped
    for env in (read, twin):
        env.reset(seed=5)
        env.action_space.seed(5)
    read.render_mode, read.render = "human", lambda: pytest.fail("it rendered")
    pg.make_mdp(read)
    assert read.render_mode == "human" and draws(read) == draws(twin)
    assert open_world("FrozenLake-v1", {"render_mode": "human"}).make_env().render_mode is None


def test_observations_are_what_each_state_shows():
    seen = TransformObservation(
        Walk(), lambda cell: np.array([cell, 2 * cell]), gymnasium.spaces.MultiDiscrete([14, 28])
    )
    mdp = pg.make_mdp(seen)
    pg.save_mdp(mdp, "walk.npz")
    assert mdp.observations.tolist() == pg.make_mdp("walk.npz").observations.tolist() == [[10, 20], [11, 22], [12, 24]]
    assert pg.make_mdp(Walk()).observations.tolist() == [10, 11, 12, 13]
    with pytest.warns(UserWarning, match="seed 0"):
        first = pg.make_mdp("MiniGrid-Empty-5x5-v0").observations[0]
    assert np.array_equal(first["image"], gymnasium.make("MiniGrid-Empty-5x5-v0").reset(seed=0)[0]["image"])


class Masked(gymnasium.Env):
    """Three cells, of which the last pays 1. Left is masked in the first, and would wrap round to the last."""

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)

    def info(self):
        return {"action_mask": np.array([self.cell > 0, 1], np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return 0, self.info()

    def step(self, action):
        self.cell = (self.cell + 2 * action - 1) % 3
        return self.cell, float(self.cell == 2), self.cell == 2, False, self.info()


class StrictlyMasked(Masked):
    def info(self):
        return {}

    def action_masks(self):
        return [self.cell > 0, True]

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


@pytest.mark.parametrize("kind", [Masked, StrictlyMasked])
def test_exploring_takes_no_masked_action(kind):
    mdp = pg.make_mdp(gymnasium.wrappers.TimeLimit(kind(), 50))
    assert mdp.allowed[:2].tolist() == [[False, True], [True, True]]
    close(pg.optimum(mdp, pg.AverageValue(0.9)).value, 0.9)
