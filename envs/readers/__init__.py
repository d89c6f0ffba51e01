"""From an environment or a file to its MDP."""
