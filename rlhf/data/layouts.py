"""Recognise a row's layout from its columns, and turn any of them into one `Record`."""

import ast
import json
import math
import os.path
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from rlhf.messages import UserError

Turn = dict[str, Any]  # role and content, as chat templates take them

PROMPTS = ("prompt", "question", "query")
ANSWERS = ("completion", "response", "answer", "output")
CONVERSATIONS = ("messages", "conversations", "conversation")
ASKING = {*PROMPTS, *CONVERSATIONS, "instruction", "input", "system", "tools", "history"}
KNOWN = {*ASKING, *ANSWERS, "chosen", "rejected", "text", "reward"}
EXPECTED = (
    "text; prompt [+ completion]; instruction [+ input] + output; messages or conversations; "
    "chosen + rejected [+ prompt]"
)
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


class Skip(Exception):
    """A row that parsed but cannot be used. It is counted under this reason."""


@dataclass
class Record:
    turns: list[Turn]  # the whole conversation or, for a pair, only its prompt
    form: str  # "text", "strings", or the template that suits it if the tokenizer has none
    pair: list[Turn] = field(default_factory=list)  # chosen, rejected
    tools: list[Any] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt's own

    @property
    def is_conversation(self) -> bool:
        return self.form not in ("text", "strings")


@dataclass
class Columns:
    """How the names in a file become the names that layouts know."""

    renames: dict[str, str]
    reward: str = "reward"

    @staticmethod
    def of(pairs: list[str], reward: str = "reward") -> "Columns":
        renames = (pair.lower().split("=", 1) for pair in pairs)
        return Columns({old.strip(): new.strip() for old, new in renames}, reward.strip().lower())

    def name(self, written: str) -> str:
        plain = written.strip().lstrip("\ufeff").lower()
        plain = self.renames.get(plain, plain)
        means_something = plain in {*KNOWN, self.reward, *self.renames.values()}
        return plain if means_something else written.strip()

    def is_known(self, written: str) -> bool:
        return self.name(written) in KNOWN or self.name(written) == self.reward

    def rename(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, dict):
            raise Skip("the row is not an object with named columns")
        renamed: dict[str, Any] = {}
        # A column renamed on purpose replaces one that had that name already.
        for written in sorted(row, key=lambda written: written.strip().lower() in self.renames):
            name = self.name(written)
            on_purpose = written.strip().lower() in self.renames
            if name in renamed and self.is_known(name) and not on_purpose:
                raise UserError(f"two columns both read as {name}. Remove or rename one.")
            renamed[name] = row[written]
        if len(renamed) > 1 and all(written == value for written, value in row.items()):
            raise Skip("the row repeats the header")
        return renamed


def text_of(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list):  # content as parts
        parts = [part.get("text") if isinstance(part, dict) else None for part in value]
        if all(isinstance(part, str) for part in parts):
            return "".join(parts)  # type: ignore[arg-type]
    if isinstance(value, list | dict | bytes):
        raise Skip("something other than text stands where text is expected")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Skip("the text holds half of a surrogate pair")
    return text


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def structured(value: Any) -> Any:
    """A cell or a string may hold JSON or, as pandas writes lists, a Python literal."""
    try:
        if isinstance(value, str) and re.match(r"[\[{\s]+'", value):
            return ast.literal_eval(value)
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise Skip("a column of messages or tools is not valid JSON") from None


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and "text" not in first


def tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise Skip("a tool call has no name")
    arguments = structured(function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def turn_of(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise Skip("a message is not an object with a role and content")
    fields = {key.strip().lower(): value for key, value in message.items() if value is not None}
    role = str(fields.pop("role", None) or fields.pop("from", None)).strip().lower()
    if role not in ROLES:
        raise Skip(f"unknown role {role[:30]!r}")
    content, calls = fields.pop("content", fields.pop("value", None)), fields.pop("tool_calls", [])
    calls = fields.pop("function_call", calls)
    if role == "function_call":
        content, calls = None, content
    if calls := structured(calls or []):
        fields["tool_calls"] = [tool_call(call) for call in as_list(calls)]
    return fields | {"role": ROLES[role], "content": text_of(content)}


def turns_of(value: Any, role: str) -> list[Turn]:
    """Messages, one message, or a string that `role` says."""
    if not holds_turns(value):
        return [{"role": role, "content": text_of(value)}] if value not in (None, []) else []
    value = structured(value)
    return [turn_of(message) for message in as_list(value)]


def transcript(text: Any) -> list[Turn]:
    """The turns of an HH transcript, or none if the text is not one."""
    if not isinstance(text, str) or not re.match(r"\s*Human:", text):
        return []
    parts = SPEAKER.split(text)[1:]
    speakers, contents = parts[::2], map(text_of, parts[1::2])
    return [
        {"role": ROLES[s.lower()], "content": c} for s, c in zip(speakers, contents, strict=True)
    ]


def first_of(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def asked(row: dict[str, Any]) -> tuple[list[Turn], str]:
    """The turns in the row's prompt or conversation columns, and their form."""
    if any(name in row for name in CONVERSATIONS):
        messages = structured(first_of(row, CONVERSATIONS)) or []
        return [turn_of(message) for message in as_list(messages)], "vicuna"
    history = row.get("history")
    history = structured(history) if isinstance(history, str) and history[:1] == "[" else history
    history = history if isinstance(history, list) else None
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history or []):
        raise Skip("history is not a list of [question, answer]")
    turns = [t for q, a in history or [] for t in turns_of(q, "user") + turns_of(a, "assistant")]
    if "instruction" in row:
        instruction, extra = text_of(row["instruction"]), text_of(row.get("input"))
        if not (instruction + extra).strip():
            raise Skip("the instruction is empty")
        turn = {"role": "user", "content": instruction or extra}
        if instruction and extra.strip():  # only the alpaca template sets the two apart
            turn |= {
                "content": f"{instruction}\n\n{extra}",
                "instruction": instruction,
                "input": extra,
            }
        return [*turns, turn], "alpaca"
    prompt = first_of(row, (*PROMPTS, "input"))
    # By the columns and not their values, so that one file does not mix two forms.
    is_chat = holds_turns(prompt) or "system" in row or history is not None
    return turns + turns_of(prompt, "user"), "vicuna" if is_chat else "strings"


def pair_record(row: dict[str, Any]) -> Record:
    chosen, rejected = row["chosen"], row["rejected"]
    if chosen is None or rejected is None:
        raise Skip("chosen or rejected is missing")
    sides, form = [transcript(chosen), transcript(rejected)], "hh"
    if not all(sides):
        sides, form = [turns_of(chosen, "assistant"), turns_of(rejected, "assistant")], "vicuna"
    if not all(side and side[-1]["role"] == "assistant" for side in sides):
        raise Skip("chosen or rejected does not end with an answer")
    (*history, better), (*other_history, worse) = sides
    if history != other_history:
        raise Skip("chosen and rejected differ before their last answer")
    if any(turn["role"] == "user" for turn in history):  # any prompt column only repeats this
        return Record(history, form, [better, worse])

    turns, form = asked(row)
    if form == "strings" and not holds_turns(chosen):
        texts = [better["content"], worse["content"]]
        # Without a prompt column, the prompt is what the two share, up to the end of a word.
        shared = re.sub(r"\s*\S*\Z", "", os.path.commonprefix(texts)) if not turns else ""
        prompt = turns[0]["content"] if turns else shared
        if not prompt:
            raise Skip(
                f"no prompt, in the answers or in the columns {', '.join(row)[:200]}. "
                "Name its column with --rename_columns OLD=prompt"
            )
        if all(text.startswith(prompt) and text != prompt for text in texts):
            better["content"], worse["content"] = (text[len(prompt) :] for text in texts)
        return Record(turns_of(prompt, "user"), form, [better, worse])
    return Record(turns + history, "vicuna" if form == "strings" else form, [better, worse])


def recognise(row: dict[str, Any]) -> Record:
    if "chosen" in row and "rejected" in row:
        record = pair_record(row)
    elif any(name in row for name in CONVERSATIONS):
        record = Record(*asked(row))
    elif row.keys() & {"instruction", *PROMPTS} or ("input" in row and "text" not in row):
        turns, form = asked(row)
        if not turns:
            raise Skip("the prompt is empty")
        names = ("output", *ANSWERS) if form == "alpaca" else ANSWERS
        answer = first_of(row, names)
        try:
            record = Record(turns + turns_of(answer, "assistant"), form)
        except Skip:  # no text, but a reward function may want it: the prompt still serves
            record = Record(turns, form)
    elif "text" in row:
        record = Record(turns_of("", "user") + turns_of(text_of(row["text"]), "assistant"), "text")
    else:
        raise Skip(
            f"no layout has the columns {', '.join(row)[:200]}. Expected one of: {EXPECTED}. "
            "Map yours with --rename_columns OLD=NEW"
        )
    if record.is_conversation:
        system = text_of(row.get("system"))
        if system.strip() and not any(turn["role"] == "system" for turn in record.turns):
            record.turns.insert(0, {"role": "system", "content": system})
        tools = structured(row.get("tools") or [])
        record.tools = as_list(tools)
    own = ASKING | ({"text"} if record.form == "text" else set()) | {"prompts", "completions", ""}
    record.columns = {name: value for name, value in row.items() if name not in own}
    return record


def reward_of(record: Record, column: str) -> float:
    if column not in record.columns:
        raise Skip(f"no {column} column. Name yours with --reward_column, or give pairs")
    value = record.columns[column]
    if isinstance(value, str):
        value = re.sub(r"[\s']", "", unicodedata.normalize("NFKC", value)).replace("\u2212", "-")
        value = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", value)  # an accountant's negatives
        if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value):
            raise UserError(
                f"the comma in the reward {value} could mark decimals or thousands. "
                "Write it with a decimal point and no separator."
            )
        if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", value):
            value = value.replace(",", "")
        elif re.fullmatch(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?", value):
            value = value.replace(".", "").replace(",", ".")
        value = {"true": 1, "false": 0}.get(value.lower(), value)
    try:
        if math.isfinite(reward := float(value)):
            return reward
    except (TypeError, ValueError, OverflowError):
        raise Skip("the reward is not a number") from None
    raise Skip("the reward is not finite")
