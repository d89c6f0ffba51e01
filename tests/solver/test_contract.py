"""One suite for every path: the compiled kernels, the dense one under `torch.func`, and the dense one on CUDA."""

import math
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch._runtime.compiled import IS_FAST
from pgtorch.solver.iterative import solve_certified
from pgtorch.solver.krylov import Moves
from pgtorch.solver.routes import Method, forcing, route_for
from pgtorch.solver.system import System

import oracle
from support import (
    close,
    corridor,
    from_rows,
    gradient,
    markov_chain,
    masked,
    random_logits,
    random_mdp,
    tensor,
    uniform,
)


class Compiled:
    device, system = "cpu", "SparseSystem"

    def call(self, function, x):
        result = function(x.to(self.device))
        assert result.device.type == self.device
        return result.cpu()

    def grad(self, function, x):
        x = x.clone().to(self.device).requires_grad_()
        return torch.autograd.grad(function(x), x)[0].cpu()

    def hvp(self, function, x, direction):
        return torch.autograd.functional.hvp(function, x.to(self.device), direction.to(self.device))[1].cpu()


class Transformed:
    system = "DenseSystem"

    def call(self, function, x):
        return torch.func.vmap(function)(x[None])[0]

    def grad(self, function, x):
        return torch.func.grad(function)(x)

    def hvp(self, function, x, direction):
        return torch.func.jvp(torch.func.grad(function), (x,), (direction,))[1]


class Cuda(Compiled):
    device, system = "cuda", "DenseSystem"


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
METRICS = [pg.AverageValue(0.9), pg.AverageValue(0.8, "stationary", 0.3), pg.AverageValue(1.0), pg.AverageReward()]


@pytest.fixture(scope="module", params=[Compiled, Transformed, pytest.param(Cuda, marks=needs_gpu)])
def path(request):
    return request.param()


def by_logits(metric, mdp):
    return lambda logits: metric(mdp, logits.softmax(-1))


@pytest.mark.kernels
def test_each_path_runs_the_system_that_it_is_meant_to_test(path, grid, monkeypatch):
    built, build = set(), System.__init__
    monkeypatch.setattr(System, "__init__", lambda self, *parts: built.add(type(self).__name__) or build(self, *parts))
    path.grad(
        by_logits(lambda mdp, pi: pg.state_values(mdp, pi, 1).sum(), random_mdp(0, ending=0.5)),
        torch.zeros(5, 2).double(),
    )
    assert built == {path.system}
    built.clear()
    path.grad(by_logits(pg.average_reward, grid), random_logits(grid))
    assert built == {path.system} - {"SparseSystem"}  # there the fused kernel takes an ordinary policy


def check_long_run(path, mdp, logits, digits):
    value, gradient, distribution, bias = oracle.long_run(mdp, logits, digits)
    close(path.call(by_logits(pg.average_reward, mdp), logits), value)
    close(path.grad(by_logits(pg.average_reward, mdp), logits), gradient)
    close(path.call(by_logits(pg.stationary_distribution, mdp), logits), distribution)
    return bias


@pytest.mark.parametrize("sigma", [1, 10, 40])
@pytest.mark.parametrize("world", ["grid", "lake", "random"])
@pytest.mark.slow
def test_saturated_policies_agree_with_mpmath(path, world, sigma, request):
    mdp = random_mdp(sigma, 12, 3, 2, 0.05) if world == "random" else request.getfixturevalue(world)
    check_long_run(path, mdp, random_logits(mdp, 1, sigma), 30 + 10 * sigma)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 7), st.integers(1, 2), st.sampled_from([0, 0.2]), st.sampled_from([1, 40]))
def test_any_chain_agrees_with_mpmath(path, seed, n_states, branching, ending, sigma):
    mdp = random_mdp(seed, n_states, 3, branching, ending)
    logits = random_logits(mdp, seed, sigma)
    logits[(random_logits(mdp, seed + 1) > -0.3) & (logits < logits.amax(-1, True))] = -math.inf
    bias = check_long_run(path, mdp, logits, 30 + 10 * sigma)
    if sigma == 1:
        close(path.call(by_logits(pg.differential_values, mdp), logits), bias, 1e-11, 1e-10)


