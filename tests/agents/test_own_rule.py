from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

import pgtorch as pg

from support import close, run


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


@pytest.mark.slow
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


@pytest.mark.kernels
def test_a_rule_is_replayed_by_default(grid):
    def plain(logits, step):
        logits += 0.5 * step.gradient

    ours, theirs = pg.SoftmaxPolicy(25, 5), pg.SoftmaxPolicy(25, 5)
    *_, last = pg.ascend(grid, ours, pg.AverageValue(0.9), updates=40, every=20, update=pg.CompiledUpdate(plain))
    sgd = torch.optim.SGD(theirs.parameters(), 0.5)
    deque(pg.ascend(grid, theirs, pg.AverageValue(0.9), updates=40, update=sgd, compile=False))
    assert last.compiled
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=1e-11)


def by_state(logits, step):
    logits += step.occupancy


def rebinding(logits, step):
    logits = logits + np.sign(step.gradient)


@pytest.mark.parametrize(("rule", "message"), [(by_state, "could not be broadcast"), (rebinding, "changed nothing")])
def test_a_slip_that_numba_lets_pass_is_caught(rule, message, grid):
    with pytest.raises(ValueError, match=message):
        next(pg.ascend(grid, pg.SoftmaxPolicy(25, 5), pg.AverageValue(0.9), updates=1, update=pg.CompiledUpdate(rule)))


@pytest.mark.kernels
@pytest.mark.slow
def test_a_rule_that_writes_to_the_steps_arrays_spoils_no_record(grid):
    def rule(logits, step):
        logits[0, 0] += step.gradient[0, 0]
        step.pi[0, 0] = step.gradient[0, 0] = step.advantages[0, 0] = step.occupancy[0] = 7

    parts = {"updates": 3, "update": pg.CompiledUpdate(rule)}
    runs = [pg.ascend(grid, pg.SoftmaxPolicy(25, 5), pg.AverageValue(0.9), compile=c, **parts) for c in (True, False)]
    for replayed, eager in zip(*map(list, runs), strict=True):
        for name in ("pi", "gradient", "advantages", "occupancy"):
            close(getattr(replayed, name), getattr(eager, name))
