import csv
import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import pgtorch as pg
from pgtorch.commands.plotting import curves_of, read_series

from support import close, needs_sigkill, python, run

STUDY = """
env = "pgtorch/Garnet-v0"
init_scale = 1
updates = 6
seeds = 3
record = "minimal"

[grid]
optimizer = ["adam", "natural"]
env_kwargs.seed = { range = 2 }
"""


def sweep(text, *words):
    Path("study.toml").write_text(text)
    return run("sweep", "study.toml", *(words or ["--workers", 1]))


def results(out="runs/study"):
    with open(Path(out, "results.csv")) as file:
        return list(csv.DictReader(file))


def test_a_sweep_gives_the_runs_that_train_gives():
    assert sweep(STUDY, "--workers", 2) == 0
    rows = results()
    assert len(rows) == len({row["objective"] for row in rows}) == 12
    words = "--env pgtorch/Garnet-v0 --env-kwargs seed=1 --init-scale 1 --updates 6 --seed 2 --optimizer natural"
    assert run("train", *words.split(), "--record", "minimal", "--out", "alone") == 0
    assert Path("alone/metrics.csv").read_text() == Path("runs/study", rows[-1]["folder"], "metrics.csv").read_text()
    assert float(rows[-1]["gap"]) == pg.load_run("alone").summary["gap"]


def test_running_again_skips_resumes_and_refuses_another_study(capsys):
    study = 'gradient = "reinforce"\nupdates = 4\nseeds = 2\n'
    assert sweep(study) == 0
    first, finished = results(), Path("runs/study/seed-0/metrics.csv").stat().st_mtime_ns
    Path("runs/study/seed-1/summary.json").unlink()
    assert sweep(study) == 0 and "1 of them finished already" in capsys.readouterr().out
    assert results() == first and Path("runs/study/seed-0/metrics.csv").stat().st_mtime_ns == finished
    assert sweep(study.replace("4", "7")) == 0 and [row["updates"] for row in results()] == ["7", "7"]
    assert sweep(study + "lr = 1") == 2 and "another lr" in capsys.readouterr().err


def test_a_failed_run_costs_no_other_and_text_stays_text(capsys):
    Path("fussy.py").write_text(
        "def step(policy, record, name):\n"
        "    if record.update == 2 and name != 'fine' and record.pi[0, 0] == FIRST.setdefault(0, record.pi[0, 0]):\n"
        "        raise ValueError('no good')\n"
        "FIRST = {}\n"
    )
    study = 'optimizer = "fussy:step"\ninit_scale = 1\nupdates = 4\nseeds = 2\nrecord = "minimal"\n'
    assert sweep(study + '[grid]\noptimizer_kwargs.name = ["fine", "=1+1/$x$"]') == 1
    assert "1 of 4 runs failed" in capsys.readouterr().err
    assert [row["error"] for row in results()] == ["", "", "ValueError: no good", ""]
    assert results()[-1]["optimizer_kwargs.name"] == "'=1+1/$x$"
    assert run("plot", "runs", "--title", r"$\broken{$") == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing yet\n", "holds no settings"),
        ("updats = 5", "'updats'. Did you mean updates"),
        ("[grid]\ngama = [0.5]", "'gama'"),
        ('[grid]\nlr = [0.1, "fast"]', "lr must be a number"),
        ("[grid]\nlr = []", "grid.lr must be a list of at least one value"),
        ("[grid]\nlr = [1, 1.0]", "twice"),
        ("lr = [0.1, 0.2]", "under [grid]"),
        ("seeds = 1000\n[grid]\nenv_kwargs.seed = { range = 1000 }", "1,000,000 runs"),
        ("[grid]\nenv_kwargs.slip = [0, 7]", "env_kwargs.slip=7"),
    ],
)
def test_a_bad_study_is_named_before_anything_runs(text, message, capsys):
    assert sweep(text) == 2
    assert message in (error := capsys.readouterr().err) and "study.toml" in error and not Path("runs").exists()


