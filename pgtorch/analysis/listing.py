"""Anyone's estimator on every batch that `sample` can give: on many at once by `vmap`, or else on one at a time."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pgtorch._runtime.compiled import Array
from pgtorch.analysis.bias import as_it_stands
from pgtorch.errors import InputError
from pgtorch.estimators.protocol import NO_GRADIENT, Estimate, Estimator, estimate
from pgtorch.model.mdp import TabularMDP
from pgtorch.model.scale import norm
from pgtorch.objectives.protocol import Objective
from pgtorch.sampling.batches import COUNTLESS, MAX_BATCHES, Batches, stand_in
from pgtorch.sampling.chance import Chance, Unlistable, Unrepeatable
from pgtorch.sampling.global_chance import seeded_globals
from pgtorch.sampling.setup import Request, draw_seeds
from pgtorch.sampling.unseen import AllGenerators, NoTorchGenerators, no_system_chance

MAX_LOOPED = 100_000
_MAX_STEPS, _MAX_LOOPED_STEPS = 2_000_000_000, 50_000_000  # in all the batches, padding included
_PIECE = 2**18  # steps, or entries of gradients, in the batches that are mapped at once
_FEW_BATCHES = 5000  # so few are looped over in every order
_REORDERED = 5000  # with more, about so many calls go to showing that other orders give the same gradients
_REPEATS = 200  # calls that must give the same gradient as before on the same batch
_BLOCK = 256
_INSTEAD = "`check_estimator` tests it by sampling."
_SAME_SEED = f"the estimator samples twice from one seed, and only independent batches can be listed. {_INSTEAD}"

#: What `sample` gave at each of the estimator's calls of it.
Given: TypeAlias = list[Sequence[Tensor]]


class Piece(NamedTuple):
    """The estimator's results on some of the batches."""

    chances: Tensor
    values: Tensor
    gradients: Tensor


class NotMappable(Exception):
    """The estimator's code, or the number of its batches, rules `vmap` out."""


class _NeedsFewer(BaseException):
    """There are too many batches. It must pass through the estimator's own `except Exception`."""


class _Way(NamedTuple):
    """One call of the estimator."""

    chance: float
    value: Tensor
    gradient: Tensor
    requests: list[Request]
    given: Given


def _own_chance(generator: str = "") -> InputError:
    return InputError(
        f"the estimator has randomness of its own{generator and ', from '}{generator}, and only what it draws by "
        f"`sample` can be listed. {_INSTEAD}"
    )


