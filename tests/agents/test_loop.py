import math
from collections import deque

import gymnasium
import numpy as np
import pytest
import torch

import pgtorch as pg
from pgtorch.agents.estimators.env_streams import choose

from support import close, gradient, random_logits, uniform


def trained(mdp, metric, updates, policy=None, **parts):
    policy = policy or pg.SoftmaxPolicy(mdp.n_states, mdp.n_actions)
    deque(pg.ascend(mdp, policy, metric, updates=updates, **parts), 0)
    return policy


def gap(mdp, metric, policy):
    return pg.optimum(mdp, metric).value - metric(mdp, policy()).detach()


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9), pg.AverageReward(), pg.AverageValue(0.9, "stationary")])
def test_exact_ascent_reaches_the_optimum(grid, metric):
    close(gap(grid, metric, trained(grid, metric, 1000)), 0, 1e-6)


@pytest.mark.parametrize("maximize", [True, False])
def test_it_maximises_with_any_optimiser(grid, maximize):
    policy, metric = pg.SoftmaxPolicy(25, 5), pg.AverageValue(0.9)
    expected = gradient(lambda pi: metric(grid, pi), policy.logits.detach())
    (record,) = pg.ascend(
        grid, policy, metric, updates=1, update=torch.optim.SGD([policy.logits], 0.5, maximize=maximize)
    )
    close(policy.logits, 0.5 * expected)
    close(record.gradient, expected)
    close(record.objective, -3.52)
    close(record.occupancy[:, None] * record.pi * record.advantages, expected)


