"""The exact score of a Stable-Baselines3 agent as it learns, in pgtorch's dashboard. pip install ".[sb3]"."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

import pgtorch as pg


class ExactScore(BaseCallback):
    def __init__(self, mdp, sampling, greedy):
        super().__init__()
        self.mdp, self.sampling, self.greedy = mdp, sampling, greedy

    def _on_rollout_start(self):
        observations = self.model.policy.obs_to_tensor(self.mdp.observations)[0]
        pi = self.model.policy.get_distribution(observations).distribution.probs
        self.sampling.log(pi, self.num_timesteps)
        self.greedy.log(torch.nn.functional.one_hot(pi.argmax(-1), self.mdp.n_actions), self.num_timesteps)

    _on_training_end = _on_rollout_start

    def _on_step(self):
        return True


def main(steps=50_000):
    mdp, score = pg.make_mdp("FrozenLake-v1"), pg.FiniteHorizon(100)  # the chance of winning within the time limit
    agent = PPO("MlpPolicy", "FrozenLake-v1", seed=0, device="cpu")
    with pg.Recorder("runs/sampling", mdp, score) as sampling, pg.Recorder("runs/greedy", mdp, score) as greedy:
        return agent.learn(steps, ExactScore(mdp, sampling, greedy))


if __name__ == "__main__":
    main()
    print({name: pg.load_run(f"runs/{name}").summary["objective"] for name in ("sampling", "greedy")})