class Listing:
    """Calls an estimator as it stands, with a stand-in for the draws of `sample`."""

    def __init__(
        self, estimator: Estimator, mdp: TabularMDP, pi: Tensor, metric: Objective, kept: Sequence[Tensor] = ()
    ) -> None:
        self.estimator, self.mdp, self.metric = as_it_stands(estimator, kept), mdp, metric
        with torch.enable_grad(), torch.random.fork_rng([]), seeded_globals(0):  # an import may make generators
            estimate(self.estimator, mdp, pi.detach().requires_grad_(), metric, torch.Generator())
            torch.vmap(torch.neg)(pi.detach())
        self.generator, self.others = torch.Generator(), AllGenerators()
        self.known: dict[Hashable, Batches] = {}
        self.is_sampling = self.was_mapped = False
        self.trains_more = False  # its result has a gradient by more than pi

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Refuse any chance inside but that of `sample`."""
        with torch.enable_grad():
            self.others.look_again()
            try:
                with torch.random.fork_rng([]), no_system_chance(self._refuse):
                    yield
            finally:
                if moved := self.others.moved():
                    raise _own_chance(moved) from None

    def objective(self, pi: Tensor, draw: Callable[[Request], Sequence[Tensor]]) -> Tensor:
        token = stand_in.set(draw)
        try:
            result = self.estimator(self.mdp, pi, self.metric, generator=self.generator)
        finally:
            stand_in.reset(token)
        if not isinstance(objective := result.objective if isinstance(result, Estimate) else result, Tensor):
            raise InputError(NO_GRADIENT)
        return objective.sum()

    def first_call(self, pi: Tensor, pick: Callable[[Request], list[Tensor]]) -> tuple[Tensor, list[Request], Given]:
        """A call that moves the generators on as `sample` would. pick(request) gives one policy's batch."""
        requests: list[Request] = []
        given: Given = []
        seeds: list[int] = []
        states = self._torch_states()

        def draw(request: Request) -> Sequence[Tensor]:
            if self._torch_states() != states:
                raise _own_chance()
            self.is_sampling = True
            seeds.extend(draw_seeds(request.generator, len(request.pi)).tolist())
            self.is_sampling, states[:] = False, self._torch_states()
            if len(set(seeds)) < len(seeds):
                raise InputError(_SAME_SEED)
            requests.append(request)
            given.append([torch.cat(parts) for parts in zip(*map(pick, request.members()), strict=True)])
            return [field.clone() for field in given[-1]]

        with NoTorchGenerators(self._refuse):  # every other call repeats one of these, or `vmap` refuses its draws
            objective = self.objective(pi, draw)
        if self._torch_states() != states:
            raise _own_chance()
        return objective, requests, given

    def again(self, pi: Tensor, requests: list[Request], given: Given) -> Tensor:
        """A call on the `given` batches. It raises `_NeedsFewer` if it makes other `requests`."""
        left = zip(requests, given, strict=True)

        def draw(request: Request) -> Sequence[Tensor]:
            before, fields = next(left, (None, ()))
            if not before or request[3:6] != before[3:6] or not _is_same_policy(request, before):
                raise _NeedsFewer
            return [field.clone() for field in fields]

        return self.objective(pi, draw)

    def batches(self, request: Request) -> Batches:
        mdp, pi, start, *sizes, _ = request
        key = mdp.restarts, mdp.derived(TabularMDP.fingerprint), (pi > 0).tobytes(), (start > 0).tobytes(), *sizes
        if key not in self.known:
            self.known = dict(list(self.known.items())[-16:]) | {key: Batches(request)}
        return self.known[key]

    def _refuse(self, generator: str) -> None:
        if not self.is_sampling:
            raise _own_chance(generator)

    def _torch_states(self) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in (self.generator, torch.default_generator)]


def _is_same_policy(request: Request, before: Request) -> bool:
    """Under `vmap`, the request may have a copy of it for each batch."""
    is_same = (request.pi.reshape(-1, *before.pi.shape) == before.pi).all()
    return bool(is_same) and np.array_equal(request.start, before.start)


def _factors(batches: Batches, rows: Tensor, request: Request) -> Tensor:
    return batches.factors(rows, torch.from_numpy(request.pi), torch.from_numpy(request.start))


def _check_finite(gradients: Tensor, given: Given) -> None:
    """`gradients` and each field have a first axis of batches."""
    if not (is_fine := gradients.flatten(1).isfinite().all(1)).all():
        returns = given[0][2][is_fine.int().argmin()].sum(-1).flatten().tolist() if given else []
        raise InputError(f"the estimator's gradient is not finite on a batch whose returns are {returns}.")


