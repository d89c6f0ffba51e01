"""Proximal policy optimisation. With r = π(a|s) / π_old(a|s), it takes several steps of Adam uphill on

    L = Σ weights · min(r A, clip(r, 1 − ε, 1 + ε) A).

A term's slope by r is A, until r has left that range in the direction in which A pushes it, and then 0.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from pgtorch._runtime.compiled import Array
from pgtorch.agents.adam import Adam
from pgtorch.agents.record import Record
from pgtorch.checks import in_form_of
from pgtorch.entropy import log_policy
from pgtorch.errors import InputError, check_count, check_number
from pgtorch.objectives.protocol import returns_or_plain
from pgtorch.policies import trainable


class PPO:
    """An update for `ascend`: on the record's samples, or on exact expectations when it has none.

    Samples need `states`, `actions` and `advantages`, and may have `weights` and a `mask`. Each of `epochs` passes
    takes a step for each of `minibatches`. `normalize` standardises the advantages first, as is often done.
    """

    def __init__(
        self, lr: float = 0.02, clip: float = 0.2, epochs: int = 4, minibatches: int = 2, normalize: bool = False
    ) -> None:
        self.lr, self.clip, self.normalize = check_number("lr", lr, 0), check_number("clip", clip, 0), normalize
        self.epochs, self.minibatches = check_count("epochs", epochs), check_count("minibatches", minibatches)
        self._adam: Adam | None = None
        self._loaded: dict[str, Any] = {"state": {}}

    def __call__(self, policy: nn.Module, record: Record) -> None:
        if self._adam is None:
            self._adam = Adam(trainable(policy), self.lr)
            self._adam.load_state_dict(self._loaded)
        old = record.pi.double().numpy(force=True).reshape(-1, record.pi.shape[-1])
        pairs, advantages, weights = self._terms(record, old)
        entropy, random = returns_or_plain(record.metric).entropy, np.random.default_rng(record.update)
        parts = 1 if record.samples is None else min(self.minibatches, len(pairs))
        # A step needs only each pair's sums of positive and of negative terms.
        slots, terms = 2 * pairs + (advantages < 0), parts * weights * advantages
        visits = np.bincount(pairs // old.shape[1], weights, len(old))[:, None]
        for _ in range(self.epochs):
            part = random.permutation(len(pairs)) % parts if parts > 1 else 0
            minibatches = np.bincount(part * 2 * old.size + slots, terms, parts * 2 * old.size)
            for sums in minibatches.reshape(parts, *old.shape, 2):
                policy.zero_grad()
                with torch.enable_grad():
                    pi = policy()
                new = pi.detach().double().cpu().reshape(old.shape)
                rising, falling = self._unclipped(new.numpy(), old)
                slope = (rising * sums[..., 0] + falling * sums[..., 1]) / np.where(old > 0, old, 1)
                if entropy:
                    slope -= entropy * visits * log_policy(new).numpy()
                pi.backward(in_form_of(pi, slope.reshape(pi.shape)))
                self._adam.step()
        self._log(record, policy().double().numpy(force=True).reshape(old.shape), old, pairs, weights)

    def _unclipped(self, new: Array, old: Array) -> tuple[Array, Array]:
        return new <= (1 + self.clip) * old, new >= (1 - self.clip) * old

    def _terms(self, record: Record, old: Array) -> tuple[Array, Array, Array]:
        """The pair, advantage and weight of each term."""
        if (samples := record.samples) is None:
            record.check_advantages("PPO")
            pairs, advantages = np.arange(old.size), record.advantages.double().numpy(force=True).ravel()
            weights = (record.occupancy.double().numpy(force=True).reshape(-1, 1) * old).ravel()
        elif not all(hasattr(samples, name) for name in ("states", "actions", "advantages")):
            raise InputError("PPO needs samples that have states, actions and advantages.")
        else:

            def column(name: str, default: float = 0.0) -> Array:
                values = torch.as_tensor(getattr(samples, name, default)).numpy(force=True)
                return np.broadcast_to(values, np.shape(samples.states)).ravel()

            pairs, advantages = column("states").astype(int) * old.shape[1] + column("actions"), column("advantages")
            weights = column("weights", 1 / len(pairs)).astype(float) * column("mask", 1)
        if self.normalize:
            advantages = advantages - np.average(advantages, weights=weights)
            advantages = advantages / (np.sqrt(np.average(advantages**2, weights=weights)) or 1)
        return pairs, advantages, weights

    def _log(self, record: Record, new: Array, old: Array, pairs: Array, weights: Array) -> None:
        """KL(π_old ‖ π), and the share of terms whose ratio has left the range."""
        divergences = (old * (np.log(np.where(old > 0, old, 1)) - np.log(np.maximum(new, 1e-300)))).sum(-1)
        inside = np.logical_and(*self._unclipped(new, old)).ravel()
        shares = weights / weights.sum()
        record.logged.update(kl=shares @ divergences[pairs // old.shape[1]], clipped_share=shares @ ~inside[pairs])

    def state_dict(self) -> dict[str, Any]:
        return self._loaded if self._adam is None else self._adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam, self._loaded = None, copy.deepcopy(state)