def test_a_policy_an_estimator_and_an_update_of_ones_own(grid):
    class Shared(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.row = torch.nn.Parameter(torch.zeros(5))

        def forward(self):
            return self.row.softmax(0).expand(25, 5)

    def doubled(mdp, pi, metric, *, generator):
        return 2 * metric(mdp, pi)

    def by_sign(policy, record):
        policy.row += 0.1 * record.gradient.sign()

    records = list(pg.ascend(grid, Shared(), pg.AverageReward(), updates=10, estimator=doubled, update=by_sign))
    close(records[0].objective, -0.704, 1e-6)
    assert records[-1].objective > records[0].objective and [r.update for r in records] == list(range(10))


@pytest.mark.slow
@pytest.mark.parametrize("world", ["grid", "lake"])
@pytest.mark.parametrize("kind", ["value", "reward"])
def test_reinforce_learns_for_each_of_ten_seeds(world, kind, request):
    mdp = request.getfixturevalue(world)
    metric = pg.AverageReward() if kind == "reward" else pg.AverageValue(0.9 if world == "grid" else 0.99)
    policy = pg.SoftmaxPolicy.from_logits(np.zeros((10, mdp.n_states, mdp.n_actions)))
    first = gap(mdp, metric, policy)
    assert (gap(mdp, metric, trained(mdp, metric, 1000, policy, estimator=pg.Reinforce())) <= 0.05 * first).all()


def test_the_baseline_is_learned_from_earlier_batches_and_cuts_the_noise(grid):
    metric, logits, errors = pg.AverageValue(0.9), uniform(grid).log(), {}
    for baseline in (False, True):
        estimator, generator = pg.Reinforce(256, baseline=baseline), torch.Generator().manual_seed(0)
        samples = [gradient(lambda pi: estimator(grid, pi, metric, generator=generator), logits) for _ in range(8)]  # noqa: B023
        errors[baseline] = [(sample - gradient(lambda pi: metric(grid, pi), logits)).norm() for sample in samples]
    assert errors[True][0] == errors[False][0] and sum(errors[True][1:]) < 0.5 * sum(errors[False][1:])


def test_divergence_is_an_error(grid):
    with pytest.raises(pg.RunError, match="diverged"):
        trained(grid, pg.AverageReward(), 2, update=lambda policy, _: policy.logits.fill_(math.nan))


@pytest.mark.parametrize("world", ["pgtorch/GridWorld-v0", "FrozenLake-v1", "CliffWalking-v1", "Taxi-v4"])
@pytest.mark.parametrize("metric", [pg.AverageValue(0.99), pg.AverageReward()])
@pytest.mark.slow
def test_the_growing_natural_gradient_reaches_the_optimum(world, metric):
    mdp = pg.make_mdp(world)
    close(gap(mdp, metric, trained(mdp, metric, 500, update=pg.NaturalGradient(0.01, 1.1))), 0, 1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rate", [0.01, 1, 100])
def test_a_constant_natural_step_obeys_the_published_bound(seed, rate):
    """Agarwal, Jiang, Kakade and Sun, Reinforcement Learning: Theory and Algorithms, theorem 12.7."""
    mdp, metric = pg.make_mdp("pgtorch/Garnet-v0", {"seed": seed}), pg.AverageValue(0.5)
    best, policy = pg.optimum(mdp, metric).value, pg.SoftmaxPolicy(20, 4)
    for record in pg.ascend(mdp, policy, metric, updates=100, update=pg.NaturalGradient(rate)):
        steps = record.update + 1
        assert best - metric(mdp, policy()) <= math.log(4) / (rate * steps) + 1 / (0.25 * steps)


def test_the_natural_step_is_the_closed_form_for_tables_and_for_one_hot_features(grid):
    logits, metric = random_logits(grid), pg.AverageValue(0.9)
    pi = logits.softmax(-1)
    step = 0.02 * (pg.action_values(grid, pi, 0.9) - pg.state_values(grid, pi, 0.9)[:, None]) / 0.1
    close(
        trained(grid, metric, 1, pg.SoftmaxPolicy.from_logits(logits), update=pg.NaturalGradient(0.02)).logits,
        logits + step,
    )
    linear = pg.LinearSoftmaxPolicy(torch.eye(125).view(25, 5, 125))
    linear.weights.data += logits.flatten()
    update = pg.NaturalGradient(0.02, damping=0, iterations=500)
    close(trained(grid, metric, 1, linear, update=update)(), (logits + step).softmax(-1), 1e-7)


@pytest.mark.parametrize("metric", [pg.AverageValue(0.9, entropy=0.1), pg.AverageReward(entropy=0.1)])
def test_regularised_training_reaches_the_soft_optimum(grid, metric):
    close(gap(grid, metric, trained(grid, metric, 200, update=pg.NaturalGradient(0.01, 1.1))), 0, 1e-8)


class TestThroughEnvStep:
    @pytest.mark.parametrize(
        ("metric", "horizon"), [(pg.AverageValue(0.99, entropy=0.01), None), (pg.AverageReward(), 20)]
    )
    @pytest.mark.slow
    def test_it_agrees_with_the_exact_mean_as_the_compiled_sampler_does(self, lake, metric, horizon):
        logits = 2 * pg.optimum(lake, pg.AverageValue(0.99)).policy + random_logits(lake) / 2
        expected = pg.reinforce_moments(lake, logits.softmax(-1), metric, horizon=horizon).mean
        real = pg.EnvReinforce(lambda: gymnasium.make("FrozenLake-v1", max_episode_steps=3), 100, horizon)
        # A rarely visited state's own 60 samples would misjudge its standard error, so that comes from many more.
        many = gradient(lambda pi: pg.Reinforce(100, horizon)(lake, pi, metric), logits.expand(3000, -1, -1))
        assert ((many.mean(0) - expected).abs() <= 5 * many.std(0) / math.sqrt(3000) + 1e-9).all()
        for estimator in (real, pg.Reinforce(100, horizon)):
            samples = gradient(lambda pi: estimator(lake, pi, metric), logits.expand(60, -1, -1))  # noqa: B023
            assert ((samples.mean(0) - expected).abs() <= 5 * many.std(0) / math.sqrt(60) + 1e-9).all()
            along = (samples * expected).sum((1, 2)) / expected.square().sum()
            assert abs(along.mean() - 1) < 4 * along.std() / math.sqrt(60) < 0.7

    def test_a_reset_is_not_a_step(self):
        estimator = pg.EnvReinforce(lambda: gymnasium.make("FrozenLake-v1", desc=["SG"], is_slippery=False), 3, 10)
        close(estimator(None, torch.eye(4)[[2, 2]], pg.AverageReward()), 1)
        assert estimator.tally.steps == 30

    def test_wrappers_apply_and_other_truncations_cut(self):
        class Impatient(gymnasium.Wrapper):
            def step(self, action):
                observation, reward, terminated, _, info = super().step(action)
                return observation, 2 * reward, terminated, observation == 12, info

        estimator = pg.EnvReinforce(lambda: Impatient(gymnasium.make("CliffWalking-v1")), 5)
        close(estimator(None, torch.eye(4)[[0] * 48], pg.AverageValue(0.5)), -3)
        assert (estimator.tally.steps, estimator.tally.cut) == (10, 1)

    def test_neighbouring_seeds_give_unrelated_streams(self):
        seeds = []

        class Watched(gymnasium.Wrapper):
            def reset(self, *, seed=None, options=None):
                seeds.extend([] if seed is None else [seed])
                return super().reset(seed=seed)

        estimator = pg.EnvReinforce(lambda: Watched(gymnasium.make("FrozenLake-v1")), 8)
        seeds.clear()  # the check of the environment's interface resets it too
        for seed in range(16):
            estimator(
                None, torch.full((16, 4), 0.25), pg.AverageValue(0.9), generator=torch.Generator().manual_seed(seed)
            )
        assert len(seeds) == 16 and np.diff(sorted(seeds)).min() > 1000

    def test_small_integers_and_ragged_infos_train_the_right_state(self):
        class Narrow(gymnasium.Env):
            observation_space, action_space = gymnasium.spaces.Discrete(100), gymnasium.spaces.Discrete(4)

            def reset(self, *, seed=None, options=None):
                return np.uint8(70), {}

            def step(self, action):
                return np.uint8(70), action, True, False, {"path": np.zeros(action)}

        Narrow.observation_space.dtype = np.dtype(np.uint8)
        found = gradient(lambda pi: pg.EnvReinforce(Narrow)(None, pi, pg.AverageValue(0.9)), torch.zeros(100, 4))
        assert found.any(-1).nonzero().tolist() == [[70]]

    def test_extreme_draws_choose_no_impossible_action(self):
        assert [choose(np.cumsum([0, 0.5, 0.5, 0]), u) for u in (0, np.nextafter(1, 0))] == [1, 2]

    def test_it_cannot_choose_the_first_state(self, lake):
        with pytest.raises(pg.InputError, match="initial or stationary"):
            pg.EnvReinforce(lambda: gymnasium.make("FrozenLake-v1"))(
                None, uniform(lake), pg.AverageValue(0.9, "uniform")
            )


def test_the_natural_step_follows_a_subclasss_own_forward(grid):
    class Tempered(pg.SoftmaxPolicy):
        def forward(self):
            return (self.logits / 5).softmax(-1)

    # The natural gradient moves π alike however it is parametrised.
    parts = {"update": pg.NaturalGradient(0.01, damping=0, iterations=200)}
    policies = [trained(grid, pg.AverageValue(0.9), 1, policy, **parts) for policy in (None, Tempered(25, 5))]
    close(*(policy() for policy in policies), 1e-8)


def test_parts_that_would_train_nothing_are_named(grid):
    metric, stale = pg.AverageValue(0.9), torch.optim.Adam(pg.SoftmaxPolicy(25, 5).parameters())
    for parts, message in [
        ({"update": stale}, "none of this policy's parameters"),
        ({"update": torch.optim.Adam}, "update is the class Adam"),
        ({"estimator": pg.Reinforce}, "estimator is the class Reinforce"),
    ]:
        with pytest.raises(pg.InputError, match=message):
            trained(grid, metric, 1, **parts)
    with pytest.raises(pg.InputError, match="in place"):
        trained(grid, metric, 1, update=lambda policy, record: policy.logits + record.gradient)
    for call in (lambda: pg.optimum("FrozenLake-v1", metric), lambda: metric("FrozenLake-v1", uniform(grid))):
        with pytest.raises(pg.InputError, match="make_mdp"):
            call()


def test_an_optimiser_may_hold_more_than_the_policy(grid):
    policy, b = pg.SoftmaxPolicy(25, 5), torch.zeros((), dtype=torch.float64, requires_grad=True)

    def estimator(mdp, pi, metric, *, generator):
        return metric(mdp, pi) - (b - 3) ** 2

    trained(
        grid, pg.AverageValue(0.9), 50, policy, estimator=estimator, update=torch.optim.SGD([policy.logits, b], 0.25)
    )
    close(b, 3)


def test_a_record_keeps_the_policy_and_the_model_that_it_saw():
    class Direct(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pi = torch.nn.Parameter(torch.full((1, 2), 0.5).double())

        def forward(self):
            return self.pi

    def meddle(policy, record):
        policy.pi.copy_(torch.tensor([[1, 0]]))
        rewards.mul_(10)

    rewards = torch.tensor([[2.0, 0]], requires_grad=True)
    mdp = pg.TabularMDP.from_arrays(np.ones((1, 2, 1)), rewards)
    (record,) = pg.ascend(mdp, Direct(), pg.AverageValue(0.5), updates=1, update=meddle)
    close(record.pi, 0.5)
    close(record.advantages, [[1, -1]])


@pytest.mark.parametrize(("dtype", "reward"), [(torch.float32, 1e-23), (torch.float64, 1e160)])
def test_adams_first_step_is_its_rate_at_any_scale(dtype, reward):
    mdp, policy = pg.TabularMDP.from_arrays([[[1], [1]]], [[reward, 0]]), pg.SoftmaxPolicy(1, 2).to(dtype)
    close(trained(mdp, pg.AverageValue(0), 1, policy).logits, [[0.1, -0.1]], 1e-6)


def test_our_adam_is_pytorchs(grid):
    metric, theirs = pg.AverageValue(0.9, entropy=0.1), pg.SoftmaxPolicy(25, 5)
    trained(grid, metric, 20, theirs, update=torch.optim.Adam(theirs.parameters(), 0.1))
    close(trained(grid, metric, 20).logits, theirs.logits, 1e-9)


def test_a_subclass_of_an_estimator_hands_on_no_advantages_but_its_own(grid):
    class Contrary(pg.Reinforce):
        def __call__(self, *arguments, **options):
            return -super().__call__(*arguments, **options)

    with pytest.raises(pg.InputError, match="would be ignored"):
        trained(grid, pg.AverageValue(0.9), 1, estimator=Contrary(), update=pg.NaturalGradient())


@pytest.mark.parametrize("compile", [False, True])
def test_a_gradient_that_is_not_finite_before_any_step_is_blamed_on_its_source(compile, grid):
    def objective(mdp, pi, *_, **__):
        return (pi - pi.detach()).sqrt().sum()

    with pytest.raises(pg.RunError, match=r"before any step. The cause is in the objective\.$"):
        next(pg.ascend(grid, pg.SoftmaxPolicy(25, 5), objective, updates=1, compile=compile))
    with pytest.raises(pg.RunError, match="The cause is in the estimator"):
        next(pg.ascend(grid, pg.SoftmaxPolicy(25, 5), objective, updates=1, estimator=objective, compile=compile))


@pytest.mark.parametrize("compile", [False, None])
@pytest.mark.parametrize("is_pytorchs", [False, True])
def test_a_layer_moves_only_while_it_is_not_frozen(compile, is_pytorchs, grid):
    policy = pg.MLPPolicy(torch.eye(25, dtype=torch.float64), 5, 2, torch.Generator().manual_seed(0))
    layer = next(policy.parameters()).requires_grad_(False)
    parts = {"estimator": pg.Reinforce(2, 9), "generator": torch.Generator().manual_seed(0), "compile": compile}
    update = torch.optim.SGD(policy.parameters(), 0.1) if is_pytorchs else None
    before = layer.clone()
    for record in pg.ascend(grid, policy, pg.AverageValue(0.9), updates=6, update=update, **parts):
        assert layer.equal(before) != layer.requires_grad
        before = layer.requires_grad_(record.update in (1, 2)).detach().clone()
