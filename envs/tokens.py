"""A language model's task in miniature: a prompt, an answer made token by token, and a verifier."""

import itertools
from collections.abc import Sequence

import numpy as np

from pgtorch.envs.tabular import TabularEnv
from pgtorch.errors import InputError, check_count
from pgtorch.model.mdp import TabularMDP

_MAX_OUTCOMES = 1_000_000


def tokens(
    targets: Sequence[int] = (0, 2, 6), digits: int = 2, length: int = 3, render_mode: str | None = None
) -> TabularEnv:
    """Write digits that add up to the prompt, which is one of the `targets`. Use γ = 1.

    States: the prompt and the answer so far. Actions: 0 is the end token, and the others are the digits from 1 to
    `digits`. Rewards: 1 if the finished answer adds up to the prompt. Start: each prompt is equally likely.
    Termination: at the end token, or after `length` tokens.
    """
    prompts = [check_count("a target", target, 0) for target in np.ravel(targets).tolist()]
    digits, length = check_count("digits", digits), check_count("length", length, 1, 1000)
    if not prompts or len(set(prompts)) < len(prompts):
        raise InputError(f"targets must list different numbers, and at least one, not {prompts}.")
    if len(prompts) * (digits + 1) * sum(digits**written for written in range(length)) > _MAX_OUTCOMES:
        raise InputError(f"prompts × unfinished answers × tokens may be at most {_MAX_OUTCOMES:,}.")
    answers = [answer for size in range(length) for answer in itertools.product(range(1, digits + 1), repeat=size)]
    states = {state: number for number, state in enumerate(itertools.product(prompts, answers))}
    outcomes = []
    for (prompt, answer), state in states.items():
        for token in range(digits + 1):
            is_over = token == 0 or len(answer) + 1 == length
            following = state if is_over else states[prompt, (*answer, token)]
            outcomes.append((state, token, 1.0, following, is_over and sum(answer) + token == prompt, is_over))
    initial = np.array([not answer for _, answer in states]) / len(prompts)
    mdp = TabularMDP.from_outcomes(*zip(*outcomes, strict=True), initial)  # type: ignore[call-arg]
    mdp.state_names = tuple(f"{prompt} = {' + '.join(map(str, answer))}".strip() for prompt, answer in states)
    mdp.action_names = ("end", *map(str, range(1, digits + 1)))
    mdp.captions = "text", "token"
    return TabularEnv(mdp, render_mode)
