import copy
import random

import gymnasium
import numpy as np
import pytest
import torch

import pgtorch as pg


class Noisy(gymnasium.Env):
    """It draws from both global generators, and never from its own."""

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.random.randint(3), {}

    def step(self, action):
        return np.random.randint(3), action * random.random(), np.random.random() < 0.1, False, {}


ESTIMATORS = [lambda: pg.EnvReinforce(Noisy, 4), lambda: pg.ActorCritic(3, rollout=4, make_env=Noisy)]


def estimates(estimator, generator, count):
    pi = torch.full((3, 2), 0.5).double()
    return [estimator(None, pi, pg.AverageValue(0.9), generator=generator).item() for _ in range(count)]


@pytest.mark.parametrize("make", ESTIMATORS)
def test_one_seed_is_one_run_and_the_users_generators_are_untouched(make):
    runs = []
    for users_seed, seed in [(1, 0), (2, 0), (1, 1)]:
        estimator = make()
        np.random.seed(users_seed)
        random.seed(users_seed)
        runs.append(estimates(estimator, torch.Generator().manual_seed(seed), 3))
        assert random.random() == random.Random(users_seed).random()
        assert np.random.random() == np.random.RandomState(users_seed).random()
    assert runs[0] == runs[1] != runs[2]


def test_episodes_under_way_resume_with_the_same_draws():
    agent, again = ESTIMATORS[1](), ESTIMATORS[1]()
    estimates(agent, None, 2)
    again.load_state_dict(copy.deepcopy(agent.state_dict()))
    assert estimates(agent, None, 3) == estimates(again, None, 3)
