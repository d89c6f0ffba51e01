"""Exact and sampled policy gradients on finite MDPs. Importing it registers its worlds with Gymnasium."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if not os.path.isdir(os.path.join(__path__[0], "agents")):  # a checkout without symbolic links
    __path__.append(os.path.dirname(__path__[0]))

importlib.import_module("pgtorch.envs")

# Names load on first use, so that a command's `--help` does not wait for PyTorch.
_EXPORTS = {
    "errors": ["InputError", "RunError"],
    "mdp": ["TabularMDP"],
    "policies": ["LinearSoftmaxPolicy", "MLPPolicy", "SoftmaxPolicy"],
    "values": [
        "action_values",
        "differential_values",
        "discounted_occupancy",
        "policy_rewards",
        "policy_transitions",
        "state_values",
        "stationary_distribution",
    ],
    "metrics": ["AverageReward", "AverageValue", "average_reward", "average_value"],
    "planning.iteration": ["optimum"],
    "estimators.sampling": ["sample"],
    "estimators.reinforce": ["reinforce"],
    "estimators.moments": ["reinforce_moments"],
    "estimators.bias": ["check_estimator"],
    "envs.sources": ["make_mdp"],
    "envs.files": ["save_mdp"],
    "envs.tabular": ["TabularEnv"],
    "agents.loop": ["ascend"],
    "agents.sampled": ["Reinforce"],
    "agents.stepped": ["EnvReinforce"],
    "agents.natural": ["NaturalGradient"],
    "records.pictures": ["plot_policy"],
    "records.saved": ["load_run"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'pgtorch' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"pgtorch.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
