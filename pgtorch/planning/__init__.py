"""The best that any policy can do, and how much better each action is than a given policy."""
