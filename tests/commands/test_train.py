import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import pgtorch as pg
from pgtorch.commands.cli import quoted

from support import ROOT, close, python, run

# Shiyu Zhao, Mathematical Foundations of Reinforcement Learning, figure 3.4(a).
OPTIMAL_VALUES = [
    "5.8 5.6 6.2 6.5 5.8",
    "6.5 7.2 8.0 7.2 6.5",
    "7.2 8.0 10.0 8.0 7.2",
    "8.0 10.0 10.0 10.0 8.0",
    "7.2 9.0 10.0 9.0 8.1",
]

RANDOM_WORLD = """
import gymnasium

class Coin(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert not hasattr(action, "requires_grad")
        return 0, float(self.np_random.normal() < (-0.8, 0.8)[action]), True, False, {}

gymnasium.register("Coin-v0", Coin)
"""


def train(words, out="run"):
    assert run("train", *words.split(), "--out", out) == 0
    return pg.load_run(out)


def test_with_no_flags(capsys):
    assert run("train") == 0
    (folder,), printed = Path("runs").iterdir(), " ".join(capsys.readouterr().out.split())
    assert all(row in printed for row in OPTIMAL_VALUES) and "tensorboard --logdir runs" in printed
    summary, history = json.loads((folder / "summary.json").read_text()), pg.load_run(folder).history
    close([summary["objective"], summary["optimum"], history["objective"][-1]], 7.799360, 1e-6)
    assert (summary["format"], summary["updates"], history["update"][-1]) == (1, 1000, 1000)
    close([history[name][0] for name in ("average_value", "average_reward", "entropy")], [-3.52, -0.352, math.log(5)])
    names = {
        "config.toml",
        "metrics.csv",
        "summary.json",
        "checkpoint.safetensors",
        "policy.png",
        "world.npz",
        "events.out",
    }
    assert {".".join(path.name.split(".")[:2]) for path in folder.iterdir()} == names


@pytest.mark.slow
def test_garbage_is_still_collected_after_a_command_has_loaded_its_modules():
    script = "import gc, pgtorch.plot; pgtorch.plot.main(['missing']); print(gc.isenabled(), gc.get_freeze_count() > 0)"
    assert subprocess.run(python("-c", script), capture_output=True, text=True).stdout.split() == ["True", "True"]


