"""Gymnasium worlds, and readers that turn an environment or a file into an MDP."""

import gymnasium

for _name, _entry_point in {
    "GridWorld": "grid:GridWorld",
    "SuttonBartoGrid": "classic:sutton_barto_grid",
    "ShortCorridor": "classic:short_corridor",
    "Kakade": "classic:kakade",
    "Dadashi": "classic:dadashi",
    "Chain": "classic:chain",
    "Gambler": "classic:gambler",
    "Inventory": "classic:inventory",
    "Garnet": "classic:garnet",
    "Tokens": "tokens:tokens",
}.items():
    gymnasium.register(f"pgtorch/{_name}-v0", f"pgtorch.envs.{_entry_point}")
