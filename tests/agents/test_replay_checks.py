"""State that hides from a replay. Each run must give what `compile=False` does, or an error that names the cause."""

import abc
import argparse
import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import logging
import os
import random
import re
import subprocess
import sys
import time
import types
import typing
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import pgtorch as pg
from pgtorch._fast.replay import elementwise
from pgtorch._fast.replay.recorder import Recording
from pgtorch._runtime.recording import is_recording
from pgtorch.agents import one_step
from pgtorch.agents.replay import Replay
from pgtorch.agents.updates.sgd import SGD

from support import close, python, random_mdp

MDP, VALUE = random_mdp(0, 3, 2, 3, 0.0), pg.AverageValue(0.9)


def train(compile, make_update, metric=VALUE, body=None, updates=9, every=1, **parts):
    """The last logits, and whether each record was replayed. The body runs after update 3, and again after 6."""
    policy, generator, compiled = pg.SoftmaxPolicy(3, 2), torch.Generator().manual_seed(0), []
    parts |= {"update": make_update(policy), "generator": generator, "compile": compile}
    for record in pg.ascend(MDP, policy, metric, updates=updates, every=every, **parts):
        compiled.append(record.compiled)
        if body and record.update in (3, 6):
            body(3.0 if record.update == 3 else 1.0)
    return policy(), compiled


def sgd(policy):
    return torch.optim.SGD(policy.parameters(), 0.5)


def at_rate(rate):
    return lambda _: lambda policy, record: policy.logits.add_(rate() * record.gradient)


@pytest.mark.parametrize(
    "make",
    [
        lambda given: {"metric": pg.FiniteHorizon(3, final_values=given[:, 0])},
        lambda given: {"metric": pg.FiniteHorizon(3, final_values=given[:, 0]), "estimator": pg.Reinforce(4)},
        lambda given: {"metric": pg.AverageValue(0.9, given[:, 0])},
        lambda given: {"metric": pg.AverageValue(0.9, kl=0.5, reference=given)},
        lambda given: {"estimator": pg.ActorCritic(2, 6, rollout=4, behavior=given)},
    ],
)
def test_a_tensor_of_a_built_in_part_may_be_changed_in_place(make):
    def final(compile):
        given = torch.tensor([[0.5, 0.5], [0.25, 0.75], [0.25, 0.75]], dtype=torch.float64)
        return train(compile, sgd, body=lambda _: given.copy_(given.roll(1, 0)), **make(given))

    pi, compiled = final(None)
    close(pi, final(False)[0])
    assert all(compiled)


def test_a_tensor_of_an_objective_that_the_update_changes_is_not_frozen(monkeypatch):
    def final(compile, make_update):
        policy = pg.SoftmaxPolicy.from_logits(torch.eye(3, 2, dtype=torch.float64))
        metric = pg.FiniteHorizon(3, final_values=policy.logits.detach()[:, 0])
        list(pg.ascend(MDP, policy, metric, updates=9, update=make_update(policy), compile=compile))
        return policy.logits

    close(final(None, sgd), final(False, sgd))
    with pytest.raises(pg.InputError, match="reads the value of a tensor that changes"):
        final(True, at_rate(lambda: 0.5))
    monkeypatch.setattr(Recording, "read", lambda *_: None)  # the second recording would still find it
    with pytest.raises(pg.InputError, match="took for a constant has changed"):
        final(True, at_rate(lambda: 0.5))


@pytest.mark.parametrize("mdp", [MDP, [MDP, MDP]], ids=["one", "list"])
def test_final_values_that_differ_only_in_the_middle_of_a_run_are_not_frozen(mdp):
    values = torch.zeros(3, dtype=torch.float64)

    def update(policy, record):
        values[0] = (record.update == 4) * 1.0

    metric = pg.FiniteHorizon(3, final_values=values)
    with pytest.raises(pg.InputError, match="reads the value of a tensor that changes"):
        list(pg.ascend(mdp, pg.SoftmaxPolicy(3, 2), metric, updates=9, update=update, compile=True))


@pytest.mark.parametrize("compile", [None, True])
@pytest.mark.parametrize("hook", [torch.zeros_like, torch.Tensor.neg, functools.partial(torch.mul, other=3)])
def test_one_step_actor_critic_honours_a_hook(hook, compile):
    def hooked(policy):
        policy.logits.register_hook(hook)
        return sgd(policy)

    close(*(train(own, hooked, estimator=pg.ActorCritic(1, rollout=1), every=4)[0] for own in (compile, False)))


@pytest.mark.parametrize("make_update", [sgd, lambda policy: SGD([policy.logits], 0.5)])
def test_without_a_hook_one_step_actor_critic_takes_its_own_loop(make_update, monkeypatch):
    made, whole = [], one_step.run_steps
    monkeypatch.setattr(one_step, "run_steps", lambda *arguments: made.append(whole(*arguments)) or made[-1])
    train(None, make_update, estimator=pg.ActorCritic(1, rollout=1), every=4)
    assert sum(made) == 9


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_policy_that_cannot_be_copied_trains_by_default():
    def final(compile):
        policy = pg.SoftmaxPolicy.from_logits(torch.arange(1.0, 7.0, dtype=torch.float64).view(3, 2))
        torch.nn.utils.weight_norm(policy, "logits")
        list(pg.ascend(MDP, policy, VALUE, updates=5, update=sgd(policy), compile=compile))
        return policy()

    close(final(None), final(False))


