"""Arrays as toolboxes and course code hold them."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg

from support import close

pytestmark = pytest.mark.filterwarnings("error")


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 4))
def test_every_form_gives_the_same_world(seed, n, n_actions):
    random = np.random.default_rng(seed)
    moves = random.dirichlet(np.ones(n), (n, n_actions)) * (random.random((n, n_actions, n)) < 0.7) + np.eye(n)[:, None]
    moves /= moves.sum(-1, keepdims=True)
    paid, sparse = random.normal(size=moves.shape), scipy.sparse.csr_matrix
    means = (moves * paid).sum(-1)
    for order, form in [
        ("state-first", lambda x: x),
        ("action-first", lambda x: x.swapaxes(0, 1)),
        ("action-last", lambda x: x.swapaxes(1, 2).tolist()),
        ("state-first", lambda x: sparse(x.reshape(-1, n))),
        ("action-first", lambda x: sparse(x.swapaxes(0, 1).reshape(-1, n))),
        (None, lambda x: list(map(sparse, x.swapaxes(0, 1)))),
    ]:
        for rewards, expected in [
            (form(paid), means),
            (means, means),
            (sparse(means), means),
            (means[:, 0], means[:, :1]),
        ]:
            arrays = pg.TabularMDP.from_arrays(form(moves), rewards, order=order).to_arrays()
            close(arrays.transitions, moves)
            close(arrays.rewards, expected)


def test_an_order_that_cannot_be_told_is_refused():
    """pymdptoolbox's small(). At best, v(0) = 10 + 0.9 v(1) and v(1) = −1 + 0.9 (0.8 v(0) + 0.2 v(1))."""
    moves, rewards = np.array([[[0.5, 0.5], [0.8, 0.2]], [[0, 1], [0.1, 0.9]]]), [[5, 10], [-1, 2]]
    best = pg.optimum(pg.TabularMDP.from_arrays(moves, rewards, [1, 0], order="action-first"), pg.AverageValue(0.9))
    close(best.value, np.linalg.solve([[1, -0.9], [-0.72, 0.82]], [10, -1])[0])
    for transitions in (moves, scipy.sparse.csr_array(moves.reshape(4, 2))):
        with pytest.raises(pg.InputError, match='order="action-first"'):
            pg.TabularMDP.from_arrays(transitions, rewards)


def test_actions_last_and_a_probability_that_rounds_below_zero():
    moves = np.array([[[0.8], [0.2], [1 - 0.8 - 0.2]]] * 3)
    assert moves.min() < 0
    close(pg.TabularMDP.from_arrays(moves, [1, 2, 3]).to_arrays().transitions, [0.8, 0.2, 0])


def test_a_terminal_states_own_reward_is_refused_with_advice_that_pays_it():
    moves, ends = [[[0, 1]], [[0, 1]]], [False, True]
    with pytest.raises(pg.InputError, match=r"state 1 is terminal.*r\[s\] \+ gamma \* r\[t\]"):
        pg.TabularMDP.from_arrays(moves, [2, 10], terminal=ends)
    advised = pg.TabularMDP.from_arrays(moves, [[[2, 2 + 0.9 * 10]], [[0, 0]]], terminal=ends)
    close(pg.optimum(advised, pg.AverageValue(0.9)).value, 11)
    close(pg.optimum(pg.TabularMDP.from_arrays(moves, [-1, -1], terminal=ends), pg.AverageValue(0.9)).value, -1)


def test_dense_arrays_of_our_own_say_their_order():
    mdp = pg.make_mdp("pgtorch/Dadashi-v0")
    assert pg.TabularMDP.from_arrays(*mdp.to_arrays()).fingerprint() == mdp.fingerprint()
