"""The exact moments of anyone's estimator, by calling it once on every batch that `sample` can give."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgtorch._runtime.compiled import Array
from pgtorch.analysis.bias import as_it_stands, logit_gradient
from pgtorch.analysis.moments import Moments
from pgtorch.errors import InputError
from pgtorch.estimators.protocol import Estimator, estimate
from pgtorch.model.checks import as_policy, in_form_of, one_policy
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.policies import joined, trainable
from pgtorch.model.scale import norm
from pgtorch.objectives.protocol import Objective, check_objective, is_timed
from pgtorch.sampling.batches import COUNTLESS, Batches, Request, stacked, stand_in
from pgtorch.sampling.chance import Chance, Unlistable
from pgtorch.sampling.global_chance import seeded_globals
from pgtorch.sampling.setup import draw_seeds

MAX_BATCHES = 100_000
_MAX_STEPS = 50_000_000  # in all of them, padding included
_FEW_BATCHES = 5000  # so few are listed in every order
_SHUFFLES = 2  # with more, other orders that must give the same moments as the sorted one
_REPEATS = 200  # calls that must give the same gradient as before on the same batch
_INSTEAD = "`check_estimator` tests it by sampling."
_OWN_CHANCE = f"the estimator has randomness of its own, and only what it draws by `sample` can be listed. {_INSTEAD}"
_SAME_SEED = f"the estimator samples twice from one seed, and only independent batches can be listed. {_INSTEAD}"


class _NeedsFewer(BaseException):
    """There are too many batches. It must pass through the estimator's own `except Exception`."""


def estimator_moments(estimator: Estimator, mdp: TabularMDP, pi: Tensor | nn.Module, metric: Objective) -> Moments:
    """The exact mean and variance of one call of any estimator that draws only through `sample`.

    It calls the estimator on every batch of episodes that `sample` can give, up to 100,000, so it needs a tiny
    world. An estimator that learns is judged as it stands.

    Args:
        estimator: A function `estimator(mdp, pi, metric, *, generator)` that gives a tensor to differentiate.
        mdp: The environment's model, from `make_mdp`.
        pi: One policy, as probabilities [S, A] or as a module.
        metric: The objective, which is handed to the estimator.

    Returns:
        An object with the `.mean` of the estimate, and its `.total_variance` E‖ĝ − Eĝ‖². They are by the logits of a
        table, [S, A], or by a module's parameters, flattened and joined if it has several.

    Example:
        >>> def one_step(mdp, pi, metric, *, generator):
        ...     step = pg.sample(mdp, pi, episodes=1, horizon=1, generator=generator)
        ...     return (step.rewards * pi[step.states, step.actions].log()).sum()
        >>> mdp, pi = pg.make_mdp("pgtorch/Kakade-v0"), [[0.5, 0.5], [0.5, 0.5]]
        >>> pg.estimator_moments(one_step, mdp, pi, pg.AverageValue(0)).mean.tolist()
        [[0.125, -0.125], [0.25, -0.25]]
    """
    check_objective(metric)
    table = as_policy(mdp, pi() if isinstance(pi, nn.Module) else pi)
    policy = one_policy(mdp, table, is_timed(metric))
    estimator, generator = as_it_stands(estimator), torch.Generator()

    def objective(pi: Tensor) -> Tensor:
        return estimate(estimator, mdp, pi, metric, generator).objective.sum()

    def gradient() -> Array:
        if not isinstance(pi, nn.Module):
            return logit_gradient(objective, policy)
        with torch.enable_grad():
            parts = torch.autograd.grad(objective(pi()), trainable(pi), materialize_grads=True)
        return joined(parts).cpu().double().numpy()

    if isinstance(pi, nn.Module) and not trainable(pi):
        raise InputError("the policy has no parameters to take moments by. Pass `policy()`.")
    with seeded_globals(0), torch.random.fork_rng([]):
        mean, variance = _Listing(gradient, generator).moments(torch.finfo(table.dtype).eps)
    return Moments(in_form_of(table, mean), lambda: variance)


