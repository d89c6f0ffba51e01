"""From settings to the parts of a run: its metric and its learner."""

import functools
import importlib
import inspect
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from pgtorch.agents.loop import Estimator, Update, adam_defaults, exact, trainable
from pgtorch.agents.natural import NaturalGradient
from pgtorch.agents.sampled import Reinforce
from pgtorch.agents.stepped import EnvReinforce
from pgtorch.agents.team import Learner
from pgtorch.envs.features import pair_features, state_features
from pgtorch.envs.readers.sources import World
from pgtorch.errors import InputError
from pgtorch.metrics import AverageReward, AverageValue, Metric
from pgtorch.policies import LinearSoftmaxPolicy, MLPPolicy, SoftmaxPolicy
from pgtorch.records.settings import Settings

_SAMPLING = ("episodes", "horizon", "trace_decay")
_POLICIES = {"table": SoftmaxPolicy, "linear": LinearSoftmaxPolicy, "mlp": MLPPolicy}
_OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD, "natural": NaturalGradient}


def metric_of(settings: Settings) -> Metric:
    if settings.metric == "reward":
        return AverageReward(settings.entropy)
    return AverageValue(settings.gamma, settings.weights, settings.entropy)


def steps_env(settings: Settings, world: World) -> bool:
    return settings.gradient == "reinforce" and (settings.sampler == "env" or world.mdp is None)


def resolve(settings: Settings, world: World) -> Settings:
    """Refuse combinations that make no sense, and write out the defaults that depend on other settings."""
    is_exact, is_table = settings.gradient == "exact", settings.policy == "table"
    if world.mdp is None and is_exact:
        raise InputError(f"{world.note} Exact gradients need one; --gradient reinforce samples through env.step.")
    if is_exact and settings.gradient_kwargs:
        raise InputError("gradient_kwargs do not apply to the exact gradient.")
    if is_exact and (unused := [name for name in _SAMPLING if getattr(settings, name) != getattr(Settings, name)]):
        warnings.warn(f"exact gradients sample nothing, so they ignore {' and '.join(unused)}.", stacklevel=1)
    if settings.sampler == "env" and settings.gradient != "reinforce":
        raise InputError(f"sampler env applies to the gradient reinforce, not to {settings.gradient}.")
    if settings.optimizer == "natural" and is_table and ":" in settings.gradient:
        raise InputError(
            f"the optimizer natural steps a table by advantages, so it would ignore the gradient {settings.gradient}. "
            "Use adam or sgd, or the policy linear."
        )
    for key in ("lr", "maximize"):
        if key in settings.optimizer_kwargs:
            raise InputError(f"{key} does not belong in optimizer_kwargs: runs maximise, at the rate given by lr.")
    defaults: dict[str, Any] = {}
    if settings.optimizer == "adam":
        defaults = adam_defaults(is_exact, _POLICIES[settings.policy], settings.entropy)
    elif settings.optimizer == "sgd":
        defaults = {"lr": {"table": 1.0, "linear": 0.5, "mlp": 0.1}[settings.policy]}
    elif settings.optimizer == "natural":
        defaults = _natural_defaults(settings, is_exact, is_table)
    rate = defaults.pop("lr", None)
    kwargs = {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()}
    rate, kwargs = rate if settings.lr is None else settings.lr, kwargs | settings.optimizer_kwargs
    return replace(settings, env_kwargs=world.env_kwargs, lr=rate, optimizer_kwargs=kwargs)


def _natural_defaults(settings: Settings, is_exact: bool, is_table: bool) -> dict[str, Any]:
    if is_exact and is_table:
        return {"lr": 0.01, "growth": 1.1}
    # The step is η A / (1 − γ), so this moves a logit by a fixed multiple of its advantage whatever γ is.
    divisor = 1 - settings.gamma if settings.metric == "value" and settings.gamma < 1 else 1.0
    rate = min(0.5, 0.5 / settings.entropy) if settings.entropy else 0.5
    bounds = {"max_change": 0.5} if is_table else {"max_change": 0.5, "damping": 1e-3}
    return {"lr": float(f"{rate * divisor:.3g}"), **bounds}