@pytest.mark.parametrize("first_failure", [0, 4])
def test_a_default_run_goes_on_eagerly_from_where_recording_fails(first_failure, monkeypatch):
    """By then the recording has made a critic, drawn numbers, and set up the optimiser's momentum."""

    def step(optimiser, whole=torch.optim.SGD.step):
        whole(optimiser)
        if is_recording() and optimiser.param_groups[0]["lr"] == (3.0 if first_failure else 0.5):
            raise TypeError("not while recording")

    def final(compile):
        made = []

        def make(policy):
            made.append(torch.optim.SGD(policy.parameters(), 0.5, momentum=0.5))
            return made[0]

        agent = pg.ActorCritic(2, 6, rollout=4)
        return train(compile, make, body=lambda lr: made[0].param_groups[0].update(lr=lr), estimator=agent)

    expected = final(False)[0]
    monkeypatch.setattr(torch.optim.SGD, "step", step)
    pi, compiled = final(None)
    close(pi, expected)
    assert compiled == [True] * first_failure + [False] * (9 - first_failure)


def test_a_formula_that_differs_from_pytorch_is_found_before_it_is_used(monkeypatch):
    def wrong(name, *arguments, right=elementwise.calls):
        return right("clone" if name == "neg" else name, *arguments)

    monkeypatch.setattr(elementwise, "calls", wrong)
    assert torch.equal(train(None, sgd)[0], train(False, sgd)[0])
    with pytest.raises(pg.InputError, match="another result in the replay than in PyTorch"):
        train(True, sgd)


def through_numpy(policy, record):
    policy.logits.detach().numpy()[:] += record.gradient.numpy()


def through_an_alias(policy, record):
    policy.logits += record.gradient
    policy.logits.untyped_storage()[0] ^= 1


def through_a_buffer(policy, record):
    rate = torch.ones(1, dtype=torch.float64)
    policy.logits += rate * record.gradient
    rate.numpy()[:] = 2


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (through_numpy, r"policy.*logits.* such as through `numpy\(\)`"),
        (through_an_alias, "cannot be replayed"),
        (through_a_buffer, "another result in the replay"),
    ],
)
def test_a_write_that_is_no_tensor_operation_is_refused(update, cause):
    with pytest.raises(pg.InputError, match=cause):
        train(True, lambda _: update)


LR = 1.0
config = types.ModuleType("config")
config.LR = 1.0


@dataclasses.dataclass(slots=True)
class Slots:
    lr: float = 1.0


class Settings:
    lr = 1.0

    @property
    def rate(self):
        return LR

    @staticmethod
    def fixed():
        return LR

    def __getitem__(self, _):
        return LR


@functools.cache
def cached():
    return Slots()


def imported():
    import rates_of_a_test

    return rates_of_a_test.LR


def setting(target, name):
    return functools.partial(setattr, target, name)


SLOTS, SETTINGS, BYTES, TENSOR = Slots(), Settings(), bytearray([1]), torch.zeros(1)
TENSOR.lr, WEAK, OBJECTS = 1.0, weakref.ref(SETTINGS), np.array([Slots()])
set_global = functools.partial(globals().__setitem__, "LR")
RATES = {
    "a module": (lambda: config.LR, setting(config, "LR")),
    "a module, by a made-up name": (lambda: getattr(config, "lr".upper()), setting(config, "LR")),
    "a module that is imported inside": (imported, setting(config, "LR")),
    "slots": (lambda: SLOTS.lr, setting(SLOTS, "lr")),
    "a comprehension": (lambda: sum([LR for _ in range(1)]), set_global),
    "a property": (lambda: SETTINGS.rate, set_global),
    "a static method": (lambda: Settings.fixed(), set_global),
    "an operator": (lambda: SETTINGS[0], set_global),
    "a class": (lambda: SETTINGS.lr, setting(Settings, "lr")),
    "a weak reference": (lambda: WEAK().lr, setting(Settings, "lr")),
    "a cache": (lambda: cached().lr, setting(cached(), "lr")),
    "a tensor's attribute": (lambda: TENSOR.lr, setting(TENSOR, "lr")),
    "an array of objects": (lambda: OBJECTS[0].lr, setting(OBJECTS[0], "lr")),
    "bytes": (lambda: BYTES[0], lambda lr: BYTES.__setitem__(0, int(lr))),
    "the environment": (lambda: float(os.environ["RATE"]), lambda lr: os.environ.update(RATE=str(lr))),
}


@pytest.mark.parametrize("place", RATES)
def test_a_rate_that_is_changed_between_yields_and_changed_back_is_honoured(place, monkeypatch):
    monkeypatch.setenv("RATE", "1")
    monkeypatch.setitem(sys.modules, "rates_of_a_test", config)
    rate, change = RATES[place]
    close(train(True, at_rate(rate), body=change)[0], train(False, at_rate(rate), body=change)[0])


