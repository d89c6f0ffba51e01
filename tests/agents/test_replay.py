"""Replayed runs against eager ones, and all that a replay must not freeze."""

import copy
import dataclasses
import math
import signal
import subprocess
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch._runtime.recording import is_recording

import oracle
from support import close, corridor, masked, python, random_logits, random_mdp, run

VALUE = pg.AverageValue(0.9)


def heavy_ball(logits, step):
    step.memory[0] = 0.5 * step.memory[0] + step.gradient + 0.1 * step.occupancy.reshape(-1, 1) * step.advantages
    logits += step.memory[0] * step.pi / (1 + step.update)


def decaying(policy, record):
    for parameter in policy.parameters():
        parameter += parameter.grad / (1 + record.update) ** 0.5


class Velocity:
    """Replaces its tensor at each update, and starts with a plain number."""

    velocity = 0.0

    def __call__(self, policy, record):
        self.velocity = 0.5 * self.velocity + next(policy.parameters()).grad
        next(policy.parameters()).add_(self.velocity, alpha=0.1)


def own_estimator(mdp, pi, metric, *, generator):
    steps = pg.sample(mdp, pi, episodes=3, horizon=5, generator=generator)
    returns = steps.rewards.flip(-1).cumsum(-1).flip(-1)
    logs = pi[steps.states, steps.actions].where(steps.mask, 1).log()
    return pg.Estimate((logs * returns).sum(-1).mean(), steps.mask.sum())


def features(mdp, *shape):
    return np.random.default_rng(0).normal(size=(mdp.n_states, *shape))


POLICIES = {
    "table": lambda mdp: pg.SoftmaxPolicy.from_logits(random_logits(mdp), mdp.allowed),
    "batch": lambda mdp: pg.SoftmaxPolicy.from_logits(random_logits(mdp, batch=(5,)), mdp.allowed),
    "linear": lambda mdp: pg.LinearSoftmaxPolicy(features(mdp, mdp.n_actions, 4), mdp.allowed),
    "mlp": lambda mdp: pg.MLPPolicy(features(mdp, 4), mdp.n_actions, 3, torch.Generator(), mdp.allowed),
}
METRICS = [
    VALUE,
    pg.AverageValue(0.9995, "uniform", 0.2),
    pg.AverageValue(0.7, 1, 0.3),
    pg.AverageValue(1),
    pg.AverageReward(),
    pg.AverageValue(0.8, "stationary", 0.2),
    pg.FiniteHorizon(6, 0.9, entropy=0.1, final_values=[1, 2, 3, 4, 5, 6]),
]
ESTIMATORS = {
    "exact": lambda: pg.exact,
    "reinforce": lambda: pg.Reinforce(5, 12),
    "own": lambda: own_estimator,
    "table": lambda: pg.ActorCritic(2, 6, rollout=4),
    "action": lambda: pg.ActorCritic(2, 6, rollout=4, critic="action", behavior="uniform"),
    "linear": lambda: pg.ActorCritic(2, 6, rollout=4, critic="linear"),
    "mlp": lambda: pg.ActorCritic(1, 6, rollout=1, critic="mlp"),
}
UPDATES = {
    "default": lambda policy: None,
    "sgd": lambda policy: torch.optim.SGD(policy.parameters(), 0.3, maximize=True),
    "momentum": lambda policy: torch.optim.SGD(policy.parameters(), 0.1, momentum=0.5),
    "adam": lambda policy: torch.optim.AdamW(policy.parameters(), 0.1, (0.8, 0.9), 1e-3),
    "rmsprop": lambda policy: torch.optim.RMSprop(policy.parameters(), 0.01, eps=1e-3),
    "natural": lambda policy: pg.NaturalGradient(0.02, 1.2, 0.3, 2, damping=0.1, iterations=2),
    "ppo": lambda policy: pg.PPO(epochs=2),
    "decaying": lambda policy: decaying,
    "velocity": lambda policy: Velocity(),
}


def train(mdp, policy, metric, estimator="exact", update="sgd", compile=True, every=1, count=7):
    policy = copy.deepcopy(policy)
    update = UPDATES[update](policy) if isinstance(update, str) else copy.deepcopy(update)
    parts = {"estimator": ESTIMATORS[estimator](), "update": update, "generator": torch.Generator().manual_seed(1)}
    records = list(pg.ascend(mdp, policy, metric, updates=count, every=every, compile=compile, **parts))
    return policy, records, parts["estimator"]


