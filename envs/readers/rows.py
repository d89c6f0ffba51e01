"""Rows of transitions in Python's or JSON's own forms. They become text, so that one reader takes them all."""

import csv
import io
import json
from collections.abc import Mapping
from typing import Any

from pgtorch.errors import InputError

_SHAPES = "Give a list of dicts with the keys state, action, next_state, probability and reward, or a table P[s][a]."


def _is_numbered(keys: Any) -> bool:
    return not isinstance(keys, Mapping) or all(hasattr(key, "__index__") for key in keys)


def as_rows(source: Any) -> list[Mapping[Any, Any]] | None:
    """A data frame, a list of dicts or a `P[s][a]` with names, as a dict for each row. None for anything else."""
    if hasattr(source, "columns") and hasattr(source, "to_dict"):
        return list(source.to_dict("records"))
    if isinstance(source, list | tuple) and source and all(isinstance(row, Mapping) for row in source):
        return None if all(_is_numbered(row) or _lists_outcomes(row) for row in source) else list(source)
    if not isinstance(source, Mapping) or (_is_numbered(source) and all(map(_is_numbered, source.values()))):
        return None
    try:
        return [
            {
                "state": s,
                "action": a,
                "probability": chance,
                "next state": following,
                "reward": reward,
                "terminated": any(end),
            }
            for s, actions in source.items()
            for a, outcomes in (actions.items() if isinstance(actions, Mapping) else enumerate(actions))
            for chance, following, reward, *end in outcomes
        ]
    except (TypeError, ValueError):
        raise InputError(
            f"P[s][a] must be a list of (probability, next state, reward, terminated). {_SHAPES}"
        ) from None


def _lists_outcomes(row: Mapping[Any, Any]) -> bool:
    return all(isinstance(value, list) for value in row.values())


def as_text(rows: list[Mapping[Any, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def text_of_json(text: str, source: str) -> str:
    try:
        rows = as_rows(json.loads(text))
    except json.JSONDecodeError as error:
        raise InputError(f"{source}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    if not rows:
        raise InputError(f"{source} holds no rows of transitions. {_SHAPES}")
    return as_text(rows)
