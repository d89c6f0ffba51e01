"""Seeds that share a recording, against each of them alone."""

from pathlib import Path

import pytest
import torch

import pgtorch as pg
from pgtorch._fast.replay.recorder import Recording
from pgtorch.agents import replay
from pgtorch.agents.learner import Learner
from pgtorch.agents.loop import learn
from pgtorch.agents.updates.adam import Adam

from support import random_mdp, run

MDP, VALUE = random_mdp(0, 6, 3, 5, 0.3), pg.AverageValue(0.9)
UPDATES = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.3),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.5),
    "pytorch's adam": lambda parameters: torch.optim.Adam(parameters, 0.1),
    "adam": lambda parameters: Adam(list(parameters), 0.1),
    "natural": lambda _: pg.NaturalGradient(0.02, 1.2),
    "ppo": lambda _: pg.PPO(epochs=2),
}


@pytest.fixture
def recordings(monkeypatch):
    made = []
    monkeypatch.setattr(replay, "Recording", lambda: made.append(1) or Recording())
    monkeypatch.setattr(replay, "thread_count", lambda: 1)
    return made


def learner_of(seed, estimator=lambda: pg.exact, update="sgd", metric=VALUE):
    generator = torch.Generator().manual_seed(seed)
    policy = pg.SoftmaxPolicy.from_logits(torch.randn(6, 3, generator=generator, dtype=torch.float64))
    return Learner(policy, metric, estimator(), UPDATES[update](policy.parameters()), generator)


def outcomes(learners, every=1, between=lambda number: None):
    """All that each learner shows at updates 0, 5 and 10, and is left with."""
    shown = [[] for _ in learners]
    for records in learn(MDP, learners, 0, 11, lambda n: n + -n % every):
        for own, record in zip(shown, records, strict=True):
            assert record.compiled
            if record.update % 5 == 0:
                own += [x.tolist() for x in (record.pi, record.objective, record.gradient, record.advantages)]
                own += [float(x() if callable(x) else x) for x in record.logged.values()]
        between(records[0].update)
    for own, learner in zip(shown, learners, strict=True):
        own += [x.tolist() for parameter in learner.parameters() for x in (parameter, parameter.grad)]
        own += [learner.env_steps, learner.generator.get_state().tolist()]
    return shown


@pytest.mark.parametrize(
    ("estimator", "update", "count"),
    [
        (lambda: pg.exact, "adam", 1),
        (lambda: pg.exact, "natural", 1),
        (lambda: pg.Reinforce(2, 9), "adam", 1),
        (lambda: pg.GRPO(2, 2, horizon=4, loss=pg.losses.clipped, behavior=pg.Behavior(3)), "adam", 1),
        (lambda: pg.ActorCritic(1, 6, rollout=1), "sgd", 1),
        (lambda: pg.ActorCritic(2, 6, behavior=pg.Behavior(3), max_ratio=1), "natural", 1),
        (lambda: pg.ActorCritic(2, 6, rollout=3, critic="mlp", behavior="uniform"), "sgd", 1),
        (lambda: pg.ActorCritic(2, 6, rollout=3), "ppo", 1),
        # PyTorch's optimisers set their state up in the first update, so the second is recorded too.
        (lambda: pg.exact, "momentum", 2),
        (lambda: pg.exact, "pytorch's adam", 2),
        (lambda: pg.ActorCritic(2, 6, rollout=3), "momentum", 2),
    ],
)
def test_seeds_share_a_recording_and_each_is_as_it_would_be_alone(estimator, update, count, recordings):
    together = outcomes([learner_of(seed, estimator, update) for seed in range(3)], every=5)
    assert len(recordings) == count
    assert together == [outcomes([learner_of(seed, estimator, update)])[0] for seed in range(3)]
    assert together[0] != together[1]


@pytest.mark.parametrize("update", ["adam", "natural", "ppo"])
@pytest.mark.parametrize("metric", [VALUE, pg.AverageReward(entropy=0.1)], ids=["value", "reward"])
@pytest.mark.parametrize(
    "estimator",
    [
        lambda: pg.Reinforce(2, 9),
        lambda: pg.ActorCritic(2, 6, critic="linear", behavior=pg.Behavior(3)),
        lambda: pg.ActorCritic(2, 6, rollout=3, critic="action"),
    ],
)
def test_the_first_update_of_our_own_methods_makes_the_operations_of_the_second(estimator, metric, update):
    """That is why they are recorded only once."""
    first = replay.Replay(MDP, learner_of(0, estimator, update, metric), True)
    first.record(0)
    identity, state = first.program.identity, first.program.state
    assert first.is_steady
    first.run(0, 1)
    first.record(1)
    assert (first.program.identity, first.program.state) == (identity, state)


def test_one_of_our_own_methods_that_counted_in_python_would_not_be_frozen(monkeypatch):
    def step(self, policy, record):
        self.iterations += 1

    monkeypatch.setattr(pg.NaturalGradient, "__call__", step)
    learner = learner_of(0, update="natural")
    *_, (last,) = learn(MDP, [learner], 0, 5)
    assert not last.compiled and learner.update.iterations == 30 + 5


def test_a_long_run_has_a_recording_for_each_thread(recordings, monkeypatch):
    shared = outcomes([learner_of(seed) for seed in range(5)])
    monkeypatch.setattr(replay, "thread_count", lambda: 2)
    monkeypatch.setattr(replay, "_RECORDING_WORK", 1)
    assert outcomes([learner_of(seed) for seed in range(5)]) == shared and len(recordings) == 1 + 2


def with_rate(seed):
    learner = learner_of(seed)
    learner.update.param_groups[0]["lr"] = 0.1 * (1 + seed)
    return learner


def with_features(seed):
    features = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    policy = pg.LinearSoftmaxPolicy(features)
    return Learner(policy, VALUE, pg.Reinforce(2, 9), UPDATES["sgd"](policy.parameters()), torch.Generator())


def with_weights(seed):
    return learner_of(seed, metric=pg.AverageValue(0.9, torch.eye(6, dtype=torch.float64)[seed]))


@pytest.mark.parametrize("make", [with_rate, with_features, with_weights])
def test_seeds_that_differ_in_a_constant_do_not_take_their_hosts(make):
    assert outcomes([make(0), make(1)]) == outcomes([make(0)]) + outcomes([make(1)])


@pytest.mark.parametrize("changed", [0, 1])
def test_a_change_to_a_host_or_a_guest_is_followed_by_that_seed_only(changed):
    def results(seeds):
        learners = {seed: learner_of(seed) for seed in seeds}

        def between(number):
            if number == 3 and changed in learners:
                learners[changed].update.param_groups[0]["lr"] = 2.0

        return outcomes(list(learners.values()), between=between)

    assert results([0, 1, 2]) == results([0]) + results([1]) + results([2])


def test_a_run_is_the_same_alone_and_in_a_sweep_and_the_commands_record_it_once(recordings):
    Path("study.toml").write_text('init_scale = 1.0\nupdates = 130\nseeds = 3\nrecord = "minimal"\n')
    assert run("sweep", "study.toml", "--out", "swept", "--workers", 1) == 0 and len(recordings) == 1
    words = "--init-scale 1 --updates 130 --seed 2 --record minimal --out alone"
    assert run("train", *words.split()) == 0 and len(recordings) == 2
    (swept,) = Path("swept").glob("**/seed-2/metrics.csv")
    assert swept.read_text() == Path("alone/metrics.csv").read_text()
