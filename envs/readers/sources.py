"""From whatever names a world (an id, an environment, a file) to its MDP."""

import copy
import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from pgtorch.envs.readers import minigrid
from pgtorch.envs.readers.explore import Numbered, explore
from pgtorch.envs.readers.files import read_arrays, read_map
from pgtorch.envs.readers.tours import tour
from pgtorch.envs.readers.toy_text import Env, NoModel, check_interface, discrete, read_table
from pgtorch.envs.readers.verify import verify
from pgtorch.envs.tabular import TabularEnv
from pgtorch.errors import InputError, check_count
from pgtorch.mdp import TabularMDP

_MAPS = (".txt", ".csv", ".tsv")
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


@dataclass(frozen=True)
class World:
    """A world as a run sees it. `make_env(**options)` gives a real environment that observes state numbers."""

    mdp: TabularMDP | None
    shape: tuple[int, int]  # states and actions
    make_env: Callable[..., Env]
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # with whatever was drawn at random pinned
    note: str = ""  # why there is no MDP, or how it differs from the environment

    @property
    def allowed(self) -> Any:
        return None if self.mdp is None else self.mdp.mask

    @staticmethod
    def of(mdp: TabularMDP, env_kwargs: Mapping[str, Any]) -> "World":
        def make_env(render_mode: str | None = None) -> Env:
            return TabularEnv(mdp, render_mode)

        return World(mdp, (mdp.n_states, mdp.n_actions), make_env, dict(env_kwargs))


def make_mdp(source: str | os.PathLike[str] | Env, env_kwargs: Mapping[str, Any] | None = None) -> TabularMDP:
    """The MDP of a Gymnasium id or environment, a map (`.txt`, `.csv`, `.tsv`) or an `.npz` file.

    A table `P` is checked against the real `step`, and a deterministic environment without one is explored.
    Either way an environment that you pass is stepped, so reset it afterwards.
    """
    if isinstance(source, gymnasium.Env):
        if env_kwargs:
            raise InputError("env_kwargs apply to an id or a map, not to an environment that is already made.")
        name = source.spec.id if source.spec else type(source.unwrapped).__name__
        with _borrowed(source):
            mdp, _, note = _model(source, name, 0)
    else:
        world = open_world(source, env_kwargs or {})
        mdp, note = world.mdp, world.note
    if mdp is None:
        raise NoModel(note)
    if note:
        warnings.warn(note, stacklevel=2)
    return mdp


def is_file(source: str | os.PathLike[str]) -> bool:
    return Path(source).suffix.lower() in (*_MAPS, ".npz")


