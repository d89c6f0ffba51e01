"""The exact score of a Stable-Baselines3 agent as it learns, in pgtorch's dashboard. pip install ".[sb3]"."""

from stable_baselines3 import PPO

import pgtorch as pg
from pgtorch.sb3 import ExactScore


def main(steps=50_000):
    mdp, metric = pg.make_mdp("FrozenLake-v1"), pg.FiniteHorizon(100)  # the chance of winning within the time limit
    agent = PPO("MlpPolicy", "FrozenLake-v1", seed=0, device="cpu")
    return agent.learn(steps, callback=ExactScore("runs", mdp, metric, every=2000))


if __name__ == "__main__":
    main()
    print({name: pg.load_run(f"runs/{name}").summary["objective"] for name in ("sampling", "greedy")})
