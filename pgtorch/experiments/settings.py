"""Every setting of a run. This module stays free of PyTorch, so that `--help` is quick."""

import ast
import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import tyro

from pgtorch._runtime.disk import read_text
from pgtorch.errors import InputError, check_count, check_number

_MAX_TOML_BYTES = 16 * 2**20
#: The settings that name a part. Each has arguments, under its name and `_kwargs`.
_PART_SETTINGS = ("metric", "policy", "gradient", "loss", "optimizer")
_WORLD_SETTINGS = ("env", "env_kwargs", "reset_options")
#: The policy, gradient and optimizer of a run that a `Recorder` wrote.
EXTERNAL = "external"
#: The optimizer of settings that leave the choice to `resolve`.
AUTO = "auto"
_HIGHEST = {"gamma": 1, "trace_decay": 1, "entropy": inf, "kl": inf, "init_scale": inf, "lr": inf}
_TYPE_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a table of arguments",
}
_WORDS = {"true": True, "false": False, "none": None}


def parse_value(text: str) -> Any:
    """A number, a boolean, None or a list if the text is one, and otherwise the text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
            json.dumps(value)  # `...` is a Python literal, but here it is a row of a map
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
        return list(value) if isinstance(value, tuple) else value
    return text


def _parse_pairs(pairs: list[str]) -> dict[str, Any]:
    for pair in pairs:
        if not pair.partition("=")[0].replace("-", "_").isidentifier() or "=" not in pair:
            raise ValueError(f"{pair!r} is not KEY=VALUE")
    return {key.replace("-", "_"): parse_value(value) for key, _, value in (pair.partition("=") for pair in pairs)}


def as_words(pairs: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in pairs.items())


Pairs = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="KEY=VALUE ...",
        instance_from_str=_parse_pairs,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda pairs: [f"{key}={json.dumps(value, default=str)}" for key, value in pairs.items()],
    ),
]


@dataclass(frozen=True)
class Settings:
    """What a run does. The same settings give the same run."""

    env: str = "pgtorch/GridWorld-v0"
    """The world: a Gymnasium id such as FrozenLake-v1 or module:Env-v0, a map, a CSV of transitions, or .npz arrays."""
    env_kwargs: Pairs = field(default_factory=dict)
    """Arguments of the world, as in `layout=maze size=31`, `legend=1:#,0:.` or `is_slippery=false map_name=8x8`."""
    reset_options: Pairs = field(default_factory=dict)
    """Options for each `reset` of the environment."""
    metric: str = "value"
    """What to maximise: value (the average discounted value), reward (per step), or your own module:name."""
    metric_kwargs: Pairs = field(default_factory=dict)
    """Arguments of your own objective."""
    gamma: float = 0.9
    """The discount of the average value, from 0 to 1."""
    weights: int | Literal["initial", "uniform", "stationary"] = "initial"
    """The states that the average value averages over: one by its index, or a distribution by its name."""
    time_limit: int | None = None
    """Count only this many steps of the average value, as a Gymnasium time limit does. By default there is none."""
    entropy: float = 0.0
    """The weight of an entropy bonus. The gap is then measured to the regularised optimum."""
    kl: float = 0.0
    """The weight of a penalty on each step's KL divergence from a reference policy, which is the run's first policy."""
    reference: str | None = None
    """The folder of a run whose latest policy is that reference instead."""
    policy: str = "table"
    """table (a logit for each state and action), timed (a table for each step of --time-limit), linear (in
    features), mlp, or your own module:name."""
    policy_kwargs: Pairs = field(default_factory=dict)
    """Arguments of your own policy, which is called with the MDP; for mlp, hidden=32."""
    init_scale: float = 0.0
    """The standard deviation of the first logits; 0 starts from the uniform policy."""
    gradient: str = "exact"
    """Where the gradient comes from: exact, reinforce, actor-critic, grpo, rloo, or your own
    module:name."""
    gradient_kwargs: Pairs = field(default_factory=dict)
    """Arguments of the estimator: discount_steps=false; for reinforce, baseline=false; for actor-critic, rollout=N,
    critic=table|linear|mlp|action, critic_lr=X, behavior=uniform or max_ratio=X; for grpo and rloo, group_size=N,
    divide=episode|batch|none, standardize=false or kl_term=reward|k2|k3."""
    loss: str | None = None
    """For grpo and rloo, what corrects for another --behavior: importance, clipped, or your own module:name. By
    default it is reinforce, which corrects nothing."""
    loss_kwargs: Pairs = field(default_factory=dict)
    """Arguments of the loss: level=token|sequence|geometric, low=X and high=X; for importance, outside=clamp|drop."""
    behavior: Pairs = field(default_factory=dict)
    """For grpo, rloo and actor-critic, how the policy that samples differs from the one that learns: sync_every=N,
    temperature=X, top_k=N or top_p=X."""
    expected: bool = False
    """Step by the estimator's exact mean in place of its samples, to see where it ends up with no noise."""
    episodes: int = 64
    """The episodes sampled for each update, or the streams of a rollout."""
    horizon: int | None = None
    """The most steps in an episode. By default, until gamma^t is 1e-8 (at most 100,000), or 1,000 in the long run."""
    trace_decay: float = 0.97
    """Actor-critic's lambda, or reinforce's trace in the long run: nearer 1, less bias and more noise."""
    sampler: Literal["auto", "env"] = "auto"
    """Samples come from the world's table if it has one; env makes them come from env.step regardless."""
    optimizer: str = AUTO
    """How a gradient becomes a step: natural, adam, sgd, ppo, or your own module:name. auto is natural for a table
    whose objective and estimator give advantages, and otherwise adam."""
    optimizer_kwargs: Pairs = field(default_factory=dict)
    """Arguments of the optimiser. For a table with exact gradients, adam defaults to betas=[0.9,0.9] eps=1e-30
    (without entropy) and natural to growth=1.1; growth=1 keeps its step constant."""
    lr: float | None = None
    """The learning rate. Its default depends on the optimiser, policy and gradient, and config.toml records it."""
    updates: int = 1000
    """How many steps to take."""
    seed: int = 0
    """The seed of the first logits and of all sampling."""
    compile: bool | None = None
    """Record one update and replay it in a kernel, which is far faster on small worlds. By default that is done if all
    parts are built in and it pays. --compile does it for your own parts too, and --no-compile never."""
    record: Literal["full", "minimal"] = "full"
    """minimal writes only config.toml, metrics.csv and summary.json."""

    def __post_init__(self) -> None:
        for name, options in _OPTIONS.items():
            value = getattr(self, name)
            if type(value) not in options and not any(_fits(value, option) for option in options):
                words = " or ".join(_TYPE_WORDS.get(option, option) for option in options if option is not NoneType)
                raise InputError(f"{name} must be {words}, not {value!r}.")
        for name, high in _HIGHEST.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_number(name, value, 0, high))
        for name, low in (("episodes", 1), ("horizon", 1), ("time_limit", 1), ("updates", 0), ("seed", 0)):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, low, 2**62 if value > 2**62 else inf)

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """These settings with others, by name. Dotted names such as `env_kwargs.seed` set one argument."""
        values = dict(vars(self))
        for key, value in sorted(changes.items(), key=lambda item: "." in item[0]):
            name, dot, inner = key.partition(".")
            name = name.replace("-", "_")
            check_key(name, values)
            if dot and not isinstance(values[name], dict):
                raise InputError(f"{key} is not a setting: {name} has no parts.")
            values[name] = {**values[name], inner: value} if dot else value
            if isinstance(values[name], dict):  # TOML has no null
                values[name] = {k: None if v == "None" else v for k, v in values[name].items()}
        return Settings(**values)

    def overridden(self, flags: Mapping[str, Any]) -> "Settings":
        """Flags win. Arguments add to these, unless a flag has replaced what they were arguments of."""
        changes = dict(flags)
        if flags.get("behavior"):
            changes["behavior"] = self.behavior | flags["behavior"]
        for owner in ("env", *_PART_SETTINGS):
            name = f"{owner}_kwargs"
            is_kept = flags.get(owner, getattr(self, owner)) == getattr(self, owner)
            changes[name] = (getattr(self, name) if is_kept else {}) | flags.get(name, {})
        is_moved = any(changes[name] != getattr(self, name) for name in changes.keys() & _WORLD_SETTINGS)
        if "reference" in flags or (self.reference and is_moved):  # the table that a run stored is out of date
            changes["metric_kwargs"].pop("reference", None)
        return replace(self, **changes)

    def own_parts(self) -> list[str]:
        """Each module:name among the parts."""
        return [name for kind in _PART_SETTINGS if ":" in (name := getattr(self, kind) or "")]

    def stored(self) -> dict[str, Any]:
        """As `config.toml` holds them."""
        return {
            name: {k: "None" if v is None else v for k, v in value.items()} if isinstance(value, dict) else value
            for name, value in vars(self).items()
            if value is not None
        }

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted name."""
        flat: dict[str, Any] = {}
        for name, value in vars(self).items():
            flat |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
        return flat

    def difference(self, other: "Settings") -> str | None:
        """The dotted name of the first setting in which they differ, other than how many `updates` they make."""
        ours, theirs = self.flat().items(), other.flat().items()
        differing = (key for key, value in (*ours, *theirs) if (key, value) not in ours or (key, value) not in theirs)
        return next((key for key in differing if key != "updates"), None)


def check_key(key: str, known: Iterable[str], kind: str = "key") -> None:
    if key not in (known := list(known)):
        near = difflib.get_close_matches(key, known, 1)
        raise InputError(
            f"unknown {kind} {key!r}. " + (f"Did you mean {near[0]}?" if near else f"Use {', '.join(known)}.")
        )


def _options(hint: Any) -> list[Any]:
    """The types and the texts that a setting may have."""
    if (kind := get_origin(hint) or hint) in _TYPE_WORDS or not get_args(hint):
        return [kind]
    return [option for part in get_args(hint) for option in _options(part)]


def _fits(value: object, option: type | str) -> bool:
    if isinstance(option, str):
        return isinstance(value, str) and value == option
    return isinstance(value, int | float if option is float else option) and isinstance(value, bool) == (option is bool)


_OPTIONS = {name: _options(hint) for name, hint in get_type_hints(Settings).items()}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path, _MAX_TOML_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if not values:
        raise InputError(f"{path} holds no settings.")
    return values


def read_settings(path: Path) -> Settings:
    values = read_toml(path)
    try:
        return Settings().changed(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