@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.9999, 1 - 1e-12])
@pytest.mark.parametrize(("ending", "entropy"), [(0, 0), (0.2, 0.5)])
def test_discounted_quantities_agree_with_mpmath(path, gamma, ending, entropy):
    mdp = random_mdp(3, 8, 3, 2, ending)
    logits = random_logits(mdp, 2, 5)
    value, gradient, values, visits = oracle.discounted(mdp, logits, gamma, entropy)
    metric, size = by_logits(pg.AverageValue(gamma, entropy=entropy), mdp), 1e-13 * float(values.abs().max())
    close(path.call(metric, logits), value, size)
    close(path.grad(metric, logits), gradient, size)
    close(path.call(lambda pi: pg.discounted_occupancy(mdp, pi, gamma), logits.softmax(-1)), visits, 0, 1e-12)
    if not entropy:
        close(path.call(lambda pi: pg.state_values(mdp, pi, gamma), logits.softmax(-1)), values, size)


@pytest.mark.parametrize("sigma", [1, 40])
@pytest.mark.slow
def test_second_derivatives_stay_exact_when_saturated(path, grid, sigma):
    logits, direction = random_logits(grid, 5, sigma), random_logits(grid, 6)
    expected = oracle.long_run_curvature(grid, logits, direction, 50 + 10 * sigma)
    close(path.hvp(by_logits(pg.average_reward, grid), logits, direction), expected)


@pytest.mark.slow
def test_a_corridor_past_the_range_of_float64(path):
    mdp, pi = corridor(80, 1 - 2.0**-30)  # the middle is 2^-1170 times as likely as the ends
    direction = random_logits(mdp)
    check_long_run(path, mdp, pi.log(), 450)
    expected = oracle.long_run_curvature(mdp, pi.log(), direction, 450)
    close(path.hvp(by_logits(pg.average_reward, mdp), pi.log(), direction), expected)


@pytest.mark.slow
def test_the_corridor_of_800_states(path):
    mdp, pi = corridor(800, 0.9)
    close(path.call(lambda pi: pg.stationary_distribution(mdp, pi), pi)[[0, -1]], 4 / 9)


def test_products_that_underflow_still_connect_the_chain(path):
    """The two states swap at rates 1e-400 and 3e-400."""
    rows = [row for s in (0, 1) for row in [(s, 0, 1, s, s, 0), (s, 1, 1, s, s, 0), (s, 1, 1e-200, 1 - s, s, 0)]]
    pi = tensor([[1, 1e-200], [1, 3e-200]])
    close(path.call(lambda pi: pg.average_reward(from_rows(rows, [1, 0]), pi), pi), 0.25)


@pytest.mark.parametrize(
    ("transitions", "rewards", "initial", "distribution", "bias"),
    [
        ([[1, 0], [0, 1]], [0, 1], [0.25, 0.75], [0.25, 0.75], [0, 0]),
        ([[0, 1], [1, 0]], [1, 0], [1, 0], [0.5, 0.5], [0.25, -0.25]),
        ([[1, 1e-17], [2e-17, 1]], [3, 0], [0, 1], [2 / 3, 1 / 3], [1e17 / 3, -2e17 / 3]),
        ([[0.5, 0.1, 0.4], [0, 1, 0], [0, 0, 1]], [0, 5, 0], [1, 0, 0], [0, 0.2, 0.8], [-2, 0, 0]),
    ],
)
def test_chains_with_closed_forms(path, transitions, rewards, initial, distribution, bias):
    mdp, pi = markov_chain(transitions, rewards, initial)
    close(path.call(lambda pi: pg.stationary_distribution(mdp, pi), pi), distribution)
    close(path.call(lambda pi: pg.average_reward(mdp, pi), pi), np.dot(distribution, rewards))
    close(path.call(lambda pi: pg.differential_values(mdp, pi), pi), bias, rtol=1e-13)


def test_the_bias_is_measured_from_where_the_chain_lives(path, grid):
    logits = 60 * pg.optimum(grid, pg.AverageValue(0.9)).policy
    close(path.call(by_logits(pg.differential_values, grid), logits), oracle.long_run(grid, logits, 400)[3])