def seeded(seed: int) -> torch.Generator:
    """PyTorch's generator keeps only 32 bits of a seed, so mix all of ours into those."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))


def build_policy(settings: Settings, world: World, generator: torch.Generator) -> nn.Module:
    """The first policy. Its last layer is drawn so that the logits have about the deviation `init_scale`."""
    n_states, n_actions = world.shape
    policy: nn.Module
    if settings.policy == "table":
        policy = SoftmaxPolicy(n_states, n_actions)
        last, inputs = policy.logits, 1.0
    elif settings.policy == "linear":
        policy = LinearSoftmaxPolicy(pair_features(state_features(world.mdp, n_states), n_actions))
        last, inputs = policy.weights, float(policy.features.square().sum(-1).mean())
    else:
        policy = MLPPolicy(state_features(world.mdp, n_states, centred=True), n_actions, generator=generator)
        last, inputs = (policy.outer, float((policy.features @ policy.inner.data).tanh().square().sum(-1).mean()))
    if settings.init_scale:
        last.data.normal_(0, settings.init_scale / (inputs or 1) ** 0.5, generator=generator)
    return policy


def build_learner(settings: Settings, world: World) -> Learner:
    """The parts for resolved settings. This imports any `module:name` that they give."""
    generator = seeded(settings.seed)
    policy = build_policy(settings, world, generator)
    return Learner(policy, _estimator(settings, world), _update(settings, policy), generator)


def _estimator(settings: Settings, world: World) -> Estimator:
    if settings.gradient == "exact":
        return exact
    sampling = {name: getattr(settings, name) for name in _SAMPLING}
    if settings.gradient == "reinforce":
        kind = functools.partial(EnvReinforce, world.make_env) if steps_env(settings, world) else Reinforce
        return _construct("gradient", settings.gradient, kind, *sampling.values(), **settings.gradient_kwargs)  # type: ignore[no-any-return]
    own = _load(settings.gradient)
    accepted = inspect.signature(own).parameters
    wanted = {name: value for name, value in sampling.items() if name in accepted and value is not None}
    return _instance("gradient", settings.gradient, own, wanted | settings.gradient_kwargs, 3, generator=None)  # type: ignore[no-any-return]


def _update(settings: Settings, policy: nn.Module) -> Update:
    kind: Any = _OPTIMIZERS.get(settings.optimizer) or _load(settings.optimizer)
    kwargs = settings.optimizer_kwargs | ({} if settings.lr is None else {"lr": settings.lr})
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
        return _construct("optimizer", settings.optimizer, kind, trainable(policy), **kwargs)  # type: ignore[no-any-return]
    return _instance("optimizer", settings.optimizer, kind, kwargs, 2)  # type: ignore[no-any-return]


def _instance(setting: str, name: str, kind: Any, kwargs: dict[str, Any], positional: int, **keywords: Any) -> Any:
    """A class is made with `kwargs`, and a function gets them on each call. Either must fit the protocol."""
    if isinstance(kind, type):
        instance = function = _construct(setting, name, kind, **kwargs)
    else:  # bind the function itself: a partial's signature would not name the keyword at fault
        instance, function, keywords = functools.partial(kind, **kwargs), kind, kwargs | keywords
    _construct(setting, name, lambda: inspect.signature(function).bind(*[None] * positional, **keywords))
    return instance


def _construct(setting: str, name: str, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return kind(*args, **kwargs)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        raise InputError(f"{setting} {name}: {str(error).rstrip('.')}.") from error


def _load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    try:
        loaded = getattr(importlib.import_module(module.removesuffix(".py").replace("/", ".")), name)
    except (ImportError, AttributeError, SyntaxError, TypeError) as error:
        raise InputError(f"cannot load {reference}: {error}.") from error
    if not callable(loaded):
        raise InputError(f"{reference} must be a function or a class, not {type(loaded).__name__}.")
    return loaded
