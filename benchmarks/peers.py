"""What pgtorch is measured against. Each function returns a call that gives (value, gradient by the logits)."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import splu

import pgtorch as pg

jax.config.update("jax_enable_x64", True)


def jax_dense(mdp, logits, gamma):
    """jit(vmap(grad)) of a dense solve."""
    transitions, rewards, initial, _ = (jnp.asarray(part.numpy()) for part in mdp.to_arrays())

    def value(theta):
        pi = jax.nn.softmax(theta)
        matrix = jnp.eye(len(pi)) - gamma * jnp.einsum("sa,sat->st", pi, transitions)
        return initial @ jnp.linalg.solve(matrix, (pi * rewards).sum(-1))

    both = jax.value_and_grad(value)
    compiled, theta = jax.jit(jax.vmap(both) if logits.ndim == 3 else both), jnp.asarray(logits.numpy())
    return lambda: jax.block_until_ready(compiled(theta))


def torch_dense(mdp, logits, gamma):
    """torch.linalg.solve under autograd."""
    transitions, rewards, initial, _ = mdp.to_arrays()
    theta, identity = logits.clone().requires_grad_(), torch.eye(mdp.n_states, dtype=torch.float64)

    def call():
        pi = theta.softmax(-1)
        matrix = identity - gamma * torch.einsum("sa,sat->st", pi, transitions)
        value = initial @ torch.linalg.solve(matrix, (pi * rewards).sum(-1))
        return value.detach(), torch.autograd.grad(value, theta)[0]

    return call


def superlu(mdp, logits, gamma):
    """One factorisation for both solves, and the policy gradient theorem. Assembly only refills a fixed pattern."""
    table, (n, n_actions) = mdp.table, logits.shape[-2:]
    onward = table.probability * ~table.terminated
    moves = scipy.sparse.csr_array((onward, (mdp.pair, mdp.next_state)), shape=(n * n_actions, n))
    rewards = np.bincount(mdp.pair, table.probability * table.reward).reshape(n, n_actions)
    places, slot = np.unique(np.r_[mdp.next_state * n + mdp.state, np.arange(n) * (n + 1)], return_inverse=True)
    pattern = (places % n).astype(np.int32), np.searchsorted(places, np.arange(n + 1) * n).astype(np.int32)

    def one(theta):
        pi = np.exp(theta - theta.max(-1, keepdims=True))
        pi /= pi.sum(-1, keepdims=True)
        entries = np.bincount(slot, np.concatenate([-gamma * pi.ravel()[mdp.pair] * onward, np.ones(n)]))
        matrix = scipy.sparse.csc_array((entries, *pattern), shape=(n, n))
        factor = splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        values, visits = factor.solve((pi * rewards).sum(-1)), factor.solve(table.initial, trans="T")
        q = rewards + gamma * (moves @ values).reshape(n, n_actions)
        return table.initial @ values, visits[:, None] * pi * (q - values[:, None])

    batch = logits.numpy().reshape(-1, n, n_actions)
    return lambda: tuple(map(np.array, zip(*map(one, batch), strict=True)))


def jax_reinforce(mdp, logits, gamma, episodes, horizon):
    """The same estimator under jit, on a deterministic world with no end: inverse-CDF draws and per-pair sums."""
    table, (n, n_actions) = mdp.table, logits.shape
    following, reward, initial = map(jnp.asarray, (table.next_state, table.reward, table.initial))

    def estimate(theta, key):
        pi = jax.nn.softmax(theta)
        cumulative, (first, rest) = jnp.cumsum(pi, -1)[:, :-1], jax.random.split(key)

        def step(states, draws):
            pairs = states * n_actions + (cumulative[states] <= draws[:, None]).sum(-1)
            return following[pairs], pairs

        starts = jax.random.choice(first, n, (episodes,), p=initial)
        pairs = jax.lax.scan(step, starts, jax.random.uniform(rest, (horizon, episodes)))[1]
        paid = gamma ** jnp.arange(horizon)[:, None] * reward[pairs]
        returns = jax.lax.scan(lambda later, now: (later + now,) * 2, jnp.zeros(episodes), paid, reverse=True)[1]
        weights = jnp.zeros(n * n_actions).at[pairs].add(returns).reshape(n, n_actions) / episodes
        return returns[0].mean(), weights - pi * weights.sum(-1, keepdims=True)

    compiled, theta = jax.jit(estimate), jnp.asarray(logits.numpy())
    keys = iter(list(jax.random.split(jax.random.key(0), 4096)))
    return lambda: jax.block_until_ready(compiled(theta, next(keys)))


def textbook_reinforce(mdp, logits, gamma, episodes, horizon):
    """A `Categorical` for each step of `env.step`."""
    env, theta = pg.TabularEnv(mdp), logits.clone().requires_grad_()
    env.reset(seed=0)

    def call():
        total, objective = 0.0, torch.zeros(())
        for _ in range(episodes):
            state, scores = env.reset()[0], torch.zeros(())
            for t in range(horizon):
                choice = torch.distributions.Categorical(logits=theta[state])
                action = choice.sample()
                state, reward, *_ = env.step(int(action))
                scores = scores + choice.log_prob(action)
                total, objective = total + gamma**t * reward, objective + gamma**t * reward * scores
        return total / episodes, torch.autograd.grad(objective / episodes, theta)[0]

    return call


def jax_horizon(mdp, logits, gamma, steps):
    """Backward induction under jit(grad), with gathered next states, on a deterministic world with no end."""
    following, rewards = (jnp.asarray(part.reshape(logits.shape)) for part in (mdp.next_state, mdp.table.reward))
    initial = jnp.asarray(mdp.table.initial)

    def value(theta):
        pi = jax.nn.softmax(theta)

        def back(values, _):
            return (pi * (rewards + gamma * values[following])).sum(-1), None

        return initial @ jax.lax.scan(back, jnp.zeros(len(pi)), length=steps)[0]

    compiled, theta = jax.jit(jax.value_and_grad(value)), jnp.asarray(logits.numpy())
    return lambda: jax.block_until_ready(compiled(theta))
