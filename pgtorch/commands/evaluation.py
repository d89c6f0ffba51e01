"""Playing a saved policy through the real `step`."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.agents.stepped import choose, lift_time_limit
from pgtorch.analysis.significance import p_value_above_zero
from pgtorch.cli import say, table
from pgtorch.commands.intervals import half_width
from pgtorch.disk import replacing
from pgtorch.envs.readers.sources import World, is_file
from pgtorch.envs.readers.toy_text import Env, discrete
from pgtorch.envs.readers.verify import Witness
from pgtorch.errors import InputError, check_count
from pgtorch.estimators.trace import default_horizon
from pgtorch.experiments.saved import trained_policy, world_of
from pgtorch.mdp import TabularMDP
from pgtorch.metrics import AverageReward, AverageValue
from pgtorch.objectives.protocol import Objective

_LONGEST_DEFAULT, _FRAMES = 5000, 200


def _steps(
    env: Env, pi: Tensor, random: np.random.Generator, witness: Witness | None = None
) -> Iterator[tuple[float, bool, bool]]:
    """The reward, termination and truncation of each step of one episode, once `env` has been seeded."""
    first_state, first_action = (
        discrete(env.observation_space, "observations")[1],
        discrete(env.action_space, "actions")[1],
    )
    rows, (observation, _), over = pi.numpy(), env.reset(), False
    while not over:
        state = int(observation) - first_state
        action = int(choose(rows[state].cumsum(), random.random()))
        observation, reward, terminated, truncated, _ = env.step(action + first_action)
        if witness:
            witness.see(state * rows.shape[1] + action, int(observation) - first_state, reward, terminated)
        over = terminated or truncated
        yield float(reward), terminated, truncated


def _seeded(env: Env, seed: int) -> np.random.Generator:
    own, actions = map(int, np.random.SeedSequence(seed).generate_state(2))
    env.reset(seed=own)
    return np.random.default_rng(actions)


def _exact_sum(mdp: TabularMDP, pi: Tensor, gamma: float, steps: int) -> float:
    """E Σ_{t<steps} γᵗ R_{t+1} from the start distribution."""
    table_, total = mdp.table, 0.0
    chance, present = pi.numpy().ravel()[mdp.pair] * table_.probability, table_.initial
    for t in range(steps):
        flow = present[mdp.state] * chance
        total += gamma**t * float((flow * table_.reward).sum())
        present = np.bincount(mdp.next_state, flow * ~mdp.terminated, mdp.n_states)
        present += mdp.restarts * flow[mdp.terminated].sum() * table_.initial
    return total


def _rules_out(returns: Array, expected: float, reach: float) -> bool:
    """Whether sampled returns, none of which could be further than `reach` from 0, cannot have this mean."""
    errors = (returns - expected) * np.sign(returns.mean() - expected) - 1e-6 * reach
    return p_value_above_zero(errors, -2 * reach) < 1e-7


def evaluate(run: Path, episodes: int, horizon: int | None, seed: int, gif: Path | None) -> None:
    episodes, seed = check_count("episodes", episodes, 2), check_count("seed", seed, 0)
    if gif is not None and (gif.suffix.lower() != ".gif" or not gif.parent.is_dir()):
        raise InputError(f"--gif must name a .gif file in a folder that exists, not {gif}.")
    saved, pi = trained_policy(run)
    settings, long_run = saved.config, saved.config.metric == "reward" or saved.config.weights == "stationary"
    metric: Objective = AverageReward() if long_run else AverageValue(settings.gamma)
    horizon = min(default_horizon(metric), _LONGEST_DEFAULT) if horizon is None else check_count("horizon", horizon)
    world = world_of(run, settings, real=True)
    if gif is not None:
        _save_gif(world, pi, seed, gif)
    env = world.make_env()
    limit, random, gamma = lift_time_limit(env), _seeded(env, seed), 1.0 if long_run else settings.gamma

    wrong = f"the model of {settings.env} is wrong, and so are the run's exact values"
    witness = Witness(env, world.mdp, wrong) if world.mdp and not is_file(settings.env) else None

    def sampled(values: Array) -> str:
        return f"{values.mean():.6g} ± {half_width(values):.2g}"

    def exact(steps: int | None) -> str:
        if world.mdp is None:
            return "no model"
        if steps is None:
            return f"{float(metric(world.mdp, pi)):.6g}"
        total = _exact_sum(world.mdp.continuing() if long_run else world.mdp, pi, gamma, steps)
        return f"{total / steps if long_run else total:.6g}"

    whole, limited, lengths, ended = (np.zeros(episodes) for _ in range(4))
    for episode in range(episodes):
        games = (_steps(env, pi, random, witness) for _ in (itertools.count() if long_run else [0]))
        rewards, terminated, _ = np.array(list(itertools.islice(itertools.chain.from_iterable(games), horizon))).T
        paid = rewards * gamma ** np.arange(len(rewards))
        whole[episode], limited[episode] = paid.mean() if long_run else paid.sum(), paid[:limit].sum()
        lengths[episode], ended[episode] = len(paid), terminated[-1]

    if witness:
        witness.check_rates()
        expected = _exact_sum(witness.mdp.continuing() if long_run else witness.mdp, pi, gamma, horizon)
        reach = float(np.abs(witness.mdp.table.reward).max() * (gamma ** np.arange(horizon)).sum())
        if _rules_out(whole * (horizon if long_run else 1), expected, reach):
            raise InputError(f"{wrong}: it gives {exact(horizon)}, but the environment paid {sampled(whole)}.")

    notes = [world.note] if world.note else []
    if long_run:
        say(f"{settings.env}: reward per step, over {episodes:,} trajectories of {horizon:,} steps with restarts")
        rows = [[f"first {horizon:,} steps", sampled(whole), exact(horizon)], ["long run", "", exact(None)]]
        notes.append("The first steps differ from the long run by the time that it takes to settle.")
        if settings.metric == "value":
            notes.append("The run's objective is the long-run figure over 1 − gamma.")
        if limit:
            notes.append(f"The environment's time limit of {limit} steps is no part of the metric, and was lifted.")
    else:
        say(f"{settings.env}: return at gamma {gamma:.12g}, over {episodes:,} episodes from the start distribution")
        rows = [["no time limit", sampled(whole), exact(None)]]
        if (cut := 1 - ended.mean()) * gamma**horizon > 1e-6:
            rows = [["no time limit", "", exact(None)], [f"first {horizon:,} steps", sampled(whole), exact(horizon)]]
            notes.append(f"{cut:.1%} of the episodes were cut before their end. A longer --horizon cuts fewer.")
        if limit and limit <= horizon:
            rows.append([f"time limit of {limit}", sampled(limited), exact(limit)])
            notes.append(
                f"The environment's time limit would cut {np.mean((lengths > limit) | (ended == 0)):.1%} of these "
                "episodes short. It is no part of the metric, so that row leaves out what they earn later."
            )
        if settings.weights != "initial":
            notes.append(
                f"The run's objective has the weights {settings.weights}, but the environment chooses the start."
            )
    if ":" in settings.metric:
        notes.append(f"The run's own objective, {settings.metric}, is not what the environment pays.")
    elif settings.entropy:
        notes.append("The run's objective includes an entropy bonus, which the environment does not pay.")
    say("\n".join(["", table(["", "sampled (95% interval)", "exact"], rows), "", *notes]).rstrip())
    if gif is not None:
        say(f"Saved {gif}")


def _save_gif(world: World, pi: Tensor, seed: int, path: Path) -> None:
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame draws off screen
        os.environ.setdefault(driver, "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if "rgb_array" not in world.make_env().metadata.get("render_modes", ()):
        raise InputError("this environment does not render as rgb_array, so it cannot be saved as a GIF.")
    env = world.make_env(render_mode="rgb_array")
    try:
        _seeded(env, seed)
        env.reset()  # to draw the first state; seeding again brings the episode back to it
        frames = [env.render()]
        frames += [env.render() for _ in itertools.islice(_steps(env, pi, _seeded(env, seed)), _FRAMES)]
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"cannot draw this environment: {error}") from None
    first, *rest = (Image.fromarray(np.asarray(frame)) for frame in frames)
    with replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=250, loop=0)
