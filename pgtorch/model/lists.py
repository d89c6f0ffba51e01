"""A list of MDPs, whose members are the last axis of a batch."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError
from pgtorch.model.checks import as_policy
from pgtorch.model.mdp import TabularMDP

OneOrMany: TypeAlias = TabularMDP | list[TabularMDP] | tuple[TabularMDP, ...]
Result = TypeVar("Result")


class Models(tuple[TabularMDP, ...]):
    """MDPs with equal numbers of states and actions."""

    live: bool  # whether any of them requires grad

    @staticmethod
    def of(mdps: Iterable[TabularMDP]) -> "Models":
        if isinstance(mdps, Models):
            return mdps
        if not (models := Models(mdps)):
            raise InputError("the list of MDPs is empty.")
        for k, mdp in enumerate(models):
            if not isinstance(mdp, TabularMDP):
                raise InputError(f"mdp must be a TabularMDP or a list of them, but member {k} is {type(mdp).__name__}.")
            if mdp.mask.shape != models[0].mask.shape:
                sizes = f"member 0 has {models[0].mask.shape} and member {k} has {mdp.mask.shape}"
                raise InputError(f"a list's MDPs must have equal numbers of states and actions, but {sizes}.")
        models.live = any(mdp.live for mdp in models)
        return models

    def snapshot(self) -> "Models":
        return Models.of(mdp.snapshot() for mdp in self)

    def policies(self, pi: Any, timed: bool) -> Tensor:
        """A policy for each member: [..., B, S, A], or [..., B, T, S, A] if they are `timed`."""
        table, axes = as_policy(self[0], pi), 2 + timed
        if table.ndim == axes:
            return table.expand(len(self), *table.shape)
        if table.shape[-axes - 1 : -axes] != (len(self),):
            one = "T, " * timed + ", ".join(map(str, table.shape[-2:]))
            shapes = f"[..., {len(self)}, {one}], or [{one}] for all"
            raise InputError(f"for {len(self)} MDPs pi must have shape {shapes}, not {list(table.shape)}.")
        return table

    def each(self, function: Callable[[TabularMDP, Tensor], Tensor], policies: Tensor, timed: bool) -> Tensor:
        """function(mdp, pi) for each member with its own `policies`."""
        axis = policies.ndim - 3 - timed
        return torch.stack(self.map(function, policies.unbind(axis)), axis)

    def map(self, function: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
        """function(mdp, ...) for each member, with its entry in any `columns`. An error names the member."""
        results = list[Result]()
        try:
            for arguments in zip(self, *columns, strict=True):
                results.append(function(*arguments))
        except InputError as error:
            raise InputError(f"for member {len(results)} of the list of MDPs, {error}") from None
        return results

    def rows(self, tables: int) -> "Rows":
        """For policies that have so many `tables` each."""
        mask = np.concatenate([mdp.mask for mdp in self for _ in range(tables)])
        terminal = np.concatenate([mdp.terminal_states() for mdp in self for _ in range(tables)])
        return Rows(len(mask), torch.from_numpy(mask), not mask.all(), lambda: terminal)


class Rows(NamedTuple):
    """All the members' states end to end. To the entropy bonus they are those of one MDP."""

    n_states: int
    allowed: Tensor
    masked: bool
    terminal_states: Callable[[], Array]


def in_rows(mdp: object, pi: Tensor) -> Tensor:
    """`pi` with a row for each state of `mdp`, which may be `Rows`."""
    return pi.reshape(-1, *mdp.allowed.shape) if isinstance(mdp, Rows) else pi
