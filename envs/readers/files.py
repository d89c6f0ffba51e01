"""MDPs as NumPy archives. Nothing is ever unpickled."""

import json
import math
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.disk import replacing
from pgtorch.envs.maps import read_layout
from pgtorch.envs.readers.tagged import tagged, untagged
from pgtorch.errors import InputError
from pgtorch.model.arrays import as_flags, shaped
from pgtorch.model.mdp import Grid, TabularMDP

MAX_ARRAY_BYTES = 4 * 2**30  # once unpacked and widened to float64
_MOST_COMPRESSED = 5_000_000  # outcomes; past this, compressing takes longer than a run's first updates

_ARRAYS = ("transitions", "rewards", "initial", "terminal")
_OUTCOMES = ("state", "action", "probability", "next_state", "reward", "terminated", "initial")
_NAMES = ("state_names", "action_names")
_EXTRAS = ("restarts", "grid_rows", "grid_moves", "features", "captions", "allowed", "observations", "order", *_NAMES)
_OWN_LETTERS = {"X": "X", " ": ""}  # the legend of a stored grid
_MARKS = ("observations_json", "terminal_states")  # which a run's copy of its world leaves out


def save_mdp(mdp: TabularMDP, path: str | os.PathLike[str]) -> None:
    """Write a file that `make_mdp` reads back as the same MDP, to the last bit.

    Args:
        mdp: The model to save.
        path: The file's name, which must end in `.npz`.

    Example:
        >>> pg.save_mdp(pg.make_mdp("pgtorch/Kakade-v0"), "kakade.npz")
        >>> pg.make_mdp("kakade.npz")
        TabularMDP(2 states, 2 actions, 4 outcomes)
    """
    if Path(path).suffix.lower() != ".npz":
        raise InputError(f"an MDP is saved as .npz, but the name given is {path}.")
    extras = {"terminal_states": ends} if (ends := mdp.terminal_states()).any() else {}
    if not _is_plain(mdp.observations):
        try:
            extras["observations_json"] = np.array(json.dumps(tagged(mdp.observations)).encode())
        except InputError as error:
            raise InputError(
                f"in the observations, {error}. First set mdp.observations to a list of numbers, text, tuples, dicts "
                "or arrays, such as list(map(str, mdp.observations))."
            ) from None
    write_arrays(mdp, Path(path), **extras)


def _is_plain(observations: object) -> bool:
    return isinstance(observations, np.ndarray) and observations.dtype != object


def write_arrays(mdp: TabularMDP, path: Path, **extras: Array) -> None:
    """The model, and as much of its description as is plain arrays."""
    probability, reward, initial = (tensor.numpy(force=True) for tensor in mdp.tensors())
    columns = (mdp.state, mdp.pair % mdp.n_actions, probability, mdp.next_state, reward, mdp.terminated, initial)
    arrays: dict[str, Any] = dict(zip(_OUTCOMES, columns, strict=True), restarts=mdp.restarts, **extras)
    if mdp.grid is not None:
        arrays.update(grid_rows=mdp.grid.rows, grid_moves=mdp.grid.moves)
    if mdp.features is not None:
        arrays.update(features=mdp.features)
    shown = mdp.observations
    if _is_plain(shown) and not np.array_equal(shown, range(mdp.n_states)):
        arrays.update(observations=shown)
    arrays |= {kind: names for kind in _NAMES if (names := getattr(mdp, kind))}
    if mdp.masked:
        arrays.update(allowed=mdp.mask)
    if mdp.captions != ("state", "action"):
        arrays.update(captions=mdp.captions)
    with replacing(path) as file:
        (np.savez_compressed if len(mdp.pair) <= _MOST_COMPRESSED else np.savez)(file, **arrays)


def read_arrays(path: Path) -> TabularMDP:
    """An archive whose keys are the arguments of `from_arrays`, or those of `from_outcomes`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(_unpacked_size(archive, name) for name in archive.namelist())) > MAX_ARRAY_BYTES:
                raise InputError(f"its arrays take {size / 2**30:,.1f} GB; the limit is {MAX_ARRAY_BYTES // 2**30} GB.")
        with np.load(path, allow_pickle=False) as arrays:
            return _build(dict(arrays))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (
        OSError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"cannot read {path} as a NumPy archive: {getattr(error, 'strerror', None) or error}."
        ) from None


def _unpacked_size(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as member:
        first = np.lib.format.read_magic(member) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(member)
    if dtype.hasobject:
        raise InputError(
            f"{name.removesuffix('.npy')} holds Python objects, which are never unpickled. Save plain arrays."
        )
    return math.prod(shape) * max(8, dtype.itemsize)


def _build(arrays: dict[str, Any]) -> TabularMDP:
    extras = {name: arrays.pop(name) for name in _EXTRAS + _MARKS if name in arrays}
    allowed = extras["allowed"][()] if "allowed" in extras else None
    if set(_ARRAYS[:2]) <= set(arrays) <= set(_ARRAYS):
        order = str(extras["order"]) if "order" in extras else None
        mdp = TabularMDP.from_arrays(**arrays, allowed=allowed, order=order)
    elif set(arrays) == set(_OUTCOMES):
        mdp = TabularMDP.from_outcomes(**arrays, allowed=allowed)
    else:
        raise InputError(
            f"its keys are {sorted(arrays)}. They must be transitions and rewards, with initial, terminal and "
            f"allowed if you like, or all of {', '.join(_OUTCOMES)}."
        )
    if "grid_rows" in extras:
        rows = read_layout("\n".join(map(str, extras["grid_rows"].ravel())), "grid_rows", _OWN_LETTERS).rows
        moves = extras.get("grid_moves")
        mdp.grid = Grid(rows, tuple(map(tuple, np.reshape(np.asarray(moves, float), (-1, 2)).astype(int).tolist())))
        if (mdp.grid.cells() != "#").sum() != mdp.n_states or len(mdp.grid.moves) != mdp.n_actions:
            raise InputError("grid_rows and grid_moves do not match its states and actions.")
    mdp.features = extras.get("features")
    if "observations" in extras:
        mdp.observations = extras["observations"]
    if "observations_json" in extras:
        mdp.observations = untagged(json.loads(extras["observations_json"].item()))
    if "terminal_states" in extras:
        ends = shaped("terminal_states", extras["terminal_states"], (mdp.n_states,))
        mdp._terminal = as_flags("terminal_states", ends)
    for kind, count in zip(_NAMES, mdp.mask.shape, strict=True):
        if kind in extras:
            if extras[kind].shape != (count,):
                raise InputError(f"{kind} must hold {count} names.")
            setattr(mdp, kind, tuple(map(str, extras[kind])))
    state, action = map(str, extras.get("captions", mdp.captions))
    mdp.captions = state, action
    return mdp.continuing() if extras.get("restarts", False) else mdp
