import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import pgtorch as pg
from pgtorch._runtime import memory

from support import close, uniform


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/pod/job", "pod/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/docker/1f", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_factor_past_a_containers_limit_is_refused(line, file, monkeypatch, request):
    for name, text in {"groups": f"1:cpu:/\n{line}\n", "pod/job/memory.max": "max\n", file: "200000000\n"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(memory, "GROUPS", Path("groups"))
    monkeypatch.setattr(memory, "LIMITS", Path())
    memory.memory_limit.cache_clear()
    request.addfinalizer(memory.memory_limit.cache_clear)
    large, small = (pg.make_mdp("pgtorch/Garnet-v0", {"n_states": n}) for n in (6000, 300))
    with pytest.raises(pg.InputError, match=r"may use 0\.2 GB: its 6,000 states"):
        pg.average_reward(large, uniform(large))
    with pytest.raises(pg.InputError, match="smaller batches"):
        pg.stationary_distribution(small, uniform(small).expand(400, -1, -1))
    with pytest.raises(pg.InputError, match="too many to hold"):
        pg.sample(small, uniform(small), episodes=10_000, horizon=1000)


def test_many_actions_take_linear_memory():
    n, metric = 10_000, pg.AverageValue(0.5)
    mdp = pg.TabularMDP.from_arrays(np.full((2, n, 2), 0.5), np.tile(np.arange(n), (2, 1)))
    for traced in (False, True):  # the first round loads the kernels
        if traced:
            tracemalloc.start()
        close(pg.optimum(mdp, metric).value, 2 * (n - 1), rtol=1e-12)
        assert pg.reinforce_moments(mdp, uniform(mdp), metric, horizon=math.inf).total_variance > 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000 * n
