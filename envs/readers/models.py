"""From an environment to its exact MDP, by the first way that applies, and checked against its real `step`."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers

from pgtorch._runtime.callers import is_within
from pgtorch.envs.readers import minigrid
from pgtorch.envs.readers.blackjack import blackjack, is_blackjack, numbered_blackjack
from pgtorch.envs.readers.explore import Explored, explore
from pgtorch.envs.readers.generators import spare_generators
from pgtorch.envs.readers.matrices import lift_horizon, matrices_of, read_matrices
from pgtorch.envs.readers.numbered import Numbered, numbered_for_sampling
from pgtorch.envs.readers.tours import tour
from pgtorch.envs.readers.toy_text import Env, NoModel, check_interface, read_table
from pgtorch.envs.readers.verify import UnexpectedEnd, check_for_step_limit, verify
from pgtorch.envs.tabular import TabularEnv
from pgtorch.errors import InputError
from pgtorch.model.mdp import TabularMDP
from pgtorch.sampling.global_chance import seeded_globals

_HIDDEN = "its observations hide part of its state, or it draws from a generator that cannot be seen"
#: Wrappers that change no observation, reward or termination.
_PASSIVE = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
)


class Model(NamedTuple):
    mdp: TabularMDP | None
    numbered: Numbered | None = None  # how its observations become states, unless they are states
    note: str = ""  # why there is no MDP, or how it differs from the environment


@contextmanager
def borrowed(env: Env) -> Iterator[None]:
    """Step `env` without drawing it, and with a generator of its own, so that the user's stays as it was."""
    settings = vars(env.unwrapped)
    own: dict[str, Any] = {"render_mode": None, "_np_random": np.random.default_rng(0), "_np_random_seed": 0}
    own |= {"horizon": settings["horizon"]} if "horizon" in settings else {}
    before = {name: settings[name] for name in own if name in settings}
    settings.update(own)
    try:
        with spare_generators(env):
            yield
    finally:
        for name in own:
            del settings[name]
        settings.update(before)


def model_of(env: Env, name: str, seed: int = 0, initial: Any = None) -> Model:
    """With `initial`, a table need not say where episodes start."""
    layer: Any = env
    while isinstance(layer, gymnasium.Wrapper) and "P" not in dir(layer) and _is_passive(layer):
        layer = layer.env
    try:
        with seeded_globals(0):
            return _read(layer, seed, initial)
    except NoModel as error:
        return Model(None, None, f"{name} has no exact model: {error}")
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except Exception as error:  # a broken environment may raise anything
        if _is_ours(error):
            raise
        raise InputError(f"{name} raised {type(error).__name__}: {' '.join(str(error).split())}") from error


def _read(env: Env, seed: int, initial: Any) -> Model:
    if isinstance(env, TabularEnv) and (type(env).step, type(env).reset) == (TabularEnv.step, TabularEnv.reset):
        return Model(env.mdp)
    check_interface(env)
    if getattr(env.unwrapped, "fickle_passenger", False):
        raise NoModel("with fickle_passenger, whether the passenger will change their mind is hidden state.")
    if "P" in dir(env) and (mdp := _if_readable(NoModel, read_table, env, initial)):
        verify(env, mdp, "its table P does not match its `step`", initial is None)
        return Model(mdp)
    if is_blackjack(env):
        verify(numbered := numbered_blackjack(env), mdp := blackjack(env), "its rules are not those that pgtorch knows")
        return Model(mdp, numbered)
    if matrices := matrices_of(env.unwrapped):
        limit = lift_horizon(env.unwrapped)
        if found := _if_readable(InputError, read_matrices, env, matrices, initial):
            verify(found[1], found[0], "its transition matrix does not match its `step`", initial is None)
            note = f"Its horizon of {limit} steps is a time limit, and no part of the model." if limit else ""
            return Model(found[0], found[1], note)
    if isinstance(env, gymnasium.Wrapper) and minigrid.is_minigrid(env):
        raise NoModel(
            f"the wrapper {type(env).__name__} may change what the Minigrid world inside it does. "
            "Pass `env.unwrapped` if it changes nothing."
        )
    explored = minigrid.NumberedMinigrid(env, seed) if minigrid.is_minigrid(env) else Explored(env)
    mdp = explore(explored)
    try:
        tour(verify(explored, mdp, _HIDDEN))
    except UnexpectedEnd as error:
        check_for_step_limit(explored, mdp, error.steps)
        raise
    return Model(mdp, explored, minigrid.NOTE.format(seed=seed) if minigrid.is_minigrid(env) else "")


def _if_readable(refusal: type[InputError], read: Callable[..., Any], *arguments: Any) -> Any:
    """None for a table or matrices in a form of their own, so that the environment is explored instead."""
    try:
        return read(*arguments)
    except InputError as error:
        if not isinstance(error, refusal):  # it can be read, and is wrong
            raise
    except (TypeError, ValueError, LookupError):
        pass
    return None


def _is_ours(error: Exception) -> bool:
    """Whether it was raised while none of the environment's code was running."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(is_within(module, ("pgtorch", "numpy", "scipy", "torch", "contextlib")) for module in modules)


def numbering_of(env: Env) -> tuple[Numbered | None, str]:
    """How to sample an environment with no model, and any note on that."""
    if isinstance(env.observation_space, gymnasium.spaces.Discrete):
        return None, ""
    if is_blackjack(env.unwrapped) and env.observation_space is env.unwrapped.observation_space:
        return numbered_blackjack(env), ""
    return numbered_for_sampling(env)


def _is_passive(wrapper: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    kind = type(wrapper)
    return kind in _PASSIVE or (kind.step, kind.reset) == (gymnasium.Wrapper.step, gymnasium.Wrapper.reset)
