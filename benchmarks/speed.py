"""pgtorch beside its peers, in float64. Each pair must agree before it is timed.  [--quick] [--plot FILE]"""

import argparse
import itertools
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from matplotlib.figure import Figure

import pgtorch as pg
from pgtorch.solver.ordering import analyse

GAMMA = 0.9


def grid(side, end="T"):
    layout = "default" if side == 5 and end == "T" else ["." * side] * (side - 1) + ["." * (side - 1) + end]
    return pg.make_mdp("pgtorch/GridWorld-v0", {"layout": layout})


def draw(mdp, *batch):
    return torch.randn(*batch, mdp.n_states, mdp.n_actions, dtype=torch.float64)


def value(mdp, pi):
    return pg.average_value(mdp, pi, GAMMA)


def public_call(mdp, logits, metric=value):
    """Softmax, the metric, and backward."""
    policy = pg.SoftmaxPolicy.from_logits(logits, mdp.allowed)

    def call():
        policy.logits.grad = None
        result = metric(mdp, policy())
        (result.sum() if result.ndim else result).backward()
        return result, policy.logits.grad

    return call


def seconds(*calls, limit=15):
    """The median time of each call. They take turns, so that a noisy machine slows them alike."""
    times, start = [[] for _ in calls], time.perf_counter()
    for turn in range(12):
        for call, own in zip(calls, times, strict=True):
            time.sleep(0.15)  # until the last one's threads have stopped spinning
            until = time.perf_counter() + 0.15
            while (before := time.perf_counter()) < until:
                call()
                own.append(time.perf_counter() - before)
        if turn and time.perf_counter() - start > limit:
            break
    return [statistics.median(own) for own in times]


def spelt(time):
    return f"{time * 1e6:.0f} µs" if time < 1e-3 else f"{time * 1e3:.3g} ms" if time < 1 else f"{time:.3g} s"


def arrays(results):
    return [np.asarray(part.detach() if torch.is_tensor(part) else part).ravel() for part in results]


def exact_gradients(cases):
    print("| Work | pgtorch | Peer | Time | Speed-up | r̄ / v̄ | Episodic | Analysis |")
    print("|---" * 8 + "|")
    scaling = []
    for name, make, batch, peer_name, peer in cases:
        mdp, start = make("T"), time.perf_counter()
        mdp.derived(analyse)
        analysis, logits = time.perf_counter() - start, draw(mdp, *batch)
        ours, theirs, reward = (
            public_call(mdp, logits),
            peer(mdp, logits, GAMMA),
            public_call(mdp, logits, pg.average_reward),
        )
        agree(ours(), theirs())
        reward()
        own, other, long_run = seconds(ours, theirs, reward)
        episodic = "-"
        if mdp.grid:
            mdp = make("G")
            calls = public_call(mdp, logits), public_call(mdp, logits, pg.average_reward)
            calls[1]()
            episodic = f"{np.divide(*seconds(*calls)[::-1]):.1f}×"
        ratios = f"{other / own:.3g}× | {long_run / own:.1f}× | {episodic}"
        print(f"| {name} | {spelt(own)} | {peer_name} | {spelt(other)} | {ratios} | {spelt(analysis)} |", flush=True)
        if peer_name == "SuperLU" and not batch:
            scaling.append((mdp.n_states, own, long_run, other))
    return scaling


def sampled_gradients(peers):
    mdp, episodes, horizon = grid(5), 4096, 200
    logits = draw(mdp)
    ours = public_call(
        mdp, logits, lambda m, pi: pg.reinforce(m, pi, pg.AverageValue(GAMMA), episodes=episodes, horizon=horizon)
    )
    jitted, truth = peers.jax_reinforce(mdp, logits, GAMMA, episodes, horizon), arrays(public_call(mdp, logits)())[1]
    for call in (ours, jitted):
        samples = np.array([arrays(call())[1] for _ in range(50)])
        assert (abs(samples.mean(0) - truth) < 5 * samples.std(0) / np.sqrt(50)).all()
    own, other, textbook = seconds(ours, jitted, peers.textbook_reinforce(mdp, logits, GAMMA, 1, horizon))
    rates = [episodes * horizon / own, episodes * horizon / other, horizon / textbook]
    critic, options = pg.state_values(mdp, logits.softmax(-1), GAMMA), {"episodes": episodes, "horizon": horizon}
    gae = public_call(
        mdp, logits, lambda m, pi: pg.actor_critic(m, pi, pg.AverageValue(GAMMA), critic=critic, **options)
    )
    samples = np.array([arrays(gae())[1] for _ in range(50)])
    assert (abs(samples.mean(0) - truth) < 5 * samples.std(0) / np.sqrt(50)).all()
    print(f"\nA GAE gradient takes {np.divide(*seconds(gae, ours)):.2f}× the time of REINFORCE's")
    print(f"REINFORCE, {episodes:,} × {horizon} steps: {spelt(own)}, JAX {spelt(other)}, so {other / own:.2f}×")
    print(
        "Million steps a second: pgtorch {:.0f}, JAX {:.0f}, Categorical over env.step {:.4f}".format(
            *np.divide(rates, 1e6)
        )
    )


