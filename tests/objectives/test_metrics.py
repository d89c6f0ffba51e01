import math
from functools import partial

import numpy as np
import pytest
import torch
from beartype import beartype
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import jaxtyped

import pgtorch as pg

import oracle
from support import close, gradient, random_logits, random_mdp, tensor, uniform

# Shiyu Zhao, Mathematical Foundations of Reinforcement Learning, figure 8.6.
UNIFORM_VALUES = """
    -3.8 -3.8 -3.6 -3.1 -3.2   -3.8 -3.8 -3.8 -3.1 -2.9   -3.6 -3.9 -3.4 -3.2 -2.9
    -3.9 -3.6 -3.4 -2.9 -3.2   -4.5 -4.2 -3.4 -3.4 -3.5"""


def test_the_default_grid_at_the_uniform_policy(grid):
    pi = uniform(grid)
    close(pg.state_values(grid, pi, 0.9), np.array(UNIFORM_VALUES.split(), float), 0.05)
    # The chain is doubly stochastic, and of 125 moves 20 bump, 29 end on a forbidden cell and 5 on the target.
    close(pg.average_reward(grid, pi), (5 - 29 - 20) / 125)
    close(pg.average_value(grid, pi, 0.9, "uniform"), -3.52)
    close(
        [oracle.discounted(grid, pi.log(), 0.9)[1].norm(), oracle.long_run(grid, pi.log(), 20)[1].norm()],
        [0.5224810697, 0.0588933911],
        1e-10,
    )
    close(gradient(lambda pi: pg.average_value(grid, pi, 0.9), pi.log()).norm(), 0.5224810697, 1e-10)
    close(gradient(lambda pi: pg.average_reward(grid, pi), pi.log()).norm(), 0.0588933911, 1e-10)


@pytest.mark.parametrize(
    ("world", "expected"),
    [  # uniform v̄, optimal v̄ (γ = 0.99), optimal total, uniform r̄, optimal r̄
        ("FrozenLake-v1", [0.0123561373, 0.5420259320, 14 / 17, 0.0018168277, 0.0179738562]),
        ("CliffWalking-v1", [-1072.2360266829, -12.2478977001, -13, -10.1307739042, -1]),
        ("Taxi-v4", [-384.8040368358, 6.3274643149, 7.93, -3.9053235032, 0.6067329763]),
    ],
)
def test_gymnasium_worlds(world, expected):
    mdp, value, total, reward = pg.make_mdp(world), pg.AverageValue(0.99), pg.AverageValue(1), pg.AverageReward()
    best = [pg.optimum(mdp, metric).value for metric in (value, total, reward)]
    close([value(mdp, uniform(mdp)), *best[:2], reward(mdp, uniform(mdp)), best[2]], expected, 1e-9)
    cases = [(0.99, np.mean), (0.99, np.max), (1, np.max), (None, np.mean, 80_000), (None, np.max, 8000)]
    close([oracle.by_value_iteration(mdp, *case) for case in cases], expected, 1e-8)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 9), st.sampled_from([0, 0.3]), st.floats(0, 0.99))
def test_the_equations_hold(seed, n_states, ending, gamma):
    mdp = random_mdp(seed, n_states, 2, 2, ending)
    logits = random_logits(mdp, seed)
    pi, continuing = logits.softmax(-1), mdp.continuing()
    r, moves, v = pg.policy_rewards(mdp, pi), pg.policy_transitions(mdp, pi), pg.state_values(mdp, pi, gamma)
    d, onward = pg.stationary_distribution(mdp, pi), pg.policy_transitions(continuing, pi)
    close(v, r + gamma * moves @ v)
    close(v, (pi * pg.action_values(mdp, pi, gamma)).sum(-1))
    close(pg.discounted_occupancy(mdp, pi, gamma) @ r, mdp.initial @ v)
    close(d @ onward, d)
    close([d.sum(), d @ r, d @ pg.differential_values(mdp, pi)], [1, pg.average_reward(mdp, pi), 0], 1e-10)

    def by_definition(pi):
        return pg.stationary_distribution(mdp, pi) @ pg.state_values(continuing, pi, gamma)

    for value in (by_definition, lambda pi: pg.average_value(mdp, pi, gamma, "stationary")):
        close((1 - gamma) * value(pi), pg.average_reward(mdp, pi))
        close((1 - gamma) * gradient(value, logits), gradient(lambda pi: pg.average_reward(mdp, pi), logits))


