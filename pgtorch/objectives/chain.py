"""The chain that a batch of policies makes of an MDP, in terms of values, visits and differences.

Everything here is written once for both systems: the compiled one, and the dense one in plain PyTorch.
"""

from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pgtorch._runtime.autograd import float64, gathered, on_host, take, transformed, under_func
from pgtorch._runtime.compiled import Array
from pgtorch.errors import InputError
from pgtorch.mdp import TOLERANCE, TabularMDP
from pgtorch.solver import LONGEST_TIME
from pgtorch.solver.dense import MAX_STATES, DenseSystem
from pgtorch.solver.graph import class_roots, graph_of, reached
from pgtorch.solver.ordering import analyse
from pgtorch.solver.scaled import Scaled
from pgtorch.solver.sparse import SparseSystem

#: A probability below this adds no entropy. Its second derivative, 1 / π, would overflow.
NEGLIGIBLE = 1e-300


class Sized(Protocol):
    n_states: int
    n_actions: int


def check_mdp(mdp: object) -> None:
    if not hasattr(mdp, "n_states"):
        raise InputError(f"mdp must be a TabularMDP, not {type(mdp).__name__}. `make_mdp` gives a world's.")


def check_shape(mdp: Sized, pi: Tensor) -> None:
    check_mdp(mdp)
    if not isinstance(pi, Tensor) or not pi.is_floating_point():
        found = pi.dtype if isinstance(pi, Tensor) else type(pi).__name__
        raise InputError(f"pi must be a floating-point tensor, not {found}. For a policy module, pass `policy()`.")
    if pi.shape[-2:] != (mdp.n_states, mdp.n_actions):
        raise InputError(f"pi must have shape [..., {mdp.n_states}, {mdp.n_actions}], not {list(pi.shape)}.")


def checked(mdp: Sized, pi: Tensor) -> Tensor:
    """`pi` as float64 [B, S, A], once its rows are known to be distributions."""
    check_shape(mdp, pi)
    batch = float64(pi).reshape(-1, mdp.n_states, mdp.n_actions)
    rows = gathered(batch)
    sums = rows @ np.ones(mdp.n_actions)
    if not (rows >= 0).all():
        *_, state, action = where = np.argwhere(~(rows >= 0))[0]
        raise InputError(
            f"pi gives state {state}, action {action} the probability {rows[tuple(where)]:g}. "
            "It takes probabilities, not logits."
        )
    if not (fine := np.abs(sums - 1) <= max(TOLERANCE, 2 * torch.finfo(pi.dtype).eps)).all():
        raise InputError(f"pi sums to {sums[~fine][0]:g} in state {np.argwhere(~fine)[0][-1]}, not 1.")
    return batch


def plain_policies(mdp: Sized, pi: Tensor) -> Tensor:
    """`pi` as checked float64 [B, S, A] on the CPU with no derivative, for work that autograd cannot follow."""
    if under_func():
        raise InputError(
            "only the exact quantities work under torch.func. For sampled gradients use `backward` or "
            "`torch.autograd.grad`, and a batch of policies in place of `vmap`."
        )
    return checked(mdp, pi).detach().cpu()


def entropies(pi: Tensor) -> Tensor:
    """H(π(·|s)) = −Σ_a π log π for each state, with finite derivatives where π = 0.

    A nearly certain action has rounded to 1, so its logarithm comes from the others.
    """
    likely = pi > 0.75
    others = torch.where(likely, 0, pi).sum(-1, True)
    logs = torch.where(likely, -others, 0).log1p() + torch.where(likely | (pi <= NEGLIGIBLE), 1, pi).log()
    return -(pi * logs).sum(-1)


def add_up(values: Tensor, index: Array, size: int) -> Tensor:
    """The sums over the last axis of the entries with each `index`."""
    return Scaled(values).collect(torch.as_tensor(index, device=values.device), size).mantissa


