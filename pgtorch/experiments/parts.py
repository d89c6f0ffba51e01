"""The table of built-in parts, and how settings become a learner."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pgtorch import losses
from pgtorch._runtime.memory import memory_limit
from pgtorch.agents.estimators.actor_critic import ActorCritic
from pgtorch.agents.estimators.expected import expected
from pgtorch.agents.estimators.grpo import GRPO, RLOO
from pgtorch.agents.estimators.reinforce import EnvReinforce, Reinforce
from pgtorch.agents.learner import Learner
from pgtorch.agents.loop import adam_defaults, check_parts
from pgtorch.agents.updates.adam import Adam
from pgtorch.agents.updates.natural import NaturalGradient, sampled_defaults
from pgtorch.agents.updates.ppo import PPO
from pgtorch.agents.updates.sgd import SGD
from pgtorch.envs.features import pair_features, state_features
from pgtorch.envs.readers.sources import World, open_world
from pgtorch.errors import InputError, check_keywords
from pgtorch.estimators.behavior import Behavior
from pgtorch.estimators.protocol import Estimator, estimate, exact
from pgtorch.estimators.slopes import Loss
from pgtorch.experiments import plugins
from pgtorch.experiments.settings import AUTO, EXTERNAL, Settings
from pgtorch.model.policies import LinearSoftmaxPolicy, MLPPolicy, SoftmaxPolicy, is_table, trainable
from pgtorch.objectives.metrics import AverageReward, AverageValue, FiniteHorizon
from pgtorch.objectives.protocol import Objective, knows, returns_or_plain

_OF_OBJECTIVE = ("gamma", "weights", "entropy", "kl", "time_limit")
_SAMPLING = ("episodes", "horizon", "trace_decay")
#: Arguments of built-in parts that a run supplies itself.
_SUPPLIED = (*_SAMPLING, "groups", "loss", "params", "lr", "maximize", "make_env")
#: The settings that a user's part gets, if it has parameters of those names.
OFFERED = {"metric": _OF_OBJECTIVE, "policy": ("init_scale",), "gradient": _SAMPLING}


class Part(NamedTuple):
    """How to make a part, and all that other code may need to know of it without making it."""

    make: Callable[..., Any]  # make(settings, *context, **kwargs)
    passes_to: Callable[..., object] | None = None  # what takes those kwargs, unless `make` names them
    is_own: bool = False  # a user's module:name
    # An objective's:
    describe: Callable[[Settings], str] | None = None
    is_long_run: Callable[[Settings], bool] = lambda settings: False
    # A policy's:
    is_tabular: bool = False  # it can reach the optimum
    is_timed: bool = False
    load: Callable[[dict[str, Any]], nn.Module] | None = None  # from its state_dict
    # An estimator's:
    is_exact: bool = False
    gives_advantages: bool = True
    takes: tuple[str, ...] = ()  # those of the settings `loss` and `behavior` that apply to it
    audit: str = ""  # how `audit` examines it: by "variants", "lambdas" or "groups"
    # An optimiser's:
    defaults: Callable[[nn.Module, Objective, bool], dict[str, Any]] = lambda policy, metric, is_exact: {}
    can_stall: bool = False  # on a plateau that the natural gradient would leave


def _scatter(settings: Settings, last: nn.Parameter, inputs: torch.Tensor, generator: torch.Generator) -> None:
    """Draw the last layer, so that the logits have about the deviation `init_scale`."""
    if settings.init_scale:
        size = float(inputs.square().sum(-1).mean()) or 1
        last.data.normal_(0, settings.init_scale / size**0.5, generator=generator)


def _table(settings: Settings, world: World, generator: torch.Generator) -> nn.Module:
    policy = SoftmaxPolicy(*world.shape, world.allowed)
    if part_of(settings, "policy").is_timed:
        if settings.time_limit is None:
            raise InputError("it has a table for each step, so it needs a time_limit")
        if (size := settings.time_limit * policy.logits.numel()) > memory_limit() // 200:
            raise InputError(f"its {size:,} logits are too many to train here. Use a shorter time_limit, or a table")
        policy = SoftmaxPolicy.from_logits(np.zeros((settings.time_limit, *world.shape)), world.allowed)
    _scatter(settings, policy.logits, torch.ones(1), generator)
    return policy


def _value(settings: Settings, reference: Any = None) -> Objective:
    shared = settings.gamma, settings.weights, settings.entropy
    if settings.time_limit is None:
        return AverageValue(*shared, settings.kl, reference)
    timed = part_of(settings, "policy").is_timed or None
    return FiniteHorizon(settings.time_limit, *shared, timed=timed, kl=settings.kl, reference=reference)


def _reward(settings: Settings, reference: Any = None) -> Objective:
    if settings.time_limit is not None:
        raise InputError("the long run has no time_limit. Use the metric value, with gamma = 1 for a total")
    return AverageReward(settings.entropy, settings.kl, reference)


def _describe_value(settings: Settings) -> str:
    weights = f"state {settings.weights}" if isinstance(settings.weights, int) else f"{settings.weights} weights"
    name = f"return within {settings.time_limit:,} steps" if settings.time_limit else "average value"
    return f"{name} (gamma {settings.gamma:.12g}, {weights})"


def _load_table(state: dict[str, Any]) -> nn.Module:
    return SoftmaxPolicy.from_logits(state["logits"], state.get("allowed"))


def _load_linear(state: dict[str, Any]) -> nn.Module:
    return LinearSoftmaxPolicy(state["features"], state.get("allowed"))


def _load_mlp(state: dict[str, Any]) -> nn.Module:
    hidden, n_actions = state["outer"].shape
    return MLPPolicy(state["features"], n_actions, hidden, torch.Generator(), state.get("allowed"))


def _linear(settings: Settings, world: World, generator: torch.Generator) -> nn.Module:
    features = pair_features(state_features(world.mdp, world.shape[0]), world.shape[1])
    policy = LinearSoftmaxPolicy(features, world.allowed)
    _scatter(settings, policy.weights, policy.features, generator)
    return policy


def _mlp(settings: Settings, world: World, generator: torch.Generator, hidden: int = 32) -> nn.Module:
    features = state_features(world.mdp, world.shape[0], centred=True)
    policy = MLPPolicy(features, world.shape[1], hidden, generator, world.allowed)
    _scatter(settings, policy.outer, (policy.features @ policy.inner.data).tanh(), generator)
    return policy


def _reinforce(settings: Settings, world: World, **kwargs: Any) -> Reinforce:
    options = settings.episodes, settings.horizon, settings.trace_decay
    if steps_env(settings, world):
        return EnvReinforce(world.make_env, *options, **kwargs)
    return Reinforce(*options, **kwargs)


def _actor_critic(settings: Settings, world: World, **kwargs: Any) -> ActorCritic:
    make_env = world.make_env if steps_env(settings, world) else None
    return ActorCritic(settings.episodes, settings.horizon, settings.trace_decay, make_env=make_env, **kwargs)


def _grpo(settings: Settings, world: World, **kwargs: Any) -> GRPO:
    if world.mdp is None or settings.sampler == "env":
        raise InputError("it samples its groups from a model. Through env.step, use reinforce or actor-critic")
    estimator = GRPO(horizon=settings.horizon, **kwargs)
    if settings.episodes % estimator.group_size:
        raise InputError(f"episodes sets the groups, so it must be a multiple of group_size, {estimator.group_size}")
    return replace(estimator, groups=settings.episodes // estimator.group_size)


def _ppo_defaults(policy: nn.Module, metric: Objective, is_exact: bool) -> dict[str, Any]:
    return {"lr": 0.02 if is_table(policy) else 0.001 if isinstance(policy, MLPPolicy) else 0.01}


def _adam(settings: Settings, policy: nn.Module, **kwargs: Any) -> Any:
    return (Adam if set(kwargs) <= {"lr", "betas", "eps"} else torch.optim.Adam)(trainable(policy), **kwargs)


def _sgd_defaults(policy: nn.Module, metric: Objective, is_exact: bool) -> dict[str, Any]:
    return {"lr": {SoftmaxPolicy: 1.0, LinearSoftmaxPolicy: 0.5}.get(type(policy), 0.1)}


def _natural_defaults(policy: nn.Module, metric: Objective, is_exact: bool) -> dict[str, Any]:
    if is_exact and is_table(policy):
        return {"lr": 0.01, "growth": 1.1}
    limits = sampled_defaults(policy, returns_or_plain(metric))
    return {"lr": limits.lr, "max_change": limits.max_change} | (
        {} if is_table(policy) else {"damping": limits.damping}
    )


def _sgd(settings: Settings, policy: nn.Module, **kwargs: Any) -> Any:
    return (SGD if set(kwargs) == {"lr"} else torch.optim.SGD)(trainable(policy), **kwargs)


PARTS: dict[str, dict[str, Part]] = {
    "metric": {
        "value": Part(_value, describe=_describe_value, is_long_run=lambda settings: settings.weights == "stationary"),
        "reward": Part(_reward, describe=lambda settings: "average reward", is_long_run=lambda settings: True),
    },
    "policy": {
        "table": Part(_table, load=_load_table, is_tabular=True),
        "timed": Part(_table, load=_load_table, is_tabular=True, is_timed=True),
        "linear": Part(_linear, load=_load_linear),
        "mlp": Part(_mlp, load=_load_mlp),
    },
    "gradient": {
        "exact": Part(lambda settings, world: exact, is_exact=True),
        "reinforce": Part(_reinforce, Reinforce, audit="variants"),
        "actor-critic": Part(_actor_critic, ActorCritic, audit="lambdas", takes=("behavior",)),
        "grpo": Part(_grpo, GRPO, audit="groups", gives_advantages=False, takes=("loss", "behavior")),
        "rloo": Part(partial(_grpo, **RLOO), GRPO, audit="groups", gives_advantages=False, takes=("loss", "behavior")),
    },
    "optimizer": {
        "adam": Part(_adam, torch.optim.Adam, defaults=adam_defaults, can_stall=True),
        "sgd": Part(_sgd, torch.optim.SGD, defaults=_sgd_defaults, can_stall=True),
        "ppo": Part(lambda settings, policy, **kwargs: PPO(**kwargs), PPO, defaults=_ppo_defaults),
        "natural": Part(
            lambda _, policy, **kwargs: NaturalGradient(**kwargs), NaturalGradient, defaults=_natural_defaults
        ),
    },
}


def _own_metric(settings: Settings, **kwargs: Any) -> Any:
    own = plugins.load(settings.metric)
    offered = plugins.accepted(own, **{name: getattr(settings, name) for name in _OF_OBJECTIVE})
    return plugins.instance(own, offered | kwargs, 2)


def _own_policy(settings: Settings, world: World, generator: torch.Generator, **kwargs: Any) -> Any:
    own = plugins.load(settings.policy)
    check_keywords(kwargs, own, 1, ["generator"])
    offered = plugins.accepted(own, generator=generator, init_scale=settings.init_scale)
    with torch.random.fork_rng([]):  # PyTorch's layers draw their first weights from the global generator
        torch.set_rng_state(seeded(settings.seed, 1).get_state())
        sizes = SimpleNamespace(n_states=world.shape[0], n_actions=world.shape[1], allowed=None)
        return own(world.mdp or sizes, **offered | kwargs)


def _own_estimator(settings: Settings, world: World, **kwargs: Any) -> Any:
    own = plugins.load(settings.gradient)
    offered = plugins.accepted(own, **{name: getattr(settings, name) for name in _SAMPLING})
    return plugins.instance(own, offered | kwargs, 3, generator=None)


def _own_update(settings: Settings, policy: nn.Module, **kwargs: Any) -> Any:
    own = plugins.load(settings.optimizer)
    if isinstance(own, type) and issubclass(own, torch.optim.Optimizer):
        check_keywords(kwargs, own, 1)
        return own(trainable(policy), **kwargs)
    return plugins.instance(own, kwargs, 2)


_OWN: dict[str, Callable[..., Any]] = {
    "metric": _own_metric,
    "policy": _own_policy,
    "gradient": _own_estimator,
    "optimizer": _own_update,
}


def named_world(settings: Settings) -> World:
    return open_world(settings.env, settings.env_kwargs, settings.reset_options)


def part_of(settings: Settings, kind: str) -> Part:
    name = getattr(settings, kind)
    if name not in PARTS[kind] and ":" not in name and name not in (EXTERNAL, AUTO):
        raise InputError(f"{kind} must be {', '.join(PARTS[kind])} or module:name, not {name!r}.")
    return PARTS[kind].get(name, Part(_OWN[kind], is_own=True))


def build(settings: Settings, kind: str, *context: Any, **kwargs: Any) -> Any:
    """The metric, policy, gradient or optimizer that the settings name. This imports any `module:name`."""
    part = part_of(settings, kind)
    given = getattr(settings, f"{kind}_kwargs")
    try:
        if given:
            check_keywords(given, part.passes_to or partial(part.make, settings, *context), supplied=_SUPPLIED)
        return part.make(settings, *context, **given, **kwargs)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise InputError(f"{kind} {getattr(settings, kind)}: {str(error).rstrip('.')}.") from error


def _loss(settings: Settings) -> Loss:
    name = settings.loss or "reinforce"
    if name not in losses.__all__ and ":" not in name:
        raise InputError(f"it must be {', '.join(losses.__all__)} or module:name, not {name!r}")
    loss: Loss = plugins.instance(plugins.load(name) if ":" in name else getattr(losses, name), settings.loss_kwargs, 4)
    return loss


def _behavior(settings: Settings) -> Behavior:
    if "behavior" in settings.gradient_kwargs:
        raise InputError("gradient_kwargs has one too. Give it once")
    check_keywords(settings.behavior, Behavior)
    return Behavior(**settings.behavior)


def build_estimator(settings: Settings, world: World) -> Any:
    """The one that samples, with any loss and behaviour."""
    options = {}
    for name, make in (("loss", _loss), ("behavior", _behavior)):
        if getattr(settings, name) in (None, {}) and not getattr(settings, f"{name}_kwargs", None):
            continue
        if name not in part_of(settings, "gradient").takes:
            takers = ", ".join(gradient for gradient, part in PARTS["gradient"].items() if name in part.takes)
            raise InputError(f"the gradient {settings.gradient} would ignore the {name}. These take one: {takers}.")
        try:
            options[name] = make(settings)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}: {str(error).rstrip('.')}.") from error
    return build(settings, "gradient", world, **options)


def _estimator(settings: Settings, world: World) -> Estimator:
    estimator = build_estimator(settings, world)
    return expected(estimator) if settings.expected else estimator


def _is_off_policy(settings: Settings) -> bool:
    has_table = "loss" in part_of(settings, "gradient").takes and settings.gradient_kwargs.get("behavior")
    return bool(settings.behavior or has_table) or settings.loss not in (None, "reinforce")


def build_learner(settings: Settings, world: World) -> Learner:
    generator = seeded(settings.seed)
    policy, metric = build(settings, "policy", world, generator), build(settings, "metric")
    estimator = _estimator(settings, world)
    update = build(settings, "optimizer", policy, **({} if settings.lr is None else {"lr": settings.lr}))
    if isinstance(update, PPO) and _is_off_policy(settings):
        raise InputError(
            "the optimizer ppo takes no behavior and no other loss: it weighs and clips each sample by a ratio of its "
            "own, so two ratios would be applied on top of each other. For PPO's clip with a stale sampler, use "
            "--gradient grpo --loss clipped --behavior sync_every=4 with another optimizer."
        )
    check_parts(policy, metric, estimator, update)
    return Learner(policy, metric, estimator, update, generator)


def resolve(settings: Settings, world: World) -> Settings:
    """Refuse combinations that make no sense, and write out the defaults that depend on other settings."""
    is_exact = part_of(settings, "gradient").is_exact
    if world.mdp is None and is_exact:
        raise InputError(f"{world.note} Exact gradients need one; --gradient reinforce samples through env.step.")
    if is_exact and (unused := [name for name in _SAMPLING if getattr(settings, name) != getattr(Settings, name)]):
        warnings.warn(f"exact gradients sample nothing, so they ignore {' and '.join(unused)}.", stacklevel=1)
    if settings.expected and (world.mdp is None or settings.sampler == "env"):
        raise InputError("expected updates are worked out from a model, and cannot come from env.step.")
    if settings.sampler == "env" and not steps_env(settings, world):
        raise InputError(f"sampler env applies to the built-in estimators that sample, not to {settings.gradient}.")
    for key in ("lr", "maximize"):
        if key in settings.optimizer_kwargs:
            raise InputError(f"{key} does not belong in optimizer_kwargs: runs maximise, at the rate given by lr.")
    settings = replace(settings, optimizer=optimizer_of(settings, world))
    defaults = optimizer_defaults(settings, world)
    rate = defaults.pop("lr", None)
    return replace(
        settings,
        env_kwargs=world.env_kwargs,
        lr=rate if settings.lr is None else settings.lr,
        optimizer_kwargs=defaults | settings.optimizer_kwargs,
    )


def _policy_and_metric(settings: Settings, world: World) -> tuple[nn.Module, Objective]:
    policy = build(settings, "policy", world, seeded(settings.seed))
    metric = build(settings, "metric")
    check_parts(policy, metric, exact)
    return policy, metric


def optimizer_of(settings: Settings, world: World) -> str:
    """The one that is named. Otherwise the natural gradient, if there are advantages for a table to step by."""
    if settings.optimizer != AUTO:
        return settings.optimizer
    policy, metric = _policy_and_metric(settings, world)
    if not is_table(policy) or not knows(metric, "advantages"):
        return "adam"
    if not part_of(settings, "gradient").is_own:
        return "natural" if part_of(settings, "gradient").gives_advantages or settings.expected else "adam"
    trial = estimate(_estimator(settings, world), world.mdp, policy(), metric, seeded(settings.seed))
    return "adam" if trial.advantages is None else "natural"


def optimizer_defaults(settings: Settings, world: World) -> dict[str, Any]:
    """The default `lr` and arguments of the optimiser that is named, as `config.toml` holds them."""
    policy, metric = _policy_and_metric(settings, world)
    is_noiseless = part_of(settings, "gradient").is_exact or settings.expected
    defaults = part_of(settings, "optimizer").defaults(policy, metric, is_noiseless)
    return {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()}


def steps_env(settings: Settings, world: World) -> bool:
    estimator = part_of(settings, "gradient")
    samples = not estimator.is_own and not estimator.is_exact
    return samples and (settings.sampler == "env" or world.mdp is None)


def seeded(seed: int, stream: int = 0) -> torch.Generator:
    """PyTorch's generator keeps only 32 bits of a seed, so mix all of ours into those."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(seed).generate_state(stream + 1)[stream]))