def test_help_and_importing_load_no_heavy_package():
    script = "import sys, pgtorch.train, pgtorch.sweep, pgtorch.commands.sweeping; sys.exit('torch' in sys.modules)"
    assert subprocess.run(python("-c", script)).returncode == 0
    assert (
        "--trace-decay"
        in subprocess.run(python("-m", "pgtorch", "train", "--help"), capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gamma 1.5", "gamma must be a finite number from 0 to 1"),
        ("--lr nan", "lr must be a finite number"),
        ("--updates -1", "updates must be"),
        ("--weights 25", "from 0 to 24"),
        ("--weights stationary --gamma 1", "need gamma < 1"),
        ("--gamma 1", "average reward"),
        ("--env Nowhere-v0", "Nowhere"),
        ("--env-kwargs layout=.../..", "2 cells"),
        ("--env-kwargs slip", "KEY=VALUE"),
        ("--env-kwargs slip=0.1 --env-kwargs layout=cliff", "--env-kwargs is given 2 times"),
        ("--env FrozenLake-v1 --env-kwargs is_slippery=no", "must be true or false"),
        ("--env CartPole-v1 --gradient reinforce", "finitely many"),
        ("--gradient pgtorch:reinforce --gradient-kwargs horizn=5", "unexpected keyword argument 'horizn'"),
        ("--env Taxi-v4 --env-kwargs fickle_passenger=True", "--gradient reinforce"),
        ("--optimizer adamw", "module:name"),
        ("--optimizer-kwargs momentum=0.9", "momentum"),
        ("--optimizer-kwargs maximize=false", "maximize"),
        ("--gradient nowhere:thing", "cannot load nowhere:thing"),
        ("--gradient math:sqrt", "math:sqrt"),
        ("--gradient pgtorch:reinforce --optimizer natural", "would be ignored"),
        ("--gradient reinforce --metric reward --gradient-kwargs discount_steps=false", "fixed weights"),
        ("--gradient reinforce --sampler env --weights uniform", "initial or stationary"),
        ("--config missing.toml", "missing.toml"),
        ("--resume nowhere", "not a run"),
        ("--resume nowhere --lr 1", "not --lr"),
        ("--policy mlp --policy-kwargs hidden=1000000000000", "GB to train"),
        ("--seeds 0", "seeds must be"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(words, message, capsys):
    assert run("train", *words.split()) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_a_run_is_never_overwritten(capsys):
    train("--updates 1 --record minimal")
    before = {path.name: path.read_bytes() for path in Path("run").iterdir()}
    assert set(before) == {"config.toml", "metrics.csv", "summary.json"}
    assert run("train", "--out", "run") == 2 and "already holds a run" in capsys.readouterr().err
    assert before == {path.name: path.read_bytes() for path in Path("run").iterdir()}


def test_a_config_repeats_its_run_and_flags_win():
    first = train("--env FrozenLake-v1 --env-kwargs map_name=None --gradient reinforce --updates 5 --record minimal")
    train("--config run/config.toml", "again")
    other = train("--config run/config.toml --seed 1 --env-kwargs is_slippery=False --optimizer sgd", "other")
    assert Path("run/metrics.csv").read_text() == Path("again/metrics.csv").read_text()
    assert other.config.env_kwargs == first.config.env_kwargs | {"is_slippery": False}
    assert (other.config.seed, other.config.updates) == (1, 5)


@pytest.mark.parametrize(
    ("text", "message"), [("gama = 0.5", "Did you mean gamma"), ('updates = "9"', "whole number"), ("lr = ", "TOML")]
)
def test_a_bad_config_is_named(text, message, capsys):
    Path("mine.toml").write_text("\ufeff" + text)
    assert run("train", "--config", "mine.toml") == 2
    assert message in (error := capsys.readouterr().err) and "mine.toml" in error


@pytest.mark.parametrize(
    ("world", "warns"), [("CliffWalking-v1", True), ("FrozenLake-v1", False), ("pgtorch/GridWorld-v0", False)]
)
def test_it_warns_when_standing_still_is_optimal(world, warns, capsys):
    train(f"--env {world} --metric reward --updates 1 --record minimal")
    assert ("standing still" in capsys.readouterr().err) == warns


def test_users_text_cannot_steer_the_terminal(capsys):
    Path(name := "[red]\x1b[2J.txt").write_text("S.G")
    assert run("train", "--env", name, "--updates", 1, "--record", "minimal") == 0
    assert "[red]\\x1b[2J.txt" in capsys.readouterr().out


@pytest.mark.slow
def test_the_short_corridor_by_a_linear_policy(capsys):
    """Sutton and Barto, example 13.1: the best aliased policy goes right with chance 2 − √2."""
    words = "--env pgtorch/ShortCorridor-v0 --gamma 1 --policy linear --updates 500"
    close(train(words).policy()[:, 1], 2 - math.sqrt(2), 1e-9)
    assert "tabular optimum" in capsys.readouterr().out
    close(train(words + " --gradient reinforce --episodes 256", "sampled").policy()[:, 1], 2 - math.sqrt(2), 0.04)


@pytest.mark.parametrize(
    "words",
    [
        "--policy mlp --updates 300",
        "--policy linear --optimizer natural --updates 100",
        "--entropy 0.1 --gradient reinforce --updates 300",
        "--gradient reinforce --optimizer natural --updates 300",
        "--gradient reinforce --optimizer natural --updates 300 --metric reward",
        "--gradient reinforce --optimizer natural --env FrozenLake-v1 --gamma 0.99",
        "--gradient reinforce --optimizer natural --env FrozenLake-v1 --metric reward",
        "--env MiniGrid-DoorKey-5x5-v0 --updates 300",
    ],
)
def test_it_learns(words):
    gaps = train(words + " --record minimal").history["gap"]
    assert -1e-9 < gaps[-1] < 0.1 * gaps[0]


@pytest.mark.slow
def test_a_world_with_no_model_trains_through_its_step(capsys):
    Path("coin.py").write_text(RANDOM_WORLD)
    saved = train("--env coin:Coin-v0 --gradient reinforce --updates 60")
    assert "normal" in capsys.readouterr().out
    assert saved.policy()[0, 1] > 0.9 and saved.world is None and saved.summary["gap"] is None
    assert np.isnan(saved.history["objective"]).all() and saved.history["env_steps"][-1] == 60 * 64
    assert run("train", "--resume", "run", "--updates", 61) == 0
    assert run("evaluate", "run") == 0 and "no model" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        "--gradient reinforce",
        "--gradient reinforce --metric reward --optimizer natural --env FrozenLake-v1",
        "--init-scale 60 --metric reward --entropy 0.1",
        "--init-scale 1 --optimizer natural --weights stationary",
        "--policy mlp --gradient reinforce",
    ],
)
@pytest.mark.slow
def test_a_seed_in_a_batch_is_the_same_seed_alone(words):
    words += " --updates 25 --record minimal"
    assert run("train", *words.split(), "--seeds", 5, "--seed", 2, "--out", "batch") == 0
    train(words + " --seed 5")
    assert Path("batch/seed-5/metrics.csv").read_text() == Path("run/metrics.csv").read_text()
    assert Path("batch/seed-5/metrics.csv").read_text() != Path("batch/seed-4/metrics.csv").read_text()


def test_seeds_that_would_be_the_same_are_warned_of(capsys):
    assert run("train", "--seeds", 2, "--updates", 1, "--record", "minimal") == 0
    assert "same run" in capsys.readouterr().err


def test_own_methods_log_and_resume_and_opening_their_run_imports_nothing(monkeypatch):
    for name in ("own_estimator.py", "own_update.py"):
        shutil.copy(ROOT / "examples" / name, name)
    words = "--gradient own_estimator:leave_one_out --gradient-kwargs horizon=40 --optimizer own_update:Momentum"
    whole = train(words + " --updates 30", "whole")
    train(words + " --updates 12")
    assert run("train", "--resume", "run", "--updates", 30) == 0
    monkeypatch.setattr("importlib.import_module", None)
    assert torch.equal(pg.load_run("run").policy.logits, whole.policy.logits)
    assert whole.history["gap"][-1] < 0.7 * whole.history["gap"][0] and whole.history["gradient_cosine"].mean() > 0.2


def test_ctrl_c_does_not_wait_for_a_long_update(capsys):
    Path("endless.py").write_text(
        "import signal, pgtorch\n"
        "def estimate(mdp, pi, metric, *, generator):\n"
        "    trained = bool(pi.std() > 1e-9)\n"
        "    if trained: signal.raise_signal(signal.SIGINT)\n"
        "    return pgtorch.reinforce(mdp, pi, metric, episodes=10**11 if trained else 8, generator=generator)\n"
    )
    assert run("train", "--gradient", "endless:estimate", "--out", "my run") == 130
    assert "--resume 'my run'" in capsys.readouterr().err and pg.load_run("my run").policy is not None


@pytest.mark.parametrize(("path", "word"), [(r"C:\runs\a-1", r"C:\runs\a-1"), (r"my runs\a&b", r'"my runs\a&b"')])
def test_printed_commands_suit_cmd_exe(path, word, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        assert quoted(path) == word


@pytest.mark.slow
def test_a_reader_that_has_gone_loses_no_run():
    words = python("-m", "pgtorch.train", "--updates", 3, "--record", "minimal", "--out", "run")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert b"pipe" not in child.stderr.read()
    assert child.returncode == 0 and pg.load_run("run").summary


def test_a_name_that_is_not_utf_8_gets_a_message(capsys):
    Path(name := os.fsdecode(b"caf\xe9.txt")).write_text("S.G")
    assert run("train", "--env", name, "--out", "run") == 2
    assert "is not UTF-8" in capsys.readouterr().err and not Path("run").exists()


def test_settings_that_exact_gradients_ignore_are_warned_of(capsys):
    train("--episodes 5 --horizon 9 --updates 1 --record minimal")
    assert "ignore episodes and horizon" in capsys.readouterr().err


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_gradients_norm_at_any_scale(scale):
    """One state and two actions at γ = 0.5: the gradient is (½, −½) times the reward."""
    np.savez("bandit.npz", transitions=np.ones((1, 2, 1)), rewards=[[scale, 0]])
    history = train("--env bandit.npz --gamma 0.5 --updates 0 --record minimal").history
    close(history["gradient_norm"] / scale, 0.5**0.5)


def test_advice_is_given_only_where_it_is_known_to_apply(capsys):
    train("--updates 3 --record minimal", "falling")
    assert "more --updates" in capsys.readouterr().out
    train("--updates 3 --lr 0 --policy mlp --record minimal", "still")
    assert not re.search("more --updates|natural|need not reach", capsys.readouterr().out)


@pytest.mark.parametrize("world", ["", "--env FrozenLake-v1 --gamma 0.99"])
@pytest.mark.slow
def test_a_network_learns_by_reinforce_for_each_of_ten_seeds(world):
    words = f"{world} --gradient reinforce --policy mlp --seeds 10 --record minimal --out runs"
    assert run("train", *words.split()) == 0
    gaps = np.array([pg.load_run(path).history["gap"] for path in Path("runs").iterdir()])
    assert len(gaps) == 10 and (gaps[:, -1] <= 0.1 * gaps[:, 0]).all()


def test_plain_ascent_loads_neither_a_compiler_nor_an_optimisation_library():
    script = (
        "import sys, pgtorch.train; code = pgtorch.train.main('--optimizer sgd --updates 2 --record minimal'.split()); "
        "sys.exit(code or ' '.join({'torch._dynamo', 'scipy.optimize'} & set(sys.modules)) or 0)"
    )
    subprocess.run(python("-c", script), check=True)


def test_a_run_that_pytorchs_sgd_began_goes_on_the_same(monkeypatch):
    words = ["--optimizer", "sgd", "--init-scale", 1, "--no-compile"]
    assert run("train", *words, "--updates", 8, "--record", "minimal", "--out", "whole") == 0
    with monkeypatch.context() as patch:
        patch.setattr("pgtorch.experiments.parts.SGD", torch.optim.SGD)
        assert run("train", *words, "--updates", 4, "--out", "parts") == 0
    assert run("train", "--resume", "parts", "--updates", 8) == 0
    assert Path("whole/metrics.csv").read_text() == Path("parts/metrics.csv").read_text()
