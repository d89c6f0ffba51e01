import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

import pgtorch as pg

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def grid():
    return pg.make_mdp("pgtorch/GridWorld-v0")


@pytest.fixture(scope="session")
def lake():
    return pg.make_mdp("FrozenLake-v1")
