"""Put a conversation in a shape that a template takes, losing none of its text."""

import itertools
import json
from typing import Any

from rlhf.data.turns import Turn


def prefilled(turn: Turn) -> Turn:
    """An answer that the prompt began, in one piece."""
    return turn | {"content": turn["prefill"] + turn["content"]} if turn.get("prefill") else turn


def calls_as_text(turns: list[Turn]) -> list[Turn]:
    plain = [dict(turn) for turn in turns]
    for turn in plain:
        calls = [json.dumps(c["function"], ensure_ascii=False) for c in turn.pop("tool_calls", [])]
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
    return plain


def tools_as_text(turns: list[Turn], tools: list[Any]) -> list[Turn]:
    """Definitions go in the system turn, a call is an answer, and its result is a user turn."""
    plain = [
        {"role": "user", "content": t["content"]} if t["role"] == "tool" else t
        for t in calls_as_text(turns)
    ]
    if tools:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        offer = "You can call these tools:\n" + json.dumps(tools, ensure_ascii=False)
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, offer])})
    return plain


def with_call_ids(turns: list[Turn], renumber: bool) -> list[Turn]:
    """Give each call an id, and each result that of its call. Mistral's have nine characters."""
    linked, numbers = [], itertools.count(1)
    waiting: dict[Any, str] = {}  # the calls that have no result yet: the row's id → ours
    for turn in map(dict, turns):
        if calls := turn.get("tool_calls"):
            waiting, turn["tool_calls"] = {}, []
            for call in calls:
                new = f"call{next(numbers):05}"
                old = call.get("id", new)
                waiting[old] = new if renumber else old
                turn["tool_calls"].append(call | {"id": waiting[old]})
        elif turn["role"] == "tool" and waiting:
            old = turn.get("tool_call_id")
            turn["tool_call_id"] = waiting.pop(old if old in waiting else next(iter(waiting)))
        linked.append(turn)
    return linked


def alternating(turns: list[Turn], has_system: bool) -> list[Turn]:
    """At most one system turn, which is the first, and no speaker twice in a row."""
    joined: list[Turn] = []
    for turn in turns:
        if turn["role"] == "system" and (
            not has_system or (joined and joined[-1]["role"] != "system")
        ):
            turn = turn | {"role": "user"}
        last = joined[-1] if joined else {}
        if last.get("role") == turn["role"] != "tool" and "tool_calls" not in last:
            turn = turn | {
                "content": f"{joined.pop()['content']}\n\n{turn['content']}",
                "input": "",
            }
        joined.append(turn)
    return joined