def test_every_kind_of_weights(lake):
    pi = random_logits(lake, batch=(2,)).softmax(-1)
    v, own = pg.state_values(lake, pi, 0.9), torch.rand(2, 16, dtype=torch.float64).softmax(-1)
    for weights, expected in [("initial", v[:, 0]), ("uniform", v.mean(-1)), (14, v[:, 14]), (np.int64(3), v[:, 3]),
                              (own[0].tolist(), v @ own[0]), (own, (v * own).sum(-1))]:  # fmt: skip
        close(pg.average_value(lake, pi, 0.9, weights), expected)
    theta = own[0].log().requires_grad_()
    pg.average_value(lake, pi[0], 0.9, theta.softmax(0)).backward()
    close(theta.grad, own[0] * (v[0] - own[0] @ v[0]))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_keep_the_batch_and_dtype_and_match_their_annotations(lake, batch, dtype):
    pi = random_logits(lake, batch=batch).to(dtype).softmax(-1).requires_grad_()
    for function, arguments in [
        *((f, (0.9,)) for f in (pg.average_value, pg.state_values, pg.action_values, pg.discounted_occupancy)),
        *((f, ()) for f in (pg.average_reward, pg.stationary_distribution, pg.differential_values)),
        *((f, ()) for f in (pg.policy_rewards, pg.policy_transitions)),
    ]:
        result = jaxtyped(typechecker=beartype)(function)(lake, pi, *arguments)
        assert result.dtype == dtype and result.shape[: len(batch)] == batch
        assert torch.autograd.grad(result.sum(), pi)[0].isfinite().all()


def test_rewards_that_are_trained_are_followed():
    rewards = torch.zeros(2, 1, dtype=torch.float64, requires_grad=True)
    mdp = pg.TabularMDP.from_arrays([[[0, 1]], [[1, 0]]], rewards)
    optimizer = torch.optim.SGD([rewards], lr=1, maximize=True)
    for step in range(3):
        optimizer.zero_grad()
        value = pg.average_reward(mdp, uniform(mdp))
        close(value, step / 2)
        value.backward()
        optimizer.step()
    close(pg.optimum(mdp, pg.AverageReward()).value, 1.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, pi: pg.average_value(m, pi, 1.5), "gamma must be a finite number from 0 to 1"),
        (lambda m, pi: pg.state_values(m, pi, math.nan), "gamma"),
        (lambda m, pi: pg.average_value(m, pi, 1, "stationary"), "need gamma < 1"),
        (lambda m, pi: pg.average_value(m, pi, 0.9, "start"), "weights must be one of"),
        (lambda m, pi: pg.average_value(m, pi, 0.9, 25), "from 0 to 24"),
        (lambda m, pi: pg.average_value(m, pi, 0.9, torch.ones(25)), "weights sums to 25"),
        (lambda m, pi: pg.average_value(m, pi, 0.9, [0.5, 0.5]), r"shape \[25\]"),
        (lambda m, pi: pg.average_reward(m, pi.T), r"\[\.\.\., 25, 5\], not \[5, 25\]"),
        (lambda m, pi: pg.average_reward(m, pi.log()), "not logits"),
        (lambda m, pi: pg.average_value(m, pi * math.nan, 0.9), "probability nan"),
        (lambda m, pi: pg.average_reward(m, pg.SoftmaxPolicy(25, 5)), r"policy\(\)"),
        (lambda m, pi: pg.AverageReward(entropy=-1), "entropy"),
        (lambda m, pi: pg.SoftmaxPolicy.from_logits(tensor([[0, 0], [-math.inf] * 2])), "state 1"),
        (lambda m, pi: pg.LinearSoftmaxPolicy(pi), "S, A, F"),
    ],
)
def test_bad_input_is_named(grid, call, message):
    with pytest.raises(pg.InputError, match=message):
        call(grid, uniform(grid))


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9), pg.AverageReward()])
def test_a_hook_on_pi_fires_once_when_a_graph_is_made(grid, metric):
    logits, seen = random_logits(grid).requires_grad_(), []
    pi = logits.softmax(-1)
    pi.register_hook(lambda by_pi: seen.append(by_pi) or 3 * by_pi)
    (tripled,) = torch.autograd.grad(metric(grid, pi), logits, create_graph=True)
    assert len(seen) == 1
    close(tripled, 3 * gradient(lambda pi: metric(grid, pi), logits.detach()))


@pytest.mark.parametrize(
    "convert", [np.asarray, lambda pi: pi.long(), lambda pi: pi.bool().numpy(), torch.Tensor.tolist]
)
def test_pi_may_be_an_array_or_a_one_hot_table(lake, convert):
    metric = pg.AverageValue(0.9)
    pi = pg.optimum(lake, metric).policy
    for function in (
        *(metric, pg.average_reward, pg.stationary_distribution, pg.differential_values, pg.policy_transitions),
        *(partial(f, gamma=0.9) for f in (pg.state_values, pg.action_values, pg.discounted_occupancy)),
        partial(pg.advantages, metric=metric),
        lambda mdp, pi: pg.reinforce_moments(mdp, pi, metric).mean,
        lambda mdp, pi: pg.sample(mdp, pi, episodes=2, horizon=5, generator=torch.Generator()).states,
    ):
        assert torch.equal(function(lake, convert(pi)), function(lake, pi))


def test_advantages_are_action_values_less_state_values(lake):
    pi = random_logits(lake, batch=(2,)).softmax(-1)
    expected = pg.action_values(lake, pi, 0.9) - pg.state_values(lake, pi, 0.9)[..., None]
    close(pg.advantages(lake, pi, pg.AverageValue(0.9)), expected)