class _Listing:
    """Calls `gradient` with a stand-in for the draws of `sample`."""

    def __init__(self, gradient: Callable[[], Array], generator: torch.Generator) -> None:
        self.gradient, self.generator = gradient, generator
        self.known: dict[Any, Batches] = {}
        self.count = 1  # of the batches that the latest call could have drawn
        self.states, self.other_states = self._torch_states(), _other_states()

    def moments(self, precision: float) -> tuple[Array, float]:
        with contextlib.suppress(_NeedsFewer):
            return self._moments(in_order=True, most=_FEW_BATCHES)
        why = ""
        try:
            mean, variance = self._moments(in_order=False)
            tolerance = 1e4 * precision * (norm(mean) + variance**0.5)
            shuffled = (self._moments(in_order=False, seed=seed) for seed in range(_SHUFFLES))
            if all(max(norm(m - mean), abs(v**0.5 - variance**0.5)) <= tolerance for m, v in shuffled):
                return mean, variance
            why = ", as the order of their episodes matters to it"
            return self._moments(in_order=True)
        except _NeedsFewer:
            count = f"more than {COUNTLESS:.0e}" if self.count >= COUNTLESS else f"at least {self.count:,}"
            raise InputError(
                f"the estimator can draw {count} different batches{why}, and at most {MAX_BATCHES:,} small ones are "
                f"listed. Use one small group, a shorter horizon or a smaller world. Otherwise {_INSTEAD}"
            ) from None

    def _moments(self, in_order: bool, most: int = MAX_BATCHES, seed: int | None = None) -> tuple[Array, float]:
        chance = Chance(most)

        def call() -> tuple[bytes, tuple[Array, list[Sequence[Tensor]]]]:
            shuffle = None if seed is None else random.Random(seed)
            given: list[Sequence[Tensor]] = []
            seeds: list[int] = []
            self.count = 1

            def draw(request: Request) -> Sequence[Tensor]:
                seeds.extend(self._next_seeds(request))
                if len(set(seeds)) < len(seeds):
                    raise InputError(_SAME_SEED)
                members = [self._batches(member, in_order, most) for member in request.members()]
                given.append(stacked([batches.pick(chance, shuffle, in_order) for batches in members]))
                return [field.clone() for field in given[-1]]

            self.states = self._torch_states()
            with _drawing_by(draw):
                found = self.gradient()
            if self._torch_states() != self.states or _other_states() != self.other_states:
                raise InputError(_OWN_CHANCE)
            if not np.isfinite(found).all():
                rewards = given[0][2][0].sum(-1).tolist() if given else []
                raise InputError(f"the estimator's gradient is not finite on a batch whose returns are {rewards}.")
            return found.tobytes(), (found, given)

        try:
            ways = sorted(chance.every_way(call).values(), key=lambda way: -way[0])
        except Unlistable as reason:
            if "cannot be seen" in str(reason):
                raise InputError(_OWN_CHANCE) from None
            raise _NeedsFewer from None
        for _, (found, given) in itertools.islice(itertools.cycle(ways), _REPEATS):
            self._check_it_repeats(found, given)
        chances, gradients = np.array([way[0] for way in ways]), np.stack([way[1][0] for way in ways])
        mean = np.tensordot(chances, gradients, 1)
        return mean, float(chances @ np.square(gradients - mean).reshape(len(ways), -1).sum(-1))

    def _batches(self, request: Request, in_order: bool, most: int) -> Batches:
        mdp, pi, start, *sizes, _ = request
        world = mdp.restarts, mdp.derived(TabularMDP.fingerprint)
        if (key := (*world, pi.tobytes(), start.tobytes(), *sizes)) not in self.known:
            self.known[key] = Batches(request)
        count = self.known[key].count(in_order)
        self.count = min(self.count * count, COUNTLESS)
        if count > most or count * request.groups * request.group_size * request.horizon > _MAX_STEPS:
            raise _NeedsFewer
        return self.known[key]

    def _torch_states(self) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in (self.generator, torch.default_generator)]

    def _next_seeds(self, request: Request) -> list[int]:
        """Move the generator on as `sample` would. Nothing else may have moved it."""
        if self._torch_states() != self.states:
            raise InputError(_OWN_CHANCE)
        seeds = draw_seeds(request.generator, len(request.pi))
        self.states = self._torch_states()
        return seeds.tolist()

    def _check_it_repeats(self, found: Array, given: list[Sequence[Tensor]]) -> None:
        """Which it would not if it drew from a generator that cannot be seen, or learned as it went."""
        left = list(given)

        def draw(_: Request) -> Sequence[Tensor]:
            if not left:
                raise InputError(_OWN_CHANCE)
            return left.pop(0)

        with _drawing_by(draw):
            if not np.array_equal(self.gradient(), found):
                raise InputError(_OWN_CHANCE)


def _other_states() -> Any:
    return np.random.get_state(legacy=False), random.getstate()


@contextlib.contextmanager
def _drawing_by(draw: Callable[[Request], Sequence[Tensor]]) -> Iterator[None]:
    token = stand_in.set(draw)
    try:
        yield
    finally:
        stand_in.reset(token)
