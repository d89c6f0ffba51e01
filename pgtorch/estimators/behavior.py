"""The behaviour μ, which acts in place of the policy π that learns."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pgtorch._runtime.compiled import Array
from pgtorch._runtime.guards import is_not_zero
from pgtorch._runtime.recording import Kernel, guard, unrecorded
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.model.checks import Sized, as_tensor, checked, plain_policies
from pgtorch.model.entropy import NEGLIGIBLE

#: Probabilities, "uniform", or a function from π to μ.
Acting: TypeAlias = Tensor | Array | list[Any] | str | Callable[[Tensor], Any] | None
_ROUNDING = 1e-12  # by which two probabilities that tie may differ, relative to their size


class Behavior:
    """The sampler of a language model, as a function from the policy π to the behaviour μ, for any `behavior=`.

    It keeps a copy of π, which goes stale. It then applies the temperature and the two cuts, in that order, as text
    generators do. Actions that tie at a cut are all kept.

    Args:
        sync_every: It copies π at its first call, and then at every so many.
        temperature: Each probability is raised to the power 1 / temperature.
        top_k: Only so many of the likeliest actions are kept.
        top_p: Only the fewest of the likeliest actions whose probabilities add up to this are kept.

    Example:
        >>> pg.Behavior(top_k=2)([[0.1, 0.3, 0.6]]).round(decimals=3).tolist()
        [[0.0, 0.333, 0.667]]
    """

    def __init__(
        self, sync_every: int = 1, temperature: float = 1, top_k: int | None = None, top_p: float | None = None
    ) -> None:
        self.sync_every = check_count("sync_every", sync_every)
        self.temperature = check_number("temperature", temperature, 0)
        self.top_k = None if top_k is None else check_count("top_k", top_k)
        self.top_p = None if top_p is None else check_number("top_p", top_p, 0, 1)
        if 0 in (self.temperature, self.top_p):
            raise InputError("temperature and top_p must be above 0. For the likeliest action alone, pass top_k=1.")
        self.age = torch.zeros((), dtype=torch.int64)  # calls since it last copied
        self.copy: Tensor | None = None

    def __repr__(self) -> str:
        return f"Behavior({self.sync_every}, temperature={self.temperature}, top_k={self.top_k}, top_p={self.top_p})"

    def __call__(self, pi: Tensor) -> Tensor:
        mu = self._stale(as_tensor(pi).detach())
        if self.temperature != 1:
            mu = (mu.log() / self.temperature).softmax(-1)
        if self.top_k is not None:
            mu = _kept(mu, _is_likelier(mu).sum(-1) < self.top_k)
        if self.top_p is not None and self.top_p < 1:
            mu = _kept(mu, (_is_likelier(mu) * mu[..., None, :]).sum(-1) < self.top_p * (1 - _ROUNDING))
        return mu

    def _stale(self, pi: Tensor) -> Tensor:
        if self.sync_every == 1:
            return pi
        with unrecorded():
            self.copy = torch.zeros_like(pi) if self.copy is None else self.copy
        if self.copy.shape != pi.shape:
            raise InputError("this behavior has a copy of a policy of another shape. Make a new one.")
        self.copy.copy_(torch.where(self.age == 0, pi, self.copy))
        self.age.copy_(torch.where(self.age + 1 < self.sync_every, self.age + 1, 0))
        return self.copy.clone()

    def state_dict(self) -> dict[str, Tensor]:
        return {"age": self.age.clone()} | ({} if self.copy is None else {"copy": self.copy.clone()})

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.age, self.copy = state["age"].clone(), state["copy"].clone() if "copy" in state else None


def _is_likelier(mu: Tensor) -> Tensor:
    """[..., a, b] says whether b is likelier than a."""
    return mu[..., None, :] > mu[..., None] * (1 + _ROUNDING)


def _kept(mu: Tensor, is_kept: Tensor) -> Tensor:
    kept = mu.where(is_kept, 0)
    return kept / kept.sum(-1, True)


def acting_for(behavior: Acting, mdp: Sized, pi: Tensor) -> Tensor:
    """μ in the shape of `pi`, as checked float64 on the CPU. A function is called once."""
    allowed = getattr(mdp, "mask", np.ones(pi.shape[-2:]))
    if isinstance(behavior, str) and behavior != "uniform":
        raise InputError(f"behavior must be probabilities [S, A], uniform or a function of pi, not {behavior!r}.")
    if isinstance(behavior, torch.nn.Module | type):
        raise InputError("behavior must be probabilities or a function of pi. Call it first, as in `Behavior()`.")
    given = allowed / allowed.sum(-1, keepdims=True) if isinstance(behavior, str) else behavior
    mu = as_tensor(behavior(pi.detach()) if callable(behavior) else given, "behavior").detach()
    sizes = zip(mu.shape[::-1], pi.shape[::-1], strict=False)
    if mu.shape[-2:] != pi.shape[-2:] or mu.ndim > pi.ndim or any(own not in (1, size) for own, size in sizes):
        raise InputError(f"behavior must have the shape of pi, {list(pi.shape)}, not {list(mu.shape)}.")
    rows = checked(mdp, mu, "behavior").cpu().reshape(mu.shape)
    return (rows / rows.sum(-1, True)).expand(pi.shape)


def unmoved(behavior: Acting, mdp: Sized, pi: Tensor) -> Acting:
    """In place of a function, what it would give next. A copy is asked, so that one with a state does not move on."""
    return acting_for(copy.deepcopy(behavior), mdp, pi) if callable(behavior) else behavior


def with_ratios(behavior: Acting, mdp: Sized, pi: Tensor, max_ratio: float | None) -> tuple[Tensor, Tensor]:
    """μ and ρ = π / μ, in the shape of `pi`. Only if ρ is to be capped may μ leave out an action that π takes."""
    check_cap(max_ratio)
    policies = plain_policies(mdp, pi).reshape(pi.shape)
    if behavior is None:
        return policies, torch.ones_like(policies)

    def check(missed: Tensor) -> None:
        if len(found := missed.nonzero()):
            raise InputError(
                f"behavior never takes action {found[0, -1]} in state {found[0, -2]}, which pi does, so their ratio "
                "is infinite. Let it take that action, or give a max_ratio."
            )

    acting = acting_for(behavior, mdp, pi)
    if max_ratio is None:
        guard(check, lambda: Kernel(is_not_zero), policies * (acting == 0))
    return acting.contiguous(), policies / acting.where(acting > 0, 1)


def check_cap(max_ratio: float | None) -> None:
    if max_ratio is not None and check_number("max_ratio", max_ratio, 0) == 0:
        raise InputError("max_ratio must be above 0, or nothing would be learned. For full ratios, leave it out.")


def capped(ratios: Tensor, max_ratio: float | None) -> Tensor:
    """V-trace's min(ρ, `max_ratio`)."""
    return ratios if max_ratio is None else ratios.clamp(max=float(max_ratio))


def corrected(pi: Tensor, mu: Tensor, max_ratio: float | None) -> Tensor:
    """ν = μ · min(ρ, `max_ratio`), which is what capped ratios keep of π. Its rows may sum to less than 1."""
    return pi if max_ratio is None else pi.where(pi <= max_ratio * mu, max_ratio * mu)


def divergence(mu: Tensor, pi: Tensor, visits: Tensor) -> Tensor:
    """KL(μ ‖ π), as a mean over the states by their `visits`."""
    logs = mu.clamp(min=NEGLIGIBLE).log() - pi.clamp(min=NEGLIGIBLE).log()
    return ((mu * logs).sum(-1) * visits).sum() / visits.sum()
