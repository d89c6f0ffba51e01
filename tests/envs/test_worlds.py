import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import pgtorch as pg
from pgtorch.envs.readers.verify import verify

from support import close, gradient, uniform

IDS = [name for name in gymnasium.registry if name.startswith("pgtorch/")]


def grid_world(**kwargs):
    return gymnasium.make("pgtorch/GridWorld-v0", **kwargs).unwrapped


@pytest.mark.parametrize("name", IDS)
def test_each_world_is_a_real_environment_that_steps_by_its_table(name):
    env = gymnasium.make(name).unwrapped
    check_env(env)
    verify(env, env.mdp, name)


def test_what_each_move_pays():
    table = grid_world(
        layout=["S#T", "XHG"], reward_step=0.1, reward_boundary=-2, reward_forbidden=-3, reward_target=4
    ).P
    assert [table[0][a] for a in range(5)] == [
        [(1, s, r, False)] for s, r in [(0, -2), (0, -2), (2, -3), (0, -2), (0, 0.1)]
    ]
    assert (table[1][4], table[1][2], table[2][1]) == ([(1, 1, 4, False)], [(1, 4, 4, True)], [(1, 3, -3, True)])


def test_slips_go_to_the_sides_and_staying_never_slips():
    env = grid_world(layout=".../.../...", slip=0.2)
    moves = env.mdp.to_arrays().transitions[4]
    close(moves[0], [0, 0.8, 0, 0.1, 0, 0.1, 0, 0, 0])
    close(moves[4, 4], 1)


def test_starts():
    close(grid_world(layout="S.S").mdp.initial, [0.5, 0, 0.5])
    close(grid_world(layout=".XGH").mdp.initial, [0.5, 0.5, 0, 0])


def test_rendering_shows_the_agent():
    text, picture = (grid_world(layout="S#/.G", render_mode=mode) for mode in ("ansi", "rgb_array"))
    for env in (text, picture):
        env.reset(seed=0)
    before = picture.render()
    text.step(2), picture.step(2)
    assert text.render() == "S #\n@ G\n"
    assert before.shape == (128, 128, 3) and (picture.render()[96, 32] == before[32, 32]).all()


@pytest.mark.parametrize(("layout", "steps"), [("cliff", 13), ("four_rooms", 20)])
def test_shortest_paths_of_the_named_layouts(layout, steps):
    close(pg.optimum(grid_world(layout=layout).mdp, pg.AverageValue(0.9)).value, 0.9 ** (steps - 1))


@settings(max_examples=25)
@given(st.integers(2, 30), st.integers(0, 100))
def test_a_maze_is_a_tree_that_its_seed_decides(size, seed):
    mdp = grid_world(layout="maze", size=size, seed=seed).mdp
    assert mdp.grid == grid_world(layout="maze", size=size, seed=seed).mdp.grid and mdp.grid.cells().shape == (
        size,
        size,
    )
    assert (mdp.next_state != mdp.state).sum() == 2 * (mdp.n_states - 1)
    assert (pg.stationary_distribution(mdp, uniform(mdp)) > 0).all()


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"layout": ["...", ".."]}, "line 2: this row has 2 cells, but line 1 has 3"),
        ({"layout": "rooms"}, "unknown layout 'rooms'"),
        ({"layout": "#G"}, "no cell where an episode could start"),
        ({"slip": 2}, "slip must be"),
        ({"size": 9}, "layout=maze"),
        ({"layout": "maze", "size": 10**5}, "size must be"),
        ({"colour": 1}, "colour"),
    ],
)
def test_bad_arguments_are_named(kwargs, message):
    with pytest.raises(pg.InputError, match=message):
        pg.make_mdp("pgtorch/GridWorld-v0", kwargs)


def test_sutton_and_bartos_published_values():
    """Reinforcement Learning: An Introduction, second edition, examples 3.5 and 3.8."""
    mdp = pg.make_mdp("pgtorch/SuttonBartoGrid-v0")
    best = pg.state_values(mdp, pg.optimum(mdp, pg.AverageValue(0.9)).policy, 0.9)
    close(pg.state_values(mdp, uniform(mdp), 0.9)[:5], [3.3, 8.8, 4.4, 5.3, 1.5], 0.05)
    close(best[:5], [22.0, 24.4, 22.0, 19.4, 17.5], 0.05)
    close(best[1], 10 / (1 - 0.9**5))


def test_dadashis_vertices():
    """From a separate dense NumPy calculation."""
    values = pg.state_values(
        pg.make_mdp("pgtorch/Dadashi-v0"), torch.eye(2).double()[torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])], 0.9
    )
    close(values, [(0.163636, 1.890909), (-2.465900, -1.712530), (-0.813149, 1.262976), (-0.946, -0.346)], 1e-6)


def test_the_chains_gradient_vanishes_with_its_length():
    def norm(length):
        mdp = pg.make_mdp("pgtorch/Chain-v0", {"length": length})
        close(pg.optimum(mdp, pg.AverageValue(0.9)).value, 0.9 ** (length - 1) / 0.1)
        return gradient(lambda pi: pg.average_value(mdp, pi, 0.9), uniform(mdp).log()).norm()

    assert norm(20) < 3.0**-10 * norm(10)


def test_a_garnet_has_its_branching_and_its_seed():
    first, same, other = (pg.make_mdp("pgtorch/Garnet-v0", {"seed": s, "branching": 7}).to_arrays() for s in (1, 1, 2))
    assert np.all((first.transitions > 0).sum(-1).numpy() == 7)
    assert torch.equal(first.transitions, same.transitions) and not torch.equal(first.rewards, other.rewards)


def test_an_environment_follows_a_trained_model_and_starts_where_it_is_told():
    initial, rewards = torch.tensor([1.0, 0], requires_grad=True), torch.zeros(2, 1, requires_grad=True)
    env = pg.TabularEnv(pg.TabularMDP.from_arrays([[[1, 0]], [[0, 1]]], rewards, initial))
    assert env.reset()[0] == env.P[0][0][0][2] == 0
    initial.data, rewards.data = initial.data.flip(0), rewards.data + 3
    assert (env.reset()[0], env.P[0][0][0][2], env.initial_state_distrib[1]) == (1, 3, 1)
    assert env.reset(options={"state": 0})[0] == env.step(0)[0] == 0
    with pytest.raises(pg.InputError, match="from 0 to 1"):
        env.reset(options={"state": 2})


def test_an_unknown_option_of_reset_is_refused(grid):
    with pytest.raises(pg.InputError, match=r"state alone, not \['start'"):
        pg.TabularEnv(grid).reset(options={"start": 3})
