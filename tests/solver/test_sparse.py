"""What only the compiled path does: large fronts, large worlds, threads and its own derivative rules."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch._fast.softmax import softmax
from pgtorch.solver import ordering

import oracle
from support import close, corridor, gradient, random_logits, random_mdp, uniform

QUANTITIES = {
    "value": lambda mdp, pi: pg.average_value(mdp, pi, 0.9, "uniform"),
    "value near 1": lambda mdp, pi: pg.average_value(mdp, pi, 0.9995),
    "stationary value": lambda mdp, pi: pg.average_value(mdp, pi, 0.9, "stationary"),
    "total reward": lambda mdp, pi: pg.average_value(mdp, pi, 1.0),
    "reward": pg.average_reward,
    "soft reward": pg.AverageReward(entropy=0.2),
    "q": lambda mdp, pi: pg.action_values(mdp, pi, 0.9),
    "occupancy": lambda mdp, pi: pg.discounted_occupancy(mdp.continuing(), pi, 0.9),
    "distribution": pg.stationary_distribution,
    "bias": pg.differential_values,
}


@pytest.mark.parametrize("name", QUANTITIES)
def test_gradcheck_and_gradgradcheck_through_the_logits(name):
    mdp = random_mdp(1, 4, 2, 3, 0.2)
    logits = random_logits(mdp).requires_grad_()

    def function(logits):
        return QUANTITIES[name](mdp, softmax(logits))

    assert torch.autograd.gradcheck(function, logits, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, logits)


def test_hessians_agree_however_they_are_asked_for(lake):
    def value(logits):
        return pg.average_reward(lake, logits.softmax(-1))

    logits = random_logits(lake)
    expected = torch.func.hessian(value)(logits)
    assert expected.abs().max() > 1e-5
    close(torch.autograd.functional.hessian(value, logits), expected)
    close(torch.autograd.functional.hessian(value, logits, vectorize=True), expected)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(20, 260), st.integers(1, 6))
def test_large_fronts_agree_with_a_dense_solve(seed, n_states, branching):
    mdp = random_mdp(seed, n_states, 3, branching, 0.1)
    moves, rewards, initial, _ = mdp.continuing().to_arrays()
    identity, logits, direction = torch.eye(n_states).double(), random_logits(mdp, seed), random_logits(mdp, seed + 1)

    def dense(logits):
        pi = logits.softmax(-1)
        shares = torch.linalg.solve((identity - (pi[..., None] * moves).sum(1) + initial).T, initial)
        return shares @ (pi * rewards).sum(1)

    def ours(logits):
        return pg.average_reward(mdp, logits.softmax(-1))

    for derive in (torch.autograd.functional.jacobian, lambda f, x: torch.autograd.functional.vhp(f, x, direction)[1]):
        close(derive(ours, logits), derive(dense, logits), 1e-11)


@pytest.mark.parametrize("sigma", [0, 1, 2, 3, 5, 8])
@pytest.mark.slow
def test_the_gradient_keeps_its_digits_as_the_bias_grows(sigma, grid):
    """The kernel subtracts values while they are small. Doing so at σ = 8 would lose two digits."""
    for seed in range(3):
        logits = random_logits(grid, seed, sigma)
        close(gradient(partial(pg.average_reward, grid), logits), oracle.long_run(grid, logits, 60)[1], 2e-15)


def test_a_ring_of_100000_states():
    n = 100_000
    ring = scipy.sparse.csr_array((np.ones(n), (np.arange(n), np.roll(np.arange(n), -1))))
    mdp = pg.TabularMDP.from_arrays(ring, np.ones((n, 1)))
    close(pg.state_values(mdp, uniform(mdp), 0.9), 10)
    close(pg.stationary_distribution(mdp, uniform(mdp)), 1 / n, 0, 1e-10)


def test_the_gradient_across_a_corridor_of_800_states():
    """By detailed balance, each logit on the way across moves the log-odds of the two halves by 1."""
    mdp, pi = corridor(800, 0.9)
    close(gradient(lambda pi: pg.average_reward(mdp, pi), pi.log())[100:700, 1], 0.25, 1e-11)


def test_a_saturated_maze_obeys_detailed_balance():
    """A maze is a tree, so d(s) P(s, t) = d(t) P(t, s) gives d in logarithms."""
    mdp = pg.make_mdp("pgtorch/GridWorld-v0", {"layout": "maze", "size": 101})
    logs, following = random_logits(mdp, 0, 40).log_softmax(-1), mdp.table.next_state.reshape(-1, 5)
    weights, todo = {0: 0.0}, [0]
    while todo:
        s = todo.pop()
        for a, t in enumerate(following[s]):
            if t not in weights:
                weights[t] = weights[s] + float(logs[s, a] - logs[t, (a + 2) % 4])
                todo.append(t)
    expected = torch.tensor([weights[s] for s in range(mdp.n_states)], dtype=torch.float64)
    assert expected.max() - expected.min() > 2000
    close(pg.stationary_distribution(mdp, logs.exp()), expected.softmax(0), 1e-300, 1e-9)


def test_threads_and_batches_change_no_bit():
    mdp, threads = random_mdp(0, 151, 3, 4), torch.get_num_threads()
    logits = random_logits(mdp, batch=(8,))
    try:
        for metric in (pg.AverageValue(0.9), pg.AverageReward()):
            torch.set_num_threads(2)
            together = gradient(lambda pi, metric=metric: metric(mdp, pi), logits)
            torch.set_num_threads(1)
            assert torch.equal(together[5], gradient(lambda pi, metric=metric: metric(mdp, pi), logits[5]))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9), pg.AverageValue(0.9999), pg.AverageReward()])
def test_two_subtrees_at_once_give_the_bits_of_one_pass(metric):
    mdp = pg.make_mdp("pgtorch/GridWorld-v0", {"layout": ["." * 120] * 119 + ["." * 119 + "G"]})
    assert mdp.derived(ordering.analyse).fork
    logits = random_logits(mdp)
    in_one_pass = gradient(lambda pi: metric(mdp, pi).sum(), logits.expand(2, -1, -1))[0]  # a batch does not fork
    for _ in range(5):
        assert torch.equal(gradient(partial(metric, mdp), logits), in_one_pass)
    with pytest.raises(ValueError, match="sums to 5"):
        metric(mdp, torch.ones_like(logits))


def test_a_factor_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(ordering, "memory_limit", lambda: 10**9)
    mdp = pg.make_mdp("pgtorch/Garnet-v0", {"n_states": 30_000})
    with pytest.raises(pg.InputError, match=r"about \d\d GB"):
        pg.average_value(mdp, uniform(mdp), 0.9995)


def test_a_large_tree_is_not_refused(monkeypatch):
    monkeypatch.setattr(ordering, "memory_limit", lambda: 10**9)
    n = 60_000
    upwards = scipy.sparse.csr_array((np.ones(n), (np.arange(n), np.arange(n) // 2)), shape=(n, n))
    mdp = pg.TabularMDP.from_arrays(upwards, np.arange(n)[:, None] > 0)
    close(pg.state_values(mdp, uniform(mdp), 1.0)[-1], (n - 1).bit_length())


@pytest.mark.parametrize("name", ["value", "reward", "q", "bias"])
def test_a_hessian_in_forward_mode(name):
    mdp = random_mdp(1, 4, 2, 3, 0.2)

    def function(logits):
        return QUANTITIES[name](mdp, logits.softmax(-1)).sum()

    options = {"vectorize": True, "outer_jacobian_strategy": "forward-mode"}
    logits, hessian = random_logits(mdp), torch.autograd.functional.hessian
    close(hessian(function, logits, **options), hessian(function, logits))


def test_transforms_that_cannot_work_say_what_does(lake):
    pi, metric = uniform(lake).requires_grad_(), pg.AverageValue(0.9)
    values = pg.state_values(lake, pi, 0.9)
    with pytest.raises(pg.InputError, match="is_grads_batched"):
        torch.vmap(lambda row: torch.autograd.grad(values, pi, row))(torch.eye(16).double())
    for function in (
        lambda pi: pg.reinforce(lake, pi, metric, episodes=1),
        lambda pi: pg.sample(lake, pi, episodes=1, horizon=1).rewards.sum(),
        lambda pi: pg.reinforce_moments(lake, pi, metric).mean.sum(),
    ):
        with pytest.raises(pg.InputError, match="backward"):
            torch.func.grad(function)(pi)


class OnAppleGpu(torch.Tensor):
    """Stands in for a tensor on MPS: it cannot become float64 until it has moved to the CPU."""

    is_mps = True

    def double(self):
        raise TypeError("the MPS framework doesn't support float64")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("function", [*QUANTITIES.values(), pg.policy_rewards, pg.policy_transitions])
def test_a_device_with_no_float64_is_solved_on_the_cpu(function, lake):
    pi = random_logits(lake).float().softmax(-1)
    assert torch.equal(function(lake, pi.as_subclass(OnAppleGpu)), function(lake, pi))
