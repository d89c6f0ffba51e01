"""A stand-in for a dict that an environment fills as it goes, to show that it only saves time."""

import pickle
from collections.abc import MutableMapping
from typing import Any, NoReturn

from pgtorch.envs.readers.unknown import Matters
from pgtorch.sampling.chance import Chance


class Cache:
    """Each entry that was ever put in may or may not be there, and the search tries both. No entry may change."""

    stands_in = True

    def __init__(self, chance: Chance, origin: str, entries: dict[Any, Any]) -> None:
        self._chance, self._origin = chance, origin
        self.entries = {key: (value, pickle.dumps(value)) for key, value in entries.items()}

    def __contains__(self, key: object) -> bool:
        if (self, key) not in self._chance.notes:
            self._chance.notes[self, key] = key in self.entries and self._chance.consider(2, self._origin)
        return bool(self._chance.notes[self, key])

    def __getitem__(self, key: object) -> Any:
        if key not in self:
            raise KeyError(key)
        self[key] = self.entries[key][0]
        return self.entries[key][0]

    def __setitem__(self, key: object, value: object) -> None:
        content = pickle.dumps(value)
        if self.entries.setdefault(key, (value, content))[1] != content:
            self._refuse()
        self._chance.notes[self, key] = True

    def _refuse(self, *_: object) -> NoReturn:
        raise Matters(self._origin)

    get, setdefault = MutableMapping.get, MutableMapping.setdefault
    __len__ = __iter__ = __delitem__ = keys = values = items = pop = update = clear = _refuse
