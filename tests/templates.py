"""Try a folder of chat templates, such as the one in trl's package, on each kind of row.

Each gets a byte-level tokenizer whose special tokens are the markers in its text.
"""

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import common
from rlhf.data.layouts import Skip, recognise
from rlhf.data.reward_inputs import RewardEncoder
from rlhf.data.setup import make_encoder

MARKERS = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
VERDICTS = ("right", "right, with a notice", "skipped", "wrong")


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def assistant(text: str, **keys: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": text, **keys}


SYSTEM, QUESTION = {"role": "system", "content": "SYSTEM"}, user("ASK1")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "DEFINED", "parameters": SCHEMA}}
]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"city": "SAY1"}}}
TOOL_USE = [QUESTION, assistant("", tool_calls=[CALL]), {"role": "tool", "content": "RESULT"}]
PAIR = {
    "prompt": [SYSTEM, QUESTION],
    "chosen": [assistant("SAY1")],
    "rejected": [assistant("SAY2")],
}
# Every word in capitals must reach the model, and just SAY and THINK must be trained.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "multi-turn chat": (
        "answers",
        {"messages": [QUESTION, assistant("SAY1"), user("ASK2"), assistant("SAY2")]},
    ),
    "a system turn": ("answers", {"messages": [SYSTEM, QUESTION, assistant("SAY1")]}),
    "reasoning in a key": (
        "answers",
        {"messages": [QUESTION, assistant("SAY1", reasoning_content="THINK")]},
    ),
    "reasoning in the text": (
        "answers",
        {"messages": [QUESTION, assistant("<think>\nTHINK\n</think>\n\nSAY1")]},
    ),
    "a tool call and its result": (
        "answers",
        {"messages": [*TOOL_USE, assistant("SAY2")], "tools": TOOLS},
    ),
    "pairs": ("pairs", PAIR),
    "pairs for a reward model": ("reward", PAIR | {"tools": TOOLS}),
    "prompts": ("prompts", {"prompt": [SYSTEM, user("ASK0"), assistant("EARLIER"), QUESTION]}),
}


def tokenizer_for(template: str) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(sorted(set(re.findall(MARKERS, template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def at_inference(tokenizer: Any, row: dict[str, Any]) -> str | None:
    """transformers' own prompt for the row's first answer, if it gives one that loses nothing."""
    turns = row.get("prompt") or row["messages"][: row["messages"].index(QUESTION) + 1]
    try:
        text = tokenizer.apply_chat_template(
            turns, row.get("tools"), add_generation_prompt=True, tokenize=False
        )
    except Exception:  # a template may raise anything
        return None
    return text if words_of([turns, row.get("tools")]) <= words_of(text) else None


def words_of(value: Any) -> set[str]:
    return set(
        re.findall(r"SYSTEM|ASK\d|SAY\d|THINK(?![\]_])|DEFINED|RESULT(?!S)|EARLIER", str(value))
    )


def verdict(template: str, kind: str, row: dict[str, Any]) -> str:
    tokenizer = tokenizer_for(template)
    encoder = make_encoder(tokenizer, "auto", None, 2**14, 2**13)
    encode = RewardEncoder(encoder, "chat").pairs if kind == "reward" else getattr(encoder, kind)
    try:
        [item] = encode(recognise(row))
    except Skip:
        return "skipped"
    sequences, stops = item.example.sequences, encoder.end_ids(chat=True)
    lost = words_of(row) - words_of([tokenizer.decode(s.ids) for s in sequences])
    checks = [bool(lost) == bool(item.notes), lost <= {"THINK"}]
    if kind != "reward":
        start = sequences[0].prompt_length
        checks.append(
            at_inference(tokenizer, row) in (None, tokenizer.decode(sequences[0].ids[:start]))
        )
    if kind in ("answers", "pairs"):
        spans = [
            s.ids[slice(*m.span())]
            for s in sequences
            for m in re.finditer(b"\1+", bytes(s.is_answer))
        ]
        texts = [tokenizer.decode(ids) for ids in spans]
        checks.append(
            words_of(texts) == {w for w in words_of(row) - lost if w[:3] in ("SAY", "THI")}
        )
        checks += [[i in stops for i in ids] == [False] * (len(ids) - 1) + [True] for ids in spans]
        checks += [text.count("</think>") <= 1 for text in texts]
    return "wrong" if not all(checks) else VERDICTS[bool(item.notes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .jinja files, such as trl/chat_templates")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    counts: dict[str, Counter[str]] = {name: Counter() for name in ROWS}
    for path in paths:
        for name, (kind, row) in ROWS.items():
            counts[name][result := verdict(path.read_text(encoding="utf-8"), kind, row)] += 1
            if result in ("skipped", "wrong"):
                print(f"{path.name}, {name}: {result}")
    header = [f"of {len(paths)} templates", *VERDICTS]
    common.table(header, [[name, *(count[v] for v in VERDICTS)] for name, count in counts.items()])


if __name__ == "__main__":
    main()
