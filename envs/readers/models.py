"""From an environment to its exact MDP, by the first way that applies, and checked against its real `step`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium import wrappers

from pgtorch._runtime.callers import is_within
from pgtorch.envs.readers import minigrid
from pgtorch.envs.readers.blackjack import blackjack, is_blackjack, numbered_blackjack
from pgtorch.envs.readers.explore import HiddenState, explore, users_frames
from pgtorch.envs.readers.generators import borrowed
from pgtorch.envs.readers.matrices import lift_horizon, matrices_of, read_matrices
from pgtorch.envs.readers.numbered import Numbered, key_of, numbered_for_sampling
from pgtorch.envs.readers.tours import tour
from pgtorch.envs.readers.toy_text import Env, NoModel, check_interface, read_table
from pgtorch.envs.readers.verify import Mismatch, check_same, verify
from pgtorch.envs.tabular import TabularEnv
from pgtorch.errors import InputError
from pgtorch.model.mdp import TabularMDP

_HIDDEN = "its observations hide part of its state, or it has chance, in compiled code or outside the process"
_UNLIKE = "its table does not match its `step`"
_MOST_RUNS = 200_000  # of `step`, to confirm a table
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


def model_of(env: Env, name: str, seed: int = 0, initial: Any = None) -> Model:
    """With `initial`, a table need not say where episodes start."""
    layer: Any = env
    while isinstance(layer, gymnasium.Wrapper) and "P" not in dir(layer) and _is_passive(layer):
        layer = layer.env
    if isinstance(layer, TabularEnv) and (type(layer).step, type(layer).reset) == (TabularEnv.step, TabularEnv.reset):
        return Model(layer.mdp, numbering_of(layer)[0])
    try:
        with borrowed(layer):
            return _read(layer, seed, initial)
    except NoModel as error:
        return Model(None, None, f"{name} has no exact model: {error}")
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except Exception as error:  # a broken environment may raise anything
        if not users_frames(error):
            raise
        raise InputError(f"{name} raised {type(error).__name__}: {' '.join(str(error).split())}") from error


def _read(env: Env, seed: int, initial: Any) -> Model:
    check_interface(env)
    if getattr(env.unwrapped, "fickle_passenger", False):
        raise NoModel("with fickle_passenger, whether the passenger will change their mind is hidden state.")
    if is_blackjack(env):
        verify(numbered := numbered_blackjack(env), mdp := blackjack(env), "its rules are not those that pgtorch knows")
        return Model(mdp, numbered)
    if not minigrid.is_minigrid(env):
        try:
            model = _published(env, initial)
        except Mismatch as mismatch:  # its `step` has the last word
            return _explored(env)._replace(note=f"The environment was explored, since {mismatch}")
        return model or _explored(env)
    if isinstance(env, gymnasium.Wrapper):
        raise NoModel(
            f"the wrapper {type(env).__name__} may change what the Minigrid world inside it does. "
            "Pass `env.unwrapped` if it changes nothing."
        )
    world = minigrid.NumberedMinigrid(env, seed)
    tour(verify(world, mdp := world.explore(), _HIDDEN))
    return Model(mdp, world, minigrid.NOTE.format(seed=seed))


def _published(env: Env, initial: Any) -> Model | None:
    """By its table or its matrices, if it has any. It raises `Mismatch` unless `step` and `reset` follow them."""
    if "P" in dir(env) and (mdp := _if_readable(NoModel, read_table, env, initial)):
        model = Model(mdp)
    elif matrices := matrices_of(env.unwrapped):
        limit = lift_horizon(env.unwrapped)
        if not (found := _if_readable(InputError, read_matrices, env, matrices, initial)):
            return None
        mdp, numbered = found
        note = f"Its horizon of {limit} steps is a time limit, and no part of the model." if limit else ""
        model = Model(mdp, numbered, note)
    else:
        return None
    if not _is_gymnasiums(env) and (explored := _confirming(model.numbered or env)):
        check_same(explored, mdp, initial is None)
    verify(model.numbered or env, mdp, _UNLIKE, initial is None)
    return model


def _confirming(env: Env) -> TabularMDP | None:
    """None if it cannot be explored quickly, so that only sampling can check its table."""
    try:
        return explore(Numbered(env), _MOST_RUNS)[0]
    except HiddenState:
        raise
    except NoModel:
        return None


def _explored(env: Env) -> Model:
    mdp, has_more_state = explore(numbered := Numbered(env))
    witness = verify(numbered, mdp, _HIDDEN)
    if has_more_state:
        tour(witness)
    return Model(mdp, numbered)


def _is_gymnasiums(env: Env) -> bool:
    methods = env.step, env.reset
    return not isinstance(env, gymnasium.Wrapper) and all(is_within(m.__module__, ("gymnasium",)) for m in methods)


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


def numbering_of(env: Env) -> tuple[Numbered | None, str]:
    """How to sample an environment with no model, and any note on that."""
    if isinstance(env.observation_space, gymnasium.spaces.Discrete):
        return None, ""
    is_unchanged = env.observation_space is env.unwrapped.observation_space
    if is_unchanged and is_blackjack(env.unwrapped):
        return numbered_blackjack(env), ""
    if is_unchanged and isinstance(env.unwrapped, TabularEnv):
        return Numbered(env).count(map(key_of, env.unwrapped.mdp.observations)), ""
    return numbered_for_sampling(env)


def _is_passive(wrapper: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    kind = type(wrapper)
    return kind in _PASSIVE or (kind.step, kind.reset) == (gymnasium.Wrapper.step, gymnasium.Wrapper.reset)