MORTAL = """
import os, signal

def step(policy, record):
    policy.logits += record.gradient
    if record.update == 3 and os.path.exists("doomed"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@needs_sigkill
def test_dask_gives_the_same_results_when_a_worker_is_killed():
    Path("mortal.py").write_text(MORTAL)
    Path("maze.txt").write_text("S.X\n..G")
    study = 'env = "maze.txt"\ngradient = "reinforce"\noptimizer = "mortal:step"\nupdates = 8\nseeds = 2\n'
    study += "[grid]\ngamma = [0.5, 0.9]"
    assert sweep(study) == 0
    with ExitStack() as stack:

        def start(folder, *words):
            Path(folder).mkdir(exist_ok=True)
            command = python(
                "-m", "dask", *words, "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
            )
            process = subprocess.Popen(
                command, cwd=folder, stderr=subprocess.DEVNULL, env=os.environ | {"TMPDIR": os.path.abspath(folder)}
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        start("scheduler", "scheduler", "--port", 0, "--scheduler-file", "address.json")
        for _ in range(600):
            time.sleep(0.1)
            if (path := Path("scheduler/address.json")).exists() and path.read_text().strip().endswith("}"):
                break
        address = json.loads(path.read_text())["address"]
        doomed, _ = (start(name, "worker", address, "--no-nanny", "--nthreads", 1) for name in ("one", "two"))
        Path("one/doomed").touch()
        with Client(address) as client:
            client.wait_for_workers(2, timeout=60)
        assert sweep(study, "--scheduler", address, "--out", "remote") == 0
        assert doomed.poll() == -9
    assert results("remote") == results()
    for row in results():
        here, there = (pg.load_run(Path(out, row["folder"])) for out in ("runs/study", "remote"))
        assert (here.policy.logits == there.policy.logits).all()


class TestPlot:
    @pytest.fixture(autouse=True)
    def _study(self):
        assert sweep(STUDY) == 0

    def test_curves_are_means_with_students_interval(self):
        traces = read_series([Path("runs")], "update", "gap", relative=True)
        assert len(curves_of(traces, [])) == 4
        adam, natural = curves_of(traces, ["env_kwargs.seed"])
        assert (adam.label, natural.label) == ("optimizer = adam", "optimizer = natural")
        gaps = np.array([pg.load_run(Path("runs/study", row["folder"])).history["gap"] for row in results()[:6]])
        worlds = (gaps / gaps[:, :1]).reshape(2, 3, -1).mean(1)
        close(adam.mean, worlds.mean(0))
        close(adam.spread, 12.7062 * np.abs(worlds[0] - worlds[1]) / 2, rtol=1e-5)  # t(0.975) for one degree

    @pytest.mark.slow
    def test_relative_curves_keep_their_direction_and_exact_runs_have_no_steps(self):
        for gradient in ("exact", "reinforce"):
            assert run("train", "--gradient", gradient, "--updates", 5, "--out", f"both/{gradient}") == 0
        with pytest.warns(UserWarning, match="1 of the runs sampled no steps"):
            (trace,) = read_series([Path("both")], "env_steps", "objective", relative=True)
        assert trace.y[0] == -1 < trace.y[-1]

    @pytest.mark.slow
    def test_formats_and_errors(self, capsys):
        assert run("plot", "runs", "--log-x", "--log-y", "--out", "a.png", "a.pdf", "a.svg") == 0
        assert [Path(f"a.{kind}").read_bytes()[1:4] for kind in ("png", "pdf", "svg")] == [b"PNG", b"PDF", b"?xm"]
        for words, message in [
            ("--y gaps", "Did you mean gap"),
            ("--over sed", "sed"),
            ("--out a.doc", ".svg"),
            ("--x env_steps", "no environment"),
        ]:
            assert run("plot", "runs", *words.split()) == 2 and message in capsys.readouterr().err


def test_a_minimal_sweep_refuses_an_edited_map(capsys):
    study = 'env = "maze.txt"\ninit_scale = 1\nupdates = 2\nrecord = "minimal"\nseeds = '
    Path("maze.txt").write_text("S.X\n..G")
    assert sweep(study + "1") == sweep(study + "2") == 0
    Path("maze.txt").write_text("S..\n.XG")
    assert sweep(study + "3") == 2 and "another world" in capsys.readouterr().err


@pytest.mark.slow
def test_an_estimate_of_zero_counts_in_the_mean(capsys):
    Path("rare.py").write_text(
        "import gymnasium\n"
        "class Rare(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(1)\n"
        "    def reset(self, *, seed=None, options=None): super().reset(seed=seed); return 0, {}\n"
        "    def step(self, action): return 0, float(self.np_random.random() < 0.3), True, False, {}\n"
        "gymnasium.register('Rare-v0', Rare)\n"
    )
    assert (
        sweep('env = "rare:Rare-v0"\ngradient = "reinforce"\nepisodes = 1\nupdates = 1\nseeds = 10\nrecord = "minimal"')
        == 0
    )
    estimates = [float(row["estimate"]) for row in results()]
    assert set(estimates) == {0, 1} and f"10/10  {np.mean(estimates):g} ±" in capsys.readouterr().out


SLOW = """
import os, pathlib, time

def step(policy, record):
    policy.logits += record.gradient
    time.sleep(0.02)
    if record.update == 3:
        pathlib.Path(f"{os.getpid()}.training").touch()
"""


def wait_until(condition):
    for _ in range(900):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
@needs_sigkill
@pytest.mark.slow
def test_workers_save_and_let_go_when_their_sweep_ends(how):
    Path("slow.py").write_text(SLOW)
    Path("study.toml").write_text('optimizer = "slow:step"\nupdates = 100000\n[grid]\ngamma = [0.5, 0.6, 0.7, 0.8]')
    sweeping = subprocess.Popen(python("-m", "pgtorch.sweep", "study.toml", "--workers", 2), start_new_session=True)
    try:
        wait_until(lambda: len(list(Path().glob("*.training"))) == 2)
        sweeping.send_signal(signal.Signals[how])
        assert sweeping.wait(60) == (143 if how == "SIGTERM" else -9)
        wait_until(lambda: not list(Path("runs").rglob("seed-*/.lock")))
        runs = [pg.load_run(path.parent) for path in Path("runs").rglob("config.toml")]
        assert len(runs) == 2 and all(saved.policy.logits.any() and len(saved.history["gap"]) > 3 for saved in runs)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(sweeping.pid, signal.SIGKILL)


def test_a_control_character_splits_no_row():
    Path("named.py").write_text("def step(policy, record, name): pass")
    assert (
        sweep('optimizer = "named:step"\nupdates = 1\nrecord = "minimal"\n[grid]\noptimizer_kwargs.name = ["a\\r=3"]')
        == 0
    )
    assert [row["optimizer_kwargs.name"] for row in results()] == ["a\\r=3"]
