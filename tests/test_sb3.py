"""Stable-Baselines3's agents in our environments, and their exact scores."""

import gymnasium
import numpy as np
import pytest

import pgtorch as pg

from support import close

pytestmark = pytest.mark.slow
METRIC = pg.AverageValue(0.9)


def check_against_predict(agent, mdp, **options):
    """The recorded policies are those that the agent's own `predict` follows."""
    sampling, greedy = (pg.load_run(f"run/{name}").policy().numpy() for name in ("sampling", "greedy"))

    def actions(deterministic):
        chosen = agent.predict(mdp.observations, deterministic=deterministic, **options)[0]
        return np.ravel_multi_index(chosen.T, agent.action_space.nvec) if chosen.ndim > 1 else chosen

    assert (greedy.argmax(-1) == actions(True)).all()
    close(np.mean([np.eye(mdp.n_actions)[actions(False)] for _ in range(1500)], 0), sampling, 0.06)


def test_maskable_ppo_trains_in_a_masked_world_and_plain_ppo_is_told_of_it():
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import PPO

    from pgtorch.sb3 import ExactScore

    env = gymnasium.make("pgtorch/Gambler-v0", goal=8)
    mdp = pg.make_mdp(env)
    for callback in (None, ExactScore("run", mdp, METRIC)):
        with pytest.raises(pg.InputError, match="MaskablePPO"):
            PPO("MlpPolicy", env, seed=0, device="cpu").learn(500, callback)
    agent = MaskablePPO("MlpPolicy", env, n_steps=256, learning_rate=3e-3, seed=0, device="cpu")
    agent.learn(2048, ExactScore("run", mdp, METRIC, every=512))
    history = pg.load_run("run/sampling").history
    assert history["env_steps"].tolist() == [0, 512, 1024, 1536, 2048] and history["gap"][-1] < history["gap"][0] / 2
    check_against_predict(agent, mdp, action_masks=mdp.allowed.numpy())


def test_dqn_is_scored_with_and_without_its_exploration(lake):
    from stable_baselines3 import DQN

    from pgtorch.sb3 import ExactScore

    agent = DQN("MlpPolicy", "FrozenLake-v1", exploration_final_eps=0.3, seed=0, device="cpu")
    check_against_predict(agent.learn(400, ExactScore("run", lake, METRIC)), lake)


class Switches(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict({"step": gymnasium.spaces.Discrete(2)})
    action_space = gymnasium.spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return {"step": 0}, {}

    def step(self, action):
        self.step_count += 1
        return {"step": 1}, float(action[0] - action[1]), self.step_count == 2, False, {}


def test_dictionary_observations_and_several_action_axes():
    from stable_baselines3 import A2C

    from pgtorch.sb3 import ExactScore

    mdp, agent = pg.make_mdp(Switches()), A2C("MultiInputPolicy", Switches(), seed=0, device="cpu")
    agent.learn(300, ExactScore("run", mdp, METRIC))
    pi = pg.load_run("run/greedy").policy()
    for state, shown in enumerate(mdp.observations):
        assert pi[state].argmax() == np.ravel_multi_index(agent.predict(shown, deterministic=True)[0], (2, 3)) == 3
