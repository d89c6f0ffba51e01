import errno
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
import tomli_w
import torch

import pgtorch as pg
from pgtorch.agents import replay
from pgtorch.agents.guest import Guest
from pgtorch.agents.updates.adam import Adam
from pgtorch.experiments.records import checkpoint, folder

from support import ROOT, close, needs_sigkill, python, run


def same_run(a, b):
    return all(
        Path(a, name).read_bytes() == Path(b, name).read_bytes()
        for name in ("metrics.csv", "config.toml", "summary.json")
    ) and (all(map(torch.equal, *(pg.load_run(path).policy.parameters() for path in (a, b)))))


def digest(path):
    """Of all the state in a run's checkpoint."""
    with safetensors.safe_open(path / folder.CHECKPOINT, "pt") as file:
        return file.metadata()["sha256"]


def contents(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


@pytest.mark.parametrize(
    "words",
    [
        "--init-scale 1",
        "--gradient reinforce --metric reward",
        "--optimizer natural",
        "--policy mlp --gradient reinforce --optimizer sgd --optimizer-kwargs momentum=0.9",
        "--env FrozenLake-v1 --gradient reinforce --sampler env",
        "--env FrozenLake-v1 --gradient actor-critic --optimizer ppo",
    ],
)
def test_ten_updates_are_five_and_five_more(words):
    assert run("train", *words.split(), "--updates", 10, "--out", "whole") == 0
    assert run("train", *words.split(), "--updates", 5, "--out", "parts") == 0
    assert run("train", "--resume", "parts", "--updates", 10) == 0
    assert same_run("whole", "parts")


def test_a_folder_of_seeds_resumes_even_if_they_are_at_different_updates():
    words = ["--gradient", "reinforce", "--seeds", 2]
    assert (
        run("train", *words, "--updates", 9, "--out", "whole")
        == run("train", *words, "--updates", 3, "--out", "parts")
        == 0
    )
    assert (
        run("train", "--resume", "parts/seed-1", "--updates", 5)
        == run("train", "--resume", "parts", "--updates", 9)
        == 0
    )
    assert same_run("whole/seed-0", "parts/seed-0") and same_run("whole/seed-1", "parts/seed-1")


QUICK_CHECKPOINTS = """
import sys, pgtorch.experiments.running, pgtorch.train
pgtorch.experiments.running.CHECKPOINT_SECONDS = 0.02
sys.exit(pgtorch.train.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(("gradient", "how"), [("exact", "SIGKILL"), ("reinforce", "SIGKILL"), ("reinforce", "SIGINT")])
@needs_sigkill
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_end(gradient, how):
    words = ["--gradient", gradient, "--updates", "400000" if gradient == "exact" else "12000", "--init-scale", "1"]
    with subprocess.Popen(
        python("-c", QUICK_CHECKPOINTS, *words, "--out", "killed"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        while b"updates" not in (line := child.stdout.readline()):
            assert line, child.stderr.read()
        time.sleep(random.Random(gradient).uniform(0, 0.2))
        child.send_signal(signal.Signals[how])
        error = child.communicate()[1].decode()
    assert not Path("killed/summary.json").exists()
    if how == "SIGINT":
        assert child.returncode == 130 and "--resume killed" in error
    assert run("train", *words, "--out", "whole") == run("train", "--resume", "killed") == 0
    assert same_run("whole", "killed")


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient": "actor-critic", "optimizer": "adam", "episodes": 4},  # a critic, and Adam's moments
        {"gradient": "actor-critic", "optimizer": "ppo", "episodes": 4, "gradient_kwargs": {"rollout": 5}},  # streams
        {"gradient": "rloo", "episodes": 8, "horizon": 20, "loss": "clipped", "behavior": {"sync_every": 7}},
    ],
)
@needs_sigkill
@pytest.mark.slow
def test_killed_seeds_that_share_a_recording_end_as_they_do_whole_alone_and_in_a_sweep(settings, monkeypatch):
    settings = settings | {"env": "FrozenLake-v1", "init_scale": 1.0, "updates": 3000}
    Path("config.toml").write_text(tomli_w.dumps(settings))
    Path("study.toml").write_text(tomli_w.dumps(settings | {"seeds": 3}))
    words = ["--config", "config.toml", "--seeds", 3]
    command = python("-c", QUICK_CHECKPOINTS, *words, "--out", "killed")
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as child:
        while b"/9000 updates" not in (line := child.stdout.readline()):
            assert line
        child.kill()
    stopped = [checkpoint.load(path)["updates"] for path in Path("killed").glob(f"*/{folder.CHECKPOINT}")]
    assert len(stopped) == 3 and all(0 < updates < 3000 for updates in stopped)

    guests = []
    monkeypatch.setattr(replay, "Guest", lambda *parts: guests.append(Guest(*parts)) or guests[-1])
    assert run("train", *words, "--out", "whole") == 0 and guests
    assert run("train", "--resume", "killed") == 0
    assert run("sweep", "study.toml", "--workers", 1, "--out", "swept") == 0
    for seed in range(3):
        assert run("train", "--config", "config.toml", "--seed", seed, "--out", f"alone/seed-{seed}") == 0
        for other in ("killed", "whole", "swept"):
            paths = [Path(out, f"seed-{seed}") for out in ("alone", other)]
            assert same_run(*paths)
            assert len(set(map(digest, paths))) == 1


def test_sigterm_saves_the_very_update_that_it_stopped_at():
    Path("stopper.py").write_text(
        "import signal\ndef step(_, record):\n    if record.update == 6: signal.raise_signal(signal.SIGTERM)"
    )
    assert run("train", "--optimizer", "stopper:step", "--out", "run") == 143
    assert checkpoint.load(Path("run/checkpoint.safetensors"))["updates"] == 7
    assert pg.load_run("run").history["update"].tolist() == list(range(7))


@pytest.mark.slow
def test_a_full_disk_at_any_write_leaves_a_run_that_resumes(monkeypatch, capsys):
    monkeypatch.setattr("pgtorch.experiments.running.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("pgtorch.figures.policy.pixels", lambda _: np.zeros((3, 3, 3), np.uint8))
    monkeypatch.setattr("pgtorch.figures.policy.plot_policy", lambda *_, **__: None)
    words, writes, room = ["--gradient", "reinforce", "--updates", 2], [], np.inf

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) > room:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    assert run("train", *words, "--out", "whole") == 0
    for limit in range(2, len(writes)):
        writes[:], room = [], limit
        assert run("train", *words, "--out", f"full-{limit}") == 1 and "No space left" in capsys.readouterr().err
        room = np.inf
        assert run("train", "--resume", f"full-{limit}") == 0 and same_run("whole", f"full-{limit}")


def test_half_a_row_is_dropped():
    assert run("train", "--updates", 15, "--out", "whole") == run("train", "--updates", 12, "--out", "parts") == 0
    with open("parts/metrics.csv", "a") as file:
        file.write("1")
    assert run("train", "--resume", "parts", "--updates", 15) == 0 and same_run("whole", "parts")


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], lambda b: b""])
def test_a_damaged_checkpoint_is_named_and_nothing_changes(damage, capsys):
    shutil.copytree(ROOT / "tests/records/format-1", "run")
    (path := Path("run/checkpoint.safetensors")).write_bytes(damage(path.read_bytes()))
    before = contents("run")
    assert run("train", "--resume", "run", "--updates", 20) == 2
    assert "checkpoint.safetensors is damaged" in capsys.readouterr().err and contents("run") == before


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(monkeypatch, capsys):
    monkeypatch.setattr("pgtorch.experiments.running.CHECKPOINT_SECONDS", 0)
    Path("wild.py").write_text(
        "def step(policy, record):\n    policy.logits += float('nan') if record.update == 3 else 1\n"
    )
    assert run("train", "--optimizer", "wild:step", "--out", "run") == 1 and "diverged" in capsys.readouterr().err
    close(pg.load_run("run").policy.logits, 3)


def test_what_may_not_be_resumed(capsys):
    shutil.copytree(ROOT / "tests/records/format-1", "run")
    with folder.locked(Path("run")):
        assert run("train", "--resume", "run") == 2 and "another process" in capsys.readouterr().err
    assert run("train", "--resume", "run", "--updates", 2) == 2 and "already made 5" in capsys.readouterr().err
    (path := Path("run/config.toml")).write_text(path.read_text().replace("gamma = 0.9", "gamma = 0.8"))
    assert run("train", "--resume", "run") == 2 and "gamma" in capsys.readouterr().err
    (path := Path("run/summary.json")).write_text(path.read_text().replace('"format": 1', '"format": 2'))
    assert run("train", "--resume", "run") == 2 and "format 2" in capsys.readouterr().err


def test_a_run_of_format_1_opens_and_resumes_without_its_map():
    """The folder was made by 5 updates on the map S.X/..G, which is not here. It must never be regenerated."""
    shutil.copytree(ROOT / "tests/records/format-1", "moved")
    saved = pg.load_run("moved")
    assert saved.world.grid.rows == ("S.X", "..G") and saved.history["update"].tolist() == list(range(6))
    close([saved.metric(saved.world, saved.policy()), saved.history["objective"][-1]], saved.summary["objective"])
    assert run("train", "--resume", "moved", "--updates", 10) == run("evaluate", "moved") == 0
    assert run("train", "--config", "moved/config.toml", "--out", "whole") == 0
    close(pg.load_run("moved").history["objective"], pg.load_run("whole").history["objective"], 1e-9)


def test_a_stored_agent_goes_on_with_its_critic_and_both_its_optimisers():
    """Five updates of PPO with a network as the critic. This folder too must never be regenerated."""
    shutil.copytree(ROOT / "tests/records/format-1-critic", "run")
    stored = checkpoint.load(Path("run", folder.CHECKPOINT))
    adam, then = Adam([pg.SoftmaxPolicy(16, 4).logits], 1), stored["update"]["state"][0]
    adam.load_state_dict(stored["update"])
    close(adam.states[0].mean, -then["exp_avg"], 0)
    close(adam.states[0].rms ** 2, then["exp_avg_sq"])
    assert run("train", "--resume", "run", "--updates", 9) == 0
    assert pg.load_run("run").history["env_steps"].tolist() == list(range(0, 80, 8))
    assert pg.load_run("run").summary["route"] == "sparse state reduction, by a kernel: the MDP is small"
    assert checkpoint.load(Path("run", folder.CHECKPOINT))["update"]["state"][0]["step"] == 9 * 8


def cut_the_history():
    (path := Path("run/metrics.csv")).write_text("".join(path.read_text().splitlines(True)[:3]))


def add_a_horizon():
    (path := Path("run/config.toml")).write_text("horizon = 2\n" + path.read_text())


def swap_the_world(layout):
    return lambda: pg.save_mdp(pg.make_mdp("pgtorch/GridWorld-v0", {"layout": layout}), "run/world.npz")


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    ("meddle", "name"),
    [
        (cut_the_history, "metrics.csv"),
        (add_a_horizon, "config.toml"),
        (swap_the_world("S../.XG"), "world.npz"),  # which has the same shape and optimum
        (swap_the_world("S.G"), "world.npz"),
    ],
)
def test_a_run_does_not_resume_on_another_problem(meddle, name, stored, capsys):
    shutil.copytree(ROOT / "tests/records/format-1", "run")
    if not stored:
        assert run("train", "--resume", "run", "--updates", 6) == 0
    meddle()
    before = contents("run")
    assert run("train", "--resume", "run", "--updates", 9) == 2
    assert name in capsys.readouterr().err and contents("run") == before


def test_a_csv_that_a_spreadsheet_holds_open_ends_no_run(monkeypatch, capsys):
    """On Windows such a file can be neither written to nor replaced."""
    assert run("train", "--updates", 9, "--out", "whole") == run("train", "--updates", 3, "--out", "run") == 0

    def replace(source, target, really=os.replace):
        if Path(target).name == "metrics.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        really(source, target)

    with monkeypatch.context() as patch:
        patch.setattr("os.replace", replace)
        assert run("train", "--resume", "run", "--updates", 6) == 0
    assert "metrics-newer.csv" in capsys.readouterr().err and pg.load_run("run").history["update"][-1] == 6
    assert run("train", "--resume", "run", "--updates", 9) == 0
    assert same_run("whole", "run") and not Path("run/metrics-newer.csv").exists()
