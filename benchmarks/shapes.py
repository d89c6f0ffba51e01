"""Other quantities, Hessians, and dense and random MDPs, each beside what a user would write instead."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator, bicgstab

import pgtorch as pg

import peers
from speed import GAMMA, agree, draw, grid, public_call, seconds, spelt


def report(name, ours, theirs, target):
    agree(ours(), theirs())
    own, other = seconds(ours, theirs)
    print(f"| {name} | {spelt(own)} | {spelt(other)} | {other / own:.2f}× | {target}× |", flush=True)
    return own


def by_linalg(mdp):
    """Each quantity as a function of pi, by `linalg.solve`."""
    transitions, rewards, initial, terminal = mdp.to_arrays()
    transitions, identity = transitions * ~terminal, torch.eye(mdp.n_states, dtype=torch.float64)

    def moves(pi):
        return torch.einsum("sa,sat->st", pi, transitions)

    def values(pi):
        return torch.linalg.solve(identity - GAMMA * moves(pi), (pi * rewards).sum(-1))

    def bias(pi):
        loop, paid = identity - moves(pi), (pi * rewards).sum(-1)
        shares = torch.linalg.solve((loop + initial).T, initial)
        return torch.linalg.solve(loop + shares, paid - shares @ paid)

    return {
        "state_values": values,
        "action_values": lambda pi: rewards + GAMMA * transitions @ values(pi),
        "discounted_occupancy": lambda pi: torch.linalg.solve((identity - GAMMA * moves(pi)).T, initial),
        "stationary_distribution": lambda pi: torch.linalg.solve((identity - moves(pi) + initial).T, initial),
        "differential_values": bias,
    }


def quantities():
    mdp = grid(5)
    logits = draw(mdp).requires_grad_()
    for name, peer in by_linalg(mdp).items():
        arguments = () if name.startswith(("stationary", "differential")) else (GAMMA,)
        outer = torch.randn_like(peer(logits.softmax(-1)))

        def call(function, outer=outer):
            return lambda: (result := function(logits.softmax(-1)), torch.autograd.grad(result, logits, outer)[0])

        ours = call(lambda pi, name=name, arguments=arguments: getattr(pg, name)(mdp, pi, *arguments))
        report(f"`{name}` with backward, 5×5", ours, call(peer), 1.5 if arguments else 1)


def hessians():
    for name, mdp in (("5×5", grid(5)), ("four rooms", pg.make_mdp("pgtorch/GridWorld-v0", {"layout": "four_rooms"}))):
        logits, values, initial = draw(mdp), by_linalg(mdp)["state_values"], mdp.initial
        ours = torch.func.hessian(lambda x, mdp=mdp: pg.average_value(mdp, x.softmax(-1), GAMMA))
        theirs = torch.func.hessian(lambda x, values=values, initial=initial: initial @ values(x.softmax(-1)))
        report(f"`torch.func.hessian`, {name}", *(lambda f=f, x=logits: [f(x)] for f in (ours, theirs)), 0.7)


def dense():
    transitions, rewards = torch.rand(500, 10, 500, dtype=torch.float64), torch.rand(500, 10, dtype=torch.float64)
    transitions /= transitions.sum(-1, keepdim=True)
    mdp = pg.TabularMDP.from_arrays(transitions, rewards)
    logits = draw(mdp)
    gradient = report(
        "dense, 500 states × 10 actions", public_call(mdp, logits), peers.torch_dense(mdp, logits, GAMMA), 1
    )
    (building,) = seconds(lambda: public_call(pg.TabularMDP.from_arrays(transitions, rewards), logits)())
    return (
        f"Building that dense MDP, with all that its first gradient prepares: {building / gradient - 1:.0f} gradients"
    )


def by_bicgstab(mdp, logits, gamma):
    table, n = mdp.table, mdp.n_states
    moves = scipy.sparse.csr_array((table.probability, (mdp.pair, mdp.next_state)), shape=(logits.numel(), n))
    heads, starts = mdp.next_state.astype(np.int32), table.starts[:: mdp.n_actions].astype(np.int32)

    def call():
        pi = logits.softmax(-1).numpy()
        chain = scipy.sparse.csr_array((gamma * pi.ravel()[mdp.pair] * table.probability, heads, starts), shape=(n, n))
        values, visits = (
            bicgstab(LinearOperator((n, n), lambda x, m=matrix: x - m @ x, dtype=float), target, rtol=1e-14)[0]
            for matrix, target in ((chain, (pi * mdp.mean_rewards).sum(-1)), (chain.T, table.initial))
        )
        q = mdp.mean_rewards + gamma * (moves @ values).reshape(pi.shape)
        return table.initial @ values, visits[:, None] * pi * (q - values[:, None])

    return call


def random_sparse():
    for n in (5000, 200_000):
        mdp = pg.make_mdp("pgtorch/Garnet-v0", {"n_states": n})
        logits = draw(mdp)
        ours = public_call(mdp, logits, pg.AverageValue(0.99))
        report(f"random, {n:,} states, γ = 0.99, against BiCGSTAB", ours, by_bicgstab(mdp, logits, 0.99), 1)


def own_costs():
    """One kind of pgtorch's work as a multiple of another."""
    lake = pg.make_mdp("FrozenLake-v1")
    logits, limited, grpo = draw(lake), pg.FiniteHorizon(100), pg.GRPO(8, divide=None)
    transitions = torch.rand(500, 10, 500, dtype=torch.float64)
    full = pg.TabularMDP.from_arrays(transitions / transitions.sum(-1, keepdim=True), torch.rand(500, 10))
    pairs = {
        "GRPO's exact mean on FrozenLake, 100 steps, against one exact gradient": (
            lambda: grpo.moments(lake, logits.softmax(-1), limited).mean,
            public_call(lake, logits, limited),
        ),
        "the same in a new MDP, whose returns must first be listed": (
            lambda: grpo.moments(lake.replace(initial=lake.initial), logits.softmax(-1), limited).mean,
            public_call(lake, logits, limited),
        ),
        "γ = 1 against 0.9999 on FrozenLake": [public_call(lake, logits, pg.AverageValue(g)) for g in (1, 0.9999)],
        "`state_values` against `average_value` on the dense MDP": (
            public_call(full, draw(full), lambda mdp, pi: pg.state_values(mdp, pi, GAMMA)),
            public_call(full, draw(full)),
        ),
    }
    print("\n| Work | Time | The other | Ratio |\n|---|---|---|---|")
    for name, calls in pairs.items():
        first, second = seconds(*calls, limit=3)
        print(f"| {name} | {spelt(first)} | {spelt(second)} | {first / second:.1f}× |", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| Work | pgtorch | Peer | Speed-up | Aim |\n|---|---|---|---|---|")
    quantities()
    hessians()
    remark = dense()
    random_sparse()
    print(f"\n{remark}")
    own_costs()
