import os
import signal
import subprocess
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import pgtorch as pg

from support import close, gradient, python, random_logits, uniform


@pytest.mark.parametrize("n_states", [110, 125, 900])
@pytest.mark.parametrize("quantity", [pg.average_reward, pg.differential_values])
def test_the_threads_of_blas_change_no_bit_and_are_given_back(quantity, n_states):
    mdp, results = pg.make_mdp("pgtorch/Garnet-v0", {"n_states": n_states}), []
    for threads in (1, 2):
        with threadpool_limits(threads, "blas"):
            before = threadpool_info()
            results.append(gradient(lambda pi: quantity(mdp, pi), random_logits(mdp)))
            assert threadpool_info() == before
    assert torch.equal(*results)


def test_a_product_in_tiles_is_right_on_any_threads_and_loses_no_error(monkeypatch):
    mdp, results = pg.make_mdp("pgtorch/Garnet-v0", {"n_states": 1600}), []
    transitions, rewards, initial, _ = mdp.to_arrays()

    def by_linalg(pi):
        loop = torch.eye(1600) - torch.einsum("sa,sat->st", pi, transitions)
        return torch.linalg.solve((loop + initial).T, initial) @ (pi * rewards).sum(-1)

    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        results.append(gradient(partial(pg.average_reward, mdp), random_logits(mdp)))
    assert torch.equal(*results)
    close(results[0], gradient(by_linalg, random_logits(mdp)), 1e-15)
    monkeypatch.setattr("pgtorch._runtime.products._dgemm", None)
    with pytest.raises(TypeError):
        pg.average_reward(mdp, uniform(mdp))


@pytest.mark.slow
def test_a_network_trains_to_the_same_bits_on_one_thread_and_on_two():
    words = [
        "--env",
        "pgtorch/Garnet-v0",
        "--env-kwargs",
        "n_states=900",
        "--policy",
        "mlp",
        "--updates",
        "3",
        "--record",
        "minimal",
    ]
    for threads in "12":
        environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
        subprocess.run(python("-m", "pgtorch.train", *words, "--out", threads), env=environment, check=True)
    assert Path("1/metrics.csv").read_text() == Path("2/metrics.csv").read_text()


def test_ctrl_c_ends_hours_of_sampling_and_its_threads(grid):
    pg.reinforce(grid, uniform(grid), pg.AverageValue(0.9), episodes=1)
    before = set(threading.enumerate())
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        pg.reinforce(grid, uniform(grid), pg.AverageValue(0.9), episodes=10**11)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