def test_a_bias_at_the_edge_of_the_range(path):
    """Two wells that swap at rates a² and b², so that h = (a², −b²) / (a² + b²)²."""
    mdp = corridor(4, 1)[0]
    for a, b, expected in [
        (1e-152, 1e-152, [-2.5e303, 2.5e303]),
        (1e-200, 1e-200, [-math.inf, math.inf]),
        (1e-250, 1e-170, [-1e180, math.inf]),
    ]:
        pi = tensor([[1, a], [1, a], [b, 1], [b, 1]])
        close(path.call(lambda pi: pg.differential_values(mdp, pi), pi)[[0, 3]], expected, rtol=1e-12)


def test_the_entropy_of_a_nearly_certain_action_adds_up(path):
    """With p = e^−40 of ending, H = p (40 + 1) is earned 1 / p times."""
    mdp, logits = from_rows([(0, 0, 1, 0, 0, False), (0, 1, 1, 0, 0, True)], [1]), tensor([[0, -40]])
    close(path.call(by_logits(pg.AverageValue(1, entropy=1), mdp), logits), 41)
    close(path.grad(by_logits(pg.AverageValue(1, entropy=1), mdp), logits), [[1, -1]])
    close(path.call(by_logits(pg.AverageValue(1 - 2**-40, entropy=1), mdp), logits), 41 / (1 + 2**-40 * math.exp(40)))
    close(path.hvp(by_logits(pg.AverageValue(0.9, entropy=1), mdp), tensor([[0, -720]]), logits), 0)


def test_a_weight_of_zero_is_held_where_it_has_no_derivative(path):
    mdp = from_rows([(0, 0, 1, 0, 1, True), (1, 0, 1, 1, 5, False)], [1, 0])
    close(path.grad(lambda w: pg.average_value(mdp, uniform(mdp).to(w.device), 1, w), tensor([1, 0])), 0)


def stay_or_end():
    """σ(θ) pays 1 and stays, else ends: J = σ / (1 − σ/2), so J, J′, J″ = 2/3, 4/9, 4/27 at θ = 0."""
    mdp = from_rows([(0, 0, 1, 0, 1, False), (0, 1, 1, 0, 0, True)], [1])
    return lambda theta: pg.average_value(mdp, torch.stack([theta, 0 * theta]).softmax(0)[None], 0.5)


def test_two_derivatives_of_one_state(path):
    value, zero = stay_or_end(), tensor(0.0)
    close([path.call(value, zero), path.grad(value, zero), path.hvp(value, zero, zero + 1)], [2 / 3, 4 / 9, 4 / 27])


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_every_nesting_of_transforms(outer, inner):
    close(outer(inner(stay_or_end()))(tensor(0.0)), 4 / 27)


def test_total_reward_of_the_short_corridor(path):
    """J(p) = (2p − 4) / (p (1 − p)): Sutton and Barto, example 13.1."""
    mdp, p = pg.make_mdp("pgtorch/ShortCorridor-v0"), tensor(0.3)

    def value(p):
        return pg.average_value(mdp, torch.stack([1 - p, p]).expand(3, 2), 1.0)

    close(path.call(value, p), -3.4 / 0.21)
    close(path.grad(value, p), (2 * 0.21 + 3.4 * 0.4) / 0.21**2)
    close(path.call(value, tensor(1e-200)), -4e200, rtol=1e-14)


def test_total_reward_is_defined_only_where_payments_stop(path):
    rows = [(0, 0, 0.5, 1, 3, 0), (0, 0, 0.5, 0, 1, 1), (1, 0, 1, 1, 0, 0), (2, 0, 0.5, 2, 1, 0), (2, 0, 0.5, 2, -1, 0)]
    mdp = from_rows(rows, [1, 0, 0])
    close(path.call(lambda pi: pg.average_value(mdp, pi, 1.0), uniform(mdp)), 2)
    with pytest.raises(pg.InputError, match=r"state 2.*average reward"):
        path.call(lambda pi: pg.average_value(mdp, pi, 1.0, "uniform"), uniform(mdp))
    with pytest.raises(pg.InputError, match=r"state 1.*infinite"):
        path.call(lambda pi: pg.discounted_occupancy(mdp, pi, 1.0), uniform(mdp))


