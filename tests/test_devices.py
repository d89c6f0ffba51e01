"""Everything works on a device that is not the CPU: a stand-in, and CUDA where there is one."""

from functools import partial

import pytest
import torch

import pgtorch as pg

from device import StandIn
from support import close, masked, random_logits, random_mdp

MDP, VALUE = masked(random_mdp(0, 4, 3, 4, 0.2), 0), pg.AverageValue(0.9, entropy=0.1)
LOGITS = random_logits(MDP).masked_fill(~MDP.allowed, -torch.inf)


@pytest.fixture(params=["stand-in", "cuda"])
def device(request):
    if request.param == "stand-in":
        with StandIn() as device:
            yield device
    elif torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        pytest.skip("no GPU")


def seeded():
    return torch.Generator().manual_seed(0)


def test_the_device_forbids_mixing(device):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).to(device) + torch.ones(2)


DIFFERENTIABLE = {
    "value": partial(VALUE, MDP),
    "total": partial(pg.AverageValue(1), MDP),
    "reward": partial(pg.average_reward, MDP),
    "horizon": partial(pg.FiniteHorizon(3, entropy=0.1, final_values=[1, 2, 3, 4]), MDP),
    "values": lambda pi: pg.state_values(MDP, pi, 0.9) + pg.action_values(MDP, pi, 0.9).amax(-1),
    "long run": lambda pi: pg.differential_values(MDP, pi) * pg.stationary_distribution(MDP, pi),
    "chain": lambda pi: (
        pg.policy_transitions(MDP, pi) @ pg.policy_rewards(MDP, pi) * pg.discounted_occupancy(MDP, pi, 0.9)
    ),
    "reinforce": lambda pi: pg.reinforce(MDP, pi, VALUE, episodes=4, baseline=pi[:, 0], generator=seeded()),
    "actor-critic": lambda pi: pg.actor_critic(MDP, pi, VALUE, episodes=4, critic=pi[:, 0], generator=seeded()),
}
PLAIN = {
    "advantages": lambda pi: pg.advantages(MDP, pi, VALUE),
    "sample": lambda pi: pg.sample(MDP, pi, episodes=2, horizon=3, generator=seeded()).rewards,
    "moments": lambda pi: pg.reinforce_moments(MDP, pi, VALUE).mean,
    "td": lambda pi: pg.td_fixed_point(MDP, pi, 0.9, pi[:, :2]),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE | PLAIN)
def test_results_are_the_same_and_stay_on_the_device(name, device):
    def on(device):
        logits = LOGITS.clone().to(device).requires_grad_(name in DIFFERENTIABLE)
        result = (DIFFERENTIABLE | PLAIN)[name](logits.softmax(-1))
        assert result.device == device
        return [result, *torch.autograd.grad(result.sum(), logits)] if name in DIFFERENTIABLE else [result]

    for there, here in zip(on(device), on(torch.device("cpu")), strict=True):
        close(there.cpu(), here, 1e-10)


def test_an_estimator_is_checked_where_its_policy_is(device):
    def estimator(mdp, pi, metric, *, generator):
        return torch.ones(1).to(device) * pg.reinforce(
            mdp, pi.mul(torch.ones(3).to(device)), metric, episodes=8, generator=generator
        )

    assert not pg.check_estimator(estimator, MDP, LOGITS.softmax(-1).to(device), VALUE, samples=40).biased


@pytest.mark.parametrize("estimator", [lambda: pg.exact, lambda: pg.Reinforce(4), lambda: pg.ActorCritic(4)])
@pytest.mark.parametrize("update", [lambda: None, pg.NaturalGradient, pg.PPO])
def test_training_is_the_same(estimator, update, device):
    def on(device):
        policy = pg.SoftmaxPolicy.from_logits(random_logits(MDP).to(device), MDP.allowed)
        parts = {"estimator": estimator(), "update": update(), "generator": seeded(), "compile": False}
        return list(pg.ascend(MDP, policy, VALUE, updates=3, **parts))[-1].pi.cpu()

    close(on(device), on("cpu"), 1e-6)