def open_world(source: str | os.PathLike[str], env_kwargs: Mapping[str, Any]) -> World:
    """The world of an id or a file, with or without a model."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a world is a Gymnasium id, an environment or a file's name, not {type(source).__name__}.")
    name, kwargs = os.fspath(source), dict(env_kwargs)
    if Path(name).suffix.lower() == ".npz":
        if kwargs:
            raise InputError(f"{name} is a finished MDP, which takes no env_kwargs.")
        return World.of(read_arrays(Path(name)), kwargs)
    if is_file(name):
        if "layout" in kwargs:
            raise InputError(f"{name} is the layout, so env_kwargs cannot give another.")
        grid: Any = _make("pgtorch/GridWorld-v0", {**kwargs, "layout": read_map(Path(name))}, name)
        return World.of(grid.unwrapped.mdp, kwargs)
    if os.path.isfile(name):
        raise InputError(f"{name} is not a kind of file that holds a world: use {', '.join(_MAPS)} or .npz.")

    own, seed = {key: value for key, value in kwargs.items() if key != "render_mode"}, 0
    if name.startswith(("MiniGrid-", "BabyAI-")):
        _import_minigrid()
        seed = check_count("seed", own.pop("seed", 0), 0)
    env = _make(name, own, name)
    for key, parameter in inspect.signature(type(env.unwrapped)).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(own.get(key), str):  # any text would count as true
            raise InputError(f"{key} of {name} must be true or false, not the text {own[key]!r}.")
    if "map_name" in kwargs and kwargs["map_name"] is None and kwargs.get("desc") is None:
        del kwargs["map_name"]  # FrozenLake has drawn a map, and each new instance would draw another
        del own["map_name"]
        own["desc"] = kwargs["desc"] = ["".join(row) for row in env.get_wrapper_attr("desc").astype(str)]
    mdp, numbered, note = _model(env, name, seed)

    def make_env(**options: Any) -> Env:
        made = _make(name, {**own, **options}, name)
        if numbered is None:
            return made
        twin = minigrid.NumberedMinigrid(made, seed) if minigrid.is_minigrid(made) else Numbered(made)
        twin.numbers, twin.observation_space = numbered.numbers, copy.copy(numbered.observation_space)
        return twin

    if mdp is not None:
        return World(mdp, (mdp.n_states, mdp.n_actions), make_env, kwargs, note)
    if not isinstance(env.observation_space, gymnasium.spaces.Discrete):
        kind = type(env.observation_space).__name__
        raise NoModel(f"{note} Nor can it be sampled: that needs Discrete observations, not {kind}.")
    return World(None, (int(env.observation_space.n), discrete(env.action_space, "actions")[0]), make_env, kwargs, note)


def _import_minigrid() -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        importlib.import_module("minigrid")
    except ImportError:
        raise InputError("Minigrid's worlds need the minigrid package: pip install minigrid") from None


def _make(env_id: str, kwargs: dict[str, Any], name: str) -> Env:
    try:
        with warnings.catch_warnings(action="ignore"):  # what matters in them comes again as an error
            return gymnasium.make(env_id, **{"disable_env_checker": True, **kwargs})
    except Exception as error:  # a constructor that is given the user's arguments may raise anything
        cause = " ".join(str(error).split(" was raised from the environment creator")[0].split())
        cause = f"{type(error).__name__}: {cause}" if isinstance(error, LookupError) or not cause else cause
        raise InputError(f"cannot make {name}: {cause}") from error


@contextmanager
def _borrowed(env: Env) -> Iterator[None]:
    """Step `env` without drawing it, and with a generator of its own, so that the user's stays as it was."""
    settings = vars(env.unwrapped)
    own = {"render_mode": None, "_np_random": np.random.default_rng(0), "_np_random_seed": 0}
    before = {name: settings[name] for name in own if name in settings}
    settings.update(own)
    try:
        yield
    finally:
        for name in own:
            del settings[name]
        settings.update(before)


def _model(env: Env, name: str, seed: int) -> tuple[TabularMDP | None, Numbered | None, str]:
    """The MDP if it can be had, the numbering of its states if it was explored, and a note for the user."""
    layer: Any = env
    while isinstance(layer, gymnasium.Wrapper) and "P" not in dir(layer) and _is_passive(layer):
        layer = layer.env
    hiding = isinstance(layer, gymnasium.Wrapper) and "P" not in dir(layer)
    try:
        if isinstance(layer, TabularEnv) and (type(layer).step, type(layer).reset) == (
            TabularEnv.step,
            TabularEnv.reset,
        ):
            return layer.mdp, None, ""
        check_interface(env.unwrapped)
        if not hiding and "P" in dir(layer):
            mdp = read_table(layer)
            verify(layer, mdp, "its table P does not match its `step`")
            return mdp, None, ""
        if hiding and (env.has_wrapper_attr("P") or minigrid.is_minigrid(env)):
            raise NoModel(
                f"the wrapper {type(layer).__name__} may change what the environment inside it does. "
                "Pass `env.unwrapped` if it changes nothing, or give the wrapper a table P of its own."
            )
        numbered = minigrid.NumberedMinigrid(env, seed) if minigrid.is_minigrid(env) else Numbered(layer)
        mdp = explore(numbered)
        tour(verify(numbered, mdp, "it is random, or its observations hide part of its state"))
        return mdp, numbered, minigrid.NOTE.format(seed=seed) if minigrid.is_minigrid(env) else ""
    except NoModel as error:
        return None, None, f"{name} has no exact model: {error}"
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _is_passive(wrapper: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    kind = type(wrapper)
    return kind in _PASSIVE or (kind.step, kind.reset) == (gymnasium.Wrapper.step, gymnasium.Wrapper.reset)
