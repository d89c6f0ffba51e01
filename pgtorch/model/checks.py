"""Checks on a policy's probabilities, and the forms in which the rest of the package takes them."""

from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.autograd import float64, gathered, under_func
from pgtorch._runtime.compiled import Array
from pgtorch._runtime.guards import is_not_policy
from pgtorch._runtime.recording import Kernel, guard, is_recording
from pgtorch.errors import InputError
from pgtorch.model.arrays import TOLERANCE, as_numbers
from pgtorch.model.mdp import TabularMDP


class Sized(Protocol):
    n_states: int
    n_actions: int


def check_mdp(mdp: object) -> None:
    if isinstance(mdp, list | tuple):
        raise InputError("this takes one TabularMDP, and not a list. Call it for each member.")
    if not hasattr(mdp, "n_states"):
        raise InputError(f"mdp must be a TabularMDP, not {type(mdp).__name__}. `make_mdp` gives a world's.")


def as_tensor(pi: Any, name: str = "pi") -> Tensor:
    """`pi` as a floating-point tensor. An array, a list or a table of whole numbers becomes float64."""
    if isinstance(pi, Tensor) and pi.is_floating_point():
        return pi
    if not isinstance(pi, Tensor | np.ndarray | list | tuple):
        raise InputError(
            f"{name} must be a tensor or an array, not {type(pi).__name__}. For a module, pass `policy()`."
        )
    return torch.as_tensor(as_numbers(name, pi))


def as_policy(mdp: Sized, pi: Any) -> Tensor:
    """`pi` as a floating-point tensor [..., S, A]."""
    check_mdp(mdp)
    table = as_tensor(pi)
    if table.shape[-2:] != (mdp.n_states, mdp.n_actions):
        hint = " Give actions as a one-hot table." if table.shape == (mdp.n_states,) else ""
        raise InputError(f"pi must have shape [..., {mdp.n_states}, {mdp.n_actions}], not {list(table.shape)}.{hint}")
    return table


def checked(mdp: Sized, pi: Tensor, name: str = "pi") -> Tensor:
    """`pi` [..., S, A] as float64 [B, S, A], once its rows are known to be distributions.

    The row of a terminal state may be zeros, and is then made uniform.
    """
    batch = float64(pi).reshape(-1, mdp.n_states, mdp.n_actions)
    if is_recording():
        allowed = mdp.mask if isinstance(mdp, TabularMDP) else np.ones(batch.shape[1:])
        guard(
            partial(checked, mdp, name=name), lambda: Kernel(is_not_policy, (allowed.astype(float), TOLERANCE)), batch
        )
        return batch
    rows = gathered(batch)
    if not (rows >= 0).all():
        *_, state, action = where = np.argwhere(~(rows >= 0))[0]
        raise InputError(
            f"{name} gives state {state}, action {action} the probability {rows[tuple(where)]:g}. "
            "It takes probabilities, not logits."
        )
    sums = np.einsum("...a->...", rows)
    if not sums.all() and isinstance(mdp, TabularMDP) and (idle := (sums == 0) & mdp.terminal_states()).any():
        is_idle = (batch.sum(-1, True) == 0) & torch.tensor(mdp.terminal_states()[:, None], device=batch.device)
        uniform = torch.tensor(mdp.mask / mdp.mask.sum(-1, keepdims=True), device=batch.device)
        batch = torch.where(is_idle, uniform, batch)
        sums[idle] = 1
    if not (fine := np.abs(sums - 1) <= max(TOLERANCE, 2 * torch.finfo(pi.dtype).eps)).all():
        raise InputError(f"{name} sums to {sums[~fine][0]:g} in state {np.argwhere(~fine)[0][-1]}, not 1.")
    if isinstance(mdp, TabularMDP) and mdp.masked and (found := np.argwhere((rows > 0) & ~mdp.mask)).size:
        raise InputError(
            f"{name} gives state {found[0, -2]}, action {found[0, -1]} the probability {rows[tuple(found[0])]:g}, but "
            "it is not allowed there. Make the policy with allowed=mdp.allowed."
        )
    return batch


def in_form_of(pi: Tensor, result: Tensor | Array) -> Tensor:
    """`result` with the dtype of `pi` and then on its device, which may have no float64."""
    return (result if isinstance(result, Tensor) else torch.from_numpy(np.array(result))).to(pi.dtype).to(pi.device)


def restore_batch(pi: Tensor, result: Tensor) -> Tensor:
    """A result [B, ...] with the batch, dtype and device of `pi`."""
    return in_form_of(pi, result.reshape((*pi.shape[:-2], *result.shape[1:])))


def plain_policies(mdp: Sized, pi: Tensor) -> Tensor:
    """`pi` as checked float64 [B, S, A] on the CPU with no derivative, for work that autograd cannot follow."""
    if under_func():
        raise InputError(
            "only the exact quantities work under torch.func. For sampled gradients use `backward` or "
            "`torch.autograd.grad`, and a batch of policies in place of `vmap`."
        )
    return checked(mdp, as_policy(mdp, pi).detach()).cpu()


def one_policy(mdp: Sized, pi: Any, timed: bool = False) -> Tensor:
    """`pi` as normalised float64 [S, A], or [T, S, A] if it is `timed`, on the CPU."""
    pi = as_policy(mdp, pi)
    if pi.ndim != 2 + timed:
        axes = "T, S, A" if timed else "S, A"
        raise InputError(f"pi must be one policy, [{axes}], not of shape {list(pi.shape)}.")
    table = plain_policies(mdp, pi).reshape(pi.shape)
    return table / table.sum(-1, True)
