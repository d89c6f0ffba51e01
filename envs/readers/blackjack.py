"""Gymnasium's Blackjack, which has no table. Cards come from an endless deck, so its rules give one."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from pgtorch.envs.readers.numbered import Numbered
from pgtorch.envs.readers.toy_text import Env
from pgtorch.model.mdp import TabularMDP

_CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
_NATURAL = 22  # stands for an ace and a ten among the dealer's scores, where 0 is bust
#: The sum, the dealer's card, a usable ace, and a natural: that can pay otherwise than the soft 21 that it looks like.
_STATES = [(total, card, ace, False) for ace in (0, 1) for total in range(12 if ace else 4, 22) for card in _CARDS]
_STATES += [(21, card, 1, True) for card in _CARDS]


def is_blackjack(env: Env) -> bool:
    return type(env).__module__ == "gymnasium.envs.toy_text.blackjack"


class NumberedBlackjack(Numbered):
    def key(self, observation: Any) -> Hashable:
        return *observation, sorted(self.env.get_wrapper_attr("player")) == [1, 10]


def numbered_blackjack(env: Env) -> Numbered:
    return NumberedBlackjack(env).count(_STATES)


def _hit(total: int, ace: int, card: int) -> tuple[int, int]:
    hard = total - 10 * ace + card
    return (hard + 10, 1) if (ace or card == 1) and hard <= 11 else (hard, 0)


@functools.cache
def _dealers_scores(total: int, ace: int, cards: int) -> dict[int, float]:
    if total >= 17:
        return {0 if total > 21 else _NATURAL if (total, cards) == (21, 2) else total: 1.0}
    scores: dict[int, float] = defaultdict(float)
    for card, chance in _CARDS.items():
        for score, share in _dealers_scores(*_hit(total, ace, card), cards + 1).items():
            scores[score] += chance * share
    return scores


def blackjack(env: Any) -> TabularMDP:
    """Action 0 sticks and action 1 hits."""
    number = {state: s for s, state in enumerate(_STATES)}
    initial = np.zeros(len(_STATES))
    outcomes = []
    for first, second, shown in itertools.product(_CARDS, repeat=3):
        total, ace = _hit(*_hit(0, 0, first), second)
        initial[number[total, shown, ace, total == 21]] += _CARDS[first] * _CARDS[second] * _CARDS[shown]
    for (total, shown, ace, natural), s in number.items():
        for score, chance in _dealers_scores(*_hit(0, 0, shown), 1).items():
            reward = float(np.sign(total - min(score, 21)))
            if natural and env.sab:
                reward = float(score != _NATURAL)
            elif natural and env.natural:
                reward *= 1.5
            outcomes.append((s, 0, chance, s, reward, True))
        for card, chance in _CARDS.items():
            after, usable = _hit(total, ace, card)
            bust = after > 21
            outcomes.append((s, 1, chance, s if bust else number[after, shown, usable, False], -bust, bust))
    mdp = TabularMDP.from_outcomes(*np.array(outcomes, float).T, initial)  # type: ignore[call-arg]
    mdp.observations = [state[:3] for state in _STATES]
    return mdp
