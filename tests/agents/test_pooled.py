"""Actor-critic on episodes that terminate: its replay, by sums for each kind of step, against the plain way."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import pgtorch as pg
from pgtorch._runtime.compiled import IS_FAST

from support import run as command

pytestmark = pytest.mark.skipif(not IS_FAST, reason="nothing is replayed")
VALUE = pg.AverageValue(0.99)
FINAL = torch.linspace(0, 1, 16, dtype=torch.float64)


def run(metric=VALUE, ppo=None, shape=(), every=1, compile=None, updates=8, own=None, **options):
    lake, policy = pg.make_mdp("FrozenLake-v1"), pg.SoftmaxPolicy(16, 4)
    logits = torch.randn(*shape, 16, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    policy.logits = torch.nn.Parameter(logits)
    agent = pg.ActorCritic(**{"episodes": 32} | options)
    update = own or (torch.optim.SGD(policy.parameters(), 1.0) if ppo is None else pg.PPO(**ppo))
    parts = {"estimator": agent, "update": update, "generator": torch.Generator().manual_seed(0)}
    return list(pg.ascend(lake, policy, metric, updates=updates, every=every, compile=compile, **parts))


def numbers(record):
    samples = {name: getattr(record.samples, name) for name in ("states", "actions", "advantages", "weights")}
    logged = {name: float(value() if callable(value) else value) for name, value in record.logged.items()}
    names = "pi", "objective", "gradient", "advantages", "occupancy", "env_steps"
    return samples, logged, {name: getattr(record, name) for name in names}


SOFT = pg.AverageValue(0.9, entropy=0.1)
CASES = {
    "default": {},
    "cut": {"metric": SOFT, "horizon": 5, "discount_steps": False},
    "one step": {"metric": SOFT, "horizon": 1},
    "action values": {"metric": SOFT, "critic": "action"},
    "linear": {"metric": SOFT, "critic": "linear"},
    "network": {"metric": SOFT, "critic": "mlp"},
    "v-trace": {"metric": SOFT, "behavior": "uniform", "max_ratio": 1.0},
    "penalty": {"metric": pg.AverageValue(0.9, kl=0.1, reference=torch.full((16, 4), 0.25))},
    "batch": {"metric": SOFT, "shape": (2,), "behavior": "uniform"},
    "time limit": {"metric": pg.FiniteHorizon(6, final_values=FINAL, timed=False)},
    "timed": {"metric": pg.FiniteHorizon(4, final_values=FINAL, timed=True), "shape": (4,)},
    "ppo": {"metric": SOFT, "ppo": {"minibatches": 3, "clip": 0.02}, "behavior": "uniform"},
    "ppo in one batch": {"metric": SOFT, "ppo": {"minibatches": 1}, "critic": "action"},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_the_replay_gives_the_same_samples_and_numbers(options):
    replayed, plain = run(**options), run(**options, compile=False)
    assert all(record.compiled for record in replayed)
    assert plain[-1].gradient.any()
    for own, other in zip(replayed, plain, strict=True):
        assert_close(numbers(own), numbers(other), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("ppo", [None, {}])
def test_every_does_not_change_a_bit(ppo):
    each, few = run(ppo=ppo, updates=41), run(ppo=ppo, updates=41, every=20)
    assert few[-1].compiled
    assert len({record.env_steps for record in each}) > 1
    assert_close(list(map(numbers, few)), list(map(numbers, each[::20])), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"ppo": {"normalize": True}}, {"ppo": {"minibatches": 40}}, {"ppo": {}, "shape": (2,)}, {"horizon": 200_000}],
)
@pytest.mark.slow
def test_what_sums_cannot_serve_runs_in_pytorch(options):
    default, plain = run(SOFT, **options, updates=2), run(SOFT, **options, updates=2, compile=False)
    assert not default[-1].compiled
    assert_close(numbers(default[-1]), numbers(plain[-1]), rtol=0, atol=0)


def test_your_own_update_is_replayed_unless_it_reads_the_samples():
    def by_gradient(policy, record):
        policy.logits += record.gradient

    def by_samples(policy, record):
        policy.logits += record.samples.advantages.mean()

    assert_close(run(SOFT, own=by_gradient, compile=True)[-1].pi, run(SOFT, compile=False)[-1].pi)
    with pytest.raises(pg.InputError, match="number of samples differs"):
        run(own=by_samples, compile=True)


def test_a_seed_is_the_same_alone_and_among_others():
    words = ["--env", "FrozenLake-v1", "--gradient", "actor-critic", "--optimizer", "ppo", "--record", "minimal"]
    assert command("train", *words, "--updates", 30, "--seeds", 3, "--out", "all") == 0
    assert command("train", *words, "--updates", 30, "--seed", 2, "--out", "one") == 0
    assert Path("one/metrics.csv").read_bytes() == Path("all/seed-2/metrics.csv").read_bytes()
    assert Path("one/metrics.csv").read_bytes() != Path("all/seed-1/metrics.csv").read_bytes()
