"""Whole training runs under JAX. Each function returns a call that gives the last logits."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)


def model(mdp):
    return [jnp.asarray(part.numpy()) for part in mdp.to_arrays()[:3]]


def values(pi, transitions, rewards, gamma):
    matrix = jnp.eye(len(pi)) - gamma * jnp.einsum("sa,sat->st", pi, transitions)
    return jnp.linalg.solve(matrix, (pi * rewards).sum(-1))


def exact_step(mdp, gamma, rule, lr):
    """step((logits, mean, square), count) for sgd, adam, natural or sign."""
    transitions, rewards, initial = model(mdp)
    gradient = jax.grad(lambda theta: initial @ values(jax.nn.softmax(theta), transitions, rewards, gamma))

    def step(state, count):
        theta, mean, square = state
        if rule == "natural":
            v = values(jax.nn.softmax(theta), transitions, rewards, gamma)
            return (theta + lr * (rewards + gamma * transitions @ v - v[:, None]) / (1 - gamma), mean, square), None
        g = gradient(theta)
        if rule == "adam":
            mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
            g = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        if rule == "momentum":
            g = mean = 0.9 * mean + g
        return (theta + lr * g, mean, square), None

    return step


def scanned(step, logits, updates):
    def run(theta):
        return jax.lax.scan(step, (theta, 0 * theta, 0 * theta), jnp.arange(1.0, updates + 1))[0][0]

    compiled, theta = jax.jit(jax.vmap(run) if logits.ndim == 3 else run), jnp.asarray(logits.numpy())
    return lambda: np.asarray(compiled(theta))


def from_python(step, logits, updates):
    compiled, first = jax.jit(lambda theta: step((theta, 0, 0), 1)[0][0]), jnp.asarray(logits.numpy())

    def call():
        theta = first
        for _ in range(updates):
            theta = compiled(theta)
        return np.asarray(theta)

    return call


def deterministic(mdp):
    shape = mdp.n_states, mdp.n_actions
    return jnp.asarray(mdp.next_state.reshape(shape)), *model(mdp)[1:]


def reinforce(mdp, logits, gamma, lr, horizon, updates):
    """One episode for each update, with no baseline, on a deterministic world with no end."""
    following, rewards, initial = deterministic(mdp)
    discounts, starts = gamma ** jnp.arange(horizon), jnp.cumsum(initial)[:-1]

    def update(theta, draws):
        pi = jax.nn.softmax(theta)
        cumulative = jnp.cumsum(pi, -1)[:, :-1]

        def step(s, draw):
            a = (cumulative[s] <= draw).sum()
            return following[s, a], (s, a)

        s, a = jax.lax.scan(step, (starts <= draws[0]).sum(), draws[1:])[1]
        credit = jnp.zeros_like(theta).at[s, a].add(jnp.cumsum((discounts * rewards[s, a])[::-1])[::-1])
        return theta + lr * (credit - pi * credit.sum(-1, keepdims=True)), None

    run = jax.jit(lambda theta, key: jax.lax.scan(update, theta, jax.random.uniform(key, (updates, horizon + 1)))[0])
    return lambda: np.asarray(run(jnp.asarray(logits.numpy()), jax.random.key(0)))


def one_step_actor_critic(mdp, logits, gamma, lr, critic_lr, horizon, updates):
    """A table of logits and one of values, on a deterministic world with no end, in episodes of `horizon` steps."""
    following, rewards, initial = deterministic(mdp)
    starts = jnp.cumsum(initial)[:-1]

    def update(carry, draws):
        theta, v, s, t = carry
        s = jnp.where(t == 0, (starts <= draws[0]).sum(), s)
        pi = jax.nn.softmax(theta[s])
        a = (jnp.cumsum(pi)[:-1] <= draws[1]).sum()
        delta = rewards[s, a] + gamma * v[following[s, a]] - v[s]
        theta = theta.at[s].add(lr * gamma**t * delta * (jax.nn.one_hot(a, len(pi)) - pi))
        return (theta, v.at[s].add(critic_lr * delta), following[s, a], (t + 1) % horizon), None

    def run(theta, key):
        first = theta, jnp.zeros(len(theta)), jnp.int64(0), jnp.int64(0)
        return jax.lax.scan(update, first, jax.random.uniform(key, (updates, 2)))[0][0]

    compiled = jax.jit(run)
    return lambda: np.asarray(compiled(jnp.asarray(logits.numpy()), jax.random.key(0)))