def hold_together(*case):
    (policy, records, _), (expected, eager, _) = train(*case), train(*case, compile=False)
    assert all(record.compiled for record in records) and not any(record.compiled for record in eager)
    close(policy(), expected(), 1e-7)
    for own, other in zip(policy.parameters(), expected.parameters(), strict=True):
        close(own.grad, other.grad, 1e-6)
    for k in (2, -1):
        for name in ("pi", "objective", "gradient", "advantages", "occupancy", "env_steps"):
            close(getattr(records[k], name), getattr(eager[k], name), 1e-6, 1e-6)
    seldom, few, _ = train(*case, every=5)
    assert torch.equal(seldom(), policy()) and [record.update for record in few] == [0, 5, 6]
    assert torch.equal(few[1].gradient, records[5].gradient)


@settings(max_examples=30)
@given(st.integers(0, 10**6), *(st.sampled_from(list(parts)) for parts in (POLICIES, METRICS, ESTIMATORS, UPDATES)))
@example(0, "table", METRICS[2], "reinforce", "sgd")
def test_any_parts_replay_as_they_run_eagerly_and_every_changes_no_bit(seed, policy, metric, estimator, update):
    mdp = random_mdp(seed, 6, 3, 5, 0.3)
    mdp = masked(mdp, seed) if seed % 2 else mdp
    if estimator == "own":  # it has no batch, and gives no advantages
        policy, update = policy.replace("batch", "table"), "sgd" if update in ("natural", "ppo") else update
    if estimator == "mlp" or (policy == "mlp" and update in ("default", "ppo")):  # Adam magnifies a gradient's rounding
        update = "momentum"
    hold_together(mdp, POLICIES[policy](mdp), metric, estimator, update)


@pytest.mark.parametrize(
    "part",
    [
        "agents.estimators.reinforce.running_means",
        "estimators.trace.entropy_bonus",
        "objectives.replayed.entropy_slope",
    ],
)
def test_that_check_fails_if_a_replay_leaves_a_term_out(part, monkeypatch):
    module, _, name = f"pgtorch.{part}".rpartition(".")
    whole = getattr(__import__(module, fromlist=[name]), name)
    monkeypatch.setattr(f"pgtorch.{part}", lambda *arguments: whole(*arguments) * (not is_recording()))
    mdp = random_mdp(0, 6, 3, 5, 0.3)
    with pytest.raises(AssertionError, match="not close"):
        hold_together(mdp, POLICIES["table"](mdp), METRICS[2], "exact" if "slope" in part else "reinforce")


@pytest.mark.slow
def test_a_compiled_update_and_a_timed_policy_replay():
    mdp = random_mdp(0, 6, 3, 5, 0.3)
    hold_together(mdp, POLICIES["batch"](mdp), METRICS[2], "exact", pg.CompiledUpdate(heavy_ball, memory=1))
    for estimator in ("exact", "reinforce"):
        hold_together(mdp, POLICIES["batch"](mdp), pg.FiniteHorizon(5, entropy=0.1, timed=True), estimator, "natural")


def test_built_in_parts_replay_by_default_and_others_only_when_asked(grid):
    def is_replayed(policy, metric=VALUE, update="sgd"):
        return train(grid, policy, metric, update=update, compile=None, count=1)[1][0].compiled

    hooked = pg.SoftmaxPolicy(25, 5)
    hooked.register_forward_hook(lambda *_: None)
    assert is_replayed(POLICIES["mlp"](grid), update="rmsprop")
    assert not is_replayed(hooked) and not is_replayed(POLICIES["table"](grid), update="decaying")
    assert not is_replayed(POLICIES["table"](grid), lambda mdp, pi: VALUE(mdp, pi))
    assert not is_replayed(pg.SoftmaxPolicy.from_logits(np.zeros((5000, 25, 5))))


class Counting:
    count = 0

    def __call__(self, policy, record):
        self.count += 1
        policy.logits += record.gradient / self.count


def reading(policy, record):
    policy.logits += record.gradient / record.gradient.norm().item()


def branching(policy, record):
    if record.update > 3:
        policy.logits += record.gradient


def sorting(policy, record):
    policy.logits += record.gradient.sort().values


def drawing(policy, record):
    policy.logits += torch.randn(25, 5)


def from_an_address(policy, record):
    policy.logits += id(record) * 1e-15 * record.gradient


