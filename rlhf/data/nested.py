"""Rows that keep their text further down, which `--rename_columns` reaches by a path."""

from collections.abc import Iterator
from typing import Any

from rlhf.data.turns import Fields, Skip, as_list, holds_turns, is_json, structured


class Missing(Skip):
    """A path leads nowhere."""


def follow(value: Any, path: str) -> Any:
    """The value at a path of keys and indices, such as chosen.messages or turns.0."""
    for key in path.split("."):
        try:
            value = structured(value) if isinstance(value, str) and is_json(value) else value
            value = Fields(value)[key] if isinstance(value, dict) else as_list(value)[int(key)]
        except Skip as reason:
            raise Skip(f"in the cell that {path} leads to, {reason}") from None
        except (LookupError, ValueError):
            raise Missing(f"the row has nothing at {path}, which --rename_columns names") from None
    return value


def has_path(row: dict[str, Any], path: str) -> bool:
    try:
        follow(row, path)
    except Skip as reason:  # a cell that cannot be read is reported with its row
        return not isinstance(reason, Missing)
    return True


def paths_to_text(value: Any, path: str) -> Iterator[tuple[bool, str]]:
    """For each conversation or string in a value: whether it is a conversation, and its path."""
    if holds_turns(value) or isinstance(value, str):
        yield holds_turns(value), path
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield from paths_to_text(inner, f"{path}.{key}")


def nesting_advice(columns: dict[str, Any], text_names: set[str]) -> str:
    """For a row that is refused: the columns at fault, and paths that may serve. Else ""."""
    nested = {}
    for name, value in columns.items():
        best = max(paths_to_text(value, name), key=lambda found: found[0], default=(False, name))
        if best[1] != name:
            nested[name] = best
    renames = {name: f"{path}={name}" for name, (_, path) in nested.items() if name in text_names}
    has_prompt = any(Fields(columns).find(name) for name in ("prompt", "messages", "chosen"))
    if nested and not (renames or has_prompt):  # so it is probably among the others
        name = max(nested, key=lambda name: nested[name][0])
        renames = {name: f"{nested[name][1]}=prompt"}
    advice = f". {' and '.join(renames)}: the text is nested, so try --rename_columns "
    return advice + ",".join(renames.values()) if renames else ""
