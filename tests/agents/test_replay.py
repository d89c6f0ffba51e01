"""The loop in a kernel, against the general one, which a subclass of the policy takes."""

import copy
import math
import signal
import threading
from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.agents.compiled import abreast
from pgtorch.softmax import softmax

import oracle
from support import close, corridor, masked, random_logits, random_mdp, run


class General(pg.SoftmaxPolicy):
    pass


def heavy_ball(logits, step):
    step.memory[0] = 0.5 * step.memory[0] + step.gradient + 0.1 * step.occupancy.reshape(-1, 1) * step.advantages
    logits += step.memory[0] * step.pi / (1 + step.update)


@pytest.fixture(scope="module")
def updates():
    rule = pg.CompiledUpdate(heavy_ball, memory=1)
    return {
        "sgd": lambda policy: torch.optim.SGD(policy.parameters(), 0.3, maximize=True),
        "adam": lambda policy: torch.optim.Adam(policy.parameters(), 0.1, (0.8, 0.9), 1e-3),
        "natural": lambda policy: pg.NaturalGradient(0.02, growth=1.2, max_change=0.3, max_range=2),
        "rule": lambda policy: copy.deepcopy(rule),
        "python": lambda policy: lambda policy, record: policy.logits.add_(record.gradient),
        "momentum": lambda policy: torch.optim.SGD(policy.parameters(), 0.1, momentum=0.5),
    }


METRICS = [
    pg.AverageValue(0.9),
    pg.AverageValue(0.9995, "uniform", 0.2),
    pg.AverageValue(0.7, 1, 0.3),
    pg.AverageValue(1),
    pg.AverageReward(),
    pg.AverageValue(0.8, "stationary", 0.2),
]


def train(kind, mdp, logits, metric, make_update, sampled=False, every=1, count=9):
    policy = kind.from_logits(logits, mdp.allowed)
    parts = {"update": make_update(policy), "estimator": pg.Reinforce(int(sampled), 12) if sampled else pg.exact}
    generator = torch.Generator().manual_seed(1)
    return (
        policy.logits,
        list(pg.ascend(mdp, policy, metric, updates=count, every=every, generator=generator, **parts)),
        parts,
    )


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.sampled_from(METRICS),
    st.integers(0, 5),
    st.sampled_from([0, 0, 1, 5]),  # episodes, for each kind of table
    st.booleans(),
    st.sampled_from([(), (2,)]),
)
def test_both_loops_agree_and_every_changes_no_bit(updates, seed, metric, rule, sampled, mask, batch):
    mdp = random_mdp(seed, 6, 3, 4, 0.3)
    mdp = masked(mdp, seed) if mask else mdp
    case = mdp, random_logits(mdp, seed, batch=batch), metric, list(updates.values())[rule], sampled
    (logits, records, _), (expected, general, _) = train(pg.SoftmaxPolicy, *case), train(General, *case)
    close(logits, expected, 1e-10)
    for name in ("pi", "objective", "gradient", "advantages", "occupancy", "env_steps"):
        close(getattr(records[-1], name), getattr(general[-1], name), 1e-9)
    seldom, few, _ = train(pg.SoftmaxPolicy, *case, every=5)
    assert torch.equal(seldom, logits) and [record.update for record in few] == [0, 5, 8]
    assert torch.equal(few[1].gradient, records[5].gradient)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("metric", METRICS)
def test_the_kernel_is_what_runs(updates, metric, sampled, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", None)
    mdp = masked(random_mdp(0, 6, 3, 4, 0.3), 0)
    for make_update in updates.values():
        assert len(train(pg.SoftmaxPolicy, mdp, random_logits(mdp), metric, make_update, sampled)[1]) == 9


@pytest.mark.parametrize("sigma", [10, 40, 150])
def test_saturated_policies_stay_exact_inside_it(grid, updates, sigma):
    logits = random_logits(grid, 1, sigma)
    for metric, truth in [(pg.AverageReward(), oracle.long_run(grid, logits, 30 + 10 * sigma)),
                          (pg.AverageValue(0.9), oracle.discounted(grid, logits, 0.9))]:  # fmt: skip
        (record,) = train(pg.SoftmaxPolicy, grid, logits, metric, updates["sgd"], count=1)[1]
        close(record.objective, truth[0])
        close(record.gradient, truth[1])


def test_a_member_past_the_range_of_float64_holds_no_other_back(updates):
    mdp, pi = corridor(80, 1 - 2.0**-30)
    logits = torch.stack([pi.log(), random_logits(mdp)])
    for name in ("adam", "natural"):
        case = pg.AverageReward(), updates[name]
        together = train(pg.SoftmaxPolicy, mdp, logits, *case, every=100, count=4)[0]
        close(*(train(kind, mdp, logits, *case, count=1)[0] for kind in (pg.SoftmaxPolicy, General)), 1e-9)
        assert all(torch.equal(together[k], train(pg.SoftmaxPolicy, mdp, logits[k], *case, count=4)[0]) for k in (0, 1))


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from(["sgd", "adam"]), st.booleans(), st.sampled_from([1, 30, 400]))
def test_members_in_lanes_are_to_the_bit_what_they_are_alone(updates, seed, rule, mask, sigma):
    mdp = random_mdp(seed, 1 + seed % 11, 1 + seed % 5, 4, 0.1)
    mdp = masked(mdp, seed) if mask else mdp
    logits, case = random_logits(mdp, seed, sigma, batch=(9,)), (pg.AverageValue(0.9), updates[rule], False, 100, 130)
    with mock.patch.object(abreast, "_run_lanes", wraps=abreast._run_lanes) as kernel:
        together = train(pg.SoftmaxPolicy, mdp, logits, *case)[0]
    assert kernel.call_count == 4  # two groups of four, in two stretches
    assert torch.equal(together, torch.stack([train(pg.SoftmaxPolicy, mdp, own, *case)[0] for own in logits]))