def through_numpy(policy, record):
    policy.logits += torch.from_numpy(np.sign(record.gradient.numpy()))


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (Counting(), "update.count changes"),
        (reading, "reads the value"),
        (branching, "reads the value"),
        (through_numpy, "reads the value"),
        (sorting, "uses the operation `sort`"),
        (drawing, "draws random numbers"),
        (from_an_address, "does something else, or takes another number"),
    ],
)
def test_what_would_be_frozen_is_refused_with_its_line(update, cause, grid):
    line = f"test_replay.py, line {update.__code__.co_firstlineno + 1} " if hasattr(update, "__code__") else ""
    with pytest.raises(pg.InputError, match=line + cause):
        train(grid, pg.SoftmaxPolicy(25, 5), VALUE, update=update)


@pytest.mark.parametrize("sigma", [10, 40, 150])
@pytest.mark.slow
def test_saturated_policies_stay_exact(grid, sigma):
    logits = random_logits(grid, 1, sigma)
    for metric, truth in [(pg.AverageReward(), oracle.long_run(grid, logits, 30 + 10 * sigma)),
                          (VALUE, oracle.discounted(grid, logits, 0.9))]:  # fmt: skip
        (record,) = train(grid, pg.SoftmaxPolicy.from_logits(logits), metric, count=1)[1]
        close(record.objective, truth[0])
        close(record.gradient, truth[1])


@pytest.mark.parametrize("update", ["adam", "natural"])
def test_a_policy_that_the_kernel_declines_goes_back_to_pytorch(update):
    mdp, pi = corridor(80, 1 - 2.0**-30)
    case = (
        mdp,
        pg.SoftmaxPolicy.from_logits(torch.stack([pi.log(), random_logits(mdp)])),
        pg.AverageReward(),
        "exact",
        update,
    )
    close(train(*case, count=1)[0].logits, train(*case, compile=False, count=1)[0].logits, 1e-9)


@settings(max_examples=5)
@given(st.integers(0, 10**6), st.sampled_from([1, 30, 400]))
def test_members_of_a_batch_are_to_the_bit_what_they_are_alone(seed, sigma):
    mdp = masked(random_mdp(seed, 1 + seed % 11, 1 + seed % 5, 4, 0.1), seed)
    logits = random_logits(mdp, seed, sigma, batch=(6,))
    together, *alone = (
        train(mdp, pg.SoftmaxPolicy.from_logits(own, mdp.allowed), VALUE, every=100, count=130)[0].logits
        for own in (logits, *logits)
    )
    assert torch.equal(together, torch.stack(alone))


def test_divergence_is_caught_at_its_update(grid):
    policy = pg.SoftmaxPolicy(25, 5)
    records = pg.ascend(grid, policy, VALUE, updates=999, every=99, update=torch.optim.SGD([policy.logits], 1))
    next(records), next(records)
    policy.logits.data[0, 0] = math.nan
    with pytest.raises(pg.RunError, match="policy at update 100 "):
        next(records)


def change_the_optimiser(policy, metric, estimator, update):
    update.lr *= 3


def change_the_critic(policy, metric, estimator, update):
    estimator.critic_lr = 0.9


def change_the_mask(policy, metric, estimator, update):
    policy.allowed[0, 2] = False


def change_the_weights(policy, metric, estimator, update):
    metric.weights.reverse()


def move_the_logits(policy, metric, estimator, update):
    policy.logits.data = policy.logits.data.T.contiguous().T * 2


def add_a_hook(policy, metric, estimator, update):
    policy.logits.register_hook(lambda gradient: gradient.clamp(max=0.001))


@pytest.mark.parametrize(
    "change",
    [change_the_optimiser, change_the_critic, change_the_mask, change_the_weights, move_the_logits, add_a_hook],
)
def test_a_change_between_yields_is_honoured(change, grid):
    def final(compile, change):
        policy = pg.SoftmaxPolicy.from_logits(random_logits(grid), np.arange(125).reshape(25, 5) > 0)
        parts = pg.AverageValue(0.9, [0.5, 0.5] + [0.0] * 23), pg.ActorCritic(4, 5), pg.PPO(epochs=1)
        generator = torch.Generator().manual_seed(0)
        for record in pg.ascend(
            grid, policy, parts[0], updates=8, estimator=parts[1], update=parts[2], generator=generator, compile=compile
        ):
            if record.update == 3:
                change(policy, *parts)
        return policy()

    close(final(None, change), final(False, change), 1e-8)
    assert not torch.allclose(final(False, change), final(False, lambda *_: None))


