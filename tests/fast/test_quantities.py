"""An objective that is made of values or occupancies is replayed as PyTorch runs it, or is refused."""

from functools import partial

import pytest
import torch

import pgtorch as pg

from support import from_rows, masked, random_logits, random_mdp

QUANTITIES = {
    "state values": partial(pg.state_values, gamma=0.9),
    "action values": partial(pg.action_values, gamma=0.8),
    "occupancy": partial(pg.discounted_occupancy, gamma=0.9),
    "occupancy from a state": partial(pg.discounted_occupancy, gamma=0.5, weights=1),
    "stationary occupancy": partial(pg.discounted_occupancy, gamma=0.5, weights="stationary"),
    "stationary distribution": pg.stationary_distribution,
    "differential values": pg.differential_values,
}
each_quantity = pytest.mark.parametrize("quantity", QUANTITIES.values(), ids=QUANTITIES)
TWO_CLASSES = [(0, 0, 1, 1, 0, False), (0, 1, 1, 2, 0, False)] + [
    (s, a, 1, s, a, False) for s in (1, 2) for a in (0, 1)
]


class Table(torch.nn.Module):
    """Logits of any batch shape. Those below −5 count as −∞."""

    def __init__(self, mdp, logits):
        super().__init__()
        self.logits, self.allowed = torch.nn.Parameter(logits.clone()), mdp.allowed

    def forward(self):
        return torch.where(self.allowed & (self.logits > -5), self.logits, -torch.inf).softmax(-1)


def run(mdp, quantity, logits, compile, update=None):
    def objective(mdp, pi):
        terms = (quantity(mdp, pi) / 4).tanh().flatten(logits.ndim - 2)
        return (terms * torch.linspace(1, 3, terms.shape[-1])).sum(-1)

    policy = Table(mdp, logits)
    update = update or torch.optim.SGD(policy.parameters(), 0.1)
    records = list(pg.ascend(mdp, policy, objective, updates=12, update=update, every=4, compile=compile))
    assert records[-1].compiled == compile
    return [(record.pi, record.gradient, record.estimate.objective) for record in records]


def check(mdp, quantity, logits, update=None, tolerance=1e-10):
    replayed, eager = (run(mdp, quantity, logits, compile, update) for compile in (True, False))
    assert eager[0][1].abs().max() > 1e-4
    torch.testing.assert_close(replayed, eager, atol=tolerance, rtol=tolerance)
    return replayed


@each_quantity
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_the_replay_agrees_with_pytorch(quantity, seed):
    mdp = random_mdp(seed, n_states=4 + seed, n_actions=3, branching=4, ending=0.2 * (seed % 2))
    mdp = masked(mdp, seed) if seed > 1 else mdp
    check(mdp, quantity, random_logits(mdp, seed, batch=(3,) if seed in (1, 2) else ()))


@each_quantity
@pytest.mark.slow
def test_a_world_with_terminal_states_in_float32(quantity):
    mdp = pg.make_mdp("FrozenLake-v1")
    check(mdp, quantity, random_logits(mdp).float(), tolerance=1e-4)


@each_quantity
def test_a_policy_that_splits_the_chain_in_the_middle_of_a_run_and_joins_it_again(quantity):
    def move(policy, record):
        policy.logits += 0.1 * record.gradient
        policy.logits[:, 2] += 9.0 * (record.update == 9) - 9.0 * (record.update == 5)

    rows = [(s, a, 1, s if a < 2 else 1 - s, s + a / 2, False) for s in range(2) for a in range(3)]
    mdp = from_rows(rows, [0.3, 0.7])
    records = check(mdp, quantity, random_logits(mdp), move)
    assert [bool(pi.all()) for pi, *_ in records[-3:]] == [True, False, True]


def test_a_fixed_policy_needs_no_kernel():
    mdp = random_mdp(0)
    fixed = random_logits(mdp, 1).softmax(-1)
    check(mdp, lambda mdp, pi: pi * pg.action_values(mdp, fixed, 0.9999).softmax(-1), random_logits(mdp))


def curvature(mdp, pi):
    return torch.autograd.grad(pg.state_values(mdp, pi, 0.9).sum(), pi, create_graph=True)[0]


@pytest.mark.parametrize(
    ("quantity", "reason"),
    [
        (pg.stationary_distribution, "several closed classes"),
        (pg.differential_values, "several closed classes"),
        (partial(pg.state_values, gamma=0.9999), "gamma above 0.999"),
        (partial(pg.discounted_occupancy, gamma=0.9999), "gamma above 0.999"),
        (partial(pg.action_values, gamma=torch.tensor(0.9, requires_grad=True)), "no derivative by the model, gamma"),
        (partial(pg.discounted_occupancy, gamma=0.9, weights=torch.eye(3)[0].requires_grad_()), "or the weights"),
        (curvature, "first derivative"),
    ],
)
def test_what_no_kernel_takes_is_refused_with_the_reason(quantity, reason):
    mdp = from_rows(TWO_CLASSES, [1, 0, 0])
    with pytest.raises(pg.InputError, match=reason):
        run(mdp, quantity, random_logits(mdp), True)


@each_quantity
def test_a_model_that_requires_grad_is_refused(quantity):
    mdp = random_mdp(0)
    mdp = mdp.replace(initial=mdp.initial.clone().requires_grad_())
    with pytest.raises(pg.InputError, match="no derivative by the model"):
        run(mdp, quantity, random_logits(mdp), True)