@pytest.mark.parametrize("metric", METRICS)
def test_gradients_by_the_model_match_finite_differences(path, metric):
    pi, terminal = torch.randn(4, 2).double().softmax(-1), [False, False, False, True]

    def value(x):
        transitions, rewards, initial = x[:32].view(4, 2, 4).softmax(-1), x[32:64].view(4, 2, 4), x[64:].softmax(-1)
        return metric(pg.TabularMDP.from_arrays(transitions, rewards, initial, terminal), pi.to(x.device))

    x, direction = torch.randn(2, 68, dtype=torch.float64)
    expected = (value(x + 1e-6 * direction) - value(x - 1e-6 * direction)) / 2e-6
    close(path.grad(value, x) @ direction, expected, 1e-7)


@pytest.mark.parametrize("metric", METRICS)
def test_the_gradient_by_pi_is_centred_and_one_sided_at_zeros(path, metric):
    mdp = random_mdp(4, 5, 3, 12, 0.1)
    pi = torch.eye(3, dtype=torch.float64)[[0, 2, 1, 1, 0]]
    by_pi, towards = path.grad(lambda pi: metric(mdp, pi), pi), uniform(mdp) - pi
    close((pi * by_pi).sum(-1), 0)
    close(by_pi, Compiled().grad(lambda pi: metric(mdp, pi), pi))
    if not metric.entropy:  # whose one-sided derivative is infinite
        close((by_pi * towards).sum(), (metric(mdp, pi + 1e-7 * towards) - metric(mdp, pi)) / 1e-7, 1e-6, 1e-5)


def test_a_zero_that_decides_the_classes_is_held(path):
    mdp = pg.make_mdp("pgtorch/Kakade-v0")
    close(path.grad(lambda pi: pg.average_reward(mdp, pi), tensor([[1, 0], [1, 0]])), 0)


def test_entropy_with_an_impossible_action(path):
    mdp = pg.TabularMDP.from_arrays(np.ones((1, 3, 1)), np.zeros((1, 3)))
    value, logits = by_logits(pg.AverageReward(entropy=1), mdp), tensor([[0, 0, -math.inf]])
    close(path.call(value, logits), math.log(2))
    close(path.grad(value, logits), 0)


def test_a_batch_that_mixes_easy_and_hard_policies(path, grid):
    logits = torch.stack([random_logits(grid, 1, sigma) for sigma in (1, 120, 5, 1e4)])
    value = by_logits(pg.average_reward, grid)
    close(path.call(value, logits.view(2, 2, 25, 5)).flatten(), torch.stack([value(one) for one in logits]))
    close(path.grad(lambda x: value(x).sum(), logits), torch.stack([Compiled().grad(value, one) for one in logits]))


def test_a_bad_policy_is_named(path, grid):
    pi = uniform(grid)
    pi[7, 2] = 0.1
    with pytest.raises(pg.InputError, match=r"sums to 0\.9 in state 7"):
        path.call(lambda pi: pg.average_value(grid, pi, 0.9), pi)


@pytest.fixture(params=[Method.FULL_MATRIX, Method.ITERATION])
def forced(request):
    with forcing(request.param):
        yield request.param


@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.999])
@pytest.mark.parametrize(("ending", "entropy", "sigma"), [(0, 0, 1), (0.2, 0.5, 5), (0, 0, 40)])
def test_lapack_and_iteration_meet_their_bound(forced, gamma, ending, entropy, sigma):
    mdp = masked(random_mdp(3, 12, 3, 2, ending), 0)
    logits, metric = (
        random_logits(mdp, 2, sigma).masked_fill(~mdp.allowed, -math.inf),
        pg.AverageValue(gamma, entropy=entropy),
    )
    value, gradient, values, visits = oracle.discounted(random_mdp(3, 12, 3, 2, ending), logits, gamma, entropy)
    bound, pi = 1e-14 / (1 - gamma) * float(values.abs().max()), logits.softmax(-1)
    close(metric(mdp, pi), value, bound)
    close(Compiled().grad(by_logits(metric, mdp), logits), gradient, bound / (1 - gamma))
    close(pg.discounted_occupancy(mdp, pi, gamma), visits, 1e-14 / (1 - gamma) ** 2)
    best = pg.optimum(mdp, metric)
    excess = pg.advantages(mdp, best.policy, metric)
    assert excess[mdp.allowed & ((best.policy > 0) | (entropy == 0))].nan_to_num(0).max() < 1e-9


