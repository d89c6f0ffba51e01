"""An objective of your own: the average value with a log barrier, which keeps every action in play.

python -m pgtorch.train --metric barrier:with_barrier --metric-kwargs strength=0.1
"""

import pgtorch as pg


def with_barrier(mdp, pi, gamma=0.9, strength=0.1):
    return pg.average_value(mdp, pi, gamma) + strength * pi.log().mean((-2, -1))


def main():
    """Three arms that pay 1, 0.9 and 0.1."""
    bandit, policy = pg.TabularMDP.from_arrays([[[1], [1], [1]]], [[1, 0.9, 0.1]]), pg.SoftmaxPolicy(1, 3)
    for _ in pg.ascend(bandit, policy, lambda mdp, pi: with_barrier(mdp, pi, gamma=0), updates=1000):
        pass
    return policy().detach()[0]


if __name__ == "__main__":
    print(main())
