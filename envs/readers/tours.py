"""A search for hidden state, steered by the model that is being checked.

Random steps seldom reach a far state, and hardly ever twice. But what an observation leaves out is typically a
reward that is paid once, or a key that opens a door, and those show only on a second visit or by another route.
"""

import random
from collections import Counter
from collections.abc import Collection

import numpy as np

from pgtorch.envs.readers.verify import Witness

# The budget of each part, in steps. Looking at a pair in a search costs a fiftieth of one.
_STEPS, _STEPS_PER_PAIR, _LOOK = 200_000, 20, 0.02
_MOST_PER_PAIR, _MOST_NOTABLE = 2000, 200


class _Guide:
    def __init__(self, witness: Witness) -> None:
        mdp = witness.mdp
        self.witness = witness
        self.random = random.Random(0)
        self.budget = 0.0
        following = np.full(mdp.mask.size, -1)  # for a pair that ends the episode, or is not allowed
        likeliest_last = np.argsort(mdp.table.probability, kind="stable")
        following[mdp.pair[likeliest_last]] = np.where(mdp.terminated, -1, mdp.next_state)[likeliest_last]
        self.following = following.tolist()
        self.actions = list(range(mdp.n_actions))

    def refill(self) -> None:
        self.budget = min(_STEPS, _MOST_PER_PAIR * len(self.following)) + _STEPS_PER_PAIR * len(self.following)

    def take(self, wanted: Collection[int]) -> int | None:
        """Take the nearest `wanted` pair, by one of the shortest routes, unless this episode cannot."""
        route = [] if self.witness.over else self._route(wanted)
        while route and not self.witness.over and self.budget > 0:
            pair = route.pop(0)
            self.witness.step(pair % len(self.actions))
            self.budget -= 1
            if not route:
                return pair
            if not self.witness.over and self.witness.state != self.following[pair]:  # chance has led elsewhere
                route = self._route(wanted)
        return None

    def _route(self, wanted: Collection[int]) -> list[int]:
        n = len(self.actions)
        queue = [self.witness.state]
        arrival = {self.witness.state: -1}
        self.random.shuffle(self.actions)
        for state in queue:
            self.budget -= _LOOK * n
            for action in self.actions:
                pair = state * n + action
                if pair in wanted:
                    route = [pair]
                    while arrival[route[-1] // n] >= 0:
                        route.append(arrival[route[-1] // n])
                    return route[::-1]
                if self.following[pair] >= 0 and self.following[pair] not in arrival:
                    arrival[self.following[pair]] = pair
                    queue.append(self.following[pair])
        return []

    def cover(self, pairs: Collection[int]) -> set[int]:
        """Take as many of `pairs` as this episode can, and return those."""
        left = set(pairs)
        while self.budget > 0 and (pair := self.take(left)) is not None:
            left.remove(pair)
        return set(pairs) - left


def tour(witness: Witness) -> None:
    """Show `witness` every pair twice within an episode, and those that pay or end by several routes."""
    guide = _Guide(witness)
    mdp = witness.mdp
    paid = zip(mdp.table.reward.tolist(), mdp.terminated.tolist(), strict=True)
    kinds = dict(zip(mdp.pair.tolist(), paid, strict=True))
    onward = mdp.pair[~mdp.terminated].tolist()
    entered = {*np.flatnonzero(mdp.table.initial).tolist(), *mdp.next_state[~mdp.terminated].tolist()}
    notable = [pair for pair, kind in kinds.items() if any(kind) and pair // mdp.n_actions in entered]
    frequency = Counter(kinds.values())
    notable.sort(key=lambda pair: frequency[kinds[pair]])  # a goal matters more than one more cost of a step

    guide.refill()
    left, misses = set(onward), 0
    is_certain = np.count_nonzero(mdp.table.initial) == 1 and len(kinds) == len(mdp.pair)
    while left:
        witness.reset()
        if not (taken := guide.cover(left)) and (is_certain or guide.budget <= 0 or (misses := misses + 1) > 20):
            break
        left -= guide.cover(taken) | taken

    guide.refill()
    for pair in notable[:_MOST_NOTABLE]:
        waypoints = [guide.random.choice(onward)] if onward else []
        for before in ([], waypoints, onward if frequency[kinds[pair]] <= 2 * mdp.n_actions else waypoints):
            if guide.budget <= 0:
                return
            witness.reset()
            guide.cover(before)
            guide.take([pair])
            guide.take([pair])
