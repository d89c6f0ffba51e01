import pydoc
from functools import partial

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg

from support import ROOT, close, from_rows, masked, random_logits, random_mdp, uniform

THIRDS = np.full((3, 2, 3), 1 / 3)


def test_dense_sparse_and_float32_arrays_give_the_same_mdp():
    rewards = np.arange(6.0).reshape(3, 2)
    for transitions in (
        THIRDS,
        THIRDS.astype(np.float32),
        torch.tensor(THIRDS),
        scipy.sparse.csr_matrix(THIRDS.reshape(6, 3)),
    ):
        mdp = pg.TabularMDP.from_arrays(transitions, rewards, order="state-first")
        close(pg.average_value(mdp, uniform(mdp), 0.999), 2500, rtol=1e-14)


def test_a_terminal_state_is_worth_nothing_whatever_its_rows_say():
    transitions = [[[0.5, 0.5]], [[0, 0]]]
    mdp = pg.TabularMDP.from_arrays(transitions, [[[1, 3]], [[9, 9]]], terminal=[False, True])
    close(mdp.initial, [1, 0])
    close(pg.state_values(mdp, uniform(mdp), 1), [4, 0])


def test_input_is_copied():
    rewards = torch.ones(3, 2, dtype=torch.float64)
    mdp = pg.TabularMDP.from_arrays(THIRDS, rewards)
    rewards += 1
    close(pg.average_reward(mdp, uniform(mdp)), 1)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.3]), st.booleans())
def test_arrays_round_trip(seed, ending, continuing):
    mdp = random_mdp(seed, ending=ending)
    mdp = mdp.continuing() if continuing else mdp
    again = pg.TabularMDP.from_arrays(*mdp.to_arrays())
    pi = random_logits(again, seed).softmax(-1)
    close(pg.state_values(again, pi, 0.9)[:5], pg.state_values(mdp, pi[:5], 0.9))
    close(pg.average_reward(again, pi), pg.average_reward(mdp, pi[:5]))


def test_arrays_need_no_extra_state_where_marks_suffice(lake):
    assert lake.to_arrays().terminal.nonzero().flatten().tolist() == [5, 7, 11, 12, 15]


def changed(index, value):
    transitions = THIRDS.copy()
    transitions[index] = value
    return transitions


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((changed((2, 1), 0.3), np.zeros((3, 2))), r"state 2, action 1 sum to 0\.9, not 1"),
        ((changed((1, 0), 0), np.zeros((3, 2))), "state 1, action 0 sum to 0, not 1"),
        ((changed((slice(None), 1), 0), np.zeros((3, 2))), "state 0, action 1 sum to 0, not 1"),
        ((changed((1, 1), [1.5, -0.5, 0]), np.zeros((3, 2))), r"state 1, action 1 include the probability -0\.5"),
        ((changed((0, 1, 0), np.nan), np.zeros((3, 2))), "probability nan"),
        ((THIRDS.swapaxes(0, 1), np.zeros((3, 2))), r"transitions\.swapaxes\(0, 1\)"),
        ((THIRDS, np.zeros((2, 3))), r"rewards must have shape"),
        ((THIRDS, np.full((3, 2), np.inf)), "rewards must be finite"),
        ((THIRDS, [[1, 2], [3]]), "rectangular"),
        ((THIRDS, np.zeros((3, 2)), [0.5, 0.2, 0.2]), r"start distribution sums to 0\.9"),
        ((THIRDS, np.zeros((3, 2)), None, [2]), "True or False"),
        ((THIRDS, np.zeros((3, 2)), None, [True] * 3), "every state is terminal"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(pg.InputError, match=message):
        pg.TabularMDP.from_arrays(*arguments)


def test_bad_outcomes_are_named():
    with pytest.raises(pg.InputError, match="next_state must hold whole numbers from 0 to 0"):
        from_rows([(0, 0, 1, 1, 0, False)], [1])
    with pytest.raises(pg.InputError, match="one length"):
        pg.TabularMDP.from_outcomes([0], [0], [0.5, 0.5], [0], [0], [False], [1])


@pytest.mark.parametrize("continuing", [False, True])
def test_outcomes_rebuild_the_mdp_and_take_new_rewards(continuing):
    mdp = masked(random_mdp(0, 4, 3, ending=0.3), 0)
    mdp = mdp.continuing() if continuing else mdp
    pi, rewards = uniform(mdp), mdp.outcomes.reward
    values = pg.state_values(mdp, pi, 0.9)
    close(pg.state_values(pg.TabularMDP.from_outcomes(*mdp.outcomes), pi, 0.9), values)
    close(pg.state_values(mdp.replace(outcome_rewards=2 * rewards), pi, 0.9), 2 * values)


def test_rewards_by_outcome_keep_their_spread(lake):
    def variance(mdp):
        return pg.reinforce_moments(mdp, uniform(mdp), pg.AverageValue(0.99), horizon=np.inf).total_variance

    on_arrival = np.broadcast_to(np.arange(16) == 15, (16, 4, 16))
    close(variance(lake.replace(rewards=on_arrival)), variance(lake))
    coin = from_rows([(0, a, 0.5, 0, r, True) for a in (0, 1) for r in (-1, 1)], [1])
    close(variance(coin.replace(outcome_rewards=10 * coin.outcomes.reward)), 100 * 0.5)  # ‖∇log π‖² = 1/2


def test_a_hole_stays_worth_nothing(lake):
    pi, from_a_hole = uniform(lake), lake.replace(initial=np.eye(16)[5])
    close(from_a_hole.replace(rewards=np.ones((16, 4))).outcomes.reward[from_a_hole.outcomes.state == 5], 0)
    for metric in (pg.AverageValue(0.9, 5, entropy=1), pg.FiniteHorizon(3, weights=5, entropy=1)):
        close(
            [metric(lake, pi), torch.func.vmap(partial(metric, lake))(pi[None])[0], pg.optimum(lake, metric).value], 0
        )
        close(pg.reinforce(lake, pi, metric, episodes=2), 0)
    close(pg.AverageValue(0.9, entropy=1)(from_a_hole, pi), 0)


def test_an_end_state_needs_no_outcomes_and_no_policy():
    mdp = from_rows([(0, 0, 1, 1, 1, True), (0, 1, 1, 1, 3, True)], [1, 0])
    for metric in (pg.AverageValue(0.9), pg.AverageValue(1), pg.AverageReward(), pg.FiniteHorizon(4)):
        close(metric(mdp, [[0.5, 0.5], [0, 0]]), 2)
    with pytest.raises(pg.InputError, match="sums to 0 in state 0"):
        pg.average_reward(mdp, [[0, 0], [0, 0]])


def test_rounded_probabilities_get_a_hint_that_applies():
    with pytest.raises(pg.InputError, match=r"0\.9999, not 1.*more digits"):
        from_rows([(0, 0, 0.3333, 0, r, False) for r in range(3)], [1])


def test_an_mdp_shows_only_what_the_manual_does(lake):
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in dir(lake) if getattr(lake, name, ...) is ... or name not in reference] == []
    assert "derived" not in pydoc.render_doc(pg.TabularMDP)
