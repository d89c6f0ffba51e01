"""Policies: modules that take no input and give `pi`, the probabilities [..., S, A]."""

from collections.abc import Sequence
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, nn

from pgtorch._fast.softmax import softmax
from pgtorch._runtime.autograd import float64
from pgtorch._runtime.hooks import has_forward_hooks
from pgtorch._runtime.memory import memory_limit
from pgtorch.errors import InputError, check_count
from pgtorch.model.arrays import action_sets, as_numbers


def _own_copy(name: str, values: Any) -> Tensor:
    """A floating-point tensor keeps its dtype and device; anything else becomes float64."""
    if isinstance(values, Tensor) and values.is_floating_point():
        return values.detach().clone(memory_format=torch.contiguous_format)
    return torch.as_tensor(as_numbers(name, values))


def _features(values: Any, axes: str) -> Tensor:
    features = float64(_own_copy("features", values))
    if features.ndim != len(axes.split(",")) or not features.numel():
        raise InputError(f"features must have shape [{axes}], not {list(features.shape)}.")
    if not features.isfinite().all():
        raise InputError("features must be finite.")
    return features


class _Masked(nn.Module):
    """A policy that gives probability exactly 0 to actions that are not `allowed` [S, A]."""

    allowed: Tensor | None

    def __init__(self, shape: tuple[int, ...], allowed: Any, device: torch.device | None = None) -> None:
        super().__init__()
        mask = action_sets(allowed, shape)
        if not (fine := mask.any(-1)).all():
            raise InputError(f"state {fine.argmin()} has no allowed action.")
        self.register_buffer("allowed", None if mask.all() else torch.as_tensor(mask, device=device))


class SoftmaxPolicy(_Masked):
    """A table with one logit for each state and action, so that π(a|s) ∝ exp(logits[s, a]). It starts uniform.

    Calling it gives the probabilities [S, A]. Its parameter is `.logits`.

    Args:
        n_states: S.
        n_actions: A.
        allowed: Booleans [S, A], such as `mdp.allowed`. Other actions get probability 0.

    Example:
        >>> pg.SoftmaxPolicy(2, 2, allowed=[[True, True], [True, False]])().tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """

    def __init__(self, n_states: int, n_actions: int, allowed: Any = None) -> None:
        shape = check_count("n_states", n_states), check_count("n_actions", n_actions)
        super().__init__(shape, allowed)
        self.logits = nn.Parameter(torch.zeros(shape, dtype=torch.float64))

    @classmethod
    def from_logits(cls, logits: Any, allowed: Any = None) -> Self:
        """A policy, or a batch of them, with a copy of `logits` [..., S, A]. A logit of −∞ rules an action out."""
        logits = _own_copy("logits", logits)
        if logits.ndim < 2:
            raise InputError(f"logits must have shape [..., S, A], not {list(logits.shape)}.")
        policy = cls(*logits.shape[-2:])
        if allowed is not None:
            policy.allowed = _Masked(logits.shape[-2:], allowed, logits.device).allowed
        usable = logits if policy.allowed is None else torch.where(policy.allowed, logits, -torch.inf)
        if not (fine := usable.amax(-1).isfinite()).all():
            raise InputError(f"the logits of state {(~fine).nonzero()[0, -1]} hold NaN or +inf, or are all -inf.")
        policy.logits = nn.Parameter(logits)
        return policy

    def forward(self) -> Tensor:
        return softmax(self.logits, self.allowed)


def is_table(policy: nn.Module) -> TypeGuard[SoftmaxPolicy]:
    """Whether `policy` is the softmax of its parameter, which a subclass or a parametrized one need not be."""
    is_softmax = isinstance(policy, SoftmaxPolicy) and type(policy).forward is SoftmaxPolicy.forward
    return is_softmax and isinstance(policy.logits, nn.Parameter)


def is_plain_table(policy: nn.Module) -> TypeGuard[SoftmaxPolicy]:
    """Whether it is a table, and no hook puts something else in the place of its softmax."""
    if not is_table(policy):
        return False
    if not has_forward_hooks(policy):
        return True
    unhooked: list[Tensor] = []
    with policy.register_forward_hook(lambda module, inputs, pi: unhooked.append(pi), prepend=True):
        return policy() is unhooked[0]


class LinearSoftmaxPolicy(_Masked):
    """A log-linear policy, π(a|s) ∝ exp(features[s, a] · weights). It starts uniform.

    Calling it gives the probabilities [S, A]. Its parameter is `.weights` [F]. It acts alike in states with equal
    features.

    Args:
        features: Of each state and action, [S, A, F].
        allowed: Booleans [S, A], such as `mdp.allowed`. Other actions get probability 0.

    Example:
        >>> policy = pg.LinearSoftmaxPolicy(torch.randn(3, 2, 5))
        >>> list(policy().shape), list(policy.weights.shape)
        ([3, 2], [5])
    """

    features: Tensor

    def __init__(self, features: Any, allowed: Any = None) -> None:
        features = _features(features, "S, A, F")
        super().__init__(features.shape[:2], allowed, features.device)
        self.register_buffer("features", features)
        self.weights = nn.Parameter(self.features.new_zeros(self.features.shape[-1]))

    def forward(self) -> Tensor:
        return softmax(self.features @ self.weights, self.allowed)


class MLPPolicy(_Masked):
    """A network with one hidden layer of tanh units, from a state's features to its logits. It starts uniform.

    Calling it gives the probabilities [S, A].

    Args:
        features: Of each state, [S, F].
        n_actions: A.
        hidden: The number of hidden units.
        generator: The source of the first layer's random weights.
        allowed: Booleans [S, A], such as `mdp.allowed`. Other actions get probability 0.

    Example:
        >>> pg.MLPPolicy(torch.eye(2), n_actions=2)().tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """

    features: Tensor

    def __init__(
        self,
        features: Any,
        n_actions: int,
        hidden: int = 32,
        generator: torch.Generator | None = None,
        allowed: Any = None,
    ) -> None:
        features = _features(features, "S, F")
        super().__init__((len(features), check_count("n_actions", n_actions)), allowed, features.device)
        self.register_buffer("features", features)
        shape = self.features.shape[-1], check_count("hidden", hidden)
        # Training holds about eight copies of the weights and of the activations.
        needed = 8 * 8 * shape[1] * (sum(features.shape) + n_actions)
        if needed > memory_limit():
            raise InputError(
                f"hidden={hidden:,} would take about {needed / 1e9:,.0f} GB to train, and this process may use "
                f"{memory_limit() / 1e9:,.1f} GB."
            )
        size = self.features.square().sum(-1).mean().sqrt().clamp(min=1e-12)
        self.inner = nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float64).to(size) / size)
        self.bias = nn.Parameter(self.features.new_zeros(hidden))
        self.outer = nn.Parameter(self.features.new_zeros(hidden, n_actions))

    def logits(self) -> Tensor:
        return torch.tanh(self.features @ self.inner + self.bias) @ self.outer

    def forward(self) -> Tensor:
        return softmax(self.logits(), self.allowed)


class FixedPolicy(nn.Module):
    """Given probabilities, for a stored run whose own policy is not ours to rebuild."""

    pi: Tensor

    def __init__(self, pi: Tensor) -> None:
        super().__init__()
        self.register_buffer("pi", pi)

    def forward(self) -> Tensor:
        return self.pi


def trainable(policy: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in policy.parameters() if parameter.requires_grad]


def joined(parts: Sequence[Tensor]) -> Tensor:
    """A copy of a policy's one parameter, or of its gradient; of several, all as one vector."""
    return parts[0].clone() if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])
