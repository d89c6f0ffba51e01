"""KL penalties and group estimators from the command line."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import pgtorch as pg

from support import close, run

TOKENS = "--env pgtorch/Tokens-v0 --gamma 1 "


def train(words, out="run"):
    assert run("train", *(TOKENS + words).split(), "--out", out) == 0
    return out


@pytest.mark.slow
def test_rloo_closes_the_gap_to_the_kl_optimum_on_ten_seeds():
    train("--gradient rloo --kl 0.1 --seeds 10 --record minimal")
    gaps = np.array([pg.load_run(f"run/seed-{seed}").history["gap"][[0, -1]] for seed in range(10)])
    # Each answer's reference chance is 3^−length, so a prompt is worth β ln(1 + p (e^(1/β) − 1)).
    chances = np.array([1 / 3, 4 / 27, 1 / 27])
    close(gaps[:, 0], [np.mean(0.1 * np.log1p(chances * np.expm1(10)) - chances)] * 10)
    assert (gaps[:, 1] > 0).all() and (gaps[:, 1] < 0.05 * gaps[:, 0]).all()


@pytest.mark.slow
def test_grpo_with_ppo_resumes_to_the_bit():
    words = (
        "--gradient grpo --gradient-kwargs kl_term=k3 group_size=4 --optimizer ppo --kl 0.1 --init-scale 1 --updates "
    )
    whole, part = train(words + "40", "whole"), train(words + "15")
    assert run("train", "--resume", part, "--updates", 40) == 0
    assert pg.load_run(whole).policy().equal(pg.load_run(part).policy())


@pytest.mark.slow
def test_the_reference_is_the_first_policy_or_another_runs_and_stays_with_the_run(capsys):
    first = pg.load_run(train("--init-scale 1 --updates 0", "first"))
    own = pg.load_run(train("--init-scale 1 --kl 5 --updates 50", "own"))
    assert "KL penalty 5" in capsys.readouterr().out
    close(own.history["objective"][0], first.history["objective"][0])
    train("--kl 5 --reference first --updates 20")
    shutil.rmtree("first")
    assert run("train", "--resume", "run", "--updates", 200) == 0 and run("evaluate", "run", "--episodes", 20) == 0
    close(pg.load_run("run").metric.reference, first.policy())
    close(pg.load_run("run").summary["objective"], own.summary["optimum"], 1e-9)
    assert run("train", "--config", "run/config.toml", "--reference", "own", "--out", "next") == 0
    close(pg.load_run("next").metric.reference, own.policy())


@pytest.mark.slow
def test_a_study_and_a_recorder_keep_the_reference():
    first = pg.load_run(train("--init-scale 1 --updates 0", "first"))
    Path("study.toml").write_text('env = "pgtorch/Tokens-v0"\nreference = "first"\nupdates = 5\n[grid]\nkl = [1, 2]')
    assert run("sweep", "study.toml", "--out", "study", "--workers", 1) == 0
    metric = pg.load_run("study/kl=2/seed-0").metric
    with pg.Recorder("mine", first.world, metric) as recorder:
        recorder.log(first.policy())
    for own in (metric, pg.load_run("mine").metric):
        close(own(first.world, first.policy()), pg.average_value(first.world, first.policy(), 0.9))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--reference other", "needs kl above 0"),
        ("--kl 1 --init-scale 1 --seeds 2", "each seed starts from another policy"),
        ("--gradient grpo --episodes 12", "multiple of group_size, 8"),
        ("--gradient grpo --sampler env", "samples its groups from a model"),
        ("--gradient rloo --optimizer natural", "gives none"),
    ],
)
def test_what_makes_no_sense_is_refused(words, message, capsys):
    assert run("train", *(TOKENS + words).split()) == 2
    assert message in " ".join(capsys.readouterr().err.split()) and not Path("runs").exists()


def test_token_observations_are_the_prompts_index_and_the_answer_so_far():
    env = gymnasium.make("pgtorch/Tokens-v0", observe="tokens", targets=[3, 5], length=4)
    mdp = pg.make_mdp(env)
    check_env(env.unwrapped, skip_render_check=True)
    assert env.reset(options={"state": mdp.state_names.index("5 =")})[0].tolist() == [1, 0, 0, 0]
    assert [env.step(token)[0].tolist() for token in (2, 1)] == [[1, 2, 0, 0], [1, 2, 1, 0]]
    state = mdp.state_names.index("5 = 2 + 1")
    assert list(mdp.observations[state]) == [1, 2, 1, 0]
    assert mdp.features[state].tolist() == [0, 1, 0, 0, 1, 0, 1, 0, 1, 0, 0]
    assert mdp.fingerprint() == pg.make_mdp("pgtorch/Tokens-v0", {"targets": [3, 5], "length": 4}).fingerprint()
    with pytest.raises(pg.InputError, match="state or tokens"):
        pg.make_mdp("pgtorch/Tokens-v0", {"observe": "words"})


@pytest.mark.parametrize(
    "words", ["--policy mlp --gradient rloo", "--policy linear --gradient reinforce --sampler env"]
)
@pytest.mark.slow
def test_a_run_on_token_observations_resumes_and_evaluates(words):
    words += " --env-kwargs observe=tokens --episodes 8 --updates "
    whole, part = train(words + "6", "whole"), train(words + "3")
    assert run("train", "--resume", part, "--updates", 6) == 0 and run("evaluate", part, "--episodes", 200) == 0
    saved = pg.load_run(part)
    assert saved.policy().equal(pg.load_run(whole).policy()) and saved.policy.features.shape[-1] in (9, 27)
    assert list(saved.observations[-1]) == [2, 2, 2]