@pytest.mark.parametrize("compile", [None, True])
def test_a_scheduler_is_honoured(compile, grid):
    def final(compile):
        policy = pg.SoftmaxPolicy(25, 5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(policy.parameters(), 1.0), 0.5)
        for _ in pg.ascend(grid, policy, VALUE, updates=5, update=scheduler.optimizer, compile=compile):
            scheduler.step()
        return policy.logits

    close(final(compile), final(False))


def test_both_loops_leave_the_same_behind(grid):
    replayed, eager = (
        train(grid, pg.SoftmaxPolicy(25, 5), VALUE, "reinforce", "adam", own, 5) for own in (None, False)
    )
    for policy, records, estimator in (replayed, eager):
        close(policy.logits.grad, records[-1].gradient)
        close(estimator.tally.returns, eager[2].tally.returns, 1e-9)
        assert dataclasses.replace(records[-1], update=0).update == 0


def test_a_graph_from_before_a_replay_is_out_of_date(grid):
    policy = pg.SoftmaxPolicy(25, 5)
    records = pg.ascend(grid, policy, VALUE, updates=99, every=9)
    next(records), next(records)
    stale = policy.logits.square().sum()
    next(records)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()


def test_ctrl_c_ends_a_replay(grid):
    policy = pg.SoftmaxPolicy(25, 5)
    records = pg.ascend(grid, policy, VALUE, updates=10**12, every=10**12, update=pg.NaturalGradient(1e-9))
    next(records)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        deque(records, 0)
    assert policy.logits.isfinite().all()


def test_the_command_says_which_loop_runs(capsys):
    Path("steps.py").write_text(
        "def decaying(policy, record):\n    policy.logits += record.gradient / (1 + record.update)\n"
        "def reading(policy, record):\n    policy.logits += record.gradient.sum().item()\n"
    )
    for words, status, said in [
        ("", 0, "Loop: replayed"),
        ("--no-compile", 0, "Loop: eager PyTorch, because --no-compile"),
        ("--optimizer steps:decaying", 0, "because update is your own code"),
        ("--optimizer steps:decaying --compile", 0, "Loop: replayed"),
        ("--optimizer steps:reading --compile", 2, "steps.py, line 4 reads"),
    ]:
        assert run("train", "--updates", 4, "--record", "minimal", *words.split()) == status
        assert said in "".join(capsys.readouterr())


COMPILING = """
import torch, pgtorch as pg

mdp, policy, metric = pg.make_mdp("FrozenLake-v1"), pg.SoftmaxPolicy(16, 4), pg.AverageValue(0.9)

def step(function):
    policy.zero_grad()
    torch.manual_seed(0)
    function().backward()
    return policy.logits.grad

for function in (
    lambda: metric(mdp, policy()),
    lambda: pg.reinforce(mdp, policy(), metric, episodes=500),
    lambda: pg.average_value(mdp, policy(), 1.0) + pg.state_values(mdp, policy(), 0.9).sum(),
    lambda: pg.FiniteHorizon(9)(mdp, policy()) + pg.Reinforce(500)(mdp, policy(), metric),
):
    inside, whole = step(torch.compile(function, backend="aot_eager")), torch.compile(step, backend="eager")(function)
    assert inside.any() and torch.allclose(inside, step(function)) and torch.allclose(whole, inside)
for compile in (None, True):
    own, plain = torch.compile(pg.SoftmaxPolicy(16, 4), backend="aot_eager"), pg.SoftmaxPolicy(16, 4)
    for policy in (own, plain):
        list(pg.ascend(mdp, policy, metric, updates=9, update=torch.optim.SGD(policy.parameters(), 9), compile=compile))
    assert torch.allclose(own(), plain())
"""


@pytest.mark.slow
def test_torch_compile_gives_the_eager_result_in_a_fresh_process():
    Path("compiling.py").write_text(COMPILING)
    subprocess.run(python("compiling.py"), check=True)


def test_a_count_is_not_frozen_whatever_its_module_is_named(grid):
    counting = type("Counting", (Counting,), {"__module__": "numba_rules"})
    with pytest.raises(pg.InputError, match=r"update\.count changes"):
        train(grid, pg.SoftmaxPolicy(25, 5), VALUE, update=counting())