def count_in_slots():
    SLOTS.lr += 1
    return SLOTS.lr > 0


COUNT, ITERATOR, STEPS = itertools.count(), iter(range(10**6)), (k for k in range(10**6))
PRIVATE, VARIABLE = np.random.default_rng(0), contextvars.ContextVar("rate", default=1)
DRAW = np.random.RandomState(0).rand


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (count_in_slots, "SLOTS.lr changes"),
        (lambda: next(COUNT), "COUNT (changes|cannot be read)"),
        (lambda: next(ITERATOR), "ITERATOR changes"),
        (lambda: next(STEPS), "STEPS cannot be read"),
        (lambda: VARIABLE.get(), "VARIABLE cannot be read"),
        (lambda: random.random(), r"test_replay_checks.py, line \d+ calls `random`"),
        (lambda: random.Random().gauss(), "calls `seed`"),
        (lambda: np.random.random(), "NumPy's global generator"),
        (lambda: PRIVATE.random(), "PRIVATE changes"),
        (lambda: DRAW(), "DRAW.* changes"),
        (lambda: np.random.default_rng().random(), "calls `urandom`"),
        (lambda: time.time(), "calls `time`"),
        (lambda: os.path.getsize(__file__), "calls `stat`"),
    ],
)
def test_state_that_moves_is_refused_before_it_has_changed_any_update(read, cause):
    with pytest.raises(pg.InputError, match=cause):
        train(True, at_rate(lambda: 1.0 if read() > -1e9 else 2.0), every=100)
    SLOTS.lr = 1.0


PAIR = collections.namedtuple("Pair", "dtype pattern")(torch.float64, re.compile("a"))


class Mode(enum.Enum):
    UP = 1


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)


class Base(abc.ABC, typing.Generic[typing.AnyStr]):
    @abc.abstractmethod
    def rate(self): ...


@dataclasses.dataclass
class Ordinary(Base):
    options: typing.Any = dataclasses.field(default_factory=lambda: argparse.Namespace(out=Path("runs"), mode=Mode.UP))
    pair: typing.Any = PAIR
    unused: typing.Any = dataclasses.field(default_factory=np.random.default_rng)

    def report(self):
        print(self, time.time(), file=sys.stderr)

    @functools.cached_property
    def rate(self):
        return float(np.exp(-np.random.default_rng(0).random())) * cached().lr

    @torch.no_grad()
    def __call__(self, policy, record):
        LOG.debug("a step")
        policy.logits += self.rate * self.options.mode.value * Doubled.apply(record.gradient)


LOG = logging.getLogger(__name__)


def test_ordinary_objects_are_no_reason_to_refuse_and_are_recorded_only_at_both_ends(monkeypatch):
    recorded, record = [], Replay.record
    monkeypatch.setattr(Replay, "record", lambda self, number: recorded.append(number) or record(self, number))
    close(*(train(own, lambda _: Ordinary(), body=lambda _: np.random.random())[0] for own in (True, False)))
    assert recorded == [0, 1, 2, 8]


def test_built_in_parts_are_recorded_once(monkeypatch):
    recorded, record = [], Recording.record
    monkeypatch.setattr(Recording, "record", lambda *arguments: recorded.append(1) or record(*arguments))
    assert all(train(None, lambda _: None)[1]) and len(recorded) == 1


@pytest.mark.parametrize("every", [1, 100])
def test_the_last_record_is_not_given_if_a_change_went_unseen(every, monkeypatch):
    monkeypatch.setattr(pg, "rate", 1.0, raising=False)  # pgtorch's own globals are not watched
    policy = pg.SoftmaxPolicy(3, 2)
    records = pg.ascend(MDP, policy, VALUE, updates=102, every=every, update=at_rate(lambda: pg.rate)(0), compile=True)
    assert any(record.update == 100 for record in records)
    pg.rate = 2.0
    with pytest.raises(pg.InputError, match="takes another number from Python"):
        next(records)


def test_samples_of_any_shape_are_those_of_their_own_update():
    def estimator(mdp, pi, metric, *, generator):
        return pg.Estimate(metric(mdp, pi), samples=types.SimpleNamespace(inner=[Slots(2 * pi.detach())]))

    for record in list(pg.ascend(MDP, pg.SoftmaxPolicy(3, 2), VALUE, updates=9, estimator=estimator, compile=True)):
        close(record.samples.inner[0].lr, 2 * record.pi)


@pytest.mark.slow
def test_switching_the_kernels_off_outranks_compile():
    Path("off.py").write_text(
        "import pgtorch as pg\n"
        "mdp, policy = pg.make_mdp('pgtorch/Kakade-v0'), pg.SoftmaxPolicy(2, 2)\n"
        "assert not next(pg.ascend(mdp, policy, pg.AverageValue(0.5), updates=1, compile=True)).compiled\n"
    )
    subprocess.run(python("off.py"), check=True, env=os.environ | {"PGTORCH_FAST": "0"})