def agree(ours, theirs):
    for a, b in zip(arrays(ours), arrays(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10 * np.abs(b).max())


def horizons_and_action_sets(peers):
    mdp = grid(32)
    logits = draw(mdp)
    ours, theirs = public_call(mdp, logits, pg.FiniteHorizon(200, GAMMA)), peers.jax_horizon(mdp, logits, GAMMA, 200)
    agree(ours(), theirs())
    own, other = seconds(ours, theirs)
    print(f"\n200 steps on 32×32: {spelt(own)}, JAX {spelt(other)}, so {other / own:.2f}×")
    allowed = torch.rand(logits.shape) > 0.125
    allowed[:, 4] = True
    for name, metric in (("v̄", value), ("r̄", pg.average_reward)):
        calls = [public_call(world, logits, metric) for world in (mdp.replace(allowed=allowed), mdp)]
        agree(calls[0](), public_call(mdp, logits.masked_fill(~allowed, -torch.inf), metric)())
        print(f"A tenth of the actions masked on 32×32, {name}: {np.divide(*seconds(*calls)):.2f}× the time")


def first_gradients():
    """Of 100 random MDPs, each built from its arrays."""
    arrays = itertools.cycle(
        [pg.make_mdp("pgtorch/Garnet-v0", {"n_states": 50, "seed": k}).to_arrays() for k in range(100)]
    )

    def call():
        value(pg.TabularMDP.from_arrays(*next(arrays)), pg.SoftmaxPolicy(50, 4)()).backward()

    print(f"A new MDP of 50 states and its first gradient: {spelt(*seconds(call))}")


def training_steps():
    for name, estimator in (("exact", {}), ("REINFORCE", {"estimator": pg.Reinforce()})):
        updates = pg.ascend(grid(5), pg.SoftmaxPolicy(25, 5), pg.AverageValue(GAMMA), updates=10**9, **estimator)

        def call(updates=updates):
            return list(itertools.islice(updates, 20))

        call()
        (alone,) = seconds(call)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                (beside,) = seconds(call)
            finally:
                busy.kill()
        print(f"Training, {name}: {20 / alone:,.0f} updates a second; {beside / alone:.2f}× the time on a busy machine")


def peak_memory(side):
    mdp = grid(side)
    for metric in (value, pg.average_reward):
        public_call(mdp, draw(mdp), metric)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def plot(scaling, path):
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, (states, *times) = figure.subplots(), np.transpose(scaling)
    labels = "pgtorch, average value", "pgtorch, average reward", "SuperLU, average value"
    for own, label, colour in zip(times, labels, ("#0072B2", "#009E73", "#E69F00"), strict=True):
        axes.loglog(states, own, "-o", color=colour, label=label)
    axes.set(xlabel="States of a square grid", ylabel="Seconds for the value and its gradient")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the million states")
    parser.add_argument("--plot", help="save the scaling plot here")
    options = parser.parse_args()
    sides = [5, 32, 100, 316] + [1000] * (not options.quick)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        memory = fresh.submit(peak_memory, sides[-1]).result()

    import peers  # only now, so that JAX is no part of that measurement

    def square(side):
        return lambda end: grid(side, end)

    torch.manual_seed(0)
    public_call(grid(5), draw(grid(5)))()  # loads the kernels
    scaling = exact_gradients(
        [
            ("5×5, one policy", square(5), (), "JAX", peers.jax_dense),
            ("5×5, 256 policies", square(5), (256,), "JAX", peers.jax_dense),
            ("16×16, 64 policies", square(16), (64,), "SuperLU", peers.superlu),
            *((f"{side}×{side}", square(side), (), "SuperLU", peers.superlu) for side in sides),
            (
                "random, 1,000 states",
                lambda _: pg.make_mdp("pgtorch/Garnet-v0", {"n_states": 1000}),
                (),
                "PyTorch",
                peers.torch_dense,
            ),
        ]
    )
    print(f"\nPeak memory for both metrics at {sides[-1]}×{sides[-1]}: {memory:.2f} GB")
    sampled_gradients(peers)
    horizons_and_action_sets(peers)
    first_gradients()
    training_steps()
    if options.plot:
        plot(scaling, options.plot)


if __name__ == "__main__":
    main()
