"""Runs that could be lost, mixed up or stuck."""

import ctypes
import io
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import pgtorch as pg
from pgtorch._runtime import disk
from pgtorch.commands import cli
from pgtorch.commands.plotting import curves_of, read_series
from pgtorch.experiments.records import folder

from support import close, run, uniform


def train(words):
    return run("train", "--updates", 3, *words.split())


def curves(root):
    return curves_of(read_series([Path(root)], "update", "objective", False), ())


def test_runs_that_only_look_alike_get_a_curve_each(grid):
    for name in ("a", "b/seed-0", "b/seed-1"):
        with pg.Recorder(f"own/{name}", grid, pg.AverageValue(0.9)) as recorder:
            recorder.log(uniform(grid))
    assert [curve.units for curve in curves("own")] == [1, 2]
    for seed, layout in enumerate(("S.G", "S..G", "S..G")):
        Path("map.txt").write_text(layout)
        assert train(f"--env map.txt --seed {seed} --record minimal --out maps/{seed}") == 0
    assert [(curve.label, curve.units) for curve in curves("maps")] == [("version = 1", 1), ("version = 2", 2)]


def test_an_edited_module_is_not_taken_for_the_old_one(capsys):
    code = "import pgtorch as pg\ndef objective(mdp, pi):\n    return pg.average_value(mdp, pi, 0.5)\n"
    Path("edited.py").write_text(code)
    Path("study.toml").write_text('metric = "edited:objective"\nupdates = 2')
    assert run("sweep", "study.toml") == 0
    Path("edited.py").write_text(f"# A remark changes nothing.\n{code}")
    assert run("sweep", "study.toml") == 0
    Path("edited.py").write_text(code.replace("0.5", "0.6"))
    assert run("sweep", "study.toml") == train("--resume runs/study/seed-0") == 2
    assert capsys.readouterr().err.count("your module") == 2


def test_state_that_no_checkpoint_holds_stops_a_resume(capsys):
    Path("forgetful.py").write_text(
        "class Decaying:\n    count = 0\n    def __call__(self, policy, record):\n"
        "        self.count += 1\n        policy.logits += record.gradient / self.count\n"
    )
    study = 'optimizer = "forgetful:Decaying"\nupdates = '
    Path("study.toml").write_text(study + "2")
    assert run("sweep", "study.toml") == 0
    Path("study.toml").write_text(study + "4")
    assert (run("sweep", "study.toml"), train("--resume runs/study/seed-0")) == (1, 2)
    assert capsys.readouterr().err.count("Decaying.count changes as it trains") == 2


LOGGING = """
import pgtorch as pg

def named(mdp, pi, metric, *, generator, name):
    return pg.Estimate(metric(mdp, pi), logged={name: 7} if pi.std() > 1e-9 or name.isalpha() else {})
"""


def test_logged_values_are_kept_whenever_they_come_and_stay_text(capsys):
    Path("logs.py").write_text(LOGGING)
    assert train("--gradient logs:named --gradient-kwargs name==1+1 --out run") == 0
    assert run("train", "--resume", "run", "--updates", 4) == 0
    assert np.array_equal(pg.load_run("run").history["=1+1"], [np.nan, 7, 7, 7, 7], equal_nan=True)
    assert Path("run/metrics.csv").read_text().splitlines()[0].endswith(",'=1+1")
    for name in ("update", "entropy"):
        assert train(f"--gradient logs:named --gradient-kwargs name={name}") == 2
        assert "cannot be named" in capsys.readouterr().err


@pytest.mark.parametrize("made", [0, 2])
@pytest.mark.slow
def test_seeds_whose_folders_were_never_made_are_resumed_too(made, monkeypatch):
    write_config = folder.write_config

    def until_full(path, settings):
        if settings.seed == made:
            raise OSError(28, "No space left on device")
        write_config(path, settings)

    with monkeypatch.context() as patch:
        patch.setattr(folder, "write_config", until_full)
        assert train("--gradient reinforce --seeds 4 --out seeds") == 2
    assert train("--resume seeds") == 0
    assert sorted(path.name for path in Path("seeds").iterdir()) == [f"seed-{k}" for k in range(4)]
    assert len(list(Path("seeds").glob("*/summary.json"))) == 4


def test_ctrl_c_inside_a_callback_from_c_still_stops_a_command():
    def interrupted():
        raise KeyboardInterrupt

    @cli.command
    def main(_):
        ctypes.CFUNCTYPE(None)(interrupted)()
        for _ in range(500):
            time.sleep(0.01)

    assert main([]) == 130


def test_a_second_sweep_is_kept_out(capsys):
    Path("study.toml").write_text("updates = 1")
    Path("out").mkdir()
    with disk.locked(Path("out")):
        assert run("sweep", "study.toml", "--out", "out") == 2
    assert "another process" in capsys.readouterr().err and not any(Path("out").iterdir())


def test_a_recorder_that_logged_nothing_can_try_again(grid):
    with pytest.raises(pg.InputError), pg.Recorder("mine", grid, pg.AverageReward()) as recorder:
        recorder.log(uniform(grid)[:2])
    with pg.Recorder("mine", grid, pg.AverageReward()) as recorder:
        recorder.log(uniform(grid))
    close(pg.load_run("mine").summary["objective"], -0.352)


def test_a_checkpoint_that_another_program_holds_does_not_end_the_run(monkeypatch):
    replace = os.replace

    def held(source, target):
        if Path(target).name == folder.CHECKPOINT and Path(target).exists():
            raise PermissionError
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    assert train("--out run") == 0
    saved = pg.load_run("run")
    close(saved.metric(saved.world, saved.policy()), saved.summary["objective"])


def test_an_old_terminal_gets_arrows_that_it_can_show(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert train("--env-kwargs layout=S.G") == 0
    assert b"> > G" in screen.buffer.getvalue()


def test_printed_values_keep_to_the_time_limit(capsys):
    """Each step pays 1, so two are worth 1 + γ."""
    Path("loop.csv").write_text("state,action,next state,probability,reward\n0,0,0,1,1")
    assert train("--env loop.csv --gamma 0.5 --time-limit 2") == 0
    assert "100%    1.5\n" in capsys.readouterr().out