def test_a_member_that_diverges_in_its_lane_is_caught_at_its_update(grid):
    def message(logits):
        policy, metric = pg.SoftmaxPolicy.from_logits(logits), pg.AverageValue(0.9)
        records = pg.ascend(grid, policy, metric, updates=99, every=99, update=torch.optim.SGD([policy.logits], 1))
        next(records)
        policy.logits.data.view(-1)[0] = math.nan
        with pytest.raises(pg.RunError) as caught:
            next(records)
        return str(caught.value)

    assert "update 1 " in message(random_logits(grid)) == message(random_logits(grid, batch=(8,)))


def test_the_optimiser_goes_on_from_where_the_kernel_left_it(grid, updates):
    case = grid, random_logits(grid), pg.AverageValue(0.9), updates["adam"], False, 50, 120
    states = [train(kind, *case)[2]["update"].state_dict()["state"][0] for kind in (pg.SoftmaxPolicy, General)]
    assert states[0]["step"] == 120
    for name in ("exp_avg", "exp_avg_sq"):
        close(states[0][name], states[1][name], 1e-11)


def test_a_scheduler_a_hook_and_changes_between_updates_are_honoured(grid):
    def final(kind):
        policy = kind(25, 5)
        optimizer = torch.optim.SGD(policy.parameters(), 1.0)
        for record in pg.ascend(grid, policy, pg.AverageValue(0.9), updates=8, update=optimizer):
            if record.update == 1:
                optimizer.param_groups[0]["lr"] = 3.0
                policy.logits.data *= 2
            if record.update == 2:
                policy.logits.data = policy.logits.data.T.contiguous().T + 1
            if record.update == 3:
                policy.logits.register_hook(lambda gradient: gradient.clamp(max=0.01))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in pg.ascend(grid, policy, pg.AverageValue(0.9), updates=3, update=optimizer):
            scheduler.step()
        return policy.logits

    close(final(pg.SoftmaxPolicy), final(General))


def test_ctrl_c_ends_a_stretch(grid):
    policy = pg.SoftmaxPolicy(25, 5)
    records = pg.ascend(
        grid, policy, pg.AverageValue(0.9), updates=10**12, every=10**12, update=pg.NaturalGradient(1e-9)
    )
    next(records)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        deque(records, 0)
    assert policy.logits.isfinite().all()


def test_a_rule_that_does_not_compile_gets_its_line():
    def wrong(logits, step):
        logits += 1
        logits += torch.ones(1)

    with pytest.raises(pg.InputError, match=rf"wrong \(.*, line {wrong.__code__.co_firstlineno + 2}\)") as caught:
        pg.CompiledUpdate(wrong)
    assert "\n" not in str(caught.value)


def test_a_rule_that_raises_raises(grid):
    def beyond(logits, step):
        logits[step.update, 0] = 1

    with pytest.raises(IndexError):
        deque(
            pg.ascend(
                grid,
                pg.SoftmaxPolicy(25, 5),
                pg.AverageValue(0.9),
                updates=30,
                every=30,
                update=pg.CompiledUpdate(beyond),
            )
        )


def test_a_rule_from_the_command_line_resumes_with_its_memory():
    Path("rules.py").write_text(
        "import pgtorch\n"
        "def rule(logits, step):\n    step.memory[0, 0, 0] += 1\n"
        "    logits[0, 1] += step.memory[0, 0, 0] * step.gradient[0, 1]\n"
        "update = pgtorch.CompiledUpdate(rule, memory=1)\n"
    )
    words = ["--optimizer", "rules:update", "--init-scale", 1]
    assert run("train", *words, "--updates", 130, "--seed", 1, "--record", "minimal", "--out", "whole") == 0
    assert run("train", *words, "--updates", 105, "--seeds", 2, "--out", "parts") == 0
    assert run("train", "--resume", "parts", "--updates", 130) == 0
    assert Path("whole/metrics.csv").read_text() == Path("parts/seed-1/metrics.csv").read_text()


def test_our_softmax_is_right_to_the_last_bits_down_to_zero():
    gaps = np.r_[np.random.default_rng(0).uniform(-708, 0, 10_000), -np.logspace(-20, 0, 50)]
    close(softmax(torch.tensor(np.column_stack([gaps, 0 * gaps])))[:, 0], np.exp(gaps) / (1 + np.exp(gaps)), 0, 7e-16)
    edge = softmax(torch.tensor([[0, -740, -750, -1e300, -math.inf], [0, math.nan, 0, 0, 0]], dtype=torch.float64))
    assert edge[0].tolist() == [1, math.exp(-740), 0, 0, 0] and edge[1].isnan().all()