def freeze_zeros(distribution: Tensor, held: Tensor) -> Tensor:
    """The same distribution, in which a 0 that is `held` gets no derivative."""
    distribution = torch.where(held & (distribution == 0), 0, distribution)
    total = distribution.sum(-1, True)
    return distribution / (1 + (total - total.detach()))


class Chain:
    """What follows from policies `pi` [B, S, A], discounted by `gamma`. Vectors run over the states and the hub.

    With γ = 1, each closed class is tied to the ground so that L has an inverse: at its root in the long run,
    and at every member for total reward. `roots` chooses them; by default each is the last of its class to go.
    """

    def __init__(
        self, mdp: TabularMDP, pi: Tensor, gamma: float | Literal["long run"], entropy: float = 0.0,
        roots: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.long_run = gamma == "long run"
        self.mdp = mdp = mdp.continuing() if self.long_run else mdp
        self.gamma, self.entropy = 1.0 if gamma == "long run" else gamma, entropy
        self.graph = mdp.derived(graph_of)
        model = mdp.tensors()
        self.dense = any(map(transformed, (pi, *model))) or (not pi.is_cpu and mdp.n_states <= MAX_STATES)
        self.given = pi = pi if self.dense else pi.cpu()
        self.probability, self.reward, self.initial = (tensor.to(pi.device) for tensor in model)
        self.start = self.initial / self.initial.sum()
        self.nodes = torch.arange(self.graph.size, device=pi.device)
        self.is_state = self.nodes < mdp.n_states
        self.pair, self.state = (torch.as_tensor(index, device=pi.device) for index in (mdp.pair, mdp.state))
        hub_leak = 0.0 if mdp.restarts else 1.0
        self.leak = torch.where(self.is_state, pi.new_full((), 1 - self.gamma), hub_leak).expand(len(pi), -1)
        if self.gamma < 1:
            self._build(None, None)
            return
        held = self._tie_classes(roots)
        self._build(held, None)
        times = self.system.values(torch.ones_like(self.leak)).detach()
        self.wide = wide = ~(times < LONGEST_TIME).all(-1)
        if gathered(wide).any():
            self.start = freeze_zeros(self.start, wide[:, None])
            self._build(held | wide[:, None], wide)

    def _links(self, pi: Tensor, probability: Tensor) -> tuple[Tensor, Tensor]:
        """Each link's weight as two factors: the policy's choice, and the model's chance."""
        restarts = take(self.start, self.graph.restarts) * self.mdp.restarts
        parts = [self.gamma * probability, restarts, self.leak]
        chance = torch.cat([part.expand(len(pi), -1) for part in parts], -1)
        return pad(take(pi.flatten(1), self.pair), (0, chance.shape[1] - len(self.pair)), value=1.0), chance

    def _tie_classes(self, roots: Tensor | None) -> Tensor:
        """Find and ground the closed classes. Returns the outcomes [B, O] that would change them."""
        choice, chance = self._links(self.given.detach(), self.probability.detach())
        present = (choice > 0) & (chance > 0)
        rank = np.arange(self.graph.size) if self.dense else self.mdp.derived(analyse).rank
        self.root = (
            on_host(lambda links: (class_roots(self.graph, links, rank),), present)[0] if roots is None else roots
        )
        self.closed = self.root < self.graph.size
        self.leak = self.leak + (self.root == self.nodes if self.long_run else self.closed)
        self.present = present
        head = torch.as_tensor(self.graph.head[: len(self.pair)], device=present.device)
        held = self.closed[:, self.state] & (self.root[:, head] != self.root[:, self.state])
        if self.long_run:
            return held
        pays = present[:, : len(head)] & (self.reward != 0)
        if self.entropy:
            pays = pays | (entropies(self.given.detach()) > 0)[:, self.state]
        self.paying = self.closed & (add_up(pays.double(), self.mdp.state, self.graph.size) > 0)
        self.undefined = self._reached(self.paying, backwards=True)
        return held | self.undefined[:, head]

    def _reached(self, sources: Tensor, backwards: bool = False) -> Tensor:
        return on_host(lambda *flags: (reached(self.graph, *flags, backwards),), self.present, sources)[0]  # type: ignore[call-arg]

    def _build(self, held: Tensor | None, wide: Tensor | None) -> None:
        """Normalise and eliminate. A probability of 0 that is `held` there gets no derivative."""
        mdp, pi, probability = self.mdp, self.given, self.probability
        pairs = mdp.n_states * mdp.n_actions
        if held is not None:
            changes = add_up((held & (probability > 0)).double(), mdp.pair, pairs).view(-1, *pi.shape[1:]) > 0
            pi = torch.where(changes & (pi == 0), 0, pi)
            probability = torch.where(held & (probability == 0), 0, probability) if mdp.live else probability
        self.pi = pi / pi.sum(-1, True)
        self.chance = probability / take(add_up(probability, mdp.pair, pairs), self.pair)
        links = self._links(self.pi, self.chance)
        self.system = DenseSystem(self.graph, *links, wide) if self.dense else SparseSystem(mdp, *links, wide)

    def expected(self, by_outcome: Tensor) -> Tensor:
        """The mean over each state and action's outcomes, [B, S, A]."""
        shape = self.pi.shape[1:]
        return torch.unflatten(add_up(self.chance * by_outcome, self.mdp.pair, shape.numel()), -1, shape)

    def rewards(self, less: Tensor | float = 0.0) -> Tensor:
        """r_π + τH − `less`. That is taken from each outcome, so a state that nearly always pays it stays accurate."""
        rewards = (self.pi * self.expected(self.reward - less)).sum(-1)
        rewards = pad(rewards + self.entropy * entropies(self.pi) if self.entropy else rewards, (0, 1))
        return torch.where(self.closed, 0, rewards) if self.gamma == 1 and not self.long_run else rewards

    # Discounted and total reward

    def values(self, needed: Tensor | None = None) -> Tensor:
        """v_π. With γ = 1 it must be defined wherever `needed` [B, S] is true: by default, everywhere."""
        if self.gamma == 1:
            sources = self.is_state.expand(len(self.pi), -1) if needed is None else pad(needed, (0, 1))
            if gathered(sources & self.undefined).any():
                self._refuse(self._reached(sources) & self.paying, "keeps paying, so the total reward is undefined")
        return self.system.values(self.rewards())

    def average_value(self, weights: Tensor) -> Tensor:
        """Σ_s weights(s) v_π(s), for `weights` [B, S]."""
        values = self.values(needed=weights > 0)[:, :-1]
        if self.gamma == 1:
            weights = freeze_zeros(weights, self.undefined[:, :-1] | values.isinf())
            values = torch.where((weights == 0) & values.isinf(), 0, values)
        return (weights * values).sum(-1)

    def occupancy(self, weights: Tensor) -> Tensor:
        """Σ_t γᵗ Pr(S_t = s) from `weights` [B, S]."""
        sources = pad(weights, (0, 1))
        if self.gamma == 1:
            self._refuse(self._reached(sources > 0) & self.closed, "so its visits are infinite")
            sources = freeze_zeros(sources, self.wide[:, None])
        return self.system.visits(sources).plain()

    def _refuse(self, states: Tensor, consequence: str) -> None:
        if len(found := np.argwhere(gathered(states))):
            raise InputError(
                f"with gamma = 1 the policy can reach state {found[0][-1]}, from which it never terminates"
                f"{',' if consequence.startswith('so') else ' and'} {consequence}. "
                "Use gamma < 1, or the average reward."
            )

    # The long run

    def _class_sums(self, terms: Scaled) -> Scaled:
        return terms.collect(self.root, self.graph.size + 1).map(lambda sums: sums.gather(-1, self.root))

    @cached_property
    def _shares(self) -> Scaled:
        """Each closed class's own stationary distribution: the visits between two visits to its root."""
        visits = self.system.visits((self.root == self.nodes).double())
        visits = (visits * Scaled.of((self.closed & self.is_state).double(), visits.exponent is not None)).normal()
        return visits / self._class_sums(visits).map(lambda sums: torch.where(self.closed, sums, 1))

    @cached_property
    def _within_class(self) -> Tensor:
        return self._shares.plain()

    def _class_mean(self, values: Tensor) -> Tensor:
        """The stationary mean of `values` in each node's class; 0 at transient nodes."""
        return self._class_sums(Scaled(torch.where(self.closed, values, 0) * self._within_class)).mantissa

    def _at_roots(self, values: Tensor) -> Tensor:
        return torch.where(self.root == self.nodes, values, 0)

    def distribution(self) -> Tensor:
        """d_π: each class's stationary distribution, times the chance of ending in it."""
        several = (self.root == self.nodes).sum(-1, True) > 1
        if not gathered(several).any():
            return self._within_class
        start = pad(self.start, (0, 1)).expand(len(self.pi), -1)
        # All that enters a class drains through its root's link to the ground, whose weight is 1.
        ends = self.system.visits(start).map(lambda visits: pad(visits, (0, 1)).gather(-1, self.root)).plain()
        return torch.where(several, ends, 1) * self._within_class

    def anchored(self) -> "Chain":
        """The same chain, rooted at each class's most frequent state. Biases measured from there are accurate."""
        share = self._within_class.detach()
        slots = share.new_zeros(len(share), self.graph.size + 1)
        most = slots.scatter_reduce(-1, self.root, share, "amax").gather(-1, self.root)
        roots = slots.long().scatter_reduce(-1, self.root, self.nodes * (share == most), "amax").gather(-1, self.root)
        return Chain(self.mdp, self.given, "long run", self.entropy, torch.where(self.closed, roots, self.root))

    def gain_sources(self, rewards: Tensor) -> Tensor:
        """The rewards whose values are the gain g of `rewards`: each class's own, paid once at its root."""
        return self._at_roots(self._class_mean(rewards))

    @cached_property
    def _surplus(self) -> Tensor:
        """r_π − g, found from rewards less the usual one."""
        rewards = self.rewards(self.rewards().detach().gather(-1, self._within_class.detach().argmax(-1, True)))
        class_gain = self._class_mean(rewards)
        gain = torch.where(self.closed, class_gain, self.system.values(self._at_roots(class_gain)))
        return torch.where(self.is_state, rewards - gain, 0)  # the hub takes no time

    @cached_property
    def bias_sources(self) -> Tensor:
        """The rewards whose values are the bias h = r_π − g + P_π h. Past float64's range its constant is off."""
        return self._surplus - self.gain_sources(self.system.values(self._surplus).clamp(-1e300, 1e300))

    def bias(self) -> Tensor:
        """h. Where it passes 1e150 its derivatives, which are about its square, are NaN."""
        bias = self.system.values(self.bias_sources)
        huge = self.wide[:, None] & ~(bias.abs() < 1e150).all(-1, True)
        if not gathered(huge).any():
            return bias
        surplus = Scaled.of(self._surplus.detach(), True)
        offset = self._class_sums(self.system.scaled_values(surplus) * self._shares.map(Tensor.detach))
        sources = surplus + (offset * Scaled.of(-(self.root == self.nodes).double(), True)).normal()
        no_derivative = 0 * torch.where(huge, self._surplus - self._surplus.detach(), 1).sqrt()
        return torch.where(huge, self.system.scaled_values(sources).plain().detach() + no_derivative, bias)

    def steps(self, rewards: Tensor) -> Tensor:
        """γ x(next state) − x(state) for each outcome [B, O], where x is the value of `rewards`. Compiled only."""
        assert isinstance(self.system, SparseSystem)
        differences = self.system.differences(rewards)
        steps = differences[:, : len(self.pair)]
        if self.gamma == 1:
            return steps.clamp(-1e300, 1e300)
        return self.gamma * steps + (1 - self.gamma) * differences[:, -self.graph.size :][:, self.state]