def mapped(listing: Listing, pi: Tensor, each: bool) -> Iterator[Piece]:
    """The gradients by `pi` of `each` batch, or else their mean, in pieces whose size is bounded."""
    sizes: list[int] = []

    def first(request: Request) -> list[Tensor]:
        sizes.append((batches := listing.batches(request)).count())
        if math.prod(sizes) > MAX_BATCHES or math.prod(sizes) * request.episodes * request.horizon > _MAX_STEPS:
            raise _NeedsFewer
        return batches.fields(batches.numbered(np.zeros(1, int)))

    try:
        plain, requests, first_given = listing.first_call(pi.detach(), first)
    except _NeedsFewer:
        raise NotMappable from None
    listing.trains_more = plain.requires_grad
    if listing.trains_more or not requests:
        raise NotMappable
    count, steps = math.prod(sizes), sum(fields[0].numel() for fields in first_given)
    stride = max(1, _PIECE // max(steps, each * pi.numel() // 4))
    for low in range(0, count, stride):
        numbers = iter(np.unravel_index(np.arange(low, min(low + stride, count)), sizes))
        chances = torch.ones((), dtype=torch.float64)
        given: Given = []
        for request in requests:
            members = []
            for member in request.members():
                rows = (batches := listing.batches(member)).numbered(next(numbers))
                chances = chances * _factors(batches, rows, member).prod(-1)
                members.append(batches.fields(rows))
            given.append([torch.stack(parts, 1) for parts in zip(*members, strict=True)])
        yield _mapped_piece(listing, pi.detach(), requests, given, chances, each)


def _mapped_piece(
    listing: Listing, pi: Tensor, requests: list[Request], given: Given, chances: Tensor, each: bool
) -> Piece:
    def objective(pi: Tensor, given: Given) -> Tensor:
        return listing.again(pi, requests, given)

    leaf = pi.clone().requires_grad_()
    copies = pi.expand(len(chances), *pi.shape).requires_grad_() if each else leaf  # each batch may have its own
    try:
        with warnings.catch_warnings(action="ignore"):  # of operations that `vmap` does one by one
            values = torch.vmap(objective, (0 if each else None, 0))(copies, given)
            total = values.sum() if each else values @ chances.to(values)
            (gradients,) = torch.autograd.grad(total, copies, retain_graph=not each)
    except (Exception, _NeedsFewer) as error:  # NumPy, a branch on a value and much else
        raise NotMappable from error
    _check_finite(gradients := gradients if each else gradients[None], given if each else [])
    if each or not listing.was_mapped:  # in case its code hides such an error
        largest = gradients.flatten(1).norm(dim=1).argmax() if each else values.abs().argmax()
        alone = objective(leaf, [[field[largest] for field in fields] for fields in given])
        ours, theirs = (gradients[largest], torch.autograd.grad(alone, leaf)[0]) if each else (values[largest], alone)
        if _differ(ours, theirs, alone.dtype) or not (each or _is_linear(total + alone, leaf)):
            raise NotMappable
        listing.was_mapped = bool(gradients.any())
    return Piece(chances, values.detach(), gradients)


def _differ(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    return bool((ours - theirs).norm() > 1e4 * torch.finfo(dtype).eps * theirs.norm())


def _is_linear(value: Tensor, leaf: Tensor) -> bool:
    """Whether its backward pass is. If that clips a gradient, the mean of the gradients is not that of the mean."""
    plain, scaled = (torch.autograd.grad(k * value, leaf, retain_graph=True)[0] / k for k in (1, -(2.0**30)))
    return not _differ(scaled, plain, value.dtype)


class _Precision(TorchFunctionMode):
    """Finds the `eps` of the coarsest floating-point numbers that are used."""

    eps = 0.0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        for given in arguments:
            if isinstance(given, Tensor) and given.is_floating_point():
                self.eps = max(self.eps, torch.finfo(given.dtype).eps)
        return function(*arguments, **options or {})


class Loop:
    """One call for each batch, for any code. policy() gives pi, and gradient(objective, pi) what is wanted of it."""

    def __init__(
        self, listing: Listing, policy: Callable[[], Tensor], gradient: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self.listing, self.policy, self.gradient = listing, policy, gradient
        self.count = 1  # of the batches that the latest call could have drawn
        self._listed: dict[Hashable, tuple[Tensor, Array]] = {}

    def piece(self) -> Piece:
        chances, values, gradients, *_ = zip(*self._enough_ways(), strict=True)
        return Piece(torch.tensor(chances, dtype=torch.float64), torch.stack(values), torch.stack(gradients))

    def _enough_ways(self) -> list[_Way]:
        with contextlib.suppress(_NeedsFewer):
            return self._ways(in_order=True, most=_FEW_BATCHES)
        why = ""
        try:
            if self._ignores_order(ways := self._ways(in_order=False)):
                return ways
            why = ", as the order of their episodes matters to it"
            return self._ways(in_order=True)
        except _NeedsFewer:
            count = f"more than {COUNTLESS:.0e}" if self.count >= COUNTLESS else f"at least {self.count:,}"
            raise InputError(
                f"the estimator can draw {count} different batches{why}. At most {MAX_LOOPED:,} small ones are listed, "
                f"or {MAX_BATCHES:,} in every order if `torch.vmap` can run its code. Use one small group, a shorter "
                f"horizon or a smaller world. Otherwise {_INSTEAD}"
            ) from None

    def _ways(self, in_order: bool, most: int = MAX_LOOPED) -> list[_Way]:
        chance = Chance(most)

        def pick(request: Request) -> list[Tensor]:
            count = (batches := self.listing.batches(request)).count(in_order)
            self.count = min(self.count * count, COUNTLESS)
            if count > most or count * request.episodes * request.horizon > _MAX_LOOPED_STEPS:
                raise _NeedsFewer
            rows, blocks = self._all(batches, request, in_order)
            block = chance.pick(blocks.sum(-1).tolist())  # by two short draws, as each costs its number of options
            within = chance.pick((blocks[block] / blocks[block].sum()).tolist())
            return batches.fields(rows[None, block * _BLOCK + within])

        def call() -> tuple[Hashable, tuple[Tensor, Tensor, list[Request], Given]]:
            self.count = 1
            objective, requests, given = self.listing.first_call(pi := self.policy(), pick)
            gradient = self._gradient(objective, pi)
            _check_finite(gradient[None], given)
            last = b"".join(field.numpy().tobytes() for field in given[-1]) if given and not in_order else b""
            return (gradient.numpy().tobytes(), objective.item(), last), (objective.detach(), gradient, requests, given)

        try:
            ways = [_Way(share, *kept) for share, kept in chance.every_way(call).values()]
        except Unrepeatable:
            raise _own_chance() from None
        except Unlistable:
            raise _NeedsFewer from None
        ways.sort(key=lambda way: -way.chance)
        for way in itertools.islice(itertools.cycle(ways), _REPEATS):  # it would not repeat if it learned as it went
            if self._distance(way, way.given):
                raise _own_chance()
        return ways

    def _all(self, batches: Batches, request: Request, in_order: bool) -> tuple[Tensor, Array]:
        """The batches, and their probabilities in blocks."""
        if (key := (batches, request.pi.tobytes(), request.start.tobytes(), in_order)) not in self._listed:
            rows, orders = (batches.numbered(np.arange(batches.count())), 0) if in_order else batches.in_any_order()
            factors = _factors(batches, rows, request)
            chances = factors.prod(-1) if in_order else (orders + factors.log().sum(-1)).exp()
            self._listed[key] = rows, np.pad(chances.numpy(), (0, -len(rows) % _BLOCK)).reshape(-1, _BLOCK)
        return self._listed[key]

    def _gradient(self, objective: Tensor, pi: Tensor) -> Tensor:
        if not objective.requires_grad:
            raise InputError(NO_GRADIENT)
        return self.gradient(objective, pi).cpu().double()

    def _distance(self, way: _Way, given: Given) -> float:
        """From the gradient of that way to the one on these batches."""
        try:
            objective = self.listing.again(pi := self.policy(), way.requests, given)
        except _NeedsFewer:
            return math.inf
        return float(norm((self._gradient(objective, pi) - way.gradient).numpy()))

    def _ignores_order(self, ways: list[_Way]) -> bool:
        """Whether each batch gives the same gradient in other orders, but for the estimator's own rounding."""
        with _Precision() as precision:
            self._distance(ways[0], ways[0].given)
        rounding = np.clip(200 * precision.eps, 2e-12, 1e-4)
        sizes = np.array([norm(way.gradient.numpy()) for way in ways])
        tolerances = rounding * np.maximum(sizes, norm(np.sqrt([way.chance for way in ways]) * sizes))
        shuffler = np.random.default_rng(0)
        for turn in range(np.clip(_REORDERED // len(ways), 3, 64)):
            for way, tolerance in zip(ways, tolerances, strict=True):
                given = [_reordered(*call, turn, shuffler) for call in zip(way.requests, way.given, strict=True)]
                if not self._distance(way, given) <= tolerance:
                    return False
        return True


def _reordered(
    request: Request, fields: Sequence[Tensor], turn: int, shuffler: np.random.Generator
) -> Sequence[Tensor]:
    """The groups, and the episodes in each: first reversed, and then in turn rotated and shuffled."""
    order = np.arange(request.episodes).reshape(-1, request.group_size)
    if turn == 0:
        order = order[::-1, ::-1]
    elif turn % 2:
        order = np.roll(order, (turn + 1) // 2, (0, 1))
    else:
        order = shuffler.permuted(shuffler.permutation(order), axis=1)
    return [field[:, order.flatten()] for field in fields]