def test_their_higher_derivatives(forced):
    mdp = random_mdp(1, 4, 2, 3, 0.2)
    for function in (pg.average_value, pg.state_values, pg.discounted_occupancy):
        by_logit = lambda logits: function(mdp, logits.softmax(-1), 0.9)  # noqa: B023, E731
        assert torch.autograd.gradcheck(
            by_logit, logits := random_logits(mdp).requires_grad_(), check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(by_logit, logits)


@pytest.mark.parametrize("mixes", [True, False])
@pytest.mark.kernels
def test_a_dense_model_is_factored_only_if_it_mixes_slowly(mixes):
    n, random = 400, np.random.default_rng(0)
    transitions = random.dirichlet(np.ones(n), (n, 2))
    if not mixes:
        transitions = 1e-6 * transitions + (1 - 1e-6) * np.roll(np.eye(n), 1, 1)[:, None]
    transitions, rewards = torch.from_numpy(transitions), torch.from_numpy(random.random((n, 2)))
    mdp = pg.TabularMDP.from_arrays(transitions, rewards, np.eye(n)[0])

    def by_linalg(logits):
        pi = logits.softmax(-1)
        matrix = torch.eye(n) - 0.99 * torch.einsum("sa,sat->st", pi, transitions)
        return torch.linalg.solve(matrix, (pi * rewards).sum(-1))[0]

    with mock.patch("scipy.linalg.lu_factor", wraps=scipy.linalg.lu_factor) as factor:
        found = Compiled().grad(by_logits(pg.AverageValue(0.99), mdp), random_logits(mdp))
    assert factor.called != mixes
    close(found, Compiled().grad(by_linalg, random_logits(mdp)))


@pytest.mark.slow
def test_iteration_certifies_a_long_cycle():
    n = 3000
    ring = Moves(np.arange(n + 1), np.roll(np.arange(n), -1).astype(np.uint32), np.full(n, 0.999))
    close(solve_certified(ring, np.eye(1, n, n - 1)[0]), 0.999 ** np.arange(n)[::-1].copy() / (1 - 0.999**n), 1e-11)


@pytest.mark.parametrize(
    ("world", "options", "gamma", "method"),
    [
        ("Garnet", {"n_states": 3000}, 0.99, Method.ITERATION),
        ("Garnet", {"n_states": 3000}, 0.9995, Method.ELIMINATION),
        ("Garnet", {"n_states": 150, "branching": 100}, 0.9, Method.FULL_MATRIX),
        ("GridWorld", {"layout": ["." * 200] * 200, "slip": 0.1}, 0.9, Method.ELIMINATION),
        ("GridWorld", {"layout": "maze", "size": 201}, 0.9, Method.ELIMINATION),
    ],
)
def test_the_method_suits_the_shape(world, options, gamma, method):
    assert route_for(pg.make_mdp(f"pgtorch/{world}-v0", options), gamma).method is method


def test_under_a_transform_a_discount_takes_lapack(grid):
    chosen = []
    torch.vmap(lambda pi: chosen.extend(route_for(grid, gamma, pi).system.__name__ for gamma in (0.999, 0.9991)) or pi)(
        torch.ones(1)
    )
    assert chosen == ["LapackSystem", "DenseSystem"]


@pytest.mark.parametrize("function", [pg.state_values, pg.action_values, pg.discounted_occupancy])
@pytest.mark.parametrize("method", [Method.FULL_MATRIX, Method.ITERATION])
def test_each_quantity_and_its_gradient_is_the_same_by_two_solves(function, method):
    mdp, logits = random_mdp(0, 6, 3, 3, 0.2), torch.randn(6, 3).double()

    def found():
        return function(mdp, logits.softmax(-1), 0.9), gradient(lambda pi: function(mdp, pi, 0.9).sin(), logits)

    expected = found()
    with forcing(method):
        for own, other in zip(found(), expected, strict=True):
            close(own, other, 1e-11)


def test_a_route_gives_its_reason(lake, grid):
    assert route_for(lake, 1.0).by_kernel == IS_FAST and "never terminate" in str(route_for(grid, 1.0))
    assert not route_for(lake, 0.9, uniform(lake), torch.ones(1, 16, requires_grad=True)).by_kernel
